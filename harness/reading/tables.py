"""Other people's CSV tables, of frames and of quality scores."""

import csv
import io
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from warnings import warn

from .. import data
from ..runs import run_tables
from . import hidden_names, locating, videos

examples = data.examples

T = TypeVar("T")
Columns = dict[str, str]  # which header is which of our columns; an empty one is left unread
Rows = list[tuple[int, dict[str, str]]]  # a table's line numbers, and their cells by column

PAPERWORK_SUFFIXES = {".csv", ".tsv", ".txt", ".md", ".json", ".xlsx", ".pdf", ".db", ".ini"}
COLUMNS = {
    "path": r"(file|image|img|frame) ?(name|path)?|path",
    "label": r"(label|grade|class|mayo|mes|target)( endoscopic)?( ?(score|subscore|grade|name))?",
    "split": r"(data ?)?split|set|subset|partition|train[ /](val[ /])?test",
    "patient": r"(patient|subject) ?(id|no\.?|nr\.?|number|#|code|name)?|mrn",
    "quality": r"(image )?quality ?(score)?",
    "fold": r"fold|split index",
    "procedure": r"procedure",
    "rater": r"rater",
    "view": r"view",
}
MISSING = r"(?i)|#?n[./]?a\.?|<na>|nan|nat|null|none|nil|unknown|missing|\\n|-+|\?+|\."
SEPARATORS = ",;\t|"
_MATCHED = ("quality", "fold")  # these tables' rows are matched to frames by their paths' endings
_PEOPLE = r"(?i)annotator|reader|rater|grader|user|author"
_UNIT = r"( ?\(?(m?s|secs?|seconds|frame)\)?)?"
_TIMES = rf"((start|end)( ?time)?|time( ?stamp)?){_UNIT}|seconds|frame( ?(number|no\.?))?"


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in PAPERWORK_SUFFIXES


def read_table(
    path: Path,
    need: str = "path",
    columns: Columns | None = None,
    images: Path | None = None,
    *,
    moved_to: Path | None = None,
    procedure_labels: bool = False,
    key: hidden_names.Key | None = None,
) -> Rows:
    """A row for each frame of a CSV that has `path` and `need`. Keys are from COLUMNS.

    Relative paths start from `images`, or else from the table's folder. Absolute ones that lead
    nowhere are sought in `moved_to`, or else in `images`. With a `rater`, a frame may have several
    rows. Further raters' columns have the keys `label 2` and so on.
    """
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf")):
        raise ValueError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
    if path.suffix.lower() == ".json" and raw.lstrip().startswith((b"[", b"{")):
        raise ValueError(f"{path} is JSON, and CLoE reads tables as CSV. Export it as CSV.")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.removeprefix(b"\xef\xbb\xbf").decode("cp1252", errors="replace")

    widest: list[str] = []
    for delimiter in SEPARATORS:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            lines = [(reader.line_num, row) for row in reader]
        except csv.Error:  # a runaway cell, as quotes make when the delimiter is wrong
            continue
        for at, (line, header) in enumerate(lines):  # whatever precedes the header is a title
            if places := _find_columns(header, need, columns or {}, f"{path}, line {line}"):
                unused = {i: name for i, name in enumerate(header) if i not in places.values()}
                rows = _read_rows(path, lines[at + 1 :], places, len(header))
                hidden_names.restore(path, rows, key)
                root, labels = images or path.parent, need in ("label", "view")
                locating.find_files(path, rows, root, moved_to or images, need not in _MATCHED)
                if labels and not procedure_labels:
                    _refuse_stretches(path, rows, lines[at + 1 :], unused)
                return _without_repeats(path, root, rows, dict(lines), unused)
        widest = max([widest, *(list(filter(None, row)) for _, row in lines[:9])], key=len)
    need = "label" if need == "view" else need
    wanted = {"path": "path", need: need} | {k: v for k, v in (columns or {}).items() if v}
    seen = examples((repr(cell[:60]) for cell in widest), 20) or "missing"
    remedy = "Say which header is which column: --columns " + ",".join(
        f"{name.split()[0]}=HEADER" for name in wanted
    )
    if len(widest) == 1:
        remedy += "\nAlso check the separator: it must be a comma, semicolon, tab or bar."
    needed = examples(wanted.values(), 9)
    raise ValueError(f"{path} needs the column(s) {needed}, but its headers are {seen}.\n{remedy}")


