"""Finds input sizes on both sides of the guards of a session's plans."""

import contextlib
import itertools
import operator
from types import SimpleNamespace

import numpy as np

from exact8 import ModelError
from exact8.graph.running.signature import Example
from exact8.graph.running.variants import Variants
from exact8.plan import binding
from exact8.sizes import SizeFunction

RELATIONS = {"==": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge}
SMALL_SIZES = {1: range(100), 2: range(20), 3: range(10), 4: (0, 1, 2, 3, 4, 7), 5: (0, 1, 2, 3, 7)}
"""By the number of open axes. Every combination is looked at."""


class Guards:
    """Those of one plan, which forgets them once it is made."""

    def __init__(self, scope):
        self.guards, self._scope = list(scope.guards), SimpleNamespace(atoms=list(scope.atoms), guards=[])
        self._sizes = [SizeFunction(self._scope, [guard.size]).evaluate for guard in self.guards]

    def margins(self, symbols):
        """For each guard up to the first that fails: whether it holds, and how far its size is from its number."""
        for (_, relation, number), size in zip(self.guards, self._sizes, strict=True):
            (value,) = size(*symbols)
            holds = RELATIONS[relation](value, number)
            yield holds, abs(value - number)
            if not holds:
                return


class Spy:
    """Sees every plan's guards, and what each segment is run on."""

    def __init__(self, monkeypatch):
        self._scopes, self.examples = {}, {}
        recent = Variants.recent

        def size_function(scope, sizes):
            function = SizeFunction(scope, sizes)
            if scope.guards:
                self._scopes[function.evaluate] = SimpleNamespace(guards=scope.guards, atoms=scope.atoms)
            return function

        def noting(variants, example):
            self.examples[variants] = example
            return recent(variants, example)

        monkeypatch.setattr(binding, "SizeFunction", size_function)
        monkeypatch.setattr(Variants, "recent", noting)

    def guards_of(self, plan):
        return Guards(self._scopes.get(plan._evaluate, SimpleNamespace(guards=[], atoms=[])))


def segments_of(session):
    return session._loaded.engine._whole


class GuardSearch:
    """`scout` is another session of the same model. It shows what later segments get for given input sizes."""

    def __init__(self, graph, session, scout, spy, most_elements):
        self._graph, self._session, self._scout, self._spy = graph, session, scout, spy
        self._most_elements, self._examples, self._searched = most_elements, {}, set()
        self.crossed, self.uncrossed = [], []

    def sizes(self):
        """For each guard, the nearest sizes on either side that pass all earlier guards. Running them adds plans."""
        while pending := [
            (index, variant)
            for index, segment in enumerate(segments_of(self._session))
            for variant in segment._variants
            if variant not in self._searched
        ]:
            self._searched.add(pending[-1][1])
            for point in self._around_guards(*pending[-1]):
                yield dict(zip(self._graph.axes, point, strict=True))

    def _around_guards(self, index, variant):
        guards, nearest = self._spy.guards_of(variant.plan), {}

        def passed(point):
            """How many guards it passes."""
            example = self._example(index, point)
            symbols = variant.signature.symbols(example) if example else None
            margins = [] if symbols is None else list(guards.margins(symbols))
            for at, (holds, margin) in enumerate(margins):
                rank = margin, point.count(0), point.count(1), sum(point), point
                nearest[at, holds] = min(nearest.get((at, holds), rank), rank)
            return sum(holds for holds, _ in margins)

        if not guards.guards:
            return []
        points = list(itertools.product(SMALL_SIZES[len(self._graph.axes)], repeat=len(self._graph.axes)))
        if not self._is_direct(index):
            points = points[:: len(points) // 80 | 1]
        best = max([*points, *self._examples], key=lambda point: (passed(point), -point.count(0), -sum(point)))
        for axis in range(len(best)):
            self._bisect(lambda size: (*best[:axis], size, *best[axis + 1 :]), best[axis], passed)
        for at, guard in enumerate(guards.guards):
            (self.crossed if {(at, True), (at, False)} <= nearest.keys() else self.uncrossed).append(guard)
        return dict.fromkeys(rank[-1] for rank in nearest.values())

    def _bisect(self, point_at, low, passed):
        """Closes in on the first size past `low` at which fewer guards hold."""
        count, high = passed(point_at(low)), 2 * low + 1
        while self._fits(point_at(high)) and passed(point_at(high)) >= count:
            low, high = high, 2 * high + 1
        while high - low > 1 and self._fits(point_at(high)):
            middle = (low + high) // 2
            low, high = (middle, high) if passed(point_at(middle)) >= count else (low, middle)

    def _fits(self, point):
        return self._graph.elements(dict(zip(self._graph.axes, point, strict=True))) <= self._most_elements

    def _is_direct(self, index):
        segment = segments_of(self._session)[index].segment
        return not segment.value_inputs and self._graph.inputs.keys() >= set(segment.inputs)

    def _example(self, index, point):
        sizes, graph = dict(zip(self._graph.axes, point, strict=True)), self._graph
        if not self._fits(point):
            return None
        if self._is_direct(index):
            names = segments_of(self._session)[index].segment.inputs
            return Example(tuple((np.dtype(graph.inputs[name][0]), graph.shape(name, sizes)) for name in names))
        if point not in self._examples:
            self._spy.examples.clear()
            with contextlib.suppress(ModelError):
                self._scout.run(None, graph.feeds(sizes))
            self._examples[point] = [self._spy.examples.get(segment) for segment in segments_of(self._scout)]
        return self._examples[point][index]
