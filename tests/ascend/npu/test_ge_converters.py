"""The GE graphs that torchair's real Python front end makes with our converters. Nothing here compiles or runs them."""

import sys
from unittest import mock

import calls
import ge_arithmetic
import ge_prototypes
import headers
import pytest
import torch

GE_TYPES = {
    "npu_lightning_indexer": "LightningIndexer",
    "lightning_indexer": "LightningIndexer",
    "npu_sparse_flash_attention": "SparseFlashAttention",
    "la": "LaserAttention",
    "la_preprocess": "LaPreprocess",
    "sparse_block_estimate": "SparseBlockEstimate",
    "ada_block_sparse_attention": "AdaBlockSparseAttention",
    "rainfusionattention": "RainFusionAttention",
    "block_sparse_attention": "BlockSparseAttention",
    "adaln": "AdaLayerNorm",
    "adaln_v2": "AdaLayerNormV2",
}


class NativeGraph:
    def __init__(self, name):
        self.name = name


@pytest.fixture(scope="module")
def torchair():
    """torchair without its native modules, which need the real graph engine."""
    native = mock.MagicMock(TorchNpuGraphBase=NativeGraph)
    native.check_cann_compat.return_value = ""
    sys.modules["torchair.core._torchair"] = native
    sys.modules["torchair.core._npu_graph_executor"] = mock.MagicMock()
    import torchair

    return torchair


class Graph:
    def __init__(self, proto):
        self.nodes = {node.name: node for node in proto.op}

    def only(self, ge_type):
        (node,) = [node for node in self.nodes.values() if node.type == ge_type]
        return node

    def source(self, edge):
        """An argument's name, a constant's value, or an expression such as Cast(block_table)."""
        if not edge:
            return None
        name, output = edge.rsplit(":", 1)
        node = self.nodes[name]
        if node.type == "Data":
            return self.arguments[node.attr["index"].i] if self.arguments else "?"
        if node.type == "Const":
            return node.attr["_readable_value"].s.decode()
        if node.type in GE_TYPES.values():
            return node.output_desc[int(output)].name
        return f"{node.type}({', '.join(map(self.source, node.input))})"

    def describe(self, ge_type):
        node = self.only(ge_type)
        inputs = [(desc.name, self.source(edge)) for desc, edge in zip(node.input_desc, node.input, strict=True)]
        attrs = {name: getattr(value, value.WhichOneof("value")) for name, value in node.attr.items() if name[0] != "_"}
        return inputs, [desc.name for desc in node.output_desc], attrs

    def results(self):
        return [self.source(edge) for edge in self.only("NetOutput").input]


@pytest.fixture
def registered(torchair):
    """GE's prototypes, which a test may change."""
    prototypes = ge_prototypes.usual()
    ask = sys.modules["torchair.core._torchair"].get_registered_ir_def
    ask.side_effect = lambda ge_type: ge_prototypes.answer(prototypes, ge_type)
    return prototypes


@pytest.fixture
def export(torchair, registered, tmp_path):
    def export(call, operator=None, dynamic=False):
        from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

        operator = operator or getattr(torch.ops.mie_ops, call.operator)
        tensors = call.tensors()
        constants = {name: value for name, value in call.arguments.items() if name not in tensors}
        if operator is torch.ops.mie_ops.npu_sparse_flash_attention:
            constants = {"skip_holes": False} | constants

        class Model(torch.nn.Module):
            def forward(self, tensors):
                return operator(**tensors, **constants)

        torchair.dynamo_export(tensors, model=Model(), export_path=str(tmp_path), dynamic=dynamic)
        serialised = sys.modules["torchair.core._torchair"].export.call_args.args[0]
        graph = Graph(ModelDef.FromString(serialised).graph[0])
        graph.arguments = list({id(tensor): name for name, tensor in reversed(tensors.items())}.values())
        graph.arguments.sort(key=list(tensors).index)
        if dynamic:  # Symbolic sizes are arguments too, so the positions are unknown.
            graph.arguments = None
        return graph

    return export


