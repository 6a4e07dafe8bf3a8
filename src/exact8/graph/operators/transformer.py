"""What ONNX Runtime's optimiser leaves in transformers, apart from attention."""

from __future__ import annotations

import functools

from exact8.kernels.rows.reduction import Reduction

from ..registry import Quantizations, most_outputs, needs, operator, together
from ..tracing import movement, quantized, reductions
from ..tracing.matmul import matmul
from ..tracing.tensor import BOOL, FLOAT32, INT32, Tensor, apply, broadcast_shapes, normalize_axis
from .elementwise import gelu, swish
from .normalization import layer_normalization, rms_normalization
from .pooling import mean_over
from .quantization import dequantize

_EMBEDDING_CHECKS = (together("segment_ids", "segment_embedding"), most_outputs(3))


def plus(x: Tensor, name: str, addend: Tensor | None) -> Tensor:
    if addend is not None and broadcast_shapes([x.shape, addend.shape]) != x.shape:
        raise ValueError(f"{name} has shape {addend.shape}, which does not broadcast to {x.shape}")
    return x if addend is None else x + addend


@operator("com.microsoft.BiasGelu", elementwise=True)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(plus(x, "bias", bias))


@operator("com.microsoft.FastGelu", elementwise=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, "bias", bias), approximate="tanh")


@operator("com.microsoft.GemmFastGelu", takes_codes=Quantizations.ANY)
def gemm_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(x, weights), bias)


@operator("com.microsoft.QuickGelu", elementwise=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("SimplifiedLayerNormalization", checks=[most_outputs(2)])  # The optimiser writes it into ONNX's own domain.
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int
) -> list[Tensor]:
    """Its outputs are the result and the inverse root mean square."""
    results = [rms_normalization(x, scale, axis=axis, epsilon=epsilon)]
    if outputs > 1:
        mean_square = mean_over(x * x, range(normalize_axis(axis, x.rank), x.rank))
        results.append((1 / apply("sqrt", mean_square + epsilon)).to(FLOAT32))
    return results


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", takes_codes=Quantizations.ANY)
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
    total = plus(plus(x, "skip", skip), "bias", bias)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3 if has_statistics else 1)
    return [y, *(statistics or (total, total)), total]


def skip_simplified_layer_normalization(
    has_statistics: bool, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    """Its outputs are as above, with a mean of 0."""
    total = plus(plus(x, "skip", skip), "bias", bias)
    y, *inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon, outputs=1 + has_statistics)
    return [y, Tensor.constant(0, FLOAT32).broadcast_to((*x.shape[:-1], 1)), *(inverse or [total]), total]


for _op, _function in (
    ("com.microsoft.SkipLayerNormalization", skip_layer_normalization),
    ("com.microsoft.SkipSimplifiedLayerNormalization", skip_simplified_layer_normalization),
):
    operator(_op, checks=[most_outputs(4)])(functools.partial(_function, True))
    operator(_op, when=lambda node: not any(node.outputs[1:3]), checks=[most_outputs(4)])(
        functools.partial(_function, False)
    )


@operator("com.microsoft.EmbedLayerNormalization", checks=_EMBEDDING_CHECKS)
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
    batch, length = input_ids.shape
    if position_ids is not None:
        positions = movement.gather(position_embedding, position_ids, 0)
    elif length <= position_embedding.shape[0]:
        positions = position_embedding.along(0, slice(length))
    else:
        raise ValueError(f"it has embeddings for {position_embedding.shape[0]} positions, not for {length}")
    words = movement.gather(word_embedding, input_ids, 0).to(FLOAT32)  # The table may be of a half type.
    total = plus(words, "the embedding of positions", positions)
    if segment_ids and segment_embedding:
        total = plus(total, "the embedding of segments", movement.gather(segment_embedding, segment_ids, 0))
    lengths = Tensor.constant(0, INT32).broadcast_to((batch,))
    if mask is not None and outputs > 1:
        lengths = reductions.reduce(apply("equal", mask, 1, dtype=BOOL).to(INT32), [1], Reduction.SUM).reshape((batch,))
    return [*layer_normalization(total, gamma, beta, epsilon=epsilon), lengths, total]


@operator(
    "com.microsoft.QEmbedLayerNormalization", checks=[*_EMBEDDING_CHECKS, needs("segment_embedding", "segment_scale")]
)
def quantized_embed_layer_normalization(
    input_ids: Tensor, segment_ids: Tensor | None, word_embedding: Tensor, position_embedding: Tensor,
    segment_embedding: Tensor | None, gamma: Tensor, beta: Tensor, mask: Tensor | None, word_scale: Tensor,
    position_scale: Tensor, segment_scale: Tensor | None, gamma_scale: Tensor, beta_scale: Tensor,
    word_zero_point: Tensor, position_zero_point: Tensor, segment_zero_point: Tensor | None, gamma_zero_point: Tensor,
    beta_zero_point: Tensor, *, epsilon: float = 1e-12, mask_index_type: int = 1, outputs: int,
) -> list[Tensor]:  # fmt: skip
    """Only the rows that are looked up are dequantized."""
    return embed_layer_normalization(
        input_ids, segment_ids, dequantize(word_embedding, word_scale, word_zero_point),
        dequantize(position_embedding, position_scale, position_zero_point),
        segment_embedding and segment_scale and dequantize(segment_embedding, segment_scale, segment_zero_point),
        dequantize(gamma, gamma_scale, gamma_zero_point, axis=0), dequantize(beta, beta_scale, beta_zero_point, axis=0),
        mask, epsilon=epsilon, outputs=outputs,
    )  # fmt: skip
