"""Where torch_npu wraps the same aclnn operator, the stand-in receives the same arguments from both."""

import calls
import pytest
import torch

# We pass these even when the caller does not, for the releases that need them.
WHOLE = {"actual_seq_lengths": [24, 24], "actual_seq_lengths_kv": [300, 300]}


def received(standin, run, inputs):
    """The last launch's arguments, with each input tensor known by its name and not by its address."""
    standin.reset()
    run()
    names = {tensor.data_ptr(): name for name, tensor in inputs.items()}
    launch = [launch for launch in standin.launches() if launch["workspace_size"]][-1]
    return launch["name"], [argument | {"address": names.get(argument["address"])} for argument in launch["arguments"]]


@pytest.mark.parametrize(
    ("name", "wrapper", "renamed", "changes"),
    [
        ("indexer_serving", "npu_lightning_indexer", {"selected_count": "sparse_count"}, {}),
        ("indexer_padded", "npu_lightning_indexer", {}, {"return_value": True}),
        ("indexer_packed", "npu_lightning_indexer", {}, {"return_value": True}),
        ("indexer_unmasked", "npu_lightning_indexer", {}, {}),
        ("indexer_gradient", "npu_lightning_indexer_grad", {"cmp_ratio": None}, {}),
        ("indexer_gradient_packed", "npu_lightning_indexer_grad", {"cmp_ratio": None}, {}),
        ("sparse_flash_serving", "npu_sparse_flash_attention", {}, {}),
        ("sparse_flash_statistics", "npu_sparse_flash_attention", {}, {"attention_mode": 2}),
        ("sparse_flash_blocks", "npu_sparse_flash_attention", {}, {}),
        ("block_sparse", "npu_block_sparse_attention", {}, {"inner_precise": 0, "softmax_lse_flag": 1} | WHOLE),
        ("block_sparse_packed", "npu_block_sparse_attention", {}, {}),
    ],
)
def test_the_arguments_are_equal(name, wrapper, renamed, changes, standin):
    call = calls.build(name).changed(**changes).to("npu")
    arguments = {renamed.get(key, key): value for key, value in call.arguments.items() if renamed.get(key, key)}
    theirs = received(standin, lambda: getattr(torch.ops.npu, wrapper)(**arguments), call.tensors())
    assert received(standin, call, call.tensors()) == theirs


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_follows_pytorchs_deterministic_flag(deterministic, standin):
    on_device = calls.build("indexer_gradient").to("npu")
    arguments = {name: value for name, value in on_device.arguments.items() if name != "cmp_ratio"}
    with calls.deterministic(deterministic):
        theirs = received(standin, lambda: torch.ops.npu.npu_lightning_indexer_grad(**arguments), on_device.tensors())
        ours = received(standin, on_device, on_device.tensors())
    assert ours == theirs
    assert {each["name"]: each["value"] for each in theirs[1]}["deterministic"] == str(deterministic).lower()


def test_the_control_without_our_fills_a_padding_row_is_poison():
    call = calls.build("sparse_flash_serving").to("npu")
    out = torch.ops.npu.npu_sparse_flash_attention(**call.arguments)[0].cpu()
    assert out[-1].isnan().all()
    assert torch.equal(out[:-1], call()[0].cpu()[:-1])