@pytest.mark.parametrize(
    ("name", "wrapper", "changes"),
    [
        ("indexer_serving", "npu_lightning_indexer", {}),
        ("indexer_padded", "npu_lightning_indexer", {"return_value": True}),
        ("indexer_unmasked", "npu_lightning_indexer", {}),
        ("sparse_flash_serving", "npu_sparse_flash_attention", {}),
        ("sparse_flash_sinks", "npu_sparse_flash_attention", {}),
        ("sparse_flash_statistics", "npu_sparse_flash_attention", {"attention_mode": 2}),
    ],
)
def test_the_node_equals_that_of_torchairs_own_converter(name, wrapper, changes, export, registered):
    if name == "sparse_flash_sinks":
        registered["SparseFlashAttention"][0].append("sinks")
    call = calls.build(name).changed(**changes)
    renamed = {key.replace("selected_count", "sparse_count"): value for key, value in call.arguments.items()}
    theirs = export(calls.Call(wrapper, renamed), getattr(torch.ops.npu, wrapper)).describe(GE_TYPES[call.operator])
    assert export(call).describe(GE_TYPES[call.operator]) == theirs


@pytest.mark.parametrize("name", ["la", "la_preprocess", "estimate", "ada"])
def test_the_node_follows_mindiesds_prototype(name, export):
    call = calls.build(name)
    inputs, outputs, attrs = export(call).describe(GE_TYPES[call.operator])
    kinds = {int: "Int", float: "Float", bool: "Bool", bytes: "String"}
    ours = [name for name, _ in inputs], outputs, {name: kinds[type(value)] for name, value in attrs.items()}
    assert ours == headers.ge_prototype(GE_TYPES[call.operator])


def plain(name):
    """GE and aclnn spell a name with other capitals and underscores."""
    return name.lower().replace("_", "")


def as_recorded(value):
    return {bytes: bytes.decode, bool: lambda flag: str(flag).lower()}.get(type(value), str)(value)


@pytest.mark.parametrize(
    "name",
    [
        "la",
        "la_preprocess",
        "rain_even",
        "rain_even_packed",
        "estimate",
        "ada",
        "block_sparse",
        "block_sparse_even_packed",
        "adaln",
        "adaln_v2",
    ],
)
def test_the_node_says_what_the_eager_launch_says(name, export, standin):
    call = calls.build(name)
    inputs, _, attrs = export(call).describe(GE_TYPES[call.operator])
    call.to("npu")()
    launch = [launch for launch in standin.launches() if launch["workspace_size"]][-1]
    eager = {plain(argument["name"]): argument["value"] for argument in launch["arguments"]}
    for attr, value in attrs.items():
        if isinstance(value, float):
            assert value == pytest.approx(float(eager[plain(attr)]), rel=1e-7), attr
        else:
            assert as_recorded(value) == eager[plain(attr)], attr
    for input_name, source in inputs:
        value = eager[plain(input_name)]
        assert (source is None) == (value in ("null", "[]")), input_name
        if source and source.startswith("["):
            assert source.replace(" ", "") == value


PACKED_KEYS = {"layout_query": "TND", "layout_kv": "TND", "return_softmax_lse": True}
PACKED_KEYS |= {"actual_seq_lengths_query": calls.ints(2, 4), "actual_seq_lengths_kv": calls.ints(20, 40)}


@pytest.mark.parametrize(
    "name",
    [
        "indexer_packed",
        "sparse_flash",
        "rain_even",
        "rain_even_packed",
        "block_sparse_even",
        "block_sparse_even_packed",
    ],
)
def test_rows_that_the_kernel_leaves_unwritten_are_filled_as_in_eager_mode(name, export):
    call = calls.sparse_flash((5,), (40,), 19, **PACKED_KEYS) if name == "sparse_flash" else calls.build(name)
    expected = call()
    if "rain" in name or "block" in name:
        written = [
            each.masked_fill((expected[0] == 0).all(-1, keepdim=True), 77)
            for each in expected
            if each.ndim == expected[0].ndim
        ]
    else:
        written = [
            each.index_fill(int(each.shape[0] == 1), torch.tensor(len(expected[0]) - 1), 77) for each in expected
        ]
    assert (written[0] == 77).any()
    graph = export(call)
    actual = ge_arithmetic.results(graph, call.arguments, {GE_TYPES[call.operator]: written})
    calls.assert_same([each.contiguous() for each in actual], expected, call.nan_filled)


def test_statistics_that_the_kernel_never_writes_are_nan(export):
    assert export(calls.build("la")).results() == ["Fill(Gather(Shape(query), [0, 1, 2]), nan)", "attention_out"]


def test_token_major_tensors_are_transposed_around_the_kernel(export):
    assert export(calls.ada("BSND")).results() == ["Transpose(attention_out, [0, 2, 1, 3])"]


