import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpuq
from gpuq import cli
from gpuq.inference.preprocessing import Preprocessing
from tests.support import run_python

PREPROCESSING = Preprocessing((16, 16), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))


def small_classifier():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, 5)).eval()


def normalized(pixels):
    mean, std = np.float32(PREPROCESSING.mean), np.float32(PREPROCESSING.std)
    return torch.from_numpy((pixels / np.float32(255) - mean) / std).permute(0, 3, 1, 2)


def in_two_processes(*words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    return run_python(*torchrun, f"--master-port={port}", "-m", "gpuq", *words, env=environment, timeout=300)


@pytest.fixture(scope="session")
def pixels():
    return np.random.default_rng(0).integers(0, 256, (11, 16, 16, 3), np.uint8)


@pytest.fixture
def photos(tmp_path, pixels):
    """The folder of 00.png to 10.png."""
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "photos").mkdir()
    for index, one in enumerate(pixels):
        image.fromarray(one).save(tmp_path / "photos" / f"{index:02}.png")
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def saved(tmp_path_factory, pixels):
    """A saved model's `path`, and its `outputs` for the pixels."""
    path = tmp_path_factory.mktemp("saved") / "model.gpuq"
    with gpuq.use_reference():
        model = gpuq.quantize_model(small_classifier(), normalized(pixels), check=False, progress=False)
        PREPROCESSING.remember_in(model)
        gpuq.save(model, path)
        return SimpleNamespace(path=path, outputs=model(normalized(pixels)).numpy())


@pytest.fixture
def command(capsys, monkeypatch, tmp_path, reference):
    """Runs `gpuq ...` in `tmp_path`, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        found = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def timm_model(tmp_path_factory):
    """The timm name of a small ResNet on disk, which takes 32-pixel images."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    options = {"channels": (16, 16, 16, 16), "num_classes": 10}
    model = timm.create_model("resnet10t", **options)
    model.pretrained_cfg.update(input_size=(3, 32, 32), crop_pct=0.9, mean=(0.5,) * 3, std=(0.25,) * 3)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(1)
        model(torch.randn(8, 3, 32, 32))
    folder = tmp_path_factory.mktemp("timm")
    timm.models._hub.save_for_hf(model, folder, model_args=options, safe_serialization=True)
    return f"local-dir:{folder}"
