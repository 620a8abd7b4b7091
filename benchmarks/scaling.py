"""Measures how time scales with length, shape, dtype, sparsity and threads, and what a tiny call costs."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import machine
import mie_ops
import tables
from results import save
from timing import best_times
from workloads import Workload, deepseek, diffusion, hstu

TINY_CALLS = 200  # timed together, so that reading the clock does not count
GRAD_MODES = ["inference_mode", "no_grad", "enable_grad"]
ONE_LONG_HISTORY = [2048, *[16] * 64]


@dataclass
class Comparison:
    """The time of `case` over the time of `base`. Without a base, one thread is compared with all."""

    name: str
    expected: str
    case: Callable[[], Workload]
    base: Callable[[], Workload] | None = None
    per_flop: bool = False


def in_fast_precision(make: Callable[[], Workload]) -> Workload:
    work = make()

    def fast() -> torch.Tensor:
        with mie_ops.set_precision("fast"):
            return work.ours()

    return replace(work, ours=fast)


def comparisons() -> list[Comparison]:
    indexer, window = partial(deepseek.indexer, 1), partial(deepseek.window, 4, 1)
    flash, sparse_window = partial(deepseek.sparse_flash, 1), partial(deepseek.sparse_window, 1, 1)
    laser, blocks = partial(diffusion.laser, 2), partial(diffusion.block_sparse, 2, 32)
    forward = partial(hstu.attention, heads=4, dim=64, backward=False)
    backward = partial(hstu.attention, heads=4, dim=64, backward=True)
    threads = f"up to {torch.get_num_threads()}"

    def ratio(
        name: str, expected: str, make: Callable[..., Workload], case: object, base: object, per_flop: bool = False
    ) -> Comparison:
        return Comparison(name, expected, partial(make, case), partial(make, base), per_flop)

    def precisions(name: str, make: Callable[[], Workload]) -> Comparison:
        return Comparison(f"{name}, fast v exact", "at most 0.74", partial(in_fast_precision, make), make)

    on_bf16_unit = [precisions("la", partial(laser, 4096)), precisions("block-sparse", partial(blocks, 8))]

    f16, bf16 = torch.float16, torch.bfloat16
    return [
        ratio("indexer decode, 131072 v 13107 keys", "about 10", partial(indexer, 1), 131072, 13107),
        ratio("indexer, 32 queries, 131072 v 13107 keys", "about 10", partial(indexer, 32), 131072, 13107),
        ratio("window, cache of 20480 v 2048", "about 1", window, 20480, 2048),
        ratio("sparse flash, cache of 81920 v 8192", "about 1", flash, 81920, 8192),
        ratio("sparse flash, 256 picks, 7 holes after each v none", "about 1", partial(flash, 8192, 128, 256), 7, 0),
        ratio("sparse window, cache of 81920 v 8192", "about 1", sparse_window, 81920, 8192),
        Comparison("indexer, one decoding sequence, 1 thread v all", threads, partial(indexer, 1, 65536)),
        Comparison("window, one decoding sequence, 1 thread v all", threads, partial(deepseek.window, 1, 1, 4000)),
        Comparison("sparse flash, one decoding sequence, 1 thread v all", threads, partial(flash, 32768)),
        Comparison("sparse window, one decoding sequence, 1 thread v all", threads, partial(sparse_window, 32768)),
        ratio("la per FLOP, 4250 v 4224 tokens", "at most 1.2", laser, 4250, 4224, per_flop=True),
        ratio("la per FLOP, head size 40 v 48", "at most 1.2", partial(laser, 4096), 40, 48, per_flop=True),
        ratio("la per FLOP, head size 88 v 96", "at most 1.2", partial(laser, 4096), 88, 96, per_flop=True),
        ratio("la, f16 v bf16", "about 1", partial(laser, 2048, 128), f16, bf16),
        *(on_bf16_unit if mie_ops.cpu_isa() == "avx512bf16" else []),
        ratio("adaln, f16 v bf16", "about 1", partial(diffusion.adaln, 1, 1024, 3072), f16, bf16),
        ratio("block-sparse, 16 v 32 of 32 blocks kept", "about 0.5", blocks, 16, 32),
        ratio("block-sparse, 4 v 32 of 32 blocks kept", "about 0.125", blocks, 4, 32),
        Comparison(
            "adaln, batch 4096 of 1 token v batch 1 of 4096",
            "up to 2: twice the bytes",
            partial(diffusion.adaln, 4096, 1, 3072),
            partial(diffusion.adaln, 1, 4096, 3072),
        ),
        ratio("HSTU forward at 2048, causal v unmasked", "at most 0.6", partial(forward, [2048]), True, False),
        ratio("HSTU backward at 2048, causal v unmasked", "at most 0.6", partial(backward, [2048]), True, False),
        ratio("HSTU forward at 4096, window of 256 v causal", "at most 0.25", partial(forward, [4096], True), 256, 0),
        ratio("HSTU backward at 4096, window of 256 v causal", "at most 0.25", partial(backward, [4096], True), 256, 0),
        Comparison("HSTU forward, one long history, 1 thread v all", threads, partial(forward, ONE_LONG_HISTORY)),
        Comparison("HSTU backward, one long history, 1 thread v all", threads, partial(backward, ONE_LONG_HISTORY)),
        Comparison(
            "HSTU backward, one long history, one head, 1 thread v all",
            threads,
            partial(backward, ONE_LONG_HISTORY, heads=1),
        ),
    ]


def compare(comparison: Comparison, seconds: float) -> dict[str, Any]:
    case = comparison.case()
    base = comparison.base() if comparison.base else case
    times = best_times({"case": case.ours, "base": base.ours}, seconds, None if comparison.base else {"case": 1})
    ratio = times["case"] / times["base"] * (base.flops / case.flops if comparison.per_flop else 1)
    return {"name": comparison.name, "expected": comparison.expected, "ratio": ratio, **times}


def tiny_calls() -> dict[str, Callable[[], object]]:
    row, tokens, weight, heads = torch.randn(4096).bfloat16(), *map(torch.randn, ((4, 32), (32, 32), (1, 2, 4, 16)))
    return {
        "layernorm, one row of 4096": partial(mie_ops.layernorm, row[None], [4096], row, row),
        "linear, 4 rows of 32": partial(mie_ops.linear, tokens, weight),
        "attention, 2 heads of 4 tokens": partial(mie_ops.attention, heads, heads, heads),
    }


def repeatedly(call: Callable[[], object], mode: str) -> None:
    with getattr(torch, mode)():
        for _ in range(TINY_CALLS):
            call()


def call_cost(name: str, call: Callable[[], object], seconds: float) -> dict[str, Any]:
    times = best_times({mode: partial(repeatedly, call, mode) for mode in GRAD_MODES}, seconds)
    return {"name": name, "seconds": {mode: times[mode] / TINY_CALLS for mode in GRAD_MODES}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only run each call once, without timing")
    parser.add_argument("--seconds", type=float, default=0.8, help="to time each call for (default: %(default)s)")
    parser.add_argument("--json", type=Path, help="also save the results there")
    args = parser.parse_args()
    torch.manual_seed(0)
    progress = tqdm(comparisons(), unit="row", leave=False)

    if args.check:
        for call in tiny_calls().values():
            repeatedly(call, "no_grad")
        for comparison in progress:
            for make in filter(None, (comparison.case, comparison.base)):
                make().ours()
        print("Every call ran")
        return

    ratios = [compare(comparison, args.seconds) for comparison in progress]
    costs = [call_cost(name, call, args.seconds) for name, call in tiny_calls().items()]
    save(args.json, {"ratios": ratios, "costs": costs})
    print(machine.describe(), tables.scaling(ratios), tables.call_costs(costs), sep="\n\n")


if __name__ == "__main__":
    main()
