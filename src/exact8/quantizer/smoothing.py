"""Evens out and centres the channels of the rows that dense layers read."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from exact8.graph.model import Graph, Node
from exact8.numerics import Array

from .balancing import Balance
from .constants import Constants
from .editing import Builder, Links
from .layers import FloatLayer, Network
from .rounding import row_steps
from .statistics import Reservoir

_BALANCES = (Balance(strength=0.5, floor=0.25), Balance(strength=0.7, floor=0.5), Balance(strength=0.5, floor=2))
_TIED_SHARE = 0.5
"""The power of the factors that a tied table takes. Its look-ups lose what its product gains."""
_LEAST_ROWS = 16
"""Fewer cannot both fit a change and judge it."""
_COST_OF_A_NODE = 10 ** (0.3 / 10)
_POWER = 4
"""Of the mean that gives a channel's size. It follows the peaks, which decide a row's scale, but not one alone."""


class _Change(NamedTuple):
    """`rows / divisor - shift`."""

    divisor: Array | None
    shift: Array | None = None
    is_skewed: bool = False


def smooth(network: Network, rows: Mapping[FloatLayer, Reservoir]) -> None:
    """The factors go into what produces the rows if possible, and otherwise into a Mul. A Sub takes the means away."""
    families: dict[Reservoir, list[FloatLayer]] = defaultdict(list)
    for layer, reservoir in rows.items():
        families[reservoir].append(layer)
    changes = {}
    for reservoir, layers in families.items():
        changes.update(
            dict.fromkeys(layers, _best_change(reservoir.rows / layers[0].input_divisor, reservoir.importance, layers))
        )
    for layer, change in changes.items():
        layer.is_skewed = change.is_skewed
    network.graph = _Smoother(network, changes).graph()


def _best_change(rows: Array, importance: Array, layers: list[FloatLayer]) -> _Change:
    """Each candidate is fitted to half of the rows and judged on the others. Sparse rows are often best left alone."""
    order = np.random.default_rng(0).permutation(len(rows))  # Or one position of every text could be in one half.
    rows, importance, gains = rows[order], importance[order], np.sum([layer.input_gains() for layer in layers], axis=0)
    share = _TIED_SHARE if any(layer.is_tied for layer in layers) else 1
    matrices = [np.abs(layer.weights[0]) for layer in layers if not layer.twins or layer is layer.twins[0]]

    @functools.cache
    def mean_and_sizes(step: int, is_centred: bool) -> tuple[Array, Array]:
        values, shares = rows[::step].astype(np.float64), importance[::step] / importance[::step].sum()
        mean = shares @ values * is_centred
        return mean.astype(np.float32), (shares @ (values - mean) ** _POWER) ** (1 / _POWER)

    def fitted(step: int, balance: Balance | None, is_centred: bool, is_skewed: bool) -> _Change:
        if balance is None:
            return _Change(None, None, is_skewed)
        mean, sizes = mean_and_sizes(step, is_centred)
        divisor = balance.divisor(sizes, gains) ** share
        return _Change(divisor, mean / divisor if is_centred else None, is_skewed)

    def noise(candidate: tuple[Balance | None, bool, bool]) -> float:
        divisor, shift, is_skewed = fitted(2, *candidate)
        nodes = (divisor is not None) + (shift is not None) + is_skewed
        divisor = np.ones(len(gains), np.float32) if divisor is None else divisor
        values = (rows[1::2] / divisor - (0 if shift is None else shift)).astype(np.float64)
        steps = np.maximum(row_steps(values, is_skewed), np.finfo(np.float32).tiny)
        errors = np.square((values - np.rint(values / steps) * steps) * divisor) @ gains
        weight_steps = np.concatenate([(each * divisor[:, None]).max(0) for each in matrices]).astype(np.float64) / 127
        of_weights = values.var(0).sum() * np.square(weight_steps).sum() / 12
        return float((errors * importance[1::2]).mean() + of_weights) * _COST_OF_A_NODE**nodes

    if len(rows) < _LEAST_ROWS:
        return fitted(1, _BALANCES[-1], False, False)
    candidates = [(balance, False, is_skewed) for balance in (None, *_BALANCES) for is_skewed in (False, True)]
    return fitted(1, *min([*candidates, *((balance, True, False) for balance in _BALANCES)], key=noise))


class _Smoother:
    def __init__(self, network: Network, changes: Mapping[FloatLayer, _Change]) -> None:
        self._network, self._changes = network, changes
        self._links, self._builder, self._constants = (
            Links(network.graph),
            Builder(network.graph),
            Constants(network.graph),
        )

    def graph(self) -> Graph:
        return self._builder.rebuilt(self._fill)

    def _fill(self, graph: Graph) -> None:
        readers: dict[str, list[FloatLayer]] = defaultdict(list)
        for layer in map(self._network.layers.get, graph.nodes):
            if layer and layer in self._changes:
                readers[layer.input].append(layer)
        for node in graph.nodes:
            if node in self._network.layers and self._network.layers[node] in readers.get(node.inputs[0], ()):
                self._change_input(readers.pop(node.inputs[0]))
            self._builder.nodes.append(node)

    def _change_input(self, layers: list[FloatLayer]) -> None:
        builder, links, source, (divisor, shift, _) = (
            self._builder,
            self._links,
            layers[0].input,
            self._changes[layers[0]],
        )
        if divisor is None:
            return
        name, is_private = source, len(links.readers[source]) == len(layers) and source not in links.outputs
        if not (is_private and self._fold(links.producers.get(source), 1 / divisor)):
            name = builder.add("Mul", f"{source}/smooth", name, builder.constant(f"{source}/smoothing", 1 / divisor))
        if shift is not None:
            name = builder.add("Sub", f"{source}/centre", name, builder.constant(f"{source}/means", shift))
        for layer in layers:
            layer.expect_divided_input(divisor)
            if shift is not None:
                layer.expect_shifted_input(shift)
            layer.node.inputs = [name]

    def _fold(self, node: Node | None, factor: Array) -> bool:
        """Multiplies the node's result by `factor` along its last axis, if its constants can do that."""
        if node is None or any(node.outputs[1:]):
            return False
        if layer := self._network.layers.get(node):
            if can_scale := layer.scheme == "per-row" and not layer.is_shared:
                layer.scale_output(factor)
            return can_scale
        constants, links = self._constants, self._links
        fixed = [place for place, name in enumerate(node.inputs) if name in constants and constants[name].ndim <= 1]
        computed = [name for name in node.inputs if name and name not in constants]
        if len(computed) != 1 or len(fixed) + 1 != len(list(filter(None, node.inputs))):
            return False
        if node.op in ("Relu", "Add"):
            source = links.producers.get(computed[0]) if links.only_reader(computed[0], node.op) else None
            if not self._fold(source, factor):
                return False
        elif node.op == "Mul":
            if constants[node.inputs[fixed[0]]].shape != factor.shape:
                return False
        elif node.op not in ("LayerNormalization", "RMSNormalization") or node.inputs[0] != computed[0]:
            return False
        node.inputs = list(node.inputs)  # The list may be the source graph's.
        for place in fixed:
            node.inputs[place] = self._builder.constant(
                f"{node.inputs[place]}/smoothed", constants[node.inputs[place]] * factor
            )
        return True
