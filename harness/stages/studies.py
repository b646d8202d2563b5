"""A study's table: the means of its runs over the seeds, and their paired differences."""

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import InputError, cloe, data, metrics, terminal
from ..reading import splits
from ..runs import moves, run_folder, run_tables
from . import comparing

COMPARED = terminal.HEADLINE
FIGURES = {key: terminal.NAMES[key] for key in COMPARED}
FIGURES |= {"precision": "precision", "recall": "recall"}
KEYS = ("backbone", "protocol", "mix", "select", "decide")


def write_table(
    trained: list[Path], select: list[str], decide: list[str], split: str, out: Path
) -> None:
    """`trained` are the runs' folders, in the order of their seeds."""
    scores: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for folder in trained:
        config = run_folder.read_config(folder)
        phased = len(cloe.PROTOCOLS[config["protocol"]].phases) > 1  # else the two rules agree
        for rules in dict.fromkeys(itertools.product(select if phased else select[:1], decide)):
            key = (config["backbone"], config["protocol"], config["mix"], *rules)
            scores.setdefault(key, []).append(score(folder, split, *rules))
    rows = tabulate(scores, KEYS, config["demo"])
    notes = caveats(trained, select, decide, split)
    comparing.save(format_markdown(rows, split), notes, rows, out / f"table-{split}")


def is_study(folder: Path) -> bool:
    return not run_folder.read_config(folder) and any(folder.glob("*-seed*/config.json"))


def compare(folders: Sequence[Path], split: str, out: Path) -> None:
    """Every row of every study, paired by seed with the first row of the first."""
    scores: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    trained = []
    for folder in folders:
        for key, own in _rows_of(folder).items():
            scores[(str(folder), *key)] = [score(run, split, *key[3:]) for run in own]
            trained += own
    (first, wanted), *others = scores.items()
    for key, runs in others:
        seeds, expected = ([run["seed"] for run in row] for row in (runs, wanted))
        if seeds != expected:
            raise InputError(
                f"{key[0]} has the seeds {seeds}, and {first[0]} has {expected}. Rows are paired "
                "by seed, so give each study the same --seeds. Compare a single run with one of "
                "the runs in a study's folder."
            )
        if comparing.where_first_is(runs[0]["tested"], wanted[0]["tested"]) != wanted[0]["tested"]:
            raise InputError(
                f"{key[0]} and {first[0]} were not tested on the same frames, labels and patients. "
                "Train both with the same --data and the same split."
            )
    rows = tabulate(scores, ("run", *KEYS), run_folder.read_config(trained[0])["demo"])
    notes = caveats(trained, [row["select"] for row in rows], [r["decide"] for r in rows], split)
    comparing.save(format_markdown(rows, split), notes, rows, out / "compare")


def _rows_of(folder: Path) -> dict[tuple[str, ...], list[Path]]:
    """The rows of a study's table, each with its runs by seed. A single run is one such row."""
    found = [file.parent for file in folder.glob("*-seed*/config.json")] or [folder]
    configs = {run: run_folder.read_config(run) for run in found}
    for run, config in configs.items():
        run_folder.read_metrics(run)  # it must be finished
        if config["stage"] != "mes" or config["procedure_labels"]:
            raise InputError(f"{run} is no training run with frame labels, as a study's are.")
    table = folder / "table-test.csv"
    listed = run_tables.read_rows(table, [], "protocol") if table.exists() else []
    rows: dict[tuple[str, ...], list[Path]] = {}
    for key in [tuple(row[name] for name in KEYS) for row in listed]:
        rows[key] = []
    for run in sorted(found, key=lambda run: (configs[run]["seed"], run)):
        own = tuple(configs[run][name] for name in KEYS)
        for key in [key for key in rows if key[:3] == own[:3]] or [own]:
            rows.setdefault(key, []).append(run)
    return {key: own for key, own in rows.items() if own}


def parts(folder: Path) -> list[Path]:
    """The run's folder, or those of its folds."""
    count = run_folder.read_config(folder).get("fold_count")
    return run_folder.fold_folders(folder, count or 0) or [folder]


def score(folder: Path, split: str, select: str, decide: str) -> dict[str, Any]:
    """A finished run's cost, its metrics, and their bootstrap draws over patients."""
    if split == "val":
        comparing.require_validation(folder)
    classes = run_folder.read_config(folder)["classes"]
    frames: list[data.Frame] = []
    probs, log = [], []
    tables = {out: run_tables.read_frames(out / "frames.csv", classes) for out in parts(folder)}
    paths = [frame.path for frame in tables[parts(folder)[0]]]
    for out, listed in tables.items():
        own = [frame for frame in listed if frame.split == split]
        probs.append(comparing.probabilities(out, select, split, own))
        # The data may have moved between one fold and the next.
        move = moves.find([frame.path for frame in listed], paths)
        frames += map(move.frame, own)
        log += run_folder.read_log(out)
    graded = ~np.isnan(np.concatenate(probs)[:, 0])  # a blank frame has no grade
    frames = list(itertools.compress(frames, graded))
    truth = data.class_indices(frames, classes)
    predicted = metrics.decide(np.concatenate(probs)[graded], decide)
    return {
        **comparing.scored(truth, predicted, classes, splits.units(frames)),
        "seed": run_folder.read_config(folder)["seed"],
        "tested": [{"path": f.path, "label": f.label, "patient": f.patient} for f in frames],
        "epochs": len(log),
        "frames_seen": sum(line["frames"] for line in log),
        "minutes": sum(line["seconds"] for line in log) / 60,
        "commonest": truth.bincount().max().item() / len(truth),
    }


