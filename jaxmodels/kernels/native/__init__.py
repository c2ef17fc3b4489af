"""CPU kernels in C++, which are built on first use and called through `jax.ffi`.

`build` compiles and loads them, and `handlers` calls one. `products` and `attention.native` wrap
them as JAX functions. In the C++, start at kernels.cc.
"""
