"""Which releases of other libraries the integrations accept. They restate parts of each model's forward."""

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import nn

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.fingerprints import fingerprint

Version = tuple[int, ...]

# The oldest and the newest releases that are tested.
TESTED: dict[str, tuple[Version, Version]] = {"transformers": ((5, 24), (5, 27, 1)), "diffusers": ((0, 37), (0, 43, 0))}
# By Python module and name, the fingerprints in those newest releases of what the patches replace or rely on.
RESTATED = Path(__file__).with_name("restated.json")


def installed(library: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", importlib.import_module(library).__version__)[:3]))


@contextlib.contextmanager
def requiring(library: str) -> Iterator[None]:
    """Refuses an older release than those tested, and a newer one that lacks a name which the block uses."""
    oldest, newest = TESTED[library]
    advice = f"install it with pip install 'mie_ops[{library}]'"
    try:
        version = importlib.import_module(library).__version__
    except ImportError as error:
        raise ImportError(f"mie_ops.integrations.{library} needs {library} {_tested(library)}; {advice}") from error
    if installed(library) < oldest:
        raise UnsupportedError(
            f"{library} {version} is not supported: the version must be {_tested(library)}; {advice}"
        )
    try:
        yield
    except (ImportError, AttributeError) as error:
        if installed(library) <= newest:
            raise
        raise _too_new(library, f"lacks something that the patch uses ({error})") from error


def require_unchanged(library: str, models: Iterable[nn.Module]) -> None:
    """Refuses a newer release than those tested, unless the code that is restated for these models is the same."""
    if installed(library) <= TESTED[library][1]:
        return
    used = {kind.__module__ for model in models for module in model.modules() for kind in type(module).__mro__}
    for module, expected in json.loads(RESTATED.read_text()).items():
        for name in expected if module in used else ():
            if fingerprint(getattr(sys.modules[module], name)) != expected[name]:
                raise _too_new(library, f"has changed {name}, which the patch restates")


def _tested(library: str) -> str:
    return " to ".join("{}.{}".format(*version) for version in TESTED[library])


def _too_new(library: str, cause: str) -> UnsupportedError:
    version, newest = importlib.import_module(library).__version__, ".".join(map(str, TESTED[library][1]))
    return UnsupportedError(
        f"{library} {version} is newer than mie_ops was tested with, and {cause}; "
        f"install {library}=={newest}, or use mie_ops.accelerate()"
    )
