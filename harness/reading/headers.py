"""Which header of a table is which of our columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from warnings import warn

from .. import InputError, data, terminal
from . import videos

examples = data.examples

Columns = dict[str, str]  # which header is which of our columns; an empty one is left unread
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
_LAST_RESORTS = {"path": r"(image|img|file) ?id", "label": "score", "quality": "score"}
_PREFERRED = {"path": r".*path", "patient": r"(?!.*name).*"}  # among several that fit
SEPARATORS = ",;\t|"
Lines = list[tuple[int, list[str]]]  # line numbers, and all their cells
Unused = dict[str, dict[int, str]]  # by header: the cell on each line that is read
OTHER_ENCODING = (
    'Save the table as "CSV UTF-8", or name its encoding, as in --encoding cp1252 (Western '
    "Europe), cp1254 (Turkish), gbk (Chinese) or cp932 (Japanese)."
)
_MEANT_FOR_US = r"procedure.?(id|no|nr|num)|split|train|mayo|(?<!expected )grade|label|quality"


class MissingColumns(InputError):
    pass


def _parsings(text: str, limit: int | None = None) -> Iterator[Lines]:
    for delimiter in SEPARATORS:
        source = io.StringIO(text.replace("\0", ""), newline=None)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        yield [(reader.line_num, row) for row in islice(reader, limit)]


def present(given: Columns, text: str) -> Columns:
    """Those of the given columns that a table has, or that are to be left unread."""
    cells = (cell for lines in _parsings(text, 9) for _, row in lines for cell in row)
    names = {"", *map(data.plain_words, cells)}
    return {column: name for column, name in given.items() if data.plain_words(name) in names}


def _names_file(cell: str) -> bool:
    return data.is_image(cell.strip()) or videos.is_video(cell.strip().partition("#t=")[0])


def from_header(
    path: Path, text: str, need: str, given: Columns, wants_patient: bool
) -> tuple[Lines, dict[str, int]]:
    """The numbered lines from the header on, and each column's place. A title may come first."""
    first_rows = []
    for lines in _parsings(text):
        for at, (line, header) in enumerate(lines):
            found = _candidates(header, need, given)
            if _lacking(found, need, given) or any(map(_names_file, header)):
                continue
            if any(len(places) > 1 for places in found.values()):
                where = f"{path}, line {line}"
                raise InputError(_unknown(where, header, need, given, wants_patient))
            return lines[at:], {column: places[0] for column, places in found.items() if places}
        first_rows += [row for _, row in lines[:9]]
    # The header is the first row that is nearly as full as any, since an index has no header.
    widths = [sum(map(bool, row)) for row in first_rows]
    least = max(max(widths, default=0) - 1, min(2, max(widths, default=0)))
    header = next((row for row, n in zip(first_rows, widths, strict=True) if n >= least), [])
    if any(map(_names_file, header)):
        raise MissingColumns(
            f"{path} has no header row. Add a first line that names its columns, such as "
            "path,label,patient."
        )
    raise MissingColumns(_unknown(str(path), header, need, given, wants_patient))


def _candidates(header: list[str], need: str, given: Columns) -> dict[str, list[int]]:
    """For each of our columns, the places in a line that could be it."""
    names = [data.plain_words(cell) for cell in header]
    taken = {data.plain_words(name) for name in given.values()}

    def fitting(pattern: str, among: Iterable[int] = range(len(names))) -> list[int]:
        return [i for i in among if names[i] not in taken and re.fullmatch(pattern, names[i])]

    found = {}
    for column, synonyms in COLUMNS.items():  # a column's own name wins over its synonyms
        places = fitting(column) or fitting(synonyms)
        if not places and column in ("path", need) and column in _LAST_RESORTS:
            places = fitting(_LAST_RESORTS[column])
        found[column] = fitting(_PREFERRED.get(column, ".*"), places) or places
    if need not in ("path", "label", "view"):  # those are for grades
        found["rater"] = []
    for column, wanted in given.items():
        found[column] = [
            i for i, name in enumerate(names) if wanted and name == data.plain_words(wanted)
        ]
    return found | {column: [] for column in ("view", "fold") if column != need}


