import os
import re
import sys

import pytest

from tests.support import DEVICE, ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
for needed in ("ipykernel", "matplotlib", "torchvision"):
    pytest.importorskip(needed)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_its_plot(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "notebooks are kept without outputs"
    for cell in notebook.cells:
        cell.source = re.sub(r"budget=\d+", "budget=2", cell.source)
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # they read machine code
    monkeypatch.setenv("GPUQ_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    nbclient.execute(notebook, cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    if DEVICE == "cpu":
        assert not (tmp_path / "tuning").exists()
