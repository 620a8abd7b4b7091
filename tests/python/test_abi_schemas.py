"""Calls written for any release keep their meaning. `python tests/abi/refresh.py` adds to the baseline."""

import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "abi"))
import refresh


@pytest.mark.parametrize("file", refresh.LISTS)
def test_the_package_is_what_the_baseline_holds(file):
    current, is_compatible = refresh.LISTS[file]
    assert refresh.broken(refresh.frozen(file), current(), is_compatible) == []
    assert refresh.broken(current(), refresh.frozen(file), is_compatible) == [], "run python tests/abi/refresh.py"


@pytest.mark.parametrize(
    ("file", "before", "after", "allowed"),
    [
        ("mie_ops.h", "  int64_t is_high_precision;\n", "", True),
        ("mie_ops.h", "double keep_prob", "int64_t keep_prob", False),
        ("schemas.txt", ", SymInt align_len=256", "", True),
        ("schemas.txt", "align_len=256", "align_len=128", False),
        ("signatures.txt", "mie_ops.cpu_isa()\n", "", True),
        ("signatures.txt", "mie_ops.cpu_isa()", "mie_ops.removed()", False),
    ],
)
def test_a_refresh_only_adds(file, before, after, allowed, tmp_path, monkeypatch):
    monkeypatch.setattr(refresh, "BASELINE", shutil.copytree(refresh.BASELINE, tmp_path / "baseline"))
    older = refresh.BASELINE / file
    assert before in older.read_text()
    older.write_text(older.read_text().replace(before, after))
    if allowed:
        refresh.refresh()
    else:
        with pytest.raises(SystemExit, match="would break"):
            refresh.refresh()
    assert (before in older.read_text()) == allowed


@pytest.mark.parametrize(
    ("before", "after", "allowed"),
    [
        (") ->", ", int added=0) ->", True),
        (") ->", ", *, Tensor? added=None) ->", True),
        (") ->", ", *, int added) ->", False),
        ("int mode", "int added=0, int mode", False),
        (", int mode=3", "", False),
        ("mode=3", "mode=0", False),
        ("mode=3", "kind=3", False),
        ("int mode", "*, int mode", False),
        ("int mode", "SymInt mode", True),
        ("int[]? sizes", "SymInt[]? sizes", True),
        ("SymInt", "int", False),
        ("int mode", "float mode", False),
        ("int[]? sizes", "SymInt[] sizes", False),
        ("Tensor? bias=None", "Tensor bias", False),
        ("Tensor x", "Tensor(a!) x", False),
        ("-> Tensor", "-> (Tensor, Tensor)", False),
    ],
)
def test_the_schema_check_notices_changes(before, after, allowed):
    old = "ns::op(Tensor x, SymInt length, int[]? sizes, Tensor? bias=None, int mode=3) -> Tensor"
    assert before in old
    assert refresh.schema_is_compatible(old, old.replace(before, after)) == allowed


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(x, y, mode=3, added=0)", True),
        ("(x, y, mode=3, *, added=0)", True),
        ("(x, y, mode=3, *, added)", False),
        ("(x, y, added=0, mode=3)", False),
        ("(y, x, mode=3)", False),
        ("(x, y)", False),
        ("(x, y, mode)", False),
        ("(x, y, mode=0)", False),
        ("(x, y, *, mode=3)", False),
        ("(x, /, y, mode=3)", False),
    ],
)
def test_the_signature_check_notices_changes(new, allowed):
    assert refresh.signature_is_compatible("(x, y, mode=3)", new) == allowed
