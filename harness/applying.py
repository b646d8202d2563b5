"""Applying a model: the end of a training run, and the stages `eval`, `predict` and `export`."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from . import data, grader, inputs, metrics, runs, saving
from .settings import Settings

Row = dict[str, Any]  # one row of predictions.csv


def grade(model: grader.Grader, frames: Sequence[data.Frame]) -> list[Row]:
    """The grader's rows, with what the data says about each frame."""
    known = [{"label": frame.label, "quality": frame.quality} for frame in frames]
    return list(model.stream([frame.path for frame in frames], known))


def summarize(frames: list[data.Frame], probs: Any, args: Settings) -> dict[str, Any]:
    """The figures of one split, for metrics.json."""
    clean = [frame.quality >= args.tau for frame in frames if frame.quality is not None]
    labels, groups = data.class_indices(frames, args.classes), data.patients(frames)
    scored = len(clean) == len(frames)
    figures = metrics.summarize(labels, probs, args.classes, groups, clean if scored else None)
    return {**figures, "resampled": "patients" if any(f.patient for f in frames) else "frames"}


def conclude(frames: list[data.Frame], notes: list[str], args: Settings) -> None:
    """Score a run's model.pt on its validation and test frames, just as `eval` would."""
    model = grader.Grader(args.folder / "model.pt", device=args.device)
    results = {"selected": {key: model.about[key] for key in ("phase", "epoch")}}
    for split in ("val", "test"):
        chosen = [frame for frame in frames if frame.split == split]
        rows = grade(model, chosen)
        data.drop_unreadable(chosen, grader.errors(rows), skip=False)
        results[split] = summarize(chosen, grader.probabilities(rows, args.classes), args)
    if args.stage == "quality":
        data.check_spread([row["quality"] for row in rows])
    saving.save("predictions.csv", data.format_rows(rows, args.classes), args)
    print(runs.format_selection(results))
    saving.finish(results, notes, args)
    (args.folder / "last.pt").unlink()


def apply(args: Settings, notes: list[str]) -> Settings:
    """The stages that take a trained model. Returns the settings with what they found out."""
    assert args.checkpoint
    judge = None if inputs.is_table(args.quality) else args.quality
    model = grader.Grader(args.checkpoint, judge, args.device)
    tau = model.about["tau"] if args.tau is None else args.tau
    args = replace(args, classes=model.classes, demo=model.about["demo"], tau=tau)
    inputs.warn_of_demo(args.checkpoint, args.demo)
    if model.judge:
        print(f"Quality scores: {judge}")
        inputs.warn_of_demo(judge, model.judge.about["demo"] and not args.demo)
    stage = {"eval": score, "predict": predict, "export": export}[args.stage]
    with ExitStack() as held:
        return stage(model, held, notes, args)


def _grade_with_quality(
    model: grader.Grader, frames: list[data.Frame], args: Settings
) -> list[Row]:
    if not model.judge:
        inputs.add_quality(frames, args, required=False)
    rows = grade(model, frames)
    if model.judge:
        data.check_spread([row["quality"] for row in rows if "error" not in row])
    return rows


def score(model: grader.Grader, held: ExitStack, notes: list[str], args: Settings) -> Settings:
    """The stage `eval`."""
    frames = inputs.find_frames(args)
    test = [frame for frame in frames if frame.split == "test"]
    if not test:
        warnings.warn("no test split is named, so all frames are scored, trained on or not")
    frames = test or frames
    data.check_labels(frames, args.classes, "the model")
    rows = _grade_with_quality(model, frames, args)
    unreadable = grader.errors(rows)
    frames = data.drop_unreadable(frames, unreadable, args.skip_unreadable)
    rows = [row for row in rows if "error" not in row]
    if model.judge:
        frames = [replace(f, quality=row["quality"]) for f, row in zip(frames, rows, strict=True)]

    args = replace(args, skipped=list(unreadable))
    args = replace(args, out=saving.open_run(held, frames, args))
    saving.save("predictions.csv", data.format_rows(rows, args.classes), args)
    selected = {key: model.about.get(key) for key in ("phase", "epoch")}
    figures = summarize(frames, grader.probabilities(rows, args.classes), args)
    saving.finish({"selected": selected, "test": figures}, notes, args)
    return args


def predict(model: grader.Grader, held: ExitStack, notes: list[str], args: Settings) -> Settings:
    """The stage `predict`."""
    frames = inputs.find_frames(args)
    if not {frame.label for frame in frames} <= {*args.classes, None}:
        warnings.warn(f"the data's labels are not all among {args.classes}, so none is copied")
        frames = [replace(frame, label=None) for frame in frames]
    rows = _grade_with_quality(model, frames, args)
    unreadable = grader.errors(rows)

    args = replace(args, skipped=list(unreadable))
    args = replace(args, out=saving.open_run(held, frames, args))
    saving.save("predictions.csv", data.format_rows(rows, args.classes), args)
    counts = Counter(row.get("prediction") for row in rows)
    for label in filter(counts.get, args.classes):
        print(f"{counts[label]:7} frame(s) predicted as {label}")
    print(f"Wrote {args.folder / 'predictions.csv'}")
    data.drop_unreadable(frames, unreadable, args.skip_unreadable)  # once the others are saved
    return args


def export(model: grader.Grader, held: ExitStack, notes: list[str], args: Settings) -> Settings:
    """The stage `export`."""
    exported = model.to_onnx()
    args = replace(args, out=saving.open_run(held, [], args))
    with runs.atomic(args.folder / "model.onnx") as file:
        file.write(exported)
    print(f"Wrote {args.folder / 'model.onnx'}")
    print("It takes `frames`, uint8 RGB (N, H, W, 3), and gives `probabilities` (N, K).")
    return args
