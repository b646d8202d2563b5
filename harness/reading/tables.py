"""Other people's CSV tables, of frames and of quality scores."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any
from warnings import warn

from .. import InputError, data, terminal
from ..runs import cohorts, run_tables
from ..settings import Settings
from . import headers, hidden_names, labels, locating, videos

examples = data.examples

Columns = headers.Columns
Rows = list[tuple[int, dict[str, str]]]  # a table's line numbers, and their cells by column

PAPERWORK_SUFFIXES = {".csv", ".tsv", ".txt", ".md", ".json", ".xlsx", ".pdf", ".db", ".ini"}
MISSING = r"(?i)|#?n[./]?a\.?|<na>|nan|nat|null|none|nil|unknown|missing|\\n|-+|\?+|\."
_MATCHED = ("quality", "fold")  # these tables' rows are matched to frames by their paths' endings
_IDS = (
    r"(?i)patient|subject|person|participant|case|record|study|id$|(hospital|nhs).?num|"
    r"(?<![a-z])(id|no|nr)(?![a-z])"
)
_OTHER_IDS = (  # such columns have the same values in every split
    r"hospital(?! ?(no|nr|num))|"  # a hospital number is a patient's
    r"frame|image|img|slice|row|class|label|grade|categ|site|cent(er|re)|scope|device|"
    r"annot|reader|rater|doctor|visit|fold|valid|date|year|\bage\b|sex|gender|type|group"
)
_VISITS = r"((exam|examination|procedure|study|visit) )?date|visit( (id|no|number))?"
_PEOPLE = r"(?i)annotator|reader|rater|grader|user|author"
_UNIT = r"( ?\(?(m?s|secs?|seconds|frame)\)?)?"
_TIMES = rf"((start|end)( ?time)?|time( ?stamp)?){_UNIT}|seconds|frame( ?(number|no\.?))?"


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in PAPERWORK_SUFFIXES


@dataclass
class Reading:
    """The flags that say how to read a command's data, and what reading it has shown."""

    args: Settings
    label_headers: list[str] = field(default_factory=list)
    recoded: dict[str, str] = field(default_factory=dict)  # each label and folder: its --recode
    possible_patients: list[str] = field(default_factory=list)  # the headers of unused columns
    lines: dict[str, str] = field(default_factory=dict)  # by path: where a table lists that frame
    unused_ids: dict[str, dict[str, str]] = field(default_factory=dict)  # by header, and by path
    columns: dict[Path, Columns] = field(default_factory=dict)  # what --columns says of each table
    spellings: dict[Any, str] = field(default_factory=dict)
    predicted: dict[str, Any] = field(default_factory=dict)  # by path: a line of --predictions

    def spelt(self, column: str, name: str) -> str:
        """A patient or a procedure as it was first written, so that 22 and 022 are one."""
        if videos.is_video(name):
            return name
        return self.spellings.setdefault((column, cohorts.loose_id(name)), name)

    def given(self, table: Path) -> Columns:
        """Those of --columns that a table has. One that no table has is demanded, as a typo."""
        every = dict.fromkeys([*self.args.tables, table])  # one file may serve several flags
        by_table = {other: self._found_in(other) for other in every}
        found = {pair for columns in by_table.values() for pair in columns.items()}
        wanted = self._relevant(self.args.columns or {}, table)
        return by_table[table] | dict(pair for pair in wanted.items() if pair not in found)

    def _found_in(self, table: Path) -> Columns:
        if not (self.args.columns and is_table(table)):
            return {}
        text, found = _decode(table, self.args.encoding), Columns()
        for columns in (*self.args.earlier_columns, self.args.columns):
            found |= headers.present(self._relevant(columns, table), text)
        return found

    def _relevant(self, columns: Columns, table: Path) -> Columns:
        """A table of scores or folds takes no other column: its `score` is not the label."""
        if table == self.args.data or table not in (self.args.quality, self.args.folds):
            return columns
        return {column: columns[column] for column in ("path", *_MATCHED) if columns.get(column)}

    def root(self, source: Path) -> Path:
        """The folder in which the relative paths of a table or a folder start."""
        if source.is_dir():
            return source
        is_sibling = source in (self.args.grades or ()) and source.parent == self.args.data.parent
        return (self.args.images if self._is_main(source) or is_sibling else None) or source.parent

    def _is_main(self, table: Path) -> bool:
        return not is_table(self.args.data) or table.samefile(self.args.data)


