"""The models whose indexer and latent attention derive from DeepSeek-V3.2's.

Their attention differs in gates, sinks and scales, so it keeps its own forward. That forward skips its square mask
for a flash implementation, and hands it the picks. So each module gets a configuration that names ours, and an
`expand_kv` that leaves the latents as they are. B batch, S new tokens, N heads, K picks.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers import AttentionInterface
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from mie_ops.integrations._patching.changes import Change, ForwardChange, InstanceChange, require_stock
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.transformers._interfaces import accept_old_cache_name
from mie_ops.integrations.transformers._latent import LatentAttention
from mie_ops.integrations.transformers._picks import head_weights, store_and_pick, turned
from mie_ops.integrations.transformers._tokens import select

# The release whose forwards these restate.
SINCE, BUILDS_MASKS = (5, 27), False
_NAME = "mie_ops_latent_flash"
_turn_pairs = deepseek.apply_rotary_pos_emb_interleave


def changes(model: Any, losses: object) -> list[Change]:
    if losses is not None:
        raise UnsupportedError(
            f"indexer_loss needs a DeepseekV32, GlmMoeDsa or DeepseekV4 model, not {type(model).__name__}"
        )
    found: list[Change] = []
    for module in model.modules():
        if forward := forward_for(module):
            found.append(ForwardChange(module, forward, "lightning_indexer"))
        elif hasattr(module, "expand_kv") and module.config.layer_types[module.layer_idx] == "indexed_attention":
            require_stock(module, "expand_kv")
            config = copy.copy(module.config)
            config._attn_implementation = _NAME
            found.append(InstanceChange(module, "expand_kv", _keep_latents))
            found.append(Change(module, "config", config, "npu_sparse_flash_attention"))
    return found


def forward_for(module: nn.Module) -> Callable[..., Tensor] | None:
    """By name, since each release of transformers has only some of these."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((_INDEXERS[kind.__name__] for kind in kinds if kind.__name__ in _INDEXERS), None)


def _keep_latents(latents: Tensor, key_rope: Tensor) -> tuple[Tensor, Tensor]:
    return latents, key_rope


def _attention(
    module: Any, query: Tensor, latents: Tensor, key_rope: Tensor, _: None, indices: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    query, query_rope = query.split((module.qk_nope_head_dim, module.qk_rope_head_dim), dim=3)
    options: dict[str, Any] = {name: kwargs[name] for name in ("s_aux", "output_attentions") if name in kwargs}
    return LatentAttention(module, query, query_rope, latents, key_rope, options).run(indices), None


AttentionInterface.register(_NAME, _attention)


def _project(self: Any, hidden_states: Tensor, query_input: Tensor) -> tuple[Tensor, Tensor]:
    """[B, S, N, size] and [B, S, 1, size]. Some models keep the norm in f32."""
    key = self.wk(hidden_states)
    key = self.k_norm(key.to(self.k_norm.weight.dtype)).to(key.dtype)
    return self.wq_b(query_input).unflatten(2, (-1, self.head_dim)), key.unsqueeze(2)


@torch.no_grad()
@accept_old_cache_name
def _rotated(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Any,
    *,
    rotate: Callable[..., Any] = _turn_pairs,
    is_last: bool = False,
    **kwargs: Any,
) -> Tensor:
    """`rotate` turns the first channels, or with `is_last` the last."""
    both, start = _project(self, hidden_states, q_resid), self.head_dim - self.qk_rope_head_dim if is_last else 0
    return _pick(self, hidden_states, *turned(self, rotate, *both, position_embeddings, start), **kwargs)


@torch.no_grad()
@accept_old_cache_name
def _scaled(self: Any, hidden_states: Tensor, position_embeddings: Any, position_ids: Tensor, **kwargs: Any) -> Tensor:
    query, key = _project(self, hidden_states, self.q_input_norm(hidden_states))
    query = self.softmax_scaling(query, position_ids, head_dim_first=False)
    if self.use_rope:
        query, key = turned(self, _turn_pairs, query, key, position_embeddings)
    return _pick(self, hidden_states, query, key, **kwargs)


def _pick(
    self: Any,
    hidden_states: Tensor,
    query: Tensor,
    key: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor:
    return store_and_pick(self, query, key.squeeze(2), head_weights(self, hidden_states), attention_mask, cache, kwargs)


@torch.no_grad()
@accept_old_cache_name
def _pooled(
    self: Any, hidden_states: Tensor, q_resid: Tensor, attention_mask: Tensor, cache: Any = None, **_: Any
) -> Tensor:
    """Picks whole groups of tokens by a pooled key, beside the tokens of the query's own unfinished group."""
    from transformers.models.glm5_next.modeling_glm5_next import prepare_compression_groups

    if attention_mask.ndim != 2:
        raise UnsupportedError(f"{type(self).__name__} on mie_ops takes no packed sequences; pass a 2D padding mask")
    (query, key), size, tokens = _project(self, hidden_states, q_resid), self.index_kpool, hidden_states.shape[1]
    states = torch.cat((key.squeeze(2), linear(hidden_states, self.index_kpool_compress_gate)), dim=2)
    tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
    groups, tail = prepare_compression_groups(states, attention_mask, size, tail)
    members, gates = groups.split(self.head_dim, dim=3)
    pooled = (members * (gates.float() + self.index_kpool_compress_ape.float()).softmax(2).to(key.dtype)).sum(2)
    if cache is not None:
        pooled = cache.update_compressed_states(
            pooled, self.layer_idx, attention_mask, tokens, group_size=size, tail=tail, groups=groups
        )
    pooled = pooled if pooled.shape[1] else pad(pooled, (0, 0, 0, 1))
    picks = select(query, pooled, head_weights(self, hidden_states), attention_mask, self.index_topk // size, size)

    offsets, counts = torch.arange(size, device=picks.device), attention_mask[:, -tokens:, None]
    ranks = (picks[..., None] * size + offsets).flatten(2)
    if self.index_kpool_always_select_tail:
        own = counts // size * size + offsets[:-1]
        # Both parts may have -1, which an NPU takes only at a list's end.
        ranks = torch.cat((ranks, own.where(own < counts, -1)), dim=2).sort(descending=True).values
    positions = torch.searchsorted(attention_mask, ranks.flatten(1), right=True) - 1 + attention_mask[:, :1]
    return positions.view_as(ranks).where(ranks >= 0, -1).int()


_INDEXERS: dict[str, Callable[..., Tensor]] = {
    "AXK2Indexer": partial(_rotated, rotate=deepseek.apply_rotary_pos_emb),
    "Dots3NoteTextIndexer": _rotated,
    "HYV4Indexer": partial(_rotated, is_last=True),
    "HYV4VLIndexer": partial(_rotated, is_last=True),
    "MistralLarge4TextIndexer": _scaled,
    "Glm5NextTextIndexer": _pooled,
}
