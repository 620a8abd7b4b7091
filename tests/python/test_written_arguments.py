"""What holds for every argument that an operator writes."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import mie_ops
from references.caches import E4M3, ROW_BYTES, views
from support.caches import cache_write, compressor, empty_cache
from support.call import assert_same_bits, ints, noting
from support.compiled import Compiled
from support.forms import over
from support.mindie import mla_process, top_k_top_p
from support.packing import randn
from test_inputs import ARRANGEMENTS

store = mie_ops.norm_rope_cache
SLOTS = torch.tensor([4, -1, 0])
every_writer = over(
    {
        "quantised": lambda: cache_write(stored=E4M3, tiles=2, apart=8, heads=2),
        "plain": lambda: cache_write(page=0),
        "compressor": compressor,
        "mla_process": mla_process,
        "top_k_top_p": top_k_top_p,
    }
)


def stored(rows, cache):
    expected = cache.detach().clone()
    expected[0, [4, 0]] = rows.detach()[[0, 2]]
    return expected


@every_writer
@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_any_strides_and_only_the_addressed_elements_change(form, arrange):
    tidy, call = form().check(), form().map(arrange)
    memory = {name: x.untyped_storage().clone() for name, x in call.written.items()}
    result = call.op(**call.arguments)
    assert_same_bits(call.results(result), tidy)
    for name, x in call.written.items():
        with noting(name):
            before = torch.empty(0, dtype=x.dtype).set_(memory[name], x.storage_offset(), x.shape, x.stride())
            x.copy_(before)
            assert torch.equal(
                *(torch.empty(0, dtype=torch.uint8).set_(s) for s in (x.untyped_storage(), memory[name]))
            )


def test_destinations_may_interleave():
    rows, memory = randn(3, 1, 8), torch.zeros(1, 5, 1, 8)
    store(rows, memory[..., ::2], SLOTS, cache_rope=memory[..., 1::2])
    assert torch.equal(torch.cat([memory[..., ::2], memory[..., 1::2]], -1), stored(rows, torch.zeros_like(memory)))


@pytest.mark.parametrize("name", ROW_BYTES)
@pytest.mark.parametrize(("tokens", "pages", "padding"), [(21, None, 0), (21, None, 12), (1, 1, 0)])
def test_destinations_may_be_the_parts_of_any_format(name, tokens, pages, padding):
    call = cache_write(tokens, name=name, stored=E4M3, padding=padding)
    call = call.but(cache=call.cache[:pages], slot_mapping=call.slot_mapping % (5 if pages else 35))
    expected = call.check()
    parts = dict(zip(("cache", "cache_scale", "cache_rope"), views(call.cache, name), strict=True))
    store(**call.arguments | parts | {"cache_format": ""})
    assert_same_bits(call.results(None), expected)


def test_a_copy_on_write_twin_keeps_its_values():
    twin = torch.zeros(1, 5, 1, 4)
    store(torch.ones(3, 1, 4), cache := twin._lazy_clone(), SLOTS)
    assert cache.any() and not twin.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: dict(cache=x[:, :1].expand(1, 5, 1, 4)),
            r"cache has strides \[.*\], but is written and must not overlap",
        ),
        (lambda x: dict(cache=x.as_strided((1, 5, 1, 4), (1, 3, 1, 1))), "cache has strides"),
        (lambda x: dict(x=x[0, 4:7]), "cache overlaps x, but is written and must have memory of its own"),
        (lambda x: dict(cache=x[:, ::2], x=x[0, 1:7:2]), "cache overlaps x"),
        (lambda x: dict(cache=x[:, :5, :, :2], cache_rope=x[:, :5, :, :2]), "cache_rope overlaps cache"),
        (lambda x: dict(cache=x[:, :5, :, :3], cache_rope=x[:, :5, :, 2:3]), "cache_rope overlaps cache"),
        (lambda x: dict(cache=x[:, 1:6, :, :2], cache_rope=x[:, :5, :, :2]), "cache_rope overlaps cache"),
        (lambda x: dict(cache=x[:, ::2, :, :2], cache_rope=x[:, 5:, :, 1:3]), "cache_rope overlaps cache"),
        (lambda x: dict(cache=x.view(E4M3)[:, :5, :, 3:7], cache_scale=x[:, :5, :, :1]), "cache_scale overlaps cache"),
        (lambda x: dict(cache=x[:, :5].to("meta")), "cache is on device meta, but must be on cpu like x"),
        (lambda x: dict(slot_mapping=torch.tensor([0, 1, 5])), r"slot_mapping\[2\] is 5"),
        (lambda x: dict(rotary_mode="half\0!"), r"rotary_mode is 'half\?!'"),
    ],
)
def test_a_refused_call_writes_nothing(change, message):
    memory = torch.zeros(1, 10, 1, 4)
    with pytest.raises(RuntimeError, match=f"norm_rope_cache: {message}"):
        store(**dict(x=torch.ones(3, 1, 4), cache=memory[:, :5], slot_mapping=SLOTS) | change(memory))
    assert not memory.any() and memory._version == 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["cache", "cache_rope"])
def test_a_stale_backward_raises(name, mode):
    weight, memory = torch.ones(4, requires_grad=True), {key: torch.ones(1, 6, 1, 4) for key in ("cache", "cache_rope")}
    loss = (memory[name] * weight).sum()
    with mode():
        store(torch.zeros(3, 1, 8), memory["cache"][:, 1:], SLOTS, cache_rope=memory["cache_rope"][:, 1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_written():
    with torch.inference_mode():
        rows, cache = randn(3, 1, 4), torch.zeros(1, 5, 1, 4)
        store(rows, cache, SLOTS)
    assert torch.equal(cache, stored(rows, torch.zeros_like(cache)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_through_a_write_is_an_error_and_not_zero(compiled):
    def loss(rows, memory):
        store(rows, memory[:, 1:], SLOTS)
        return memory.sum() + rows.sum()

    rows, memory = randn(3, 1, 4).requires_grad_(), torch.zeros(1, 6, 1, 4)
    result = (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)(rows, memory)
    assert torch.equal(memory[:, 1:], stored(rows, torch.zeros(1, 5, 1, 4)))
    with pytest.raises(RuntimeError, match=r"norm_rope_cache: .*no gradient"):
        result.backward()


@pytest.mark.parametrize("source", ["x", "gamma", "cos"])
@pytest.mark.parametrize(
    "options",
    [dict(name="mla_fp8"), dict(name="npu_mla", stored=torch.int8), dict(stored=torch.int8, scale_dtype=torch.uint8)],
    ids=str,
)
def test_a_cache_of_integers_refuses_rows_that_require_grad(options, source):
    call = cache_write(**options)
    tracked = call.but(**{source: call.tensors[source].clone().requires_grad_()})
    tracked.refused(f"{source} requires grad", "detach it", "no_grad")
    with torch.no_grad():
        call.check(tracked.run())


def test_a_packed_cache_refuses_a_gradient_compiled_under_torch_func_and_as_floats():
    def loss(rows, cache):
        store(rows, cache, SLOTS, cache_format="v41_fp8", round_scale=True)
        query = torch.ones(1, 1, 2, 512)
        return mie_ops.sparse_flash_mla(query, ori_kv=cache[:, :1], kv_format="v41_fp8")[0].sum() + rows.sum()

    rows, cache = randn(3, 1, 512).requires_grad_(), empty_cache("v41_fp8", 1, 5)
    for run in (torch.compile(loss, fullgraph=True, backend="aot_eager"), torch.func.grad(loss)):
        with pytest.raises(RuntimeError, match="x requires grad"):
            run(rows, cache)
    with pytest.raises(RuntimeError, match="no gradient"):
        loss(rows, cache.view(E4M3)).backward()


def test_a_gradient_through_a_writers_output_is_an_error_too():
    call = compressor()
    with pytest.raises(RuntimeError, match=r"compressor: .*no gradient"):
        mie_ops.compressor(**call.but(x=call.x.requires_grad_()).arguments).sum().backward()


def test_a_leaf_that_requires_grad_is_written_only_without_gradients():
    rows, cache = torch.ones(3, 1, 4), torch.zeros(1, 5, 1, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        store(rows, cache, SLOTS)
    assert not cache.any()
    with torch.no_grad():
        store(rows, cache, SLOTS)
    assert cache.any()


@pytest.mark.parametrize("call", [cache_write(stored=torch.int8, apart=8), compressor(), compressor(layout="BSND")])
def test_opcheck_and_fakes(call):
    call = call.without_nan()
    torch.library.opcheck(call.op, *call.positional())
    with FakeTensorMode() as mode:
        shapes = [x.shape for x in call.map(mode.from_tensor).run()]
    assert shapes == [x.shape for x in call.run()]


def test_one_graph_compresses_every_length():
    compiled = Compiled(torch.ops.mie_ops.compressor)
    for lengths in ([(19, 45), (29, 70), (21, 50)], [(41, 130), (18, 37), (50, 141), (7, 7)]):
        call = compressor(lengths)
        expected = call.run()
        assert_same_bits(call.results(compiled(call)), expected)
    assert compiled.graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 64])
def test_a_compiled_write_and_read_keep_the_caches_address(padding):
    def write_and_read(rows, cache, slots, query, table, lengths):
        store(rows, cache, slots, cache_format="mla_fp8")
        return mie_ops.npu_sparse_flash_attention(
            query[..., :512], cache, None, slots[None, None, None], 0.1, query_rope=query[..., 512:], block_table=table,
            actual_seq_lengths_kv=lengths, layout_kv="PA_BSND", kv_format="mla_fp8",
        )[0]  # fmt: skip

    torch.compiler.reset()
    compiled = torch.compile(write_and_read, fullgraph=True, dynamic=True)
    for at, pages in enumerate((50, 60)):
        cache, eager = (empty_cache("mla_fp8", pages, 16, padding=padding) for _ in range(2))
        rows, rest = randn(3, 1, 576), (torch.tensor([4, 2, 0]), randn(1, 1, 4, 576), ints([0]), ints(5))
        address, version = cache.data_ptr(), cache._version
        if at == 0:
            _, [code] = run_and_get_code(compiled, rows, cache, *rest)
            assert not re.search(r"empty_strided_cpu.*uint8", code)
        with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile(profile_memory=True) as profile:
            out = compiled(rows, cache, *rest)
        assert max(event.cpu_memory_usage for event in profile.events()) < cache.numel() / 10
        assert torch.equal(out, write_and_read(rows, eager, *rest)) and torch.equal(cache, eager)
        assert cache.data_ptr() == address and cache._version > version


# Of `[layers, pages, 4, 1, 8]`.
VIEWS = [
    lambda x: x[1],
    lambda x: x[-1],
    lambda x: x.unbind()[2],
    lambda x: x[1, 2:],
    lambda x: x.flatten(0, 1)[x.shape[1] :],
    lambda x: x.chunk(2, 1)[1][1],
    lambda x: x.transpose(0, 1)[2],
]


def write_views(rows, slots, caches, layers, offset, states, compressing):
    for view, cache in zip(VIEWS, caches, strict=True):
        store(rows, view(cache), slots)
    store(rows, offset[1], slots)
    for layer in (1, 2):
        store(rows, layers[layer, ..., :6], slots, cache_rope=layers[layer, ..., 6:])
    return mie_ops.compressor(**compressing, state_cache=states[1])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiled_write_to_a_view_lands_in_it(mode, backend):
    """One argument is a view already, and starts elsewhere in each call."""

    def run(function, pages, start):
        *caches, layers, memory = (torch.zeros(5, pages, 4, 1, 8) for _ in range(len(VIEWS) + 2))
        compressing = compressor([(pages, 0), (5, 0)]).without_nan().arguments
        states = compressing.pop("state_cache").repeat(3, 1, 1, 1)
        out = function(randn(3, 1, 8), SLOTS, caches, layers, memory[start : start + 3], states, compressing)
        return out, *caches, layers, memory, states

    torch.compiler.reset()
    compiled = torch.compile(write_views, fullgraph=True, dynamic=True, backend=backend)
    for sizes in ((7, 0), (7, 2), (13, 1)):
        with mode(), noting(sizes):
            assert_same_bits(run(compiled, *sizes), run(write_views, *sizes))


@pytest.mark.slow
def test_an_exported_write_to_a_view_lands_in_it():
    class Writer(torch.nn.Module):
        def forward(self, rows, layers):
            store(rows, layers[1], SLOTS)

    rows, shapes = randn(3, 1, 4), (None, {1: torch.export.Dim("pages")})
    program = torch.export.export(Writer(), (rows, torch.zeros(3, 2, 5, 1, 4)), dynamic_shapes=shapes)
    memory = torch.zeros(5, 7, 5, 1, 4)
    program.run_decompositions().module()(rows, memory[2:])
    assert torch.equal(memory[3], stored(rows, memory[0])) and not memory[[0, 1, 2, 4]].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "reason"),
    [(lambda x, _: x[1:], "slices a tensor which is a view"), (lambda x, at: x.narrow(0, at.item(), 2), "contents")],
    ids=["a slice of a view", "a start from data"],
)
def test_a_view_that_inductor_would_misplace_is_refused(view, reason):
    def write(rows, cache, at):
        store(rows, view(cache, at), SLOTS)

    torch.compiler.reset()
    rows, memory = randn(3, 1, 4), torch.zeros(6, 5, 1, 4)
    with pytest.raises(RuntimeError, match=f"norm_rope_cache: cache is a view .*{reason}"):
        torch.compile(write, fullgraph=True)(rows, memory[2:], torch.tensor(1))
    assert not memory.any()
    torch.compile(write, fullgraph=True, backend="aot_eager")(rows, memory[2:], torch.tensor(1))
    assert torch.equal(memory[3:], stored(rows, torch.zeros(3, 5, 1, 4))) and not memory[:3].any()
