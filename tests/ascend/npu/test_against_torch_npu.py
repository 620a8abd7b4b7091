"""Where torch_npu wraps the same aclnn operator, the stand-in receives the same arguments from both."""

import itertools

import calls
import pytest
import torch

# We pass these even when the caller does not, for the releases that need them.
WHOLE = {"actual_seq_lengths": [24, 24], "actual_seq_lengths_kv": [300, 300]}
# The lists then reach the kernel as they are.
PROMISED = {"skip_holes": False}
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
        ("sparse_flash_serving", "npu_sparse_flash_attention", {"skip_holes": None}, PROMISED),
        (
            "sparse_flash_statistics",
            "npu_sparse_flash_attention",
            {"skip_holes": None},
            PROMISED | {"attention_mode": 2},
        ),
        ("sparse_flash_blocks", "npu_sparse_flash_attention", {"skip_holes": None}, PROMISED),
        ("sparse_loss", "npu_sparse_lightning_indexer_grad_kl_loss", {"skip_holes": None}, PROMISED),
        ("rms_norm", "npu_rms_norm", {"self": "input"}, {}),
        ("block_sparse", "npu_block_sparse_attention", {}, {"inner_precise": 0, "softmax_lse_flag": 1} | WHOLE),
        ("block_sparse_packed", "npu_block_sparse_attention", {}, {}),
    ],
)
def test_the_arguments_are_equal(name, wrapper, renamed, changes, standin):
    call = calls.build(name).changed(**changes).to("npu")
    arguments = {renamed.get(key, key): value for key, value in call.arguments.items() if renamed.get(key, key)}
    theirs = received(standin, lambda: getattr(torch.ops.npu, wrapper)(**arguments), call.tensors())
    assert received(standin, call, call.tensors()) == theirs


@pytest.mark.parametrize(("name", "deterministic"), [("indexer_gradient_packed", False), ("indexer_gradient", True)])
def test_the_gradient_follows_pytorchs_deterministic_flag(name, deterministic, standin):
    on_device = calls.build(name).to("npu")
    arguments = {name: value for name, value in on_device.arguments.items() if name != "cmp_ratio"}
    uncopied = {name: x for name, x in on_device.tensors().items() if name not in ("dy", "sparse_indices")}
    with calls.deterministic(deterministic):
        theirs = received(standin, lambda: torch.ops.npu.npu_lightning_indexer_grad(**arguments), uncopied)
        ours = received(standin, on_device, uncopied)
    assert ours == theirs
    assert {each["name"]: each["value"] for each in theirs[1]}["deterministic"] == str(deterministic).lower()


def test_canns_deterministic_mode_is_set_before_the_tiling_as_for_torch_npus_operators(standin):
    def settings(run):
        standin.reset()
        run()
        before = itertools.takewhile(lambda function: not function.startswith("aclnn"), standin.journal()["calls"])
        return [function for function in before if "SysParamOpt" in function]

    on_device = calls.build("rms_norm").to("npu")
    with calls.deterministic():
        ours, theirs = settings(on_device), settings(lambda: torch.ops.npu.npu_rms_norm(*on_device.arguments.values()))
    assert ours == theirs != []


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


def test_the_quantised_indexer_is_torch_npus(standin):
    call = calls.build("indexer_int8").to("npu")
    arguments = {name: value for name, value in call.arguments.items() if name != "return_value"}
    modes = {"query_quant_mode": 0, "key_quant_mode": 0}
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_quant_lightning_indexer(**arguments, **modes))


def test_quantised_sparse_flash_is_torch_npus(standin):
    call = calls.build("sparse_flash_int8").to("npu")
    arguments = {name: value for name, value in call.arguments.items() if "rope" not in name and name != "kv_format"}
    arguments |= {"query": calls.normal(5, 4, 576).npu(), "key_quant_mode": 2, "value_quant_mode": 2}
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_kv_quant_sparse_flash_attention(**arguments))


def test_the_gradient_of_sparse_flash_is_torch_npus(standin):
    call = calls.build("sparse_flash_grad").to("npu")
    call = call.changed(value=call.arguments["key"])
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_sparse_flash_attention_grad(**call.arguments))


def test_the_block_sparse_gradient_is_torch_npus(standin):
    call = calls.build("block_sparse_backward")
    mask = call.arguments["block_sparse_mask"].to(torch.uint8)
    call = call.changed(block_sparse_mask=mask, block_shape=[128, 128]).to("npu")
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_block_sparse_attention_backward(**call.arguments))


