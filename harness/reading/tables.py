"""Other people's CSV tables, of frames and of quality scores."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize
from warnings import warn

from .. import data, run_tables
from . import videos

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


def read_table(
    path: Path, need: str = "path", columns: Columns | None = None, images: Path | None = None
) -> Rows:
    """A row for each frame of a CSV that has `path` and `need`. Keys are from COLUMNS.

    The paths start from `images`, or else from the table's folder. With a `rater`, a frame may
    have several rows. Further raters' columns have the keys `label 2` and so on.
    """
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf")):
        raise ValueError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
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
                return _read_rows(path, images or path.parent, lines[at + 1 :], places, len(header))
        widest = max([widest, *(list(filter(None, row)) for _, row in lines[:9])], key=len)
    need = "label" if need == "view" else need
    wanted = {"path": "path", need: need} | {k: v for k, v in (columns or {}).items() if v}
    seen = examples((repr(cell[:60]) for cell in widest), 20) or "missing"
    remedy = "Say which is which: --columns " + ",".join(
        f"{name.split()[0]}=HEADER" for name in wanted
    )
    if len(widest) == 1:
        remedy += "\nIf that is several, check the separator: a comma, semicolon, tab or bar."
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
        print(f"  Not used: {listing}. To use one: --columns split=HEADER or patient=HEADER.")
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
    path: Path, root: Path, lines: list[tuple[int, list[str]]], columns: dict[str, int], width: int
) -> Rows:
    rows: dict[Any, tuple[int, dict[str, str]]] = {}
    by_stem = cache(_images_by_stem)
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
        row["path"] = _find_file(root, row["path"], by_stem, where)
        # Rows with a rater repeat their frames, and raters.py compares them.
        key = line if "rater" in row else videos.file_and_time(locate(root, row["path"]))
        first, earlier = rows.setdefault(key, (line, row))
        if {**earlier, "path": ""} != {**row, "path": ""}:
            raise ValueError(f"{where}: conflicts with line {first} about {row['path']}. Keep one.")
    return list(rows.values())


def _find_file(
    root: Path, written: str, by_stem: Callable[[str], dict[str, list[str]]], where: str
) -> str:
    """A cell's path as this disk has it, with the suffix that the cell may have left out."""
    path = _spelling(root, written)
    if videos.timed(locate(root, path)):
        video, _, seconds = written.rpartition("#t=")
        return f"{_spelling(root, video)}#t={seconds}"
    folder, name = os.path.split(locate(root, path))
    if data.is_image(name) or os.path.isfile(os.path.join(folder, name)):
        return path
    fitting = by_stem(folder).get(name, [path])
    if len(fitting) > 1:
        raise ValueError(f"{where}: {name} could be {examples(fitting)}. Write it in full.")
    return fitting[0]


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    """The images in and below a folder, or else the videos, by their names without the suffix."""
    images: dict[str, list[str]] = {}
    clips: dict[str, list[str]] = {}
    for inner, names in data.walk(folder) if os.path.isdir(folder) else ():
        for name in (name for name in names if data.is_image(name) or videos.is_video(name)):
            stem = normalize("NFC", os.path.splitext(name)[0])
            found = images if data.is_image(name) else clips
            found.setdefault(stem, []).append(os.path.join(inner, name))
    return clips | images


def _spelling(root: Path, written: str) -> str:
    """The path as this disk spells it, which may differ in slashes, accents and a suffix's case."""
    plain = written.replace("\\", "/")
    usual = normalize("NFC", plain)
    stem, suffix = os.path.splitext(usual)
    forms = [
        written,
        plain,
        usual,
        normalize("NFD", plain),
        stem + suffix.upper(),
        stem + suffix.lower(),
    ]
    return next((form for form in forms if os.path.exists(locate(root, form))), usual)


def locate(root: Path, written: str) -> str:
    return os.path.abspath(os.path.join(root, written))


def below(root: Path, path: str) -> list[str]:
    """The folders between `root` and a file, or none if the file lies elsewhere."""
    start = os.path.join(os.path.abspath(root), "")
    return path[len(start) :].split(os.sep)[:-1] if path.startswith(start) else []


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


def by_ending(paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths under each of their `endings`."""
    found = defaultdict(list)
    for path in paths:
        for ending in endings(path):
            found[ending].append(path)
    return found


def endings(path: str) -> list[str]:
    """From the whole path to its last name alone."""
    names = normalize("NFC", path).split(os.sep)
    return [os.sep.join(names[start:]) for start in range(len(names))]


def read_scores(
    table: Path,
    frames: Sequence[data.Frame],
    columns: Columns | None = None,
    images: Path | None = None,
) -> list[float | None]:
    """Each frame's quality. A row names a file, or else the ending of exactly one frame's path."""
    ending_in = by_ending(frame.path for frame in frames)
    scores: dict[tuple[str, float], tuple[int, float]] = {}
    for line, row in read_table(table, "quality", columns, images):
        if not row["quality"]:
            continue
        where = f"{table}, line {line}"
        score = cell(where, row, "quality", parse_quality, "from 0 to 1")
        paths = [locate(images or table.parent, row["path"])]
        if not videos.exists(paths[0]):
            paths = ending_in.get(os.path.normpath(row["path"]), [])
        if len(paths) > 1:
            raise ValueError(f"{where}: {row['path']} could be {examples(paths)}. Add its folders.")
        for path in paths:
            first, earlier = scores.setdefault(videos.real_frame(path), (line, score))
            if abs(earlier - score) > 1e-4:  # links to one file may differ by rounding
                raise ValueError(f"{where}: conflicts with line {first} about {path}. Keep one.")
    return [scores.get(videos.real_frame(frame.path), (0, None))[1] for frame in frames]
