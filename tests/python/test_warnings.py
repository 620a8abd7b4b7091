"""The one warning: a right result that came by a slow path. It is given once in a process for each cause.

pyproject.toml makes it an error in every other test.
"""

import os
import tempfile
import warnings

import pytest
import torch

from support.caches import cache_write, rms_norm, rotary, sparse_mla
from support.call import assert_same_bits, noting
from support.deepseek import indexer, sparse_flash, window
from support.diffusion import attention, layernorm
from support.process import in_new_process
from support.weights import experts, linear

pytestmark = pytest.mark.slow
DECODING, PREFILL = dict(lengths=[(1, 2100)], size=128), dict(lengths=[(600, 600)], size=128)
CAUSES = [
    (lambda: attention(**DECODING), ["key", "value"]),
    (lambda: indexer(**DECODING), ["key"]),
    (lambda: sparse_flash(**DECODING), ["key"]),
    (lambda: window(**DECODING), ["ori_kv"]),
    (lambda: sparse_mla(**DECODING), ["ori_kv"]),
    (lambda: layernorm(heads=4, **PREFILL), ["input"]),
    (lambda: rms_norm(**PREFILL), ["self"]),
    (lambda: rotary(**PREFILL), ["self"]),
    (lambda: cache_write(600, size=512), ["x"]),
    (lambda: linear(size=512, width=512), ["weight"]),
    (lambda: experts(size=256, width=256), ["gate_up", "down"]),
]


def strided(call, name):
    return call.but(**{name: call.tensors[name].repeat_interleave(2, -1)[..., ::2]})


def run_and_listen(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call.run(), [f"{warning.category.__name__}: {warning.message}" for warning in caught]


def check_each_cause_warns_once():
    for build, names in CAUSES:
        tidy, heard = run_and_listen(call := build())
        assert heard == []
        for name in names:
            with noting(f"{name} of {call.name}"):
                outputs, [text] = run_and_listen(strided(call, name))
                cause = f"{call.name}: {name.replace('self', 'input')} has a last stride of 2"
                assert text.startswith(f"UserWarning: {cause}") and "the result is right" in text
                assert_same_bits(outputs, tidy)
                assert run_and_listen(strided(call, name))[1] == []


def test_each_cause_warns_once():
    in_new_process(check_each_cause_warns_once)


def check_filters_apply():
    warnings.simplefilter("error")
    # A copy is cheap if it is small, or serves many queries.
    for call in (attention(), attention([(100, 2100)], size=128)):
        strided(call, "key").run()
    with pytest.raises(UserWarning, match="last stride"):
        strided(attention(**DECODING), "key").run()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryFile() as errors:
        os.dup2(errors.fileno(), 2)
        with torch.inference_mode():
            strided(indexer(**DECODING), "key").run()
        assert errors.tell() == 0


def test_filters_apply_and_nothing_goes_to_stderr():
    in_new_process(check_filters_apply)
