"""Turns the sequences inside a graph into tensors, where it is known at load which tensor each reader gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from exact8.graph.model import ModelError, quoted
from exact8.numerics import Array

from .replacement import Replacement
from .tensors import frozen

_LISTS_AS_INPUTS_OPSET = 13
_MAX_TENSORS = 4096


class _Parts(NamedTuple):
    """A tensor that is cut into parts."""

    whole: str
    split: str
    attributes: dict[str, Any]
    tensors: list[str] | None = None
    """None if their number depends on a run."""


class Sequences:
    def __init__(self, constants: Mapping[str, Array]) -> None:
        self._constants = constants
        self._sequences: dict[str, list[str] | _Parts] = {}

    def rewrite(self, new: Replacement) -> bool:
        """Whether the node is one that makes or reads a sequence."""
        if new.node.op == "Identity" and new.node.inputs and new.node.inputs[0] in self._sequences:
            self._sequences[new.output()] = self._sequence(new, *new.inputs(1))
        elif new.node.op in SEQUENCE_OPERATORS:
            if (made := SEQUENCE_OPERATORS[new.node.op](self, new)) is not None:
                self._sequences[new.output()] = made
            new.check_all_taken()
        else:
            return False
        return True

    def check_tensor(self, name: str, reader: object) -> None:
        if name in self._sequences:
            raise ModelError(
                f"{reader} is given the sequence {quoted(name)}, and only the Sequence operators may read one: export"
                " the model with tensors there"
            )

    def _sequence(self, new: Replacement, name: str) -> list[str] | _Parts:
        if name not in self._sequences:
            raise new.refusal(f"{quoted(name)} is not a sequence that a Sequence operator has made")
        return self._sequences[name]

    def _tensors(self, new: Replacement, name: str) -> list[str]:
        sequence = self._sequence(new, name)
        if (tensors := sequence.tensors if isinstance(sequence, _Parts) else sequence) is None:
            raise new.refusal("the length of its sequence must be known at load")
        return list(tensors)

    def _position(self, new: Replacement, name: str, length: int, *, may_be_end: bool = False) -> int:
        value = self._constants.get(name)
        if value is None or value.size != 1 or value.dtype.kind != "i":
            raise new.refusal("its position must be one constant integer")
        if not -length <= (position := int(value.item())) < length + may_be_end:
            raise new.refusal(f"a sequence of length {length} has no position {position}")
        return position

    def _empty(self, new: Replacement) -> list[str]:
        new.take("dtype", int, 1)
        return new.inputs(0)

    def _construct(self, new: Replacement) -> list[str]:
        return new.inputs(max(len(new.node.inputs), 1))

    def _insert(self, new: Replacement) -> list[str]:
        sequence, tensor, position = new.inputs(2, 1)
        if (length := len(tensors := self._tensors(new, sequence))) >= _MAX_TENSORS:
            raise new.refusal(f"its sequence passes the limit of {_MAX_TENSORS} tensors")
        tensors.insert(self._position(new, position, length, may_be_end=True) if position else length, tensor)
        return tensors

    def _erase(self, new: Replacement) -> list[str]:
        sequence, position = new.inputs(1, 1)
        if not (tensors := self._tensors(new, sequence)):
            raise new.refusal("its sequence is empty")
        del tensors[self._position(new, position, len(tensors)) if position else -1]
        return tensors

    def _split(self, new: Replacement) -> _Parts:
        (x, split), axis, keepdims = new.inputs(1, 1), new.take("axis", int, 0), new.take("keepdims", int, 1)
        lengths, cut = self._constants.get(split), _Parts(x, split, {"axis": axis, "keepdims": keepdims})
        if lengths is None or lengths.ndim != 1 or lengths.dtype.kind != "i" or not 0 < lengths.size <= _MAX_TENSORS:
            return cut
        parts = [new.fresh("part") for _ in lengths]
        if new.opset < _LISTS_AS_INPUTS_OPSET:
            new.finish("Split", x, outputs=parts, axis=axis, split=tuple(lengths.tolist()))
        else:
            new.finish("Split", x, new.constant(lengths), outputs=parts, axis=axis)
        return cut._replace(tensors=parts)

    def _at(self, new: Replacement) -> None:
        name, position = new.inputs(2)
        sequence = self._sequence(new, name)
        if isinstance(sequence, _Parts) and not (sequence.tensors and position in self._constants):
            new.finish("exact8.SplitPart", sequence.whole, position, sequence.split, **sequence.attributes)
        else:
            tensors = self._tensors(new, name)
            new.finish("Identity", tensors[self._position(new, position, len(tensors))])

    def _length(self, new: Replacement) -> None:
        (name,) = new.inputs(1)
        if isinstance(sequence := self._sequence(new, name), _Parts) and not sequence.tensors:
            new.finish("exact8.SplitCount", sequence.whole, sequence.split, axis=sequence.attributes["axis"])
        else:
            new.graph.constants[new.output()] = frozen(np.array(len(self._tensors(new, name)), np.int64))

    def _concatenate(self, new: Replacement) -> None:
        tensors, axis = self._tensors(new, *new.inputs(1)), new.take("axis", int)
        if not new.take("new_axis", int, 0):
            new.finish("Concat", *tensors, axis=axis)
        elif new.opset < _LISTS_AS_INPUTS_OPSET:
            new.finish("Concat", *(new.add("Unsqueeze", x, axes=(axis,)) for x in tensors), axis=axis)
        else:
            new.finish("Concat", *(new.add("Unsqueeze", x, new.constant([axis])) for x in tensors), axis=axis)


SEQUENCE_OPERATORS: dict[str, Callable[[Sequences, Replacement], list[str] | _Parts | None]] = {
    "ConcatFromSequence": Sequences._concatenate,
    "SequenceAt": Sequences._at,
    "SequenceConstruct": Sequences._construct,
    "SequenceEmpty": Sequences._empty,
    "SequenceErase": Sequences._erase,
    "SequenceInsert": Sequences._insert,
    "SequenceLength": Sequences._length,
    "SplitToSequence": Sequences._split,
}
"""Each returns the sequence that it makes, if it makes one."""
