"""Every command but `demo` and those for language models, through the entry point."""

import hashlib
import importlib
import os
import re
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers
from command_files import EXPECTED, IDS, make_model, parse, save_files
from onnx import numpy_helper
from support import run_python

import exact8
from exact8.cli import app, main, peer
from exact8.cli.samples import given_or_generated
from exact8.isa import choose_isa
from exact8.quantizer.data import Preparation

HOSTILE = "[/red]:smile:\x1b[2J\nx"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files()


@pytest.mark.parametrize(
    "inputs",
    ["both.npz", "ids.npy a=b.npy", "a=b.npy input_ids=ids.npy", "mask=a=b.npy ids.npy", "mask=both.npz ids.npy"],
)
def test_run_writes_the_outputs(command, inputs):
    before = set(Path().iterdir())
    assert "[2, 3]" in command(f"run m.onnx {inputs} -o out.npz --threads 2")
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["file"], EXPECTED, strict=True)
    assert set(Path().iterdir()) - before == {Path("out.npz")}


def test_run_summarises(command):
    (summary,) = command("run m.onnx both.npz --json")["outputs"]
    assert (summary["min"], summary["max"]) == (EXPECTED.min(), EXPECTED.max())
    assert summary["mean"] == pytest.approx(EXPECTED.mean())
    assert summary["first"] == EXPECTED.ravel().tolist()


@pytest.mark.parametrize("mask", [np.full((2, 3), np.nan), np.full((2, 3), np.inf), np.ones((0, 3))])
def test_json_has_only_finite_numbers(command, mask):
    np.savez("odd.npz", input_ids=IDS[: len(mask)], mask=mask.astype(np.float32))
    assert command("run m.onnx odd.npz --json")["outputs"][0]["mean"] is None
    engines = command("bench m.onnx odd.npz --seconds 0 --threads 1 --json")["engines"]
    assert engines["ONNX Runtime, exact"]["differences"][0]["max_abs"] == 0


def test_pickles_are_never_loaded(command):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    np.save("trap.npy", np.array([Trap()]))
    np.savez("trap.npz", mask=np.array([Trap()]))
    for file in ("trap.npy", "trap.npz"):
        assert f"'{file}' cannot be read" in command(f"run m.onnx {file}", fails=True)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.onnx", "none.onnx"),
        ("info ids.npy", "not an ONNX model"),
        ("run m.onnx ids.npy", "lacks 'mask'"),
        ("run m.onnx a=b.npy ids.npy", "must have dtype int64"),
        ("run m.onnx both.npz ids.npy", "more arrays than inputs"),
        ("run m.onnx both.npz mask=a=b.npy", "'mask' is given twice"),
        ("run m.onnx masks=ids.npy", "neither a file nor an input"),
        ("run m.onnx m.onnx", "not an .npy or .npz file"),
        ("run m.onnx cut.npz", "'cut.npz' cannot be read"),
        ("run m.onnx both.npz -o m.onnx", "must name an .npz file"),
        ("run m.onnx both.npz -o none/out.npz", "folder that exists"),
        ("run m.onnx both.npz -o both.npz", "would overwrite 'both.npz'"),
        ("run m.onnx mask=both.npz ids.npy -o ./both.npz", "would overwrite 'both.npz'"),
        ("run m.onnx both.npz --image-size 3x", "--image-size"),
        ("run m.onnx both.npz --threads 0", "threads"),
        ("bench m.onnx --seconds nan", "--seconds"),
        ("bench m.onnx --size height=3", "named axes are 'batch', 'length'"),
        ("bench m.onnx --size batch=-1", "neither AXIS=N"),
        ("explain m.onnx --size batch=99999999999999", "too large"),
        ("info hf://owner/repo", "hf://OWNER/REPO/FILE"),
        ("info hf://owner/repo/../m.onnx", "hf://OWNER/REPO/FILE"),
        (f"info {HOSTILE}", r"\x1b[2J\nx"),
    ],
)
def test_bad_input_is_one_line(command, line, message):
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:200])
    error = command(line, fails=True)
    assert message in error
    assert error.isprintable()


