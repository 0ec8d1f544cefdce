"""The configurations that the launcher picks for real layers, on whole cards, at real batch sizes."""

import json
import random
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch

import gpuq
from gpuq import QParams, QTensor, gpus, launch
from gpuq.inspection import machine_code
from gpuq.inspection.planning import planned_calls
from gpuq.ops.conv.choices import kernel_for
from gpuq.runtime import compiler
from gpuq.runtime.backend import Backend
from gpuq.runtime.launches import cdiv
from gpuq.runtime.probe import Probe
from tests.kernels import draws
from tests.kernels.real_blocks import BLOCKS
from tests.support import DEVICE, ROOT, present_gpu, random_q, run_python

BATCHES = (1, 32, 256)
ARCHS = ("sm80", "sm86", "sm89", "sm90", "sm120")
_SAMPLED_LAYERS = 8


@pytest.mark.compiled
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", BLOCKS)
def test_the_default_kernels_give_the_reference_bits(name, batch):
    """Each runs on the smallest tensors that need the same compiled kernel."""
    model, present = BLOCKS[name]().to(DEVICE), present_gpu()
    gpu, backend = (
        present if DEVICE == "cuda" else gpus.typical(present.arch),
        launch.backend_for(model.device),
    )
    calls = [call for call in planned_calls(model, batch, gpu) if call.call]
    assert len(calls) > 1
    for call in calls:
        probe = Probe.of_kernels(call.call, call.plan, Backend(gpu))
        assert probe.fault(backend, call.plan.configs, replace(gpu, processors=2)) is None, call.name


@pytest.mark.compiled
def test_the_check_gives_each_hopper_group_a_second_tile():
    """The two groups have machine code of their own, and what goes wrong between tiles shows only then."""
    gpu = gpus.typical("sm90")
    calls = planned_calls(BLOCKS["bottleneck 512, strided"](), 256, gpu)
    calls = [call for call in calls if call.layers and call.plan.config.kernel == "hopper"]
    assert calls
    for call in calls:
        (layer,) = Probe.of_kernels(call.call, call.plan, Backend(gpu)).call.spec.layers
        kernel = kernel_for(layer, call.plan.config, gpu)
        assert kernel.row_tiles * kernel.together >= 4 and layer.pixels < call.layers[0].pixels


@pytest.mark.parametrize("name", BLOCKS)
def test_a_processor_with_several_tiles_holds_two_blocks_or_warp_groups(name):
    model = BLOCKS[name]()
    for gpu, batch in product(map(gpus.typical, ARCHS), (32, 256)):
        for call in (call for call in planned_calls(model, batch, gpu) if call.layers):
            config = call.plan.config
            kernel = kernel_for(call.layers[0], config, gpu)
            groups = 2 if config.kernel.startswith("hopper") else cdiv(config.warps, 4)
            assert kernel.tiles_per_processor == 1 or groups * kernel.resident_blocks > 1, (gpu.arch, config)


def crowded_layers(gpu):
    """Layers that would spill in sm90's fastest tiles: by their formula, their borders or a split."""
    for batch, channels, size, out, padding, zero_point, keywords in (
        (256, 64, 56, 64, 1, 0, {"activation": "silu"}),
        (256, 128, 28, 128, 1, 100, {"numerics": "tflite"}),
        (32, 512, 14, 512, 1, 0, {}),
        (256, 512, 7, 4096, 0, 0, {}),
    ):
        data = torch.empty((batch, channels, size, size), dtype=torch.int8, memory_format=torch.channels_last)
        kernel = 3 if padding else size
        weight = random_q((out, channels, kernel, kernel), QParams(0.01, zero_point), device="cpu")
        with launch.dry_run(gpu) as dry:
            gpuq.conv2d(
                QTensor(data, QParams(0.1, 3)), weight, padding=padding, qparams=QParams(0.3, 5), **keywords
            )
        plan = dry.calls[-1][0]
        yield plan.launches[-1], kernel_for(plan.spec.layers[0], plan.config, gpu)


def report_resources(arch, seed):
    """For the defaults that need the most registers or apply an affine, and a sample of the others."""
    gpu, kernels = gpus.typical(arch), {}
    for build in BLOCKS.values():
        model = build()
        for call in (call for batch in BATCHES for call in planned_calls(model, batch, gpu) if call.layers):
            step = next(step for step in call.plan.launches if "S" in step.kernel.arg_names)
            kernels[compiler.variant(step)] = step, kernel_for(call.layers[0], call.plan.config, gpu)
    ordered = sorted(kernels.values(), key=lambda pair: -pair[1].registers)
    half = _SAMPLED_LAYERS // 2
    chosen, report = ordered[:half] + random.Random(seed).sample(ordered[half:], half), []
    chosen += [pair for pair in ordered if pair[1].layer.affine]
    for step, kernel in [*chosen, *(crowded_layers(gpu) if arch == "sm90" else ())]:
        compiled = compiler.compile_launch(step, gpu.capability)
        used, is_gluon = compiler.resources(compiled), step.kernel.is_gluon()
        report.append(
            {
                "layer": f"{kernel.layer.key}: {kernel.config}",
                "spilled": used["STACK"],
                "serialized": machine_code.read(step, gpu.capability).serialized,
                # A warp-specialized kernel starts with all that there are, and shares them out itself.
                "registers": (0 if is_gluon else used["REG"], kernel.registers),
                "shared": (compiled.metadata.shared, kernel.shared_memory),
            }
        )
    print(json.dumps(report))


@pytest.mark.parametrize("arch", ARCHS)
def test_no_default_spills_and_the_estimates_hold(arch):
    done = run_python("-m", __name__, arch, draws.SEED, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert len(report) >= _SAMPLED_LAYERS
    for kernel in report:
        assert kernel["spilled"] == 0 and not kernel["serialized"], kernel
        assert kernel["shared"][0] <= kernel["shared"][1], kernel
        # ptxas takes more than it needs where that costs no occupancy.
        assert kernel["registers"][0] <= 1.5 * kernel["registers"][1] + 24, kernel


def test_an_architecture_that_ptxas_lacks_is_named():
    script = "from gpuq.runtime.compiler import check_supported as check; check(87); print('ok'); check(99)"
    done = run_python("-c", script, cwd=ROOT)
    assert done.stdout == "ok\n" and "cannot compile for sm99" in done.stderr


if __name__ == "__main__":
    report_resources(sys.argv[1], int(sys.argv[2]))
