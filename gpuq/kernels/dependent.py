"""Dependent launch: from sm90 on, a kernel starts while the one before it ends.

Until it has waited, a kernel may only prefetch its weights. That fills L2, which is never stale, so it is
safe even if the kernel before is still writing them. A kernel that never waits is launched as usual.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gpuq.kernels import INTERPRETED

LINE = tl.constexpr(128)
_LINES_PER_BLOCK = tl.constexpr(256)
# A small part of any such card's L2, so that prefetching evicts nothing that is still in use.
_MOST_PREFETCHED = tl.constexpr(4 * 2**20)
_COMPILED = tl.constexpr(not INTERPRETED)


@tl.core.builtin
def _is_supported(_semantic: Any = None) -> tl.constexpr:
    """`tl.target_info` would ask the card that is present, and not the one that is compiled for."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def wait_for_inputs() -> None:
    """The next kernel may start only after this wait, so that no more than two are ever under way."""
    if _COMPILED and _is_supported():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(weights: tl.tensor, BYTES: tl.constexpr) -> None:
    """The first blocks take a share each."""
    if _COMPILED and _is_supported():
        prefetch_lines(weights, BYTES, tl.arange(0, _LINES_PER_BLOCK))


@triton.jit
def prefetch_lines(weights: tl.tensor, BYTES: tl.constexpr, lane: tl.tensor) -> None:
    lines: tl.constexpr = (min(BYTES, _MOST_PREFETCHED) + LINE - 1) // LINE
    block = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    if block < (lines + lane.shape[0] - 1) // lane.shape[0]:
        line = tl.minimum(block * lane.shape[0] + lane, lines - 1)
        prefetch_at(weights + line * LINE)


@triton.jit
def prefetch_at(pointers: tl.tensor) -> None:
    addresses = pointers.to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)
