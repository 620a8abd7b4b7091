"""Flux: the attention processor, the adaptive norms, and the two-stream block, whose forward holds two more of them."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import normalization
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor, nn

from mie_ops.integrations._patching.changes import Change
from mie_ops.integrations.diffusers._dit import Processor, ProcessorChange, forward_changes, modulate, step_changes
from mie_ops.integrations.diffusers._pictures import numbered
from mie_ops.integrations.diffusers._sparsity import Sparsity


def changes(model: nn.Module, sparsity: Sparsity) -> list[Change]:
    forwards: dict[type, Callable[..., Any]] = {
        flux.FluxTransformerBlock: block_forward,
        normalization.AdaLayerNormZero: gated_norm_forward,
        normalization.AdaLayerNormZeroSingle: gated_norm_forward,
        normalization.AdaLayerNormContinuous: output_norm_forward,
    }
    found: list[Change] = []
    for module in model.modules():
        if isinstance(module, flux.FluxAttention):
            found.append(ProcessorChange(module, flux.FluxAttnProcessor, FluxProcessor(sparsity)))
        for kind, forward in forwards.items():
            if isinstance(module, kind):
                found += forward_changes(module, forward, "adaln")
    return found + step_changes(model, flux.FluxTransformer2DModel, numbered, sparsity)


class FluxProcessor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        def by_head(projected: tuple[Tensor, ...], norm_q: nn.Module, norm_k: nn.Module) -> list[Tensor]:
            query, key, value = (x.unflatten(2, (-1, attn.head_dim)) for x in projected)
            return [norm_q(query), norm_k(key), value]

        projected = flux._get_qkv_projections(attn, hidden_states, encoder_hidden_states)
        qkv = by_head(projected[:3], attn.norm_q, attn.norm_k)
        if encoder_hidden_states is not None:
            text_qkv = by_head(projected[3:], attn.norm_added_q, attn.norm_added_k)
            qkv = [torch.cat(streams, dim=1) for streams in zip(text_qkv, qkv, strict=True)]
        del projected
        if image_rotary_emb is not None:
            qkv[:2] = [apply_rotary_emb(x, image_rotary_emb, sequence_dim=1) for x in qkv[:2]]

        output = self.attend(qkv[0], qkv[1], qkv[2], attention_mask)
        if encoder_hidden_states is None:
            return output
        text, image = output.split((encoder_hidden_states.shape[1], hidden_states.shape[1]), dim=1)
        return attn.to_out[1](attn.to_out[0](image.contiguous())), attn.to_add_out(text.contiguous())


def gated_norm_forward(self: Any, x: Tensor, *, emb: Tensor) -> tuple[Tensor, ...]:
    """The normalised input, and then the parts of the embedding's projection that the block uses later."""
    shift, scale, *rest = self.linear(self.silu(emb)).split(x.shape[2], dim=1)
    return modulate(self.norm, x, scale, shift), *rest


def output_norm_forward(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype)).chunk(2, dim=1)
    return modulate(self.norm, x, scale, shift)


def block_forward(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    def finish(x: Tensor, attended: Tensor, norm: nn.LayerNorm, ff: nn.Module, modulation: list[Tensor]) -> Tensor:
        gate, ff_shift, ff_scale, ff_gate = (part[:, None] for part in modulation)
        x = torch.addcmul(x, gate, attended)
        return torch.addcmul(x, ff_gate, ff(modulate(norm, x, ff_scale, ff_shift)))

    image, *image_modulation = self.norm1(hidden_states, emb=temb)
    text, *text_modulation = self.norm1_context(encoder_hidden_states, emb=temb)
    # An IP adapter that is loaded after `apply` brings its own processor, which has a third output.
    image, text, *adapted = self.attn(
        hidden_states=image,
        encoder_hidden_states=text,
        image_rotary_emb=image_rotary_emb,
        **joint_attention_kwargs or {},
    )
    image = sum(adapted, finish(hidden_states, image, self.norm2, self.ff, image_modulation))
    text = finish(encoder_hidden_states, text, self.norm2_context, self.ff_context, text_modulation)
    if text.dtype == torch.float16:
        text = text.clamp(torch.finfo(text.dtype).min, torch.finfo(text.dtype).max)
    return text, image
