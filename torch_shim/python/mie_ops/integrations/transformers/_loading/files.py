"""The tensors of a checkpoint's safetensors files, and which of them make up a quantised weight. Reads only headers."""

import math
from dataclasses import dataclass

from safetensors import safe_open

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import Format

FLOATS = ("F64", "F32", "F16", "BF16")
_POWERS_OF_TWO = ("F8_E8M0", "U8")
# By the weight's dtype, and whether its scales are e8m0.
_FORMATS = {
    ("F8_E4M3", False): "e4m3",
    ("F8_E4M3", True): "e4m3",
    ("I8", False): "int8",
    ("I8", True): "mxfp4",
    ("U8", True): "mxfp4",
    ("I32", False): "int4",
}
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
# They do not change the weight's values, and are only kept to be saved again.
_UNUSED = ("weight_shape", "input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point")
_REFUSED = {
    "weight_zero_point": "zero points",
    "weight_offset": "zero points",
    "weight_g_idx": "activation orders",
    "weight_global_scale": "NVFP4's two levels of scales",
    "weight_scale_2": "NVFP4's two levels of scales",
}


@dataclass(frozen=True)
class Header:
    file: str
    dtype: str
    shape: tuple[int, ...]


Headers = dict[str, Header]


@dataclass(frozen=True)
class Source:
    """The keys of a weight, its scale if it is quantised, and whatever else belongs to it."""

    weight: str
    scale: str | None = None
    unused: tuple[str, ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.weight, *self.unused) if self.scale is None else (self.weight, self.scale, *self.unused)


def read_headers(files: list[str]) -> Headers:
    headers = {}
    for file in files:
        with safe_open(file, "pt", backend="pread") as opened:
            for key in opened.offset_keys():
                tensor = opened.get_slice(key)
                headers[key] = Header(file, tensor.get_dtype(), tuple(tensor.get_shape()))
    return headers


def float_name(key: str) -> str:
    """What a weight would be called in a float checkpoint."""
    return key.removesuffix("_packed").removesuffix("_blocks")


def source_of(key: str, headers: Headers) -> Source:
    if headers[key].dtype in FLOATS:
        return Source(key)
    name = float_name(key)
    module = name.removesuffix("weight")
    if name.endswith(".weight"):
        scales, unused = [module + leaf for leaf in _SCALES], [module + leaf for leaf in _UNUSED]
    else:
        scales, unused = [name + "_scales", name + "_scale_inv", name + "_scale"], [name + "_activation_scale"]
    for leaf, feature in _REFUSED.items():
        if (extra := name + leaf.removeprefix("weight")) in headers:
            raise UnsupportedError(f"load: the files hold {extra}, but {feature} are not supported")
    if (scale := next((scale for scale in scales if scale in headers), None)) is None:
        raise UnsupportedError(f"load: {key} is {headers[key].dtype}, but the files hold no scale such as {scales[0]}")
    return Source(key, scale, tuple(extra for extra in unused if extra in headers))


def grid_of(source: Source, headers: Headers, shape: tuple[int, ...], formats: set[Format]) -> tuple[int, int]:
    """The rows and columns of each matrix's scales, if the source holds values of this shape in one of `formats`."""
    weight, scale = headers[source.weight], headers[str(source.scale)]
    name = _FORMATS.get((weight.dtype, scale.dtype in _POWERS_OF_TWO))
    described = f"load: {source.weight} is {weight.dtype} with {scale.dtype} scales"
    if name is None or scale.dtype not in (*FLOATS[1:], *_POWERS_OF_TWO):
        raise UnsupportedError(f"{described}, but must be FP8 (e4m3), int8, int4 or MXFP4")
    if not (fitting := [form for form in formats if form.name == name]):
        raise UnsupportedError(f"{described}, but the model's quantization_config describes no {name} weights")
    *stack, rows, columns = shape
    # gpt-oss gives each block of a row an axis of its own.
    packed = (*weight.shape[: len(shape) - 1], math.prod(weight.shape[len(shape) - 1 :]))
    if (*packed[:-1], packed[-1] * fitting[0].values_per_element) != shape:
        raise UnsupportedError(
            f"load: {source.weight} is {name} of shape {list(weight.shape)}, but the model needs {list(shape)} values"
        )
    if math.prod(scale.shape) == math.prod(stack):
        return 1, 1
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        return rows, 1
    grids = sorted({form.scale_shape(rows, columns) for form in fitting})
    if scale.shape not in [(*stack, *grid) for grid in grids]:
        raise UnsupportedError(
            f"load: {source.scale} has shape {list(scale.shape)}, but the blocks that quantization_config describes "
            f"make {[*stack, *grids[0]]}"
        )
    return scale.shape[-2], scale.shape[-1]
