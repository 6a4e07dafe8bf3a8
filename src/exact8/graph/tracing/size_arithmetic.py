"""A model's own arithmetic on shapes, where some sizes are open.

Its values are small NumPy arrays of objects. An element is a number, an open size, or a float that follows from some.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8.numerics import MAX_RANK, Array, DType, limits
from exact8.plan.memory import SizeTable
from exact8.sizes import OpenSize, derived, maximum, minimum

MAX_ELEMENTS = 2 * MAX_RANK
"""Of such an array. A larger one is computed by kernels."""
_MAX_STEPS = 32


class _Size(NamedTuple):
    serial: int


@dataclass(frozen=True, eq=False)
class _Real:
    recipe: tuple[Any, ...]
    """A NumPy function, then its operands: numbers, `_Size`s and other recipes."""
    sizes: dict[int, int]
    """By serial."""
    steps: int


class _NoOpenFormError(Exception):
    """Kernels must compute this."""


def boxed(value: Any) -> Array:
    """An array of objects, from one or from a sequence. `np.asarray` would pin an open size."""
    if isinstance(value, np.ndarray):
        return value
    array: Any = np.empty(len(value) if isinstance(value, tuple | list) else (), object)
    for index, item in enumerate(value) if array.ndim else [((), value)]:
        array[index] = item
    return np.asarray(array)


def has_open(array: Array) -> bool:
    return array.dtype == object and not {OpenSize, _Real}.isdisjoint(map(type, array.flat))


def key_of(array: Array) -> tuple[Any, ...]:
    """Equal for equal arrays of one trace."""
    return array.shape, *[id(item) if isinstance(item, OpenSize | _Real) else repr(item) for item in array.flat]


def table_of(array: Array) -> SizeTable:
    """Gives the elements, for each new shape."""
    reals = [_as_real(item) for item in array.flat]
    sizes = {serial: size for real in reals for serial, size in real.sizes.items()}
    return SizeTable(_Recipes(tuple(real.recipe for real in reals), tuple(sizes)), tuple(sizes.values()))


def pinned(array: Array, dtype: DType) -> Array:
    function, sizes = table_of(array)
    return np.array(function(*map(int, sizes)), dtype).reshape(array.shape)


def operate(operation: str, arrays: Sequence[Array], operands: DType, result: DType) -> Array | None:
    """One of the formulas' operations, or None if it has no open form."""
    function: Callable[..., Any]
    if operation == "where":
        function = _where
    elif operation == "cast":
        function = functools.partial(_cast, operands, result)
    elif operands.kind == "f" and operation in _ON_REALS:
        function = functools.partial(_real, _ON_REALS[operation], operands)
    elif operands.kind != "f" and operation in _ON_INTEGERS:
        function = functools.partial(_integer, _ON_INTEGERS[operation], result)
    else:
        return None
    try:
        return boxed(np.frompyfunc(function, len(arrays), 1)(*arrays))
    except (_NoOpenFormError, ZeroDivisionError):
        return None


def wrapped(size: int, dtype: DType) -> int:
    low, high = limits(dtype)
    return size if low <= size <= high else (int(size) - low) % (high - low + 1) + low


def whole(item: Any) -> int | None:
    """The integer that a float equals, if it is a small one or was cast from a size. Other open floats give None."""
    if isinstance(item, _Real):
        is_cast = item.steps == 1 and item.recipe[0] in (np.float32, np.float64)
        size = next(iter(item.sizes.values())) if is_cast else None
    else:
        size = int(item) if item % 1 == 0 else None
    return size if size is not None and -(2**24) <= size <= 2**24 else None


def _where(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


def _towards_zero(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negate": operator.neg, "absolute": abs,
    "integer_divide": _towards_zero, "integer_fmod": lambda a, b: a - _towards_zero(a, b) * b,
    "remainder": operator.mod, "minimum": minimum, "at_most": minimum, "maximum": maximum, "at_least": maximum,
    "equal": operator.eq, "less": operator.lt, "less_equal": operator.le, "greater": operator.gt,
    "greater_equal": operator.ge, "to_bool": bool,
}  # fmt: skip
_ON_REALS: dict[str, Callable[..., Any]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide, "floor": np.floor,
    "ceil": np.ceil, "sqrt": np.sqrt, "absolute": np.absolute, "negate": np.negative, "round": np.rint,
}  # fmt: skip


def _integer(function: Callable[..., Any], dtype: DType, *operands: int) -> Any:
    result = function(*operands)
    return result if dtype.kind == "b" else wrapped(result, dtype)


def _cast(source: DType, target: DType, item: Any) -> Any:
    if source.kind != "f":
        return _real(target.type, np.dtype(np.int64), item) if target.kind == "f" else wrapped(item, target)
    if target.kind == "f":
        return _real(target.type, source, item)
    if target.itemsize < 4:
        raise _NoOpenFormError
    real = _as_real(item)
    return derived(_Truncated(_Recipes((real.recipe,), tuple(real.sizes)), *limits(target)), *real.sizes.values())


def _real(function: Callable[..., Any], dtype: DType, *operands: Any) -> Any:
    reals = [_as_real(item if isinstance(item, OpenSize | _Real) else dtype.type(item)) for item in operands]
    sizes = {serial: size for real in reals for serial, size in real.sizes.items()}
    real = _Real((function, *[real.recipe for real in reals]), sizes, 1 + sum(real.steps for real in reals))
    if real.steps > _MAX_STEPS:
        raise _NoOpenFormError
    return real if sizes else _evaluate(real.recipe, {})


def _as_real(item: Any) -> _Real:
    if isinstance(item, OpenSize):
        return _Real((np.int64, _Size(item.serial)), {item.serial: item}, 0)
    return item if isinstance(item, _Real) else _Real((operator.pos, item), {}, 0)


def _evaluate(recipe: Any, sizes: dict[int, int]) -> Any:
    if isinstance(recipe, _Size):
        return sizes[recipe.serial]
    return recipe[0](*[_evaluate(each, sizes) for each in recipe[1:]]) if isinstance(recipe, tuple) else recipe


@dataclass(frozen=True)
class _Recipes:
    """A function of the sizes that have these serials."""

    recipes: Iterable[tuple[Any, ...]]
    serials: tuple[int, ...]

    def __call__(self, *sizes: int) -> Any:
        with np.errstate(all="ignore"):
            return [_evaluate(recipe, dict(zip(self.serials, sizes, strict=True))) for recipe in self.recipes]


@dataclass(frozen=True)
class _Truncated:
    """As the kernels' cast: it saturates, and NaN gives 0."""

    real: _Recipes
    low: int
    high: int

    def __call__(self, *sizes: int) -> int:
        value = float(self.real(*sizes)[0])
        return 0 if value != value else int(min(max(value, self.low), self.high))
