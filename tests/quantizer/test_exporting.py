"""Folders of transformers and PyTorch modules become float ONNX files that give PyTorch's results."""

import collections
import copy
import json
import pathlib
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from support import run_python
from torch import nn

import exact8
from exact8.generation.folder import ModelFolder
from exact8.quantizer.companions import copy_companions
from exact8.quantizer.exporting import as_feeds, export_folder, export_module, is_module

TEXT = {
    "vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24,
    "max_position_embeddings": 24, "initializer_range": 0.3, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
BATCH, LENGTH = "batch_size", "sequence_length"
TYPED = ["input_ids", "attention_mask", "token_type_ids"]
POOLED = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def saved(name, folder, settings=TEXT, **options):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder, **options)
    return model


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def change_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text(encoding="utf-8")) | changes)


def shapes(ports):
    return {port.name: port.shape for port in ports}


def padded_texts(names):
    mask = torch.arange(11) < torch.tensor([[11], [4], [9], [6]])
    tokens = torch.randint(3, 40, mask.shape).where(mask, 1)
    return dict(zip(names, [tokens, mask.long(), (mask & (tokens > 20)).long()], strict=False))


def assert_gives(path, inputs, expected):
    """In both engines."""
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    for session in (exact8.InferenceSession(path), onnxruntime.InferenceSession(path)):
        for port, result in zip(session.get_outputs(), session.run(None, feed), strict=True):
            wanted = expected[port.name].detach().numpy()
            np.testing.assert_allclose(result, wanted, atol=1e-4 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("BertModel", TYPED, {"last_hidden_state": [BATCH, LENGTH, 16]}),
        ("BertForTokenClassification", TYPED, {"logits": [BATCH, LENGTH, 2]}),
        ("BertForQuestionAnswering", TYPED, {"start_logits": [BATCH, LENGTH], "end_logits": [BATCH, LENGTH]}),
        ("DistilBertForSequenceClassification", TYPED[:2], {"logits": [BATCH, 2]}),
        ("MPNetForMaskedLM", TYPED[:2], {"logits": [BATCH, LENGTH, 40]}),
    ],
)
def test_a_text_model_keeps_its_head_and_open_axes(name, inputs, outputs, source, scratch):
    model = saved(name, source)
    session = exact8.InferenceSession(path := export_folder(ModelFolder(source), scratch))
    assert shapes(session.get_inputs()) == {name: [BATCH, LENGTH] for name in inputs}
    assert shapes(session.get_outputs()) == outputs
    assert_gives(path, texts := padded_texts(inputs), model(**texts))


def test_nodes_are_named_for_their_modules_and_attention_is_one_step(source, scratch):
    saved("BertForSequenceClassification", source)
    path = export_folder(ModelFolder(source), scratch)
    names = {node.name for node in onnx.load(path).graph.node}
    assert {"/classifier/Gemm", "/bert/encoder/layer.0/attention/self/query/MatMul"} <= names
    steps = exact8.InferenceSession(path).explain(next(as_feeds([padded_texts(TYPED)], TYPED)))
    assert sum(step.kernel.startswith("attention") for step in steps) == 1
    assert [step.kernel for step in steps if "numpy" in f"{step.kernel} {step.kind}".lower()] == []


@pytest.mark.parametrize(
    ("name", "settings", "sides", "size", "outputs"),
    [
        ("ResNetForImageClassification", RESNET, ["height", "width"], (21, 50), ["logits"]),
        ("ViTModel", VIT | {"image_size": 16}, [16, 16], (16, 16), ["last_hidden_state", "pooler_output"]),
    ],
)
def test_an_image_has_open_sides_if_its_model_allows(name, settings, sides, size, outputs, source, scratch):
    model = saved(name, source, settings)
    write_json(source / "preprocessor_config.json", {"size": {"shortest_edge": 32}})
    session = exact8.InferenceSession(path := export_folder(ModelFolder(source), scratch))
    assert shapes(session.get_inputs()) == {"pixel_values": [BATCH, 3, *sides]}
    assert list(shapes(session.get_outputs())) == outputs
    assert_gives(path, images := {"pixel_values": torch.randn(5, 3, *size)}, model(**images))


