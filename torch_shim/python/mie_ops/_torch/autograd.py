"""Connects an operator to autograd: its gradient if it has one, and else a clear error when a backward pass gets there.

`torch.library.register_autograd` takes neither keyword-only tensors nor written ones, and drops tangents silently.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mie_ops._ops import RECORDS
from mie_ops._ops.parts.gradients import Recorded
from mie_ops._torch import library, private
from mie_ops._torch.library import bind, overload

_NO_GRADIENT = "a backward pass reached this operator, but it has no gradient; detach its inputs"


def _forward(ctx: Any, run: Callable[[], Recorded], call: tuple[str, list[str], str | None], *values: Any) -> Any:
    ctx.operator, ctx.names, ctx.obstacle = call
    recorded, arguments = run(), dict(zip(ctx.names, values, strict=True))
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    ctx.set_materialize_grads(False)
    if ctx.obstacle:
        ctx.specs = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    else:
        # A tensor that serves as two arguments is saved once, and is still one in the backward pass.
        distinct = {id(tensor): tensor for tensor in tensors.values()}
        ctx.places = {name: list(distinct).index(id(tensor)) for name, tensor in tensors.items()}
        ctx.arguments, ctx.saved_inputs = arguments | dict.fromkeys(tensors), len(distinct)
        ctx.mark_non_differentiable(*recorded.constants)
        ctx.save_for_backward(*distinct.values(), *recorded.saved)
    return recorded.result


def _overwrite(ctx: Any, run: Callable[[], Recorded], *inputs: Any) -> Tensor:
    """The forward for one written tensor, which `run` gives."""
    ctx.mark_dirty(written := _forward(ctx, run, *inputs))
    return written


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if not (given := [grad for grad in grads if grad is not None]):
        return (None,) * len(ctx.needs_input_grad)
    wanted = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[2:], strict=True) if needed]
    if ctx.obstacle or (gradient := RECORDS[ctx.operator].gradient) is None:
        # An operator rather than a `raise`, so that tracing the backward succeeds and only running it fails.
        refuse, message = torch.ops.mie_ops_private.no_gradient, f"{ctx.operator}: {ctx.obstacle}"
        gradients = {name: refuse(given[0], *ctx.specs[name], message) for name in wanted}
    else:
        saved = ctx.saved_tensors
        arguments = ctx.arguments | {name: saved[at] for name, at in ctx.places.items()}
        results = gradient.backward(SimpleNamespace(**arguments), saved[ctx.saved_inputs :], grads, wanted)
        gradients = dict(zip(gradient.of, results, strict=True))
        if gradient.reads_constants and torch.is_grad_enabled():
            zero = sum(torch.ops.mie_ops_private.second_derivative(arguments[name], ctx.operator) for name in wanted)
            gradients = {name: x - zero for name, x in gradients.items() if x is not None}
    return None, None, *(gradients.get(name) if name in wanted else None for name in ctx.names)


def _floating_targets(name: str, written: list[str], arguments: dict[str, Any]) -> list[str]:
    """The written arguments that can carry a history, which makes a backward pass through them raise."""
    targets = [key for key in written if arguments[key] is not None and arguments[key].is_floating_point()]
    if written and not targets:
        source = next(key for key, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad)
        raise RuntimeError(
            f"{name}: {source} requires grad, but {written[0]} has dtype {arguments[written[0]].dtype}, which would "
            "cut its gradient unseen; detach it, or write under torch.no_grad()"
        )
    return targets


def register(registry: torch.library.Library, op: private.Operator) -> None:
    name = private.schema(op).name.partition("::")[2]
    written, gradient = library.written(op), RECORDS[name].gradient
    record, record_write = (private.recorder(f"mie_ops_{name}", run, _backward) for run in (_forward, _overwrite))
    # PyTorch's own kernel, which only passes the call on when no gradient is wanted.
    below = torch.library.get_kernel(op, "AutogradCPU").call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"{name}: an input has a tangent, but there is no forward-mode gradient (jvp)")
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return below(keys, *args, **kwargs)
        arguments = bind(op, args, kwargs)
        obstacle = gradient.obstacle(SimpleNamespace(**arguments)) if gradient else _NO_GRADIENT

        def run(**changed: Any) -> Any:
            return below(keys, **arguments | changed)

        # Each written tensor gets its history first, so that PyTorch refuses a leaf before anything has changed.
        for key in _floating_targets(name, written, arguments):
            inputs = {key: arguments[key]} | arguments  # PyTorch wants a changed view first
            record_write(functools.partial(Recorded, arguments[key]), (name, list(inputs), obstacle), *inputs.values())
        if not private.schema(op).returns:
            with torch.no_grad():
                return run()
        if obstacle or gradient is None:
            return record(lambda: Recorded(run()), (name, list(arguments), obstacle), *arguments.values())
        arguments |= {key: arguments[key].detach() for key in gradient.detached if arguments[key] is not None}
        forward = functools.partial(gradient.forward, SimpleNamespace(**arguments), run)
        return record(forward, (name, list(arguments), None), *arguments.values())

    registry.impl(name, kernel, "Autograd", with_keyset=True)
    private.replace_call(op, private.skipping_idle_autograd)
    if written:
        _count_writes(registry, name, written)


def _count_writes(registry: torch.library.Library, name: str, written: list[str]) -> None:
    """Bumps the versions of written tensors, so that a backward pass which saved one of them raises."""
    op = overload(name)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(private.below_version_counting(keys), *args, **kwargs)
        arguments = bind(op, args, kwargs)
        torch.autograd.graph.increment_version([arguments[key] for key in written if arguments[key] is not None])
        return result

    registry.impl(name, kernel, "ADInplaceOrView", with_keyset=True)
