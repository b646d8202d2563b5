"""What the values in a label column mean: --recode, and the values that are no grades."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize

from .. import data, terminal
from ..settings import Settings

Classes = Sequence[data.Label] | None


def _plain(value: str) -> str:
    return re.sub(r"[.,]0+$", "", " ".join(normalize("NFC", value).casefold().split()))


def meanings(value: str, args: Settings) -> list[str]:
    """What --recode says that a value means. One code may serve as a grade and as a quality."""
    return [new for old, new in args.recode or () if _plain(old) == _plain(value)]


def recoded(value: str, args: Settings) -> str:
    """A label as --recode explains it. An empty result means that no grade was given."""
    of_quality = {"clean", "noisy"} - set(args.classes or ()) if args.stage != "quality" else set()
    return next((new for new in meanings(value, args) if new.lower() not in of_quality), value)


def recode_flag(values: Iterable[Any], grades: Iterable[Any] = ()) -> str:
    pairs = zip(values, chain(grades, itertools.repeat("GRADE")), strict=False)
    return "--recode " + terminal.quoted(*(f"{str(old)[:80]}={new}" for old, new in pairs))


def far_off(grades: Collection[int]) -> list[int]:
    """Numbers such as 99, which lie at least as far from the scale as the scale is long."""
    ordered = sorted(grades)
    for at in range(1, len(ordered)):
        gap, span = ordered[at] - ordered[at - 1], ordered[at - 1] - ordered[0]
        step = math.gcd(*(grade - ordered[0] for grade in ordered[:at]))
        if span and gap >= span and gap > 2 * step and ordered[at] > 4:
            return ordered[at:]
    return []


def odd_values(
    source: Path, first_lines: Mapping[str, Any], classes: Classes, args: Settings
) -> str:
    """A message about the values that are no grades, if any. Each comes with where it stands."""
    parsed = {value: data.parse_label(value, classes) for value in first_lines}
    numbers = {grade for grade in parsed.values() if isinstance(grade, int)}
    codes = set(far_off(numbers)) - set(args.classes or ())
    if not (odd := [value for value, grade in parsed.items() if grade is None or grade in codes]):
        return ""
    listing = data.examples((f"{value[:80]!r} ({first_lines[value]})" for value in odd), 30)
    expected = (
        f"one of {classes}" if classes else "a whole number on the scale, such as 2 or Mayo 2"
    )
    remedy = (
        f"Say what each means, by replacing GRADE in: {recode_flag(odd[:30])}\n"
        "Write nothing after the = if a value means that no grade was given."
    )
    if all(re.fullmatch(r"\d*[.,]\d+", value) for value in odd):
        remedy = (
            "If these are means of several readers, round them to whole grades, or give the "
            "readers' own columns, as in --columns label=r1,label=r2,label=r3."
        )
    elif not (numbers or args.classes or re.search(r"[\d,]", "".join(odd))):
        remedy += " If all are names of grades, you can list them from the lowest in --classes."
    elif not args.classes and all(parsed[value] in range(20) for value in odd):
        remedy += f" If all are grades, pass --classes {','.join(map(str, sorted(numbers)))}"
    return f"{source}: a label must be {expected}. These are not: {listing}.\n{remedy}"
