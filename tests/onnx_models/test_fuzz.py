"""Damaged models, loaded and run in a subprocess: each either works or raises ModelError.

`python tests/onnx_models/test_fuzz.py START STOP` tries any range of seeds.
"""

import faulthandler
import random
import subprocess
import sys
import traceback
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from exact8 import InferenceSession, ModelError
from exact8.graph.registry import OPERATORS
from exact8.plan import binding, memory

SEEDS = 1000
HANG_SECONDS = 60
MEMORY_BYTES = 64 << 20

SOURCES = [
    """(float[n, 4, 6, 6] x) => (float[n, 3] y)
    <float s = {0.05}, uint8 z = {120}, int8[4, 2, 3, 3] w, float[4] ws, int8[4] wz, float[4] b, int8[3, 4] m,
     float lo = {0}, float hi = {6}, int8[4, 1, 3, 3] dw>
    { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  k = DequantizeLinear<axis = 0>(w, ws, wz)
      c = Conv<group = 2, pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1]>(d, k, b)
      a = Add(c, d)  r = Clip(a, lo, hi)  rq = QuantizeLinear(r, s, z)  rd = DequantizeLinear(rq, s, z)
      dk = DequantizeLinear(dw, s)  e = Conv<group = 4, auto_pad = "SAME_UPPER">(rd, dk)
      g = GlobalAveragePool(e)  f = Flatten<axis = 1>(g)  md = DequantizeLinear(m, s)
      y = Gemm<transB = 1, alpha = 0.5>(f, md) }""",
    """(int64[n, 5] ids) => (float[n, 5, 8] y)
    <float[9, 8] table, float[8] gain, int8[8, 8] w, int8[8] wz, int64[4] heads = {0, 0, 2, 4}>
    { e = Gather<axis = 0>(table, ids)  l = LayerNormalization<axis = -1, epsilon = 0.001>(e, gain, gain)
      q, s, z = DynamicQuantizeLinear(l)  i = MatMulInteger(q, w, z, wz)  f = Cast<to = 1>(i)  p = Mul(f, s)
      h = Reshape(p, heads)  a = Transpose<perm = [0, 2, 1, 3]>(h)  b = Transpose<perm = [0, 2, 3, 1]>(h)
      scores = MatMul(a, b)  weights = Softmax<axis = -1>(scores)  mixed = MatMul(weights, a)
      shape = Shape(e)  back = Reshape(mixed, shape)  y = Erf(back) }""",
    """(float[n, 3, 7, 7] x, uint8[1, 2, 6] codes) => (float[] y, int32[] sums)
    <float[2, 3, 2, 2] w, int64[1] axes = {1}, uint8[3, 2, 2] k, uint8 z = {3}>
    { c = Conv<kernel_shape = [2, 2]>(x, w)
      m = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, dilations = [1, 1]>(c)
      a = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 0>(m)
      r = ReduceSum<keepdims = 1>(a, axes)  y = Div(a, r)  sums = ConvInteger<pads = [1, 0]>(codes, k, z, z) }""",
    """(float[n, 6] x, int64[2] size, bool flag) => (float[] y, int64[] steps)
    <int64[1] start = {1}, int64[1] end = {-1}, int64[1] axis = {1}, int64[1] step = {2}, int64[2] parts = {2, 4},
     int64 zero = {0}, int64 one = {1}>
    { a, b = Split<axis = 1>(x, parts)  c = Concat<axis = 1>(b, a)  s = Slice(c, start, end, axis, step)
      u = Unsqueeze(s, axis)  v = Squeeze(u, axis)  e = Expand(v, size)  fill = ConstantOfShape(size)
      less = Less(e, fill)  w = Where(less, e, fill)  count = Size(w)
      r = Range(zero, count, one)  steps = Div(r, count)
      y = If(flag) <then_branch = yes () => (float[] t) { t = Relu(w) },
                    else_branch = no () => (float[] n) { n = Pow(w, e) }> }""",
    """9 (float[n, 2, 3, 3] x) => (float[] y, int64[] i)
    <float[4] scales = {1, 1, 2, 1.5}>
    { u = Upsample(x, scales)  p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 0.5>(u)  c = Clip<min = 0.0>(p)
      s = Slice<starts = [1], ends = [4], axes = [2]>(c)  d = Dropout<ratio = 0.5>(s)  y, i = TopK<k = 2>(d) }""",
    """(float[n, 6] x, int64[n] labels) => (float[] y, int64[] count)
    <int64 size = {4}, int64 at = {-2}, int64[2] parts = {2, 4}>
    { s = SplitToSequence<axis = 1>(x, size)  a = SequenceAt(s, at)  count = SequenceLength(s)
      t = SplitToSequence<axis = -1>(x, parts)  more = SequenceInsert(t, a)  c = ConcatFromSequence<axis = 1>(more)
      m = MeanVarianceNormalization<axes = [1]>(c)  y = SoftmaxCrossEntropyLoss<ignore_index = 1>(m, labels) }""",
]
INTEGERS = [0, 1, 1, 2, 2, 3, 4, 5, 7, -1, -1, -2, -3, 255, 2**16, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 1e-42, 3e38, float("inf"), float("-inf"), float("nan")]
DTYPES = ["float32", "float64", "float16", "bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def values(rng, shape, dtype):
    return np.random.default_rng(rng.getrandbits(32)).integers(1, 3, shape).astype(dtype)


def small_shape(rng):
    return [rng.choice([0, 1, 1, 2, 3, 4, 8]) for _ in range(rng.randrange(5))]


def parsed(source):
    """The text may start with its opset. A constant that it only declares gets values here."""
    opset, _, rest = source.partition("(")
    opsets = f'["": {opset or 17}, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: {opsets}> main ({rest}")
    for value in model.graph.value_info:
        array = values(random.Random(0), *declared(value))
        model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    del model.graph.value_info[:]
    return model


def declared(value):
    tensor = value.type.tensor_type
    shape = [size.dim_value if size.HasField("dim_value") else 2 for size in tensor.shape.dim]
    return shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def change_attribute(rng, model):
    node = rng.choice(model.graph.node)
    known = [name for entry in OPERATORS.get(node.op_type, ()) for name in entry.attributes]
    name = rng.choice([*known, *(attribute.name for attribute in node.attribute), "axes"])
    old = next((attribute for attribute in node.attribute if attribute.name == name), None)
    if old and old.ints and rng.random() < 0.7:
        old.ints[rng.randrange(len(old.ints))] = rng.choice(INTEGERS)
        return
    if old:
        node.attribute.remove(old)
    numbers = rng.choices(INTEGERS, k=rng.randint(1, 4))
    value = rng.choice([numbers, numbers[0], numbers[0], rng.choice(FLOATS), rng.choice(["VALID", "SAME_LOWER", ""])])
    if rng.random() < 0.9:
        node.attribute.append(helper.make_attribute(name, value))


def change_constant(rng, model):
    tensor = rng.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor).copy()
    match rng.randrange(3):
        case 0 if array.size:
            odd = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
            array.flat[rng.randrange(array.size)] = odd.astype(array.dtype)
        case 1:
            array = array.astype(rng.choice(DTYPES))
        case _:
            array = values(rng, changed_shape(rng, list(array.shape)), array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def changed_shape(rng, shape):
    if not shape or rng.random() < 0.4:
        return small_shape(rng)
    shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 3, 17])
    return shape


