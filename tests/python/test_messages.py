"""Errors as a newcomer reads them: both arguments that disagree, what a number means, and only what would work."""

import re

import pytest
import torch

from support.call import ints, noting
from support.deepseek import indexer, sparse_flash, window
from support.diffusion import ada, block_sparse, laser, rain
from support.fields import C_NAMES
from support.forms import MAIN_FORMS, PAGED, every_form, over


def message(call):
    try:
        call.op(**call.arguments)
    except RuntimeError as error:
        return str(error)
    return None


@every_form
def test_a_tensor_of_the_wrong_size_is_named_beside_what_it_disagrees_with(form):
    call = form(lengths=[(19, 19), (9, 70), (3, 5)], heads=6).map(lambda x: x.to("meta"))
    names = {C_NAMES.get(name, name) for name in call.with_defaults()}
    for name, tensor in call.tensors.items():
        for axis in range(tensor.ndim):
            shape = [size + 7 * (at == axis) for at, size in enumerate(tensor.shape)]
            text = message(call.but(**{name: tensor.new_empty(shape)}))
            named = names & set(re.findall(r"\w+", text or ""))
            with noting(f"{name} along axis {axis}: {text}"):
                # An axis that must be 1, or even, disagrees with no other argument.
                assert (
                    text is None
                    or re.search("must (be 1$|be even|have an even)", text)
                    or named > {C_NAMES.get(name, name)}
                )


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (window().but(cu_seqlens_q=ints(19, 20, 29, 42)), ["3 sequences of cu_seqlens_q", "with a leading 0"]),
        (
            sparse_flash(layouts=PAGED).but(actual_seq_lengths_query=ints(0, 19, 20, 29, 42)),
            ["5 sequences of actual_seq_lengths_query", "without a leading 0"],
        ),
        (ada(block=8).but(sparse_size=16), ["sparse_mask", "sparse_size 16", "estimate"]),
        (block_sparse(block=(16, 24)).but(block_shape=[8, 24]), ["block_sparse_mask", "block_shape [8, 24]"]),
        (rain().but(blockshape=[4, 24]), ["select_idx", "blockshape [4, 24]"]),
        (indexer(layouts=("BSND", "PA_BSND")).but(layout_key="BSND"), ["block_table is given", "layout_key is BSND"]),
        (indexer().but(layout_key="PA_BSND"), ["block_table is missing", "layout_key is PA_BSND"]),
        (indexer(layouts=("TND", "TND")).but(layout_query="BSND"), ["layout_key is TND", "layout_query is BSND"]),
        (indexer(layouts=PAGED).but(layout_query="BSND"), ["query has shape", "layout_query is BSND"]),
        (ada(layout="BSND").but(input_layout="BNSD"), ["num_heads is 4", "input_layout is BNSD"]),
        (indexer().but(weights=indexer().weights.half()), ["weights has dtype float16", "query has dtype bfloat16"]),
        (laser().but(atten_mask=torch.zeros(3, 3)), ["atten_mask", "query and key"]),
        (indexer(sparse_mode=1), ["0 means no mask", "3 means causal"]),
        (indexer(pre_tokens=5), ["pre_tokens is 5", "no band mask"]),
    ],
)
def test_a_likely_mistake_is_told_its_cause(call, phrases):
    call.refused(*phrases)


MODES = {"sparse_mode", "attention_mode", "inner_precise", "impl_mode", "softmax_lse_flag"}


@over({name: form for name, form in MAIN_FORMS.items() if MODES & set(form().with_defaults())})
def test_each_mode_on_offer_has_a_meaning_and_works(form):
    call = form(dtype=torch.float16)
    for name in MODES & set(call.with_defaults()):
        offered = {int(number) for number in re.findall(r"(\d+) means \w", message(call.but(**{name: 9})))}
        assert offered == {mode for mode in range(9) if message(call.but(**{name: mode})) is None}


@over({name: form for name, form in MAIN_FORMS.items() if any("layout" in key for key in form().with_defaults())})
def test_an_unknown_layout_is_offered_only_those_of_its_argument(form):
    call = form()
    dense = {
        "la": "BNSD",
        "sparse_block_estimate": "BNSD, BSND or BSH",
        "ada_block_sparse_attention": "BNSD, BSND or BSH",
    }
    for name in (name for name in call.with_defaults() if "layout" in name):
        paged = name in ("layout_key", "layout_kv") and not call.name.endswith("_grad")
        deepseek = "BSND, TND or PA_BSND" if paged else "BSND or TND"
        offer = deepseek if name.startswith("layout") else dense.get(call.name, "TND or BNSD")
        assert message(call.but(**{name: "SBH"})) == f"{call.name}: {name} is 'SBH', but must be {offer}"
