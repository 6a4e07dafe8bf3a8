"""`patch_onnxruntime` changes a whole process, so each test starts one."""

import importlib.metadata
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state
from support import run_python

import exact8
from exact8.shim.imports import modules
from exact8.shim.imports.patch import INTERFACE_VERSION


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]> main (float[n, 2] x) => (float[n, 1] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([[1], [2]]), "w"))
    onnx.save(model, "m.onnx")


@pytest.fixture(scope="module")
def uninstall(tmp_path_factory):
    """Source that swaps the folder which has ONNX Runtime for links to all else in it."""
    if os.name == "nt":
        pytest.skip("needs symbolic links")
    folder, links = Path(onnxruntime.__file__).parents[1], tmp_path_factory.mktemp("packages")
    for path in folder.iterdir():
        if not path.name.startswith("onnxruntime"):
            (links / path.name).symlink_to(path)
    return textwrap.dedent(f"""
        import importlib.util, sys
        sys.path[sys.path.index({str(folder)!r})] = {str(links)!r}
        assert importlib.util.find_spec("onnxruntime") is None
    """)


def patched(source, before=""):
    return run_python(f"{before}\nimport exact8\nexact8.patch_onnxruntime()\n{textwrap.dedent(source)}")


@pytest.mark.parametrize("is_installed", [True, False])
def test_what_libraries_do(is_installed, request):
    version = importlib.metadata.version("onnxruntime") if is_installed else INTERFACE_VERSION
    source = f"""
        import importlib.metadata, importlib.util, pickle, sys, warnings
        assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
        import onnxruntime as ort
        assert importlib.util.find_spec("onnxruntime") is ort.__spec__
        assert importlib.util.find_spec("onnxruntime.training") is None
        assert ort.__version__ == ort.get_version_string() == importlib.metadata.version("onnxruntime") == {version!r}
        assert [each.name for each in importlib.metadata.distributions()].count("onnxruntime") == 1
        assert importlib.metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
        assert not list(importlib.metadata.distributions(name="onnxruntime-gpu"))
        assert not list(importlib.metadata.distributions(path=["."]))

        for name in ("InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding"):
            assert getattr(ort, name) is getattr(exact8, name)
        assert ort.capi.onnxruntime_inference_collection.InferenceSession is exact8.InferenceSession
        assert (ort.get_device(), ort.get_available_providers()) == ("CPU", ["CPUExecutionProvider"])
        ort.preload_dlls(cuda=True), ort.disable_telemetry_events(), ort.set_default_logger_severity(3)
        assert not hasattr(ort, "SparseTensor")

        exact8.patch_onnxruntime()
        importlib.invalidate_caches()
        assert importlib.reload(ort) is sys.modules["onnxruntime"] is ort
        assert ort.InferenceSession is exact8.InferenceSession

        from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, InvalidArgument, InvalidProtobuf, NoSuchFile
        with warnings.catch_warnings(action="ignore"):
            session = ort.InferenceSession("m.onnx", providers=ort.get_all_providers())
        for call, expected in [
            (lambda: session.run(None, {{"x": [1]}}), InvalidArgument),
            (lambda: ort.InferenceSession(b"damaged"), InvalidProtobuf),
            (lambda: ort.InferenceSession("missing.onnx"), NoSuchFile),
        ]:
            try:
                call()
            except EPFail:
                pass
            except expected:
                print("caught")
        print(session.run(None, {{"x": [[3, 4]]}})[0].item(), b"onnxruntime." in pickle.dumps(session))
        assert not any(getattr(each, "__file__", "").endswith((".so", ".pyd")) for name, each in sys.modules.items()
                       if name.startswith("onnxruntime"))
    """
    before = "" if is_installed else request.getfixturevalue("uninstall")
    assert patched(source, before).split() == ["caught"] * 3 + ["11.0", "False"]


def test_without_onnx_runtime_only_optimums_helper_is_among_the_tools(uninstall):
    Path("onnxruntime").mkdir()  # As an uninstall can leave behind.
    source = """
        import importlib.util
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        print(TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__, TypeHelper.__module__.split(".")[0])
        print(importlib.util.find_spec("onnxruntime.quantization"))
    """
    before = uninstall.replace(" is None", ".origin is None")
    assert patched(source, before).split() == ["float32", "exact8", "None"]


def test_the_type_helper_refuses_what_exact8_cannot_hold():
    with pytest.raises(ValueError, match=r"'tensor\(string\)' is not supported"):
        modules.TypeHelper.ort_type_to_numpy_type("tensor(string)")


def test_both_quantizers_work_after_the_patch():
    """ONNX Runtime's own calibrates with a session, which is now exact8's."""
    source = """
        import logging, numpy as np, onnxruntime
        from onnxruntime.quantization import CalibrationDataReader, calibrate, quantize_static
        assert calibrate.onnxruntime.InferenceSession is exact8.InferenceSession
        feed = {"x": np.float32([[3, 4], [-1, 0]])}

        class Reader(CalibrationDataReader):
            feeds = iter([feed])
            def get_next(self):
                return next(self.feeds, None)

        logging.disable()
        quantize_static("m.onnx", "theirs.onnx", Reader())
        exact8.quantize_model("m.onnx", "ours.onnx", [feed])
        for path in ("theirs.onnx", "ours.onnx"):
            print(*onnxruntime.InferenceSession(path).run(None, feed)[0].ravel().round())
    """
    assert patched(source).split() == ["11.0", "-1.0"] * 2


def test_a_late_patch_warns_and_leaves_earlier_importers_working():
    source = """
        import warnings, exact8, onnxruntime as early
        with warnings.catch_warnings(record=True) as caught:
            exact8.patch_onnxruntime()
        import onnxruntime as late
        assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, "<string>")]
        assert "imported before" in str(caught[0].message)
        for library in (early, late):
            session = library.InferenceSession("m.onnx", early.SessionOptions())
            print(isinstance(session, exact8.InferenceSession), session.run(None, {"x": [[3, 4]]})[0].item())
    """
    assert run_python(source).split() == ["False", "11.0", "True", "11.0"]


def test_importing_exact8_neither_patches_nor_loads_the_shim():
    source = """
        import sys, exact8
        print([name for name in sys.modules if "shim" in name or "onnxruntime" in name])
        import onnxruntime
        print(onnxruntime.InferenceSession is exact8.InferenceSession)
    """
    assert run_python(source).split() == ["[]", "False"]


def test_the_stand_in_has_each_name_that_both_engines_have_and_invents_none():
    contents = modules.engine(INTERFACE_VERSION)
    offered = contents["onnxruntime"]
    shared = [name for name in exact8.__all__ if hasattr(onnxruntime, name)]
    assert [name for name in shared if offered.get(name) is not getattr(exact8, name)] == []
    assert [name for name in offered if not hasattr(onnxruntime, name)] == []
    errors = {
        name
        for name, each in vars(onnxruntime_pybind11_state).items()
        if isinstance(each, type) and issubclass(each, Exception)
    }
    assert errors - contents[onnxruntime_pybind11_state.__name__].keys() == set()


def test_bench_does_not_compare_exact8_with_itself():
    source = """
        import sys
        from exact8.cli import main
        sys.argv = "exact8 bench m.onnx --seconds 0 --json".split()
        main()
    """
    report = json.loads(patched(source))
    assert list(report["engines"]) == ["exact8"]
    assert ["patch_onnxruntime" in reason for reason in report["skipped"].values()] == [True, True]