def test_unsupported_operators_get_a_line_each(command):
    onnx.save(parse("(float x) => (float z) { y = Foo(x)  z = Bar(y) }"), "odd.onnx")
    _, bar, foo = command("info odd.onnx", fails=True).split("\n")
    assert "'Bar'" in bar
    assert "'Foo'" in foo


@pytest.mark.parametrize("line", ["run m.onnx both.npz", "bench m.onnx --seconds 0", "explain m.onnx", "info m.onnx"])
def test_text_from_a_model_stays_text(command, line):
    model = make_model()
    model.graph.output[0].name = model.graph.node[-1].output[0] = model.graph.node[-1].name = HOSTILE
    onnx.save(model, "m.onnx")
    printed = command(f"{line} --threads 1")
    assert r"[/red]:smile:\x1b[2J\nx" in printed
    assert "\x1b" not in printed


def test_bench_beside_onnx_runtime(command):
    report = command("bench m.onnx --size batch=4 --seconds 0 --threads 1 --json")
    assert report["inputs"] == {"input_ids": [4, 128], "mask": [4, 128]}
    assert list(report["engines"]) == ["exact8", "ONNX Runtime, default", "ONNX Runtime, exact"]
    for engine in report["engines"].values():
        assert 0 < engine["best_ms"] <= engine["median_ms"] <= engine["p90_ms"]
        assert 0 < engine["items_per_second"] <= 4000 / engine["best_ms"]
    assert report["engines"]["ONNX Runtime, exact"]["differences"] == [{"output": "file", "max_abs": 0, "relative": 0}]


