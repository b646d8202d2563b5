"""From a model's rows to a split's metrics and a run's tables."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from . import baseline, data, metrics, run_tables, saving
from .grading import grader, procedures
from .reading import folds, raters, videos
from .run_tables import ProcedureRow, Row
from .settings import Settings


def grade(model: grader.Grader, frames: Sequence[data.Frame]) -> list[Row]:
    """The grader's rows, with what the data says about each frame."""
    return list(model.stream([frame.path for frame in frames], map(run_tables.known, frames)))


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
    if by_procedure is None:  # an unreadable frame still gives its procedure a label
        by_procedure = _procedures(rows, args)
    rows = [row for row in rows if "error" not in row]
    found = {"n": len(rows)} if args.procedure_labels else _of_frames(rows, listed, args)
    scored: dict[str, Any] = found | _of_procedures(by_procedure, args)
    if not args.procedure_labels:
        # `eval` gives a video's frames its label, so their metrics are not the ones to judge by.
        return scored | ({"labels": "procedures"} if all("seconds" in row for row in rows) else {})
    if "procedures" not in scored:
        raise ValueError(
            "no procedure has a usable frame. Check `procedure`, --quality and --trim."
        )
    return scored | _raters_of_procedures(by_procedure, listed, args)


def _indices(column: str, rows: Sequence[Mapping[str, Any]], args: Settings) -> list[int]:
    return [args.classes.index(row[column]) for row in rows]


def _of_frames(rows: list[Row], listed: Sequence[data.Frame], args: Settings) -> dict[str, Any]:
    frames = run_tables.frames_of(rows)
    for frame in frames:
        if args.classes == data.QUALITY_CLASSES:  # there, the score is the prediction itself
            frame.quality = None
        if videos.is_video(frame.path):  # a video shows one patient
            frame.patient = frame.patient or frame.procedure
    found = summarize(frames, run_tables.probabilities(rows, args.classes), args)
    if "low" in rows[0]:
        truth, low, high = (_indices(column, rows, args) for column in ("label", "low", "high"))
        found |= metrics.summarize_intervals(truth, low, high, args.classes)
    by_path = {frame.path: raters.grades_of(frame) for frame in listed}
    grades = [by_path.get(frame.path, {}) for frame in frames]
    answers = [row["prediction"] for row in rows]
    return found | _raters(grades, answers, data.patients(frames), args)


def _units(graded: list[ProcedureRow]) -> list[str]:
    """What a resample of procedures keeps whole."""
    return [row["patient"] or f"procedure {i}" for i, row in enumerate(graded)]


def _of_procedures(by_procedure: list[ProcedureRow], args: Settings) -> dict[str, Any]:
    if not (graded := [row for row in by_procedure if row["prediction"] is not None]):
        return {}
    truth, predicted = (_indices(column, graded, args) for column in ("label", "prediction"))
    scores = metrics.summarize_grades(truth, predicted, args.classes, _units(graded))
    scores["ungraded"] = len(by_procedure) - len(graded)
    scores["resampled"] = "patients" if any(row["patient"] for row in graded) else "procedures"
    return {"procedures": baseline.add_to(scores, truth, predicted, _units(graded))}


def _raters(grades: Any, answers: Any, units: Any, args: Settings) -> dict[str, Any]:
    agreement = raters.agreement(grades, answers, units, args.classes)
    return {"raters": agreement} if agreement else {}


def _raters_of_procedures(
    by_procedure: list[ProcedureRow], listed: Sequence[data.Frame], args: Settings
) -> dict[str, Any]:
    """A rater's grade for a procedure is the highest that they gave to any of its rows."""
    given: dict[Any, raters.Grades] = defaultdict(dict)
    for frame in videos.as_procedures(listed):
        own = given[frame.procedure, frame.patient]
        for rater, grade in raters.grades_of(frame).items():
            own[rater] = raters.rising([grade, own.get(rater, grade)], args.classes)[-1]
    graded = [row for row in by_procedure if row["prediction"] is not None]
    grades = [given[row["procedure"], row["patient"]] for row in graded]
    return _raters(grades, [row["prediction"] for row in graded], _units(graded), args)


def _procedures(rows: list[Row], args: Settings) -> list[ProcedureRow]:
    is_quality = args.classes == data.QUALITY_CLASSES
    return [] if is_quality else procedures.procedures(rows, args.classes, args.share)


def origin(model: grader.Grader) -> dict[str, Any]:
    """The phase and the epoch that a model's weights come from."""
    return {key: model.about.get(key) for key in ("phase", "epoch")}


def save_tables(rows: list[Row], args: Settings, held_out: bool = False) -> list[ProcedureRow]:
    """Write the tables of the frames and of their procedures. Returns the rows of the second."""
    names = ("held-out", "held-out-procedures") if held_out else ("predictions", "procedures")
    if by_procedure := _procedures(rows, args):
        saving.save(f"{names[1]}.csv", run_tables.format_table(by_procedure), args)
        if loose := [row["path"] for row in rows if not row.get("procedure")]:
            warnings.warn(f"{len(loose)} frame(s) belong to no procedure: {data.examples(loose)}")
    if args.procedure_labels:  # no frame's own grade is known
        rows = [row | {"label": ""} for row in rows]
    elif args.stage != "predict":
        rows = [row for row in rows if "error" not in row]
    saving.save(f"{names[0]}.csv", run_tables.format_rows(rows, args.classes), args)
    return by_procedure


def save_raters(listed: Sequence[data.Frame], args: Settings) -> None:
    """If some frame has several grades, keep them all. The other tables have only their median."""
    given = {frame.path: raters.grades_of(frame) for frame in listed}
    if any(len(grades) > 1 for grades in given.values()):
        rows = [
            {"path": path, "rater": rater, "grade": grade}
            for path, grades in given.items()
            for rater, grade in grades.items()
        ]
        saving.save("grades-by-rater.csv", run_tables.format_table(rows), args)
