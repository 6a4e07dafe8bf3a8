"""Seeded random ONNX graphs whose inputs have open axes.

A graph is a chain of motifs: a few nodes each, as exporters write them. They suit most sizes from about 10 on.
Smaller ones often make a model invalid, and that is meant.
"""

import math

import numpy as np
from onnx import helper, numpy_helper
from open_graphs import END, FLOAT, INT32, INT64, POSITIONS, Axis, OpenGraph, like

MOTIFS = {}


class RandomGraph(OpenGraph):
    def __init__(self, seed, motif=None, most_others=2):
        """The named motif, among up to so many others."""
        super().__init__(seed, motif)
        self.motifs = self.rng.choices(list(MOTIFS), k=self.rng.randint(motif is None, most_others))
        if motif:
            self.motifs.insert(self.rng.randint(0, len(self.motifs)), motif)
        n, t, w, c = *map(self.axis, "ntw"), self.pick(1, 3, 8, 16)
        x = self.input(self.pick((n, t, c), (n, t, c), (n, c, t, w), (n, c, t, w), (1, c, t, w), (n, t), (t, n, c)))
        results = []
        for name in self.motifs:
            x = MOTIFS[name](self, x)
            results.append(x)
        self.outputs = list(dict.fromkeys([x.name, *(each.name for each in results if self.chance(0.3))]))
        used = {dim.name for _, dims in self.inputs.values() for dim in dims if isinstance(dim, Axis)}
        self.axes = {name: axis for name, axis in self.axes.items() if name in used}


def motif(function):
    MOTIFS[function.__name__] = function
    return function


@motif
def activation(g, x):
    x = g.sometimes_quantized(x)
    return g.sometimes_quantized(g.op(x.dims, g.pick("Relu", "Neg", "Sigmoid", "HardSwish"), x))


@motif
def broadcast(g, x):
    other = g.fed_like(x, [g.pick(dim, dim, 1) for dim in x.dims])
    if g.chance(0.4):
        x, other = g.quantized(x), g.quantized(other)
    return g.sometimes_quantized(g.op(x.dims, g.pick("Add", "Mul", "Max"), *g.rng.sample([x, other], 2)))


@motif
def broadcast_unrelated(g, x):
    """The other operand's axis has a name of its own, and may be 1 or equal."""
    g.may_pin, axis = True, g.any_axis(x)
    other = g.input((g.axis("u"), *[1] * (x.rank - 1 - axis)))
    return g.op(x.dims_with(axis, like(x.dims[axis], g.axis("u"))), "Add", *g.rng.sample([x, other], 2))


@motif
def mixed_layouts(g, x):
    """A sum of two tensors that lie differently in memory."""
    perm = g.rng.sample(range(x.rank), x.rank)
    turned = g.transposed(x, perm)
    other = g.fed_like(turned, [g.pick(dim, dim, dim, 1) for dim in turned.dims])
    return g.op(turned.dims, "Add", *g.rng.sample([turned, other], 2))


@motif
def outer_sum(g, x):
    x = g.sequence(x)
    dims = (*x.dims[:2], *x.dims[1:])
    return g.op(dims, "Sub", g.node("Unsqueeze", x, [1]), g.node("Unsqueeze", x, [2]))


@motif
def transpose(g, x):
    x = g.shuffled(x)
    return g.op(x.dims, g.pick("Neg", "Identity"), x)


@motif
def merge_axes(g, x):
    x = g.shuffled(x) if g.chance() else x
    if x.rank < 2:
        return g.op((1, *x.dims), "Flatten", x, axis=0)
    at = g.rng.randrange(x.rank - 1)
    a, b = x.dims[at : at + 2]
    merged = a * b if isinstance(a, int) and isinstance(b, int) else like(a, b)
    size = g.pick(-1, None) or g.node("Mul", *g.sizes(x, (at, at + 1)))
    before = [0] * at if g.chance() else g.sizes(x, range(at))
    shape = g.vector(*before, size, *g.sizes(x, range(at + 2, x.rank)))
    y = g.op((*x.dims[:at], merged, *x.dims[at + 2 :]), "Reshape", x, shape)
    return (
        y if g.chance() else g.op(x.dims, "Reshape", g.node("Softmax", y), g.node("Shape", x), allowzero=g.pick(0, 1))
    )


