"""How much of a server's host work overlaps with launching, on torch_npu over the stand-in: `make bench-ascend`.

Every launch keeps its thread busy for 50 microseconds. A layer is a few of torch's operations, the indexer, and as much
work in the calling thread as those launches take, so with full overlap it lasts half as long as without.
"""

import time

import calls
import torch
from controls import Standin

LAUNCH_US, TORCH_OPERATIONS, LAYERS, ROUNDS = 50, 3, 40, 150


def layer_us(indexer, x):
    work = (TORCH_OPERATIONS + 1) * LAUNCH_US * 1e-6
    torch.npu.synchronize()
    start = time.perf_counter()
    for _ in range(LAYERS):
        busy_until = time.perf_counter() + work
        while time.perf_counter() < busy_until:
            pass
        for _ in range(TORCH_OPERATIONS):
            x.fill_(1)
        indexer()
    torch.npu.synchronize()
    return (time.perf_counter() - start) / LAYERS * 1e6


def main():
    arguments = calls.build("indexer_unmasked").to("npu").arguments
    x, standin = torch.zeros(1, device="npu"), Standin()
    standin.reset()
    standin.set_computing(False)
    for function in ("aclnnInplaceFillScalar", "aclnnLightningIndexer"):
        standin.delay(function, LAUNCH_US)
    indexers = {
        "torch_npu's indexer": lambda: torch.ops.npu.npu_lightning_indexer(**arguments),
        "ours": lambda: torch.ops.mie_ops.lightning_indexer(**arguments),
        # Asking for the stream's handle waits for the queue.
        "ours, then a wait for the queue": lambda: (
            torch.ops.mie_ops.lightning_indexer(**arguments),
            torch.npu.current_stream().npu_stream,
        ),
    }
    rounds = [[layer_us(indexer, x) for indexer in indexers.values()] for _ in range(ROUNDS)]
    print(f"Microseconds per layer, best of {ROUNDS} rounds of {LAYERS} layers")
    for name, times in zip(indexers, zip(*rounds, strict=True), strict=True):
        print(f"{name:32}{min(times):8.0f}")


if __name__ == "__main__":
    main()
