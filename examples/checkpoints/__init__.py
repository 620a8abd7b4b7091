"""Random checkpoints in the formats that DeepSeek-V3.2, GLM and DeepSeek-V4 are released in, for trials without them.

Names, shapes and dtypes follow public listings of the released files. A checkpoint's *twin* has the same values in f32.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from checkpoints import configs, formats, tensors
from checkpoints.configs import Config

_FLOATS = ["lm_head", "re:.*indexer.*", "re:.*mlp.gate$", "re:.*eh_proj"]
_ROUNDED_SCALES = formats.FP8_CONFIG | dict(scale_fmt="ue8m0")
# Each kind's configuration, format and `quantization_config`.
KINDS: dict[str, tuple[Config, formats.Format, Config | None]] = {
    "v32-fp8": (configs.V32, partial(formats.fp8, power_of_two=True), _ROUNDED_SCALES),
    "v32-bf16": (configs.V32, formats.bf16, None),
    "v32-int4": (configs.V32, formats.int4, formats.int4_config(_FLOATS)),
    "v32-int8": (configs.V32, formats.int8, formats.int8_config(_FLOATS)),
    "glm-fp8": (configs.GLM, formats.fp8, formats.FP8_CONFIG),
    "glm-bf16": (configs.GLM, formats.bf16, None),
    "glm-int4": (configs.GLM, formats.int4, formats.int4_config(_FLOATS)),
    "glm-int8": (configs.GLM, formats.int8, formats.int8_config(_FLOATS)),
    "v4-flash": (
        configs.V4,
        partial(formats.fp8, name="scale", dtype=torch.float8_e8m0fnu, power_of_two=True),
        _ROUNDED_SCALES,
    ),
}


def save(kind: str, folder: Path, twin: Path | None = None, seed: int = 0, **sizes: Any) -> None:
    """Writes a checkpoint of one of `KINDS` to `folder`, and its twin if given a place. `sizes` replace its keys."""
    config, quantise = save_config(kind, folder, **sizes), KINDS[kind][1]
    out = tensors.Writer(quantise, has_twin=twin is not None)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if kind == "v4-flash":
            tensors.v4_model(config, out)
        else:
            tensors.latent_model(config, out, indexer=quantise if kind.endswith("fp8") else formats.bf16)
    save_file(out.stored, folder / "model.safetensors", {"format": "pt"})
    if twin is not None:
        _write(twin, {key: config[key] for key in config.keys() - {"expert_dtype", "quantization_config"}})
        save_file(out.twin, twin / "model.safetensors", {"format": "pt"})


def save_config(kind: str, folder: Path, **sizes: Any) -> Config:
    """Writes `config.json` alone, and gives its keys."""
    config, _, described = KINDS[kind]
    config = config | sizes
    if kind == "glm-fp8":
        described = formats.FP8_CONFIG | dict(modules_to_not_convert=configs.kept_by_glm(config))
    config |= {"quantization_config": described} if described else {}
    _write(folder, config)
    return config


def _write(folder: Path, config: Config) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1, sort_keys=True))
