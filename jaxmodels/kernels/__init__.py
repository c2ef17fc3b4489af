"""The operations that run differently on each platform. Layers call these, and name no device.

`reference.Platform` has a plain form of each. `cpu`, `gpu` and `tpu` override what they do better.
"""
