"""The stages that apply a trained model: `eval`, `predict` and `export`."""

import importlib.util
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import InputError, data, files, models, terminal
from ..grading import export, grader, lineage, procedures, scoring, unfamiliar
from ..reading import cache, checks, folders, playback, procedure_labels, tables, videos
from ..runs import run_folder, run_tables, same_run, saving
from ..runs.records import ProcedureRow, Results, Row
from ..runs.run import Run
from ..settings import Settings
from . import inputs, saved_grades, summary


def apply(run: Run) -> None:
    args = run.args
    with ExitStack() as held:
        run = replace(run, folder=saving.lock_run(held, run))  # first, so no work is done in vain
        model = _load(args)
        if args.stage == "export":
            return _export(model, run)
        frames = _find_frames(model, args)
        if args.stage == "eval" and procedure_labels.are_given(frames, args):
            frames, run = videos.as_procedures(frames), run.with_flags(procedure_labels=True)
        inputs.look_at_sample(frames, args)
        print(f"Grading on {args.device} in {args.precision}.")
        if not model.judge:
            inputs.add_quality(frames, args)
        (_predict if args.stage == "predict" else _score)(model, frames, run)


def _load(args: Settings) -> grader.Grader:
    assert args.checkpoint
    judge = None if tables.is_table(args.quality) else args.quality
    names = {"decide", "coverage", "tau", "fps", "precision"}.intersection(args.given)
    given = {name: getattr(args, name) for name in names}
    if not args.refuses_screens and args.stage != "export":  # an export records how it was trained
        given["trim"] = args.trim
    model = grader.Grader(args.checkpoint, judge, args.device, **given)
    inputs.warn_of_demo(args.checkpoint, model.about["demo"])
    if model.judge:
        print(f"Quality scores: {judge}")
        inputs.warn_of_demo(judge, model.judge.about["demo"] and not model.about["demo"])
    return model


def _find_frames(model: grader.Grader, args: Settings) -> list[data.Frame]:
    reading = tables.Reading(args)
    frames = folders.find_frames(reading, with_videos=True)
    stills = [frame for frame in frames if not videos.is_video(frame.path)]
    mixed = args.data.is_dir() and 0 < len(stills) < len(frames)
    if mixed and (args.stage == "eval" or not importlib.util.find_spec("av")):
        remedy = "Score them apart" if args.stage == "eval" else "They need the video extra"
        warnings.warn(
            f"{len(frames) - len(stills)} video(s) among the frames are left out. {remedy}."
        )
        frames = stills
    elif len(stills) < len(frames) or any(videos.timed(frame.path) for frame in frames):
        playback.library()  # its absence must not be found only after an older run is removed

    labels = {frame.label for frame in frames} - {None}
    if args.stage == "eval":
        test = [frame for frame in frames if frame.split == "test"]
        if not test:
            print("The data names no test split, so all of it is the test.")
        frames = test or frames
        checks.check_labels(frames, model.classes, "the model", reading)
        inputs.refuse_missing(frames, args)
    elif not labels <= set(model.classes):
        warnings.warn(
            f"the data's labels are not all among {model.classes}, so no label is copied to the "
            "predictions"
        )
        frames = [replace(frame, label=None) for frame in frames]
    elif labels and args.data.is_dir():
        print(f"The folders give `label` the grades {data.examples(sorted(map(str, labels)), 9)}.")
    return frames


def _check_rows(model: grader.Grader, rows: list[Row]) -> None:
    """Warn of what grading has shown."""
    if model.judge:
        checks.check_spread([row["quality"] for row in rows if "error" not in row])
    unfamiliar.warn_if_many(rows)


def _refuse_unreadable(rows: list[Row], args: Settings) -> None:
    checks.drop_unreadable(run_tables.frames_of(rows), grader.errors(rows), args.skip_unreadable)


def _score(model: grader.Grader, frames: list[data.Frame], run: Run) -> None:
    past = lineage.Past(Path(model.name), model.about, run.args)
    frames = _with_patients(frames, past)
    # Files and videos are recognised at once, and copies in another format once they are decoded.
    frames = frames if run.args.allow_overlap else past.new_among(frames, {})
    past.require_comparable(frames)
    rows = scoring.grade(model, frames)
    frames = past.new_among(frames, {row["path"]: row["facts"] for row in rows if "facts" in row})
    new = {frame.path for frame in frames}
    rows = [row for row in rows if row["path"] in new]
    _check_rows(model, rows)
    _refuse_unreadable(rows, run.args)
    test = scoring.scores(rows, frames, run)
    skipped = list(grader.errors(rows))
    saving.start(saving.full_config(run, skipped=skipped), run)
    scoring.save_raters(frames, run)
    scoring.save_tables(rows, run)
    print(f"Grades follow --decide {run.args.decide}.")
    _print_unfamiliar(rows)
    summary.finish(Results(skipped=skipped, selected=scoring.origin(model), test=test), run)


