"""Attention to picked latents.

A model expands its whole latent cache into keys and values for each head. Here those two projections apply to the
queries and the outputs instead, so that all heads read the picked latents where they lie.

B batch, S new tokens, N heads, R latent size.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mie_ops import _private
from mie_ops.integrations._interfaces import run_attention
from mie_ops.integrations._losses import Lesson
from mie_ops.integrations._tokens import is_tracked, known

# Queries and outputs are wider in latent space, so a long prompt goes through in pieces of this many token-heads.
_ROWS_AT_ONCE = 16384
# Where every key is picked, heads can keep their own narrower keys, for a third to a half of the arithmetic.
_EXPAND_FROM = 256
# Most CPUs multiply 16-bit matrices many times slower than f32 ones. From this many tokens the weights are widened
# whole. For fewer, this many elements are at a time, which stay in cache: that is about as fast as keeping a second
# copy, and cannot go stale when an adapter is merged.
_WIDEN_FROM, _WIDEN_AT_ONCE = 128, 1 << 19


class LatentAttention:
    """Attention of queries [B, N, S, size] to latents [B, 1, cached, R], each with a rotary part."""

    def __init__(
        self, module: Any, query: Tensor, query_rope: Tensor, latents: Tensor, key_rope: Tensor, kwargs: dict[str, Any]
    ) -> None:
        self.query, self.query_rope, self.latents, self.key_rope = query, query_rope, latents, key_rope
        self.attend = functools.partial(run_attention, module, **kwargs)
        batch, heads, tokens, _ = query.shape
        weight = _weight_of(module.kv_b_proj, latents).unflatten(0, (heads, -1))
        self.is_tracked = is_tracked(query, latents, key_rope, weight)
        if query.is_cpu and (torch.compiler.is_compiling() or self.is_tracked or batch * tokens >= _WIDEN_FROM):
            weight = weight.float()
        self.to_keys, self.to_values = weight.split((module.qk_nope_head_dim, module.v_head_dim), dim=1)

    def run(self, picks: Tensor, counts: Tensor | None = None) -> Tensor:
        """[B, S, N, value size]"""
        # A loop over pieces would tie a compiled graph to one length.
        if torch.compiler.is_compiling():
            return self._absorbed(slice(None), picks)
        batch, heads, tokens, _ = self.query.shape
        # Only the CPU's dense causal attention has a gradient.
        dense = 0 if self.is_tracked and not self.query.is_cpu else _dense_prefix(counts, tokens, picks.shape[2])
        output = self.query.new_empty(batch, tokens, heads, self.to_values.shape[1])
        if dense:
            for group in self._pieces(0, heads, batch * dense):
                output[:, :dense, group] = self._expanded(lambda x: x[:, :, :dense], group)
        for rows in self._pieces(dense, tokens, batch * heads):
            output[:, rows] = self._absorbed(rows, picks)
        return output

    def teach(self, lesson: Lesson, picks: Tensor, sequences: tuple[Tensor, ...]) -> Tensor:
        """`run` with the indexer's loss. `sequences` hold places among the B * S tokens, of which none is cached."""
        batch, heads, tokens, _ = self.query.shape
        if lesson.is_dense:
            output = self.query.new_zeros(batch * tokens, heads, self.to_values.shape[1])
            for places in filter(len, sequences):
                own = functools.partial(_at, places // tokens, places % tokens)
                output[places] = self._expanded(own, slice(None), lesson=lesson, places=places)[0]
            output = output.unflatten(0, (batch, tokens))
        else:
            output = self._absorbed(slice(None), picks, lesson=lesson)
        lesson.finish()
        return output

    def _pieces(self, start: int, stop: int, rows_each: int) -> list[slice]:
        """A backward pass keeps every piece anyway, and would fill a whole gradient for each."""
        step = stop if self.is_tracked else max(_ROWS_AT_ONCE // rows_each, 1)
        return [slice(first, first + step) for first in range(start, stop, step)]

    def _by_head(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """[N, B, S, inputs] times [N, inputs, outputs], or its transpose."""
        rows = x.flatten(1, 2)
        if not weight.is_cpu or weight.dtype == torch.float32:
            product = rows.to(weight.dtype) @ (weight.mT if transposed else weight)
        else:
            heads = max(_WIDEN_AT_ONCE // weight[0].numel(), 1)
            wide, parts = torch.empty(heads, *weight.shape[1:], dtype=torch.float32), []
            for own, part in zip(rows.float().split(heads), weight.split(heads), strict=True):
                widened = wide[: len(part)].copy_(part)
                parts.append(own @ (widened.mT if transposed else widened))
            product = torch.cat(parts)
        return product.to(self.query.dtype).unflatten(1, x.shape[1:3])

    def _absorbed(self, rows: slice, picks: Tensor, **options: Any) -> Tensor:
        query = self._by_head(self.query[:, :, rows].transpose(0, 1), self.to_keys, False).transpose(0, 1)
        rope = {"query_rope": self.query_rope[:, :, rows], "key_rope": self.key_rope}
        mixed = self.attend(query, self.latents, self.latents, None, indices=picks[:, rows], **rope, **options)
        return self._by_head(mixed.permute(2, 0, 1, 3), self.to_values, True).permute(1, 2, 0, 3)

    def _expanded(self, own: Callable[[Tensor], Tensor], heads: slice, **options: Any) -> Tensor:
        """`own` takes some tokens, which see all earlier ones among them, from any [B, heads, tokens, size]."""
        latents = own(self.latents)[:, 0].to(self.to_keys.dtype)
        expanded = (torch.einsum("bsr,ndr->bnsd", latents, weight[heads]) for weight in (self.to_keys, self.to_values))
        key, value = (x.to(self.query.dtype) for x in expanded)
        key = torch.cat((key, own(self.key_rope).expand(-1, key.shape[1], -1, -1)), dim=3)
        query = torch.cat((own(self.query[:, heads]), own(self.query_rope[:, heads])), dim=3)
        return self.attend(query, key, value, None, every_earlier_key=True, **options)


def _dense_prefix(counts: Tensor | None, tokens: int, top_k: int) -> int:
    """How many queries at the start of an unpadded prompt have no more keys than picks, and so attend to them all."""
    prefix = min(tokens, top_k)
    if prefix < _EXPAND_FROM or counts is None or counts.ndim != 2:
        return 0
    cached = counts.shape[1] - 1 + counts[:, 0]
    return prefix if known((cached == tokens) & (counts[:, prefix - tokens - 1] == prefix)) else 0


def _at(items: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    return x[items, :, tokens].transpose(0, 1)[None]


def _weight_of(projection: nn.Module, latents: Tensor) -> Tensor:
    """The matrix that a projection applies. One that is quantised, adapted, offloaded or hooked has to be asked."""
    is_hooked = "forward" in vars(projection) or _private.has_forward_hooks(projection)
    if type(projection) is nn.Linear and type(projection.weight) is nn.Parameter and not is_hooked:
        return projection.weight
    return projection(torch.eye(latents.shape[3], dtype=latents.dtype, device=latents.device)[None])[0].mT