def read_table(path: Path, need: str, reading: Reading) -> Rows:
    """A row for each frame of a CSV that has `path` and `need`. Keys are from COLUMNS.

    Absolute paths that lead nowhere are sought in --images. With a `rater`, a frame may have
    several rows. Further raters' columns have the keys `label 2` and so on.
    """
    args, root, text = reading.args, reading.root(path), _decode(path, reading.args.encoding)
    given = reading.columns[path] = reading.given(path)
    wants_patient = args.training and path == args.data and not args.patient_pattern
    wants_patient &= need in ("label", "view")
    ((line, header), *lines), places = headers.from_header(path, text, need, given, wants_patient)
    where = f"{path}, line {line}"
    if need not in _MATCHED and "split" not in places | given:
        places |= headers.split_column(path, header, lines, places)
    if path == args.predictions:
        places |= headers.probability_columns(where, header)
    rows = _read_rows(path, lines, places, len(header))
    for number, row in rows:
        if not row["path"] and need not in ("label", "view"):
            raise InputError(f"{path}, line {number}: the path is empty. Fill it in.")
        row["path"] = row["path"] or f"(no path on line {number})"  # so it counts as a missing file
    cells = {number: row + [""] * len(header) for number, row in lines}
    unused = {
        name: {number: cells[number][i].strip() for number, _ in rows}
        for i, name in enumerate(header)
        if name.strip() and i not in places.values() and name != "view"  # that is the other stage's
    }
    headers.describe(where, {k: header[i] for k, i in places.items()}, unused, given)

    if need in _MATCHED:  # rows that differ only in their labels or raters say the same here
        rows = [(number, {"path": row["path"], need: row[need]}) for number, row in rows]
        unused = {}
    if need == "id":
        hidden_names.check_key(path, rows)
    elif ids := hidden_names.ids(rows):
        hidden_names.restore(path, rows, _read_keys(args.key or hidden_names.find_keys(ids), args))
    locating.find_files(path, rows, root, args.images, need not in _MATCHED)
    for _, row in rows:
        for column in filter(row.get, ("patient", "procedure")):
            row[column] = reading.spelt(column, row[column])
    if "quality" in places and need != "fold" and args.stage != "quality":
        _read_quality_words(path, rows, args)
    if need in ("label", "view"):
        if not args.procedure_labels:
            _refuse_stretches(path, rows, unused, need == "label" and not args.predictions)
        reading.label_headers += [header[i] for k, i in places.items() if k.startswith("label")]
        varied = [name for name, own in unused.items() if len(set(own.values())) > 1]
        reading.possible_patients += sorted(varied, key=lambda name: not re.search(_IDS, name))
        for number, row in rows:
            reading.lines.setdefault(locating.locate(root, row["path"]), f"{path}, line {number}")
        for name in varied if "patient" not in given else ():
            if _could_be_patients(name, list(unused[name].values())):
                by_path = {locating.locate(root, row["path"]): unused[name][n] for n, row in rows}
                reading.unused_ids.setdefault(name, {}).update(by_path)
    if need in ("label", "view", "path") and "procedure" not in given:
        _refuse_kinds(path, rows, unused)
    rows = _without_repeats(path, root, rows, unused)
    if path == args.predictions:
        reading.predicted = {locating.locate(root, row["path"]): (n, row) for n, row in rows}
    return rows


