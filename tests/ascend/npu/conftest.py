"""Loads torch_npu on the CANN stand-in, and checks after each test that nothing leaked or was misused."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from controls import Standin

import mie_ops


@pytest.fixture(autouse=True)
def standin():
    standin = Standin()
    standin.reset()
    before = standin.live_handles()
    yield standin
    torch.npu.synchronize()
    assert standin.journal()["violations"] == []
    assert standin.live_handles() == before


@pytest.fixture
def set_up():
    """Which of run.sh's set-ups this process is."""
    chip = "950" if torch.npu.get_device_name().startswith("Ascend950") else "a2"
    return os.environ.get("MIE_OPS_ASCEND_INDEXER", chip)


@pytest.fixture
def in_child(tmp_path):
    """Runs a script in a new process, for what torch_npu reads once or never recovers from. Gives its output.

    To play another torch_npu, a copy of the shim looks up other symbols in place of those in `renamed`.
    """

    def run(script, renamed=None, **variables):
        for old, new in (renamed or {}).items():
            if not (tmp_path / "mie_ops").exists():
                shutil.copytree(Path(mie_ops.__file__).parent, tmp_path / "mie_ops")
            shim = tmp_path / "mie_ops/lib/libmie_ops_torch.so"
            assert old.encode() in shim.read_bytes()
            shim.write_bytes(shim.read_bytes().replace(old.encode(), new.encode().ljust(len(old), b"\0")))
        prelude = "import calls, controls, pytest, torch\nstandin = controls.Standin()\n"
        path = f"{tmp_path}:{Path(__file__).parents[1]}"
        command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(
            command, env=os.environ | variables | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