@motif
def windows(g, x):
    """Pads an axis to a multiple, and splits it, as Swin does. The arithmetic is in integers or in floats."""
    x, width = g.sequence(x), g.pick(2, 3, 4)
    size = g.size(x, 1)
    if g.chance():
        extra = g.node("Mod", g.node("Sub", [width], g.node("Mod", size, [width])), [width])
        count = g.node("Div", g.node("Add", size, extra), [width])
    else:
        count = g.node("Cast", g.node("Ceil", g.node("Div", g.node("Cast", size, to=FLOAT), float(width))), to=INT64)
        extra = g.node("Sub", g.node("Mul", count, [width]), size)
    padded = g.node("Pad", x, g.vector(0, 0, 0, 0, extra, 0))
    shape = g.vector(g.size(x, 0), g.pick(count, -1), width, x.dims[2])
    return g.op((x.dims[0], like(x.dims[1]), width, x.dims[2]), "Reshape", padded, shape)


@motif
def scale_by_size(g, x):
    size = g.pick(g.length, lambda x, _: g.node("Size", x), lambda x, _: g.node("ReduceProd", g.node("Shape", x)))
    real = g.node("Cast", g.node("Cast", size(x, g.any_axis(x)), to=g.pick(INT32, INT64)), to=FLOAT)
    real = g.node("Pow", real, 0.5) if g.chance(0.3) else g.node("Sqrt", real)
    return g.op(x.dims, g.pick("Div", "Mul"), g.sometimes_quantized(x), real)


@motif
def slices(g, x):
    axis, step = g.any_axis(x), g.pick(1, 1, 1, 2, 3, -1, -2)
    size = g.size(x, axis)
    half, fewer = g.node("Div", size, [2]), g.node("Sub", size, [3])
    start, end = g.pick([0], [1], [-4], [-END], half, g.node("Neg", half)), g.pick([END], [-1], [7], size, fewer)
    start, end = (start, end) if step > 0 else (end, start)
    return g.op(x.dims_with(axis, like(x.dims[axis])), "Slice", g.sometimes_quantized(x), start, end, [axis], [step])


@motif
def past(g, x):
    """Joins a cache, which may be empty or lie differently in memory."""
    x = g.shuffled(x) if g.chance() else x
    axis = g.any_axis(x)
    dims = x.dims_with(axis, g.axis("p"))
    if all(isinstance(dim, int) or dim.name for dim in dims):
        parts = [g.input(dims), x]
    else:
        parts = [g.op(dims, "Slice", x, [0], g.size(g.input((g.axis("p"),)), 0), [axis]), x]
    parts = parts if g.chance(0.7) else parts[::-1]
    return g.op(x.dims_with(axis, like(x.dims[axis])), "Concat", *parts, axis=axis)


@motif
def split(g, x):
    axis, x = g.any_axis(x), g.sometimes_quantized(x)
    if g.chance():
        parts = g.node("Split", x, axis=axis, num_outputs=3, outputs=3)
    else:
        third = g.node("Div", g.size(x, axis), [3])
        parts = g.node("Split", x, g.vector(third, g.node("Sub", g.size(x, axis), third)), axis=axis, outputs=2)
    return g.op(x.dims, "Concat", *parts[1:], g.node("Neg", parts[0]) if g.chance() else parts[0], axis=axis)


@motif
def pad(g, x):
    axis, mode = g.any_axis(x), g.pick("constant", "constant", "edge", "reflect", "wrap")
    odd = g.node("Mod", g.size(x, axis), [2])
    pads = g.vector(g.pick(0, 1, 2, -1, odd), g.pick(0, 3, -2, odd))
    value = g.pick("", 0.0, 1.5)
    return g.op(x.dims_with(axis, like(x.dims[axis])), "Pad", g.sometimes_quantized(x), pads, value, [axis], mode=mode)


@motif
def tile(g, x):
    axis, source = g.rng.randrange(x.rank), g.any_axis(x)
    count, dim = g.pick((2, like(x.dims[axis])), (g.size(x, source), like(x.dims[axis], x.dims[source])))
    repeats = g.vector(*[count if at == axis else 1 for at in range(x.rank)])
    return g.op(x.dims_with(axis, dim), "Tile", g.sometimes_quantized(x), repeats)


