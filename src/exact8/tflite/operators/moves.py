"""Operators on shapes, and those that only move elements. Codes keep their values unless a function says otherwise."""

from __future__ import annotations

import itertools
import math

import numpy as np

from exact8.graph.operators import elementwise, indexing, padding, selection
from exact8.graph.operators import shape as shapes
from exact8.graph.registry import Sizes
from exact8.graph.tracing import movement
from exact8.graph.tracing.checks import ensure
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, INT64, UINT8, Tensor, apply, normalize_axis
from exact8.graph.tracing.windows import with_channels_last
from exact8.numerics import Array

from ..integers import half_away
from ..model import CODES, Declaration, Operation
from .hybrid import signed_weights
from .stages import every_code, mapped
from .table import ANY, FLOAT, INDICES, NUMBERS, builtin

_FAR = 2**62


def single(name: str, value: Array) -> int:
    if value.size != 1 or value.dtype.kind != "i":
        raise ValueError(f"its {name} must be one integer, not {value.dtype} of shape {value.shape}")
    return int(value.item())


def _integers(name: str, values: Sizes, *shape: int) -> Sizes:
    """Open sizes stay as they are."""
    if values.dtype.kind not in "iO" or (shape and values.shape != shape):
        wanted = f"integers of shape {shape}" if shape else "integers"
        raise ValueError(f"its {name} must be {wanted}, not {values.dtype} of shape {values.shape}")
    return values if values.dtype.kind == "O" else values.astype(INT64)


@builtin("RESHAPE", types=ANY)
def reshape(x: Tensor, shape: Sizes | None = None, *, operation: Operation) -> Tensor:
    if shape is None or shape.ndim != 1:
        stated = operation.option("new_shape", ())
        shape = np.array(() if stated == (0,) else stated, INT64)
    return shapes.reshape(x, _integers("shape", shape), allowzero=1)


@builtin("SQUEEZE", types=ANY)
def squeeze(x: Tensor, *, operation: Operation) -> Tensor:
    return shapes.squeeze(x, np.array(axes, INT64) if (axes := operation.option("squeeze_dims", ())) else None)


@builtin("EXPAND_DIMS", types=ANY)
def expand_dims(x: Tensor, axis: Array, *, operation: Operation) -> Tensor:
    return shapes.unsqueeze(x, np.array([single("axis", axis)]))


@builtin("SHAPE", types=ANY, reads_shape_only=True)
def shape_of(x: Tensor, *, operation: Operation) -> Tensor:
    return shapes.shape_of(x).to(INT32 if operation.output.dtype == INT32 else INT64)


@builtin("RANK", types=ANY, reads_shape_only=True)
def rank_of(x: Tensor, *, operation: Operation) -> Tensor:
    return Tensor.constant(x.rank, INT32)


@builtin("ZEROS_LIKE", types=(*FLOAT, *INDICES), reads_shape_only=True)
def zeros_like(x: Tensor, *, operation: Operation) -> Tensor:
    return Tensor.constant(0, x.dtype).broadcast_to(x.shape)


@builtin("FILL", types=ANY, position=1)
def fill(shape: Sizes, value: Tensor, *, operation: Operation) -> Tensor:
    return shapes.expand(value.reshape(()), _integers("shape", shape))


@builtin("BROADCAST_TO", types=ANY)
def broadcast_to(x: Tensor, shape: Sizes, *, operation: Operation) -> Tensor:
    return shapes.expand(x, _integers("shape", shape))


@builtin("RANGE", types=(*FLOAT, *INDICES))
def range_(start: Array, limit: Array, delta: Array, *, operation: Operation) -> Tensor:
    return shapes.range_(start, limit, delta)


@builtin("TILE", types=ANY)
def tile(x: Tensor, repeats: Sizes, *, operation: Operation) -> Tensor:
    return indexing.tile(x, _integers("multiples", repeats, x.rank))


@builtin("TRANSPOSE", types=ANY)
def transpose(x: Tensor, order: Array, *, operation: Operation) -> Tensor:
    return shapes.transpose(
        x, perm=[normalize_axis(axis, x.rank) for axis in _integers("order", order, x.rank).tolist()]
    )


