"""From a folder or a table to a list of frames: find, label, split and check them.

Doubts about the data are raised with `warnings.warn`, and mistakes as ValueError or OSError.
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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize
from warnings import warn

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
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
}


@dataclass(slots=True)
class Frame:
    path: str  # absolute
    label: Label | None = None
    split: str | None = None
    patient: str | None = None
    quality: float | None = None


def examples(items: Iterable[Any], limit: int = 3) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


# Names


def _words(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", normalize("NFC", name).casefold())).strip()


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


# Tables


def read_table(path: Path, need: str = "path") -> list[tuple[int, dict[str, str]]]:
    """(line, cells) for each frame of a CSV that has `path` and `need`. Keys are from COLUMNS."""
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf")):
        raise ValueError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.removeprefix(b"\xef\xbb\xbf").decode("cp1252", errors="replace")

    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            lines = [(reader.line_num, row) for row in reader]
        except csv.Error:  # a runaway cell, as quotes make when the delimiter is wrong
            continue
        for at, (line, header) in enumerate(lines):  # whatever precedes the header is a title
            columns = _find_columns(header, need, f"{path}, line {line}")
            if columns:
                return _read_rows(path, lines[at + 1 :], columns, len(header))
    wanted = " and ".join(dict.fromkeys(["path", need]))
    first = text.lstrip().partition("\n")[0].strip()[:80]
    raise ValueError(f"{path} needs a header with the column(s) {wanted}, but starts {first!r}.")


def _find_columns(header: list[str], need: str, where: str) -> dict[str, int]:
    names = [_words(cell) for cell in header]
    found = {  # a column's own name wins over its synonyms
        column: [i for i, name in enumerate(names) if name == column]
        or [i for i, name in enumerate(names) if re.fullmatch(synonyms, name)]
        for column, synonyms in COLUMNS.items()
    }
    if need != "path" and not found[need] and "score" in names:  # a grade or a quality
        found[need] = [names.index("score")]
    if not found["path"] or not found[need]:
        return {}
    for column, places in found.items():
        if len(places) > 1:
            rivals = " and ".join(header[i] for i in places)
            raise ValueError(f"{where}: {rivals} could each be the {column}. Name only one so.")
    columns = {column: places[0] for column, places in found.items() if places}
    for i, name in enumerate(names):
        hint = re.search(r"patient|split|train|mayo|(?<!expected )grade|label|quality", name)
        if hint and i not in columns.values():
            used = ", ".join(f"{column} from {header[at]!r}" for column, at in columns.items())
            warn(f"{where}: the column {header[i]!r} is not used. CLoE reads {used}.")
    return columns


def _read_rows(
    path: Path, lines: list[tuple[int, list[str]]], columns: dict[str, int], width: int
) -> list[tuple[int, dict[str, str]]]:
    rows: dict[str, tuple[int, dict[str, str]]] = {}
    for line, cells in lines:
        # A note may span lines, unless those name images: then a stray quote has swallowed rows.
        spill = "".join(cell.partition("\n")[2] for cell in cells).lower()
        swallowed = any(suffix in spill for suffix in IMAGE_SUFFIXES)
        cells = [cell.strip() for cell in cells] + [""] * width
        if not any(cells):
            continue
        if any(cells[width:]) or swallowed or any("\n" in cells[i] for i in columns.values()):
            raise ValueError(
                f"{path}, line {line}: the cells do not match the header. Put quotes around "
                "values that hold the separator, and close every quote."
            )
        row = {name: re.sub(r"^'(?='*[=+@-])", "", cells[i]) for name, i in columns.items()}
        if not row["path"]:
            raise ValueError(f"{path}, line {line}: the path is empty. Fill it in or drop the row.")
        row["path"] = _spelling(path, row["path"])
        first, earlier = rows.setdefault(_locate(path, row["path"]), (line, row))
        if {**earlier, "path": ""} != {**row, "path": ""}:
            raise ValueError(
                f"{path}, line {line}: conflicts with line {first} about {row['path']}. Keep one."
            )
    return list(rows.values())


def _spelling(table: Path, written: str) -> str:
    """The path as this disk spells it. Windows has other slashes, and macOS other accents."""
    plain = written.replace("\\", "/")
    usual = normalize("NFC", plain)
    forms = dict.fromkeys([written, plain, usual, normalize("NFD", plain)])  # mostly just one
    return next((form for form in forms if os.path.exists(_locate(table, form))), usual)


def _locate(table: Path, written: str) -> str:
    return os.path.abspath(os.path.join(table.parent, written))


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


def _frames_in_table(path: Path, classes: Sequence[Label] | None, labelled: bool) -> list[Frame]:
    rows = read_table(path, "label" if labelled else "path")
    named = classes and isinstance(classes[0], str)
    grade = f"one of {classes}" if named else "a whole grade (2, Mayo 2), or named in --classes"
    has_splits = labelled and any(row.get("split") for _, row in rows)
    frames = []
    for line, row in rows:
        where = f"{path}, line {line}"
        frame = Frame(_locate(path, row["path"]), patient=row.get("patient") or None)
        frame.label = parse_label(row.get("label", ""), classes)
        if labelled:
            frame.label = _cell(where, row, "label", lambda s: parse_label(s, classes), grade)
        if has_splits:
            frame.split = _cell(where, row, "split", parse_split, "train, val or test")
        if row.get("quality"):
            frame.quality = _cell(where, row, "quality", _parse_quality, "from 0 to 1")
        frames.append(frame)
    return frames


def read_scores(table: Path, frames: Sequence[Frame]) -> list[float | None]:
    """Each frame's quality. A row names a file, or else the ending of exactly one frame's path."""
    by_name = defaultdict(list)
    for frame in frames:
        by_name[normalize("NFC", os.path.basename(frame.path))].append(frame.path)
    scores: dict[str, tuple[int, float]] = {}
    for line, row in read_table(table, "quality"):
        if not row["quality"]:
            continue
        where = f"{table}, line {line}"
        score = _cell(where, row, "quality", _parse_quality, "from 0 to 1")
        paths = [_locate(table, row["path"])]
        if not os.path.exists(paths[0]):
            ending = os.sep + os.path.normpath(row["path"])
            namesakes = by_name[os.path.basename(ending)]
            paths = [path for path in namesakes if normalize("NFC", path).endswith(ending)]
        if len(paths) > 1:
            raise ValueError(f"{where}: {row['path']} could be {examples(paths)}. Add its folders.")
        for path in paths:
            first, earlier = scores.setdefault(os.path.realpath(path), (line, score))
            if abs(earlier - score) > 1e-4:  # links to one file may differ by rounding
                raise ValueError(f"{where}: conflicts with line {first} about {path}. Keep one.")
    return [scores.get(os.path.realpath(frame.path), (0, None))[1] for frame in frames]


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    """CSV text in which no cell is a formula to a spreadsheet. `read_table` undoes the guard."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"'*[=+@-]", cell) else cell
            for cell in cells
        )
    return text.getvalue()