def test_inputs_are_brought_to_the_vendors_form(export):
    call = calls.build("indexer_decode")
    inputs, _, _ = export(call.changed(block_table=call.arguments["block_table"].long())).describe("LightningIndexer")
    assert (dict(inputs)["weights"], dict(inputs)["block_table"]) == ("Squeeze(weights)", "Cast(block_table)")


def test_absent_ropes_are_zeros(export):
    inputs = dict(export(calls.build("sparse_flash_no_rope")).describe("SparseFlashAttention")[0])
    assert inputs["query_rope"] == "Fill(ConcatV2(Gather(Shape(query), [0, 1]), [64], 0), 0)"
    assert inputs["key_rope"] == "Fill(ConcatV2(Gather(Shape(key), [0, 1, 2]), [64], 0), 0)"


@pytest.mark.parametrize(
    ("name", "absent"), [("block_sparse", {}), ("rain_even", {"actual_seq_qlen": None, "actual_seq_kvlen": None})]
)
def test_absent_lengths_are_the_tensors_own(name, absent, export):
    call = calls.build(name).changed(**absent)
    static, dynamic = (dict(export(call, dynamic=each).describe(GE_TYPES[call.operator])[0]) for each in (False, True))
    assert (static["actualSeqLengths"], static["actualSeqLengthsKv"]) == ("[24, 24]", "[300, 300]")
    assert dynamic["actualSeqLengthsKv"] == "Fill(Gather(Shape(?), [0]), Squeeze(Gather(Shape(?), [2])))"


@pytest.mark.parametrize("name", ["indexer_serving", "sparse_flash_serving", "la", "ada", "rain_even_packed"])
def test_layouts_may_be_in_lower_case(name, export):
    call = calls.build(name)
    schema = getattr(torch.ops.mie_ops, call.operator).default._schema
    layouts = {each.name: each.default_value for each in schema.arguments if "layout" in each.name}
    lower = call.changed(**{name: call.arguments.get(name, default).lower() for name, default in layouts.items()})
    assert layouts and export(lower).describe(GE_TYPES[call.operator]) == export(call).describe(GE_TYPES[call.operator])


@pytest.mark.parametrize(
    ("name", "is_later"), [("block_sparse", False), ("block_sparse", True), ("block_sparse_fp8", True)]
)
def test_the_names_are_those_that_ge_has_registered(name, is_later, export, registered):
    if is_later:
        registered["BlockSparseAttention"] = ge_prototypes.later_block_sparse()
    inputs, outputs, attrs = export(calls.build(name)).describe("BlockSparseAttention")
    ge_inputs, ge_outputs, ge_attrs = registered["BlockSparseAttention"]
    assert ([name for name, _ in inputs], outputs) == (ge_inputs, ge_outputs)
    assert set(attrs) <= set(ge_attrs)
    assert attrs["scale_value" if is_later else "scaleValue"] == 0.125


@pytest.mark.parametrize(
    ("name", "ge_type", "change", "reason"),
    [
        ("adaln", "AdaLayerNorm", None, "GE has no prototype of AdaLayerNorm"),
        ("adaln", "AdaLayerNorm", lambda parts: parts[2].clear(), "has no attribute epsilon"),
        ("adaln", "AdaLayerNorm", lambda parts: parts[0].remove("bias"), "has no input bias"),
        ("indexer_serving", "LightningIndexer", lambda parts: parts[1].pop(), "has 1 outputs, not 2"),
    ],
)
def test_a_prototype_that_does_not_fit_is_refused(name, ge_type, change, reason, export, registered):
    if change:
        change(registered[ge_type])
    else:
        del registered[ge_type]
    with pytest.raises(RuntimeError, match=f'{reason}.*backend="npugraph_ex"'):
        export(calls.build(name))


def test_mindies_indexer_gets_its_shorter_prototype(export, registered, monkeypatch):
    _, outputs, attrs = registered["LightningIndexer"]
    del outputs[1:], attrs[4:]
    monkeypatch.setenv("MIE_OPS_ASCEND_INDEXER", "mindie")
    _, outputs, attrs = export(calls.build("indexer_serving")).describe("LightningIndexer")
    assert (outputs, set(attrs)) == (["sparse_indices"], {"layout_query", "layout_key", "sparse_count", "sparse_mode"})


@pytest.mark.parametrize(
    "name", ["indexer_serving", "la", "rain_even", "estimate", "block_sparse_even_packed", "adaln_v2"]
)
def test_symbolic_sizes_convert(name, export):
    call = calls.build(name)
    graph = export(call, dynamic=True)
    assert any(-1 in node.output_desc[0].shape.dim for node in graph.nodes.values() if node.type == "Data")
    assert graph.only(GE_TYPES[call.operator])


