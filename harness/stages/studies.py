"""A study's table: the means of its runs over the seeds, and their paired differences."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import cloe, data, files, metrics, terminal
from ..grading import grader
from ..runs import run_folder, run_tables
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
    rows = tabulate(scores, demo=config["demo"])
    notes = caveats(trained, select, decide, split)
    text = format_markdown(rows, split) + "".join(f"\n{comparing.escape(n)}\n" for n in notes)
    table = out / f"table-{split}"
    files.write_text(table.with_suffix(".md"), text)
    files.write_text(table.with_suffix(".csv"), run_tables.format_table(rows))
    print(f"\n{text}\nSaved as {table}.md and {table}.csv")


def parts(folder: Path) -> list[Path]:
    """The run's folder, or those of its folds."""
    count = run_folder.read_config(folder).get("fold_count")
    return run_folder.fold_folders(folder, count or 0) or [folder]


def probabilities(folder: Path, select: str, split: str, frames: list[data.Frame]) -> Any:
    """What a run's model gave the frames of a split (N, K)."""
    last_phase = folder / "model-last-phase.pt"  # absent when model.pt is that phase's best too
    path = last_phase if select == "last-phase" and last_phase.exists() else folder / "model.pt"
    if (folder / "probabilities.npz").exists():
        with np.load(folder / "probabilities.npz") as saved:
            return saved[f"{path.stem}-{split}"]
    model = grader.Grader(path)
    return run_tables.probabilities(model([frame.path for frame in frames]), model.classes)


def score(folder: Path, split: str, select: str, decide: str) -> dict[str, Any]:
    """A finished run's cost, its metrics, and their bootstrap draws over patients."""
    classes = run_folder.read_config(folder)["classes"]
    frames, probs, log = [], [], []
    for out in parts(folder):
        own = [f for f in run_tables.read_frames(out / "frames.csv", classes) if f.split == split]
        probs.append(probabilities(out, select, split, own))
        frames += own
        log += run_folder.read_log(out)
    truth = data.class_indices(frames, classes)
    predicted = metrics.decide(np.concatenate(probs), decide)
    return {
        **comparing.scored(truth, predicted, len(classes), data.patients(frames)),
        "epochs": len(log),
        "frames_seen": sum(line["frames"] for line in log),
        "minutes": sum(line["seconds"] for line in log) / 60,
        "commonest": truth.bincount().max().item() / len(truth),
    }


def at_chance(seeds: Sequence[dict[str, Any]]) -> str:
    """The metrics whose confidence interval reaches the score of the commonest grade."""
    floors = {"accuracy": seeds[0]["commonest"], "qwk": 0}
    lows = {
        figure: metrics.interval(np.mean([run["draws"][figure] for run in seeds], axis=0))[0]
        for figure in floors
    }
    return " and ".join(FIGURES[figure] for figure in floors if not lows[figure] > floors[figure])


def tabulate(
    scores: dict[tuple[str, ...], list[dict[str, Any]]], demo: bool
) -> list[dict[str, Any]]:
    """A row for each (backbone, protocol, mix, select, decide), from its runs in seed order."""
    rows, baselines = [], dict[str, Any]()
    for key, seeds in scores.items():
        row: dict[str, Any] = dict(zip(KEYS[:4], key[:4], strict=True))
        row["seeds"] = len(seeds)
        for cost in ("epochs", "frames_seen", "minutes"):
            row[cost] = statistics.fmean(run[cost] for run in seeds)
        for figure in FIGURES:
            values = np.array([run[figure] for run in seeds])
            row[figure] = float(values.mean())
            row[f"{figure}_sd"] = float(values.std(ddof=1)) if len(seeds) > 1 else None
        baseline = baselines.setdefault(row["backbone"], seeds)
        for figure in COMPARED:
            found = (
                [None] * 3
                if baseline is seeds
                else comparing.paired_difference(seeds, baseline, figure)
            )
            for name, value in zip(("diff", "low", "high"), found, strict=True):
                row[f"{figure}_{name}"] = value
        row |= {"demo": demo, "decide": key[4], "at_chance": at_chance(seeds)}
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
    if split == "val":
        notes.append(
            "The validation split chose each run's best epoch, so its metrics are optimistic, "
            "especially for longer runs."
        )
    if len({config["seed"] for config in configs}) == 2:
        notes.append("Two seeds make the intervals uselessly wide. Use three or more.")
    if "last-phase" in select:
        notes.append("A run's own metrics.json is about its best phase, not its last.")
    if "median" in decide:
        notes.append(
            "Both --decide rules are applied to the same runs, whose best epochs were chosen with "
            "argmax."
        )
    for folder, config in zip(trained, configs, strict=True):
        said = run_folder.read_metrics(folder)["warnings"]
        notes += [f"Warning from {config['protocol']}: {warning}" for warning in said]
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

    keys = [key for key in KEYS if key in rows[0]]
    at_floor = [
        f"\n{comparing.escape(' '.join(row[key] for key in keys))} is no better than always "
        f"answering the commonest grade, in {row['at_chance']}.\n"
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
