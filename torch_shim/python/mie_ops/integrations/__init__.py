"""Runs models of other libraries on these operators. Each library is imported only when its integration is used."""

from mie_ops.integrations import diffusers, transformers, vllm
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.patch import Patch, undo

__all__ = ["Patch", "UnsupportedError", "diffusers", "transformers", "undo", "vllm"]
