"""Models that torchao's PT2E flow has quantized keep their scales."""

import pytest
import torch
from torch import nn

from gpuq.quant import QTensor
from tests.quantizer.models import Net, block, error, images, quantized

flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")


@pytest.mark.parametrize("trained", [False, True])
def test_scales_carry_over(trained):
    def forward(m, x):
        x = m.pool(m.stem(x))
        return m.fc(m.mean(m.relu(m.norm(m.conv(m.body(x))) + x)).flatten(1))

    layers = {"stem": block(3, 8), "pool": nn.MaxPool2d(2), "body": block(8, 8), "conv": nn.Conv2d(8, 8, 1)}
    layers |= {"norm": nn.BatchNorm2d(8), "relu": nn.ReLU(), "mean": nn.AdaptiveAvgPool2d(1)}
    model, data = Net(forward, **layers, fc=nn.Linear(8, 5)), images(8, 3, 8, 8).cpu()
    program = torch.export.export(model.train(trained), (data,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    config = x86.get_default_x86_inductor_quantization_config(is_qat=trained)
    prepare = flow.prepare_qat_pt2e if trained else flow.prepare_pt2e
    prepared = prepare(program.module(), x86.X86InductorQuantizer().set_global(config))
    prepared(data)
    with pytest.raises(ValueError, match="convert_pt2e"):
        quantized(prepared, data)
    converted = flow.convert_pt2e(prepared.cpu())
    pytest.importorskip("torchao.quantization.pt2e").move_exported_model_to_eval(converted)

    result = quantized(converted, 10 * data)
    scales = {node.args[1] for node in converted.graph.nodes if ".quantize_per_tensor" in str(node.target)}
    ours = {node.options["qparams"].scale for node in result.graph.nodes if node.options.get("qparams")}
    assert ours <= scales
    weights = [x.data for x in result.graph.constants.values() if isinstance(x, QTensor)]
    stored = [x.cpu() for x in converted.state_dict().values() if x.dtype == torch.int8 and x.dim() > 1]
    assert len(weights) == len(stored) == 4
    assert all(any(torch.equal(a, b) for b in stored) for a in weights)
    assert result.report.int8_share == 1
    assert result.report.float_layers == []
    assert error(result, converted, images(3, 3, 8, 8)) < 0.02
