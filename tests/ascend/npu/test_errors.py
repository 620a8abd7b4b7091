"""Failures on npu tensors are Python errors that say what went wrong."""

import calls
import pytest
import torch
import torch_npu


def test_a_rejection_is_raised_at_the_call_and_the_next_one_works(standin):
    call, function = calls.build("indexer_untidy"), "aclnnLightningIndexerGetWorkspaceSize"
    on_device = call.to("npu")
    standin.fail(function, 561002)
    with pytest.raises(RuntimeError, match=f"EZ561002: {function}: injected failure"):
        on_device()
    calls.assert_same(on_device(), call())


def test_a_failed_launch_is_raised_at_the_next_synchronisation(in_child):
    output = in_child("""
        on_device = calls.build("indexer_serving").to("npu")
        on_device()
        standin.reset()
        standin.fail("aclnnLightningIndexer", 507015)
        with standin.holding("aclnnLightningIndexer"):
            on_device()
        with pytest.raises(RuntimeError, match="mie_ops::npu_lightning_indexer"):
            torch.npu.synchronize()
        """)
    assert "EZ507015: aclnnLightningIndexer: injected failure" in output


@pytest.mark.parametrize("setting", [{"TASK_QUEUE_ENABLE": "0"}, {"ASCEND_LAUNCH_BLOCKING": "1"}])
def test_without_the_queue_a_failed_launch_is_raised_at_the_call(setting, in_child):
    script = """
        call = calls.build("indexer_untidy")
        on_device = call.to("npu")
        standin.fail("aclnnLightningIndexer", 507015)
        with pytest.raises(RuntimeError, match="npu_lightning_indexer: .*EZ507015: aclnnLightningIndexer: injected"):
            on_device()
        calls.assert_same(on_device(), call())
        """
    in_child(script, **setting)


def test_a_null_stream_is_not_launched_on(in_child):
    """The getter's place is taken by a function that only returns 0."""
    script = """
        with pytest.raises(RuntimeError, match="layernorm: torch_npu could not give the current stream"):
            calls.build("layernorm").to("npu")()
        """
    in_child(script, renamed={"_Z12GetAclStreamv": "aclrtResetEvent"})


@pytest.mark.parametrize(("rows", "failure"), [(1 << 16, "an output of"), (1, r"\d+ bytes of workspace")])
def test_a_failed_allocation_is_not_blamed_on_memory(rows, failure, standin, capfd):
    on_device = calls.serving_indexer(selected_count=2048).to("npu")
    query = on_device.arguments["query"][:1].expand(rows, -1, -1)
    key = on_device.arguments["key"][:1].expand(1 << 16, -1, -1, -1)
    standin.set_computing(False)
    standin.break_function("aclrtMallocAlign32", 507015)
    with pytest.raises(RuntimeError, match=f"^npu_lightning_indexer: could not allocate {failure}") as error:
        on_device(query=query, key=key, weights=query[..., 0])
    # Later releases of PyTorch give the reason; earlier ones log it.
    assert "507015" in str(error.value) + capfd.readouterr().err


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
