"""From a network to a program: stages, where their parameters lie, and the operations of a step.

Nothing here depends on the processor, and nothing here is compiled.
"""
