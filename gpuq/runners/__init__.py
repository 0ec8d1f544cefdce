"""The three ways to run a call: on a GPU, in Triton's interpreter, and by the NumPy reference."""
