"""Paired differences between finished runs that tested the same frames."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import InputError, data, files, metrics, terminal
from ..grading import baseline, grader, procedures
from ..reading import splits, videos
from ..runs import formats, moves, run_folder, run_tables, same_run
from ..runs.records import Results, Row

VALIDATION_NOTE = (
    "The validation split chose each run's best epoch, so its metrics are optimistic, especially "
    "for longer runs. The runs' own warnings are left out, since some quote test metrics."
)
_ENDS = ("diff", "low", "high")
_TABLES = {  # of a run's test split or its pooled folds, and of the split that the folds hold out
    "frames": ("predictions.csv", "held-out.csv"),
    "procedures": ("procedures.csv", "held-out-procedures.csv"),
}


def scored(truth: Any, predicted: Any, classes: list[Any], groups: list[str]) -> dict[str, Any]:
    """The metrics, and their bootstrap `draws` over patients."""
    figures = metrics.overall(metrics.confusion_matrix(truth, predicted, len(classes)), classes)
    return {**figures, "draws": baseline.bootstrap(truth, predicted, classes, groups)}


def paired_difference(
    row: Sequence[dict[str, Any]], first: Sequence[dict[str, Any]], figure: str
) -> tuple[float, float | None, float | None]:
    """The mean of row - first over seeds, and its 95% interval.

    Each draw resamples the patients, the same ones for every run, and adds the error of the mean
    over seeds. That error follows Student's t: resampling three seeds would understate it.
    """
    pairs = list(zip(row, first, strict=True))
    by_seed = np.array([a[figure] - b[figure] for a, b in pairs])
    draws = np.mean([baseline.difference(*(run["draws"][figure] for run in p)) for p in pairs], 0)
    if len(pairs) > 1:
        error = by_seed.std(ddof=1) / math.sqrt(len(pairs))
        draws += error * np.random.default_rng(1).standard_t(len(pairs) - 1, metrics.ROUNDS)
    ends = None if np.isnan(by_seed).any() else metrics.interval(draws)
    low, high = ends or (None, None)
    return float(by_seed.mean()), low, high


def difference_columns(row: list[Any], first: list[Any], figure: str) -> dict[str, Any]:
    """For the `first` row itself, they are empty."""
    found = [None] * 3 if row is first else paired_difference(row, first, figure)
    return {f"{figure}_{end}": value for end, value in zip(_ENDS, found, strict=True)}


def format_difference(row: dict[str, Any], figure: str) -> str:
    found = [row[f"{figure}_{name}"] for name in _ENDS]
    if row["accuracy_diff"] is None:
        return "baseline"
    return "n/a" if None in found else "{:+.3f} [{:+.3f}, {:+.3f}]".format(*found)


def escape(text: str) -> str:
    line = " ".join(text.encode(errors="backslashreplace").decode().split())
    return re.sub(r"[|\\<>*`\[\]&]", r"\\\g<0>", line)


def markdown_table(lines: list[list[str]]) -> str:
    """The first line is the header."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in ruled)


def probabilities(folder: Path, select: str, split: str, frames: list[data.Frame]) -> Any:
    """What a run's model gave the frames of a split (N, K)."""
    last_phase = folder / "model-last-phase.pt"  # absent when model.pt is that phase's best too
    path = last_phase if select == "last-phase" and last_phase.exists() else folder / "model.pt"

    def grade_again() -> Any:
        model = grader.Grader(path, trim=run_folder.read_config(folder)["trim"])
        return run_tables.probabilities(model([frame.path for frame in frames]), model.classes)

    return formats.probabilities(folder, f"{path.stem}-{split}", grade_again)


def require_validation(folder: Path) -> None:
    if "val" not in run_folder.read_metrics(folder):
        raise InputError(
            f"{folder} is an eval or a cross-validation, which has no single validation split. "
            "Leave out --split val. Cross-validations are compared on their pooled folds."
        )


