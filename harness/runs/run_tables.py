"""The tables that a run writes and reads back: frames.csv, predictions.csv and their kin."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import InputError, data
from . import formats
from .records import Row

csv.field_size_limit(2**31 - 1)  # a report's text can fill one cell


def known(frame: data.Frame) -> Row:
    """What the data says about a frame."""
    return Row(
        label=frame.label, quality=frame.quality, patient=frame.patient, procedure=frame.procedure
    )


def graded(rows: Iterable[Row]) -> list[Row]:
    """The rows that have a grade. Unreadable and blank frames have none."""
    return [row for row in rows if row.get("prediction") is not None]


def probabilities(rows: Iterable[Mapping[str, Any]], classes: Sequence[Any]) -> NDArray[np.float64]:
    """The readable frames' probabilities (N, K), which are NaN for a blank frame."""
    table = [[row.get(f"p_{label}") for label in classes] for row in rows if not row.get("error")]
    return np.array(table, dtype=float).reshape(-1, len(classes))


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """CSV text in which no cell is a formula to a spreadsheet. Our readers undo the guard."""
    # A spreadsheet may take any of these for the separator. The csv module quotes a cell that holds
    # a character of its line ending, so they stand in for that.
    special, lines = ";\t|\r\n", list[str]()
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator=special)
    writer.writerows(map(_guard, cells) for cells in [rows[0], *(row.values() for row in rows)])
    return "".join(line.removesuffix(special) + "\n" for line in lines)


def _guard(value: Any) -> Any:
    return re.sub(r"^(?='*[=+@-])", "'", value) if isinstance(value, str) else value


def unguard(cell: str) -> str:
    return re.sub(r"^'(?='*[=+@-])", "", cell)


def read_rows(path: Path, classes: Sequence[data.Label], key: str = "path") -> list[Any]:
    """A table that a run wrote, exactly as it was written. Only `key` must not be empty."""
    by_name = {str(label): label for label in classes}

    def value(column: str, cell: str) -> Any:
        if column in ("label", "prediction", "low", "high"):
            return by_name[cell]
        numbers = ("quality", "expected_grade", "seconds", "distance")
        is_number = column in numbers or column.startswith("p_")
        return float(cell) if is_number else cell

    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        try:
            rows = [
                {column: value(column, unguard(cell)) for column, cell in row.items() if cell}
                for row in csv.DictReader(file)
            ]
            if not rows or not all(key in row for row in rows):
                raise InputError(f"a {key} is missing")
        except (KeyError, ValueError, TypeError, csv.Error) as error:
            raise InputError(
                f"{path} has changed since its run wrote it ({error}). Restore it."
            ) from error
    return list(map(formats.row, rows))


def frames_of(rows: Iterable[Mapping[str, Any]]) -> list[data.Frame]:
    return [
        data.Frame(**{name: row[name] for name in data.Frame.__slots__ if name in row})
        for row in rows
    ]


def read_frames(path: Path, classes: Sequence[data.Label]) -> list[data.Frame]:
    """A run's frames.csv."""
    return frames_of(read_rows(path, classes))


def format_frames(frames: Sequence[data.Frame]) -> str:
    """frames.csv. It has a `procedure` column only if some frame has one."""
    rows = [{name: getattr(frame, name) for name in data.Frame.__slots__} for frame in frames]
    if not any(frame.procedure for frame in frames):
        for row in rows:
            del row["procedure"]
    return format_table(rows)


def format_rows(rows: Sequence[Mapping[str, Any]], classes: Sequence[data.Label]) -> str:
    """predictions.csv, from a dict for each frame. A column that no row knows is left out."""
    columns = ["path", "label", "prediction", *(f"p_{label}" for label in classes)]
    columns += ["expected_grade", "quality", "error", "patient", "procedure", "seconds", "fold"]
    columns += ["low", "high", "review", "doubt", "distance", "split"]
    known = [name for name in columns if any(row.get(name) is not None for row in rows)]
    return format_table([{name: row.get(name) for name in known} for row in rows])
