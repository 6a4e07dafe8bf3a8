"""The unidirectional LSTM, as Keras 2's layer is converted. It gives its last states as further outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exact8.graph.tracing.matmul import integer_matmul, matmul
from exact8.graph.tracing.products import IntegerOperand
from exact8.graph.tracing.recurrence import recur
from exact8.graph.tracing.tensor import FLOAT32, INT8, INT32, Tensor, apply, require
from exact8.graph.tracing.trace import Trace
from exact8.numerics import Array

from .. import integers, interpolation
from ..integers import Multiplier
from ..model import Operation
from .dense import bias_of, hybrid_product, known_part, operand
from .hybrid import signed_weights
from .stages import TANH, activated, halved, narrowed, rescaled
from .table import FLOAT, builtin

# Among the inputs. Gates are in the order input, forget, cell and output.
_OF_INPUT, _OF_STATE, _BIASES, _HIDDEN, _CELL = range(1, 5), range(5, 9), range(12, 16), 18, 19
_EXTRAS = {"with peepholes": range(9, 12), "with a projection": (16, 17), "with layer normalisation": range(20, 24)}
_GATE_STEP, _GATE_WHOLE_BITS = 2.0**-12, 3
_INT16 = np.dtype(np.int16)

_Advance = Callable[[Tensor, Tensor], Iterator[Tensor]]


def _lacks(operation: Operation) -> str | None:
    given = {at for at, each in enumerate(operation.operands) if each}
    if not given.issuperset((*_OF_INPUT, *_OF_STATE, *_BIASES, _HIDDEN, _CELL)):
        return "without all four gates, their biases and two states"
    if not (operation.input(_HIDDEN).is_variable and operation.input(_CELL).is_variable):
        return "for states that are not variables"
    if operation.option("diagonal_recurrent_tensors"):
        return "with diagonal weights"
    cell = operation.input(_CELL)
    if cell.dtype == _INT16 and cell.scales.size and not 2**-15.5 < cell.scales[0] < 2**-8.5:
        return "for a cell state whose scale is not from 2^-15 to 2^-9"
    return next((feature for feature, places in _EXTRAS.items() if not given.isdisjoint(places)), None)


class _Weights(NamedTuple):
    """The four gates side by side, as [inputs, 4 * units]."""

    matrix: Tensor
    scales: Array
    """For each column, unless they are floats."""


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", types=(*FLOAT, "int8"), lacks=_lacks)
def lstm(x: Tensor, *others: Tensor | None, operation: Operation) -> list[Tensor]:
    inputs, is_time_major = (x, *others), operation.option("time_major")
    hidden, cell, first = inputs[_HIDDEN], inputs[_CELL], inputs[_OF_INPUT[0]]
    assert hidden and cell and first, "checked at load"  # noqa: PT018
    if x.rank != 3 or first.rank != 2:
        raise ValueError(f"an input of shape {x.shape} and weights of shape {first.shape} must have 3 axes and 2")
    x = x if is_time_major else x.transpose((1, 0, 2))
    (steps, batch, depth), units = x.shape, first.shape[0]
    weights = _side_by_side(operation, _OF_INPUT, (units, depth)), _side_by_side(operation, _OF_STATE, (units, units))
    biases = [bias_of(inputs[at], units, FLOAT32 if x.dtype == FLOAT32 else INT32) for at in _BIASES]
    if any(each is None or each.value is None for each in biases):
        raise ValueError("its biases must be constant")
    bias = Tensor.constant(
        np.concatenate([each.value for each in biases if each and each.value is not None]), is_static=True
    )
    require(x.dtype, hidden)
    require(FLOAT32 if x.dtype == FLOAT32 else _INT16, cell)
    advance = (_in_floats if x.dtype == FLOAT32 else _in_integers)(x, *weights, bias, operation)
    cells, outputs = recur(steps, [_for_batch(each, batch, units) for each in (cell, hidden)], advance)
    y, last = (
        outputs.along(0, slice(1, None)),
        [each.along(0, slice(steps, None)).reshape((batch, units)) for each in (outputs, cells)],
    )
    return [y if is_time_major else y.transpose((1, 0, 2)), *last]


def _for_batch(state: Tensor, batch: int, units: int) -> Tensor:
    """The file's states are for its own batch. One row serves any."""
    return (
        state.reshape((1, units)).broadcast_to((batch, units)) if state.size == units else state.reshape((batch, units))
    )


def _side_by_side(operation: Operation, places: Sequence[int], shape: tuple[int, int]) -> _Weights:
    gates = [operation.input(at) for at in places]
    fitting = [each for each in gates if (each.shape, each.dtype) == (shape, gates[0].dtype)]
    if len(values := [each.value for each in fitting if each.value is not None]) < len(gates):
        raise ValueError(f"its gates' weights must be constants of one type and of shape {shape}")
    matrix = Tensor.constant(
        Trace.current().remember(("gates", operation, places[0]), lambda: np.concatenate(values).T), is_static=True
    )
    if matrix.dtype == FLOAT32:
        return _Weights(matrix, np.zeros(0))
    return _Weights(signed_weights(matrix, gates[0]), np.repeat([each.scale for each in gates], shape[0]))


