"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
from markdown_it import MarkdownIt

from gpuq.cli import parser
from tests.support import ROOT, run_python

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torchvision", "timm", "torchao", "onnx", "onnxruntime", "tflite", "matplotlib", "PIL")


def blocks(page, *languages):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token for token in tokens if token.type == "fence" and token.info.strip() in languages]


def pages_with(*languages):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, *languages)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_examples_run_in_order(page, tmp_path):
    lines = []
    for block in blocks(page, "python"):  # at the page's own line numbers, for the traceback
        lines += [""] * (block.map[0] + 1 - len(lines)) + block.content.splitlines()
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text("\n".join(lines), encoding="utf-8")
    result = run_python(script, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}, timeout=600)
    for missing in set(re.findall(r"No module named '(\w+)'", result.stderr)).intersection(OPTIONAL):
        pytest.importorskip(missing)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", pages_with("sh", "bash"))
def test_commands_parse(page):
    for block in blocks(page, "sh", "bash"):
        text = block.content.replace("\\\n", " ")
        for arguments in re.findall(r"(?:^|bin/|-m )gpuq ([^\n>|&;]+)", text, re.MULTILINE):
            words = shlex.split(arguments, comments=True)
            if "--help" not in words:
                assert parser().parse_args(words).command == words[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    targets = [child.attrGet("href") or child.attrGet("src") for t in tokens for child in t.children or ()]
    paths = [target.partition("#")[0] for target in targets if target and "://" not in target]
    assert [path for path in paths if not (page.parent / path).exists()] == []
