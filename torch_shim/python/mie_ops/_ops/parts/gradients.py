"""How an operator is differentiated."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


Results = tuple[Tensor | None, ...]


# Runs the operator with some arguments changed.
Run = Callable[..., Any]


# By argument, each worked out only if it is wanted, and before it is summed over the axes that broadcast.
Terms = dict[str, Callable[[], Tensor]]


class Recorded(NamedTuple):
    result: Tensor | Tensors
    # Beside every tensor argument.
    saved: Tensors = ()
    # Floating results that do not require grad.
    constants: Tensors = ()


@dataclass(frozen=True)
class Gradient:
    # The arguments that get one, in the order that `backward` gives them.
    of: tuple[str, ...]
    # Takes the arguments by name, what was saved, the results' gradients, and the arguments that need one. A result
    # that nothing used has None, but never all of them.
    backward: Callable[[SimpleNamespace, Tensors, Any, list[str]], Results]
    # Runs a call that is recorded.
    forward: Callable[[SimpleNamespace, Run], Recorded] = lambda _, run: Recorded(run())
    # Why a call has no gradient after all, if it has none.
    obstacle: Callable[[SimpleNamespace], str | None] = lambda _: None
    # Arguments whose history a backward pass does not even visit.
    detached: tuple[str, ...] = ()
    # Whether `backward` does arithmetic on constants, which a second derivative would miss.
    reads_constants: bool = False


def is_on_cpu(x: Tensor) -> bool:
    """A meta tensor stands for one."""
    return x.device.type != "npu"


def quantised_obstacle(**rows: Tensor | None) -> str | None:
    for name, x in rows.items():
        if x is not None and x.element_size() == 1:
            return f"{name} has dtype {x.dtype}, but there is no gradient through quantised keys"
    return None


def stored_obstacle(table: Tensor | None, layout: str, **rows: Tensor | None) -> str | None:
    return quantised_obstacle(**rows) if table is None else f"{layout}, but there is no gradient through paged keys"


def upstream(
    d_out: Tensor | None, d_lse: Tensor | None, out: Tensor, by_row: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[Tensor, Tensor | None]:
    """The two gradients as a backward operator takes them. `by_row` brings the second to the first's axes."""
    d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
    if d_lse is None or is_on_cpu(out):
        return d_out, d_lse
    # Ascend has no gradient through the statistics. Raising would fail compiled graphs that merely return them.
    return d_out.masked_fill(by_row(d_lse) != 0, torch.nan), None


def through_sums(d_sums: Tensor | None, sums: Tensor) -> Tensor | None:
    """The gradient of `max + log(sum)`, with the maximum held constant."""
    return None if d_sums is None else (d_sums * sums).masked_fill(sums == 0, 0)


def with_statistics(constant: bool) -> Callable[[SimpleNamespace, Run], Recorded]:
    """For the operators that have `return_softmax_lse`. `constant` says whether the first statistic is."""

    def forward(a: SimpleNamespace, run: Run) -> Recorded:
        out, *statistics = saved = run(return_softmax_lse=True)
        if a.return_softmax_lse:
            return Recorded(saved, saved, (statistics[0],) if constant else ())
        empty = tuple(x.new_empty(0) for x in statistics)
        return Recorded((out, *empty), saved, empty)

    return forward


def by_formula(formula: Callable[[SimpleNamespace, Tensor], Terms], *of: str) -> Gradient:
    """A gradient in PyTorch's own operators, which run on every device. All is in f32 and rounded once."""

    def forward(_: SimpleNamespace, run: Run) -> Recorded:
        result = run()
        return Recorded(result, constants=result[1:] if isinstance(result, tuple) else ())

    def backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
        terms, inputs = formula(a, grads[0].float()), {name: getattr(a, name) for name in of}
        return tuple(
            terms[name]().sum_to_size(x.shape).to(x.dtype) if name in wanted else None for name, x in inputs.items()
        )

    return Gradient(of, backward, forward)