@motif
def expand(g, x):
    """A class token for each sequence. PyTorch writes `expand(n, -1, -1)` with Equal and Where."""
    x = g.sequence(x)
    shape = g.vector(g.size(x, 0), -1, -1)
    ones = g.node("ConstantOfShape", g.node("Shape", shape), value=numpy_helper.from_array(np.int64([1])))
    shape = g.node("Where", g.node("Equal", shape, g.node("Mul", ones, -1)), ones, shape)
    token = g.node("Expand", g.floats(1, 1, x.dims[2]), shape)
    return g.op(x.dims_with(1, like(x.dims[1])), "Concat", token, x, axis=1)


@motif
def repeat_heads(g, x):
    x = g.sequence(x)
    shape = g.vector(g.size(x, 0), 2, *g.sizes(x, (1, 2)))
    return g.op((x.dims[0], 2, *x.dims[1:]), "Expand", g.node("Unsqueeze", x, [1]), shape)


@motif
def ramp(g, x):
    """Rotary angles, from positions that may start after a past."""
    axis = g.any_axis(x)
    start = g.length(g.input((g.axis("p"),)), 0) if g.chance() else 0
    ends = start, g.node("Add", start, g.length(x, axis))
    in_floats = g.node("Range", *[g.node("Cast", end, to=FLOAT) for end in ends], 1.0)
    positions = in_floats if g.chance() else g.node("Range", *ends, 1)
    column = g.node("Reshape", g.node("Cast", positions, to=FLOAT), [-1, *[1] * (x.rank - 1 - axis)])
    return g.op(x.dims, "Mul", x, g.node("Cos", g.node("Mul", column, 0.37)))


def causal_mask(g, rows, columns):
    """From scalars: 0 where a query sees a key, and very negative elsewhere."""
    lag = g.node("Sub", columns, rows)
    if g.chance():
        shape = g.vector(*(g.node("Unsqueeze", size, [0]) for size in (rows, columns)))
        full = g.node("ConstantOfShape", shape, value=numpy_helper.from_array(np.float32([-1e9])))
        return g.node("Trilu", full, g.node("Add", lag, 1))
    queries = g.node("Unsqueeze", g.node("Range", lag, columns, 1), [1])
    return g.node("Where", g.node("Greater", g.node("Range", 0, columns, 1), queries), -1e9, 0.0)


@motif
def triangle(g, x):
    x = x if x.rank > 1 else g.sequence(x)
    if g.chance():
        return g.op(x.dims, "Trilu", x, g.pick(0, -1, g.node("Div", g.length(x, -1), 2)), upper=g.pick(0, 1))
    return g.op(x.dims, "Max", x, g.node("Neg", causal_mask(g, g.length(x, -2), g.length(x, -1))))


@motif
def gather(g, x):
    axis, x = g.any_axis(x), g.sometimes_quantized(x)
    last = g.node("Sub", g.length(x, axis), 1)
    match g.rng.randrange(4):
        case 0 if x.rank > 1:
            return g.op(x.dims[:axis] + x.dims[axis + 1 :], "Gather", x, g.pick(0, -1, last), axis=axis)
        case 1:
            return g.op(x.dims_with(axis, 3), "Gather", x, [0, -1, 0], axis=axis)
        case 2:
            return g.op(x.dims_with(axis, g.axis("p")), "Gather", x, g.input((g.axis("p"),), np.int64), axis=axis)
    return g.op(x.dims, "Gather", x, g.node("Range", last, -1, -1), axis=axis)


@motif
def gather_elements(g, x):
    indices = g.node("Neg", g.node("Cast", g.node("Greater", x, 0.0), to=INT64))
    if x.rank < 2 or g.chance():
        return g.op(x.dims, "GatherElements", x, indices, axis=g.any_axis(x))
    points = g.node("Unsqueeze", g.node("ReduceMin", indices, list(range(1, x.rank)), keepdims=0), [1])
    return g.op((x.dims[0], *x.dims[2:]), "GatherND", x, points, batch_dims=1)


def relaid(g, x):
    """The order of a float sum follows the layout that these leave."""
    changes = mixed_layouts, past, merge_axes, transpose, broadcast, pad, triangle, repeat_heads, gather, slices
    x = g.shuffled(x)
    for change in g.rng.choices(changes, k=g.pick(1, 1, 2)):
        x = change(g, x)
    return x