def test_the_dense_loss_is_torch_npus(standin):
    statistics = {"softmax_max_index": torch.zeros(1, 1, 8), "softmax_sum_index": torch.ones(1, 1, 8)}
    call = calls.build("dense_loss").changed(**statistics).to("npu")
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_dense_lightning_indexer_grad_kl_loss(**call.arguments))


def test_rope_is_torch_npus(standin):
    x, cos, sin = (calls.normal(5, heads, 64).npu() for heads in (4, 1, 1))
    ours, theirs = torch.ops.mie_ops.npu_rotary_mul, torch.ops.npu.npu_rotary_mul
    assert_same_kernels(standin, lambda: ours(x, cos, sin, "interleave"), lambda: theirs(x, cos, sin, "interleave"))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x < 0,
        lambda x: x < x[0],
        lambda x: x >= x[0],
        lambda x: (x < 0).any(-1, keepdim=True),
        lambda x: torch.arange(2, 7, device=x.device),
        lambda x: x.sort().values,
        lambda x: torch.searchsorted(x[0].sort().values, x[1], out_int32=True),
        lambda x: x[0].index_select(0, calls.ints(3, 0, 3).to(x.device)),
    ],
)
def test_torch_npu_calls_the_operators_that_order_lists_through_the_same_prototypes(operation, standin):
    x = calls.normal(3, 8, dtype=calls.F32)
    assert torch.equal(operation(x.npu()).cpu(), operation(x))
    assert [launch for launch in standin.launches() if "Copy" not in launch["name"]]


def test_a_float_linear_without_a_bias_is_torchs_matmul(standin):
    call = calls.linear().to("npu")
    x, weight = call.arguments.values()
    assert_same_kernels(standin, call, lambda: torch.matmul(x, weight.T))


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


def test_an_e4m3_linear_is_torch_npus_on_the_950(standin, set_up):
    if set_up != "950":
        pytest.skip("this chip lacks the format")
    call, scale = calls.build("linear_e4m3").to("npu"), calls.normal(24).npu()
    x, weight, _ = call.arguments.values()
    assert_same_kernels(standin, call, lambda: torch.ops.npu.npu_weight_quant_batchmatmul(x, weight.T, scale))


def test_an_mxfp4_linear_is_torch_npus_on_the_950(standin, set_up):
    """torch_npu describes the same bytes as f32 words of eight values, which the vendor takes too."""
    if set_up != "950":
        pytest.skip("this chip lacks the format")
    call = calls.build("linear_mxfp4")
    words, call = call.arguments["weight"].view(torch.float32).npu(), call.to("npu")
    x, scale = call.arguments["x"], call.arguments["scale"].view(torch.float8_e8m0fnu)

    def by_torch_npu():
        return torch.ops.npu.npu_weight_quant_batchmatmul(x, words.T, scale.T, antiquant_group_size=32)

    ours, theirs = ([each for each in kernels(standin, run) if each[1] != "weight"] for run in (call, by_torch_npu))
    assert ours == theirs != []
    assert torch.equal(call()[0].cpu(), by_torch_npu().cpu())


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


@pytest.mark.parametrize("name", ["experts_int8", "experts_e4m3"])
def test_the_experts_quantised_product_is_torch_npus(name, standin, set_up):
    call = calls.build(name).to("npu")
    if set_up in call.refused_on:
        pytest.skip("this chip lacks the format")
    ours = [argument for argument in kernels(standin, call) if "Grouped" in argument[0]]
    hidden, counts = calls.normal(10, 16).npu(), calls.ints(1, 2, 3, 4, dtype=calls.I64).npu()
    scale, bias = calls.normal(4, 64).npu(), calls.normal(4, 64, dtype=calls.F32).npu()
    rest = {"bias": [bias], "antiquant_scale": [scale], "group_list": counts, **GROUPING}
    rest |= {} if set_up == "950" else {"antiquant_offset": [scale]}
    theirs = kernels(standin, lambda: torch.ops.npu.npu_grouped_matmul([hidden], [call.arguments["down"].mT], **rest))
    assert ours[len(ours) // 2 :] == theirs != []


def test_the_control_without_our_fills_a_padding_row_is_poison():
    call = calls.build("sparse_flash_serving").to("npu")
    out = torch.ops.npu.npu_sparse_flash_attention(**call.arguments)[0].cpu()
    assert out[-1].isnan().all()
    assert torch.equal(out[:-1], call()[0].cpu()[:-1])
