"""Failures on npu tensors are Python errors that leave the process usable."""

import calls
import pytest
import torch
import torch_npu


@pytest.mark.parametrize("function", ["aclnnLightningIndexerGetWorkspaceSize", "aclnnLightningIndexer"])
def test_the_vendors_message_reaches_the_caller(function, standin):
    call = calls.build("indexer_untidy")
    on_device = call.to("npu")
    standin.fail(function, 561002)
    with pytest.raises(RuntimeError, match=f"EZ561002: {function}: injected failure"):
        on_device()
    calls.assert_same(on_device(), call())


def test_a_cpu_tensor_among_npu_tensors_is_refused():
    call = calls.build("indexer_serving")
    with pytest.raises(RuntimeError, match="block_table"):
        call.to("npu")(block_table=call.arguments["block_table"])


def test_a_tensor_on_another_npu_is_refused():
    call = calls.build("indexer_serving")
    with pytest.raises(RuntimeError, match="block_table"):
        call.to("npu:0")(block_table=call.arguments["block_table"].to("npu:1"))


def test_a_private_format_is_refused():
    torch.npu.config.allow_internal_format = True
    try:
        fractal = torch_npu.empty_with_format((3, 4, 24), dtype=torch.bfloat16, device="npu", acl_format=29)
    finally:
        torch.npu.config.allow_internal_format = False
    assert int(torch_npu.get_npu_format(fractal)) == 29
    with pytest.raises(RuntimeError, match=r"input.*format"):
        calls.build("layernorm").to("npu")(input=fractal)


def test_a_value_that_the_kernel_would_ignore_is_refused():
    call = calls.build("sparse_flash_serving")
    with pytest.raises(RuntimeError, match="value"):
        call.changed(value=-call.arguments["key"]).to("npu")()
