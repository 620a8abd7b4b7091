"""Operators that return the tensors which they write, as a vendor's schema may demand.

PyTorch cannot compile a kernel that does so. The kernel is therefore a private operator that returns its new tensors
alone, and the public one decomposes into it.
"""

from typing import Any

import torch

from mie_ops._torch import library, private


def define(registry: torch.library.Library, name: str, results: tuple[int | str, ...]) -> None:
    op = library.overload(name)
    arguments = str(private.schema(op)).partition("::")[2].partition(" -> ")[0]
    aliases = dict(zip(library.written(op), "abcd", strict=False))
    types = ["Tensor" if isinstance(result, int) else f"Tensor({aliases[result]}!)" for result in results]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        outputs, given = op(*args, **kwargs), library.bind(op, args, kwargs)
        values = tuple(outputs[result] if isinstance(result, int) else given[result] for result in results)
        return values if len(values) > 1 else values[0]

    registry.define(f"{arguments} -> ({', '.join(types)})")
    registry.impl(name, kernel, "CompositeImplicitAutograd")
