"""MindIE-LLM's server imports one module for each chip, only so that it registers `torch.ops.mie_ops`."""

import importlib.util
import sys

MODULES = ("mie_ops_ascend910b", "mie_ops_ascend910_93")


def provide_modules() -> list[str]:
    """Makes both names importable, unless either is installed. Gives those that are."""
    installed = [name for name in MODULES if name in sys.modules or importlib.util.find_spec(name)]
    for name in () if installed else MODULES:
        sys.modules[name] = sys.modules["mie_ops"]
    return installed
