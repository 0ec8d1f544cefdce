import json
import os
import re
import sys

import pytest

from tests.cli.conftest import timm_model  # noqa: F401
from tests.support import DEVICE, ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
for needed in ("ipykernel", "matplotlib", "torchvision", "skimage"):
    pytest.importorskip(needed)

each_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@each_notebook
def test_saved_outputs_are_whole_labelled_and_free_of_paths(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and "from a CPU" in notebook.cells[0].source
    outputs = outputs_of(notebook)
    assert any([output.get("data", {}).pop("image/png", None) for output in outputs])
    assert all(output.output_type != "error" for output in outputs)
    assert not re.findall(r"(?<![\w<])/\w+/\w+", json.dumps(outputs))


@each_notebook
def test_a_notebook_runs_and_draws_its_plot(path, tmp_path, monkeypatch, timm_model):  # noqa: F811
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r"budget=\d+", "budget=2", cell.source).replace("resnet18.a1_in1k", timm_model)
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # they read machine code
    monkeypatch.setenv("GPUQ_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    nbclient.execute(notebook, cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)

    assert any("image/png" in output.get("data", {}) for output in outputs_of(notebook))
    if DEVICE == "cpu":
        assert not (tmp_path / "tuning").exists()
