"""The life of a layer: validate, configure, run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from exact8.isa import Isa
from exact8.kernels.view import View
from exact8.numerics import Array, DType, Shape, Span, row_count
from exact8.plan.lowering import Lowering, lower
from exact8.plan.operations import PlanOperation
from exact8.runtime import BoundProgram, Program, argument, default_floats, resolve_threads

from . import checks
from .checks import TensorInfo, TensorLike

Rows: TypeAlias = range | slice | tuple[int, int]

_KEPT_SHAPES = 64
_KEPT_PROGRAMS = 512


@dataclass(frozen=True)
class Verdict:
    """Whether a configuration works. It is true if so, and otherwise holds what `configure` would raise."""

    error: TypeError | ValueError | None = None

    @property
    def reason(self) -> str:
        return str(self.error or "")

    def __bool__(self) -> bool:
        return self.error is None


def verdict(check: Callable[..., object], *arguments: object) -> Verdict:
    try:
        check(*arguments)
    except (TypeError, ValueError) as error:
        return Verdict(error)
    return Verdict()


@dataclass(frozen=True)
class Job:
    """A layer's work for inputs of given shapes. Its program's arguments are the inputs, then the outputs."""

    outputs: tuple[TensorInfo, ...]
    operations: Sequence[PlanOperation]
    temporaries: Sequence[int] = ()
    rows_each: int = 1
    """How many of the operations' rows make one of the result."""


def argument_view(index: int, info: TensorInfo) -> View:
    return View.dense(argument(index), info.dtype, info.shape)


class Layer:
    """A configured operator. It never changes, and any number of threads may run it at once."""

    def __init__(
        self, isa: Isa, inputs: Mapping[str, DType], plan: Callable[..., Job], *,
        description: str, weight_bytes: int = 0, transposes_input: bool = False,
    ) -> None:  # fmt: skip
        """Made by an operator's `configure`. `plan` checks a `TensorInfo` for each input."""
        self.isa: str = isa.name
        """The back end that it runs on."""
        self.weight_bytes: int = weight_bytes
        """The size of its packed weights."""
        self._description = description
        self._names, self._dtypes = tuple(inputs), tuple(inputs.values())
        self._transposes_input = transposes_input
        self._default_threads = resolve_threads(None)
        dtypes = self._dtypes

        @functools.lru_cache(_KEPT_SHAPES)
        def job(*shapes: Shape) -> Job:
            with default_floats():
                return plan(*map(TensorInfo, shapes, dtypes))

        @functools.lru_cache(_KEPT_PROGRAMS)
        def program(window: range | None, threads: int, *shapes: Shape) -> BoundProgram:
            work = job(*shapes)
            window = range(row_count(work.outputs[0].shape)) if window is None else window
            has_work = window and any(output.size for output in work.outputs)
            how = Lowering(isa, threads, Span(window.start * work.rows_each, window.stop * work.rows_each))
            steps = [each.step for operation in work.operations if has_work for each in lower(operation, how)]
            return Program(steps, len(shapes) + len(work.outputs), threads, work.temporaries).bind()

        self._job, self._program = job, program

    def __repr__(self) -> str:
        return f"<exact8.Layer: {self._description} on {self.isa}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer cannot be pickled: it holds native code, so configure it where it will run")

    def empty_output(self, *inputs: TensorLike) -> Any:
        """What to pass as `out` for inputs like these."""
        self._check_count(inputs)
        infos = [checks.tensor(*each) for each in zip(self._names, inputs, ([d] for d in self._dtypes), strict=True)]
        arrays = tuple(np.empty(out.shape, out.dtype) for out in self._job(*(info.shape for info in infos)).outputs)
        return arrays if len(arrays) > 1 else arrays[0]

    def run(
        self, *inputs: ArrayLike, out: Any = None, rows: Rows | None = None, threads: int | None = None,
        **named_inputs: ArrayLike,
    ) -> Any:  # fmt: skip
        """Compute the result: an array, or a tuple of them.

        The inputs have the dtypes that were configured, and any shapes that would pass `validate`.

        `out` receives the result and is returned. `rows` limits the work to a window (start, stop) of
        `out.reshape(-1, out.shape[-1])`, and leaves the rest of `out` alone. `threads` is by default 1 for
        a window, and otherwise `EXACT8_THREADS` or the number of CPUs.
        """
        if named_inputs or len(inputs) != len(self._names):
            inputs = self._bind(inputs, named_inputs)
        arrays, shapes = [], []
        for index, value in enumerate(inputs):
            if type(value) is not np.ndarray or value.dtype != self._dtypes[index] or not value.flags.c_contiguous:
                value = _as_input(self._names[index], value, self._dtypes[index])
            arrays.append(value)
            shapes.append(value.shape)
        outputs = self._job(*shapes).outputs
        if self._transposes_input:
            arrays[0] = np.ascontiguousarray(arrays[0].swapaxes(-1, -2))
        default_threads = self._default_threads if rows is None else 1
        threads = default_threads if threads is None else resolve_threads(threads)

        if out is not None:
            window = None if rows is None else _window(rows, row_count(outputs[0].shape))
            _run_into(self._program(window, threads, *shapes), arrays, _as_outputs(out, outputs), window)
            return out
        if rows is not None:
            raise ValueError("rows needs out, which the windows fill between them; see empty_output")
        for output in outputs:
            arrays.append(np.empty(output.shape, output.dtype))
        self._program(None, threads, *shapes).run(arrays)
        return arrays[-1] if len(outputs) == 1 else tuple(arrays[len(inputs) :])

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        remaining = self._names[len(inputs) :]
        for name in named:
            if name not in self._names:
                raise TypeError(f"unexpected argument {name!r}: this layer takes {' and '.join(self._names)}")
            if name not in remaining:
                raise TypeError(f"{name} is given twice, by position and by name")
        inputs += tuple(named[name] for name in remaining if name in named)
        self._check_count(inputs)
        return inputs

    def _check_count(self, inputs: tuple[Any, ...]) -> None:
        if len(inputs) != len(self._names):
            raise TypeError(f"this layer takes {' and '.join(self._names)}, but was given {len(inputs)} input(s)")