def at_chance(seeds: Sequence[dict[str, Any]]) -> str:
    """The metrics whose confidence interval reaches the score of the commonest grade."""
    floors = {"accuracy": seeds[0]["commonest"], "qwk": 0}
    draws = {figure: np.mean([run["draws"][figure] for run in seeds], axis=0) for figure in floors}
    lows = {figure: (metrics.interval(own) or [math.nan])[0] for figure, own in draws.items()}
    return " and ".join(FIGURES[figure] for figure in floors if not lows[figure] > floors[figure])


def tabulate(
    scores: dict[tuple[str, ...], list[dict[str, Any]]], names: Sequence[str], demo: bool
) -> list[dict[str, Any]]:
    """A row for each key, from its runs in seed order. `names` are those of its parts."""
    rows, baselines = [], dict[str, Any]()
    for key, seeds in scores.items():
        row: dict[str, Any] = dict(zip(names[:-1], key, strict=False))
        row["seeds"] = len(seeds)
        for cost in ("epochs", "frames_seen", "minutes"):
            row[cost] = statistics.fmean(run[cost] for run in seeds)
        for figure in FIGURES:
            values = np.array([run[figure] for run in seeds])
            row[figure] = float(values.mean())
            row[f"{figure}_sd"] = float(values.std(ddof=1)) if len(seeds) > 1 else None
        first = baselines.setdefault("" if "run" in row else row["backbone"], seeds)
        for figure in COMPARED:
            row |= comparing.difference_columns(seeds, first, figure)
        row |= {"demo": demo, "decide": key[-1], "at_chance": at_chance(seeds)}
        rows.append({k: None if v != v else v for k, v in row.items()})  # NaN is an empty cell
    return rows


def caveats(trained: list[Path], select: list[str], decide: list[str], split: str) -> list[str]:
    """What a reader of the table must know, the runs' own warnings included."""
    configs = list(map(run_folder.read_config, trained))
    notes = [terminal.DEMO_NOTE.strip()] if configs[0]["demo"] else []
    if folds := configs[0]["fold_count"]:
        notes.append(f"Each run is a {folds}-fold cross-validation, with its test folds pooled.")
    if configs[0]["freeze"]:
        notes.append("Only the heads trained, so these results apply only to a frozen backbone.")
    if len({config["seed"] for config in configs}) == 2:
        notes.append("Two seeds make the intervals uselessly wide. Use three or more.")
    if "last-phase" in select:
        notes.append("A run's own metrics.json is about its best phase, not its last.")
    if "median" in decide:
        notes.append(
            "Both --decide rules are applied to the same runs, whose best epochs were chosen with "
            "argmax."
        )
    if split == "val":
        return [*notes, comparing.VALIDATION_NOTE]
    for folder, config in zip(trained, configs, strict=True):
        said = run_folder.read_metrics(folder)["warnings"]
        notes += [
            f"Warning from {config['protocol']} in {folder.parent}: {warning}" for warning in said
        ]
    return list(dict.fromkeys(notes))


def format_markdown(rows: list[dict[str, Any]], split: str) -> str:
    def table(header: list[str], cells: list[list[str]]) -> str:
        named = [
            [comparing.escape(row[key]) for key in keys] + line
            for row, line in zip(rows, cells, strict=True)
        ]
        return comparing.markdown_table([[*keys, *header], *named])

    def mean(row: dict[str, Any], figure: str) -> str:
        spread = f" ± {terminal.show(row[f'{figure}_sd'])}" if row["seeds"] > 1 else ""
        return terminal.show(row[figure]) + spread

    keys = [key for key in ("run", *KEYS) if key in rows[0]]
    at_floor = [
        f"\n{comparing.escape(' '.join(row[key] for key in keys))} is not clearly better than "
        f"always answering the commonest grade, in {row['at_chance']}.\n"
        for row in rows
        if row.get("at_chance")
    ]
    means = [
        [mean(row, figure) for figure in FIGURES]
        + [f"{row['epochs']:.1f}", f"{row['frames_seen']:,.0f}", f"{row['minutes']:.1f}"]
        for row in rows
    ]
    differences = [
        [comparing.format_difference(row, figure) for figure in COMPARED] for row in rows
    ]
    seeds = rows[0]["seeds"]
    covers = "seeds and patients" if seeds > 1 else "patients only: one seed hides training noise"
    return (
        f"Metrics on the {split} split and the cost of a run: mean ± SD over {seeds} seed(s).\n\n"
        + table([*FIGURES.values(), "epochs", "frames seen", "minutes"], means)
        + f"\nPaired difference from the baseline, with a 95% interval over {covers}.\n"
        + "A frame with no known patient counts as one patient.\n\n"
        + table([FIGURES[figure] for figure in COMPARED], differences)
        + "".join(at_floor)
    )
