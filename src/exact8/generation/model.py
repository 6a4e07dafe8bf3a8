"""A language model with its tokenizer and chat template."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from exact8.numerics import Array
from exact8.pickling import public
from exact8.progress import Progress, ignore_progress
from exact8.runtime import resolve_threads

from .context import Context, check_contexts, checked_tokens, feed_together, token_list, whole_number
from .decoder import Decoder
from .folder import ModelFolder
from .sampling import Sampler
from .settings import read_settings
from .streams import Generation, Limits, Writer
from .templates import ChatTemplate, Messages
from .text import TextStream, Tokenizer

Prompt: TypeAlias = str | Iterable[int]
Stops: TypeAlias = str | Iterable[str] | None

DEFAULT_MAX_TOKENS = 512


@public
class LanguageModel:
    """Loads a folder from `exact8 quantize`, onnxruntime-genai or optimum, one .onnx file in it, or an hf:// address.

    The thread count is `threads`, else `EXACT8_THREADS`, else the CPUs that this process may use. `progress` is called
    with a stage's name, the items done and their total. Threads may share a model, each with its own context.
    """

    def __init__(
        self, folder: str | os.PathLike[str], threads: int | None = None, *, progress: Progress | None = None
    ) -> None:
        count, files = resolve_threads(threads), ModelFolder(folder)
        settings = read_settings(files)
        self._template, self._tokenizer = ChatTemplate(files), Tokenizer(files, settings.context_length)
        self._decoder = Decoder(files.model(settings.filename), settings, count, progress or ignore_progress)
        self._settings = settings

    @property
    def context_length(self) -> int:
        """The most tokens that a context holds."""
        return self._decoder.context_length

    @property
    def vocabulary_size(self) -> int:
        return self._decoder.vocabulary_size

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """Those that the configs name."""
        named = self._template.special_tokens.get("eos_token")
        tokens = (*self._settings.end_tokens, self._tokenizer.number_of(named) if named else None)
        return tuple(dict.fromkeys(token for token in tokens if token is not None))

    def encode(self, text: str) -> list[int]:
        """With any special tokens that the tokenizer puts around a text."""
        return self._tokenizer.encode(text, adds_special_tokens=True)

    def encode_chat(self, messages: Messages) -> list[int]:
        """In the chat template, up to where the answer starts. A str is one message from the user."""
        return self._tokenizer.encode(self._template.render(messages), adds_special_tokens=False)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Special tokens are left out."""
        return self._tokenizer.decode(token_list(token_ids, self.vocabulary_size, None))

    def new_context(self) -> Context:
        return Context(self._decoder)

    def feed_many(self, contexts: Sequence[Context], token_ids: Sequence[Iterable[int]]) -> list[Array]:
        """As `feed` on each context, with the same results, but sharing each pass over the weights."""
        contexts, lists = self._contexts(contexts, token_ids := _listed("token_ids", token_ids)), []
        for context, own in zip(contexts, token_ids, strict=True):
            lists.append(checked_tokens(self._decoder, own, len(context)))
        return feed_together(self._decoder, contexts, lists)

    def generate(
        self, prompt: Prompt, *, max_tokens: int | None = DEFAULT_MAX_TOKENS, temperature: float | None = None,
        top_k: int | None = None, top_p: float | None = None, seed: int | None = None, stop: Stops = None,
        context: Context | None = None,
    ) -> Generation:  # fmt: skip
        """Continues a text or its tokens. It takes the likeliest token, unless an argument asks for sampling.

        A `context` is rewound to what it has in common with the prompt, which is then not read again.
        """
        return self.generate_many(
            [prompt], max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop,
            contexts=None if context is None else [context],
        )[0]  # fmt: skip

    def chat(
        self, messages: Messages, *, max_tokens: int | None = DEFAULT_MAX_TOKENS, temperature: float | None = None,
        top_k: int | None = None, top_p: float | None = None, seed: int | None = None, stop: Stops = None,
        context: Context | None = None,
    ) -> Generation:  # fmt: skip
        """As `generate`, for the answer to one message or to a list of `{"role": ..., "content": ...}`."""
        return self.generate(
            self.encode_chat(messages), max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
            seed=seed, stop=stop, context=context,
        )  # fmt: skip

    def generate_many(
        self, prompts: Sequence[Prompt], *, max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, seed: int | None = None,
        stop: Stops = None, contexts: Sequence[Context] | None = None,
    ) -> list[Generation]:  # fmt: skip
        """As `generate` on each prompt, with the same results. Waiting for any of them advances them all."""
        prompts, stops = _listed("prompts", prompts), _stops(stop)
        if max_tokens is not None and whole_number("max_tokens", max_tokens) < 0:
            raise ValueError(f"max_tokens must not be negative, not {max_tokens}")
        contexts = [self.new_context() for _ in prompts] if contexts is None else self._contexts(contexts, prompts)
        writers = []
        for prompt, context in zip(prompts, contexts, strict=True):
            given = self.encode(prompt) or self._settings.start_tokens[:1] if isinstance(prompt, str) else prompt
            tokens = checked_tokens(self._decoder, given, 0)
            room = self.context_length + 1 - len(tokens)  # The last token is never fed.
            limits = Limits(room if max_tokens is None else min(int(max_tokens), room), self.end_tokens)
            sampler, text = Sampler.of(temperature, top_k, top_p, seed), TextStream(self._tokenizer, tokens, stops)
            writers.append(Writer(tokens, context, sampler, text, limits))
        return [Generation(self._decoder, writer, writers) for writer in writers]

    def _contexts(self, contexts: Sequence[Context], inputs: Sequence[object]) -> list[Context]:
        contexts = _listed("contexts", contexts)
        check_contexts(self._decoder, contexts)
        if len(contexts) != len(inputs):
            raise ValueError(f"there are {len(contexts)} contexts for {len(inputs)} sequences")
        return contexts

    def __reduce__(self) -> NoReturn:
        raise TypeError("a LanguageModel cannot be pickled: load it from its folder where it will run")


def _listed(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def _stops(stop: Stops) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else _listed("stop", stop)
    if not all(isinstance(each, str) for each in stops):
        raise TypeError("stop must be a str or a list of them")
    if "" in stops:
        raise ValueError("a stop string is empty")
    return stops
