"""Lays pointwise work out for the elementwise kernel, whatever the operands' strides."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

from gpuq.core.operand import VECTOR, Operand, Params
from gpuq.kernels import formulas
from gpuq.kernels.elementwise import Form, elementwise
from gpuq.quant import RANGES
from gpuq.ref.epilogue import Finish
from gpuq.runtime.launches import Multiple, cdiv, index_type, launch, power_of_two, stride, varies
from gpuq.runtime.plan import Builder

# Two vectors of bytes for each thread of four warps.
TILE = 4096
# Each job's arguments take about a hundred of the 4,096 bytes that a launch can pass.
_JOBS_PER_LAUNCH = 32


@dataclass(frozen=True)
class Pointer:
    """A source that the formula gets as a pointer, and loads from itself."""

    operand: Operand


Job = tuple[Operand, Sequence[Any]]


def add_elementwise(
    builder: Builder, formula: Any, options: Hashable, out: Operand, values: Sequence[Any]
) -> None:
    """`out = formula(values, options)`. Operands among the values broadcast against `out`."""
    add_elementwise_jobs(builder, formula, options, [(out, values)])


def add_elementwise_jobs(builder: Builder, formula: Any, options: Hashable, jobs: Sequence[Job]) -> None:
    """Many jobs of one formula and rank, in as few launches as their operands' types allow."""
    alike: dict[Hashable, list[list[Any]]] = defaultdict(list)
    for out, values in jobs:
        if out.numel:
            sources = [out, *(_broadcast(v, out.shape) if isinstance(v, Operand) else v for v in values)]
            alike[tuple(map(_type, sources))].append(sources)
    for group in alike.values():
        for first in range(0, len(group), _JOBS_PER_LAUNCH):
            _add_launch(builder, formula, options, group[first : first + _JOBS_PER_LAUNCH])


def add_copy(builder: Builder, out: Operand, source: Operand) -> None:
    add_elementwise(builder, formulas.copy, None, out, [source])


def parameters(params: Params, rank: int) -> list[Any]:
    """The scale and zero point, as values that broadcast against data of `rank` dimensions."""
    values: tuple[Any, Any] = (params.scale, params.zero_point)
    return [
        value.along(params.axis, rank) if varies(value) and params.axis is not None else value
        for value in values
    ]


def quantized(x: Operand) -> list[Any]:
    return [x, *parameters(x.params, len(x.shape))]


def limits(y: Params, finish: Finish) -> tuple[int, int, float]:
    return *(finish.clamp or RANGES[y.dtype]), finish.slope


def result(y: Params, rank: int, finish: Finish = Finish(), slope: Operand | None = None) -> list[Any]:  # noqa: B008
    """The five values of an `Output`. PReLU's `slope` lies along axis 1."""
    if slope is not None:
        finish = finish._replace(slope=slope.along(1, rank) if slope.shape else slope)
    return [*parameters(y, rank), *limits(y, finish)]


def _broadcast(value: Operand, shape: tuple[int, ...]) -> Operand:
    if not value.shape:
        return value
    missing = len(shape) - len(value.shape)
    return value.view(shape, [0] * missing + [s if n > 1 else 0 for n, s in zip(value.shape, value.strides)])


def _type(source: Any) -> Any:
    if isinstance(source, Pointer):
        return Pointer, source.operand.dtype
    return (source.dtype, bool(source.shape)) if isinstance(source, Operand) else type(source)


