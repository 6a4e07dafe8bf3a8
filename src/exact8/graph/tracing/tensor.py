"""Tensors while a plan is traced.

A tensor is a constant, a few open sizes, a view of memory, or a formula that has not been stored yet. Elementwise
operations only grow the formula, so they fuse with one another and into the output stage of the kernel
that feeds them. Transposes and slices only change the view, so a layout passes from layer to layer until
some kernel needs another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.jit import Type
from exact8.kernels.formula import operations  # noqa: F401  Registers what formulas may use.
from exact8.kernels.formula.terms import Term, linearize
from exact8.kernels.view import View, inverse
from exact8.numerics import Array, DType, Shape, is_bfloat16
from exact8.plan.layout import is_identity, order_of_largest, settle_moved_axes
from exact8.plan.memory import SizeTable, check_shape, check_size
from exact8.plan.operations import Elementwise, Stage, Staged
from exact8.runtime import Ref
from exact8.sizes import OpenSize, is_open, same, same_shape

from . import size_arithmetic
from .trace import Trace

BOOL, FLOAT32 = np.dtype(bool), np.dtype(np.float32)
UINT8, INT8, INT32, INT64 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
_UINT16 = np.dtype(np.uint16)

TensorOrValue: TypeAlias = "Tensor | ArrayLike"

# A formula is stored before it outgrows the registers, and before broadcasting would repeat more than this.
_MAX_COST, _MAX_REPEATED_COST = 48, 3

# Operations for which NumPy gives the kernels' bits on every CPU. Other constants are folded by kernels.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        "add", "subtract", "multiply", "divide", "equal", "less", "less_equal", "greater", "greater_equal",
        "where", "logical_and", "logical_or", "logical_xor", "logical_not", "floor", "ceil", "sqrt", "absolute",
    )
}  # fmt: skip


class Derivation(Protocol):
    """The elements of a tensor that follows from sizes."""

    def value(self) -> Array:
        """Computes them now, which pins the sizes."""

    def bound(self) -> float:
        """On their magnitudes, for all sizes. It may be infinite."""


class Tensor:
    value: Array | None = None
    """The elements, if they are known while planning."""
    is_static = False
    """Whether `value` is a view of one of the model's constants, and the same in every plan."""
    sizes: Array | None = None
    """The elements, if they are a few numbers of which some are open. See `size_arithmetic`."""
    follows_from_sizes = False
    """Whether it would have a `value` if no size were open."""
    derivation: Derivation | None = None
    retrace: Callable[[], Tensor] | None = None
    """If it follows from sizes and dequantized constants: gives what fixed sizes would, and pins them."""
    _view: View | None = None
    _term: Term | None = None
    _cost = 0
    _producer: Staged | None = None
    """The operation whose output stage the formula will be."""
    _order: Sequence[int] = ()
    """With a producer: this tensor's axes in the order of the producer's."""

    __array_ufunc__ = None

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape, self._origin = dtype, shape, Trace.current().origin

    @staticmethod
    def constant(value: ArrayLike, dtype: DTypeLike | None = None, *, is_static: bool = False) -> Tensor:
        """Open sizes need a dtype."""
        if type(value) is OpenSize or (isinstance(value, tuple) and is_open(*value)):
            return Tensor._of_objects(size_arithmetic.boxed(value), INT64).to(np.dtype(dtype))
        array = np.asarray(value, dtype)
        tensor = Tensor(array.dtype, array.shape)
        tensor.value, tensor.is_static = array, is_static
        return tensor

    @staticmethod
    def _of_objects(array: Array, dtype: DType) -> Tensor:
        if not size_arithmetic.has_open(array):
            return Tensor.constant(array, dtype)
        tensor = Tensor(dtype, array.shape)
        tensor.sizes = array
        return tensor

    @staticmethod
    def rearranging(move: Callable[..., Any], *parts: Tensor) -> Tensor:
        """What a NumPy function that only moves elements gives, for tensors that have `elements`."""
        return Tensor._of_objects(size_arithmetic.boxed(move(*[x.elements for x in parts])), parts[0].dtype)

    @staticmethod
    def table(dtype: DType, shape: Shape, function: Callable[..., Array], *sizes: int) -> Tensor:
        """`function(*sizes)`: now if none is open, or else once for each new shape. It may hold no open size."""
        if is_open(*sizes):
            return Tensor.of(Trace.current().new_argument(dtype, shape, SizeTable(function, sizes)))
        check_size(dtype, shape)
        return Tensor.constant(np.reshape(function(*sizes), shape), dtype)

    @staticmethod
    def counting(count: int, start: int = 0, step: int = 1) -> Tensor:
        """The int64 vector `start + step * position`."""
        if not is_open(count, start, step):
            check_size(INT64, (count,))
            return Tensor.constant(start + np.arange(count, dtype=np.int64) * step)
        check_shape((count,))
        tensor = Tensor(INT64, (count,))
        tensor._term = Term.index(start, step, count)
        return tensor

    @staticmethod
    def of(view: View) -> Tensor:
        tensor = Tensor(view.dtype, view.shape)
        tensor._view = view
        return tensor

    @staticmethod
    def produced(term: Term, dtype: DType, shape: Shape, producer: Staged) -> Tensor:
        """A formula on the producer's accumulators, whose columns are the last axis of `shape`."""
        check_shape(shape)
        tensor = Tensor(dtype, shape)
        tensor._term, tensor._producer, tensor._order = term, producer, range(len(shape))
        tensor._cost = _MAX_REPEATED_COST + 1
        return tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pending(self) -> bool:
        return self._term is not None

    @property
    def elements(self) -> Array | None:
        return self.sizes if self.value is None else self.value

    def pinned(self) -> Tensor:
        """A constant if it follows from sizes, and otherwise itself."""
        if self.sizes is not None:
            return Tensor.constant(size_arithmetic.pinned(self.sizes, self.dtype))
        if self.derivation:
            return Tensor.constant(self.derivation.value())
        return self.retrace() if self.retrace else self

    def plain(self) -> Tensor:
        """The same elements, without what a subclass knows about their structure."""
        return self

    def term(self) -> Term:
        if self._term is not None:
            return self._term
        if self.value is not None and self.is_static and self.value.size == 1:
            return Term.load(View.of(self.value.reshape(())))
        return Term.load(self.stored())

    def _extend(self, source: Tensor, term: Term) -> None:
        """Become a longer formula on `source.term()`."""
        self._term, self._cost = term, source._cost + 1
        self._producer, self._order = source._producer, source._order

    def round_to_floats(self) -> None:
        """Give later readers the bits that they would get if it were stored."""

    def settle(self) -> None:
        """Store what would otherwise be computed once for each reader."""
        if self._term is not None:
            self.stored()

    def stored(self, order: Sequence[int] | None = None) -> View:
        """In memory. If it is not there yet, its axes go in `order`, or in the order that is cheapest."""
        if self.value is not None:
            return View.of(self.value)
        if self._view is None and self.sizes is not None:
            self._view = _view_of_sizes(self.sizes, self.dtype)
        if self._view is None:
            view = Trace.current().allocate(self.dtype, self.shape, order or self.natural_order(), self._origin)
            self.store_in(view)
        assert self._view is not None
        return self._view

    def dense(self, order: Sequence[int] | None = None) -> View:
        """In memory without gaps, with its axes in `order` (by default as they stand), and transposed to it."""
        order = range(self.rank) if order is None else order
        if self.value is not None:
            return View.of(np.asarray(self.value.transpose(order), order="C"))
        view = self.stored(order)
        if not view.transpose(order).is_dense:
            copy = Trace.current().allocate(self.dtype, self.shape, order)
            Tensor.of(view).store_in(copy)
            view = copy
        return View.dense(view.ref, view.dtype, tuple([self.shape[axis] for axis in order]))

    def store_in(self, out: View) -> None:
        """Compute or copy the elements into `out`, to which they broadcast. A formula then lives there."""
        is_whole = same_shape(out.shape, self.shape)
        if self._producer and not is_whole:
            self.stored()
        trace, term = Trace.current(), self.term()
        if self._producer:
            if out.size:
                stage = Stage(term.transposed(self._order), out.transpose(self._order))
                trace.add(replace(self._producer, stage=stage), self._origin)
        elif not same(out.size, 0):
            trace.add(Elementwise(stage=Stage(term, out)), self._origin if self._term else None)
        if self._term is not None and is_whole:
            self._view, self._term, self._producer, self._cost = out, None, None, 0

    def natural_order(self) -> Sequence[int]:
        """The axes from the outermost in memory: as it is stored, or as what it is computed from."""
        if self._producer:
            return self._order
        if self.rank < 2:
            return range(self.rank)
        views = linearize(self._term)[1] if self._term else [self.stored()]
        return order_of_largest(views, self.shape)

    def order_for_growing(self, axes: Iterable[int]) -> Sequence[int]:
        """Its natural order, for a result that is longer along these axes."""
        order = self.natural_order()
        if is_identity(order) or not is_open(*self.shape) or all(self.shape[axis] != 1 for axis in axes):
            return order
        settle_moved_axes(self.shape, order)
        return self.natural_order()

    def transpose(self, axes: Sequence[int]) -> Tensor:
        if is_identity(axes):
            return self
        if self.value is not None:
            return Tensor.constant(self.value.transpose(axes), is_static=self.is_static)
        if self.sizes is not None:
            return Tensor.rearranging(lambda sizes: sizes.transpose(axes), self)
        if self._term is None:
            return Tensor.of(self.stored().transpose(axes))
        tensor, position = Tensor(self.dtype, tuple([self.shape[axis] for axis in axes])), inverse(axes)
        tensor._extend(self, self._term.transposed(axes))
        tensor._order = [position[axis] for axis in self._order]
        return tensor

    def reshape(self, shape: Shape) -> Tensor:
        if same_shape(shape, self.shape):
            return self
        check_shape(shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        if self.value is not None and not is_open(*shape):
            check_size(self.dtype, shape)
            value = self.value.reshape(shape)
            return Tensor.constant(value, is_static=self.is_static and np.may_share_memory(value, self.value))
        if self.sizes is not None:
            return Tensor.rearranging(lambda sizes: sizes.reshape(shape), self)
        # Storing rows in another order is free, and saves the copy.
        keeps_rows = self._producer and self._order[-1] == self.rank - 1
        stored = self.stored(range(self.rank) if keeps_rows else None)
        view = stored.reshape(shape)
        if view is None and is_open(*self.shape, *shape) and not is_identity(order_of_largest([stored], self.shape)):
            view = stored.reshape(shape, guarded=True)  # Some sizes might keep the layout, which a copy would lose.
        return Tensor.of(view or View.dense(self.dense().ref, self.dtype, shape))

    def broadcast_to(self, shape: Shape) -> Tensor:
        if same_shape(shape, self.shape):
            return self
        check_shape(shape)
        if self.value is not None and not is_open(*shape):
            check_size(self.dtype, shape)
            return Tensor.constant(np.broadcast_to(self.value, shape))
        if self.sizes is not None and _is_small(shape):
            return Tensor.rearranging(lambda sizes: np.broadcast_to(sizes, shape), self)
        return Tensor.of(self.stored().broadcast_to(shape))

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        """One slice for each axis."""
        if self.elements is None or any(is_open(part.start, part.stop) for part in index):
            return Tensor.of(self.stored()[index])
        if self.value is not None:
            return Tensor.constant(self.value[tuple(index)], is_static=self.is_static)
        return Tensor.rearranging(lambda sizes: sizes[tuple(index)], self)

    def along(self, axis: int, part: slice) -> Tensor:
        return self[[part if index == axis else slice(None) for index in range(self.rank)]]

    def to(self, dtype: DTypeLike) -> Tensor:
        """As ONNX's Cast."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if is_bfloat16(self.dtype):
            return self._widened_bfloat16().to(dtype)
        if is_bfloat16(dtype):
            return apply("narrow_bfloat16", self, dtype=_UINT16).reinterpreted(dtype)
        if self.value is not None and (self.dtype.kind != "f" or dtype.kind in "fb"):
            return Tensor.constant(self.value.astype(dtype))
        if dtype == INT32 and self._term is not None and self._term.operation == "saturate":
            widened = Tensor(dtype, self.shape)  # Never narrowed, so that an output stage can stay in registers.
            widened._extend(self, self._term.inputs[0].apply("clamp", *self._term.type.limits))
            return widened
        return apply("to_bool" if dtype == BOOL else "cast", self, dtype=dtype)

    def _widened_bfloat16(self) -> Tensor:
        if self.value is not None:
            return Tensor.constant(self.value.astype(FLOAT32))
        return apply("widen_bfloat16", self.reinterpreted(_UINT16), dtype=FLOAT32)

    def reinterpreted(self, dtype: DType) -> Tensor:
        """The same bits, as a type of the same size."""
        x = self.plain()
        if x.value is not None:
            return Tensor.constant(x.value.view(dtype))
        if not x.is_pending:
            x = Tensor.of(replace(x.stored(), dtype=np.dtype(f"u{dtype.itemsize}")))
        return x if x.dtype == dtype else _Reinterpreted(x, dtype)

    def looked_up(self, table: Array) -> Tensor:
        """For 8 or 16 bits, which count as unsigned. The table has an entry for each of their values."""
        assert table.shape == (1 << 8 * self.dtype.itemsize,)
        index, result = self.plain().to(f"u{self.dtype.itemsize}"), Tensor(table.dtype, self.shape)
        entries, kind = Term.table(np.ascontiguousarray(table)), Type.of(table.dtype)
        if self.dtype.itemsize == table.dtype.itemsize == 1:
            result._extend(index, index.term().apply("look_up", entries).to(kind))
        else:
            result._extend(index, index.term().apply("look_up_wide", entries, type=kind))
        return result

    def apply(self, operation: str, *others: TensorOrValue) -> Tensor:
        return apply(operation, self, *others)

    def __add__(self, other: TensorOrValue) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: TensorOrValue) -> Tensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: TensorOrValue) -> Tensor:
        return apply("subtract", other, self)

    def __mul__(self, other: TensorOrValue) -> Tensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: TensorOrValue) -> Tensor:
        return apply("divide" if self.dtype.kind == "f" else "integer_divide", self, other)

    def __rtruediv__(self, other: TensorOrValue) -> Tensor:
        return Tensor.constant(other, self.dtype) / self  # type: ignore[arg-type]

    __radd__ = __add__
    __rmul__ = __mul__


class _Reinterpreted(Tensor):
    """It is computed and copied in its source's type, so a NaN keeps its bits."""

    def __init__(self, source: Tensor, dtype: DType) -> None:
        super().__init__(dtype, source.shape)
        self._source = source

    def reinterpreted(self, dtype: DType) -> Tensor:
        return self._source.reinterpreted(dtype)

    def settle(self) -> None:
        self._source.settle()

    def natural_order(self) -> Sequence[int]:
        return self._source.natural_order()

    def stored(self, order: Sequence[int] | None = None) -> View:
        return replace(self._source.stored(order), dtype=self.dtype)

    def store_in(self, out: View) -> None:
        self._source.store_in(replace(out, dtype=self._source.dtype))


def apply(operation: str, *operands: TensorOrValue, dtype: DType | None = None, mixed: bool = False) -> Tensor:
    """One of the formulas' operations, with broadcasting.

    The tensors among the operands have one dtype unless they are `mixed`. Numbers and arrays take that
    of the last tensor, and so does the result by default.
    """
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    common = dtypes[-1]
    if not mixed and dtypes.count(common) != len(dtypes):
        raise TypeError(f"its inputs must have one type, but are {' and '.join(map(str, dtypes))}")
    inputs = [x.plain() if isinstance(x, Tensor) else Tensor.constant(x, common, is_static=True) for x in operands]
    result = Tensor(dtype or common, broadcast_shapes([x.shape for x in inputs]))
    if inputs[0].value is not None and operation in _IN_NUMPY and all(x.value is not None for x in inputs):
        check_size(result.dtype, result.shape)
        return Tensor.constant(_IN_NUMPY[operation](*[x.value for x in inputs]), result.dtype)

    if any(x.sizes is not None for x in inputs) and (folded := _on_sizes(operation, inputs, result)):
        return folded
    if any(x.follows_from_sizes for x in inputs):
        _settle_would_be_constants(inputs)
    for x in inputs:
        is_repeated = x._cost > _MAX_REPEATED_COST and not same_shape(x.shape, result.shape)
        is_rival = x._producer and result._producer and (x._producer, *x._order) != (result._producer, *result._order)
        if is_repeated or is_rival or x._cost > _MAX_COST:
            x.settle()
        if x._producer:
            result._producer, result._order = x._producer, x._order
    result._term = Term(operation, Type.of(result.dtype), tuple([x.term() for x in inputs]))
    result._cost = 1 + sum([x._cost for x in inputs])
    return result


def _settle_would_be_constants(inputs: list[Tensor]) -> None:
    """With fixed sizes they would be arrays, and have a say in the result's layout."""
    pending = [x for x in inputs if x.follows_from_sizes and x.is_pending and x.rank > 1]
    others = [x for x in inputs if not x.follows_from_sizes and x.elements is None]
    if pending and not any(x._producer for x in others) and not all(is_identity(x.natural_order()) for x in others):
        for x in pending:
            x.settle()


def _on_sizes(operation: str, inputs: list[Tensor], result: Tensor) -> Tensor | None:
    arrays = [x.elements for x in inputs if x.elements is not None]
    if len(arrays) < len(inputs) or not _is_small(result.shape):
        return None
    values = size_arithmetic.operate(operation, arrays, inputs[-1].dtype, result.dtype)
    return None if values is None else Tensor._of_objects(values, result.dtype)


def _is_small(shape: Shape) -> bool:
    return not is_open(*shape) and math.prod(shape) <= size_arithmetic.MAX_ELEMENTS


def _view_of_sizes(sizes: Array, dtype: DType) -> View:
    if dtype == INT64:
        return View.dense(Ref.record(sizes.flat), dtype, sizes.shape)
    return Trace.current().new_argument(dtype, sizes.shape, size_arithmetic.table_of(sizes))


def require(dtype: DType, *tensors: Tensor) -> None:
    if wrong := [tensor.dtype for tensor in tensors if tensor.dtype != dtype]:
        raise TypeError(f"it is supported for {dtype}, not for {wrong[0]}")


def require_floats(*tensors: Tensor) -> None:
    if wrong := [tensor.dtype for tensor in tensors if tensor.dtype.kind != "f"]:
        raise TypeError(f"it is supported for floats, not for {wrong[0]}")


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of {rank} dimensions has no axis {axis}")
    return int(axis) % rank


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and not same_shape(shape, result):
            extra = len(shape) - len(result)
            sizes = list(map(_broadcast, (1,) * extra + result, (1,) * -extra + shape))
            if any(size is None for size in sizes):
                raise ValueError(f"shapes {result} and {shape} do not broadcast")
            result = tuple(sizes)  # type: ignore[arg-type]
    return result


def _broadcast(a: int, b: int) -> int | None:
    """Whether an open size is 1 is asked last, so that one plan serves 1 and more."""
    if same(b, 1):
        return a
    if same(a, 1):
        return b
    if a == b:
        return b if is_open(a) and not is_open(b) else a
    return b if a == 1 else a if b == 1 else None
