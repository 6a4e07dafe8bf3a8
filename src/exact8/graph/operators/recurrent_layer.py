"""What RNN, GRU and LSTM share: their sizes, the order of time, and the ends of the sequences.

Inside, a tensor is [step, direction, batch, channel], and a reverse direction's steps count from the last time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from exact8.numerics import Shape

from ..tracing import movement
from ..tracing.checks import ensure
from ..tracing.recurrence import recur
from ..tracing.tensor import BOOL, FLOAT32, INT64, Tensor, apply, require
from .indexing import counting

IS_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def with_shape(name: str, x: Tensor, shape: Shape) -> Tensor:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, and must have {shape}")
    return x


def where_given(condition: Tensor | None, a: Tensor, b: Tensor | float) -> Tensor:
    """With no condition, `a`."""
    return a if condition is None else apply("where", condition, a, b, mixed=True)


@dataclass
class RecurrentLayer:
    x: Tensor
    """[time, batch, channel]."""
    is_reversed: Sequence[bool]
    hidden: int
    is_batch_first: bool
    lengths: Tensor | None

    @staticmethod
    def of(x: Tensor, hidden: int, lengths: Tensor | None, direction: str, layout: int) -> RecurrentLayer:
        require(FLOAT32, x)
        if x.rank != 3 or hidden < 1:
            raise ValueError(f"X has shape {x.shape} and the hidden size is {hidden}: it needs 3 axes and at least 1")
        x = x.transpose((1, 0, 2)) if layout else x
        if lengths is not None:
            if lengths.dtype.kind != "i":
                raise TypeError(f"sequence_lens must be integers, not {lengths.dtype}")
            lengths = with_shape("sequence_lens", lengths, x.shape[1:2]).to(INT64).reshape((x.shape[1], 1))
            lengths.settle()
            fits = apply("less_equal", lengths, Tensor.constant(x.shape[0], INT64), dtype=BOOL)
            is_valid = apply("logical_and", fits, apply("greater_equal", lengths, 0, dtype=BOOL))
            ensure(is_valid, "sequence_lens must be from 0 to the length of X")
        return RecurrentLayer(x, IS_REVERSED[direction], hidden, bool(layout), lengths)

    @property
    def directions(self) -> int:
        return len(self.is_reversed)

    def by_step(self, of_direction: Callable[[int], Tensor]) -> Tensor:
        """From each direction's [1, time, batch, channel]."""
        parts = [of_direction(index) for index in range(self.directions)]
        places = [[slice(at, at + 1), self._times(at), slice(None), slice(None)] for at in range(self.directions)]
        shape, order = (self.directions, *parts[0].shape[1:]), (1, 0, 2, 3)
        return movement.assemble(shape, zip(places, parts, strict=True), order).transpose(order)

    def _by_time(self, steps: Tensor) -> Tensor:
        """Readers usually put the directions side by side, which the result's layout makes free."""
        pieces = []
        for at in range(self.directions):
            place = [slice(None), slice(at, at + 1), slice(None), slice(None)]
            pieces.append((place, steps[[self._times(at), *place[1:]]]))
        return pieces[0][1] if self.directions == 1 else movement.assemble(steps.shape, pieces, (0, 2, 1, 3))

    def _times(self, direction: int) -> slice:
        return slice(None, None, -1 if self.is_reversed[direction] else 1)

    def _is_within_length(self) -> Tensor | None:
        """[time, 1, batch, 1]."""
        return self.lengths and apply("less", counting(self.x.shape[0], 3), self.lengths, dtype=BOOL)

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
        with_shape(name, vectors, (self.directions, count * self.hidden))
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
        with_shape("B", b, (self.directions, 2 * size))
        of_input, of_state = self.gates(b.reshape((self.directions, 1, 2 * size)), 2)
        return of_input, of_state

    def run(self, initial: dict[str, Tensor | None], advance: Callable[..., Iterable[Tensor]]) -> list[Tensor]:
        """Y and the final states. The hidden state is given and returned first, but `advance` yields it last."""
        (times, batch, _), states = self.x.shape, []
        shape = (self.directions, batch, self.hidden)
        for name, state in reversed(initial.items()):
            if state is None:
                state = Tensor.constant(0, FLOAT32).broadcast_to(shape)
            elif self.is_batch_first:
                state = with_shape(name, state, (batch, self.directions, self.hidden)).transpose((1, 0, 2))
            require(FLOAT32, state)
            states.append(with_shape(name, state, shape))
        histories = recur(times, states, advance)[::-1]

        y = where_given(self._is_within_length(), self._by_time(histories[0].along(0, slice(1, None))), 0)
        is_used = self.lengths and apply("greater", self.lengths, 0, dtype=BOOL)
        finals = [where_given(is_used, history.along(0, slice(times, None)).reshape(shape), 0) for history in histories]
        if self.is_batch_first:
            return [y.transpose((2, 0, 1, 3)), *(state.transpose((1, 0, 2)) for state in finals)]
        return [y, *finals]
