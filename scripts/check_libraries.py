"""Runs libraries that use ONNX Runtime with and without `exact8.patch_onnxruntime()`, and compares their results.

    pip install ".[libraries]"
    python scripts/check_libraries.py FOLDER [CASE ...] [--python OTHER]

What FOLDER lacks is first downloaded from the Hugging Face hub, and exported with optimum. Each case then runs in a
process of its own, which may not use the network.
"""

import argparse
import importlib.resources
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TOLERANCE = 1e-3
"""Of the largest value in an array of floats. Everything else must be equal."""
SENTENCES = ["The weather is lovely today.", "This film was a dull waste of two long hours.", "Hello"]
SPEECH = "The quick brown fox jumps over the lazy dog."
SAMPLE_RATE = 16000


def download(folder, repository, files):
    """`files` maps each name in the folder to the repository's."""
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name, remote in files.items():
        shutil.copyfile(hf_hub_download(repository, remote), folder / name)


def export(folder, repository, task):
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, do_validation=False)


def make_minilm(folder):
    names = ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
    download(folder, "Xenova/all-MiniLM-L6-v2", {name: name for name in names} | {"model.onnx": "onnx/model.onnx"})


def make_voice(folder):
    remote = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    download(folder, "rhasspy/piper-voices", {f"voice{end}": remote + end for end in (".onnx", ".onnx.json")})


def make_recording(folder):
    """Piper's speech, between two silences."""
    prepare(folder.parent, "voice")
    spoken = piper(folder.with_name("voice"))
    audio, rate = spoken["audio"], spoken["rate"]
    resampled = np.interp(np.arange(0, len(audio), rate / SAMPLE_RATE), np.arange(len(audio)), audio)
    folder.mkdir()
    np.save(folder / "speech.npy", np.pad(resampled, SAMPLE_RATE).astype(np.float32))


MAKERS = {
    "minilm": make_minilm,
    "voice": make_voice,
    "recording": make_recording,
    "distilbert": lambda folder: export(
        folder, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"
    ),
    "smollm2": lambda folder: export(folder, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "t5-small": lambda folder: export(folder, "google-t5/t5-small", "text2text-generation-with-past"),
    "whisper-tiny": lambda folder: export(folder, "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def prepare(models, name):
    if (models / name).exists():
        return
    try:
        MAKERS[name](models / name)
    except BaseException:
        shutil.rmtree(models / name, ignore_errors=True)
        raise


def fastembed(minilm):
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(minilm))
    return {"embeddings": np.stack(list(model.embed(SENTENCES)))}


def with_and_without_binding(model, compute):
    results = {}
    for model.use_io_binding in (False, True):
        results["bound" if model.use_io_binding else "plain"] = compute()
    return results


def tokenized(folder, texts):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer, tokenizer(texts, padding=len(texts) > 1, return_tensors="pt")


def optimum_features(minilm):
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    model, (_, inputs) = ORTModelForFeatureExtraction.from_pretrained(minilm), tokenized(minilm, SENTENCES)
    return with_and_without_binding(model, lambda: model(**inputs).last_hidden_state.numpy())


def optimum_classification(distilbert):
    from optimum.onnxruntime import ORTModelForSequenceClassification

    model, (_, inputs) = ORTModelForSequenceClassification.from_pretrained(distilbert), tokenized(distilbert, SENTENCES)
    return with_and_without_binding(model, lambda: model(**inputs).logits.numpy())


def generated(model, tokenizer, inputs):
    def generate():
        tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return with_and_without_binding(model, generate)


def optimum_causal(smollm2):
    from optimum.onnxruntime import ORTModelForCausalLM

    return generated(ORTModelForCausalLM.from_pretrained(smollm2), *tokenized(smollm2, ["The capital of France is"]))


def optimum_seq2seq(t5):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:2]]
    return generated(ORTModelForSeq2SeqLM.from_pretrained(t5), *tokenized(t5, prompts))


