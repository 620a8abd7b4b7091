"""The CANN stand-in, as seen from a process that runs torch_npu on it."""

import ctypes
import json
import os
from contextlib import contextmanager

import torch
import torch_npu  # noqa: F401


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

    def break_function(self, function, status):
        self._library.standinBreak(function.encode(), status)

    def delay(self, function, microseconds):
        self._library.standinDelay(function.encode(), ctypes.c_uint64(microseconds))

    @contextmanager
    def holding(self, function):
        """Whoever calls `function` stays in it until the block ends, or for a minute, so that no test hangs."""
        self.delay(function, 60_000_000)
        try:
            yield
        finally:
            self.delay(function, 0)

    def set_computing(self, computing):
        self._library.standinSetComputing(computing)

    def live_handles(self):
        return self._library.standinLiveDescriptors() + self._library.standinLiveExecutors()
