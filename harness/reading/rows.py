"""From the rows of a table that is given as --data or --grades to frames with their labels."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from warnings import warn

from .. import data
from . import locating, raters, tables

_Classes = Sequence[data.Label] | None


def frames_in_table(
    path: Path,
    table: tables.Rows,
    classes: _Classes,
    labelled: bool,
    columns: tables.Columns,
    root: Path,
    skip_unlabelled: bool,
    rated: bool,
) -> list[data.Frame]:
    """The table's frames. If it has raters, or `rated` is set, each keeps all its `grades`."""
    rows = _with_views(path, table)
    filled = {column for _, row in rows for column, cell in row.items() if cell}
    rated = rated or any(row.keys() & {"rater", "label 2"} for _, row in rows)
    scores = (tables.parse_quality(row.get("quality") or "0") for _, row in rows)
    if not labelled and None in scores:
        warn(f"{path}: the quality column is not from 0 to 1, so it is not used")
        filled.remove("quality")

    frames, unlabelled = {}, []
    for line, row in rows:
        where = f"{path}, line {line}"
        _refuse_rounded_ids(where, row)
        frame = data.Frame(locating.locate(root, row["path"]), patient=row.get("patient") or None)
        frame.procedure = row.get("procedure") or None
        grades = _grades(where, row, classes, labelled)
        if rated:
            names = {column: _rater(path, row, columns, column) for column in grades}
            frame = raters.rated(frame, {names[column]: grades[column] for column in grades})
        elif labelled and not grades:
            if not skip_unlabelled:
                raise ValueError(
                    f"{where}: the label is missing. Add it, or pass --skip-unreadable."
                )
            unlabelled.append(line)
            continue
        frame.label = grades.get("label")
        if labelled and "split" in filled:
            frame.split = tables.cell(where, row, "split", data.parse_split, "train, val or test")
        elif labelled and "split" not in columns:
            frame.split = data.split_of(locating.below(root, frame.path))
        if "quality" in filled and row["quality"]:
            share = "from 0 to 1, or left unread with --columns quality="
            frame.quality = tables.cell(where, row, "quality", tables.parse_quality, share)
        frames[line] = frame

    if unlabelled:
        lines = data.examples(unlabelled)
        warn(f"{path}: {len(unlabelled)} unlabelled row(s) skipped: line {lines}")
    if "split" not in filled and any(frame.split for frame in frames.values()):
        print(f"Splits are read from the folders below {os.path.abspath(root)}.")
        print("  To split at random instead, pass --columns split=")
    return raters.merge_rows(path, frames.items()) if rated else list(frames.values())


def _refuse_rounded_ids(where: str, row: dict[str, str]) -> None:
    for column in ("patient", "procedure"):
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", row.get(column, "")):
            raise ValueError(
                f"{where}: the {column} is {row[column]!r}. A spreadsheet has rounded this long "
                f"number, so different {column}s may now share it. Go back to the original file, "
                "and import that column into the spreadsheet as text."
            )


def _with_views(path: Path, rows: tables.Rows) -> tables.Rows:
    """For the quality stage, a `view` that says clean or noisy takes the labels' place."""
    if not any(data.parse_label(row.get("view", ""), data.QUALITY_CLASSES) for _, row in rows):
        return rows
    print(f"{path}: the column `view` (clean or noisy) is used as the label.")
    return [
        (line, {k: v for k, v in row.items() if not k.startswith("label")} | {"label": row["view"]})
        for line, row in rows
    ]


def _grades(where: str, row: dict[str, str], classes: _Classes, strict: bool) -> raters.Grades:
    """A row's grades, by column. If `strict`, a filled cell that is not a grade is an error."""
    named = classes and isinstance(classes[0], str)
    expected = f"one of {classes}" if named else "a whole grade (2, Mayo 2), or named in --classes"
    parse = partial(data.parse_label, classes=classes)
    return {
        column: tables.cell(where, row, column, parse, expected)
        for column, cell in row.items()
        if column.startswith("label")
        and (parse(cell) is not None or (strict and not re.fullmatch(tables.MISSING, cell)))
    }


def _rater(path: Path, row: dict[str, str], columns: tables.Columns, column: str) -> str:
    """The rater's name: from the `rater` cell or the column's header, or else the file's path."""
    header = columns[column] if "label 2" in row else ""
    return f"{row.get('rater', '')} {header}".strip() or str(path.resolve())
