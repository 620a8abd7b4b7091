"""What holds for every argument that an operator writes."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import mie_ops
from references.caches import E4M3
from support.caches import cache_write, compressor, empty_cache
from support.call import assert_same_bits, ints, noting
from support.compiled import Compiled
from support.forms import over
from support.packing import randn
from test_inputs import ARRANGEMENTS

store = mie_ops.norm_rope_cache
SLOTS = torch.tensor([4, -1, 0])
every_writer = over(
    {
        "quantised": lambda: cache_write(stored=E4M3, tiles=2, apart=8, heads=2),
        "plain": lambda: cache_write(page=0),
        "compressor": compressor,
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
            assert bytes(x.untyped_storage().tolist()) == bytes(memory[name].tolist())


def test_destinations_may_interleave():
    rows, memory = randn(3, 1, 8), torch.zeros(1, 5, 1, 8)
    store(rows, memory[..., ::2], SLOTS, cache_rope=memory[..., 1::2])
    assert torch.equal(torch.cat([memory[..., ::2], memory[..., 1::2]], -1), stored(rows, torch.zeros_like(memory)))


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
