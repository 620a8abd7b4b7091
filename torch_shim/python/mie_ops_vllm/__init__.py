"""The entry points of the vLLM plugin, whose code is in `mie_ops.integrations.vllm`.

vLLM imports this into each of its processes, on every platform. It lies outside `mie_ops`, so that the native libraries
load only for a model that needs them.
"""

import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

__all__ = ["choose_platform", "register"]

V4 = "DeepseekV4ForCausalLM"
_LATENT = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def choose_platform() -> str | None:
    """Chooses the CPU where vLLM would find no device at all, as its PyPI wheel does on a machine without a GPU."""
    from vllm.platforms import builtin_platform_plugins

    if _is_off() or any(plugin.name != "mie_ops" for plugin in entry_points(group="vllm.platform_plugins")):
        return None
    return None if any(detect() for detect in builtin_platform_plugins.values()) else "vllm.platforms.cpu.CpuPlatform"


def register() -> None:
    """What vLLM calls at the start of each of its processes. It changes nothing unless vLLM has chosen the CPU.

    All the work is done here and none by the platform. So vLLM's own choice stands, with its AMD variant, and
    `VLLM_TARGET_DEVICE=cpu`, which skips platform plugins, does not skip this.
    """
    if _is_off():
        return
    import vllm
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    served = _LATENT if has_amx_kernels() else (*_LATENT, V4)
    for architecture in (*served, "DeepseekV32MTPModel"):
        vllm.ModelRegistry.register_model(architecture, f"mie_ops.integrations.vllm._models:{architecture}")
    _extend(type(current_platform), served)
    if not has_amx_kernels():
        from vllm.model_executor.layers.quantization import register_quantization_config

        from mie_ops_vllm.quantization import StoredWeights

        register_quantization_config(StoredWeights.get_name())(StoredWeights)


def has_amx_kernels() -> bool:
    """Whether this is a CPU build of vLLM on a CPU with AMX. It then keeps all weight products, and all of V4."""
    if find_spec("vllm._C") is None:
        return False
    import torch

    return bool(torch.cpu._is_amx_tile_supported())


def _is_off() -> bool:
    return os.environ.get("MIE_OPS_VLLM", "").strip().lower() in ("0", "false", "no", "off")


def _extend(platform: Any, served: tuple[str, ...]) -> None:
    """Adds our steps to the platform's check of a configuration. Other models get the platform's check alone."""
    platform_check = platform.check_and_update_config

    def check_and_update_config(config: Any) -> None:
        if config.model_config is None or config.model_config.architecture not in served:
            return platform_check(config)
        from mie_ops.integrations.vllm import _config

        _config.check_and_update(config, platform_check)

    platform.check_and_update_config = staticmethod(check_and_update_config)
