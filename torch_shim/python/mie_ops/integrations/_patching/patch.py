"""Finds the models in a wrapper, and makes and undoes a set of changes to them as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mie_ops.integrations._patching.changes import Change, ForwardChange
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.weak import Weak

# The patch lives on its model, so that a copy of the model has its own.
_ATTRIBUTE = "_mie_ops_patch"


class Patch:
    """What `apply` changed. Print it for a summary. `undo()`, or the end of a `with` block, restores the model."""

    replaced: dict[str, str]
    """The operators that each changed module now runs on, by the module's name. Empty once undone."""

    def __init__(self, model: Any) -> None:
        self.replaced = {}
        self._model, self._model_name = Weak(model), type(model).__name__
        self._changes: list[Change] = []
        # Those of several models that were patched together.
        self._parts: list[Patch] = []
        # The model's `IndexerLosses`, if it has any.
        self._losses: Any = None

    def indexer_loss(self) -> Tensor:
        """The indexers' KL loss in the last forward pass: a differentiable mean over layers and real tokens.

        The model's loss trains the indexers with a weight of 1. A sum that holds this one sets the weight instead.
        """
        gathered = [part._losses for part in (self, *self._parts) if part._losses is not None]
        if not gathered:
            raise UnsupportedError("indexer_loss: the patch has none; apply it with indexer_loss='dense' or 'sparse'")
        if not (layers := sum(len(losses.means) for losses in gathered)):
            raise UnsupportedError(
                "indexer_loss: there is none, as no forward pass has run yet, or the last one continued a cache"
            )
        return torch.stack([losses.mean() * (len(losses.means) / layers) for losses in gathered if losses.means]).sum()

    def undo(self) -> None:
        """Restores the model. Calling it again does nothing."""
        self._changes = [change for change in self._changes if change.target is not None]
        _refuse_wrapped(self._changes, "undo")
        for part in self._parts:
            part.undo()
        self._parts, self._losses = [], None
        while self._changes:
            self._changes.pop().revert()
        self.replaced = {}
        if getattr(model := self._model.get(), _ATTRIBUTE, None) is self:
            delattr(model, _ATTRIBUTE)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        width = max(map(len, self.replaced), default=0)
        lines = (f"  {name:{width}}  {operators}" for name, operators in self.replaced.items())
        return "\n".join((f"{self._model_name}: {len(self.replaced)} modules run on mie_ops", *lines))


def _modules(holder: Any) -> Iterator[tuple[str, nn.Module]]:
    """Those of a model or of any wrapper that is a module, or of a diffusers or transformers pipeline."""
    parts = {"": holder} if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {})
    for name, part in parts.items():
        if isinstance(part, nn.Module):
            yield from part.named_modules(prefix=name)


def find(holder: Any, is_supported: Callable[[nn.Module], bool]) -> dict[str, nn.Module]:
    """The outermost supported models, by name."""
    found: dict[str, nn.Module] = {}
    inside: set[nn.Module] = set()
    for name, module in _modules(holder):
        if module not in inside and is_supported(module):
            found[name] = module
            inside.update(module.modules())
    return found


def undo(model: Any) -> None:
    """Restores a patched model or pipeline, or a copy of one, without its `Patch`. Leaves any other as it is."""
    for _, module in _modules(model):
        if _ATTRIBUTE in vars(module):
            getattr(module, _ATTRIBUTE).undo()


def attach_losses(model: nn.Module, losses: Any) -> None:
    getattr(model, _ATTRIBUTE)._losses = losses


def install_all(holder: Any, changes: Mapping[str, tuple[nn.Module, list[Change]]]) -> Patch:
    """`install` for each named model. The patch of a single one is its own."""
    _refuse_wrapped([change for _, own in changes.values() for change in own], "apply")
    parts = {name: install(*pair) for name, pair in changes.items()}
    if len(parts) == 1:
        return parts.popitem()[1]
    patch = Patch(holder)
    patch._parts = list(parts.values())
    patch.replaced = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.replaced.items()}
    return patch


def install(model: nn.Module, changes: list[Change]) -> Patch:
    """Makes all the changes, in place of any earlier ones, or none of them."""
    _refuse_wrapped(changes, "apply")
    patch: Patch = vars(model).get(_ATTRIBUTE) or Patch(model)
    undo(model)
    for change in changes:
        change.make()
    operators = {id(change.target): change.operators for change in changes if change.operators}
    patch.replaced = {name: operators[id(module)] for name, module in model.named_modules() if id(module) in operators}
    patch._changes = changes
    setattr(model, _ATTRIBUTE, patch)
    return patch


def _refuse_wrapped(changes: list[Change], action: str) -> None:
    for change in changes:
        if isinstance(change, ForwardChange) and change.is_wrapped():
            raise UnsupportedError(
                f"{action}: something else has replaced the forward of a {type(change.target).__name__}, as caching "
                "and offloading hooks do; add such hooks after apply, and remove them before undo"
            )
