"""Returns to float the layers that int8 is known to serve badly, or that calibration says nothing about."""

from __future__ import annotations

import numpy as np

from exact8.frontend.feeds import listed
from exact8.graph.model import all_nodes, names_read

from .calibration import Calibration
from .constants import Constants
from .editing import Links, upstream
from .layers import FloatLayer, Network
from .placement import CARRY_CODES, MOVES
from .statistics import ChannelSizes

_DECODER_SHARE = 0.002
"""Of all weights. A last layer under this gains no time or size, and nothing after it averages its errors away."""
_FAINT_SHARE, _FAINT_RATIO = 0.25, 32


def avoid_known_hazards(network: Network) -> None:
    links, layers = Links(network.graph), network.with_scheme("static", "per-row")
    before_layers = upstream(network.graph, [layer.input for layer in layers])
    total = sum(layer.weights.size for layer in network.with_scheme())
    for layer in layers:
        source = links.producers.get(layer.input)
        while source and source.op in (*MOVES, "Identity"):
            source = links.producers.get(source.inputs[0])
        if source and source.op == "Softmax":
            layer.reason = "it reads probabilities, and rounding would lose the small ones"
        elif layer.output not in before_layers and layer.weights.size < _DECODER_SHARE * total:
            layer.reason = "it is small, and only decodes a result"


def avoid_unmeasured(network: Network, calibration: Calibration) -> list[FloatLayer]:
    """Returns the dense layers whose statistics say nothing. They need no range, so they stay in int8."""
    layers, measured = network.with_scheme("static", "per-row"), calibration.inputs | calibration.activations
    fixed = {name for name, sizes in measured.items() if not sizes.varies}
    if any(sizes.differs_between_samples for sizes in measured.values()):
        fixed.update(name for name, sizes in calibration.activations.items() if not sizes.differs_between_samples)
    fixed = _with_consequences(network, fixed)
    incomplete = _with_consequences(
        network, {name for name in fixed & measured.keys() if measured[name].is_seen and not measured[name].peak.any()}
    )
    for node in all_nodes(network.graph):
        if node.op in CARRY_CODES and not incomplete.isdisjoint(node.inputs):
            incomplete.update(node.outputs)
    for layer in network.with_scheme("static"):
        if not calibration.activations[layer.input].is_seen:
            layer.reason = "the calibration data never reaches it"
        elif layer.input in fixed:
            is_zero = not calibration.activations[layer.input].peak.any()
            layer.reason = (
                f"its input is {'zero' if is_zero else 'the same'} in all calibration data, so its range is unknown"
            )
        elif layer.input in incomplete:
            layer.reason = "a part of its input is zero in all calibration data, so its range is unknown"
        elif _has_faint_samples(calibration.activations[layer.input]):
            layer.reason = "its input is so much fainter in some samples than in others that one range cannot serve all"
    before_convolutions = upstream(network.graph, [layer.input for layer in network.with_scheme("static")])
    if constant := sorted(calibration.inputs.keys() & fixed & before_convolutions):
        network.warnings.append(
            f"The calibration data never changes {listed(constant)}, so other values may be clipped."
        )
    network.unrounded |= (
        fixed
        | incomplete
        | {name for name, sizes in calibration.activations.items() if not sizes.is_finite or _has_faint_samples(sizes)}
    )
    families = {calibration.rows[each] for each in layers if each in calibration.rows and each.input not in fixed}
    return [layer for layer, rows in calibration.rows.items() if rows not in families or not len(rows.rows)]


def _with_consequences(network: Network, names: set[str]) -> set[str]:
    """And the tensors that follow from those and from constants alone."""
    found, constants = set(names), Constants(network.graph)
    for node in all_nodes(network.graph):
        sources = [name for name in names_read(node) if name not in constants]
        if sources and found.issuperset(sources):
            found.update(filter(None, node.outputs))
    return found


def _has_faint_samples(sizes: ChannelSizes) -> bool:
    """As sound has, in which a whisper matters as much as a shout."""
    peaks = sizes.sample_peaks.max(1)
    return bool(peaks.any() and np.quantile(peaks[peaks > 0], _FAINT_SHARE) * _FAINT_RATIO < sizes.peak.max())
