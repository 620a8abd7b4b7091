"""vLLM's own models, built from our parts. vLLM imports this only to run one of them."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear, mla
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import deepseek_mtp, deepseek_v2
from vllm.models.deepseek_v4 import attention, compressor
from vllm.models.deepseek_v4.cpu import model as deepseek_v4
from vllm.sequence import IntermediateTensors

import mie_ops_vllm
from mie_ops.integrations.vllm import _hyper, _latent, _window
from mie_ops.integrations.vllm._backend import SparseBackend
from mie_ops.integrations.vllm._experts import Mixture
from mie_ops.integrations.vllm._products import GatedMLP, Head, Linear, Norm, Products
from mie_ops.integrations.vllm._replace import replaced
from mie_ops.integrations.vllm._weights import Weights

# Each of vLLM's modules, and the names in it that stand for our parts while a model is built.
Parts = list[tuple[Any, dict[str, Any]]]


class _LatentMLP(GatedMLP, deepseek_v2.DeepseekV2MLP):
    pass


class _V4MLP(GatedMLP, deepseek_v4.DeepseekV4MLP):
    pass


_LATENT_ATTENTION = dict(
    MultiHeadLatentAttentionWrapper=_latent.SparseAttention,
    DeepseekV32IndexerCache=_latent.IndexerCache,
    init_indexer_wk_weights_proj=_latent.add_indexer_projections,
    # vLLM's FP8 scoring is never called, and building it would queue Triton kernels for compilation.
    SparseAttnIndexer=nn.Identity,
)
_BESIDE_AMX: Parts = [
    (deepseek_v2, _LATENT_ATTENTION),
    (mla, dict(MLAAttention=partial(mla.MLAAttention, attn_backend=SparseBackend))),
]
_ALL: Parts = [
    (linear, dict(UnquantizedLinearMethod=Products)),
    (deepseek_v2, _LATENT_ATTENTION | dict(FusedMoEFactory=Mixture, DeepseekV2MLP=_LatentMLP)),
    (mla, dict(MLAAttention=partial(_latent.AbsorbedAttention, attn_backend=SparseBackend))),
    (deepseek_v4, dict(DeepseekV4CPUAttention=_window.WindowAttention, FusedMoEFactory=Mixture, DeepseekV4MLP=_V4MLP)),
    (deepseek_v4, dict(MHCPreOp=_hyper.BeforeSublayer, MHCPostOp=_hyper.AfterSublayer, HCHeadOp=_hyper.BeforeHead)),
    (deepseek_v4, dict(HAS_TILELANG_MHC=False)),
    # It would refuse an indexer cache of floats.
    (attention, dict(dsa_indexer_uses_fp4=lambda config: False)),
    (compressor, dict(CompressorStateCache=_window.StateCache)),
]
# Activations are never quantised, and the configuration gives each weight's shape.
_UNUSED = (".input_scale", ".weight_shape")


def missing_hooks() -> list[str]:
    return [f"{module.__name__}.{name}" for module, names in _ALL for name in names if not hasattr(module, name)]


class _Served(nn.Module):
    """Goes in front of one of vLLM's models."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        """The models name their parts deep inside their constructors, so those names are lent for one construction."""
        keeps_products = mie_ops_vllm.has_amx_kernels()
        with ExitStack() as stack:
            for module, names in _BESIDE_AMX if keeps_products else _ALL:
                stack.enter_context(replaced(module, **names))
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        for module in self.modules():
            if type(module) is RMSNorm:
                module.__class__ = Norm
            elif type(module) is nn.Linear and not keeps_products:
                module.__class__ = Linear
            elif isinstance(module, ParallelLMHead) and not keeps_products:
                module.quant_method = Head()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        load = super().load_weights  # type: ignore[misc]
        loaded: set[str] = load((name, tensor) for name, tensor in weights if not name.endswith(_UNUSED))
        for module in self.modules():
            for stored in vars(module).values():
                if isinstance(stored, Weights):
                    stored.check_loaded()
        return loaded


class _Latent(_Served):
    """GLM's layers may reuse an earlier one's picks, so those go down a pipeline with the hidden states."""

    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        first = self.model.layers[self.model.start_layer].self_attn.mla_attn
        self.picks = first.mla_attn.impl.topk_indices_buffer
        states = self.model.make_empty_intermediate_tensors

        def with_picks(batch_size: int, dtype: torch.dtype, device: torch.device) -> IntermediateTensors:
            picks = self.picks.new_zeros(batch_size, self.picks.shape[1])
            return IntermediateTensors(states(batch_size, dtype, device).tensors | {"picks": picks})

        self.make_empty_intermediate_tensors = with_picks

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        if intermediate_tensors is not None:
            self.picks[: len(positions)] = intermediate_tensors["picks"]
        result = self.model(input_ids, positions, intermediate_tensors, inputs_embeds)
        if isinstance(result, IntermediateTensors):
            result["picks"] = self.picks[: len(positions)].clone()
        return result


class DeepseekV32ForCausalLM(_Latent, deepseek_v2.DeepseekV3ForCausalLM):
    pass


class GlmMoeDsaForCausalLM(_Latent, deepseek_v2.GlmMoeDsaForCausalLM):
    pass


class DeepseekV32MTPModel(_Served, deepseek_mtp.DeepSeekMTP):
    """The layer that drafts tokens, for V3.2 and GLM."""


class DeepseekV4ForCausalLM(_Served, deepseek_v4.DeepseekV4ForCausalLM):
    # Its first layers route by token, on whichever rank of a pipeline they are.
    requires_raw_input_tokens = True
