"""Elementwise operators in float64, BitCast, and booleans whose bytes are not 0 and 1."""

import hashlib
import itertools
import math

import numpy as np
import onnx
import pytest
from onnx import helper
from text_models import Model

from exact8 import InferenceSession, ModelError
from exact8.numerics import bfloat16

FUNCTIONS = (
    "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Expm1 Log1p Exp Log Sin Cos Tanh Erf Sigmoid Softplus Gelu Shrink"
)
HASHES = {
    "float16": "4cff1903f566f1f0da75387f8eed429c",
    "float32": "d4dc8bcc746dcba4f51fcd08bea7cf78",
    "float64": "72e12a84272e9d84eb36bed853474e67",
}


@pytest.mark.parametrize("dtype", HASHES)
def test_the_functions_hash(isa, dtype):
    names = FUNCTIONS.split()
    steps = np.arange(-500, 501)
    x = np.concatenate([steps / 499, steps / 7, steps * 129.5]).astype(dtype)
    nodes = " ".join(f"{name.lower()} = {name}(x)" for name in names) + " size = Abs(x) power = Pow(size, sin)"
    outputs = Model(nodes, outputs=f"{FUNCTIONS.lower()} power", opset=29, x=x).ours()
    assert hashlib.sha256(b"".join(output.tobytes() for output in outputs)).hexdigest()[:32] == HASHES[dtype]


@pytest.mark.parametrize(
    ("node", "reference"),
    [
        ("Elu(x)", lambda x: x if x > 0 else math.expm1(x)),
        ("Celu<alpha = 2.0>(x)", lambda x: x if x > 0 else 2 * math.expm1(x / 2)),
        ("Selu<alpha = 2.0, gamma = 3.0>(x)", lambda x: 3 * x if x > 0 else 6 * math.expm1(x)),
        ("HardSigmoid<alpha = 0.25>(x)", lambda x: min(max(x / 4 + 0.5, 0), 1)),
        ("HardSwish(x)", lambda x: x * min(max(x / 6 + 0.5, 0), 1)),
        ("Gelu(x)", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        (
            'Gelu<approximate = "tanh">(x)',
            lambda x: x / (1 + math.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
        ),
        ("Mish(x)", lambda x: x * math.tanh(math.log1p(math.exp(x)))),
        ("Swish(x)", lambda x: x / (1 + math.exp(-x))),
        ("Pow(base, x)", lambda x: 1.7**x),
        ("Shrink<bias = 0.25, lambd = 1.0>(x)", lambda x: x - math.copysign(0.25, x) if abs(x) > 1 else 0),
    ],
)
def test_float64(node, reference):
    x = np.linspace(-5, 5, 101)
    (y,) = Model(f"y = {node}", opset=24, x=x, base=np.array(1.7)).ours()
    np.testing.assert_allclose(y, list(map(reference, x)), 2e-15, 1e-15)


def test_shrink_on_integers():
    Model("y = Shrink<bias = 1.0, lambd = 1.5>(x)", x=np.int8([-128, -2, -1, 1, 2])).check(np.int8([-127, -1, 0, 0, 1]))


@pytest.mark.parametrize("live", ["x", ""])
@pytest.mark.parametrize("types", [("u2", "f2", bfloat16()), ("i4", "f4"), ("u8", "f8"), ("i1", "u1")], ids=str)
def test_bit_cast_keeps_every_bit(isa, types, live):
    data = b"\xff" * 7 + b"\x7f" + np.random.default_rng(0).bytes(4000)
    for source, target in itertools.product(map(np.dtype, types), repeat=2):
        nodes = f"y = BitCast<to = {helper.np_dtype_to_tensor_dtype(target)}>(x)"
        (y,) = Model(nodes, live, opset=26, x=np.frombuffer(data, source)).ours()
        assert (y.dtype, y.tobytes()) == (target, data)


@pytest.mark.parametrize(("real", "to"), [("f2", 4), (bfloat16(), 4), ("f4", 12)])
def test_bit_cast_among_other_nodes(real, to):
    x = np.arange(1, 7).reshape(2, 3).astype(real)
    bits = np.dtype(f"u{x.itemsize}")
    nodes = f"""sums = Add(x, x) bits = BitCast<to = {to}>(sums) turned = Transpose(bits) y = BitwiseXor(turned, sign)
        back = BitCast<to = {helper.np_dtype_to_tensor_dtype(x.dtype)}>(y) z = Add(back, back)"""
    y, z = Model(nodes, outputs="y z", opset=26, x=x, sign=bits.type(1 << 8 * x.itemsize - 1)).ours()
    assert y.tolist() == (-x - x).T.view(bits).tolist()
    assert (z.dtype, z.tolist()) == (x.dtype, (x.T.astype("f4") * -4).tolist())


def test_bit_cast_refuses_another_size():
    with pytest.raises(ModelError, match="cannot read float32 as int64"):
        Model("y = BitCast<to = 7>(x)", opset=26, x=1.0).ours()


@pytest.mark.parametrize("source", ["feed", "strided feed", "list", "initializer", "BitCast"])
def test_any_byte_but_zero_is_true(source):
    data = np.uint8([[255, 0, 2, 1]])
    nodes = """real = Cast<to = 1>(x) copy = Identity(x) no = Not(x) equal = Equal(x, yes) xor = Xor(x, yes)
        most = ReduceMax<keepdims = 0>(x) picked = Where(x, x, no) byte = BitCast<to = 2>(x)"""
    names, given = "real copy no equal xor most picked byte", data.view(bool)
    if source == "BitCast":
        results = Model(f"x = BitCast<to = 9>(data) {nodes}", "data", names, 26, data=data, yes=True).ours()
    elif source == "initializer":
        proto = onnx.load_from_string(Model(nodes, "yes", names, 26, x=given, yes=True).data)
        proto.graph.initializer[0].raw_data = data.tobytes()
        results = InferenceSession(proto).run(None, {"yes": np.array(True)})
    else:
        feed = {"feed": given, "strided feed": data.repeat(2, 1).view(bool)[:, ::2], "list": list(given)}[source]
        results = Model(nodes, "x", names, 26, x=given, yes=True).ours(x=feed)
    same, opposite = [[1, 0, 1, 1]], [[0, 1, 0, 0]]
    numbers = [(x.view("u1") if x.dtype == bool else x).tolist() for x in results]
    assert numbers == [same, same, opposite, same, opposite, 1, [[1] * 4], same]
    assert data.tolist() == [[255, 0, 2, 1]]
