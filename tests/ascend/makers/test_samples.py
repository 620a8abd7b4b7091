"""Through torch_npu, the makers' wrappers and tiling accept our calls. No kernel runs, so no result is compared."""

import calls
import pytest
import torch
from controls import Standin

from mie_ops._cli import info
from mie_ops._cli.selftest import _converted
from mie_ops._torch.library import OPERATORS

ENTRIES = {
    "npu_lightning_indexer": "aclnnLightningIndexer",
    "lightning_indexer": "aclnnLightningIndexer",
    "npu_sparse_flash_attention": "aclnnSparseFlashAttention",
    "la": "aclnnLaserAttention",
    "la_preprocess": "aclnnLaPreprocess",
    "sparse_block_estimate": "aclnnSparseBlockEstimate",
    "ada_block_sparse_attention": "aclnnAdaBlockSparseAttention",
}
# Compressed causal calls and quantised ones go to other entry points.
CALLS = [
    name
    for name in calls.ON_A2
    if calls.build(name).operator in ENTRIES and not {"compressed", "int8"} & {*name.split("_")}
]


def accepted_by_makers(run):
    standin = Standin()
    standin.reset()
    run()
    launches = standin.launches()
    assert standin.journal()["violations"] == []
    return [launch["name"] for launch in launches if launch["package"] == "makers"]


def test_these_are_all_the_operators_that_the_packages_hold():
    assert info.start_npu() is None
    usable = {name: found.detail for name in OPERATORS if (found := info.operator_support(name)).available}
    assert {name for name, detail in usable.items() if "libcust_opapi.so" in detail} == set(ENTRIES)


@pytest.mark.parametrize("operator", ENTRIES)
def test_the_selftests_sample(operator):
    sample = calls.Call(operator, _converted(calls.sample(operator).arguments, "npu"))
    assert accepted_by_makers(sample) == [ENTRIES[operator]]


@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    call = calls.build(name).to("npu")
    assert accepted_by_makers(call) == [ENTRIES[call.operator]]


def test_quantised_rows_reach_the_packages_own_prototype():
    assert accepted_by_makers(calls.build("sparse_flash_int8").to("npu")) == ["aclnnKvQuantSparseFlashAttention"]


def test_the_control_without_our_zero_ropes_the_tiling_rejects_the_call():
    arguments = calls.build("sparse_flash_no_rope").to("npu").arguments
    with pytest.raises(RuntimeError, match=r"(?s)sparse_flash_attention_tiling.cpp.*[rR]ope"):
        torch.ops.npu.npu_sparse_flash_attention(**arguments)
