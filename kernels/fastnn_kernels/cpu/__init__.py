"""The CPU engine: staged SIMD kernels, the compiled loop that calls them, and its threads."""
