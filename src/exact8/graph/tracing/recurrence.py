"""States that change round by round, each from its value in the round before."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from exact8.plan.operations import PlanOperation, Recurrence

from .tensor import Tensor
from .trace import Trace


def recur(rounds: int, initial: Sequence[Tensor], advance: Callable[..., Iterable[Tensor]]) -> list[Tensor]:
    """Each state's history: its initial value, and then its value after each round, along a new first axis.

    `advance` is traced once, on the states before each round along that axis, and yields those after it in turn. It may
    use elementwise operations, products with weights, and reductions of the last axes.
    """
    trace = Trace.current()
    histories = [Tensor.of(trace.allocate(state.dtype, (rounds + 1, *state.shape))) for state in initial]
    for state, history in zip(initial, histories, strict=True):
        state.plain().store_in(history.along(0, slice(1)).stored())
    first = len(trace.operations)
    before = [history.along(0, slice(rounds)) for history in histories]
    for state, history in zip(advance(*before), histories, strict=True):
        state.store_in(history.along(0, slice(1, None)).stored())

    traced, body = trace.operations[first:], list[PlanOperation]()
    del trace.operations[first:]
    changing = {history.stored().ref.buffer for history in histories}
    for operation in traced:
        if changing.isdisjoint(ref.buffer for ref in operation.reads()):
            trace.operations.append(operation)
        else:
            changing.update(ref.buffer for ref in operation.writes())
            body.append(operation)
    if body:
        trace.add(Recurrence(rounds, body))
    return histories
