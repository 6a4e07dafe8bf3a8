"""hf:// addresses, against a stand-in for the Hub's client."""

import hashlib
import sys
import types
from pathlib import Path

import onnx
import pytest
import small_decoders
from command_files import EXPECTED, make_model, save_files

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
