"""The attention operators that ONNX Runtime's optimiser writes. Heads are [batch, head, position, feature]."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exact8.numerics import Shape
from exact8.sizes import same

from ..registry import Sizes, most_outputs, needs, operator, positive, together
from ..tracing import movement, reductions
from ..tracing.cache import CachedPast
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT32, INT64, Tensor, apply, require
from .attention import by_head, heads_joined
from .elementwise import compare, where
from .indexing import counting
from .qoperator import matmul_to_float
from .rotary import rotated_as_neox
from .shape import integers
from .transformer import plus

_LOWEST = float(np.finfo(np.float32).min)


class _Scoring(NamedTuple):
    """What happens to the products of queries and keys before the softmax."""

    scale: float
    bias: Tensor | None
    mask: Tensor | None
    mask_filter_value: float
    unidirectional: int


def _widths_problem(given: Mapping[str, Any]) -> str | None:
    widths, heads = given.get("qkv_hidden_sizes"), max(given["num_heads"], 1)
    if not widths:
        return None
    if len(widths) != 3 or widths[0] != widths[1] or any(width < 1 or width % heads for width in widths):
        return f"cannot split queries, keys and values of {list(widths)} features into {heads} heads"
    if widths[1] != widths[2] and (given.get("past") or given["outputs"] > 1):
        return "past and present need keys and values of one width"
    return None


def _shared_buffer_problem(given: Mapping[str, Any]) -> str | None:
    return needs("past_present_share_buffer", "past_sequence_length")(given) if given.get("past") else None


_CHECKS = (positive("num_heads"), _widths_problem, _shared_buffer_problem, most_outputs(2))


@operator("com.microsoft.Attention", checks=_CHECKS)
def attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, mask_index: Tensor | None = None,
    past: Tensor | None = None, attention_bias: Tensor | None = None, past_sequence_length: Sizes | None = None, *,
    num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (), rotary_embedding_dim: int = 0, scale: float = 0.0, unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:  # fmt: skip
    _check_ranks(x, weights)
    heads = _heads(plus(matmul(x, weights), "bias", bias), qkv_hidden_sizes, num_heads)
    scoring = _Scoring(scale, attention_bias, mask_index, mask_filter_value, unidirectional)
    rotated_width = (rotary_embedding_dim or heads[0].shape[3]) if do_rotary else 0
    filled = past_sequence_length if past_present_share_buffer else None
    return _self_attention(heads, scoring, past, filled, rotated_width, outputs)


@operator("com.microsoft.QAttention", checks=_CHECKS)
def quantized_attention(
    x: Tensor, weights: Tensor, bias: Tensor, input_scale: Tensor, weight_scale: Tensor,
    mask_index: Tensor | None = None, input_zero_point: Tensor | None = None, weight_zero_point: Tensor | None = None,
    past: Tensor | None = None, *, num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0, scale: float = 0.0, unidirectional: int = 0, outputs: int,
) -> list[Tensor]:  # fmt: skip
    _check_ranks(x, weights)
    projected = matmul_to_float(x, weights, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    heads, scoring = (
        _heads(projected, (), num_heads),
        _Scoring(scale, None, mask_index, mask_filter_value, unidirectional),
    )
    return _self_attention(heads, scoring, past, None, heads[0].shape[3] if do_rotary else 0, outputs)


@operator(
    "com.microsoft.MultiHeadAttention", unsupported=("cache_indirection",),
    checks=[positive("num_heads"), needs("value", "key"), together("past_key", "past_value"), most_outputs(4)],
)  # fmt: skip
def multi_head_attention(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None, bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None, attention_bias: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, past_sequence_length: Sizes | None = None,
    cache_indirection: Tensor | None = None, *, num_heads: int, mask_filter_value: float = -10000.0,
    scale: float = 0.0, unidirectional: int = 0,
) -> list[Tensor]:  # fmt: skip
    """Its outputs are the result, all keys, all values, and the scores before the softmax."""
    if key is None:
        query, key, value = _unpacked(query, num_heads, 3)
    elif value is None:
        key, value = _unpacked(key, num_heads, 2)
    require(FLOAT32, query, key, value)
    if query.rank != 3 or key.rank != value.rank:
        raise ValueError(f"a query, key and value of shapes {query.shape}, {key.shape} and {value.shape} do not fit")
    if bias is not None:
        query, key, value = _biased(query, key, value, bias)
    queries, keys, values = (by_head(x, num_heads) for x in (query, key, value))
    start, present = 0, [keys, values]
    if past_key and past_value:
        if past_key.rank != 4 or past_key.shape[:3] != past_value.shape[:3] or keys.shape[:3] != values.shape[:3]:
            raise ValueError(
                f"a past of shapes {past_key.shape} and {past_value.shape} does not fit its keys and values"
            )
        start = _past_length(past_key, past_sequence_length, keys.shape[2])
        is_shared = past_sequence_length is not None
        present = [_appended(past, [new], start, is_shared) for past, new in ((past_key, keys), (past_value, values))]
        keys, values = (cache.along(2, slice(start + keys.shape[2])) for cache in present)
    scoring = _Scoring(scale, attention_bias, key_padding_mask, mask_filter_value, unidirectional)
    y, scores = _attend(queries, keys, values, scoring, start)
    return [y, *present, scores]


def _check_ranks(x: Tensor, weights: Tensor) -> None:
    if (x.rank, weights.rank) != (3, 2):
        raise ValueError(f"its input and weights must have 3 and 2 dimensions, not shapes {x.shape}, {weights.shape}")


def _heads(projected: Tensor, widths: Sequence[int], count: int) -> list[Tensor]:
    """The queries, keys and values."""
    total = projected.shape[2]
    widths = widths or (total // 3,) * 3
    if sum(widths) != total:
        raise ValueError(f"cannot split {total} features into queries, keys and values of {list(widths)}")
    parts = (projected.along(2, slice(sum(widths[:index]), sum(widths[: index + 1]))) for index in range(3))
    return [by_head(part, count) for part in parts]


def _unpacked(packed: Tensor, heads: int, count: int) -> list[Tensor]:
    """From [batch, position, head, part, feature]."""
    if packed.rank != 5 or packed.shape[2:4] != (heads, count):
        raise ValueError(f"shape {packed.shape} does not pack {count} tensors of {heads} heads")
    shape = (*packed.shape[:2], heads * packed.shape[4])
    return [packed.along(3, slice(part, part + 1)).reshape(shape) for part in range(count)]


def _biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> list[Tensor]:
    """Keys and values that are already split into heads are an earlier run's, and have had theirs."""
    width, has_heads = query.shape[2], value.rank == 4
    if value.rank < 3 or bias.shape != (2 * width + value.shape[-1] * (value.shape[1] if has_heads else 1),):
        raise ValueError(f"a bias of shape {bias.shape} does not fit a query {query.shape} and value {value.shape}")
    query = query + bias.along(0, slice(width))
    if has_heads:
        return [query, key, value]
    return [
        query,
        plus(key, "bias", bias.along(0, slice(width, 2 * width))),
        value + bias.along(0, slice(2 * width, None)),
    ]


