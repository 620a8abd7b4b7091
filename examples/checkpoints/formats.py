"""Quantises a matrix as released files store it. A format gives the stored tensors by name, and their f32 value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Stored = tuple[dict[str, Tensor], Tensor]
Format = Callable[[Tensor], Stored]

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def spread(scale: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """One f32 scale for each value. The last blocks may be short."""
    return scale.float().repeat_interleave(block[0], 0)[: shape[0]].repeat_interleave(block[1], 1)[:, : shape[1]]


def _largest(weight: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)).clamp_min(1e-8)


def _two_to_a_byte(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def bf16(weight: Tensor) -> Stored:
    return {"weight": weight.bfloat16()}, weight.bfloat16().float()


def fp8(
    weight: Tensor, name: str = "weight_scale_inv", dtype: torch.dtype = torch.float32, power_of_two: bool = False
) -> Stored:
    """e4m3, with a scale of this name and dtype for each block of 128 x 128."""
    scale = _largest(weight, (128, 128)) / 448
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    scales = spread(scale, weight.shape, (128, 128))
    values = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": values, name: scale.to(dtype)}, values.float() * scales


def mxfp4(weight: Tensor) -> Stored:
    """Two e2m1 to an int8, the even column in the low nibble, and an e8m0 scale for each 32 columns."""
    scale = (_largest(weight, (1, 32)) / 6).log2().ceil().exp2()
    scales = spread(scale, weight.shape, (1, 32))
    size = torch.bucketize((weight / scales).abs(), (_E2M1[1:] + _E2M1[:-1]) / 2)
    packed = _two_to_a_byte(size + 8 * (weight < 0)).view(torch.int8)
    return {"weight": packed, "scale": scale.to(torch.float8_e8m0fnu)}, _E2M1[size].copysign(weight) * scales


def int4(weight: Tensor, group: int = 128) -> Stored:
    """compressed-tensors' pack-quantized: eight values, each plus 8, to an int32."""
    scale = (_largest(weight, (1, group)) / 7.5).bfloat16()
    scales = spread(scale, weight.shape, (1, group))
    values = (weight / scales).round().clamp(-8, 7)
    packed = _two_to_a_byte(values + 8).view(torch.int32)
    return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}, values * scales


def int8(weight: Tensor) -> Stored:
    """compressed-tensors' int-quantized, with a scale for each row."""
    scale = (weight.abs().amax(1, keepdim=True).clamp_min(1e-8) / 127.5).bfloat16()
    values = (weight / scale.float()).round().clamp(-128, 127)
    return {"weight": values.to(torch.int8), "weight_scale": scale}, values * scale.float()


# What a checkpoint's `quantization_config` says of each format.
FP8_CONFIG: dict[str, Any] = dict(
    activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[128, 128]
)


def int4_config(ignore: list[str], group: int = 128) -> dict[str, Any]:
    return _compressed_tensors("pack-quantized", ignore, None, num_bits=4, strategy="group", group_size=group)


def int8_config(ignore: list[str]) -> dict[str, Any]:
    activations = dict(type="int", num_bits=8, strategy="token", dynamic=True, symmetric=True)
    return _compressed_tensors("int-quantized", ignore, activations, num_bits=8, strategy="channel")


def _compressed_tensors(form: str, ignore: list[str], activations: Any, **weights: Any) -> dict[str, Any]:
    weights |= dict(type="int", symmetric=True, dynamic=False)
    group = dict(
        format=form, targets=["Linear"], weights=weights, input_activations=activations, output_activations=None
    )
    return dict(
        quant_method="compressed-tensors", format=form, quantization_status="compressed", kv_cache_scheme=None,
        config_groups=dict(group_0=group), ignore=ignore,
    )  # fmt: skip
