"""Every operator on npu tensors equals the CPU, or is refused before anything is launched."""

import calls
import pytest
import torch


def test_the_calls_cover_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mie_ops::")}
    assert {f"mie_ops::{calls.build(name).operator}" for name in calls.NAMES} == registered


@pytest.mark.parametrize("name", calls.NAMES)
def test_equals_the_cpu(name, standin, set_up):
    call = calls.build(name)
    on_device = call.to("npu")
    standin.reset()
    if set_up in call.refused_on:
        with pytest.raises(RuntimeError, match=f"{call.operator}: "):
            on_device()
        assert not [function for function in standin.journal()["calls"] if function.startswith("aclnn")]
        return
    outputs = on_device()
    waits = [function for function in standin.journal()["calls"] if "Synchronize" in function or "Memcpy" in function]
    assert waits == []
    assert {output.device.type for output in outputs} == {"npu"}
    calls.assert_same(outputs, call(), call.nan_filled)


def untidy(tensor):
    """The same values in every other element of a larger buffer, past an offset, with int32 and int64 swapped."""
    dtype = {torch.int32: torch.int64, torch.int64: torch.int32}.get(tensor.dtype, tensor.dtype)
    return torch.ones(2, *tensor.shape, 2).to(dtype)[1, ..., 1].copy_(tensor)


@pytest.mark.parametrize("name", calls.ONE_PER_OPERATOR)
def test_strides_offsets_and_index_types_make_no_difference(name, set_up):
    call = calls.build(name)
    if set_up in call.refused_on:
        pytest.skip("this set-up has no kernel for the call")
    replaced = {id(tensor): untidy(tensor) for tensor in call.tensors().values()}
    changed = call.changed(**{name: replaced[id(tensor)] for name, tensor in call.tensors().items()})
    calls.assert_same(changed.to("npu")(), call(), call.nan_filled)


def gradients(call, names, upstream):
    inputs = {name: call.arguments[name].detach().requires_grad_() for name in names}
    output = call(**inputs)[-1]
    return torch.autograd.grad(output, list(inputs.values()), upstream.to(output.device))


def test_the_indexer_trains(standin, set_up):
    torch.manual_seed(0)
    call = calls.indexer("lightning_indexer", (1, 3), (1, 2100))
    names, upstream = ("query", "key", "weights"), calls.normal(1, 3, 1, 2048)
    if set_up == "mindie":
        with pytest.raises(RuntimeError, match="values"):
            gradients(call.to("npu"), names, upstream)
        return
    calls.assert_same(gradients(call.to("npu"), names, upstream), gradients(call, names, upstream))
    packages = {launch["package"] for launch in standin.launches() if "IndexerGrad" in launch["name"]}
    assert packages == {"mindspeed" if set_up == "mindspeed" else "stock"}


def test_the_indexer_trains_f32_weights(set_up):
    if set_up in ("mindie", "mindspeed"):
        pytest.skip("this set-up's forward takes no f32 weights")
    torch.manual_seed(0)
    call = calls.indexer("lightning_indexer", (1, 3), (1, 2100), heads=5)
    call = call.changed(weights=call.arguments["weights"].float())
    names, upstream = ("query", "key", "weights"), calls.normal(1, 3, 1, 2048)
    *actual, dweights = gradients(call.to("npu"), names, upstream)
    *expected, exact = gradients(call, names, upstream)
    assert dweights.dtype == torch.float32
    # The kernel writes the weights' gradient in the query's dtype.
    calls.assert_same([*actual, dweights.cpu().bfloat16()], [*expected, exact.bfloat16()])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("block_sparse", {"unrounded": True}),
        ("sparse_loss", {"unrounded": True}),
        ("sparse_flash_grad", {"d_lse": torch.zeros(1, 1, 2, 32)}),
        ("block_sparse_backward", {"d_lse": torch.zeros(1, 2, 256, 1)}),
        ("hstu", {"max_attn_len": 3, "causal": True}),
        ("hstu", {"min_full_attn_seq_len": 2, "causal": True}),
        ("hstu_backward", {"contextual_seq_len": 2, "causal": True}),
    ],
)
def test_what_only_the_cpu_does_is_refused_by_name(name, changes):
    call = calls.build(name).changed(**changes)
    call()
    with pytest.raises(RuntimeError, match=f"{call.operator}: {next(iter(changes))} is .*, but Ascend"):
        call.to("npu")()


