"""SmolLM2-135M in exact8, beside onnxruntime-genai and llama.cpp.

    python benchmarks/language.py --sentences TSV --llama-cpp DIR [speed] [accuracy] [footprint]

DIR is llama.cpp's source, with a native build of llama-bench and llama-quantize in DIR/build.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import no_telemetry  # noqa: F401
import numpy as np
from inputs import load_sentences
from language_files import genai_folder, gguf_file, optimum_folder
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row

import exact8
from exact8 import jit
from exact8.cli.peer import onnxruntime_contexts
from exact8.generation.folder import ModelFolder
from exact8.generation.settings import read_settings
from exact8.isa import current_isa
from exact8.kernels.probes import ReadProbe
from exact8.runtime.slabs import huge_empty

PROMPT, LONG_PROMPT, GENERATED, BATCH, SCORED = 128, 2000, 64, 8, 1024
ROUNDS, LONG_ROUNDS = 7, 3
FOLDERS = {
    "genai int4": functools.partial(genai_folder, 4),
    "genai int8": functools.partial(genai_folder, 8),
    "optimum float32": functools.partial(optimum_folder, "float"),
    "optimum dynamic int8": functools.partial(optimum_folder, "dynamic"),
}


class Rates(NamedTuple):
    """In tokens a second."""

    prompt: float
    generation: float


def timed(read_prompt: Callable[[], object], generate_one: Callable[[], object], prompt_tokens: int) -> Rates:
    start = time.perf_counter()
    read_prompt()
    middle = time.perf_counter()
    for _ in range(GENERATED):
        generate_one()
    return Rates(prompt_tokens / (middle - start), GENERATED / (time.perf_counter() - middle))


def ours(model: exact8.LanguageModel, prompts: Sequence[Sequence[int]]) -> Rates:
    """Greedy, and past any end token, as the peers are timed."""
    contexts, following = [model.new_context() for _ in prompts], list(prompts)

    def step() -> None:
        following[:] = [[logits.argmax()] for logits in model.feed_many(contexts, following)]

    rates = timed(step, step, len(prompts[0]))
    return Rates(*(rate * len(prompts) for rate in rates))


def genai(folder: Path, threads: int) -> Callable[[Sequence[int]], Rates]:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def run(prompt: Sequence[int]) -> Rates:
        parameters, length = og.GeneratorParams(model), len(prompt) + GENERATED + 2
        parameters.set_search_options(max_length=length, min_length=length - 1)
        generator = og.Generator(model, parameters)

        def read_prompt() -> None:
            generator.append_tokens(np.array(prompt, np.int32))
            generator.generate_next_token()

        return timed(read_prompt, generator.generate_next_token, len(prompt))

    return run


def llama(folder: Path, file: Path, threads: int, prompt: Sequence[int]) -> Rates:
    """The better of its two kinds of attention. It chooses no tokens, which spares it a little. Of a long prompt it
    times only what follows."""

    def rate(*options: object) -> float:
        command = [folder / "build/bin/llama-bench", "-m", file, "-t", threads, "-r", 1, "-fa", "0,1", "-o", "json"]
        done = subprocess.run(list(map(str, [*command, *options])), capture_output=True, check=True)
        return max(test["avg_ts"] for test in json.loads(done.stdout))

    reading = rate("-p", PROMPT, "-n", 0) if len(prompt) == PROMPT else float("nan")
    return Rates(reading, rate("-p", 0, "-n", GENERATED, "-d", len(prompt)))


def memory_rate(threads: int, size: int) -> float:
    """Bytes a second, for a buffer of this size that is read again and again."""
    data, part, passes = huge_empty(size), size // threads // 4096 * 4096, 8
    data.fill(1)
    read = jit.function(ReadProbe(current_isa()))
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda thread: read(data.ctypes.data + thread * part, part, passes), range(threads)))
        return threads * part * passes / (time.perf_counter() - start)


def take_turns(engines: dict[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    results: dict[str, list[object]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(SPIN_DOWN_SECONDS)
            results[name].append(engine())
    return {name: np.array(each) for name, each in results.items()}


def speed(tokens: list[int], llama_cpp: Path) -> None:
    short, long, prompts = [], [], [tokens[at * PROMPT : (at + 1) * PROMPT] for at in range(BATCH)]
    for bits in (4, 8):
        folder, file = genai_folder(bits), gguf_file(llama_cpp, bits)
        for threads in (1, 2):
            model = exact8.LanguageModel(folder, threads)
            engines = {
                "exact8": lambda prompt, model=model: ours(model, [prompt]),
                "genai": genai(folder, threads),
                "llama.cpp": functools.partial(llama, llama_cpp, file, threads),
            }
            engines["genai"](prompts[0])
            streamed = model._decoder.streamed_bytes(PROMPT + GENERATED // 2)
            turns = {name: functools.partial(engine, prompts[0]) for name, engine in engines.items()}
            turns |= {"batch": lambda: ours(model, prompts), "memory": lambda: memory_rate(threads, streamed)}
            near = take_turns(turns, ROUNDS)
            far = take_turns({k: functools.partial(v, tokens[:LONG_PROMPT]) for k, v in engines.items()}, LONG_ROUNDS)
            generation = near["exact8"][:, 1]
            share = f"{statistics.median(generation * streamed / near['memory']):.0%}"
            gain = statistics.median(near["batch"][:, 1] / generation)
            short.append([bits, threads, *compared(near, 0), *compared(near, 1)])
            long.append([bits, threads, f"{np.median(near['memory']) / 1e9:.0f}", share, gain, *compared(far, 1)])
    peers = ["vs genai", "vs llama.cpp"]
    for headings, rows in (
        (["Prompt, tokens/s", *peers, "Generation, tokens/s", *peers], short),
        (["Memory, GB/s", "Generation's share of it", "8 prompts over 1", "After 2,000, tokens/s", *peers], long),
    ):
        print_header(["Bits", "Threads", *headings])
        for row in rows:
            print_row(row)


def compared(turns: dict[str, np.ndarray], column: int) -> list[object]:
    own = turns["exact8"][:, column]
    return [round(np.median(own)), *(np.median(own / turns[peer][:, column]) for peer in ("genai", "llama.cpp"))]


def onnxruntime_logits(folder: Path, tokens: Sequence[int], step: int) -> np.ndarray:
    """In its exact mode, so many tokens at a time."""
    settings = read_settings(ModelFolder(folder))
    context = onnxruntime_contexts(folder / "model.onnx", settings, 0, exact=True)()
    return np.concatenate([context.all_logits(tokens[start : start + step]) for start in range(0, len(tokens), step)])


def divergence(reference: np.ndarray, logits: np.ndarray) -> str:
    def log_softmax(x: np.ndarray) -> np.ndarray:
        shifted = x.astype(np.float64) - x.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(logits)
    return f"{(np.exp(p) * (p - q)).sum(axis=1).mean():.4f}"


def accuracy(tokens: list[int]) -> None:
    tokens = tokens[:SCORED]
    reference = onnxruntime_logits(FOLDERS["optimum float32"](), tokens, SCORED)
    print_header(["KL from float32, in nats", "exact8, one by one", "ONNX Runtime, one by one", "As one prompt"])
    for name, folder in FOLDERS.items():
        context = exact8.LanguageModel(folder()).new_context()
        results = [np.stack([context.feed([token]) for token in tokens])]
        results += [onnxruntime_logits(folder(), tokens, step) for step in (1, SCORED)]
        print_row([name, *(divergence(reference, each) for each in results)])


def footprint() -> None:
    print_header(
        ["Folder", "Its model, MB", "Memory, MB", "Over the model", "First token, s", "With Python's start, s"]
    )
    for name, folder in FOLDERS.items():
        size, runs = sum(file.stat().st_size for file in folder().glob("model.onnx*")) / 2**20, []
        for _ in range(4):  # The first fills the kernel cache.
            start = time.time()
            command = [sys.executable, Path(__file__).with_name("language_probe.py"), folder()]
            memory, load, end = json.loads(subprocess.check_output(command))
            runs.append([memory, load, end - start])
        memory, load, whole = np.median(runs[1:], axis=0).tolist()
        print_row([name, round(size), round(memory), memory / size, load, whole])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="by default all of: speed, accuracy, footprint")
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--llama-cpp", type=Path, help="for the speed table")
    options = parser.parse_args()
    tables = options.tables or ["speed", "accuracy", "footprint"]
    if "speed" in tables and not options.llama_cpp:
        parser.error("the speed table needs --llama-cpp")
    tokens = exact8.LanguageModel(genai_folder(4)).encode(" ".join(load_sentences(options.sentences)[0]))
    print(cpu_name())
    for table in tables:
        {
            "speed": lambda: speed(tokens, options.llama_cpp),
            "accuracy": lambda: accuracy(tokens),
            "footprint": footprint,
        }[table]()


if __name__ == "__main__":
    main()
