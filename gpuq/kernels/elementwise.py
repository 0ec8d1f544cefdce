"""One kernel for every pointwise op: it loads broadcast operands, applies a formula and stores.

A launch serves one or more jobs of the same form. Each job walks tiles of (rows, columns) over any number
of outer axes. Its `sources` are the output and then the formula's values. Its `layouts` are its sizes
and then the strides of each source that has any, outermost first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuq.kernels.arithmetic import narrow
from gpuq.kernels.dependent import wait_for_inputs


class Form(NamedTuple):
    """Each source's kind is one of:

    "value": handed over as it is, be it a number, None or a pointer.
    "scalar": one value in memory.
    "rows", "columns", "tile": in memory, with strides, and varying within a tile along those axes.
    "outer": in memory, with strides, and the same for a whole tile.
    """

    kinds: tuple[str, ...]
    strides_at: tuple[int, ...]  # where each source's strides start in a job's layout
    rank: int
    rows: int
    columns: int
    ragged: bool  # the columns are no multiple of a vector, so only unmasked tiles get wide accesses
    index_type: tl.dtype


@triton.jit
def elementwise(
    sources: tl.tuple,
    layouts: tl.tuple,
    first_blocks: tl.tuple,
    FORMULA: tl.constexpr,
    OPTIONS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    wait_for_inputs()
    block = tl.program_id(0)
    job_sources = _of_job(sources, first_blocks, block)
    layout = _of_job(layouts, first_blocks, block)
    block = (block - _of_job(first_blocks, first_blocks, block)[0]).to(F.index_type)

    width = layout[F.rank - 1]
    column_tiles = tl.cdiv(width, F.columns)
    if F.rank == 1:
        first_column = block * F.columns
        index = ()
        row_mask = None
    else:
        first_column = block % column_tiles * F.columns
        block = block // column_tiles
        row_tiles = tl.cdiv(layout[F.rank - 2], F.rows)
        index = ((block % row_tiles * F.rows + tl.arange(0, F.rows))[:, None],)
        row_mask = index[0] < layout[F.rank - 2]
        block = block // row_tiles
        for axis in tl.static_range(F.rank - 3, -1, -1):
            index = (block % layout[axis],) + index
            block = block // layout[axis]
    index = index + ((first_column + tl.arange(0, F.columns))[None, :],)

    if F.ragged and first_column + F.columns <= width:
        _tile(job_sources, layout, index, row_mask, None, FORMULA, OPTIONS, F)
    else:
        _tile(job_sources, layout, index, row_mask, index[F.rank - 1] < width, FORMULA, OPTIONS, F)


@triton.jit
def _of_job(values: tl.tuple, first_blocks: tl.tuple, block: tl.tensor) -> tl.tuple:
    """The share of `values` that belongs to this block's job."""
    count: tl.constexpr = len(values) // len(first_blocks)
    chosen = ()
    for field in tl.static_range(count):
        chosen = chosen + (_field(values, first_blocks, block, field, count),)
    return chosen


@triton.jit
def _field(
    values: tl.tuple, first_blocks: tl.tuple, block: tl.tensor, FIELD: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    value = values[FIELD]
    for job in tl.static_range(1, len(first_blocks)):
        value = tl.where(block >= first_blocks[job], values[job * COUNT + FIELD], value)
    return value


@triton.jit
def _tile(
    sources: tl.tuple,
    layout: tl.tuple,
    index: tl.tuple,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    FORMULA: tl.constexpr,
    OPTIONS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    if row_mask is None:
        mask = column_mask
    elif column_mask is None:
        mask = row_mask
    else:
        mask = row_mask & column_mask
    values = ()
    for i in tl.static_range(1, len(F.kinds)):
        if F.kinds[i] == "value":
            values = values + (sources[i],)
        elif F.kinds[i] == "scalar":
            values = values + (tl.load(sources[i]),)
        elif F.kinds[i] == "outer":
            values = values + (tl.load(_address(sources, layout, index, i, F)),)
        elif F.kinds[i] == "rows":
            values = values + (tl.load(_address(sources, layout, index, i, F), row_mask),)
        elif F.kinds[i] == "columns":
            values = values + (tl.load(_address(sources, layout, index, i, F), column_mask),)
        else:
            values = values + (tl.load(_address(sources, layout, index, i, F), mask),)
    result = narrow(FORMULA(values, OPTIONS), sources[0].dtype.element_ty)
    tl.store(_address(sources, layout, index, 0, F), result, mask)


@triton.jit
def _address(
    sources: tl.tuple, layout: tl.tuple, index: tl.tuple, SOURCE: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    kind: tl.constexpr = F.kinds[SOURCE]
    pointer = sources[SOURCE]
    for axis in tl.static_range(F.rank):
        if axis < F.rank - 2 or kind == "tile" or kind == ("columns" if axis == F.rank - 1 else "rows"):
            pointer += index[axis] * layout[F.strides_at[SOURCE] + axis]
    return pointer
