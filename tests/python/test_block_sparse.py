"""`rainfusionattention`, `block_sparse_attention` and `ada_block_sparse_attention`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mie_ops
from support.call import DTYPES, Call, assert_same_bits, every_dtype
from support.diffusion import ada, block_sparse, laser, rain
from support.packing import JUNK, randn
from support.training import block_sparse_backward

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
        (ada, [{"inner_precise": 0}, {"inner_precise": 3}, {"pre_tokens": 20}, {"next_tokens": 102}]),
    ],
)
def test_switches_without_effect(build, switches):
    for switch in switches:
        assert_same_bits(build(**switch).run(), build().run())


def test_tables_shared_by_all_heads_through_expansion():
    masked, listed = block_sparse(), rain()
    masked.but(block_sparse_mask=masked.block_sparse_mask[:1, :1].expand_as(masked.block_sparse_mask)).check()
    listed.map(lambda x: x[:, :1].expand_as(x), lambda x: x.dtype == torch.int64).check()


def test_rain_lists_may_be_in_any_order_with_gaps():
    call = rain([(20, 100)], density=0)
    lists, counts = torch.tensor([4, -1, 0, 2, JUNK]).expand(3, 4, 5), torch.tensor([4, 1, 2])
    call.but(select_idx=lists, select_num_idx=counts[:, None].expand(3, 4)).check()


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
@pytest.mark.parametrize("build", [block_sparse, block_sparse_backward])
def test_only_zeros_up_to_a_multiple_of_32_columns_may_pad_a_mask(build, layout):
    call = build(layout=layout)

    def padded(columns, rows):
        return call.but(block_sparse_mask=torch.nn.functional.pad(call.block_sparse_mask, (0, columns, 0, rows)))

    assert_same_bits(padded(27, 0).run(), call.run())
    for column in (5, 31):
        padded(27, 0).poke("block_sparse_mask", (3, 2, 1, column), 1).refused(f"column {column}", "block_shape")
    for sizes in ((1, 0), (59, 0), (0, 1), (27, 1)):
        padded(*sizes).refused("block_sparse_mask", "block_shape", "slice it")


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
@pytest.mark.parametrize("made_for", [(4, 4), (4, 8), (8, 4), (16, 8), (8, 16)], ids=str)
@pytest.mark.parametrize("keys", [64, 128])
def test_tables_made_for_other_blocks_are_refused(keys, made_for, layout):
    """128 keys make 32 blocks of 4, which is also the width of a padded mask."""
    options = dict(lengths=[(64, keys)] * 2, layout=layout, block=made_for, spare=0)
    for call in (block_sparse(**options), block_sparse(fp8=True, **options), block_sparse_backward(**options)):
        call.but(block_shape=[8, 8]).refused("block_shape [8, 8]")
    if made_for[0] != 8:
        rain(**options).but(blockshape=[8, 8]).refused("select_idx", "blockshape [8, 8]")


def test_the_estimates_mask_fits_both_operators_but_for_its_own_blocks_alone():
    call = ada([(16, 100)], spare=0, block=8)
    heads, tensors = dict(num_heads=4, stride=4, threshold=0.7), (call.query, call.key)
    mask, counts = mie_ops.sparse_block_estimate(*tensors, sparse_size=8, **heads)
    masked = block_sparse([(16, 100)], spare=0, block=(8, 8), block_sparse_mask=mask)
    assert_same_bits(call.but(sparse_mask=mask, sparse_count_table=counts).check(), masked.check()[0])
    # With one query block, only the columns tell the sizes apart.
    decoding = ada([(1, 100)], spare=0, block=8, density=1)
    decoding.but(sparse_size=16).refused("sparse_mask has a flag set in column 7", "sparse_size")


@pytest.mark.parametrize("name", ["select_idx", "select_num_idx"])
def test_rain_takes_no_row_for_a_block_of_padding(name):
    call = rain([(8, 50), (16, 50)], layout="BNSD", spare=0)
    call.but(**{name: call.tensors[name][[0, 0, 1, 2]]}).refused(f"{name} has 4 rows", "3 query blocks")


def test_totals_given_for_lengths_are_told_apart():
    call = block_sparse(layout="TND")
    call.but(actual_seq_lengths=[19, 20, 29, 42]).refused("actual_seq_lengths sums to 110", "not running totals")


@every_dtype
def test_unrounded_gives_f32(dtype):
    for call in (block_sparse(dtype=dtype), block_sparse(dtype=dtype, layout="TND", fp8=True)):
        (out, lse), rounded = call.but(unrounded=True).check(), call.run()
        assert_same_bits((out.to(rounded[0].dtype), lse), rounded)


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
        wider = torch.nn.functional.pad(call.block_sparse_mask, (0, 27))
        call.but(block_sparse_mask=wider, **{name: scale[:, :, :1].expand(-1, -1, 32, -1)}).refused(name, "shape")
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


def test_a_next_tokens_of_0_is_the_operators_default_and_a_band_to_the_function():
    assert_same_bits(ada(next_tokens=0).check(), ada(next_tokens=214748647).run())
    with pytest.raises(RuntimeError, match=r"next_tokens is 0.*set causal"):
        mie_ops.ada_block_sparse_attention(**ada(next_tokens=0).arguments)
    for call in (ada(causal=True, next_tokens=0), ada(causal=True, next_tokens=5)):
        call.check([mie_ops.ada_block_sparse_attention(**call.arguments)])


def test_ada_takes_one_length_for_all_and_a_wider_mask():
    call = ada([(20, 50)] * 3)
    wider = torch.nn.functional.pad(call.sparse_mask, (0, 27))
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
        (ada, {"pre_tokens": 19}, ["pre_tokens is 19", "at least 20", "no band mask"]),
        (ada, {"pre_tokens": 19, "causal": True}, ["pre_tokens is 19"]),
        (ada, {"next_tokens": 101}, ["next_tokens is 101", "at least 102", "no band mask"]),
        (ada, {"next_tokens": -1, "causal": True}, ["next_tokens is -1"]),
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
