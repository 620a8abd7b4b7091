"""Loads torch_npu on the CANN stand-in, and checks after each test that nothing leaked or was misused."""

import ctypes
import json
import os

import pytest
import torch
import torch_npu  # noqa: F401

import mie_ops  # noqa: F401


class Standin:
    """The controls of tests/rust/cann_standin/cpp/control.h."""

    def __init__(self):
        self._library = ctypes.CDLL(os.path.join(os.environ["ASCEND_HOME_PATH"], "lib64/libascendcl.so"))
        self._library.standinJournalJson.restype = ctypes.c_char_p

    def reset(self):
        torch.npu.synchronize()
        self._library.standinReset()

    def journal(self):
        return json.loads(self._library.standinJournalJson())

    def launches(self):
        torch.npu.synchronize()
        return self.journal()["launches"]

    def fail(self, function, status):
        self._library.standinFail(function.encode(), ctypes.c_uint64(0), status)

    def delay(self, function, microseconds):
        self._library.standinDelay(function.encode(), ctypes.c_uint64(microseconds))

    def live_handles(self):
        return self._library.standinLiveDescriptors() + self._library.standinLiveExecutors()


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
