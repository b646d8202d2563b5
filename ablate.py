"""Train protocols x mixes x backbones x seeds on one split, and compare them with paired intervals.

Each backbone's first row is its baseline. Run the same command again to continue after a break,
or to tabulate finished runs in another way. --compare takes any finished runs, and trains nothing.
"""

import argparse
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or not __package__:
    from harness import (
        cloe,
        comparing,
        data,
        devices,
        flags,
        metrics,
        models,
        run_tables,
        runs,
        same_run,
        settings,
        terminal,
        train,
        training,
    )
    from harness.grading import grader
else:
    from .harness import (
        cloe,
        comparing,
        data,
        devices,
        flags,
        metrics,
        models,
        run_tables,
        runs,
        same_run,
        settings,
        terminal,
        train,
        training,
    )
    from .harness.grading import grader

Args = argparse.Namespace
escape, paired_difference = comparing.escape, comparing.paired_difference
COMPARED = terminal.HEADLINE
FIGURES = {key: terminal.NAMES[key] for key in COMPARED}
FIGURES |= {"precision": "precision", "recall": "recall"}
KEYS = ("backbone", "protocol", "mix", "select", "decide")
EXAMPLES = """Other flags, such as --data and --monitor, go to train.py for every run. Examples:
  python ablate.py --protocols std-a cl shuffled --seeds 0 1 2 --data datasets/limuc
  python ablate.py --protocols std-a:none std-a:resizemix cl:resizemix --split val
  python ablate.py --protocols std-a cl --epochs 5 std-a=10 --decide argmax median
  python ablate.py --protocols std-a cl --folds 5
  python ablate.py --compare runs/first runs/second runs/cv
"""


def probabilities(run: Args, select: str, split: str, frames: list[data.Frame]) -> Any:
    """What a run's model gave the frames of a split (N, K)."""
    last_phase = run.out / "model-last-phase.pt"  # absent when model.pt is that phase's best too
    path = last_phase if select == "last-phase" and last_phase.exists() else run.out / "model.pt"
    if (run.out / "probabilities.npz").exists():
        with np.load(run.out / "probabilities.npz") as saved:
            return saved[f"{path.stem}-{split}"]
    # A version 1 run saved only its selected model's test probabilities.
    classes = runs.read_config(run.out)["classes"]
    if (path.stem, split) == ("model", "test"):
        return run_tables.probabilities(
            run_tables.read_rows(run.out / "predictions.csv", classes), classes
        )
    rows = grader.Grader(path, device=run.device)([frame.path for frame in frames])
    return run_tables.probabilities(rows, classes)


def _trainings(run: Args) -> list[Path]:
    """The run's folder, or those of its folds."""
    return runs.fold_folders(run.out, getattr(run, "fold_count", None) or 0) or [run.out]


def score(run: Args, select: str, split: str, decide: str = "argmax") -> dict[str, Any]:
    """A finished run's cost, its metrics, and their bootstrap draws over patients."""
    classes = runs.read_config(run.out)["classes"]
    frames, probs, log = [], [], []
    for out in _trainings(run):
        own = [f for f in run_tables.read_frames(out / "frames.csv", classes) if f.split == split]
        probs.append(probabilities(Args(**vars(run) | {"out": out}), select, split, own))
        frames += own
        log += runs.read_log(out)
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
    floors = {"accuracy": seeds[0].get("commonest", 0), "qwk": 0}
    lows = {
        figure: metrics.interval(np.mean([run["draws"][figure] for run in seeds], axis=0))[0]
        for figure in floors
    }
    return " and ".join(FIGURES[figure] for figure in floors if not lows[figure] > floors[figure])


