"""One output for each model, on every machine, back end and thread count.

A change to the arithmetic changes these hashes, and users' too.
"""

import hashlib
import itertools
import math

import numpy as np
import pytest
import small_decoders
import small_tflite
from small_models import build

import exact8
from exact8.generation.sampling import Sampler
from exact8.kernels import base

HASHES = {
    "encoder-int8": "0c0086810f46f2bd6c2d8b3e0c474991",
    "residual-int8": "cbc18dfa3345b68035257ac7ad82907b",
    "depthwise-int8": "3f8e8b0262717a5d22cf9bb17185159c",
    "encoder-float": "6d16b1e9e6366233522bcefb81041a01",
    "residual-float": "800cd2a62d69d5dbc5c5116dee3d71e0",
    "depthwise-float": "d341950ab8c96fb2b81eab17b50004e6",
    "speech-int8": "48a014307ade79792e02593a430d14af",
    "speech-float": "b695c92b0b6176bbcda032e8f45f22fa",
}
DECODER_HASHES = {
    "genai-int4": "9af2f8d62f2862c367ab37ed084aea52",
    "genai-int8": "7d63b309d1fd6093c25f4c24eda951b3",
    "optimum-float": "e37334703b2dfa5cfe286a343291f3de",
}
TFLITE_HASH = "bdcab5c995134df30d17aeaf6e8905c4"


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


@pytest.mark.parametrize("name", HASHES)
def test_the_hash(isa, name, monkeypatch):
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)  # Or such small steps would not be shared among threads.
    model, feeds = build(name)
    for threads in (1, 2, 3):
        assert digest(exact8.InferenceSession(model, threads=threads).run(None, feeds)) == HASHES[name]


def tflite_case():
    counter = itertools.count()

    def numbers(shape):
        return np.frombuffer(hashlib.shake_128(b"%d" % next(counter)).digest(math.prod(shape)), np.uint8).reshape(shape)

    file, outputs = small_tflite.classifier(numbers, batch=5)
    return file.content(outputs), numbers((5, 12, 12, 3))


@pytest.mark.parametrize("name", ["tflite-int8"])
def test_a_tflite_model_has_the_hash(isa, name, monkeypatch):
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)
    content, images = tflite_case()
    for threads in (1, 3):
        assert digest(exact8.InferenceSession(content, threads=threads).run(None, {"image": images})) == TFLITE_HASH


def test_that_hash_is_the_reference_kernels():
    from ai_edge_litert.interpreter import Interpreter, OpResolverType  # The emulated runs leave this test out.

    content, images = tflite_case()
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    results = interpreter.get_signature_runner()(pixels=images)
    assert len(np.unique(results["logits"])) > 15
    assert digest([results["scores"], results["logits"]]) == TFLITE_HASH


@pytest.mark.parametrize("name", DECODER_HASHES)
def test_a_decoder_has_the_hash(isa, name, monkeypatch, tmp_path):
    """Of its logits and of the tokens that a seed draws from them. Each thread count cuts the prompt elsewhere."""
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)
    prompt, sampler = small_decoders.tokens(0, 45), Sampler.of(temperature=1.5, top_k=200, top_p=0.95, seed=7)
    for threads, cut in ((1, 44), (3, 10)):
        context = exact8.LanguageModel(small_decoders.write(tmp_path, name), threads).new_context()
        context.feed(prompt[:cut])
        logits = [context.feed(prompt[cut:])]
        for _ in range(4):
            logits.append(context.feed([sampler.choose(logits[-1], len(context))]))
        assert digest(logits) == DECODER_HASHES[name]


@pytest.mark.parametrize("name", [name for name in HASHES if not name.startswith("speech")])  # That one has noise.
def test_what_is_hashed_is_what_onnx_defines(name):
    """The reference's float sums have another order, which can move a code by one."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, and the emulated runs leave this test out.

    model, feeds = build(name)
    ours = exact8.InferenceSession(model).run(None, feeds)
    assert len(np.unique(ours[0])) > 100
    for got, wanted in zip(ours, ReferenceEvaluator(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.04 if "int8" in name else 2e-5)
