"""Where torch_npu wraps the same aclnn operator, the stand-in receives the same arguments from both."""

import calls
import pytest
import torch

# We pass these even when the caller does not, for the releases that need them.
WHOLE = {"actual_seq_lengths": [24, 24], "actual_seq_lengths_kv": [300, 300]}
# One tensor in and one out, with a count of rows for each expert.
GROUPING = {"split_item": 3, "group_type": 0, "group_list_type": 1}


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


def kernels(standin, run):
    """The arguments of every launch but the small ones, without their addresses."""
    standin.reset()
    run()
    return [
        (launch["name"], argument["name"], argument["value"], argument["layout"])
        for launch in standin.launches()
        if launch["workspace_size"]
        for argument in launch["arguments"]
    ]


def assert_same_kernels(standin, call, by_torch_npu):
    # Outside the assertion, since pytest would print the call, and the stand-in cannot print a tensor.
    ours, theirs = kernels(standin, call), kernels(standin, by_torch_npu)
    assert ours == theirs != []


def test_a_float_linear_is_torchs_addmm(standin):
    call = calls.build("linear").to("npu")
    x, weight, bias = call.arguments.values()
    assert_same_kernels(standin, call, lambda: torch.addmm(bias, x, weight.T))


@pytest.mark.parametrize(("name", "group"), [("linear_int8", 0), ("linear_int8_groups", 32)])
def test_an_int8_linear_is_torch_npus(name, group, standin):
    call = calls.build(name).to("npu")
    x, weight, scale = (call.arguments[name] for name in ("x", "weight", "scale"))
    scale = scale.bfloat16().T if group else scale.bfloat16().flatten()
    rest = {"antiquant_group_size": group} if group else {"bias": call.arguments["bias"].float()}
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_weight_quant_batchmatmul(x, weight.T, scale, **rest))


@pytest.mark.parametrize("limit", [None, 1.0])
def test_the_experts_five_launches_are_torch_npus(limit, standin):
    call, npu = calls.build("experts").changed(limit=limit).to("npu"), torch.ops.npu
    x, weights, gate_up, down, ids = call.tensors().values()

    def by_torch_npu():
        counting = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "active_expert_range": [0, 4]}
        rows, places, counts, _ = npu.npu_moe_init_routing_v2(
            x, ids, active_num=10, expert_capacity=0, expert_num=4, **counting
        )
        grouping = {"group_list": counts, **GROUPING}
        [both] = npu.npu_grouped_matmul([rows], [gate_up.mT], **grouping)
        clipping = {"alpha": 1.0, "limit": limit, "bias": 0.0, "interleaved": False}
        hidden = npu.npu_clipped_swiglu(both, **clipping) if limit else npu.npu_swiglu(both)
        [results] = npu.npu_grouped_matmul([hidden], [down.mT], **grouping)
        return npu.npu_moe_finalize_routing(results, None, None, None, weights, places, None, 2)

    assert_same_kernels(standin, call, by_torch_npu)


def test_the_experts_int8_product_is_torch_npus(standin):
    call = calls.build("experts_int8").to("npu")
    ours = [argument for argument in kernels(standin, call) if "Grouped" in argument[0]]
    hidden, counts = calls.normal(10, 16).npu(), calls.ints(1, 2, 3, 4, dtype=calls.I64).npu()
    scale, bias = calls.normal(4, 64).npu(), calls.normal(4, 64, dtype=calls.F32).npu()
    rest = {"bias": [bias], "antiquant_scale": [scale], "antiquant_offset": [scale], "group_list": counts, **GROUPING}
    theirs = kernels(standin, lambda: torch.ops.npu.npu_grouped_matmul([hidden], [call.arguments["down"].mT], **rest))
    assert ours[len(ours) // 2 :] == theirs != []


def test_the_control_without_our_fills_a_padding_row_is_poison():
    call = calls.build("sparse_flash_serving").to("npu")
    out = torch.ops.npu.npu_sparse_flash_attention(**call.arguments)[0].cpu()
    assert out[-1].isnan().all()
    assert torch.equal(out[:-1], call()[0].cpu()[:-1])
