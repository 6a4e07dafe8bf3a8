"""A model's folder as users have it: its configs, its tokenizer and its chat template."""

import json

import onnx
import pytest
import small_decoders
from small_decoders import CONTEXT, END, START, VOCABULARY

from exact8 import LanguageModel, ModelError


def changed(folder, file, **entries):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | entries))


def test_what_the_configs_say(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [10, 257]}')
    model = LanguageModel(str(folder))
    assert (model.context_length, model.vocabulary_size, model.end_tokens) == (CONTEXT, VOCABULARY, (END, 10))
    assert model.encode("é<end>") == [0xC3, 0xA9, END]
    assert model.decode([0xC3, 0xA9, END]) == "é"


def test_files_saved_on_windows(folder, model):
    (folder / "chat_template.jinja").write_text("{% if true %}\n" + small_decoders.TEMPLATE + "{% endif %}\n")
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text() + "\n" * (file.suffix == ".json"), "utf-8-sig", newline="\r\n")
    assert LanguageModel(folder).chat("Hi", max_tokens=5).read() == model.chat("Hi", max_tokens=5).read()


def test_external_data_and_a_file_chosen_by_its_path(tmp_path, load):
    folder = small_decoders.write(tmp_path, "optimum-float")
    (folder / "onnx").mkdir()
    onnx.save(onnx.load(folder / "model.onnx"), folder / "onnx/other.onnx", save_as_external_data=True)
    (folder / "model.onnx").unlink()
    wanted = load("optimum-float").generate("a", max_tokens=5).read()
    assert LanguageModel(folder / "onnx/other.onnx").generate("a", max_tokens=5).read() == wanted


def test_loading_reports_its_progress(folder):
    reports = []
    LanguageModel(folder, progress=lambda *report: reports.append(report))
    assert [done for _, done, _ in reports] == sorted(done for _, done, _ in reports)
    assert 1 == reports[0][1] < reports[-1][1] <= reports[-1][2]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("tokenizer.json", '{"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}', "json is damaged"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json is damaged: it is not a JSON object"),
        ("tokenizer_config.json", "{}", "has no chat template"),
        ("model.onnx", None, "has no 'model.onnx': make one"),
        ("model.onnx", "", "model.onnx"),
        ("genai_config.json", None, "is not a language model's folder"),
        ("genai_config.json", '{"model": ', "genai_config.json is damaged: Expecting value"),
        pytest.param("genai_config.json", "[" * 100_000, "genai_config.json is damaged", id="nested"),
        ("genai_config.json", '{"model": {}}', "it has no model.decoder"),
        ("genai_config.json", '{"model": {"decoder": {}, "context_length": -1}}', "model.context_length must be"),
        ("genai_config.json", '{"model": {"decoder": {}, "eos_token_id": "x"}}', "model.eos_token_id must be"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../m.onnx"}}}', "outside the folder"),
        ("genai_config.json", '{"model": {"decoder": {"inputs": {"input_ids": "x"}}}}', "it must take 'x'"),
        ("genai_config.json", '{"model": {"decoder": {"inputs": {"past_key_names": "x"}}}}', "takes no past"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, file, content, message):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(ModelError, match=message):
        LanguageModel(folder).chat("Hello")


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no such folder.*nowhere"):
        LanguageModel(tmp_path / "nowhere")


def test_positions_past_the_files_own_table_are_an_error(folder):
    changed(folder, "genai_config.json", model={"decoder": {}, "context_length": 2 * CONTEXT})
    context = LanguageModel(folder).new_context()
    with pytest.raises(ModelError, match=f"no index {CONTEXT}"):
        context.feed([1] * (CONTEXT + 1))
    assert len(context) == 0


def test_a_template_has_what_transformers_gives_it(folder):
    template = """{% for m in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% if tools is not none or documents is not none %}?{% endif %}
        {% generation %}{{ bos_token }}{{ m | tojson }}{{ strftime_now("%%") }}{% endgeneration %}
    {% endfor %}"""
    named = [{"name": "tools", "template": ""}, {"name": "default", "template": template}]
    changed(folder, "tokenizer_config.json", chat_template=named, bos_token={"content": "<start>"})
    messages = [{"role": "user", "content": "<é{{ 1 }}"}] * 2
    assert LanguageModel(folder).encode_chat(messages) == [START, *'{"role": "user", "content": "<é{{ 1 }}"}%'.encode()]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1,000,000 steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**10 }}", "67,108,864 characters"),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('x') }}", "67,108,864 characters"),
        ("{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = [n.s, n.s] | join %}{% endfor %}", "864"),
        ("{{ 9**99999999 }}", "4096 bits"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_budget(folder, template, message):
    changed(folder, "tokenizer_config.json", chat_template=template)
    with pytest.raises(ModelError, match=f"the chat template failed.*{message}"):
        LanguageModel(folder).chat("Hello")


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ([], ValueError, "no messages"),
        ({"role": "user", "content": "x"}, TypeError, "a list of dicts, not dict"),
        (["x"], TypeError, "message 0 must be a dict"),
        ([{"role": "user"}], TypeError, "'content' of message 0"),
    ],
)
def test_bad_messages(model, messages, error, message):
    with pytest.raises(error, match=message):
        model.chat(messages)
