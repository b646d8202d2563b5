"""Checks of labels, splits and scores, and of leaks between the splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import normalize
from warnings import warn

import numpy as np

from .. import data
from . import videos

examples = data.examples

FEW_PATIENTS = 10


def drop_unreadable(
    frames: list[data.Frame], unreadable: dict[str, str], skip: bool
) -> list[data.Frame]:
    if len(unreadable) == len(frames):
        raise ValueError(
            f"{_listing(unreadable)}\nNo file can be read. If a table's files are in another "
            "folder, or have moved, pass that folder as --images."
        )
    report_unreadable(unreadable, skip)
    return [frame for frame in frames if frame.path not in unreadable]


def report_unreadable(unreadable: dict[str, str], skip: bool) -> None:
    if unreadable and not skip:
        raise ValueError(f"{_listing(unreadable)}\nFix these files, or pass --skip-unreadable.")
    if unreadable:
        warn(f"skipped {_listing(unreadable)}")


def _listing(unreadable: dict[str, str]) -> str:
    lines = [f"\n  {path}: {reason}" for path, reason in unreadable.items()]
    more = f"\n  and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"{len(lines)} unreadable file(s):{''.join(lines[:5])}{more}"


def check_labels(frames: Sequence[data.Frame], classes: Sequence[data.Label], owner: str) -> None:
    if stray := [frame for frame in frames if frame.label not in classes]:
        raise ValueError(
            f"{stray[0].path} has grade {stray[0].label}, but {owner} has only "
            f"{examples(classes, 12)}. Leave out the {len(stray)} frame(s) with such grades, or "
            "train a model that has those grades."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades != sorted(grades):
        warn(f"{owner} has {grades} out of numerical order, and QWK and MAE follow that order")
    present = {frame.label for frame in frames}
    if absent := [label for label in classes if label not in present]:
        warn(
            f"the data has no frames of class {examples(absent, 9)}. It scores zero in the metrics "
            "that average over classes, such as macro F1, which lowers them"
        )


def check_splits(frames: Sequence[data.Frame], classes: Sequence[data.Label]) -> None:
    if list(classes) == data.QUALITY_CLASSES and {frame.label for frame in frames} == {"clean"}:
        raise ValueError(
            "--data has only one grade (clean). Mark some frames noisy, or skip the quality stage "
            "and use --protocol std-a."
        )
    data.require_splits(frames, remedy=" Or pass --split-by image.")
    for split in data.SPLITS:
        labels = {frame.label for frame in frames if frame.split == split}
        if absent := [label for label in classes if label not in labels]:
            warn(f"the {split} split has no frames of class {examples(absent, 9)}")
    if 0 < len(unknown := [frame.path for frame in frames if not frame.patient]) < len(frames):
        warn(
            f"{len(unknown)} of {len(frames)} frames have no patient, so a patient could be "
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
            f"validation has only {count} {data.patients(val)[0].split()[0]}(s), too few "
            f"to choose an epoch or to calibrate. With fewer than {FEW_PATIENTS}, both "
            "depend largely on chance. Add patients if you can."
        )
    grades = [label for label in classes if isinstance(label, int)]
    if grades and max(grades) - min(grades) >= len(grades):
        warn(
            f"the grades {grades} have gaps, but QWK and MAE count each as one step from the "
            "next. To count the missing grades too, list them all in --classes."
        )


def check_spread(scores: Sequence[float]) -> None:
    if set(scores) == {0, 1}:
        warn("the quality scores are only 0 and 1. Check that 1 means clean and 0 means noisy.")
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
    shares = {label: float(np.mean(got)) for label, got in clean.items() if len(got) >= 20}
    ranked = sorted(shares, key=shares.__getitem__)
    if ranked and shares[low := ranked[0]] < shares[high := ranked[-1]] / 2:
        warn(
            f"quality depends on severity: {shares[low]:.0%} of the frames of grade {low} are "
            f"clean, but {shares[high]:.0%} of those of grade {high}. So the clean phase trains on "
            f"few frames of grade {low}, and many such frames would not count towards a "
            "procedure's grade. Compare with a run that uses --protocol std-a. Add clean frames "
            "of every grade to the quality model's training data."
        )


def loose_id(patient: str) -> str:
    """An id without what typing or a spreadsheet changes: case, spaces, leading zeros and .0"""
    joined = "".join(normalize("NFKC", patient).casefold().split())
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[.,]0+$", "", joined))


def check_patients(frames: Sequence[data.Frame]) -> None:
    """Warn of ids that may be one, among patients and the procedures that stand in for them."""
    loose = (f.procedure for f in frames if not f.patient and not videos.is_video(f.procedure))
    for kind, ids in (("patient", (frame.patient for frame in frames)), ("procedure", loose)):
        spellings = defaultdict(list)
        for name in sorted(set(filter(None, ids))):
            spellings[loose_id(name)].append(repr(name))
        if alike := [" / ".join(names) for names in spellings.values() if len(names) > 1]:
            warn(
                f"{len(alike)} {kind} id(s) are spelt in several ways: {examples(alike)}. They "
                f"count as different {kind}s, and can land in two splits. If they are the same "
                f"{kind}, spell the id in one way."
            )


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


def report_leaks(frames: Sequence[data.Frame], digests: Sequence[int]) -> None:
    """Warn of patients, videos and pictures that occur in two splits or under two grades."""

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
    # Two patients may each have a procedure of the same name.
    loose = {frame.procedure for frame in frames if not frame.patient}
    if shared := straddling(
        (f.procedure if f.procedure in loose else None for f in frames), "split"
    ):
        warn(
            f"{len(shared)} procedure(s) are in two splits ({examples(shared)}), which makes "
            "the metrics optimistic. Put all frames of a procedure in one split."
        )
    clips = (videos.video_of(frame.path) for frame in frames)
    split_clips = straddling((clip and os.path.realpath(clip) for clip in clips), "split")
    if split_clips.keys() - shared.keys():  # a video that is a procedure was named just above
        warn(
            f"{len(split_clips)} video(s) are in two splits ({examples(split_clips)}), which makes "
            "the metrics optimistic. Put all frames of a video in one split."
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
        warn(
            f"{len(twice)} file name(s) occur under two grades. All these files are used: "
            f"{examples(twice, 8)}"
        )
    # Roboflow names its altered copies of a picture NAME.rf.HASH.jpg.
    if copies := straddling(
        (n.partition(".rf.")[0] if ".rf." in n else None for n in names), "split"
    ):
        warn(
            f"{len(copies)} picture(s) have augmented copies in two splits ({examples(copies)}). "
            r"To keep them together, pass --patient-pattern '^(.+)\.rf\.'"
        )
