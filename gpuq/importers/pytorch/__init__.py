"""A PyTorch module as a gpuq graph, through torch.export."""

from collections.abc import Sequence

import torch

from gpuq.graph.ir import Graph
from gpuq.importers.pytorch.export import export
from gpuq.importers.pytorch.translate import translate


def read(model: torch.nn.Module, example: Sequence[torch.Tensor]) -> Graph:
    """What `model` computes in eval mode and float32. The graph shares no tensor with it."""
    return translate(export(model, example))
