"""Which releases of other libraries the integrations accept. They restate parts of each model's forward."""

import importlib
import re
import warnings

from mie_ops.integrations._patch import UnsupportedError

Series = tuple[int, int]

# The oldest and the newest series that are tested.
TESTED: dict[str, tuple[Series, Series]] = {"transformers": ((5, 24), (5, 27)), "diffusers": ((0, 37), (0, 43))}


def installed(library: str) -> Series:
    major, minor = re.findall(r"\d+", importlib.import_module(library).__version__)[:2]
    return int(major), int(minor)


def require(library: str) -> None:
    """Refuses an older release than those tested, and warns the caller of `apply` about a newer one."""
    oldest, newest = TESTED[library]
    tested = "{}.{} to {}.{}".format(*oldest, *newest)
    advice = f"install it with pip install 'mie_ops[{library}]'"
    try:
        version = importlib.import_module(library).__version__
    except ImportError as error:
        raise ImportError(f"mie_ops.integrations.{library} needs {library} {tested}; {advice}") from error
    if installed(library) < oldest:
        raise UnsupportedError(f"{library} {version} is not supported: the version must be {tested}; {advice}")
    if installed(library) > newest:
        warnings.warn(
            f"{library} {version} is newer than the versions that mie_ops was tested with, {tested}; "
            "compare the model's outputs before and after apply",
            stacklevel=3,
        )
