"""Traces the calls whose results follow from constants and shapes.

With fixed sizes they give constants. With open ones they give expressions, or formulas that each run computes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from exact8.numerics import Array
from exact8.plan.binding import PlanError

from ..calls import Call
from ..model import ModelError
from ..tracing import size_arithmetic
from ..tracing.quantized import dequantized_bound
from ..tracing.tensor import Tensor
from ..tracing.trace import ModelResources

_SHAPE_LIKE = 32
"""Constants up to this size are compared by content, and larger ones by identity."""


class Folder:
    """For one trace. Every layer of a model repeats the same shape arithmetic, which is done once."""

    def __init__(self, resources: ModelResources) -> None:
        self._resources = resources
        self._results: dict[Hashable, tuple[Sequence[Tensor], object]] = {}
        self.nbytes = 0
        """The size of the constants that it has made, such as a causal mask. The plan may hold them all."""

    def fold(self, call: Call, operands: list[Tensor | None]) -> Sequence[Tensor]:
        if call.operator.reads_shape_only:
            return call.trace(operands)
        key = (call.signature, *map(_key, operands))
        if key not in self._results:
            self._results[key] = self._trace(call, operands), operands  # Their identities are in the key.
            return self._results[key][0]
        for tensor in self._results[key][0]:
            tensor.settle()
        return self._results[key][0]

    def close(self) -> None:
        """Its tensors refer back to it, and that cycle would keep the model's packed weights."""
        self._results.clear()

    def evaluate(self, call: Call, operands: Sequence[Tensor | None]) -> list[Array]:
        with _already_blamed():
            values = call.evaluate(self._resources, [x.pinned().value if x else None for x in operands])
        self.nbytes += sum([value.nbytes for value in values])
        return values

    def _trace(self, call: Call, operands: list[Tensor | None]) -> Sequence[Tensor]:
        if call.operator.host or all(not x or x.value is not None for x in operands):
            return list(map(Tensor.constant, self.evaluate(call, operands)))
        # An operator may treat a static number specially, and `evaluate` would not.
        given = [Tensor.constant(x.value) if x and x.value is not None and x.size == 1 else x for x in operands]
        results, deferred = [x.plain() for x in call.trace(given)], _DeferredCall(self, call, operands)
        for position, tensor in enumerate(results):
            if tensor.elements is None and not tensor.follows_from_sizes:
                tensor.follows_from_sizes, tensor.derivation = True, _Derivation(deferred, position)
        return results


@contextmanager
def _already_blamed() -> Iterator[None]:
    """A call that is evaluated names its own node, so the planner must not add the one that it is tracing."""
    try:
        yield
    except ModelError as error:
        raise PlanError(None, str(error)) from error


def _key(x: Tensor | None) -> Hashable:
    if x is None:
        return None
    if x.value is not None:
        return (x.dtype, x.shape, x.value.tobytes()) if x.value.size <= _SHAPE_LIKE else id(x.value)
    return id(x) if x.sizes is None else (x.dtype, size_arithmetic.key_of(x.sizes))


@dataclass(eq=False)
class _DeferredCall:
    folder: Folder
    call: Call
    operands: Sequence[Tensor | None]
    values: list[Array] | None = None

    def with_sources(self) -> list[_DeferredCall]:
        """Each after those that it reads, and so itself last. The chain may be deeper than Python's stack."""
        ordered: dict[_DeferredCall, None] = {}
        pending = [self]
        while pending:
            derivations = [x.derivation for x in pending[-1].operands if x]
            if waiting := [d.source for d in derivations if isinstance(d, _Derivation) and d.source not in ordered]:
                pending += waiting
            else:
                ordered[pending.pop()] = None
        return list(ordered)


@dataclass(frozen=True)
class _Derivation:
    source: _DeferredCall
    position: int

    def value(self) -> Array:
        for deferred in self.source.with_sources() if self.source.values is None else ():
            if deferred.values is None:
                deferred.values = deferred.folder.evaluate(deferred.call, deferred.operands)
        assert self.source.values is not None
        return self.source.values[self.position]

    def bound(self) -> float:
        bounds, pending, seen = [0.0], [self.source], set[_DeferredCall]()
        while pending:
            if (deferred := pending.pop()) in seen:
                continue
            seen.add(deferred)
            node, operands = deferred.call.node, [x for x in deferred.operands if x]
            if deferred.call.operator.makes_codes and operands[1].value is not None:
                bounds.append(dequantized_bound(operands[0].dtype, operands[1].value))
            elif node.op == "ConstantOfShape":
                bounds.append(np.abs(node.attributes.get("value", 0.0)).max())
            elif not deferred.call.operator.only_picks:
                return math.inf
            for x in operands if deferred.call.operator.only_picks else ():
                if x.dtype.kind == "f" and isinstance(x.derivation, _Derivation):
                    pending.append(x.derivation.source)
                elif x.dtype.kind == "f":
                    bounds.append(math.inf if x.value is None else np.abs(x.value).max(initial=0))
        return float(np.max(bounds))
