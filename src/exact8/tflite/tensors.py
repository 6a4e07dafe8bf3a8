"""The arrays of one subgraph between an interpreter's calls, and the engine that computes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import Graph, ModelError, Port, quoted
from exact8.graph.running.engine import Engine
from exact8.numerics import Array, Shape, with_plain_booleans
from exact8.plan.memory import check_size

from .flatbuffer import MAX_RANK
from .model import Declaration, Subgraph
from .reader import Wiring, first_state


class Tensors:
    def __init__(self, subgraph: Subgraph, threads: int, is_micro: bool, keeps_all: bool) -> None:
        self.subgraph, self._threads, self._wiring = subgraph, threads, Wiring(subgraph, is_micro=is_micro)
        self._shapes = {each: each.shape for each in subgraph.inputs}
        self._computed = [each for operation in subgraph.operations for each in operation.results]
        wanted = [*subgraph.outputs, *(self._computed if keeps_all else ()), *self._wiring.variables]
        self._wanted = [each for each in dict.fromkeys(wanted) if each not in self._shapes]
        self._fed = [(self._wiring.names[each], each) for each in (*self._shapes, *self._wiring.variables)]
        self._has_booleans = any(each.dtype == np.bool_ for _, each in self._fed)
        self._arrays: dict[Declaration, Array] = {}
        self._inner_shapes: dict[Declaration, Shape] = {}
        self._is_allocated = False
        self._repeat: Callable[[], None] | None = None
        self._ports = [Port(name, each.dtype, each.shape) for name, each in self._fed]
        self._engine = self._engine_for(self._wanted)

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
            self._shapes[tensor], self._is_allocated, self._repeat = shape, False, None

    @reports_failed_allocations
    def allocate(self) -> None:
        """A run on zeros finds the shapes, and leaves nothing for the first `invoke` to prepare."""
        if self._is_allocated:
            return
        for tensor, shape in self._shapes.items():
            try:
                check_size(tensor.dtype, shape)
            except ValueError as error:
                raise ModelError(f"input {quoted(tensor.name)}: {error}") from None
        self._arrays = {tensor: np.zeros(shape, tensor.dtype) for tensor, shape in self._shapes.items()}
        if (ports := self._input_ports()) != self._ports:
            earlier, self._ports = self._ports, ports
            try:
                self._engine = self._engine_for(self._wanted)
            except BaseException:
                self._ports = earlier
                raise
        self._inner_shapes.clear()
        self.reset_variables()
        keeps_its_arrays = not (self._has_booleans or self._wiring.variables)
        if keeps_its_arrays and (repeater := self._engine.repeater(self._feeds())):
            repeater.run()
            self._repeat = repeater.run
            self._arrays.update(zip(self._wanted, repeater.outputs, strict=True))
        else:
            self._compute_anew()
        self.reset_variables()
        self._is_allocated = True

    def reset_variables(self) -> None:
        self._arrays.update((each, first_state(each)) for each in self._wiring.variables)

    def _feeds(self) -> dict[str, Array]:
        arrays = self._arrays
        if self._has_booleans:
            return {name: with_plain_booleans(arrays[tensor]) for name, tensor in self._fed}
        return {name: arrays[tensor] for name, tensor in self._fed}

    def invoke(self) -> None:
        if not self._is_allocated:
            raise RuntimeError("call allocate_tensors before invoke, and again after a resize")
        (self._repeat or self._compute_anew)()

    @reports_failed_allocations
    def _compute_anew(self) -> None:
        self._arrays.update(zip(self._wanted, self._engine.run(self._feeds()), strict=True))

    def write(self, tensor: Declaration, value: Any) -> None:
        if tensor not in self._shapes and not tensor.is_variable:
            raise ValueError(f"tensor {quoted(tensor.name)} is neither an input nor a variable")
        own, given = self._own(tensor), np.asarray(value)
        if given.shape != own.shape or (given.dtype != own.dtype and given.dtype.newbyteorder() != own.dtype):
            wanted = f"{own.dtype} of shape {list(own.shape)}"
            raise ValueError(
                f"tensor {quoted(tensor.name)} is {wanted}, not {given.dtype} of shape {list(given.shape)}"
            )
        own[...] = given

    def read(self, tensor: Declaration) -> Array:
        """A view, so that the caller cannot change the array's own shape or type."""
        return self._own(tensor).view()

    def _own(self, tensor: Declaration) -> Array:
        if self._is_allocated and (array := self._arrays.get(tensor)) is not None:
            return array
        if tensor.value is not None and tensor not in self._shapes:
            return np.broadcast_to(tensor.value, tensor.shape)  # Which cannot be written.
        advice = "pass experimental_preserve_all_tensors=True" if self._is_allocated else "call allocate_tensors"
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
        if tensor in self._shapes or tensor in self._arrays:
            return self._shapes[tensor] if tensor in self._shapes else self._arrays[tensor].shape
        if self._is_allocated and not self._inner_shapes and any(x.shape != shape for x, shape in self._shapes.items()):
            arrays = self._engine_for(self._computed).run(self._feeds())
            self._inner_shapes = {each: array.shape for each, array in zip(self._computed, arrays, strict=True)}
        return self._inner_shapes.get(tensor, tensor.shape)
