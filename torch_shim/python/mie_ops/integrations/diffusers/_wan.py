"""Wan: the attention processor, and the block, whose forward holds the modulation. B batch, S tokens, H width."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_wan as wan
from torch import Tensor, nn

import mie_ops
from mie_ops.integrations._patching.changes import Change
from mie_ops.integrations.diffusers._dit import Processor, ProcessorChange, forward_changes, modulate, step_changes
from mie_ops.integrations.diffusers._pictures import patches
from mie_ops.integrations.diffusers._sparsity import Sparsity

# An image-to-video model's context is the image's tokens, and then this many of text.
_TEXT_TOKENS = 512


def changes(model: Any, sparsity: Sparsity) -> list[Change]:
    found = _norm_changes(model.norm_out)
    for block in (module for module in model.modules() if isinstance(module, wan.WanTransformerBlock)):
        found += forward_changes(block, block_forward, "adaln") + _norm_changes(block.norm2)
        found.append(ProcessorChange(block.attn1, wan.WanAttnProcessor, WanProcessor(sparsity)))
        found.append(ProcessorChange(block.attn2, wan.WanAttnProcessor, WanProcessor(Sparsity())))
    return found + step_changes(model, wan.WanTransformer3DModel, patches, sparsity)


def _norm_changes(norm: nn.Module) -> list[Change]:
    return forward_changes(norm, norm_forward, "layernorm") if isinstance(norm, nn.LayerNorm) else []


class WanProcessor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        def by_head(*tensors: Tensor) -> list[Tensor]:
            return [x.unflatten(2, (attn.heads, -1)) for x in tensors]

        image, text = None, encoder_hidden_states
        if attn.add_k_proj is not None and text is not None:
            image, text = text[:, :-_TEXT_TOKENS], text[:, -_TEXT_TOKENS:]

        query, key, value = wan._get_qkv_projections(attn, hidden_states, text)
        query, key, value = by_head(attn.norm_q(query), attn.norm_k(key), value)
        if rotary_emb is not None:
            query, key = _rotate(query, *rotary_emb), _rotate(key, *rotary_emb)
        output = self.attend(query, key, value, attention_mask)
        if image is not None:
            key, value = wan._get_added_kv_projections(attn, image)
            key, value = by_head(attn.norm_added_k(key), value)
            output = output + self.attend(query, key, value)
        return attn.to_out[1](attn.to_out[0](output))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns neighbouring pairs in f32. The tables hold each angle twice."""
    cos, sin, even, odd = cos[..., ::2].float(), sin[..., ::2].float(), x[..., ::2], x[..., 1::2]
    turned = torch.addcmul(even * cos, odd, sin, value=-1).to(x.dtype), torch.addcmul(even * sin, odd, cos).to(x.dtype)
    return torch.stack(turned, dim=-1).flatten(-2)


def norm_forward(self: nn.LayerNorm, inputs: Tensor) -> Tensor:
    weight, bias = (None if parameter is None else parameter.float() for parameter in (self.weight, self.bias))
    return mie_ops.layernorm(inputs, self.normalized_shape, weight, bias, self.eps)[0]


def block_forward(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Tensor
) -> Tensor:
    """`temb` is [B, 6, H], or [B, S, 6, H] with a timestep for each token. It makes the gated sums f32."""
    table = self.scale_shift_table + temb.float()
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (table if table.ndim == 4 else table[:, None]).unbind(2)
    x = hidden_states
    x = torch.addcmul(x, self.attn1(modulate(self.norm1, x, scale, shift), None, None, rotary_emb), gate).to(x.dtype)
    x = x + self.attn2(self.norm2(x), encoder_hidden_states, None, None)
    return torch.addcmul(x, self.ffn(modulate(self.norm3, x, ffn_scale, ffn_shift)), ffn_gate).to(x.dtype)
