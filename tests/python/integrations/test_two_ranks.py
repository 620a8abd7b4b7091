"""DTensors on two gloo ranks give the bits of one process. Both are started once, and run each test's function."""

from itertools import product

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from references import REFERENCES
from support.forms import WEIGHT_PRODUCTS
from support.mindie import mla_process, top_k_top_p
from support.ranks import shard, two_ranks
from support.weights import hyper_connection

ops = torch.ops.mie_ops
EXACT = dict(rtol=0, atol=0)


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    yield from two_ranks(tmp_path_factory.mktemp("gloo"))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def indexer(key_heads=2, **changes):
    tensors = dict(query=torch.randn(3, 9, 4, 8), key=torch.randn(3, 20, key_heads, 8), weights=torch.randn(3, 9, 4))
    return tensors | dict(actual_seq_lengths_key=ints(20, 11, 3), layout_key="BSND") | changes


def paged_indexer(**changes):
    pages = dict(key=torch.randn(12, 5, 2, 8), block_table=torch.randperm(12).view(3, 4), layout_key="PA_BSND")
    return indexer(**pages, **changes)


def indexer_grad():
    arguments = indexer()
    del arguments["layout_key"]
    indices, values = ops.lightning_indexer(**arguments, sparse_count=4)
    return arguments | dict(dy=torch.randn_like(values), sparse_indices=indices)


def window(**more):
    cache = dict(ori_block_table=torch.randperm(6).view(2, 3), ori_kv=torch.randn(6, 4, 1, 8), seqused_kv=ints(12, 7))
    return dict(q=torch.randn(5, 3, 8), sinks=torch.randn(3), win_size=5, cu_seqlens_q=ints(0, 2, 5), **cache, **more)


def sparse_flash(key_heads, lists):
    keys = {name: torch.randn(3, 20, key_heads, 8) for name in ("key", "value", "key_rope")}
    queries = dict(query=torch.randn(3, 5, 4, 8), query_rope=torch.randn(3, 5, 4, 8), sinks=torch.randn(4))
    rest = dict(sparse_indices=torch.randint(9, (3, 5, lists, 4)), actual_seq_lengths_kv=ints(20, 9, 12))
    return queries | keys | rest | dict(scale_value=0.3, return_softmax_lse=True)


def qkv(heads=4, key_heads=2, batch=3, layout="BNSD"):
    def one(count):
        x = torch.randn(batch, count, 24, 8)
        return {"BNSD": x, "BSND": x.transpose(1, 2), "BSH": x.transpose(1, 2).flatten(2)}[layout]

    return dict(query=one(heads), key=one(key_heads), value=one(key_heads))


def laser(heads=4, key_heads=2):
    masks = dict(atten_mask=torch.rand(3, 1, 24, 24) > 0.8, alibi_mask=torch.randn(heads, 1, 24))
    return qkv(heads, key_heads) | masks | dict(head_num=heads)


def rain():
    tables = dict(select_idx=torch.rand(6, 4, 3).argsort(), select_num_idx=torch.randint(1, 4, (6, 4)))
    layouts = dict(q_input_layout="BNSD", kv_input_layout="BNSD", actual_seq_kvlen=[24, 19])
    return qkv(batch=2) | tables | layouts | dict(blockshape=[8, 8], head_num=2)


def estimate(layout="BNSD", key_heads=2):
    arguments = qkv(key_heads=key_heads, layout=layout)
    del arguments["value"]
    sizes = dict(input_layout=layout, sparse_size=4, num_heads=4, num_key_value_heads=key_heads, causal=False)
    return arguments | sizes | dict(stride=2, threshold=0.6, actual_seq_lengths=[24, 9, 17], actual_seq_lengths_kv=[22])


def ada(layout="BNSD", key_heads=2):
    arguments = estimate(layout, key_heads)
    mask, counts = ops.sparse_block_estimate(**arguments)
    del arguments["stride"], arguments["threshold"]
    return arguments | dict(value=torch.randn_like(arguments["key"]), sparse_mask=mask, sparse_count_table=counts)


