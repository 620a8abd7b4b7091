"""vLLM's own models, built with our attention layer. vLLM imports this only to run one of them."""

from functools import partial
from typing import Any

from torch import nn
from vllm.model_executor.layers import mla
from vllm.model_executor.models import deepseek_mtp, deepseek_v2

from mie_ops.integrations.vllm._backend import SparseBackend
from mie_ops.integrations.vllm._layer import IndexerCache, SparseAttention
from mie_ops.integrations.vllm._replace import replaced


def _build(construct: Any, vllm_config: Any, prefix: str) -> None:
    """The models name their parts deep inside their constructors, so those names are lent for one construction."""
    parts: dict[str, Any] = {
        "MultiHeadLatentAttentionWrapper": SparseAttention,
        "DeepseekV32IndexerCache": IndexerCache,
        # vLLM's FP8 scoring is never called, and building it would queue Triton kernels for compilation.
        "SparseAttnIndexer": nn.Identity,
    }
    with (
        replaced(deepseek_v2, **parts),
        replaced(mla, MLAAttention=partial(mla.MLAAttention, attn_backend=SparseBackend)),
    ):
        construct(vllm_config=vllm_config, prefix=prefix)


class DeepseekV32ForCausalLM(deepseek_v2.DeepseekV3ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        _build(super().__init__, vllm_config, prefix)


class GlmMoeDsaForCausalLM(deepseek_v2.GlmMoeDsaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        _build(super().__init__, vllm_config, prefix)


class DeepseekV32MTPModel(deepseek_mtp.DeepSeekMTP):
    """The layer that drafts tokens, for both families."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        _build(super().__init__, vllm_config, prefix)
