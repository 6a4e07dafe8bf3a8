"""int8 codes that are stored 128 higher, as uint8, so that an unsigned multiply instruction can read them in place."""

from __future__ import annotations

from exact8.graph.tracing.quantized import Structured
from exact8.graph.tracing.tensor import INT8, INT32, UINT8, Tensor, apply
from exact8.graph.tracing.trace import Trace
from exact8.kernels.matmul.multipliers import multiplier_for_any_weights
from exact8.numerics import DType, Shape

LIFT = 128


class Lifted(Structured):
    def __init__(self, unsigned: Tensor) -> None:
        super().__init__(INT8, unsigned.shape)
        self.unsigned = unsigned

    def _lower(self) -> Tensor:
        if self.unsigned.is_pending:  # An output stage stays in registers only if it narrows last.
            return apply("saturate", self.unsigned.to(INT32) - LIFT, dtype=INT8)
        return self.unsigned.to(INT8) + -LIFT

    def reshape(self, shape: Shape) -> Tensor:
        return Lifted(self.unsigned.reshape(shape))

    def settle(self) -> None:
        self.unsigned.settle()
        if self._plain is not None and self._plain.is_pending:
            self._plain = None


def lifted(codes: Tensor) -> Lifted:
    return codes if isinstance(codes, Lifted) else Lifted(codes.to(UINT8) + LIFT)


def is_worth_lifting(dtype: DType) -> bool:
    return dtype == INT8 and multiplier_for_any_weights(Trace.current().isa, INT8).activation_shift(INT8) == LIFT
