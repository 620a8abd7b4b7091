"""The operators on vLLM's paged caches, which are [blocks, block size, row size] with any strides.

B sequences, T new tokens of all of them, N heads, K picks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadata, AttentionMetadataBuilder, MLAAttentionImpl


@dataclass
class Compressed:
    """What a step adds to a cache that has one row for each `ratio` tokens."""

    ratio: int
    starts: Tensor  # [B] the position of the first new token
    pending: Tensor  # [B] the tokens after the last whole row
    positions: Tensor  # the first token of each new row


@dataclass
class Batch(AttentionMetadata):
    """One step. Prompts, chunks of them, decoded tokens and drafts are all just new tokens at a sequence's end."""

    query_offsets: Tensor  # [B + 1] where each sequence's new tokens start
    query_ends: Tensor  # the same without its first
    key_lengths: Tensor  # [B] cached rows, the new ones included
    block_table: Tensor
    slot_mapping: Tensor  # one for each new row
    num_actual_tokens: int
    # vLLM calls "decoded" whatever attends in the latent space.
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    compressed: Compressed | None = None
    resumes_from_new_rows: bool = False


class BatchBuilder(AttentionMetadataBuilder[Batch]):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step = common_attn_metadata
        sequences, tokens = step.num_reqs, step.num_actual_tokens
        batch = Batch(
            query_offsets=step.query_start_loc[: sequences + 1],
            query_ends=step.query_start_loc[1 : sequences + 1],
            key_lengths=step.seq_lens[:sequences],
            block_table=step.block_table_tensor[:sequences],
            slot_mapping=step.slot_mapping[:tokens],
            num_actual_tokens=tokens,
            num_decode_tokens=tokens,
            num_decodes=sequences,
        )
        if (ratio := self.kv_cache_spec.tokens_per_state) > 1:
            _count_in_rows(batch, ratio, self.kv_cache_spec.block_size // ratio)
        return batch


def _count_in_rows(batch: Batch, ratio: int, page_rows: int) -> None:
    """vLLM's lengths and slots count tokens, even for a compressed cache."""
    lengths = batch.key_lengths.numpy()
    starts, (stored, pending) = lengths - np.diff(batch.query_offsets.numpy()), np.divmod(lengths, ratio)
    counts = stored - starts // ratio
    sequences = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(sequences)) + (stored - counts.cumsum())[sequences]
    slots = batch.block_table.numpy()[sequences, rows // page_rows].astype(np.int64) * page_rows + rows % page_rows
    batch.key_lengths, batch.slot_mapping = torch.from_numpy(stored), torch.from_numpy(slots)
    batch.compressed = Compressed(ratio, *map(torch.from_numpy, (starts, pending, rows * ratio)))


# The formats of vLLM's caches of bytes, by row size, and the least magnitude that each one's quantiser assumes.
_FORMATS = {132: "index_fp8", 584: "v4_fp8", 656: "mla_fp8"}
_MIN_AMAX = {"index_fp8": 1e-4, "v4_fp8": 1e-4, "mla_fp8": 0.0448}


def format_of(cache: Tensor) -> str:
    return _FORMATS[cache.shape[2]] if cache.dtype == torch.uint8 else ""


def store(cache: Tensor, slots: Tensor, rows: Tensor, **stages: Any) -> None:
    """Takes `rows` [T, row size] through these stages of `norm_rope_cache`, and into the cache."""
    if name := format_of(cache):
        stages.update(cache_format=name, round_scale=True, min_amax=_MIN_AMAX[name])
    torch.ops.mie_ops.norm_rope_cache.default(rows.unsqueeze(1), cache.unsqueeze(2), slots, **stages)


def pick(query: Tensor, weights: Tensor, cache: Tensor, batch: Batch, count: int) -> Tensor:
    """int32 [T, 1, K] rows within each token's sequence.

    The models' positive factors on the weights are left out, since they cannot change a pick.
    """
    picks: Tensor = torch.ops.mie_ops.lightning_indexer.default(
        query,
        cache.unsqueeze(2),
        weights,
        actual_seq_lengths_query=batch.query_ends,
        actual_seq_lengths_key=batch.key_lengths,
        block_table=batch.block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        cmp_ratio=batch.compressed.ratio if batch.compressed else 1,
        return_value=False,
        cmp_residual=batch.compressed.pending if batch.compressed else None,
        key_format=format_of(cache),
    )[0]
    return picks


class SparseImpl(MLAAttentionImpl[Batch], SharedTopkIndicesBuffer):
    """Attends to the picks that the last indexer left in the model's buffer."""

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, indexer: Any, topk_indices_buffer: Tensor | None, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    def forward_mqa(self, q: tuple[Tensor, Tensor], cache: Tensor, batch: Batch, layer: Any) -> tuple[Tensor, None]:
        query, query_rope = q
        latents, key_rope, kv_format = cache.unsqueeze(2), None, format_of(cache)
        if not kv_format:
            latents, key_rope = latents.split_with_sizes((query.shape[2], query_rope.shape[2]), 3)
        output, _, _ = torch.ops.mie_ops.npu_sparse_flash_attention.default(
            query,
            latents,
            latents,
            self.topk_indices_buffer[: len(query), None],
            self.scale,
            block_table=batch.block_table,
            actual_seq_lengths_query=batch.query_ends,
            actual_seq_lengths_kv=batch.key_lengths,
            query_rope=query_rope,
            key_rope=key_rope,
            layout_query="TND",
            layout_kv="PA_BSND",
            kv_format=kv_format,
        )
        return output, None


class SparseBackend(AttentionBackend):
    """Serves both caches, which share their block table."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