def _find_columns(header: list[str], need: str, given: Columns, where: str) -> dict[str, int]:
    """The place of each column that a line has, or nothing if the line is not the header."""
    names = [data.plain_words(cell) for cell in header]
    taken = {data.plain_words(name) for name in given.values()}
    free = [(i, name) for i, name in enumerate(names) if name not in taken]
    found = {  # a column's own name wins over its synonyms
        column: [i for i, name in free if name == column]
        or [i for i, name in free if re.fullmatch(synonyms, name)]
        or [i for i, name in free if name == "score" and column == need != "path"]
        for column, synonyms in COLUMNS.items()
    }
    if need not in ("path", "label", "view"):  # those are for grades
        found["rater"] = []
    for column, wanted in given.items():
        found[column] = [
            i for i, name in enumerate(names) if wanted and name == data.plain_words(wanted)
        ]
    if not all(found[column] for column in filter(given.get, given)):
        return {}
    if need == "view":  # the quality stage, for which either column will do
        need = "view" if found["view"] else "label"
    else:
        found["view"] = []
    if not (found["path"] and found[need]):
        return {}
    for column, places in found.items():
        if len(places) > 1:
            rivals = " and ".join(header[i] for i in places)
            raise ValueError(
                f"{where}: {rivals} could each be the {column}. Choose one with --columns."
            )
    columns = {column: places[0] for column, places in found.items() if places}

    read = {column: at for column, at in columns.items() if column != "fold" or need == "fold"}
    used = ", ".join(f"{column} from {header[at]!r}" for column, at in read.items())
    ours = ("", "view")  # a review page's `view` is for the other stage
    unused = [i for i, name in enumerate(names) if name not in ours and i not in read.values()]
    print(f"{where}: reading {used}.")
    if unused:
        listing = ", ".join(repr(header[i]) for i in unused)
        print(f"  Not used: {listing}. To use one, name it, as in --columns patient=HEADER.")
    for i in unused:
        if names[i] == "seconds":
            warn(f"{where}: `seconds` is not used. To name one frame, write clip.mp4#t=12.5")
        hint = re.search(
            r"patient|procedure.?(id|no|nr|num)|split|train|mayo|(?<!expected )grade|label|quality",
            names[i],
        )
        if hint and not given:
            warn(f"{where}: the column {header[i]!r} is not used. See --columns.")
    return columns


def _read_rows(
    path: Path, lines: list[tuple[int, list[str]]], columns: dict[str, int], width: int
) -> Rows:
    rows = []
    for line, cells in lines:
        where = f"{path}, line {line}"
        # A note may span lines, unless those name images: then a stray quote has swallowed rows.
        spill = "".join(cell.partition("\n")[2] for cell in cells).lower()
        swallowed = any(suffix in spill for suffix in data.IMAGE_SUFFIXES)
        swallowed |= any(found in videos.VIDEO_SUFFIXES for found in re.findall(r"\.\w+", spill))
        cells = [cell.strip() for cell in cells] + [""] * width
        if not any(cells):
            continue
        if any(cells[width:]) or swallowed or any("\n" in cells[i] for i in columns.values()):
            raise ValueError(
                f"{where}: the cells do not match the header. Put quotes around values that hold "
                "the separator, and close every quote."
            )
        row = {name: run_tables.unguard(cells[i]) for name, i in columns.items()}
        for name in row:
            # "none" can be the name of a grade, and "Nat" of a rater.
            if not name.startswith(("path", "label", "rater")) and re.fullmatch(MISSING, row[name]):
                row[name] = ""
        if not row["path"]:
            raise ValueError(f"{where}: the path is empty. Fill it in or drop the row.")
        rows.append((line, row))
    return rows


