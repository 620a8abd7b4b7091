"""`rainfusionattention`, `block_sparse_attention` and `ada_block_sparse_attention`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.call import DTYPES, Call, assert_same_bits, every_dtype
from support.diffusion import ada, block_sparse, laser, rain
from support.packing import JUNK, randn

LAYOUTS = [(rain, "TND"), (rain, "BNSD"), (block_sparse, "TND"), (block_sparse, "BNSD")]
LAYOUTS += [(ada, "BNSD"), (ada, "BSND"), (ada, "BSH")]
every_layout = pytest.mark.parametrize(("build", "layout"), LAYOUTS)


def square(build, size):
    return size if build is ada else (size, size)


@every_layout
def test_padding_is_not_counted_as_keys(build, layout):
    call = build([(129, 129)], layout=layout, spare=0, block=square(build, 128), density=1)
    out = call.but(query=torch.zeros_like(call.query), value=torch.ones_like(call.value)).run()[0]
    assert (out == 1).all()


@every_layout
def test_a_row_with_no_block(build, layout):
    out, *lse = build(layout=layout, density=0).check()
    assert (out == 0).all() and all((x == -math.inf).all() for x in lse)


@every_layout
@every_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2)])
def test_layouts_and_grouped_heads(build, layout, dtype, heads, key_heads):
    build(dtype=dtype, heads=heads, key_heads=key_heads, layout=layout).check()


@pytest.mark.parametrize("build", [rain, block_sparse, ada])
@pytest.mark.parametrize("size", [1, 5, 6, 7, 63, 64, 65, 127, 128, 129, 256, 2**40])
def test_block_sizes(build, size):
    build([(150, 290), (270, 66)], heads=2, block=square(build, size)).check()


@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 300)), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["TND", "BNSD"]),
    block=st.tuples(st.integers(1, 140), st.integers(1, 140)),
    density=st.sampled_from([0.1, 0.5, 1.0]),
    causal=st.booleans(),
)
def test_random_options(lengths, dtype, layout, block, density, causal):
    options = {"lengths": lengths, "dtype": dtype, "key_heads": 2, "density": density}
    listed = rain(layout=layout, block=block, **options).check()
    assert_same_bits(block_sparse(layout=layout, block=block, **options).check()[0], listed[0])
    block_sparse(layout=layout, block=block, fp8=True, **options).check()
    ada(block=block[0], causal=causal, **options).check()


@pytest.mark.parametrize("absent", [None, []])
def test_lengths_default_to_the_tensors(absent):
    for build in (rain, block_sparse, ada):
        call = build([(20, 50)] * 2, layout="BNSD", spare=0)
        lists = [name for name in call.arguments if name.startswith("actual_seq")]
        assert_same_bits(call.but(**dict.fromkeys(lists, absent)).run(), call.run())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize(("build", "name"), [(block_sparse, "block_sparse_mask"), (ada, "sparse_mask")])
def test_any_nonzero_mask_entry_attends(build, name, dtype):
    call = build()
    assert_same_bits(call.but(**{name: (call.tensors[name] * -128).to(dtype)}).run(), call.run())


@pytest.mark.parametrize(
    ("build", "switches"),
    [
        (rain, [{"inner_precise": 0}]),
        (block_sparse, [{"inner_precise": 1}, {"inner_precise": 4}, {"softmax_lse_flag": 1}]),
        (ada, [{"inner_precise": 0}, {"inner_precise": 3}, {"pre_tokens": 1}, {"next_tokens": 0}]),
    ],
)
def test_switches_without_effect(build, switches):
    for switch in switches:
        assert_same_bits(build(**switch).run(), build().run())


def test_tables_shared_by_all_heads_through_expansion():
    masked, listed = block_sparse(), rain()
    masked.but(block_sparse_mask=masked.block_sparse_mask[:1, :1].expand_as(masked.block_sparse_mask)).check()
    listed.map(lambda x: x[:, :1].expand_as(x), lambda x: x.dtype == torch.int64).check()


def test_rain_lists_may_be_in_any_order_with_gaps_and_spare_rows():
    call = rain([(20, 100)], density=0)
    lists, counts = torch.tensor([4, -1, 0, 2, JUNK]).expand(5, 4, 5), torch.tensor([4, 1, 2, -9, JUNK])
    call.but(select_idx=lists, select_num_idx=counts[:, None].expand(5, 4)).check()


@pytest.mark.parametrize(
    ("entries", "count", "phrases"),
    [
        ([0, 2, 0], 3, ["select_idx[3][1][2] is 0", "duplicate"]),
        ([0, 3, 1], 2, ["select_idx[3][1][1] is 3", "3 key blocks"]),
        ([-2, 0, 1], 1, ["select_idx[3][1][0] is -2"]),
        ([2**32, 0, 1], 1, ["select_idx[3][1][0] is 4294967296"]),
        ([0, 1, 2], 7, ["select_num_idx[3][1] is 7", "6"]),
        ([0, 1, 2], -1, ["select_num_idx[3][1] is -1"]),
    ],
)
def test_bad_rain_lists(entries, count, phrases):
    call = rain().poke("select_idx", (3, 1, slice(3)), torch.tensor(entries))
    call.poke("select_num_idx", (3, 1), count).refused(*phrases)


def test_no_mask_means_dense():
    call = block_sparse([(70, 141)], torch.float32, spare=0, block_sparse_mask=None)
    out, lse = call.check()
    laser([(70, 141)], torch.float32).check([lse[..., 0], out])
    block_sparse(layout="TND", block_sparse_mask=None).check()


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
def test_a_mask_may_be_larger_than_needed(layout):
    call = block_sparse(layout=layout)
    larger = torch.nn.functional.pad(call.block_sparse_mask, (0, 30, 0, 2), value=1)
    with pytest.warns(UserWarning, match="block_shape"):
        assert_same_bits(call.but(block_sparse_mask=larger).run(), call.run())
    for one_side in (larger[:, :, :-2], larger[..., :-30]):
        assert_same_bits(call.but(block_sparse_mask=one_side).run(), call.run())


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
@pytest.mark.parametrize("block", [(128, 256), (5, 7), (64, 1)])
def test_fp8(layout, block):
    call = block_sparse([(130, 300), (7, 520)], key_heads=2, layout=layout, block=block, fp8=True)
    assert call.check()[0].dtype == torch.bfloat16
    call.but(block_sparse_mask=None).check()
    call.but(k_dequant_scale=-call.k_dequant_scale, v_dequant_scale=call.v_dequant_scale * 1e-20).check()


def test_every_fp8_value_is_decoded():
    value = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(1, 1, 1, 256)
    zeros, scales = torch.zeros_like(value), {f"{name}_dequant_scale": torch.ones(1, 1, 1, 1) for name in "qkv"}
    out, _ = torch.ops.mie_ops.block_sparse_attention(zeros, zeros, value, **scales)
    assert_same_bits(out + 0, value.bfloat16() + 0)  # A sum turns -0 into 0.


def test_an_infinite_query_scale_that_makes_every_score_minus_infinity_gives_zeros():
    call = block_sparse([(2, 5)], fp8=True)
    ones = {name: torch.ones(call.arguments[name].shape).to(call.query.dtype) for name in ("query", "key")}
    assert not call.but(**ones, q_dequant_scale=torch.full_like(call.q_dequant_scale, -torch.inf)).run()[0].any()


def test_bad_fp8_scales():
    call = block_sparse(fp8=True)
    for name in ("q_dequant_scale", "k_dequant_scale", "v_dequant_scale"):
        scale = call.tensors[name]
        call.but(**{name: None}).refused(f"{name} is missing")
        call.but(**{name: scale[:, :, 1:]}).refused(name, "shape")
        call.but(**{name: scale.bfloat16()}).refused(name, "float32")
        block_sparse(**{name: scale}).refused(name, "bfloat16")
    call.but(value=call.value.bfloat16()).refused("value", "float8_e4m3fn")


@pytest.mark.parametrize("causal", [False, True])
def test_ada_takes_the_first_count_set_columns(causal):
    call = ada([(100, 100), (30, 70)], causal=causal)
    for counts in (call.sparse_count_table // 2, call.sparse_count_table.clamp(max=1), 0 * call.sparse_count_table):
        call.but(sparse_count_table=counts).check()


def test_ada_is_causal_from_the_top_left_by_default():
    zeros, value = torch.zeros(1, 1, 4, 1), torch.tensor([2.0, 4, 6, 8]).view(1, 1, 4, 1)
    blocks = {"sparse_mask": torch.ones(1, 1, 1, 1).char(), "sparse_count_table": torch.ones(1, 1, 1).int()}
    (out,) = Call("ada_block_sparse_attention", query=zeros[:, :, :2], key=zeros, value=value, **blocks).check()
    assert out.flatten().tolist() == [2, 3]


def test_ada_takes_one_length_for_all_and_a_wider_mask():
    call = ada([(20, 50)] * 3)
    wider = torch.nn.functional.pad(call.sparse_mask, (0, 27), value=1)
    assert_same_bits(call.but(actual_seq_lengths=[20], actual_seq_lengths_kv=[50], sparse_mask=wider).run(), call.run())


def test_bad_ada_counts():
    call = ada([(30, 70)], spare=0)
    for count in (-1, int(call.sparse_count_table[0, 2, 1]) + 1):
        call.poke("sparse_count_table", (0, 2, 1), count).refused(f"sparse_count_table[0][2][1] is {count}")


@pytest.mark.parametrize(
    ("build", "changes", "phrases"),
    [
        (rain, {"attn_mask": randn(2, 2)}, ["attn_mask", "unsupported"]),
        (rain, {"block_table": torch.zeros(2, 2).int()}, ["block_table", "unsupported"]),
        (rain, {"mask_type": 1}, ["mask_type is 1", "unsupported"]),
        (rain, {"inner_precise": 2}, ["inner_precise is 2"]),
        (rain, {"head_num": 4}, ["head_num is 4", "key has 1"]),
        (rain, {"blockshape": [8]}, ["blockshape is [8]"]),
        (rain, {"blockshape": [8, 0]}, ["blockshape[1] is 0"]),
        (rain, {"blockshape": [4, 24]}, ["select_idx has 8 rows", "13"]),
        (rain, {"kv_input_layout": "BNSD"}, ["kv_input_layout is BNSD"]),
        (rain, {"actual_seq_qlen": None}, ["actual_seq_qlen is missing"]),
        (rain, {"actual_seq_qlen": [19, 20, 29, 42]}, ["actual_seq_qlen sums to 110", "42"]),
        (rain, {"actual_seq_qlen": [19, 1, 9, 12]}, ["actual_seq_qlen sums to 41", "42"]),
        (rain, {"actual_seq_qlen": [21, -1, 9, 13]}, ["actual_seq_qlen[1] is -1"]),
        (rain, {"actual_seq_kvlen": [194]}, ["actual_seq_kvlen has 1 entries", "4"]),
        (block_sparse, {"inner_precise": 2}, ["inner_precise is 2"]),
        (block_sparse, {"softmax_lse_flag": 2}, ["softmax_lse_flag is 2"]),
        (block_sparse, {"num_key_value_heads": 4}, ["num_key_value_heads is 4"]),
        (block_sparse, {"block_shape": [8, 24, 1]}, ["block_shape is [8, 24, 1]"]),
        (block_sparse, {"block_shape": [-8, 24]}, ["block_shape[0] is -8"]),
        (block_sparse, {"block_shape": [8, 8]}, ["block_sparse_mask", "[4, 4, 3, 5]"]),
        (block_sparse, {"q_input_layout": "BSND", "kv_input_layout": "BSND"}, ["q_input_layout is BSND"]),
        (block_sparse, {"actual_seq_lengths": None}, ["actual_seq_lengths", "both or neither"]),
        (block_sparse, {"actual_seq_lengths": [9]}, ["actual_seq_lengths has 1 entries", "4"]),
        (block_sparse, {"actual_seq_lengths_kv": [1, 1, 104, 1]}, ["actual_seq_lengths_kv[2] is 104", "103"]),
        (ada, {"input_layout": "TND"}, ["input_layout is TND"]),
        (ada, {"inner_precise": 4}, ["inner_precise is 4"]),
        (ada, {"num_heads": 1}, ["num_heads is 1", "4 heads"]),
        (ada, {"num_key_value_heads": 2}, ["num_key_value_heads is 2"]),
        (ada, {"sparse_size": 0}, ["sparse_size is 0"]),
        (ada, {"sparse_size": 6}, ["sparse_mask", "[4, 4, 2, 9]"]),
        (ada, {"actual_seq_lengths": [1, 2]}, ["actual_seq_lengths has 2 entries"]),
        (ada, {"actual_seq_lengths": [22]}, ["actual_seq_lengths[0] is 22", "21"]),
    ],
)
def test_bad_arguments(build, changes, phrases):
    build().but(**changes).refused(*phrases)


def test_a_bsh_width_must_divide_into_heads():
    ada(layout="BSH").but(num_heads=5).refused("query", "96", "5 heads")


def test_the_page_size_of_rain_has_no_effect():
    assert_same_bits(rain(block_size=128).run(), rain().run())