@pytest.mark.parametrize("name", ["sparse_flash_serving", "sparse_window_picks"])
def test_lists_that_are_promised_to_be_whole_are_passed_as_they_are(name, standin):
    call = calls.build(name).changed(skip_holes=False)
    calls.assert_same(call.to("npu")(), call())
    assert "aclnnSort" not in standin.journal()["calls"]


def test_a_short_list_is_right_where_the_kernel_masks_and_nan_elsewhere(set_up):
    call = calls.build("sparse_flash_serving")
    call.arguments["sparse_indices"][1, 0, 2] = -1
    actual, expected = call.to("npu")()[0].cpu(), call()[0]
    if set_up == "950":
        assert actual[1].isnan().all()
        actual[1] = expected[1]
    calls.assert_same([actual], [expected])


def test_the_950_refuses_a_forward_pass_whose_gradient_it_lacks(set_up):
    call = calls.build("block_sparse").to("npu")
    query = call.arguments["query"].requires_grad_()
    if set_up == "950":
        with pytest.raises(RuntimeError, match=r"block_shape is \[16, 128\], but the gradient on Ascend 950"):
            call(query=query)
    else:
        assert call(query=query)[0].requires_grad


def test_sparse_flash_trains():
    call = calls.sparse_flash((1, 2), (1, 1030), 1029, sparse_indices=calls.picks((1, 2), 1029, 1024))

    def trained(device):
        on_device = call.to(device)
        inputs = {name: on_device.arguments[name].detach().requires_grad_() for name in ("query", "key", "key_rope")}
        out = on_device(**inputs, value=inputs["key"])[0]
        return torch.autograd.grad(out, list(inputs.values()), call.arguments["query"].to(device))

    calls.assert_same(trained("npu"), trained("cpu"))


def test_a_row_whose_lse_gets_a_gradient_gives_nan():
    call = calls.sample("block_sparse_attention").to("npu")
    upstream = torch.zeros(1, 2, 256, 1).index_fill(2, torch.tensor(7), 1)
    [gradient] = gradients(call, ["query"], upstream)
    assert torch.equal(gradient.cpu().isnan().any(-1, keepdim=True), upstream != 0)


def test_lengths_on_the_device_need_a_residual_beside_them():
    call = calls.padded_indexer(cmp_ratio=3, actual_seq_lengths_key=calls.ints(40, 9))
    call()
    with pytest.raises(RuntimeError, match=r"lightning_indexer: .*(cmp_residual is missing|mindie)"):
        call.to("npu")()


@pytest.mark.parametrize(("name", "shape"), [("linear", (5, 24)), ("linear_absorbed", (5, 3, 96))])
def test_a_gradient_passes_through_a_frozen_float_weight(name, shape):
    call, upstream = calls.build(name), calls.normal(*shape)
    calls.assert_same(gradients(call.to("npu"), ["x"], upstream), gradients(call, ["x"], upstream))


@pytest.mark.parametrize(
    ("name", "width", "reason"),
    [("linear_int8", 24, "as in a backward pass"), ("experts", 64, "experts_backward: it runs on the CPU only")],
)
def test_a_backward_pass_without_a_kernel_is_refused(name, width, reason):
    with pytest.raises(RuntimeError, match=reason):
        gradients(calls.build(name).to("npu"), ["x"], calls.normal(5, width))


@pytest.mark.parametrize("stranger", [4, -2, 1 << 32])
def test_an_id_outside_the_stack_gives_its_token_nan(stranger):
    call = calls.build("experts_skipping")
    ids = call.arguments["topk_ids"].clone()
    ids[3, 1] = stranger
    actual, expected = call.changed(topk_ids=ids).to("npu")()[0].cpu(), call()[0]
    assert actual[3].isnan().all()
    calls.assert_same([actual[[0, 1, 2, 4]]], [expected[[0, 1, 2, 4]]])


def test_hstu_trains():
    call = calls.build("hstu_targets")
    names, upstream = ("q", "k", "v", "rab"), calls.normal(19, 4, 16)
    calls.assert_same(gradients(call.to("npu"), names, upstream), gradients(call, names, upstream))
