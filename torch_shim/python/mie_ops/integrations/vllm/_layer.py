"""One attention layer. Its weights and matrix products are vLLM's. T tokens, N heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from mie_ops.integrations.vllm._backend import SparseBackend, pick, store
from mie_ops.integrations.vllm._config import has_fp8_indexer


class IndexerCache(DeepseekV32IndexerCache):
    """vLLM's own cache of FP8 and scales, unless start-up chose the model's dtype."""

    def __init__(self, head_dim: int, dtype: torch.dtype, prefix: str, cache_config: Any) -> None:
        config = get_current_vllm_config()
        if not has_fp8_indexer(config):
            head_dim, dtype = config.model_config.hf_config.index_head_dim, config.model_config.dtype
        super().__init__(head_dim, dtype, prefix, cache_config)

    def get_attn_backend(self) -> type[SparseBackend]:
        return SparseBackend


class SparseAttention(MultiHeadLatentAttentionWrapper):
    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None) -> Tensor:
        sizes = (self.q_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim)
        query_latent, row = self.fused_qkv_a_proj(hidden_states)[0].split(sizes, dim=1)
        query_latent = self.q_a_layernorm(query_latent)
        query = self.q_b_proj(query_latent)[0].unflatten(1, (self.num_heads, -1))
        tables = _rotate(self.rotary_emb, positions, query[..., self.qk_nope_head_dim :])
        if llama_4_scaling is not None:
            query *= llama_4_scaling
        index = [] if self.skip_topk else self._index(positions, hidden_states, query_latent)
        modes = _mode_of(self.rotary_emb), _mode_of(self.indexer_rope_emb) if index else ""
        norm, name = self.kv_a_layernorm, self.mla_attn.layer_name
        attended = _attend(
            query, [row, norm.weight, *tables], index, norm.variance_epsilon, *modes, name, self.v_head_dim
        )
        output: Tensor = self.o_proj(attended)[0]
        return output

    def _index(self, positions: Tensor, hidden_states: Tensor, query_latent: Tensor) -> list[Tensor]:
        """The indexer's queries [T, N, size], weights [T, N], and keys [T, size] with the tables that will turn them.

        The model's positive factors on the weights are left out, since they cannot change a pick.
        """
        indexer, rope = self.indexer, self.qk_rope_head_dim
        query = indexer.wq_b(query_latent)[0].unflatten(1, (indexer.n_head, -1))
        key, weights = indexer.wk_weights_proj(hidden_states)[0].split((indexer.head_dim, indexer.n_head), dim=1)
        return [query, weights, indexer.k_norm(key), *_rotate(self.indexer_rope_emb, positions, query[..., :rope])]


def _mode_of(rotary: Any) -> str:
    return "half" if rotary.is_neox_style else "interleave"


def _rotate(rotary: Any, positions: Tensor, query: Tensor) -> list[Tensor]:
    """Turns `query` [T, N, size] in place, and gives the cosines and sines, [T, size] each."""
    once = rotary.cos_sin_cache[positions].unflatten(1, (2, -1))
    cos, sin = (once.repeat(1, 1, 2) if rotary.is_neox_style else once.repeat_interleave(2, 2)).unbind(1)
    query[:] = torch.ops.mie_ops.npu_rotary_mul.default(query, cos[:, None], sin[:, None], _mode_of(rotary))
    return [cos, sin]


@torch.library.custom_op("mie_ops_private::vllm_attend", mutates_args=())
def _attend(
    query: Tensor,
    latent: list[Tensor],
    index: list[Tensor],
    epsilon: float,
    latent_mode: str,
    index_mode: str,
    layer_name: str,
    value_size: int,
) -> Tensor:
    """Stores the new rows, picks, and attends: [T, N * value size].

    vLLM compiles the whole model as one graph, which cannot see the caches or the buffer of picks. Being one operator
    keeps these three steps in order, and each layer's output keeps the layers in order.
    """
    batch, layer, cache, _ = get_attention_context(layer_name)
    output = query.new_zeros(len(query), query.shape[1] * value_size)
    if batch is None:  # a warm-up, before there are caches
        return output
    tokens = batch.num_actual_tokens
    row, gamma, cos, sin = latent
    turn = dict(cos=cos[:tokens], sin=sin[:tokens], rotary_mode=latent_mode)
    store(cache, batch.slot_mapping, row[:tokens], gamma=gamma, epsilon=epsilon, **turn)
    if index:
        index_query, weights, index_key, cos, sin = (x[:tokens] for x in index)
        index_batch, _, index_cache, _ = get_attention_context(layer.indexer.k_cache.prefix)
        store(
            index_cache, index_batch.slot_mapping, index_key, cos=cos, sin=sin, rotary_mode=index_mode, rope_first=True
        )
        picks = layer.impl.topk_indices_buffer
        picks[:tokens] = pick(index_query, weights, index_cache, index_batch, picks.shape[1])
    # vLLM takes the queries into the latent space, calls `SparseImpl.forward_mqa`, and brings the result back. It
    # reads the new rows only for a dense prefill, which this backend declines.
    layer.forward_impl(query, row, row, cache, batch, output)
    return output


@_attend.register_fake
def _attend_fake(query: Tensor, *others: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[1] * others[-1])
