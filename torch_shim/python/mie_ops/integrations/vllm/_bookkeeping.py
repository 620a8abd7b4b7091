"""What vLLM's Triton-free runner asks of its C++ library, which only vLLM's builds for Arm have.

Each function has the name and the arguments of one in `vllm._cpu_ops`. A request has a row in the runner's tables, and
`rows` lists those of a batch. `offsets` says where each one's new tokens start.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = [
    "apply_logit_bias_cpu",
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _arrays(*tensors: Tensor) -> list[Any]:
    """NumPy's views are several times cheaper to index than tensors."""
    return [tensor.numpy() for tensor in tensors]


def _spans(rows: Tensor, offsets: Tensor) -> Iterator[tuple[int, int, int]]:
    edges = offsets[: len(rows) + 1].tolist()
    return zip(rows.tolist(), edges[:-1], edges[1:], strict=True)


def gather_block_table_cpu(table: Tensor, output: Tensor, rows: Tensor, counts: Tensor, padded: int) -> None:
    blocks, gathered, used = _arrays(table, output, counts)
    gathered[len(rows) : padded] = 0
    for at, row in enumerate(rows.tolist()):
        gathered[at, : used[row]] = blocks[row, : used[row]]


def compute_slot_mapping_cpu(
    table: Tensor, output: Tensor, rows: Tensor, offsets: Tensor, positions: Tensor, size: int, is_on: bool, pad: int
) -> None:
    blocks, slots, places = _arrays(table, output, positions)
    slots[:] = pad
    for row, start, end in _spans(rows, offsets):
        if is_on and row >= 0:
            block, within = np.divmod(places[start:end], size)
            slots[start:end] = blocks[row, block].astype(np.int64) * size + within


def prepare_prefill_inputs_cpu(
    input_ids: Tensor, upcoming: Tensor, rows: Tensor, offsets: Tensor, history: Tensor, prompts: Tensor, done: Tensor
) -> None:
    inputs, ahead, tokens, lengths, computed = _arrays(input_ids, upcoming, history, prompts, done)
    for row, start, end in _spans(rows, offsets):
        if computed[row] < lengths[row]:
            reached = computed[row] + end - start
            inputs[start:end] = tokens[row, computed[row] : reached]
            following = tokens[row, reached : lengths[row]][: len(ahead)]
            ahead[:, row] = 0
            ahead[: len(following), row] = following


def get_prompt_logprobs_token_ids_cpu(
    count: int, offsets: Tensor, rows: Tensor, done: Tensor, history: Tensor
) -> Tensor:
    """The token after each new one. There is none after the last that fits the model, and vLLM does not read it."""
    targets, (tokens, computed) = np.zeros(count, np.int64), _arrays(history, done)
    for row, start, end in _spans(rows, offsets):
        following = tokens[row, computed[row] + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return torch.from_numpy(targets)


def prepare_pos_seq_lens_cpu(rows: Tensor, offsets: Tensor, done: Tensor, positions: Tensor, totals: Tensor) -> None:
    computed, places, lengths = _arrays(done, positions, totals)
    lengths[len(rows) :] = 0
    for at, (row, start, end) in enumerate(_spans(rows, offsets)):
        lengths[at] = computed[row] + end - start
        places[start:end] = np.arange(computed[row], lengths[at])


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor, rows: Tensor, last: Tensor, offsets: Tensor, totals: Tensor, prompts: Tensor, *_: Any
) -> Tensor:
    """Feeds back each decoding request's last token, and says which tokens need logits. This runner has no drafts."""
    inputs, sampled, lengths, prompt_lengths = _arrays(input_ids, last, totals, prompts)
    for at, (row, _start, end) in enumerate(_spans(rows, offsets)):
        if lengths[at] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return offsets[1 : len(rows) + 1].long() - 1


def post_update_cpu(
    rows: Tensor,
    done: Tensor,
    last: Tensor,
    occurrences: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    offsets: Tensor | None,
    history: Tensor,
    totals: Tensor,
) -> None:
    computed, latest, new, counts, rejected = _arrays(done, last, sampled, sampled_counts, rejected_counts)
    tokens, lengths = _arrays(history, totals)
    fed = np.zeros(len(rows), np.int32) if offsets is None else np.diff(offsets.numpy())
    for at, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        computed[row] += fed[at] - rejected[at]
        for token in new[at, : counts[at]]:
            latest[row] = token
            tokens[row, lengths[row] : lengths[row] + 1] = token
            lengths[row] += 1
            if occurrences is not None:
                occurrences.numpy()[row, token] += 1


def gumbel_sample_cpu(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divides: bool, *_: bool
) -> Tensor:
    """A token for each row of logits. Its noise depends on the request's seed and the token's position alone."""
    heats, keys, places = _arrays(temperatures, seeds, positions)
    chosen = []
    for at, (row, scores) in enumerate(zip(rows.tolist(), logits.float().numpy(), strict=True)):
        if row >= 0 and heats[row] != 0:
            generator = np.random.default_rng([int(keys[row]) % 2**64, int(places[at])])
            scores = (scores / heats[row] if divides else scores) - np.log(generator.standard_exponential(len(scores)))
        chosen.append(scores.argmax())
    return torch.tensor(chosen, dtype=torch.int64)


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    biased_counts: Tensor,
    biased_tokens: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stop_tokens: Tensor,
    checks_rows: bool,
) -> None:
    """A request's `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if count := int(allowed_counts[row]):
            allowed = allowed_tokens[row, :count]
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        count = int(biased_counts[row])
        scores.index_add_(0, biased_tokens[row, :count], biases[row, :count])
        if position + 1 < least_lengths[row]:
            stops = stop_tokens[row, : int(stop_counts[row])]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A grammar may allow nothing but stopping.
            if checks_rows and may_restore[row] and scores.isneginf().all():
                scores[stops] = kept.where(kept.isfinite(), -torch.inf)
