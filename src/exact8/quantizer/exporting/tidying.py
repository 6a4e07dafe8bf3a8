"""Changes to an exported graph that leave its results alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx


def tidy(graph: onnx.GraphProto, root: str) -> None:
    """`root` is the name under which the module was wrapped for tracing."""
    graphs = list(_nested(graph))
    reads = Counter(name for each in graphs for node in each.node for name in node.input)
    reads.update(port.name for each in graphs for port in each.output)
    _guard_after_attention(graph, reads)
    _masks_first(graph)
    for each in _nested(graph):
        _drop_root(each, root)


def _nested(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _nested(attribute.g)


def _drop_root(graph: onnx.GraphProto, root: str) -> None:
    def shortened(name: str) -> str:
        if name.startswith(f"{root}."):
            return name.removeprefix(f"{root}.")
        # A numbered child is named with its parent, as in /root/root.0/Gemm.
        return name.removeprefix(f"/{root}").replace(f"/{root}.", "/") if name.startswith(f"/{root}/") else name

    for node in graph.node:
        node.name = shortened(node.name)
        node.input[:], node.output[:] = list(map(shortened, node.input)), list(map(shortened, node.output))
    for tensor in graph.initializer:
        tensor.name = shortened(tensor.name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = shortened(value.name)


def _masks_first(graph: onnx.GraphProto) -> None:
    """Nodes that no weight reaches go first. Between two layers they would keep those from being one step."""
    unweighted, early, late = {"", *(port.name for port in graph.input)}, [], []
    for node in graph.node:
        if unweighted.issuperset(node.input) and not any(attribute.HasField("g") for attribute in node.attribute):
            unweighted.update(node.output)
            early.append(node)
        else:
            late.append(node)
    graph.ClearField("node")
    graph.node.extend(early + late)


def _guard_after_attention(graph: onnx.GraphProto, reads: Counter[str]) -> None:
    """A row that a boolean mask hides altogether is NaN after the softmax, and the exporter sets it to zero there.

    That keeps attention from being one kernel. The row is as much NaN after the product with the values.
    """
    nodes = list(graph.node)
    places = {name: place for place, node in enumerate(nodes) for name in node.output}

    def source(name: str, op: str, readers: int) -> onnx.NodeProto | None:
        node = nodes[places[name]] if name in places else None
        return node if node and node.op_type == op and reads[name] == readers else None

    for product in [node for node in nodes if node.op_type == "MatMul"]:
        if (
            (choice := source(product.input[0], "Where", 1))
            and (test := source(choice.input[0], "IsNaN", 1))
            and test.input[0] == choice.input[2]
            and source(choice.input[2], "Softmax", 2)
            and (filler := source(choice.input[1], "Constant", 1))
            and onnx.numpy_helper.to_array(filler.attribute[0].t).ravel().tolist() == [0]
        ):
            weights, between, result = choice.input[2], choice.output[0], product.output[0]
            product.input[0], product.output[0] = weights, between
            test.input[0] = choice.input[2] = between
            choice.output[0] = result
            last = places[result]
            order = {id(test): (last, 1), id(choice): (last, 2)}
            nodes = [n for _, n in sorted((order.get(id(n), (place, 0)), n) for place, n in enumerate(nodes))]
            places = {name: place for place, node in enumerate(nodes) for name in node.output}
    graph.ClearField("node")
    graph.node.extend(nodes)
