"""Infrastructure for numba kernels: compilation, SIMD types, matrix products and threads."""
