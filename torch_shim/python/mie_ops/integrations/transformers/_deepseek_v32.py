"""DeepSeek-V3.2 and GLM-MoE-DSA, which differ in the indexer's rotation and in GLM's sharing of picks between layers.

B batch, S new tokens, K picks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from mie_ops.integrations._patching.changes import Change, ForwardChange, require_stock
from mie_ops.integrations.transformers._interfaces import accept_old_cache_name
from mie_ops.integrations.transformers._latent import LatentAttention
from mie_ops.integrations.transformers._losses import IndexerLosses, Lesson, recording
from mie_ops.integrations.transformers._picks import Counts, head_weights, sequences, store_and_pick, turned

SINCE, BUILDS_MASKS = (5, 24), True


def changes(model: nn.Module, losses: IndexerLosses | None) -> list[Change]:
    forward = attention_forward if losses is None else partial(attention_forward, losses=losses)
    found: list[Change] = []
    for module in model.modules():
        if isinstance(module, deepseek.DeepseekV32Attention | glm.GlmMoeDsaAttention):
            require_stock(module, "expand_kv")
            found.append(ForwardChange(module, forward, "npu_sparse_flash_attention"))
        elif isinstance(module, deepseek.DeepseekV32Indexer | glm.GlmMoeDsaIndexer):
            found.append(ForwardChange(module, indexer_forward, "lightning_indexer"))
    return found


@accept_old_cache_name
def indexer_forward(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    lesson: Lesson | None = None,
    **kwargs: Any,
) -> Tensor:
    """int32 [B, S, K] positions in the padded cache, or -1. The mask holds running counts of real tokens."""
    is_glm = isinstance(self, glm.GlmMoeDsaIndexer)
    rotate: Callable[..., Any] = glm.apply_rotary_pos_emb_interleave if is_glm else deepseek.apply_rotary_pos_emb
    with recording(lesson):
        query = self.wq_b(q_resid.detach()).unflatten(2, (-1, self.head_dim))
        key = self.k_norm(self.wk(hidden_states.detach())).unsqueeze(2)
        query, key = turned(self, rotate, query, key, position_embeddings)
        inputs = query, key.squeeze(2), head_weights(self, hidden_states.detach())
        if lesson is not None:
            lesson.keep(*inputs)
    with torch.no_grad():
        return store_and_pick(self, *inputs, attention_mask, cache, kwargs)


@accept_old_cache_name
def attention_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | Counts,
    cache: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    losses: IndexerLosses | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    if isinstance(attention_mask, Counts):
        attention_mask = attention_mask.values
    lesson = Lesson.begin(losses, self.layer_idx, attention_mask, hidden_states, cache)
    residual = self.q_a_layernorm(self.q_a_proj(hidden_states))
    query = self.q_b_proj(residual).unflatten(2, (-1, self.qk_head_dim)).transpose(1, 2)
    query, query_rope = query.split((self.qk_nope_head_dim, self.qk_rope_head_dim), dim=3)
    latents, key_rope = self.kv_a_proj_with_mqa(hidden_states).split((self.kv_lora_rank, self.qk_rope_head_dim), dim=2)
    latents, key_rope = self.kv_a_layernorm(latents).unsqueeze(1), key_rope.unsqueeze(1)
    query_rope, key_rope = deepseek.apply_rotary_pos_emb_interleave(query_rope, key_rope, *position_embeddings)
    if cache is not None:
        latents, key_rope = cache.update(latents, key_rope, self.layer_idx, kwargs=kwargs)
    attention = LatentAttention(self, query, query_rope, latents, key_rope, kwargs)

    if self.indexer is not None:
        inputs = hidden_states, residual, position_embeddings, attention_mask
        picks = self.indexer(*inputs, cache=cache, lesson=lesson, **kwargs)
    elif prev_topk_indices is not None:
        picks = prev_topk_indices
    else:
        raise ValueError(f"layer {self.layer_idx} shares the picks of an earlier layer, but none has an indexer")

    if lesson is None:
        heads = attention.run(picks, attention_mask)
    else:
        heads = attention.teach(lesson, picks, sequences(attention_mask, hidden_states.shape[1], kwargs))
    output = self.o_proj(heads.flatten(2))
    return (output, None, picks) if isinstance(self, glm.GlmMoeDsaAttention) else (output, None)