def block_sparse():
    lengths = dict(actual_seq_lengths=[24, 9, 17], actual_seq_lengths_kv=[13, 24, 8], num_key_value_heads=2)
    return qkv() | lengths | dict(block_sparse_mask=torch.rand(3, 4, 3, 3) > 0.4, block_shape=[8, 8])


def adaln(*modulation, batch=3):
    shape = (*modulation, 16)
    return dict(x=torch.randn(batch, 5, 16), scale=torch.randn(shape), shift=torch.randn(shape), weight=torch.randn(16))


def hstu(key_heads=2, bias_heads=4):
    tensors = dict(q=torch.randn(11, 4, 8), k=torch.randn(11, key_heads, 8), v=torch.randn(11, key_heads, 6))
    lengths = dict(seq_offset_q=ints(0, 7, 11), seq_offset_k=ints(0, 7, 11), max_seqlen_q=7, max_seqlen_k=7)
    return tensors | lengths | dict(rab=torch.randn(2, bias_heads, 7, 7), causal=True)


def layernorm():
    return dict(input=torch.randn(3, 5, 2, 8), normalized_shape=[2, 8], bias=torch.randn(2, 8))


def sparse_mla():
    caches = dict(
        ori_kv=torch.randn(3, 20, 1, 8), cmp_kv=torch.randn(3, 5, 1, 8).to(torch.int8), cmp_scale=torch.rand(3, 5, 1)
    )
    rest = dict(
        cmp_sparse_indices=torch.randint(5, (3, 5, 1, 2)), seqused_ori_kv=ints(20, 9, 12), return_softmax_lse=True
    )
    return dict(q=torch.randn(3, 5, 4, 8), sinks=torch.randn(4), **caches, **rest)


def with_scales(arguments, *names):
    return (
        arguments
        | {name: (arguments[name] * 9).to(torch.int8) for name in names}
        | {f"{name}_dequant_scale": torch.rand(arguments[name].shape[:-1]) for name in names}
    )


def rows(**shapes):
    return {name: torch.randn(shape) for name, shape in dict(self=(3, 5, 4, 8), **shapes).items()}


def after(name, forward, results, dropped=()):
    """A forward's arguments and results. The first name is that of its output's gradient."""
    outputs = getattr(ops, name)(**forward)
    saved = dict(zip(results, (torch.randn_like(outputs[0]), *outputs), strict=True))
    saved["d_lse"] = torch.randn_like(outputs[-1])
    return {key: x for key, x in (forward | saved).items() if key not in ("return_softmax_lse", *dropped)}


def sparse_flash_grad(key_heads):
    results, forward = ("d_out", "out", "softmax_max", "softmax_sum"), sparse_flash(key_heads, 1)
    arguments = after("npu_sparse_flash_attention", forward, results, ["actual_seq_lengths_kv"])
    return arguments | dict(sparse_block_size=1, actual_seq_kvlen=forward["actual_seq_lengths_kv"])


def sparse_mla_grad():
    forward = sparse_mla() | dict(cmp_kv=torch.randn(3, 5, 1, 8), cmp_scale=None, sinks=None, softmax_scale=0.3)
    return after("sparse_flash_mla", forward, ("dout", "attn_out", "softmax_lse"), ["cmp_scale"])


def block_sparse_backward():
    forward = block_sparse() | dict(q_input_layout="BNSD", kv_input_layout="BNSD", scale_value=0.3)
    return after("block_sparse_attention", forward, ("d_out", "attention_out", "softmax_lse"))


def attention(key_heads=2, **changes):
    return qkv(4, key_heads) | dict(attn_mask=torch.rand(3, 1, 24, 24) > 0.2) | changes


def attention_backward(**changes):
    arguments = after("attention", attention(unrounded=True, **changes), ("d_out", "out", "statistics"), ["unrounded"])
    return arguments | dict(d_lse=arguments["d_lse"][..., 0])


def one_set_of_keys():
    return dict(key=torch.randn(1, 2, 24, 8), value=torch.randn(1, 2, 24, 8), attn_mask=torch.randn(4, 1, 24))


