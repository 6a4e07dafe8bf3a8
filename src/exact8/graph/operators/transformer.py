"""The operators that ONNX Runtime's optimiser leaves in encoders."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from exact8.kernels.rows.reduction import Reduction

from ..registry import Quantizations, operator
from ..tracing import movement, quantized, reductions
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT32, Tensor, apply, broadcast_shapes, require
from .elementwise import compare, gelu, swish, where
from .normalization import layer_normalization, rms_normalization
from .qoperator import matmul_to_float

_LOWEST = float(np.finfo(np.float32).min)


def _plus(x: Tensor, name: str, addend: Tensor | None) -> Tensor:
    if addend is not None and broadcast_shapes([x.shape, addend.shape]) != x.shape:
        raise ValueError(f"{name} has shape {addend.shape}, which does not broadcast to {x.shape}")
    return x if addend is None else x + addend


@operator("com.microsoft.BiasGelu", elementwise=True)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(_plus(x, "bias", bias))


@operator("com.microsoft.FastGelu", elementwise=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, "bias", bias), approximate="tanh")


@operator("com.microsoft.QuickGelu", elementwise=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


# The optimiser writes this one into ONNX's own domain.
operator("SimplifiedLayerNormalization")(rms_normalization)


@operator("com.microsoft.FusedMatMul", takes_codes=Quantizations.ANY)
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    def arranged(x: Tensor, rows_come_first: int, is_transposed: int) -> Tensor:
        if x.rank < 2:
            return x
        *batch, rows, columns = (*range(1, x.rank - 1), 0, x.rank - 1) if rows_come_first else range(x.rank)
        return x.transpose((*batch, columns, rows) if is_transposed else (*batch, rows, columns))

    return quantized.times(matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)), alpha)


def skip_layer_normalization(
    has_statistics: bool, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None,
    bias: Tensor | None = None, *, epsilon: float = 1e-12,
) -> list[Tensor]:  # fmt: skip
    """Its outputs are the result, the mean, the inverse deviation, and the sum that was normalised."""
    total = _plus(_plus(x, "skip", skip), "bias", bias)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3 if has_statistics else 1)
    return [y, *(statistics or (total, total)), total]


operator("com.microsoft.SkipLayerNormalization")(functools.partial(skip_layer_normalization, True))
operator("com.microsoft.SkipLayerNormalization", when=lambda node: not any(node.outputs[1:3]))(
    functools.partial(skip_layer_normalization, False)
)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor, segment_ids: Tensor | None, word_embedding: Tensor, position_embedding: Tensor,
    segment_embedding: Tensor | None, gamma: Tensor, beta: Tensor, mask: Tensor | None = None,
    position_ids: Tensor | None = None, *, epsilon: float = 1e-12, mask_index_type: int = 1, outputs: int,
) -> list[Tensor]:  # fmt: skip
    """Its outputs are the result, the number of ones in each row of the mask, and the sum that was normalised."""
    if input_ids.rank != 2 or (mask is not None and mask.shape != input_ids.shape):
        raise ValueError(f"input_ids has shape {input_ids.shape}, but must be a matrix of the same shape as any mask")
    if any(table.rank != 2 for table in (word_embedding, position_embedding, segment_embedding) if table):
        raise ValueError("its embeddings must be matrices")
    if (segment_ids is None) != (segment_embedding is None):
        raise ValueError("it needs both segment_ids and segment_embedding, or neither")
    batch, length = input_ids.shape
    if position_ids is not None:
        positions = movement.gather(position_embedding, position_ids, 0)
    elif length <= position_embedding.shape[0]:
        positions = position_embedding.along(0, slice(length))
    else:
        raise ValueError(f"it has embeddings for {position_embedding.shape[0]} positions, not for {length}")
    total = _plus(movement.gather(word_embedding, input_ids, 0), "the embedding of positions", positions)
    if segment_ids and segment_embedding:
        total = _plus(total, "the embedding of segments", movement.gather(segment_embedding, segment_ids, 0))
    lengths = Tensor.constant(0, INT32).broadcast_to((batch,))
    if mask is not None and outputs > 1:
        lengths = reductions.reduce(apply("equal", mask, 1, dtype=BOOL).to(INT32), [1], Reduction.SUM).reshape((batch,))
    return [*layer_normalization(total, gamma, beta, epsilon=epsilon), lengths, total]


@operator("com.microsoft.Attention", unsupported=("past", "past_sequence_length", "do_rotary"))
def attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, mask_index: Tensor | None = None,
    past: Tensor | None = None, attention_bias: Tensor | None = None, past_sequence_length: Tensor | None = None, *,
    num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (), rotary_embedding_dim: int = 0, scale: float = 0.0, unidirectional: int = 0,
) -> Tensor:  # fmt: skip
    _check_ranks(x, weights)
    heads = _heads(_plus(matmul(x, weights), "bias", bias), qkv_hidden_sizes, num_heads)
    return _attend(heads, scale, _penalties(x, mask_index, mask_filter_value, unidirectional), attention_bias)


@operator("com.microsoft.QAttention", unsupported=("past", "do_rotary"))
def quantized_attention(
    x: Tensor, weights: Tensor, bias: Tensor, input_scale: Tensor, weight_scale: Tensor,
    mask_index: Tensor | None = None, input_zero_point: Tensor | None = None, weight_zero_point: Tensor | None = None,
    past: Tensor | None = None, *, num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0, scale: float = 0.0, unidirectional: int = 0,
) -> Tensor:  # fmt: skip
    _check_ranks(x, weights)
    projected = matmul_to_float(x, weights, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    return _attend(
        _heads(projected, (), num_heads), scale, _penalties(x, mask_index, mask_filter_value, unidirectional)
    )


def _check_ranks(x: Tensor, weights: Tensor) -> None:
    if (x.rank, weights.rank) != (3, 2):
        raise ValueError(f"its input and weights must have 3 and 2 dimensions, not shapes {x.shape}, {weights.shape}")


def _heads(projected: Tensor, widths: Sequence[int], count: int) -> list[Tensor]:
    """The queries, keys and values, each as [batch, head, position, feature]."""
    batch, length, total = projected.shape
    widths = widths or (total // 3,) * 3
    if len(widths) != 3 or sum(widths) != total or widths[0] != widths[1]:
        raise ValueError(f"cannot split {total} features into queries, keys and values of {list(widths)}")
    if count < 1 or any(width < 1 or width % count for width in widths):
        raise ValueError(f"cannot split {list(widths)} features into {count} heads")
    parts = (projected.along(2, slice(sum(widths[:index]), sum(widths[: index + 1]))) for index in range(3))
    return [part.reshape((batch, length, count, part.shape[2] // count)).transpose((0, 2, 1, 3)) for part in parts]


def _penalties(x: Tensor, mask: Tensor | None, penalty: float, unidirectional: int) -> Tensor | None:
    """What masking adds to the scores [batch, head, query, key]."""
    batch, length, _ = x.shape
    keys, zero = Tensor.counting(length).to(INT32), Tensor.constant(0, FLOAT32)
    added = None
    if mask is not None and not _is_one_flag(mask, batch):
        added = where(_is_kept(mask, batch, keys), zero, Tensor.constant(penalty, FLOAT32))
    if unidirectional:
        is_future = compare("greater", keys, keys.reshape((length, 1)))
        added = where(is_future, Tensor.constant(_LOWEST, FLOAT32), added or zero)
    if added:
        added.settle()
    return added


def _is_one_flag(mask: Tensor, batch: int) -> bool:
    """For all keys, which changes no softmax."""
    return mask.rank == 2 and mask.shape[1] == 1 and mask.shape[0] in (batch, 1)


def _is_kept(mask: Tensor, batch: int, keys: Tensor) -> Tensor:
    """From each sequence's end, or all ends and then all starts, or flags for each key or each query and key."""
    require(INT32, mask)
    length = keys.size
    if mask.rank == 1 and mask.size in (batch, 2 * batch):
        bounds = mask.reshape((mask.size, 1, 1, 1))
        is_kept = compare("less", keys, bounds.along(0, slice(batch)))
        if mask.size == batch:
            return is_kept
        return apply("logical_and", is_kept, compare("greater_equal", keys, bounds.along(0, slice(batch, None))))
    if mask.shape in ((batch, length), (batch, length, length)):
        rows = length if mask.rank == 3 else 1
        return apply("greater", mask.reshape((batch, 1, rows, length)), 0, dtype=BOOL)
    raise ValueError(f"a mask of shape {mask.shape} is not supported for {batch} sequences of length {length}")


def _attend(heads: Sequence[Tensor], scale: float, penalties: Tensor | None, bias: Tensor | None = None) -> Tensor:
    queries, keys, values = heads
    batch, count, length, features = values.shape
    scores = matmul(queries, keys.transpose((0, 1, 3, 2))) * (scale or 1 / math.sqrt(keys.shape[-1]))
    weights = reductions.softmax(_plus(_plus(scores, "attention_bias", bias), "the mask", penalties), 3)
    return matmul(weights, values).transpose((0, 2, 1, 3)).reshape((batch, length, count * features))