def format_rows(rows: Sequence[dict[str, Any]], classes: Sequence[Label]) -> str:
    """predictions.csv, from a dict for each frame. A column that no row knows is left out."""
    columns = ["path", "label", "prediction", *(f"p_{label}" for label in classes)]
    columns += ["expected_grade", "quality", "error"]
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


def _frames_in_folder(root: Path, classes: Sequence[Label] | None, labelled: bool) -> list[Frame]:
    images: dict[tuple[str, ...], list[str]] = {}  # by the folder's parts below the root
    others = []
    for folder, names in _walk(os.path.abspath(root)):
        for name in names:
            suffix = os.path.splitext(name)[1].lower()
            if suffix not in IMAGE_SUFFIXES | PAPERWORK_SUFFIXES:
                others.append(os.path.join(folder, name))
        if names := [n for n in names if os.path.splitext(n)[1].lower() in IMAGE_SUFFIXES]:
            parts = Path(os.path.relpath(folder, root)).parts
            images[parts] = [os.path.join(folder, name) for name in names]
    if others:
        warn(
            f"{len(others)} unsupported file(s) are left out: {examples(sorted(others))}. "
            "Export the frames of videos and DICOM files as PNG or JPEG."
        )

    levels = {parts: [part for part in parts if not parse_split(part)] for parts in images}
    depths = _grade_depths(list(levels.values()), classes)
    if len(depths) > 1 and not labelled:
        return [Frame(path) for paths in images.values() for path in paths]
    if len(depths) > 1:
        outer, inner, *_ = map(examples, depths.values())
        raise ValueError(
            f"{root}: the grades could be the folders {outer}, or {inner} inside them. Name the "
            "grade folders Mayo 0, Mayo 1 and so on."
        )
    depth = min(depths, default=0)

    frames, parents = [], set()
    left_out: Counter[str] = Counter()
    for parts, paths in images.items():
        name = levels[parts][depth] if len(levels[parts]) > depth else ""
        label = parse_label(name, classes)
        split = next(filter(None, map(parse_split, reversed(parts))), None)
        if label is None and labelled:
            left_out[name or os.path.join(root, *parts)] += len(paths)
        else:
            frames += [Frame(path, label, split) for path in paths]
            parents.add("/".join(levels[parts][:depth]))
    listing = examples((f"{name} ({count})" for name, count in left_out.items()), 30)
    if left_out and not frames:
        wanted = "named as grades (0, Mayo 1)"
        remedy = (
            "To train on other names, give their order: --classes mild,severe. Clean and noisy "
            "frames are for --stage quality, and unlabelled ones for --stage predict."
        )
        if classes and isinstance(classes[0], str):
            wanted = f"named {examples(classes, 9)}"
            remedy = "Check the names, and that the --stage or --checkpoint is for these classes."
        raise ValueError(f"{root} has no folders {wanted}. Its images are in {listing}.\n{remedy}")
    if left_out:
        warn(f"images outside the class folders are left out: {listing}")
    if labelled and len(parents) > 1:
        warn(
            f"the class folders in {examples(sorted(parents))} are pooled. If those are splits, "
            "name them train, val and test; if they are patients, check --patient-pattern."
        )
    return frames


