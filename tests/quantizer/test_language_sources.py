"""The folders that are built from directly, and those that are refused."""

import json
import shutil

import numpy as np
import pytest
import small_checkpoints
from safetensors.numpy import load_file, save_file

import exact8
from exact8.generation.folder import ModelFolder
from exact8.quantizer.language import is_built_directly, write_language_model

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    small_checkpoints.write(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def refusal(source, kind=exact8.ModelError, **options):
    """It comes before any slow work."""
    (draft := source.with_name("draft")).mkdir(exist_ok=True)
    with pytest.raises(kind) as caught:
        write_language_model(ModelFolder(source), draft, progress=lambda stage, *_: pytest.fail(stage), **options)
    return str(caught.value)


def edit_tensors(source, changes):
    tensors = load_file(source / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, source / "model.safetensors")


def test_which_folders_are_built_directly(source):
    assert is_built_directly(ModelFolder(source))
    for changes in ({"architectures": ["LlamaForSequenceClassification"]}, {"architectures": ..., "model_type": []}):
        small_checkpoints.edit_config(source, **changes)
        assert not is_built_directly(ModelFolder(source))
    small_checkpoints.edit_config(source, model_type="llama")
    assert is_built_directly(ModelFolder(source))
    (source / "model.safetensors").unlink()
    assert not is_built_directly(ModelFolder(source))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "no rope_parameters.factor"),
        ({"rope_parameters": {"mrope_section": [1]}}, "rope_parameters.mrope_section"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta must be a positive number"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"hidden_size": ...}, "no hidden_size"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**6}, "past the limit of 1,024"),
        ({"max_position_embeddings": 1 << 24, "head_dim": 128}, "max_position_embeddings"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"head_dim": 15}, "must be even"),
        ({"num_hidden_layers": 1}, "has no place in the model"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
    ids=str,
)
def test_settings_that_are_not_followed(source, changes, message):
    small_checkpoints.edit_config(source, **changes)
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "is missing"),
        (np.zeros((96, 64), np.float32), "has shape (96, 64), where config.json needs (64, 96)"),
        (np.zeros((64, 96), np.int8), "has the type I8"),
        (np.full((64, 96), np.inf, np.float16), "has values that are not finite"),
    ],
)
def test_damaged_tensors(source, value, message):
    edit_tensors(source, {DOWN: value})
    assert f"'{DOWN}' {message}" in refusal(source)


def test_a_file_that_is_cut_short(source):
    (file := source / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "'model.safetensors' is damaged" in refusal(source)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../outside.safetensors", "outside the folder"), ("gone.safetensors", "is missing"), (3, "weight_map")],
)
def test_bad_shards(source, shard, message):
    (source / "model.safetensors").rename(source.parent / "outside.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {DOWN: shard}}))
    assert message in refusal(source)


def test_bad_arguments(source):
    assert "bits must be 4 or 8" in refusal(source, ValueError, bits=5)
    assert "texts must be a list" in refusal(source, TypeError, texts="one text")
    assert "needs at least 64" in refusal(source, ValueError, texts=["Too short.", ""])
    (source / "tokenizer.json").unlink()
    assert "tokenizer.json is missing" in refusal(source)


@pytest.mark.parametrize("texts", [None, ["Some words. " * 20]])
def test_activations_that_overflow(source, tmp_path, texts):
    edit_tensors(source, {DOWN: np.full((64, 96), 3e38, np.float32)})
    (tmp_path / "draft").mkdir()
    with pytest.raises(exact8.ModelError, match="not finite"):
        write_language_model(ModelFolder(source), tmp_path / "draft", texts=texts)


def test_loading_it_as_it_is_names_the_command(source):
    with pytest.raises(exact8.ModelError, match="exact8 quantize"):
        exact8.LanguageModel(source)
