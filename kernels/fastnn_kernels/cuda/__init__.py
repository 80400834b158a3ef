"""The CUDA engine. It runs the same programs as the CPU, with a block of threads for each member of a team.

A small network stays in one block for a whole epoch, and many such run at once. A larger one takes
a launch for each phase between two barriers, replayed from a graph. Only block barriers are used,
so Numba's simulator runs all of it.
"""