def _gates(x: Tensor) -> list[Tensor]:
    units = x.shape[-1] // 4
    return [x.along(x.rank - 1, slice(at * units, (at + 1) * units)) for at in range(4)]


def _in_floats(x: Tensor, of_input: _Weights, of_state: _Weights, bias: Tensor, operation: Operation) -> _Advance:
    def product(rows: Tensor, weights: _Weights) -> Tensor:
        if weights.matrix.dtype == FLOAT32:
            return matmul(rows, weights.matrix)
        is_asymmetric = operation.option("asymmetric_quantize_inputs")
        return hybrid_product(rows, *weights, is_asymmetric=is_asymmetric, is_recurrent=weights is of_state)

    def squashed(values: Tensor) -> Tensor:
        is_tanh = operation.option("fused_activation_function") == TANH
        return apply("tanh", values) if is_tanh else activated(values, operation)

    projected, limit = product(x, of_input) + bias, operation.option("cell_clip")
    projected.settle()

    def advance(cell: Tensor, hidden: Tensor) -> Iterator[Tensor]:
        admitted, kept, candidate, shown = _gates(product(hidden, of_state) + projected)
        cell = apply("sigmoid", kept) * cell + apply("sigmoid", admitted) * squashed(candidate)
        yield (cell := apply("clamp", cell, -limit, limit) if limit > 0 else cell)
        yield apply("sigmoid", shown) * squashed(cell)

    return advance


def _in_integers(x: Tensor, of_input: _Weights, of_state: _Weights, bias: Tensor, operation: Operation) -> _Advance:
    source, state, is_micro = operation.input(), operation.input(_HIDDEN), operation.is_micro
    cell_scale = float(operation.input(_CELL).scale)
    whole = 15 + round(math.log2(cell_scale))
    if not is_micro and len(operation.intermediates) != 5:
        raise ValueError("it lacks the five intermediate tensors that give its scales")
    result = state if is_micro else operation.intermediates[4]
    precision = np.float64 if is_micro else np.float32
    to_hidden = Multiplier.of(precision(2.0**-30 / float(result.scale)))
    limit = int(min(operation.option("cell_clip") / cell_scale, 32767))

    def product(codes: Tensor, is_state: bool) -> Tensor:
        declared, weights = (state, of_state) if is_state else (source, of_input)
        require(INT8, weights.matrix)
        matrix = IntegerOperand(weights.matrix, Tensor.constant(0, INT8))
        sums = integer_matmul(operand(codes, declared), matrix, 0 if is_state else known_part(bias))
        ratios = np.multiply(weights.scales, declared.scale, dtype=precision) / _GATE_STEP
        steps = rescaled(sums, Multiplier.of(ratios), bound=1 << 31)
        return _within_int16(steps) if is_micro or not is_state else steps

    def shifted(values: Tensor, places: int) -> Tensor:
        """Micro takes a power of two for any other multiplier, and so rounds twice."""
        return (
            _within_int16(rescaled(values, Multiplier.of(2.0**-places)))
            if is_micro
            else halved(values, places).to(_INT16).to(INT32)
        )

    def curve(values: Tensor, whole_bits: int | None = None) -> Tensor:
        return values.to(_INT16).looked_up(_table(whole_bits, is_micro)).to(INT32)

    projected = product(x, is_state=False)
    projected.settle()

    def advance(cell: Tensor, hidden: Tensor) -> Iterator[Tensor]:
        admitted, kept, candidate, shown = _gates(_within_int16(product(hidden, is_state=True) + projected))
        gained = shifted(curve(admitted) * curve(candidate, _GATE_WHOLE_BITS), 15 + whole)
        cell = _within_int16(shifted(curve(kept) * cell.to(INT32), 15) + gained)
        yield (cell := (apply("clamp", cell, -limit, limit) if limit > 0 else cell).to(_INT16))
        yield narrowed(rescaled(curve(shown) * curve(cell, whole), to_hidden, result.zero_point), state)

    return advance


def _within_int16(x: Tensor) -> Tensor:
    return apply("clamp", x, -32768, 32767)


@functools.cache
def _table(whole_bits: int | None, is_micro: bool) -> Array:
    """For each int16, tanh if it has so many whole bits, or else the logistic function."""
    x = np.arange(1 << 16).astype(_INT16).astype(np.int64)
    if whole_bits is None:
        return (interpolation.logistic(x) if is_micro else integers.logistic(x, _GATE_WHOLE_BITS, 16)).astype(_INT16)
    return (interpolation.tanh(x, whole_bits) if is_micro else integers.tanh(x, whole_bits, 16)).astype(_INT16)