def tabulate(
    scores: dict[tuple[str, ...], list[dict[str, Any]]], **more: Any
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
            found = [None] * 3 if baseline is seeds else paired_difference(seeds, baseline, figure)
            for name, value in zip(("diff", "low", "high"), found, strict=True):
                row[f"{figure}_{name}"] = value
        row |= {**more, "decide": key[4] if key[4:] else "argmax", "at_chance": at_chance(seeds)}
        rows.append({k: None if v != v else v for k, v in row.items()})  # NaN is an empty cell
    return rows


def caveats(own: Args, planned: list[Args]) -> list[str]:
    """What a reader of the table must know, the runs' own warnings included."""
    notes = [terminal.DEMO_NOTE.strip()] if planned[0].demo else []
    if folds := planned[0].fold_count:
        notes.append(f"Each run is a {folds}-fold cross-validation, with its test folds pooled.")
    if planned[0].freeze:
        notes.append("Only the heads trained, so these results apply only to a frozen backbone.")
    if own.split == "val":
        notes.append(
            "The validation split chose each run's best epoch, so its metrics are optimistic, "
            "especially for longer runs."
        )
    if len(set(own.seeds)) == 2:
        notes.append("Two seeds make the intervals uselessly wide. Use three or more.")
    if "last-phase" in own.select:
        notes.append("A run's own metrics.json is about its best phase, not its last.")
    if "median" in own.decide:
        notes.append(
            "Both --decide rules are applied to the same runs, whose best epochs were chosen with "
            "argmax."
        )
    for run in planned:
        said = runs.read_metrics(run.out)["warnings"]
        notes += [f"Warning from {run.protocol}: {warning}" for warning in said]
    return list(dict.fromkeys(notes))


def format_markdown(rows: list[dict[str, Any]], split: str) -> str:
    def table(header: list[str], cells: list[list[str]]) -> str:
        named = [
            [escape(row[key]) for key in keys] + line for row, line in zip(rows, cells, strict=True)
        ]
        return comparing.markdown_table([[*keys, *header], *named])

    def mean(row: dict[str, Any], figure: str) -> str:
        spread = f" ± {terminal.show(row[f'{figure}_sd'])}" if row["seeds"] > 1 else ""
        return terminal.show(row[figure]) + spread

    keys = [key for key in KEYS if key in rows[0]]
    at_floor = [
        f"\n{escape(' '.join(row[key] for key in keys))} is no better than always answering the "
        f"commonest grade, in {row['at_chance']}.\n"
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


def plan(argv: Sequence[str] | None = None) -> tuple[Args, list[Args]]:
    """The table's settings and every run's, all checked before the first run starts."""
    parser = train.Parser(
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def add(flag: str, text: str, default: list[Any], **options: Any) -> None:
        text += f" (default: {' '.join(map(str, default)) or 'as in train.py'})"
        parser.add_argument(flag, nargs="+", default=default, help=text, **options)

    add("--protocols", "as in train.py; PROTOCOL:MIX fixes that row's mix", ["std-a", "cl"])
    add("--mixes", "the mixes for protocols that name none", [], choices=[*cloe.MIXES, "none"])
    add("--backbones", "as in train.py", ["convnext_tiny"])
    add("--seeds", "train a run with each seed", [0, 1, 2], type=int)
    add("--select", "tabulate each of these rules", ["best"], choices=["best", "last-phase"])
    add("--decide", "tabulate each of these rules", ["argmax"], choices=metrics.DECISIONS)
    add("--epochs", "for each phase: N for all protocols, and PROTOCOL=N for one", [])
    parser.add_argument("--split", choices=["val", "test"], default="test", help="(default: test)")
    parser.add_argument(
        "--compare",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="compare finished runs with the first",
    )
    parser.add_argument(
        "--out", type=Path, help="for runs and tables (default: runs[/demo]/ablate or runs/compare)"
    )
    own, others = parser.parse_known_args(argv)
    if own.compare:
        unused = [k for k, v in vars(own).items() if v != parser.get_default(k)]
        if others or set(unused) - {"compare", "out"} or len(own.compare) < 2:
            parser.error("--compare takes two or more runs, and no other flag than --out")
        return own, []
    own.mixes = own.mixes or ["none" if "--freeze" in others else "resizemix"]
    given = {word.partition("=")[0] for word in others}
    if clash := given & {"--protocol", "--mix", "--backbone", "--seed", "--stage", "--overwrite"}:
        parser.error(
            f"ablate.py takes no {min(clash)}. Use --protocols, --mixes, --backbones and --seeds; "
            "to start again, choose another --out."
        )

    epochs = dict(entry.rpartition("=")[::2] for entry in own.epochs)  # "" holds a bare N
    if stray := epochs.keys() - {"", *(entry.partition(":")[0] for entry in own.protocols)}:
        parser.error(f"--epochs names {min(stray)}, which is not among the --protocols")

    if not all(limit.isdecimal() for limit in epochs.values()):
        parser.error("--epochs takes whole numbers, as N or PROTOCOL=N")

    planned = {}
    for backbone, entry, mix, seed in itertools.product(
        own.backbones, own.protocols, own.mixes, own.seeds
    ):
        protocol, _, fixed = entry.partition(":")
        words = ["--stage", "mes", "--backbone", backbone, "--protocol", protocol, "--resume"]
        if limit := epochs.get(protocol, epochs.get("")):
            words += ["--epochs", limit]
        run = flags.parse_args([*words, "--mix", fixed or mix, "--seed", str(seed), *others])
        if run.fold_count and (own.split == "val" or run.fold is not None):
            parser.error("--folds N pools all test folds, so it takes no --fold or --split val")
        own.out = own.out or run.root / "ablate"
        name = f"{run.backbone}-{protocol}-{run.mix}-seed{seed}"
        out = own.out / re.sub(r"[^\w.-]", "-", name)
        planned[out] = Args(**{**vars(run), "out": out})
    return own, list(planned.values())


def _begun(planned: list[Args]) -> list[Args]:
    return [run for run in planned if runs.has_begun(_trainings(run)[0])]


def _train_paired(run: Args, planned: list[Args]) -> None:
    """Train or finish a run that must have the frames, scores and rules of the study's others."""
    begun = _begun(planned)
    if begun:
        run.rules = min(settings.recorded(other.out)["rules"] for other in begun)
    others = [other for other in begun if other is not run]
    run.peers = tuple(other.out for other in others)  # a new run is compared before it trains
    training.run(run)
    ours = same_run.read(_trainings(run)[0])
    for other in others:
        same_run.check_paired(_trainings(other)[0], run.out, ours)


def main(argv: Sequence[str] | None = None) -> None:
    own, planned = plan(argv)
    with terminal.plain_errors():
        if own.compare:
            return comparing.compare(own.compare, own.out or Path("runs/compare"))
    devices.tune_process(not planned[0].no_malloc_tuning)
    with terminal.plain_errors(terminal.memory_advice(settings.Settings.of(planned[0]))):
        for backbone in {run.backbone for run in planned}:
            models.build(backbone, 2, planned[0].image_size)  # a wrong name stops us now
        scores: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        # Seed by seed, so that an early stop leaves whole comparisons.
        order = sorted(planned, key=lambda run: run.seed)
        for i, run in enumerate(order, 1):
            print(f"\nRun {i} of {len(planned)}: {run.out}")
            _train_paired(run, planned)
            phased = len(cloe.PROTOCOLS[run.protocol].phases) > 1  # else the two rules agree
            rules = itertools.product(own.select if phased else own.select[:1], own.decide)
            for select, decide in dict.fromkeys(rules):
                key = (run.backbone, run.protocol, run.mix, select, decide)
                scores.setdefault(key, []).append(score(run, select, own.split, decide))

        rows = tabulate(scores, demo=planned[0].demo)
        text = format_markdown(rows, own.split)
        text += "".join(f"\n{escape(note)}\n" for note in caveats(own, planned))
        table = own.out / f"table-{own.split}"
        runs.write_text(table.with_suffix(".md"), text)
        runs.write_text(table.with_suffix(".csv"), run_tables.format_table(rows))
        print(f"\n{text}\nSaved as {table}.md and {table}.csv")


if __name__ == "__main__":
    main()
