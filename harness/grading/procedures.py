"""From the grades of a procedure's frames to one grade. docs/procedures.md gives the rule."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from .. import InputError
from ..reading import decoding, videos
from ..runs.records import ProcedureRow, Row
from . import calibration, unfamiliar

FEW_FRAMES = 10  # with fewer usable frames than this, a procedure needs review


def frame_name(row: Row) -> str:
    """A frame's path, and in a video its time, as in clip.mp4#t=12.5"""
    return row.get("path", "") + (f"#t={row['seconds']}" if "seconds" in row else "")


def is_usable(row: Row) -> bool:
    return not row.get("error") and row.get("review") not in ("blank", "quality")


def usable(facts: Sequence[decoding.Facts], known: Sequence[Row], tau: float) -> list[bool]:
    """`is_usable`, for frames that are not yet graded."""
    return [
        not fact.blank and (row["quality"] is None or row["quality"] >= tau)
        for fact, row in zip(facts, known, strict=True)
    ]


def procedure_grade(predicted: Sequence[int], share: float) -> int:
    """The highest grade that at least `share` of the frames reach."""
    worst_first = np.sort(predicted)[::-1]
    needed = math.ceil(round(min(share, 1) * len(worst_first), 9))
    return int(worst_first[max(needed, 1) - 1])


def worst(rows: Iterable[Row], classes: list[Any]) -> Row:
    return max(rows, key=lambda row: (classes.index(row["prediction"]), row["expected_grade"]))


def procedures(
    rows: Iterable[Row], classes: Sequence[Any], share: float = 0.1
) -> list[ProcedureRow]:
    """The rows of procedures.csv, from those of the frames."""
    if not 0 <= share <= 1:
        raise InputError(f"share must be from 0 to 1, not {share}")
    groups = defaultdict(list)
    for row in rows:
        if row.get("procedure"):  # two patients may each have a procedure called "baseline"
            groups[row["procedure"], row.get("patient")].append(row)
    return [
        ProcedureRow(procedure=name, patient=patient) | _procedure(frames, list(classes), share)
        for (name, patient), frames in groups.items()
    ]


def _procedure(rows: list[Row], classes: list[Any], share: float) -> ProcedureRow:
    graded = [row for row in rows if not row.get("error")]
    usable = [row for row in graded if is_usable(row)]
    labels = [row["label"] for row in rows if row.get("label") is not None]
    predicted = [classes.index(row["prediction"]) for row in usable]
    grade = worst_frame = None
    borderline = focal = False
    if usable:
        grade = classes[procedure_grade(predicted, share)]
        lenient, strict = (procedure_grade(predicted, s) for s in (share / 2, 2 * share))
        borderline = lenient != strict
        focal = bool(focal_stretches(rows, grade, classes))
        worst_frame = frame_name(worst(usable, classes))
    reasons = {
        "damaged": len(graded) < len(rows),
        "few frames": len(usable) < FEW_FRAMES,
        "mostly noisy": 10 * len(usable) < len(graded),
        "borderline": borderline,
        "focal": focal,
        "unfamiliar": 2 * len(unfamiliar.among(usable)) > len(usable),
    }
    columns: Any = {
        "label": max(labels, key=classes.index, default=None),
        "prediction": grade,
        "frames": sum(not (row.get("error") and videos.is_video(row.get("path"))) for row in rows),
        "usable": len(usable),
        **{
            f"share_{label}": predicted.count(i) / len(usable) if usable else None
            for i, label in enumerate(classes)
        },
        "worst_frame": worst_frame,
        "review": next(filter(reasons.get, reasons), ""),
        "reasons": "; ".join(filter(reasons.get, reasons)),
    }
    return columns


def focal_stretches(rows: list[Row], grade: Any, classes: list[Any]) -> list[list[Row]]:
    """The stretches of its videos that lie far above a procedure's grade."""

    def far_above(row: Row) -> bool:
        if not is_usable(row):
            return False
        low, high = classes.index(grade), classes.index(row["prediction"])
        return calibration.is_uncertain(low, high, classes)

    found = []
    timed = [row for row in rows if "seconds" in row]
    for (_, far), group in groupby(timed, lambda row: (row["path"], far_above(row))):
        if far and len(stretch := list(group)) >= 3:
            step = (stretch[-1]["seconds"] - stretch[0]["seconds"]) / (len(stretch) - 1)
            if len(stretch) * step >= 0.95 * 1.5:  # sampled times are off by a few percent
                found.append(stretch)
    return found


def too_sparse(rows: Iterable[Row]) -> str:
    """A sentence, if the frames lie too far apart for `focal` to find a lesion of 1.5 seconds."""
    timed = itertools.pairwise(row for row in rows if "seconds" in row)
    gaps = [b["seconds"] - a["seconds"] for a, b in timed if a["path"] == b["path"]]
    if not gaps or (gap := statistics.median(gaps)) < 0.55:
        return ""
    return (
        f"The graded frames lie {gap:.1f} s apart, so a lesion that shows for under "
        f"{3 * gap:.0f} s can go unflagged. Predict with --fps 2 or more to find those of 1.5 s."
    )
