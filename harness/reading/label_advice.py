"""What to tell the user about labels and folders that are no grades."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from .. import data
from . import labels
from .tables import Reading


def recode_flag(values: Iterable[Any], reading: Reading, grades: Iterable[Any] = ()) -> str:
    """The flag must name each value as the data spells it, such as II or Mayo 2 for 2."""
    entries, turned = {}, []
    for value, grade in zip(values, chain(grades, repeat("GRADE")), strict=False):
        for old, new in sorted(reading.recoded.items()):
            if value in (new, data.parse_label(new)):
                entries[old] = grade
                turned += [f"{old!r} into {new!r}"] if new != old else []
    note = f"\nYour --recode has turned {data.examples(turned, 9)}." if turned else ""
    return labels.recode_flag(entries, entries.values()) + note


def how_to_recode(values: Iterable[Any], reading: Reading, grades: Iterable[str] = ()) -> str:
    classes = reading.args.classes
    allowed = " or ".join(map(str, classes)) if classes else "its number"
    return (
        f"Say what each means. Replace GRADE by {allowed}, or by nothing to leave those frames "
        f"out, in: {recode_flag(values, reading, grades)}"
    )


def odd_values(
    source: Path, first_lines: Mapping[str, Any], classes: labels.Classes, reading: Reading
) -> str:
    """A message about the values that are no grades, if any. Each comes with where it stands."""
    args = reading.args
    parsed = {value: data.parse_label(value, classes) for value in first_lines}
    numbers = {grade for grade in parsed.values() if isinstance(grade, int)}
    codes = set(labels.far_off(numbers)) - set(args.classes or ())
    if not (odd := [value for value, grade in parsed.items() if grade is None or grade in codes]):
        return ""
    listing = data.examples((f"{value[:80]!r} ({first_lines[value]})" for value in odd), 30)
    expected = (
        f"one of {classes}" if classes else "a whole number on the scale, such as 2 or Mayo 2"
    )
    remedy = how_to_recode(odd[:30], reading)
    if all(re.fullmatch(r"\d*[.,]\d+", value) for value in odd):
        remedy = (
            "If these are means of several readers, round them to whole grades, or give the "
            "readers' own columns, as in --columns label=r1,label=r2,label=r3."
        )
    elif not (numbers or args.classes or re.search(r"[\d,]", "".join(odd))):
        remedy += "\nIf all are names of grades, you can list them from the lowest in --classes."
    elif not args.classes and all(parsed[value] in range(20) for value in odd):
        remedy += f"\nIf all are grades, pass --classes {','.join(map(str, sorted(numbers)))}"
    return f"{source}: a label must be {expected}. These are not: {listing}.\n{remedy}"
