"""Attention to picked latents.

A model expands its whole latent cache into keys and values for each head. Here those two projections apply to the
queries and the outputs instead, so that all heads read the picked latents where they lie. A projection that is not the
same affine map for every token cannot be moved, and expands the cache as it does in the model.

B batch, S new tokens, L cached tokens, N heads, R latent size, K picks.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from mie_ops._functions import weights
from mie_ops.integrations._patching.tracking import is_tracked
from mie_ops.integrations._stored import Scaled, split_heads
from mie_ops.integrations.transformers._affine import Affine, of_module
from mie_ops.integrations.transformers._deferred import project
from mie_ops.integrations.transformers._interfaces import run_attention
from mie_ops.integrations.transformers._losses import Lesson
from mie_ops.integrations.transformers._tokens import known

# Queries and outputs are wider in latent space, so a long prompt goes through in pieces of this many token-heads.
_ROWS_AT_ONCE = 16384
# Where every key is picked, heads can keep their own narrower keys, for a third to a half of the arithmetic.
_EXPAND_FROM = 256
# Where each head has its own keys, a listed one costs about as much as this many under a mask, which queries share.
_COST_OF_A_PICK = 16


@dataclass
class _ByHead:
    """A `Term`, with its `up` as two stacks of a matrix for each head."""

    keys: Scaled
    values: Scaled
    down: Tensor | None
    scale: float


class LatentAttention:
    """Attention of queries [B, N, S, size] to latents [B, 1, L, R], each with a rotary part."""

    def __init__(
        self, module: Any, query: Tensor, query_rope: Tensor, latents: Tensor, key_rope: Tensor, kwargs: dict[str, Any]
    ) -> None:
        self.query, self.query_rope, self.latents, self.key_rope = query, query_rope, latents, key_rope
        self.attend = functools.partial(run_attention, module, **kwargs)
        self.has_sinks = kwargs.get("s_aux") is not None
        self.key_size, self.value_size = module.qk_nope_head_dim, module.v_head_dim
        batch, heads = query.shape[:2]
        # Either the keys and values, [B, N, L, both sizes], or the terms and the bias that make them, by head.
        self.expansion: Tensor | None = None
        self.terms: list[_ByHead] = []
        self.bias: Tensor | None = None

        projected = _read(module.kv_b_proj, latents)
        if not isinstance(projected, Affine):
            self.expansion = projected.reshape(batch, latents.shape[2], heads, -1).transpose(1, 2)
            self.is_tracked = is_tracked(query, projected, key_rope)
            return
        tensors = [x for term in projected.terms for x in (term.up, term.down, projected.bias) if x is not None]
        self.is_tracked = is_tracked(query, latents, key_rope, *tensors)
        for term in projected.terms:
            # On a stack, `linear` would give the latents a gradient for each head.
            up = term.up.float() if query.is_cpu and self.is_tracked and term.up_scale is None else term.up
            down = None if term.down is None else term.down.float()
            self.terms.append(_ByHead(*split_heads(up, term.up_scale, heads, self.key_size), down, term.scale))
        if projected.bias is not None:
            self.bias = projected.bias.reshape(heads, 1, -1)

    def run(self, picks: Tensor, counts: Tensor | None = None) -> Tensor:
        """[B, S, N, value size]"""
        may_mask = self.expansion is not None and not self.has_sinks
        # A loop over pieces, or a choice by size, would tie a compiled graph to one length.
        if torch.compiler.is_compiling():
            if may_mask and self.is_tracked:
                return self._masked(_mask_of(picks, self.latents.shape[2]), slice(None))
            return self._picked(slice(None), picks)
        batch, heads, tokens, _ = self.query.shape
        dense = _dense_prefix(counts, tokens, picks.shape[2])
        output = self.query.new_empty(batch, tokens, heads, self.value_size)
        if dense:
            for group in self._pieces(0, heads, batch * dense):
                output[:, :dense, group] = self._causal(lambda x: x[:, :, :dense], group)
        if may_mask and tokens - dense >= _COST_OF_A_PICK and self.latents.shape[2] <= _COST_OF_A_PICK * picks.shape[2]:
            mask = _mask_of(picks[:, dense:], self.latents.shape[2])
            for group in self._pieces(0, heads, batch * self.latents.shape[2]):
                output[:, dense:, group] = self._masked(mask, group)
            return output
        for rows in self._pieces(dense, tokens, batch * heads):
            output[:, rows] = self._picked(rows, picks)
        return output

    def teach(self, lesson: Lesson, picks: Tensor, sequences: tuple[Tensor, ...]) -> Tensor:
        """`run` with the indexer's loss. `sequences` hold places among the B * S tokens, of which none is cached."""
        batch, heads, tokens, _ = self.query.shape
        if lesson.is_dense:
            output = self.query.new_zeros(batch * tokens, heads, self.value_size)
            for places in filter(len, sequences):
                own = functools.partial(_at, places // tokens, places % tokens)
                output[places] = self._causal(own, slice(None), lesson=lesson, places=places)[0]
            output = output.unflatten(0, (batch, tokens))
        else:
            output = self._picked(slice(None), picks, lesson=lesson)
        lesson.finish()
        return output

    def _pieces(self, start: int, stop: int, rows_each: int) -> list[slice]:
        """A backward pass keeps every piece anyway, and would fill a whole gradient for each."""
        step = stop if self.is_tracked else max(_ROWS_AT_ONCE // rows_each, 1)
        return [slice(first, first + step) for first in range(start, stop, step)]

    def _masked(self, mask: Tensor, heads: slice) -> Tensor:
        """For the last queries, as many as the mask has rows."""
        query, key, value = self._own_heads(lambda x: x, heads)
        return self.attend(query[:, :, -mask.shape[2] :], key, value, None, picked=mask)

    def _picked(self, rows: slice, picks: Tensor, **options: Any) -> Tensor:
        query = self.query[:, :, rows]
        options |= {"indices": picks[:, rows], "query_rope": self.query_rope[:, :, rows]}
        if self.expansion is not None:
            key, value = self.expansion.split((self.key_size, self.value_size), dim=3)
            key_rope = self.key_rope.to(query.dtype).expand(-1, key.shape[1], -1, -1)
            return self.attend(query, key, value, None, key_rope=key_rope, **options)

        absorbed, latents = self._to_latents(query.transpose(0, 1)).transpose(0, 1), self.latents
        # The keys' bias moves a query's scores alike, and the values' is mixed with weights that sum to 1. Neither
        # holds beside a sink, so there each latent gets a 1 for the bias to multiply.
        if self.bias is not None and self.has_sinks:
            shift = (query.float() * self.bias[..., : self.key_size]).sum(3, keepdim=True)
            absorbed, latents = torch.cat((absorbed, shift.to(query.dtype)), dim=3), pad(latents, (0, 1), value=1.0)
        mixed = self.attend(absorbed, latents, latents, None, key_rope=self.key_rope, **options)
        output = self._to_values(mixed[..., : self.latents.shape[3]].permute(2, 0, 1, 3)).permute(1, 2, 0, 3)
        if self.bias is None:
            return output
        bias = self.bias[:, 0, self.key_size :]
        return (output + (bias * mixed[..., -1:] if self.has_sinks else bias)).to(query.dtype)

    def _to_latents(self, query: Tensor) -> Tensor:
        """[N, B, S, key size] gives [N, B, S, R]."""

        def through(term: _ByHead) -> Tensor:
            product = _by_head(query, term.keys, False)
            return product if term.down is None else product.float() @ term.down

        return self._summed(through)

    def _to_values(self, mixed: Tensor) -> Tensor:
        """[N, B, S, R] gives [N, B, S, value size]."""
        return self._summed(lambda term: _by_head(_narrowed(mixed, term), term.values, True))

    def _summed(self, through: Callable[[_ByHead], Tensor]) -> Tensor:
        parts = [through(term) if term.scale == 1 else through(term) * term.scale for term in self.terms]
        return functools.reduce(operator.add, parts).to(self.query.dtype)

    def _causal(self, own: Callable[[Tensor], Tensor], heads: slice, **options: Any) -> Tensor:
        """The tokens that `own` takes see all earlier ones among them."""
        return self.attend(*self._own_heads(own, heads), None, every_earlier_key=True, **options)

    def _own_heads(self, own: Callable[[Tensor], Tensor], heads: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Whole queries, keys and values of some heads. `own` takes some tokens from any [B, heads, tokens, size]."""
        key, value = self._expanded(own, heads, True), self._expanded(own, heads, False)
        # Under autocast the rotation has widened its parts.
        query_rope, key_rope = (own(x).to(self.query.dtype) for x in (self.query_rope[:, heads], self.key_rope))
        key = torch.cat((key, key_rope.expand(-1, key.shape[1], -1, -1)), dim=3)
        return torch.cat((own(self.query[:, heads]), query_rope), dim=3), key, value

    def _expanded(self, own: Callable[[Tensor], Tensor], heads: slice, is_key: bool) -> Tensor:
        part = slice(self.key_size) if is_key else slice(self.key_size, None)
        if self.expansion is not None:
            return own(self.expansion[:, heads, :, part]).to(self.query.dtype)
        latents = own(self.latents)[:, 0]

        def through(term: _ByHead) -> Tensor:
            (up, scale), x = term.keys if is_key else term.values, _narrowed(latents, term)
            up, scale = up[heads], None if scale is None else scale[heads]
            if _is_ours((up, scale)):
                return weights.linear(x.float()[:, :, None].expand(-1, -1, len(up), -1), up, scale).transpose(1, 2)
            return torch.einsum("bsr,ndr->bnsd", x.to(up.dtype), up)

        product = self._summed(through)
        return product if self.bias is None else (product + self.bias[heads, :, part]).to(product.dtype)


def _read(projection: Any, latents: Tensor) -> Affine | Tensor:
    """What the projection applies to every token, or else its result."""
    if (affine := of_module(projection)) is not None:
        return affine
    return (
        projection(latents)
        if torch.is_grad_enabled() or torch.compiler.is_compiling()
        else project(projection, latents)
    )


def _narrowed(latents: Tensor, term: _ByHead) -> Tensor:
    return latents if term.down is None else linear(latents.float(), term.down)


def _is_ours(stack: Scaled) -> bool:
    """Most CPUs multiply 16-bit matrices many times slower in PyTorch than f32 ones."""
    weight, scale = stack
    return scale is not None or (weight.is_cpu and weight.element_size() == 2)


def _by_head(x: Tensor, stack: Scaled, transposed: bool) -> Tensor:
    """[N, B, S, inputs] times [N, inputs, outputs], or its transpose."""
    if _is_ours(stack):
        return weights.linear(x.float().movedim(0, 2), *stack, transposed=not transposed).movedim(2, 0)
    weight = stack[0]
    return (x.flatten(1, 2).to(weight.dtype) @ (weight.mT if transposed else weight)).unflatten(1, x.shape[1:3])


def _dense_prefix(counts: Tensor | None, tokens: int, top_k: int) -> int:
    """How many queries at the start of an unpadded prompt have no more keys than picks, and so attend to them all."""
    prefix = min(tokens, top_k)
    if prefix < _EXPAND_FROM or counts is None or counts.ndim != 2:
        return 0
    cached = counts.shape[1] - 1 + counts[:, 0]
    return prefix if known((cached == tokens) & (counts[:, prefix - tokens - 1] == prefix)) else 0


def _mask_of(picks: Tensor, keys: int) -> Tensor:
    """bool [B, 1, S, L]. An empty slot sets a spare last column."""
    mask = picks.new_zeros(*picks.shape[:2], keys + 1, dtype=torch.bool)
    return mask.scatter_(2, picks.long() % (keys + 1), True)[:, None, :, :keys]


def _at(items: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    return x[items, :, tokens].transpose(0, 1)[None]