def _past_length(past: Tensor, filled: Sizes | None, added: int) -> int:
    """A past that shares its shape with the present is only `filled` in part."""
    if filled is None:
        return past.shape[-2]
    lengths = integers("past_sequence_length", filled)
    if len(lengths) != 1 or not 0 <= lengths[0] <= past.shape[-2] - added:
        raise ValueError(f"past_sequence_length is {lengths}, and {added} more must fit in shape {past.shape}")
    return lengths[0]


def _appended(past: Tensor, parts: Sequence[Tensor], start: int, is_shared: bool) -> Tensor:
    """The past with new heads from position `start` on. Two parts go to a past of [2, ...]."""
    shape, outer = parts[0].shape, (2,) * (len(parts) - 1)
    if past.shape != (*outer, *shape[:2], past.shape[-2], shape[3]):
        raise ValueError(f"a past of shape {past.shape} does not fit heads of shape {shape}")
    if isinstance(past, CachedPast) and not is_shared:
        return past.extended(parts[0])
    end, whole = start + shape[2], [slice(None)] * past.rank
    pieces = [([*whole[:-2], slice(past.shape[-2]), whole[-1]], past)]
    for index, part in enumerate(parts):
        place = [slice(index, index + 1)] * len(outer)
        pieces.append(([*place, *whole[:2], slice(start, end), whole[-1]], part))
    length = past.shape[-2] if is_shared else end
    return movement.assemble((*past.shape[:-2], length, shape[3]), pieces, range(past.rank))


