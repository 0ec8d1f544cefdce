import csv
import json
import os
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gpuq
from gpuq import gpus
from gpuq.graph.ir import Graph
from gpuq.graph.model import Model
from gpuq.inference import predict
from gpuq.inference.sources import Photos, Rows
from gpuq.inspection.planning import planned_calls
from tests.cli.conftest import PREPROCESSING, in_two_processes, normalized

NAMES = [f"{index:02}.png" for index in range(11)]


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def save_echo(shape, dtype=torch.float32, qparams=None, free=(0,), outputs=lambda x: x):
    """Save a model that returns its input, as echo.gpuq."""
    graph = Graph()
    graph.outputs = outputs(graph.input("x", shape, dtype, qparams, free))
    gpuq.save(Model(graph), "echo.gpuq")
    return "echo.gpuq"


@pytest.mark.parametrize("batch", [1, 4, 100])
def test_a_saved_model_needs_no_options(command, saved, photos, batch):
    printed = command("run", saved.path, photos, "--out", "y.npy", "--batch", batch)
    assert_array_equal(np.load("y.npy"), saved.outputs, strict=True)
    assert Path("y.names.txt").read_text().splitlines() == NAMES
    assert "11 of 11" in printed.out and not printed.err
    assert sorted(os.listdir()) == ["photos", "y.names.txt", "y.npy"]


@pytest.mark.parametrize("bgr", [False, True])
def test_photos_reach_the_first_layer_as_bytes(saved, photos, bgr):
    model, source = gpuq.load(saved.path), Photos(photos, NAMES, replace(PREPROCESSING, bgr=bgr))
    (floats,) = source.batches([range(3)], torch.device("cpu"), 1)
    fed = predict.with_preprocessing(source, model)
    (frames,) = source.batches([range(3)], torch.device("cpu"), 1)
    assert frames.x.dtype == torch.uint8
    assert planned_calls(fed, 3, gpus.typical("sm90"))[0].plan.launches[0].name == "space_to_depth"
    with gpuq.use_reference():
        assert torch.equal(fed(frames.x), model(floats.x))


def test_one_image(command, saved, photos):
    command("run", saved.path, photos / "03.png", "--out", "y.npy")
    assert_array_equal(np.load("y.npy"), saved.outputs[3:4])


def test_csv_holds_every_bit(command, saved, photos):
    command("run", saved.path, photos, "--out", "y.csv")
    header, *rows = rows_of("y.csv")
    assert header == ["input", "class", *(f"output_{index}" for index in range(5))]
    assert [row[:2] for row in rows] == [[name, str(y.argmax())] for name, y in zip(NAMES, saved.outputs)]
    assert_array_equal(np.float32([row[2:] for row in rows]), saved.outputs)


def test_a_result_with_several_axes_has_a_column_for_each_value(command):
    model = save_echo((1, 2, 2))
    np.save("x.npy", np.float32([[[1, 2], [3, 4]]]))
    command("run", model, "x.npy", "--out", "y.csv")
    header = ["input", "output_0_0", "output_0_1", "output_1_0", "output_1_1"]
    assert rows_of("y.csv") == [header, ["0", "1.0", "2.0", "3.0", "4.0"]]
    assert "each class" in command("run", model, "x.npy", "--out", "y.csv", "--top", 1, status=1).err


def test_top_classes(command, saved, photos):
    command("run", saved.path, photos, "--out", "y.csv", "--top", 2)
    header, *rows = rows_of("y.csv")
    scores, classes = torch.from_numpy(saved.outputs).topk(2)
    assert header == ["input", "class_1", "score_1", "class_2", "score_2"]
    assert_array_equal(np.int64([row[1::2] for row in rows]), classes)
    assert_array_equal(np.float32([row[2::2] for row in rows]), scores)