@motif
def reduce_one(g, x):
    x = g.sometimes_quantized(relaid(g, x))
    axis, op = g.any_axis(x), g.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp")
    y = g.op(x.dims_with(axis, 1), op, x, [axis])
    return y if g.chance() else g.op(x.dims, "Sub", x, y)


@motif
def reduce_several(g, x):
    x = relaid(g, x)
    axes = g.rng.sample(range(x.rank), g.rng.randint(min(2, x.rank), x.rank))
    dims = [1 if at in axes else dim for at, dim in enumerate(x.dims)]
    y = g.op(dims, g.pick("ReduceSum", "ReduceMean"), x, axes)
    return y if g.chance() else g.op(x.dims, "Sub", x, y)


@motif
def softmax(g, x):
    return g.op(x.dims, g.pick("Softmax", "LogSoftmax"), g.sometimes_quantized(x), axis=g.any_axis(x))


@motif
def normalization(g, x):
    if g.chance():
        x = g.sequence(x)
        op, gain = g.pick("LayerNormalization", "RMSNormalization"), g.floats(x.dims[2])
        return g.op(x.dims, op, x, gain, axis=g.pick(-1, -1, 1))
    x = g.images(x)
    gain, channels = abs(g.floats(x.dims[1])), x.dims[1]
    match g.rng.randrange(3):
        case 0:
            return g.op(x.dims, "InstanceNormalization", x, gain, gain)
        case 1:
            return g.op(x.dims, "GroupNormalization", x, gain, gain, num_groups=math.gcd(channels, 2))
    return g.op(x.dims, "BatchNormalization", x, gain, gain, gain, gain)


def heads_of(g, x):
    """As [batch, 2, length, 8]."""
    projected = g.node("MatMul", x, g.floats(x.dims[2], 16))
    shape = g.pick([0, 0, 2, 8], None) or g.vector(g.size(x, 0), g.pick(g.size(x, 1), -1), 2, 8)
    return g.op((x.dims[0], 2, x.dims[1], 8), "Transpose", g.node("Reshape", projected, shape), perm=[0, 2, 1, 3])


def has_plain_batch(x):
    return isinstance(x.dims[0], int) or x.dims[0].name


@motif
def spelled_attention(g, x):
    x = g.sequence(x)
    q, k, v = (heads_of(g, x) for _ in range(3))
    if has_plain_batch(x) and g.chance():
        dims = k.dims_with(2, g.axis("p"))
        k, v = (g.op(k.dims_with(2, like(x.dims[1])), "Concat", g.input(dims), each, axis=2) for each in (k, v))
    maybe = g.quantized if g.chance(0.25) else lambda value: value
    scores = g.op((*q.dims[:3], k.dims[2]), "MatMul", maybe(q), g.transposed(maybe(k), (0, 1, 3, 2)))
    scaled = g.node("Mul", scores, 0.35)
    if g.chance():
        scaled = g.node("Add", scaled, causal_mask(g, g.length(q, 2), g.length(k, 2)))
    mixed = g.op(q.dims, "MatMul", maybe(g.op(scores.dims, "Softmax", scaled)), maybe(v))
    shape = g.vector(*g.sizes(x, (0, 1)), g.pick(16, -1))
    return g.op((*x.dims[:2], 16), "Reshape", g.transposed(mixed, (0, 2, 1, 3)), shape)


@motif
def attention_operator(g, x):
    x = g.sequence(x)
    g.value("scores", (x.dims[0], 2, x.dims[1], x.dims[1]))
    if g.chance(0.4):
        flags = g.node("Cast", g.node("Greater", g.node("ReduceMax", x, [2], keepdims=0), 0.0), to=INT32)
        mask = g.pick("", flags, g.node("ReduceSum", flags, [1], keepdims=0))
        inputs = x, g.floats(x.dims[2], 48), g.floats(48), mask
        return g.op((*x.dims[:2], 16), "com.microsoft.Attention", *inputs, num_heads=2, unidirectional=g.pick(0, 1))
    q = heads_of(g, x)
    k = g.op(q.dims_with(1, 1), "Slice", q, [1], [2], [1]) if g.chance() else heads_of(g, x)
    cache = [g.input(k.dims_with(2, g.axis("p")))] * 2 if has_plain_batch(x) and g.chance() else []
    mask = causal_mask(g, *[g.length(x, 1)] * 2) if g.chance(0.3) else ""
    return g.op(q.dims, "Attention", q, k, k, mask, *cache, is_causal=g.pick(0, 1), left_window_size=g.pick(-1, -1, 3))


