"""One session in a server's life: threads, forks, other processes, idleness, endless shapes and failed requests."""

import gc
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from operator import methodcaller

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_same, random_codes, run_python
from text_models import Model

from exact8 import InferenceSession, ModelError
from exact8.graph.running import planner, variants
from exact8.jit import compiler
from exact8.plan.binding import BoundPlan

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = random_codes(RANDOM, (50, 256), np.uint8), random_codes(RANDOM, (256, 256), np.int8)


def make_model():
    """Two stretches, since the shape of `tiled` depends on the values of `size`."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        main (int64[batch, length] ids, int64[2] size) => (int32[batch, length, 256] sums, int32[?, ?] tiled)
        { rows = Gather(table, ids)  sums = MatMulInteger(rows, weights)
          top = ReduceMax<keepdims = 0>(sums)  shape = Abs(size)  tiled = Expand(top, shape) }""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (TABLE, WEIGHTS), ("table", "weights")))
    return model.SerializeToString()


def request(batch, length, size=(2, 3)):
    ids = np.random.default_rng([batch, length]).integers(0, len(TABLE), (batch, length))
    return {"ids": ids, "size": np.int64(size)}


MODEL, SUMS = make_model(), (TABLE.astype(np.int64) @ WEIGHTS).astype(np.int32)


def assert_answers(feed, outputs):
    sums = SUMS[feed["ids"]]
    assert_same(tuple(outputs), (sums, np.full(feed["size"], sums.max())))


def serve(session, *shape):
    feed = request(*shape)
    assert_answers(feed, session.run(None, feed))


@pytest.fixture
def session():
    return InferenceSession(MODEL, threads=2)


def test_many_threads_with_varying_shapes(session, monkeypatch):
    monkeypatch.setattr(variants, "KEPT_BINDING_BYTES", 0)  # So bindings are dropped while others run them.
    shapes = np.random.default_rng(1).integers(1, (5, 80), (600, 2)).tolist()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda shape: serve(session, *shape), shapes))


def test_outputs_belong_to_the_caller(session):
    feed = request(2, 9)
    first = session.run(None, feed)
    for array in session.run(None, feed):
        array[...] = 0
    serve(session, 3, 9)
    assert_answers(feed, first)


def run_with_session(source):
    prelude = f"""
        import itertools, os, signal, sys, threading, time, warnings
        sys.path[:0] = [{os.path.dirname(__file__)!r}, {os.path.dirname(os.path.dirname(__file__))!r}]
        from test_serving import MODEL, InferenceSession, serve
        session = InferenceSession(MODEL, threads=2)
    """
    return run_python(prelude + source)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_before_after_and_while_running():
    statuses = run_with_session("""
        warnings.simplefilter("ignore", DeprecationWarning)

        def fork():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                serve(session, 4, 64)
                serve(session, 5, 77)
                os._exit(0)
            print(os.waitpid(child, 0)[1])

        def keep_busy():
            for length in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                serve(session, 4, 1 + length % 300)

        fork()
        serve(session, 4, 64)
        fork()
        done = threading.Event()
        others = [threading.Thread(target=keep_busy) for _ in range(2)]
        for thread in others:
            thread.start()
        for _ in range(10):
            fork()
        done.set()
        serve(session, 4, 64)
    """)
    assert statuses.split() == ["0"] * 12


def test_pickle_into_a_spawned_process(session):
    feed = request(3, 40)
    size = len(pickle.dumps(session))
    serve(session, 3, 40)
    assert len(pickle.dumps(session)) == size < len(MODEL) + 2000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_answers(feed, pool.submit(methodcaller("run", None, feed), session).result(timeout=120))


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")
def test_idle_workers_are_never_scheduled():
    outcome = run_with_session("""
        def worker_statistics():
            ids = [thread.native_id for thread in threading.enumerate() if thread is not threading.main_thread()]
            return [open(f"/proc/self/task/{each}/schedstat").read() for each in ids]

        serve(session, 8, 128)
        for _ in range(60):
            before = worker_statistics()
            time.sleep(0.5)
            if before == worker_statistics():
                print(len(before), "asleep")
                break
    """)
    assert outcome == "1 asleep"


def test_new_shapes_compile_nothing(session):
    serve(session, 2, 20)
    loaded = set(compiler._addresses)
    for shape in [(1, 1), (1, 2), (1, 7), (3, 1), (2, 33), (16, 128), (1, 1000)]:
        serve(session, *shape)
    assert set(compiler._addresses) == loaded


def count_live(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def test_endless_shapes_keep_one_plan_and_few_bindings(monkeypatch):
    monkeypatch.setattr(variants, "KEPT_BINDING_BYTES", 0)
    plans, bindings = count_live(planner.Variant), count_live(BoundPlan)
    session = InferenceSession(MODEL)
    for length in range(1, 200):
        serve(session, 1 + length % 3, length, (length, 2))
    assert count_live(planner.Variant) - plans == 2  # One for each stretch.
    assert count_live(BoundPlan) - bindings <= 2 * 9


PINNED = """n = Shape(x) square = Concat<axis=0>(n, n) ones = ConstantOfShape<value=float[1] {1}>(square)
    mask, places = TopK(ones, n) y = MatMul(mask, x)"""


def test_kept_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "KEPT_VARIANTS", 5)
    others = count_live(planner.Variant)
    model = Model(PINNED, x=np.ones(1, np.float32))

    def check(length):
        np.testing.assert_array_equal(model.ours(x=np.ones(length, np.float32))[0], np.full(length, length))

    with ThreadPoolExecutor(4) as pool:  # Plans are dropped while others run them.
        list(pool.map(check, [*range(1, 30)] * 2))
    for length in range(30, 40):
        check(length)
    assert count_live(planner.Variant) - others == 5


def test_kept_masks_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "KEPT_FOLDED_BYTES", 1 << 20)
    model = Model(PINNED, x=np.ones(1, np.float32))
    model.ours(x=np.ones(255, np.float32))
    tracemalloc.start()
    try:
        for length in range(256, 296):
            assert model.ours(x=np.ones(length, np.float32))[0][-1] == length
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 3 << 20  # The 40 masks take 12 MB.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.int64([[1, 50]])}, "length 50 has no index 50"),
        ({"ids": np.int64([[-51, 1]])}, "length 50 has no index -51"),
        ({"ids": np.full((8, 128), 2**62)}, f"has no index {2**62}"),
        ({"ids": np.int64([1, 2])}, "'ids' must have shape"),
        ({"ids": np.broadcast_to(np.int64(0), (2**28, 2**28))}, "too large"),
        ({"size": np.int64([2**25, 2**25])}, "too large"),
        ({"size": np.int64([2**62, 2**62])}, "too large"),
    ],
)
def test_failed_request_leaves_the_session_usable(session, change, message):
    for _ in range(2):
        with pytest.raises(ModelError, match=message):
            session.run(None, request(1, 2) | change)
        serve(session, 1, 2)
        serve(session, 8, 128)
