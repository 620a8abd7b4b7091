"""The package's private modules. Tests import them from here alone, so that moving one changes one line."""

from mie_ops._cli import info, selftest
from mie_ops._ops import RECORDS
from mie_ops._torch import accelerate, library
from mie_ops._torch import private as pytorch

__all__ = ["RECORDS", "accelerate", "info", "library", "pytorch", "selftest"]
