"""Tensors while a plan is traced.

A tensor is a constant, a view of memory, or a formula that has not been stored yet. Elementwise
operations only grow the formula, so they fuse with one another and into the output stage of the kernel
that feeds them. Transposes and slices only change the view, so a layout passes from layer to layer until
some kernel needs another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.jit import Type
from exact8.kernels.formula import operations  # noqa: F401  Registers what formulas may use.
from exact8.kernels.formula.elementwise import Evaluator, elementwise_step, output_stage
from exact8.kernels.formula.tables import with_tables
from exact8.kernels.formula.terms import Term, linearize
from exact8.kernels.moves.transpose import transpose_step
from exact8.kernels.view import View
from exact8.numerics import Array, DType, Shape
from exact8.runtime import Step

from ..model import Node
from .trace import Kind, Label, Trace, check_size, inverse

BOOL, FLOAT32 = np.dtype(bool), np.dtype(np.float32)
UINT8, INT8, INT32, INT64 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)

TensorOrValue: TypeAlias = "Tensor | ArrayLike"

# A formula is stored before it outgrows the registers, and before broadcasting would repeat more than this.
_MAX_COST, _MAX_REPEATED_COST = 48, 3
NARROW = 8

# Operations for which NumPy gives the kernels' bits on every CPU. Other constants are folded by kernels.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        "add", "subtract", "multiply", "divide", "equal", "less", "less_equal", "greater", "greater_equal",
        "where", "logical_and", "logical_or", "logical_xor", "logical_not", "floor", "ceil", "sqrt", "absolute",
    )
}  # fmt: skip


@dataclass(eq=False)
class Producer:
    """A kernel that waits for its output stage."""

    step: Callable[[Evaluator], Step]
    label: Label
    factors: tuple[Tensor, Tensor] | None = None
    """For a float matmul that attention can take in."""
    scores: Tensor | None = None
    """For a softmax of such a matmul's result."""


