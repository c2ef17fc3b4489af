"""The operations that run differently on each platform. Layers call these, and name no device.

A `Platform` picks the kernel and the sizes for each operation, and has a plain kernel for each.
`Cpu`, `Gpu` and `Tpu` override what they do better. `dispatch.platform_of` finds a mesh's.
"""
