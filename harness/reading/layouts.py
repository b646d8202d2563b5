"""At which depth of a tree of folders the grades lie, and which names are splits."""

import re
from collections.abc import Collection, Sequence

from .. import data
from . import labels


def levels(folders: Sequence[str]) -> list[str]:
    return [name for name in folders if not data.parse_split(name)]


def split_within(name: str) -> str | None:
    """The one split that the words of a name like eyes_test.csv state. Training may include val."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = set(map(data.parse_split, words)) - {None}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def grade_depths(
    folders: Collection[Sequence[str]], classes: labels.Classes
) -> dict[int, list[str]]:
    """The depth at which the class folders lie, with their names. Two depths mean ambiguity.

    `folders` has the names on the way to each folder of images. Split folders do not count. Only
    one depth is read, since LIMUC holds every frame a second time further down, by patient.
    """
    depths = _depths([levels(parts) for parts in folders], classes)
    if len(depths) > 1:  # a stray folder beside the splits adds a level, so let the splits decide
        in_splits = [levels(parts) for parts in folders if data.split_of(parts)]
        return _depths(in_splits, classes) or depths
    return depths


def _depths(folders: list[list[str]], classes: labels.Classes) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for depth in range(max(map(len, folders), default=0)):
        here = {names[depth] for names in folders if len(names) > depth}
        if grades := sorted(name for name in here if data.parse_label(name, classes) is not None):
            found[depth] = grades
    # Prefer a depth with names like "Mayo 2" to bare numbers, and one with several grades to one.
    named = {depth: names for depth, names in found.items() if not all(map(str.isdigit, names))}
    candidates = named or found
    candidates = {d: names for d, names in candidates.items() if len(names) > 1} or candidates
    # The shallowest wins, unless bare numbers further down are small enough to be grades too.
    chosen = {
        depth: names
        for depth, names in candidates.items()
        if depth == min(candidates) or (not named and len(names) > 1 and max(map(int, names)) <= 10)
    }
    # Bare numbers further up could be the grades too.
    above = {depth: names for depth, names in found.items() if depth < min(chosen)}
    return {depth: names for depth, names in above.items() if _counts_from_zero(names)} | chosen


def _counts_from_zero(names: list[str]) -> bool:
    return 3 <= len(names) <= 5 and names == [str(number) for number in range(len(names))]
