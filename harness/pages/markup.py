"""All text reaches a page through `text` or `table`, which escape it."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


def printable(words: Any) -> str:
    return str(words).encode(errors="backslashreplace").decode()  # a path need not be UTF-8


def text(words: Any, tag: str = "p", kind: str = "") -> str:
    return f"<{tag}{kind and f' class={kind}'}>{escape(printable(words))}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(text(cell, "th") for cell in header)]
    lines += ["".join(text(cell, "td") for cell in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f"<div class=table><table>{body}</table></div>"