def test_sides_that_a_trace_fixes_are_those_of_the_processor(source, scratch, monkeypatch):
    saved("ResNetForImageClassification", source, RESNET)
    write_json(source / "preprocessor_config.json", {"size": 64, "crop_size": {"height": 24, "width": 40}})
    monkeypatch.setattr(nn.AdaptiveAvgPool2d, "forward", lambda _, x: x.sum((2, 3), keepdim=True) / int(x.shape[2]))
    session = exact8.InferenceSession(export_folder(ModelFolder(source), scratch))
    assert shapes(session.get_inputs()) == {"pixel_values": [BATCH, 3, 24, 40]}


def test_a_length_that_a_trace_fixes_is_refused(source, scratch, monkeypatch):
    saved("BertForSequenceClassification", source)
    monkeypatch.setattr(transformers.models.bert.modeling_bert.BertPooler, "forward", lambda _, x: x.sum(1) / len(x[0]))
    with pytest.raises(exact8.ModelError, match=r"source': .* only for the size that it was traced with.*'logits'"):
        export_folder(ModelFolder(source), scratch)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("GPT2LMHeadModel", {}), ("Gemma2ForCausalLM", {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4})],
)
def test_a_decoder_has_a_past_and_runs_as_a_language_model(name, extra, source, scratch):
    model = saved(name, source, TEXT | extra)
    session = exact8.InferenceSession(export_folder(ModelFolder(source), scratch))
    past, whole = [BATCH, 2, "past_sequence_length", 8], "past_sequence_length + sequence_length"
    assert shapes(session.get_inputs()) == {
        "input_ids": [BATCH, LENGTH], "attention_mask": [BATCH, whole], "position_ids": [BATCH, LENGTH],
        "past_key_values.0.key": past, "past_key_values.0.value": past,
    }  # fmt: skip
    present = [BATCH, 2, whole, 8]
    outputs = {"logits": [BATCH, LENGTH, 40], "present.0.key": present, "present.0.value": present}
    assert shapes(session.get_outputs()) == outputs
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(source / "tokenizer.json"))
    copy_companions(ModelFolder(source), scratch)
    tokens, context = list(range(5, 17)), exact8.LanguageModel(scratch).new_context()
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    np.testing.assert_allclose(context.feed(tokens[:9]), expected[8], atol=1e-3)
    np.testing.assert_allclose(context.feed(tokens[9:]), expected[-1], atol=1e-3)


def test_sentence_transformers_get_hidden_states_whatever_the_head(source, scratch):
    model = saved("BertForMaskedLM", source)  # It has no pooler, which a bare model has.
    write_json(source / "modules.json", POOLED)
    path = export_folder(ModelFolder(source), scratch)
    assert list(shapes(exact8.InferenceSession(path).get_outputs())) == ["last_hidden_state"]
    assert_gives(path, texts := padded_texts(TYPED), model.bert(**texts))


@pytest.mark.parametrize("form", ["shards", "bfloat16", "pickle"])
def test_weights_in_other_forms(form, source, scratch):
    model = saved("BertModel", source, max_shard_size="4KB" if form == "shards" else "1GB")
    if form == "bfloat16":
        model.bfloat16().save_pretrained(source)
    elif form == "pickle":
        torch.save(model.state_dict(), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    assert (source / "model.safetensors").exists() == (form == "bfloat16")
    assert_gives(export_folder(ModelFolder(source), scratch), texts := padded_texts(TYPED), model.float()(**texts))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForTokenClassification"]}, r"lacks 2 of the weights .*'classifier.bias'.* random"),
        ({"intermediate_size": 32}, r"'encoder.layer.0.intermediate.dense.bias' has another shape"),
        ({"architectures": ["pipeline"]}, "has no class"),
        ({"model_type": "unheard-of"}, "knows no model_type 'unheard-of'"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"pretrained_cfg": {}}, "timm: load it yourself"),
        ({"architectures": ["T5ForConditionalGeneration"]}, "is an encoder-decoder.*optimum-cli"),
        ({"architectures": ["Wav2Vec2ForCTC"]}, "reads audio.*optimum-cli"),
        ({"architectures": ["CLIPModel"]}, "only text or only images.*optimum-cli"),
        ({"num_local_experts": 8}, "mixture of experts"),
    ],
)
def test_a_refusal_names_the_folder_and_the_reason(changes, message, source, scratch):
    saved("BertModel", source)
    change_config(source, **changes)
    with pytest.raises(exact8.ModelError, match=f"source': .*{message}"):
        export_folder(ModelFolder(source), scratch)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", "damaged", "'model.safetensors' cannot be read"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b.safetensors"}}', "outside the folder"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b.safetensors"}}', "'b.safetensors', which is missing"),
        ("model.safetensors.index.json", '{"weight_map": []}', "is damaged"),
        ("README.md", "", "has no model.safetensors or pytorch_model.bin"),
    ],
)
def test_weights_that_are_damaged_or_missing(name, text, message, source, scratch):
    transformers.BertConfig(**TEXT).save_pretrained(source)
    (source / name).write_text(text, encoding="utf-8")
    with pytest.raises(exact8.ModelError, match=message):
        export_folder(ModelFolder(source), scratch)


