"""A vLLM plugin that serves DeepSeek-V3.2, GLM and DeepSeek-V4 on a CPU. vLLM finds it through its entry points."""

from mie_ops_vllm import register

__all__ = ["register"]
