"""How much an error in each tensor and weight moves the model's outputs, from a few backward passes.

For a random direction v and the Jacobian J, the mean of (v . J e)^2 is |J e|^2. So one gradient prices
an error e in every layer at once. Prices are in squared error, as a share of the outputs' variance.
"""

from collections.abc import Iterator
from typing import Any

import torch

from gpuq.graph.evaluate import apply
from gpuq.graph.ir import Graph, Node
from gpuq.graph.operators import WEIGHTED
from gpuq.quantizer.batches import Batch
from gpuq.quantizer.statistics import as_pixels, by_channel, channel_axis, start
from gpuq.quantizer.weights import as_groups

Tensor = torch.Tensor


class Sensitivity:
    """The price of noise of variance 1.

    `tensors` has two for each channel: of noise that is independent at each pixel, and of noise that is even
    over the image. For a weight, `rows` has one for each output channel, and `columns` the share that each
    input channel has in it.
    """

    def __init__(self, graph: Graph, chunks: list[Batch]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.rows: dict[str, Tensor] = {}
        self.columns: dict[str, Tensor] = {}
        for values, gradients in backward(graph, chunks, weights=True):
            for name in gradients.keys() - graph.constants.keys():
                pixels = as_pixels(gradients[name])
                price = torch.stack([pixels.square().sum((0, 1)), pixels.sum(1).square().sum(0)])
                _add(self.tensors, name, price / len(chunks))
            for node in graph.nodes:
                if node.op in WEIGHTED and node.inputs[1] in gradients:
                    price = _weight_gradient(node, values, gradients).square().sum(3) / len(chunks)
                    _add(self.rows, node.name, price.sum(2))
                    _add(self.columns, node.name, price.sum(1))
        for price in self.columns.values():
            price.div_(price.sum(1, keepdim=True)).nan_to_num_(0)


def _add(totals: dict[str, Tensor], name: str, price: Tensor) -> None:
    alike = name in totals and totals[name].shape == price.shape  # axis 1 of a sequence changes in length
    totals[name] = totals[name] + price if alike else price


def _weight_gradient(node: Node, values: dict[str, Any], gradients: dict[str, Tensor]) -> Tensor:
    """Less the part from the input's mean, which the bias takes out."""
    gradient = as_groups(node, gradients[node.reads[1]])
    if node.input(2) not in gradients or node.op == "conv_transpose":
        return gradient
    mean = by_channel(values[node.reads[0]], channel_axis(node)).mean(0).view(len(gradient), 1, -1, 1)
    return gradient - gradients[node.reads[2]].view(len(gradient), -1, 1, 1) * mean


def backward(
    graph: Graph, chunks: list[Batch], weights: bool = False
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """For each chunk, all the float model's values, and the gradients of those that have one."""
    generator = torch.Generator().manual_seed(0)
    leaves = [declared.name for declared in graph.inputs]
    if weights:
        leaves += [name for node in graph.nodes if node.op in WEIGHTED for name in node.inputs[1:3] if name]
    for chunk in chunks:
        values = start(graph, chunk)
        with torch.enable_grad():
            for name in leaves:
                if name in values and values[name].is_floating_point():
                    values[name] = values[name].detach().requires_grad_()
            for node in graph.nodes:
                values[node.name] = apply(node, values, chunk[0].device)
            results = _float_results(graph, values)
            names = [name for name, x in values.items() if torch.is_tensor(x) and x.requires_grad]
            directions = [
                torch.randn(y.shape, generator=generator).to(y) / (spread(y.detach()) * len(results)).sqrt()
                for y in results
            ]
            wanted = [values[name] for name in names]
            found = torch.autograd.grad(results, wanted, directions, allow_unused=True) if results else ()
        yield values, {name: g.nan_to_num(0, 0, 0) for name, g in zip(names, found) if g is not None}


def spread(y: Tensor) -> Tensor:
    """The squared size of an output, against which its error is judged."""
    y = y.double().nan_to_num(0, 0, 0)
    size = (y - y.mean()).square().sum().maximum(1e-4 * y.square().sum())
    return size.where(size > 0, 1).float()


def _float_results(graph: Graph, values: dict[str, Any]) -> list[Tensor]:
    """The outputs. One without a gradient, such as an argmax, is replaced by what it is computed from."""
    wanted, results = set(graph.output_names), []
    for node in reversed(graph.nodes):
        if node.name in wanted:
            y = values[node.name]
            if torch.is_tensor(y) and y.requires_grad:
                results.append(y)
            elif not isinstance(y, (int, float)):
                wanted.update(node.reads)
    return results
