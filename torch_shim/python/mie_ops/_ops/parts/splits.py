"""The ways in which an operator's work falls into independent parts: by batch item, head, row, or term of a sum.

The parts' outputs put side by side are the bits that one call gives. Only those that are added up differ, by rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Split:
    """An axis of `units` independent parts."""

    units: int
    # The axis of each tensor. Every rank gets the whole of the others, and of those that broadcast along it.
    inputs: dict[str, int]
    # The axis of each output, or None for one that is empty or summed.
    outputs: tuple[int | None, ...]
    # Integer arguments that count heads, and lists with an entry per unit.
    scalars: tuple[str, ...] = ()
    # Whether each rank gives a term of the whole outputs.
    is_summed: bool = False
    # Whether the ranks must get equal shares, even if each input has one entry per unit.
    is_even: bool = False
    # The other arguments that change on a rank, given its arguments and its units.
    changes: Callable[[dict[str, Any], range], dict[str, Any]] = lambda *_: {}


def along(axis: int, *names: str) -> dict[str, int]:
    return dict.fromkeys(names, axis)


def by_heads(
    heads: int,
    key_heads: int,
    query_side: dict[str, int],
    key_side: dict[str, int],
    outputs: tuple[int | None, ...],
    query_count: tuple[str, ...] = (),
    key_count: tuple[str, ...] = (),
) -> Split:
    """A key head goes with its query heads. If there is only one, every rank reads it."""
    if key_heads == 1:
        return Split(heads, query_side, outputs, query_count)
    return Split(key_heads, query_side | key_side, outputs, query_count + key_count)