@motif
def float_matmul(g, x):
    x, columns = g.arranged(x, rank := min(max(x.rank, 2), 4), rank - 1), g.pick(1, 8, 40)
    dims, depth = (*x.dims[:-1], columns), x.dims[-1]
    if rank == 2:
        return g.op(dims, "Gemm", x, g.floats(columns, depth), g.floats(columns), transB=1)
    return g.op(dims, "MatMul", x, g.floats(depth, columns))


@motif
def qdq_matmul(g, x):
    x, columns = g.sequence(x), g.pick(3, 16, 40)
    product = g.node("MatMul", g.quantized(x), g.weights(x.dims[2], columns, axis=g.pick(None, 1)))
    return g.sometimes_quantized(g.op((*x.dims[:2], columns), "Add", product, g.floats(columns)))


@motif
def dynamic_matmul(g, x):
    x, columns = g.sequence(x), g.pick(3, 16, 40)
    codes, scale, zero_point = g.node("DynamicQuantizeLinear", x, outputs=3)
    sums = g.node("MatMulInteger", codes, g.codes(x.dims[2], columns), zero_point, np.int8(g.pick(0, 2)))
    return g.op((*x.dims[:2], columns), "Mul", g.node("Cast", sums, to=FLOAT), g.node("Mul", scale, 0.004))


@motif
def computed_matmul(g, x):
    """The weights are computed, and the depth may be open. Their batch is the input's, or broadcasts."""
    x = g.shuffled(g.sequence(x))
    other = g.fed_like(x, (g.pick(x.dims[0], 1), *x.dims[1:]))
    if g.chance():
        x, other = g.quantized(x), g.quantized(other)
    dims = (*x.dims[:2], x.dims[1])
    if g.chance(0.2):
        return g.op(dims, "Einsum", x, other, equation="bik,bjk->bij")
    operands = g.rng.sample([x, other], 2)
    return g.op(dims, "MatMul", operands[0], g.transposed(operands[1], (0, 2, 1)))


@motif
def sliced_weights(g, x):
    """Constant weights, of which an open size picks the rows."""
    x = g.shuffled(x)
    x, table = (g.quantized(x), g.weights(POSITIONS, 8)) if g.chance() else (x, g.floats(POSITIONS, 8))
    return g.op((*x.dims[:-1], 8), "MatMul", x, g.node("Slice", table, [0], g.size(x, x.rank - 1), [0]))


def window(g, x):
    sides = x.rank - 2
    taps = [1 if dim == 1 and g.chance(0.8) else g.pick(1, 2, 3, 3) for dim in x.dims[2:]]
    attributes = {"kernel_shape": taps, "strides": [g.pick(1, 1, 2, 3) for _ in taps]}
    if g.chance(0.3):
        return attributes | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    pads = [g.rng.randrange(taps[at % sides]) for at in range(2 * sides)]
    return attributes | {"pads": pads, "dilations": [g.pick(1, 1, 2)] * sides}


def convolved(g, x, op, shape, channels, attributes):
    dims, axis = (x.dims[0], channels, *map(like, x.dims[2:])), g.pick(None, 0) if op == "Conv" else None
    match g.rng.randrange(5):
        case 0:
            return g.op(dims, op, x, g.floats(*shape), g.floats(channels), **attributes)
        case 1 if op == "Conv":
            codes, scale, zero_point = g.node("DynamicQuantizeLinear", x, outputs=3)
            sums = g.node("ConvInteger", codes, g.codes(*shape), zero_point, **attributes)
            return g.op(dims, "Mul", g.node("Cast", sums, to=FLOAT), g.node("Mul", scale, 0.004))
    y = g.op(dims, op, g.quantized(x), g.weights(*shape, axis=axis), g.floats(channels), **attributes)
    return g.sometimes_quantized(y)


