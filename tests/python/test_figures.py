"""The generated blocks of the manual, filled from made-up results. Nothing here is timed."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ORIGINS = {"operators": {"machine": "Some CPU", "commit": "abc1234", "versions": "Python 3"}}
REASONS = {"linear-lost": "It decodes.", "Wan": "It is short."}


def operator(name, operator, peer, seconds):
    return dict(name=name, operator=operator, shape="small", ours=1, peers={peer: seconds}, limit=1, limit_kind="FMA")


def job(title, gain):
    return dict(title=title, stock=dict(float32=1, bfloat16=gain), ours=dict(float32=0.5, bfloat16=1))


STEP = dict(model="V3.2", experts=32, depth=61, name="decode", tokens=1, whole=2, layer=1, kernels=1, limit=1, head=1)
COST = dict(seconds=1, attention=0.5, bytes=1 << 20)
RESULTS = {
    "operators": dict(
        machine="Some CPU",
        peak_flops=1e11,
        results=[
            operator("linear-won", "linear", "ggml bf16", 3),
            operator("linear-lost", "linear", "ggml bf16", 0.5),
            operator("norm-lost", "layernorm", "eager", 0.8),
        ],
    ),
    "scaling": dict(
        ratios=[dict(name="longer", case=2, base=1, ratio=2, expected="about 2")],
        costs=[dict(name="la", seconds=dict(no_grad=1e-5))],
    ),
    "cores": "| Ideal cores |\n| --- |\n| 8 |\n",
    "pretrained": [job("Smol, a prompt", 7), job("Smol, a token", 1.5)],
    "accelerated": [job("Tiny", 0.9)],
    "sparsity": [dict(title="dense", kept=1, cosine=1, error=0, attention=1, model=2)],
    "layers": [dict(title="Wan", variant=", sparse", tokens=8, before=COST, after=COST | dict(seconds=2))],
    "serving": dict(
        versions="vLLM 1",
        context=64,
        reason="",
        steps=[STEP | dict(is_ours=True, stock=9), STEP | dict(is_ours=False, stock=None)],
    ),
}


@pytest.fixture
def pages(monkeypatch, tmp_path):
    """The module, with a copy of its pages in tmp_path."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("pages")
    (tmp_path / "docs").mkdir()
    for name in module.PAGES:
        shutil.copy(ROOT / name, tmp_path / name)
    return module


def test_every_block_is_filled_and_no_lost_row_is_hidden(pages, tmp_path):
    pages.write(tmp_path, RESULTS, ORIGINS, REASONS)
    readme, manual = ((tmp_path / name).read_text() for name in pages.PAGES)
    assert pages.MISSING not in readme + manual
    for figure in ("4.5x in decode", "7.0x for a prompt; 1.50x for a token", "0.50x to 3.0x, median 1.75x", "Some CPU"):
        assert figure in readme
    assert "abc1234" in manual
    assert dict(
        re.findall(r"^- \*\*(.+)\*\*: (.+)", "\n".join(pages.blocks(RESULTS, ORIGINS, REASONS).values()), re.M)
    ) == {
        "linear-lost": "It decodes.",
        "norm-lost": "The reason has not been found.",
        "Tiny": "The reason has not been found.",
        "Wan, sparse": "It is short.",
    }
    assert "0.50x to 3.0x" in (tmp_path / pages.CHART).read_text()
    assert pages.PICTURE in readme and "A V3.2 layer in vLLM" in (tmp_path / pages.PICTURE).read_text()


def test_no_figure_of_an_earlier_run_remains(pages, tmp_path):
    pages.write(tmp_path, RESULTS, ORIGINS, REASONS)
    pages.write(tmp_path, {}, {}, {})
    for name in pages.PAGES:
        assert {block[0].split("\n\n")[1] for block in pages.BLOCK.finditer((tmp_path / name).read_text())} == {
            pages.MISSING
        }
    assert not any((tmp_path / name).exists() for name in (pages.CHART, pages.PICTURE))


@pytest.mark.parametrize("name", ["unknown", "calls"])
def test_an_unknown_or_repeated_block_is_refused(pages, tmp_path, name):
    readme = tmp_path / "README.md"
    readme.write_text(text := f"{readme.read_text()}\n<!-- figures: {name} -->\n<!-- end -->\n")
    with pytest.raises(ValueError, match="but must have"):
        pages.write(tmp_path, RESULTS, ORIGINS, REASONS)
    assert readme.read_text() == text


def test_every_row_belongs_to_one_job(pages):
    workloads = importlib.import_module("workloads")
    listed = [operator for titles in workloads.JOBS.values() for operators in titles.values() for operator in operators]
    assert sorted(listed) == sorted({row.operator for row in workloads.ROWS})
