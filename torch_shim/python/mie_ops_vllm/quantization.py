"""Claims the quantised checkpoints of our models, and no others. vLLM asks every such class about each one."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")
# What `--quantization` may say of a checkpoint, besides nothing.
_SPELLINGS = ("mie_ops", "fp8", "deepseek_v4_fp8", "compressed-tensors")


class StoredWeights(QuantizationConfig):
    """Keeps weights as the files store them. Reading the configuration refuses a format that we cannot multiply."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._config = config | {"quant_method": config["quant_method"].removeprefix("deepseek_v4_")}

    @classmethod
    def override_quantization_method(cls, _: Any, asked: str | None, hf_config: Any = None, **__: Any) -> str | None:
        is_ours = getattr(hf_config, "model_type", None) in _MODEL_TYPES and asked in (None, *_SPELLINGS)
        return cls.get_name() if is_ours else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "StoredWeights":
        return cls(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, **_: Any) -> None:
        from mie_ops.integrations import _stored

        expert_dtype = getattr(hf_config, "expert_dtype", "fp4") if hf_config.model_type == "deepseek_v4" else None
        self.stored = _stored.read(self._config, expert_dtype)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mie_ops.integrations.vllm._products import method_for

        return method_for(layer, prefix, self.stored)

    @classmethod
    def get_name(cls) -> str:
        return "mie_ops"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
