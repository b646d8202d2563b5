"""From the rows of a table that is given as --data or --grades to frames with their labels."""

import os
import re
from pathlib import Path
from warnings import warn

from .. import InputError, data
from ..settings import Settings
from . import labels, locating, raters, tables


def frames_in_table(
    path: Path, need: str, classes: labels.Classes, reading: tables.Reading
) -> list[data.Frame]:
    """The table's frames. With raters, or with --grades, each keeps all its `grades`."""
    args, labelled = reading.args, reading.args.labelled
    columns, root = reading.flags(path)[0], reading.root(path)
    rows, not_given = _recoded(path, tables.read_table(path, need, reading), args)
    if labelled:
        _check_labels(path, rows, classes)
    _refuse_merged_cells(path, rows)
    filled = {column for _, row in rows for column, cell in row.items() if cell}
    rated = args.grades or any(row.keys() & {"rater", "label 2"} for _, row in rows)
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
        grades = _grades(row, classes)
        if rated:
            names = {column: _rater(path, row, columns, column) for column in grades}
            frame = raters.rated(frame, {names[column]: grades[column] for column in grades})
        elif labelled and not grades:
            if not (args.skip_unreadable or line in not_given):
                raise InputError(
                    f"{where}: the label is missing. Add it, or pass --skip-unreadable."
                )
            unlabelled.append(line)
            continue
        frame.label = grades.get("label")
        if not labelled and "split" in filled:
            frame.split = data.parse_split(row.get("split", ""))
        elif "split" in filled:
            row.setdefault("split", "")
            frame.split = tables.cell(where, row, "split", data.parse_split, "train, val or test")
        elif "split" not in columns:
            frame.split = data.split_of(locating.below(root, frame.path))
        if "quality" in filled and row["quality"]:
            share = "from 0 to 1, or left unread with --columns quality="
            frame.quality = tables.cell(where, row, "quality", tables.parse_quality, share)
        frames[line] = frame

    if unlabelled:
        lines = data.examples(unlabelled)
        warn(f"{path}: {len(unlabelled)} unlabelled row(s) skipped: line {lines}")
    if labelled and "split" not in filled and any(frame.split for frame in frames.values()):
        print(f"Splits are read from the folders below {os.path.abspath(root)}.")
        print("  To split at random instead, pass --columns split=")
    return raters.merge_rows(path, frames.items()) if rated else list(frames.values())


def _refuse_rounded_ids(where: str, row: dict[str, str]) -> None:
    for column in ("patient", "procedure"):
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", row.get(column, "")):
            raise InputError(
                f"{where}: the {column} is {row[column]!r}. A spreadsheet has rounded this long "
                f"number, so different {column}s may now share it. Go back to the original file, "
                "and import that column into the spreadsheet as text."
            )


def _refuse_merged_cells(path: Path, rows: tables.Rows) -> None:
    named = {row.get("procedure") for _, row in rows if row.get("patient")} - {None, ""}
    for line, row in rows:
        if not row.get("patient") and row.get("procedure") in named:
            raise InputError(
                f"{path}, line {line}: the patient is empty, but the procedure "
                f"{row['procedure']} has one on another line. Merged cells are exported like "
                "this. Fill in the patient on every row."
            )


def _recoded(path: Path, rows: tables.Rows, args: Settings) -> tuple[tables.Rows, set[int]]:
    """The rows after --recode, and the lines in which it has emptied a cell.

    For the quality stage, a `view` that says clean or noisy takes the labels' place.
    """
    done, emptied = [], set()
    for line, row in rows:
        new = {
            k: labels.recoded(v, args) for k, v in row.items() if k.startswith(("label", "view"))
        }
        if any(row[column] and not new[column] for column in new):
            emptied.add(line)
        done.append((line, row | new))
    views = (data.parse_label(row.get("view", ""), data.QUALITY_CLASSES) for _, row in done)
    if any(views) or (done and done[0][1].keys() & {"view", "label"} == {"view"}):
        print(f"{path}: the column `view` (clean or noisy) is used as the label.")
        for _, row in done:
            for column in [column for column in row if column.startswith("label")]:
                del row[column]
            row["label"] = row["view"]
    return done, emptied


def _check_labels(path: Path, rows: tables.Rows, classes: labels.Classes) -> None:
    cells = {line: [v for k, v in row.items() if k.startswith("label")] for line, row in rows}
    one_hot = ([data.parse_label(cell) for cell in own if cell != "0"] for own in cells.values())
    if all(len(own) > 1 for own in cells.values()) and cells and all(o == [1] for o in one_hot):
        raise InputError(
            f"{path} has one column for each grade, with a 1 in the frame's own. Those are not "
            "readers. Add a column that holds the grade itself, and name it with --columns."
        )
    first_lines: dict[str, str] = {}
    for line, own in cells.items():
        for cell in own:
            if not re.fullmatch(tables.MISSING, cell):
                first_lines.setdefault(cell, f"line {line}")
    labels.check_values(path, first_lines, classes)


def _grades(row: dict[str, str], classes: labels.Classes) -> raters.Grades:
    """A row's grades, by column."""
    found = {k: data.parse_label(cell, classes) for k, cell in row.items() if k.startswith("label")}
    return {column: grade for column, grade in found.items() if grade is not None}


def _rater(path: Path, row: dict[str, str], columns: tables.Columns, column: str) -> str:
    """The rater's name: from the `rater` cell or the column's header, or else the file's path."""
    header = columns[column] if "label 2" in row else ""
    return f"{row.get('rater', '')} {header}".strip() or str(path.resolve())
