"""The life of a layer: odd arrays, `out`, windows, threads and new shapes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from support import as_tuple, assert_same, random_codes, spoiled

import exact8
from exact8 import Quantization, jit
from exact8.runtime import BoundProgram

from .cases import EXAMPLES, Case, example

each_example = pytest.mark.parametrize("name", EXAMPLES)


def sliced(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def backwards(array):
    return np.flip(np.flip(array).copy())


def transposed(array):
    return np.asfortranarray(array)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


def broadcast(array):
    return np.broadcast_to(array[:1], array.shape)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


WRITABLE = [sliced, backwards, transposed, unaligned]


@each_example
def test_odd_arrays_give_the_result_of_clean_ones(isa, name):
    for layout in [*WRITABLE, broadcast, read_only, byte_swapped]:
        case = example(name).with_operands(layout)
        expected = case.with_operands(lambda array: np.array(array, array.dtype.name, order="C")).expected()
        assert_same(case.configure().run(*case.inputs), expected)
        assert_same(case.call(), expected)


@each_example
def test_no_rows(isa, name):
    example(name, rows=0).check()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 0, 0), (3, 0, 5), (3, 4, 0)])
def test_empty_sums_and_channels(isa, rows, depth, columns):
    a, b, bias = np.ones((rows, depth), "u1"), np.ones((depth, columns), "i1"), np.arange(columns, dtype="i4")
    Case("matmul", {"a": a, "b": b, "bias": bias}, {}).check()
    Case("conv2d", {"x": a[None, None], "weights": b[None, None], "bias": bias}, {"padding": 1}).check()
    operands = {"x": a.astype("f4"), "weights": b.T, "bias": bias.astype("f4")}
    Case("hybrid_fully_connected", operands, {"weight_scale": 1}).check()
    Case("quantize_symmetric", {"x": a.astype("f4")}, {}).check()


@each_example
def test_large_inputs_are_shared_between_threads(isa, name, monkeypatch):
    used, run = set(), BoundProgram.run
    monkeypatch.setattr(BoundProgram, "run", lambda self, *arrays: (used.add(self._threads), run(self, *arrays)))
    example(name, rows=403 if name in ("matmul", "batched", "conv2d", "depthwise") else 3001).check()
    assert used >= {1, 2, 5}


def test_one_row_is_shared_by_columns(isa):
    rng = np.random.default_rng(0)
    Case("matmul", {"a": random_codes(rng, (1, 1023), "i1"), "b": random_codes(rng, (1023, 1501), "i1")}, {}).check()


def assert_windows_make_the_whole(case, layout):
    layer, expected = case.configure(), case.expected()
    count = int(np.prod(as_tuple(expected)[0].shape[:-1]))
    windows = list(pairwise(sorted([0, 1, count, *np.random.default_rng(0).integers(0, count, 7)])))
    out = spoiled(expected, layout)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda rows: layer.run(*case.inputs, out=out, rows=rows, threads=1 + rows[0] % 2), windows))
    assert_same(out, expected)

    out, wanted = spoiled(expected, layout), spoiled(expected)
    layer.run(*case.inputs, out=out, rows=range(1, count - 2))
    for partial, whole in zip(as_tuple(wanted), as_tuple(expected), strict=True):
        partial.reshape(count, -1)[1:-2] = whole.reshape(count, -1)[1:-2]
    assert_same(out, wanted)


@each_example
@pytest.mark.parametrize("layout", [np.array, *WRITABLE])
def test_windows_fill_their_own_rows(isa, name, layout):
    assert_windows_make_the_whole(example(name, rows=45), layout)


@pytest.mark.parametrize(("a", "b"), [((9, 5, 8), (8,)), ((8,), (9, 8, 5)), ((3, 1, 5, 8), (4, 8, 6))])
def test_windows_of_vectors_and_broadcast_batches(isa, a, b):
    rng = np.random.default_rng(0)
    case = Case("matmul", {"a": random_codes(rng, a, "u1"), "b": random_codes(rng, b, "i1")}, {})
    assert_windows_make_the_whole(case, np.array)


@each_example
def test_out_may_be_strided(name):
    case = example(name)
    for layout in WRITABLE:
        out = spoiled(case.expected(), layout)
        assert_same(case.configure().run(*case.inputs, out=out), case.expected())


@each_example
@pytest.mark.parametrize("shift", [0, 40])
def test_out_may_overlap_an_input(isa, name, shift):
    case = example(name, rows=45)
    for index, array in enumerate(case.inputs):
        first, *others = as_tuple(case.configure().empty_output(*case.inputs))
        memory, inputs = bytearray(array.nbytes + first.nbytes + shift), case.inputs
        inputs[index] = np.ndarray(array.shape, array.dtype, memory)
        inputs[index][...] = array
        first = np.ndarray(first.shape, first.dtype, memory, shift)
        assert_same(case.configure().run(*inputs, out=(first, *others) if others else first), case.expected())


@each_example
def test_a_layer_keeps_nothing_of_the_callers(isa, name):
    case, other = example(name), example(name)
    layer = case.configure()
    quants = [option for option in case.options.values() if isinstance(option, Quantization)]
    given = [*case.operands.values(), *case.options.values(), *(v for q in quants for v in (q.scale, q.zero_point))]
    for array in given:
        if isinstance(array, np.ndarray):
            array[...] = 1
    first = layer.run(*other.inputs)
    layer.run(*case.inputs)
    assert_same(first, other.expected())


def test_scales_may_be_any_array_like():
    scale = np.array([0.5, 2.0])
    operator, x = exact8.Dequantize(x_quant=Quantization(memoryview(scale))), np.ones(2, "i1")
    assert operator.validate(x)
    layer = operator.configure(x)
    scale[...] = 1
    assert layer.run(x).tolist() == [0.5, 2.0]


@each_example
def test_new_shapes_compile_nothing(isa, name, monkeypatch):
    needed, address = set(), jit.address
    monkeypatch.setattr(jit, "address", lambda kernel: needed.add(kernel) or address(kernel))
    case = example(name)
    layer = case.configure()
    layer.run(*case.inputs)
    at_first = set(needed)
    for rows in (1, 2, 9, 130):
        inputs = dict(zip(layer._names, example(name, rows).inputs, strict=True))
        assert_same(layer.run(**inputs), Case(case.function, case.operands | inputs, case.options).expected())
    assert needed == at_first


def test_a_layer_can_be_copied_but_not_pickled():
    case = example("matmul")
    layer = case.configure()
    assert_same(copy.copy(copy.deepcopy(layer)).run(*case.inputs), case.expected())
    with pytest.raises(TypeError, match="configure it where"):
        pickle.dumps(layer)
