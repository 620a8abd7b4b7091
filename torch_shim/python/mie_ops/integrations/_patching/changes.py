"""Reversible changes to a model.

Modules keep their classes, parameters and hooks, and get another `forward`. State dicts are therefore unchanged, as is
everything that looks a module up by its class.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.stock import is_stock
from mie_ops.integrations._patching.weak import Weak, WeakMethod


class Change:
    """Sets one attribute. `operators` says what runs there afterwards, and is empty for a supporting change."""

    def __init__(self, target: Any, attribute: str, new: Any, operators: str = "") -> None:
        self._target, self.attribute, self.new, self.operators = Weak(target), attribute, new, operators
        self.old: Any = None

    @property
    def target(self) -> Any:
        """None once it has been freed."""
        return self._target.get()

    def make(self) -> None:
        self.old = getattr(self.target, self.attribute)
        setattr(self.target, self.attribute, self.new)

    def revert(self) -> None:
        setattr(self.target, self.attribute, self.old)


class InstanceChange(Change):
    """Hides one of the class's methods."""

    def make(self) -> None:
        setattr(self.target, self.attribute, self.new)

    def revert(self) -> None:
        delattr(self.target, self.attribute)


class HookChange(Change):
    """Calls `hook(module, args, kwargs)` before a module's forward, whatever else has wrapped that."""

    def __init__(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        super().__init__(module, "", hook)

    def make(self) -> None:
        self.old = self.target.register_forward_pre_hook(self.new, with_kwargs=True)

    def revert(self) -> None:
        self.old.remove()


class OutputHookChange(HookChange):
    """Passes a module's output through `hook(module, args, kwargs, output)`."""

    def make(self) -> None:
        self.old = self.target.register_forward_hook(self.new, with_kwargs=True)


class ForwardChange(Change):
    """Gives a module `function(module, ...)` as its forward."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], operators: str = "") -> None:
        require_stock(module, "forward")
        super().__init__(module, "forward", WeakMethod(function, module).forward, operators)

    def make(self) -> None:
        setattr(self.target, self._slot(), self.new)

    def revert(self) -> None:
        if self._slot() == "forward":
            del self.target.forward
        else:
            setattr(self.target, self._slot(), type(self.target).forward.__get__(self.target))

    def is_wrapped(self) -> bool:
        """Whether a third party's function has taken the forward's place, so that changing it would drop theirs."""
        current = getattr(self.target, self._slot())
        is_original = getattr(current, "__func__", None) is type(self.target).forward
        return not is_original and not isinstance(getattr(current, "__self__", None), WeakMethod)

    def _slot(self) -> str:
        # The hooks that accelerate installs for a `device_map` call whatever this attribute holds.
        return "_old_forward" if "_old_forward" in vars(self.target) else "forward"


def require_stock(module: nn.Module, *methods: str) -> None:
    """Refuses a class that overrides methods which a patch would no longer call."""
    for name in methods:
        if hasattr(type(module), name) and not is_stock(getattr(type(module), name)):
            raise UnsupportedError(
                f"{type(module).__name__}.{name} is not the library's own, and the patch would drop what it adds; "
                "leave this model unpatched, and use mie_ops.accelerate()"
            )
