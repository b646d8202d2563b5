"""--hide-names and --key: random ids in place of frames' names, and the way back."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runs import run_tables

KEY = "key.csv"
Key = Mapping[str, dict[str, str]]  # by id: the frame's path, patient and procedure
_NAMES = ("path", "patient", "procedure")


def hide(frames: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """A page's frames as nothing but ids and pictures, and the text of their key."""
    # Sorted by id, since an order that came from a seed could be undone.
    by_id = dict(sorted({f"id-{secrets.token_hex(8)}": frame for frame in frames}.items()))
    key = [{"id": id_, **{name: frame[name] for name in _NAMES}} for id_, frame in by_id.items()]
    hidden = [{"path": id_, "picture": frame["picture"]} for id_, frame in by_id.items()]
    return hidden, run_tables.format_table(key)


def restore(table: Path, rows: list[tuple[int, dict[str, str]]], key: Key | None) -> None:
    """Give the rows that name an id their frame's path, patient and procedure."""
    for line, row in rows:
        if not re.fullmatch(r"id-[0-9a-f]{16}", row["path"]):
            continue
        if not key:
            raise ValueError(
                f"{table} comes from a page made with --hide-names, so it holds ids in place of "
                f"paths. Pass --key with the {KEY} that was written beside that page."
            )
        if row["path"] not in key:
            raise ValueError(
                f"{table}, line {line}: {row['path']} is not in --key. Each page has its own key: "
                f"pass the {KEY} that was written beside the page that this reader graded."
            )
        row |= {name: key[row["path"]].get(name, "") for name in _NAMES}
