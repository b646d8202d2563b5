"""Cross-validation: a run for each fold, and then their out-of-fold predictions pooled."""

import itertools
import statistics
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from .. import InputError, data, devices, files, terminal, train
from ..grading import calibration, procedures, scoring
from ..reading import videos
from ..runs import records, run_folder, run_tables, same_run
from ..runs.records import Results, Row
from ..runs.run import Run
from ..settings import Settings
from . import final_scoring, summary, training

SPREAD = (*terminal.HEADLINE, "mae", "brier")


def cross_validate(args: Settings, peers: Sequence[Path] | None) -> None:
    """Train every fold, or only --fold. Whoever finishes the last fold pools them."""
    assert args.fold_count
    with ExitStack() as held, terminal.without_repeats():
        top = devices.on_rank_zero(lambda: _take_top(held, args))
        for fold in range(args.fold_count) if args.fold is None else [args.fold]:
            print(f"\nTraining fold-{fold}, one of {args.fold_count} folds", end="")
            print(f". It is tested on {args.fold_names[fold]}." if args.fold_names else "")
            run = Run.of(args, run_folder.fold_folders(top, args.fold_count)[fold], peers)
            run.fold = fold
            with terminal.noted_warnings(run.warnings):
                training.train_once(run)
        devices.on_rank_zero(lambda: pool(replace(run, folder=top, fold=None, warnings=[])))


def _take_top(held: ExitStack, args: Settings) -> Path:
    """Lock the folder that holds the folds, until `held` closes."""
    # Folds that run side by side must agree on that folder, and may find it in use.
    alone = args.fold is None
    top = run_folder.folder_for(args) if alone else args.out or args.default_out
    run_folder.check(top, args if alone else replace(args, resume=True, overwrite=False))
    held.enter_context(files.lock(top, shared=not alone))
    return top


def pool(run: Run) -> None:
    folders = run_folder.fold_folders(run.folder, run.args.fold_count)
    if waiting := [folder.name for folder in folders if not run_folder.is_finished(folder)]:
        print(f"The folds will be pooled once these finish too: {', '.join(waiting)}")
        return
    first = same_run.read(folders[0])
    same_run.check_folds(folders[0], first)
    rows = [
        row | Row(fold=name, review=row.get("review", ""))
        for name, folder in zip(_names(run), folders, strict=True)
        for row in same_run.tested_rows(folder)
    ]
    rows.sort(key=lambda row: videos.file_and_time(row["path"]))
    paths = [frame.path for frame in first.frames or ()]
    if not run.procedure_labels and [row["path"] for row in rows] != paths:
        raise InputError(f"the folds in {run.folder} do not test each frame once. Use --overwrite.")
    # The named test split comes first, since its refusal must leave every file as it was.
    scorer = first.settings["quality"]  # a resumed run has set it aside
    run.quality = scorer and Path(scorer)
    with terminal.noted_warnings(run.warnings):
        held_out = _held_out(run)
    scoring.save_tables(rows, run)
    scoring.save_raters(run.listed, run)
    results = [run_folder.read_metrics(folder) for folder in folders]
    by_fold, spread = _fold_by_fold(results, run)
    if not run.procedure_labels:
        doubted = suspects(run_tables.graded(rows), run.classes)
        run.save("suspects.csv", run_tables.format_rows(doubted, run.classes))
        print(f"{run.folder / 'suspects.csv'} ranks the labels that are most in doubt.")
    pooled = Results(test=scoring.scores(rows, run.listed, run), folds=by_fold, spread=spread)
    earlier = [got["warnings"] for got in results]
    new = [note for note in run.warnings if not any(note in own for own in earlier)]
    run.warnings = _merged(earlier) + new
    summary.finish(pooled | held_out, run)


def _names(run: Run) -> Sequence[Any]:
    return run.args.fold_names or range(run.args.fold_count or 0)