class Tensor:
    value: Array | None = None
    """The elements, if they are known while planning."""
    is_static = False
    """Whether `value` is a view of one of the model's constants, and the same in every plan."""
    _view: View | None = None
    _term: Term | None = None
    _cost = 0
    _producer: Producer | None = None
    _order: Sequence[int] = ()
    """With a producer: this tensor's axes in the order of the producer's."""

    __array_ufunc__ = None

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape, self._origin = dtype, shape, Trace.current().node

    @staticmethod
    def constant(value: ArrayLike, dtype: DTypeLike | None = None, *, is_static: bool = False) -> Tensor:
        array = np.asarray(value, dtype)
        tensor = Tensor(array.dtype, array.shape)
        tensor.value, tensor.is_static = array, is_static
        return tensor

    @staticmethod
    def of(view: View) -> Tensor:
        tensor = Tensor(view.dtype, view.shape)
        tensor._view = view
        return tensor

    @staticmethod
    def produced(term: Term, dtype: DType, shape: Shape, producer: Producer) -> Tensor:
        """A formula on the producer's accumulators, whose columns are the last axis of `shape`."""
        check_size(dtype, shape)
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
    def waits_for(self) -> Producer | None:
        """The kernel that has yet to compute it, if it has that kernel's axes in their order."""
        return self._producer if _is_identity(self._order) else None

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

    def settle(self) -> None:
        """Store what would otherwise be computed once for each reader."""
        if self._term is not None:
            self.stored()

    def stored(self, order: Sequence[int] | None = None) -> View:
        """In memory. If it is not there yet, its axes go in `order`, or in the order that is cheapest."""
        if self.value is not None:
            return View.of(self.value)
        if self._view is None:
            view = Trace.current().allocate(self.dtype, self.shape, order or self.natural_order())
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
        trace = Trace.current()
        if self._producer and out.shape != self.shape:
            self.stored()
        term = with_tables(trace.isa, self._term) if self._term and out.size else self.term()
        if out.size and self._producer:
            stage = output_stage(trace.isa, _transposed(term, self._order), out.transpose(self._order))
            step = self._producer.step(stage)
            trace.add(step, self._producer.label, self._origin)
        elif out.size:
            _add_elementwise_step(term, out, self._origin if self._term else None)
        if self._term is not None and out.shape == self.shape:
            self._view, self._term, self._producer, self._cost = out, None, None, 0

    def natural_order(self) -> Sequence[int]:
        """The axes from the outermost in memory: as it is stored, or as what it is computed from."""
        if self._producer:
            return self._order
        if self.rank < 2:
            return range(self.rank)
        views = linearize(self._term)[1] if self._term else [self.stored()]
        return _memory_order(max(views, key=_distinct_elements).broadcast_to(self.shape))

    def transpose(self, axes: Sequence[int]) -> Tensor:
        if _is_identity(axes):
            return self
        if self.value is not None:
            return Tensor.constant(self.value.transpose(axes), is_static=self.is_static)
        if self._term is None:
            return Tensor.of(self.stored().transpose(axes))
        tensor, position = Tensor(self.dtype, tuple([self.shape[axis] for axis in axes])), inverse(axes)
        tensor._extend(self, _transposed(self._term, axes))
        tensor._order = [position[axis] for axis in self._order]
        return tensor

    def reshape(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        check_size(self.dtype, shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        if self.value is not None:
            value = self.value.reshape(shape)
            return Tensor.constant(value, is_static=self.is_static and np.may_share_memory(value, self.value))
        # Storing rows in another order is free, and saves the copy.
        keeps_rows = self._producer and self._order[-1] == self.rank - 1
        view = self.stored(range(self.rank) if keeps_rows else None).reshape(shape)
        return Tensor.of(view or View.dense(self.dense().ref, self.dtype, shape))

    def broadcast_to(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        check_size(self.dtype, shape)
        if self.value is not None:
            return Tensor.constant(np.broadcast_to(self.value, shape))
        return Tensor.of(self.stored().broadcast_to(shape))

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        """One slice for each axis."""
        if self.value is not None:
            return Tensor.constant(self.value[tuple(index)], is_static=self.is_static)
        return Tensor.of(self.stored()[index])

    def along(self, axis: int, part: slice) -> Tensor:
        return self[[part if index == axis else slice(None) for index in range(self.rank)]]

    def to(self, dtype: DTypeLike) -> Tensor:
        """As ONNX's Cast."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.value is not None and (self.dtype.kind != "f" or dtype.kind in "fb"):
            return Tensor.constant(self.value.astype(dtype))
        return apply("to_bool" if dtype == BOOL else "cast", self, dtype=dtype)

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

    for x in inputs:
        is_repeated = x.shape != result.shape and x._cost > _MAX_REPEATED_COST
        is_rival = x._producer and result._producer and (x._producer, *x._order) != (result._producer, *result._order)
        if is_repeated or is_rival or x._cost > _MAX_COST:
            x.settle()
        if x._producer:
            result._producer, result._order = x._producer, x._order
    result._term = Term(operation, Type.of(result.dtype), tuple([x.term() for x in inputs]))
    result._cost = 1 + sum([x._cost for x in inputs])
    return result


def require(dtype: DType, *tensors: Tensor) -> None:
    if wrong := [tensor.dtype for tensor in tensors if tensor.dtype != dtype]:
        raise TypeError(f"it is supported for {dtype}, not for {wrong[0]}")


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of {rank} dimensions has no axis {axis}")
    return int(axis) % rank


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            extra = len(shape) - len(result)
            pairs = list(zip((1,) * extra + result, (1,) * -extra + shape, strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise ValueError(f"shapes {result} and {shape} do not broadcast")
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def _is_identity(axes: Sequence[int]) -> bool:
    return list(axes) == list(range(len(axes)))


def _transposed(term: Term, axes: Sequence[int]) -> Term:
    return term if _is_identity(axes) else term.with_views(lambda view: view.transpose(axes) if view.shape else view)


def _distinct_elements(view: View) -> int:
    return math.prod([size for size, stride in zip(view.shape, view.strides, strict=True) if stride])


def _memory_order(view: View) -> list[int]:
    """Axes along which nothing changes keep their places."""
    moving = [axis for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1]
    order = list(range(len(view.shape)))
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(view.strides[axis])), strict=True):
        order[place] = axis
    return order


def _kind(dtypes: set[DType]) -> Kind:
    return "int8" if dtypes & {UINT8, INT8} else "float" if FLOAT32 in dtypes else "integer"


def _add_elementwise_step(term: Term, out: View, origin: Node | None) -> None:
    trace, order = Trace.current(), _memory_order(out)
    is_narrow = order == [0, 2, 3, 1] and out.shape[1] < NARROW
    source = term.view and term.view.broadcast_to(out.shape).transpose(order)
    if source and not is_narrow and (step := transpose_step(trace.isa, source, out.transpose(order), trace.threads)):
        trace.add(step, Label("transpose", _kind({out.dtype})), origin)
        return
    views = linearize(term)[1]
    # Between two layouts, follow the result's unless its rows are pixels too short for a vector, like RGB.
    # Only channels count: a choice by a size that varies would need another kernel for a new shape.
    if is_narrow:
        order = _memory_order(max(views, key=_distinct_elements).broadcast_to(out.shape))
    dtypes = {out.dtype, *(view.dtype for view in views if view.size == out.size)}
    label = Label("copy" if term.view else "elementwise", _kind(dtypes))
    trace.add(elementwise_step(trace.isa, _transposed(term, order), out.transpose(order), trace.threads), label, origin)
