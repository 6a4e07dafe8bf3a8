"""What was released still works, and today's pickles will: they do not depend on the package's layout."""

import contextlib
import copy
import dataclasses
import enum
import json
import pickle
import pickletools
import runpy
import typing
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import exact8
from exact8 import pickling, tf

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "record_release.py"))
RELEASES = sorted(path for path in (ROOT / "tests" / "releases").iterdir() if path.is_dir())
PICKLES = [path for release in RELEASES for path in sorted(release.glob("pickles/*.pickle"))]
PUBLIC = {(package.__name__, name): getattr(package, name) for package in (exact8, tf) for name in package.__all__}
del PUBLIC["exact8", "tf"]
STANDARD = {"builtins", "numpy", "pathlib"}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("models")):
        return SCRIPT["objects"]()


def results(name, thing):
    return SCRIPT["flattened"](name, SCRIPT["behaviour"](thing))


def assert_has_bits(actual, expected):
    assert expected
    for name, array in expected.items():
        found = actual[name]
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes()), name


def names_in(data):
    """In protocol 3, each class or function is one instruction that spells out its module and name."""
    return {tuple(name.split()) for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}


def assert_only_public_names(thing):
    names = names_in(pickle.dumps(thing, 3))
    assert {name for name in names - PUBLIC.keys() if name[0].partition(".")[0] not in STANDARD} == set()


def accepts_every_call(new, old):
    """For lists of parameters, each a name, a kind and a default."""
    positional = [each for each in old if "POSITIONAL" in each[1]]
    return (
        new[: len(positional)] == positional
        and all(each in new for each in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in (p for p in new if p not in old))
    )


@each_release
def test_the_interface_only_grows(release):
    now, broken = SCRIPT["interface"](ROOT), []
    released = [json.loads(line) for line in (release / "interface.jsonl").read_text(encoding="utf-8").splitlines()]
    for part, name, old in released:
        new = now[part].get(name, "gone")
        if not (accepts_every_call(new, old) if isinstance(old, list) and isinstance(new, list) else new == old):
            broken.append((name, old, new))
    assert broken == []
    old_names = {name for _, name, _ in released}
    added = [(name, use) for name, use in now["command line"].items() if name not in old_names and use]
    assert [name for name, use in added if name.split()[0] in old_names and use.endswith("required")] == []


@pytest.mark.parametrize(
    ("function", "is_accepted"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_what_counts_as_a_change_of_signature(function, is_accepted):
    parameters = SCRIPT["parameters"]
    assert accepts_every_call(parameters(function), parameters(lambda a, b=1, *, c=2: 0)) == is_accepted


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_released_pickles_give_the_same_bits(path):
    with np.load(path.parents[1] / "results.npz") as file:
        expected = {key: file[key] for key in file.files if f"{key}.".startswith(f"{path.stem}.")}
    thing = pickle.loads(path.read_bytes())
    for each in (pickle.loads(pickle.dumps(thing)), thing):
        assert_has_bits(results(path.stem, each), expected)
    assert_only_public_names(thing)


@pytest.mark.parametrize("name", ["StepReport", "SessionOptions", "ModelMetadata", "InferenceSession-external"])
def test_a_moved_module_is_found_by_a_process_that_has_not_imported_exact8(name):
    path = ROOT / "tests" / "releases" / "0.1.0" / "pickles" / f"{name}.pickle"
    source = f"import pathlib, pickle; print(type(pickle.loads(pathlib.Path({str(path)!r}).read_bytes())))"
    assert run_python(source) == f"<class 'exact8.{name.partition('-')[0]}'>"


@each_release
def test_released_files_give_the_same_bits(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SCRIPT["run_command"](release / "quantized.onnx", "outputs.npz")
    with np.load("outputs.npz") as actual, np.load(release / "outputs.npz") as expected:
        assert actual.files == expected.files
        assert_has_bits(actual, expected)


def test_pickles_hold_only_public_names(objects):
    assert_only_public_names(list(objects.values()))
    assert names_in(pickle.dumps(list(PUBLIC.values()), 3)) == PUBLIC.keys()


def test_every_public_class_is_among_the_recorded_objects(objects):
    classes = {name for name, thing in PUBLIC.items() if isinstance(thing, type)}
    missing = classes - names_in(pickle.dumps(list(objects.values()), 3))
    refuse_pickling = {
        ("exact8", name) for name in ("Context", "Generation", "IOBinding", "LanguageModel", "Layer", "OrtValue")
    }
    assert missing == refuse_pickling | {("exact8.tf", "Operation"), ("exact8.tf", "Output")}


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_round_trips(objects, protocol):
    for name, thing in objects.items():
        copies = [pickle.loads(pickle.dumps(thing, protocol)), copy.deepcopy(thing)]
        expected = results(name, thing)
        for each in copies:
            assert_has_bits(results(name, each), expected)


def test_a_pickle_from_a_newer_version_is_refused(objects, monkeypatch):
    plain = enum.Enum | tuple | list | Exception
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT", pickling.FORMAT + 1)
        pickles = [pickle.dumps(thing) for thing in objects.values() if not isinstance(thing, plain)]
    for data in pickles:
        with pytest.raises(pickle.UnpicklingError, match=r"from a newer exact8.*Upgrade"):
            pickle.loads(data)


def test_a_field_that_is_newer_than_the_pickle_gets_its_default():
    options = object.__new__(exact8.SessionOptions)
    options.__setstate__((1, {"logid": "a"}))
    assert options == exact8.SessionOptions(logid="a")


class Labelled(exact8.InferenceSession):
    def __init__(self, model, labels):
        super().__init__(model)
        self.labels = labels


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Named(exact8.MatMul):
    name: str


def test_subclasses_keep_their_class_and_attributes():
    session, operator = Labelled(SCRIPT["float_model"](), ["a"]), Named(name="b", relu=True)
    for duplicate in (copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))):
        assert (type(duplicate(session)), duplicate(session).labels) == (Labelled, ["a"])
        assert repr(duplicate(operator)) == repr(operator)


def test_type_hints_of_public_classes_resolve():
    for thing in filter(dataclasses.is_dataclass, PUBLIC.values()):
        assert typing.get_type_hints(thing).keys() == {field.name for field in dataclasses.fields(thing)}
