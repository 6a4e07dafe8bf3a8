"""Reads .npy and .npz files, whole or a few samples at a time. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from exact8.frontend.feeds import fits, listed
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import Array, bfloat16, is_float

from .samples import Batches, Feed, Samples, dtype_of, fixed_size

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")


class StoredArray:
    """An .npy file or a member of an .npz file. Only its header is read at first."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.label, self._path, self._member = quoted(str(path)), path, member
        with self._open() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._is_column_major, self.dtype = read_header(file)
            self._start = file.tell()
            if self.dtype.hasobject:
                raise ValueError("it holds Python objects, not numbers")
        if self.dtype == np.dtype("V2"):  # The format has no name for bfloat16.
            self.dtype = bfloat16()

    def whole(self) -> Array:
        with self._open() as file:
            return npy.read_array(file, allow_pickle=False).view(self.dtype)

    def rows(self, batches: Batches) -> Generator[Array, None, None]:
        if self._is_column_major:
            array = self.whole()
            yield from (array[list(batch)] for batch in batches)
            return
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self._open() as file:
            for batch in batches:
                data = bytearray()
                for index in batch:
                    file.seek(self._start + index * size)
                    data += file.read(size)
                if len(data) < size * len(batch):
                    raise ValueError("it is truncated")
                yield np.frombuffer(data, self.dtype).reshape(len(batch), *self.shape[1:])

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _blaming(self._path), self._path.open("rb") as file:
            if self._member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(self._member) as member:
                    yield member


def stored_arrays(
    arguments: Sequence[str], names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, StoredArray]:
    """Arrays without a name go, in order, to the inputs that nothing else names."""
    named: dict[str, StoredArray] = {}
    unnamed: list[StoredArray] = []
    spellings = spellings_of([*names, *optional])
    for argument in arguments:
        for spelling, array in _arrays_of(argument, spellings):
            if spelling is None:
                unnamed.append(array)
            elif (name := spellings.get(spelling, spelling)) in named:
                raise ValueError(f"input {quoted(name)} is given twice")
            else:
                named[name] = array
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise ValueError(f"there are more arrays than inputs; the model's inputs are {listed(names)}")
    return named | dict(zip(free, unnamed, strict=False))


def spellings_of(names: Sequence[str]) -> dict[str, str]:
    """From what a user may call an input to its name. In TensorFlow, "x:0" means "x"."""
    return {f"{name}:0": name for name in names} | {name: name for name in names}


def array_samples(arguments: Sequence[str], ports: Sequence[NodeArg]) -> Samples:
    """An array holds samples along its first axis, or one sample without that axis, or a stack of whole batches."""
    names = [port.name for port in ports]
    arrays = stored_arrays(arguments, names)
    if len(arrays) == len(names) == 1:
        arrays = {names[0]: next(iter(arrays.values()))}
    if missing := [name for name in names if name not in arrays]:
        raise ValueError(f"the data lacks {listed(missing)}; it has {listed(arrays)}")
    notes = [f"Ignored the array {quoted(name)}, which is no input." for name in arrays if name not in names]
    extra_axes = {port.name: _extra_axes(arrays[port.name], port) for port in ports}
    split = [port for port in ports if extra_axes[port.name] >= 0 and arrays[port.name].shape]
    counts = {arrays[port.name].shape[0] for port in split}
    sizes = {1 if extra_axes[port.name] else fixed_size(port, 0) or 1 for port in split}
    if len(counts) > 1 or len(sizes) > 1:
        if not all(fits(arrays[port.name].shape, port.shape) or not port.shape for port in split) or (
            len({port.shape[0] for port in split if port.shape}) == 1
        ):
            lengths = ", ".join(f"{quoted(port.name)} has {arrays[port.name].shape[0]}" for port in split)
            raise ValueError(f"the arrays must have the same number of samples, but {lengths}")
        split, counts, sizes = [], set(), set()  # The first axes are no batch axes, so this is one feed.

    def read(batches: Batches) -> Iterator[Feed]:
        shared = {port.name: arrays[port.name].whole() for port in ports if port not in split}
        with contextlib.ExitStack() as stack:
            streams = {port.name: arrays[port.name].rows(batches) for port in split}
            for stream in streams.values():
                stack.callback(stream.close)
            for _ in batches:
                feed = shared | {name: next(stream) for name, stream in streams.items()}
                yield {
                    port.name: _converted(feed[port.name], extra_axes[port.name], port, arrays[port.name].label)
                    for port in ports
                }

    return Samples(read, range(max(counts, default=1)), max(sizes, default=1), notes)


def _extra_axes(array: StoredArray, port: NodeArg) -> int:
    """How many more axes it has than the input: -1, 0 or 1."""
    subject, wanted = f"the array for {quoted(port.name)} in {array.label}", dtype_of(port)
    if 0 in array.shape:
        raise ValueError(f"{subject} is empty")
    if not (is_float(array.dtype) if is_float(wanted) else array.dtype.kind in "iub"):
        raise ValueError(f"{subject} must have dtype {wanted}, not {array.dtype}")
    if not port.shape or (array.shape and fits(array.shape[1:], port.shape[1:])):
        return 0
    if array.shape and fits(array.shape[1:], port.shape):
        return 1
    if fits((1, *array.shape), port.shape):
        return -1
    raise ValueError(f"{subject} has shape {list(array.shape)}, which holds no samples of shape {port.shape}")


def _converted(array: Array, extra_axes: int, port: NodeArg, label: str) -> Array:
    shaped = array[0] if extra_axes > 0 else array[None] if extra_axes else array
    with np.errstate(all="ignore"):
        result = np.asarray(shaped, dtype_of(port), order="C")
    if not is_float(result.dtype) and not np.array_equal(result, shaped):
        raise ValueError(f"the array for {quoted(port.name)} in {label} has values that do not fit {result.dtype}")
    return result


def _arrays_of(argument: str, spellings: Mapping[str, str]) -> Iterator[tuple[str | None, StoredArray]]:
    """Both a name and a path may hold "=", so the model's names decide where the name ends."""
    name = max((name for name in spellings if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not Path(argument).exists():
        inputs = listed(dict.fromkeys(spellings.values()))
        raise ValueError(f"{quoted(argument)} names neither a file nor an input; the inputs are {inputs}")
    path = Path(argument if name is None else argument[len(name) + 1 :])
    arrays = _contents(path)
    if name is None:
        yield from arrays.items()
    elif keys := [key for key in arrays if len(arrays) == 1 or spellings.get(key or "") == spellings[name]]:
        yield name, arrays[name if name in keys else keys[0]]
    else:
        raise ValueError(f"{quoted(str(path))} has no array {quoted(name)}; it has {listed(arrays)}")


def _contents(path: Path) -> dict[str | None, StoredArray]:
    """The one array of an .npy file has no name."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        return {None: StoredArray(path)}
    if not start.startswith(_ZIP_SIGNATURES):
        raise ValueError(
            f"{quoted(str(path))} is not an .npy or .npz file, an image, or a .txt file of one text a line"
        )
    with _blaming(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return {member.removesuffix(".npy"): StoredArray(path, member) for member in members}


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage surfaces in zipfile, zlib, tokenize and ast, each with its own types.
        raise ValueError(f"{quoted(str(path))} cannot be read: {error}") from None