def _read_quality_words(path: Path, rows: Rows, args: Settings) -> None:
    """Clean and noisy, or the words that --recode turns into those, are the scores 1 and 0."""
    if {parse_quality(row["quality"]) for _, row in rows if row.get("quality")} == {0, 1}:
        warn(f"{path}: the quality scores are only 0 and 1. Check that 1 means clean, and 0 noisy.")
    sides = {}
    for cell in {row["quality"] for _, row in rows} - {""}:
        words = [*labels.meanings(cell, args), cell]
        found = filter(None, (data.parse_label(word, data.QUALITY_CLASSES) for word in words))
        sides[cell] = {"clean": "1", "noisy": "0"}.get(str(next(found, "")))
    # On a scale from 1 to 5, the 1 is a code like the others, and no score.
    if all(sides.values()):
        for _, row in rows:
            row["quality"] = sides.get(row["quality"]) or ""


def _could_be_patients(header: str, cells: list[str]) -> bool:
    name = data.plain_words(header)
    numbers_rows = name in ("id", "no", "nr") and len(set(cells)) == len(cells)
    return bool(re.search(_IDS, name)) and not (re.search(_OTHER_IDS, name) or numbers_rows)


def _decode(path: Path, encoding: str | None) -> str:
    """Bytes that do not fit the encoding become U+FFFD, which only a cell that is read minds."""
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11")):
        raise InputError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
    if path.suffix.lower() == ".json" and raw.lstrip().startswith((b"[", b"{")):
        raise InputError(f"{path} is JSON, and CLoE reads tables as CSV. Export it as CSV.")
    marked = json.detect_encoding(raw)
    return raw.decode(encoding if encoding and marked == "utf-8" else marked, errors="replace")


def _read_rows(path: Path, lines: headers.Lines, columns: dict[str, int], width: int) -> Rows:
    rows, pathless = [], 0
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
            raise InputError(
                f"{where}: the cells do not match the header. Put quotes around values that hold "
                "the separator, and close every quote."
            )
        row = {name: run_tables.unguard(cells[i]) for name, i in columns.items()}
        for name in row:
            if "\ufffd" in row[name]:
                raise InputError(f"{where}: the {name} cannot be decoded. {headers.OTHER_ENCODING}")
            # "none" can be the name of a grade, and "Nat" of a rater.
            if not name.startswith(("path", "label", "rater")) and re.fullmatch(MISSING, row[name]):
                row[name] = ""
        grades = [cell for name, cell in row.items() if name.startswith(("label", "view"))]
        if row["path"] or not all(re.fullmatch(MISSING, cell) for cell in grades):
            rows.append((line, row))
        else:
            pathless += 1  # as in REDCap's rows of another instrument
    if pathless:
        print(f"{path}: {pathless} row(s) with no path and no label are skipped.")
    return rows


def _without_repeats(path: Path, root: Path, rows: Rows, unused: headers.Unused) -> Rows:
    kept: dict[Any, tuple[int, dict[str, str]]] = {}
    for line, row in rows:
        # Rows with a rater repeat their frames, and raters.py compares them.
        key = line if "rater" in row else videos.file_and_time(locating.locate(root, row["path"]))
        first, earlier = kept.setdefault(key, (line, row))
        if {**earlier, "path": ""} == {**row, "path": ""}:
            continue
        remedy = "Keep one."
        differ = [name for name, cells in unused.items() if cells[first] != cells[line]]
        if differ := sorted(differ, key=lambda name: not re.search(_PEOPLE, name)):
            remedy += (
                f" The two also differ in the unused column(s) {examples(map(repr, differ))}. If "
                f"that names the rater, add --columns {terminal.quoted(f'rater={differ[0]}')}"
            )
        raise InputError(
            f"{path}, line {line}: conflicts with line {first} about {row['path']}. {remedy}"
        )
    return list(kept.values())


def _refuse_stretches(path: Path, rows: Rows, unused: headers.Unused, may_be_whole: bool) -> None:
    """A label beside a whole video and a time is probably meant for that time alone."""
    times = [name for name in unused if re.fullmatch(_TIMES, data.plain_words(name))]
    for line, row in rows:
        named = [name for name in times if unused[name][line]]
        if named and videos.is_video(row["path"]):
            whole = "\nIf each label does cover its whole video, pass --procedure-labels."
            raise InputError(
                f"{path}, line {line}: the label would cover the whole video, but the column "
                f"{named[0]!r} suggests only a part of it. Write a row for each graded frame, with "
                f"its time in seconds, as in {row['path']}#t=12.5{whole if may_be_whole else ''}"
            )


