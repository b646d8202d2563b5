"""All text reaches a page through these functions, which escape it."""

import base64
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


def printable(words: Any) -> str:
    return str(words).encode(errors="backslashreplace").decode()  # a path need not be UTF-8


def text(words: Any, tag: str = "p", kind: str = "") -> str:
    return f"<{tag}{kind and f' class={kind}'}>{escape(printable(words))}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], kind: str = "") -> str:
    head = "".join(text(cell, "th") for cell in header)  # print repeats a thead on each page
    body = "".join(f"<tr>{''.join(text(cell, 'td') for cell in row)}</tr>\n" for row in rows)
    return f'<div class="table {kind}"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


def heading(title: str) -> str:
    return f'<h2 id="{anchor(title)}">{escape(title)}</h2>'


def anchor(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def items(lines: Iterable[Any], tag: str = "ul") -> str:
    return f"<{tag}>{''.join(text(line, 'li') for line in lines)}</{tag}>"


def image(contents: bytes, kind: str, description: str, width: float) -> str:
    """A picture inside the page. `kind` is the end of its media type, such as png."""
    source = f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
    return f'<img alt="{escape(printable(description))}" width="{width:.0f}" src="{source}">'