@builtin("REVERSE_V2", types=ANY)
def reverse(x: Tensor, axes: Array, *, operation: Operation) -> Tensor:
    for axis in {normalize_axis(each, x.rank) for each in _integers("axes", axes).ravel().tolist()}:
        x = x.along(axis, slice(None, None, -1))
    return x


@builtin("CONCATENATION", types=ANY)
def concatenate(first: Tensor, *others: Tensor, operation: Operation) -> Tensor:
    parts = [_as_output(x, operation.input(at), operation.output) for at, x in enumerate((first, *others))]
    return movement.concatenate(parts, normalize_axis(operation.option("axis"), first.rank))


def _as_output(x: Tensor, source: Declaration, output: Declaration) -> Tensor:
    """uint8 may have other scales than the result."""
    if (
        x.dtype != UINT8
        or not output.scales.size
        or (source.scale, source.zero_point) == (output.scale, output.zero_point)
    ):
        return x
    ratio = source.scale * (1 / output.scale)
    codes = half_away(every_code(source).astype(FLOAT32) * ratio + np.float32(-source.zero_point) * ratio)
    return mapped(x, np.clip(codes + output.zero_point, 0, 255).astype(UINT8))


@builtin("PACK", types=ANY)
def pack(first: Tensor, *others: Tensor, operation: Operation) -> Tensor:
    axis = normalize_axis(operation.option("axis"), first.rank + 1)
    return movement.concatenate([shapes.unsqueeze(x, np.array([axis])) for x in (first, *others)], axis)


@builtin("UNPACK", types=ANY)
def unpack(x: Tensor, *, operation: Operation) -> list[Tensor]:
    axis, count = normalize_axis(operation.option("axis"), x.rank), len(operation.results)
    if x.shape[axis] != count:
        raise ValueError(f"an axis of length {x.shape[axis]} does not give {count} tensors")
    return [movement.gather(x, Tensor.constant(at, INT64), axis) for at in range(count)]


@builtin("SPLIT", types=ANY, position=1)
def split(axis: Array, x: Tensor, *, operation: Operation) -> list[Tensor]:
    along, count = normalize_axis(single("axis", axis), x.rank), len(operation.results)
    if x.shape[along] % count:
        raise ValueError(f"an axis of length {x.shape[along]} has no {count} equal parts")
    return shapes.split(x, axis=along, outputs=count)


@builtin("SPLIT_V", types=ANY)
def split_unevenly(x: Tensor, sizes: Array, axis: Array, *, operation: Operation) -> list[Tensor]:
    along, sizes = normalize_axis(single("axis", axis), x.rank), _integers("sizes", sizes, len(operation.results))
    sizes = np.where(sizes == -1, int(x.shape[along]) - sizes.sum() - 1, sizes)
    return shapes.split(x, sizes, axis=along, outputs=len(sizes))


@builtin("SLICE", types=ANY)
def slice_(x: Tensor, begin: Sizes, size: Sizes, *, operation: Operation) -> Tensor:
    parts = []
    for start, count, length in zip(
        *(_integers(*each, x.rank).tolist() for each in (("begin", begin), ("size", size))), x.shape, strict=True
    ):
        parts.append(slice(start, end := length if count == -1 else start + count))
        if not 0 <= start <= end <= length:
            raise ValueError(f"an axis of length {length} has no {count} elements from {start} on")
    return x[parts]


