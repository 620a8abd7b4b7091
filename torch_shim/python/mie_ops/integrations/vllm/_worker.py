"""The worker for a vLLM that has no Triton for the CPU, such as its PyPI wheel."""

from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from mie_ops.integrations.vllm import _bookkeeping
from mie_ops.integrations.vllm._config import choose_runner_without_triton

# Where vLLM's C++ library registers its operators.
_VLLM_NAMESPACE = "_C"


class Worker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        choose_runner_without_triton()
        sampler.apply_top_k_top_p = _keep_top
        kernels = getattr(torch.ops, _VLLM_NAMESPACE)
        if not hasattr(kernels, "post_update_cpu"):
            for name in _bookkeeping.__all__:
                setattr(_cpu_ops, name, getattr(_bookkeeping, name))
        if not hasattr(kernels, "init_cpu_memory_env"):
            # It binds memory to a NUMA node. Pinned threads fill their own node first without it.
            vars(kernels)["init_cpu_memory_env"] = lambda nodes: None
        super().__init__(*args, **kwargs)


def _keep_top(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: Any) -> Tensor:
    """A request's `top_k` and `top_p`."""
    if k is None and p is None:
        return logits
    kept: Tensor = torch.ops.mie_ops.apply_top_k_top_p_custom(logits, p, k, torch.empty_like(logits))
    return kept
