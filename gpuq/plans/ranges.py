"""The plan for the formulas of `gpuq.ranges`."""

from gpuq.kernels import ranges
from gpuq.plans.steps import Builder, planner
from gpuq.plans.stream import add_stream
from gpuq.spec.operand import Operand
from gpuq.spec.ranges import RangeFormula


@planner(RangeFormula)
def _range_formula(spec: RangeFormula, out: Operand, builder: Builder) -> None:
    single = tuple(isinstance(value, Operand) and value.numel == 1 for value in spec.arguments[:2])
    add_stream(builder, getattr(ranges, spec.formula), single, out, spec.arguments)
