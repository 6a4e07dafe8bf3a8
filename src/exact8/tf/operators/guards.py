"""Checks that name TensorFlow's arguments.

A message about shapes gives the sizes at fault and no others. The builder relies on that to tell a certain fault
from one that only some values of an open size have.
"""

from __future__ import annotations

from collections.abc import Sequence

from exact8.graph.tracing.tensor import Tensor
from exact8.numerics import FLOAT32_MAX, DType

from ..dtypes import type_name
from .numbers import absolute, at_most


def expect_type(name: str, dtype: DType, allowed: Sequence[DType]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(type_name, allowed))}, not {type_name(dtype)}")


def expect(name: str, x: Tensor, dtypes: Sequence[DType], rank: int | None = None) -> None:
    expect_type(name, x.dtype, dtypes)
    if rank is not None and x.rank != rank:
        raise ValueError(f"{name} must have {rank} dimensions, not {x.rank}")


def expect_bias(bias: Tensor, dtypes: Sequence[DType], channels: int) -> None:
    expect("bias", bias, dtypes, 1)
    if bias.size != channels:
        raise ValueError(f"bias has {bias.size} values, but there are {channels} output channels")


def fits_float32(x: Tensor) -> Tensor:
    return at_most(absolute(x), FLOAT32_MAX)
