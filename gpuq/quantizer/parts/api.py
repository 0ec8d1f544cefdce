"""What `gpuq.quantize_model` does with a model that it cannot trace whole."""

from tempfile import TemporaryFile

from torch import Tensor, nn

from gpuq.graph.parts import Site
from gpuq.importers.pytorch import eager
from gpuq.quantizer.batches import Data
from gpuq.quantizer.fallback import MOST_IN_FLOAT, RUINOUS_ERROR
from gpuq.quantizer.parts.check import Chain
from gpuq.quantizer.parts.data import Calls, find_reading
from gpuq.quantizer.parts.report import combined
from gpuq.quantizer.parts.search import Quantize, Search, cause_of


def quantize_parts(
    model: nn.Module,
    data: Data,
    keep: list[str],
    check: bool,
    quantize: Quantize,
    failure: Exception,
) -> nn.Module:
    """A copy of the model with int8 parts. Raises the whole trace's `failure` if there is none to find."""
    result = eager.eval_copy(model).requires_grad_(False)  # an int8 part takes no gradients
    source = eager.private_copy(result)
    if (reading := find_reading(source, data.signature, data.first)) is None:
        raise failure
    names = [path for path, _ in source.named_modules(remove_duplicate=False)][1:]
    if unknown := [name for name in keep if name not in names]:
        raise ValueError(
            f"keep_float names {unknown[0]!r}, which is no module. The model's begin {names[:5]}"
        )
    with TemporaryFile() as file:
        calls = Calls(file, (reading(data.signature, item) for item in data.items()))
        search = Search(source, calls, keep, quantize)
        args, kwargs = calls[0]
        takes_tensors = all(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
        search.descend("", cause_of(failure) if takes_tensors else "it takes a list or another object")
        _refuse_too_much_float(search)
        if not search.parts:
            raise failure
        errors = _checked(search) if check else {}
    search.install(result)
    vars(result)["report"] = combined(search, errors)
    return result


def _checked(search: Search) -> dict[str, float]:
    """Leaves parts in float, the best value first, until the whole is not wrecked. Returns its errors."""
    whole = Chain(search.model, search.parts, search.warm_up, search.calls)
    errors = whole.errors([part.site for part in search.parts])
    if _worst(errors) <= RUINOUS_ERROR:
        return errors
    reason = (
        f"with all parts in int8, the error in {max(errors, key=errors.__getitem__)} is {_worst(errors):.0%}"
    )
    alone = {part.site: _worst(whole.errors([part.site])) for part in search.parts}
    while _worst(errors) > RUINOUS_ERROR:
        affordable = [part for part in search.parts if _is_affordable(search, part.site)] or search.parts
        culprit = max(affordable, key=lambda part: alone[part.site] ** 2 / search.survey.cost(part.site))
        search.parts.remove(culprit)
        search.wrecked[culprit.site] = reason
        _refuse_too_much_float(search)
        errors = whole.errors([part.site for part in search.parts])
    return errors


def _is_affordable(search: Search, *more: Site) -> bool:
    """Whether the wrecked sites, and these, may run in float."""
    in_float = sum(map(search.survey.cost, [*search.wrecked, *more]))
    possible = sum(map(search.survey.cost, [*search.wrecked, *(part.site for part in search.parts)]))
    return in_float <= MOST_IN_FLOAT * possible


def _refuse_too_much_float(search: Search) -> None:
    if not _is_affordable(search):
        site = max(search.wrecked, key=search.survey.cost)
        raise ValueError(
            f"over half of the model's multiplies would stay in float, as those of {str(site)!r}: "
            f"{search.wrecked[site]}. See that the calibration data is prepared as the model expects. For "
            "random weights, or to get the model as it is, pass check=False"
        )


def _worst(errors: dict[str, float]) -> float:
    return max(errors.values(), default=0.0)
