"""The attention layer of DeepSeek-V3.2 and GLM."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from mie_ops.integrations._stored import split_heads
from mie_ops.integrations.vllm._backend import Batch, SparseBackend, pick, store
from mie_ops.integrations.vllm._config import has_fp8_indexer
from mie_ops.integrations.vllm._step import angles, attend, turned


class IndexerCache(DeepseekV32IndexerCache):
    """vLLM's own cache of FP8 and scales, unless start-up chose the model's dtype."""

    def __init__(self, head_dim: int, dtype: torch.dtype, prefix: str, cache_config: Any) -> None:
        config = get_current_vllm_config()
        if not has_fp8_indexer(config):
            head_dim, dtype = config.model_config.hf_config.index_head_dim, config.model_config.dtype
        super().__init__(head_dim, dtype, prefix, cache_config)

    def get_attn_backend(self) -> type[SparseBackend]:
        return SparseBackend


def add_indexer_projections(indexer: Any, hidden_size: int, quant_config: Any, prefix: str) -> None:
    """As the files have them. vLLM would dequantise the first, to join the two."""
    linear = partial(ReplicatedLinear, hidden_size, bias=False)
    indexer.wk = linear(indexer.head_dim, quant_config=quant_config, prefix=f"{prefix}.wk")
    indexer.weights_proj = linear(indexer.n_head, prefix=f"{prefix}.weights_proj")
    indexer.process_weights_after_loading = None


class AbsorbedAttention(MLAAttention):
    """Takes queries into the latent space, and results out of it, by `kv_b_proj` as it is stored."""

    def process_weights_after_loading(self, *_: Any) -> None:
        stored = self.kv_b_proj.stored
        self.to_latent, self.to_values = split_heads(stored.weight, stored.scale, self.num_heads, self.qk_nope_head_dim)


class SparseAttention(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mla_attn.attend, self.mla_attn.attended_size = self.attend, self.num_heads * self.v_head_dim

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None) -> Tensor:
        output: Tensor = self.o_proj.forward(attend(self.mla_attn.layer_name, positions, hidden_states))[0]
        return output

    def attend(self, positions: Tensor, x: Tensor, batches: dict[str, Batch]) -> Tensor:
        layer, norm, rotary = self.mla_attn, self.kv_a_layernorm, self.rotary_emb
        batch, (cos, sin), mode = batches[layer.layer_name], angles(rotary, positions), _mode_of(rotary)
        sizes = self.q_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim
        latent, row = self.fused_qkv_a_proj.forward(x)[0].split_with_sizes(sizes, 1)
        latent = self.q_a_layernorm.forward(latent)
        stages = dict(gamma=norm.weight, epsilon=norm.variance_epsilon, cos=cos, sin=sin, rotary_mode=mode)
        store(layer.kv_cache, batch.slot_mapping, row, **stages)
        if not self.skip_topk:
            layer.impl.topk_indices_buffer[: len(x)] = self._pick(positions, x, latent, batches)[:, 0]
        query = turned(self.q_b_proj.forward(latent)[0].view(len(x), self.num_heads, -1), cos, sin, rotary_mode=mode)
        if not isinstance(layer, AbsorbedAttention):
            # vLLM's own products surround `forward_mqa`. Only a dense prefill, which we decline, would read the rows.
            output = x.new_empty(len(x), layer.attended_size)
            layer.forward_impl(query, row, row, layer.kv_cache, batch, output)
            return output
        plain, rope = query.split_with_sizes((self.qk_nope_head_dim, self.qk_rope_head_dim), 2)
        absorbed = torch.ops.mie_ops.linear.default(plain, *layer.to_latent, None, True)
        attended, _ = layer.impl.forward_mqa((absorbed, rope), layer.kv_cache, batch, layer)
        heads: Tensor = torch.ops.mie_ops.linear.default(attended, *layer.to_values)
        return heads.flatten(1)

    def _pick(self, positions: Tensor, x: Tensor, latent: Tensor, batches: dict[str, Batch]) -> Tensor:
        indexer, rotary = self.indexer, self.indexer_rope_emb
        norm, cache, batch = indexer.k_norm, indexer.k_cache.kv_cache, batches[indexer.k_cache.prefix]
        (cos, sin), stages = angles(rotary, positions), dict(rotary_mode=_mode_of(rotary), rope_first=True)
        key = indexer.wk.forward(x)[0]
        key = torch.ops.mie_ops.layernorm.default(key, [indexer.head_dim], norm.weight, norm.bias, norm.eps)[0]
        store(cache, batch.slot_mapping, key, cos=cos, sin=sin, **stages)
        query = turned(indexer.wq_b.forward(latent)[0].view(len(x), indexer.n_head, -1), cos, sin, **stages)
        return pick(query, indexer.weights_proj.forward(x)[0], cache, batch, indexer.topk_tokens)


def _mode_of(rotary: Any) -> str:
    return "half" if rotary.is_neox_style else "interleave"
