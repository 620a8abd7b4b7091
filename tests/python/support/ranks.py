"""Two gloo ranks on loopback, which are started once and then run functions."""

import datetime
import os
import traceback

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

from support.process import CONTEXT


def _serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    for function, args in iter(connection.recv, None):
        torch.manual_seed(0)
        try:
            function(mesh, *args)
            connection.send("")
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


def two_ranks(folder):
    """The body of a fixture. It gives `run(function, *args)`, which calls `function(mesh, *args)` on both ranks."""
    ours, theirs = zip(*(CONTEXT.Pipe() for _ in range(2)), strict=True)
    workers = [
        CONTEXT.Process(target=_serve, args=(rank, folder / "store", theirs[rank]), daemon=True) for rank in (0, 1)
    ]
    for worker, connection in zip(workers, theirs, strict=True):
        worker.start()
        connection.close()

    def run(function, *args):
        for connection in ours:
            connection.send((function, args))
        failures = "".join(connection.recv() for connection in ours)
        assert not failures, failures

    yield run
    for worker, connection in zip(workers, ours, strict=True):
        if worker.is_alive():
            connection.send(None)
    for worker in workers:
        worker.join(30)
        worker.kill()


def shard(x, mesh, *placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)
