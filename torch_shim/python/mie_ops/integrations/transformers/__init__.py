"""`transformers`: any language model on its stored weights, and those with DeepSeek's indexer on sparse attention."""

import copy
import os
import warnings
from typing import Any

from mie_ops.integrations._patching.changes import Change
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.patch import Patch, attach_losses, find, install_all, undo
from mie_ops.integrations._patching.versions import installed, require_unchanged, requiring
from mie_ops.integrations.transformers._losses import STAGES, IndexerLosses

__all__ = ["apply", "load", "undo"]


def load(name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained` for a CPU. FP8, MXFP4, int8 and int4 weights stay as they are stored.

    The weights' products run on `linear` and `experts`. A model that `apply` knows is also patched, unless
    `attn_implementation` names another attention.

    Args:
        name_or_path: a folder, or a model's name on the hub. It may be a PEFT adapter's.
        kwargs: those of `from_pretrained`. `dtype` is that of the activations and the float weights.

    Raises:
        UnsupportedError: for another format or device, before any weight is read.
    """
    with requiring("transformers"):
        from mie_ops.integrations.transformers import _interfaces
        from mie_ops.integrations.transformers._loading.arguments import from_pretrained

        if kwargs.get("attn_implementation") in (None, _interfaces.NAME):
            kwargs.pop("attn_implementation", None)
        loaded = from_pretrained(name_or_path, dict(kwargs))
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if "attn_implementation" not in kwargs and _family_of(model) is not None:
        try:
            apply(model)
        except UnsupportedError as error:
            warnings.warn(f"the model keeps transformers' own attention, which is slower: {error}", stacklevel=2)
    return loaded


def apply(model: Any, *, indexer_loss: str | None = None) -> Patch:
    """Runs the model's indexers and attention on mie_ops. Changes it in place, but not its state dict.

    Args:
        model: a DeepseekV32, GlmMoeDsa, DeepseekV4, AXK2, Dots3Note, Glm5Next, HYV4, HYV4VL or MistralLarge4 model,
            with or without a head; or a pipeline, PEFT model or compiled wrapper that holds one.
        indexer_loss: "dense" or "sparse", for the first three. The backward pass of the model's loss then trains the
            indexers on their KL loss, which `patch.indexer_loss()` gives. "dense" is the warm-up, in which attention
            and loss cover every earlier key.

    Returns:
        A summary of what was replaced, with `undo()`.

    Raises:
        UnsupportedError: for another model, an older version, or a newer one that has changed the code which the patch
            restates. The model is then untouched.
    """
    with requiring("transformers"):
        return _apply(model, indexer_loss)


def _apply(model: Any, indexer_loss: str | None) -> Patch:
    from mie_ops.integrations.transformers import _interfaces

    stage = None if indexer_loss is None else str(indexer_loss).lower()
    if stage not in (None, *STAGES):
        raise UnsupportedError(f"indexer_loss is {indexer_loss!r}, but must be None, 'dense' or 'sparse'")
    found: dict[str, Any] = find(model, lambda module: _family_of(module) is not None)
    if not found:
        raise UnsupportedError(
            f"{type(model).__name__} is not supported: the model must be or hold a DeepseekV32, GlmMoeDsa or "
            "DeepseekV4 one, or derive from those; mie_ops.accelerate() serves the dense attention of any model"
        )
    require_unchanged("transformers", found.values())
    changes, configs, losses = {}, {}, {name: IndexerLosses(stage) for name in found if stage}
    for name, part in found.items():
        family, shared = _family_of(part), part.config
        if installed("transformers") < family.SINCE:
            since = "{}.{}".format(*family.SINCE)
            raise UnsupportedError(
                f"{type(shared).__name__.removesuffix('Config')} needs transformers {since} or later"
            )
        if not getattr(shared, "is_causal", True):
            raise UnsupportedError("config.is_causal is False, but only causal attention is supported")
        changes[name] = part, family.changes(part, losses.get(name))
        if stage:
            changes[name][1].extend(losses[name].changes(part))
        if family.BUILDS_MASKS:
            # Models built from one configuration share the object, and the others must keep their attention.
            config = configs[id(shared)] = (
                shared if shared._attn_implementation == _interfaces.NAME else copy.copy(shared)
            )
            changes[name][1].append(Change(config, "_attn_implementation", _interfaces.NAME))
    patch = install_all(model, changes)
    for name, own in losses.items():
        attach_losses(found[name], own)
    for module in (module for part in found.values() for module in part.modules()):
        if id(vars(module).get("config")) in configs:
            module.config = configs[id(module.config)]
    return patch


def _family_of(model: Any) -> Any:
    """The module that serves it, if any."""
    from transformers import (
        DeepseekV4PreTrainedModel,
        DeepseekV32PreTrainedModel,
        GlmMoeDsaPreTrainedModel,
        PreTrainedModel,
    )

    from mie_ops.integrations.transformers import _deepseek_v4, _deepseek_v32, _derived

    if isinstance(model, DeepseekV32PreTrainedModel | GlmMoeDsaPreTrainedModel):
        return _deepseek_v32
    if isinstance(model, DeepseekV4PreTrainedModel):
        return _deepseek_v4
    return _derived if isinstance(model, PreTrainedModel) and any(map(_derived.forward_for, model.modules())) else None
