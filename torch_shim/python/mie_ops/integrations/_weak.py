"""References to a model's own modules that form no cycle, so that `del model` frees its weights at once."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any


class Weak:
    """A weak reference that follows its target into a deep copy or a pickle."""

    def __init__(self, target: Any) -> None:
        self.get: Callable[[], Any] = type(None) if target is None else weakref.ref(target)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Weak, (self.get(),)


class WeakMethod:
    """Calls `function(module, ...)`."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, Weak(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module.get(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.function)
        return signature.replace(parameters=list(signature.parameters.values())[1:])
