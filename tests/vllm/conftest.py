import functools
import os

import pytest

import tiny

# Even an eager vLLM compiles some helpers of its own, which takes longer than the tests. `test_compiled` undoes this.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
# Inductor would build and run a trial program for each instruction set that the CPU lists.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda kind, **sizes: tiny.save(kind, tmp_path_factory.mktemp(kind), **sizes))
