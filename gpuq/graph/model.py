"""A graph as a torch.nn.Module."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from gpuq.graph.evaluate import evaluate
from gpuq.graph.ir import Graph
from gpuq.quant import QTensor


class Model(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: torch.Tensor) -> Any:
        return pytree.tree_map(
            lambda value: (value.data if isinstance(value, QTensor) else value).contiguous(),
            evaluate(self.graph, *inputs),
            is_leaf=lambda value: isinstance(value, QTensor),
        )
