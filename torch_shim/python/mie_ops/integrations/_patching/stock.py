"""Whether a module does only what its library wrote, so that a patch may compute its result in another way."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from mie_ops._torch import private
from mie_ops.integrations._patching.weak import WeakMethod


def runs_only(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether calling it runs the forward of one of `kinds`, and nothing else. Hooks come and go, so ask each time."""
    if "forward" in vars(module) or not _calls_only_forward(module):
        return False
    return any(type(module).forward is kind.forward for kind in kinds)


def runs_instead(module: nn.Module, function: Any) -> bool:
    """Whether calling it runs this function of ours in place of its class's forward, and nothing else."""
    method = getattr(module.forward, "__self__", None)
    return isinstance(method, WeakMethod) and method.function is function and _calls_only_forward(module)


def _calls_only_forward(module: nn.Module) -> bool:
    return type(module).__call__ is nn.Module.__call__ and not private.has_any_hooks(module)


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
