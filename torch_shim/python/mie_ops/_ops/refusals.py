"""Private operators through which a backward pass fails when it runs, and not already when it is traced."""

from types import SimpleNamespace

from torch import Tensor

from mie_ops._ops.parts.gradients import Gradient
from mie_ops._ops.record import Record


def _raise(a: SimpleNamespace) -> Tensor:
    raise RuntimeError(a.message)


def _zero(a: SimpleNamespace) -> Tensor:
    return a.tracked.new_zeros(())


def _no_second_derivative(a: SimpleNamespace) -> str:
    return f"a backward pass reached the gradient of {a.operator}, which has no gradient of its own"


RECORDS = {
    "no_gradient": Record(
        lambda a: a.grad.new_empty(a.size, dtype=a.dtype),
        schema=lambda: "(Tensor grad, SymInt[] size, ScalarType dtype, str message) -> Tensor",
        kernel=_raise,
    ),
    # A 0 that depends on a tensor, and whose backward raises.
    "second_derivative": Record(
        _zero,
        gradient=Gradient((), lambda *_: (), obstacle=_no_second_derivative),
        schema=lambda: "(Tensor tracked, str operator) -> Tensor",
        kernel=_zero,
    ),
}
