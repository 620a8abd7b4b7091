"""What GE would have registered, in the form of torchair's `get_registered_ir_def`."""

import re

import headers

FROM_WHEELS = ["LightningIndexer", "LaserAttention", "LaPreprocess", "SparseBlockEstimate", "AdaBlockSparseAttention"]

_QKV = "query key value"
_BLOCK_ATTRS = "qInputLayout kvInputLayout numKeyValueHeads maskType scaleValue innerPrecise blockSize"

# No wheel holds these. They are read from the makers' operator definitions: inputs, outputs and attributes.
_READ = {
    "RainFusionAttention": (
        f"{_QKV} selectIdx selectNumIdx blockShape attenMask actualSeqLengths actualSeqLengthsKv blockTable",
        "attentionOut softmaxLse",
        _BLOCK_ATTRS,
    ),
    "BlockSparseAttention": (
        f"{_QKV} blockSparseMask attenMask blockShape actualSeqLengths actualSeqLengthsKv blockTable",
        "attentionOut softmaxLse",
        f"{_BLOCK_ATTRS} preTokens nextTokens softmaxLseFlag",
    ),
    "AdaLayerNorm": ("x scale shift weight bias", "out", "epsilon"),
    "AdaLayerNormV2": ("x scale shift weight bias", "out mean rstd", "epsilon"),
}


def usual():
    """Each type's names. Block-sparse attention has those of March to August 2026."""
    prototypes = {ge_type: [part.split() for part in parts] for ge_type, parts in _READ.items()}
    for ge_type in [*FROM_WHEELS, "SparseFlashAttention"]:
        prototypes[ge_type] = [list(part) for part in headers.ge_prototype(ge_type)]
    return prototypes


def later_block_sparse():
    """Later releases have snake-case names, and the scales of FP8."""
    parts = [[re.sub("[A-Z]", r"_\g<0>", name).lower() for name in part] for part in usual()["BlockSparseAttention"]]
    parts[0] += ["q_dequant_scale", "k_dequant_scale", "v_dequant_scale", "p_quant_scale"]
    parts[2] += ["quant_mode", "dst_type_max"]
    return parts


def answer(prototypes, ge_type):
    """The converters read only the names, so the kinds are left out."""
    if ge_type not in prototypes:
        return "ERROR", [], [], []
    return "SUCCESS", *([(name, None) for name in part] for part in prototypes[ge_type])
