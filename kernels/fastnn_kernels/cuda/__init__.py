"""The CUDA engine. Each network's kernels are staged from its graph, for its own sizes.

A small network stays in one block for a whole fit, and many such run at once. A larger one takes a launch
for each stage of a step, replayed from a graph, and the products of a wide one go to cuBLAS. The same
emitted code also runs on the CPU, in `twin`, so all of it can be tested without a GPU.
"""
