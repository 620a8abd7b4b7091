"""The manual's NPU examples run as written."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[3] / "docs"


@pytest.mark.parametrize("page", ["ascend.md", "ascend-graphs.md"])
def test_examples_run(page):
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(block, page, "exec"), names)
    assert names["out"].device.type == "npu"
    assert names["out"].cpu().isfinite().all()
