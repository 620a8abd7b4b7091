"""DeepSeek-V3.2, GLM-MoE-DSA and DeepSeek-V4 of `transformers`, on the indexer and the sparse attention operators."""

import copy

from torch import nn

from mie_ops.integrations._patch import Change, Patch, UnsupportedError, install, undo
from mie_ops.integrations._versions import installed, require

__all__ = ["apply", "undo"]


def apply(model: nn.Module) -> Patch:
    """Runs the model's indexers and attention on mie_ops, for inference. Changes it in place, but not its state dict.

    Args:
        model: a DeepseekV32, GlmMoeDsa or DeepseekV4 model, with or without a head.

    Returns:
        A summary of what was replaced, with `undo()`.

    Raises:
        UnsupportedError: for another model or an older version. The model is then untouched.
    """
    require("transformers")
    from transformers import DeepseekV4PreTrainedModel, DeepseekV32PreTrainedModel, GlmMoeDsaPreTrainedModel

    from mie_ops.integrations import _deepseek_v4, _deepseek_v32, _interfaces

    if isinstance(model, DeepseekV32PreTrainedModel | GlmMoeDsaPreTrainedModel):
        changes = _deepseek_v32.changes(model)
    elif isinstance(model, DeepseekV4PreTrainedModel):
        if installed("transformers") < (5, 26):
            raise UnsupportedError("DeepseekV4 needs transformers 5.26 or later; before, it compresses padding too")
        changes = _deepseek_v4.changes(model)
    else:
        raise UnsupportedError(
            f"{type(model).__name__} is not supported: the model must be a DeepseekV32, GlmMoeDsa or DeepseekV4 one"
        )
    if not getattr(model.config, "is_causal", True):
        raise UnsupportedError("config.is_causal is False, but only causal attention is supported")

    # Models built from one configuration share the object, and the others must keep their attention.
    shared = model.config
    config = shared if shared._attn_implementation == _interfaces.NAME else copy.copy(shared)
    patch = install(model, [*changes, Change(config, "_attn_implementation", _interfaces.NAME)])
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    return patch