def test_bench_without_onnx_runtime(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "it is not installed" in command("bench m.onnx --seconds 0")
    report = command("bench m.onnx --seconds 0 --alone --json")
    assert (list(report["engines"]), report["skipped"]) == (["exact8"], {})


def test_generated_inputs_are_valid_and_seeded():
    session = exact8.InferenceSession(
        parse("""(int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids,
                  int32[b, n] position_ids, float[b, c, h, w] pixels, uint8[?, ?] codes) => (float[] y)
                 { y = Relu(pixels) }""")
    )
    first, again, other = (
        given_or_generated(session, ["ids.npy"], ["h=5", "codes=7,9"], seed, Preparation()) for seed in (1, 1, 2)
    )
    assert first["attention_mask"].tolist() == [[1, 1, 1]] * 2
    assert first["token_type_ids"].tolist() == [[0, 0, 0]] * 2
    assert first["position_ids"].tolist() == [[0, 1, 2]] * 2
    assert (first["pixels"].shape, first["codes"].shape) == ((2, 3, 5, 224), (7, 9))
    assert np.array_equal(first["pixels"], again["pixels"])
    assert not np.array_equal(first["pixels"], other["pixels"])


def test_explain(command):
    report = command("explain m.onnx both.npz --json")
    steps = {name: step for step in report["steps"] for name in step["nodes"]}
    assert set(steps) == {node.name for node in make_model().graph.node}
    assert (steps["MatMulInteger"]["kind"], steps["ReduceSum"]["kind"]) == ("int8", "float")
    assert sum(step["share"] for step in report["steps"]) == pytest.approx(1)
    assert steps["ReduceSum"]["note"] in command("explain m.onnx")


@pytest.mark.parametrize("width", [80, 120])
def test_explain_fits_a_terminal_and_breaks_no_name(command, monkeypatch, width):
    model = make_model()
    for node in model.graph.node:
        node.name = f"/encoder/layer.0/attention/output/{node.op_type}/{HOSTILE[:6]}"
    onnx.save(model, "m.onnx")
    steps = command("explain m.onnx --json")["steps"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(width))
    printed = re.sub(r"\x1b\[\d+m", "", command("explain m.onnx"))
    assert max(map(len, printed.splitlines())) <= width
    assert all(node.name in printed for node in model.graph.node)
    assert all(part in printed for step in steps for part in step["kernel"].split(", ", 1))


def test_info(command, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", "portable")
    assert exact8.__version__ in command("info")
    report = command("info m.onnx --threads 3 --json")
    assert (report["isa"], report["isas"], report["threads"]) == ("portable", list(exact8.available_isas()), 3)
    assert report["outputs"] == [{"name": "file", "type": "tensor(float)", "shape": ["batch", "length"]}]


def test_info_tells_a_scalar_from_a_shape_that_is_not_declared(command):
    text = '<ir_version: 9, opset_import: ["": 17]> main (float x) => (float[] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), "open.onnx")
    printed = command("info open.onnx")
    assert re.search(r"x +tensor\(float\) +\[\]", printed)
    assert re.search(r"y +tensor\(float\) +not declared", printed)


def test_commands_start_without_importing_onnx():
    assert run_python("import sys, exact8.cli; print('onnx' in sys.modules)") == "False"


def test_info_says_why(command, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", "portable")
    assert "EXACT8_ISA names it" in command("info")
    monkeypatch.delenv("EXACT8_ISA")
    report, text = command("info --json"), command("info")
    assert report["reason"].startswith("it is the best that this machine can run")
    assert not set(report["passed_over"]) & set(report["isas"])
    assert all(f"not {name} " in text and why in text for name, why in report["passed_over"].items())


def test_verify(command, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", "portable")
    expected = hashlib.sha256(b"float32 (2, 3)" + EXPECTED.tobytes()).hexdigest()[:32]
    report = command("verify m.onnx both.npz --json")
    runs = [{"isa": isa, "threads": count, "hash": expected} for isa in exact8.available_isas() for count in (1, 2, 3)]
    assert (report["runs"], report["agree"], report["outside_promise"]) == (runs, True, [])
    assert command("verify m.onnx both.npz --threads 7").count(expected) == len(exact8.available_isas())
    assert os.environ["EXACT8_ISA"] == "portable"
    assert "threads must be" in command("verify m.onnx --threads 0", fails=True)


def test_verify_generates_one_input_everywhere(command):
    onnx.save(parse("(float[9] x, int8[9] b, int64[9] ids, float s) => (float[9] y) { y = Mul(x, s) }"), "g.onnx")
    hashes = [command(f"verify g.onnx --threads 1 --json --seed {seed}")["input_hash"] for seed in (0, 1)]
    assert hashes[0] == "9aa91bdcfe65fadcbc2473cff10feec2" != hashes[1]


def test_verify_finds_the_tokenizer_beside_the_model(command):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "yes": 5}, "?"))
    tokenizer.save("tokenizer.json")
    Path("texts.txt").write_text("yes")
    np.savez("yes.npz", input_ids=np.int64([[5]]), mask=np.float32([[1]]))
    text, arrays = (command(f"verify m.onnx {file} --threads 1 --json") for file in ("texts.txt", "yes.npz"))
    assert text == arrays


@pytest.mark.skipif(len(exact8.available_isas()) == 1, reason="needs two back ends")
@pytest.mark.parametrize("fault", ["a wrong result", "a failed self-test"])
def test_verify_fails_on_a_mismatch(monkeypatch, capsys, fault):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    run = exact8.InferenceSession.run

    def run_wrongly(session, *arguments):
        return [output + (session._loaded.engine.isa == "portable") for output in run(session, *arguments)]

    if fault == "a wrong result":
        monkeypatch.setattr(exact8.InferenceSession, "run", run_wrongly)
    else:
        monkeypatch.setattr(sys.modules["exact8.cli.verify"], "choose_isa", lambda _: choose_isa("portable"))
    assert app(["verify", "m.onnx"], standalone_mode=False) == 1
    printed = capsys.readouterr().out
    assert "THE RUNS DIFFER" in printed
    assert ("failed its self-test" in printed) == (fault == "a failed self-test")


def test_verify_names_the_steps_outside_the_promise(command):
    model = parse("""(float[4] x, bool flag) => (float[4] y, int64[1] top) <int64[4] at = {0, 0, 1, 1}> {
        top = ArgMax(x)
        y = If(flag) <then_branch = a () => (float[4] s) { s = ScatterElements<reduction = "add">(x, at, x) },
                      else_branch = b () => (float[4] r) { r = Relu(x) }> }""")
    onnx.save(model, "sums.onnx")
    (node,) = command("verify sums.onnx --json")["outside_promise"]
    assert "ScatterElements" in node
    assert f"NumPy does the arithmetic of {node}" in command("verify sums.onnx")


def test_telemetry_is_off_before_the_peer_is_imported(command, monkeypatch):
    seen, import_module = {}, importlib.import_module

    def watched(name, *package):
        seen[name] = os.environ.get("ORT_DISABLE_TELEMETRY")
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
        return import_module(name, *package)

    monkeypatch.setattr(peer, "importlib", types.SimpleNamespace(import_module=watched))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    command("bench m.onnx --seconds 0")
    assert seen == {"onnxruntime": "1"}


def test_benchmarks_turn_telemetry_off_before_they_import_a_peer():
    peers = re.compile(r"^ *(?:import|from) (?:onnxruntime|openvino)|import_module\(engine", re.MULTILINE)
    sources = [path.read_text("utf-8") for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py")]
    preludes = [text[: found.start()] for text in sources if (found := peers.search(text))]
    assert preludes
    assert all("\nimport no_telemetry" in prelude for prelude in preludes)


@pytest.fixture
def dense():
    model = parse("(float[2, 32] x) => (float[2, 16] y) { y = MatMul(x, w) }")
    random = np.random.default_rng(0)
    weights, rows = random.standard_normal((32, 16), np.float32), random.standard_normal((5, 32), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    model.graph.node[0].name = f"<script>{HOSTILE}"
    onnx.save(model, "f.onnx")
    np.save("x.npy", rows)
    return rows @ weights


def test_run_splits_arrays_for_a_fixed_batch(command, dense):
    command("run f.onnx x.npy -o y.npz")
    with np.load("y.npz") as saved:
        np.testing.assert_allclose(saved["y"], dense, atol=1e-4)


def test_quantize_and_compare_agree_and_escape_names(command, dense):
    report = command("quantize f.onnx -o q.onnx --calibration x.npy --min-sqnr 20 --json")
    assert (report["goal_met"], report["feeds"], report["saturation"]) == (True, 3, [])
    assert report["int8_model"]["bytes"] == Path("q.onnx").stat().st_size
    printed, page = command("compare f.onnx q.onnx x.npy --report r.html"), Path("r.html").read_text("utf-8")
    for text in (printed, page):
        assert f"{report['outputs'][0]['sqnr']:.1f} dB" in text
        assert r"[/red]:smile:\x1b[2J\nx" in text
    assert ("<script" in page, "&lt;script&gt;" in page, page.count("<svg")) == (False, True, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize f.onnx -o f.onnx", "would overwrite"),
        ("quantize f.onnx -o x.npy --calibration x=x.npy", "would overwrite"),
        ("quantize f.onnx -o q.html --report q.html", "would overwrite"),
        ("quantize f.onnx -o q.onnx --min-sqnr 20", "needs --calibration"),
        ("compare f.onnx f.onnx --report f.onnx", "must name an .html file"),
        ("compare f.onnx m.onnx", "different inputs"),
        ("compare f.onnx f.onnx x.npy --mean red", "--mean"),
    ],
)
def test_quantize_and_compare_refuse_before_writing(command, dense, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command(line, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line", ["quantize f.onnx -o q.onnx", "compare f.onnx f.onnx --report r.html", "run f.onnx x.npy -o y.npz"]
)
def test_an_interrupt_leaves_no_file(dense, monkeypatch, line):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = set(Path().iterdir())
    monkeypatch.setattr("exact8.quantizer.files.os", types.SimpleNamespace(fsync=interrupt))
    monkeypatch.setattr(sys, "argv", ["exact8", *line.split()])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit) as stop:
        main()
    assert (stop.value.code, set(Path().iterdir())) == (130, before)
