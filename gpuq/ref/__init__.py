"""The definition of every op, in NumPy alone: one module per family of ops.

Arithmetic is float32, rounded after each step, unless the code names another type. The functions trust
their arguments; `gpuq.spec` checks them.
"""
