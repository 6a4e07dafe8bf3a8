"""A lowered plan, and that plan bound to the sizes of one run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exact8.isa import Isa
from exact8.numerics import Array, DType, Shape
from exact8.runtime import BoundProgram, Program, argument
from exact8.sizes import SizeFunction, example_of, is_open

from .form import FAULT_WORDS, Form
from .fusion import fuse
from .lowering import Kind, Lowering, lower
from .memory import MAX_BYTES, Buffer, SizeTable, check_size
from .operations import Placement, PlanOperation


class PlanError(ValueError):
    """Raised while binding or running, with the node to blame if there is one."""

    def __init__(self, origin: Any, message: str) -> None:
        super().__init__(message)
        self.origin = origin


class Label(NamedTuple):
    """What `explain` says about a step."""

    origins: tuple[Any, ...]
    kernel: str
    kind: Kind
    why_float: str = ""
    remarks: tuple[str, ...] = ()


class Work(NamedTuple):
    products: int = 0
    weight_bytes: int = 0
    tensor_bytes: int = 0


class Plan:
    """Serves all sizes that pass its guards. It never changes."""

    def __init__(self, form: Form, isa: Isa, threads: int) -> None:
        """Fuses and lowers. After an error, the form's origin is the node to blame."""
        scope, (operations, self.status_words) = form.scope, fuse(form.operations, isa, form.temporaries)
        placed = {~each.temporary.buffer: each.argument for each in operations if isinstance(each, Placement)}
        used = {~ref.buffer for each in operations for ref in each.writes() if ref.buffer < 0}
        self.arguments = _without_unread_tables(form.arguments, operations)
        self.faults, self._temporaries = form.faults, {~index: form.temporaries[index] for index in used}
        tables = [each for each in self.arguments if isinstance(each.source, SizeTable)]
        self.tabulated_by: list[Any] = [*dict.fromkeys(each.origin for each in tables if each.origin)]
        self._stored = [form.temporaries[index] for index in sorted(used - placed.keys())]
        self._stored += [buffer for buffer in self.arguments if not is_input(buffer)]
        for buffer in self._stored:  # First, or a size past int64 would fail with a poorer message.
            try:
                _check_stored(buffer, tuple(map(example_of, buffer.shape)))
            except PlanError:
                scope.was_shown |= is_open(*buffer.shape)
                raise

        self.labels: list[Label] = []
        steps, how = [], Lowering(isa, threads)
        for operation in operations:
            scope.subject = operation.origin
            for step, kernel, kind in lower(operation, how):
                steps.append(step)
                self.labels.append(Label(operation.origins(), kernel, kind, operation.why_float, operation.remarks))
        scope.subject = None
        sizes = [buffer.nbytes if index in used else 0 for index, buffer in enumerate(form.temporaries)]
        self._program = program = Program(steps, 1 + len(form.arguments), threads, sizes, placed)

        self._work = [(step.products, step.weight_bytes) for step in steps]
        buffers = [*self.arguments, *(form.temporaries[index] for index in used)]
        program.include(size for buffer in buffers for size in buffer.shape)
        program.include(size for work in self._work for size in work)
        program.include(
            size for each in self.arguments if isinstance(each.source, SizeTable) for size in each.source[1]
        )
        self._evaluate = SizeFunction(scope, program.open_sizes).evaluate
        self.pinned_by: list[Any] = [origin for origin in scope.pinned_by if origin]
        scope.close()

    def serves(self, symbols: Sequence[int]) -> bool:
        return self._evaluate(*symbols) is not None

    def bind(self, symbols: Sequence[int] = ()) -> BoundPlan | None:
        """None if a guard fails. Raises a PlanError if these sizes need too much memory."""
        if (values := self._evaluate(*symbols)) is None:
            return None
        program, shapes = self._program, [self._shape(buffer.shape, values) for buffer in self.arguments]
        made = [(each, shape) for each, shape in zip(self.arguments, shapes, strict=True) if not is_input(each)]
        needed = program.workspace_bytes(values)
        for buffer, shape in made:
            needed += math.prod(shape) * buffer.dtype.itemsize
            if 0 in shape:
                _check_stored(buffer, shape)
        if needed > MAX_BYTES:
            for buffer in self._stored:
                _check_stored(buffer, self._shape(buffer.shape, values))
            raise PlanError(None, f"these inputs need {needed >> 20} MiB, which is too large for this machine's memory")
        sources = [self._source(*each, values) for each in zip(self.arguments, shapes, strict=True)]
        try:
            return BoundPlan(self, program.bind(values), sources, values)
        except OverflowError:
            raise PlanError(None, "these inputs give a size that is too large for int64") from None

    def work(self, values: Sequence[int]) -> Iterator[Work]:
        """Of each step."""
        buffers = {argument(1 + index).buffer: buffer for index, buffer in enumerate(self.arguments)}
        buffers |= self._temporaries
        for work, reached in zip(self._work, self._program.buffers_of_steps, strict=True):
            touched = [buffers[index] for index in reached if index in buffers]
            sizes = [math.prod(self._shape(buffer.shape, values)) * buffer.dtype.itemsize for buffer in touched]
            products, weight_bytes = self._shape(work, values)
            yield Work(products, weight_bytes, sum(sizes))

    def _shape(self, shape: Shape, values: Sequence[int]) -> Shape:
        return self._program.values_of(shape, values)

    def _source(self, buffer: Buffer, shape: Shape, values: Sequence[int]) -> _Source:
        if not isinstance(buffer.source, SizeTable):
            return (shape, buffer.dtype) if buffer.source is None else buffer.source
        try:
            with np.errstate(all="ignore"):
                table = buffer.source.function(*self._shape(buffer.source.sizes, values))
                return np.asarray(table, buffer.dtype, order="C").reshape(shape)
        except (ValueError, MemoryError) as error:
            raise PlanError(buffer.origin, str(error)) from error