def _with_patients(frames: list[data.Frame], past: lineage.Past) -> list[data.Frame]:
    """If the data names no patients, the model's own --patient-pattern may find them all."""
    patterns = [cohort.pattern for cohort in past.cohorts if cohort.pattern]
    for pattern in () if any(frame.patient for frame in frames) else patterns:
        found = [folders.patient_by(pattern, frame.path, past.args) for frame in frames]
        if all(found):
            print(f"Patients are found by the model's --patient-pattern {terminal.quoted(pattern)}")
            names = map(partial(tables.Reading(past.args).spelt, "patient"), filter(None, found))
            return [replace(f, patient=name) for f, name in zip(frames, names, strict=True)]
    return frames


def _predict(model: grader.Grader, frames: list[data.Frame], run: Run) -> None:
    if run_folder.read_config(run.folder) and not run.args.resume:
        _check_before_replacing(model, frames, run.args)
    saving.start(config := saving.full_config(run), run)
    paths = [frame.path for frame in frames]
    # The first changes with the files' sizes and times, and the second with a sample of contents.
    marks = {"files": cache.cache_path(paths, "").name[:24], "sample": cache.sample_digest(paths)}
    if run_folder.is_finished(run.folder):  # which takes --resume
        return _check_finished(model, frames, marks, run)
    scored = bool(model.judge) or run.is_quality
    rows = saved_grades.grade(frames, partial(scoring.grade, model), scored, run)
    split_of = {frame.path: frame.split for frame in frames}  # so that a review page keeps it
    rows = [row | {"split": split_of[row["path"]]} for row in rows]
    _check_rows(model, rows)
    by_procedure = scoring.save_tables(rows, run)
    config |= run.config(skipped=list(grader.errors(rows))) | marks
    run.save("config.json", files.to_json(config, indent=2))
    (run.folder / saved_grades.NAME).unlink()
    _print_prediction(rows, by_procedure, run)
    _refuse_unreadable(rows, run.args)  # only now, so that the others are saved


def _check_before_replacing(model: grader.Grader, frames: list[data.Frame], args: Settings) -> None:
    """--overwrite removes the old tables, so first see that there is something to put there."""
    inputs.refuse_missing(frames, args)
    errors = {}
    for row in model.stream(frame.path for frame in frames):
        if "error" not in row:
            return
        errors[row["path"]] = row["error"]
    checks.drop_unreadable(frames, errors, skip=False)


def _check_finished(
    model: grader.Grader, frames: list[data.Frame], marks: dict[str, Any], run: Run
) -> None:
    """Say that a prediction is finished only if this command would give the same tables."""
    config = run_folder.read_config(run.folder)
    rows = run_tables.read_rows(run.folder / "predictions.csv", run.classes)
    now = same_run.Description(frames=videos.as_procedures(frames))
    from_model = ["quality"] if model.judge or run.is_quality else []
    changes = same_run.differences(same_run.of_rows(rows), now, "split", *from_model)
    if not changes and any(config.get(key, value) != value for key, value in marks.items()):
        changes = ["some of the files have changed since they were graded"]
    if config["precision"] not in (None, run.args.precision):
        changes.append(f"precision was {config['precision']}, and is now {run.args.precision}")
    run_folder.refuse_changes(run.folder, changes)
    print(f"{run.folder} is already finished.")
    _refuse_unreadable(rows, run.args)


def _print_prediction(rows: list[Row], by_procedure: list[ProcedureRow], run: Run) -> None:
    _print_counts(rows, "frame", run)
    _print_unfamiliar(rows)
    print(f"Wrote {run.folder / 'predictions.csv'}")
    if by_procedure:
        _print_counts(by_procedure, "procedure", run)
        print(f"Wrote {run.folder / 'procedures.csv'}")
        if sparse := procedures.too_sparse(rows):
            print(sparse)
        if not run.args.quality and all(row.get("quality") is None for row in rows):
            print("With no --quality model, soiled frames count towards a procedure's grade.")
    elif len(rows) > 1 and not run.is_quality:
        print("To get a grade for each procedure, pass a table with `path` and `procedure`.")
    print(f"To write its report: {terminal.command('report', run.folder)}")


def _print_unfamiliar(rows: list[Row]) -> None:
    if share := unfamiliar.summary(rows):
        print(f"{share}, which means unlike the training frames.")
    elif not any("distance" in row for row in rows):
        print(unfamiliar.UNCHECKED)


def _print_counts(rows: Sequence[Mapping[str, Any]], unit: str, run: Run) -> None:
    counts = Counter(row.get("prediction") for row in rows)
    for label in filter(counts.get, run.classes):
        print(f"{counts[label]:7} {unit}(s) predicted as {label}")
    for reason, count in Counter(row["review"] for row in rows if row.get("review")).items():
        print(f"{count:7} {unit}(s) to review: {reason}")


def _export(model: grader.Grader, run: Run) -> None:
    if model.about["trim"] and not run.args.no_trim:
        raise InputError(
            f"{model.name} was trained with --trim, and an ONNX file cannot trim. If you will cut "
            "each frame to the endoscope's picture yourself, say so with --no-trim."
        )
    exported = export.to_onnx(model)
    saving.start(saving.full_config(run), run)
    with models.atomic(run.folder / "model.onnx") as file:
        file.write(exported)
    print(f"Wrote {run.folder / 'model.onnx'}")
    print("It takes `frames`, uint8 RGB (N, H, W, 3), and gives `probabilities` (N, K).")
