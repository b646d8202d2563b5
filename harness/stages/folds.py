"""Cross-validation: a run for each fold, and then their out-of-fold predictions pooled."""

import statistics
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from .. import data, devices, files, terminal, train
from ..grading import calibration, scoring
from ..reading import cache, checks, tables, videos
from ..runs import moves, records, run_folder, run_tables, same_run, saving
from ..runs.records import Results, Row
from ..runs.run import Run
from ..settings import Settings
from . import final_scoring, inputs, summary, training

SPREAD = (*terminal.HEADLINE, "mae", "brier")


def cross_validate(args: Settings, peers: Sequence[Path] | None) -> None:
    """Train every fold, or only --fold. Whoever finishes the last fold pools them."""
    assert args.fold_count
    with ExitStack() as held, terminal.without_repeats():
        top = devices.on_rank_zero(lambda: _take_top(held, args))
        folders = run_folder.fold_folders(top, args.fold_count)
        if args.fold is None:
            devices.on_rank_zero(lambda: saving.check_code(folders, args))
        for fold in range(args.fold_count) if args.fold is None else [args.fold]:
            print(f"\nTraining fold-{fold}, one of {args.fold_count} folds", end="")
            print(f". It is tested on {args.fold_names[fold]}." if args.fold_names else "")
            run = Run(replace(args, fold=fold), folders[fold])
            with terminal.noted_warnings(run.warnings):
                listing = training.train_once(run, peers)
        whole = Run(replace(args, fold=None, **listing.flags()), top)
        with terminal.noted_warnings(whole.warnings):
            devices.on_rank_zero(lambda: _conclude(folders, listing, whole))


def _take_top(held: ExitStack, args: Settings) -> Path:
    """The folder that holds the folds. A command for all of them locks it until `held` closes."""
    if args.fold is not None:  # folds that run side by side share that folder
        top = args.out or args.default_out
        run_folder.check(top, replace(args, resume=True, overwrite=False))
        return top
    run_folder.check(top := run_folder.folder_for(args), args)
    held.enter_context(files.lock(top))
    return top


def _conclude(folders: list[Path], listing: inputs.Listing, run: Run) -> None:
    """Pool the folds and score the named test split, unless that is done or must wait."""
    if waiting := [folder.name for folder in folders if not run_folder.is_finished(folder)]:
        print(f"The folds will be pooled once these finish too: {', '.join(waiting)}")
        return
    stored = run_folder.read_metrics(run.folder) if run_folder.is_finished(run.folder) else {}
    digest = _held_out_digest(listing, run.args)
    if stored.get("held_out_digest", digest) != digest:
        missing = videos.missing(frame.path for frame in listing.held_out)
        if missing and len(missing) == len(listing.held_out):  # the data has moved
            checks.drop_unreadable(listing.held_out, missing, skip=False)
        change = "the named test split has other frames, pictures, labels or quality scores"
        run_folder.refuse_changes(run.folder, [change])
    if stored and ("held_out" in stored or not listing.held_out):
        print(f"{run.folder} is already finished.")
        return

    first = same_run.read(folders[0])
    same_run.check_folds(folders[0], first)
    config = first.settings
    quality = run.args.quality or (config["quality"] and Path(config["quality"]))
    run = run.with_flags(mean=config["mean"], std=config["std"], quality=quality)
    pooled = _pool(folders, listing, run)
    if rows := _held_out_rows(listing, run):
        scoring.save_tables(rows, run, held_out=True)
        pooled |= Results(
            held_out=scoring.scores(rows, listing.frames, run), held_out_digest=digest
        )
    by_fold = [run_folder.read_metrics(folder)["warnings"] for folder in folders]
    new = [note for note in run.warnings if note not in chain(*by_fold)]
    summary.finish(pooled, replace(run, warnings=_merged(by_fold) + new))


def _pool(folders: list[Path], listing: inputs.Listing, run: Run) -> Results:
    rows, paths = [], [frame.path for frame in listing.frames]
    for name, folder in zip(_names(run), folders, strict=True):
        run_folder.check_fold(folder)
        tested = run_tables.read_rows(folder / "predictions.csv", run.classes)
        move = moves.find([row["path"] for row in tested], paths)
        rows += [move.row(row) | Row(fold=name, review=row.get("review", "")) for row in tested]
    rows.sort(key=lambda row: videos.file_and_time(row["path"]))
    if listing.given_labels:  # a fold's table has no frame labels
        rows = [row | Row(label=listing.given_labels[row["path"]]) for row in rows]
    scoring.save_tables(rows, run)
    scoring.save_raters(listing.frames, run)
    results = [run_folder.read_metrics(folder) for folder in folders]
    by_fold, spread = _fold_by_fold(results, run)
    if not run.args.procedure_labels:
        doubted = suspects(run_tables.graded(rows), run.classes)
        run.save("suspects.csv", run_tables.format_rows(doubted, run.classes))
        print(f"{run.folder / 'suspects.csv'} ranks the labels that are most in doubt.")
    test = scoring.scores(rows, listing.frames, run)
    return Results(skipped=results[-1]["skipped"], test=test, folds=by_fold, spread=spread)


def _names(run: Run) -> Sequence[Any]:
    return run.args.fold_names or range(run.args.fold_count or 0)


def _fold_by_fold(results: list[Results], run: Run) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each fold's main test metrics, and their spread, which is printed."""
    tests = [records.flatten(records.headline(fold["test"])) for fold in results]
    keys = [key for key in SPREAD if key in tests[0]]
    by_fold = [
        {"fold": name, **fold["selected"], **{key: test[key] for key in ("n", *keys)}}
        for name, fold, test in zip(_names(run), results, tests, strict=True)
    ]
    spread = {key: _spread([test[key] for test in tests]) for key in keys}
    print(f"\nTest metrics of the {len(results)} folds, as mean and standard deviation:")
    for key, values in spread.items():
        if key in terminal.worth_showing(run.classes):
            mean, sd = terminal.show(values["mean"]), terminal.show(values["sd"])
            print(f"  {terminal.NAMES[key]:21}{mean} +/- {sd}")
    return by_fold, spread


def _held_out_rows(listing: inputs.Listing, run: Run) -> list[Row]:
    try:
        return final_scoring.held_out(listing, run) if listing.held_out else []
    except train.INPUT_ERRORS as error:
        warnings.warn(f"the named test split is not scored: {error}\nFix that, and add --resume.")
        return []


def _held_out_digest(listing: inputs.Listing, args: Settings) -> int:
    """Of all that the named test split's result depends on, wherever its files lie."""
    frames = listing.held_out
    scores = [frame.quality for frame in frames]
    if frames and args.quality and tables.is_table(args.quality):
        scores = tables.read_scores(args.quality, frames, args)
    about = [(cache.file_digest(frame.path), frame.label, frame.patient) for frame in frames]
    return files.digest(ascii([about, scores]).encode())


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