def _self_attention(
    heads: Sequence[Tensor], scoring: _Scoring, past: Tensor | None, filled: Sizes | None, rotated_width: int,
    outputs: int,
) -> list[Tensor]:  # fmt: skip
    """The result and the present, which is the keys and then the values, as the past is."""
    queries, keys, values = heads
    batch, count, length, depth = keys.shape
    if past and past.rank != 5:
        raise ValueError(f"a past of shape {past.shape} does not fit heads of shape {keys.shape}")
    start = _past_length(past, filled, length) if past else 0
    if rotated_width:
        queries, keys = rotated_as_neox(queries, keys, start, rotated_width)
    present = []
    if past:
        present = [_appended(past, [keys, values], start, filled is not None)]
        seen, shape = present[0].along(3, slice(start + length)), (batch, count, start + length, depth)
        keys, values = (seen.along(0, slice(part, part + 1)).reshape(shape) for part in range(2))
    elif outputs > 1 and keys.shape == values.shape:
        nothing = Tensor.constant(0, FLOAT32).broadcast_to((2, batch, count, 0, depth))
        present = [_appended(nothing, [keys, values], 0, is_shared=False)]
    return [_attend(queries, keys, values, scoring, start)[0], *present]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scoring: _Scoring, start: int) -> tuple[Tensor, Tensor]:
    """The result and the scores. The first query is at position `start` of the keys."""
    batch, count, _, depth = queries.shape
    if not depth or keys.shape != (batch, count, keys.shape[2], depth) or values.shape[:3] != keys.shape[:3]:
        raise ValueError(f"heads of shapes {queries.shape}, {keys.shape} and {values.shape} do not fit")
    scores = matmul(queries, keys.transpose((0, 1, 3, 2))) * (scoring.scale or 1 / math.sqrt(depth))
    scores = plus(plus(scores, "attention_bias", scoring.bias), "the mask", _penalties(scoring, scores.shape, start))
    return heads_joined(matmul(reductions.softmax(scores, 3), values)), scores


def _penalties(scoring: _Scoring, shape: Shape, start: int) -> Tensor | None:
    """What masking adds to scores of this shape, which is [batch, head, query, key]."""
    _, _, queries, keys = shape
    zero, added = Tensor.constant(0, FLOAT32), None
    if scoring.mask and (is_kept := _is_kept(scoring.mask, shape, start)):
        added = where(is_kept, zero, Tensor.constant(scoring.mask_filter_value, FLOAT32))
    if scoring.unidirectional:
        last_seen = counting(queries, 1) + start
        if not same(start + queries, keys):  # In ONNX Runtime, the last query sees all keys, however many they are.
            is_last = apply("equal", counting(queries, 1), Tensor.constant(queries - 1, INT64), dtype=BOOL)
            last_seen = where(is_last, Tensor.constant(keys, INT64), last_seen)
        added = where(compare("greater", counting(keys), last_seen), Tensor.constant(_LOWEST, FLOAT32), added or zero)
    if added:
        added.settle()
    return added


def _is_kept(mask: Tensor, shape: Shape, start: int) -> Tensor | None:
    """None for one flag for all keys, which changes no softmax."""
    require(INT32, mask)
    batch, _, queries, keys = shape
    if mask.rank == 1 and mask.size in (batch, 2 * batch, 3 * batch + 2):
        # Each sequence's end comes first. Then come all starts, or else offsets that only packed sequences need.
        bounds, positions = mask.reshape((mask.size, 1, 1, 1)), counting(keys).to(INT32)
        is_kept = compare("less", positions, bounds.along(0, slice(batch)))
        if mask.size == batch or mask.size != 2 * batch:
            return is_kept
        return apply("logical_and", is_kept, compare("greater_equal", positions, bounds.along(0, slice(batch, None))))
    if mask.rank in (2, 3) and mask.shape == (batch, *[queries] * (mask.rank - 2), keys):
        flags = mask.reshape((batch, 1, queries if mask.rank == 3 else 1, keys))
    elif (
        mask.rank == 4 and mask.shape[:2] == (batch, 1) and mask.shape[2] == mask.shape[3] >= max(keys, start + queries)
    ):
        flags = mask[[slice(None), slice(None), slice(start, start + queries), slice(keys)]]
    elif mask.shape in ((batch, 1), (1, 1)):
        return None
    else:
        raise ValueError(f"a mask of shape {mask.shape} is not supported for {batch} sequences of {keys} keys")
    return apply("greater", flags, 0, dtype=BOOL)
