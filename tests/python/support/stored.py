"""Checkpoints of any architecture in the quantised formats, each beside its twin, which has the same values in f32."""

import json
import re
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
from checkpoints import formats

FLOATS = ["lm_head", "re:.*gate$"]


def _compressed(layout, **weights):
    group = dict(targets=["Linear"], weights=dict(symmetric=True, **weights))
    return dict(quant_method="compressed-tensors", format=layout, config_groups=dict(all=group), ignore=FLOATS)


def _fp8_by(axes, weight):
    scale = weight.abs().amax(axes, keepdim=True) / 448
    values = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    if scale.numel() > 1:
        return {"weight": values, "weight_scale": scale}, values.float() * scale
    return {"weight": values, "weight_scale": scale[0, 0], "input_scale": torch.ones(())}, values.float() * scale


def _mxfp4(weight):
    parts, value = formats.mxfp4(weight)
    return {"weight_packed": parts["weight"].view(torch.uint8), "weight_scale": parts["scale"].view(torch.uint8)}, value


FORMATS = {
    "fp8": (formats.fp8, formats.FP8_CONFIG),
    # Its f32 scales are no powers of two, whatever the configuration says.
    "fp8-ue8m0": (formats.fp8, formats.FP8_CONFIG | dict(scale_fmt="ue8m0")),
    "fp8-channel": (partial(_fp8_by, 1), _compressed("float-quantized", type="float", strategy="channel")),
    "fp8-tensor": (partial(_fp8_by, (0, 1)), dict(quant_method="fp8", activation_scheme="static")),
    "fp8-block": (
        partial(formats.fp8, name="weight_scale"),
        _compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128]),
    ),
    "int8": (formats.int8, formats.int8_config(FLOATS)),
    "int4": (partial(formats.int4, group=32), formats.int4_config(FLOATS, 32)),
    "mxfp4": (_mxfp4, _compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32)),
}
GPT_OSS = dict(
    quant_method="mxfp4",
    modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
)
# Widths that leave a short last block of 128, in each half of an expert too.
SIZES = dict(
    vocab_size=256, hidden_size=160, intermediate_size=192, moe_intermediate_size=160, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, head_dim=32, num_experts=4, num_local_experts=4,
    num_experts_per_tok=2, initializer_range=0.1, bos_token_id=None, eos_token_id=None, pad_token_id=0,
)  # fmt: skip


def write(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def quantised(tensors, name):
    """The stored tensors and their twins, where every projection is in the named format."""
    stored, twin = dict(tensors), {key: tensor.float() for key, tensor in tensors.items()}
    for key in filter(re.compile(r"(proj|\.w\d|dense\w*)\.weight$").search, tensors):
        parts, twin[key] = FORMATS[name][0](stored.pop(key).float())
        stored |= {key.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
    return stored, twin


def _as_gpt_oss(tensors):
    stored, twin = dict(tensors), {key: tensor.float() for key, tensor in tensors.items()}
    for key in [key for key in tensors if key.endswith("_proj")]:
        stack = stored.pop(key).float().mT
        parts, value = _mxfp4(stack.flatten(0, 1))
        stored[f"{key}_blocks"] = parts["weight_packed"].view(*stack.shape[:2], -1, 16)
        stored[f"{key}_scales"] = parts["weight_scale"].view(*stack.shape[:2], -1)
        twin[key] = value.view(stack.shape).mT.contiguous()
    return stored, twin


def save(kind, folder, **sizes):
    """Gives the checkpoint's folder and its twin's. `kind` is one of `checkpoints`, or such as "Qwen3Moe/fp8"."""
    if kind in checkpoints.KINDS:
        checkpoints.save(kind, folder / "stored", folder / "twin", **dict(num_nextn_predict_layers=0) | sizes)
        return folder / "stored", folder / "twin"
    family, name = kind.split("/")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SIZES | sizes))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder / "twin")
    tensors, config = read(folder / "twin")
    if name == "bf16":
        return folder / "twin", folder / "twin"
    stored, twin = _as_gpt_oss(tensors) if family == "GptOss" else quantised(tensors, name)
    described = GPT_OSS if family == "GptOss" else FORMATS[name][1]
    write(folder / "stored", stored, config | dict(quantization_config=described))
    return folder / "stored", write(folder / "twin", twin, config)


def stock(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
