"""What the converters share: the call being converted, and the making of GE nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torchair
from torchair._ge_concrete_graph import ge_apis
from torchair.core import _torchair
from torchair.ge import Const, DataType, Tensor, attr

from mie_ops._torch import private
from mie_ops._torch.library import bind

INT64_MAX = 2**63 - 1
INT32_MAX = 2**31 - 1

_ATTRIBUTE_KINDS = {bool: attr.Bool, int: attr.Int, float: attr.Float, str: attr.Str}


class Call:
    """One node of the traced graph. Its attributes are the schema's arguments, with the defaults filled in."""

    def __init__(self, operator: private.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.operator = private.schema(operator).name.partition("::")[2]
        self._arguments = bind(operator, args, kwargs)
        for argument in private.schema(operator).arguments:
            value = self._arguments[argument.name]
            kind = {"float": float, "int": int}.get(str(argument.type).removeprefix("Optional[").rstrip("]"))
            if kind is not None and value is not None:
                # A GE attribute is a constant, so a symbolic number is specialised.
                self._arguments[argument.name] = kind(value.meta if isinstance(value, Tensor) else value)
            elif "layout" in argument.name:
                self._arguments[argument.name] = value.upper()

    def __getattr__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any) -> Any:
        """An argument that only some of the operators served by one converter have."""
        return self._arguments.get(name, default)

    def pick(self, *names: str) -> dict[str, Any]:
        """The arguments that GE knows by the same names."""
        return {name: self._arguments[name] for name in names}

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"{self.operator}: torchair's GE mode (max-autotune) cannot run this call: {reason}. "
            'Use torch.compile(backend="npugraph_ex"), torch.npu.NPUGraph or eager mode.'
        )

    def require_for_ge(self, holds: Any, reason: str) -> None:
        """A limit that the other modes do not have."""
        if not holds:
            raise self.refusal(reason)

    def require(self, holds: Any, reason: str) -> None:
        """A limit of the vendor's kernel, which no choice of mode lifts."""
        if not holds:
            raise RuntimeError(f"{self.operator}: Ascend cannot run this call: {reason}")

    def require_values(self, **allowed: Any) -> None:
        """Refuses arguments that the vendor's kernel would silently ignore or misread."""
        for name, value in allowed.items():
            actual = self.get(name, value)
            shown = "a tensor" if isinstance(actual, Tensor) else repr(actual)
            self.require(not isinstance(actual, Tensor) and actual == value, f"{name} is {shown}, not {value!r}")

    def node(
        self, ge_type: str, inputs: Mapping[str, Tensor | None], attrs: Mapping[str, Any], outputs: int = 1
    ) -> Any:
        """A node with the names and the order of the prototype that GE has registered.

        Releases spell the names differently, and torchair checks none: an attribute that GE does not know would leave
        its default in force.
        """
        status, *prototype = _torchair.get_registered_ir_def(ge_type)
        self.require_for_ge(status == "SUCCESS", f"GE has no prototype of {ge_type}")
        ge_inputs, ge_outputs, ge_attrs = ({_plain(name): name for name in dict(part)} for part in prototype)
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        for kind, ours, known in (("input", given, ge_inputs), ("attribute", attrs, ge_attrs)):
            for name in ours:
                self.require_for_ge(_plain(name) in known, f"GE's {ge_type} has no {kind} {name}")
        self.require_for_ge(len(ge_outputs) == outputs, f"GE's {ge_type} has {len(ge_outputs)} outputs, not {outputs}")
        return torchair.ge.custom_op(
            ge_type,
            inputs=dict.fromkeys(ge_inputs.values())
            | {ge_inputs[_plain(name)]: value for name, value in given.items()},
            attrs={ge_attrs[_plain(name)]: _ATTRIBUTE_KINDS[type(value)](value) for name, value in attrs.items()},
            outputs=list(ge_outputs.values()),
        )


def _plain(name: str) -> str:
    """What stays of a name across releases."""
    return name.replace("_", "").lower()


def cast(tensor: Tensor | None, dtype: int) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else torchair.ge.Cast(tensor, dst_type=dtype)


def int_list(values: Sequence[int] | Tensor | None) -> Tensor | None:
    """torchair has already packed a list that holds symbolic lengths. An empty list is an absent one."""
    if isinstance(values, Tensor):
        return values
    return Const(list(values), dtype=DataType.DT_INT64) if values else None


def listed(values: Sequence[int] | Tensor | None) -> Sequence[Any]:
    """The entries of a list argument, some of which may be symbolic."""
    return values.meta if isinstance(values, Tensor) else values or []


def sizes(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return ge_apis.Gather(ge_apis.Shape(tensor, dtype=DataType.DT_INT64), int_list(axes))


def filled_rows(like: Tensor, axes: int, value: float, dtype: int, width: int | None = None) -> Tensor:
    """One value in the shape of the first ``axes`` axes of ``like``, and with a ``width`` one axis more."""
    shape = sizes(like, range(axes))
    return ge_apis.Fill(shape if width is None else joined(shape, [width]), Const(value, dtype=dtype))


def joined(*parts: Tensor | Sequence[int]) -> Tensor:
    return ge_apis.ConcatV2([int_list(part) for part in parts], concat_dim=0, N=len(parts))


def positions(count: Tensor) -> Tensor:
    """From 0 up to an int64 scalar."""
    return ge_apis.Range(Const(0, dtype=DataType.DT_INT64), count, Const(1, dtype=DataType.DT_INT64))


def where(is_written: Tensor, result: Tensor, value: float, dtype: int) -> Tensor:
    """GE cannot fill an output beforehand, so what a kernel leaves unwritten is replaced afterwards."""
    return ge_apis.SelectV2(is_written, result, Const(value, dtype=dtype))
