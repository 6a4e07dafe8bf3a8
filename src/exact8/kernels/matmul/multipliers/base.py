"""What a way to multiply owns, and what the loop nest tells it."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I32, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Array, DType, Shape, round_up
from exact8.runtime import Ref, Step
from exact8.sizes import is_open

from ...conv.patches import Patches
from ...formula.elementwise import OutputStage
from ...view import View

ROW_MULTIPLE = 8


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A stack of K x N matrices. Unsigned dense weights count as 128 less."""

    multiplier: Multiplier
    matrices: int
    depth: int
    columns: int
    panels: Ref
    sums: Array
    """[2][matrix][N], int32: each column's sum, and the sum of its negative weights if the multiplier needs that.

    Empty for float sums, and for weights that are packed during a run."""
    tables: Mapping[type, Any] = field(default_factory=dict)
    """What else the multiplier keeps for these weights, by its type. Nothing else reads it."""

    def __str__(self) -> str:
        return self.multiplier.describe(self)

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.multiplier.dot.depth)

    @property
    def nbytes(self) -> int:
        panels = self.multiplier.panel_bytes((self.matrices, self.depth, self.columns))
        return panels + self.sums.nbytes + self.multiplier.table_bytes(self)


class CostEstimate(NamedTuple):
    """As `Dot.cost`, but with all that a run of this many rows pays. The least is best. Exactness never rests on it."""

    typical: float
    worst: float
    """For the activations that suit it least."""
    rows: int


class RowBlocking(NamedTuple):
    element_bytes: int
    """What must stay in cache for each element of a block of rows."""
    multiple: int = ROW_MULTIPLE
    """What its height is best a multiple of."""
    most: int = 128


class RowSupply(NamedTuple):
    """How a step's rows reach its multiplier. The sizes may be open."""

    block_rows: int
    padded_depth: int
    dtype: DType
    input_pitch: int | None
    """The distance between the input's own rows, if they need no gathering and no padding."""
    needs_sums: bool
    patches: Patches | None = None
    """If the nest would copy them only because they are not whole rows, a multiplier may read them where they lie."""
    is_one_row: bool = False
    """Whether no run can have more, so that a kernel for just one causes no compilation later."""


class MultiplierPlan(NamedTuple):
    record: tuple[Any, ...]
    """Its part of the step's record."""
    scratch_end: int
    finished_columns: int = 0
    """The leading columns of each matrix to which it applies the output stage itself."""


class RowBlock(NamedTuple):
    """In a kernel, the rows of one task."""

    buffers: Pointer
    scratch: Pointer
    input: Pointer
    first: Value
    number: Value
    depth: Value
    padded_depth: Value
    codes: Pointer
    """The rows as `Multiplier.activations`, `pitch` bytes apart. If `needs_copy`, only after `copy()`."""
    pitch: Value
    needs_copy: Value
    copy: Callable[[], None]
    sums: Pointer
    """Each row's, if they are needed."""
    in_result: Value
    """`first`, counted in the whole result."""


class ColumnBlock(NamedTuple):
    """In a kernel, up to `Multiplier.block_channels` columns of one matrix."""

    matrix: Value
    matrix_blocks: Value
    first: Value
    number: Value
    in_stack: Value
    """`first`, counted through all the matrices, each of `padded_columns`."""
    panels: Pointer
    in_result: Value