def _lacking(found: dict[str, list[int]], need: str, given: Columns) -> list[str]:
    if need == "view" and not found["view"]:  # the quality stage, for which either column will do
        need = "label"
    named = [column for column in given if given[column] and column not in ("view", "fold")]
    return [column for column in dict.fromkeys(["path", need, *named]) if not found[column]]


def _unknown(where: str, header: list[str], need: str, given: Columns, wants_patient: bool) -> str:
    """All that is unclear about a header, at once."""
    found = _candidates(header, need, given)
    lacking = _lacking(found, need, given)
    rivals = {column: places for column, places in found.items() if len(places) > 1}
    problems = [
        f"{' and '.join(header[i] for i in places)} could each be the {column}"
        for column, places in rivals.items()
    ]
    seen = examples((repr(cell[:60]) for cell in header if cell), 200) or "missing"
    if lacking:
        needed = examples((given.get(column) or column for column in lacking), 9)
        problems.append(f"it needs the column(s) {needed}, but its headers are {seen}")
    unclear = [column.split()[0] for column in (*lacking, *rivals)]
    remedy = ""
    if wants_patient and not found["patient"] and "patient" not in given:
        unclear.append("patient")
        remedy = "\nLeave out the patient if no column holds it."
    if "\ufffd" in seen:
        remedy += f"\nSome headers cannot be decoded. {OTHER_ENCODING}"
    if len(header) == 1:
        remedy += "\nAlso check the separator: it must be a comma, semicolon, tab or bar."
    pairs = ",".join(f"{column}=HEADER" for column in unclear)
    if any(re.search(r"[^\w.-]", cell) for cell in header):  # a shell would split it at a space
        pairs = f'"{pairs}"'
    advice = f"Say which header is which column: --columns {pairs}"
    return f"{where}: {'; '.join(problems)}.\n{advice}{remedy}"


def split_column(
    path: Path, header: list[str], lines: Lines, taken: dict[str, int]
) -> dict[str, int]:
    """A column whose cells are all names of splits is the split, whatever its header."""
    found = []
    for i in sorted(set(range(len(header))) - set(taken.values())):
        cells = {cell for _, row in lines for cell in row[i : i + 1] if cell.strip()}
        if cells and all(map(data.parse_split, cells)):
            found.append(i)
    if len(found) > 1:
        raise InputError(
            f"{path}: {examples(header[i] for i in found)} could each be the split. Choose one "
            "with --columns split=HEADER."
        )
    return {"split": found[0]} if found else {}


def probability_columns(where: str, header: list[str]) -> dict[str, int]:
    places = [i for i, name in enumerate(header) if name.strip().lower().startswith("p_")]
    columns = {f"p_{header[i].strip()[2:]}": i for i in places}
    if len(columns) < max(len(places), 2):
        raise InputError(
            f"{where}: --predictions needs one column of probabilities for each grade, named p_0, "
            f"p_1 and so on, but the headers are {examples(map(repr, header), 30)}. Rename them. "
            "If your model gives only a grade, write 1 in that grade's column, and 0 in the others."
        )
    return columns


def describe(where: str, used: Columns, unused: Unused, given: Columns) -> None:
    print(f"{where}: reading {', '.join(f'{k} from {name!r}' for k, name in used.items())}.")
    if unused:
        listing = ", ".join(map(repr, unused))
        print(f"  Not used: {listing}. To use one, name it, as in --columns patient=HEADER.")
    for header in unused:
        name = data.plain_words(header)
        if name == "seconds":
            warn(f"{where}: `seconds` is not used. To name one frame, write clip.mp4#t=12.5")
        elif "patient" in name and "patient" not in used | given:
            flag = terminal.quoted(f"patient={header}")
            warn(f"{where}: {header!r} could be the patient. If it is, add --columns {flag}")
        elif not given and re.search(_MEANT_FOR_US, name):
            warn(f"{where}: the column {header!r} is not used. See --columns.")
