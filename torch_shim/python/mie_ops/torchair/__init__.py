"""Converters for torchair's ``max-autotune`` mode, which compiles a model into a graph for CANN's graph engine (GE)."""

from typing import Any

from mie_ops._torch import library, private


class _DeferredConverter:
    """What torchair calls for one node. Only then are torchair and the converters imported."""

    require_meta = False

    def __init__(self, operator: private.Operator) -> None:
        self._operator = operator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from mie_ops.torchair import _diffusion, _language, _nodes

        call = _nodes.Call(self._operator, args, kwargs)
        converter = (_language.CONVERTERS | _diffusion.CONVERTERS).get(call.operator)
        if converter is None:
            raise call.refusal("it is not converted to a GE operator")
        return converter(call)


def register_converters() -> None:
    """Gives each operator its GE converter, or one that names the mode to use. ``import mie_ops`` does this.

    torchair's own ``register_fx_node_ge_converter`` stores a converter in the same attribute. Setting it directly works
    in any import order, and costs nothing where torchair is absent or unused.
    """
    for operator in map(library.overload, library.OPERATORS):
        operator._ge_converter = _DeferredConverter(operator)
