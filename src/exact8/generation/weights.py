"""Which constants of a mapped model need a copy, so that nothing reads the file once the model has loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from exact8.graph.model import Graph, Node, names_read
from exact8.graph.passes.simplification import MAX_HOPS
from exact8.numerics import Array

_PACKED_INPUTS = {
    "Gemm": (1,), "MatMul": (1,), "MatMulInteger": (1,), "com.microsoft.DynamicQuantizeMatMul": (1,),
    "com.microsoft.GatherBlockQuantized": (0, 2, 3), "com.microsoft.MatMulIntegerToFloat": (1,),
    "com.microsoft.MatMulNBits": (1, 2, 3), "exact8.GatherOrZero": (0,),
}  # fmt: skip
"""By position. They are read once, to pack them."""
_SMALL_BYTES, _CHUNK_BYTES = 256, 4 << 20


def packed_weight_count(graph: Graph) -> int:
    """Roughly."""
    return sum(
        node.op in _PACKED_INPUTS and any(name in graph.constants for name in node.inputs) for node in graph.nodes
    )


def owned_constants(graph: Graph, release_pages: Callable[[], None]) -> dict[str, Array]:
    """Those that are only packed stay where they are."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in names_read(node):
            readers[name].append(node)

    def is_only_packed(name: str, hops: int = MAX_HOPS) -> bool:
        return hops > 0 and all(packs(node, name, hops) for node in readers[name])

    def packs(node: Node, name: str, hops: int) -> bool:
        if node.op == "exact8.DequantizeHalfBytes" or (
            node.op == "DequantizeLinear" and node.attributes.get("block_size")
        ):
            return True
        if node.op in ("Identity", "Reshape", "Transpose", "DequantizeLinear"):
            return node.inputs[0] == name and is_only_packed(node.outputs[0], hops - 1)
        positions = [at for at, each in enumerate(node.inputs) if each == name]
        return bool(positions) and set(positions) <= set(_PACKED_INPUTS.get(node.op, ()))

    def copied(array: Array) -> Array:
        """Piece by piece, or a large table would be in memory twice."""
        copy, flat, step = np.empty(array.size, array.dtype), array.reshape(-1), _CHUNK_BYTES // array.itemsize
        for start in range(0, array.size, step):
            copy[start : start + step] = flat[start : start + step]
            if array.size > step:
                release_pages()
        return copy.reshape(array.shape)

    return {
        name: array if array.nbytes > _SMALL_BYTES and is_only_packed(name) else copied(array)
        for name, array in graph.constants.items()
    }
