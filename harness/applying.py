"""Applying a model: the end of a training run, and the stages `eval`, `predict` and `export`."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from . import data, grader, inputs, lineage, loader, metrics, runs, saving
from .settings import Settings

Row = dict[str, Any]  # one row of predictions.csv


def grade(model: grader.Grader, frames: Sequence[data.Frame]) -> list[Row]:
    """The grader's rows, with what the data says about each frame."""
    known = [{"label": f.label, "quality": f.quality, "patient": f.patient} for f in frames]
    return list(model.stream([frame.path for frame in frames], known))


def summarize(frames: list[data.Frame], probs: Any, args: Settings) -> dict[str, Any]:
    """The figures of one split, for metrics.json."""
    clean = [frame.quality >= args.tau for frame in frames if frame.quality is not None]
    labels, groups = data.class_indices(frames, args.classes), data.patients(frames)
    sides = clean if len(clean) == len(frames) else None
    figures = metrics.summarize(labels, probs, args.classes, groups, sides, args.decide or "argmax")
    return {**figures, "resampled": "patients" if any(f.patient for f in frames) else "frames"}


def figures(rows: list[Row], args: Settings) -> dict[str, Any]:
    frames = data.frames_of(rows)
    if args.classes == data.QUALITY_CLASSES:  # there, the score is the prediction itself
        frames = [replace(frame, quality=None) for frame in frames]
    return summarize(frames, grader.probabilities(rows, args.classes), args)


def _grade_splits(path: Path, frames: list[data.Frame], args: Settings) -> dict[str, list[Row]]:
    model = grader.Grader(path, device=args.device)
    graded = {}
    for split in ("val", "test"):
        chosen = [frame for frame in frames if frame.split == split]
        graded[split] = grade(model, chosen)
        data.drop_unreadable(chosen, grader.errors(graded[split]), skip=False)
    return graded


def conclude(frames: list[data.Frame], line: saving.Line, notes: list[str], args: Settings) -> None:
    """Score a run's models on its validation and test frames, just as `eval` would."""
    paths = [args.folder / "model.pt", args.folder / "model-last-phase.pt"]
    graded = {path.stem: _grade_splits(path, frames, args) for path in paths if path.exists()}
    probs: dict[str, Any] = {
        f"{name}-{split}": grader.probabilities(rows, args.classes)
        for name, splits in graded.items()
        for split, rows in splits.items()
    }
    with runs.atomic(args.folder / "probabilities.npz") as file:
        np.savez(file, **probs)

    test = graded["model"]["test"]
    if args.stage == "quality":
        data.check_spread([row["quality"] for row in test])
    saving.save("predictions.csv", data.format_rows(test, args.classes), args)
    results = {"selected": {key: line[key] for key in ("phase", "epoch")}}
    results |= {split: figures(rows, args) for split, rows in graded["model"].items()}
    print(runs.format_selection(results))
    saving.finish(results, notes, args)
    (args.folder / "last.pt").unlink()


def apply(args: Settings, notes: list[str]) -> Settings:
    """The stages that take a trained model. Returns the settings with what they found out."""
    assert args.checkpoint
    judge = None if inputs.is_table(args.quality) else args.quality
    model = grader.Grader(args.checkpoint, judge, args.device, decide=args.decide)
    digest = loader.digest(args.checkpoint.read_bytes())  # report.py checks for a replacement
    if args.classes and args.classes != model.classes:
        raise ValueError(f"the checkpoint fixes --classes at {model.classes}. Pass those, or none.")
    inputs.warn_of_demo(args.checkpoint, model.about["demo"])
    if model.judge:
        print(f"Quality scores: {judge}")
        inputs.warn_of_demo(judge, model.judge.about["demo"] and not model.about["demo"])
    frames = [] if args.stage == "export" else _find_frames(model, args)
    tau = model.about["tau"] if args.tau is None else args.tau
    args = replace(
        args, tau=tau, **{key: model.about[key] for key in ("classes", "demo", "decide")}
    )

    with ExitStack() as held:

        def open_run(args: Settings) -> Settings:
            out = saving.open_run(held, [], args, warnings=notes, checkpoint_digest=digest)
            return replace(args, out=out)

        if args.stage == "export":
            exported = model.to_onnx()
            return _export(exported, open_run(args))
        rows = _grade_all(model, frames, args)
        args = replace(args, skipped=list(grader.errors(rows)))
        if args.stage == "predict":
            return _predict(frames, rows, open_run(args))
        rows = _testable(model, frames, rows, args)
        return _score(model, rows, notes, open_run(args))


def _find_frames(model: grader.Grader, args: Settings) -> list[data.Frame]:
    # Grades that are names must be known to be found. Numbers count as confirmed only by --classes.
    named = isinstance(model.classes[0], str)
    frames = inputs.find_frames(replace(args, classes=model.classes) if named else args)
    labels = {frame.label for frame in frames} - {None}
    if args.stage == "eval":
        test = [frame for frame in frames if frame.split == "test"]
        if not test:
            warnings.warn("no test split is named, so all frames are scored")
        frames = test or frames
        data.check_labels(frames, model.classes, "the model")
        inputs.missing_files(frames, args)
    elif not labels <= set(model.classes):
        warnings.warn(f"the data's labels are not all among {model.classes}, so none is copied")
        frames = [replace(frame, label=None) for frame in frames]
    elif labels and args.data.is_dir():
        print(f"The folders give `label` the grades {data.examples(sorted(map(str, labels)))}.")
    return frames


def _grade_all(model: grader.Grader, frames: list[data.Frame], args: Settings) -> list[Row]:
    if not model.judge:
        inputs.add_quality(frames, args, required=False)
    rows = grade(model, frames)
    if model.judge:
        data.check_spread([row["quality"] for row in rows if "error" not in row])
    grader.warn_of_pictures(rows)
    return rows


def _testable(
    model: grader.Grader, frames: list[data.Frame], rows: list[Row], args: Settings
) -> list[Row]:
    """The rows that `eval` scores, after a warning about any that the model knows."""
    assert args.checkpoint
    data.drop_unreadable(frames, grader.errors(rows), args.skip_unreadable)
    rows = [row for row in rows if "error" not in row]
    facts = [row["facts"] for row in rows]
    lineage.check_test(args.checkpoint, model.about, data.frames_of(rows), facts)
    return rows


def _score(model: grader.Grader, rows: list[Row], notes: list[str], args: Settings) -> Settings:
    saving.save("predictions.csv", data.format_rows(rows, args.classes), args)
    selected = {key: model.about.get(key) for key in ("phase", "epoch")}
    saving.finish({"selected": selected, "test": figures(rows, args)}, notes, args)
    return args


def _predict(frames: list[data.Frame], rows: list[Row], args: Settings) -> Settings:
    saving.save("predictions.csv", data.format_rows(rows, args.classes), args)
    counts = Counter(row.get("prediction") for row in rows)
    for label in filter(counts.get, args.classes):
        print(f"{counts[label]:7} frame(s) predicted as {label}")
    print(f"Wrote {args.folder / 'predictions.csv'}")
    data.drop_unreadable(frames, grader.errors(rows), args.skip_unreadable)  # the rest are saved
    return args


def _export(exported: bytes, args: Settings) -> Settings:
    with runs.atomic(args.folder / "model.onnx") as file:
        file.write(exported)
    print(f"Wrote {args.folder / 'model.onnx'}")
    print("It takes `frames`, uint8 RGB (N, H, W, 3), and gives `probabilities` (N, K).")
    return args
