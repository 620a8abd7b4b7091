"""Every private name of PyTorch's that the package uses.

None is imported at the top, so a release of PyTorch that drops one loses the feature behind it, and nothing else.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = Any

__all__ = ["Operator"]


def schema(op: Operator) -> torch.FunctionSchema:
    """`torch.library` reads the same attribute of every operator."""
    return op._schema


def outside_fake_mode() -> contextlib.AbstractContextManager[Any]:
    """Lets the library word the error when a traced call is wrong."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def below_version_counting(keys: Any) -> Any:
    """The dispatch keys that follow ADInplaceOrView. Only operators that write in place need them."""
    return keys & torch._C._after_ADInplaceOrView_keyset


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def recorder(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function` for use inside an autograd kernel. Its first argument runs the operator.

    Under `torch.func` the kernel runs once for each transform, so it must record that one alone, and leave gradients on
    for the next. `torch.library.register_autograd` cannot do this.
    """

    @functools.cache
    def function(base: type) -> Any:
        return type(name, (base,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})

    def apply(run: Callable[[], Any], *inputs: Any) -> Any:
        if not getattr(torch._C, "_are_functorch_transforms_active", bool)():
            return function(torch.autograd.Function).apply(run, *inputs)
        from torch._functorch.utils import enable_single_level_autograd_function

        with enable_single_level_autograd_function():
            return function(torch.autograd.function._SingleLevelFunction).apply(torch.enable_grad()(run), *inputs)

    return apply


def replace_call(op: Operator, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps what an operator's Python objects call, which is all that runs before the dispatcher does."""
    with contextlib.suppress(AttributeError, ImportError):
        from torch.jit._builtins import _register_builtin

        def wrapped(call: Callable[..., Any]) -> Callable[..., Any]:
            wrapper = wrap(call)
            for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
                setattr(wrapper, attribute, getattr(call, attribute))
            # TorchScript knows an operator by this function's identity.
            _register_builtin(wrapper, schema(op).name)
            return wrapper

        packet = op.overloadpacket
        op._op, packet._op = wrapped(op._op), wrapped(packet._op)
        # A packet's own `__call__` only passes the arguments on. Inductor checks the exact class of an overload.
        packet.__class__ = type(type(packet).__name__, (type(packet),), {"__call__": staticmethod(packet._op)})


def skipping_idle_autograd(call: Callable[..., Any]) -> Callable[..., Any]:
    """Spares calls that record nothing the trip through a Python autograd kernel, which can double a small call's cost.

    The dispatcher knows nothing of `no_grad` or `requires_grad`. This is for `replace_call`.
    """
    from torch._C import _any_requires_grad, _are_functorch_transforms_active
    from torch._C import _dispatch_tls_is_dispatch_key_excluded as is_excluded
    from torch._C import _dispatch_tls_set_dispatch_key_excluded as set_excluded
    from torch.autograd.forward_ad import _current_level  # noqa: F401

    autograd, is_grad_enabled = torch.DispatchKey.AutogradFunctionality, torch.is_grad_enabled

    def may_record(values: tuple[Any, ...]) -> bool:
        # A transform or a `__torch_function__` may bring in tensors that require grad.
        return _any_requires_grad(*values) or _are_functorch_transforms_active() or has_torch_function(values)

    def skipping(*args: Any, **kwargs: Any) -> Any:
        if (
            is_excluded(autograd)  # as in inference mode
            or forward_ad._current_level >= 0  # tangents ignore `no_grad`
            or (is_grad_enabled() and may_record((*args, *kwargs.values()) if kwargs else args))
        ):
            return call(*args, **kwargs)
        # PyTorch's guard object costs twice as much.
        try:
            set_excluded(autograd, True)
            return call(*args, **kwargs)
        finally:
            set_excluded(autograd, False)

    return skipping


@functools.cache
def plain_thread_test() -> Callable[[], bool]:
    """A test that nothing on this thread watches or changes calls. This is for `replace_call`."""
    from torch._C import _dispatch_tls_local_include_set as included
    from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled
    from torch.autograd import _profiler_enabled
    from torch.autograd.forward_ad import _current_level  # noqa: F401

    # Dispatch modes, tracers and transforms all work by including a key of their own.
    usual = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView)
    unusual = ~usual.raw_repr()

    def is_plain() -> bool:
        return not (
            included().raw_repr() & unusual
            or _is_torch_function_mode_enabled()
            or _is_any_autocast_enabled()
            or _profiler_enabled()
            or forward_ad._current_level >= 0
        )

    hide_from_dynamo(is_plain)
    return is_plain


def before_functionalising(op: Operator, copies_views: Callable[[tuple[Any, ...], dict[str, Any]], bool]) -> None:
    """Asks about each call that a compiler is about to turn into one without writes.

    If the answer is yes, a written view is copied and scattered back, and not made again from its storage offset.
    """

    def rule(mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from torch._higher_order_ops.auto_functionalize import do_auto_functionalize

        if copies_views(args, kwargs):
            return do_auto_functionalize(mode, func, args, kwargs)
        return mode.__torch_dispatch__(func, types, args, kwargs)

    with contextlib.suppress(ImportError):
        from torch._subclasses.functional_tensor import FunctionalTensorMode

        torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def is_inductor_compiling() -> bool:
    from torch._inductor.virtualized import NullHandler, V

    return not isinstance(V.fake_mode, NullHandler)


def traced_base(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was made from inside the graph that is being functionalised."""
    return getattr(view, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else view._base


def specialise(number: int | torch.SymInt) -> bool:
    """Fixes every size that a traced number depends on, at the price of guards. False if it depends on data."""
    from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

    if not isinstance(number, torch.SymInt):
        return True
    if free_unbacked_symbols(number):
        return False
    shapes: Any = number.node.shape_env
    for symbol in free_symbols(number):
        shapes.evaluate_expr(symbol)
    return True


def has_amx() -> bool:
    """If PyTorch cannot say, yes is the answer that slows nothing down."""
    return bool(getattr(torch.cpu, "_is_amx_tile_supported", lambda: True)())


def has_avx512_bf16() -> bool:
    """As for `has_amx`."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)())


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling a kernel that it meets in a frame which runs eagerly, or anything that it calls.

    `torch.compiler.disable` would import the compiler, and add a microsecond to every call.
    """
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def has_any_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than run its forward. The hooks of all modules and of backward passes count."""
    every = torch.nn.modules.module
    for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        if getattr(module, kind, True) or getattr(every, "_global" + kind, True):
            return True
    return False


def without_storage(kind: type[torch.Tensor], like: torch.Tensor) -> Any:
    """A `kind` with the shape, dtype and device of `like`. Its `__torch_dispatch__` has to supply the values."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)
