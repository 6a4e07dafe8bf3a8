"""hf:// addresses, against a stand-in for the Hub's client."""

import hashlib
import sys
import types
from pathlib import Path

import onnx
import pytest
import small_decoders
import tokenizers
from command_files import EXPECTED, make_model, save_files
from PIL import Image

import exact8


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files()


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub's client: serves the folder `remote`, and lists what it was asked for."""
    asked = []

    def hf_hub_download(repository, file, revision, repo_type):
        asked.append((repository if repo_type == "model" else f"{repo_type}s/{repository}", file, revision))
        if not Path("remote", file).exists():
            raise type("EntryNotFoundError", (Exception,), {})("404")
        data = Path("remote", file).read_bytes()
        name = hashlib.sha256(data).hexdigest()
        path, blob = Path("models--owner--repo/snapshots/c0ffee", file), Path("blobs", name[:2], name)
        for each in (path, blob):
            each.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        path.unlink(missing_ok=True)
        path.symlink_to(blob.resolve())
        return str(path)

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=hf_hub_download))
    Path("remote/onnx").mkdir(parents=True)
    onnx.save(make_model(), "remote/onnx/m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    return asked


def test_hub_model_comes_with_the_data_of_its_commit(command, hub):
    (summary,) = command("run hf://owner/repo@v1/onnx/m.onnx both.npz --json")["outputs"]
    assert summary["first"] == EXPECTED.ravel().tolist()
    assert hub == [("owner/repo", "onnx/m.onnx", "v1"), ("owner/repo", "onnx/m.data", "c0ffee")]


def publish_identity(signature):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({signature} x) => ({signature} y) {{ y = Identity(x) }}'
    onnx.save(onnx.parser.parse_model(text), "remote/onnx/same.onnx")
    return "hf://owner/repo@v1/onnx/same.onnx"


def test_text_brings_the_tokenizer_and_its_settings(command, hub):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 5}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("remote/tokenizer.json")
    Path("remote/tokenizer_config.json").write_text('{"model_max_length": 2}')
    Path("a.txt").write_text("a a a")
    address = publish_identity("int64[n, length]")
    assert command(f"run {address} a.txt --json")["outputs"][0]["first"] == [5, 5]
    for line in ("bench --alone --seconds 0", "explain", "verify"):
        assert command(f"{line} {address} a.txt --threads 1 --json")["inputs"] == {"x": [1, 2]}
    assert {revision for _, _, revision in hub} == {"v1"}
    assert not any("processor" in file for _, file, _ in hub)


def test_images_bring_their_processor(command, request, monkeypatch):
    client = pytest.importorskip("huggingface_hub")  # transformers imports more of it than the stand-in has.
    asked = request.getfixturevalue("hub")
    download = sys.modules["huggingface_hub"].hf_hub_download
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)  # First, as the client imports its names on use.
    monkeypatch.setattr(client, "hf_hub_download", download)
    Path("remote/preprocessor_config.json").write_text('{"size": 1}')
    Path("remote/config.json").write_text('{"model_type": "vit"}')
    Image.new("RGB", (9, 7), (255, 0, 255)).save("a.png")
    (summary,) = command(f"run {publish_identity('float[n, 3, h, w]')} a.png --json")["outputs"]
    assert summary["first"] == [1, -1, 1]
    assert {revision for _, _, revision in asked} == {"v1"}
    assert not any("tokenizer" in file for _, file, _ in asked)


@pytest.mark.parametrize("address", ["owner/repo", "owner/repo@v1/", "owner/repo/onnx", "owner/repo/onnx/model.onnx"])
def test_a_language_model_on_the_hub(command, hub_client, address):
    wanted = exact8.LanguageModel(small_decoders.write(Path("remote"), "optimum-float")).generate("a", max_tokens=5)
    Path("remote/model.onnx").rename("remote/onnx/model.onnx")
    assert command(f"generate hf://{address} a --max-tokens 5 --json")["text"] == wanted.read()
    assert "there is no file" in command("generate hf://owner/repo/onnx/other.onnx a", fails=True)


@pytest.fixture(params=["with its parser", "of an older release"])
def hub_client(request):
    parser = pytest.importorskip("huggingface_hub").parse_hf_uri if request.param == "with its parser" else None
    asked = request.getfixturevalue("hub")
    if parser:
        sys.modules["huggingface_hub"].parse_hf_uri = parser
    return asked


@pytest.mark.parametrize(
    ("address", "repository", "revision"),
    [
        ("o/r", "o/r", None),
        ("o/r@refs/pr/3", "o/r", "refs/pr/3"),
        ("o/r@refs%2Fpr%2F3", "o/r", "refs/pr/3"),
        ("o/r@refs/convert/v-1", "o/r", "refs/convert/v-1"),
        ("o/r@feature%2Fx", "o/r", "feature/x"),
        ("models/o/r", "o/r", None),
        ("models/o/r@v1", "o/r", "v1"),
        ("spaces/o/r", "spaces/o/r", None),
    ],
)
def test_hub_addresses(command, hub_client, address, repository, revision):
    command(f"info hf://{address}/onnx/m.onnx")
    assert hub_client == [(repository, "onnx/m.onnx", revision), (repository, "onnx/m.data", "c0ffee")]


@pytest.mark.parametrize(
    "address", ["o", "models/o/r", "o/r@refs/pr/3", "o/r@/m.onnx", "o/r/../m.onnx", "buckets/o/r/m"]
)
def test_bad_hub_addresses(command, hub_client, address):
    assert "hf://OWNER/REPO/FILE" in command(f"info hf://{address}", fails=True)
    assert hub_client == []


def test_hub_failures(command, hub, monkeypatch):
    assert "cannot download 'none.onnx' from owner/repo" in command("info hf://owner/repo/none.onnx", fails=True)
    path = Path("remote/onnx/m.onnx")
    path.write_bytes(path.read_bytes().replace(b"m.data", b"../key"))
    assert "outside the model's folder" in command("info hf://owner/repo/onnx/m.onnx", fails=True)
    assert [file for _, file, _ in hub] == ["none.onnx", "onnx/m.onnx"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "`hub` extra" in command("info hf://owner/repo/onnx/m.onnx", fails=True)
