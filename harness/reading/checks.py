"""Checks of labels, splits and scores, and of leaks between the splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from warnings import warn

import numpy as np

from .. import data

examples = data.examples

FEW_PATIENTS = 10


def drop_unreadable(
    frames: list[data.Frame], unreadable: dict[str, str], skip: bool
) -> list[data.Frame]:
    lines = [f"\n  {path}: {reason}" for path, reason in unreadable.items()]
    more = f"\n  and {len(lines) - 5} more" if len(lines) > 5 else ""
    problem = f"{len(lines)} unreadable file(s):{''.join(lines[:5])}{more}"
    if len(unreadable) == len(frames):
        raise ValueError(f"{problem}\nMend them. A table's paths start at its folder, or --images.")
    if unreadable and not skip:
        raise ValueError(f"{problem}\nReplace them, or pass --skip-unreadable.")
    if unreadable:
        warn(f"skipped {problem}")
    return [frame for frame in frames if frame.path not in unreadable]


def check_labels(frames: Sequence[data.Frame], classes: Sequence[data.Label], owner: str) -> None:
    if stray := [frame for frame in frames if frame.label not in classes]:
        raise ValueError(
            f"{stray[0].path} has grade {stray[0].label}, but {owner} has only "
            f"{examples(classes, 12)}. Leave out such frames ({len(stray)}), or train with them."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades != sorted(grades):
        warn(f"{owner} has {grades} out of numerical order, and QWK and MAE follow that order")
    present = {frame.label for frame in frames}
    if absent := [label for label in classes if label not in present]:
        warn(f"the data has no frames of class {examples(absent, 9)}: macro means count it too")


def check_splits(frames: Sequence[data.Frame], classes: Sequence[data.Label]) -> None:
    data.require_splits(frames, remedy=" Or pass --split-by image.")
    for split in data.SPLITS:
        labels = {frame.label for frame in frames if frame.split == split}
        if absent := [label for label in classes if label not in labels]:
            warn(f"the {split} split has no frames of class {examples(absent, 9)}")
    if 0 < len(unknown := [frame.path for frame in frames if not frame.patient]) < len(frames):
        warn(
            f"{len(unknown)} of {len(frames)} frames have no patient, so one can be "
            f"in two splits unnoticed: {examples(unknown)}. Give every frame its patient."
        )
    if odd := [frame.path for frame in frames if re.search("[\r\n\ud800-\udfff]", frame.path)]:
        warn(
            f"{len(odd)} path(s) hold a line break or bytes that are not UTF-8, as {odd[0]!a}. "
            "Rename them if you want to pass this run's tables as --data or --quality."
        )
    val = [frame for frame in frames if frame.split == "val"]
    if (count := len(set(data.patients(val)))) < FEW_PATIENTS:
        warn(
            f"validation has only {count} {'patient' if val[0].patient else 'frame'}(s), too few "
            f"to choose an epoch or to calibrate. Below {FEW_PATIENTS}, both are "
            "largely chance: add patients if you can."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades and max(grades) - min(grades) >= len(grades):
        warn(
            f"the grades {grades} have gaps, but QWK and MAE count each as one step from the "
            "next. To count the missing grades too, list them all in --classes."
        )


def check_spread(scores: Sequence[float]) -> None:
    if set(scores) == {0, 1}:
        warn("the quality scores are only 0 and 1. Check that 1 means clean, since it is read so.")
    if len(scores) > 1 and np.std(scores) < 0.01:
        warn(
            f"the quality scores are nearly constant ({min(scores):.3f} to {max(scores):.3f}), so "
            "they hardly tell frames apart. Train the quality model for longer, or on such frames."
        )


def format_counts(frames: Sequence[data.Frame], classes: Sequence[data.Label], tau: float) -> str:
    """Frames by split and grade, and the training frames on each side of `tau`."""
    groups = {split: [f.label for f in frames if f.split == split] for split in data.SPLITS}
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


def report_leaks(frames: Sequence[data.Frame], digests: Sequence[int]) -> None:
    """Warn of patients, pictures and names that occur on two sides."""

    def straddling(keys: Iterable[Any], field: str) -> dict[Any, list[data.Frame]]:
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
    if shared := straddling((None if f.patient else f.procedure for f in frames), "split"):
        warn(
            f"{len(shared)} procedure(s) are in two splits ({examples(shared)}). To keep them "
            "whole, give the patients, or pass --columns patient=procedure,procedure=procedure"
        )
    for field, where in (("split", "in two splits"), ("label", "under two grades")):
        if same := straddling(digests, field):
            pairs = [
                " = ".join({getattr(frame, field): frame.path for frame in group}.values())
                for group in same.values()
            ]
            warn(f"{len(same)} picture(s) have the same pixels {where}: {examples(pairs)}")
    names = [os.path.basename(frame.path) for frame in frames]
    # Names such as frame_1.png repeat harmlessly. One that holds its patient should not.
    if twice := straddling(
        (name if re.search(data.PATIENT, name) else None for name in names), "label"
    ):
        warn(f"{len(twice)} file name(s) occur under two grades, all kept: {examples(twice, 8)}")
    # Roboflow names its altered copies of a picture NAME.rf.HASH.jpg.
    if copies := straddling(
        (n.partition(".rf.")[0] if ".rf." in n else None for n in names), "split"
    ):
        warn(
            f"{len(copies)} picture(s) have augmented copies in two splits ({examples(copies)}). "
            r"To keep them together, pass --patient-pattern '^(.+)\.rf\.'"
        )