def kl_loss(*names, **rest):
    given = sparse_flash_grad(1)
    index = dict(query_index=given["query_rope"], key_index=given["key_rope"], weights=torch.randn(3, 5, 4))
    return (
        {name: given[name] for name in ("query", "key", "softmax_max", "softmax_sum", "scale_value", *names)}
        | index
        | rest
    )


# An operator, its arguments, and for each axis of the first one that stays sharded, the first output's axis.
CASES = {
    "indexer": ("lightning_indexer", lambda: indexer(sparse_count=4), {0: 0, 2: 2}),
    "indexer-one-key-head": ("lightning_indexer", lambda: indexer(1, sparse_count=4, return_value=False), {0: 0}),
    "indexer-paged": ("npu_lightning_indexer", lambda: paged_indexer(selected_count=4), {0: 0, 2: 2}),
    "indexer-grad": ("lightning_indexer_grad", indexer_grad, {0: 0, 2: 2}),
    "window": ("sliding_window_attention", lambda: window(mask=None), {1: 1}),
    "sparse-window": (
        "sparse_window_attention",
        lambda: window(cmp_block_table=ints([0], [1]), cmp_kv=torch.randn(2, 3, 1, 8), cmp_ratio=4),
        {1: 1},
    ),
    "sparse-flash": ("npu_sparse_flash_attention", lambda: sparse_flash(1, 1), {0: 0, 2: 2}),
    "sparse-flash-shared-list": ("npu_sparse_flash_attention", lambda: sparse_flash(2, 1), {0: 0, 2: 2}),
    "sparse-flash-own-lists": ("npu_sparse_flash_attention", lambda: sparse_flash(2, 2), {0: 0, 2: 2}),
    "indexer-int8": ("lightning_indexer", lambda: with_scales(indexer(sparse_count=4), "query", "key"), {0: 0, 2: 2}),
    "sparse-flash-int8": (
        "npu_sparse_flash_attention",
        lambda: with_scales(sparse_flash(2, 2), "key", "value"),
        {0: 0, 2: 2},
    ),
    "sparse-mla": ("sparse_flash_mla", sparse_mla, {0: 0, 2: 2}),
    "sparse-mla-floats": (
        "sparse_flash_mla",
        lambda: sparse_mla() | dict(cmp_kv=torch.randn(3, 5, 1, 8), cmp_scale=None),
        {0: 0, 2: 2},
    ),
    "rms-norm": ("npu_rms_norm", lambda: rows(gamma=(4, 8)), {0: 0, 1: 1}),
    "rotary": ("npu_rotary_mul", lambda: rows(r1=(5, 1, 8), r2=(3, 1, 4, 8)), {0: 0, 1: 1, 2: 2}),
    "attention": ("attention", attention, {0: 0, 1: 1}),
    "attention-one-set-of-keys": ("attention", lambda: attention(**one_set_of_keys()), {0: 0, 1: 1}),
    "attention-backward": ("attention_backward", attention_backward, {0: 0, 1: 1}),
    "attention-backward-one-set": ("attention_backward", lambda: attention_backward(**one_set_of_keys()), {0: 0, 1: 1}),
    "laser": ("la", laser, {0: 0, 1: 1}),
    "laser-odd-heads": ("la", lambda: laser(3, 3), {0: 0, 1: 1}),
    "laser-groups-that-do-not-divide": ("la", lambda: laser(6, 3), {0: 0}),
    "laser-dropout": (
        "la",
        lambda: laser() | dict(drop_mask=torch.randint(256, (864,), dtype=torch.uint8), keep_prob=0.5),
        {},
    ),
    "laser-preprocess": (
        "la_preprocess",
        lambda: {name: x.half() for name, x in qkv(layout="BSND").items()} | dict(align_len=16),
        {0: 0, 2: 1},
    ),
    "rain": ("rainfusionattention", rain, {0: 0, 1: 1}),
    "estimate": ("sparse_block_estimate", estimate, {0: 0, 1: 1}),
    "estimate-bsh": ("sparse_block_estimate", lambda: estimate("BSH", 1), {0: 0, 2: 1}),
    "ada": ("ada_block_sparse_attention", ada, {0: 0, 1: 1}),
    "ada-bsnd": ("ada_block_sparse_attention", lambda: ada("BSND"), {0: 0, 2: 2}),
    "ada-lower-case": ("ada_block_sparse_attention", lambda: ada() | dict(input_layout="bnsd"), {0: 0, 1: 1}),
    "ada-bsh": ("ada_block_sparse_attention", lambda: ada("BSH"), {0: 0, 2: 2}),
    "block-sparse": ("block_sparse_attention", block_sparse, {0: 0, 1: 1}),
    "adaln": ("adaln", lambda: adaln(3), {0: 0, 1: 1}),
    "adaln-broadcast": ("adaln", lambda: adaln(1, 1), {0: 0, 1: 1}),
    "adaln-one-row": ("adaln", adaln, {0: 0, 1: 1}),
    "adaln-one-item": ("adaln", lambda: adaln(1, batch=1), {1: 1}),
    "adaln-per-token": ("adaln_v2", lambda: adaln(3, 5), {0: 0, 1: 1}),
    "hyper-connection": ("hyper_connection", lambda: hyper_connection().arguments, {0: 0}),
    "layernorm": ("layernorm", layernorm, {0: 0, 1: 1}),
    "hstu": ("hstu_attention", hstu, {1: 1}),
    "hstu-shared": ("hstu_attention", lambda: hstu(1, 1), {1: 1}),
    "hstu-backward": ("hstu_attention_backward", lambda: dict(grad=torch.randn(11, 4, 6), **hstu()), {1: 1}),
    "hstu-backward-shared": ("hstu_attention_backward", lambda: dict(grad=torch.randn(11, 4, 6), **hstu(2, 1)), {}),
    "sparse-flash-grad": ("npu_sparse_flash_attention_grad", lambda: sparse_flash_grad(2), {0: 0, 2: 2}),
    "sparse-flash-grad-one-key-head": ("npu_sparse_flash_attention_grad", lambda: sparse_flash_grad(1), {0: 0}),
    "sparse-mla-grad": ("sparse_flash_mla_grad", sparse_mla_grad, {0: 0}),
    "block-sparse-backward": ("npu_block_sparse_attention_backward", block_sparse_backward, {0: 0, 1: 1}),
    "sparse-loss": ("npu_sparse_lightning_indexer_grad_kl_loss", lambda: kl_loss("sparse_indices"), {}),
    "dense-loss": (
        "npu_dense_lightning_indexer_grad_kl_loss",
        lambda: kl_loss(softmax_max_index=None, softmax_sum_index=None),
        {},
    ),
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def in_halves_of_heads(op, arguments):
    """The number of heads that share a key head chooses the kernel, so it can change the last bits."""
    halves = zip(arguments["q"].chunk(2, 1), arguments["sinks"].chunk(2), strict=True)
    return (torch.cat([op(**arguments | dict(q=q, sinks=sinks)) for q, sinks in halves], 1),)


def check_sharded(mesh, case):
    name, make, kept = CASES[case]
    op, arguments = getattr(ops, name), make()
    expected, first = as_tuple(op(**arguments)), op.default._schema.arguments[0].name
    by_heads = in_halves_of_heads(op, arguments) if "window" in case else expected
    assert_close(by_heads, expected, rtol=0, atol=1e-6)

    def check(outputs):
        reference = by_heads if outputs[0].placements == (Shard(1),) else expected
        assert_close([output.full_tensor() for output in outputs], list(reference), **EXACT)

    for axis in range(arguments[first].ndim):
        sharded = {first: shard(arguments[first], mesh, Shard(axis))}
        with CommDebugMode() as traffic:
            outputs = as_tuple(op(**arguments | sharded))
        assert outputs[0].placements == (Shard(kept[axis]) if axis in kept else Replicate(),), axis
        assert (traffic.get_total_counts() == 0) == (axis in kept), axis
        check(outputs)

        # Every tensor sharded, whether that suits the operator or not.
        tensors = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        sharded = {key: shard(x, mesh, Shard(axis % x.ndim)) for key, x in tensors.items()}
        check(as_tuple(op(**arguments | sharded)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_dtensors_give_the_same_bits_and_stay_sharded_where_separable(on_both_ranks, case):
    on_both_ranks(check_sharded, case)


def test_every_operator_has_a_case():
    """test_sharded_weights.py has the weight products."""
    writers = "norm_rope_cache", "compressor", "npu_mla_process", "apply_top_k_top_p_custom"
    assert {name for name, _, _ in CASES.values()} | {*writers, *WEIGHT_PRODUCTS} == set(REFERENCES)


def check_writes(mesh):
    x, slots, cache = torch.randn(3, 4, 8), ints(5, -1, 0), torch.zeros(2, 4, 4, 8)
    for placement in (Replicate(), Shard(2)):
        spread = shard(cache.clone(), mesh, placement)
        ops.norm_rope_cache(shard(x, mesh, Shard(0)), spread, slots, hadamard=True)
        ops.norm_rope_cache(x, expected := cache.clone(), slots, hadamard=True)
        assert_close(spread.full_tensor(), expected, **EXACT)
    ops.norm_rope_cache(shard(x, mesh, Shard(1)), plain := cache.clone(), slots, hadamard=True)
    assert_close(plain, expected, **EXACT)
    with pytest.raises(RuntimeError, match=r"norm_rope_cache: cache is placed as .*, but is written"):
        ops.norm_rope_cache(x, shard(cache, mesh, Shard(0)), slots)

    x, state, rest = torch.randn(2, 6, 16), torch.zeros(3, 8, 16), (torch.randn(2, 8), 2)
    table, spread = ints([1], [2]), shard(state.clone(), mesh, Replicate())
    out = ops.compressor(shard(x, mesh, Shard(0)), None, None, spread, *rest, state_block_table=table)
    assert_close(out.full_tensor(), ops.compressor(x, None, None, state, *rest, state_block_table=table), **EXACT)
    assert_close(spread.to_local(), state, **EXACT)

    for call, names, placement in (
        (top_k_top_p(), ("logits", "out"), Shard(0)),
        (mla_process(), ("input", "kv_cache", "kv_cache_rope"), Replicate()),
    ):
        sharded = call.but(**{name: shard(call.tensors[name].clone(), mesh, placement) for name in names})
        results = sharded.results(call.op(**sharded.arguments))
        assert_close(tuple(x.full_tensor() for x in results), call.run(), **EXACT)


@pytest.mark.slow
def test_writes_reach_each_ranks_own_cache(on_both_ranks):
    on_both_ranks(check_writes)


def check_gradients(mesh):
    calls = (
        (lambda **a: ops.lightning_indexer(**a, sparse_count=2)[1], indexer(), ("query", "key", "weights"), 0),
        (ops.hstu_attention, hstu(), ("q", "k", "v", "rab"), 1),
    )
    for op, arguments, names, axis in calls:
        spread = {name: shard(arguments[name], mesh, Shard(axis)).requires_grad_() for name in names}
        output = op(**arguments | {name: arguments[name].requires_grad_() for name in names})
        grad = torch.randn_like(output)
        output.backward(grad)
        op(**arguments | spread).backward(shard(grad, mesh, Shard(axis)))
        for name in names:
            assert spread[name].grad.placements == (Shard(axis),)
            assert_close(spread[name].grad.full_tensor(), arguments[name].grad, **EXACT)
    with pytest.raises(RuntimeError, match="rab is a plain tensor"):
        op(**arguments | spread | dict(rab=arguments["rab"])).sum().backward()

    mask = torch.rand_like(arguments["rab"], requires_grad=True)
    [expected] = torch.autograd.grad(op(**arguments, mask=mask), mask, grad)
    for given in (mask, shard(mask.detach(), mesh, Shard(1)).requires_grad_()):
        [ours] = torch.autograd.grad(op(**arguments | spread, mask=given), given, shard(grad, mesh, Shard(1)))
        assert_close(ours if given is mask else ours.full_tensor(), expected, **EXACT)

    arguments = adaln(3)
    x, grad = arguments["x"].requires_grad_(), torch.randn(3, 5, 16)
    [expected] = torch.autograd.grad(ops.adaln(**arguments), x, grad)
    spread = {name: shard(tensor.detach(), mesh, Replicate()) for name, tensor in arguments.items()}
    x = shard(x.detach(), mesh, Shard(0)).requires_grad_()
    [ours] = torch.autograd.grad(ops.adaln(**spread | dict(x=x)), x, shard(grad, mesh, Shard(0)))
    assert_close(ours.full_tensor(), expected)

    arguments = laser()
    _, output = ops.la(**arguments | dict(query=shard(arguments["query"], mesh, Shard(0)).requires_grad_()))
    with pytest.raises(RuntimeError, match="la: a backward pass reached this operator"):
        output.sum().backward()


def check_every_gradient(mesh, case):
    """Through all results that have one, and through the last alone, which is `lse` if there is one."""
    name, make, kept = CASES[case]
    arguments = make()
    names = [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point() and "mask" not in key]

    def gradients(chosen, axis=None):
        inputs = {key: arguments[key].detach() for key in names}
        if axis is not None:
            inputs = {key: shard(x, mesh, Shard(axis) if key == names[0] else Replicate()) for key, x in inputs.items()}
        inputs = {key: x.requires_grad_() for key, x in inputs.items()}
        outputs = [x for x in as_tuple(getattr(ops, name)(**arguments | inputs)) if x.requires_grad][chosen]
        loss = sum(x.clamp(-9, 9).sin().sum() for x in outputs)
        found = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in found]

    for chosen, axis in product((slice(None), slice(-1, None)), kept or [0]):
        assert_close(gradients(chosen, axis), gradients(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "indexer", "sparse-flash", "sparse-flash-own-lists", "sparse-mla-floats", "attention",
        "attention-one-set-of-keys", "block-sparse", "hstu-shared", "sparse-loss", "dense-loss", "rms-norm", "rotary",
        "adaln", "adaln-per-token", "layernorm",
    ],
)  # fmt: skip
def test_every_gradient_works_on_dtensors(on_both_ranks, case):
    on_both_ranks(check_every_gradient, case)


def check_meshes_and_partial_sums(mesh):
    arguments = laser()
    expected = ops.la(**arguments)[1]
    halves = DTensor.from_local(arguments["query"] / 2, mesh, [Partial()])
    assert_close(ops.la(**arguments | dict(query=halves))[1].full_tensor(), expected, **EXACT)
    for shape in ((1, 2), (2, 1)):
        grid = init_device_mesh("cpu", shape)
        for placements in ((Shard(0), Shard(1)), (Shard(1), Shard(1))):
            query = shard(arguments["query"], grid, *placements)
            output = ops.la(**arguments | dict(query=query))[1]
            assert output.placements == placements
            assert_close(output.full_tensor(), expected, **EXACT)
    with pytest.raises(RuntimeError, match="different device meshes"):
        ops.la(**arguments | dict(query=query, key=shard(arguments["key"], mesh, Replicate())))


def check_bad_shapes(mesh):
    # Each rank's own part would be a valid call.
    query, key = shard(torch.randn(2, 2, 5, 8), mesh, Shard(0)), torch.randn(1, 2, 5, 8)
    with pytest.raises(RuntimeError, match="la: key"):
        ops.la(query, key, key)


def check_compiled(mesh):
    arguments = laser()
    compiled = torch.compile(lambda a: ops.la(**a)[1], fullgraph=True, backend="aot_eager")
    spread = {name: shard(arguments[name], mesh, Shard(axis)) for name, axis in (("query", 1), ("key", 2))}
    assert_close(compiled(arguments | spread).full_tensor(), ops.la(**arguments)[1], **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        check_gradients,
        check_meshes_and_partial_sums,
        check_bad_shapes,
        check_compiled,
    ],
)
def test_on_two_ranks(on_both_ranks, check):
    on_both_ranks(check)
