"""Which header of a table is which of our columns."""

import csv
import io
import re
from pathlib import Path
from warnings import warn

from .. import InputError, data, terminal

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


def from_header(path: Path, text: str, need: str, given: Columns) -> Lines:
    """The numbered lines from the header on. Whatever precedes the header is a title."""
    widest: list[str] = []
    for delimiter in SEPARATORS:
        source = io.StringIO(text.replace("\0", ""), newline=None)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, row) for row in reader]
        for at, (line, header) in enumerate(lines):
            if find_columns(header, need, given, f"{path}, line {line}"):
                return lines[at:]
        widest = max([widest, *(list(filter(None, row)) for _, row in lines[:9])], key=len)
    need = "label" if need == "view" else need
    wanted = {"path": "path", need: need} | {k: v for k, v in given.items() if v}
    seen = examples((repr(cell[:60]) for cell in widest), 20) or "missing"
    remedy = "Say which header is which column: --columns " + ",".join(
        f"{name.split()[0]}=HEADER" for name in wanted
    )
    if "\ufffd" in seen:
        remedy = f"Some of those cannot be decoded. {OTHER_ENCODING}"
    elif len(widest) == 1:
        remedy += "\nAlso check the separator: it must be a comma, semicolon, tab or bar."
    needed = examples(wanted.values(), 9)
    raise MissingColumns(
        f"{path} needs the column(s) {needed}, but its headers are {seen}.\n{remedy}"
    )


def find_columns(header: list[str], need: str, given: Columns, where: str) -> dict[str, int]:
    """The place of each column that a line has, or nothing if the line is not the header."""
    names = [data.plain_words(cell) for cell in header]
    taken = {data.plain_words(name) for name in given.values()}
    free = [(i, name) for i, name in enumerate(names) if name not in taken]
    found = {  # a column's own name wins over its synonyms
        column: [i for i, name in free if name == column]
        or [i for i, name in free if re.fullmatch(synonyms, name)]
        for column, synonyms in COLUMNS.items()
    }
    if need in found and need != "path" and not found[need]:
        found[need] = [i for i, name in free if name == "score"]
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
            raise InputError(
                f"{where}: {rivals} could each be the {column}. Choose one with --columns."
            )
    if need != "fold":
        found["fold"] = []
    return {column: places[0] for column, places in found.items() if places}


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
            warn(f"{where}: {header!r} could be the patient. If it is, add {flag} to --columns.")
        elif not given and re.search(_MEANT_FOR_US, name):
            warn(f"{where}: the column {header!r} is not used. See --columns.")
