"""Quantized models that are built in a moment."""

import torch

from gpuq import QParams, QTensor
from gpuq.catalog import random_tensor
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model

AFTER_RELU = QParams(0.05, -128)


def conv(graph, name, x, shape, residual=None, **options):
    weight = graph.constant(QTensor(random_tensor(shape, torch.int8), QParams(0.001)))
    bias = graph.constant(torch.ones(shape[0], dtype=torch.int32))
    options = {"qparams": AFTER_RELU, "activation": "relu", "padding": shape[-1] // 2, **options}
    return graph.add("conv", x, weight, bias, residual, name=name, **options)


def resnet_start(size=224):
    """ResNet-50's first layer and pool, a 1x1, and a 3x3 and a 1x1 with a residual."""
    graph = Graph()
    x = graph.add("quantize", graph.input("x", (1, 3, size, size)), qparams=QParams(0.03, 5))
    x = conv(graph, "first", x, (64, 3, 7, 7), stride=2)
    x = graph.add("max_pool", x, name="pool [bold]\x1b[2J", kernel_size=3, stride=2, padding=1)
    x = conv(graph, "alone", x, (64, 64, 1, 1))
    y = conv(graph, "3x3", x, (64, 64, 3, 3))
    graph.outputs = conv(graph, "1x1", y, (64, 64, 1, 1), residual=x)
    return Model(graph)