def _without_unread_tables(arguments: list[Buffer], operations: list[PlanOperation]) -> list[Buffer]:
    """An empty one keeps the place of each."""
    if not any(isinstance(buffer.source, SizeTable) for buffer in arguments):
        return arguments
    read = {ref.buffer for operation in operations for ref in operation.reads()}
    return [
        Buffer(buffer.dtype, (0,), None, SizeTable(np.empty, (0,)))
        if isinstance(buffer.source, SizeTable) and argument(1 + index).buffer not in read
        else buffer
        for index, buffer in enumerate(arguments)
    ]


def is_input(buffer: Buffer) -> bool:
    return isinstance(buffer.source, int)


def _check_stored(buffer: Buffer, shape: Shape) -> None:
    try:
        check_size(buffer.dtype, shape)
    except ValueError as error:
        raise PlanError(buffer.origin, str(error)) from None


_Source: TypeAlias = int | Array | tuple[Shape, DType]
"""Of an argument: the position of an input, a table, or an output to make."""


class Repeater(NamedTuple):
    """Each `run` reads the same input arrays, and fills the same outputs."""

    run: Callable[[], None]
    outputs: list[Array]


class BoundPlan:
    """Any number of threads may run it at once."""

    def __init__(self, plan: Plan, program: BoundProgram, sources: list[_Source], values: Sequence[int]) -> None:
        self.plan, self.values, self._program, self._sources = plan, values, program, sources
        self.nbytes = program.nbytes + sum([each.nbytes for each in sources if isinstance(each, np.ndarray)])

    def run(self, inputs: Sequence[Array], timings: list[float] | None = None) -> list[Array]:
        arrays, outputs = self._arguments(inputs)
        self._program.run(arrays, timings)
        if self.plan.faults and (status := arrays[0])[0]:
            origin, text = self.plan.faults[status[0] - 1]
            raise PlanError(origin, text or f"an axis of length {status[2]} has no index {status[1]}")
        return outputs

    def repeater(self, inputs: Sequence[Array]) -> Repeater | None:
        """None if a run may write to the status, which would have to be read and cleared."""
        if self.plan.faults or self.plan.status_words > FAULT_WORDS:
            return None
        arrays, outputs = self._arguments(inputs)
        return Repeater(self._program.repeater(arrays), outputs)

    def _arguments(self, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """All of them, from the status on, and the outputs among them."""
        arrays: list[Array] = [np.zeros(self.plan.status_words, np.int64)]
        outputs: list[Array] = []
        for source in self._sources:
            if isinstance(source, tuple):
                outputs.append(np.empty(*source))
                arrays.append(outputs[-1])
            else:
                arrays.append(inputs[source] if isinstance(source, int) else source)
        return arrays, outputs
