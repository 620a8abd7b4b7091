"""vLLM's linear layers, heads, norms and dense MLPs on our operators."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import Format, Quantisation
from mie_ops.integrations.vllm._weights import Share, Weights

# vLLM's name for a layer that joins several projections, and the first one's name in the files.
_FIRST_PART = {"gate_up_proj": "gate_proj", "fused_qkv_a_proj": "q_a_proj", "fused_wqa_wkv": "wq_a"}


def method_for(layer: nn.Module, prefix: str, stored: Quantisation) -> "Products | None":
    name = re.sub(r"\w+$", lambda last: _FIRST_PART.get(last[0], last[0]), prefix)
    if isinstance(layer, LinearBase):
        return Products(stored.format_of(name))
    if isinstance(layer, ParallelLMHead) and stored.method != "fp8" and name == "lm_head" and stored.format_of(name):
        raise UnsupportedError("mie_ops: quantization_config.ignore lacks lm_head, but the head must hold floats")
    return None


class Products(LinearMethodBase):
    """Gives a linear layer its `stored` weights, in this format or in the model's dtype, and multiplies by them."""

    def __init__(self, form: Format | None = None) -> None:
        self.form = form

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        ranks, columns = output_size // sum(output_partition_sizes), input_size_per_partition
        shares = [
            Share.of((rows * ranks, input_size), (rows, columns), layer.tp_rank) for rows in output_partition_sizes
        ]
        layer.stored = Weights(layer.prefix, self.form, params_dtype, shares)
        names = ("weight", "") if self.form is None else (self.form.weight_name, self.form.scale_name)
        register(layer, layer.stored, names, layer.stored.load)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.mie_ops.linear.default(x, layer.stored.weight, layer.stored.scale, bias)
        return out


def register(owner: nn.Module, weights: Weights, names: tuple[str, str], loader: Any) -> None:
    """vLLM finds a tensor's parameter by its name in the files, and hands it to the parameter's loader."""
    for name, parameter in zip(names, (weights.weight, weights.scale), strict=True):
        if parameter is not None:
            vars(parameter)["weight_loader"] = loader
            owner.register_parameter(name, parameter)


class Head(UnquantizedEmbeddingMethod):
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """vLLM's would pack the weight for its own product."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.mie_ops.linear.default(x, layer.weight, None, bias)
        return out


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        out: Tensor = torch.ops.mie_ops.linear.default(input, self.weight, None, self.bias)
        return out


class Norm(RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        out: Tensor = torch.ops.mie_ops.npu_rms_norm.default(total, self.weight, self.variance_epsilon)[0]
        return out if residual is None else (out, total)


class GatedMLP:
    """Goes in front of vLLM's MLP classes, and runs one as a mixture of a single expert."""

    gate_up_proj: Any
    down_proj: Any
    limit: float | None = None

    def process_weights_after_loading(self) -> None:
        first, second = self.gate_up_proj.stored, self.down_proj.stored
        parts = first.weight, second.weight, first.scale, second.scale
        self.stacks = [None if part is None else part[None] for part in parts]
        self.pick, self.share = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)

    def forward(self, x: Tensor) -> Tensor:
        picks, shares = self.pick.expand(x.shape[0], 1), self.share.expand(x.shape[0], 1)
        out: Tensor = torch.ops.mie_ops.experts.default(x, picks, shares, *self.stacks, limit=self.limit)
        if self.down_proj.reduce_results and self.down_proj.tp_size > 1:
            out = tensor_model_parallel_all_reduce(out)
        return out
