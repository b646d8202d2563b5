"""From a folder or a table to a list of frames: find, label, split and check them.

What was understood is printed. Doubts are warnings, and mistakes are ValueError or OSError.
"""

import csv
import io
import json
import math
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize
from warnings import warn

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
Columns = dict[str, str]  # which header is which of our columns; an empty one is left unread
Rows = list[tuple[int, dict[str, str]]]  # a table's line numbers, and their cells by column
Label = int | str  # a grade's number, or one of the names whose order the user gave

QUALITY_CLASSES: list[Label] = ["noisy", "clean"]
BBPS_FOLDERS = {"bbps 2 3": "clean", "bbps 0 1": "noisy", "impacted stool": "noisy"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
PAPERWORK_SUFFIXES = {".csv", ".tsv", ".txt", ".md", ".json", ".xlsx", ".pdf", ".db", ".ini"}
CLUTTER = {"__MACOSX", "@eaDir"}  # and every name that starts with a dot
GRADE_WORDS = "ulcerative colitis|uc|mayo|mes|endoscopic|subscore|score|grade|class|label|kl"
SPLITS = {
    "train": r"train(ing)?( ?(and )?val(id|idation)?)?",
    "val": r"val(id|idation)?",
    "test": r"test(ing)?",
}
COLUMNS = {
    "path": r"(file|image|img|frame) ?(name|path)?|path",
    "label": r"(label|grade|class|mayo|mes|target)( endoscopic)?( ?(score|subscore|grade|name))?",
    "split": r"(data ?)?split|set|subset|partition|train[ /](val[ /])?test",
    "patient": r"(patient|subject) ?(id|no\.?|nr\.?|number|#|code|name)?|mrn",
    "quality": r"(image )?quality ?(score)?",
    "fold": r"fold|split index",
    "procedure": r"procedure",
}
MISSING = r"(?i)|#?n[./]?a\.?|<na>|nan|nat|null|none|nil|unknown|missing|\\n|-+|\?+|\."
PATIENT = r"(?i)patient[ _-]?(\d+)(?![a-z\d])"
SEPARATORS = ",;\t|"
FEW_PATIENTS = 10


@dataclass(slots=True)
class Frame:
    path: str  # absolute
    label: Label | None = None
    split: str | None = None
    patient: str | None = None
    quality: float | None = None
    procedure: str | None = None


def examples(items: Iterable[Any], limit: int = 3) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


# Names


def _words(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", normalize("NFC", name).casefold())).strip()


def _suffix(name: str | Path) -> str:
    return os.path.splitext(name)[1].lower()


def parse_label(name: str, classes: Sequence[Label] | None = None) -> Label | None:
    """The class that a folder name or a cell states, if it states exactly one."""
    words = _words(name)
    if classes and isinstance(classes[0], str):
        aliases = BBPS_FOLDERS if list(classes) == QUALITY_CLASSES else {}
        return {**aliases, **{_words(str(label)): label for label in classes}}.get(words)
    # One whole number and no other digit, so that grade-1-2 and 1.5 are never read as 1.
    found = re.fullmatch(rf"(?:(?:{GRADE_WORDS}) ?)*(\d{{1,3}})(?:[.,]0{{1,2}})?", words)
    negative = re.search(r"(^|[\s_])-\d", name)
    return int(found[1]) if found and not negative else None


def parse_split(name: str) -> str | None:
    words = re.sub(r" ?(sets?|data|images)$", "", _words(name)) or name
    return next((split for split, form in SPLITS.items() if re.fullmatch(form, words)), None)


def _split_of(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(parse_split, reversed(folders))), None)


# Tables


def read_table(
    path: Path, need: str = "path", columns: Columns | None = None, images: Path | None = None
) -> Rows:
    """A row for each frame of a CSV that has `path` and `need`. Keys are from COLUMNS.

    The paths start from `images`, or else from the table's folder.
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
    wanted = {"path": "path", need: need} | {k: v for k, v in (columns or {}).items() if v}
    seen = examples((repr(cell[:60]) for cell in widest), 20) or "missing"
    remedy = "Say which is which: --columns " + ",".join(f"{name}=HEADER" for name in wanted)
    if len(widest) == 1:
        remedy += "\nIf that is several, check the separator: a comma, semicolon, tab or bar."
    needed = examples(wanted.values(), 9)
    raise ValueError(f"{path} needs the column(s) {needed}, but its headers are {seen}.\n{remedy}")


def _find_columns(header: list[str], need: str, given: Columns, where: str) -> dict[str, int]:
    """The place of each column that a line has, or nothing if the line is not the header."""
    names = [_words(cell) for cell in header]
    taken = {_words(name) for name in given.values()}
    free = [(i, name) for i, name in enumerate(names) if name not in taken]
    found = {  # a column's own name wins over its synonyms
        column: [i for i, name in free if name == column]
        or [i for i, name in free if re.fullmatch(synonyms, name)]
        or [i for i, name in free if name == "score" and column == need != "path"]
        for column, synonyms in COLUMNS.items()
    }
    for column, wanted in given.items():
        found[column] = [i for i, name in enumerate(names) if wanted and name == _words(wanted)]
    if not all(found[column] for column in ["path", need, *filter(given.get, given)]):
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
    unused = [i for i, name in enumerate(names) if name and i not in read.values()]
    print(f"{where}: reading {used}.")
    if unused:
        listing = ", ".join(repr(header[i]) for i in unused)
        print(f"  Not used: {listing}. To use one: --columns split=HEADER or patient=HEADER.")
    for i in unused:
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
    rows: dict[str, tuple[int, dict[str, str]]] = {}
    by_stem = cache(_images_by_stem)
    for line, cells in lines:
        where = f"{path}, line {line}"
        # A note may span lines, unless those name images: then a stray quote has swallowed rows.
        spill = "".join(cell.partition("\n")[2] for cell in cells).lower()
        swallowed = any(suffix in spill for suffix in IMAGE_SUFFIXES)
        cells = [cell.strip() for cell in cells] + [""] * width
        if not any(cells):
            continue
        if any(cells[width:]) or swallowed or any("\n" in cells[i] for i in columns.values()):
            raise ValueError(
                f"{where}: the cells do not match the header. Put quotes around values that hold "
                "the separator, and close every quote."
            )
        row = {name: _unguard(cells[i]) for name, i in columns.items()}
        for name in row.keys() - {"path", "label"}:  # "none" can be the name of a grade
            row[name] = "" if re.fullmatch(MISSING, row[name]) else row[name]
        if not row["path"]:
            raise ValueError(f"{where}: the path is empty. Fill it in or drop the row.")
        row["path"] = _spelling(root, row["path"])
        folder, name = os.path.split(_locate(root, row["path"]))
        if _suffix(name) not in IMAGE_SUFFIXES and not os.path.isfile(os.path.join(folder, name)):
            fitting = by_stem(folder).get(name, [row["path"]])
            if len(fitting) > 1:
                raise ValueError(f"{where}: {name} could be {examples(fitting)}. Write it in full.")
            row["path"] = fitting[0]
        first, earlier = rows.setdefault(_locate(root, row["path"]), (line, row))
        if {**earlier, "path": ""} != {**row, "path": ""}:
            raise ValueError(f"{where}: conflicts with line {first} about {row['path']}. Keep one.")
    return list(rows.values())


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    """The images in and below a folder, by their names without the suffix."""
    found = defaultdict(list)
    for inner, names in _walk(folder) if os.path.isdir(folder) else ():
        for name in (name for name in names if _suffix(name) in IMAGE_SUFFIXES):
            found[normalize("NFC", os.path.splitext(name)[0])].append(os.path.join(inner, name))
    return found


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
    return next((form for form in forms if os.path.exists(_locate(root, form))), usual)


def _locate(root: Path, written: str) -> str:
    return os.path.abspath(os.path.join(root, written))


def _below(root: Path, path: str) -> list[str]:
    """The folders between `root` and a file, or none if the file lies elsewhere."""
    start = os.path.join(os.path.abspath(root), "")
    return path[len(start) :].split(os.sep)[:-1] if path.startswith(start) else []


def _parse_quality(cell: str) -> float | None:
    number = cell.replace(",", ".")
    valid = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", number) and float(number) <= 1
    return float(number) if valid else None


def _cell(
    where: str, row: dict[str, str], column: str, parse: Callable[[str], T | None], expected: str
) -> T:
    value = parse(row[column])
    if value is None:
        found = repr(row[column]) if row[column] else "missing"
        raise ValueError(f"{where}: the {column} is {found}. It must be {expected}.")
    return value


def _frames_in_table(
    path: Path,
    classes: Sequence[Label] | None,
    labelled: bool,
    columns: Columns,
    root: Path,
    skip_unlabelled: bool,
) -> list[Frame]:
    rows = read_table(path, "label" if labelled else "path", columns, root)
    filled = {column for _, row in rows for column, cell in row.items() if cell}
    if not labelled and any(_parse_quality(row.get("quality") or "0") is None for _, row in rows):
        warn(f"{path}: the quality column is not from 0 to 1, so it is not used")
        filled.remove("quality")
    named = classes and isinstance(classes[0], str)
    grade = f"one of {classes}" if named else "a whole grade (2, Mayo 2), or named in --classes"
    frames, unlabelled = [], []
    for line, row in rows:
        where = f"{path}, line {line}"
        frame = Frame(_locate(root, row["path"]), patient=row.get("patient") or None)
        frame.procedure = row.get("procedure") or None
        frame.label = parse_label(row.get("label", ""), classes)
        if labelled and frame.label is None and re.fullmatch(MISSING, row["label"]):
            if not skip_unlabelled:
                raise ValueError(
                    f"{where}: the label is missing. Add it, or pass --skip-unreadable."
                )
            unlabelled.append(line)
            continue
        if labelled:
            frame.label = _cell(where, row, "label", partial(parse_label, classes=classes), grade)
        if labelled and "split" in filled:
            frame.split = _cell(where, row, "split", parse_split, "train, val or test")
        elif labelled and "split" not in columns:
            frame.split = _split_of(_below(root, frame.path))
        if "quality" in filled and row["quality"]:
            share = "from 0 to 1, or left unread with --columns quality="
            frame.quality = _cell(where, row, "quality", _parse_quality, share)
        frames.append(frame)
    if unlabelled:
        warn(f"{path}: {len(unlabelled)} unlabelled row(s) skipped: line {examples(unlabelled)}")
    if "split" not in filled and any(frame.split for frame in frames):
        print(f"Splits are read from the folders below {os.path.abspath(root)}.")
        print("  To draw them afresh instead, pass --columns split=")
    return frames


def _by_ending(paths: Iterable[str], depth: int) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[_ending(path, depth)].append(path)
    return found


def _ending(path: str, depth: int) -> str:
    return normalize("NFC", os.sep.join(path.split(os.sep)[-depth:]))


def read_scores(
    table: Path, frames: Sequence[Frame], columns: Columns | None = None, images: Path | None = None
) -> list[float | None]:
    """Each frame's quality. A row names a file, or else the ending of exactly one frame's path."""
    by_ending = cache(partial(_by_ending, [frame.path for frame in frames]))
    scores: dict[str, tuple[int, float]] = {}
    for line, row in read_table(table, "quality", columns, images):
        if not row["quality"]:
            continue
        where = f"{table}, line {line}"
        score = _cell(where, row, "quality", _parse_quality, "from 0 to 1")
        paths = [_locate(images or table.parent, row["path"])]
        if not os.path.exists(paths[0]):
            ending = os.path.normpath(row["path"])
            paths = by_ending(ending.count(os.sep) + 1).get(ending, [])
        if len(paths) > 1:
            raise ValueError(f"{where}: {row['path']} could be {examples(paths)}. Add its folders.")
        for path in paths:
            first, earlier = scores.setdefault(os.path.realpath(path), (line, score))
            if abs(earlier - score) > 1e-4:  # links to one file may differ by rounding
                raise ValueError(f"{where}: conflicts with line {first} about {path}. Keep one.")
    return [scores.get(os.path.realpath(frame.path), (0, None))[1] for frame in frames]


# Our own tables


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    """CSV text in which no cell is a formula to a spreadsheet. Our readers undo the guard."""
    text = io.StringIO()
    # Python before 3.13 would leave a lone carriage return unquoted.
    odd = any("\r" in str(cell) for row in rows for cell in row.values())
    writer = csv.writer(text, lineterminator="\r\n" if odd else "\n")
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"'*[=+@-]", cell) else cell
            for cell in cells
        )
    return text.getvalue()


def _unguard(cell: str) -> str:
    return re.sub(r"^'(?='*[=+@-])", "", cell)


def read_rows(path: Path, classes: Sequence[Label], key: str = "path") -> list[dict[str, Any]]:
    """A table that a run wrote, exactly as it was written. Only `key` must not be empty."""
    by_name = {str(label): label for label in classes}

    def value(column: str, cell: str) -> Any:
        if column in ("label", "prediction", "low", "high"):
            return by_name[cell]
        is_number = column in ("quality", "expected_grade", "seconds") or column.startswith("p_")
        return float(cell) if is_number else int(cell) if column == "fold" else cell

    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        try:
            rows = [
                {column: value(column, _unguard(cell)) for column, cell in row.items() if cell}
                for row in csv.DictReader(file)
            ]
            if not rows or not all(key in row for row in rows):
                raise ValueError(f"a {key} is missing")
        except (KeyError, ValueError, TypeError, csv.Error) as error:
            raise ValueError(f"{path} is not as its run wrote it ({error}). Restore it.") from error
    return rows


def frames_of(rows: Iterable[dict[str, Any]]) -> list[Frame]:
    return [Frame(**{name: row[name] for name in Frame.__slots__ if name in row}) for row in rows]


def read_frames(path: Path, classes: Sequence[Label]) -> list[Frame]:
    """A run's frames.csv."""
    return frames_of(read_rows(path, classes))


def format_frames(frames: Sequence[Frame]) -> str:
    """frames.csv. It has a `procedure` column only if some frame has one."""
    rows = [asdict(frame) for frame in frames]
    if not any(frame.procedure for frame in frames):
        for row in rows:
            del row["procedure"]
    return format_table(rows)


def format_rows(rows: Sequence[dict[str, Any]], classes: Sequence[Label]) -> str:
    """predictions.csv, from a dict for each frame. A column that no row knows is left out."""
    columns = ["path", "label", "prediction", *(f"p_{label}" for label in classes)]
    columns += ["expected_grade", "quality", "error", "patient", "procedure", "seconds", "fold"]
    columns += ["low", "high", "review", "doubt"]
    known = [name for name in columns if any(row.get(name) is not None for row in rows)]
    return format_table([{name: row.get(name) for name in known} for row in rows])


def format_predictions(
    frames: Sequence[Frame],
    probs: Tensor,
    classes: Sequence[Label],
    unreadable: dict[str, str] | None = None,
) -> str:
    """`format_rows` for probabilities (N, K) of the frames that are not in `unreadable`."""
    grades = [label if isinstance(label, int) else i for i, label in enumerate(classes)]
    results = iter(probs.tolist())
    rows = []
    for frame in frames:
        row: dict[str, Any] = {"path": frame.path, "label": frame.label}
        if error := (unreadable or {}).get(frame.path):
            rows.append({**row, "error": error})
            continue
        p = next(results)
        row["prediction"] = classes[p.index(max(p))]
        row |= {f"p_{label}": value for label, value in zip(classes, p, strict=True)}
        row["expected_grade"] = float(np.dot(p, grades))
        row["quality"] = p[1] if list(classes) == QUALITY_CLASSES else frame.quality
        rows.append(row)
    return format_rows(rows, classes)


# Folders


def _walk(folder: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its file names. Follows links, except those that lead back up."""
    real = Path(folder).resolve()
    if any(parent.is_relative_to(real) for parent in above):
        return
    entries = [e for e in os.scandir(folder) if e.name[0] != "." and e.name not in CLUTTER]
    folders = {entry.path for entry in entries if os.path.isdir(entry)}
    yield folder, [entry.name for entry in entries if entry.path not in folders]
    for inner in sorted(folders):
        yield from _walk(inner, (*above, real))


def _grade_depths(
    folders: list[list[str]], classes: Sequence[Label] | None
) -> dict[int, list[str]]:
    """The depth at which the class folders lie, with their names. Two depths mean ambiguity."""
    found: dict[int, list[str]] = {}
    for depth in range(max(map(len, folders), default=0)):
        here = {names[depth] for names in folders if len(names) > depth}
        if grades := sorted(name for name in here if parse_label(name, classes) is not None):
            found[depth] = grades
    # A name such as "Mayo 2" is surer than a bare number, and several grades are surer than one.
    named = {depth: names for depth, names in found.items() if not all(map(str.isdigit, names))}
    candidates = named or found
    candidates = {d: names for d, names in candidates.items() if len(names) > 1} or candidates
    # The shallowest wins, unless bare numbers further down are small enough to be grades too.
    return {
        depth: names
        for depth, names in candidates.items()
        if depth == min(candidates) or (not named and len(names) > 1 and max(map(int, names)) <= 10)
    }


def _files_in_folder(
    root: Path, suffixes: set[str]
) -> tuple[dict[tuple[str, ...], list[str]], str]:
    """The images, by their folders below `root`, and a hint about any table that lies there."""
    images = defaultdict(list)
    tables, others = [], []
    for folder, names in _walk(os.path.abspath(root)):
        parts = Path(os.path.relpath(folder, root)).parts
        for name in names:
            if _suffix(name) in suffixes:
                images[parts].append(os.path.join(folder, name))
            elif _suffix(name) in (".csv", ".tsv", ".xlsx"):
                tables.append(os.path.join(root, *parts, name))
            elif _suffix(name) not in PAPERWORK_SUFFIXES:
                others.append(os.path.join(folder, name))
    if others:
        warn(
            f"{len(others)} unsupported file(s) are left out: {examples(sorted(others))}. "
            "Export them as PNG or JPEG frames. Only eval and predict read MP4, AVI, MOV and MKV."
        )
    hint = f" If the labels are in {examples(sorted(tables))}, pass that as --data."
    return images, hint if tables else ""


def _frames_in_folder(
    root: Path, classes: Sequence[Label] | None, labelled: bool, suffixes: set[str]
) -> list[Frame]:
    images, hint = _files_in_folder(root, suffixes)
    levels = {parts: [part for part in parts if not parse_split(part)] for parts in images}
    depths = _grade_depths(list(levels.values()), classes)
    if len(depths) > 1:  # a stray folder beside the splits adds a level, so let the splits decide
        depths = _grade_depths([levels[p] for p in images if _split_of(p)], classes) or depths
    if len(depths) > 1 and not labelled:
        return [Frame(path) for paths in images.values() for path in paths]
    if len(depths) > 1:
        outer, inner, *_ = map(examples, depths.values())
        raise ValueError(
            f"{root}: the grades could be the folders {outer}, or {inner} inside them. Name the "
            f"grade folders Mayo 0, Mayo 1 and so on, and move other folders out.{hint}"
        )
    depth = min(depths, default=0)

    frames, parents = [], set()
    left_out: Counter[str] = Counter()
    for parts, paths in images.items():
        name = levels[parts][depth] if len(levels[parts]) > depth else ""
        label = parse_label(name, classes)
        if label is None and labelled:
            left_out[name or os.path.join(root, *parts)] += len(paths)
            continue
        frames += [Frame(path, label, _split_of(parts)) for path in paths]
        parents |= {"/".join(levels[parts][:depth])} if label is not None else set()
    if left_out and not frames:
        raise ValueError(_no_class_folders(root, levels, classes) + hint)
    if left_out:
        listing = examples((f"{name} ({count})" for name, count in left_out.items()), 30)
        warn(
            f"images outside the class folders are left out: {listing}. To use them, name their "
            "folders as grades, or as train, val or test."
        )
    if depths and not classes and _unlikely_grades(depths[depth], parents, root):
        names = sorted(depths[depth], key=int)
        warn(
            f"the folders {names[0]} to {names[-1]} are read as grades, but look like patients or "
            f"visits. If they are grades, confirm them with --classes.{hint}"
        )
    if labelled and len(parents) > 1:
        warn(
            f"the class folders in {examples(sorted(parents))} are pooled. If those are splits, "
            "name them train, val and test; if they are patients, check --patient-pattern."
        )
    return frames


def _unlikely_grades(names: list[str], parents: set[str], root: Path) -> bool:
    """Whether folders with bare numbers more probably count patients or visits."""
    if not all(map(str.isdigit, names)):
        return False
    lowest, highest = min(map(int, names)), max(map(int, names))
    above = " ".join([root.resolve().name, *parents])
    return (
        highest > (5 if lowest else 10)  # a scale that starts at 0 may be longer
        or (lowest > 0 and (len(parents) > 1 or names[0].startswith("0")))
        or re.search(r"(?i)\b(patient|subject|visit|case)s\b", above) is not None
    )


def _no_class_folders(
    root: Path, levels: dict[tuple[str, ...], list[str]], classes: Sequence[Label] | None
) -> str:
    seen = examples((os.path.join(root, *parts) for parts in levels), 5)
    if classes and isinstance(classes[0], str):
        return (
            f"{root} has no folders named {examples(classes, 9)}. Its images are in {seen}.\n"
            "Check the names, and that the --stage or --checkpoint is for these classes."
        )
    names = sorted({folders[-1] for folders in levels.values() if folders})
    example = ",".join(names) if 1 < len(names) <= 10 else "mild,severe"
    return (
        f"{root} has no folders named as grades (0, Mayo 1). Its images are in {seen}.\n"
        f"To train on other names, pass --classes {example}, reordered from lowest to highest. "
        "Clean and noisy frames are for --stage quality, and unlabelled ones for --stage predict."
    )


# Frames


def find_frames(
    path: str | Path,
    classes: Sequence[Label] | None = None,
    patient_pattern: str | None = None,
    labelled: bool = True,
    *,
    columns: Columns | None = None,
    images: Path | None = None,
    skip_unlabelled: bool = False,
    suffixes: Iterable[str] = (),
) -> list[Frame]:
    """The frames of a folder, a table or one image, sorted by path.

    `classes` is needed only for labels that are names. Unless `labelled`, a frame may lack one.
    `columns`, `images` and `skip_unlabelled` are for tables. Files with other `suffixes`, such as
    videos, are listed like images.
    """
    path, suffixes = Path(path), IMAGE_SUFFIXES.union(suffixes)
    root = path if path.is_dir() else images or path.parent
    columns = {} if path.is_dir() else columns or {}
    if not path.exists():
        raise FileNotFoundError(f"--data {path}: no such file or folder. Check the path.")

    def read(classes: Sequence[Label] | None) -> list[Frame]:
        if path.is_dir():
            return _frames_in_folder(path, classes, labelled, suffixes)
        if _suffix(path) in PAPERWORK_SUFFIXES:
            return _frames_in_table(path, classes, labelled, columns, root, skip_unlabelled)
        if _suffix(path) in suffixes and not labelled:
            return [Frame(os.path.abspath(path))]
        raise ValueError(
            f"--data {path} is unsupported: pass a folder of frames or a .csv table, or one image "
            "or MP4, AVI, MOV or MKV to --stage predict. Unpack archives, and convert other files."
        )

    frames = _clean_or_noisy(read) if labelled and classes == QUALITY_CLASSES else read(classes)
    if not frames:
        raise ValueError(f"--data {path} holds no images. Pass JPEG, PNG, BMP, TIFF or WebP files.")
    if patient_pattern or columns.get("patient") != "":
        _find_patients(frames, root, patient_pattern)
    if labelled:
        _warn_of_unread_folders(frames, root, columns)
    return sorted(frames, key=lambda frame: frame.path)


def _clean_or_noisy(read: Callable[[Sequence[Label]], list[Frame]]) -> list[Frame]:
    """Frames for the quality stage: named clean and noisy, or else scored on the BBPS."""
    try:
        return read(QUALITY_CLASSES)
    except ValueError as unnamed:
        try:
            frames = read([f"{word}{n}" for word in ("", "bbps ", "bbps") for n in range(10)])
        except ValueError:
            raise unnamed from None
        if not {str(frame.label)[-1] for frame in frames} <= set("0123"):
            raise
    warn("the labels are read as BBPS scores of a segment: 0 and 1 are noisy, and 2 and 3 clean")
    for frame in frames:
        frame.label = "clean" if str(frame.label)[-1] in "23" else "noisy"
    return frames


def _warn_of_unread_folders(frames: list[Frame], root: Path, columns: Columns) -> None:
    """Folders outside a table's own give no splits or patients, though they may look as if."""
    start = os.path.join(os.path.abspath(root), "")
    outside = [frame for frame in frames if not frame.path.startswith(start)]
    common = Path(os.path.dirname(os.path.commonprefix([frame.path for frame in outside])))
    for frame in outside:
        folders = _below(common, frame.path)
        split = not frame.split and "split" not in columns and _split_of(folders)
        unknown = not frame.patient and "patient" not in columns
        if split or (unknown and re.search(PATIENT, "/".join(folders))):
            warn(
                f"the folders of {frame.path} give no split or patient, since they lie outside "
                f"{start}. To read them, pass --images {common}, or move the table there."
            )
            return


def _find_patients(frames: list[Frame], root: Path, given: str | None) -> None:
    """Fill in patients from file names, or else from the folders below `root`."""
    try:
        pattern = re.compile(given or PATIENT)
    except re.error as error:
        raise ValueError(f"--patient-pattern: {error}. Pass a regular expression.") from None
    use_folders = not any(frame.patient for frame in frames)  # not if a table has the column
    example, longer_ids = "", defaultdict(set)
    for frame in (frame for frame in frames if given or not frame.patient):
        name = os.path.basename(frame.path)
        inside = "/".join([*_below(root, frame.path), name])
        found = pattern.search(name)
        if not found and given:
            inside = frame.path.removeprefix(os.path.abspath(root) + os.sep).replace(os.sep, "/")
        found = found or (pattern.search(inside) if given or use_folders else None)
        if found:
            frame.patient = next(filter(None, found.groups()), found[0])
            example = example or f"{frame.patient} in {found.string}"
            longer_ids[frame.patient].add(_longer_id(found))
        elif given:
            raise ValueError(f"--patient-pattern finds no patient in {inside}. Widen it.")
    if example:
        print(f"Patients are read from the paths below {os.path.abspath(root)}, as {example}")
    if not given and (merged := [sorted(ids) for ids in longer_ids.values() if len(ids) > 1]):
        warn(
            f"{examples(merged[0])} are read as one patient. If they are several, pass a pattern "
            r"for the whole id, such as --patient-pattern 'patient_(\d+[_-]\d+)'"
        )


def _longer_id(found: re.Match[str]) -> str:
    """A patient's id with the numbers that follow it, which may be part of it."""
    numbers = re.match(r"([_-]\d+)*", found.string[found.end() :])
    assert numbers
    rest, is_year = (
        found.string[found.end() + numbers.end() :],
        re.search(r"\D20[0-3]\d$", found[0]),
    )
    if re.fullmatch(r"\.\w+", rest) and not is_year:  # a name's last number counts the frames
        return found[0] + numbers[0].removesuffix(numbers[1] or "")
    return found[0] + numbers[0]


def patients(frames: Sequence[Frame]) -> list[str]:
    """The unit that a split or a resample keeps whole: the patient, else the frame alone."""
    return [f"patient {f.patient}" if f.patient else f"frame {i}" for i, f in enumerate(frames)]


def positions(frames: Sequence[Frame], split: str) -> Tensor:
    return torch.tensor([i for i, frame in enumerate(frames) if frame.split == split])


def class_indices(frames: Sequence[Frame], classes: list[Any]) -> Tensor:
    return torch.tensor([classes.index(frame.label) for frame in frames])


# Splits


def apply_fold(
    frames: Sequence[Frame],
    folds: Path,
    fold: int,
    columns: Columns | None = None,
    images: Path | None = None,
) -> None:
    """Apply an official fold: LIMUC's is the validation split, and a table's the test split."""
    if folds.is_dir():
        frames = [frame for frame in frames if frame.split != "test"]
        splits = _limuc_splits(frames, folds / f"fold_{fold}")
    else:
        listed = {}
        for line, row in read_table(folds, "fold", columns, images):
            index = _cell(f"{folds}, line {line}", row, "fold", parse_label, "a whole number")
            listed[_locate(images or folds.parent, row["path"])] = (
                "test" if index == fold else "train"
            )
        if "test" not in listed.values():
            raise ValueError(f"--fold {fold} is not in {folds}. Folds count from 0.")
        splits = _match_paths([frame.path for frame in frames], listed)
    for frame, found in zip(frames, splits, strict=True):
        if not found:
            raise ValueError(f"--folds {folds} does not list {frame.path}. Pass this data's folds.")
        if len(found) > 1:
            raise ValueError(
                f"--folds {folds} cannot tell {frame.path} from another frame of that name. List "
                "every frame, with its folders, in a table."
            )
        frame.split = found.pop()


def _limuc_splits(frames: Sequence[Frame], folder: Path) -> list[set[str | None]]:
    listed: dict[Any, set[str | None]] = defaultdict(set)
    for split in ("train", "val"):
        file = folder / f"{split}.json"
        try:
            for grade, names in json.loads(file.read_bytes()).items():  # names repeat by grade
                for name in names:
                    listed[parse_label(grade), Path(name).stem].add(split)
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise ValueError(f"cannot read {file}: {error}. Check --folds and --fold.") from None
    return [set(listed[frame.label, Path(frame.path).stem]) for frame in frames]


def _match_paths(paths: list[str], listed: dict[str, str]) -> list[set[str | None]]:
    """For each path, the values of the listed paths that share its longest ending.

    Suffixes are ignored. None joins the values if that ending fits more frames than rows.
    """

    def stem(path: str) -> str:
        return os.path.splitext(path)[0] if _suffix(path) in IMAGE_SUFFIXES else path

    values = defaultdict(set)
    for path, value in listed.items():
        values[stem(path)].add(value)
    rows = cache(partial(_by_ending, list(map(stem, listed))))
    frames = cache(partial(_by_ending, list(map(stem, paths))))

    def match(path: str) -> set[str | None]:
        for depth in range(path.count(os.sep) + 1, 0, -1):
            ending = _ending(stem(path), depth)
            if fitting := rows(depth).get(ending):
                unsure = {None} if len(frames(depth)[ending]) > len(fitting) else set()
                return unsure.union(*(values[row] for row in fitting))
        return set()

    return [{listed[path]} if path in listed else match(path) for path in paths]


def draw_splits(frames: Sequence[Frame], by_patient: bool = True) -> None:
    """Draw whichever of test (20%) and val (10% of the rest) the data does not name."""
    totals = Counter(frame.label for frame in frames)
    loose = [frame.path for frame in frames if not frame.split]
    if loose and any(frame.split == "train" for frame in frames):
        warn(f"{len(loose)} frame(s) are in no named split, and join training: {examples(loose)}")
    for frame in frames:
        frame.split = frame.split or "train"
    for split, one_in in (("test", 5), ("val", 10)):
        if any(frame.split == split for frame in frames):
            continue
        pool = [frame for frame in frames if frame.split == "train"]
        have = Counter(frame.label for frame in pool)
        want = {k: max(n // one_in, int(totals[k] >= 3 and n >= 2)) for k, n in have.items()}
        groups = defaultdict(list)
        for i, (frame, patient) in enumerate(zip(pool, patients(pool), strict=True)):
            groups[patient if by_patient else i].append(frame)
        for group in _choose_groups(list(groups.values()), have, want):
            for frame in group:
                frame.split = split


def _choose_groups(
    groups: list[list[Frame]], have: dict[Any, int], want: dict[Any, int]
) -> list[list[Frame]]:
    """Whole groups whose frames come as near as a greedy search can to `want` of each grade."""

    def cost(grade: Any, got: int) -> float:
        untrained = got == have[grade]
        unseen = got == 0 and want[grade] > 0
        return (got - want[grade]) ** 2 / max(want[grade], 1) + 1e12 * untrained + 1e6 * unseen

    counts = [Counter(frame.label for frame in group) for group in groups]
    rng = random.Random(0)  # not --seed: runs with different seeds must share one split
    best, lowest = set(), math.inf
    for _ in range(20):
        order = rng.sample(range(len(groups)), len(groups))
        chosen: set[int] = set()
        got = dict.fromkeys(have, 0)
        for i in order * 3:  # move a group in or out whenever that helps
            sign = -1 if i in chosen else 1
            moved = {k: got[k] + sign * n for k, n in counts[i].items()}
            if sum(cost(k, n) - cost(k, got[k]) for k, n in moved.items()) < 0:
                chosen ^= {i}
                got |= moved
        if (total := sum(cost(k, n) for k, n in got.items())) < lowest:
            best, lowest = chosen, total
        if lowest == 0:
            break
    return [groups[i] for i in best]


def draw_folds(frames: Sequence[Frame], count: int, by_patient: bool = True) -> list[int]:
    """Each frame's fold. Patients stay whole, and a greedy search evens out the grades."""
    units: list[Any] = patients(frames) if by_patient else list(range(len(frames)))
    _, group = np.unique(units, return_inverse=True)
    _, grade = np.unique([str(frame.label) for frame in frames], return_inverse=True)
    sizes = np.zeros((group.max() + 1, grade.max() + 1))  # (groups, K)
    np.add.at(sizes, (group, grade), 1)
    if len(sizes) < count:
        raise ValueError(f"--folds {count} needs as many patients, and --data has {len(sizes)}.")
    sizes /= sizes.sum(axis=0)  # so that a rare grade counts as much as a common one
    # The largest go first, in an order that --seed does not change. Later passes may move them.
    order = random.Random(0).sample(range(len(sizes)), len(sizes))
    order.sort(key=lambda i: -sizes[i].sum())
    fold, held = np.full(len(sizes), -1), np.zeros((count, sizes.shape[1]))  # held is (folds, K)
    for i in order * 5:
        if fold[i] >= 0:
            held[fold[i]] -= sizes[i]
        fold[i] = (held @ (sizes[i] + 1e-3 * sizes[i].sum())).argmin()  # ties go to the emptiest
        held[fold[i]] += sizes[i]
    return fold[group].tolist()


# Checks and counts


def drop_unreadable(frames: list[Frame], unreadable: dict[str, str], skip: bool) -> list[Frame]:
    lines = [f"\n  {path}: {reason}" for path, reason in unreadable.items()]
    more = f"\n  and {len(lines) - 5} more" if len(lines) > 5 else ""
    problem = f"{len(lines)} unreadable file(s):{''.join(lines[:5])}{more}"
    if len(unreadable) == len(frames):
        raise ValueError(f"{problem}\nMend them. A table's paths start at its folder, or --images.")
    if unreadable and not skip:
        raise ValueError(f"{problem}\nReplace them, or pass --skip-unreadable.")
    if unreadable:
        warn(f"skipped {problem}")
    return [frame for frame in frames if frame.path not in unreadable]


def check_labels(frames: Sequence[Frame], classes: Sequence[Label], owner: str) -> None:
    if stray := [frame for frame in frames if frame.label not in classes]:
        raise ValueError(
            f"{stray[0].path} has grade {stray[0].label}, but {owner} has only "
            f"{examples(classes, 12)}. Leave out such frames ({len(stray)}), or train with them."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades != sorted(grades):
        warn(f"{owner} has {grades} out of numerical order, and QWK and MAE follow that order")
    present = {frame.label for frame in frames}
    if absent := [label for label in classes if label not in present]:
        warn(f"the data has no frames of class {examples(absent, 9)}: macro means count it too")


def check_splits(frames: Sequence[Frame], classes: Sequence[Label]) -> None:
    found = {split: {frame.label for frame in frames if frame.split == split} for split in SPLITS}
    if len(found["train"]) < 2:
        has = f"only one grade ({found['train'].pop()})" if found["train"] else "no frames"
        raise ValueError(f"--data has {has} to train on. Pass data with two grades or more.")
    for split, labels in found.items():
        if not labels:
            raise ValueError(
                f"--data has too few frames or patients for a {split} split. Add frames (at least "
                "three of a grade), name the splits, or pass --split-by image."
            )
        if absent := [label for label in classes if label not in labels]:
            warn(f"the {split} split has no frames of class {examples(absent, 9)}")
    if 0 < len(unknown := [frame.path for frame in frames if not frame.patient]) < len(frames):
        warn(
            f"{len(unknown)} of {len(frames)} frames have no patient, so one can be "
            f"in two splits unnoticed: {examples(unknown)}. Give every frame its patient."
        )
    if odd := [frame.path for frame in frames if re.search("[\r\n\ud800-\udfff]", frame.path)]:
        warn(
            f"{len(odd)} path(s) hold a line break or bytes that are not UTF-8, as {odd[0]!a}. "
            "Rename them if you want to pass this run's tables as --data or --quality."
        )
    val = [frame for frame in frames if frame.split == "val"]
    if (count := len(set(patients(val)))) < FEW_PATIENTS:
        warn(
            f"validation has only {count} {'patient' if val[0].patient else 'frame'}(s), too few "
            f"to choose an epoch or to calibrate. Below {FEW_PATIENTS}, both are "
            "largely chance: add patients if you can."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades and max(grades) - min(grades) >= len(grades):
        warn(
            f"the grades {grades} have gaps, but QWK and MAE count each as one step from the "
            "next. To count the missing grades too, list them all in --classes."
        )


def check_spread(scores: Sequence[float]) -> None:
    if set(scores) == {0, 1}:
        warn("the quality scores are only 0 and 1. Check that 1 means clean, since it is read so.")
    if len(scores) > 1 and np.std(scores) < 0.01:
        warn(
            f"the quality scores are nearly constant ({min(scores):.3f} to {max(scores):.3f}), so "
            "they hardly tell frames apart. Train the quality model for longer, or on such frames."
        )


def format_counts(frames: Sequence[Frame], classes: Sequence[Label], tau: float) -> str:
    """Frames by split and grade, and the training frames on each side of `tau`."""
    groups = {split: [f.label for f in frames if f.split == split] for split in SPLITS}
    groups["total"] = [f.label for f in frames]
    scored = [(f.label, f.quality) for f in frames if f.split == "train" and f.quality is not None]
    if scored:
        groups["train, clean"] = [label for label, score in scored if score >= tau]
        groups["train, noisy"] = [label for label, score in scored if score < tau]
    rows: list[list[Any]] = [["frames", *classes, "all"]]
    rows += [[name, *map(got.count, classes), len(got)] for name, got in groups.items()]
    width = max(7, *(len(str(label)) + 2 for label in classes))
    lines = [f"\n{row[0]:12}" + "".join(f"{n:>{width}}" for n in row[1:]) for row in rows]
    if known := sorted({frame.patient for frame in frames if frame.patient}):
        return "".join(lines) + f"\n{len(known)} patients, with ids {examples(known)}"
    return "".join(lines) + "\nNo patients are known, so each frame counts as its own."


def report_leaks(frames: Sequence[Frame], digests: Sequence[int]) -> None:
    """Warn of patients, pictures and names that occur on two sides."""

    def straddling(keys: Iterable[Any], field: str) -> dict[Any, list[Frame]]:
        groups = defaultdict(list)
        for key, frame in zip(keys, frames, strict=True):
            groups[key].append(frame)
        return {
            key: group
            for key, group in groups.items()
            if key is not None and len({getattr(frame, field) for frame in group}) > 1
        }

    if shared := straddling((frame.patient for frame in frames), "split"):
        trained = {frame.patient for frame in frames if frame.split == "train"} - {None}
        seen = Counter(frame.split for frame in frames if frame.patient in trained)
        size = Counter(frame.split for frame in frames)
        warn(
            f"{len(shared)} patient(s) are in two splits ({examples(shared)}): {seen['val']} of "
            f"{size['val']} validation frames and {seen['test']} of {size['test']} test frames "
            "share a patient with training"
        )
    if shared := straddling((None if f.patient else f.procedure for f in frames), "split"):
        warn(
            f"{len(shared)} procedure(s) are in two splits ({examples(shared)}). To keep them "
            "whole, give the patients, or pass --columns patient=procedure,procedure=procedure"
        )
    for field, where in (("split", "in two splits"), ("label", "under two grades")):
        if same := straddling(digests, field):
            pairs = [
                " = ".join({getattr(frame, field): frame.path for frame in group}.values())
                for group in same.values()
            ]
            warn(f"{len(same)} picture(s) have the same pixels {where}: {examples(pairs)}")
    names = [os.path.basename(frame.path) for frame in frames]
    # Names such as frame_1.png repeat harmlessly. One that holds its patient should not.
    if twice := straddling((name if re.search(PATIENT, name) else None for name in names), "label"):
        warn(f"{len(twice)} file name(s) occur under two grades, all kept: {examples(twice, 8)}")
    # Roboflow names its altered copies of a picture NAME.rf.HASH.jpg.
    if copies := straddling(
        (n.partition(".rf.")[0] if ".rf." in n else None for n in names), "split"
    ):
        warn(
            f"{len(copies)} picture(s) have augmented copies in two splits ({examples(copies)}). "
            r"To keep them together, pass --patient-pattern '^(.+)\.rf\.'"
        )