def test_without_a_file_the_best_classes_are_printed(command, saved, photos):
    scores, best = torch.from_numpy(saved.outputs[3]).topk(2)
    lines = command("run", saved.path, photos, "--top", 2).out.splitlines()
    assert lines[3] == f"03.png: class {best[0]} ({scores[0]:.3g}), class {best[1]} ({scores[1]:.3g})"
    model = gpuq.load(saved.path)
    model.metadata["classes"] = [f"n0000000{index} kind\x1b{index}, other name" for index in range(5)]
    gpuq.save(model, "named.gpuq")
    printed = command("run", "named.gpuq", photos / "03.png").out
    assert printed.startswith(f"03.png: kind\\x1b{best[0]} (") and printed.count("kind") == 5
    assert "give --out" in command("run", save_echo((1, 3, 16, 16)), photos, status=1).err


def test_unreadable_files_are_named_and_the_rest_kept(command, saved, photos):
    (photos / "00.png").write_bytes((photos / "00.png").read_bytes()[:200])
    (photos / "01.png").write_text("<html>404</html>")
    (photos / "07.png").write_bytes(b"")
    (photos / "gone.jpg").symlink_to("nowhere")
    (photos / "labels.txt").touch()
    printed = command("run", saved.path, photos, "--out", "y.npz", "--batch", 2, status=3)
    kept = [2, 3, 4, 5, 6, 8, 9, 10]
    assert np.load("y.npz")["inputs"].tolist() == [NAMES[index] for index in kept]
    assert_array_equal(np.load("y.npz")["output"], saved.outputs[kept])
    assert all(name in printed.err for name in ("00.png", "01.png", "07.png", "gone.jpg", "labels.txt"))


def test_a_failed_run_keeps_earlier_results(command, saved, photos):
    for path in photos.iterdir():
        path.write_bytes(b"")
    Path("y.csv").write_text("earlier")
    assert "no input could be read" in command("run", saved.path, photos, "--out", "y.csv", status=1).err
    assert Path("y.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["photos", "y.csv"]


def test_names_stay_text(command, saved, photos):
    plain = ["9.41\u202fAM.png", "a;=1.png", "b\\n.png", "می\u200cروم.png"]
    formulas = [" =1.png", "=1+1.png", "\uff1d1.png"]
    escaped = ['"q".png', 'a,"b"\n[red]é.png', "c\r=1\u2028.png", os.fsdecode(b"z\xff.png")]
    names = sorted(plain + formulas + escaped)
    for old, new in zip(NAMES, names, strict=True):
        (photos / old).rename(photos / new)
    (photos / "\x1b[2J\u202f.png").touch()
    for out in ("y.csv", "y.npz", "y.npy"):
        assert "'\\x1b[2J\u202f.png'" in command("run", saved.path, photos, "--out", out, status=3).err

    assert np.load("y.npz")["inputs"].tolist() == names
    lines = Path("y.names.txt").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line) if name in escaped else line for line, name in zip(lines, names)] == names
    cells = [f"./{name}" if name in formulas else name.replace("\udcff", r"\udcff") for name in names]
    assert [row[0] for row in rows_of("y.csv")[1:]] == cells
    assert b'\n"a;=1.png",' in Path("y.csv").read_bytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_row_that_is_not_finite_is_unreadable(command, saved, pixels, bad):
    x = normalized(pixels).numpy().astype(np.float64)
    x[[1, 4, 5], 2, 3, 4] = bad  # half of one batch, and all of another
    np.save("x.npy", x)
    printed = command("run", saved.path, "x.npy", "--out", "y.npy", "--batch", 2, status=3)
    kept = [0, 2, 3, 6, 7, 8, 9, 10]
    assert_array_equal(np.load("y.npy"), saved.outputs[kept])
    assert np.loadtxt("y.names.txt").tolist() == kept
    assert len(printed.err.splitlines()) == 3 and "row 4 of 'x.npy'" in printed.err


def test_a_result_of_nan_has_no_class(command):
    graph = Graph()
    graph.outputs = graph.add("aten", graph.input("x", (1, 2)), target="sqrt.default")
    gpuq.save(Model(graph), "root.gpuq")
    np.save("x.npy", np.float32([[1, 4], [-1, 4]]))
    command("run", "root.gpuq", "x.npy", "--out", "y.csv")
    assert rows_of("y.csv")[1:] == [["0", "1", "1.0", "2.0"], ["1", "", "nan", "2.0"]]
    command("run", "root.gpuq", "x.npy", "--out", "y.csv", "--top", 1)
    assert rows_of("y.csv")[1:] == [["0", "1", "2.0"], ["1", "", "nan"]]


