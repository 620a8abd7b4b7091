"""Whether a module does only what its library wrote, so that a patch may compute its result in another way."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from mie_ops._torch import private


def runs_only(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether calling it runs the forward of one of `kinds`, and nothing else. Hooks come and go, so ask each time."""
    own = type(module)
    if own.__call__ is not nn.Module.__call__ or "forward" in vars(module) or private.has_any_hooks(module):
        return False
    return any(own.forward is kind.forward for kind in kinds)


def wrappings(function: Any) -> Iterator[Any]:
    """A decorated function, and everything that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def home(function: Any) -> str:
    """The Python module that holds its code. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_stock(function: Any) -> bool:
    """Whether it and its decorators are the libraries' own, rather than a subclass's or a monkeypatch."""
    return all(home(each).startswith(("transformers.", "diffusers.", "torch.")) for each in wrappings(function))
