"""opcheck, fakes, torch.compile and torch.export."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mie_ops
from support.call import as_tuple, assert_same_bits, noting
from support.compiled import Compiled
from support.deepseek import LAYOUT_PAIRS, indexer, sparse_flash
from support.diffusion import block_sparse, estimate, laser, layernorm
from support.forms import FAMILIES, FORMS, MAIN_FORMS, every_form, every_operator, over
from support.hstu import hstu
from support.packing import randn

# Each batch has other lengths and block counts. No size is 0 or 1, on which PyTorch specialises.
BATCHES = [[(19, 45), (29, 70), (21, 50)], [(41, 130), (18, 37), (50, 141)], [(32, 64), (64, 256), (48, 264)]]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def describe(outputs):
    return [(output.shape, output.dtype, output.is_contiguous()) for output in as_tuple(outputs)]


@over(MAIN_FORMS, quick=["hstu_attention"])
def test_opcheck(form):
    """With transposed inputs, whose strides a careless fake would copy."""
    call = form().without_nan().map(transposed)
    torch.library.opcheck(call.op, *(call.tracked() if call.name == "hstu_attention" else call).positional())


@every_operator
def test_opcheck_of_the_autograd_registration(form):
    # opcheck's own gradient comparison needs a gradient, and a first output that is floating.
    call = form().without_nan().tracked()
    torch.library.opcheck(call.op, *call.positional(), test_utils="test_autograd_registration")


def assert_shapes_agree(call):
    real = describe(call.run())
    assert describe(call.map(lambda x: x.to("meta")).run()) == real
    with FakeTensorMode() as mode:
        assert describe(call.map(mode.from_tensor).run()) == real


@every_form
def test_fake_meta_and_real_outputs_agree(form):
    for lengths in ([], [(0, 0)], [(1, 1)], [(0, 5), (7, 0)], *BATCHES[1:]):
        with noting(lengths):
            assert_shapes_agree(form(lengths=lengths).map(transposed))


def test_shapes_agree_for_the_options_that_change_them():
    calls = [indexer(return_value=False), hstu(backward=True, rab=randn(1, 1, 21, 103))]
    for layouts in LAYOUT_PAIRS:
        calls += [indexer(key_heads=2, layouts=layouts), sparse_flash(key_heads=2, layouts=layouts, value_size=5)]
    calls += [sparse_flash(return_softmax_lse=False), block_sparse(fp8=True), block_sparse(layout="TND")]
    calls += [estimate([(9, keys)], layout="BSND", spare=0) for keys in (255, 256, 257)]
    calls += [layernorm(normalized_shape=shape, weight=None, bias=None) for shape in ([13, 24], [4, 13, 24])]
    calls += [layernorm(size=0), layernorm([(0, 0)], normalized_shape=[0, 24], weight=None, bias=None)]
    calls += [form().but(unrounded=True) for form in FORMS.values() if "unrounded" in form().with_defaults()]
    for call in calls:
        with noting(call.name):
            assert_shapes_agree(call)


def test_meta_tensors_get_the_checks_that_need_no_data():
    indexer(sparse_mode=1).map(lambda x: x.to("meta")).refused("sparse_mode is 1")


@over(MAIN_FORMS | {"block_sparse-fp8": FORMS["block_sparse-fp8"]}, FAMILIES)
def test_one_graph_serves_every_length(form):
    compiled = Compiled(form().op)
    for lengths in BATCHES:
        call = form(lengths=lengths)
        assert_same_bits(compiled(call), call.run())
    assert compiled.graphs == 1


def test_one_graph_serves_every_count_of_padding_keys():
    compiled = Compiled(torch.ops.mie_ops.la)
    for padding in (5, 17, 2147483647):
        call = laser(pre_tokens=padding)
        assert_same_bits(compiled(call), call.run())
    assert compiled.graphs == 1


FOLLOWING_A_SIZE = {
    "npu_lightning_indexer": lambda n: {"top_k": n},
    "lightning_indexer": lambda n: {"top_k": n, "cmp_ratio": n},
    "lightning_indexer_grad": lambda n: {"cmp_ratio": n},
    "sliding_window_attention": lambda n: {"win_size": n},
    "sparse_window_attention": lambda n: {"win_size": n, "cmp_ratio": n},
    "npu_sparse_flash_attention": lambda n: {"block": n},
    "la": lambda n: {"heads": n, "next_tokens": 100 + n},
    "la_preprocess": lambda n: {"align_len": n},
    "rainfusionattention": lambda n: {"block": (n, n + 1), "heads": n, "key_heads": n, "block_size": n},
    "sparse_block_estimate": lambda n: {"block": 2 * n, "stride": n, "heads": n, "key_heads": n, "scale_value": 0.2},
    "ada_block_sparse_attention": lambda n: {
        "block": n,
        "heads": n,
        "key_heads": n,
        "pre_tokens": 20 + n,
        "next_tokens": 110 + n,
    },
    "block_sparse_attention": lambda n: {"block": (n, n + 1), "heads": n, "key_heads": n},
    "hstu_attention": lambda n: {"target_group_size": n},
    "hstu_attention_backward": lambda n: (
        {"counts": False, "causal": True, "max_attn_len": n, "min_full_attn_seq_len": n, "contextual_seq_len": n}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLLOWING_A_SIZE)
def test_one_graph_serves_every_value_of_an_integer_that_may_follow_a_size(name):
    compiled = Compiled(MAIN_FORMS[name]().op)
    for size in (3, 5, 6):
        call = MAIN_FORMS[name](**FOLLOWING_A_SIZE[name](size))
        assert_same_bits(compiled(call), call.run())
    assert compiled.graphs == 1


def gradients(outputs, call):
    inputs = [tensor for tensor in call.tensors.values() if tensor.requires_grad]
    return torch.autograd.grad(outputs[-1], inputs, randn(*outputs[-1].shape, dtype=outputs[-1].dtype))


@pytest.mark.parametrize("name", ["hstu_attention", "lightning_indexer"])
def test_training_compiles_to_one_graph_across_lengths_and_batch_sizes(name):
    compiled = Compiled(mie_ops.hstu_attention if name == "hstu_attention" else torch.ops.mie_ops.lightning_indexer)
    for lengths in (*BATCHES, BATCHES[0] + BATCHES[1]):
        call = MAIN_FORMS[name](lengths=lengths).tracked()
        assert_same_bits(gradients(compiled(call), call), gradients(call.run(), call))
    assert compiled.graphs == 1


def test_bad_input_is_still_refused_by_name_when_compiled():
    call = indexer().poke("actual_seq_lengths_key", 1, 999)
    with pytest.raises(RuntimeError, match=r"lightning_indexer: actual_seq_lengths_key\[1\] is 999"):
        Compiled(call.op)(call)


@pytest.mark.slow
def test_inductor_passes_strided_inputs_and_expects_the_right_strides():
    def every_operator_once(arguments):
        results = (op(*args, **kwargs) for op, (args, kwargs) in zip(ops, arguments, strict=True))
        return [output for result in results for output in as_tuple(result)]

    calls = [form().map(transposed) for form in MAIN_FORMS.values()]
    ops = [call.op for call in calls]
    torch.compiler.reset()
    outputs = torch.compile(every_operator_once, fullgraph=True)([call.positional() for call in calls])
    assert_same_bits(outputs, [output for call in calls for output in call.run()])


class Module(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, arguments):
        return self.op(**arguments)


@over(MAIN_FORMS, quick=["lightning_indexer"])
def test_export_with_dynamic_lengths(form):
    first, second = (form(lengths=lengths) for lengths in BATCHES[:2])
    shapes = torch.export.AdditionalInputs()
    shapes.add((first.arguments,))
    shapes.add((second.arguments,))
    program = torch.export.export(Module(first.op), (first.arguments,), dynamic_shapes=shapes)
    assert [node.target for node in program.graph.nodes].count(first.op) == 1
    assert_same_bits(program.module()(second.arguments), second.run())


@pytest.mark.slow
def test_an_exported_program_survives_saving():
    call, file = indexer(), io.BytesIO()
    torch.export.save(torch.export.export(Module(call.op), (call.arguments,)), file)
    assert_same_bits(torch.export.load(file).module()(call.arguments), call.run())


def test_an_argument_that_breaks_a_fake_gets_the_named_error():
    with FakeTensorMode():
        x = torch.empty(1, 1, 16, 4)
        with pytest.raises(RuntimeError, match="sparse_block_estimate: sparse_size is 0"):
            mie_ops.sparse_block_estimate(x, x, sparse_size=0)
        with pytest.raises(RuntimeError, match=r"la_preprocess: key has shape \[16, 4\]"):
            mie_ops.laser_attention_preprocess(x, x[0, 0], x, 8)
