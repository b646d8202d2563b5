"""From the rows of a table that is given as --data or --grades to frames with their labels."""

import os
import re
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from typing import Any
from warnings import warn

from .. import InputError, cloe, data
from ..settings import Settings
from . import label_advice, labels, locating, raters, tables, videos


def frames_in_table(
    path: Path, need: str, classes: labels.Classes, reading: tables.Reading
) -> list[data.Frame]:
    """The table's frames. With raters, or with --grades, each keeps all its `grades`."""
    args, labelled = reading.args, reading.args.labelled
    rows = tables.read_table(path, need, reading)
    columns, root = reading.columns[path], reading.root(path)
    rows, not_given = _recoded(path, rows, reading)
    _refuse_merged_cells(path, rows)
    rated = args.grades or any(row.keys() & {"rater", "label 2"} for _, row in rows)
    if _bad_cells(rows, "quality", tables.parse_quality) and not _needs_scores(args):
        warn(f"{path}: the quality column is not from 0 to 1, and is not needed, so it is unused")
        rows = [(line, row | {"quality": ""}) for line, row in rows]
    if labelled:
        excused = {line for line, _ in rows} if rated or args.skip_unreadable else not_given
        _refuse_bad_cells(path, rows, excused, classes, reading)
    has_splits = any(row.get("split") for _, row in rows)

    frames, unlabelled = {}, []
    for line, row in rows:
        _refuse_rounded_ids(f"{path}, line {line}", row)
        frame = data.Frame(locating.locate(root, row["path"]), patient=row.get("patient") or None)
        frame.procedure = row.get("procedure") or None
        grades = _grades(row, classes)
        if rated:
            names = {column: _rater(path, row, columns, column) for column in grades}
            frame = raters.rated(frame, {names[column]: grades[column] for column in grades})
        elif labelled and not grades:
            unlabelled.append(line)
            continue
        frame.label = grades.get("label")
        if has_splits:
            frame.split = data.parse_split(row.get("split", ""))
        elif "split" not in columns:
            frame.split = data.split_of(locating.below(root, frame.path))
        frame.quality = tables.parse_quality(row.get("quality", ""))
        frames[line] = frame

    if unlabelled:
        lines = data.examples(unlabelled)
        warn(f"{path}: {len(unlabelled)} unlabelled row(s) skipped: line {lines}")
    if labelled and not has_splits and any(frame.split for frame in frames.values()):
        print(f"Splits are read from the folders below {os.path.abspath(root)}.")
        print("  To split at random instead, pass --columns split=")
    return raters.merge_rows(path, frames.items()) if rated else list(frames.values())


def _needs_scores(args: Settings) -> bool:
    return args.stage == "mes" and cloe.PROTOCOLS[args.protocol].needs_scores and not args.quality


def _bad_cells(rows: tables.Rows, column: str, parse: Callable[[str], Any]) -> dict[str, int]:
    """The values in a column that cannot be parsed, each with its first line."""
    found: dict[str, int] = {}
    for line, row in rows:
        if row.get(column) and parse(row[column]) is None:
            found.setdefault(row[column], line)
    return found


