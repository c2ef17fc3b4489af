"""CPU kernels in C++, which are built on first use and called through `jax.ffi`.

`compiling` builds a library from each .cc file, `build` loads it, and `handlers` calls it.
`products` and `attention.native` wrap the calls as JAX functions. In the C++, start at a .cc file.
"""