def compare(folders: Sequence[Path], split: str, out: Path) -> None:
    """Print and write each run's metrics, and its difference from the first."""
    results = [run_folder.read_metrics(folder) for folder in folders]
    classes = results[0]["classes"]
    for folder, result in zip(folders, results, strict=True):
        if result["classes"] != classes:
            raise InputError(
                f"{folder} has the classes {result['classes']}, and {folders[0]} has {classes}. "
                "Train both models with the same --classes, and --recode any labels that differ."
            )
    # A run that knows no frame labels can be compared only by its procedures.
    unit = "frames" if all("accuracy" in result["test"] for result in results) else "procedures"
    offers = [
        _test_sets(folder, result, unit) if split == "test" else {"val": _validation(folder, unit)}
        for folder, result in zip(folders, results, strict=True)
    ]
    chosen = _matching(folders, offers, unit)
    # The run that groups the frames into the fewest patients is believed first.
    tables = sorted((rows for _, rows in chosen), key=lambda t: len({r.get("patient") for r in t}))
    units = [_unit(rows) for rows in zip(*tables, strict=True)]
    truth, groups = data.class_indices(units, classes), splits.units(units)
    scores = [
        [scored(truth, [classes.index(row["prediction"]) for row in rows], classes, groups)]
        for _, rows in chosen
    ]

    table = []
    for folder, (name, _), score in zip(folders, chosen, scores, strict=True):
        row: dict[str, Any] = {"run": str(folder), "n": len(units)}
        for figure in terminal.HEADLINE:
            row[figure] = float(score[0][figure])
            row |= difference_columns(score, scores[0], figure)
        table.append({k: None if v != v else v for k, v in row.items()} | {"frames": name})
    save(_format(table, unit), _caveats(folders, results, split), table, out / "compare")


def save(text: str, notes: list[str], rows: list[dict[str, Any]], stem: Path) -> None:
    """Print a table with its notes, and write it as Markdown and as CSV."""
    files.write_text(stem.with_suffix(".md"), text + "".join(f"\n{escape(n)}\n" for n in notes))
    files.write_text(stem.with_suffix(".csv"), run_tables.format_table(rows))
    print(f"\n{text}", *(f"{note}\n" for note in notes), sep="\n")
    print(f"Saved as {stem}.md and {stem}.csv")


def _test_sets(folder: Path, results: Results, unit: str) -> dict[str, list[Row]]:
    """The sets of graded frames or procedures that a run offers, by name, each sorted."""
    own, held_out = (folder / table for table in _TABLES[unit])
    present = {"pooled" if "folds" in results else "test": own}
    if "held_out" in results:
        present["held_out"] = held_out
    if unit == "procedures":  # a split with no procedures has no such table
        present = {name: file for name, file in present.items() if file.exists()}
    if not present:
        raise InputError(
            f"{folder} has no table of graded {unit}, which this comparison needs. Run --stage "
            "eval for each model on the same --data, and compare those runs."
        )
    return {name: _read(file, results["classes"], unit) for name, file in present.items()}


def _validation(folder: Path, unit: str) -> list[Row]:
    """For the frames of this split, a run stores only the probabilities."""
    require_validation(folder)
    config = run_folder.read_config(folder)
    classes = config["classes"]
    if unit == "procedures":
        if not (table := folder / "val-procedures.csv").exists():
            raise InputError(f"there is no {table}. Train that run again, or leave out --split.")
        return _read(table, classes, unit)
    frames = [f for f in run_tables.read_frames(folder / "frames.csv", classes) if f.split == "val"]
    rows = []
    for frame, probs in zip(frames, probabilities(folder, "best", "val", frames), strict=True):
        if not np.isnan(probs).any():  # a blank frame has no grade
            answer = classes[metrics.decide([probs], config["decide"]).item()]
            rows.append(Row(path=frame.path, prediction=answer) | run_tables.known(frame))
    return sorted(rows, key=lambda row: row["path"])


def _read(file: Path, classes: list[Any], unit: str) -> list[Row]:
    if unit == "frames":
        rows, table = run_tables.read_rows(file, classes), file.with_name("frames.csv")
        listed = run_tables.read_frames(table, classes) if table.exists() else []
        rows = [row | {"path": _name(row)} for row in formats.with_patients(rows, listed)]
    else:
        rows = [row for row in run_tables.read_rows(file, classes, "procedure") if "label" in row]
        for row in rows:
            row["path"] = f"{row['procedure']} {row.get('patient', '')}".strip()
    if twice := [path for path, n in Counter(row["path"] for row in rows).items() if n > 1]:
        raise InputError(
            f"{file} repeats the row of {data.examples(twice)}, so it has changed since its run "
            "wrote it. Restore it."
        )
    return sorted(run_tables.graded(rows), key=lambda row: row["path"])


