"""A vLLM plugin for the tests. It knows nothing of mie_ops."""

import os
import sys
from pathlib import Path

import torch
from vllm.model_executor.models import registry


def register():
    # vLLM starts an interpreter to inspect each model class, only so as not to initialise CUDA.
    registry._run_in_subprocess = lambda inspect: inspect()
    if os.environ.get("RIG_KERNELS") == "1":
        torch.ops.load_library(Path(sys.prefix, "lib/vllm_kernels.so"))
