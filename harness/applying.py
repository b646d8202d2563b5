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

from . import (
    data,
    final_scoring,
    inputs,
    lineage,
    run_tables,
    runs,
    same_run,
    saved_grades,
    saving,
    scoring,
    terminal,
)
from .grading import grader, unfamiliar
from .reading import cache, checks, playback, procedure_labels, videos
from .run_tables import ProcedureRow, Row
from .settings import Settings


def apply(args: Settings, notes: list[str]) -> Settings:
    """The stages that take a trained model. Returns the settings with what they found out."""
    with ExitStack() as held:
        out = saving.lock_run(held, args)  # first, so that no work is done in vain
        model = _load(args)
        about: dict[str, Any] = dict(model.about)
        keys = ["classes", "demo", "decide", "coverage", "tau", "trim", "image_size"]
        keys += ["backbone", "mean", "std"] if args.stage == "export" else []
        run = replace(args, out=out, **{name: about[name] for name in keys})
        noted = {"warnings": notes, **saving.weight_digests(run)}
        if args.stage == "export":
            return _export(model, noted, run)
        frames = _find_frames(model, args)
        print(f"Grading on {args.device} in {args.precision}.")
        if not model.judge:
            inputs.add_quality(frames, run, required=False)
        return (_predict if args.stage == "predict" else _score)(model, frames, noted, run)


def _load(args: Settings) -> grader.Grader:
    assert args.checkpoint
    judge = None if inputs.is_table(args.quality) else args.quality
    overrides = {name: getattr(args, name) for name in ("decide", "coverage", "tau", "fps")}
    overrides["precision"] = args.precision or "fp32"
    model = grader.Grader(args.checkpoint, judge, args.device, trim=args.trim or None, **overrides)
    if args.classes and args.classes != model.classes:
        raise ValueError(
            f"the checkpoint's classes are {model.classes}. Pass those as --classes, or leave that "
            "flag out."
        )
    inputs.warn_of_demo(args.checkpoint, model.about["demo"])
    if model.judge:
        print(f"Quality scores: {judge}")
        inputs.warn_of_demo(judge, model.judge.about["demo"] and not model.about["demo"])
    return model


def _find_frames(model: grader.Grader, args: Settings) -> list[data.Frame]:
    # Grades that are names must be known to be found. Numbers count as confirmed only by --classes.
    named = isinstance(model.classes[0], str)
    frames = inputs.find_frames(
        replace(args, classes=model.classes) if named else args, videos=True
    )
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
            warnings.warn("no test split is named, so all frames are scored")
        frames = test or frames
        checks.check_labels(frames, model.classes, "the model")
        inputs.missing_files(frames, args)
        if args.procedure_labels:
            procedure_labels.require_procedures(frames)
    elif not labels <= set(model.classes):
        warnings.warn(
            f"the data's labels are not all among {model.classes}, so no label is copied to the "
            "predictions"
        )
        frames = [replace(frame, label=None) for frame in frames]
    elif labels and args.data.is_dir():
        print(f"The folders give `label` the grades {data.examples(sorted(map(str, labels)))}.")
    return frames


def _check_rows(model: grader.Grader, rows: list[Row], args: Settings) -> Settings:
    """Warn of what grading has shown. Returns the settings with the files that it `skipped`."""
    if model.judge:
        checks.check_spread([row["quality"] for row in rows if "error" not in row])
    grader.warn_of_pictures(rows)
    unfamiliar.warn_if_many(rows)
    return replace(args, skipped=list(grader.errors(rows)))


def _refuse_unreadable(rows: list[Row], args: Settings) -> None:
    checks.drop_unreadable(run_tables.frames_of(rows), grader.errors(rows), args.skip_unreadable)


def _score(
    model: grader.Grader, frames: list[data.Frame], noted: dict[str, Any], args: Settings
) -> Settings:
    rows = scoring.grade(model, frames)
    run = _check_rows(model, rows, args)
    _refuse_unreadable(rows, run)
    readable = [row for row in rows if "error" not in row]
    facts = [row["facts"] for row in readable]
    lineage.check_test(Path(model.name), model.about, run_tables.frames_of(readable), facts)
    saving.start_run([], run, **noted)
    scoring.save_raters(frames, run)
    test = scoring.figures(rows, run, frames, scoring.save_tables(rows, run))
    print(f"Grades follow --decide {run.decide}.")
    _print_unfamiliar(rows)
    saving.finish({"selected": scoring.origin(model), "test": test}, noted["warnings"], run)
    return run


