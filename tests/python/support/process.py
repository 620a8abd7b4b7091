"""Runs a function in a new process, which has imported PyTorch but not mie_ops."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

# Forking from a server saves importing PyTorch each time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "pytest"])


def _set_environment(variables):
    for name in [name for name in os.environ if name.startswith("MIE_OPS_")]:
        del os.environ[name]
    os.environ.update(variables)


def in_new_process(function, *arguments, **environment):
    """Returns or raises what the function does. A crash raises BrokenProcessPool."""
    with ProcessPoolExecutor(1, CONTEXT, _set_environment, (environment,)) as pool:
        return pool.submit(function, *arguments).result()