def _without_repeats(
    path: Path, root: Path, rows: Rows, cells: dict[int, list[str]], unused: dict[int, str]
) -> Rows:
    kept: dict[Any, tuple[int, dict[str, str]]] = {}
    for line, row in rows:
        # Rows with a rater repeat their frames, and raters.py compares them.
        key = line if "rater" in row else videos.file_and_time(locating.locate(root, row["path"]))
        first, earlier = kept.setdefault(key, (line, row))
        if {**earlier, "path": ""} == {**row, "path": ""}:
            continue
        remedy = "Keep one."
        differ = [n for i, n in unused.items() if cells[first][i : i + 1] != cells[line][i : i + 1]]
        if differ := sorted(filter(None, differ), key=lambda n: not re.search(_PEOPLE, n)):
            remedy += (
                f" The two also differ in the unused column(s) {examples(map(repr, differ))}. If "
                f"that names the rater, add {shlex.quote(f'rater={differ[0]}')} to --columns."
            )
        raise ValueError(
            f"{path}, line {line}: conflicts with line {first} about {row['path']}. {remedy}"
        )
    return list(kept.values())


def _refuse_stretches(
    path: Path, rows: Rows, lines: list[tuple[int, list[str]]], unused: dict[int, str]
) -> None:
    """A label beside a whole video and a time is probably meant for that time alone."""
    whole = {line: row["path"] for line, row in rows if videos.is_video(row["path"])}
    times = {i: name for i, name in unused.items() if re.fullmatch(_TIMES, data.plain_words(name))}
    for line, cells in lines:
        named = [name for i, name in times.items() if "".join(cells[i : i + 1]).strip()]
        if named and line in whole:
            raise ValueError(
                f"{path}, line {line}: the label would cover the whole video, but the column "
                f"{named[0]!r} suggests only a part of it. Write a row for each graded frame, with "
                f"its time in seconds, as in {whole[line]}#t=12.5\n"
                "If each label does cover its whole video, pass --procedure-labels."
            )


def parse_quality(cell: str) -> float | None:
    number = cell.replace(",", ".")
    valid = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", number) and float(number) <= 1
    return float(number) if valid else None


def cell(
    where: str, row: dict[str, str], column: str, parse: Callable[[str], T | None], expected: str
) -> T:
    value = parse(row[column])
    if value is None:
        found = repr(row[column]) if row[column] else "missing"
        raise ValueError(f"{where}: the {column} is {found}. It must be {expected}.")
    return value


def read_keys(files: Iterable[Path], moved_to: Path | None) -> hidden_names.Key:
    key = {}
    for file in files:
        try:
            rows = read_table(file, "id", {"id": "id"}, moved_to=moved_to)
        except ValueError as error:
            raise ValueError(
                f"--key {file} is not the key.csv of a page made with --hide-names. Pass that file."
            ) from error
        for _, row in rows:
            key[row["id"]] = row | {"path": locating.locate(file.parent, row["path"])}
    return key


def read_scores(
    table: Path,
    frames: Sequence[data.Frame],
    columns: Columns | None = None,
    images: Path | None = None,
    moved_to: Path | None = None,
) -> list[float | None]:
    """Each frame's quality. A row names a file, or else the ending of exactly one frame's path."""
    ending_in = locating.by_ending(frame.path for frame in frames)
    scores: dict[tuple[str, float], tuple[int, float]] = {}
    for line, row in read_table(table, "quality", columns, images, moved_to=moved_to):
        if not row["quality"]:
            continue
        where = f"{table}, line {line}"
        score = cell(where, row, "quality", parse_quality, "from 0 to 1")
        paths = [locating.locate(images or table.parent, row["path"])]
        if not videos.exists(paths[0]):
            paths = ending_in.get(os.path.normpath(row["path"]), [])
        if len(paths) > 1:
            raise ValueError(
                f"{where}: {row['path']} could be {examples(paths)}. Write its full path."
            )
        for path in paths:
            first, earlier = scores.setdefault(videos.real_frame(path), (line, score))
            if abs(earlier - score) > 1e-4:  # links to one file may differ by rounding
                raise ValueError(f"{where}: conflicts with line {first} about {path}. Keep one.")
    return [scores.get(videos.real_frame(frame.path), (0, None))[1] for frame in frames]