@pytest.mark.parametrize("form", [np.asarray, np.float64, np.asfortranarray, lambda x: x.astype(">f4")])
def test_arrays(command, saved, pixels, form):
    np.save("x.npy", form(normalized(pixels).numpy()))
    command("run", saved.path, "x.npy", "--out", "y.npy", "--batch", 4)
    assert_array_equal(np.load("y.npy"), saved.outputs, strict=True)
    assert sorted(os.listdir()) == ["x.npy", "y.npy"]


def test_an_array_without_a_batch_axis(command, saved, pixels):
    np.save("x.npy", normalized(pixels)[2].numpy())
    command("run", saved.path, "x.npy", "--out", "y.npy")
    assert_array_equal(np.load("y.npy"), saved.outputs[2:3])


def test_integers_in_give_integers_out_and_floats_give_real_values(command):
    model = save_echo((1, 2), torch.int8, gpuq.QParams(0.5, 3))
    for x in (np.int8([[1, -128], [127, 3]]), np.float32([[1.5, -2], [0, 62]])):
        np.save("x.npy", x)
        command("run", model, "x.npy", "--out", "y.npy")
        assert_array_equal(np.load("y.npy"), x, strict=True)


def test_a_last_batch_that_the_model_does_not_take(command):
    class Squeezing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x = torch.linspace(-1, 1, 18).view(9, 2)
    gpuq.save(model := gpuq.quantize_model(Squeezing(2, 3), x, check=False), "model.gpuq")
    np.save("x.npy", x.numpy())
    command("run", "model.gpuq", "x.npy", "--out", "y.npy", "--batch", "4")
    assert_array_equal(np.load("y.npy"), model(x).numpy())


def test_a_fixed_batch_size(command):
    np.save("x.npy", x := np.arange(14, dtype=np.float32).reshape(7, 2))
    command("run", save_echo((3, 2), free=()), "x.npy", "--out", "y.npy")
    assert_array_equal(np.load("y.npy"), x)


@pytest.mark.parametrize(
    ("keys", "expected"), [(("out", "aux"), None), (("a", "../b"), ["output_0", "output_1"])]
)
def test_several_outputs(command, keys, expected):
    model = save_echo((1, 2), outputs=lambda x: dict.fromkeys(keys, x))
    np.save("x.npy", x := np.float32([[1, 2]]))
    assert ".npz" in command("run", model, "x.npy", "--out", "y.npy", status=1).err
    command("run", model, "x.npy", "--out", "y.npz")
    arrays = {key: value.tolist() for key, value in np.load("y.npz").items()}
    assert arrays == {"inputs": ["0"], **dict.fromkeys(expected or keys, x.tolist())}


@pytest.mark.parametrize(
    "q",
    [
        gpuq.QParams(1 / 128, 128, torch.uint8),
        gpuq.QParams(2 / 255, 127, torch.uint8),
        gpuq.QParams(1 / 255, -128),
        gpuq.QParams(1.0, -128),
    ],
    ids=str,
)
def test_pixels_are_the_integers_of_a_tflite_input(command, photos, pixels, q):
    pytest.importorskip("tflite")
    litert = pytest.importorskip("tests.oracles.litert")
    file = litert.File()
    flat = file.op("RESHAPE", [file.input((1, 16, 16, 3), q), [1, 768]], q)
    Path("model.tflite").write_bytes(file.finish(flat))
    assert not command("run", "model.tflite", photos, "--out", "y.npy").err
    stored = pixels.reshape(11, 768).astype(np.float32) - 128 * (q.dtype == torch.int8)
    assert_array_equal(np.load("y.npy"), (stored - q.zero_point) * np.float32(q.scale))


def test_a_model_that_cannot_take_the_images(command, photos):
    words = (photos, "--out", "y.npy", "--size", 20)
    assert "of size (16, 16)" in command("run", save_echo((1, 3, 16, 16)), *words, status=1).err
    assert "not a batch of images" in command("run", save_echo((1, 40)), *words, status=1).err


def test_plain_uint8_input(command, photos, pixels):
    command("run", save_echo((1, 16, 16, 3), torch.uint8), photos, "--out", "y.npy")
    assert_array_equal(np.load("y.npy"), pixels, strict=True)


