"""Cross-validation: a run for each fold, and then their out-of-fold predictions pooled."""

import re
import statistics
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import (
    data,
    devices,
    final_scoring,
    inputs,
    metrics,
    run_tables,
    runs,
    same_run,
    saving,
    scoring,
    settings,
    terminal,
)
from .reading import videos
from .run_tables import Row
from .settings import Settings

SPREAD = (*terminal.HEADLINE, "mae", "brier")


def cross_validate(args: Settings, run: Callable[[Settings], Settings]) -> Settings:
    """Train every fold with `run`, or only --fold. Whoever finishes the last fold pools them."""
    assert args.fold_count
    every = args.fold is None
    # Folds that run side by side must agree on the top folder, and may find it in use.
    shared = args if every else replace(args, resume=True, overwrite=False)
    top = devices.on_rank_zero(lambda: shared.folder if every else args.out or args.default_out)

    with ExitStack() as held, terminal.without_repeats():
        rules = devices.on_rank_zero(lambda: _take_top(held, top, shared))
        for fold in range(args.fold_count) if args.fold is None else [args.fold]:
            print(f"\nTraining fold-{fold}, one of {args.fold_count} folds")
            first = every and args.overwrite and fold == 0
            out = runs.fold_folders(top, args.fold_count)[fold]
            found = run(replace(args, fold=fold, out=out, replaces_folds=first, rules=rules))
        pooled = replace(found, fold=None, out=top)
        devices.on_rank_zero(lambda: pool(pooled))
    return replace(pooled, fold=args.fold)


def _take_top(held: ExitStack, top: Path, args: Settings) -> int:
    """Lock the top folder until `held` closes. Returns the `rules` under which its folds began."""
    saving.check_out(top, args)
    held.enter_context(runs.lock(top, shared=args.fold is not None))
    begun = {} if args.overwrite else settings.recorded(top)
    return begun.get("rules", args.rules)


def pool(args: Settings) -> None:
    folders = runs.fold_folders(args.folder, args.fold_count)
    if waiting := [folder.name for folder in folders if not runs.is_finished(folder)]:
        print(f"The folds will be pooled once these finish too: {', '.join(waiting)}")
        return
    first = same_run.read(folders[0])
    same_run.check_folds(folders[0], first)
    rows = [
        row | Row(fold=fold, review=row.get("review", ""))
        for fold, folder in enumerate(folders)
        for row in same_run.tested_rows(folder)
    ]
    rows.sort(key=lambda row: videos.file_and_time(row["path"]))
    labels = {frame.path: frame.label for frame in first.frames or ()}
    if args.procedure_labels:  # a fold's table leaves them out
        rows = [row | {"label": labels[row["path"]]} for row in rows]
    elif [row["path"] for row in rows] != list(labels):
        raise ValueError(
            f"the folds in {args.folder} do not test each frame once. Use --overwrite."
        )
    # The named test split comes first, since its refusal must leave every file as it was.
    listed = inputs.list_again(args)  # this also gives the raters' grades
    with terminal.noted_warnings(quiet=False) as notes:
        scorer = first.settings["quality"]  # a resumed run has set it aside
        held_out = _held_out(listed, replace(args, quality=scorer and Path(scorer)))
    by_procedure = scoring.save_tables(rows, args)
    scoring.save_raters(listed, args)
    results = [runs.read_metrics(folder) for folder in folders]
    by_fold, spread = _fold_by_fold(results, args)
    if not args.procedure_labels:
        doubted = run_tables.format_rows(suspects(rows, args.classes), args.classes)
        saving.save("suspects.csv", doubted, args)
        print(f"{args.folder / 'suspects.csv'} ranks the labels that are most in doubt.")
    test = scoring.figures(rows, args, listed, by_procedure)
    pooled = {"test": test, "folds": by_fold, "spread": spread, **held_out}
    earlier = [got["warnings"] for got in results]
    new = [note for note in notes if not any(note in own for own in earlier)]
    saving.finish(pooled, _merged(earlier) + new, args)


def _fold_by_fold(
    results: list[dict[str, Any]], args: Settings
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each fold's main test metrics, and their spread, which is printed."""
    tests = [runs.headline(got["test"]) for got in results]
    keys = [key for key in SPREAD if key in tests[0]]
    by_fold = [
        {"fold": fold, **got["selected"], **{key: tests[fold][key] for key in ("n", *keys)}}
        for fold, got in enumerate(results)
    ]
    spread = {key: _spread([test[key] for test in tests]) for key in keys}
    print(f"\nTest metrics of the {len(results)} folds, as mean and standard deviation:")
    for key, got in spread.items():
        if key in terminal.worth_showing(args.classes):
            mean, sd = terminal.show(got["mean"]), terminal.show(got["sd"])
            print(f"  {terminal.NAMES[key]:21}{mean} +/- {sd}")
    return by_fold, spread


def _held_out(listed: list[data.Frame], args: Settings) -> dict[str, Any]:
    table = args.folder / "held-out.csv"
    if table.exists():
        before = same_run.Description(frames=run_tables.read_frames(table, args.classes))
        now = same_run.Description(frames=[frame for frame in listed if frame.split == "test"])
        free = ["added", "split", "quality"] + ["label"] * args.procedure_labels
        changes = same_run.differences(before, now, *free)
        runs.refuse_changes(args.folder, [f"in the named test split, {text}" for text in changes])
    try:
        rows = final_scoring.held_out(listed, args)
    except (ValueError, OSError) as error:
        if table.exists():  # so the pooled metrics are saved already, beside those of this split
            raise
        warnings.warn(f"the named test split is not scored: {error}\nFix that, and add --resume.")
        return {}
    if not rows:
        return {}
    by_procedure = scoring.save_tables(rows, args, held_out=True)
    return {"held_out": scoring.figures(rows, args, listed, by_procedure)}


def suspects(rows: list[Row], classes: list[Any]) -> list[Row]:
    """The rows with their labels' `doubt`, the most doubted first."""
    labels = data.class_indices(run_tables.frames_of(rows), classes)
    doubts = metrics.doubt(labels, run_tables.probabilities(rows, classes)).tolist()
    doubted = [row | {"doubt": doubt} for row, doubt in zip(rows, doubts, strict=True)]
    return sorted(doubted, key=lambda row: -row["doubt"])


def _spread(values: list[Any]) -> dict[str, float | None]:
    if None in values:  # the metric is undefined in some fold
        return dict.fromkeys(("mean", "sd", "min", "max"))
    mean, sd = statistics.fmean(values), statistics.stdev(values)
    return {"mean": mean, "sd": sd, "min": min(values), "max": max(values)}


def _merged(by_fold: list[list[str]]) -> list[str]:
    """Each warning once. Where the folds' numbers differ, it lists them, as in "4 or 5"."""
    alike: dict[tuple[str, ...], list[tuple[int, list[str]]]] = {}
    for fold, notes in enumerate(by_fold):
        for note in notes:
            words = tuple(re.split(terminal.NUMBER, note))
            alike.setdefault(words, []).append((fold, re.findall(terminal.NUMBER, note)))
    merged = []
    for words, found in alike.items():
        folds, numbers = zip(*found, strict=True)
        choices = [" or ".join(dict.fromkeys(place)) for place in zip(*numbers, strict=True)]
        text = "".join(map("".join, zip(words, [*choices, ""], strict=True)))
        some = f"fold {', '.join(map(str, sorted(set(folds))))}: "
        merged.append(text if len(set(folds)) == len(by_fold) else some + text)
    return merged
