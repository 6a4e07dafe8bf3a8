"""GroupQueryAttention: causal attention in which several query heads share each head of keys and values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from exact8.sizes import maximum, minimum

from ..registry import Sizes, most_outputs, needs, one_of, operator, positive, together
from ..tracing import movement, reductions
from ..tracing.cache import CachedPast
from ..tracing.checks import ensure
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT32, INT64, Tensor, apply, require
from .attention import by_head, for_each_query_head, heads_joined
from .elementwise import compare, function, where
from .indexing import counting
from .normalization import rms_normalization
from .rotary import rotated_at
from .shape import integers
from .transformer import plus

_MAX_WINDOW = 2**31


class _Lengths(NamedTuple):
    """int64 [batch, 1, 1, 1], in positions."""

    past: Tensor
    total: Tensor


def _problem(given: Mapping[str, Any]) -> str | None:
    window = given.get("local_window_size", -1)
    if given["num_heads"] % max(given["kv_num_heads"], 1):
        return f"{given['num_heads']} heads cannot share {given['kv_num_heads']} heads of keys and values"
    if given.get("sliding_window_cache") and (window < 1 or given.get("attention_bias") or not given.get("past_key")):
        return "sliding_window_cache needs a local window and a past, and is not supported with attention_bias"
    return "a local window needs causal attention" if window >= 0 and not given.get("causal", 1) else None


@operator(
    "com.microsoft.GroupQueryAttention", unsupported=("head_sink", "k_scale", "v_scale", "qk_output"),
    checks=[
        positive("num_heads"), positive("kv_num_heads"), _problem, together("key", "value"),
        together("past_key", "past_value"), together("cos_cache", "sin_cache"), needs("do_rotary", "cos_cache"),
        together("q_norm_weight", "k_norm_weight"), one_of("k_quant_type", ("NONE",)),
        one_of("v_quant_type", ("NONE",)), one_of("smooth_softmax", (-1, 0)), most_outputs(3),
    ],
)  # fmt: skip
def group_query_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor | None, past_value: Tensor | None,
    seqlens_k: Tensor, total_sequence_length: Sizes, cos_cache: Tensor | None = None, sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None, attention_bias: Tensor | None = None, head_sink: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None, query_seqlens: Tensor | None = None, *, num_heads: int, kv_num_heads: int,
    causal: int = 1, do_rotary: int = 0, k_norm_epsilon: float = 0.0, k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0, local_window_size: int = -1, q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6, qk_output: int = 0, rotary_interleaved: int = 0, scale: float = 0.0,
    sliding_window_cache: int = 0, smooth_softmax: int = 0, softcap: float = 0.0, v_quant_type: str = "NONE",
) -> list[Tensor]:  # fmt: skip
    """Sequences are padded on the right. A present is as long as the total or as the past, whichever is longer."""
    queries, keys, values = _heads(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight and k_norm_weight:
        queries = rms_normalization(queries, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        keys = rms_normalization(keys, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    (batch, _, tokens, depth), window = queries.shape, min(local_window_size, _MAX_WINDOW)

    if isinstance(past_key, CachedPast):
        positions = position_ids or past_key.positions
    else:
        total = _one_number(total_sequence_length)
        lengths = _lengths(seqlens_k, query_seqlens, batch, tokens, total)
        positions = _positions(lengths, position_ids, tokens, total)
    if do_rotary and cos_cache and sin_cache:
        rotation = cos_cache, sin_cache, rotary_interleaved
        if key or q_norm_weight:
            queries, keys = rotated_at(positions, [queries, keys], *rotation)
        else:  # They adjoin, which halves the steps.
            adjoining = by_head(query, num_heads + 2 * kv_num_heads).along(1, slice(num_heads + kv_num_heads))
            (both,) = rotated_at(positions, [adjoining], *rotation)
            queries, keys = both.along(1, slice(num_heads)), both.along(1, slice(num_heads, None))

    last: Tensor | None = None
    if isinstance(past_key, CachedPast) and isinstance(past_value, CachedPast):
        if not causal or not window:
            raise ValueError("a context needs causal attention")
        own = counting(tokens, 1) + past_key.shape[2]  # The kernel itself hides later positions.
        keys, values = past_key.extended(keys, window if window > 0 else None), past_value.extended(values)
        present = [keys, values]
    else:
        keys, values, present, lengths = _with_past(
            (keys, values), (past_key, past_value), lengths, total, window if sliding_window_cache else None
        )
        own = lengths.past + counting(tokens, 1)
        last = apply("minimum", own, lengths.total - 1) if causal else lengths.total - 1
        last.settle()

    scores = matmul(queries, for_each_query_head(keys, num_heads).transpose((0, 1, 3, 2)))
    scores *= scale or 1 / math.sqrt(depth)
    scores = function("tanh", scores / softcap) * softcap if softcap > 0 else scores
    if attention_bias and attention_bias.rank == 4:
        attention_bias = attention_bias.along(3, slice(keys.shape[2]))
    scores, hidden = plus(scores, "attention_bias", attention_bias), Tensor.constant(-math.inf, FLOAT32)
    if last:
        scores = where(compare("less_equal", counting(keys.shape[2]), last), scores, hidden)
    if window >= 0:
        (first := own - (window - 1)).settle()
        scores = where(compare("greater_equal", counting(keys.shape[2]), first), scores, hidden)
    weights = reductions.softmax(scores, 3)
    if last and window >= 0:  # Padding may lie a whole window past its sequence's end.
        weights = where(compare("less_equal", first, last), weights, Tensor.constant(0, FLOAT32))
    return [heads_joined(matmul(weights, for_each_query_head(values, num_heads))), *present]


def _heads(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int) -> list[Tensor]:
    require(FLOAT32, *filter(None, (query, key, value)))
    if query.rank != 3 or not query.shape[2]:
        raise ValueError(f"its query has shape {query.shape}, and must be [batch, sequence, features]")
    if key is None or value is None:
        packed = by_head(query, heads + 2 * groups)
        return [packed.along(1, slice(*ends)) for ends in ((heads,), (heads, heads + groups), (heads + groups, None))]
    if key.shape != value.shape or key.shape != (*query.shape[:2], query.shape[2] // heads * groups):
        raise ValueError(f"a query, key and value of shapes {query.shape}, {key.shape} and {value.shape} do not fit")
    return [by_head(query, heads), by_head(key, groups), by_head(value, groups)]


def _one_number(total: Sizes) -> int:
    numbers = integers("total_sequence_length", total)
    if len(numbers) != 1 or numbers[0] < 1:
        raise ValueError(f"total_sequence_length is {numbers}, and must be one positive number")
    return numbers[0]


def _lengths(seqlens_k: Tensor, query_seqlens: Tensor | None, batch: int, tokens: int, most: int) -> _Lengths:
    def for_each_sequence(name: str, x: Tensor) -> Tensor:
        require(INT32, x)
        if x.size != batch:
            raise ValueError(f"{name} has shape {x.shape}, and needs a number for each of {batch} sequences")
        return x.reshape((batch, 1, 1, 1)).to(INT64)

    total, chunk = for_each_sequence("seqlens_k", seqlens_k) + 1, Tensor.constant(tokens, INT64)
    new = apply("minimum", total, chunk)
    if query_seqlens:
        given = for_each_sequence("query_seqlens", query_seqlens)
        ensure(_is_within(given, 0, new), "query_seqlens must be from 0 to the lengths of the query and the sequence")
        new = given
    ensure(_is_within(total, 1, Tensor.constant(most, INT64)), "seqlens_k must be from 0 to total_sequence_length - 1")
    lengths = _Lengths(total - new, total)
    for each in lengths:
        each.settle()
    return lengths


def _is_within(x: Tensor, low: int, high: Tensor) -> Tensor:
    return apply("logical_and", apply("greater_equal", x, low, dtype=BOOL), compare("less_equal", x, high))


def _positions(lengths: _Lengths, given: Tensor | None, tokens: int, total: int) -> Tensor:
    """[batch, token]. Of those that are given for a first prompt, only the very first counts."""
    batch = lengths.past.shape[0]
    if not given:
        return lengths.past.reshape((batch, 1)) + counting(tokens)
    require(INT64, given)
    if tokens == total and given.size:
        return given.reshape((1, given.size)).along(1, slice(1)) + counting(tokens)
    if given.shape != (batch, tokens):
        raise ValueError(f"position_ids has shape {given.shape}, where {(batch, tokens)} is needed")
    return given


def _with_past(
    new: tuple[Tensor, Tensor], pasts: tuple[Tensor | None, Tensor | None], lengths: _Lengths, total: int,
    window: int | None,
) -> tuple[Tensor, Tensor, list[Tensor], _Lengths]:  # fmt: skip
    """The keys and values to attend to, the presents, and the lengths as those keys count them.

    With a `window`, a past holds only the latest positions, and drops the oldest when it is full.
    """
    (batch, heads, tokens, depth), shapes = new[0].shape, [past.shape for past in pasts if past]
    if any(len(shape) != 4 or shape != (batch, heads, shapes[0][2], depth) for shape in shapes):
        raise ValueError(f"a past of shapes {shapes[0]} and {shapes[1]} does not fit heads of shape {new[0].shape}")
    held = shapes[0][2] if shapes else 0
    length, dropped = maximum(total, held), None
    if window is not None:
        if held < window:
            raise ValueError(f"a past of {held} positions cannot hold a window of {window}")
        before, after = (_dropped(each, held, window) for each in lengths)
        lengths, length, dropped = (
            _Lengths(lengths.past - before, lengths.total - before),
            held + tokens,
            after - before,
        )
    if length < tokens:
        raise ValueError(f"total_sequence_length is {total}, but the query has {tokens} positions")
    room = Tensor.constant(minimum(held, length - tokens), INT64)
    ensure(compare("less_equal", lengths.past, room), "seqlens_k needs a longer past, or more room after it")

    axes = [counting(batch, 3), counting(heads, 2), (lengths.past + counting(tokens, 1))]
    whole = [slice(None)] * 3
    places = movement.assemble(
        (batch, heads, tokens, 3), [([*whole, slice(at, at + 1)], x) for at, x in enumerate(axes)], range(4)
    )
    zero, is_past = Tensor.constant(0, FLOAT32), compare("less", counting(held, 1), lengths.past)
    is_past.settle()
    joined = []
    for past, heads_of_run in zip(pasts, new, strict=True):
        pieces = [([*whole[:2], slice(held, None), whole[2]], zero)]
        if past:
            pieces.append(([*whole[:2], slice(held), whole[2]], where(is_past, past, zero)))
        joined.append(movement.assemble((batch, heads, length, depth), pieces, range(4)))
        movement.overwrite(joined[-1].stored(), places, heads_of_run)
    if dropped is None:
        keys, values = (x.along(2, slice(total)) for x in joined)
        return keys, values, joined, lengths
    rows = counting(batch, 3, heads * length) + counting(heads, 2, length) + dropped + counting(held, 1)
    rows = rows.reshape((batch, heads, held))
    presents = [movement.gather(x.reshape((batch * heads * length, depth)), rows, 0) for x in joined]
    return joined[0], joined[1], presents, lengths


def _dropped(positions: Tensor, capacity: int, window: int) -> Tensor:
    """A full cache drops as many at once as leave a window."""
    stride = Tensor.constant(capacity - window + 1, INT64)
    excess = apply("maximum", positions - Tensor.constant(capacity, INT64), 0)
    (dropped := (excess + stride - 1) / stride * stride).settle()
    return dropped
