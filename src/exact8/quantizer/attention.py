"""Says which rows of a layer's input matter most, where attention reads what the layer makes of them.

Transformers pour much of their attention on a few tokens. The rounding of those tokens' values then reaches every other
token, and no averaging removes it.
"""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.model import Graph
from exact8.numerics import Array

from .data.samples import Feed
from .editing import Links
from .layers import FloatLayer, Network
from .placement import MOVES
from .probing import Probe

_ARRANGE_VALUES = (*MOVES, "Concat", "Expand", "Identity")
_MOST_PAIRS = 1 << 23
"""Of a query and a key, in all layers. With 16 heads they take 512 MiB."""
_PASS_WEIGHTS = ("Cast", "Dropout", "Identity")


def attention_weights(network: Network, graph: Graph, largest_feed: Feed, threads: int) -> dict[str, str]:
    """For the input of each dense layer that makes attention's values, the tensor that weighs them.

    There are none if those tensors, which grow as the square of the length, would take too much memory.
    """
    links, layers = Links(network.graph), network.with_scheme("per-row")
    found = {layer.input: weights for layer in layers if (weights := _weights_for(layer, links))}
    inputs = Probe(graph, found, threads)(largest_feed).values() if found else []
    pairs = sum(math.prod(rows.shape[:-1]) * rows.shape[-2] for each in inputs for rows in each if rows.ndim > 1)
    return found if pairs <= _MOST_PAIRS else {}


def _weights_for(layer: FloatLayer, links: Links) -> str | None:
    names = [layer.output]
    for name in names:
        for node in links.readers[name]:
            if node.op in _ARRANGE_VALUES:
                names += [output for output in node.outputs if output not in names]
            elif node.op == "MatMul" and node.inputs[1:] == [name]:
                source = links.producers.get(node.inputs[0])
                while source and source.op in _PASS_WEIGHTS:
                    source = links.producers.get(source.inputs[0])
                if source and source.op == "Softmax":
                    return node.inputs[0]
    return None


def row_importance(weights: Array, rows: Array, is_kept: Array) -> Array | None:
    """For the kept ones of rows that run over a batch and its tokens. The weights are [batch, heads, queries, keys].

    A row counts 1 for its own sake, and the square of all the attention that it gets. None if the shapes do not fit.
    """
    tokens = weights.shape[-2] if weights.ndim == 4 else 0
    if not 0 < tokens <= weights.shape[-1] or rows.shape[:-1] not in ((len(weights), tokens), (len(weights) * tokens,)):
        return None
    own = weights[..., -tokens:]  # Any keys before these are a cache's.
    received = np.where(is_kept.reshape(-1, 1, tokens, 1), own, 0).sum(2)
    return np.asarray(1 + np.square(np.nan_to_num(received)).mean(1).ravel()[is_kept])
