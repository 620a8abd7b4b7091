"""All that Python has to know of one operator."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from torch import Tensor

from mie_ops._ops.parts.casts import Norm, Products, Several
from mie_ops._ops.parts.gradients import Gradient
from mie_ops._ops.parts.samples import Arguments
from mie_ops._ops.parts.shapes import Outputs
from mie_ops._ops.parts.splits import Split


@dataclass(frozen=True)
class Record:
    """Its functions take a call's arguments by name."""

    # The outputs, from symbolic sizes, so that one compiled graph serves every length.
    fake: Callable[[SimpleNamespace], Outputs]
    # None if it takes any mixture of dtypes.
    autocast: Products | Norm | Several | None = None
    # For DTensors, of a call that has been checked. Without any, every rank does all the work.
    splits: Callable[[SimpleNamespace], list[Split]] = lambda _: []
    # Without one, a backward pass that reaches the operator raises.
    gradient: Gradient | None = None
    # Whether it gives no floats, so that autograd passes it by.
    gives_integers: bool = False
    # DTensors that cost most to move, so that their placements decide ahead of the others'.
    stationary: tuple[str, ...] = ()
    # If it returns written arguments: each result, as the number of an output or the name of such an argument.
    results: tuple[int | str, ...] = ()

    # For the self-test: a small call within the limits of the vendors' kernels, and the outputs that those never write.
    sample: Callable[[], Arguments] = dict
    nan_filled: tuple[int, ...] = ()

    # A private operator is defined in Python, by its arguments and results, and its kernel.
    schema: Callable[[], str] | None = None
    kernel: Callable[[SimpleNamespace], Tensor] | None = None