def _predict(
    model: grader.Grader, frames: list[data.Frame], noted: dict[str, Any], args: Settings
) -> Settings:
    if runs.read_config(args.folder) and not args.resume:
        _check_before_replacing(model, frames, args)
    saving.start_run([], args, **noted)
    paths = [frame.path for frame in frames]
    # The first changes with the files' sizes and times, and the second with a sample of contents.
    files = {"files": cache.cache_path(paths, "").name[:24], "sample": cache.sample_digest(paths)}
    if runs.is_finished(args.folder):  # which takes --resume
        _check_finished(model, frames, files, args)
        return args
    scored = bool(model.judge) or args.classes == data.QUALITY_CLASSES
    rows = saved_grades.grade(frames, partial(scoring.grade, model), scored, args)
    run = _check_rows(model, rows, args)
    by_procedure = scoring.save_tables(rows, run)
    config = saving.make_config(run) | noted | files
    saving.save("config.json", runs.to_json(config, indent=2), run)
    (run.folder / saved_grades.NAME).unlink()
    _print_prediction(rows, by_procedure, run)
    _refuse_unreadable(rows, run)  # only now, so that the others are saved
    return run


def _check_before_replacing(model: grader.Grader, frames: list[data.Frame], args: Settings) -> None:
    """--overwrite removes the old tables, so first see that there is something to put there."""
    inputs.missing_files(frames, args)
    errors = {}
    for row in model.stream(frame.path for frame in frames):
        if "error" not in row:
            return
        errors[row["path"]] = row["error"]
    checks.drop_unreadable(frames, errors, skip=False)


def _check_finished(
    model: grader.Grader, frames: list[data.Frame], files: dict[str, Any], args: Settings
) -> None:
    """Say that a prediction is finished only if this command would give the same tables."""
    config = runs.read_config(args.folder)
    rows = run_tables.read_rows(args.folder / "predictions.csv", args.classes)
    before = same_run.Description(frames=run_tables.frames_of(rows))
    now = same_run.Description(frames=videos.as_procedures(frames))
    from_model = ["quality"] if model.judge or args.classes == data.QUALITY_CLASSES else []
    changes = same_run.differences(before, now, "split", *from_model)
    if not changes and any(config.get(key, value) != value for key, value in files.items()):
        changes = ["some of the files have changed since they were graded"]
    if config["precision"] not in (None, args.precision):
        changes.append(f"precision was {config['precision']}, and is now {args.precision}")
    runs.refuse_changes(args.folder, changes)
    print(f"{args.folder} is already finished.")
    _refuse_unreadable(rows, args)


def _print_prediction(rows: list[Row], by_procedure: list[ProcedureRow], args: Settings) -> None:
    _print_counts(rows, "frame", args)
    _print_unfamiliar(rows)
    print(f"Wrote {args.folder / 'predictions.csv'}")
    if by_procedure:
        _print_counts(by_procedure, "procedure", args)
        print(f"Wrote {args.folder / 'procedures.csv'}")
        if not args.quality and all(row.get("quality") is None for row in rows):
            print("With no --quality model, soiled frames count towards a procedure's grade.")
    elif len(rows) > 1 and args.classes != data.QUALITY_CLASSES:
        print("To get a grade for each procedure, pass a table with `path` and `procedure`.")
    print(f"To write its report: {terminal.command('report', args.folder)}")


def _print_unfamiliar(rows: list[Row]) -> None:
    if share := unfamiliar.summary(rows):
        print(f"{share}, which means unlike the training frames.")


def _print_counts(rows: Sequence[Mapping[str, Any]], unit: str, args: Settings) -> None:
    counts = Counter(row.get("prediction") for row in rows if row.get("review") != "blank")
    for label in filter(counts.get, args.classes):
        print(f"{counts[label]:7} {unit}(s) predicted as {label}")
    for reason, count in Counter(row["review"] for row in rows if row.get("review")).items():
        print(f"{count:7} {unit}(s) to review: {reason}")


def _export(model: grader.Grader, noted: dict[str, Any], args: Settings) -> Settings:
    exported = model.to_onnx()
    saving.start_run([], args, **noted)
    with runs.atomic(args.folder / "model.onnx") as file:
        file.write(exported)
    print(f"Wrote {args.folder / 'model.onnx'}")
    print("It takes `frames`, uint8 RGB (N, H, W, 3), and gives `probabilities` (N, K).")
    return args


# Released from here.
grade, summarize, figures = scoring.grade, scoring.summarize, scoring.figures
save_tables, conclude = scoring.save_tables, final_scoring.conclude
