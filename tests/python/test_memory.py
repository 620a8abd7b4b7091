"""Scratch memory, as the growth of a new process's peak resident size beyond the inputs and outputs.

Head sizes are small to save time. The lengths are such that a score matrix, or a copy of a cache, would pass the bound
several times over.
"""

import re
import resource
import sys
from pathlib import Path

import pytest
import torch

import mie_ops
from support.call import Call, as_tuple, ints
from support.diffusion import layernorm
from support.process import in_new_process

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
MIB = 2**20


def noise(*shape):
    """Made in place, so that it leaves no peak behind."""
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1)


def status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def indexer(keys, heads, size):
    query, key, weights = noise(1, 512, heads, size), noise(1, keys, 1, size), noise(1, 512, heads)
    return Call("lightning_indexer", query=query, key=key, weights=weights)


def indexer_grad():
    picks = torch.empty(1, 4096, 1, 512, dtype=torch.int32).random_(131072)
    inputs = {"query": noise(1, 4096, 16, 16), "key": noise(1, 131072, 1, 16), "weights": noise(1, 4096, 16)}
    return Call("lightning_indexer_grad", **inputs, dy=noise(*picks.shape), sparse_indices=picks)


def long_cache():
    """A million rows of 512, as one page that the table repeats."""
    return noise(1, 128, 1, 512), torch.zeros(1, 8192, dtype=torch.int32), ints(2**20)


def window(name="sliding_window_attention", queries=256, heads=64, **rest):
    cache, table, length = long_cache()
    inputs = {"q": noise(queries, heads, 512), "sinks": torch.zeros(heads), "cu_seqlens_q": ints(0, queries)}
    return Call(name, **inputs, ori_kv=cache, ori_block_table=table, seqused_kv=length, win_size=128, **rest)


def sparse_window(queries, heads, picks):
    cache, table, _ = long_cache()
    indices = torch.randint(2**18, (queries, 1, picks), dtype=torch.int32) if picks else None
    compressed = {"cmp_kv": cache, "cmp_block_table": table, "cmp_ratio": 4, "cmp_sparse_indices": indices}
    return window("sparse_window_attention", queries, heads, **compressed)


def sparse_flash():
    cache, table, length = long_cache()
    return Call(
        "npu_sparse_flash_attention", query=noise(1, 32, 64, 512), key=cache, value=cache, scale_value=0.04,
        sparse_indices=torch.randint(2**20, (1, 32, 1, 2048)), block_table=table, actual_seq_lengths_kv=length,
        layout_kv="PA_BSND",
    )  # fmt: skip


def laser(queries, keys):
    return Call("la", query=noise(1, 1, queries, 16), key=(key := noise(1, 1, keys, 16)), value=key, head_num=1)


def attention():
    x, mask = noise(2, 1, 16384, 16), torch.arange(16384) % 5000 < torch.tensor([2000, 100])[:, None, None, None]
    return Call("attention", query=x, key=x, value=x, attn_mask=mask.expand(-1, 1, 16384, -1), is_causal=True)


def attention_backward():
    call = attention()
    out, statistics = call.but(unrounded=True).run()
    return Call("attention_backward", d_out=call.query, out=out, statistics=statistics, **call.arguments)


def fp8_flash():
    cache = torch.zeros(1, 128, 1, 656, dtype=torch.uint8).repeat(1024, 1, 1, 1)
    return sparse_flash().but(
        key=cache, value=cache, query_rope=noise(1, 32, 64, 64), block_table=torch.arange(8192)[None] % 1024,
        kv_format="mla_fp8",
    )  # fmt: skip


def int8_indexer():
    query, key = (noise(1, tokens, heads, 128).to(torch.int8) for tokens, heads in ((256, 64), (131072, 1)))
    scales = {"query_dequant_scale": noise(1, 256, 64), "key_dequant_scale": noise(1, 131072, 1)}
    return Call("lightning_indexer", query=query, key=key, weights=noise(1, 256, 64), **scales)


def block_sparse():
    x, mask = noise(1, 1, 75600, 16), torch.eye(591, dtype=torch.int8)[None, None]
    return Call("block_sparse_attention", query=x, key=x, value=x, block_sparse_mask=mask)


def estimate():
    x = noise(1, 1, 75600, 4)
    return Call("sparse_block_estimate", query=x, key=x, causal=False, threshold=0.5)


