"""One command or call takes a transformers folder, a hub name or a PyTorch module, and its controls work."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from float_networks import Net, decibels, residual_network, schemes
from PIL import Image
from torch import nn

import exact8
from exact8.quantizer.analysis import comparison

TEXT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
TOKENS = {"input_ids": np.arange(30).reshape(3, 10) * 7, "attention_mask": np.ones((3, 10), np.int64)}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def text_folder(name="DistilBertForSequenceClassification", folder="source", **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**TEXT | settings)).eval()
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"model_max_length": 48}', "utf-8")
    return model


def assert_close(path, feed, expected, least=25):
    for session in (exact8.InferenceSession(path), onnxruntime.InferenceSession(path)):
        assert decibels(session.run(None, feed)[0], expected.detach().numpy()) > least


def logits(model, feed):
    return model(**{name: torch.from_numpy(value) for name, value in feed.items()}).logits


def test_a_text_model_needs_no_other_option(command):
    model = text_folder(hidden_dim=64)
    report = command("quantize source -o out --json")
    assert (report["feeds"], report["warnings"], report["float_model"]["path"]) == (64, [], "source")
    assert "sample text" in report["notes"][0]
    assert {layer["scheme"] for layer in report["layers"]} == {"embedding", "per-row", "float"}
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json",
    ]  # fmt: skip
    assert sorted(path.name for path in Path().iterdir()) == ["out", "source"]
    Path("texts.txt").write_text("Something else.\n", "utf-8")
    assert command("compare source out texts.txt --json")["outputs"][0]["sqnr"] > 25
    assert_close("out/model.onnx", TOKENS, logits(model, TOKENS))


def test_texts_are_cut_to_the_models_positions_and_a_goal_needs_no_data(command):
    text_folder(hidden_dim=64, max_position_embeddings=20)
    assert command("quantize source -o out --min-sqnr 10 --samples 9 --report out/page.html --json")["feeds"] == 9
    assert Path("out/page.html").exists()


def test_an_image_model_is_calibrated_on_photographs(command):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=20
    )
    (model := transformers.ResNetForImageClassification(config).eval()).save_pretrained("source")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    Path("source/preprocessor_config.json").write_text(json.dumps(settings), "utf-8")
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(9, 40, 50, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    report = command("quantize source -o out --calibration photos --report page.html --json")
    assert report["shapes"] == {"pixel_values": [1, 3, 32, 32]}
    assert [layer["scheme"] for layer in report["layers"]] == ["static"] * 4 + ["per-row"]
    feed = {"pixel_values": np.random.default_rng(1).uniform(-0.7, 0.7, (2, 3, 40, 24)).astype(np.float32)}
    assert_close("out/model.onnx", feed, logits(model, feed))
    assert "convolutions need calibration data" in command("quantize source -o out")


def test_a_decoder_of_another_family_reports_its_divergence_and_generates(command):
    text_folder("GPT2LMHeadModel", bos_token_id=0, eos_token_id=0)
    output = command("quantize source -o out --json")["outputs"][0]
    assert 0 < output["divergence"] < 1e-3
    assert output["top1_agreement"] > 0.9
    assert sum(sorted(each.dims) == [32, 300] for each in onnx.load("out/model.onnx").graph.initializer) == 1
    assert exact8.LanguageModel("out").new_context().feed([1, 2, 3]).shape == (300,)
    assert "4 bits are for" in command("quantize source -o other --bits 4", fails=True)


def test_a_language_model_in_4_bits(command):
    text_folder("LlamaForCausalLM", intermediate_size=64, max_position_embeddings=32)
    report = command("quantize source -o out --bits 4 --exclude *.o_proj --json")
    assert 0 < report["divergence"] < 0.1
    assert 0.5 < report["top1_agreement"] <= 1
    assert [layer["name"] for layer in report["layers"] if layer["reason"]] == ["model.layers.0.self_attn.o_proj"]
    assert report["int8_model"] == {"path": str(Path("out/model.onnx")), "bytes": Path("out/model.onnx").stat().st_size}
    assert "KL divergence" in command("quantize source -o out")
    assert "KL divergence" not in command("quantize source -o out --no-report")
    assert exact8.LanguageModel("out").new_context().feed([1, 2, 3]).shape == (300,)
    for options, message in {
        "--exclude head": "'lm_head'",
        "--mean 1": "do not apply",
        "--calibration out": ".txt",
    }.items():
        assert message in command(f"quantize source -o other {options}", fails=True)
    assert not Path("other").exists()
    assert "only `exact8 quantize` compares" in command("compare source out", fails=True)


def test_a_result_replaces_an_earlier_one_whole_and_nothing_else(command):
    text_folder("LlamaForCausalLM", "first", intermediate_size=64, max_position_embeddings=32)
    text_folder(folder="second", hidden_dim=64)
    command("quantize first -o out --no-report")
    Path("out/notes.txt").write_text("mine", "utf-8")
    command("quantize second -o out --no-report")
    assert (Path("out/genai_config.json").exists(), Path("out/notes.txt").read_text("utf-8")) == (False, "mine")

    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for target, message in {
        "second": "did not write", "first": "did not write", "x.onnx": "must be a folder",
        "out/notes.txt": "must be a folder", "no/such": "not in a folder", "out --exclude nothing": "no layer matches",
    }.items():  # fmt: skip
        assert message in command(f"quantize second -o {target}", fails=True)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("calibration", [None, ["One text.", "Another,\nof two lines."], [TOKENS]])
def test_a_folder_from_python(calibration):
    model = text_folder(hidden_dim=64)
    result = exact8.quantize_model(Path("source"), "out", calibration and iter(calibration))
    assert (result.path, result.feeds) == (Path("out/model.onnx"), len(calibration or range(64)))
    assert_close(result.path, TOKENS, logits(model, TOKENS))


def test_a_module_with_a_data_loader():
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish(), nn.Flatten(), nn.Linear(288, 10))
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.arange(64))
    result = exact8.quantize_model(module, "m.onnx", torch.utils.data.DataLoader(data, 8), example_inputs=data[:2][0])
    assert (schemes(result), result.feeds, module.training) == (["static", "per-row"], 8, True)
    assert_close("m.onnx", {"input": data[:5][0].numpy()}, module.eval()(data[:5][0]), 30)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (nn.Linear(4, 4), {}, "example_inputs are needed"),
        (b"", {"example_inputs": np.ones(4)}, "for no other source"),
        (b"", {"bits": 4}, "4 bits are for"),
        (b"", {"bits": 3}, "bits must be 4 or 8"),
        (b"", {"threads": 0}, "threads"),
        (b"", {"exclude": [1]}, "exclude must be"),
        (".", {"calibration": "texts.txt"}, "in a list"),
    ],
)
def test_options_that_do_not_fit(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        exact8.quantize_model(source, "out", **options)
    assert not list(Path().iterdir())


@pytest.fixture
def residual():
    net = residual_network()
    model = net.model(2)
    for index, node in enumerate(node for node in model.graph.node if node.op_type == "Conv"):
        node.name = f"/block[{index}]/Conv"
    onnx.save(model, "f.onnx")
    np.save("x.npy", net.normal(16, *net.shape))
    return net


@pytest.mark.parametrize(
    ("exclude", "floats"), [("/block[1]/Conv", [1]), (["*[02]]/Conv", "n13"], [0, 2, 4]), ("/block*", [0, 1, 2, 3])]
)
def test_layers_are_excluded_by_name_or_pattern(residual, exclude, floats):
    result = exact8.quantize_model("f.onnx", "q.onnx", residual.feeds(), exclude=exclude)
    assert [index for index, layer in enumerate(result.layers) if layer.reason == "it is excluded"] == floats
    assert schemes(result).count("float") == len(floats)


def test_an_exclusion_that_matches_nothing_is_refused_with_names(residual, command):
    message = command("quantize f.onnx -o q.onnx --exclude /block[0]/Conv --exclude BLOCK", fails=True)
    assert "no layer matches the exclusion 'BLOCK'" in message
    assert "'/block[1]/Conv'" in message
    assert not Path("q.onnx").exists()


def test_method_threads_and_no_report(residual, command, monkeypatch):
    assert command("quantize f.onnx -o a.onnx --calibration x.npy --threads 1 --json")["threads"] == 1
    monkeypatch.setattr("exact8.cli.quantizing.compare_models", pytest.fail)
    report = command("quantize f.onnx -o b.onnx --calibration x.npy --method mse --no-report --json")
    assert (report["feeds"], len(report["layers"]), report["goal_met"]) == (16, 5, None)
    exact8.quantize_model("f.onnx", "c.onnx", [{"x": x[None]} for x in np.load("x.npy")], method="mse")
    assert Path("a.onnx").read_bytes() != Path("b.onnx").read_bytes() == Path("c.onnx").read_bytes()
    assert "4 static, 1 per-row" in command("quantize f.onnx -o b.onnx --calibration x.npy --no-report")
    assert "together" in command("quantize f.onnx -o b.onnx --no-report --report r.html", fails=True)


def test_the_report_compares_large_layers_on_few_feeds(residual, command, monkeypatch):
    whole = command("quantize f.onnx -o q.onnx --calibration x.npy --json")
    monkeypatch.setattr(comparison, "_LAYER_VALUES", 8000)
    bounded = command("compare f.onnx q.onnx x.npy --json")
    assert "The layers' figures are for 4 of the feeds." in bounded["notes"]
    assert bounded["outputs"] == whole["outputs"]
    figures = [[layer["own_sqnr"] for layer in report["layers"]] for report in (bounded, whole)]
    assert figures[0] != figures[1] == pytest.approx(figures[0], abs=3)


def test_a_comparison_says_when_a_result_is_poor(residual, command):
    command("quantize f.onnx -o q.onnx --calibration x.npy --no-report")
    np.save("loud.npy", np.load("x.npy") * 20)
    printed = command("compare f.onnx q.onnx loud.npy --report r.html")
    for text in (printed, Path("r.html").read_text("utf-8")):
        assert "The result is poor" in text
        assert "The layers with most error of their own are" in text


def test_a_model_that_generated_inputs_do_not_fit_is_still_written(command):
    net = Net(("length",))
    net.op("MatMul", "x", net.normal(32, 32))
    onnx.save(net.model(2), "f.onnx")
    assert "The result was not measured" in command("quantize f.onnx -o q.onnx")
    assert exact8.InferenceSession("q.onnx").run(None, {"x": net.normal(2, 32)})[0].shape == (2, 32)