def _add_launch(builder: Builder, formula: Any, options: Hashable, jobs: list[list[Any]]) -> None:
    strided = [i for i, s in enumerate(jobs[0]) if i == 0 or (isinstance(s, Operand) and s.shape)]
    axes = _axes([[job[i] for i in strided] for job in jobs])
    widths = [size for size, *_ in axes[-1]]
    rank = len(axes)
    transposed = rank > 1 and _is_unit_for_an_input(axes[-2], axes[-1])
    columns = TILE if rank == 1 else _columns(widths, transposed)
    # An affine's division for each column needs more rows to make up for it.
    rows = TILE // columns * (2 if rank == 2 and formula is formulas.affine else 1)
    if rank > 2:  # the rows are not the batch, so their count may shape the kernel
        rows = min(rows, max(power_of_two(max(size for size, *_ in axes[-2])), 128 // columns))
    ragged = rank == 1 and any(width % VECTOR for width in widths)

    layouts: list[Any] = []
    blocks = []
    for job in zip(*axes):
        sizes, *strides = zip(*job)
        # A mask keeps an access wide only if the compiler knows that its bound is a multiple of a vector.
        wide = 0 if ragged else 2 if transposed else 1
        layouts += [*sizes[: rank - wide], *map(Multiple, sizes[rank - wide :])]
        layouts += [stride(step) for steps in strides for step in steps]
        blocks.append(prod(sizes[:-2]) * cdiv(prod(sizes[-2:-1]), rows) * cdiv(sizes[-1], columns))

    kinds = ["scalar" if isinstance(source, Operand) else "value" for source in jobs[0]]
    for position, i in enumerate(strided, start=1):
        down, across = (any(job[position] for job in axis) for axis in ([[], *axes][-2:]))
        kinds[i] = (
            "tile" if i == 0 or (down and across) else "rows" if down else "columns" if across else "outer"
        )
    strides_at = tuple(rank * (strided.index(i) + 1) if i in strided else 0 for i in range(len(kinds)))
    sources = tuple(s.operand if isinstance(s, Pointer) else s for job in jobs for s in job)
    builder.add(
        launch(
            elementwise,
            [sum(blocks)],
            sources=sources,
            layouts=tuple(layouts),
            first_blocks=tuple(accumulate(blocks[:-1], initial=0)),
            FORMULA=formula,
            OPTIONS=options,
            F=Form(tuple(kinds), strides_at, rank, rows, columns, ragged, index_type(*sources)),
        )
    )


# For each job: its size along the axis, then each strided source's stride.
_Axis = list[tuple[int, ...]]


def _axes(jobs: list[list[Operand]]) -> list[_Axis]:
    """As few axes as walk every job, in the output's memory order. The last two make a tile."""
    out = jobs[0][0]
    axes: list[_Axis] = []
    for dim in sorted(range(len(out.shape)), key=lambda dim: -out.strides[dim]):
        axis = [(job[0].shape[dim], *(source.strides[dim] for source in job)) for job in jobs]
        if all(size == 1 for size, *_ in axis):
            continue
        if axes and all(map(_continues, axes[-1], axis)):
            axis = [_merged(outer, inner) for outer, inner in zip(axes.pop(), axis)]
        axes.append(axis)
    if not axes:
        return [[(1, *[0] * len(job)) for job in jobs]]
    # An input that is dense along another axis is read along the rows, so that both sides stay wide.
    across = [axis for axis in axes[:-1] if _is_unit_for_an_input(axis, axes[-1])]
    if across:
        axes.remove(across[-1])
        axes.insert(-1, across[-1])
    return axes


def _continues(outer: tuple[int, ...], inner: tuple[int, ...]) -> bool:
    return outer[0] == 1 or inner[0] == 1 or all(a == b * inner[0] for a, b in zip(outer[1:], inner[1:]))


def _merged(outer: tuple[int, ...], inner: tuple[int, ...]) -> tuple[int, ...]:
    return outer if inner[0] == 1 else (outer[0] * inner[0], *inner[1:])


def _is_unit_for_an_input(axis: _Axis, innermost: _Axis) -> bool:
    return any(step == 1 and inner > 1 for step, inner in zip(axis[0][2:], innermost[0][2:]))


def _columns(widths: list[int], transposed: bool) -> int:
    """The widest tile that wastes few lanes."""
    widest = min(64 if transposed else TILE, power_of_two(max(widths)))
    choices = [n for n in (TILE, 1024, 256, 128, 64, 32) if n <= widest] + [min(widest, VECTOR)]
    return next(
        (n for n in choices if sum(cdiv(w, n) * n for w in widths) <= 1.15 * sum(widths)), choices[-1]
    )
