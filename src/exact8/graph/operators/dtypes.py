"""ONNX's numbers for element types, as tensors and attributes give them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from exact8.numerics import DType, bfloat16

_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
}  # fmt: skip


class _Dtypes(Mapping[int, DType]):
    """bfloat16 is slow to import, so it is made when it is asked for, and a search meets it last."""

    def __getitem__(self, number: int) -> DType:
        return bfloat16() if (name := _NAMES[number]) == "bfloat16" else np.dtype(name)

    def __iter__(self) -> Iterator[int]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


class _Numbers:
    def __getitem__(self, dtype: DType) -> int:
        for number, each in DTYPES.items():
            if each == dtype:
                return number
        raise KeyError(dtype)


DTYPES, NUMBERS = _Dtypes(), _Numbers()


def dtype_of(number: int) -> DType:
    if number not in DTYPES:
        raise TypeError(f"ONNX's element type {number} is not supported")
    return DTYPES[number]
