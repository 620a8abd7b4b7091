"""Checks what `load` was given, reads the configuration, and calls `from_pretrained`."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import CONFIG_NAME, find_adapter_config_file, is_peft_available

from mie_ops.integrations import _stored
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.transformers._loading.quantizer import requesting

_WHERE = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CODE = ("trust_remote_code", "code_revision")
_REFUSED = {
    ("quantization_config", "load_in_4bit", "load_in_8bit"): "weights stay in the format of their files",
    ("gguf_file", "state_dict"): "it reads a checkpoint's safetensors files",
    ("distributed_config", "device_mesh", "tp_plan", "tp_size"): "it loads a whole model into one process",
    ("experts_implementation", "use_kernels", "kernel_config"): "the model runs on mie_ops",
}


def from_pretrained(name_or_path: Any, kwargs: dict[str, Any]) -> Any:
    for names, reason in _REFUSED.items():
        for name in names:
            if kwargs.pop(name, None) not in (None, False):
                raise UnsupportedError(f"load takes no {name}: {reason}")
    _require_cpu(kwargs.pop("device_map", None))
    where = {name: value for name in _WHERE if (value := kwargs.pop(name, None)) is not None}
    kept = {name: kwargs.pop(name) for name in (*_CODE, "dtype", "torch_dtype") if name in kwargs}
    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        code = {name: kept[name] for name in _CODE if name in kept}
        source = config or _base_of(name_or_path, where)
        config, kwargs = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **where, **code, **kwargs)

    text = config.get_text_config(decoder=True)
    found = [vars(part).pop("quantization_config", None) for part in (config, text)]
    described = found[0] or found[1] or {}
    described = described if isinstance(described, dict) else described.to_dict()
    formats = _stored.read(described, getattr(text, "expert_dtype", None)).formats if described else set()
    with requesting(described, formats) as request:
        return AutoModelForCausalLM.from_pretrained(
            name_or_path, config=config, quantization_config=request, use_kernels=False, **where, **kept, **kwargs
        )


def _require_cpu(device_map: Any) -> None:
    """A map that is passed on would need the accelerate package."""
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    if any(str(device).lower().removesuffix(":0") not in ("none", "cpu", "auto") for device in devices):
        raise UnsupportedError(f"load: device_map is {device_map!r}, but must be None, 'cpu' or 'auto'")


def _base_of(name_or_path: Any, where: dict[str, Any]) -> Any:
    """Where the configuration is: an adapter's folder only names its model."""
    if not is_peft_available() or (Path(name_or_path) / CONFIG_NAME).exists():
        return name_or_path
    adapter = find_adapter_config_file(str(name_or_path), **where)
    return name_or_path if adapter is None else json.loads(Path(adapter).read_text())["base_model_name_or_path"]
