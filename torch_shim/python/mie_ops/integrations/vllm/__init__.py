"""A vLLM plugin that serves DeepSeek-V3.2 and GLM-MoE-DSA on a CPU. vLLM finds it through its entry points."""

import logging
import os

__all__ = ["register"]

# The plugin restates one layer's forward and reaches into vLLM's classes, which change with every release.
_SERIES = "0.35"
_SWITCH = "MIE_OPS_VLLM"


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
        logging.getLogger(__name__).warning(
            "mie_ops knows vLLM %s, but this is %s; its plugin for DeepSeek-V3.2 and GLM stays off",
            _SERIES,
            vllm.__version__,
        )
        # vLLM's other processes inherit this, and so do not say it again.
        os.environ[_SWITCH] = "0"
        return

    from mie_ops.integrations.vllm import _config

    for architecture in (*_config.ARCHITECTURES, "DeepseekV32MTPModel"):
        vllm.ModelRegistry.register_model(architecture, f"{__name__}._models:{architecture}")
    _config.extend(type(current_platform))
