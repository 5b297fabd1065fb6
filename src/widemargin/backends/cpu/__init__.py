"""The CPU backend: Numba SIMD loops and BLAS blocks on a thread pool."""
