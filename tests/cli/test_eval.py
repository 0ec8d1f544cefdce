import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gpuq
from gpuq.inference import classes
from gpuq.inference.accuracy import Accuracy, Share
from tests.cli.conftest import in_two_processes, normalized, small_classifier
from tests.cli.test_quantize import export
from tests.cli.test_run import save_echo

NAMES = ["n01440764 tench, Tinca tinca", "n02012849 crane", "n03126707 crane", "Café au lait", "tabby cat"]


@pytest.fixture
def sort_photos(photos, saved):
    """Moves each photo into its class's folder. The model is right about all but the first three."""
    labels = saved.outputs.argmax(1)
    labels[:3] = saved.outputs[:3].argmin(1)

    def sort(folders):
        for index, label in enumerate(labels):
            (photos / folders[label] / "more").mkdir(parents=True, exist_ok=True)
            (photos / f"{index:02}.png").rename(photos / folders[label] / "more" / f"{index:02}.png")
        return photos

    return sort


@pytest.mark.parametrize(
    "folders",
    [
        ["0", "01", "2", "003", "4"],
        ["n01440764", "n02012849", "n03126707", "Café au lait", "tabby cat"],
        ["Tinca_tinca", "n02012849", "n03126707 crane", "cafe\u0301_au_lait", "Tabby_Cat"],
    ],
)
def test_accuracy(command, saved, sort_photos, folders):
    Path("names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    printed = command("eval", saved.path, sort_photos(folders), "--classes", "names.txt", "--batch", 4)
    assert "72.73% (43.4% to 90.3%)  100.00% (74.1% to 100.0%)" in printed.out and not printed.err


def test_the_interval_is_wilsons():
    assert Share(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Share(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


def test_ties_go_to_the_lower_class_and_nan_is_wrong():
    scores = np.zeros((5, 7))
    scores[4, 3] = np.nan
    assert Accuracy.of(scores, np.array([0, 1, 4, 5, 0])) == Accuracy(Share(1, 5), Share(3, 5))


@pytest.mark.parametrize(
    ("folders", "names", "cause"),
    [
        (["cats", "dogs"], None, "does not know its classes' names"),
        (["1", "5"], NAMES, "'5' is no class"),
        (["tench", "dog"], NAMES, r"1 of 2 folders \('dog'\) name no class"),
        (["0", "tench"], NAMES, r"\('0'\) name no class"),
        (["crane"], NAMES, r"any of the classes \[1, 2\]"),
        (["Cardigan"], ["Cardigan, Cardigan Welsh corgi", "cardigan"], r"any of the classes \[0, 1\]"),
        (["0", "3"], ["0", "1", "10", "2", "other"], r"\('3'\) name no class"),
    ],
)
def test_folders_are_never_guessed(folders, names, cause):
    with pytest.raises(ValueError, match=cause):
        classes.of_folders(folders, names, 5)


def test_classes_that_are_named_by_numbers_keep_their_order():
    assert classes.of_folders(["2", "10"], ["0", "1", "10", "2"], 4) == {"2": 3, "10": 2}


@pytest.mark.parametrize(
    "text",
    ["cat\nsea lion", "\ufeffcat \r\nsea lion\r\n\r\n", "0  cat\n1  sea lion\n", "1: sea lion\n0: cat\n"],
)
def test_a_list_of_classes(tmp_path, text):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert classes.read(tmp_path / "names.txt") == ["cat", "sea lion"]


def test_imagenets_classes():
    pytest.importorskip("timm")
    names = classes.imagenet()
    assert classes.of_folders(["n01440764", "toilet_tissue"], names, 1000) == {
        "n01440764": 0,
        "toilet_tissue": 999,
    }


def test_sorted_folders_and_unreadable_photos(command, saved, sort_photos):
    photos = sort_photos(["B", "a", "b10", "b2", "c"])
    for folder in ["B", "a", "b10", "b2", "c"]:
        (photos / folder).mkdir(exist_ok=True)
        (photos / folder / "broken.jpg").touch()
    assert "--classes folders" in command("eval", saved.path, photos, status=1).err
    figures = json.loads(command("eval", saved.path, photos, "--classes", "folders", "--json", status=3).out)
    assert (figures["inputs"], figures["unreadable"], figures["top_1"]["value"]) == (11, 5, 8 / 11)


def test_against_a_float_model(command, photos, pixels):
    pytest.importorskip("matplotlib")
    source = export(pixels)
    command("quantize", source, photos, "--out", "m.gpuq", "--no-check", "--mean", 0, "--std", 1)
    words = ("eval", "m.gpuq", photos, "--against", source, "--batch", 4)
    figures = json.loads(command(*words, "--json", "--plot", "errors.png").out)
    x = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    actual, expected = gpuq.load("m.gpuq")(x), small_classifier()(x).detach()
    errors = (actual - expected).square().mean(1)
    (output,) = figures["outputs"].values()
    assert output["error"] == pytest.approx(float(errors.mean().sqrt() / expected.std(correction=0)), 1e-3)
    assert figures["most_changed"][0]["input"] == f"{errors.argmax():02}.png"
    assert len(figures["layers"]) == 3 and "top_1" not in figures
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")
    assert "clipped" in command(*words).out and "clipped" not in command(*words, "--no-layers").out


def test_a_comparison_goes_on_without_labels(command, timm_model, sort_photos):
    photos = sort_photos(list("abcde"))
    command("quantize", timm_model, photos, "--out", "m.gpuq", "--no-check", "--count", 4)
    printed = command("eval", "m.gpuq", photos, "--against", timm_model, "--no-layers")
    assert "giving no accuracy" in printed.err and "agreement" in printed.out and "top-1" not in printed.out


def test_mistakes(command, saved, photos, pixels):
    def error(*words):
        (line,) = command("eval", *words, status=1).err.splitlines()
        return line

    np.save("x.npy", normalized(pixels).numpy())
    assert "no subfolder for each class" in error(saved.path, photos)
    assert "no subfolder for each class" in error(saved.path, "x.npy")
    assert "needs --against" in error(saved.path, photos, "--plot", "a.png")
    assert "would overwrite" in error(
        saved.path, photos, "--against", saved.path, "--plot", photos / "00.png"
    )
    assert "float model takes (1, 40)" in error(saved.path, photos, "--against", save_echo((1, 40)))
    (photos / "0").mkdir()
    (photos / "00.png").rename(photos / "0" / "00.png")
    assert "'01.png' lies outside" in error(saved.path, photos)
    assert "scores each class" in error(save_echo((1, 3, 16, 16)), photos, "--mean", 0, "--std", 1)
    for contents, cause in (
        (b"a\nb", "lists 2 classes, but the model scores 5"),
        (b"\xff\xfea\0", "not UTF-8"),
    ):
        Path("names.txt").write_bytes(contents)
        assert cause in error(saved.path, photos, "--classes", "names.txt")


def test_two_processes_give_the_same_figures(command, saved, sort_photos):
    words = ["eval", saved.path, sort_photos(list("01234")), "--against", saved.path, "--batch", 4, "--json"]
    result = in_two_processes(*words, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert result.stdout == command(*words, "--device", "cpu").out
