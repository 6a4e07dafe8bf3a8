"""Calls operators: to trace them, or to get their results at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exact8.numerics import Array
from exact8.runtime import Program, argument, temporary

from .model import ModelError, Node
from .registry import operator_of
from .running.roofline import Work
from .tracing.tensor import Tensor
from .tracing.trace import MAX_BYTES, Label, Shared, Trace

INPUT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)
"""What operators raise when a model's nodes do not fit together or do not fit its inputs."""


def blame(node: Node | None, error: Exception) -> ModelError:
    return ModelError(f"{node}: {error}" if node else str(error))


class Call:
    """A node bound to its operator."""

    def __init__(self, node: Node) -> None:
        self.node, self.operator = node, operator_of(node)
        self._call, self.signature = self.operator.bind(node), node.signature()
        self.value_positions = [
            index for index, name in enumerate(node.inputs) if name and self.operator.by_value(index)
        ]

    def trace(self, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        arguments: list[Any] = list(inputs)
        for position in self.value_positions:
            arguments[position] = arguments[position].value
        return self._call(arguments)

    def on_host(self, inputs: Sequence[Array | None]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(result, order="C") for result in self._call(inputs)]
        except INPUT_ERRORS as error:
            raise blame(self.node, error) from error

    def evaluate(self, shared: Shared, inputs: Sequence[Array | None]) -> list[Array]:
        """The results for known inputs. What NumPy could compute differently on another CPU runs in kernels."""
        if self.operator.host:
            return self.on_host(inputs)
        trace = Trace(shared)
        trace.node = self.node
        try:
            with trace.recording():
                outputs = self.trace([None if value is None else Tensor.constant(value) for value in inputs])
                outputs = tuple(output.plain() for output in outputs[: len(self.node.outputs)])
                for output in outputs:
                    if output.value is None:
                        output.store_in(trace.new_argument(output.dtype, output.shape))
            computed = iter(Plan(trace, 0).run([]) if len(trace.arguments) > 1 else [])
        except INPUT_ERRORS as error:
            raise blame(self.node, error) from error
        return [next(computed) if output.value is None else output.value for output in outputs]


class Plan:
    """A finished trace. Any number of threads may run it at once."""

    def __init__(self, trace: Trace, inputs: int) -> None:
        self._program = Program(trace.steps, len(trace.arguments), trace.threads, trace.temporaries)
        self._outputs, self._faults = trace.arguments[1 + inputs :], trace.faults
        self._labels, self._arguments, self._temporaries = trace.labels, trace.arguments, trace.temporaries
        self._work = [(step.products, step.weight_bytes) for step in trace.steps]
        needed = self._program.workspace_bytes + sum(
            math.prod(shape) * dtype.itemsize for shape, dtype in self._outputs
        )
        if needed > MAX_BYTES:
            raise ValueError(f"these inputs need {needed >> 20} MiB, which is too large for this machine's memory")

    def describe(self) -> Iterator[tuple[Node | None, Label, Work]]:
        sizes = {
            argument(i).buffer: math.prod(shape) * dtype.itemsize for i, (shape, dtype) in enumerate(self._arguments)
        }
        sizes.update((temporary(index).buffer, size) for index, size in enumerate(self._temporaries))
        steps = zip(self._labels, self._work, self._program.buffers_of_steps, strict=True)
        for (node, label), (products, weight_bytes), buffers in steps:
            yield node, label, Work(products, weight_bytes, sum(sizes[buffer] for buffer in buffers))

    def run(self, inputs: Sequence[Array], timings: list[float] | None = None) -> list[Array]:
        status = np.zeros(2, np.int64)
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        self._program.run([status, *inputs, *outputs], timings)
        if self._faults and status[0]:
            raise ModelError(self._faults[status[0] - 1](int(status[1])))
        return outputs
