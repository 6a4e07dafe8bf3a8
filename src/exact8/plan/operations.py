"""The intermediate form: what a run computes, as plain data over sizes that may be open.

An operation reads and writes `View`s. A buffer is written in full before anything reads it, and never again. Only a
`Recurrence` reads what it is writing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8.kernels.blocks.layout import BlockPanels
from exact8.kernels.conv.convolution import ConvolutionWeights
from exact8.kernels.conv.window import Window
from exact8.kernels.formula.terms import Term, in_order
from exact8.kernels.matmul.cached_attention import CachedHeads
from exact8.kernels.matmul.multipliers import PackedWeights
from exact8.kernels.matmul.operands import RightOperand
from exact8.kernels.moves.gather import Fault
from exact8.kernels.rows.along_axis import AxisKernel
from exact8.kernels.rows.normalization import RowKernel
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.rows.symmetric import QuantizeRows
from exact8.kernels.view import View
from exact8.numerics import Shape
from exact8.runtime import Ref


class Stage(NamedTuple):
    """A formula, and where its results go. After another kernel, `out` has that kernel's axes in its order."""

    formula: Term
    out: View


def loaded_by(formula: Term) -> list[Ref]:
    return [term.view.ref for term in in_order(formula) if term.view is not None]


@dataclass(eq=False, kw_only=True)
class PlanOperation:
    origin: Any = None
    """The last of the model's nodes that it computes."""
    why_float: str = ""
    remarks: tuple[str, ...] = ()
    """What `explain` should add, such as why a fusion rule did not match."""

    def reads(self) -> list[Ref]:
        raise NotImplementedError

    def writes(self) -> list[Ref]:
        raise NotImplementedError

    def origins(self) -> tuple[Any, ...]:
        """The last node of each of its results."""
        return (self.origin,)


@dataclass(eq=False, kw_only=True)
class Staged(PlanOperation):
    """An operation whose results pass through a formula. The tracer gives it that when the result is stored."""

    stage: Stage = None  # type: ignore[assignment]

    def operands(self) -> list[Ref]:
        return []

    def reads(self) -> list[Ref]:
        return self.operands() + loaded_by(self.stage.formula)

    def writes(self) -> list[Ref]:
        return [self.stage.out.ref]


@dataclass(eq=False)
class Joined(PlanOperation):
    """Neighbouring operations that run as one step. All of their results are stored."""

    members: tuple[PlanOperation, ...]

    def __post_init__(self) -> None:
        self.origin, self.why_float = self.members[-1].origin, self.members[-1].why_float
        self.remarks = tuple([remark for member in self.members for remark in member.remarks])

    def reads(self) -> list[Ref]:
        return [ref for member in self.members for ref in member.reads()]

    def writes(self) -> list[Ref]:
        return [ref for member in self.members for ref in member.writes()]

    def origins(self) -> tuple[Any, ...]:
        return tuple([member.origin for member in self.members])


@dataclass(eq=False)
class Elementwise(Staged):
    """Only a stage. Its result may be empty."""


@dataclass(eq=False)
class MatrixProduct(Staged):
    left: View
    """Its rows are contiguous. Against one matrix, they are evenly spaced too."""
    right: RightOperand
    right_batch: Shape

    def operands(self) -> list[Ref]:
        return [self.left.ref, self.right.weights.panels]


@dataclass(eq=False)
class SiblingProducts(Joined):
    """Products of one left operand, such as queries, keys and values, none of which reads another's result."""

    members: tuple[MatrixProduct, ...]


@dataclass(eq=False)
class FusedAttention(Staged):
    """`probabilities(softmax(scores(queries @ keys))) @ values`."""

    batch: Shape
    """To which the three broadcast. It has as many matrices as the result, whose heads it may cut into groups."""
    queries: View
    keys: View
    values: View
    scores: Term
    probabilities: Term
    key_factor: Ref | None = None
    """A float32 by which the keys are multiplied first."""

    def operands(self) -> list[Ref]:
        factors = [self.queries.ref, self.keys.ref, self.values.ref, *filter(None, [self.key_factor])]
        return factors + loaded_by(self.scores) + loaded_by(self.probabilities)


@dataclass(eq=False)
class CacheExtension(PlanOperation):
    """Stands for a context's past followed by new keys or values. A `CachedAttention` must take its place."""

    heads: CachedHeads
    whole: View
    window: int | None

    def reads(self) -> list[Ref]:
        return [self.heads.new.ref]

    def writes(self) -> list[Ref]:
        return [self.whole.ref]


@dataclass(eq=False)
class CachedAttention(Staged):
    """Appends keys and values to the cache. Then it is a `FusedAttention` in which no token sees a later one."""

    queries: View
    """[batch, head, token, feature]."""
    keys: CachedHeads
    values: CachedHeads
    columns: int
    window: int | None
    scores: Term
    probabilities: Term
    key_factor: Ref | None

    def operands(self) -> list[Ref]:
        views = [self.queries, self.keys.new, self.values.new, self.keys.slot.spans, self.keys.slot.pages]
        factors = [*(view.ref for view in views), *filter(None, [self.key_factor])]
        return factors + loaded_by(self.scores) + loaded_by(self.probabilities)