def test_a_symbolic_length_list_stays_symbolic(export):
    def one_sequence(query, key, **arguments):
        lengths = {"actual_seq_lengths": [query.size(0)], "actual_seq_lengths_kv": [key.size(0)]}
        return torch.ops.mie_ops.block_sparse_attention(query, key, **arguments | lengths)

    call = calls.block_sparse("TND", block_sparse_mask=torch.ones(1, 4, 2, 4, dtype=torch.int8))
    graph = export(call, one_sequence, dynamic=True)
    node = graph.only("BlockSparseAttention")
    edges = dict(zip((desc.name for desc in node.input_desc), node.input, strict=True))
    assert graph.nodes[edges["actualSeqLengths"].rsplit(":", 1)[0]].type == "Pack"


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("window", {}, "not converted"),
        ("sparse_window", {}, "not converted"),
        ("hstu", {}, "not converted"),
        ("hstu_backward", {}, "not converted"),
        ("layernorm", {}, "not converted"),
        ("linear", {}, "not converted"),
        ("experts", {}, "not converted"),
        ("indexer_gradient", {}, "not converted"),
        ("indexer_int8", {}, "quantised rows are not converted"),
        ("indexer_compressed", {}, "cmp_ratio is 4"),
        ("sparse_flash_serving", {"skip_holes": None}, "skip_holes=False must promise"),
        ("rain_packed", {}, "leave padding or differ"),
        ("estimate_causal", {}, "leave padding or differ"),
        ("ada_token_major", {}, "leave padding or differ"),
        ("block_sparse_empty_rows", {}, "leave padding or differ"),
        ("block_sparse", {"block_sparse_mask": torch.arange(32).expand(2, 4, 2, 32) < 2}, "has padded rows"),
        ("estimate", {"query": calls.normal(1, 2, 300, 128)}, "300 queries but 1400 keys"),
        ("ada_wide_group", {}, "96 query heads for each key head"),
        ("block_sparse_dense", {}, "block_sparse_mask is None"),
        ("adaln", {"scale": calls.normal(2, 5, 48)}, "one row for each batch item"),
    ],
)
def test_the_rest_name_the_mode_to_use(name, changes, reason, export):
    call = calls.build(name).changed(**changes)
    with pytest.raises(RuntimeError, match=f'{reason}.*backend="npugraph_ex"'):
        export(call)
    calls.assert_same(call.to("npu")(), call(), call.nan_filled)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("sparse_flash_serving", {"value": calls.normal(6, 16, 1, 512)}, "the same tensor as key"),
        ("la", {"alibi_mask": calls.normal(1, 1, 256, 512)}, "alibi_mask is a tensor"),
        ("la", {"pre_tokens": 256}, "pre_tokens is 256"),
        ("la", {"query": calls.normal(1, 2, 300, 128, dtype=calls.F16)}, "multiple of 256"),
        ("block_sparse", {"unrounded": True}, "unrounded is True"),
        ("estimate", {"stride": 4}, "stride is 4"),
        ("estimate", {"row_sparse": 0.05}, "row_sparse is 0.05"),
    ],
)
def test_what_the_kernel_would_misread_is_refused_as_in_eager_mode(name, changes, reason, export):
    call = calls.build(name).changed(**changes)
    with pytest.raises(RuntimeError, match=f"Ascend cannot run this call: .*{reason}"):
        export(call)
    with pytest.raises(RuntimeError, match="Ascend"):
        call.to("npu")()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("block_sparse", {"block_shape": [32, 128]}, "axis 2 of block_sparse_mask has size 2, not 1"),
        ("block_sparse", {"block_shape": [16, 256]}, "axis 3 of block_sparse_mask has size 3, not 2"),
        ("rain_even", {"blockshape": [32, 128]}, "axis 0 of select_idx has size 4, not 2"),
        ("la", {"next_tokens": 100}, "next_tokens is 100"),
        ("ada", {"pre_tokens": 100}, "pre_tokens is 100"),
        ("ada", {"next_tokens": 100, "causal": False}, "next_tokens is 100"),
    ],
)
def test_what_no_backend_takes_is_refused(name, changes, reason, export):
    call = calls.build(name).changed(**changes)
    with pytest.raises(RuntimeError, match=reason):
        export(call)
    with pytest.raises(RuntimeError, match=f"{call.operator}: "):
        call()
