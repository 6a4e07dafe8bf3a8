"""A position's logits are the same bits however its tokens arrived, and they are the ones that the file defines."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import small_decoders
from small_decoders import CONTEXT, DESIGNS, PROMISED, VOCABULARY, tokens
from support import assert_same

import exact8
from exact8.generation.decoder import Decoder
from exact8.kernels import base


def one_by_one(model, text):
    context = model.new_context()
    return np.stack([context.feed([token]) for token in text])


def through_session(session, design, pieces):
    """The logits of every token, with each present fed back as the past."""
    names, logits, length = [port.name for port in session.get_inputs()], [], 0
    pasts = {name: np.zeros((1, design.groups, 0, design.depth), np.float32) for name in names if "past" in name}
    for piece in pieces:
        positions, length = np.arange(length, length + len(piece)), length + len(piece)
        feeds = {"input_ids": [piece], "position_ids": [positions], "attention_mask": [[1] * length]}
        feeds = {name: np.int64(value) for name, value in feeds.items() if name in names} | pasts
        result, *presents = session.run(["logits", *(x.replace("past_key_values", "present") for x in pasts)], feeds)
        logits.append(result[0])
        pasts = dict(zip(pasts, presents, strict=True))
    return np.concatenate(logits)


@pytest.mark.parametrize("name", DESIGNS)
def test_contexts_and_sessions_agree_with_onnx_runtime(load, name):
    """Where activations are rounded, a last bit can move a code, and that shows in every later logit."""
    design, text, data = DESIGNS[name], tokens(0, 150), small_decoders.model(name)
    pieces, context = [text[:20], *([token] for token in text[20:])], load(name).new_context()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    wanted = through_session(onnxruntime.InferenceSession(data, options), design, pieces)
    in_context = np.stack([context.feed(piece) for piece in pieces])
    in_session = through_session(exact8.InferenceSession(data), design, pieces)
    is_rounded = design.bits < 32 and design.accuracy_level == 4
    assert wanted.std() > 0.5
    for got in (in_context, in_session):
        errors = abs(got - wanted[-len(got) :])
        assert errors.max() < (0.3 if is_rounded else 1e-4)
        assert errors.mean() < (0.03 if is_rounded else 1e-5)


@pytest.mark.parametrize("name", PROMISED)
def test_random_cuts_batches_rewinds_and_copies(load, name, monkeypatch):
    """Texts share their starts, so a rewound context goes on with other tokens than it had."""
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)
    chance, model = random.Random(name), load(name, 3)
    texts = [(tokens(0, shared) + tokens(shared, CONTEXT))[:CONTEXT] for shared in (3, 127, 129, 300)]
    expected = [one_by_one(load(name, 1), text) for text in texts]
    contexts = [model.new_context() for _ in range(5)]
    for _ in range(60):
        chosen, pieces, wanted = chance.sample(contexts, chance.choice([1, 1, 2, 5])), [], []
        for context in chosen:
            text, logits = chance.choice(list(zip(texts, expected, strict=True)))
            common = next((at for at, token in enumerate(context.tokens) if token != text[at]), len(context))
            start = min(chance.choice([common, common, chance.randint(0, common)]), CONTEXT - 1)
            context.rewind_to(start)
            pieces.append(text[start : start + chance.choice([1, 1, 2, 9, chance.randint(1, CONTEXT)])])
            wanted.append(logits[start + len(pieces[-1]) - 1])
        assert_same(tuple(model.feed_many(chosen, pieces)), tuple(wanted))
        contexts[chance.randrange(5)] = chance.choice([copy.copy, copy.deepcopy])(chance.choice(contexts))


@pytest.mark.parametrize("name", DESIGNS)
def test_attention_reads_the_cache_and_nothing_runs_in_numpy(load, name):
    context = load(name).new_context()
    context.feed(tokens(0, 9))
    for count in (1, 20):
        steps = context._explain(tokens(1, count))
        assert sum("over the cache" in step.kernel for step in steps) == small_decoders.LAYERS
        assert not any(step.kind == "numpy" for step in steps)


def test_a_tied_embedding_is_packed_once(folder, monkeypatch):
    from exact8.graph.tracing import blocks

    channels, pack = [], blocks.pack_blocks
    monkeypatch.setattr(blocks, "pack_blocks", lambda isa, x: channels.append(len(x.scales)) or pack(isa, x))
    exact8.LanguageModel(folder).new_context().feed(tokens(0, 30))
    assert channels.count(VOCABULARY) == 1


def test_a_loaded_model_needs_none_of_its_files(folder, model):
    loaded = exact8.LanguageModel(folder)
    for file in folder.iterdir():
        file.write_bytes(b"")
    assert loaded.chat("Hello", max_tokens=9).read() == model.chat("Hello", max_tokens=9).read()


def test_threads_share_a_model(model):
    texts = [tokens(seed, 40) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(tuple(pool.map(one_by_one, [model] * 4, texts)), tuple(one_by_one(model, x) for x in texts))


def test_logits_are_the_callers_own(model):
    context = model.new_context()
    first = context.feed(np.uint8([1, 2]))
    kept = first.copy()
    context.feed(iter([3]))
    assert_same(first, kept)
    assert (first.dtype, first.shape, context.tokens) == (np.float32, (VOCABULARY,), (1, 2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, m: c.feed([1, VOCABULARY]), ValueError, "token 258 is outside the vocabulary"),
        (lambda c, m: c.feed([-1]), ValueError, "token -1 is outside"),
        (lambda c, m: c.feed([]), ValueError, "no tokens"),
        (lambda c, m: c.feed([1.0]), TypeError, "must be an integer, not float"),
        (lambda c, m: c.feed([[1]]), TypeError, "must be an integer, not list"),
        (lambda c, m: c.feed("text"), TypeError, "sequence of integers, not str"),
        (lambda c, m: c.feed([1] * 396), ValueError, "396 tokens do not fit .* of 400, of which 5 are taken"),
        (lambda c, m: c.feed(iter(int, 1)), ValueError, "do not fit"),
        (lambda c, m: c.rewind_to(6), ValueError, "of 5 tokens to a length of 6"),
        (lambda c, m: c.rewind_to(-1), ValueError, "to a length of -1"),
        (lambda c, m: m.feed_many([c, m.new_context()], [[1], [999]]), ValueError, "token 999"),
        (lambda c, m: m.feed_many([c, c], [[1], [2]]), ValueError, "given twice"),
        (lambda c, m: m.feed_many([c], [[1], [2]]), ValueError, "1 contexts for 2"),
        (lambda c, m: m.generate("x" * 401, context=c), ValueError, "401 tokens do not fit"),
        (lambda c, m: m.generate("x" * 200_000, context=c), ValueError, "200,000 characters do not fit"),
        (lambda c, m: pickle.dumps(c), TypeError, "keep its tokens"),
        (lambda c, m: pickle.dumps(m.generate("a")), TypeError, "keep its text"),
        (lambda c, m: pickle.dumps(m), TypeError, "load it from its folder"),
    ],
)
def test_a_refused_call_leaves_the_context_as_it_was(model, call, error, message):
    text, context = tokens(0, 6), model.new_context()
    context.feed(text[:5])
    with pytest.raises(error, match=message):
        call(context, model)
    assert_same(context.feed(text[5:]), model.new_context().feed(text))


def test_another_models_context_is_refused(load, model):
    with pytest.raises(ValueError, match="another model"):
        model.generate("x", context=load("optimum-float").new_context())


def test_ctrl_c_leaves_the_context_as_it_was(model, monkeypatch):
    text, context, logits = tokens(0, 140), model.new_context(), Decoder.logits
    context.feed(text[:100])

    def interrupted(self, pieces):
        logits(self, pieces)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.feed(tokens(1, 200))
    assert_same(context.feed(text[100:]), model.new_context().feed(text))
