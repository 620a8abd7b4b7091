"""Turns a small dense model into a sparse one by DeepSeek's recipe, and follows its indexer's recall.

The warm-up keeps attention dense and trains the indexer alone. The sparse stage trains everything, on the indexer's
picks. For data-parallel training: torchrun --standalone --nproc-per-node 2 examples/sparse_training.py
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import DeepseekV32Config, DeepseekV32ForCausalLM

from mie_ops.integrations import Patch
from mie_ops.integrations.transformers import apply

VOCABULARY, PERIOD, TOKENS, PICKS = 64, 24, 96, 8


def texts(count: int) -> Tensor:
    """Each repeats a random phrase, so the best keys for a token lie a whole number of periods back."""
    return torch.randint(VOCABULARY, (count, PERIOD)).repeat(1, TOKENS // PERIOD)


def build() -> Any:
    config = DeepseekV32Config(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=1, first_k_dense_replace=1,
        num_attention_heads=2, num_key_value_heads=2, q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=16,
        qk_nope_head_dim=16, v_head_dim=32, index_n_heads=4, index_head_dim=32, index_topk=PICKS, use_cache=False,
        initializer_range=0.1, attn_implementation="eager",
    )  # fmt: skip
    return DeepseekV32ForCausalLM(config)


@contextlib.contextmanager
def picking_every_key(model: Any) -> Iterator[None]:
    indexer = model.model.layers[0].self_attn.indexer
    indexer.index_topk = TOKENS
    yield
    indexer.index_topk = PICKS


@torch.no_grad()
def report(stage: str, model: Any, held_out: Tensor) -> float:
    """Prints and gives the share of dense attention's top keys that the indexer picks, in the texts' second half."""
    picks: list[Tensor] = []
    with picking_every_key(model):
        dense = model(held_out, labels=held_out, output_attentions=True)
    with model.model.layers[0].self_attn.indexer.register_forward_hook(lambda *call: picks.append(call[-1])):
        sparse = model(held_out, labels=held_out)
    best, chosen = dense.attentions[0].mean(1).topk(PICKS).indices[:, TOKENS // 2 :], picks[0][:, TOKENS // 2 :]
    recall = float((best[..., None] == chosen[..., None, :]).any(-1).float().mean())
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"{stage:22} recall {recall:4.0%}   loss {dense.loss:.2f} dense, {sparse.loss:.2f} on {PICKS} picks")
    return recall


def train(model: nn.Module, is_trained: Callable[[str], bool], steps: int, patch: Patch | None = None) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained(name))
    optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 5e-3)
    forward = DistributedDataParallel(model) if dist.is_initialized() else model
    for _ in range(steps):
        batch = texts(16)
        loss = forward(batch, labels=batch).loss
        (loss if patch is None else loss + patch.indexer_loss()).backward()
        optimiser.step()
        optimiser.zero_grad()


def agrees_across_processes(model: nn.Module) -> bool:
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    return torch.equal(own, first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="in each stage (default: %(default)s)")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    model, held_out = build(), texts(32)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        torch.manual_seed(1 + dist.get_rank())

    # This stands for a released checkpoint.
    with picking_every_key(model), apply(model):
        train(model, lambda name: "indexer" not in name, steps)
    recalls = [report("dense model", model, held_out)]
    with apply(model, indexer_loss="dense") as patch:
        train(model, lambda name: "indexer" in name, steps, patch)
    recalls.append(report("after the warm-up", model, held_out))
    with apply(model, indexer_loss="sparse") as patch:
        train(model, lambda _: True, steps, patch)
    recalls.append(report("after the sparse stage", model, held_out))

    if min(recalls[1:]) < 2 * recalls[0]:
        sys.exit("FAILED: the indexer's recall has not doubled")
    if dist.is_initialized():
        if not agrees_across_processes(model):
            sys.exit("FAILED: the processes' weights differ")
        print(f"Process {dist.get_rank()} of {dist.get_world_size()} has the first one's weights")
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
