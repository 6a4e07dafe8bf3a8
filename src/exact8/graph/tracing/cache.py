"""Keys and values that are in a context's cache, and so in no tensor."""

from __future__ import annotations

from collections.abc import Sequence

from exact8.kernels.matmul.cached_attention import CachedHeads, CacheSlot
from exact8.kernels.view import View
from exact8.numerics import Shape
from exact8.plan.operations import CacheExtension
from exact8.sizes import same

from .tensor import FLOAT32, Tensor, require
from .trace import Trace


class CachedPast(Tensor):
    """[batch, head, position, feature]. It has a shape, and can be extended for attention to read."""

    def __init__(self, shape: Shape, slot: CacheSlot, positions: Tensor) -> None:
        super().__init__(FLOAT32, shape)
        self._slot, self.positions = slot, positions
        """Of the run's tokens, [batch, token]."""

    def extended(self, new: Tensor, window: int | None = None) -> Tensor:
        """With a `window`, the scores' own mask must hide all but so many of the latest positions."""
        require(FLOAT32, new)
        batch, heads, length, depth = self.shape
        if new.shape != (batch, heads, self.positions.shape[1], depth):
            raise ValueError(f"a past of shape {self.shape} does not fit heads of shape {new.shape}")
        trace, view = Trace.current(), new.plain().stored()
        whole = trace.allocate(FLOAT32, (batch, heads, length + new.shape[2], depth))
        view = view if same(view.strides[3], FLOAT32.itemsize) else new.plain().dense()
        trace.add(CacheExtension(CachedHeads(view, self._slot), whole, window))
        return Tensor.of(whole)

    def stored(self, order: Sequence[int] | None = None) -> View:
        raise TypeError("it reads past keys or values, and only attention may")
