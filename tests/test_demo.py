"""The demo's network, and its command as a user runs it."""

import os
import re
import subprocess
import sys
from importlib import resources

import numpy as np
import onnx
import onnxruntime
import pytest

import exact8
from exact8.demo.float_network import float_network, quantize_rows
from exact8.demo.int8_network import model_bytes, part
from exact8.demo.model import NODES, PIXEL_SCALE, evaluate, load_digits, load_parameters

PARAMETERS = load_parameters()
IMAGES, LABELS = load_digits()
MODEL = onnx.load_model_from_string(model_bytes())
CONSTANTS = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in MODEL.graph.initializer}


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "EXACT8_ISA")}
    environment = inherited | {"COLUMNS": "80", "PYTHONUTF8": "1"} | environment
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8", timeout=300
    )


def run_int8(images):
    return dict(zip(NODES, part(["image"], NODES).run(None, {"image": images}), strict=True))


@pytest.fixture(scope="module")
def reals():
    return evaluate(float_network(PARAMETERS), IMAGES * np.float32(PIXEL_SCALE))


@pytest.fixture(scope="module")
def codes():
    return run_int8(IMAGES)


def test_both_networks_read_the_digits(codes, reals):
    ours, theirs = codes["logits"].argmax(axis=1), reals["logits"].argmax(axis=1)
    assert np.mean(theirs == LABELS) >= 0.97
    assert np.mean(ours == LABELS) >= 0.97
    assert np.mean(ours == theirs) >= 0.99


@pytest.mark.parametrize("name", NODES)
def test_each_tensor_follows_its_float32_twin(name, codes, reals):
    ours = codes[name] * CONSTANTS[f"{name}.scale"] if codes[name].dtype == np.uint8 else codes[name]
    assert reals[name].dtype == np.float32
    assert np.linalg.norm(ours - reals[name]) < 0.03 * np.linalg.norm(reals[name])


@pytest.mark.parametrize("isa", exact8.available_isas())
def test_logits_depend_on_neither_back_end_nor_batch(isa, codes, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", isa)
    (logits,) = exact8.InferenceSession(MODEL).run(None, {"image": IMAGES[:7]})
    np.testing.assert_array_equal(logits, codes["logits"][:7])


def test_file_is_standard_onnx(codes):
    onnx.checker.check_model(MODEL, full_check=True)
    assert {node.domain for node in MODEL.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (theirs,) = onnxruntime.InferenceSession(model_bytes(), options).run(None, {"image": IMAGES})
    # It sums in float32, so a value near a tie may round to the next code.
    assert np.linalg.norm(codes["logits"] - theirs) < 0.002 * np.linalg.norm(theirs)


def test_every_product_is_in_integers():
    steps = exact8.InferenceSession(MODEL).explain({"image": IMAGES[:7]})
    kinds = {name: step.kind for step in steps for name in step.nodes}
    products = [node.name for node in MODEL.graph.node if node.op_type in ("Conv", "Gemm", "MatMulInteger")]
    products += [node.name for node in MODEL.graph.node if node.op_type == "Mul" and node.name.startswith("gated/")]
    assert [kinds[name] for name in products] == ["int8"] * len(NODES)


def test_the_hybrid_layer_is_two_steps(codes):
    steps = part(["embedding"], ["logits"]).explain({"embedding": codes["embedding"]})
    assert [step.kernel.split(",")[0] for step in steps] == ["quantize rows", "matmul"]


def test_numpy_rival_does_the_work_of_symmetric_quantization(reals):
    shifted, scales = part(["embedding"], ["row_codes", "row_scales"]).run(None, {"embedding": reals["embedding"]})
    their_codes, their_scales = quantize_rows(reals["embedding"])
    np.testing.assert_array_equal(shifted.astype(int) - 128, their_codes)
    np.testing.assert_array_equal(scales[:, 0], their_scales, strict=True)


def test_data_is_small_and_credited():
    files = {file.name: file.read_bytes() for file in (resources.files("exact8.demo") / "data").iterdir()}
    assert sum(map(len, files.values())) < 300_000
    assert all(credit in files["NOTICE.md"] for credit in (b"Alpaydin", b"Kaynak", b"CC BY 4.0"))


def test_demo_reports_what_it_computes(codes, reals, tmp_path):
    result = python("-m", "exact8", "demo", EXACT8_CACHE=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    for name, tensors in (("int8", codes), ("float32", reals)):
        correct = np.sum(tensors["logits"].argmax(axis=1) == LABELS)
        assert re.search(rf"{name} accuracy +{correct / len(LABELS):.1%} \({correct}\)", result.stdout)
    assert re.search(rf"back end +{exact8.available_isas()[0]}", result.stdout)
    for operator in [*(node.operator for node in NODES.values()), "symmetric quantization", "whole network"]:
        assert re.search(rf"{re.escape(operator)} +[\d.]+ +[\d.]+ +[\d.]+x", result.stdout)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("EXACT8_ISA", "sse9"), ("EXACT8_ISA", "[/red]\x1b[2J\nx"), ("EXACT8_THREADS", "many"), ("EXACT8_THREADS", "0")],
)
def test_bad_setting_is_one_line(variable, value):
    result = python("-m", "exact8", "demo", **{variable: value})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"exact8: error: {variable} ")
    assert result.stderr.removesuffix("\n").isprintable()


def test_version():
    result = python("-m", "exact8", "--version")
    assert (result.returncode, result.stdout) == (0, f"exact8 {exact8.__version__}\n")


def test_library_does_not_import_the_command_line():
    modules = python("-c", "import sys, exact8, exact8.tf; print(*sys.modules)").stdout.split()
    assert "exact8" in modules
    assert {"typer", "rich", "threadpoolctl", "exact8.cli", "exact8.demo"}.isdisjoint(modules)


def test_a_model_without_bfloat16_does_not_import_its_slow_package(tmp_path):
    source = """if True:
        import sys, exact8
        from exact8.demo.model import load_digits
        exact8.patch_onnxruntime()
        import onnxruntime
        onnxruntime.InferenceSession(sys.argv[1]).run(None, {"image": exact8.OrtValue(load_digits()[0][:2])})
        print("ml_dtypes" in sys.modules)
    """
    (tmp_path / "m.onnx").write_bytes(model_bytes())
    result = python("-c", source, str(tmp_path / "m.onnx"))
    assert (result.stderr, result.stdout) == ("", "False\n")