def add_own_code(folder, marker):
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()", encoding="utf-8")
    return {"AutoConfig": "own.Config", "AutoModel": "own.Model"}


@pytest.mark.parametrize("changes", [{"model_type": "own"}, {"architectures": ["OwnModel"]}])
def test_a_model_that_needs_its_own_code_is_refused(changes, source, scratch, tmp_path):
    saved("BertModel", source)
    change_config(source, auto_map=add_own_code(source, tmp_path / "marker"), **changes)
    with pytest.raises(exact8.ModelError, match="needs its own code, which exact8 does not run"):
        export_folder(ModelFolder(source), scratch)
    assert not (tmp_path / "marker").exists()


def test_code_and_kernels_that_a_model_can_do_without_are_ignored(source, scratch, tmp_path):
    model = saved("BertModel", source)
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "nobody/nothing")
    change_config(source, auto_map=add_own_code(source, tmp_path / "marker"), **kernels)
    write_json(source / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Slow", "own.Fast"]}})
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n", encoding="utf-8")
    assert_gives(export_folder(ModelFolder(source), scratch), texts := padded_texts(TYPED), model(**texts))
    assert not (tmp_path / "marker").exists()


def test_a_pickle_that_would_run_code_is_refused(source, scratch, tmp_path):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "marker",)

    transformers.BertConfig(**TEXT).save_pretrained(source)
    torch.save({"weight": Toucher()}, source / "pytorch_model.bin")
    with pytest.raises(exact8.ModelError, match=r"'pytorch_model\.bin' cannot be read.*more than tensors"):
        export_folder(ModelFolder(source), scratch)
    assert not (tmp_path / "marker").exists()


def test_an_older_tokenizer_becomes_a_tokenizer_json(source, scratch):
    saved("BertModel", source)
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n##s\n", encoding="utf-8")
    export_folder(ModelFolder(source), scratch)
    assert tokenizers.Tokenizer.from_file(str(scratch / "tokenizer.json")).encode("Cats").ids == [2, 5, 6, 3]


def test_without_pytorch_only_an_onnx_model_will_do(source, scratch, monkeypatch):
    saved("BertModel", source)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="needs exact8's `torch` extra"):
        export_folder(ModelFolder(source), scratch)
    write_json(source / "onnx" / "model.onnx", "")
    assert export_folder(ModelFolder(source), scratch) == source / "onnx" / "model.onnx"


def test_a_folder_with_only_an_onnx_model_is_not_exported(source, scratch):
    transformers.BertConfig(**TEXT).save_pretrained(source)
    (source / "model.onnx").touch()
    assert export_folder(ModelFolder(source), scratch) == source / "model.onnx"


def test_asking_whether_it_is_a_module_imports_no_pytorch():
    source = "import sys; from exact8.quantizer.exporting import *; print(is_module('a'), 'torch' in sys.modules)"
    assert run_python(source) == "False False"
    assert (is_module(nn.ReLU()), is_module(torch.ones(1))) == (True, False)


