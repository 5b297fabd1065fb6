"""Execution support for CPU code: JIT compilation, SIMD vectors, threads and memory."""
