"""Sessions that map their model's files, against int64 NumPy."""

import copy
import gc
import mmap
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_same, random_codes

from exact8 import InferenceSession, ModelError, SessionOptions
from exact8.frontend.options import DATA_FOLDER_KEY

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = random_codes(RANDOM, (64, 256), np.uint8), random_codes(RANDOM, (256, 64), np.int8)
IDS = np.int64([63, 0, 5])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
MAPS = Path("/proc/self/maps")


def saved(folder, is_external=True):
    """A run reads the table in place, up to the last byte of its file's last page. The weights are packed."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        main (int64[n] ids, int8[256, 64] weights) => (int32[n, 64] sums, uint8[64, 256] whole)
        { rows = Gather(table, ids)  sums = MatMulInteger(rows, weights)  whole = Identity(table) }""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (WEIGHTS, TABLE), ("weights", "table")))
    onnx.save(model, folder / "m.onnx", save_as_external_data=is_external, location="w.bin")
    return folder / "m.onnx"


def check(session, **overrides):
    sums = TABLE[IDS].astype(np.int64) @ overrides.get("weights", WEIGHTS)
    outputs = session.run(None, {"ids": IDS} | overrides)
    assert_same(tuple(outputs), (sums.astype(np.int32), TABLE))
    for output in outputs:
        output[...] = 0  # It is the caller's, and no view of the file.


def copies(session):
    return pickle.loads(pickle.dumps(session)), copy.deepcopy(session)


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def path(request, tmp_path):
    return saved(tmp_path, request.param)


def test_outputs_with_and_without_overrides(path):
    for memory_map in (False, True):
        session = InferenceSession(path, memory_map=memory_map)
        check(session)
        check(session, weights=~WEIGHTS)
        check(session)


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("memory_map", [False, True])
def test_files_are_mapped_on_request_and_only_while_the_session_lives(path, memory_map):
    def mapped():
        gc.collect()
        return {file for file in path.parent.iterdir() if str(file.resolve()) in MAPS.read_text()}

    session = InferenceSession(path, memory_map=memory_map)
    others = copies(session)
    assert mapped() == (set(path.parent.iterdir()) if memory_map else set())
    del session
    assert not mapped()
    for file in path.parent.iterdir():
        file.write_bytes(b"")
    for other in others:
        check(other)


@pytest.mark.skipif(not hasattr(mmap, "MAP_SHARED"), reason="Windows keeps a mapped file from being removed")
@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_the_session_and_its_copies_outlive_the_files(path, change):
    session = InferenceSession(path, memory_map=True)
    for file in list(path.parent.iterdir()):
        if change == "deleted":
            file.unlink()
        else:
            file.with_name("draft").write_bytes(b"other")
            file.with_name("draft").replace(file)
    for each in (*copies(session), copy.copy(session), session):
        check(each)
        check(each, weights=~WEIGHTS)
    assert len(pickle.dumps(session)) < TABLE.nbytes + WEIGHTS.nbytes + 3000


def test_a_model_in_memory(path):
    options = SessionOptions()
    options.add_session_config_entry(DATA_FOLDER_KEY, str(path.parent))
    for model in (path.read_bytes(), onnx.load(path)):
        session = InferenceSession(model, options, memory_map=True)
        for each in (session, *copies(session)):
            check(each)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.onnx", lambda data: b"", "is empty"),
        ("m.onnx", lambda data: data[:1], "truncated"),
        ("m.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("m.onnx", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("w.bin", lambda data: b"", "has only 0"),
        ("w.bin", lambda data: data[:-1], "truncated"),
        ("w.bin", lambda data: LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_damaged_files_get_the_same_error(tmp_path, name, damage, message):
    path, errors = saved(tmp_path), set()
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    for memory_map in (False, True):
        with pytest.raises(ModelError, match=message) as caught:
            InferenceSession(path, memory_map=memory_map)
        errors.add(str(caught.value))
    assert len(errors) == 1


@pytest.mark.parametrize("is_text", [False, True])
def test_graphdef(tmp_path, is_text):
    from google.protobuf import text_format
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    text = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
              node { name: "y" op: "Relu" input: "x" attr { key: "T" value { type: DT_FLOAT } } }"""
    path = tmp_path / "graph"
    path.write_bytes(text.encode() if is_text else text_format.Parse(text, GraphDef()).SerializeToString())
    session = InferenceSession(path, memory_map=True)
    for each in (session, *copies(session)):
        assert each.run(None, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]


@pytest.mark.parametrize("value", ["False", "r", 1, None])
def test_only_a_bool_is_taken(tmp_path, value):
    with pytest.raises(TypeError, match="memory_map must be True or False"):
        InferenceSession(saved(tmp_path), memory_map=value)
