"""The manual is run and its links are followed.

The ```python blocks of a page run in order, as one script in a fresh process. A block that cannot run here opts out
where the reader sees it, with a first line such as `# Needs an NPU.` or `# Needs two ranks: start it with torchrun.`
A block that names torch_npu, torchair or the npu device says as much already; tests/ascend runs those.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

from mie_ops._torch.library import OPERATORS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^ *```(?P<language>\S*)[^\n]*\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)
OPTS_OUT = re.compile(r"""\A# Needs |\btorch[._]npu\b|\btorchair\b|\.npu\(|["']npu(:\d+)?["']""")


def script_of(text):
    """The blocks that run, each at its own line, so that a traceback's line numbers are the page's."""
    script = ""
    for block in FENCE.finditer(text):
        code = textwrap.dedent(block["code"])
        if block["language"] == "python" and not OPTS_OUT.search(code):
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n")) + code
    return script


def anchors(text):
    headings = re.findall(r"^#+ +(.*)", FENCE.sub("", text), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    patterns = [r"\]\(([^)\s]+)", r"(?m)^\[[^\]]+\]: +(\S+)", r'(?:src|href)="([^"]+)"']
    broken = []
    for link in (link for pattern in patterns for link in re.findall(pattern, prose)):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target.read_text())):
            broken.append(link)
    return broken


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.name}.py"
    # A one-line prelude in place of the page's title makes the examples' random inputs the same on every run.
    script.write_text("__import__('torch').manual_seed(0)" + script_of(page.read_text()))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("name", OPERATORS)
def test_documented_schema_is_the_registered_one(name):
    references = ("caches", "deepseek", "diffusion", "hstu", "mindie", "training", "weights")
    text = "".join(page.read_text() for page in PAGES if page.stem in references)
    [written] = re.findall(rf"^{name}\(Tensor.*?-> [^\n]*", text, re.MULTILINE | re.DOTALL)
    documented = torch._C.parse_schema("mie_ops::" + written.replace("MAX", str(2**63 - 1)))
    assert str(documented) == str(getattr(torch.ops.mie_ops, name).default._schema)


def test_only_marked_blocks_are_left_out():
    blocks = ["a = 1", "# Needs an NPU.\nb = 2", "c = x.to('npu')", "d = npu_lightning_indexer"]
    text = "# Title\n" + "".join(f"```python\n{code}\n```\n" for code in blocks) + "```text\ne\n```\n"
    lines = script_of(text).splitlines()
    assert {at + 1: line for at, line in enumerate(lines) if line} == {3: blocks[0], 13: blocks[3]}


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b_c`, d\n[1](#a-b_c-d) [2](page.md#e) ![3](gone.png) [4](https://example.org) `f[0](x)`\n")
    assert broken_links(page) == ["page.md#e", "gone.png"]
