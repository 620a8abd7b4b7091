"""DeepSeek-V4's attention layer: a window of recent rows, and compressed rows of all earlier tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.compressor import CompressorStateCache
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from mie_ops.integrations._stored import split_heads
from mie_ops.integrations.vllm._backend import Batch, BatchBuilder, SparseBackend, format_of, pick, store
from mie_ops.integrations.vllm._config import has_fp8_indexer
from mie_ops.integrations.vllm._step import angles, attend, turned


class WindowBackend(SparseBackend):
    """Serves all five kinds of cache, which vLLM packs into one pool of pages."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> Any:
        return DeepseekV4IndexerBackend.supported_kv_cache_layouts()

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """vLLM sized the other kinds of page to pack with these."""
        return 256


class IndexerCache(DeepseekV4IndexerCache):
    def get_attn_backend(self) -> type[WindowBackend]:
        return WindowBackend


class StateBuilder(BatchBuilder):
    def build(self, *args: Any, **kwargs: Any) -> Batch:
        """A prompt may take its prefix from the cache in the very step in which another one writes that prefix."""
        batch, size = super().build(*args, **kwargs), self.kv_cache_spec.block_size
        previous = batch.key_lengths.numpy() - np.diff(batch.query_offsets.numpy()) - 1
        resumed = np.flatnonzero(previous >= 0)
        blocks, within = np.divmod(previous[resumed], size)
        slots = batch.block_table.numpy()[resumed, blocks].astype(np.int64) * size + within
        batch.resumes_from_new_rows = not set(slots.tolist()).isdisjoint(batch.slot_mapping.tolist())
        return batch


class StateBackend(WindowBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBuilder]:
        return StateBuilder


class StateCache(CompressorStateCache):
    def get_attn_backend(self) -> type[StateBackend]:
        return StateBackend


class Indexer(DeepseekV4Indexer):
    def _get_cache_cls(self) -> type[IndexerCache]:
        return IndexerCache

    def _get_attn_cls(self) -> type[nn.Module]:
        return nn.Identity


class WindowAttention(DeepseekV4Attention):
    backend_cls = swa_backend_cls = WindowBackend
    # Steps of the forward pass that ours replaces.
    forward_mqa = _o_proj = None

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self.attended_size, dtype = self.n_local_heads * self.head_dim, vllm_config.model_config.dtype
        if not self._uses_fp8_ds_mla_layout():
            self.kv_cache_torch_dtype = self.swa_cache_layer.dtype = dtype
        if self.indexer is not None and not has_fp8_indexer(vllm_config):
            self.indexer.k_cache.dtype, self.indexer.k_cache.head_dim = dtype, self.indexer.head_dim

    def _uses_fp8_ds_mla_layout(self) -> bool:
        return bool(get_current_vllm_config().cache_config.cache_dtype == "fp8_ds_mla")

    def _get_indexer_cls(self, vllm_config: Any) -> type[Indexer]:
        return Indexer

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def process_weights_after_loading(self) -> None:
        stored = self.wo_a.stored
        self.output_groups = split_heads(stored.weight, stored.scale, self.n_local_groups, self.o_lora_rank)[0]
        self.unit_gamma = self.kv_norm.weight.new_ones(self.head_dim)

    def forward(self, positions: Tensor, x: Tensor, llama_4_scaling: None = None) -> Tensor:
        heads = attend(self.prefix, positions, x).unflatten(1, (self.n_local_groups, -1))
        groups = torch.ops.mie_ops.linear.default(heads, *self.output_groups)
        out: Tensor = self.wo_b.forward(groups.flatten(1))
        return out

    def attend(self, positions: Tensor, x: Tensor, batches: dict[str, Batch]) -> Tensor:
        window, near = self.swa_cache_layer.kv_cache, batches[self.swa_cache_layer.prefix]
        cos, sin = angles(self.rotary_emb, positions)
        latent, row = self.fused_wqa_wkv.forward(x)[0].split_with_sizes((self.q_lora_rank, self.head_dim), 1)
        latent = self.q_norm.forward(latent)
        store(window, near.slot_mapping, row, gamma=self.kv_norm.weight, epsilon=self.eps, cos=cos, sin=sin)
        query = self.wq_b.forward(latent).view(len(x), self.n_local_heads, -1)
        query = turned(query, cos, sin, gamma=self.unit_gamma, epsilon=self.eps)
        far: dict[str, Any] = {}
        if self.compressor is not None:
            batch = batches[self.prefix]
            assert batch.compressed is not None
            self._compress(self.compressor, x, self.kv_cache, batch, batches)
            far = dict(
                cmp_kv=self.kv_cache.unsqueeze(2), cmp_block_table=batch.block_table, seqused_cmp_kv=batch.key_lengths,
                cmp_residual_kv=batch.compressed.pending, cmp_ratio=self.compress_ratio, cmp_mask_mode=3,
            )  # fmt: skip
        if (indexer := self.indexer) is not None:
            keys, batch = indexer.k_cache.kv_cache, batches[indexer.k_cache.prefix]
            self._compress(indexer.compressor, x, keys, batch, batches)
            index_query = turned(indexer.wq_b.forward(latent)[0].view(len(x), indexer.n_head, -1), cos, sin)
            weights = indexer.weights_proj.forward(x)[0]
            far["cmp_sparse_indices"] = pick(index_query, weights, keys, batch, indexer.topk_tokens)
        heads = torch.ops.mie_ops.sparse_flash_mla.default(
            query, ori_kv=window.unsqueeze(2), ori_block_table=near.block_table, cu_seqlens_q=near.query_offsets,
            seqused_ori_kv=near.key_lengths, sinks=self.attn_sink, softmax_scale=self.scale, ori_mask_mode=4,
            ori_win_left=self.window_size - 1, ori_win_right=0, layout_q="TND", layout_kv="PA_BSND",
            kv_format=format_of(window), **far,
        )[0]  # fmt: skip
        # Values were turned with their keys, so each result is turned back by its token's angles.
        return turned(heads, cos, -sin).flatten(1)

    def _compress(self, part: Any, x: Tensor, cache: Tensor, batch: Batch, batches: dict[str, Batch]) -> None:
        """Saves the new tokens to the compressor's state, and stores the rows that they complete."""
        state, compressed = part.state_cache, batch.compressed
        assert compressed is not None
        # Sequences run in the batch's order, so one that resumes from a later one's state needs a second pass.
        for _ in range(1 + batches[state.prefix].resumes_from_new_rows):
            rows = torch.ops.mie_ops.compressor.default(
                x, *part.fused_wkv_wgate.weight.chunk(2), state.kv_cache, part.ape, compressed.ratio,
                state_block_table=batches[state.prefix].block_table, cu_seqlens=batch.query_offsets,
                start_pos=compressed.starts, coff=part.coff,
            )  # fmt: skip
        if count := len(batch.slot_mapping):
            cos, sin = angles(self.rotary_emb, compressed.positions)
            store(cache, batch.slot_mapping, rows[:count], gamma=part.norm.weight, epsilon=self.eps, cos=cos, sin=sin)