def _refuse_bad_cells(
    path: Path,
    rows: tables.Rows,
    excused: set[int],
    classes: labels.Classes,
    reading: tables.Reading,
) -> None:
    """Name all that is wrong in the rows at once. The `excused` lines need no label."""

    def listing(values: dict[str, int]) -> str:
        return data.examples((f"{cell[:60]!r} (line {line})" for cell, line in values.items()), 30)

    # Beside words such as "mild", "none" is the name of a grade.
    words = " ".join(row["label"] for _, row in rows).lower()
    no_grade = tables.MISSING
    if re.search(data.SEVERITIES, words) or data.parse_label("none", classes):
        no_grade = no_grade.replace("|none", "")
    args, problems = reading.args, [_odd_labels(path, rows, classes, no_grade, reading)]
    empty = [(n, row) for n, row in rows if re.fullmatch(no_grade, row["label"])]
    if empty := [(line, row) for line, row in empty if line not in excused]:
        spellings = dict.fromkeys(row["label"] for _, row in empty)
        problems.append(
            f"{path}: the label is missing on line {data.examples(line for line, _ in empty)}. Add "
            "it, or leave out such rows with this flag, in which a lone = stands for an empty "
            f"cell: {labels.recode_flag(spellings, repeat(''))}"
        )
    splits = _bad_cells(rows, "split", data.parse_split)
    unsplit = [line for line, row in rows if not row.get("split")]
    if 0 < len(unsplit) < len(rows):
        splits[""] = unsplit[0]
    if splits:
        flag = labels.recode_flag(list(splits)[:30], repeat("SPLIT"))
        problems.append(
            f"{path}: a split must be train, val or test, and not {listing(splits)}. Replace each "
            f"SPLIT by one of those in: {flag}\nOr draw new splits with --columns split="
        )
    if scores := _bad_cells(rows, "quality", tables.parse_quality):
        problems.append(
            f"{path}: a quality must be from 0 to 1, and not {listing(scores)}. "
            f"{tables.advice_for_scores(rows)}\n"
            "To leave the column unread, pass --columns quality="
        )
    problems = list(filter(None, problems))

    # Later steps refuse these by themselves. They are named here to save the user another try.
    later, root = [], reading.root(path)
    missing = videos.missing(locating.locate(root, row["path"]) for _, row in rows)
    if missing and not (args.skip_unreadable or args.predictions):
        remedy = "Fix these paths, or pass --skip-unreadable."
        if len(missing) > len(rows) / 2:
            remedy = "Fix these paths, or pass the folder that the files are in as --images."
        later.append(f"{videos.listing(missing)}\n{remedy}")
    unnamed = [line for line, row in rows if not (row.get("patient") or args.patient_pattern)]
    if 0 < len(unnamed) < len(rows) and args.training and args.split_by == "patient":
        later.append(
            f"{path}: the patient is missing on line {data.examples(unnamed)}. Fill it in."
        )
    if problems or len(later) > 1:
        raise InputError("\n".join(problems + later))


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


def _recoded(
    path: Path, rows: tables.Rows, reading: tables.Reading
) -> tuple[tables.Rows, set[int]]:
    """The rows after --recode, and the lines in which it has emptied a cell.

    For the quality stage, a `view` that says clean or noisy takes the labels' place.
    """
    args, columns = reading.args, reading.columns[path]
    done, emptied = [], set()
    for line, row in rows:
        new = {
            k: labels.recoded(v, args) for k, v in row.items() if k.startswith(("label", "view"))
        }
        reading.recoded |= {row[column]: label for column, label in new.items()}
        if any("" in labels.meanings(row[column], args) for column in new):
            emptied.add(line)
        if "split" in row:
            named = filter(data.parse_split, labels.meanings(row["split"], args))
            new["split"] = next(named, row["split"])
        done.append((line, row | new))
    views = (data.parse_label(row.get("view", ""), data.QUALITY_CLASSES) for _, row in done)
    first = done[0][1] if done else {}
    if "view" in first and (any(views) or "view" in columns or "label" not in first):
        print(f"{path}: the column `view` (clean or noisy) is used as the label.")
        for _, row in done:
            for column in [column for column in row if column.startswith("label")]:
                del row[column]
            row["label"] = row["view"]
    return done, emptied


def _odd_labels(
    path: Path, rows: tables.Rows, classes: labels.Classes, no_grade: str, reading: tables.Reading
) -> str:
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
            if not re.fullmatch(no_grade, cell):
                first_lines.setdefault(cell, f"line {line}")
    return label_advice.odd_values(path, first_lines, classes, reading)


def _grades(row: dict[str, str], classes: labels.Classes) -> raters.Grades:
    """A row's grades, by column."""
    found = {k: data.parse_label(cell, classes) for k, cell in row.items() if k.startswith("label")}
    return {column: grade for column, grade in found.items() if grade is not None}


def _rater(path: Path, row: dict[str, str], columns: tables.Columns, column: str) -> str:
    """The rater's name: from the `rater` cell or the column's header, or else the file's path."""
    header = columns[column] if "label 2" in row else ""
    return f"{row.get('rater', '')} {header}".strip() or str(path.resolve())
