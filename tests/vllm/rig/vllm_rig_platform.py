"""Makes vLLM's PyPI wheel run on an x86 CPU. It knows nothing of mie_ops."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class RigPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return os.environ.get("TRITON_INTERPRET") != "1"

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(Path(sys.prefix, "lib/vllm_kernels.so"))

    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