def _as_input(name: str, value: Any, dtype: DType) -> Array:
    array = checks.as_array(name, value)
    checks.tensor(name, array, [dtype])
    return np.asarray(array, dtype, order="C")


def _as_outputs(out: Any, infos: tuple[TensorInfo, ...]) -> Sequence[Array]:
    arrays = (out,) if len(infos) == 1 else out
    if not isinstance(arrays, tuple | list) or len(arrays) != len(infos):
        raise TypeError(f"out must be a tuple of {len(infos)} arrays")
    for array, info in zip(arrays, infos, strict=True):
        if not isinstance(array, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(array).__name__}")
        if array.dtype != info.dtype:
            raise TypeError(f"out must be {info.dtype}, not {array.dtype}")
        if array.shape != info.shape:
            raise ValueError(f"out must have shape {info.shape}, not {array.shape}")
        if not array.flags.writeable:
            raise ValueError("out is read-only")
    if len(arrays) > 1 and np.shares_memory(*arrays):
        raise ValueError("the arrays in out overlap")
    return arrays


def _window(rows: Rows, count: int) -> range:
    if isinstance(rows, range | slice):
        if rows.step not in (None, 1):
            raise ValueError(f"rows must have a step of 1, not {rows.step}")
        rows = (0 if rows.start is None else rows.start, count if rows.stop is None else rows.stop)
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise TypeError("rows must be a range, a slice or a pair (start, stop)")
    start = checks.integer("the start of rows", rows[0], 0, count)
    return range(start, checks.integer("the stop of rows", rows[1], start, count))


def _run_into(program: BoundProgram, inputs: list[Array], outputs: Sequence[Array], window: range | None) -> None:
    """Kernels write straight to an output unless it is strided or could overlap an input."""
    targets = list(outputs)
    for index, output in enumerate(outputs):
        if not output.flags.c_contiguous or any(np.may_share_memory(output, array) for array in inputs):
            targets[index] = np.empty(output.shape, output.dtype)
    program.run(inputs + targets)
    for output, target in zip(outputs, targets, strict=True):
        if target is output:
            continue
        if window is None:
            output[...] = target
        elif window:
            row_size = target.size // row_count(outputs[0].shape)
            part = slice(window.start * row_size, window.stop * row_size)
            output.flat[part] = target.reshape(-1)[part]