def test_companions_are_settings_and_later_stages_but_no_code_or_weights(source, scratch):
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    kept = ["config.json", "sentence_bert_config.json", "vocab.txt", "1_Pooling/config.json", "2_Dense/config.json"]
    for name in [*kept, "model.safetensors", "own.py", "2_Dense/own.py", "2_Dense/pytorch_model.bin"]:
        write_json(source / name, name)
    safetensors.torch.save_file({"weight": torch.ones(2)}, source / "2_Dense" / "model.safetensors")
    write_json(source / "modules.json", [*POOLED, dense, {"path": "./", "type": "own.Module"}])
    write_json(scratch / "config.json", "newer")
    copy_companions(ModelFolder(source), scratch)
    copied = {path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file()}
    assert copied == {*kept, "modules.json", "2_Dense/model.safetensors"}
    assert [name for name in copied if (scratch / name).read_bytes() != (source / name).read_bytes()] == ["config.json"]


@pytest.mark.parametrize(
    ("path", "message"), [("../up", "outside"), ("a/../../up", "outside"), ("C:up", "outside"), (3, "is damaged")]
)
def test_a_stage_must_be_inside_the_folder(path, message, source, scratch):
    write_json(source / "modules.json", [{"path": path, "type": "Pooling"}])
    with pytest.raises(exact8.ModelError, match=f"modules.json .*{message}"):
        copy_companions(ModelFolder(source), scratch)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.dense, self.function = nn.Linear(4, 4), function

    def forward(self, x, other=None, scale=1):
        return self.function(self.dense(x) * scale, other)


def test_a_module_is_left_as_it_was_and_exported_in_float32(scratch):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1)).half()
    module[0].eval()
    example, before, random_state = torch.randn(1, 3, 8, 8).half(), copy.deepcopy(module), torch.get_rng_state()
    path = export_module(module, example, scratch)
    assert [part.training for part in module.modules()] == [True, False, True, True, True]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert shapes(exact8.InferenceSession(path).get_inputs()) == {"input": [BATCH, 3, "input_axis_2", "input_axis_3"]}
    assert "/0/Conv" in {node.name for node in onnx.load(path).graph.node}
    assert_gives(path, {"input": (images := torch.randn(3, 3, 5, 11))}, {"output": before.float().eval()(images)})


@pytest.mark.parametrize(
    "example",
    [
        (torch.ones(2, 4), torch.ones(2, 4), 3),
        (np.ones((2, 4)), np.ones((2, 4), np.float16), 3),
        {"scale": 3, "x": torch.ones(2, 4), "other": torch.ones(2, 4)},
    ],
)
def test_inputs_are_named_for_parameters_and_other_arguments_are_fixed(example, scratch):
    path = export_module(module := Custom(torch.sub), example, scratch)
    assert shapes(exact8.InferenceSession(path).get_inputs()) == {"x": [BATCH, 4], "other": [BATCH, 4]}
    inputs = {"x": torch.randn(5, 4), "other": torch.randn(5, 4)}
    assert_gives(path, inputs, {"output": module(**inputs, scale=3)})


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda y, _: (y, None, [-y, y + 1]), ["output", "output_2.0", "output_2.1"]),
        (lambda y, _: {"scores": y, "x": -y}, ["scores", "x#1"]),
        (lambda y, _: collections.namedtuple("Pair", "low high")(y, y), ["low", "high"]),
    ],
)
def test_output_names(function, names, scratch):
    session = exact8.InferenceSession(export_module(Custom(function), (torch.ones(2, 4), torch.ones(2)), scratch))
    assert list(shapes(session.get_outputs())) == names
    assert list(shapes(session.get_inputs())) == ["x", "other"]


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda y, _: y.sum(1) / y.shape[1], "x_axis_1"),
        (lambda y, _: y.sum(1) / int(y.shape[1]), 6),
        (lambda y, _: y + torch.ones(6, 1), 6),
        (lambda y, _: nn.functional.adaptive_avg_pool2d(y[:, None], 2), 6),
    ],
)
def test_an_axis_is_open_only_where_the_file_is_right(function, length, scratch):
    session = exact8.InferenceSession(export_module(Custom(function), torch.randn(1, 6, 4), scratch))
    assert shapes(session.get_inputs()) == {"x": [BATCH, length, 4]}