def hstu(backward):
    x, offsets = noise(8192, 1, 32), ints(0, 8192)
    lengths = {"seq_offset_q": offsets, "seq_offset_k": offsets, "max_seqlen_q": 8192, "max_seqlen_k": 8192}
    name, grad = ("hstu_attention_backward", {"grad": x}) if backward else ("hstu_attention", {})
    return Call(name, **grad, q=x, k=x, v=x, **lengths, causal=True, num_target=ints(256))


def adaln():
    scale, shift = noise(1, 8192, 2 * 1024).chunk(2, dim=-1)
    return Call("adaln", x=noise(8192, 1, 1024).transpose(0, 1), scale=scale, shift=shift)


def wide_layernorm():
    return Call("layernorm", input=noise(2, 128, 256, 256), normalized_shape=[128, 256, 256])


def short_indexer_grads():
    picks = torch.randint(16, (2048, 16, 1, 8), dtype=torch.int32)
    inputs = {"query": noise(2048, 16, 8, 128), "key": noise(2048, 16, 1, 128), "weights": noise(2048, 16, 8)}
    return Call("lightning_indexer_grad", **inputs, dy=noise(*picks.shape), sparse_indices=picks)


def dense_loss():
    x, statistics = noise(1, 16384, 1, 8), ("softmax_max", "softmax_sum", "softmax_max_index", "softmax_sum_index")
    inputs = {"query": x, "key": x, "query_index": x, "key_index": x, "weights": noise(1, 16384, 1), "scale_value": 1.0}
    return Call("npu_dense_lightning_indexer_grad_kl_loss", **inputs, **dict.fromkeys(statistics))


