"""The Triton kernels. They see pointers, sizes and compile-time options, and nothing of torch."""

import triton

# Triton reads TRITON_INTERPRET as each kernel is defined, so the choice holds for the whole process.
INTERPRETED: bool = triton.knobs.runtime.interpret
