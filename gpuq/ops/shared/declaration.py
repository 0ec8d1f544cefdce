"""How an op tells models about itself. The graph's operator table and `gpuq.nn` are derived from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Literal, NamedTuple

Function = Callable[..., Any]
Options = Mapping[str, Any]
Shape = Sequence[int]

# An input of one of these names is a constant of the layer. Any other is an activation.
PARAMETERS = ("weight", "bias", "slope", "table", "index")
# The integer form takes these inputs by keyword. They come last among the float form's.
KEYWORD_INPUTS = ("residual", "slope")


@dataclass(frozen=True)
class Operator:
    """A graph's op. A node whose first input is a QTensor runs the `integer` form, any other the `floating`.

    Both take `(*inputs, **options)`, and the options are the keywords of the public function. The rest are
    traits, which passes and the quantizer ask for in place of the name. Each default is safe for any op.
    """

    name: str
    integer: Function | tuple[Function, ...] | None  # or one for each number of spatial axes
    floating: Function | None

    # When `quantize_model` runs it in int8. It is amid floats if float layers make all its inputs.
    int8: Literal["always", "unless_amid_floats", "after_int8", "never"] = "after_int8"
    # Each value of the result depends only on the inputs' values at its position.
    pointwise: bool = False
    # Each value of the result is one of the first input's, or zero, so rounding commutes with the op.
    selects: bool = False
    # It puts values in other places whatever they are, and may add a constant around them.
    moves: bool = False
    # It moves values as a PyTorch view or an indexing does, on floats and integers alike.
    is_view: bool = False
    # Its result is a number that depends only on sizes.
    on_sizes: bool = False
    # It does no work on the device: it checks, relabels or picks a value.
    is_free: bool = False
    # Each channel of the result is a smaller or larger image of the same channel.
    resamples: bool = False
    # It scales its input by that input's own mean and variance.
    normalizes: bool = False
    # It joins its inputs along the option `dim`.
    concatenates: bool = False
    # Its results are probabilities that sum to one.
    gives_distribution: bool = False

    # A convolution or a matrix product, with a packed weight. `channel_axis` is that of its input and result.
    weighted: bool = False
    transposed: bool = False
    channel_axis: int = 1

    # Whether its inputs, and its result, may have parameters for each index of axis 1.
    per_channel_input: bool = False
    per_channel_result: bool = False
    # Given the options and the shapes of the first input and the result: whether axis 1 of the result is
    # axis 1 of that input, or a constant choice from it.
    keeps_channels: Callable[[Options, Shape, Shape], bool] = lambda options, x, y: False
    # Where it keeps its channels it treats each alone, so lowering may pad and reorder them.
    channelwise: bool = False
    # It sees only `data - zero_point`, so uint8 values may be stored as int8.
    centered: bool = False
    # Or else it takes `as_uint8.SUFFIX`, and then rounds int8 values as if they were uint8.
    rounds_as_uint8: bool = False

    # The traits that depend on a node's options, by name.
    by_options: Callable[[Options], dict[str, Any]] | None = None

    # `declare` reads these from the forms' signatures.
    inputs: tuple[str, ...] = ()  # their names, or none if it takes any number
    rounds: bool = False  # the integer form takes `qparams` for its result
    has_epilogue: bool = False  # and it takes `activation` and `clamp`


class ModuleForm(NamedTuple):
    """A module of `gpuq.nn` holds the function's arguments, except for the first `inputs`."""

    function: Function
    inputs: int = 1


OPERATORS: dict[str, Operator] = {}
LAYERS: dict[str, ModuleForm] = {}


def declare(name: str, integer: Any, floating: Any, module: str | None = None, **traits: Any) -> None:
    """Add an `Operator` to the table. `module` names its class in `gpuq.nn`, less any "2d"."""
    if name in OPERATORS:
        raise ValueError(f"an op named {name!r} is already declared")
    forms = integer if isinstance(integer, tuple) else (integer,)
    keywords = signature(forms[0]).parameters.keys() if integer else set()
    parameters = signature(floating or forms[0]).parameters.values()
    inputs = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    traits["rounds"] = "qparams" in keywords and not traits.get("is_free")
    traits["has_epilogue"] = keywords >= {"activation", "clamp"}
    OPERATORS[name] = Operator(name, integer, floating, inputs=inputs, **traits)
    for rank, function in enumerate(forms if module else (), 1):
        activations = sum(role not in PARAMETERS for role in inputs)
        LAYERS[f"{module}{rank}d" if len(forms) > 1 else f"{module}"] = ModuleForm(function, activations)


def always(options: Options, x: Shape, y: Shape) -> bool:
    """For `keeps_channels`."""
    return True


def only_spatial_dims(options: Options, x: Shape, y: Shape) -> bool:
    """For `keeps_channels`, in an op that removes or reduces the axes `dims`."""
    return all(dim % len(x) > 1 for dim in options["dims"])


# Traits that go together.
PER_CHANNEL: dict[str, Any] = {"per_channel_input": True, "per_channel_result": True}
CHANNELWISE: dict[str, Any] = {**PER_CHANNEL, "keeps_channels": always, "channelwise": True}
