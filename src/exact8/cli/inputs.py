"""Loads a model's inputs from the files that are named on the command line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from exact8.graph.model import quoted
from exact8.numerics import Array
from exact8.onnx.feeds import listed
from exact8.session import InferenceSession

_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def load_inputs(session: InferenceSession, arguments: Sequence[str] | None) -> dict[str, Array]:
    """Arrays without a name go, in order, to the inputs that nothing else names. The session checks the result."""
    names = [port.name for port in session.get_inputs()]
    known = names + [port.name for port in session.get_overridable_initializers()]
    spellings = spellings_of(known)
    feeds: dict[str, Array] = {}
    unnamed: list[Array] = []
    for argument in arguments or ():
        for spelling, array in _arrays_of(argument, known):
            if spelling is None:
                unnamed.append(array)
            elif (name := spellings.get(spelling, spelling)) in feeds:
                raise ValueError(f"input {quoted(name)} is given twice")
            else:
                feeds[name] = array
    free = [name for name in names if name not in feeds]
    if len(unnamed) > len(free):
        raise ValueError(f"there are more arrays than inputs; the model's inputs are {listed(names)}")
    return feeds | dict(zip(free, unnamed, strict=False))


def spellings_of(names: Sequence[str]) -> dict[str, str]:
    """From what a user may call an input to its name. In TensorFlow, "x:0" means "x"."""
    return {f"{name}:0": name for name in names} | {name: name for name in names}


def _arrays_of(argument: str, names: Sequence[str]) -> Iterator[tuple[str | None, Array]]:
    """Both a name and a path may hold "=", so the model's names decide where the name ends."""
    name = max((name for name in spellings_of(names) if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not Path(argument).exists():
        raise ValueError(f"{quoted(argument)} names neither a file nor an input; the inputs are {listed(names)}")
    path = Path(argument if name is None else argument[len(name) + 1 :])
    arrays = _read(path)
    if name is None:
        yield from arrays.items()
    elif name in arrays or len(arrays) == 1:
        yield name, arrays[name] if name in arrays else next(iter(arrays.values()))
    else:
        raise ValueError(f"{quoted(str(path))} has no array {quoted(name)}; it has {listed(arrays)}")


def _read(path: Path) -> dict[str | None, Array]:
    """The one array of an .npy file has no name. Nothing is ever unpickled."""
    label = quoted(str(path))
    with path.open("rb") as file:
        if not file.peek().startswith(_SIGNATURES):
            raise ValueError(f"{label} is not an .npy or .npz file")
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {None: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # Damage surfaces in zipfile, zlib, tokenize and ast, each with its own types.
            raise ValueError(f"{label} cannot be read: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{label} holds something other than arrays")
    return arrays
