"""Checks of labels, splits and scores, and of leaks between the splits."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from warnings import warn

import numpy as np

from .. import InputError, data, terminal
from ..runs import cohorts
from . import label_advice, splits, tables, videos

examples = data.examples

FEW_PATIENTS = 10


def drop_unreadable(
    frames: list[data.Frame], unreadable: dict[str, str], skip: bool
) -> list[data.Frame]:
    if len(unreadable) == len(frames):
        raise InputError(
            f"{videos.listing(unreadable)}\nNo file can be read. If a table's files are in another "
            "folder, or have moved, pass that folder as --images. It is put before a relative "
            "path. Also check the names' endings, such as .jpg and .png."
        )
    report_unreadable(unreadable, skip)
    return [frame for frame in frames if frame.path not in unreadable]


def report_unreadable(unreadable: dict[str, str], skip: bool) -> None:
    if unreadable and not skip:
        raise InputError(
            f"{videos.listing(unreadable)}\nFix these files, or pass --skip-unreadable."
        )
    if unreadable:
        warn(f"skipped {videos.listing(unreadable)}")


def check_labels(
    frames: Sequence[data.Frame], classes: Sequence[data.Label], owner: str, reading: tables.Reading
) -> None:
    if stray := [frame for frame in frames if frame.label not in classes]:
        values = data.grades(frames)
        # A scale that is shifted, such as 1-4 for 0-3, makes every label wrong.
        flag = label_advice.recode_flag(
            values, reading, classes if len(values) == len(classes) else ()
        )
        raise InputError(
            f"{stray[0].path} has grade {stray[0].label}, but {owner} has only "
            f"{examples(classes, 12)}. If the data numbers its grades in another way, say what "
            f"each means, as in: {flag}"
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades != sorted(grades):
        warn(f"{owner} has {grades} out of numerical order, and QWK and MAE follow that order")


def check_splits(frames: Sequence[data.Frame], classes: Sequence[data.Label]) -> None:
    if list(classes) == data.QUALITY_CLASSES and {frame.label for frame in frames} == {"clean"}:
        raise InputError(
            "--data has only one grade (clean). Mark some frames noisy, or skip the quality stage "
            "and use --protocol std-a."
        )
    data.require_splits(frames)
    for split in data.SPLITS:
        present = {frame.label for frame in frames if frame.split == split}
        if absent := [label for label in classes if label not in present]:
            warn(f"the {split} split has no frames of class {examples(absent, 9)}")
    if odd := [frame.path for frame in frames if re.search("[\r\n\ud800-\udfff]", frame.path)]:
        warn(
            f"{len(odd)} path(s) hold a line break or bytes that are not UTF-8, as {odd[0]!a}. "
            "Rename them if you want to pass this run's tables as --data or --quality."
        )
    val = [frame for frame in frames if frame.split == "val"]
    if (count := len(set(splits.patients(val)))) < FEW_PATIENTS:
        warn(
            f"validation has only {count} {splits.patients(val)[0].split()[0]}(s), too few "
            f"to choose an epoch or to calibrate. With fewer than {FEW_PATIENTS}, both "
            "depend largely on chance. Add patients if you can."
        )


def check_spread(scores: Sequence[float]) -> None:
    if len(scores) > 1 and np.std(scores) < 0.01:
        warn(
            f"the quality scores are nearly constant ({min(scores):.3f} to {max(scores):.3f}), so "
            "they hardly tell frames apart. Train the quality model for longer, or on such frames."
        )


def check_severity(frames: Sequence[data.Frame], tau: float) -> None:
    """Warn if the clean share of the training frames depends much on their grade."""
    clean = defaultdict(list)
    for frame in frames:
        if frame.split == "train" and frame.quality is not None:
            clean[frame.label].append(frame.quality >= tau)
    shares = {label: float(np.mean(got)) for label, got in clean.items()}

    def is_lopsided(low: Any, high: Any) -> bool:
        """Under half, and by 2.5 standard errors, so that a few frames raise no false alarm."""
        pooled, sizes = np.mean(clean[low] + clean[high]), (len(clean[low]), len(clean[high]))
        error = np.sqrt(pooled * (1 - pooled) * (1 / sizes[0] + 1 / sizes[1]))
        return shares[low] < min(shares[high] / 2, shares[high] - 2.5 * error)

    if pairs := [pair for pair in itertools.permutations(shares, 2) if is_lopsided(*pair)]:
        low, high = min(pairs, key=lambda pair: shares[pair[0]] - shares[pair[1]])
        warn(
            f"quality depends on severity: {shares[low]:.0%} of the frames of grade {low} are "
            f"clean, but {shares[high]:.0%} of those of grade {high}. So the clean phase trains on "
            f"few frames of grade {low}, and many such frames would not count towards a "
            "procedure's grade. Compare with a run that uses --protocol std-a. Add clean frames "
            "of every grade to the quality model's training data."
        )


def require_patients(frames: Sequence[data.Frame], reading: tables.Reading) -> None:
    """Refuse a split that could put one patient on both sides without anyone noticing."""
    args = reading.args
    if args.skip_unreadable:  # a missing file is in no split
        frames = [frame for frame in frames if videos.exists(frame.path)]
    loose = [frame.path for frame in videos.as_procedures(frames) if not frame.procedure]
    if args.split_by == "procedure" and loose:
        raise InputError(
            f"--split-by procedure needs a procedure for every frame, and {examples(loose)} have "
            "none. Add a `procedure` column, or name it with --columns procedure=HEADER."
        )
    if args.split_by != "patient" or args.demo:
        return
    if not (unknown := data.lack_patients(frames)):
        return _refuse_unused_ids([frame for frame in frames if not frame.patient], reading)
    problem = "no patients are known"
    remedy = r"If the paths hold them, pass a pattern such as --patient-pattern 'case(\d+)'."
    if any(frame.patient for frame in frames):
        missing = {frame.path for frame in unknown}
        first = next((at for path, at in reading.lines.items() if path in missing), min(missing))
        problem = f"{first}: {len(unknown)} of {len(frames)} frames have no patient"
        if reading.lines:
            remedy = "Give every frame its patient. A merged cell, NA or unknown counts as empty."
    elif columns := reading.possible_patients:
        remedy = (
            f"If an unused column holds them ({examples(map(repr, columns), 6)}), name it, as in "
            f"--columns {terminal.quoted(f'patient={columns[0]}')}.\n{remedy}"
        )
    raise InputError(
        f"{problem}, so one patient could be in both training and test, and the test metrics "
        f"would be too optimistic.\n{remedy}\nTo accept that risk, pass --split-by "
        f"{'image' if loose else 'procedure'}."
    )


def _refuse_unused_ids(frames: Sequence[data.Frame], reading: tables.Reading) -> None:
    """A named test split needs no patients, unless the table seems to have them on both sides."""
    for header, ids in reading.unused_ids.items():
        tested = {ids.get(frame.path) for frame in frames if frame.split == "test"}
        trained = {ids.get(frame.path) for frame in frames if frame.split != "test"}
        shared = {cohorts.loose_id(name) for name in tested if name}
        shared &= {cohorts.loose_id(name) for name in trained if name}
        if shared := {name for name in shared if not re.fullmatch(tables.MISSING, name)}:
            raise InputError(
                f"the unused column {header!r} has the same ids in the test split and in training: "
                f"{examples(sorted(shared))}.\nIf those are patients, add "
                f"--columns {terminal.quoted(f'patient={header}')}. If not, add --columns "
                "patient= with nothing after the =."
            )


def overlap(frames: Sequence[data.Frame]) -> str:
    """What the test split shares with the other frames, in words. Nothing, if it is apart."""
    ties = [
        (frame, marks.items()) for frame, marks in zip(frames, splits.ties(frames), strict=True)
    ]
    trained = {tie for frame, marks in ties if frame.split != "test" for tie in marks}
    shared: dict[str, dict[Any, str]] = defaultdict(dict)
    for frame, marks in ties:
        if frame.split == "test":
            for kind, value in marks & trained:
                shared[kind][value] = getattr(frame, kind, videos.file_and_time(frame.path)[0])
    if not shared:
        return ""
    kind = min(shared, key=lambda kind: (kind != "patient", kind))
    found = sorted(shared[kind].values())
    return f"{len(found)} {kind}(s) are in both the test split and training: {examples(found)}"


def format_counts(
    frames: Sequence[data.Frame], classes: Sequence[data.Label], tau: float, counted: str = "frames"
) -> str:
    """Frames by split and grade, and the training frames on each side of `tau`."""
    groups = {split: [f.label for f in frames if f.split == split] for split in data.SPLITS}
    groups["total"] = [f.label for f in frames]
    scored = [(f.label, f.quality) for f in frames if f.split == "train" and f.quality is not None]
    if scored:
        groups["train, clean"] = [label for label, score in scored if score >= tau]
        groups["train, noisy"] = [label for label, score in scored if score < tau]
    rows: list[list[Any]] = [[counted, *classes, "all"]]
    rows += [[name, *map(got.count, classes), len(got)] for name, got in groups.items()]
    width = max(7, *(len(str(label)) + 2 for label in classes))
    lines = [f"\n{row[0]:12}" + "".join(f"{n:>{width}}" for n in row[1:]) for row in rows]
    if known := sorted({frame.patient for frame in frames if frame.patient}):
        return "".join(lines) + f"\n{len(known)} patients, with ids {examples(known)}"
    unit = "procedure" if any(frame.procedure for frame in frames) else "frame"
    return "".join(lines) + f"\nNo patients are known, so each {unit} counts as one patient."


def report_doubles(frames: Sequence[data.Frame], pictures: Mapping[str, int]) -> None:
    """Warn of overlap that the flags have allowed, and of a picture or name with two grades."""
    if found := overlap(frames):
        warn(f"{found}. So the test metrics are optimistic.")
    trained = {frame.patient for frame in frames if frame.split == "train"} - {None}
    val = [frame for frame in frames if frame.split == "val"]
    if count := sum(frame.patient in trained for frame in val):
        warn(f"{count} of {len(val)} validation frames share a patient with training")

    by_picture, by_name = defaultdict(list), defaultdict(list)
    for frame in frames:
        by_picture[pictures.get(frame.path, frame.path)].append(frame)
        # Names such as frame_1.png repeat harmlessly. One that holds its patient should not.
        if re.search(data.PATIENT, name := os.path.basename(frame.path)):
            by_name[name].append(frame)
    if same := [
        group for group in by_picture.values() if len({f.split == "test" for f in group}) > 1
    ]:
        warn(f"{len(same)} test picture(s) are in training too, so the metrics are optimistic")
    if same := [group for group in by_picture.values() if len(data.grades(group)) > 1]:
        pairs = (
            " = ".join({frame.label: frame.path for frame in group}.values()) for group in same
        )
        warn(f"{len(same)} picture(s) have the same pixels under two grades: {examples(pairs)}")
    if twice := [name for name, group in by_name.items() if len(data.grades(group)) > 1]:
        warn(
            f"{len(twice)} file name(s) occur under two grades. All these files are used: "
            f"{examples(twice, 8)}"
        )
