"""The entry point of the vLLM plugin, whose code is in `mie_ops.integrations.vllm`.

vLLM imports this into each of its processes, on every platform. It lies outside `mie_ops`, so that the native libraries
load only for a model that needs them.
"""

import logging
import os
from typing import Any

__all__ = ["register"]

# The plugin restates one layer's forward and reaches into vLLM's classes, which change with every release.
_SERIES = "0.35"
_SWITCH = "MIE_OPS_VLLM"
_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def register() -> None:
    """What vLLM calls at the start of each of its processes. It changes nothing unless vLLM has chosen the CPU.

    This is a general plugin rather than a platform. So vLLM's own choice of platform stands, with its AMD variant, and
    `VLLM_TARGET_DEVICE=cpu`, which skips platform plugins, does not skip this.
    """
    if os.environ.get(_SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return
    import vllm
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    if vllm.__version__.split(".")[:2] != _SERIES.split("."):
        logging.getLogger("mie_ops.integrations.vllm").warning(
            "mie_ops knows vLLM %s, but this is %s; its plugin for DeepSeek-V3.2 and GLM stays off",
            _SERIES,
            vllm.__version__,
        )
        # vLLM's other processes inherit this, and so do not say it again.
        os.environ[_SWITCH] = "0"
        return

    for architecture in (*_ARCHITECTURES, "DeepseekV32MTPModel"):
        vllm.ModelRegistry.register_model(architecture, f"mie_ops.integrations.vllm._models:{architecture}")
    _extend(type(current_platform))


def _extend(platform: Any) -> None:
    """Adds our steps to the platform's check of a configuration. Other models get the platform's check alone."""
    platform_check = platform.check_and_update_config

    def check_and_update_config(config: Any) -> None:
        if config.model_config is None or config.model_config.architecture not in _ARCHITECTURES:
            return platform_check(config)
        from mie_ops.integrations.vllm import _config

        _config.check_and_update(config, platform_check)

    platform.check_and_update_config = staticmethod(check_and_update_config)
