"""Gradients for the indexer's values and HSTU, and a clear error for every other operator."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mie_ops._fakes import bind
from mie_ops._library import OPERATORS, overload

# Takes the forward's arguments, its outputs and their gradients; gives gradients by argument name.
Backward = Callable[[SimpleNamespace, tuple[Tensor, ...], tuple[Tensor, ...]], dict[str, Tensor]]

# Registrations last as long as their library objects.
_LIBRARIES: list[torch.library.Library] = []


def _indexer_backward(a: SimpleNamespace, outputs: tuple[Tensor, ...], grads: tuple[Tensor, ...]) -> dict[str, Tensor]:
    gradients = torch.ops.mie_ops.lightning_indexer_grad(
        a.query, a.key, grads[1], outputs[0], a.weights, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
        a.layout_query, a.sparse_mode, a.pre_tokens, a.next_tokens, a.cmp_ratio,
    )  # fmt: skip
    return dict(zip(("query", "key", "weights"), gradients, strict=True))


def _hstu_backward(a: SimpleNamespace, _: tuple[Tensor, ...], grads: tuple[Tensor, ...]) -> dict[str, Tensor]:
    gradients = torch.ops.mie_ops.hstu_attention_backward(grads[0], *vars(a).values())
    return dict(zip(("q", "k", "v", "rab"), gradients, strict=True))


def _choose_backward(name: str, arguments: dict[str, Any]) -> Backward | str:
    """The backward of a call, or why it has none."""
    if name == "hstu_attention":
        return _hstu_backward
    if name != "lightning_indexer":
        return f"{name}: a backward pass reached this operator, but it has no gradient; detach its inputs"
    if arguments["block_table"] is not None:
        return f"{name}: layout_key is PA_BSND, but there is no gradient through paged keys"
    if not arguments["return_value"]:
        return f"{name}: return_value is false, so there is no gradient"
    if arguments["cmp_residual"] is not None and arguments["cmp_ratio"] > 1 and arguments["query"].device.type == "npu":
        # The vendor's kernel counts each row's picks from the lengths alone, and would miss some.
        return f"{name}: cmp_residual is given, but Ascend has no gradient that takes it"
    return _indexer_backward


def _forward(ctx: Any, call: tuple[str, list[str], Callable[[], Any]], *values: Any) -> Any:
    name, ctx.names, run = call
    result = run()
    outputs = result if isinstance(result, tuple) else (result,)
    arguments = dict(zip(ctx.names, values, strict=True))
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    ctx.rule = _choose_backward(name, arguments)
    if isinstance(ctx.rule, str):
        ctx.specs = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    else:
        ctx.arguments, ctx.tensor_names = arguments | dict.fromkeys(tensors), list(tensors)
        ctx.save_for_backward(*tensors.values(), *(output for output in outputs if not output.is_floating_point()))
    return result


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[1:], strict=True) if needed]
    if isinstance(ctx.rule, str):
        # An operator rather than a `raise`, so that tracing the backward succeeds and only running it fails.
        refuse = torch.ops.mie_ops_private.no_gradient
        gradients = {name: refuse(list(grads), *ctx.specs[name], ctx.rule) for name in wanted}
    else:
        saved = ctx.saved_tensors
        arguments = SimpleNamespace(**ctx.arguments | dict(zip(ctx.tensor_names, saved, strict=False)))
        gradients = ctx.rule(arguments, saved[len(ctx.tensor_names) :], grads)
    return None, *(gradients.get(name) if name in wanted else None for name in ctx.names)


def _autograd_kernel(name: str) -> Callable[..., Any]:
    op, below_autograd = overload(name), torch._C._after_autograd_keyset
    redispatch = op._handle.redispatch_boxed

    def jvp(*_: Any) -> None:
        raise NotImplementedError(f"{name}: an input has a tangent, but there is no forward-mode gradient (jvp)")

    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward), "jvp": staticmethod(jvp)}
    function: Any = type(f"mie_ops_{name}", (torch.autograd.Function,), methods)

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # Forward-mode tangents must reach the function too, which refuses them, or they would silently become zero.
        if forward_ad._current_level < 0 and not (
            torch._C._any_requires_grad(*args, **kwargs) and torch.is_grad_enabled()
        ):
            return redispatch(keys & below_autograd, *args, **kwargs)

        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return redispatch(keys & below_autograd, *args, **kwargs)

        arguments = bind(op, args, kwargs)
        return function.apply((name, list(arguments), run), *arguments.values())

    return kernel


def _raise(grads: list[Tensor], size: list[int], dtype: torch.dtype, message: str) -> Tensor:
    raise RuntimeError(message)


def register() -> None:
    public, private = torch.library.Library("mie_ops", "FRAGMENT"), torch.library.Library("mie_ops_private", "FRAGMENT")
    _LIBRARIES.extend((public, private))

    private.define("no_gradient(Tensor[] grads, SymInt[] size, ScalarType dtype, str message) -> Tensor")
    private.impl("no_gradient", _raise, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "mie_ops_private::no_gradient", lambda grads, size, dtype, _: grads[0].new_empty(size, dtype=dtype), lib=private
    )
    for name in OPERATORS:
        if name in ("npu_lightning_indexer", "sparse_block_estimate"):  # only integer outputs
            public.impl(name, torch.library.fallthrough_kernel, "Autograd")
        else:
            public.impl(name, _autograd_kernel(name), "Autograd", with_keyset=True)