def find_frames(
    path: str | Path,
    classes: Sequence[Label] | None = None,
    patient_pattern: str | None = None,
    labelled: bool = True,
) -> list[Frame]:
    """The frames of a folder, a table or one image, sorted by path.

    `classes` is needed only for labels that are names. Unless `labelled`, a frame may lack one.
    """
    path = Path(path)
    if path.is_dir():
        frames = _frames_in_folder(path, classes, labelled)
    elif not path.exists():
        raise FileNotFoundError(f"--data {path}: no such file or folder. Check the path.")
    elif path.suffix.lower() in IMAGE_SUFFIXES and not labelled:
        frames = [Frame(os.path.abspath(path))]
    elif path.suffix.lower() in PAPERWORK_SUFFIXES:
        frames = _frames_in_table(path, classes, labelled)
    else:
        raise ValueError(
            f"--data {path} is unsupported: pass a folder of frames or a .csv table, or one image "
            "to --stage predict. Unpack archives, and export videos and DICOM files as frames."
        )
    if not frames:
        raise ValueError(f"--data {path} holds no images. Pass JPEG, PNG, BMP, TIFF or WebP files.")

    try:
        pattern = re.compile(patient_pattern or r"(?i)patient[ _-]?(\d+)(?![a-z\d])")
    except re.error as error:
        raise ValueError(f"--patient-pattern: {error}. Pass a regular expression.") from None
    root = os.path.abspath(path if path.is_dir() else path.parent)
    for frame in frames:
        if frame.patient is None or patient_pattern:
            inside = frame.path.removeprefix(root).replace(os.sep, "/").lstrip("/")
            found = pattern.search(os.path.basename(frame.path))
            if not found and (patient_pattern or path.is_dir()):
                found = pattern.search(inside)
            if found:
                frame.patient = next(filter(None, found.groups()), found[0])
            elif patient_pattern:
                raise ValueError(f"--patient-pattern finds no patient in {inside}. Widen it.")
    return sorted(frames, key=lambda frame: frame.path)