def test_a_guess_is_announced_and_options_replace_it(command, photos, pixels):
    model = save_echo((1, 3, 8, 8), free=(0, 2, 3))
    assert "--size 8 8 --mean 0.485 0.456 0.406" in command("run", model, photos, "--out", "y.npy").err
    assert "both" in command("run", model, photos, "--out", "y.npy", "--mean", 0, status=1).err
    options = ("--size", 16, "--mean", 0.5, "--std", 0.25, "--bgr")
    assert not command("run", model, photos, "--out", "y.npy", *options).err
    expected = (pixels[..., ::-1] / np.float32(255) - 0.5) * 4
    assert_array_equal(np.load("y.npy"), expected.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent --out y.npy", "no file or folder 'absent'"),
        ("empty --out y.npy", "no images in 'empty'"),
        ("photos --out y.txt", "must end in"),
        ("photos --out absent/y.npy", "not a folder"),
        ("photos --out y.npy --top 3", "needs a .csv"),
        ("photos --out y.npy --std 0", "std must be positive"),
        ("photos --out y.npy --mean 1 2", "mean must be one finite number, or 3"),
        ("photos --out y.npy --crop 87.5", "crop must be"),
        ("photos --out y.npy --size 99999", "size must be"),
        ("photos --out y.npy --device cuda:99", "CUDA devices"),
        ("photos --out y.npy --device gpu", "must be cpu, cuda"),
        ("x.npy --out ./x.npy", "would overwrite"),
        ("x.npy --out y.npy --mean 0", "is for images"),
        ("x.npy --out y.npy", "has shape (2, 16, 16, 3), but the model takes (any, 3, "),
        ("bytes.npy --out y.npy", "holds uint8, but the model takes floats"),
        ("x.npz --out y.npy", "archive of arrays"),
        ("none.npy --out y.npy", "holds no values"),
        ("short.npy --out y.npy", "not a whole .npy file"),
        ("objects.npy --out y.npy", "not a whole .npy file"),
        ("blank.npy --out y.npy", "not a whole .npy file"),
    ],
)
def test_a_mistake_gets_one_line(command, saved, photos, words, cause):
    os.mkdir("empty")
    np.save("x.npy", np.zeros((2, 16, 16, 3)))
    np.save("bytes.npy", np.zeros((2, 3, 16, 16), np.uint8))
    np.save("none.npy", np.zeros((0, 3, 16, 16)))
    np.save("objects.npy", np.array([{}]))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("blank.npy").touch()
    np.savez("x.npz", x=np.zeros((2, 3, 16, 16)))
    before = sorted(os.listdir())
    (line,) = command("run", saved.path, *words.split(), status=1).err.splitlines()
    assert line.startswith("gpuq run: error: ") and cause in line
    assert sorted(os.listdir()) == before


def test_reading_runs_ahead_but_not_far(tmp_path, saved, monkeypatch):
    np.save(tmp_path / "x.npy", np.zeros((50, 3, 16, 16)))
    source = Rows(tmp_path / "x.npy", gpuq.load(saved.path).inputs[0])
    read, reads = source._read, threading.Semaphore(0)
    monkeypatch.setattr(source, "_read", lambda group: (reads.release(), read(group))[1])
    groups = ([index] for index in range(50))
    batches = source.batches(groups, torch.device("cpu"), threads=2)
    assert next(batches).names == ["0"]
    assert all(reads.acquire(timeout=60) for _ in range(3))
    assert next(groups) == [3]


def test_two_processes_write_the_same_file(command, saved, photos):
    (photos / "04.png").write_bytes(b"")  # in the second process's first batch
    words = ["run", saved.path, photos, "--batch", 4, "--device", "cpu", "--out"]
    command(*words, "alone.csv", status=3)
    result = in_two_processes(*words, "shared.csv")
    assert "10 of 11 rows" in result.stdout and "2 cpu processes" in result.stdout, result.stderr
    assert result.returncode != 0 and result.stderr.count("cannot read '04.png'") == 1
    assert Path("shared.csv").read_bytes() == Path("alone.csv").read_bytes()
