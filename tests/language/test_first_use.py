"""`generate` and `chat` on a folder of safetensors, which they quantize once and keep."""

import io
import shutil
import sys
from pathlib import Path

import pytest
import small_checkpoints
import small_decoders

from exact8.generation.folder import ModelFolder
from exact8.quantizer.language import cache


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    small_checkpoints.write(folder := tmp_path_factory.mktemp("llama"), num_hidden_layers=1, max_position_embeddings=32)
    return folder


@pytest.fixture(autouse=True)
def builds(original, tmp_path, monkeypatch):
    """The bits of each model that is built. Kernels stay in the session's cache."""
    shutil.copytree(original, tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(cache, "_REMEMBERED_BYTES", 10_000)
    seen, write = [], cache.write_language_model
    monkeypatch.setattr(cache, "write_language_model", lambda *x, **y: seen.append(y["bits"]) or write(*x, **y))
    return seen


def kept(progress=lambda *_: None):
    return cache.quantized_folder(ModelFolder("source"), 8, 1, progress, pytest.fail)


def folders():
    return [path for path in Path("cache/models").iterdir() if path.is_dir()]


def test_each_width_is_built_once(command, builds, says, monkeypatch):
    first = command("generate source Once --max-tokens 5 --json")["tokens"]
    assert command("generate source Once --max-tokens 5 --json --bits 8")["tokens"] == first
    says(b"Hello")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert command("chat source --bits 4") == "Hello\n"
    assert builds == [8, 4]


def test_an_entry_follows_the_content_and_the_version(builds, monkeypatch):
    first = kept()
    shutil.copytree(Path("source").rename("moved"), "source")
    assert (kept(), builds) == (first, [8])
    data = (file := Path("source/model.safetensors")).read_bytes()
    file.write_bytes(data[:-4] + bytes(4))
    second = kept()
    small_checkpoints.edit_config(Path("source"), rms_norm_eps=0.1)
    third = kept()
    monkeypatch.setattr("exact8.__version__", "99")
    assert len({first, second, third, kept()}) == 4


def test_an_entry_from_the_hub_follows_the_commit(command, builds, monkeypatch):
    asked, snapshot = [], Path("source")

    def file_if_present(address):
        asked.append(address)
        return path if (path := snapshot / address.removeprefix("hf://owner/model/")).is_file() else None

    monkeypatch.setattr("exact8.hub.file_if_present", file_if_present)
    command("generate hf://owner/model x --max-tokens 1")
    asked.clear()
    command("generate hf://owner/model x --max-tokens 1")
    assert builds == [8]
    assert len(asked) == len(set(asked)) <= 5
    snapshot = snapshot.rename("next commit")
    command("generate hf://owner/model x --max-tokens 1")
    assert builds == [8, 8]


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "manifest.json"])
def test_a_damaged_entry_is_built_again(builds, name):
    data = (file := kept() / name).read_bytes()
    file.write_bytes(data[:-1] + b"?")
    assert (kept() / name).read_bytes() == data
    file.unlink()
    assert (kept() / name).read_bytes() == data
    assert (len(builds), len(folders())) == (3, 1)


def test_an_interrupted_build_leaves_nothing():
    def interrupt(stage, *_):
        if stage == "writing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kept(interrupt)
    assert folders() == []


def test_of_two_builds_at_once_the_first_to_finish_stays():
    finished = []
    entry = kept(lambda stage, *_: stage == "writing" and finished.append((kept() / "model.onnx").stat().st_ino))
    assert (finished, folders()) == ([(entry / "model.onnx").stat().st_ino], [Path("cache/models", entry.name)])


@pytest.mark.parametrize(
    ("design", "file", "given"),
    [("genai-int4", "model.onnx", ""), ("optimum-float", "model.onnx", ""), ("optimum-float", "a.onnx", "/a.onnx")],
)
def test_a_model_that_is_ready_is_used_as_it_is(command, builds, design, file, given):
    (small_decoders.write(Path("source"), design) / "model.onnx").rename(f"source/{file}")
    if design != "genai-int4":
        small_checkpoints.edit_config(Path("source"), model_type="llama")
    assert len(command(f"generate source{given} x --max-tokens 1 --json")["tokens"]) == 1
    assert "--bits is for" in command(f"generate source{given} x --bits 4", fails=True)
    assert builds == []


def test_mistakes_are_refused_before_quantizing(command, builds):
    assert "--bits must be 4 or 8" in command("generate source x --bits 5", fails=True)
    assert "top_p must be" in command("generate source x --top-p 2", fails=True)
    Path("source/tokenizer_config.json").unlink()
    assert "no chat template" in command("chat source", fails=True)
    Path("cache").touch()
    assert "EXACT8_CACHE" in command("generate source x", fails=True)
    assert builds == []