def _fold_by_fold(results: list[Results], run: Run) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each fold's main test metrics, and their spread, which is printed."""
    tests = [records.flatten(records.headline(got["test"])) for got in results]
    keys = [key for key in SPREAD if key in tests[0]]
    by_fold = [
        {"fold": name, **got["selected"], **{key: test[key] for key in ("n", *keys)}}
        for name, got, test in zip(_names(run), results, tests, strict=True)
    ]
    spread = {key: _spread([test[key] for test in tests]) for key in keys}
    print(f"\nTest metrics of the {len(results)} folds, as mean and standard deviation:")
    for key, got in spread.items():
        if key in terminal.worth_showing(run.classes):
            mean, sd = terminal.show(got["mean"]), terminal.show(got["sd"])
            print(f"  {terminal.NAMES[key]:21}{mean} +/- {sd}")
    return by_fold, spread


def _held_out(run: Run) -> Results:
    table = run.folder / "held-out.csv"
    try:
        rows = final_scoring.held_out(run)
    except train.INPUT_ERRORS as error:
        if table.exists():  # so the pooled metrics are saved already, beside those of this split
            raise
        warnings.warn(f"the named test split is not scored: {error}\nFix that, and add --resume.")
        return {}
    if table.exists():
        changes = _held_out_changes(rows, run)
        run_folder.refuse_changes(run.folder, [f"in the named test split, {c}" for c in changes])
        if run_folder.is_finished(run.folder):
            return {"held_out": run_folder.read_metrics(run.folder)["held_out"]}
    if not rows:
        return {}
    scoring.save_tables(rows, run, held_out=True)
    return {"held_out": scoring.scores(rows, run.listed, run)}


def _held_out_changes(rows: list[Row], run: Run) -> list[str]:
    """How the test split's rows differ from those that the finished run has stored."""

    def named(rows: Iterable[Row]) -> list[Row]:
        found = (row | {"path": procedures.frame_name(row)} for row in rows if "error" not in row)
        return sorted(found, key=lambda row: row["path"])

    old, new = named(run_tables.read_rows(run.folder / "held-out.csv", run.classes)), named(rows)
    free = ["label"] * run.procedure_labels
    if changes := same_run.differences(same_run.of_rows(old), same_run.of_rows(new), *free):
        return changes
    then, now = (run_tables.probabilities(own, run.classes) for own in (old, new))
    moved = itertools.compress(old, abs(then - now).max(axis=1) > 0.01)  # more than rounding
    if changed := data.examples(row["path"] for row in moved):
        return [f"the pictures have changed: {changed}"]
    if run.procedure_labels:
        file = run.folder / "held-out-procedures.csv"
        stored = run_tables.read_rows(file, run.classes, "procedure")
        pairs = zip(stored, scoring.per_procedure(rows, run), strict=False)
        if other := [b["procedure"] for a, b in pairs if a.get("label") != b["label"]]:
            return [f"procedures have another label: {data.examples(other)}"]
    return []


def suspects(rows: list[Row], classes: list[Any]) -> list[Row]:
    """The rows with their labels' `doubt`, the most doubted first."""
    labels = data.class_indices(run_tables.frames_of(rows), classes)
    doubts = calibration.doubt(labels, run_tables.probabilities(rows, classes), classes).tolist()
    doubted = [row | {"doubt": doubt} for row, doubt in zip(rows, doubts, strict=True)]
    return sorted(doubted, key=lambda row: -row["doubt"])


def _spread(values: list[Any]) -> dict[str, float | None]:
    if None in values:  # the metric is undefined in some fold
        return dict.fromkeys(("mean", "sd", "min", "max"))
    mean, sd = statistics.fmean(values), statistics.stdev(values)
    return {"mean": mean, "sd": sd, "min": min(values), "max": max(values)}


def _merged(by_fold: list[list[str]]) -> list[str]:
    """Each warning once, with its folds unless all gave it."""
    merged = []
    for note in dict.fromkeys(chain(*by_fold)):
        numbers = [str(fold) for fold, notes in enumerate(by_fold) if note in notes]
        folds = "" if len(numbers) == len(by_fold) else f"fold {', '.join(numbers)}: "
        merged.append(folds + note)
    return merged