@builtin("STRIDED_SLICE", types=ANY)
def strided_slice(x: Tensor, begin: Sizes, end: Sizes, strides: Array, *, operation: Operation) -> Tensor:
    """As NumPy's basic indexing, whose kinds of index the masks choose."""

    def is_set(mask: str, at: int) -> bool:
        return bool(operation.option(f"{mask}_mask") >> at & 1)

    entries = list(
        zip(
            *(
                _integers(*each, strides.size).tolist()
                for each in (("begin", begin), ("end", end), ("strides", strides))
            ),
            strict=True,
        )
    )
    later = sum(not is_set("new_axis", at) and not is_set("ellipsis", at) for at in range(len(entries)))
    axis = 0
    for at, (start, stop, step) in enumerate(entries):
        if is_set("ellipsis", at):
            axis = max(axis, x.rank - later)
        elif is_set("new_axis", at):
            x, axis = shapes.unsqueeze(x, np.array([axis])), axis + 1
        elif is_set("shrink_axis", at):
            index = Tensor.constant(0 if is_set("begin", at) else start, INT64)
            x, later = movement.gather(x, index, normalize_axis(axis, x.rank)), later - 1
        else:
            stop = start + stop if operation.option("offset") else stop
            first, last = (-_FAR, _FAR) if step > 0 else (_FAR, -_FAR)
            bounds = first if is_set("begin", at) else start, last if is_set("end", at) else stop
            starts, ends = (np.array([each], INT64 if isinstance(each, int) else object) for each in bounds)
            x, axis, later = shapes.slice_(x, starts, ends, np.array([axis]), np.array([step])), axis + 1, later - 1
    return x


def _nothing(x: Tensor, declared: Declaration) -> Tensor:
    return Tensor.constant(declared.zero_point if x.dtype in CODES and declared.scales.size else 0, x.dtype)


@builtin("PAD", "PADV2", "MIRROR_PAD", types=ANY)
def pad(x: Tensor, paddings: Array, value: Tensor | None = None, *, operation: Operation) -> Tensor:
    if (paddings := _integers("paddings", paddings, x.rank, 2)).min(initial=0) < 0:
        raise ValueError("its paddings must not be negative")
    if operation.code != "MIRROR_PAD":
        return padding.pad(x, paddings.T.ravel(), value or _nothing(x, operation.output))
    for axis, amounts in enumerate(paddings.tolist()):
        if any(amounts):
            if max(amounts) > (length := int(x.shape[axis])) - (not operation.option("mode")):
                raise ValueError(f"an axis of length {length} cannot be mirrored by {max(amounts)}")
            places = np.pad(np.arange(length), amounts, "symmetric" if operation.option("mode") else "reflect")
            x = movement.gather(x, Tensor.constant(places), axis)
    return x


def _refuse_negative(indices: Tensor) -> None:
    """The shared kernels would count them from the end."""
    indices.settle()
    ensure(apply("greater_equal", indices, 0, dtype=BOOL), "its indices must not be negative")


@builtin("GATHER", types=ANY)
def gather(x: Tensor, indices: Tensor, *, operation: Operation) -> Tensor:
    _refuse_negative(indices)
    axis, batches = normalize_axis(operation.option("axis"), x.rank), operation.option("batch_dims")
    if not (batches := batches + indices.rank * (batches < 0)):
        return movement.gather(x, indices, axis)
    if not 0 < batches <= min(axis, indices.rank) or x.shape[:batches] != indices.shape[:batches]:
        raise ValueError(f"shapes {x.shape} and {indices.shape} do not share {batches} batch axes before axis {axis}")
    between, own = axis - batches, indices.rank - batches
    moved = x.transpose((*range(batches), axis, *range(batches, axis), *range(axis + 1, x.rank)))
    y = indexing.gather_nd(moved, indices.to(INT64).reshape((*indices.shape, 1)), batch_dims=batches)
    blocks = (
        range(batches),
        range(indices.rank, indices.rank + between),
        range(batches, batches + own),
        range(indices.rank + between, y.rank),
    )
    return y.transpose(list(itertools.chain(*blocks)))


@builtin("GATHER_ND", types=ANY)
def gather_nd(x: Tensor, indices: Tensor, *, operation: Operation) -> Tensor:
    _refuse_negative(indices)
    return indexing.gather_nd(x, indices)


