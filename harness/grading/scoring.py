"""From a model's rows to a split's metrics and a run's tables."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import InputError, data, metrics
from ..reading import raters, splits, videos
from ..runs import run_tables
from ..runs.records import ProcedureRow, Row, Scores
from ..runs.run import Run
from . import baseline, calibration, grader, procedures


def grade(model: grader.Grader, frames: Sequence[data.Frame]) -> list[Row]:
    """The grader's rows, with what the data says about each frame."""
    return list(model.stream([frame.path for frame in frames], map(run_tables.known, frames)))


def scores(rows: list[Row], listed: Sequence[data.Frame], run: Run) -> Scores:
    """All metrics of one split, for metrics.json. The `listed` frames give any raters' grades."""
    by_procedure = per_procedure(rows, run)  # an unreadable frame still gives its procedure a label
    graded, of_procedures = run_tables.graded(rows), _of_procedures(by_procedure, run)
    if not (of_procedures if run.args.procedure_labels else graded):
        raise InputError(
            "nothing in a split can be graded, since its frames are all blank, noisy or "
            "unreadable. Check the files, --quality and --trim."
        )
    if run.args.procedure_labels:  # no frame's own grade is known
        of_raters = _raters_of_procedures(by_procedure, listed, run)
        return Scores(n=len(graded)) | of_procedures | of_raters
    blank = sum("error" not in row for row in rows) - len(graded)
    found = _of_frames(graded, listed, run)
    if blank:
        found["ungraded"] = blank
    return found | of_procedures


def _indices(column: str, rows: Sequence[Mapping[str, Any]], run: Run) -> list[int]:
    return [run.classes.index(row[column]) for row in rows]


def _of_frames(rows: list[Row], listed: Sequence[data.Frame], run: Run) -> Scores:
    frames = run_tables.frames_of(rows)
    for frame in frames:
        if run.is_quality:  # there, the score is the prediction itself
            frame.quality = None
    clean = [frame.quality >= run.args.tau for frame in frames if frame.quality is not None]
    sides = clean if len(clean) == len(frames) else None
    truth, groups = _indices("label", rows, run), splits.units(frames)
    probs = run_tables.probabilities(rows, run.classes)
    found: Any = metrics.summarize(truth, probs, run.classes, groups, sides, run.args.decide)
    unit = "procedures" if any(frame.procedure for frame in frames) else "frames"
    found["resampled"] = "patients" if any(frame.patient for frame in frames) else unit
    found = baseline.add_to(found, truth, _indices("prediction", rows, run), run.classes, groups)
    if "low" in rows[0]:
        low, high = (_indices(column, rows, run) for column in ("low", "high"))
        found |= calibration.summarize_intervals(truth, low, high, run.classes)
    by_path = {frame.path: raters.grades_of(frame) for frame in listed}
    grades = [by_path.get(frame.path, {}) for frame in frames]
    answers = [row["prediction"] for row in rows]
    return found | baseline.of_raters(grades, answers, groups, run.classes)


def _of_grades(y_true: Any, y_pred: Any, classes: Sequence[Any], groups: Any) -> Scores:
    """Those of the metrics that need no probabilities."""
    figures: Any = metrics.summarize(y_true, np.eye(len(classes))[y_pred], classes, groups)
    for name in ("top2", "auroc", "ece", "brier"):
        del figures[name]
    for name in list(figures["intervals"]):
        if name.startswith(("auroc", "brier")):
            del figures["intervals"][name]
    return figures


def _units(graded: list[ProcedureRow]) -> list[str]:
    """What a resample of procedures keeps whole."""
    return [row["patient"] or f"procedure {i}" for i, row in enumerate(graded)]


def _judged(by_procedure: list[ProcedureRow]) -> list[ProcedureRow]:
    return [row for row in by_procedure if None not in (row["label"], row["prediction"])]


def _of_procedures(by_procedure: list[ProcedureRow], run: Run) -> Scores:
    if not (graded := _judged(by_procedure)):
        return {}
    truth, predicted = (_indices(column, graded, run) for column in ("label", "prediction"))
    found = _of_grades(truth, predicted, run.classes, _units(graded))
    found["ungraded"] = len(by_procedure) - len(graded)
    found["resampled"] = "patients" if any(row["patient"] for row in graded) else "procedures"
    return {"procedures": baseline.add_to(found, truth, predicted, run.classes, _units(graded))}


def _raters_of_procedures(
    by_procedure: list[ProcedureRow], listed: Sequence[data.Frame], run: Run
) -> Scores:
    """A rater's grade for a procedure is the highest that they gave to any of its rows."""
    given: dict[Any, raters.Grades] = defaultdict(dict)
    for frame in videos.as_procedures(listed):
        highest = given[frame.procedure, frame.patient]
        for rater, grade in raters.grades_of(frame).items():
            highest[rater] = raters.rising([grade, highest.get(rater, grade)], run.classes)[-1]
    graded = _judged(by_procedure)
    grades = [given[row["procedure"], row["patient"]] for row in graded]
    answers = [row["prediction"] for row in graded]
    return baseline.of_raters(grades, answers, _units(graded), run.classes)


def per_procedure(rows: list[Row], run: Run) -> list[ProcedureRow]:
    if run.is_quality:
        return []
    found = procedures.procedures(rows, run.classes, run.args.share)
    if not run.args.procedure_labels:
        return found
    # A label counts only if the model saw a frame of the video that earned it.
    seen = {(r["procedure"], r.get("patient"), r["label"]) for r in rows if procedures.is_usable(r)}
    for row in found:
        if row["usable"] and (row["procedure"], row["patient"], row["label"]) not in seen:
            row["label"] = None
    return found


def origin(model: grader.Grader) -> dict[str, Any]:
    """The phase and the epoch that a model's weights come from."""
    return {key: model.about.get(key) for key in ("phase", "epoch")}


def save_tables(rows: list[Row], run: Run, held_out: bool = False) -> list[ProcedureRow]:
    """Write the tables of the frames and of their procedures. Returns the rows of the second."""
    names = ("held-out", "held-out-procedures") if held_out else ("predictions", "procedures")
    if by_procedure := per_procedure(rows, run):
        run.save(f"{names[1]}.csv", run_tables.format_table(by_procedure))
        if loose := [row["path"] for row in rows if not row.get("procedure")]:
            warnings.warn(f"{len(loose)} frame(s) belong to no procedure: {data.examples(loose)}")
    if run.args.procedure_labels:  # no frame's own grade is known
        rows = [row | {"label": ""} for row in rows]
    elif run.args.stage != "predict":
        rows = [row for row in rows if "error" not in row]
    run.save(f"{names[0]}.csv", run_tables.format_rows(rows, run.classes))
    return by_procedure


def save_raters(listed: Sequence[data.Frame], run: Run) -> None:
    """If some frame has several grades, keep them all. The other tables have only their median."""
    given = {frame.path: raters.grades_of(frame) for frame in listed}
    if any(len(grades) > 1 for grades in given.values()):
        rows = [
            {"path": path, "rater": rater, "grade": grade}
            for path, grades in given.items()
            for rater, grade in grades.items()
        ]
        run.save("grades-by-rater.csv", run_tables.format_table(rows))
