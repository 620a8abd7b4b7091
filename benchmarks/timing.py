"""Times calls against each other."""

import time
from collections.abc import Callable, Mapping

import torch

TURNS = 5


def best_times(
    calls: Mapping[str, Callable[[], object]], seconds_each: float, threads: Mapping[str, int] | None = None
) -> dict[str, float]:
    """Gives each call's best time in seconds. Calls take turns, so that a noisy spell hits them alike.

    `threads` gives the thread count of the calls that should not use all.
    """
    best, all_threads = dict.fromkeys(calls, float("inf")), torch.get_num_threads()
    for _ in range(TURNS):
        for name, call in calls.items():
            if threads:
                torch.set_num_threads(threads.get(name, all_threads))
            start = time.perf_counter()
            deadline = start + seconds_each / TURNS
            while True:
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                if (start := time.perf_counter()) >= deadline:
                    break
    if threads:
        torch.set_num_threads(all_threads)
    return best