def change_input(rng, model):
    value = rng.choice(model.graph.input)
    shape, dtype = declared(value)
    shape, dtype = (changed_shape(rng, shape), dtype) if rng.random() < 0.7 else (shape, np.dtype(rng.choice(DTYPES)))
    value.CopyFrom(helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(dtype), shape))


def feed_constant(rng, model):
    if len(model.graph.initializer) > 1:
        tensor = model.graph.initializer.pop(rng.randrange(len(model.graph.initializer)))
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def rewire(rng, model):
    graph, node = model.graph, rng.choice(model.graph.node)
    names = ["", *(each.name for each in (*graph.input, *graph.initializer))]
    name = rng.choice(names + [output for each in graph.node for output in each.output])
    match rng.randrange(8):
        case 0:
            node.input.append(name)
        case 1:
            del node.input[-1:]
        case 2:
            node.output.append(rng.choice(["extra", "", name]))
        case 3:
            graph.output.append(onnx.ValueInfoProto(name=name))
        case _ if node.input:
            node.input[rng.randrange(len(node.input))] = name


def change_operator(rng, model):
    """The node's result becomes the only output, so that it runs even if its readers cannot."""
    node = rng.choice(model.graph.node)
    node.domain, _, node.op_type = rng.choice(
        sorted(op for op in OPERATORS if not op.startswith(("tf.", "tflite.")))
    ).rpartition(".")
    del node.attribute[:]
    del model.graph.output[:]
    model.graph.output.append(onnx.ValueInfoProto(name=node.output[0]))


def change_opset(rng, model):
    model.opset_import[0].version = rng.choice([0, 7, 9, 10, 11, 12, 13, 18, 21, 23, 1000])


def change_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 1, 0, 9])] = [rng.choice([rng.randrange(256), data[at] ^ 1, 0, 255])]
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


MUTATIONS = [
    *[change_attribute, change_constant, rewire, change_operator] * 2,
    change_input,
    feed_constant,
    change_opset,
]


def case(seed):
    """A damaged model, and feeds for it."""
    rng = random.Random(seed)
    model, in_bytes = parsed(rng.choice(SOURCES)), rng.random() < 0.2
    with np.errstate(all="ignore"):
        for mutate in rng.choices(MUTATIONS, k=0 if in_bytes else rng.choice([1, 1, 2, 3])):
            mutate(rng, model)
    data = model.SerializeToString()
    return change_bytes(rng, data) if in_bytes else data, feeds_for(rng, model)


def feeds_for(rng, model):
    return {value.name: values(rng, *declared(value)) for value in model.graph.input}


def try_seeds(start, stop):
    """Prints each seed before it is tried, so that a crash names it, and then what came of it."""
    faulthandler.enable()
    warnings.simplefilter("error")
    memory.MAX_BYTES = binding.MAX_BYTES = MEMORY_BYTES  # A valid model of many gigabytes would only be slow.
    for seed in range(start, stop):
        data, feeds = case(seed)
        print(seed, end=" ", flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            InferenceSession(data, threads=2).run(None, feeds)
            print("ran")
        except ModelError:
            print("refused")
        except Exception:
            print("failed")
            print(f"seed {seed}: {traceback.format_exc(-4)}", file=sys.stderr)


@pytest.mark.parametrize("source", SOURCES, ids=range(len(SOURCES)))
def test_undamaged_models_run(source):
    model = parsed(source)
    outputs = InferenceSession(model).run(None, feeds_for(random.Random(0), model))
    assert [output.size > 0 for output in outputs] == [True] * len(model.graph.output)


def test_damaged_models_run_or_are_refused():
    command = [sys.executable, __file__, "0", str(SEEDS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-20:]
    assert min(done.stdout.count("ran"), done.stdout.count("refused")) > SEEDS // 10


if __name__ == "__main__":
    try_seeds(*map(int, sys.argv[1:]))
