"""ONNX Runtime's I/O binding: inputs and outputs that are given ahead of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from exact8.frontend.feeds import listed
from exact8.graph.model import ModelError, quoted
from exact8.numerics import Array
from exact8.pickling import public

from .addresses import array_at
from .values import OrtValue, array_of, check_device, checked_shape, element_dtype


@public
class IOBinding:
    """Inputs are read in place, at each run. Outputs are copied to their buffers once the whole run has succeeded, so
    a buffer may also be an input. Names, types and shapes are checked against the model by the run."""

    def __init__(self, session: object) -> None:
        self._session = session
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array | None] = {}
        self._preallocated: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu).numpy()

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = array_of(ortvalue, "ortvalue")

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The memory at `buffer_ptr` must outlive the runs that use it."""
        check_device(device_type)
        self._inputs[name] = array_at(buffer_ptr, checked_shape(shape), element_dtype(element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr` a run allocates the output, and later runs reuse that memory while the shape stays."""
        check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
            self._preallocated.discard(name)
        elif element_type is None or shape is None:
            raise ValueError("an output that has a buffer_ptr also needs its element_type and shape")
        else:
            self._bind_buffer(name, array_at(buffer_ptr, checked_shape(shape), element_dtype(element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_buffer(name, array_of(ortvalue, "ortvalue"))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        if pending := [name for name, array in self._outputs.items() if array is None]:
            raise RuntimeError(f"output {listed(pending)} has no value yet: call run_with_iobinding first")
        return [OrtValue(array) for array in self._outputs.values() if array is not None]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._preallocated.clear()

    def synchronize_inputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("an IOBinding cannot be pickled or copied: make another with session.io_binding()")

    def _bind_buffer(self, name: str, buffer: Array) -> None:
        if not buffer.flags.writeable:
            raise ValueError(f"output {quoted(name)} cannot be bound to read-only memory")
        self._outputs[name] = buffer
        self._preallocated.add(name)

    def _run(self, session: object, compute: Callable[[list[str], dict[str, Array]], list[Array]]) -> None:
        if session is not self._session:
            raise ValueError("an IOBinding must be run by the session that it was made for")
        if not self._outputs:
            raise ModelError("no output is bound: call bind_output first")
        results = dict(zip(self._outputs, compute(list(self._outputs), self._inputs), strict=True))
        fitting = {
            name: buffer
            for name, buffer in self._outputs.items()
            if buffer is not None and (buffer.dtype, buffer.shape) == (results[name].dtype, results[name].shape)
        }
        for name, buffer in self._outputs.items():
            if buffer is not None and name in self._preallocated and name not in fitting:
                raise ModelError(
                    f"output {quoted(name)} is {_layout(results[name])}, but is bound to {_layout(buffer)}"
                )
        for name, buffer in fitting.items():
            buffer[...] = results[name]
        self._outputs.update({**results, **fitting})


def _layout(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