@motif
def convolution(g, x):
    x = g.images(x)
    groups, attributes = math.gcd(x.dims[1], g.pick(1, 2)), window(g, x)
    shape = (channels := g.pick(4, 16), x.dims[1] // groups, *attributes["kernel_shape"])
    return convolved(g, x, "Conv", shape, channels, attributes | {"group": groups})


@motif
def depthwise(g, x):
    x = g.images(x)
    channels, attributes = x.dims[1] * g.pick(1, 1, 2), window(g, x)
    return convolved(
        g, x, "Conv", (channels, 1, *attributes["kernel_shape"]), channels, attributes | {"group": x.dims[1]}
    )


@motif
def wide_convolution(g, x):
    """3 by 3, with channels enough for Winograd's method."""
    x = g.arranged(x, 4, 1)
    wide = g.op(x.dims_with(1, 64), "Conv", x, g.floats(64, x.dims[1], 1, 1))
    weights = g.weights(64, 64, 3, 3, axis=0)
    return g.sometimes_quantized(g.op(wide.dims, "Conv", g.quantized(wide), weights, pads=[1, 1, 1, 1]))


@motif
def transposed_convolution(g, x):
    x = g.images(x)
    attributes = window(g, x)
    return convolved(g, x, "ConvTranspose", (x.dims[1], 4, *attributes["kernel_shape"]), 4, attributes)


def pooled(g, x, op, **attributes):
    attributes |= window(g, x) | {"ceil_mode": g.pick(0, 1)}
    dims = (*x.dims[:2], *map(like, x.dims[2:]))
    return g.sometimes_quantized(g.op(dims, op, g.sometimes_quantized(x), **attributes))


@motif
def max_pool(g, x):
    return pooled(g, g.images(x), "MaxPool")


@motif
def average_pool(g, x):
    return pooled(g, g.images(x), "AveragePool", count_include_pad=g.pick(0, 1))


@motif
def global_pool(g, x):
    x = g.sometimes_quantized(g.images(x))
    y = g.op((*x.dims[:2], *[1] * (x.rank - 2)), g.pick("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), x)
    y = g.sometimes_quantized(y)
    return y if g.chance() else g.op(x.dims, g.pick("Mul", "Add"), x, y)


@motif
def resize(g, x):
    x = g.sometimes_quantized(g.images(x))
    sides, transform = range(2, x.rank), g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attributes = {"mode": g.pick("nearest", "linear", "linear", "cubic"), "coordinate_transformation_mode": transform}
    match g.rng.randrange(4):
        case 0:
            target = [np.float32([1, 1, *[g.pick(2, 0.5, 1.5)] * len(sides)])]
        case 1:
            target = ["", g.vector(*g.sizes(x, (0, 1)), *[g.pick(5, 12) for _ in sides])]
        case 2:
            target = ["", g.vector(*g.sizes(x, (0, 1)), *[g.node("Mul", size, [2]) for size in g.sizes(x, sides)])]
        case _:
            reals = g.node("Cast", g.node("Shape", x, start=2), to=FLOAT)
            scaled = g.node("Cast", g.node("Floor", g.node("Mul", reals, 0.7)), to=INT64)
            target = ["", g.vector(g.node("Shape", x, end=2), scaled)]
    return g.op((*x.dims[:2], *map(like, x.dims[2:])), "Resize", x, "", *target, **attributes)


@motif
def position_embedding(g, x):
    """Rows of a table that an open size picks. With fixed sizes they are a constant, and so a bias."""
    x = g.sequence(x)
    is_codes, positions = g.chance(0.6), g.node("Range", 0, g.length(x, 1), 1)
    table = g.weights(POSITIONS, x.dims[2]) if is_codes else g.floats(POSITIONS, x.dims[2])
    match g.rng.randrange(3):
        case 0:
            rows = g.node("Slice", table, [0], g.size(x, 1), [0])
        case 1:
            rows = g.node("Gather", table, positions)
        case _:
            rows = g.node("Gather", table, g.node("Slice", np.arange(POSITIONS)[None], [0], g.size(x, 1), [1]))
    if g.chance(0.2):
        g.may_pin, rows = True, g.pick(g.node("Mul", rows, 0.7), g.node("Expand", rows, g.node("Shape", x)))
    rows = g.sometimes_quantized(g.value(rows, x.dims[1:]))
    return g.sometimes_quantized(g.op(x.dims, "Add", *g.rng.sample([g.quantized(x), rows], 2)))


@motif
def masked_scores(g, x):
    """A float mask that follows from sizes, added to the exact sums of a product."""
    x = g.quantized(g.sequence(x))
    scores = g.op((*x.dims[:2], x.dims[1]), "MatMul", x, g.transposed(x, (0, 2, 1)))
    return g.sometimes_quantized(g.op(scores.dims, "Add", scores, causal_mask(g, *[g.length(x, 1)] * 2)))


@motif
def along_axis(g, x):
    x, axis = g.sometimes_quantized(x), g.any_axis(x)
    match g.rng.randrange(3):
        case 0:
            return g.op(x.dims, "Add", g.node("CumSum", x, axis), x)
        case 1:
            return g.op(x.dims, "Mul", x, g.node("Cast", g.node("ArgMax", x, axis=axis), to=FLOAT))
    count = g.node("Min", g.size(x, axis), [4])
    return g.op(x.dims_with(axis, like()), "Neg", g.node("TopK", x, count, axis=axis, outputs=2)[0])


@motif
def recurrent(g, x):
    """With lengths and a first state that follow from the elements."""
    x, hidden, layout = g.sometimes_quantized(g.sequence(x)), g.pick(1, 5, 16), g.pick(0, 1)
    (op, gates), direction = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick("forward", "reverse", "bidirectional")
    directions, width = 1 + (direction == "bidirectional"), gates * hidden
    weights = [g.pick(g.floats, g.weights)(directions, width, depth) for depth in (x.dims[2], hidden)]
    flags = g.node("Cast", g.node("Greater", g.node("ReduceSum", x, [2], keepdims=0), 0.0), to=INT32)
    lengths = g.node("ReduceSum", flags, [layout], keepdims=0)
    state = g.floats(1, directions, hidden) if layout else g.floats(directions, 1, hidden)
    state = g.node("Mul", g.node("ReduceSum", x, [layout, 2]), state)
    optional = g.pick("", g.floats(directions, 2 * width)), g.pick("", lengths), g.pick("", state)
    settings = {"hidden_size": hidden, "direction": direction, "layout": layout}
    settings |= {"linear_before_reset": g.pick(0, 1)} if op == "GRU" else {}
    y, last = g.node(op, x, *weights, *optional, outputs=2, **settings)
    dims = (x.dims[0], x.dims[1], directions, hidden) if layout else (x.dims[0], directions, x.dims[1], hidden)
    return g.op(dims, "Sub", y, g.node("Unsqueeze", last, [layout]))


@motif
def scatter(g, x):
    """An assignment to every second slice, or to slices that an input chooses."""
    x = g.sometimes_quantized(g.shuffled(x))
    places = g.node("Range", 0, g.length(x, 0), 2) if g.chance() else g.input((g.axis("p"),), np.int64)
    places = places if g.chance() else g.node("Sub", -1, places)
    updates = g.node("Neg", g.node("Gather", x, places))
    y = g.op(x.dims, "ScatterND", x, g.node("Unsqueeze", places, [1]), updates)
    return y if g.chance() else g.op(x.dims, "Sub", y, x)


@motif
def branch(g, x):
    def graph(op):
        name = f"{op}_in_{len(g.nodes)}"
        outputs = [helper.make_tensor_value_info(name, FLOAT, None)]
        return helper.make_graph([helper.make_node(op, [x.name], [name])], name, [], outputs)

    by_size, by_value = g.node("Less", g.length(x, g.any_axis(x)), 3), g.node("Less", g.node("ReduceMax", x), 2.0)
    chosen = g.node("If", g.pick(by_size, by_value), then_branch=graph("Neg"), else_branch=graph("Softmax"))
    return g.op(x.dims, "Add", chosen, x)


@motif
def computed_size(g, x):
    """An axis whose length depends on the elements."""
    axis = g.any_axis(x)
    others = np.int64([at for at in range(x.rank) if at != axis])
    flags = g.node("Greater", g.node("ReduceSum", x, others, keepdims=0, noop_with_empty_axes=1), 0.0)
    dims, count = x.dims_with(axis, like(x.dims[axis])), g.node("ReduceSum", g.node("Cast", flags, to=INT64))
    match g.rng.randrange(4):
        case 0:
            return g.op(dims, "Gather", x, g.node("Squeeze", g.node("NonZero", flags), [0]), axis=axis)
        case 1:
            return g.op(dims, "Neg", g.node("Compress", x, flags, axis=axis))
        case 2:
            return g.op(dims, "Slice", x, [0], count, [axis])
    return g.op(dims, "Gather", x, g.node("Range", 0, g.node("Squeeze", count), 1), axis=axis)