def test_pytorchs_own_encoder_takes_any_length(scratch):
    module = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    example = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2]])}
    inputs = {"src": torch.randn(3, 7, 8), "src_key_padding_mask": torch.arange(7) > torch.tensor([[1], [6], [3]])}
    assert_gives(export_module(module, example, scratch), inputs, {"output": module(**inputs)})


def test_attention_with_a_boolean_mask_is_one_step_and_keeps_hidden_rows_zero(scratch):
    module = Custom(lambda y, mask: nn.functional.scaled_dot_product_attention(y, y, y, mask[:, None, None]))
    inputs = {"x": torch.randn(3, 2, 5, 4), "other": torch.arange(5) < torch.tensor([[5], [0], [2]])}
    assert_gives(path := export_module(module, inputs, scratch), inputs, {"output": module(**inputs)})
    steps = exact8.InferenceSession(path).explain(next(as_feeds([inputs], list(inputs))))
    assert sum(step.kernel.startswith("attention") for step in steps) == 1


def test_a_model_of_transformers_as_a_module(scratch):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT)).eval()
    example = transformers.BatchEncoding(dict.fromkeys(TYPED[:2], torch.ones(1, 5, dtype=torch.long)))
    assert_gives(export_module(model, example, scratch), texts := padded_texts(TYPED[:2]), model(**texts))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("function", "example", "error", "message"),
    [
        (torch.add, None, TypeError, "a module needs example_inputs"),
        (torch.add, (1, 2), ValueError, "example_inputs has no tensor"),
        (torch.add, ([torch.ones(4)],), TypeError, "'x' of example_inputs holds tensors inside a list"),
        (torch.add, torch.ones(2, 5), exact8.ModelError, "Custom: it fails on example_inputs: RuntimeError"),
        (lambda *_: None, torch.ones(2, 4), exact8.ModelError, "returns no tensor"),
        (lambda y, _: (y, "a"), torch.ones(2, 4), exact8.ModelError, "'output_1' is of type str"),
        (lambda y, _: torch.linalg.svdvals(y), torch.ones(2, 4), exact8.ModelError, "cannot export it.*linalg_svdvals"),
        (lambda y, x: y if x > 0 else -y, (torch.ones(4), torch.tensor(1.0)), exact8.ModelError, "only for the values"),
    ],
)
def test_a_refused_module_prints_nothing(function, example, error, message, scratch, capfd):
    with pytest.raises(error, match=message):
        export_module(Custom(function), example, scratch)
    assert capfd.readouterr() == ("", "")


def test_an_export_prints_nothing(source, scratch, capfd):
    saved("BertForPreTraining", source)
    change_config(source, architectures=["BertModel"])  # transformers would list the weights that are left over.
    capfd.readouterr()
    export_folder(ModelFolder(source), scratch)
    assert capfd.readouterr() == ("", "")


def test_samples_become_feeds_without_their_labels():
    x, ids, labels = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True), torch.arange(2), torch.zeros(2)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, ids, labels), batch_size=2)
    by_name = {"labels": labels, "ids": [0, 1], "x": np.ones((2, 3))}
    feeds = list(as_feeds([(x, None, ids), *loader, by_name, (by_name, labels)], ["x", "ids"]))
    assert [list(feed) for feed in feeds] == [["x", "ids"]] * 4
    for feed in feeds:
        np.testing.assert_array_equal(feed["x"], np.ones((2, 3), np.float32), strict=True)
        np.testing.assert_array_equal(feed["ids"], np.arange(2, dtype=np.int64), strict=True)


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        ("text", TypeError, "item 1 must be a tensor, a tuple or a dict, not str"),
        ({"y": torch.ones(1)}, ValueError, "item 1 has no tensor for the input 'x'"),
        ({"x": [[1], [2, 3]]}, ValueError, "'x' of calibration item 1 has rows of different lengths"),
    ],
)
def test_a_bad_sample_is_refused_when_it_is_reached(sample, error, message):
    feeds = as_feeds([torch.ones(1), sample], ["x"])
    assert next(feeds)["x"].tolist() == [1]
    with pytest.raises(error, match=message):
        next(feeds)


def test_one_batch_is_not_taken_for_many():
    with pytest.raises(TypeError, match="put a single one in a list"):
        as_feeds(torch.ones(4, 3), ["x"])
