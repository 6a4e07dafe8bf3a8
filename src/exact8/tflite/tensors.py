"""The arrays of one subgraph between an interpreter's calls, and the engine that computes them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import Graph, ModelError, ModelMemoryError, Port, quoted
from exact8.graph.running.engine import Engine
from exact8.numerics import MAX_RANK, Array, DType, Shape, with_plain_booleans
from exact8.plan.memory import check_size

from .model import Declaration, Subgraph
from .reader import Wiring, first_state


class RunError(ModelError, RuntimeError):
    """LiteRT raises a RuntimeError for shapes or values that a model cannot take."""


class Tensors:
    def __init__(self, subgraph: Subgraph, threads: int, is_micro: bool, keeps_all: bool) -> None:
        self.subgraph, self._threads, self._wiring = subgraph, threads, Wiring(subgraph, is_micro=is_micro)
        self._shapes = {each: each.shape for each in subgraph.inputs}
        self._computed = [each for operation in subgraph.operations for each in operation.results]
        wanted = [*subgraph.outputs, *(self._computed if keeps_all else ()), *self._wiring.variables]
        self._wanted = [each for each in dict.fromkeys(wanted) if each not in self._shapes]
        self._fed = [(self._wiring.names[each], each) for each in (*self._shapes, *self._wiring.variables)]
        self._has_booleans = any(each.dtype == np.bool_ for _, each in self._fed)
        self._keeps_all = keeps_all
        self._inner_shapes: dict[Declaration, Shape] = {}
        self._release()
        self._ports = [Port(name, each.dtype, each.shape) for name, each in self._fed]
        self._has_unfit_placeholders = False
        try:
            self._engine = self._engine_for(self._wanted)
        except ModelError:  # The file has 1 for each size that it leaves open, which a window may not fit.
            opened = [tuple(None if size < 0 else size for size in each.signature) for _, each in self._fed]
            self._ports = [Port(port.name, port.dtype, shape) for port, shape in zip(self._ports, opened, strict=True)]
            self._engine, self._has_unfit_placeholders = self._engine_for(self._wanted), True

    def _release(self) -> None:
        self._is_allocated = False
        self.arrays: dict[int, Array] = {}
        """By index."""
        self.inputs: dict[int, tuple[Array, DType, Shape]] = {}
        """With what a value must match to be copied in with no further check."""
        self.repeat: Callable[[], None] | None = None
        """Does all that `invoke` does, if the model is one native call on arrays that stay."""

    def declaration(self, index: int) -> Declaration:
        tensors = self.subgraph.tensors
        if not isinstance(index, int | np.integer) or not 0 <= index < len(tensors):
            raise ValueError(f"a tensor's index must be from 0 to {len(tensors) - 1}, not {index!r}")
        return tensors[index]

    def _input_ports(self) -> list[Port]:
        """An axis stays open once it has been resized, so that further sizes need no new engine."""
        ports = []
        for (name, tensor), port in zip(self._fed, self._ports, strict=True):
            known = port.shape
            shape = self._shapes.get(tensor, tensor.shape)
            same_rank = known is not None and len(known) == len(shape)
            sizes = tuple(size if size == new else None for size, new in zip(known or (), shape, strict=False))
            ports.append(Port(name, tensor.dtype, sizes if same_rank else None))
        return ports

    @reports_failed_allocations
    def _engine_for(self, wanted: list[Declaration]) -> Engine:
        outputs = [Port(self._wiring.latest[each], None, None) for each in wanted]
        engine = Engine(Graph(self._wiring.nodes, self._wiring.constants, self._ports, outputs), self._threads)
        if engine.certain_fault:
            raise engine.certain_fault
        return engine

    def resize(self, tensor: Declaration, sizes: Sequence[int] | Array, *, is_strict: bool = False) -> None:
        if tensor not in self._shapes:
            if tensor in self.subgraph.outputs:  # Programs for LiteRT resize those too, though they follow anyway.
                return
            raise ValueError(f"tensor {quoted(tensor.name)} is not an input")
        shape = tuple(map(operator.index, sizes))
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise ValueError(f"{list(shape)} is no shape for input {quoted(tensor.name)}")
        fits = len(shape) == len(tensor.shape) and all(
            own in (-1, new) for own, new in zip(tensor.signature, shape, strict=True)
        )
        if is_strict and not fits:
            raise RuntimeError(
                f"input {quoted(tensor.name)} has the signature {list(tensor.signature)}, not {list(shape)}"
            )
        if shape != self._shapes[tensor]:
            self._shapes[tensor], self._has_unfit_placeholders = shape, False
            self._release()

    def allocate(self) -> None:
        try:
            if not self._is_allocated:
                _as_litert_fails(self._allocate)
        except BaseException:
            self._release()
            raise

    @reports_failed_allocations
    def _allocate(self) -> None:
        """A run on zeros finds the shapes, and leaves nothing for the first `invoke` to prepare."""
        for tensor, shape in self._shapes.items():
            try:
                check_size(tensor.dtype, shape)
            except ValueError as error:
                raise ModelError(f"input {quoted(tensor.name)}: {error}") from None
        self.arrays = {tensor.index: np.zeros(shape, tensor.dtype) for tensor, shape in self._shapes.items()}
        self.inputs = {index: (array, array.dtype, array.shape) for index, array in self.arrays.items()}
        if (ports := self._input_ports()) != self._ports:
            earlier, self._ports = self._ports, ports
            try:
                self._engine = self._engine_for(self._wanted)
            except BaseException:
                self._ports = earlier
                raise
        self._inner_shapes.clear()
        self._start_variables()
        # Asking for it also raises for shapes that do not fit, which the run on zeros below would hide.
        repeater = None if self._has_unfit_placeholders else self._engine.repeater(self._feeds())
        if repeater and not (self._has_booleans or self._wiring.variables):
            repeater.run()
            self.repeat = repeater.run
            self._keep(repeater.outputs)
        else:
            with contextlib.suppress(ModelError):  # Zeros may be no valid indices or sizes.
                self._compute_anew()
        self._start_variables()
        self._is_allocated = True

    def reset_variables(self) -> None:
        if self._is_allocated:
            self._start_variables()

    def _start_variables(self) -> None:
        self.arrays.update((each.index, first_state(each)) for each in self._wiring.variables)

    def _keep(self, results: list[Array]) -> None:
        self.arrays.update(zip([each.index for each in self._wanted], results, strict=True))

    def _feeds(self) -> dict[str, Array]:
        arrays = self.arrays
        if self._has_booleans:
            return {name: with_plain_booleans(arrays[tensor.index]) for name, tensor in self._fed}
        return {name: arrays[tensor.index] for name, tensor in self._fed}

    def invoke(self) -> None:
        if not self._is_allocated:
            raise RuntimeError("call allocate_tensors before invoke, and again after a resize")
        _as_litert_fails(self.repeat or self._compute_anew)

    @reports_failed_allocations
    def _compute_anew(self) -> None:
        self._keep(self._engine.run(self._feeds()))

    def write(self, tensor: Declaration, value: Any) -> None:
        if tensor not in self._shapes and not tensor.is_variable:
            raise ValueError(f"tensor {quoted(tensor.name)} is neither an input nor a variable")
        own, given = self.array(tensor.index), np.asarray(value)
        if given.shape != own.shape or given.dtype.str[1:] != own.dtype.str[1:]:
            wanted, found = (f"{each.dtype} of shape {list(each.shape)}" for each in (own, given))
            raise ValueError(f"tensor {quoted(tensor.name)} is {wanted}, not {found}")
        own[...] = given

    def array(self, index: int) -> Array:
        """The tensor's own. That of a constant cannot be written."""
        tensor = self.declaration(index)
        if index in self.arrays:
            return self.arrays[index]
        if tensor.value is not None and tensor not in self._shapes:
            return np.broadcast_to(tensor.value, tensor.shape)
        if not self._is_allocated:
            advice = "call allocate_tensors"
        elif tensor in self._wanted:
            advice = "call invoke"
        elif not self._keeps_all:
            advice = "pass experimental_preserve_all_tensors=True"
        elif tensor.dtype.itemsize:  # No operator computes it. An LSTM has such, only for their scales.
            check_size(tensor.dtype, tensor.shape)
            return np.zeros(tensor.shape, tensor.dtype)
        else:
            advice = f"{tensor.type_name} is not supported"
        raise ValueError(f"tensor {quoted(tensor.name)} has no data: {advice}")

    def details(self, tensor: Declaration) -> dict[str, Any]:
        is_single = tensor.scales.size == 1
        return {
            "name": tensor.name, "index": tensor.index, "shape": np.array(self._shape(tensor), np.int32),
            "shape_signature": np.array(tensor.signature if -1 in tensor.signature else self._shape(tensor), np.int32),
            "dtype": tensor.dtype.type,
            "quantization": (float(tensor.scales[0]), int(tensor.zero_points[0])) if is_single else (0.0, 0),
            "quantization_parameters": {
                "scales": tensor.scales.copy(), "zero_points": tensor.zero_points.astype(np.int32),
                "quantized_dimension": tensor.axis if tensor.scales.size else 0, "block_size": 0,
            },
            "sparsity_parameters": {},
        }  # fmt: skip

    def _shape(self, tensor: Declaration) -> Shape:
        if tensor in self._shapes or tensor.index in self.arrays:
            return self._shapes[tensor] if tensor in self._shapes else self.arrays[tensor.index].shape
        if self._is_allocated and not self._inner_shapes and any(x.shape != shape for x, shape in self._shapes.items()):
            self._inner_shapes = {each: each.shape for each in self._computed}
            with contextlib.suppress(ModelError):
                arrays = self._engine_for(self._computed).run(self._feeds())
                self._inner_shapes = {each: array.shape for each, array in zip(self._computed, arrays, strict=True)}
        return self._inner_shapes.get(tensor, tensor.shape)


def _as_litert_fails(work: Callable[[], None]) -> None:
    try:
        work()
    except ModelMemoryError:
        raise
    except ModelError as error:
        raise RunError(str(error)) from error.__cause__
