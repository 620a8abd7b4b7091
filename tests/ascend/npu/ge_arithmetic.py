"""Works out the general nodes of an exported GE graph in PyTorch, by their documented meaning."""

import torch


def _unsqueezed(x, node):
    for axis in node.attr["axes"].list.i:
        x = x.unsqueeze(axis)
    return x


def _torch_dtype(ge_dtype):
    from torchair.ge._ge_graph import ge_type_to_torch_type

    return ge_type_to_torch_type(ge_dtype)


def _constant(node):
    from torchair.ge._ge_graph import _ge_proto_dtype_to_ge_dtype

    value = node.attr["value"].t
    dtype = _torch_dtype(_ge_proto_dtype_to_ge_dtype(value.desc.dtype))
    return torch.frombuffer(bytearray(value.data), dtype=dtype).view(tuple(value.desc.shape.dim))


_NODES = {
    "Const": _constant,
    "Cast": lambda x, node: x.to(_torch_dtype(node.attr["dst_type"].i)),
    "ConcatV2": lambda *parts: torch.cat(parts[:-2], parts[-2].item()),
    "Fill": lambda shape, value, _: value.expand(shape.tolist()),
    "FloorDiv": lambda x, y, _: x // y,
    "Gather": lambda x, places, _: x[places],
    "GatherV2": lambda x, places, axis, _: x.index_select(axis.item(), places),
    "Less": lambda x, y, _: x < y,
    "Range": lambda start, end, step, _: torch.arange(start, end, step),
    "ReduceAny": lambda x, axes, _: x.any(axes.tolist()),
    "ReduceMax": lambda x, axes, _: x.amax(axes.tolist()),
    "Reshape": lambda x, shape, _: x.reshape(shape.tolist()),
    "SelectV2": lambda condition, x, y, _: torch.where(condition, x, y),
    "Shape": lambda x, _: torch.tensor(x.shape),
    "Squeeze": lambda x, node: x.squeeze(tuple(node.attr["axis"].list.i)),
    "Transpose": lambda x, order, _: x.permute(order.tolist()),
    "Unsqueeze": _unsqueezed,
}


def results(graph, arguments, kernels):
    """`kernels` has the outputs of the vendor's nodes, by type."""

    def value(edge):
        name, output = edge.rsplit(":", 1)
        node = graph.nodes[name]
        if node.type == "Data":
            return arguments[graph.source(edge)]
        if node.type in kernels:
            return kernels[node.type][int(output)]
        return _NODES[node.type](*map(value, node.input), node)

    return [value(edge) for edge in graph.only("NetOutput").input]
