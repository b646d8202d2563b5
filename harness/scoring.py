"""From a model's rows to a split's metrics and a run's tables."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from . import baseline, data, metrics, run_tables, saving
from .grading import grader, procedures
from .reading import folds, raters, videos
from .run_tables import ProcedureRow, Row
from .settings import Settings


def known(frame: data.Frame) -> Row:
    """What the data says about a frame."""
    return Row(
        label=frame.label, quality=frame.quality, patient=frame.patient, procedure=frame.procedure
    )


def grade(model: grader.Grader, frames: Sequence[data.Frame]) -> list[Row]:
    """The grader's rows, with what the data says about each frame."""
    return list(model.stream([frame.path for frame in frames], map(known, frames)))


def summarize(frames: list[data.Frame], probs: Any, args: Settings) -> dict[str, Any]:
    """The metrics of one split's probabilities."""
    clean = [frame.quality >= args.tau for frame in frames if frame.quality is not None]
    labels, groups = data.class_indices(frames, args.classes), data.patients(folds.linked(frames))
    sides = clean if len(clean) == len(frames) else None
    rule = args.decide or "argmax"
    figures = metrics.summarize(labels, probs, args.classes, groups, sides, rule)
    unit = "procedures" if any(frame.procedure for frame in frames) else "frames"
    figures["resampled"] = "patients" if any(frame.patient for frame in frames) else unit
    return baseline.add_to(figures, labels, metrics.decide(probs, rule), groups)


def figures(
    rows: list[Row],
    args: Settings,
    listed: Sequence[data.Frame] = (),
    by_procedure: list[ProcedureRow] | None = None,
) -> dict[str, Any]:
    """All metrics of one split, for metrics.json. The `listed` frames give any raters' grades.

    `by_procedure` is what `save_tables` returned for these rows, if it was called.
    """

    def indices(column: str, rows: Sequence[Mapping[str, Any]]) -> list[int]:
        return [args.classes.index(row[column]) for row in rows]

    if by_procedure is None:  # an unreadable frame still gives its procedure a label
        by_procedure = _procedures(rows, args)
    rows = [row for row in rows if "error" not in row]
    frames = run_tables.frames_of(rows)
    for frame in frames:
        if args.classes == data.QUALITY_CLASSES:  # there, the score is the prediction itself
            frame.quality = None
        if videos.is_video(frame.path):  # a video shows one patient
            frame.patient = frame.patient or frame.procedure
    found = summarize(frames, run_tables.probabilities(rows, args.classes), args)
    if "low" in rows[0]:
        truth, low, high = (indices(column, rows) for column in ("label", "low", "high"))
        found |= metrics.summarize_intervals(truth, low, high, args.classes)
    by_path = {frame.path: raters.grades_of(frame) for frame in listed}
    grades = [by_path.get(frame.path, {}) for frame in frames]
    answers = [row["prediction"] for row in rows]
    if agreement := raters.agreement(grades, answers, data.patients(frames), args.classes):
        found["raters"] = agreement

    if graded := [row for row in by_procedure if row["prediction"] is not None]:
        groups = [row["patient"] or f"procedure {i}" for i, row in enumerate(graded)]
        truth, predicted = indices("label", graded), indices("prediction", graded)
        scores = metrics.summarize_grades(truth, predicted, args.classes, groups)
        scores["ungraded"] = len(by_procedure) - len(graded)
        found["procedures"] = baseline.add_to(scores, truth, predicted, groups)
    return found


def _procedures(rows: list[Row], args: Settings) -> list[ProcedureRow]:
    is_quality = args.classes == data.QUALITY_CLASSES
    return [] if is_quality else procedures.procedures(rows, args.classes, args.share)


def origin(model: grader.Grader) -> dict[str, Any]:
    """The phase and the epoch that a model's weights come from."""
    return {key: model.about.get(key) for key in ("phase", "epoch")}


def save_tables(rows: list[Row], args: Settings) -> list[ProcedureRow]:
    """Write predictions.csv and procedures.csv. Returns the rows of the second."""
    listed = [row for row in rows if "error" not in row or args.stage == "predict"]
    if by_procedure := _procedures(rows, args):
        saving.save("procedures.csv", run_tables.format_table(by_procedure), args)
        if loose := [row["path"] for row in rows if not row.get("procedure")]:
            warnings.warn(f"{len(loose)} frame(s) belong to no procedure: {data.examples(loose)}")
    saving.save("predictions.csv", run_tables.format_rows(listed, args.classes), args)
    return by_procedure
