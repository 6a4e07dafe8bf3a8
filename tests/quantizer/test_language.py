"""Language models that are built from safetensors, against PyTorch."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import small_checkpoints
import small_decoders
import torch

import exact8
from exact8.generation.folder import ModelFolder
from exact8.quantizer import writing
from exact8.quantizer.exclusions import Exclusions
from exact8.quantizer.language import authoring, blocks, curvature, write_language_model
from exact8.quantizer.language.architecture import PROJECTIONS
from exact8.quantizer.language.backward import readings
from exact8.quantizer.language.checkpoint import Checkpoint
from exact8.quantizer.language.forward import Layer
from exact8.quantizer.language.texts import sample_of

TOKENS = small_decoders.tokens("prompt", 40)
TEXTS = [" ".join(map(str, small_decoders.tokens(seed, 40))) for seed in range(8)]
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": {"tie_word_embeddings": True, "dtype": torch.bfloat16, "rope_scaling": LLAMA3},
    "llama with biases and odd widths": {
        "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "hidden_size": 72, "head_dim": 16,
        "intermediate_size": 77, "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "mistral": {"sliding_window": 7, "dtype": torch.float16, "shard_bytes": 40_000},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": {"head_dim": 32, "rope_theta": 500.0, "rms_norm_eps": 0.01},
}  # fmt: skip


def source_of(folder, name):
    return small_checkpoints.write(folder / "source", name.split()[0], **MODELS[name])


def quantized(folder, name="result", **options):
    (folder / name).mkdir()
    return write_language_model(ModelFolder(folder / "source"), folder / name, threads=1, **options)


def all_logits(result, tokens=TOKENS):
    context = exact8.LanguageModel(result.path.parent, 1).new_context()
    return np.stack([context.feed([token]) for token in tokens])


def peer_logits(result):
    session = onnxruntime.InferenceSession(result.path)
    feed = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in session.get_inputs()[2:]}
    feed |= {"input_ids": np.int64([TOKENS]), "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    return session.run(["logits"], feed)[0][0]


def divergence(wanted, found):
    wanted, found = (torch.tensor(each).double().log_softmax(-1) for each in (wanted, found))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_pytorch(tmp_path, name):
    wanted = small_checkpoints.logits(source_of(tmp_path, name), TOKENS)
    in_float = quantized(tmp_path, "float", texts=TEXTS, exclude=Exclusions("*"))
    assert {layer.scheme for layer in in_float.layers} == {"float"}
    np.testing.assert_allclose(all_logits(in_float), wanted, atol=2e-4)
    np.testing.assert_allclose(peer_logits(in_float), wanted, atol=2e-4)
    for bits, limit in [(8, 0.005), (4, 0.15)]:
        result = quantized(tmp_path, str(bits), bits=bits)
        assert divergence(wanted, all_logits(result)) < limit
        assert divergence(wanted, peer_logits(result)) < limit
        assert f"{bits}-bit blocks" in {layer.scheme for layer in result.layers}
        assert result.warnings == ()


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3, YARN, YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, {"rope_type": "linear", "factor": 4.0},
    ],
)  # fmt: skip
def test_rotary_settings_in_both_spellings(tmp_path, scaling):
    turns = small_checkpoints.write(tmp_path, rope_theta=300.0, rope_scaling=scaling).model.rotary_emb
    old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for changes in (
        {"rope_parameters": ..., "rope_theta": 300, "rope_scaling": old},
        {"rope_parameters": scaling | {"rope_theta": 300}, "rope_theta": ..., "rope_scaling": ...},
    ):
        small_checkpoints.edit_config(tmp_path, **changes)
        frequencies, amplitude = Checkpoint(ModelFolder(tmp_path)).architecture.rotary
        np.testing.assert_allclose(frequencies, turns.inv_freq.numpy(), rtol=1e-6)
        assert amplitude == pytest.approx(turns.attention_scaling)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_gradients_are_pytorchs(tmp_path, name):
    model, outputs = source_of(tmp_path, name), {}
    x, gradient = np.random.default_rng(0).standard_normal((2, 2, 20, 64), np.float32)
    last = model.model.layers[1]
    last.register_forward_pre_hook(lambda _, given: (outputs.setdefault("input", torch.tensor(x, requires_grad=True)),))
    last.register_forward_hook(lambda _, given, y: outputs.update(output=y))
    for own in PROJECTIONS:
        last.get_submodule(own).register_forward_hook(lambda _, given, y, own=own: outputs.update({own: y}))
    model(torch.zeros((2, 20), dtype=torch.int64))
    names = ["input", *PROJECTIONS]
    wanted = torch.autograd.grad(outputs["output"], [outputs[own] for own in names], torch.tensor(gradient))
    layer = Layer.read(Checkpoint(ModelFolder(tmp_path / "source")), 1)
    found = {own: each.copy() for step in readings(layer, x, gradient) for own, each in step.gradients.items()}
    for own, each in zip(names, wanted, strict=True):
        np.testing.assert_allclose(found.get(own, gradient), each.numpy(), atol=1e-4, err_msg=own)


def test_the_report_is_of_the_file_on_text_that_was_held_out(tmp_path):
    model, result = source_of(tmp_path, "llama"), quantized(tmp_path, bits=4)
    folder = ModelFolder(tmp_path / "source")
    tokens, fitted = sample_of(folder, Checkpoint(folder), None, tmp_path / "scratch", lambda *_: None)
    assert 0 < result.feeds == fitted < len(tokens)
    held_out, loaded = tokens[fitted:].tolist(), exact8.LanguageModel(result.path.parent, 1)
    wanted = np.concatenate([small_checkpoints.logits(model, row) for row in held_out])
    found = np.stack([context.feed([x]) for row in held_out for context in [loaded.new_context()] for x in row])
    assert result.divergence == pytest.approx(divergence(wanted, found), rel=0.03)
    assert result.top1_agreement == pytest.approx(np.mean(wanted.argmax(1) == found.argmax(1)), abs=0.02)


def test_the_model_writes_what_it_finds_likely(tmp_path):
    model, folder = source_of(tmp_path, "mistral"), ModelFolder(tmp_path / "source")
    tokens = torch.tensor(sample_of(folder, Checkpoint(folder), None, tmp_path / "scratch", lambda *_: None).tokens)
    assert bytes(tokens[0, 1:6].tolist()) == b"user\n"
    with torch.no_grad():
        logs = model(tokens).logits[:, 5:-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, tokens[:, 6:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), rel=0.04)


def test_the_file_is_the_same_again_and_with_nothing_kept_in_memory(tmp_path, monkeypatch):
    source_of(tmp_path, "qwen3")
    first = quantized(tmp_path, "first", bits=4)
    monkeypatch.setattr(authoring, "_KEPT_WEIGHT_BYTES", 0)
    monkeypatch.setattr(authoring, "_KEPT_CACHE_BYTES", 0)
    second = quantized(tmp_path, "second", bits=4, measure=False)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert (second.divergence, second.top1_agreement) == (None, None)


def test_a_large_model_is_rounded_in_parts_and_has_external_data(tmp_path, monkeypatch):
    wanted = small_checkpoints.logits(source_of(tmp_path, "llama with biases and odd widths"), TOKENS)
    monkeypatch.setattr(writing, "_MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(curvature, "_MAX_DEPTH", 32)
    monkeypatch.setattr("exact8.quantizer.language.checkpoint._CHUNK_ELEMENTS", 7200)
    result = quantized(tmp_path)
    assert {path.name for path in result.path.parent.iterdir()} == {
        "model.onnx", "model.onnx.data", "genai_config.json", "config.json", "generation_config.json",
        "tokenizer.json", "tokenizer_config.json",
    }  # fmt: skip
    assert divergence(wanted, all_logits(result)) < 0.005
    assert divergence(wanted, peer_logits(result)) < 0.005


def test_a_tied_table_is_stored_once_and_attention_uses_the_cache(tmp_path):
    source_of(tmp_path, "llama")
    result = quantized(tmp_path, texts=TEXTS)
    tables = [each.name for each in onnx.load(result.path).graph.initializer if small_decoders.VOCABULARY in each.dims]
    assert tables == ["model.embed_tokens.codes", "model.embed_tokens.scales"]
    steps = exact8.LanguageModel(result.path.parent, 1).new_context()._explain([1, 2])
    assert sum("over the cache" in step.kernel for step in steps) == 2
    assert json.loads(result.path.with_name("genai_config.json").read_text())["model"]["eos_token_id"] == [257]
    assert "only 1," in result.warnings[0]


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_excluded_layers_stay_in_float(tmp_path, name):
    wanted = small_checkpoints.logits(source_of(tmp_path, name), TOKENS)
    kept = {"lm_head", "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.down_proj"}
    result = quantized(tmp_path, exclude=Exclusions(kept))
    tied = {"model.embed_tokens"} if name == "llama" else set()
    assert {layer.name for layer in result.layers if layer.scheme == "float"} == kept | tied
    assert divergence(wanted, all_logits(result)) < 0.005


def test_the_layer_that_matters_most_gets_8_bits_or_the_blame(tmp_path, monkeypatch):
    model = source_of(tmp_path, "qwen3")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.05
    model.model.layers[0].mlp.down_proj.weight.data *= 0.05
    model.model.layers[1].mlp.down_proj.weight.data *= 20
    model.lm_head.weight.data *= 4
    model.save_pretrained(tmp_path / "source")
    schemes = {layer.name: layer.scheme for layer in quantized(tmp_path, "mixed", bits=4).layers}
    assert schemes["model.layers.1.mlp.gate_proj"] == "8-bit blocks"
    assert schemes["model.layers.0.mlp.gate_proj"] == "4-bit blocks"
    monkeypatch.setattr("exact8.quantizer.language.allocation._MAX_MEAN_BITS", 0)
    monkeypatch.setattr("exact8.quantizer.language.writing._POOR_DIVERGENCE", {4: 0.01})
    (warning,) = quantized(tmp_path, "poor", bits=4).warnings
    assert "is poor" in warning
    assert "model.layers.1.mlp.gate_proj" in warning


def test_feedback_and_searched_ranges_each_beat_plain_rounding():
    random = np.random.default_rng(0)
    weights, mixing = random.standard_normal((2, 96, 96), np.float32)
    inputs = random.standard_normal((2000, 96), np.float32) * np.float32(0.95) ** np.arange(96) @ mixing
    by_block = weights.reshape(96, 3, 32)
    steps = np.ptp(by_block, axis=2, keepdims=True) / 15
    zeros = np.rint(-by_block.min(2, keepdims=True) / steps)
    plain = ((np.clip(np.rint(by_block / steps) + zeros, 0, 15) - zeros) * steps).reshape(96, 96) - weights
    searched, fed_back = (
        blocks.round_in_blocks(weights, blocks.Feedback.of(each), 4).values(96) - weights
        for each in (np.eye(96), curvature.damped_products(inputs))
    )
    assert np.square(searched).sum() < 0.95 * np.square(plain).sum()
    assert np.square(inputs @ fed_back.T).sum() < 0.6 * np.square(inputs @ plain.T).sum()


def test_layers_of_zeros_are_no_trouble(tmp_path):
    model = source_of(tmp_path, "qwen3")
    model.model.layers[0].mlp.up_proj.weight.data *= 0
    model.model.layers[1].self_attn.o_proj.weight.data *= 0
    model.save_pretrained(tmp_path / "source")
    assert divergence(small_checkpoints.logits(model, TOKENS), all_logits(quantized(tmp_path, bits=4))) < 0.15
