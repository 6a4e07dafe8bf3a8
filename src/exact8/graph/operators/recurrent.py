"""Recurrent layers. The input is multiplied for all time steps at once, and the rest is a recurrence in kernels.

Inside, a tensor is [step, direction, batch, channel], and a reverse direction's steps count from the last time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import Shape

from ..registry import Check, one_of, operator
from ..tracing import movement, quantized
from ..tracing.checks import ensure
from ..tracing.matmul import integer_matmul, matmul
from ..tracing.products import IntegerOperand
from ..tracing.recurrence import recur
from ..tracing.reductions import reduce
from ..tracing.tensor import BOOL, FLOAT32, INT64, UINT8, Tensor, apply, require
from .gate_activations import Activation, activations_of, activations_problem
from .quantization import dynamic_quantize

_IS_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _checks(activations: int) -> list[Check]:
    """For a layer with so many activations in each direction."""

    def activations_fit(given: Mapping[str, Any]) -> str | None:
        names, count = (
            given.get("activations", ()),
            activations * len(_IS_REVERSED.get(given.get("direction", ""), [0])),
        )
        return activations_problem(names, 2 if count == 1 and len(names) == 2 else count)  # RNN's default lists two.

    def clip_fits(given: Mapping[str, Any]) -> str | None:
        return None if given.get("clip", 1) > 0 else f"clip is {given['clip']}, and must be positive"

    return [one_of("direction", _IS_REVERSED), one_of("layout", (0, 1)), activations_fit, clip_fits]


def _expect(name: str, x: Tensor, shape: Shape) -> Tensor:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, and must have {shape}")
    return x


def _where(condition: Tensor | None, a: Tensor, b: Tensor | float) -> Tensor:
    return a if condition is None else apply("where", condition, a, b, mixed=True)


@dataclass
class _Layer:
    """What all three kinds share: their sizes, the order of time, and the ends of the sequences."""

    x: Tensor
    """[time, batch, channel]."""
    is_reversed: Sequence[bool]
    hidden: int
    is_batch_first: bool
    lengths: Tensor | None

    @staticmethod
    def of(x: Tensor, hidden: int, lengths: Tensor | None, direction: str, layout: int) -> _Layer:
        require(FLOAT32, x)
        if x.rank != 3 or hidden < 1:
            raise ValueError(f"X has shape {x.shape} and the hidden size is {hidden}: it needs 3 axes and at least 1")
        x = x.transpose((1, 0, 2)) if layout else x
        if lengths is not None:
            if lengths.dtype.kind != "i":
                raise TypeError(f"sequence_lens must be integers, not {lengths.dtype}")
            lengths = _expect("sequence_lens", lengths, x.shape[1:2]).to(INT64).reshape((x.shape[1], 1))
            lengths.settle()
            fits = apply("less_equal", lengths, Tensor.constant(x.shape[0], INT64), dtype=BOOL)
            is_valid = apply("logical_and", fits, apply("greater_equal", lengths, 0, dtype=BOOL))
            ensure(is_valid, "sequence_lens must be from 0 to the length of X")
        return _Layer(x, _IS_REVERSED[direction], hidden, bool(layout), lengths)

    @property
    def directions(self) -> int:
        return len(self.is_reversed)

    def by_step(self, of_direction: Callable[[int], Tensor]) -> Tensor:
        """From each direction's [1, time, batch, channel]."""
        parts = [of_direction(index) for index in range(self.directions)]
        places = [[slice(at, at + 1), self._times(at), slice(None), slice(None)] for at in range(self.directions)]
        shape, order = (self.directions, *parts[0].shape[1:]), (1, 0, 2, 3)
        return movement.assemble(shape, zip(places, parts, strict=True), order).transpose(order)

    def _times(self, direction: int) -> slice:
        return slice(None, None, -1 if self.is_reversed[direction] else 1)

    def _is_within_length(self) -> Tensor | None:
        """[time, 1, batch, 1]."""
        times = self.x.shape[0]
        return self.lengths and apply(
            "less", Tensor.counting(times).reshape((times, 1, 1, 1)), self.lengths, dtype=BOOL
        )

    @functools.cached_property
    def is_active(self) -> Tensor | None:
        """By step. A sequence's states stay as they are wherever it has no element."""
        within = self._is_within_length()
        return within and self.by_step(lambda _: Tensor.of(within.stored()).transpose((1, 0, 2, 3)))

    def per_channel(self, name: str, vectors: Tensor | None, count: int) -> list[Tensor] | None:
        """Cuts [direction, count * hidden] in `count`."""
        if vectors is None:
            return None
        require(FLOAT32, vectors)
        _expect(name, vectors, (self.directions, count * self.hidden))
        return self.gates(vectors.reshape((self.directions, 1, count * self.hidden)), count)

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        size = x.shape[-1] // count
        return [x.along(x.rank - 1, slice(at * size, (at + 1) * size)) for at in range(count)]

    def biases(self, b: Tensor | None, gates: int) -> tuple[Tensor, Tensor] | None:
        """The input's and the state's, each as [direction, 1, gates * hidden]."""
        if b is None:
            return None
        require(FLOAT32, b)
        size = gates * self.hidden
        of_input, of_state = self.gates(
            _expect("B", b, (self.directions, 2 * size)).reshape((self.directions, 1, 2 * size)), 2
        )
        return of_input, of_state

    def run(self, initial: dict[str, Tensor | None], advance: Callable[..., Iterable[Tensor]]) -> list[Tensor]:
        """Y and the final states. The hidden state is given and returned first, but `advance` yields it last."""
        (times, batch, _), states = self.x.shape, []
        shape = (self.directions, batch, self.hidden)
        for name, state in reversed(initial.items()):
            if state is None:
                state = Tensor.constant(0, FLOAT32).broadcast_to(shape)
            elif self.is_batch_first:
                state = _expect(name, state, (batch, self.directions, self.hidden)).transpose((1, 0, 2))
            require(FLOAT32, state)
            states.append(_expect(name, state, shape))
        histories = recur(times, states, advance)[::-1]

        hidden = histories[0].along(0, slice(1, None))
        parts = [
            hidden[[self._times(at), slice(at, at + 1), slice(None), slice(None)]] for at in range(self.directions)
        ]
        # Readers usually put the directions side by side, which this order makes free.
        places = [[slice(None), slice(at, at + 1), slice(None), slice(None)] for at in range(self.directions)]
        y = (
            parts[0]
            if self.directions == 1
            else movement.assemble(hidden.shape, zip(places, parts, strict=True), (0, 2, 1, 3))
        )
        y = _where(self._is_within_length(), y, 0)
        is_used = self.lengths and apply("greater", self.lengths, 0, dtype=BOOL)
        finals = [_where(is_used, history.along(0, slice(times, None)).reshape(shape), 0) for history in histories]
        if self.is_batch_first:
            return [y.transpose((2, 0, 1, 3)), *(state.transpose((1, 0, 2)) for state in finals)]
        return [y, *finals]