def _refuse_kinds(path: Path, rows: Rows, unused: headers.Unused) -> None:
    """A `procedure` such as Colonoscopy would merge all of a patient's visits."""
    dates = [name for name in unused if re.fullmatch(_VISITS, data.plain_words(name))]
    firsts: dict[Any, tuple[int, str]] = {}
    for line, row in (pair for pair in rows if pair[1].get("procedure")):
        name, file = row["procedure"], videos.file_and_time(row["path"])[0]
        first, other = firsts.setdefault((row.get("patient"), name), (line, file))
        differ = [date for date in dates if unused[date][first][:10] != unused[date][line][:10]]
        is_kind = re.fullmatch(r"(?i)[^\d/\\]*s[ck]op(y|ie|ia|i)[^\d/\\]*", name)
        if file != other and (differ or is_kind):
            column = differ[0] if differ else "HEADER"
            raise InputError(
                f"{path}, lines {first} and {line}: the procedure {name!r} seems to be a kind of "
                "examination, and would merge a patient's visits. Name the column that tells the "
                f"visits apart, with --columns {terminal.quoted(f'procedure={column}')}, or pass "
                "--columns procedure= to make each video a procedure."
            )


def parse_quality(cell: str) -> float | None:
    number = re.sub(r"\s*%$", "e-2", cell.replace(",", "."))
    valid = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", number) and float(number) <= 1
    return float(number) if valid else None


def advice_for_scores(rows: Rows) -> str:
    """For a quality column that holds something other than scores from 0 to 1."""
    codes = dict.fromkeys(row["quality"] for _, row in rows if row["quality"])
    if len(codes) > 12:
        return "Correct such cells."
    flag = labels.recode_flag(codes, repeat("VIEW"))
    return f"If the column holds codes, replace each VIEW by clean or noisy in: {flag}"


def _read_keys(found: Iterable[Path], args: Settings) -> hidden_names.Key:
    key = {}
    for file in found:
        as_written = Settings(data=file, images=args.images, columns={"id": "id"})
        try:
            rows = read_table(file, "id", Reading(as_written))
        except headers.MissingColumns as error:
            raise InputError(
                f"--key {file} is not the key.csv of a review page. Pass that file."
            ) from error
        for _, row in rows:
            key[row["id"]] = row | {"path": locating.locate(file.parent, row["path"])}
    return key


def read_scores(table: Path, frames: Sequence[data.Frame], args: Settings) -> list[float | None]:
    """Each frame's quality. A row names a file, or else the ending of exactly one frame's path."""
    ending_in = locating.by_ending(frame.path for frame in frames)
    scores: dict[tuple[str, float], tuple[int, float]] = {}
    reading = Reading(args)
    root = reading.root(table)
    rows = read_table(table, "quality", reading)
    for line, row in rows:
        if not row["quality"]:
            continue
        where = f"{table}, line {line}"
        if (score := parse_quality(row["quality"])) is None:
            raise InputError(
                f"{where}: the quality is {row['quality'][:60]!r}. It must be from 0 to 1. "
                + advice_for_scores(rows)
            )
        paths = [locating.locate(root, row["path"])]
        if not videos.exists(paths[0]):
            paths = ending_in.get(os.path.normpath(row["path"]), [])
        if len(paths) > 1:
            raise InputError(
                f"{where}: {row['path']} could be {examples(paths)}. Write its full path."
            )
        for path in paths:
            first, earlier = scores.setdefault(videos.real_frame(path), (line, score))
            if abs(earlier - score) > 1e-4:  # links to one file may differ by rounding
                raise InputError(f"{where}: conflicts with line {first} about {path}. Keep one.")
    return [scores.get(videos.real_frame(frame.path), (0, None))[1] for frame in frames]
