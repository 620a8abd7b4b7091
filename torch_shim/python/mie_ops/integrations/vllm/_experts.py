"""A mixture of experts, in the place of what vLLM's `FusedMoEFactory` builds. T tokens, E experts, P picks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.model_loader.ep_weight_filter import compute_local_expert_ids

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import Format
from mie_ops.integrations.vllm._products import register
from mie_ops.integrations.vllm._weights import Share, Weights

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(1),
    "sqrtsoftplus": lambda logits: nn.functional.softplus(logits).sqrt_(),
}


class RoutedExperts(nn.Module):
    """A rank holds part of each expert's width or, with expert parallelism, some of the experts whole."""

    def __init__(self, prefix: str, count: int, hidden: int, width: int, quant_config: Any) -> None:
        super().__init__()
        config, ranks, rank = get_current_vllm_config(), get_tp_group().world_size, get_tp_group().rank_in_group
        parallel, own, kept = config.parallel_config, list(range(count)), width
        if parallel.enable_expert_parallel and ranks > 1:
            own = sorted(compute_local_expert_ids(count, ranks, rank, parallel.expert_placement_strategy))
        elif width % ranks:
            raise UnsupportedError(f"mie_ops: tensor_parallel_size is {ranks}, but must divide experts {width} wide")
        else:
            kept = width // ranks
        self._place_of = {expert: place for place, expert in enumerate(own)}
        # [E]: where each expert lies in this rank's stack. -1 skips a pick.
        self.places = None if len(own) == count else torch.tensor([self._place_of.get(e, -1) for e in range(count)])

        def stack(stem: str, name: str, shares: list[Share]) -> Weights:
            form = quant_config and quant_config.stored.format_of(f"{prefix}.0.{name}")
            weights = Weights(f"{prefix}.*.{name}", form, config.model_config.dtype, shares, len(own))
            register(self, weights, _names(stem, form), self._load)
            return weights

        self.gate_up = stack("w13", "gate_proj", 2 * [Share.of((width, hidden), (kept, hidden), rank)])
        self.down = stack("w2", "down_proj", [Share.of((hidden, width), (hidden, kept), rank)])

    def _load(self, target: Tensor, source: Tensor, name: str, shard_id: str, expert_id: int, **_: Any) -> bool:
        if expert_id in self._place_of:
            weights = self.down if shard_id == "w2" else self.gate_up
            weights.load(target, source, int(shard_id == "w3"), self._place_of[expert_id])
        return expert_id in self._place_of

    def forward(self, x: Tensor, picks: Tensor, shares: Tensor, limit: float | None) -> Tensor:
        stacks = self.gate_up.weight, self.down.weight, self.gate_up.scale, self.down.scale
        picks = picks if self.places is None else self.places[picks]
        out: Tensor = torch.ops.mie_ops.experts.default(x, picks, shares, *stacks, limit=limit)
        return out


def _names(stem: str, form: Format | None) -> tuple[str, str]:
    """vLLM's names for a stack's weight and scale."""
    if form is None:
        return f"{stem}_weight", ""
    return f"{stem}_{form.weight_name}", f"{stem}_{'weight_scale' if form.name == 'mxfp4' else form.scale_name}"


class Mixture(nn.Module):
    """Routes in f32, and adds the shared expert's result to the routed ones'."""

    def __init__(
        self,
        *,
        gate: nn.Module,
        shared_experts: Any,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        renormalize: bool,
        quant_config: Any,
        prefix: str,
        scoring_func: str,
        routed_scaling_factor: float,
        num_expert_group: int | None = None,
        topk_group: int | None = None,
        swiglu_limit: float | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        if scoring_func not in _SCORES:
            raise UnsupportedError(f"mie_ops: scoring_func is {scoring_func}, but must be {' or '.join(_SCORES)}")
        self.gate: Any = gate
        self.shared_experts, self.score, self.limit = shared_experts, _SCORES[scoring_func], swiglu_limit
        self.count, self.renormalize, self.factor = top_k, renormalize, routed_scaling_factor
        self.groups, self.kept_groups = num_expert_group or 1, topk_group or 1
        self.has_ranks = get_tp_group().world_size > 1
        self.routed_experts = RoutedExperts(prefix, num_experts, hidden_size, intermediate_size, quant_config)
        if shared_experts is not None:
            shared_experts.limit = swiglu_limit

    def forward(self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Tensor:
        """vLLM passes the tokens again as `router_logits`, since the gate is ours to run."""
        scores = self.score(torch.ops.mie_ops.linear.default(hidden_states.float(), self.gate.weight))
        table = getattr(self.gate, "tid2eid", None)
        picks = self._best(scores) if table is None else table[input_ids].long()
        shares = scores.gather(1, picks)
        if self.renormalize:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        out: Tensor = self.routed_experts.forward(hidden_states, picks, shares.mul_(self.factor), self.limit)
        if self.shared_experts is not None:
            out += self.shared_experts.forward(hidden_states)
        return tensor_model_parallel_all_reduce(out) if self.has_ranks else out

    def _best(self, scores: Tensor) -> Tensor:
        """[T, P]. The bias decides the picks, but not their weights."""
        bias = self.gate.e_score_correction_bias
        scores = scores if bias is None else scores + bias
        if self.kept_groups < self.groups:
            groups = scores.unflatten(1, (self.groups, -1))
            merits = groups.topk(1 if bias is None else 2).values.sum(2)
            dropped = merits.topk(self.groups - self.kept_groups, largest=False).indices
            scores = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
        return scores.topk(self.count).indices