@dataclass(eq=False)
class Windowed(Staged):
    images: View
    """NHWC, with contiguous channels."""
    window: Window
    padding: Ref
    """The element that stands outside the images."""

    def operands(self) -> list[Ref]:
        return [self.images.ref, self.padding]


@dataclass(eq=False)
class Convolution(Windowed):
    filters: ConvolutionWeights | RightOperand
    """The second is one matrix a group, for float32 and for filters that a run computes."""

    def operands(self) -> list[Ref]:
        return super().operands() + ([self.filters.weights.panels] if isinstance(self.filters, RightOperand) else [])


@dataclass(eq=False)
class FloatDepthwiseConvolution(Windowed):
    taps: Ref
    """[taps][channels]."""

    def operands(self) -> list[Ref]:
        return [*super().operands(), self.taps]


@dataclass(eq=False)
class Pooling(Windowed):
    reduction: Reduction


@dataclass(eq=False)
class Banded(Staged):
    """A chain in which each reads the result of the one before. Only the last is stored whole, by this `stage`."""

    members: tuple[Windowed, ...]

    def operands(self) -> list[Ref]:
        passed = {member.stage.out.ref.buffer for member in self.members[:-1]}
        reads = [ref for member in self.members[:-1] for ref in member.reads()] + self.members[-1].operands()
        return [ref for ref in reads if ref.buffer not in passed]


@dataclass(eq=False)
class RowNormalization(Staged):
    """Softmax or layer normalisation along the last axis of dense values."""

    kernel: RowKernel
    values: View
    epsilon: float

    def operands(self) -> list[Ref]:
        return [self.values.ref]


@dataclass(eq=False)
class WeightPacking(PlanOperation):
    """Of a stack of matrices that a run computes."""

    source: View
    packed: PackedWeights
    sums: Ref

    def reads(self) -> list[Ref]:
        return [self.source.ref]

    def writes(self) -> list[Ref]:
        return [self.packed.panels, self.sums]


@dataclass(eq=False)
class AlongAxis(PlanOperation):
    """Along the middle axis of dense values [outer, length, inner], to a dense result of the same rank."""

    kernel: AxisKernel
    values: View
    out: View

    def reads(self) -> list[Ref]:
        return [self.values.ref]

    def writes(self) -> list[Ref]:
        return [self.out.ref]


@dataclass(eq=False)
class Gathering(PlanOperation):
    """Along the middle axis of dense values [outer, length, inner], by dense int64 indices."""

    values: View
    indices: View
    out: Ref
    fault: Fault
    is_check: bool = False
    """Whether it runs only for its fault."""

    def reads(self) -> list[Ref]:
        return [self.values.ref, self.indices.ref]

    def writes(self) -> list[Ref]:
        return [self.out, self.fault.status]


@dataclass(eq=False)
class BlockLookUp(PlanOperation):
    """Dense float32 rows of a block-quantized table, by dense int64 indices."""

    panels: BlockPanels
    indices: View
    out: Ref
    fault: Fault

    def reads(self) -> list[Ref]:
        return [self.indices.ref]

    def writes(self) -> list[Ref]:
        return [self.out, self.fault.status]


@dataclass(eq=False)
class Scattering(PlanOperation):
    """Overwrites slices of a dense tensor that nothing has read yet, at dense int64 coordinates [points, axes]."""

    out: View
    coordinates: View
    updates: Ref
    fault: Fault

    def reads(self) -> list[Ref]:
        return [self.coordinates.ref, self.updates]

    def writes(self) -> list[Ref]:
        return [self.out.ref, self.fault.status]


@dataclass(eq=False)
class RangeQuantization(PlanOperation):
    """Dense values to codes, with the one scale and zero point that their range gives."""

    values: View
    ranges: Ref
    results: tuple[Ref, Ref, Ref]
    tracked: Ref | None = None
    """Where what made the values has left their range, if it has."""

    def reads(self) -> list[Ref]:
        return [self.values.ref]

    def writes(self) -> list[Ref]:
        return [self.ranges, *self.results]


@dataclass(eq=False)
class RowQuantization(PlanOperation):
    """Dense values to codes, with a scale for each row."""

    values: View
    codes: Ref
    scales: View
    scheme: type[QuantizeRows] = QuantizeRows

    def reads(self) -> list[Ref]:
        return [self.values.ref]

    def writes(self) -> list[Ref]:
        return [self.codes, self.scales.ref]


@dataclass(eq=False)
class QuantizedNormalization(Joined):
    """Each row is quantized as soon as it is stored."""

    members: tuple[RowNormalization, RowQuantization]


@dataclass(eq=False)
class Recurrence(PlanOperation):
    """Runs its body for one position of the first axis after another, so a round may read what earlier ones wrote.

    Every result of the body is dense, and has the rounds as its first axis.
    """

    rounds: int
    body: list[PlanOperation]

    def reads(self) -> list[Ref]:
        return [ref for operation in self.body for ref in operation.reads()]

    def writes(self) -> list[Ref]:
        return [ref for operation in self.body for ref in operation.writes()]


@dataclass(eq=False)
class Placement(PlanOperation):
    """Puts a temporary in the memory of an argument. It takes no step."""

    temporary: Ref
    argument: Ref

    def reads(self) -> list[Ref]:
        return [self.temporary]

    def writes(self) -> list[Ref]:
        return [self.argument]
