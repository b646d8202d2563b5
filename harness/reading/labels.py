"""What the values in a label column mean: --recode, and the values that are no grades."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from unicodedata import normalize

from .. import data, terminal
from ..settings import Settings

Classes = Sequence[data.Label] | None


def _plain(value: str) -> str:
    return re.sub(r"[.,]0+$", "", " ".join(normalize("NFC", value).casefold().split()))


def meanings(value: str, args: Settings) -> list[str]:
    """What --recode says of a value, latest first. A code may serve as a grade and a quality."""
    return [new for old, new in reversed(args.recode or ()) if _plain(old) == _plain(value)]


def recoded(value: str, args: Settings, is_folder: bool = False) -> str:
    """A label as --recode explains it. An empty result means that no grade was given.

    Entries for a table's quality and split are passed over. A folder, though, can be a split.
    """
    of_quality = {"clean", "noisy"} - set(args.classes or ()) if args.stage != "quality" else set()
    found = (new for new in meanings(value, args) if new.lower() not in of_quality)
    return next((new for new in found if is_folder or not data.parse_split(new)), value)


def recode_flag(values: Iterable[Any], grades: Iterable[Any]) -> str:
    pairs = zip(values, grades, strict=False)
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
