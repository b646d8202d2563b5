"""Random ids in place of frames' names on a review page, and the way back."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import InputError
from ..runs import formats, run_tables

KEY = "key.csv"
Key = Mapping[str, dict[str, str]]  # by id: the frame's path, patient, procedure and any split
Rows = list[tuple[int, dict[str, str]]]
_ID = r"id-[0-9a-f]{16}([0-9a-f]{2})?"  # random digits, and two that check the key's row


def _checked(random_part: str, path: str) -> str:
    """One byte catches rows that were sorted apart, and is too little to give the path away."""
    return random_part + hashlib.sha256((random_part + path.strip()).encode()).hexdigest()[:2]


def hide(frames: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """A page's frames as only ids, pictures and the model's grades, and the text of their key."""
    by_id = {_checked(f"id-{secrets.token_hex(8)}", frame["path"]): frame for frame in frames}
    names = ["path", "patient", "procedure"]
    if any("split" in frame for frame in frames):
        names.append("split")
    key, hidden = [], []
    for id_, frame in sorted(by_id.items()):  # an order that came from a seed could be undone
        key.append({"id": id_, **{name: frame.get(name) for name in names}})
        hidden.append({"path": id_, "prediction": frame["prediction"], "picture": frame["picture"]})
    return hidden, run_tables.format_table(key)


def check_key(file: Path, rows: Rows) -> None:
    for line, row in rows:
        expected = _checked(row["id"][:-2], row["path"])
        if formats.has_check_digits(row["id"]) and row["id"] != expected:
            raise InputError(
                f"{file}, line {line}: the id does not belong to this row's path. Its columns were "
                "sorted apart, or edited. Restore the file. If the frames moved, pass --images."
            )


def ids(rows: Rows) -> list[str]:
    return [row["path"] for _, row in rows if re.fullmatch(_ID, row["path"])]


def find_keys(wanted: Sequence[str]) -> list[Path]:
    """The keys under runs/ that hold some of these ids."""
    found = {file: file.read_text("utf-8", "replace") for file in Path("runs").rglob(KEY)}
    return [file for file, text in sorted(found.items()) if any(id_ in text for id_ in wanted)]


def restore(table: Path, rows: Rows, key: Key) -> None:
    """Give the rows that name an id what the key says about their frame."""
    for line, row in rows:
        if not re.fullmatch(_ID, row["path"]):
            continue
        if row["path"] not in key:
            raise InputError(
                f"{table}, line {line}: no key was found for {row['path']}, which stands for a "
                f"frame on a review page. Pass --key with the {KEY} that was written beside that "
                "page. Each page has its own."
            )
        row |= {name: cell for name, cell in key[row["path"]].items() if name != "id"}
