"""How a checkpoint stores its weights, by its `quantization_config`. It imports no engine, since all of them use it.

Activations are never quantised, so what a configuration says of them is passed over.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mie_ops._torch.private import has_amx
from mie_ops.integrations._patching.errors import UnsupportedError

__all__ = ["NARROWEST_BLOCK", "Format", "Quantisation", "Scaled", "block_size", "has_amx", "read", "split_heads"]

# A weight and its scale, as `linear` takes them.
Scaled = tuple[Tensor, Tensor | None]
NARROWEST_BLOCK = 32
_ROUTED = re.compile(r"(^|\.)experts(\.|$)")


@dataclass(frozen=True)
class Format:
    """One of `linear`'s quantised formats, with the names that a module's two tensors have in the files."""

    name: str
    weight_name: str
    dtype: torch.dtype
    values_per_element: int
    scale_name: str
    # The values that share a scale. None is the whole axis.
    block_rows: int | None = None
    block_columns: int | None = None

    def weight_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, -(-columns // self.values_per_element)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The last blocks may be short."""
        return -(-rows // (self.block_rows or rows)), -(-columns // (self.block_columns or columns))


_FP8 = Format("e4m3", "weight", torch.float8_e4m3fn, 1, "weight_scale")
_MXFP4 = Format("mxfp4", "weight_packed", torch.uint8, 2, "weight_scale", 1, 32)
# By compressed-tensors' `format`, `type` and `num_bits`.
_COMPRESSED = {
    ("pack-quantized", "int", 4): Format("int4", "weight_packed", torch.int32, 8, "weight_scale"),
    ("int-quantized", "int", 8): Format("int8", "weight", torch.int8, 1, "weight_scale"),
    ("naive-quantized", "int", 8): Format("int8", "weight", torch.int8, 1, "weight_scale"),
    ("float-quantized", "float", 8): _FP8,
    ("naive-quantized", "float", 8): _FP8,
    ("mxfp8-quantized", "float", 8): _FP8,
    ("mxfp4-pack-quantized", "float", 4): _MXFP4,
}


@dataclass(frozen=True)
class Quantisation:
    """`targets` and `ignore` hold module names, class names, and patterns that begin with "re:"."""

    method: str
    targets: tuple[tuple[str, Format], ...]
    ignore: tuple[str, ...]

    @property
    def formats(self) -> set[Format]:
        return {form for _, form in self.targets}

    def format_of(self, module: str, classes: Iterable[str] = ("Linear",)) -> Format | None:
        """That of a projection, by its name in the files, or None if the configuration leaves it in floats.

        Ask for fused projections and experts by their parts, such as `mlp.experts.0.gate_proj`. FP8 configurations
        rarely list the head, the routers and the like, which are floats all the same.
        """
        classes = set(classes)
        if any(_names(target, module) or target in classes for target in self.ignore):
            return None
        # A name wins over a pattern, and that over a class.
        named = [(target.startswith("re:"), target, form) for target, form in self.targets if _names(target, module)]
        if named:
            return min(named, key=lambda match: match[:2])[2]
        return next((form for target, form in self.targets if target in classes), None)


def read(config: Mapping[str, Any], expert_dtype: str | None = None) -> Quantisation:
    """Reads a `quantization_config`. DeepSeek-V4 keeps its `expert_dtype` beside that, in the model's configuration.

    Raises:
        UnsupportedError: if `linear` cannot read the weights as they are stored, or they need more than a product.
    """
    method = _word(config.get("quant_method"))
    if method == "fp8":
        return Quantisation(method, _fp8(config, _word(expert_dtype or config.get("expert_dtype"))), _skipped(config))
    if method == "mxfp4":
        routed = replace(_MXFP4, weight_name="blocks", scale_name="scales")
        return Quantisation(method, ((f"re:.*{_ROUTED.pattern}", routed),), _skipped(config))
    if method == "compressed-tensors":
        return Quantisation(method, _compressed_tensors(config), tuple(config.get("ignore") or ()))
    algorithm = f" ({config['quant_algo']})" if config.get("quant_algo") else ""
    raise _refusal("quant_method", f"{method!r}{algorithm}", "'fp8', 'mxfp4' or 'compressed-tensors'")


def block_size(values: int, scales: int) -> int:
    """The power of two that `linear` infers along an axis."""
    block = 1
    while block * scales < values:
        block *= 2
    return block


def split_heads(weight: Tensor, scale: Tensor | None, heads: int, key_rows: int) -> tuple[Scaled, Scaled]:
    """MLA's `kv_b_proj` as two stacks for `linear`: each head's `key_rows`, and its other rows, which make values.

    The weights are views. So are the scales, unless heads straddle blocks: their rows are then repeated.
    """
    sizes = [key_rows, len(weight) // heads - key_rows]
    keys, values = weight.unflatten(0, (heads, -1)).split(sizes, 1)
    if scale is None:
        return (keys, None), (values, None)
    if scale.ndim < 2 or len(scale) == 1:
        scale = scale.reshape(1, 1, -1).expand(heads, 1, -1)
        return (keys, scale), (values, scale)
    block = block_size(len(weight), len(scale))
    finer = math.gcd(block, *sizes)
    scale = scale[:, None].expand(-1, block // finer, -1).flatten(0, 1)[: len(weight) // finer]
    key_scale, value_scale = scale.unflatten(0, (heads, -1)).split([size // finer for size in sizes], 1)
    return (keys, key_scale), (values, value_scale)


def _fp8(config: Mapping[str, Any], expert_dtype: str | None) -> tuple[tuple[str, Format], ...]:
    if _word(config.get("fmt")) not in (None, "e4m3", "float8_e4m3fn"):
        raise _refusal("fmt", repr(config["fmt"]), "'e4m3'")
    if expert_dtype not in (None, "fp8", "fp4"):
        raise _refusal("expert_dtype", repr(expert_dtype), "'fp8' or 'fp4'")
    _refuse_cache_scheme(config)
    dense = _FP8
    if (block := config.get("weight_block_size")) is not None:
        dense = _in_blocks(replace(_FP8, scale_name="weight_scale_inv"), "weight_block_size", block)
    if expert_dtype != "fp4":
        return (("Linear", dense),)
    routed = replace(_MXFP4, weight_name="weight", dtype=torch.int8, scale_name="weight_scale_inv")
    return (f"re:.*{_ROUTED.pattern}", routed), ("Linear", dense)


def _skipped(config: Mapping[str, Any]) -> tuple[str, ...]:
    """These lists name a module, one that holds it, or the end of its name, and `*` stands for anything."""
    names = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    patterns = (re.escape(name.strip(".")).replace(r"\.\*", ".*").replace(r"\*", ".*") for name in names)
    return tuple(rf"re:(.*\.)?{pattern}(\.|$)" for pattern in patterns)


def _compressed_tensors(config: Mapping[str, Any]) -> tuple[tuple[str, Format], ...]:
    _refuse_cache_scheme(config)
    if config.get("transform_config"):
        raise _refusal("transform_config", "set", "empty: rotations of weights and activations are not supported")
    if (sparsity := _word((config.get("sparsity_config") or {}).get("format"))) not in (None, "dense"):
        raise _refusal("sparsity_config.format", repr(sparsity), "'dense'")
    targets: list[tuple[str, Format]] = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, Mapping):
            raise _refusal(f"config_groups.{name}", repr(group), "a scheme in full, not a preset's targets")
        if group.get("weights"):
            form = _of_group(f"config_groups.{name}", group["weights"], group.get("format") or config.get("format"))
            targets += [(target, form) for target in group.get("targets") or ()]
    return tuple(targets)


def _of_group(group: str, weights: Mapping[str, Any], layout: Any) -> Format:
    kind, bits, size = _word(weights.get("type", "int")), weights.get("num_bits", 8), weights.get("group_size")
    strategy = _word(weights.get("strategy")) or ("tensor" if size is None else "group" if size > 0 else "channel")
    if not weights.get("symmetric", True):
        raise _refusal(f"{group}.weights.symmetric", "false", "true: zero points are not supported")
    if (order := _word(weights.get("actorder") or None)) not in (None, "weight", "static"):
        raise _refusal(f"{group}.weights.actorder", repr(order), "null or 'weight': activation order is not supported")
    if (form := _COMPRESSED.get((str(_word(layout)), str(kind), bits))) is None:
        supported = "int4 in 'pack-quantized', int8 in 'int-quantized', FP8 or MXFP4"
        raise _refusal(f"{group}'s format", f"{kind}{bits} in {_word(layout)!r}", supported)
    if strategy == "tensor":
        return form
    if strategy == "channel":
        return replace(form, block_rows=1)
    if strategy == "group":
        return _in_blocks(form, f"{group}.weights.group_size", [1, size])
    if strategy == "block":
        block = weights.get("block_structure")
        sides = [int(side) for side in block.split("x")] if isinstance(block, str) else block
        return _in_blocks(form, f"{group}.weights.block_structure", sides)
    raise _refusal(f"{group}.weights.strategy", repr(strategy), "'tensor', 'channel', 'group' or 'block'")


def _in_blocks(form: Format, key: str, block: Any) -> Format:
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 and side.bit_count() == 1 for side in block):
        raise _refusal(key, f"a block of {block}", "a power of two on each side")
    if block[1] < NARROWEST_BLOCK:
        raise _refusal(key, f"a block of {block}", f"at least {NARROWEST_BLOCK} columns wide")
    return replace(form, block_rows=block[0], block_columns=block[1])


def _refuse_cache_scheme(config: Mapping[str, Any]) -> None:
    if config.get("kv_cache_scheme"):
        raise _refusal(
            "kv_cache_scheme", "set", "null: a checkpoint's scheme for a quantised KV cache is not supported"
        )


def _names(target: str, module: str) -> bool:
    return re.match(target[3:], module) is not None if target.startswith("re:") else target == module


def _word(value: Any) -> str | None:
    """Libraries hand over enums as well as strings."""
    return None if value is None else str(getattr(value, "value", value)).lower()


def _refusal(key: str, value: str, rule: str) -> UnsupportedError:
    return UnsupportedError(f"quantization_config: {key} is {value}, but must be {rule}")
