"""One attention layer. Its weights and matrix products are vLLM's. T tokens, N heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from mie_ops.integrations.vllm._backend import SparseBackend, pick, store


class IndexerCache(DeepseekV32IndexerCache):
    """Keeps the indexer's keys in the model's dtype, where vLLM's own class keeps FP8 and a scale."""

    def __init__(self, prefix: str, cache_config: Any, **_: Any) -> None:
        model = get_current_vllm_config().model_config
        super().__init__(model.hf_config.index_head_dim, model.dtype, prefix, cache_config)

    def get_attn_backend(self) -> type[SparseBackend]:
        return SparseBackend


class SparseAttention(MultiHeadLatentAttentionWrapper):
    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None) -> Tensor:
        sizes = (self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim)
        query_latent, latent, key_rope = self.fused_qkv_a_proj(hidden_states)[0].split(sizes, dim=1)
        query_latent = self.q_a_layernorm(query_latent)
        query = self.q_b_proj(query_latent)[0].unflatten(1, (self.num_heads, -1))
        _rotate(self.rotary_emb, positions, query[..., self.qk_nope_head_dim :], key_rope)
        if llama_4_scaling is not None:
            query *= llama_4_scaling
        row = torch.cat((self.kv_a_layernorm(latent), key_rope), dim=1)
        index = [] if self.skip_topk else self._index(positions, hidden_states, query_latent)
        output: Tensor = self.o_proj(_attend(query, row, index, self.mla_attn.layer_name, self.v_head_dim))[0]
        return output

    def _index(self, positions: Tensor, hidden_states: Tensor, query_latent: Tensor) -> list[Tensor]:
        """The indexer's queries [T, N, size], keys [T, size] and weights [T, N].

        The model's positive factors on the weights are left out, since they cannot change a pick.
        """
        indexer, rope = self.indexer, self.qk_rope_head_dim
        query = indexer.wq_b(query_latent)[0].unflatten(1, (indexer.n_head, -1))
        key, weights = indexer.wk_weights_proj(hidden_states)[0].split((indexer.head_dim, indexer.n_head), dim=1)
        key = indexer.k_norm(key)
        _rotate(self.indexer_rope_emb, positions, query[..., :rope], key[..., :rope])
        return [query, key, weights]


def _rotate(rotary: Any, positions: Tensor, query: Tensor, key: Tensor) -> None:
    """Turns `query` [T, N, size] and `key` [T, size] in place.

    Not by the module's forward: on a CPU that may be a C++ kernel which takes the head stride for the token stride.
    """
    query[:], key[:, None] = rotary.forward_native(positions, query, key[:, None])


@torch.library.custom_op("mie_ops_private::vllm_attend", mutates_args=())
def _attend(query: Tensor, row: Tensor, index: list[Tensor], layer_name: str, value_size: int) -> Tensor:
    """Stores the new rows, picks, and attends: [T, N * value size].

    vLLM compiles the whole model as one graph, which cannot see the caches or the buffer of picks. Being one operator
    keeps these three steps in order, and each layer's output keeps the layers in order.
    """
    batch, layer, cache, _ = get_attention_context(layer_name)
    output = query.new_zeros(len(query), query.shape[1] * value_size)
    if batch is None:  # a warm-up, before there are caches
        return output
    tokens = batch.num_actual_tokens
    store(cache, batch.slot_mapping, row[:tokens])
    if index:
        index_query, index_key, weights = (x[:tokens] for x in index)
        index_batch, _, index_cache, _ = get_attention_context(layer.indexer.k_cache.prefix)
        store(index_cache, index_batch.slot_mapping, index_key)
        picks = layer.impl.topk_indices_buffer
        picks[:tokens] = pick(index_query, weights, index_cache, index_batch, picks.shape[1])
    # vLLM takes the queries into the latent space, calls `SparseImpl.forward_mqa`, and brings the result back. It
    # reads the new rows only for a dense prefill, which this backend declines.
    layer.forward_impl(query, row, row, cache, batch, output)
    return output


@_attend.register_fake
def _attend_fake(query: Tensor, row: Tensor, index: list[Tensor], layer_name: str, value_size: int) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[1] * value_size)