@builtin("EMBEDDING_LOOKUP", types=(*FLOAT, "int8", "uint8"), position=1)
def look_up(indices: Tensor, table: Tensor, *, operation: Operation) -> Tensor:
    _refuse_negative(indices)
    axis, declared = normalize_axis(0, table.rank), operation.input(1)
    if operation.output.dtype == table.dtype:
        return movement.gather(table, indices, axis)
    rows, scales = movement.gather(signed_weights(table, declared), indices, axis), declared.along(0)[0]
    if scales.size == 1:
        return rows.to(FLOAT32) * float(scales[0])
    of_rows = movement.gather(Tensor.constant(scales), indices, 0)
    return rows.to(FLOAT32) * of_rows.reshape((*of_rows.shape, *(1,) * (table.rank - 1)))


@builtin("ONE_HOT", types=INDICES)
def one_hot(indices: Tensor, depth: Array, on: Tensor, off: Tensor, *, operation: Operation) -> Tensor:
    axis = normalize_axis(operation.option("axis"), indices.rank + 1)
    places = Tensor.counting(single("depth", depth)).reshape((int(depth.item()), *(1,) * (indices.rank - axis)))
    is_on = apply("equal", shapes.unsqueeze(indices.to(INT64), np.array([axis])), places, dtype=BOOL)
    return elementwise.where(is_on, on.reshape(()), off.reshape(()))


@builtin("TOPK_V2", types=NUMBERS, host=True)
def top_k(x: Array, k: Array, *, operation: Operation) -> tuple[Array, Array]:
    values, places = selection.top_k(x, np.array([single("k", k)]))
    return values, places.astype(operation.results[-1].dtype)


@builtin("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", types=ANY)
def between_depth_and_space(x: Tensor, *, operation: Operation) -> Tensor:
    move = indexing.depth_to_space if operation.code == "DEPTH_TO_SPACE" else indexing.space_to_depth
    if (size := operation.option("block_size")) < 1:
        raise ValueError(f"its block_size is {size}")
    return with_channels_last(lambda image: move(image, blocksize=size), x)


def _blocks(x: Tensor, block: Array, margins: Array) -> tuple[list[int], Array]:
    sides, margins = _integers("block shape", block, block.size), _integers("margins", margins, block.size, 2)
    if not 0 < block.size < x.rank or sides.min() < 1 or margins.min() < 0:
        raise ValueError(f"blocks of {sides.tolist()} and their margins do not fit an input of shape {x.shape}")
    return sides.tolist(), margins


@builtin("SPACE_TO_BATCH_ND", types=ANY)
def space_to_batch(x: Tensor, block: Array, paddings: Array, *, operation: Operation) -> Tensor:
    sides, margins = _blocks(x, block, paddings)
    count, rest = len(sides), x.shape[len(sides) + 1 :]
    x = padding.pad(x, np.pad(margins, [(1, len(rest)), (0, 0)]).T.ravel(), _nothing(x, operation.output))
    coarse = [length // side for length, side in zip(x.shape[1:], sides, strict=False)]
    cut = x.reshape((x.shape[0], *itertools.chain(*zip(coarse, sides, strict=True)), *rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, cut.rank))
    return cut.transpose(order).reshape((x.shape[0] * math.prod(sides), *coarse, *rest))


@builtin("BATCH_TO_SPACE_ND", types=ANY)
def batch_to_space(x: Tensor, block: Array, crops: Array, *, operation: Operation) -> Tensor:
    sides, margins = _blocks(x, block, crops)
    count, batch = len(sides), x.shape[0] // math.prod(sides)
    cut = x.reshape((*sides, batch, *x.shape[1:]))
    order = (count, *itertools.chain(*((count + 1 + at, at) for at in range(count))), *range(2 * count + 1, cut.rank))
    fine = [length * side for length, side in zip(x.shape[1:], sides, strict=False)]
    x = cut.transpose(order).reshape((batch, *fine, *x.shape[count + 1 :]))
    for axis, (before, after) in enumerate(margins.tolist(), 1):
        if before + after > x.shape[axis]:
            raise ValueError(f"an axis of length {x.shape[axis]} cannot lose {before + after}")
        x = x.along(axis, slice(before, x.shape[axis] - after))
    return x