def fp8(*shape):
    """A weight and its scales. Every page is touched, so that reading it adds nothing."""
    scale = torch.ones(*shape[:-2], shape[-2] // 128, shape[-1] // 128)
    return torch.full(shape, 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn), scale


def fp8_linear(transposed):
    weight, scale = fp8(16384, 16384)
    return Call("linear", x=noise(24, 16384), weight=weight, scale=scale, transposed=transposed)


def experts(backward):
    """A row of 256 in f32 for each pick would take 256 MiB."""
    (gate_up, gate_up_scale), (down, down_scale), x = fp8(8, 512, 128), fp8(8, 128, 256), noise(32768, 128)
    routing = {"topk_ids": torch.arange(8).expand(32768, 8), "topk_weights": noise(32768, 8)}
    name, grad = ("experts_backward", {"grad": x}) if backward else ("experts", {})
    return Call(
        name, **grad, x=x, **routing, gate_up=gate_up, down=down, gate_up_scale=gate_up_scale, down_scale=down_scale
    )


# A call, and its bound in MiB on two threads.
WORKLOADS = {
    "indexer, 131072 keys": (lambda: indexer(131072, 4, 8), 64),
    "indexer, 64 heads of 128": (lambda: indexer(32768, 64, 128), 32),
    "indexer gradient": (indexer_grad, 64),
    "window": (lambda: window(mask=None), 12),
    "window and picks": (lambda: sparse_window(64, 64, 512), 12),
    "window and every compressed row": (lambda: sparse_window(1, 64, 0), 12),
    "sparse flash": (sparse_flash, 12),
    "sparse flash on FP8": (fp8_flash, 12),
    "indexer on int8": (int8_indexer, 32),
    "attention under a broadcast mask": (attention, 32),
    "its backward pass": (attention_backward, 32),
    "la, 75600 keys": (lambda: laser(1024, 75600), 32),
    "la, 75600 queries": (lambda: laser(75600, 1024), 32),
    "block-sparse": (block_sparse, 32),
    "estimate": (estimate, 32),
    "hstu": (lambda: hstu(False), 32),
    "hstu backward": (lambda: hstu(True), 32),
    "dense loss": (dense_loss, 96),
    "strided adaln": (adaln, 8),
    "wide layernorm": (wide_layernorm, 8),
    "linear on FP8": (lambda: fp8_linear(False), 48),
    "transposed linear on FP8": (lambda: fp8_linear(True), 48),
    "experts, 32768 tokens": (lambda: experts(False), 64),
    "experts backward": (lambda: experts(True), 64),
}


def peak_growth(run, threads=2):
    torch.set_num_threads(threads)
    before = status("VmRSS")
    outputs = as_tuple(run())
    return (status("VmHWM") - before - sum(output.nbytes for output in outputs)) / MIB


def scratch_of(workload):
    call = WORKLOADS[workload][0]()
    return peak_growth(lambda: call.op(**call.arguments))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_scratch_is_bounded(workload):
    assert in_new_process(scratch_of, workload) < WORKLOADS[workload][1]


def scratch_of_short_indexer_grads(threads):
    call = short_indexer_grads()
    return peak_growth(lambda: call.op(**call.arguments), threads)


def test_the_indexer_gradients_sums_are_not_kept_per_thread():
    one, many = (in_new_process(scratch_of_short_indexer_grads, threads) for threads in (1, 32))
    assert many < one + 32


def scratch_of_a_backward_with_a_frozen_bias():
    x, offsets = noise(16 * 64, 4, 32).requires_grad_(), torch.arange(17) * 64
    out = mie_ops.hstu_attention(x, x, x, offsets, offsets, 2048, 2048, rab=noise(2048, 2048).expand(16, 4, -1, -1))
    return peak_growth(lambda: torch.autograd.grad(out.sum(), x))


def test_a_frozen_bias_gets_no_gradient():
    assert in_new_process(scratch_of_a_backward_with_a_frozen_bias) < 64


def scratch_of_training_under_a_bool_mask():
    x, mask = noise(1, 1, 8192, 8).requires_grad_(), torch.ones(8192, 8192, dtype=torch.bool).tril_()
    return peak_growth(lambda: torch.autograd.grad(mie_ops.attention(x, x, x, mask).sum(), x))


def test_training_reads_a_bool_mask_in_place():
    assert in_new_process(scratch_of_training_under_a_bool_mask) < 32


def scratch_of_training(tokens, heads, size, picks):
    query, key = noise(1, tokens, heads, size + 64), noise(1, tokens, 1, size + 64)
    inputs = [part.requires_grad_() for x in (query, key) for part in x.split(size, -1)]
    lists, grad = torch.empty(1, tokens, 1, picks, dtype=torch.int32).random_(tokens), noise(1, tokens, heads, size)

    def step():
        ropes = {"query_rope": inputs[1], "key_rope": inputs[3]}
        out = mie_ops.npu_sparse_flash_attention(inputs[0], inputs[2], None, lists, 0.04, **ropes, sparse_mode=0)[0]
        return out, *torch.autograd.grad(out, inputs, grad)

    return peak_growth(step)


@pytest.mark.parametrize("sizes", [(48, 128, 512, 2048), (40960, 4, 128, 32)], ids=["V3.2's width", "40k tokens"])
def test_training_keeps_no_scores(sizes):
    assert in_new_process(scratch_of_training, *sizes) < 96


def faults_of_a_later_call():
    torch.set_num_threads(64)
    query, cache, picks = noise(1, 32, 128, 512), noise(1, 1024, 1, 512), torch.randint(900, (1, 32, 1, 1024))
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ops.mie_ops.npu_sparse_flash_attention(query, cache, cache, picks, 0.04)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_scratch_is_reused_at_64_threads():
    # The output alone has 1024 pages, and the scratch over 16000.
    assert in_new_process(faults_of_a_later_call) < 3000


def scratch_of_a_temporary():
    return peak_growth(lambda: torch.ones(64 * MIB, dtype=torch.uint8).max())


def test_the_measure_sees_a_temporary():
    assert 60 < in_new_process(scratch_of_a_temporary) < 80


def run_out_of_memory():
    torch.set_num_threads(1)
    cap = status("VmSize") + 256 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    one = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16)
    many = one.expand(1, 2**30, 1, 1)
    Call("lightning_indexer", query=many, key=one, weights=many).refused("out of memory")
    # The outputs are tiny, but the list of 2^24 sequences is not.
    totals = ints(1).expand(2**24)
    lengths = {"actual_seq_lengths_query": totals, "actual_seq_lengths_key": totals}
    layouts = {"layout_query": "TND", "layout_key": "TND"}
    Call("lightning_indexer", query=one[0], key=one[0], weights=one[0], **lengths, **layouts).refused("out of memory")
    layernorm().check()


def test_running_out_of_memory_is_an_error_and_the_next_call_works():
    in_new_process(run_out_of_memory)
