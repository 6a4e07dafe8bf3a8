"""Seeded models of one operator, and the reference kernels' results for them."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from small_tflite import File

F32, I8, U8, I32 = np.float32, np.int8, np.uint8, np.int32


def reference(content, **options):
    return Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF, **options)


def run(interpreter, *inputs):
    interpreter.allocate_tensors()
    for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


class Case(File):
    """Its tensors have the case's type, and random scales and zero points if that is one of codes."""

    def __init__(self, dtype, seed):
        super().__init__()
        self.dtype, self.random, self.values = np.dtype(dtype), np.random.default_rng(seed), []
        self.is_codes = self.dtype.itemsize == 1 and self.dtype.kind != "b"
        self.has_ties = seed % 3 == 0
        """Scales are then powers of two, so that many results lie halfway between codes."""

    def size(self, low=1, high=9):
        return int(self.random.integers(low, high + 1))

    def sizes(self, rank, high=6):
        return [self.size(1, high) for _ in range(rank)]

    def pick(self, *choices):
        return choices[self.size(0, len(choices) - 1)]

    def scale(self, about, size=None):
        power = np.log2(about) + self.random.uniform(-1.5, 1.5, size)
        return F32(2 ** (np.round(power) if self.has_ties else power))

    def quantization(self, about=0.05):
        if not self.is_codes:
            return ()
        low = np.iinfo(self.dtype).min
        return self.scale(about), low + self.pick(0, 255, 128, self.size(0, 255), self.size(64, 192))

    def numbers(self, shape, dtype=None, low=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "fb":
            values = self.random.normal(size=shape) * 2
            return np.asarray(values > 0 if dtype.kind == "b" else values if low is None else abs(values) + low, dtype)
        first, last = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (-50, 50)
        first = first if low is None else low
        values = self.random.integers(first, last + 1, shape)
        return np.select(
            [self.random.random(shape) < 0.1, self.random.random(shape) < 0.1], [first, last], values
        ).astype(dtype)

    def x(self, shape, quantization=None, dtype=None, low=None):
        self.values.append(self.numbers(shape, dtype, low))
        return self.input(self.values[-1].dtype, shape, *self.quantization() if quantization is None else quantization)

    def y(self, quantization=None, dtype=None):
        return self.tensor(dtype or self.dtype, (), *self.quantization() if quantization is None else quantization)

    def parameters(self, x, shape, axis=0, *, is_hybrid=False, per_channel=True):
        """Weights, a bias and a result whose scale suits the sums."""
        channels, spread = shape[axis], np.sqrt(np.prod(shape) / shape[axis])
        if self.dtype == F32 and not is_hybrid:
            return self.constant(self.numbers(shape)), self.constant(self.numbers([channels])), self.y()
        scales = self.scale(0.01, channels if per_channel and self.dtype != U8 else None)
        codes = self.numbers(shape) if self.dtype == U8 else self.numbers(shape, I8, -127)
        weights = self.constant(
            codes, scales, self.size(0, 255) if self.dtype == U8 else 0, axis=axis * (scales.size > 1)
        )
        if is_hybrid:
            return weights, self.constant(self.numbers([channels])), self.y()
        steps = scales * self.tensors[x]["quantization"][0]
        bias = self.constant(self.random.integers(-9999, 9999, channels).astype(I32), steps)
        return weights, bias, self.y(self.quantization(steps.mean() * self.pick(100 * spread, 100 * spread, 30, 1)))

    def activation(self):
        return {"fused_activation_function": self.size(0, 3)}

    def window(self):
        return {"padding": self.size(0, 1), "stride_h": self.size(1, 3), "stride_w": self.size(1, 2)}


CASES = {}
"""By name: a function that adds an operator to a `Case`, and the types to try."""


def case(codes, *dtypes):
    def register(function):
        for code in codes.split():
            CASES[code] = (lambda c, code=code: function(c, code.partition("/")[0], *code.split("/")[1:])), dtypes
        return function

    return register


def _kind(c, variant):
    return {"is_hybrid": bool(variant), "per_channel": c.pick(True, True, False)}


@case("CONV_2D DEPTHWISE_CONV_2D", F32, I8, U8)
@case("CONV_2D/hybrid DEPTHWISE_CONV_2D/hybrid", F32)
def _(c, code, variant=None):
    channels, taps, options = c.pick(1, 3, 8, 19, 32), c.sizes(2, 3), c.window() | c.activation()
    x = c.x([c.size(1, 2), c.size(7, 12), c.size(7, 12), channels])
    options |= {"dilation_h_factor": c.size(1, 3), "dilation_w_factor": c.pick(1, 1, 2)}
    if code == "CONV_2D":
        groups = 4 if channels == 8 and not variant else 1
        weights, bias, y = c.parameters(
            x, [groups * c.pick(2, 5, 16, 70), *taps, channels // groups], **_kind(c, variant)
        )
    else:
        options["depth_multiplier"] = c.pick(1, 1, 2) + (channels == 1)
        kind = _kind(c, variant) | ({"per_channel": True} if variant else {})
        weights, bias, y = c.parameters(x, [1, *taps, channels * options["depth_multiplier"]], 3, **kind)
    c.op(code, [x, weights, bias], y, **options)


@case("TRANSPOSE_CONV", F32, I8, U8)
@case("TRANSPOSE_CONV/hybrid", F32)
def _(c, code, variant=None):
    shape, taps, options = [c.size(1, 2), *c.sizes(2), c.size()], c.sizes(2, 4), c.window()
    x, channels = c.x(shape), c.size(1, 20)
    weights, bias, y = c.parameters(x, [channels, *taps, shape[3]], is_hybrid=bool(variant))
    strides = options["stride_h"], options["stride_w"]
    sides = [
        (n - 1) * s + k if options["padding"] else n * s for n, s, k in zip(shape[1:3], strides, taps, strict=True)
    ]
    c.op(code, [[shape[0], *sides, channels], weights, x, *c.pick([bias], [])], y, **options | c.activation())


@case("FULLY_CONNECTED", F32, I8, U8)
@case("FULLY_CONNECTED/hybrid", F32)
def _(c, code, variant=None):
    x = c.x([*c.sizes(c.size(1, 2)), depth := c.pick(1, 7, 64, 130)])
    weights, bias, y = c.parameters(x, [c.pick(2, 10, 77), depth], **_kind(c, variant))
    options = {"keep_num_dims": c.pick(False, True), "asymmetric_quantize_inputs": c.pick(False, True)}
    c.op(code, [x, weights, c.pick(bias, bias, None)], y, **options | c.activation())


@case("BATCH_MATMUL", F32, I8)
@case("BATCH_MATMUL/hybrid", F32)
def _(c, code, variant=None):
    (rows, depth, columns), turned = c.sizes(3, 20), {"adj_x": c.pick(False, True), "adj_y": c.pick(False, True)}
    # With a second batch axis, the hybrid reference kernel takes the scales of the wrong rows.
    a = c.x([2, 1 if variant else c.pick(1, 3), *[rows, depth][:: -1 if turned["adj_x"] else 1]])
    shape = [*c.pick([], [3], [2, 1]), *[depth, columns][:: -1 if turned["adj_y"] else 1]]
    b = c.constant(c.numbers(shape, I8, -127), 0.01) if variant else c.x(shape)
    c.op(code, [a, b], c.y(c.quantization(0.5 * depth**0.5)), asymmetric_quantize_inputs=c.pick(False, True), **turned)


@case("AVERAGE_POOL_2D MAX_POOL_2D", F32, I8, U8)
def _(c, code):
    x = c.x([c.size(1, 2), c.size(4, 9), c.size(4, 9), c.size(1, 40)], same := c.quantization())
    c.op(code, [x], c.y(same), filter_height=c.size(1, 4), filter_width=c.size(1, 4), **c.window() | c.activation())


@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", F32, I8, U8)
def _(c, code):
    x, mode = c.x([c.size(1, 2), *c.sizes(3, 9)], same := c.quantization()), c.size(0, 2)
    c.op(code, [x, c.sizes(2, 30)], c.y(same), align_corners=mode == 1, half_pixel_centers=mode == 2)


def _pair(c, quantization=None, low=None):
    shape = [*c.sizes(2), c.size(1, 70)]
    return c.x(shape, quantization, low=low), c.x(
        c.pick(shape, shape, shape[2:], [1, shape[1], 1], []), quantization, low=low
    )


@case("ADD SUB MUL", F32, I8, U8, I32)
def _(c, code):
    c.op(code, _pair(c), c.y(c.quantization(0.3 if code == "MUL" else 0.08)), **c.activation())


@case("SQUARED_DIFFERENCE", F32, I8, I32)
@case("PRELU", F32, I8, U8)
def _(c, code):
    c.op(code, _pair(c), c.y(c.quantization(0.3)))


@case("DIV FLOOR_DIV FLOOR_MOD", F32, I32)
@case("POW", F32)
def _(c, code):
    a, b = _pair(c, low=1)
    c.values[0] *= 1 if code == "POW" else c.pick(1, -1)
    c.values[1] *= c.pick(1, -1)
    c.op(code, [a, b], c.y(), **c.activation() if code == "DIV" else {})


@case("MAXIMUM MINIMUM", F32, I8, U8, I32)
@case("LOGICAL_AND LOGICAL_OR", bool)
def _(c, code):
    c.op(code, _pair(c, same := c.quantization()), c.y(same))


@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", F32, I8, U8, I32)
def _(c, code):
    c.op(code, _pair(c), c.y((), bool))


@case("DIV/codes", I8, U8)
def _(c, code, variant):
    a, b = _pair(c)
    (scale,), (zero_point,), _ = c.tensors[b]["quantization"]
    c.values[1] = np.where(c.values[1] == zero_point, c.values[1] ^ 1, c.values[1])
    result = c.quantization(c.tensors[a]["quantization"][0][0] / scale / c.pick(2, 50))
    c.op(code, [a, b], c.y(result), **c.activation())


@case("CAST/limits", F32)
def _(c, code, variant):
    x = c.x([8])
    c.values[0] = F32([-1.5, 300, -200, 1e5, -1e10, 1e30, np.inf, np.nan])
    c.op(code, [x], c.y((), c.pick(I8, U8, np.int16, I32, np.int64)))


@case("ADD_N", F32, I32)
def _(c, code):
    shape = c.sizes(2)
    c.op(code, [c.x(shape) for _ in range(3)], c.y())


@case("SELECT SELECT_V2", F32, I8, I32)
def _(c, code):
    shape, same = c.sizes(3), c.quantization()
    condition = c.x(c.pick(shape, shape[:1] if code == "SELECT" else shape[2:]), (), bool)
    c.op(code, [condition, c.x(shape, same), c.x(shape, same)], c.y(same))


@case("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU HARD_SWISH GELU LOGISTIC TANH", F32, I8, U8)
@case("ELU EXP LOG RSQRT ABS", F32, I8)
@case("SQRT SQUARE SIN COS FLOOR CEIL ROUND", F32)
@case("NEG SIGN", F32, I32)
@case("LOGICAL_NOT", bool)
def _(c, code):
    source, result, low = c.quantization(), c.quantization(0.03), 0.01 if code in ("LOG", "RSQRT", "SQRT") else None
    if c.is_codes:
        least = np.iinfo(c.dtype).min
        result = {"LOGISTIC": (1 / 256, least), "TANH": (1 / 128, least + 128)}.get(code, result)
        source, low = (source[0], least) if low else source, None
    options = {"LEAKY_RELU": {"alpha": c.pick(0.2, 0.01, 1.5, -0.5)}, "GELU": {"approximate": c.pick(False, True)}}
    c.op(code, [c.x([3, 700], source, low=low)], c.y(result), **options.get(code, {}))


@case("QUANTIZE", I8, U8)
def _(c, code):
    dtype, scale = c.pick(F32, I8, U8, np.int16 if c.dtype == I8 else F32), c.scale(0.05)
    x = c.x([2000], {F32: (), I8: (scale, -3), U8: (scale, 125), np.int16: (scale / 256, 0)}[dtype], dtype)
    if dtype == F32 and c.has_ties:
        c.values[0] = np.rint(c.values[0] * 128) / 128
    c.op(code, [x], c.y(c.pick(None, (scale, np.iinfo(c.dtype).min + 125))))


@case("DEQUANTIZE", I8, U8)
@case("CAST", F32, I8, U8, I32, bool)
def _(c, code):
    c.op(
        code,
        [c.x([300], low=0 if code == "CAST" else None)],
        c.y((), c.pick(F32, I32, bool, U8) if code == "CAST" else F32),
    )


@case("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION", F32, I8, U8)
def _(c, code):
    x, least = c.x([*c.sizes(c.size(1, 2)), c.pick(1, 2, 10, 37, 300)]), -128 * (c.dtype == I8)
    result = {"SOFTMAX": (1 / 256, least), "LOG_SOFTMAX": (1 / 16, least + 255)}.get(code, (1 / 128, least + 128))
    options = {"SOFTMAX": {"beta": c.pick(1.0, 1.0, 0.3, 5.0)}, "L2_NORMALIZATION": {"fused_activation_function": 0}}
    c.op(code, [x], c.y(result if c.is_codes else ()), **options.get(code, {}))


@case("SOFTMAX/int16", I8)
def _(c, code, variant):
    c.op(code, [c.x([9, c.size(1, 40)])], c.y((2**-16, -32768), np.int16), beta=1.0)


@case("MEAN SUM REDUCE_MAX REDUCE_MIN", F32, I8, U8, I32)
@case("REDUCE_PROD", F32)
@case("REDUCE_ANY REDUCE_ALL", bool)
def _(c, code):
    x, axes = (
        c.x(c.sizes(4, 3 if code == "REDUCE_PROD" else 7), same := c.quantization()),
        c.pick([1, 2], [-1], [0, 2, 2], [1]),
    )
    y = c.y(c.pick(same, c.quantization(0.03 if code == "MEAN" else 0.3)) if code in ("MEAN", "SUM") else same)
    c.op(code, [x, axes], y, keep_dims=c.pick(False, True))


@case("ARG_MAX ARG_MIN", F32, I8, U8, I32)
def _(c, code):
    dtype = c.pick(I32, np.int64)
    c.op(
        code,
        [c.x([*c.sizes(2), c.size(1, 90)]), [c.pick(-1, -1, 0, 1)]],
        c.y((), dtype),
        output_type=2 if dtype == I32 else 4,
    )


@case("CUMSUM", F32, I32)
def _(c, code):
    c.op(code, [c.x(c.sizes(3)), I32(c.size(-1, 2))], c.y(), exclusive=c.pick(False, True), reverse=c.pick(False, True))


def _strided(c):
    begin, end = ([c.size(-7, 7) for _ in range(3)] for _ in range(2))
    masks = c.pick(
        {},
        {"ellipsis_mask": 2},
        {"new_axis_mask": 1},
        {"shrink_axis_mask": 2},
        {"shrink_axis_mask": 4, "ellipsis_mask": 1},
    )
    strides = [1 if masks.get("shrink_axis_mask", 0) >> at & 1 else c.pick(1, 1, 2, -1, -3) for at in range(3)]
    begin = [c.size(-2, 1) if masks.get("shrink_axis_mask", 0) >> at & 1 else each for at, each in enumerate(begin)]
    return [begin, end, strides], masks | {"begin_mask": c.size(0, 7), "end_mask": c.size(0, 7)}


_MOVES = {
    "RESHAPE": lambda c: c.pick(([[-1, 6, 2]], {}), ([], {"new_shape": [8, -1]})),
    "EXPAND_DIMS": lambda c: ([I32(c.size(-5, 4))], {}),
    "TRANSPOSE": lambda c: ([c.random.permutation(4).tolist()], {}),
    "REVERSE_V2": lambda c: ([[c.size(0, 3)]], {}),
    "TILE": lambda c: ([c.sizes(4, 2)], {}),
    "BROADCAST_TO": lambda c: ([[3, 2, 4, 6, 4]], {}),
    "SLICE": lambda c: ([[0, c.size(0, 2), 1, 0], [-1, 2, c.pick(-1, 3), 4]], {}),
    "STRIDED_SLICE": _strided,
    "PAD": lambda c: ([np.reshape(c.sizes(8, 3), (4, 2)).astype(I32) - 1], {}),
    "MIRROR_PAD": lambda c: ([np.reshape(c.sizes(8, 2), (4, 2)).astype(I32) - 1], {"mode": c.size(0, 1)}),
    "GATHER": lambda c: (
        [np.reshape(c.sizes(6, 3), (2, 3)).astype(I32)],
        {"axis": c.pick(1, 2, -1), "batch_dims": c.size(0, 1)},
    ),
    "GATHER_ND": lambda c: ([np.reshape(c.sizes(6, 2), c.pick((3, 2), (1, 2, 3))).astype(I32) - 1], {}),
    "DEPTH_TO_SPACE": lambda c: ([], {"block_size": 2}),
    "SPACE_TO_DEPTH": lambda c: ([], {"block_size": 2}),
    "SPACE_TO_BATCH_ND": lambda c: ([[3, 2], [[1, 1], c.pick([0, 0], [0, 2])]], {}),
    "BATCH_TO_SPACE_ND": lambda c: ([c.pick([2, 1], [1, 2]), [[1, 0], [0, c.size(0, 2)]]], {}),
}


@case(" ".join(_MOVES), F32, I8, U8, I32)
def _(c, code):
    x, (others, options) = c.x([2, 4, 6, 4], same := c.quantization()), _MOVES[code](c)
    c.op(code, [x, *others], c.y(same), **options)


@case("SQUEEZE", F32, I8)
def _(c, code):
    c.op(code, [c.x([1, 3, 1, 2], same := c.quantization())], c.y(same), squeeze_dims=c.pick([], [0], [-2]))


@case("PADV2", F32, I8, U8)
def _(c, code):
    x = c.x([2, 3], same := c.quantization())
    c.op(code, [x, [[1, 0], [2, 3]], c.x([1], same)], c.y(same))


@case("CONCATENATION PACK", F32, I8, U8, I32)
def _(c, code):
    shape, same = c.sizes(3), c.quantization()
    parts = [c.x(shape, c.pick(None, same) if (code, c.dtype) == ("CONCATENATION", U8) else same) for _ in range(3)]
    c.op(code, parts, c.y(same), axis=c.size(-2, 2), **{"values_count": 3} if code == "PACK" else {})


@case("UNPACK SPLIT SPLIT_V", F32, I8, U8, I32)
def _(c, code):
    x, axis = c.x([2, 3, 3], same := c.quantization()), c.pick(1, -1)
    inputs = {"UNPACK": [x], "SPLIT": [I32(axis), x], "SPLIT_V": [x, [1, -1, 1], I32(axis)]}[code]
    c.op(
        code,
        inputs,
        [c.y(same) for _ in range(3)],
        **{"num": 3, "axis": axis} if code == "UNPACK" else {"num_splits": 3},
    )


@case("TOPK_V2", F32, I8, U8)
def _(c, code):
    c.op(code, [c.x([3, 40], same := c.quantization()), I32(c.size())], [c.y(same), c.y((), I32)])


@case("SHAPE RANK ZEROS_LIKE", F32, I32)
def _(c, code):
    c.op(
        code,
        [c.x(c.sizes(3))],
        c.y((), c.dtype if code == "ZEROS_LIKE" else I32),
        **{"out_type": 2} if code == "SHAPE" else {},
    )


@case("FILL RANGE ONE_HOT", F32, I32)
def _(c, code):
    number = c.dtype.type
    if code == "ONE_HOT":
        c.op(code, [c.x([2, 9], (), I32, -3), I32(40), number(5), number(-1)], c.y(), axis=c.size(-1, 1))
    else:
        c.op(code, [c.sizes(2), c.x([])] if code == "FILL" else [c.x([]), number(60), number(7)], c.y())


@case("EMBEDDING_LOOKUP EMBEDDING_LOOKUP/hybrid", F32)
def _(c, code, variant=None):
    table = c.numbers([51, 9])
    if variant:
        table = c.constant(c.numbers([51, 9], c.pick(I8, U8)), c.scale(0.1, c.pick(None, 51)))
    c.op(code, [c.x([7], (), I32, 0), table], c.y())


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", F32, I8)
@case("UNIDIRECTIONAL_SEQUENCE_LSTM/hybrid", F32)
def _(c, code, variant=None):
    (steps, batch, depth, units), is_time_major = (*c.sizes(2, 4), *c.sizes(2, 30)), c.pick(False, True)
    source, state = c.quantization(0.02), (c.scale(1 / 128), c.size(-20, 20)) if c.is_codes else ()
    x = c.x([steps, batch, depth] if is_time_major else [batch, steps, depth], source)
    scales = c.scale(0.003, 8)
    weights = [
        c.constant(c.numbers(shape, I8, -127), scale) if c.is_codes or variant else c.numbers(shape) / 8
        for scale, shape in zip(scales, [[units, depth]] * 4 + [[units, units]] * 4, strict=True)
    ]
    biases = [
        c.constant(c.numbers([units], I32) * 99, each * source[0]) if c.is_codes else c.numbers([units])
        for each in scales[:4]
    ]
    cell = (np.int16, [batch, units], 2.0 ** c.size(-14, -9)) if c.is_codes else (F32, [batch, units])
    states = [c.tensor(c.dtype, [batch, units], *state, is_variable=True), c.tensor(*cell, is_variable=True)]
    inner = [*(c.tensor(F32, [0]) for _ in range(4)), c.tensor(I8, [0], *state)] if c.is_codes else []
    c.op(
        code, [x, *weights, None, None, None, *biases, None, None, *states, *[None] * 4], c.y(state),
        intermediates=inner,
        fused_activation_function=4, cell_clip=c.pick(0.0, 10.0, 0.7), time_major=is_time_major,
        asymmetric_quantize_inputs=c.pick(False, True),
    )  # fmt: skip


def built(name, dtype, seed):
    CASES[name][0](model := Case(dtype, seed))
    return model


def short_fraction(c, about):
    return c.pick(0.625, 0.75, 0.875) * 2.0 ** round(np.log2(about))


def near_ties(name, dtype, seed):
    """The ratio of its scales is a short fraction, but for a rounding. So the precision of that ratio shows."""
    c = built(name, dtype, 3 * seed + 1)
    _, inputs, (output, *_), *_ = c.operators[-1]
    quantized = [c.tensors[at] for at in inputs if at >= 0 and c.tensors[at]["quantization"]][:2]
    if quantized:
        scales = [each["quantization"][0] for each in quantized]
        scales[-1][:] = scales[-1][0] * 2 ** np.round(np.log2(scales[-1] / scales[-1][0]))
        factors = [float(each[0]) for each in scales]
        product = c.pick(*factors) if name in ("ADD", "SUB") else np.prod(factors)
        result = c.tensors[output]["quantization"][0]
        result[:] = product / short_fraction(c, product / result[0])
    return c
