"""Finds the layers that make a result poor, returns the worst to float, and says what is left."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from exact8.graph.model import quoted

from .fidelity import POOR_SQNR, in_words
from .layers import FloatLayer
from .trials import Trials

_CULPRIT_SQNR = POOR_SQNR + 5
"""A layer that gives less by itself leaves too little room for the others."""
_LEAST_GAIN = 3
_LEAST_CULPRITS, _CULPRIT_SHARE = 4, 0.25
"""So many layers may go to float unasked, or this share of them."""
_MOST_TRIALS = 64
_NAMED_LAYERS = 3
_CHECKING = "Checking the result"


class Blame:
    def __init__(self, trials: Trials, layers: Sequence[FloatLayer]) -> None:
        self._trials, self._layers = trials, layers
        self._alone: dict[FloatLayer, float] = {}
        """The outputs' SQNR with only this layer in int8, from the worst up."""

    def sound_layers(self) -> list[FloatLayer]:
        """All of them, unless the result is poor and a few are the cause. Those get a reason."""
        before = self._trials.quality(self._layers, _CHECKING).sqnr
        if before >= POOR_SQNR:
            return list(self._layers)
        most = max(_LEAST_CULPRITS, int(len(self._layers) * _CULPRIT_SHARE))
        culprits: list[FloatLayer] = []
        for layer, sqnr in self._worst_first(before):
            self._alone[layer] = sqnr
            if sqnr < _CULPRIT_SQNR and len(culprits) < most:
                culprits.append(layer)
            elif len(self._alone) >= len(culprits) + _NAMED_LAYERS:
                break
        others = [layer for layer in self._layers if layer not in culprits]
        if not culprits or not self._trials.quality(others, _CHECKING).sqnr > before + _LEAST_GAIN:
            return list(self._layers)
        for layer in culprits:
            layer.reason = f"with it alone in int8, the outputs have {in_words(self._alone[layer])}"
        return others

    def complaints(self, kept: Collection[FloatLayer]) -> list[str]:
        if not kept or (quality := self._trials.quality(kept, _CHECKING)).sqnr >= POOR_SQNR:
            return []
        named = [f"{quoted(each.name)} ({sqnr:.1f} dB alone)" for each, sqnr in self._alone.items() if each in kept]
        return [
            f"The result is poor: {quoted(quality.output)} has {in_words(quality.sqnr)} on the calibration data."
            + (f" Most to blame: {', '.join(named[:_NAMED_LAYERS])}." if named else "")
            + " Exclude layers, or set a least SQNR."
        ]

    def _worst_first(self, overall: float) -> Iterator[tuple[FloatLayer, float]]:
        """The noises of layers roughly add, so it halves the noisiest set of them until that is one layer."""
        cases, order = self._trials.hardest_cases(self._layers), itertools.count()
        offset = overall - self._trials.sqnr(self._layers, cases)  # These cases are harder than most.
        sets = [(overall, next(order), self._layers)]
        for done in range(0, _MOST_TRIALS + 1, 2):
            self._trials.progress("Finding the layers to blame", done, None)
            while sets and len(sets[0][2]) == 1:
                sqnr, _, (layer,) = heapq.heappop(sets)
                yield layer, sqnr
            if not sets or done == _MOST_TRIALS:
                break
            layers = heapq.heappop(sets)[2]
            for half in (layers[: len(layers) // 2], layers[len(layers) // 2 :]):
                sqnr = self._trials.sqnr(half, cases) + (offset if math.isfinite(offset) else 0)
                heapq.heappush(sets, (sqnr, next(order), half))
        yield from ((layers[0], sqnr) for sqnr, _, layers in sorted(sets) if len(layers) == 1)
