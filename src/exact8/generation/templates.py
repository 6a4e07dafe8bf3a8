"""A model's chat template. It is a program from the model's author, so it runs in Jinja's sandbox, with a budget."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from exact8.extras import optional_module
from exact8.graph.model import ModelError, quoted

from .folder import ModelFolder

MAX_TEMPLATE_CHARACTERS = 1 << 20
MAX_STEPS = 1_000_000
"""Turns of loops and calls, in one rendering."""
MAX_CHARACTERS = 1 << 26
"""Of its result, and of anything that it stores, or repeats or joins with an operator."""

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]

_CONFIG, _TEMPLATE, _TOKEN_MAP = "tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json"
_MAX_NUMBER_BITS = 4096


class ChatTemplate:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder, config = folder, folder.settings(_CONFIG) or {}
        named = {name: _content(value) for name, value in ((folder.settings(_TOKEN_MAP) or {}) | config).items()}
        self.special_tokens = {name: text for name, text in named.items() if name.endswith("_token") and text}
        self._source = folder.text(_TEMPLATE) or _default(config.get("chat_template"))
        if len(self._source or "") > MAX_TEMPLATE_CHARACTERS:
            raise folder.error("its chat template", f"is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,}")

    def check_present(self) -> None:
        if not self._source:
            raise ModelError(f"{self._folder.label} has no chat template: use generate, or a model tuned for chat")

    def render(self, messages: Messages, now: datetime.datetime | None = None) -> str:
        """Up to where the assistant's answer starts. Some templates tell the model the date, by default today's."""
        messages = _checked(messages)
        self.check_present()
        optional_module("jinja2", "jinja2", "chat", "a chat template")
        try:
            pieces, length = [], 0
            for piece in _compiled(str(self._source), now or datetime.datetime.now()).generate(
                self.special_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
            ):
                pieces.append(piece)
                length += len(piece)
                _check_length(length)
            return "".join(pieces)
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"{self._folder.label}: the chat template failed: {quoted(str(error), 400)}") from None


def _content(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _default(template: object) -> str | None:
    """A config has one template, or a list of named ones."""
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _checked(messages: Messages) -> list[dict[str, Any]]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a str or a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("there are no messages")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(f"message {index} must be a dict with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and "tool_calls" not in message:
            raise TypeError(f"the 'content' of message {index} must be a str")
        checked.append(dict(message))
    return checked


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ValueError(f"it passed the limit of {MAX_CHARACTERS:,} characters")


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compiled(source: str, now: datetime.datetime) -> Any:
    """For one rendering, with the settings and the functions that transformers gives templates."""
    from jinja2 import ext, nodes, parser, sandbox

    steps = iter(range(MAX_STEPS))

    def spend() -> None:
        if next(steps, None) is None:
            raise ValueError(f"it passed the limit of {MAX_STEPS:,} steps")

    def counted(items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            spend()
            yield item

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Budgeted(sandbox.ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("+", "*", "**"))

        def call(self, *arguments: Any, **keywords: Any) -> Any:
            spend()
            return super().call(*arguments, **keywords)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            _check_operation(operator, left, right)
            return super().call_binop(context, operator, left, right)

    environment = Budgeted(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation])
    environment.filters.update(bounded=_bounded, counted=counted, tojson=_to_json)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: now.strftime(form))

    def through(name: str, value: nodes.Node) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno, environment=environment)

    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = through("counted", loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = through("bounded", assignment.node)
    for joining in list(tree.find_all(nodes.Concat)):
        joining.nodes = [through("bounded", part) for part in joining.nodes]
    return environment.from_string(tree)


def _check_operation(operator: str, left: Any, right: Any) -> None:
    lengths = [len(x) for x in (left, right) if isinstance(x, str | list | tuple)]
    numbers = [x for x in (left, right) if isinstance(x, int)]
    if len(numbers) == 2:
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        if bits > _MAX_NUMBER_BITS:
            raise ValueError(f"it passed the limit of {_MAX_NUMBER_BITS} bits in a number")
    _check_length(sum(lengths) * (numbers[0] if operator == "*" and numbers else 1))
