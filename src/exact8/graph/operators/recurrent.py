"""Recurrent layers. The input is multiplied for all time steps at once, and the rest is a recurrence in kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..registry import Check, one_of, operator
from ..tracing.matmul import matmul
from ..tracing.tensor import Tensor, apply
from .gate_activations import Activation, activations_of, activations_problem
from .gate_weights import FloatGateWeights, GateWeights, QuantizedGateWeights
from .recurrent_layer import IS_REVERSED, RecurrentLayer, where_given


def _checks(activations: int) -> list[Check]:
    """For a layer with so many activations in each direction."""

    def activations_fit(given: Mapping[str, Any]) -> str | None:
        names = given.get("activations", ())
        count = activations * (2 if given.get("direction") == "bidirectional" else 1)
        return activations_problem(names, 2 if count == 1 and len(names) == 2 else count)  # RNN's default lists two.

    def clip_fits(given: Mapping[str, Any]) -> str | None:
        return None if given.get("clip", 1) > 0 else f"clip is {given['clip']}, and must be positive"

    return [one_of("direction", IS_REVERSED), one_of("layout", (0, 1)), activations_fit, clip_fits]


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
    layer = RecurrentLayer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    names = activations[: layer.directions]
    (f,) = activations_of(names, ["Tanh"], activation_alpha, activation_beta, layer.directions)
    projected = FloatGateWeights.of("W", w, layer, x.shape[2], 1).project(layer, _summed(layer.biases(b, 1)))
    recurrent = FloatGateWeights.of("R", r, layer, layer.hidden, 1)

    def advance(h: Tensor) -> Iterator[Tensor]:
        yield where_given(layer.is_active, _clipped(f, clip)(recurrent.times_state(layer, h) + projected), h)

    return layer.run({"initial_h": initial_h}, advance)


@operator("GRU", checks=_checks(2))
def gru(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None, *, activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0, linear_before_reset: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = RecurrentLayer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    chosen = activations_of(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta, layer.directions)
    f, g = (_clipped(activation, clip) for activation in chosen)
    biases, split = layer.biases(b, 3), 2 * layer.hidden
    bias = biases[0] if biases and linear_before_reset else _summed(biases)
    projected = FloatGateWeights.of("W", w, layer, x.shape[2], 3).project(layer, bias)
    matrices = FloatGateWeights.of("R", r, layer, layer.hidden, 3).matrices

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
        yield where_given(layer.is_active, (1 - update) * g(candidate + of_input[2]) + update * h, h)

    return layer.run({"initial_h": initial_h}, advance)


def _lstm(
    layer: RecurrentLayer, w: GateWeights, r: GateWeights, b: Tensor | None, initial_h: Tensor | None,
    initial_c: Tensor | None, p: Tensor | None, activations: Sequence[Activation], clip: float | None,
    input_forget: int,
) -> list[Tensor]:  # fmt: skip
    """As in ONNX Runtime, `clip` limits the gates and not the cell."""
    f, g = (_clipped(activation, clip) for activation in activations[:2])
    projected, peepholes = w.project(layer, _summed(layer.biases(b, 4))), layer.per_channel("P", p, 3)

    def advance(c: Tensor, h: Tensor) -> Iterator[Tensor]:
        gates = layer.gates(r.times_state(layer, h) + projected, 4)

        def gate(index: int, cell: Tensor) -> Tensor:
            return f(gates[index] + peepholes[index] * cell if peepholes else gates[index])

        admitted = gate(0, c)
        cell = where_given(
            layer.is_active, (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(gates[3]), c
        )
        yield cell
        yield where_given(layer.is_active, gate(1, cell) * activations[2](cell), h)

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
    layer = RecurrentLayer.of(x, _hidden_size(hidden_size, r), sequence_lens, direction, layout)
    chosen = activations_of(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, layer.directions)
    weights = FloatGateWeights.of("W", w, layer, x.shape[2], 4), FloatGateWeights.of("R", r, layer, layer.hidden, 4)
    return _lstm(layer, *weights, b, initial_h, initial_c, p, chosen, clip, input_forget)


@operator("com.microsoft.DynamicQuantizeLSTM", checks=_checks(3))
def quantized_lstm(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, sequence_lens: Tensor | None, initial_h: Tensor | None,
    initial_c: Tensor | None, p: Tensor | None, w_scale: Tensor, w_zero_point: Tensor, r_scale: Tensor,
    r_zero_point: Tensor, *, activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, input_forget: int = 0, layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    layer = RecurrentLayer.of(x, _hidden_size(hidden_size, r, 1), sequence_lens, direction, layout)
    chosen = activations_of(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, layer.directions)
    of_input = QuantizedGateWeights.of("W", w, w_scale, w_zero_point, layer, x.shape[2])
    of_state = QuantizedGateWeights.of("R", r, r_scale, r_zero_point, layer, layer.hidden)
    return _lstm(layer, of_input, of_state, b, initial_h, initial_c, p, chosen, clip, input_forget)
