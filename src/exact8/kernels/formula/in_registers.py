"""A short output stage, compiled into the loop that makes its sums, so that they never leave the registers.

It applies the operations that `Evaluate` would, to the same operands, so the bits are the same.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I32, I64, Pointer, Value
from exact8.runtime import CACHE_LINE, read

from .elementwise import Evaluate, OutputStage, StageLayout, Stream, Varies
from .places import Place
from .terms import OPERATIONS, PLAIN_OPERATIONS, Instruction

# Each is emitted for every vector of a tile, and a longer stage gains too little to pay for compiling that.
_MAX_OPERATIONS = 16
_NARROWING = ("to_codes", "saturate")
_ON_CODES = (*_NARROWING, "look_up")
_LEAVES = ("load", "table", "accumulator", "row_value")


@dataclass(frozen=True)
class RegisterStage:
    instructions: tuple[Instruction, ...]
    varies: tuple[tuple[bool, bool], ...]
    """For each instruction, whether it changes from row to row, and from column to column."""

    @staticmethod
    def of(stage: OutputStage) -> RegisterStage | None:
        """None unless it is short and plain, and its operands have contiguous, evenly spaced rows."""
        return RegisterStage._of(stage.kernel, stage.has_rows)

    @staticmethod
    @functools.lru_cache
    def _of(kernel: Evaluate, has_rows: tuple[bool, ...] | None) -> RegisterStage | None:
        if not kernel.isa.finishes_in_registers or has_rows is None or Varies.STRIDED in kernel.operands_vary:
            return None
        computed = [operation for operation, _, _ in kernel.instructions if operation not in _LEAVES]
        # Two vectors of codes are too few for the lookup of a narrower instruction set.
        if computed[-1:] == ["look_up"] and kernel.isa.lanes >= 16 and computed[-2:-1] and computed[-2] in _NARROWING:
            computed.pop()
        if computed and computed[-1] in _NARROWING:
            computed.pop()
        if len(computed) > _MAX_OPERATIONS or not PLAIN_OPERATIONS.issuperset(computed):
            return None
        operands, varies = zip(kernel.operands_vary, has_rows, strict=False), list[tuple[bool, bool]]()
        for operation, _, inputs in kernel.instructions:
            if operation in ("load", "table"):
                how, is_full = next(operands)
                by_column = how == Varies.BY_COLUMN
                varies.append((how == Varies.BY_ROW or (by_column and is_full), by_column))
            elif inputs:
                varies.append((any(varies[at][0] for at in inputs), any(varies[at][1] for at in inputs)))
            else:
                varies.append((True, operation == "accumulator"))
        return RegisterStage(kernel.instructions, tuple(varies))

    def offset_addition(self) -> tuple[int, int] | None:
        """The positions of `accumulator + offsets` and of the offsets, if integer sums may as well start from them."""
        instructions = list(enumerate(self.instructions))
        sums = next((at for at, instruction in instructions if instruction == ("accumulator", I32, ())), None)
        match [(at, operation, inputs) for at, (operation, _, inputs) in instructions if sums in inputs]:
            case [(at, "add", (first, offsets))] if first == sums and not self.varies[offsets][0]:
                return at, offsets
        return None


class Cell(NamedTuple):
    """One vector of sums, and its place in the result."""

    row: Value
    vector: int
    sums: Value


_NO_CELL = Cell(jit.constant(I64, 0), 0, jit.constant(I32, 0))


class Finisher:
    """In a kernel, applies a stage to a few vectors of columns. What is the same in every row is computed once."""

    def __init__(
        self, isa: Isa, stage: RegisterStage, layout: Pointer, buffers: Pointer, row_values: Pointer | None = None
    ) -> None:
        """Row 0 of the result has the first of the row values."""
        self._isa, self._stage, self._row_values, self._addition = isa, stage, row_values, stage.offset_addition()
        jit.align_spills()
        streams = read(StageLayout, layout, buffers).operands
        loads = [at for at, (operation, _, _) in enumerate(stage.instructions) if operation in ("load", "table")]
        *operands, self._result = (read(Stream, streams, buffers, index) for index in range(len(loads) + 1))
        self._operands = dict(zip(loads, operands, strict=True))
        self._scalars: dict[tuple[int, int], Value] = {}
        for at, (varies, (operation, _, _)) in enumerate(zip(stage.varies, stage.instructions, strict=True)):
            if not any(varies) and operation != "table":
                self._value(at, _NO_CELL, self._scalars)

    def move_to(self, column: Value, vectors: int, columns: Value | None = None) -> None:
        """If `columns` is given, only so many exist, and they end in the last vector."""
        self._column, self._vectors, self._columns, self._known = column, vectors, columns, dict(self._scalars)
        for at, varies in enumerate(self._stage.varies):
            for vector in range(vectors if varies == (False, True) else 0):
                self._value(at, _NO_CELL._replace(vector=vector), self._known)

    def start(self, vector: int) -> Value | None:
        """What the sums must start from, if not from zero."""
        if self._addition is None:
            return None
        offsets = self._addition[1]
        return self._known[offsets, vector * self._stage.varies[offsets][1]].splat(self._isa.lanes)

    @property
    def wide_streams(self) -> list[Any]:
        """The result and the operands of its size, if they have 32 bits. Those come from far memory too slowly."""
        streams = {at: stream for at, stream in self._operands.items() if all(self._stage.varies[at])}
        streams[-1] = self._result
        return [stream for at, stream in streams.items() if self._stage.instructions[at][1].size == I32.size]

    def prefetch_row(self, row: Value) -> None:
        for stream in self.wide_streams:
            for vector in range(0, self._vectors, max(CACHE_LINE // (self._isa.lanes * I32.size), 1)):
                self._place(stream, _NO_CELL._replace(row=row, vector=vector), I32.size).address.prefetch()

    def finish_row(self, row: Value, sums: Sequence[Value]) -> None:
        lanes, last = self._isa.lanes, self._stage.instructions[-1]
        cells = [Cell(row, vector, each) for vector, each in enumerate(sums)]
        if last[0] not in _ON_CODES:
            for cell in cells:
                result = self._value(len(self._stage.instructions) - 1, cell, dict(self._known))
                self._place(self._result, cell, last[1].size).store(result.splat(lanes))
            return
        codes = self._codes(cells + cells[-1:] * (len(cells) == 3))
        place = self._place(self._result, cells[0], 1)._replace(mask=None)
        if self._columns is None and len(cells) != 3:
            place.store(codes)
        else:
            columns = jit.constant(I32, len(cells) * lanes) if self._columns is None else self._columns
            place._replace(mask=jit.first_lanes(columns, codes.type.lanes)).store(codes)

    def finish_apart(self, cells: Sequence[Cell]) -> None:
        """For 1, 2 or 4 whole vectors in any rows. They are stored in order."""
        last = len(self._stage.instructions) - 1
        operation, type, _ = self._stage.instructions[last]
        if operation in _ON_CODES:
            results = self._codes(cells).split(self._isa.lanes)
        else:
            results = [self._value(last, cell, dict(self._known)).splat(self._isa.lanes) for cell in cells]
        for cell, result in zip(cells, results, strict=True):
            self._place(self._result, cell, type.size).store(result)

    def _codes(self, cells: Sequence[Cell], at: int = -1) -> Value:
        """Narrowing is cheapest for several vectors at once."""
        (operation, type, inputs), lanes = self._stage.instructions[at], self._isa.lanes
        if operation == "look_up":
            return self._isa.look_up(self._operands[inputs[1]].data, self._codes(cells, inputs[0]))
        known = [dict(self._known) for _ in cells]
        arguments = [
            jit.concatenate([self._value(source, *each).splat(lanes) for each in zip(cells, known, strict=True)])
            for source in inputs
        ]
        return OPERATIONS[operation](self._isa, type, *arguments)

    def _value(self, at: int, cell: Cell, known: dict[tuple[int, int], Value]) -> Value:
        (operation, type, inputs), by_column = self._stage.instructions[at], self._stage.varies[at][1]
        key, lanes = (at, cell.vector * by_column), self._isa.lanes if by_column else 1
        if key in known:
            return known[key]
        if operation == "accumulator" or (self._addition and at == self._addition[0]):
            value = cell.sums
        elif operation == "row_value":
            assert self._row_values
            value = self._row_values.view(type)[cell.row]
        elif operation == "load":
            value = self._place(self._operands[at], cell, type.size, *self._stage.varies[at]).load(type, lanes)
        else:
            sources = [self._value(source, cell, known).splat(lanes) for source in inputs]
            value = OPERATIONS[operation](self._isa, type, *sources)
        known[key] = value
        return value

    def _place(self, stream: Any, cell: Cell, size: int, by_row: bool = True, by_column: bool = True) -> Place:
        address: Pointer = stream.data + (cell.row * stream.row_stride if by_row else 0)
        if not by_column:
            return Place(address)
        lanes, first = self._isa.lanes, cell.vector * self._isa.lanes
        is_partial = self._columns is not None and cell.vector == self._vectors - 1
        mask = jit.first_lanes(self._columns - first, lanes) if self._columns is not None and is_partial else None
        return Place(address + self._column * size + first * size, mask=mask)