def patients(frames: Sequence[Frame]) -> list[str]:
    """The unit that a split or a resample keeps whole: the patient, else the frame alone."""
    return [f"patient {f.patient}" if f.patient else f"frame {i}" for i, f in enumerate(frames)]


def positions(frames: Sequence[Frame], split: str) -> Tensor:
    return torch.tensor([i for i, frame in enumerate(frames) if frame.split == split])


def class_indices(frames: Sequence[Frame], classes: list[Any]) -> Tensor:
    return torch.tensor([classes.index(frame.label) for frame in frames])


# Splits


def apply_fold(frames: Sequence[Frame], folds: Path, fold: int) -> None:
    """Apply an official fold: LIMUC's is the validation split, HyperKvasir's the test split."""
    listed: dict[tuple[Label | None, str], str] = {}
    if folds.is_dir():
        for split in ("train", "val"):
            file = folds / f"fold_{fold}" / f"{split}.json"
            try:
                for grade, names in json.loads(file.read_bytes()).items():  # names repeat by grade
                    listed |= {(parse_label(grade), Path(name).stem): split for name in names}
            except (OSError, ValueError, AttributeError, TypeError) as error:
                raise ValueError(
                    f"cannot read {file}: {error}. Check --folds and --fold."
                ) from None
        frames = [frame for frame in frames if frame.split != "test"]
    else:
        for line, row in read_table(folds, "fold"):
            index = _cell(f"{folds}, line {line}", row, "fold", parse_label, "a whole number")
            listed[None, Path(row["path"]).stem] = "test" if index == fold else "train"
        if "test" not in listed.values():
            raise ValueError(f"--fold {fold} is not in {folds}. Folds count from 0.")
    for frame in frames:
        key = (frame.label if folds.is_dir() else None, Path(frame.path).stem)
        if key not in listed:
            raise ValueError(f"--folds {folds} does not list {frame.path}. Pass this data's folds.")
        frame.split = listed[key]


def draw_splits(frames: Sequence[Frame], by_patient: bool = True) -> None:
    """Draw whichever of test (20%) and val (10% of the rest) the data does not name."""
    totals = Counter(frame.label for frame in frames)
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


# Checks and counts


def drop_unreadable(frames: list[Frame], unreadable: dict[str, str], skip: bool) -> list[Frame]:
    listing = "".join(f"\n  {path}: {reason}" for path, reason in unreadable.items())
    problem = f"{len(unreadable)} unreadable image(s):{listing}"
    if len(unreadable) == len(frames):
        raise ValueError(f"{problem}\nMend them. A table's paths start from the table's folder.")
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
    grades = [label for label in classes if isinstance(label, int)]
    if grades and max(grades) - min(grades) >= len(grades):
        warn(
            f"the grades {grades} have gaps, but QWK and MAE count each as one step from the "
            "next. To count the missing grades too, list them all in --classes."
        )


def check_spread(scores: Sequence[float]) -> None:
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
    for field, where in (("split", "in two splits"), ("label", "under two grades")):
        if same := straddling(digests, field):
            pairs = [
                " = ".join({getattr(frame, field): frame.path for frame in group}.values())
                for group in same.values()
            ]
            warn(f"{len(same)} picture(s) have the same pixels {where}: {examples(pairs)}")
    if names := straddling((os.path.basename(frame.path) for frame in frames), "label"):
        warn(f"{len(names)} file name(s) occur under two grades, all kept: {examples(names, 8)}")
