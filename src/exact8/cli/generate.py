"""`exact8 generate` and `exact8 chat`."""

from __future__ import annotations

import contextlib
import io
import sys
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import Json, Threads
from .output import error_lines, print_json, printable_lines
from .progress import shown_progress

if TYPE_CHECKING:
    from exact8.generation.model import LanguageModel
    from exact8.generation.streams import Generation

_RESET = "/reset"
_INTERRUPTED = 130
_USUAL_BITS = 8

Folder = Annotated[
    str, typer.Argument(metavar="MODEL", help="A language model's folder, or hf://OWNER/REPO.", show_default=False)
]
Bits = Annotated[
    int | None,
    typer.Option("--bits", help="4 or 8 (the default), for a model in safetensors. It is quantized once, and kept."),
]


@dataclass(frozen=True)
class AnswerOptions:
    """The keyword arguments of `LanguageModel.generate`."""

    max_tokens: Annotated[int, typer.Option("--max-tokens", min=0, help="The most in one answer.")] = 512
    temperature: Annotated[
        float | None, typer.Option("--temperature", help="By default 0, or 1 with any of the next three options.")
    ] = None
    top_k: Annotated[int | None, typer.Option("--top-k", help="Sample from so many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, typer.Option("--top-p", help="Sample from this much of the probability.")] = None
    seed: Annotated[int | None, typer.Option("--seed", help="One seed gives one text, on every CPU.")] = None
    stop: Annotated[
        list[str] | None, typer.Option("--stop", metavar="TEXT", help="End the answer before this. May be repeated.")
    ] = None


def generate(
    model: Folder,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.", show_default=False)],
    *,
    answer: AnswerOptions,
    bits: Bits = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Continue a text with a language model. Ctrl-C stops it."""
    generation = _load(model, bits, threads, answer).generate(prompt, **asdict(answer))
    outcome = _stream(generation, is_shown=not as_json)
    if as_json:
        print_json({"model": model, "text": generation.text, "tokens": generation.tokens} | outcome)
    if generation.finish_reason is None:
        raise typer.Exit(_INTERRUPTED)


def chat(
    model: Folder,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="Opens the conversation.")] = None,
    *,
    answer: AnswerOptions,
    bits: Bits = None,
    threads: Threads = None,
) -> None:
    """Talk to a language model, a line at a time. Ctrl-C stops an answer, /reset starts afresh and Ctrl-D ends."""
    if sys.stdin is None:
        raise ValueError("chat reads its messages from standard input, which is closed")
    loaded = _load(model, bits, threads, answer, is_chat=True)
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages, context = opening, loaded.new_context()
    if sys.stdin.isatty():
        print(f"Ctrl-C stops an answer, {_RESET} starts afresh and Ctrl-D ends.", file=sys.stderr)
    while (line := _next_line()) is not None:
        if line == _RESET:
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                generation = loaded.chat(asked, context=context, **asdict(answer))
            except KeyboardInterrupt:
                continue
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"exact8: error: {error_lines(error)}. {_RESET} starts afresh.", file=sys.stderr)
                continue
            _stream(generation, is_shown=True)
            messages = [*asked, {"role": "assistant", "content": generation.text}]


def _load(
    location: str, bits: int | None, threads: int | None, answer: AnswerOptions, *, is_chat: bool = False
) -> LanguageModel:
    from exact8.generation.folder import ModelFolder  # The other commands need not wait for these.
    from exact8.generation.model import LanguageModel
    from exact8.generation.sampling import Sampler
    from exact8.generation.settings import read_settings
    from exact8.generation.templates import ChatTemplate
    from exact8.quantizer.language.cache import needs_quantizing, quantized_folder

    if bits not in (None, 4, 8):
        raise ValueError(f"--bits must be 4 or 8, not {bits}")
    # What can be refused is refused before minutes of quantizing.
    Sampler.of(answer.temperature, answer.top_k, answer.top_p, answer.seed)
    read_settings(source := ModelFolder(location))
    if is_chat:
        ChatTemplate(source).check_present()
    warnings: list[str] = []
    with shown_progress() as progress:
        if needs_quantizing(source):
            location = str(quantized_folder(source, bits or _USUAL_BITS, threads, progress, warnings.append))
        elif bits:
            raise ValueError(
                f"--bits is for a Llama, Mistral or Qwen model in safetensors, which {source.label} is not"
            )
        model = LanguageModel(location, threads, progress=progress)
    for sentence in warnings:
        print(f"exact8: warning: {sentence}", file=sys.stderr)
    model.generate([0], **asdict(answer))  # Checks the options and runs nothing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return model


def _next_line() -> str | None:
    """None at the end of the input."""
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - It gives `input` its editing keys.
    while True:
        try:
            return input("> " if is_typed and sys.stdout.isatty() else "").removeprefix("\ufeff").strip()
        except EOFError:
            return None
        except KeyboardInterrupt:  # It may have been meant for an answer that had just ended.
            if not is_typed:
                raise
            print(file=sys.stderr)


def _stream(generation: Generation, *, is_shown: bool) -> dict[str, Any]:
    """Runs it until it ends or Ctrl-C comes. The rate leaves out the wait for the first piece, which has the prompt."""
    start, first, early = time.perf_counter(), None, 0
    with contextlib.suppress(KeyboardInterrupt):
        for piece in generation:
            if first is None:
                first, early = time.perf_counter(), len(generation.tokens)
            if is_shown:
                print(printable_lines(piece), end="", flush=True)
    end, count = time.perf_counter(), len(generation.tokens)
    rate = (count - early) / (end - first) if first is not None and count > early else count / (end - start)
    wait, reason = (first or end) - start, generation.finish_reason or "interrupted"
    if is_shown:
        print(flush=True)
        ending = {"length": ", cut at the limit", "interrupted": ", interrupted"}.get(reason, "")
        print(f"[{count} tokens, {rate:.1f} tokens/s, the first after {wait:.2f} s{ending}]", file=sys.stderr)
    return {"finish_reason": reason, "first_token_seconds": wait, "tokens_per_second": rate}
