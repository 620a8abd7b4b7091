"""References to a model's own modules that form no cycle, so that `del model` frees its weights at once."""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any


class Weak:
    """A weak reference that follows its target into a deep copy or a pickle."""

    def __init__(self, target: Any) -> None:
        self.get: Callable[[], Any] = type(None) if target is None else weakref.ref(target)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Weak, (self.get(),)


class WeakMethod:
    """Its `forward` calls `function(module, ...)`."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, Weak(module)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return WeakMethod, (self.function, self.module.get())

    @property
    def forward(self) -> MethodType:
        """torch.compile knows a bound method by its code, so blocks share a graph. Other callables go by identity."""

        def forward(self: WeakMethod, *args: Any, **kwargs: Any) -> Any:
            return self.function(self.module.get(), *args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(self.function)
        return MethodType(forward, self)
