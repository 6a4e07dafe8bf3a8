"""From logits to text: sampling, stopping, whole characters, and prompts that share a pass or a context."""

import contextlib
import json

import numpy as np
import pytest
from small_decoders import CONTEXT, END, PROMISED, START, tokens

import exact8
from exact8.generation.decoder import Decoder
from exact8.generation.sampling import Sampler
from exact8.generation.text import TextStream


@pytest.fixture
def fed(monkeypatch):
    """For each call of the decoder, the lengths of its pieces."""
    lengths, logits = [], Decoder.logits
    monkeypatch.setattr(
        Decoder, "logits", lambda self, x: lengths.append([len(p.tokens) for p in x]) or logits(self, x)
    )
    return lengths


def test_by_default_each_token_is_the_likeliest(model):
    generation, context = model.generate("Once", max_tokens=12), model.new_context()
    assert (generation.tokens, generation.finish_reason) == ((), None)
    text, expected = generation.read(), [context.feed(list(b"Once")).argmax()]
    while len(expected) < 12:
        expected.append(context.feed(expected[-1:]).argmax())
    assert (generation.tokens, generation.finish_reason) == (tuple(expected), "length")
    assert text == bytes(map(int, expected)).decode(errors="replace")


@pytest.mark.parametrize("name", PROMISED[::2])
def test_a_seed_gives_one_text_alone_or_in_a_batch(load, name):
    prompts, options = ["a", tokens(0, 300), "And so"], {"max_tokens": 20, "seed": 5, "top_p": 0.9}
    alone = [load(name, 1).generate(prompt, **options).read() for prompt in prompts]
    assert [each.read() for each in load(name).generate_many(prompts, **options)[::-1]] == alone[::-1]
    assert load(name).generate("a", **options | {"seed": 6}).read() != alone[0]


def test_without_a_seed_texts_differ(model):
    assert len({model.generate("a", temperature=2, max_tokens=20).read() for _ in range(4)}) > 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 8, 1, 0, 4, 1]),
        ({"temperature": 0.5}, [4, 64, 1, 0, 16, 1]),
        ({"top_k": np.uint8(2)}, [0, 8, 0, 0, 4, 0]),
        ({"top_k": 4}, [2, 8, 1, 0, 4, 0]),
        ({"top_k": 99, "top_p": 0.8}, [2, 8, 0, 0, 4, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 8, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 8, 0, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, weights):
    logits = np.float32([*np.log([2, 8, 1]), -np.inf, *np.log([4, 1])]) + 50
    sampler = Sampler.of(**dict.fromkeys(("temperature", "top_k", "top_p")) | options, seed=0)
    shares = np.bincount([sampler.choose(logits, position) for position in range(3000)], minlength=6) / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.025)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(exact8.ModelError, match="logits are nan"):
        Sampler.of(None, None, None, None).choose(np.float32([1, np.nan]), 0)


@pytest.mark.parametrize(
    ("answer", "options", "pieces", "reason"),
    [
        ("é語🙂!".encode(), {}, ["é", "語", "🙂", "!"], "end"),
        ("a語".encode(), {"max_tokens": 3}, ["a", "\ufffd"], "length"),
        (b"\xffab", {}, ["\ufffda", "b"], "end"),
        ([97, START, 98], {}, ["a", "b"], "end"),
        (b"a<b<end>c", {"stop": "<end>"}, ["a", "<b"], "stop"),
        (b"aaab!", {"stop": ["!", "aab"]}, ["a"], "stop"),
        ("x語y".encode(), {"stop": "語"}, ["x"], "stop"),
        (b"a<en", {"stop": "<end>"}, ["a", "<en"], "end"),
        (b"abc", {"max_tokens": 0}, [], "length"),
    ],
)
def test_pieces_are_whole_characters_and_end_before_a_stop(model, says, answer, options, pieces, reason):
    says(answer)
    generation = model.generate("語", **options)
    assert (list(generation), generation.finish_reason, generation.text) == (pieces, reason, "".join(pieces))


