"""int4 and uint4 constants. NumPy has no such type, so they stay flat bytes, and the nodes that read them are told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from exact8.graph.model import ModelError, Node, quoted
from exact8.numerics import Shape

from .names import UniqueNames


class HalfBytes(NamedTuple):
    shape: Shape
    is_signed: bool


def reading_half_bytes(node: Node, constants: Mapping[str, HalfBytes], names: UniqueNames) -> list[Node]:
    """What stands in for a node that reads one of these constants."""
    is_gather = node.op == "com.microsoft.GatherBlockQuantized"
    inputs = [*node.inputs[:1], *node.inputs[1 + is_gather :]]
    codes, scale, zero_point = (constants.get(name) for name in [*inputs, "", ""][:3])
    if not is_gather and node.op not in ("DequantizeLinear", "com.microsoft.DequantizeLinear"):
        name = next(name for name in node.inputs if name in constants)
        raise ModelError(f"{node} reads the 4-bit tensor {quoted(name)}, and such a tensor can only be dequantized")
    is_alike = codes and (not any(inputs[2:]) or (zero_point and zero_point.is_signed == codes.is_signed))
    if not codes or scale or not is_alike or (is_gather and len(node.inputs) > 1 and node.inputs[1] in constants):
        raise ModelError(f"{node} must have constant codes and zero points of one 4-bit type, and no other such input")
    described = {"shape": codes.shape, "is_signed": int(codes.is_signed)}
    if not is_gather:
        return [Node("exact8.DequantizeHalfBytes", node.name, inputs, node.outputs, node.attributes | described)]
    given, table = node.attributes, names.claim(f"{node.name}/table")
    blocks = {"axis": given.get("quantize_axis", 1), "block_size": given.get("block_size", 128)}
    return [
        Node("exact8.DequantizeHalfBytes", f"{node.name}/table", inputs, [table], blocks | described),
        Node(
            "exact8.GatherOrZero",
            node.name,
            [table, *node.inputs[1:2]],
            node.outputs,
            {"axis": given.get("gather_axis", 0)},
        ),
    ]
