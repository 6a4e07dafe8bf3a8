"""Builds HTML and SVG in which every string is escaped unless it was built here."""

from __future__ import annotations

import html


class Markup(str):
    """Text that is already safe."""


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """An underscore at the end of an attribute's name is dropped, and any other becomes a hyphen."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(_spelled(value))}"' for key, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{listed}>{content}</{name}>")


def percent(share: float) -> str:
    return f"{share * 100:.2f}%"


def _spelled(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    """Control characters, and those that reorder text, are spelled out."""
    return html.escape("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text))
