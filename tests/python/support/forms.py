"""Every operator in each form that takes a path of its own. The rules that all operators share run over this table.

A form is called with any of `lengths`, `dtype`, `heads` and `size`, and gives a `Call`.
"""

from functools import partial

import pytest
import torch

from references.caches import E4M3
from support.caches import quantised_flash, quantised_indexer, rms_norm, rotary, sparse_mla
from support.deepseek import indexer, indexer_grad, sparse_flash, sparse_window, window
from support.diffusion import ada, adaln, attention, block_sparse, estimate, laser, laser_preprocess, layernorm, rain
from support.hstu import hstu
from support.training import (
    attention_backward,
    block_sparse_backward,
    dense_kl_loss,
    sparse_flash_grad,
    sparse_kl_loss,
    sparse_mla_grad,
)
from support.weights import experts, hyper_connection, linear

PAGED = ("TND", "PA_BSND")

# One for each operator, under its name. test_written_arguments.py has those that write.
MAIN_FORMS = {
    "npu_lightning_indexer": partial(indexer, name="npu_lightning_indexer", layouts=("BSND", "PA_BSND")),
    "lightning_indexer": indexer,
    "lightning_indexer_grad": indexer_grad,
    "sliding_window_attention": window,
    "sparse_window_attention": sparse_window,
    "npu_sparse_flash_attention": partial(sparse_flash, layouts=PAGED, shared_value=True, rope=8, with_sinks=True),
    "sparse_flash_mla": sparse_mla,
    "npu_rms_norm": rms_norm,
    "npu_rotary_mul": rotary,
    "attention": attention,
    "la": laser,
    "la_preprocess": laser_preprocess,
    "rainfusionattention": rain,
    "sparse_block_estimate": estimate,
    "ada_block_sparse_attention": ada,
    "block_sparse_attention": block_sparse,
    "adaln": adaln,
    "adaln_v2": partial(adaln, name="adaln_v2", per_token=True),
    "layernorm": layernorm,
    "hstu_attention": partial(hstu, bias=True, counts=True),
    "hstu_attention_backward": partial(hstu, bias=True, counts=True, backward=True),
    "npu_sparse_flash_attention_grad": partial(sparse_flash_grad, merged=True, rope=8),
    "sparse_flash_mla_grad": partial(sparse_mla_grad, through_lse=True),
    "npu_block_sparse_attention_backward": block_sparse_backward,
    "npu_sparse_lightning_indexer_grad_kl_loss": partial(sparse_kl_loss, rope=8),
    "npu_dense_lightning_indexer_grad_kl_loss": dense_kl_loss,
    "attention_backward": attention_backward,
    "linear": linear,
    "experts": experts,
    "experts_backward": partial(experts, backward=True),
    "hyper_connection": hyper_connection,
}

FORMS = MAIN_FORMS | {
    "indexer-compressed": partial(indexer, layouts=("TND", "TND"), cmp_ratio=4, top_k=100),
    "indexer_grad-packed": partial(indexer_grad, layout="TND", top_k=20),
    "window-wide": partial(window, win_size=10_000, page=128),
    "sparse_window-all": partial(sparse_window, picks=False, cmp_ratio=1),
    "sparse_flash-blocks": partial(sparse_flash, block=3, value_size=10, sparse_mode=0, skip_holes=False),
    "indexer-int8": partial(quantised_indexer, stored=torch.int8, layouts=PAGED),
    "indexer-fp8": partial(quantised_indexer, quantised_query=False),
    "sparse_flash-fp8": partial(quantised_flash, layouts=PAGED, rope=8),
    "sparse_mla-fp8": partial(sparse_mla, layouts=("BSND", "BSND"), lists=("ori",), stored=E4M3, skip_holes=False),
    "attention-masked": partial(attention, masked=True, value_size=10),
    "la-masked": partial(laser, masked=True),
    "rain-padded": partial(rain, layout="BNSD", block=(128, 128), density=0.9),
    "estimate-causal": partial(estimate, layout="BSH", causal=True, block=32, row_sparse=0.5),
    "ada-causal": partial(ada, layout="BSH", causal=True, block=100, density=0.9),
    "block_sparse-fp8": partial(block_sparse, layout="TND", fp8=True),
    "hstu-masked": partial(hstu, masked=True, value_size=10),
    "hstu_backward-masked": partial(hstu, masked=True, value_size=10, backward=True),
    "sparse_flash_grad-blocks": partial(
        sparse_flash_grad, layout="TND", block=3, value_size=10, sparse_mode=0, skip_holes=False, through_lse=True
    ),
    "block_sparse_backward-dense": partial(
        block_sparse_backward, layout="TND", block_sparse_mask=None, through_lse=True
    ),
    "attention_backward-masked": partial(attention_backward, masked=True, value_size=10, through_lse=True),
    "linear-transposed": partial(linear, batched=True, transposed=True),
    "hyper_connection-head": partial(hyper_connection, is_head=True),
}

ROW_PASSES = ("la_preprocess", "adaln", "adaln_v2", "layernorm", "npu_rms_norm", "npu_rotary_mul")
WEIGHT_PRODUCTS = ("linear", "experts", "experts_backward", "hyper_connection")


# One operator of each family, for the checks that are too slow to run on all in `make test`.
FAMILIES = (
    "lightning_indexer", "npu_sparse_flash_attention", "sparse_flash_mla", "attention", "block_sparse_attention",
    "adaln", "hstu_attention", "experts",
)  # fmt: skip


def cases(values, quick=None):
    """The values of a dict under their names. If `quick` names some, the others are slow."""
    marks = {name: () if quick is None or name in quick else pytest.mark.slow for name in values}
    return [pytest.param(value, id=name, marks=marks[name]) for name, value in values.items()]


def over(forms, quick=None):
    return pytest.mark.parametrize("form", cases(forms, quick))


def named(names, quick):
    return pytest.mark.parametrize("name", cases({name: name for name in names}, quick))


every_form, every_operator = over(FORMS), over(MAIN_FORMS)
