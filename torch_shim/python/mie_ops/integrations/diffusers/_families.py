"""The models that are served at their attention call, and where each keeps its text."""

from typing import Literal, NamedTuple

from torch import nn

from mie_ops.integrations.diffusers._pictures import (
    Reader,
    listed,
    numbered,
    patches,
    patches_with_frames_first,
    stated,
)


class Family(NamedTuple):
    # Its place in self-attention. Text that is "apart" is seen only by cross-attention.
    text: Literal["first", "last", "apart"]
    read: Reader
    # The attention processors that put it there.
    processors: tuple[str, ...]
    # Whether its mask is [B, 1, S, S] only to hide the padding's queries too, whose outputs nothing reads.
    masks_queries: bool = False


FAMILIES = {
    "CogVideoXTransformer3DModel": Family(
        "first", patches_with_frames_first, ("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0")
    ),
    "Flux2Transformer2DModel": Family("first", numbered, ("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor")),
    "HunyuanImageTransformer2DModel": Family("last", patches, ("HunyuanImageAttnProcessor",)),
    "HunyuanVideoTransformer3DModel": Family("last", patches, ("HunyuanVideoAttnProcessor2_0",)),
    "HunyuanVideo15Transformer3DModel": Family("last", patches, ("HunyuanVideo15AttnProcessor2_0",), True),
    "LTXVideoTransformer3DModel": Family("apart", stated, ("LTXVideoAttnProcessor",)),
    "PixArtTransformer2DModel": Family("apart", patches, ("AttnProcessor2_0", "FusedAttnProcessor2_0")),
    "QwenImageTransformer2DModel": Family("first", listed, ("QwenDoubleStreamAttnProcessor2_0",)),
    "SD3Transformer2DModel": Family("last", patches, ("JointAttnProcessor2_0", "FusedJointAttnProcessor2_0")),
    "WanVACETransformer3DModel": Family("apart", patches, ("WanAttnProcessor",)),
}


def known_class(model: nn.Module) -> type[nn.Module] | None:
    """Its class or base among the families. Going by name imports none of the others."""
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith("diffusers."))
    return next((kind for kind in kinds if kind.__name__ in FAMILIES), None)