class _Weights(Protocol):
    def project(self, layer: _Layer, bias: Tensor | None) -> Tensor:
        """The layer's input times these weights, plus the bias, by step."""

    def times_state(self, layer: _Layer, state: Tensor) -> Tensor: ...


def _of_direction(x: Tensor, index: int) -> Tensor:
    return x.along(0, slice(index, index + 1))


@dataclass
class _FloatWeights:
    matrices: Tensor
    """[direction, input, output]."""

    @staticmethod
    def of(name: str, weights: Tensor, layer: _Layer, inputs: int, gates: int) -> _FloatWeights:
        require(FLOAT32, weights)
        shape = (layer.directions, gates * layer.hidden, inputs)
        return _FloatWeights(_expect(name, weights, shape).plain().transpose((0, 2, 1)))

    def project(self, layer: _Layer, bias: Tensor | None) -> Tensor:
        x = layer.x.plain().reshape((1, *layer.x.shape))
        return layer.by_step(lambda at: matmul(x, _of_direction(self.matrices, at), bias and _of_direction(bias, at)))

    def times_state(self, layer: _Layer, state: Tensor) -> Tensor:
        return matmul(state, self.matrices)


@dataclass
class _QuantizedWeights:
    """Their input is quantized as by DynamicQuantizeLinear: all of X at once, and the state anew for each step."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    @staticmethod
    def of(
        name: str, codes: Tensor, scale: Tensor, zero_point: Tensor, layer: _Layer, inputs: int
    ) -> _QuantizedWeights:
        require(FLOAT32, scale)
        _expect(name, codes, (layer.directions, inputs, 4 * layer.hidden))
        shape = (layer.directions, 4 * layer.hidden) if scale.rank == 2 else (layer.directions,)
        parts = _expect(f"{name}_scale", scale, shape), _expect(f"{name}_zero_point", zero_point, shape)
        return _QuantizedWeights(codes, *(x.reshape((shape[0], 1, shape[-1] if x.rank == 2 else 1)) for x in parts))

    def _product(self, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        sums = integer_matmul(IntegerOperand(codes, zero_point), IntegerOperand(self.codes, self.zero_point))
        return sums.to(FLOAT32) * (scale * self.scale)

    def project(self, layer: _Layer, bias: Tensor | None) -> Tensor:
        quantization = dynamic_quantize(layer.x.plain().reshape((1, *layer.x.shape)))

        def of_direction(at: int) -> Tensor:
            own = _QuantizedWeights(*(_of_direction(x, at) for x in (self.codes, self.scale, self.zero_point)))
            y = own._product(*quantization)
            return y if bias is None else y + _of_direction(bias, at)

        return layer.by_step(of_direction)

    def times_state(self, layer: _Layer, state: Tensor) -> Tensor:
        state = _where(layer.is_active, state, 0)
        low = apply("minimum", reduce(state, (2, 3), Reduction.MIN), 0)
        high = apply("maximum", reduce(state, (2, 3), Reduction.MAX), 0)
        scale = _where(apply("greater", high, low, dtype=BOOL), (high - low) / 255, 1)
        scale.settle()
        zero_point = quantized.quantize(0 - low, scale, Tensor.constant(0, UINT8))
        zero_point.settle()
        return self._product(quantized.quantize(state, scale, zero_point), scale, zero_point)


def _hidden_size(declared: int | None, r: Tensor, axis: int = 2) -> int:
    if r.rank != 3:
        raise ValueError(f"R has shape {r.shape}, and must have 3 dimensions")
    return int(r.shape[axis]) if declared is None else declared


def _clipped(activation: Activation, limit: float | None) -> Activation:
    if limit is None:
        return activation
    return lambda x: activation(apply("at_most", apply("at_least", x, -limit), limit))


def _summed(biases: tuple[Tensor, Tensor] | None) -> Tensor | None:
    return biases and biases[0] + biases[1]


@operator("RNN", checks=_checks(1))
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None, *, activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = _Layer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    names = activations[: layer.directions]
    (f,) = activations_of(names, ["Tanh"], activation_alpha, activation_beta, layer.directions)
    projected = _FloatWeights.of("W", w, layer, x.shape[2], 1).project(layer, _summed(layer.biases(b, 1)))
    recurrent = _FloatWeights.of("R", r, layer, layer.hidden, 1)

    def advance(h: Tensor) -> Iterator[Tensor]:
        yield _where(layer.is_active, _clipped(f, clip)(recurrent.times_state(layer, h) + projected), h)

    return layer.run({"initial_h": initial_h}, advance)


@operator("GRU", checks=_checks(2))
def gru(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None, *, activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0, linear_before_reset: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = _Layer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    chosen = activations_of(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta, layer.directions)
    f, g = (_clipped(activation, clip) for activation in chosen)
    biases, split = layer.biases(b, 3), 2 * layer.hidden
    bias = biases[0] if biases and linear_before_reset else _summed(biases)
    projected = _FloatWeights.of("W", w, layer, x.shape[2], 3).project(layer, bias)
    matrices = _FloatWeights.of("R", r, layer, layer.hidden, 3).matrices

    def advance(h: Tensor) -> Iterator[Tensor]:
        of_input = layer.gates(projected, 3)
        if linear_before_reset:
            of_state = layer.gates(matmul(h, matrices, biases and biases[1]), 3)
            update, reset = (f(of_state[gate] + of_input[gate]) for gate in range(2))
            candidate = reset * of_state[2]
        else:
            both = matmul(h, matrices.along(2, slice(split))) + projected.along(3, slice(split))
            update, reset = layer.gates(f(both), 2)
            candidate = matmul(reset * h, matrices.along(2, slice(split, None)))
        yield _where(layer.is_active, (1 - update) * g(candidate + of_input[2]) + update * h, h)

    return layer.run({"initial_h": initial_h}, advance)


def _lstm(
    layer: _Layer, w: _Weights, r: _Weights, b: Tensor | None, initial_h: Tensor | None, initial_c: Tensor | None,
    p: Tensor | None, activations: Sequence[Activation], clip: float | None, input_forget: int,
) -> list[Tensor]:  # fmt: skip
    """As in ONNX Runtime, `clip` limits the gates and not the cell."""
    f, g = (_clipped(activation, clip) for activation in activations[:2])
    projected, peepholes = w.project(layer, _summed(layer.biases(b, 4))), layer.per_channel("P", p, 3)

    def advance(c: Tensor, h: Tensor) -> Iterator[Tensor]:
        gates = layer.gates(r.times_state(layer, h) + projected, 4)

        def gate(index: int, cell: Tensor) -> Tensor:
            return f(gates[index] + peepholes[index] * cell if peepholes else gates[index])

        admitted = gate(0, c)
        cell = _where(layer.is_active, (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(gates[3]), c)
        yield cell
        yield _where(layer.is_active, gate(1, cell) * activations[2](cell), h)

    return layer.run({"initial_h": initial_h, "initial_c": initial_c}, advance)


_LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


@operator("LSTM", checks=_checks(3))
def lstm(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None, initial_c: Tensor | None = None, p: Tensor | None = None, *,
    activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (), activations: Sequence[str] = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None, input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = _Layer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    chosen = activations_of(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, layer.directions)
    weights = _FloatWeights.of("W", w, layer, x.shape[2], 4), _FloatWeights.of("R", r, layer, layer.hidden, 4)
    return _lstm(layer, *weights, b, initial_h, initial_c, p, chosen, clip, input_forget)


@operator("com.microsoft.DynamicQuantizeLSTM", checks=_checks(3))
def quantized_lstm(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, sequence_lens: Tensor | None, initial_h: Tensor | None,
    initial_c: Tensor | None, p: Tensor | None, w_scale: Tensor, w_zero_point: Tensor, r_scale: Tensor,
    r_zero_point: Tensor, *, activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, input_forget: int = 0, layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = _Layer.of(x, _hidden_size(hidden_size, r, 1), sequence_lens, direction, layout)
    chosen = activations_of(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, layer.directions)
    of_input = _QuantizedWeights.of("W", w, w_scale, w_zero_point, layer, x.shape[2])
    of_state = _QuantizedWeights.of("R", r, r_scale, r_zero_point, layer, layer.hidden)
    return _lstm(layer, of_input, of_state, b, initial_h, initial_c, p, chosen, clip, input_forget)
