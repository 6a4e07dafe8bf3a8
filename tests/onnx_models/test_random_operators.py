"""The random operators: their generator, their distributions, and what a seed promises."""

import json
import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python
from text_models import Model
from typer.testing import CliRunner

from exact8 import InferenceSession, ModelError
from exact8.cli import app
from exact8.graph.calls import Call
from exact8.graph.model import Node
from exact8.graph.seeds import RandomKeys, set_seed
from exact8.graph.tracing.trace import ModelResources
from exact8.isa import current_isa

COUNT = 200_000
ZEROS = np.zeros((3, 37), np.float32)
# The test vectors that Threefry's authors give, as key, counter and result.
KNOWN_ANSWERS = [
    (0, 0, 0x99BA4EFE_6B200159),
    (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
    (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
]


@pytest.fixture(autouse=True)
def _seeded():
    set_seed(1)
    yield
    set_seed(None)


def threefry(key, counter):
    keys = [key % 2**32, key >> 32, (key % 2**32) ^ (key >> 32) ^ 0x1BD11BDA]
    a, b = counter % 2**32, (counter >> 32) % 2**32
    for group in range(6):
        a, b = (a + keys[group % 3]) % 2**32, (b + keys[(group + 1) % 3] + group) % 2**32
        for turn in () if group == 5 else [(13, 15, 26, 6), (17, 29, 16, 24)][group % 2]:
            a = (a + b) % 2**32
            b = ((b << turn | b >> 32 - turn) % 2**32) ^ a
    return b << 32 | a


def with_key(op, key, counter, **attributes):
    call = Call(Node(op, "node", ["key"], ["y"], attributes))
    return call.evaluate(ModelResources(current_isa(), 2), [np.array([key, counter], np.uint64)])[0]


def distance(samples, cdf):
    """Kolmogorov and Smirnov's, scaled so that it passes 2 once in 1,500 tries."""
    ordered = np.sort(samples.astype(np.float64), None)
    return np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max() * math.sqrt(ordered.size)


def correlation(a, b):
    """In standard errors."""
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) * math.sqrt(a.size)


def draws(model, runs=3):
    return [b"".join(y.tobytes() for y in model.ours()) for _ in range(runs)]


@pytest.mark.parametrize(("key", "counter", "first"), KNOWN_ANSWERS)
def test_the_generator_is_threefry(isa, key, counter, first):
    bits = [threefry(key, counter + index) for index in range(43)]
    assert bits[0] == first
    uniform = with_key("RandomUniform", key, counter, shape=(43,), dtype=11)
    assert uniform.tolist() == [((word >> 12) + 0.5) / 2**52 for word in bits]
    high, low = np.array(bits, np.uint64) >> 33, np.array(bits, np.uint64).astype(np.int32)
    normal = np.sqrt(-2 * np.log((high + 0.5) / 2**31)) * np.sin((low + 0.5) * np.pi / 2**32)
    np.testing.assert_allclose(with_key("RandomNormal", key, counter, shape=(43,)), normal, atol=2e-6)


@pytest.mark.parametrize(("number", "dtype"), [(1, np.float32), (11, np.float64)])
def test_normal_and_uniform_distributions(number, dtype):
    nodes = f"""y = RandomNormal<shape = [{COUNT}], mean = 3.0, scale = 2.0, dtype = {number}>()
        z = RandomUniformLike<low = -1.0, high = 3.0>(y)"""
    y, z = Model(nodes, "", "y z").ours()
    assert (y.dtype, z.dtype, y.shape, z.shape) == (dtype, dtype, (COUNT,), (COUNT,))
    assert distance(y, np.vectorize(lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2)) < 2
    assert distance(z, lambda x: (x + 1) / 4) < 2
    assert 3.8 < np.abs(y - 3).max() / 2 < 6
    assert max(correlation(y, z), correlation(y[1:], y[:-1]), correlation(z[1:], z[:-1])) < 4


def test_a_uniform_number_never_rounds_to_its_upper_end():
    (y,) = Model("y = RandomUniform<shape = [999], low = 16777214.0, high = 16777216.0>()", "").ours()
    assert set(y.tolist()) == {16777214, 16777215}


def test_bernoulli():
    chances = np.array([0, 0.1, 0.5, 1], np.float32)
    (y,) = Model("y = Bernoulli<dtype = 9>(x)", x=np.tile(chances, (COUNT // 4, 1))).ours()
    assert y.dtype == bool
    assert (np.abs(y.mean(0) - chances) <= 4 * np.sqrt(chances * (1 - chances) / len(y))).all()


def test_multinomial():
    chances = np.array([[0.1, 0, 0.6, 0.3], [0.25, 0.25, 0.5, 0]])
    with np.errstate(divide="ignore"):
        logits = (np.log(chances) + np.array([[0], [500]])).astype(np.float32)
    (y,) = Model("y = Multinomial<sample_size = 40000>(x)", x=logits).ours()
    assert (y.dtype, y.shape) == (np.int32, (2, 40000))
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / 40000
    assert (np.abs(shares - chances) <= 4 * np.sqrt(chances * (1 - chances) / 40000)).all()
    (y,) = Model("y = Multinomial<dtype = 7>(x)", x=np.array([[np.nan] * 3, [-np.inf] * 3], np.float32)).ours()
    assert y.dtype == np.int64
    assert ((y >= 0) & (y < 3)).all()


@pytest.mark.parametrize("live", ["x", "x ratio mode"])
def test_dropout_in_training(live):
    x = np.arange(1, 40001, dtype=np.float32).reshape(200, 200)
    y, mask = Model("y, mask = Dropout(x, ratio, mode)", live, "y mask", x=x, ratio=0.75, mode=True).ours()
    np.testing.assert_array_equal(y, x * mask * 4)
    assert abs(mask.mean() - 0.25) < 0.01
    Model("y = Dropout(x, ratio, mode)", live, x=x, ratio=0.75, mode=False).check(x)


def test_twins_on_constants_are_independent_and_new_in_each_run():
    model = Model("y = RandomNormalLike(c) z = RandomNormalLike(c)", "", "y z", c=np.zeros(9999, np.float32))
    (y, z), (later, _) = model.ours(), model.ours()
    assert max(correlation(y, z), correlation(y, later), correlation(z, later)) < 4


def test_a_seed_restarts_old_and_new_sessions():
    nodes = "y = RandomNormalLike(x) z = RandomUniformLike<seed = 4.0>(x)"
    old = Model(nodes, "x", "y z", x=ZEROS)
    expected = draws(old)
    assert len(set(expected)) == 3
    set_seed(1)
    assert draws(old) == expected
    set_seed(np.int64(1))
    assert draws(Model(nodes, "x", "y z", x=ZEROS)) == expected
    set_seed(2)
    assert set(draws(old)).isdisjoint(expected)
    with pytest.raises(TypeError, match="seed must be an integer"):
        set_seed(1.5)


def test_a_nodes_own_seed_gives_each_session_one_sequence():
    first, second, other = (Model(f"y = RandomNormalLike<seed = {n}>(x)", x=ZEROS) for n in (0.0, 0.0, 0.5))
    expected = draws(first)
    assert len(set(expected)) == 3
    assert draws(second) == expected
    assert set(draws(other)).isdisjoint(expected)
    set_seed(None)
    first.session = pickle.loads(pickle.dumps(first.session))
    assert draws(first) == expected


def test_explain_other_models_and_the_choice_of_outputs_change_nothing():
    model = Model("y = RandomNormalLike<seed = 1.0>(x) w = RandomNormalLike(x) z = Bernoulli(w)", "x", "y w z", x=ZEROS)
    expected = [model.ours() for _ in range(2)]
    set_seed(1)
    np.testing.assert_array_equal(model.session.run(["z"], model.feeds)[0], expected[0][2])
    assert not any("numpy" in step for step in model.steps())
    Model("y = Dropout(x, ratio, mode)", x=ZEROS, ratio=0.5, mode=False).ours()
    np.testing.assert_array_equal(model.ours(), expected[1])


def test_the_bits_follow_from_the_position_alone(isa, monkeypatch):
    x = np.zeros((2, 150, 70), np.float32)
    model = Model("t = Transpose<perm = [0, 2, 1]>(x) n = RandomNormalLike(t) y = Add(t, n)", x=x)
    results = []
    for threads in (1, 3):
        set_seed(5)
        results += InferenceSession(model.data, threads=threads).run(None, model.feeds)
    monkeypatch.setenv("EXACT8_ISA", "portable")
    set_seed(5)
    (flat,) = Model(f"y = RandomNormal<shape = [{x.size}]>()", "").ours()
    assert [y.tobytes() for y in results] == [flat.tobytes()] * 2


def test_one_plan_serves_every_size():
    model = Model("s = Shape(x) c = ConstantOfShape(s) n = RandomNormalLike(c) y = Add(n, x)", x=ZEROS)
    for shape in [(1, 1), (4, 9), (0, 3), (2, 100)]:
        assert model.ours(x=np.zeros(shape, np.float32))[0].shape == shape
    assert not any(step.remarks for step in model.session.explain(model.feeds))


def test_in_a_branch():
    branch = "g () => (float[5] {0}) {{ {0} = RandomUniform<shape = [5]>() }}"
    model = Model(f"y = If<then_branch = {branch.format('a')}, else_branch = {branch.format('b')}>(x)", x=True)
    expected = draws(model)
    assert len(set(expected)) == 3
    set_seed(1)
    model.steps()
    assert draws(model) == expected


def test_threads_share_out_one_sequence():
    model = Model("y = RandomNormalLike(x)", x=ZEROS)
    expected = draws(model, 200)
    set_seed(1)
    with ThreadPoolExecutor(4) as pool:
        found = [each for part in pool.map(lambda _: draws(model, 50), range(4)) for each in part]
    assert sorted(found) == sorted(expected)


def test_verify_gives_every_run_the_same_numbers(tmp_path):
    path = tmp_path / "noise.onnx"
    path.write_bytes(Model("y = RandomNormal<shape = [50]>()", "").data)
    result = CliRunner().invoke(app, ["verify", str(path), "--json"])
    report = json.loads(result.stdout)
    assert (report["agree"], report["outside_promise"]) == (True, [])


def test_processes_differ_unless_they_are_seeded():
    source = """
from exact8.graph.seeds import RandomKeys, set_seed
print(RandomKeys({"key": None}).draw())
set_seed(1)
print(RandomKeys({"key": None}).draw())
"""
    first, second = (run_python(source).splitlines() for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == second[1] == str(RandomKeys({"key": None}).draw())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_differs():
    source = """
import os
from exact8.graph.seeds import RandomKeys
child = os.fork()
if child:
    os.waitpid(child, 0)
print(RandomKeys({"key": None}).draw(), flush=True)
"""
    child, parent = run_python(source).splitlines()
    assert child != parent


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = RandomNormalLike(x, x)", "key is not supported"),
        ("y = RandomNormalLike<dtype = 6>(x)", "for floats"),
        ("y = RandomUniform<shape = [-1, -2]>()", "would have the shape"),
        ("y = RandomUniform<shape = [4000000000, 4000000000]>()", "too large"),
        ("y = Multinomial<sample_size = 0>(x)", "cannot draw 0 samples"),
        ("y = Multinomial<dtype = 1>(x)", "int32 or int64"),
        ("y = Dropout(x, ratio, mode)", "ratio is 1.0"),
    ],
)
def test_bad_nodes_are_refused(nodes, message):
    with pytest.raises(ModelError, match=message):
        Model(nodes, x=ZEROS, ratio=1.0, mode=True).ours()