def fall_back_to_bytes(folder):
    """As Llama's and Gemma's tokenizers do. They also drop a space at the start of a text."""
    file, own = folder / "tokenizer.json", {chr(byte): byte for byte in range(97, 123)} | {"_": 32}
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256) if byte not in own.values()} | own
    steps = [
        {"type": "Replace", "pattern": {"String": "_"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    changes = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Sequence", "decoders": steps},
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("falls_back", [False, True])
def test_an_answer_continues_its_prompt_from_any_byte(folder, says, falls_back):
    if falls_back:
        fall_back_to_bytes(folder)
    model, text = exact8.LanguageModel(folder, 1), "a 日本🙂\n語\ufffdx é\n🙂🙂 ok"
    for cut in range(1, len(data := text.encode())):
        says(data[cut:])
        answer = model.generate(list(data[:cut])).read()
        # A part of U+FFFD already reads as U+FFFD, so it may count as the prompt's.
        assert text in [data[:cut].decode(errors=errors) + answer for errors in ("ignore", "replace")], cut
    says("語語".encode())
    assert model.generate("a", max_tokens=4).read() == "語\ufffd"


@pytest.mark.parametrize("method", ["add", "finish"])
def test_an_answer_resumes_after_ctrl_c_in_any_step(model, monkeypatch, method):
    wanted, original, calls = model.generate("a", max_tokens=9, seed=3), getattr(TextStream, method), []
    wanted.read()

    def interrupted(*arguments):
        calls.append(result := original(*arguments))
        if len(calls) % 2:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(TextStream, method, interrupted)
    generation = model.generate("a", max_tokens=9, seed=3)
    while not generation.finish_reason:
        with contextlib.suppress(KeyboardInterrupt):
            generation.read()
    assert calls
    assert (generation.text, generation.tokens) == (wanted.text, wanted.tokens)


def test_an_answer_ends_where_the_context_does(model, says):
    says(b"x" * 99)
    generation = model.generate("a" * (CONTEXT - 2), max_tokens=None)
    assert (generation.read(), generation.finish_reason) == ("xxx", "length")


def test_an_empty_text_starts_from_the_start_token(model):
    assert model.generate("", max_tokens=6).read() == model.generate([START], max_tokens=6).read()


def test_a_chat_reads_only_what_is_new(model, says, fed):
    says(b"Hi", b"No")
    messages, context = [{"role": "user", "content": "Hello"}], model.new_context()
    messages.append({"role": "assistant", "content": model.chat(messages, context=context).read()})
    assert context.tokens == (START, *b"user\nHello", END, START, *b"assistant\nHi")
    fed.clear()
    model.chat([*messages, {"role": "user", "content": "Yes?"}], context=context).read()
    assert fed == [[len([END, START, *b"user\nYes?", END, START, *b"assistant\n"])], [1], [1]]


def test_generations_may_take_turns_on_one_context(model):
    context, prompts = model.new_context(), ("One thing", "One other")
    pair = [model.generate(prompt, max_tokens=15, context=context) for prompt in prompts]
    list(zip(*pair, strict=False))
    assert [each.read() for each in pair] == [model.generate(prompt, max_tokens=15).read() for prompt in prompts]


def test_prompts_share_each_pass_until_they_end(model, says, fed):
    says([97, 98, END, 99, 100])
    first, second = model.generate_many(["a", "bcd"])
    assert (second.read(), first.text, fed) == ("bcd", "a", [[1, 3], [1, 1], [1], [1]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_tokens": -1}, ValueError, "max_tokens must not be negative"),
        ({"max_tokens": 2.5}, TypeError, "max_tokens must be an integer"),
        ({"temperature": -1}, ValueError, "temperature must be finite"),
        ({"temperature": np.nan}, ValueError, "temperature must be finite"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_p": 0}, ValueError, "top_p must be above 0"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"stop": ""}, ValueError, "stop string is empty"),
        ({"stop": [1]}, TypeError, "stop must be a str"),
        ({"context": []}, TypeError, "must come from new_context"),
        ({"prompt": "\ud800"}, ValueError, "surrogates"),
        ({"prompt": None}, TypeError, "not NoneType"),
    ],
)
def test_bad_options_are_refused_at_the_call(model, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(**{"prompt": "a"} | options)
