"""The commands that take a language model's folder."""

import io
import sys
from pathlib import Path

import onnx
import pytest
import small_decoders

import exact8


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)


def test_generate_is_the_librarys(command, model):
    wanted = model.generate("Once", max_tokens=9, temperature=0.8, top_k=50, top_p=0.9, seed=3, stop=["ab", "cd"])
    options = "--max-tokens 9 --temperature 0.8 --top-k 50 --top-p 0.9 --seed 3 --stop ab --stop cd --threads 1"
    report = command(f"generate model Once {options} --json")
    assert (report["text"], report["tokens"]) == (wanted.read(), list(wanted.tokens))
    assert report["finish_reason"] == wanted.finish_reason
    assert report["tokens_per_second"] > 0


def test_the_models_text_stays_text(command, says):
    says("[red]a\x1b[2J\rb\x9b\n\tc".encode())
    assert command("generate model x") == "[red]a\\x1b[2J\\rb\\x9b\n\tc\n"


def test_a_chat_outlives_ctrl_c_and_starts_afresh(command, says, monkeypatch):
    asked, chat = [], exact8.LanguageModel.chat
    monkeypatch.setattr(
        exact8.LanguageModel, "chat", lambda self, x, **y: asked.append([m["content"] for m in x]) or chat(self, x, **y)
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\ntwo\n/reset\nthree"))
    says([*b"A", KeyboardInterrupt(), *b"B"], b"C")
    assert command("chat model --system Hush") == "A\nB\nC\n"
    assert asked == [["Hush", "one"], ["Hush", "one", "A", "two"], ["Hush", "three"]]


def test_bench(command):
    report = command("bench model --size prompt=9 --size answer=3 --seconds 0 --json")
    assert (report["inputs"], report["skipped"]) == ({"prompt": [9], "answer": [3]}, {})
    assert report["engines"]["ONNX Runtime, exact"]["exact8_answer_speedup"] > 0
    assert "Answer tokens/s" in command("bench model --seconds 0 --alone")


def test_explain(command):
    Path("prompt.txt").write_text("Some words", "utf-8-sig")
    printed = command("explain model prompt.txt")
    assert "4-bit blocks of 32" in printed
    assert "over the cache" in printed


@pytest.mark.parametrize(("name", "is_promised"), [("genai-int4", True), ("optimum-dynamic", False)])
def test_verify_also_cuts_the_tokens_in_several_ways(command, name, is_promised):
    small_decoders.write(Path(name), name)
    report = command(f"verify {name} --threads 2 --json")
    assert (report["agree"], report["cuts_agree"], report["cuts_promised"]) == (True, is_promised, is_promised)


def test_verify_excuses_angles_that_depend_on_the_length(command):
    graph = (model := onnx.load("model/model.onnx")).graph
    at, attention = next((at, node) for at, node in enumerate(graph.node) if node.op_type == "GroupQueryAttention")
    total, cosines, sines = attention.input[6:]
    graph.initializer.append(onnx.helper.make_tensor("limit", onnx.TensorProto.INT32, [], [28]))
    graph.node.insert(at, onnx.helper.make_node("Where", ["is_long", sines, cosines], ["chosen"]))
    graph.node.insert(at, onnx.helper.make_node("Greater", [total, "limit"], ["is_long"]))
    attention.input[7] = "chosen"
    onnx.save(model, "model/model.onnx")
    assert "they change the logits, since the file's rotary angles" in command("verify model --threads 1")


def test_chat_needs_standard_input(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input" in command("chat model", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate nowhere x", "nowhere"),
        ("generate model x --top-p 2", "top_p must be"),
        ("generate model " + "x" * 401, "401 tokens do not fit"),
        ("chat .", "is not a language model's folder"),
        ("bench model --size batch=2", "neither prompt=N nor answer=N"),
        ("explain model x.npy", "a .txt file with the prompt"),
    ],
    ids=lambda text: text[:30],
)
def test_errors(command, line, message):
    assert message in command(line, fails=True)
