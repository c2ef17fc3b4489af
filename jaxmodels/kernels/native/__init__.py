"""CPU kernels in C++, which are built on first use and called through `jax.ffi`."""