def optimum_speech(whisper, recording):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(whisper)
    inputs = processor(np.load(recording / "speech.npy"), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return generated(ORTModelForSpeechSeq2Seq.from_pretrained(whisper), processor, inputs)


def rapidocr():
    """The models are those in its wheel. They are named, so that it does not look for them on its server."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (720, 160), "white")
    ImageDraw.Draw(image).text((20, 20), "\n".join(SENTENCES), "black", ImageFont.load_default(28), spacing=14)
    folder = Path(str(importlib.resources.files("rapidocr") / "models"))
    paths = {f"{part}.model_path": str(min(folder.glob(f"*_{part.lower()}_*.onnx"))) for part in ("Det", "Cls", "Rec")}
    result = RapidOCR(params=paths)(image)
    return {"text": list(result.txts), "boxes": result.boxes, "scores": np.float32(result.scores)}


def silero_vad(recording):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(recording / "speech.npy"))
    return {
        "speech": get_speech_timestamps(audio, model),
        "probabilities": model.audio_forward(audio, SAMPLE_RATE).numpy(),
    }


def piper(voice):
    """Without noise, which the two engines draw from different generators."""
    from piper import PiperVoice, SynthesisConfig

    chunks = list(
        PiperVoice.load(voice / "voice.onnx").synthesize(SPEECH, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    )
    return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks]), "rate": chunks[0].sample_rate}


CASES = {
    "fastembed": (fastembed, ["minilm"]),
    "optimum-features": (optimum_features, ["minilm"]),
    "optimum-classification": (optimum_classification, ["distilbert"]),
    "optimum-causal": (optimum_causal, ["smollm2"]),
    "optimum-seq2seq": (optimum_seq2seq, ["t5-small"]),
    "optimum-speech": (optimum_speech, ["whisper-tiny", "recording"]),
    "rapidocr": (rapidocr, []),
    "silero-vad": (silero_vad, ["recording"]),
    "piper-tts": (piper, ["voice"]),
}
"""Each with the folders that it is given."""


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise PermissionError(f"a case may not use the network, but this one called {event}{arguments}")


def run_here(models, case, engine, destination):
    sys.addaudithook(refuse_network)
    if engine == "exact8":
        import exact8

        exact8.patch_onnxruntime()
    function, folders = CASES[case]
    results = function(*(models / name for name in folders))
    used = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    if used != engine:
        sys.exit(f"the case ran on {used}, not on {engine}")
    Path(destination).write_bytes(pickle.dumps(results))


def run_apart(python, models, case, engine):
    with tempfile.TemporaryDirectory() as scratch:
        destination = Path(scratch, "results.pickle")
        command = [python, __file__, models, case, "--child", engine, destination]
        done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"on {engine}, with status {done.returncode}:\n{done.stderr[-3000:]}")
        return pickle.loads(destination.read_bytes())


def compared(ours, theirs):
    """Whether they agree, and a few words on it."""
    if not isinstance(theirs, np.ndarray):
        return ours == theirs, repr(ours) if ours == theirs else f"{ours!r}, not {theirs!r}"
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False, f"{ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
    gap = np.abs(ours.astype(np.float64) - theirs).max() / np.abs(theirs).max()
    return gap <= TOLERANCE, f"{list(ours.shape)}, within {gap:.1e} of the largest value"


def check(models, case, python):
    try:
        theirs = run_apart(sys.executable, models, case, "onnxruntime")
        ours = run_apart(python, models, case, "exact8")
    except RuntimeError as error:
        print(f"{case}: FAILED {error}", flush=True)
        return False
    verdicts = {name: compared(ours[name], expected) for name, expected in theirs.items()}
    agrees = all(is_same for is_same, _ in verdicts.values())
    lines = [f"    {name}: {words}" for name, (_, words) in verdicts.items()]
    print(f"{case}: {'the same' if agrees else 'DIFFERENT'}", *lines, sep="\n", flush=True)
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--python", default=sys.executable, help="for exact8's side, such as one without ONNX Runtime")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    models, cases = arguments.folder.absolute(), arguments.cases or list(CASES)
    if unknown := [case for case in cases if case not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}: the cases are {', '.join(CASES)}")
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    if arguments.child:
        run_here(models, *cases, *arguments.child)
        return
    models.mkdir(parents=True, exist_ok=True)
    for case in cases:
        for name in CASES[case][1]:
            prepare(models, name)
    verdicts = [check(models, case, arguments.python) for case in cases]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