class Multiplier(ABC):
    """One way to multiply: its packing, its row preparation, its scratch and its loop.

    Subclasses are frozen dataclasses. They are part of a kernel's identity, so they hold no weights.
    """

    isa: Isa
    dot: Dot
    """Its register tile, from which the defaults here follow."""
    reads_segments = False
    """Whether it takes up `RowSupply.patches`."""

    @functools.cached_property
    def activations(self) -> Type:
        """What it takes rows as."""
        return self.dot.activations

    @property
    def sums(self) -> Type:
        """What it gives the output stage."""
        return self.dot.sums

    @functools.cached_property
    def block_channels(self) -> int:
        """The width of a tile of sums: the channels between two calls of the output stage."""
        return max(self.dot.channels, 4 * self.dot.lanes)

    @property
    def peak_dot(self) -> Dot:
        """The instruction whose rate it can at best approach."""
        return self.dot

    @property
    def typical_cost(self) -> float:
        """As `Dot.cost`, for many rows of a trained model."""
        return self.dot.cost

    def describe(self, weights: PackedWeights) -> str:
        return str(self.dot)

    # Its panels.

    def last_dot(self, columns: int) -> Dot:
        """For the last panel of a matrix."""
        return self.dot

    def padded_columns(self, columns: int) -> int:
        if is_open(columns) or not (rest := columns % self.dot.channels):
            return round_up(columns, self.dot.channels)
        return columns - rest + self.last_dot(columns).channels

    def panel_bytes(self, shape: Shape) -> int:
        (matrices, depth, columns), dot = shape, self.dot
        return matrices * round_up(depth, dot.depth) * self.padded_columns(columns) * dot.weights.size

    def table_bytes(self, weights: PackedWeights) -> int:
        return 0

    # What its sums mean.

    def activation_shift(self, dtype: DType) -> int:
        """What is added to activation codes before they are multiplied."""
        return 0 if dtype.kind == "f" else self.activations.limits[0] - Type.of(dtype).limits[0]

    def offsets(self, dtype: DType, column_sums: Any, negative_sums: Any) -> Any:
        """What must be added to its sums to give those of the activations' own codes. For arrays or terms."""
        offsets = column_sums * -self.activation_shift(dtype)
        return offsets - negative_sums if self.dot.adds_negative_weights else offsets

    # Planning a step.

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        return RowBlocking(self.activations.size)

    @abstractmethod
    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        """It may take on `output`, or leave that to the nest. Scratch starts and ends on a cache line."""

    # Emitting the kernel.

    @abstractmethod
    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        """Load what `plan` wrote."""

    def panels_at(self, panels: Pointer, in_stack: Value, padded_depth: Value) -> Pointer:
        """For `ColumnBlock.panels`."""
        return panels.view(self.dot.weights) + in_stack * padded_depth

    @abstractmethod
    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        """Runs once for a block of rows, before any of its columns."""

    def sum_rows(self, rows: RowBlock, is_wanted: Value) -> None:
        """Each prepared row's sum, which weights with a zero point need."""
        if self.sums != I32:
            return
        with when(is_wanted):
            for row in loop(0, rows.number):
                totals = {lanes: Var(jit.constant(I32.x(lanes), 0)) for lanes in (2 * self.isa.lanes, 1)}
                for k, lanes in strips(0, rows.depth, list(totals)):
                    totals[lanes] += (rows.codes + (row * rows.pitch + k)).view(self.activations).load(lanes).to(I32)
                vector, scalar = totals.values()
                rows.sums[row] = jit.fold(vector.get(), operator.add) + scalar

    @abstractmethod
    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        """Set `sums` [rows][block_channels]. It has room for whole vectors of rows, and for `ROW_MULTIPLE` more."""


class DenseMultiplier(Multiplier):
    """One whose weights are a plain array of int8, uint8 or float32."""

    @abstractmethod
    def estimate(self, sample: Array, columns: int, rows: int) -> CostEstimate:
        """For matrices of this many columns, of which `sample` [some, K] has a few."""

    @abstractmethod
    def pack(self, weights: Array, estimate: CostEstimate | None) -> PackedWeights | None:
        """For [matrices, K, N], or None if it cannot take them. With no estimate, it looks for no gain in them."""

    @abstractmethod
    def pack_step(self, weights: View, panels: Ref, sums: Ref, threads: int) -> Step:
        """Fills the panels, and the sums of `PackedWeights` for `padded_columns`. It makes no tables."""