def _name(row: Row) -> str:
    """One spelling for a frame, whether a table named its time or a video was sampled."""
    name = procedures.frame_name(row)
    return "{}#t={}".format(*timed) if (timed := videos.timed(name)) else name


def _matching(
    folders: Sequence[Path], offers: list[dict[str, list[Row]]], unit: str
) -> list[tuple[str, list[Row]]]:
    """From each run, the test set that all the runs have in common, with its name."""
    refusals = []
    for wanted_name, wanted in offers[0].items():
        chosen, ours = [], same_run.of_rows(wanted)
        for folder, offered in zip(folders, offers, strict=True):
            sets = {name: where_first_is(rows, wanted) for name, rows in offered.items()}
            name = min(sets, key=lambda name: _distance(wanted, sets[name]))  # noqa: B023
            chosen.append((name, sets[name]))
            theirs = same_run.of_rows(sets[name])
            if changes := same_run.differences(ours, theirs, "patient", "procedure", "quality"):
                problem = (
                    f"{folder} tested {len(sets[name])} {unit} ({name}) and {folders[0]} tested "
                    f"{len(wanted)} ({wanted_name}), but not the same: {'; '.join(changes)}."
                )
                refusals.append((_distance(wanted, sets[name]), problem))
                break
        else:
            return chosen
    _, nearest = min(refusals)
    remedy = "Run --stage eval for each model on data that is new to all, and compare those runs."
    if (table := folders[0] / "frames.csv").exists():
        remedy += (
            f" Or train the others with --data {terminal.quoted(table)}, or with a copy of it that "
            "has more rows in the train split."
        )
    elif run_folder.is_cross_validation(folders[0]):
        remedy += f" Or train the others with the same --data and --folds as {folders[0]}."
    raise InputError(f"{nearest}\n{remedy}")


def where_first_is(rows: list[Row], first: list[Row]) -> list[Row]:
    """The rows under the first run's paths, if one of the two has lost its files."""
    move = moves.find([row["path"] for row in rows], [row["path"] for row in first])
    if rows and videos.exists(rows[0]["path"]) and videos.exists(move.path(rows[0]["path"])):
        return rows
    return list(map(move.row, rows))


def _distance(first: list[Row], second: list[Row]) -> int:
    return len({row["path"] for row in first} ^ {row["path"] for row in second})


def _unit(rows: Sequence[Row]) -> data.Frame:
    frames = run_tables.frames_of(rows)
    patient = next(filter(None, (frame.patient for frame in frames)), None)
    procedure = next(filter(None, (frame.procedure for frame in frames)), None)
    return replace(frames[0], patient=patient, procedure=procedure)


def _format(table: list[dict[str, Any]], unit: str) -> str:
    names = [terminal.NAMES[figure] for figure in terminal.HEADLINE]
    lines = [["run", "frames", *names, *(f"{name} difference" for name in names)]]
    for row in table:
        lines.append(
            [escape(row["run"]), row["frames"]]
            + [terminal.show(row[figure]) for figure in terminal.HEADLINE]
            + [format_difference(row, figure) for figure in terminal.HEADLINE]
        )
    return (
        f"Metrics on the same {table[0]['n']} {unit}, and the paired difference from the first "
        f"run.\n\n{markdown_table(lines)}\n"
        "The 95% confidence intervals come from resampling the patients (or, if those are unknown, "
        "the procedures or frames).\nThey leave out the variation between training seeds.\n"
    )


def _caveats(folders: Sequence[Path], results: list[Results], split: str) -> list[str]:
    notes = [terminal.DEMO_NOTE.strip()] if any(result["demo"] for result in results) else []
    if split == "val":
        return [*notes, VALIDATION_NOTE]
    for folder, result in zip(folders, results, strict=True):
        notes += [f"Warning from {folder}: {warning}" for warning in result["warnings"]]
    return notes
