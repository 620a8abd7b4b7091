"""`python -m mie_ops`, on a machine without CANN. tests/ascend runs it on the stand-in."""

import importlib.util
import math
import os
import subprocess
import sys

import pytest
import torch

import mie_ops
from mie_ops import __main__
from support.private import RECORDS, info, library, selftest

without_npu = pytest.mark.skipif(
    importlib.util.find_spec("torch_npu") is not None or info.backend_support().available,
    reason="this machine has torch_npu or CANN",
)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(os, "environ", os.environ.copy())
        monkeypatch.setattr(sys, "argv", ["mie_ops", *arguments])
        return __main__.main(), *capsys.readouterr()

    return run


def rows(output):
    """The words after each operator's name."""
    lines = (line.split() for line in output.splitlines())
    return {words[0]: words[1:] for words in lines if words and words[0] in library.OPERATORS}


@pytest.mark.slow
@without_npu
def test_info_gives_versions_and_says_why_ascend_is_missing(tmp_path):
    result = subprocess.run([sys.executable, "-m", "mie_ops", "info"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for fact in (mie_ops.__version__, torch.__version__, mie_ops.cpu_isa(), "CANN was not found", "libascendcl.so"):
        assert fact in result.stdout
    assert {name: row[:2] for name, row in rows(result.stdout).items()} == {
        name: ["yes", "no:"] for name in library.OPERATORS
    }


def test_selftest_passes_every_operator_on_the_cpu(command):
    status, output, _ = command("selftest", "--device", "cpu")
    assert {name: row[0] for name, row in rows(output).items()} == dict.fromkeys(library.OPERATORS, "ok")
    assert status == 0


@without_npu
@pytest.mark.parametrize(("device", "reason"), [("npu", "torch_npu"), ("npu:1", "torch_npu"), ("cuda", "must be npu")])
def test_selftest_says_why_it_cannot_use_a_device(command, device, reason):
    status, output, errors = command("selftest", "--device", device)
    assert (status, output) == (2, "")
    assert f"cannot run on {device}" in errors and reason in errors


def test_selftest_reports_wrong_answers_and_errors_and_goes_on(command, monkeypatch):
    honest = selftest._call

    def faulty(name, arguments):
        outputs = honest(name, arguments)
        if name == "adaln" and arguments["x"].dtype == torch.bfloat16:
            outputs[0][1, 2, 3] += 1
        if name == "layernorm":
            raise RuntimeError("layernorm: the kernel\nfaulted")
        return outputs

    monkeypatch.setattr(selftest, "_call", faulty)
    status, output, _ = command("selftest", "--device", "cpu")
    assert {name for name, row in rows(output).items() if row[0] != "ok"} == {"adaln", "layernorm"}
    assert rows(output)["layernorm"] == ["FAILED", "the", "kernel", "faulted", f"[{mie_ops.cpu_isa()}]"]
    assert status == 1 and f"{len(library.OPERATORS) - 2} ok, 2 failed" in output


@pytest.mark.parametrize(
    ("actual", "expected", "difference"),
    [
        ([1.0, -math.inf, 4.0], [2.0, -math.inf, 4.0], 0.25),
        ([math.nan], [1.0], math.inf),
        ([0.0], [-math.inf], math.inf),
        ([1.0], [0.0], math.inf),
        ([1000, 2], [1001, 2], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([], [], 0),
    ],
)
def test_the_difference_hides_nothing(actual, expected, difference):
    assert selftest.difference(torch.tensor(actual), torch.tensor(expected)) == difference


def test_picks_may_differ_only_among_equal_scores():
    arguments = RECORDS["lightning_indexer"].sample()
    arguments["key"][:, 1::2] = arguments["key"][:, ::2]
    picks = torch.ops.mie_ops.lightning_indexer(**arguments)[0]

    def difference(slots, keys):
        changed = picks.clone()
        changed[0, -1, 0, slots] = keys
        return selftest._selection_difference(arguments, changed, picks)

    best = picks[0, -1, 0]
    assert difference([0, 1], best[[1, 0]]) == 0
    assert difference([0, 2047], best[[2047, 0]]) > selftest.TOLERANCE
    assert difference([1], best[0]) == difference([5], -1) == difference([5], 10**6) == math.inf
