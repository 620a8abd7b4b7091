"""Keeps `import mie_ops` from importing DTensor, which is slow, while its rules are there for whoever does."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, module: str) -> None:
    """Imports `module` as soon as `trigger` has been imported, which may be now or never."""
    if trigger in sys.modules:
        importlib.import_module(module)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, module))


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and adds a step to its loading."""

    def __init__(self, trigger: str, module: str) -> None:
        self.trigger, self.module = trigger, module
        self.is_searching = False

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != self.trigger or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader, self.module)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, loader: importlib.abc.Loader, then: str) -> None:
        self.spec, self.loader, self.then = spec, loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        importlib.import_module(self.then)
