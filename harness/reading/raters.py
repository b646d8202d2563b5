"""Several grades for a frame: joining them, and the label that they give."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize
from warnings import warn

from .. import InputError, data
from . import labels, splits, videos

Grades = dict[str, data.Label]  # by rater
_SEGMENTS = r"(?i)re[ck]t(um|al|o)|sigm(a\b|oid)|scend(ing|ens)|transvers|"
_SEGMENTS += r"c(a?e|oe)cum|colon\b|ileum|segment"


@dataclass(slots=True)
class Rated(data.Frame):
    grades: Grades = field(default_factory=dict)


def grades_of(frame: data.Frame) -> Grades:
    return frame.grades if isinstance(frame, Rated) else {}


def rated(frame: data.Frame, grades: Grades) -> Rated:
    values = {name: getattr(frame, name) for name in data.Frame.__slots__}
    return Rated(**values, grades=grades)


def merge_rows(table: Path, rows: Iterable[tuple[int, data.Frame]]) -> list[data.Frame]:
    """One frame for each path, from a table's line numbers and the frame on each."""
    frames: dict[tuple[str, float], Rated] = {}
    said: dict[Any, tuple[int, Any]] = {}  # the first line to state something, and its value
    spelling: dict[str, str] = {}
    for line, row in rows:
        row = rated(row, {spelling.setdefault(_loose(k), k): v for k, v in grades_of(row).items()})
        key = videos.file_and_time(row.path)
        frame = frames.setdefault(key, rated(row, {}))
        columns = {n: getattr(row, n) for n in ("split", "patient", "procedure", "quality")}
        columns = {name: value for name, value in columns.items() if value is not None}
        stated = {f"grade by {rater}": grade for rater, grade in grades_of(row).items()}
        for what, value in (stated | columns).items():
            first, earlier = said.setdefault((key, what), (line, value))
            if earlier != value:
                raise InputError(
                    f"{table}, line {line}: conflicts with line {first} about the {what} of "
                    f"{row.path} ({value} against {earlier}). Keep one."
                )
        frame.grades |= grades_of(row)
        for name, value in columns.items():
            setattr(frame, name, value)
    return list(frames.values())


def _loose(rater: str) -> str:
    """A name without its case and spaces. A file that stands for a rater keeps its own."""
    return rater if os.path.isabs(rater) else "".join(normalize("NFKC", rater).casefold().split())


def _rename_raters(table: list[data.Frame], earlier: Sequence[data.Frame]) -> None:
    """Give a later table's raters the spelling that they had in the earlier ones."""
    known = {_loose(name): name for frame in earlier for name in grades_of(frame)}
    for name in dict.fromkeys(name for frame in table for name in grades_of(frame)):
        if known.get(_loose(name), name) != name:
            print(
                f"The rater {name!r} is taken to be {known[_loose(name)]!r} of an earlier file. "
                "If they are two people, rename one."
            )
    for frame in table:
        if isinstance(frame, Rated):
            frame.grades = {known.get(_loose(k), k): grade for k, grade in frame.grades.items()}


def join(own: list[data.Frame], source: Path, others: list[list[data.Frame]]) -> list[data.Frame]:
    """Add the grades of other tables, in their order, to the frames of `source`."""

    def with_grades(frame: data.Frame) -> Rated:
        single = {} if frame.label is None else {str(source.resolve()): frame.label}
        return rated(frame, grades_of(frame) or single)

    frames = list(map(with_grades, own))
    by_path = {videos.real_frame(frame.path): frame for frame in frames}
    for number, table in enumerate(others):
        _rename_raters(table, list(chain(own, *others[:number])))
    replaced = 0
    for theirs in (frame for table in others for frame in table):
        if (key := videos.real_frame(theirs.path)) not in by_path:
            frames.append(by_path.setdefault(key, rated(theirs, {})))
        ours = by_path[key]
        replaced += len(ours.grades.keys() & grades_of(theirs).keys())
        ours.grades = ours.grades | grades_of(theirs)
        ours.patient, ours.split = ours.patient or theirs.patient, ours.split or theirs.split
    _follow_splits(frames[len(own) :], frames[: len(own)])
    print(f"--data lists {len(own)} frame(s), and --grades lists {len(frames) - len(own)} more.")
    if replaced:
        warn(f"{replaced} grade(s) replace those that the same rater gave in an earlier file")
    return sorted(frames, key=lambda frame: videos.file_and_time(frame.path))


def _follow_splits(added: Sequence[data.Frame], own: Sequence[data.Frame]) -> None:
    """A new frame of a known video takes its patient, and one with no split takes its patient's."""
    in_video = {videos.real_frame(frame.path)[0]: frame for frame in own}
    for frame in added:
        if known := in_video.get(videos.real_frame(frame.path)[0]):
            frame.patient, frame.procedure = known.patient or frame.patient, known.procedure
    pairs = list(zip(splits.patients([*own, *added]), [*own, *added], strict=True))
    named = {unit: frame.split for unit, frame in reversed(pairs) if frame.split}  # the first wins
    for unit, frame in pairs:
        frame.split = frame.split or named.get(unit)


def rising(grades: Iterable[Any], classes: labels.Classes) -> list[Any]:
    """From the mildest to the worst. Noisy is worse than clean."""
    if classes and isinstance(classes[0], str):
        return sorted(grades, key=classes.index, reverse=list(classes) == data.QUALITY_CLASSES)
    return sorted(grades)


def median(grades: Iterable[Any], classes: labels.Classes) -> Any:
    """The worse of the middle two, if their number is even."""
    ordered = rising(grades, classes)
    return ordered[len(ordered) // 2] if ordered else None


def with_labels(
    frames: list[data.Frame],
    classes: labels.Classes,
    labelled: bool,
    combine: str | None,
) -> list[data.Frame]:
    """Give rated frames their labels. If `labelled`, leave out those that nobody graded."""
    if not any(isinstance(frame, Rated) for frame in frames):
        return frames
    names = dict.fromkeys(os.path.basename(name) for f in frames for name in grades_of(f))
    segments = [name for name in names if re.search(_SEGMENTS, name)]
    if len(segments) > 1 and not combine:
        raise InputError(
            f"{data.examples(map(repr, segments))} look like bowel segments, and not like readers. "
            "The Mayo score is that of the worst segment, so pass --combine highest. If they are "
            "readers, pass --combine median."
        )
    ties = 0
    for frame in frames:
        ordered = rising(grades_of(frame).values(), classes)
        frame.label = median(ordered[-1:] if combine == "highest" else ordered, classes)
        ties += bool(ordered) and ordered[(len(ordered) - 1) // 2] != frame.label
    if not labelled:
        return frames

    counts = Counter(len(grades_of(frame)) for frame in frames)
    if counts[0] == len(frames):
        raise InputError("--data has no grade for any frame. Grade some, or check --columns.")
    listing = ", ".join(
        f"{counts[n]} frame(s) were graded by {n} reader(s)" for n in sorted(counts) if n
    )
    worse = "counted as noisy" if classes == data.QUALITY_CLASSES else "raised to the higher grade"
    rule = f" A frame's label is the median of its grades. {ties} tie(s) were {worse}."
    if combine == "highest":
        print("Each label is the highest of its grades.")
        for frame in frames:
            grades_of(frame).clear()  # segments are not expected to agree
    else:
        print(f"{listing}.{rule if max(counts) > 1 else ''}")
    if ungraded := [frame.path for frame in frames if frame.label is None]:
        warn(f"{len(ungraded)} frame(s) that nobody graded are left out: {data.examples(ungraded)}")
    return [frame for frame in frames if frame.label is not None]
