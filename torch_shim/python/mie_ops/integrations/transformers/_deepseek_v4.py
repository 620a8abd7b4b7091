"""DeepSeek-V4.

The model joins its two caches and builds a dense mask over both before it calls the attention interface. The forwards
here hand over the caches and the indexer's picks as they are.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn, no_grad
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

from mie_ops._torch import private
from mie_ops.integrations._patching.changes import Change, ForwardChange, require_stock
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.transformers._interfaces import accept_old_cache_name, run_attention
from mie_ops.integrations.transformers._losses import IndexerLosses, Lesson, recording
from mie_ops.integrations.transformers._tokens import select
from mie_ops.integrations.transformers._window import Compressed

# Earlier releases compress padding too.
SINCE, BUILDS_MASKS = (5, 26), True


def changes(model: nn.Module, losses: IndexerLosses | None) -> list[Change]:
    forward = attention_forward if losses is None else partial(attention_forward, losses=losses)
    found: list[Change] = []
    for module in model.modules():
        if isinstance(module, deepseek.DeepseekV4Attention):
            operator = "sliding_window_attention" if module.compressor is None else "sparse_flash_mla"
            found.append(ForwardChange(module, forward, operator))
        elif isinstance(module, deepseek.DeepseekV4Compressor):
            found.append(ForwardChange(module, compressor_forward))
        elif isinstance(module, deepseek.DeepseekV4Indexer):
            require_stock(module.scorer, "forward")
            found.append(ForwardChange(module, indexer_forward, "lightning_indexer"))
    return found


def _compress(self: Any, stream: str, overlap: int, hidden_states: Tensor, counts: Tensor, cache: Any) -> Tensor:
    """Pools the new tokens into one of the cache's compressed streams, and gives all of that: [B, rows, size]."""
    tail = None if cache is None else cache.get_compression_tail(self.layer_idx, name=stream)
    rows, positions, tail, groups = deepseek.compress_kv(
        self.kv_proj(hidden_states), self.gate_proj(hidden_states), self.position_bias, counts, tail, overlap
    )
    rows = self.kv_norm(rows)
    angles = self.rotary_emb(rows, position_ids=positions, layer_type="compress")
    rows = deepseek.apply_rotary_pos_emb(rows.unsqueeze(1), *angles).squeeze(1)
    if cache is None:
        return rows
    return cache.update_compressed_states(
        rows, self.layer_idx, counts, hidden_states.shape[1],
        group_size=self.compress_rate, name=stream, tail=tail, groups=groups,
    )  # fmt: skip


@accept_old_cache_name
def indexer_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    lesson: Lesson | None = None,
    **_: Any,
) -> Tensor:
    """int32 [B, S, picks] compressed rows, or -1. The mask holds running counts of real tokens."""
    hidden_states, scorer = hidden_states.detach(), self.scorer
    if private.has_forward_hooks(scorer):
        raise UnsupportedError("a hook on an indexer's scorer cannot run: mie_ops never forms the matrix of scores")
    with recording(lesson):
        key = _compress(self, "indexer", 1, hidden_states, attention_mask, cache)
        angles = self.rotary_emb(hidden_states, position_ids=position_ids, layer_type="compress")
        query = self.q_b_proj(q_residual.detach()).unflatten(2, (-1, self.head_dim))
        query = deepseek.apply_rotary_pos_emb(query, *angles, unsqueeze_dim=2)
        weights = scorer.weights_proj(hidden_states).float() * (scorer.softmax_scale * scorer.weights_scaling)
        if lesson is not None:
            lesson.keep(query, key, weights)
    with no_grad():
        return select(query, key, weights, attention_mask, min(self.index_topk, key.shape[1]), self.compress_rate)


@accept_old_cache_name
def compressor_forward(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    lesson: Lesson | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """The compressed rows, and the picks among them where the model gives a mask."""
    rows = _compress(self, "compressor", self.overlap_groups, hidden_states, attention_mask, cache)
    if self.indexer is None:
        return rows, None
    return rows, self.indexer(hidden_states, q_residual, position_ids, attention_mask, cache, lesson=lesson)


@accept_old_cache_name
def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Any],
    cache: Any = None,
    losses: IndexerLosses | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    lesson = None
    if self.compressor is not None and self.compressor.indexer is not None:
        lesson = Lesson.begin(losses, self.layer_idx, attention_mask["compression"], hidden_states, cache)
    cos, sin = position_embeddings[self.rope_layer_type]
    residual = self.q_a_norm(self.q_a_proj(hidden_states))
    rows = deepseek.apply_rotary_pos_emb(self.kv_norm(self.kv_proj(hidden_states)).unsqueeze(1), cos, sin)
    if cache is not None:
        rows = cache.update(rows, rows, self.layer_idx, kwargs=kwargs)[0]

    compressed = None
    if self.compressor is not None:
        counts = attention_mask["compression"]
        pooled, picks = self.compressor(hidden_states, residual, position_ids, counts, cache, lesson=lesson)
        compressed = Compressed(pooled, self.compressor.compress_rate, None if lesson and lesson.is_dense else picks)

    # One name for the queries and the outputs, which are the layer's largest tensors, frees each as soon as it is used.
    heads = self.q_b_norm(self.q_b_proj(residual).unflatten(2, (-1, self.head_dim)).transpose(1, 2))
    heads = deepseek.apply_rotary_pos_emb(heads.transpose(1, 2), cos, sin, unsqueeze_dim=2).transpose(1, 2)
    window = attention_mask["sliding_attention"]
    options = {"s_aux": self.sinks, "compressed": compressed, "lesson": lesson}
    heads = run_attention(self, heads, rows, rows, window, **options, **kwargs)
    # The rows serve as values with their rotation, which leaves the query's own to take out.
    heads = deepseek.apply_rotary_pos_emb(heads, cos, -sin, unsqueeze_dim=2)
    return self.o_b_proj(self.o_a_proj(heads.flatten(2).unflatten(2, (self.config.o_groups, -1))).flatten(2)), None
