"""Draw a finished run's figures, and write RUN/report.html: one page that needs no network."""

import argparse
import base64
import io
import itertools
import json
import os
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from sklearn.manifold import TSNE
except ImportError as error:
    sys.exit(f"error: this needs {error.name}, from the report extra: pip install '.[report]'")

if TYPE_CHECKING or not __package__:
    import data
    import loader
    import metrics
    import models
    import runs
    from grader import Grader, errors, frame_name, is_usable, probabilities
    from harness.terminal import DEMO_NOTE
else:
    from . import data, loader, metrics, models, runs
    from .grader import Grader, errors, frame_name, is_usable, probabilities
    from .harness.terminal import DEMO_NOTE

FEW_CLASSES = 14  # more than these cannot each be labelled in a figure
TSNE_FRAMES = 1000
MOST_VIDEOS = 200  # that one figure can hold
COLOURS = {"clean": "#0072b2", "all": "#999999", "noisy": "#e69f00"}  # safe for colour blindness
PLOT_STYLE: Any = {
    "text.parse_math": False,  # a $ in a class name is text
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
PAGE_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
img { max-width: 100% }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em .9em .2em 0; text-align: left; border-bottom: 1px solid #eee }
.table { overflow-x: auto }
.note { background: #fff6e0; padding: .5em 1em; white-space: pre-wrap }
"""
NAMES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "qwk": "QWK",
    "top2": "Top-2 accuracy",
    "mae": "Mean absolute error",
    "precision": "Macro precision",
    "recall": "Macro recall",
    "specificity": "Macro specificity",
    "brier": "Brier score",
    "ece": "Calibration error",
    "coverage": "Grade intervals: coverage",
    "width": "Grade intervals: mean number of grades",
    "remission_sensitivity": "Remission: sensitivity",
    "remission_specificity": "Remission: specificity",
    "remission_kappa": "Remission: kappa",
    "remission_f1": "F1, with remission as positive",
    "active_f1": "F1, with active disease as positive (as LIMUC's authors)",
}


class Inapplicable(ValueError):
    """This kind of run has no such figure, so the page does not mention it."""


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    results: dict[str, Any]  # metrics.json. For `predict`, it has no figures.
    test: list[data.Frame]
    probs: Any  # (test frames, K)
    scored: list[data.Frame]  # the frames that have a quality score
    rows: list[dict[str, Any]] = field(default_factory=list)  # of predictions.csv, as in `test`

    @property
    def classes(self) -> list[Any]:
        return self.results["classes"]

    @property
    def trainings(self) -> list[Path]:
        """The folders that hold a log and a model: the run's own, its folds', or none."""
        if "folds" in self.results:
            return [self.folder / f"fold-{fold['fold']}" for fold in self.results["folds"]]
        return [self.folder] if self.config["stage"] in runs.TRAINING_STAGES else []

    def figures(self) -> dict[str, Any]:
        if "test" not in self.results:
            raise Inapplicable("`predict` scores no labels")
        return self.results["test"]

    def labels(self) -> Any:
        self.figures()
        return data.class_indices(self.test, self.classes).numpy()

    def model(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """The model that graded the frames. For a cross-validation, it is fold 0's."""
        if self.trainings:
            return models.load_model(self.trainings[0] / "model.pt")
        path = Path(self.config["checkpoint"])
        loaded = models.load_model(path)
        if "checkpoint_digest" in self.config:
            same = self.config["checkpoint_digest"] == loader.digest(path.read_bytes())
        else:  # version 1 kept no digest, so see whether the model repeats its answers
            again = Grader(path)([frame.path for frame in self.test[:32]])
            same = abs(probabilities(again, self.classes) - self.probs[:32]).max() < 1e-3
        if not same:
            raise ValueError(f"{path} has been replaced since it was scored")
        return loaded

    def graded_by_model(self) -> list[int]:
        """The positions of the frames that `model` graded."""
        return [i for i, row in enumerate(self.rows) if not row.get("fold")]


def read_run(folder: Path) -> Run:
    config = runs.read_config(folder)
    predicted = config.get("stage") == "predict" and (folder / "predictions.csv").exists()
    if not config or not (predicted or runs.is_finished(folder)):
        raise ValueError(
            f"there is no {folder / 'metrics.json'}. Pass the folder of a finished training run, "
            "cross-validation, eval or predict. --resume finishes a run that was broken off."
        )
    try:
        results = config if predicted else json.loads((folder / "metrics.json").read_bytes())
        classes = results["classes"]
        rows = data.read_rows(folder / "predictions.csv", classes)
        if predicted:
            unread = [f"Unreadable: {path}: {why}" for path, why in errors(rows).items()]
            warnings = config.get("warnings", []) + unread
            results = {"classes": classes, "demo": config["demo"], "warnings": warnings}
        rows = [row for row in rows if "error" not in row]
        test = frames = [
            replace(frame, path=frame_name(row))
            for frame, row in zip(data.frames_of(rows), rows, strict=True)
        ]
        if config["stage"] == "mes" and "folds" not in results:  # it scored its other frames too
            frames = data.read_frames(folder / "frames.csv", classes)
        probs = probabilities(rows, classes)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"{folder} is not as its run wrote it ({error}). Restore it.") from error
    blank = {frame_name(row) for row in rows if row.get("review") == "blank"}
    scored = [frame for frame in frames if frame.quality is not None and frame.path not in blank]
    return Run(folder, config, results, test, probs, scored, rows)


def decode(name: str, config: dict[str, Any]) -> loader.Decoded:
    """A frame as its run decoded it. `name` is a path, or a video's path and time."""
    source: loader.Source = name
    try:
        if timed := re.fullmatch(r"(?s)(.*)#t=([\d.]+)", name):
            _, source = next(loader.read_video(timed[1], config["fps"], skip=float(timed[2])))
        return loader.decode(source, config.get("image_size") or 224, config.get("trim", False))
    except (OSError, ValueError, StopIteration) as error:
        raise ValueError(f"{name} has moved or cannot be read") from error


def as_seen(name: str, config: dict[str, Any]) -> Any:
    """The pixels (size, size, 3) that the model saw of a frame, from 0 to 1."""
    pixels, aspect = decode(name, config)
    view = loader.Preprocess(config.get("image_size") or 224, mean=[0, 0, 0], std=[1, 1, 1])
    (image,) = view(torch.tensor(pixels[None]), torch.tensor([aspect]))
    return image.permute(1, 2, 0).clamp(0, 1).numpy()


def of_fold(run: Run) -> str:
    return " of fold 0" if "folds" in run.results else ""


def grade_colours(classes: Sequence[Any]) -> Any:
    return matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(classes)))


def label_ticks(axis: Any, classes: Sequence[Any]) -> None:
    every = -(-len(classes) // FEW_CLASSES)
    axis.set_ticks(range(0, len(classes), every), map(str, classes[::every]))


# The figures. Each comes with the HTML to go below it, or raises the reason to leave it out.


def curves(run: Run) -> tuple[Figure, str]:
    if not run.trainings:
        raise Inapplicable("only training has a log")
    logs = [runs.read_log(folder) for folder in run.trainings]
    selected = [got["epoch"] for got in run.results.get("folds") or [run.results["selected"]]]
    figure = Figure((8, 2.8), layout="constrained")
    titles = {"loss": "training loss", "val_accuracy": "validation accuracy"}
    titles["val_qwk"] = "validation QWK"
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for log, epoch in zip(logs, selected, strict=True):
            values = np.array([line[key] for line in log], float)
            axes.plot(range(1, len(log) + 1), values, color="#222222", linewidth=0.7)
            for phase, lines in itertools.groupby(log, lambda line: line["phase"]):
                epochs = np.array([line["epoch"] for line in lines])
                style = {"color": COLOURS[phase], "label": f"phase: {phase}", "markersize": 4}
                axes.plot(epochs, values[epochs - 1], "o", **style)
            ring = {"color": "#d55e00", "fillstyle": "none", "markersize": 10}
            axes.plot(epoch, values[epoch - 1], "o", label="selected epoch", **ring)
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend = {line.get_label(): line for line in axes.lines if line.get_label()[0] != "_"}
    figure.legend(handles=legend.values(), loc="outside lower center", ncols=4, frameon=False)
    folds = " Each line is a fold." if len(logs) > 1 else ""
    return figure, text(f"A new phase starts from the best weights of the one before.{folds}")


def confusion(run: Run) -> tuple[Figure, str]:
    counts = np.array(run.figures()["confusion"])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    side = min(max(3.6, 0.5 * len(counts)), 7)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (i, j), share in np.ndenumerate(shares) if len(counts) <= FEW_CLASSES else ():
        colour = "white" if share > 0.55 else "black"
        axes.text(j, i, f"{counts[i, j]}\n{share:.0%}", ha="center", va="center", color=colour)
    label_ticks(axes.xaxis, run.classes)
    label_ticks(axes.yaxis, run.classes)
    axes.set(xlabel="prediction", ylabel="truth")
    columns = ("precision", "recall", "specificity", "f1")
    covered = run.figures().get("coverage_by_grade", {})
    rows = [
        [label, got["support"], *map(runs.show, [*map(got.get, columns), covered.get(label)])]
        for label, got in run.figures()["per_class"].items()
    ]
    caption = text("Test frames, and their share of each row.")
    return figure, caption + table(["class", "frames", *columns, "coverage"], rows)


def roc(run: Run) -> tuple[Figure, str]:
    labels, colours = run.labels(), grade_colours(run.classes)
    figure = Figure((5.6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="1 - specificity", ylabel="sensitivity", aspect="equal")
    axes.plot([0, 1], [0, 1], ":", color="#999999")
    rows = []
    for grade in range(1, len(run.classes), -(-len(run.classes) // FEW_CLASSES)):
        name, area = f"{run.classes[grade]} or above", metrics.auroc(labels, run.probs, grade)
        false, true = metrics.roc(labels, run.probs, grade)
        axes.plot(false, true, color=colours[grade], label=f"{name}: {runs.show(float(area))}")
        ends = (run.figures()["intervals"] or {}).get(f"auroc_{run.classes[grade]}")
        rows.append([name, runs.show(float(area)), " to ".join(map(runs.show, ends or []))])
    figure.legend(loc="outside right center", title="AUROC", frameon=False)
    return figure, table(["grade", "AUROC", "95% interval"], rows)


def reliability(run: Run) -> tuple[Figure, str]:
    counts, stated, found = metrics.reliability(run.labels(), run.probs)
    figure = Figure((7, 3.2), layout="constrained")
    axes, bars = figure.subplots(1, 2)
    axes.plot([0, 1], [0, 1], ":", color="#999999")
    axes.plot(stated[counts > 0], found[counts > 0], "o-", color=COLOURS["clean"], clip_on=False)
    axes.set(xlabel="highest probability", ylabel="share that is right", xlim=(0, 1), ylim=(0, 1))
    bars.bar_label(bars.bar(np.arange(10) / 10 + 0.05, counts, 0.09, color=COLOURS["all"]))
    bars.set(xlabel="highest probability", ylabel="frames")
    return figure, text(
        "Below the diagonal the model is too sure. A bin of few frames says little."
    )


def quality_scores(run: Run) -> Any:
    if not run.scored:
        raise Inapplicable("this run has no quality scores")
    return np.array([frame.quality for frame in run.scored])


def quality(run: Run) -> tuple[Figure, str]:
    run.figures()
    scores, tau = quality_scores(run), run.config["tau"]
    labels = data.class_indices(run.scored, run.classes).numpy()
    figure = Figure((8, 3), layout="constrained")
    bars, histogram = figure.subplots(1, 2)
    places = np.arange(len(run.classes))
    sides = {"clean": scores >= tau, "noisy": scores < tau}
    for shift, (name, chosen) in zip((-0.2, 0.2), sides.items(), strict=True):
        counts = np.bincount(labels[chosen], minlength=len(places))
        drawn = bars.bar(places + shift, counts, 0.4, color=COLOURS[name], label=f"scored {name}")
        if len(places) <= FEW_CLASSES:
            bars.bar_label(drawn)
    label_ticks(bars.xaxis, run.classes)
    bars.set(xlabel="label", ylabel="frames")
    parts, colours = [scores[chosen] for chosen in sides.values()], [COLOURS[n] for n in sides]
    histogram.hist(parts, bins=20, range=(0, 1), stacked=True, color=colours)
    histogram.axvline(tau, color="#222222", linestyle="--", label=f"tau = {tau:g}")
    histogram.set(xlabel="quality score", ylabel="frames")
    for axes in (bars, histogram):
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure, text(f"All {len(scores)} frames that the run scored, on each side of tau.")


def gallery(
    rows: Sequence[tuple[str, Sequence[tuple[str, str]]]], config: dict[str, Any] | None = None
) -> tuple[Figure, str]:
    """Named rows of up to six (path, title) thumbnails, and the list of their files."""
    figure = Figure((8, 1.7 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 6)
    files = []
    for i, (name, pictures) in enumerate(rows):
        for j, (path, title) in enumerate(pictures):
            axes = figure.add_subplot(grid[i, j], xticks=[], yticks=[], frame_on=False)
            axes.imshow(as_seen(path, config or {}))
            axes.set_title(title, fontsize=8)
            axes.set_ylabel("" if j else name)
            files.append([f"{name} {title}", path])
    return figure, f"<details><summary>Files</summary>{table(['frame', 'file'], files)}</details>"


def by_sixes(pictures: Sequence[tuple[str, str]], run: Run) -> tuple[Figure, str]:
    rows = [("", pictures[at : at + 6]) for at in range(0, len(pictures), 6)]
    return gallery(rows, run.config)


def frames(run: Run) -> tuple[Figure, str]:
    scores, tau = quality_scores(run), run.config["tau"]
    nearest = sorted(abs(scores - tau).argsort()[:6], key=lambda i: -scores[i])
    picks = {"cleanest": (-scores).argsort(), "borderline": nearest, "noisiest": scores.argsort()}
    figure, files = gallery(
        [
            (name, [(run.scored[i].path, f"score {scores[i]:.3f}") for i in order[:6]])
            for name, order in picks.items()
        ],
        run.config,
    )
    advice = f"If the frames nearest to tau = {tau:g} look clearly clean or noisy, move --tau."
    return figure, text(advice) + files


def tsne(run: Run) -> tuple[Figure, str]:
    labels, pool = run.labels(), run.graded_by_model()
    if any("seconds" in row for row in run.rows):
        raise Inapplicable("a video's frames are too alike for t-SNE")
    chosen = sorted(random.Random(0).sample(pool, min(len(pool), TSNE_FRAMES)))
    grader, batches = Grader(run.model(), trim=run.config.get("trim")), []
    head = models.head(grader.model)
    head.register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten(1).cpu()))
    if unreadable := errors(grader.stream([run.test[i].path for i in chosen])):
        raise ValueError(f"{data.examples(unreadable, 1)} moved or cannot be read")
    features = torch.cat(batches).numpy()
    if len(np.unique(features, axis=0)) < 5:
        raise ValueError("t-SNE needs at least five test frames whose features differ")
    perplexity = min(30, (len(features) - 1) // 3)
    solver = TSNE(perplexity=perplexity, learning_rate=200, max_iter=1000, random_state=0)
    points = solver.fit_transform(features / features.std())
    figure = Figure((5, 4), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    for i, colour in enumerate(grade_colours(run.classes)):
        x, y = points[labels[chosen] == i].T
        axes.scatter(x, y, s=14, color=colour, label=str(run.classes[i]))
    if len(run.classes) <= FEW_CLASSES:
        figure.legend(loc="outside right center", title="truth", frameon=False)
    which = f"a random sample of {len(chosen):,} of the" if len(chosen) < len(pool) else "all"
    return figure, text(
        f"The input of the model's last layer, for {which} {len(pool):,} test frames"
        f"{of_fold(run)}. Perplexity {perplexity}, learning "
        "rate 200, 1,000 iterations. Distances between clusters mean little."
    )


def mistakes(run: Run) -> tuple[Figure, str]:
    run.figures()
    wrong = [row for row in run.rows if row["prediction"] != row["label"]]
    if not wrong:
        raise ValueError("no test frame was misclassified")
    sure = [(row[f"p_{row['prediction']}"], row) for row in wrong]
    pictures = [
        (frame_name(row), f"{row['label']} → {row['prediction']}\np = {p:.2f}")
        for p, row in sorted(sure, key=lambda pair: -pair[0])[:12]
    ]
    figure, files = by_sixes(pictures, run)
    return figure, text("Truth → prediction. A confident mistake may be a wrong label.") + files


def suspects(run: Run) -> tuple[Figure, str]:
    if "folds" not in run.results:
        raise Inapplicable("only a cross-validation predicts every frame")
    pictures = [
        (row["path"], f"{row['label']} → {row['prediction']}\ndoubt {float(row['doubt']):.2f}")
        for row in data.read_rows(run.folder / "suspects.csv", run.classes)[:12]
    ]
    figure, files = by_sixes(pictures, run)
    return figure, text(
        "The top of suspects.csv, as label → prediction. Doubt is the expected distance from the "
        "label. Have a person look again: the model may be the one that is wrong. A weak "
        "model mostly doubts the extreme grades."
    ) + files


def timelines(run: Run) -> tuple[Figure, str]:
    timed = (row for row in run.rows if "seconds" in row)
    videos = [list(rows) for _, rows in itertools.groupby(timed, lambda row: row["path"])]
    if not videos:
        raise Inapplicable("there are no videos")
    shown = videos[:MOST_VIDEOS]
    figure = Figure((8, 0.7 + 1.4 * len(shown)), layout="constrained")
    root = os.path.commonpath([os.path.dirname(rows[0]["path"]) for rows in shown])
    for axes, rows in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
        seconds = np.array([row["seconds"] for row in rows])
        grade, low, high = (
            np.array([run.classes.index(row.get(column, row["prediction"])) for row in rows])
            for column in ("prediction", "low", "high")
        )
        usable = np.array([is_usable(row) for row in rows])
        band = {"color": COLOURS["clean"], "alpha": 0.2, "linewidth": 0, "step": "mid"}
        axes.fill_between(seconds, low, high, usable, label="grade interval", **band)
        axes.plot(seconds[usable], grade[usable], ".", color=COLOURS["clean"], label="grade")
        axes.plot(seconds[~usable], grade[~usable], "x", color="#bbbbbb", label="blank or noisy")
        axes.set(ylabel="grade", ylim=(-0.4, len(run.classes) - 0.6))
        axes.set_title(printable(os.path.relpath(rows[0]["path"], root)), loc="left", fontsize=9)
        label_ticks(axes.yaxis, run.classes)
        if "quality" in rows[0]:
            right = axes.twinx()
            right.plot(
                seconds, [row["quality"] for row in rows], color=COLOURS["noisy"], linewidth=1
            )
            right.set_ylim(-0.1, 1.1)
            right.set_ylabel("quality", color=COLOURS["noisy"])
    axes.set_xlabel("seconds")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure, text(f"{len(shown)} of {len(videos)} video(s). Crosses count towards no grade.")


def occlusion(run: Run) -> tuple[Figure, str]:
    grader = Grader(run.model())
    pool = [i for i in run.graded_by_model() if is_usable(run.rows[i])] or run.graded_by_model()
    # For each of up to six predicted grades, the frame that the model is surest of.
    surest_last = sorted(pool, key=lambda i: run.probs[i].max())
    picks = sorted({int(run.probs[i].argmax()): i for i in surest_last}.items())[:6]
    if not picks:
        raise ValueError("no frame was readable")
    size = grader.preprocess.size
    covers = torch.zeros(49, 1, size, size)  # a 7 x 7 grid of squares that overlap by half
    for cover, (y, x) in zip(covers, itertools.product(range(7), repeat=2), strict=True):
        cover[:, y * size // 8 : (y + 2) * size // 8, x * size // 8 : (x + 2) * size // 8] = 1

    figure = Figure((8, 3.4), layout="constrained")
    grid, maps = figure.add_gridspec(2, max(len(picks), 4)), []
    for grade, i in picks:
        image = grader.view([decode(run.test[i].path, run.config)])
        probs = torch.tensor(grader.forward(torch.cat([image, image * (1 - covers.to(image))])))
        # Log-odds still move where a probability is stuck at 1.
        others = probs[:, torch.arange(probs.shape[1]) != grade].sum(dim=1)
        odds = probs[:, grade].clamp(min=1e-30).log() - others.clamp(min=1e-30).log()
        drops = odds[0] - odds[1:]  # (49,)
        maps.append((drops[:, None, None] * covers[:, 0]).sum(0) / covers[:, 0].sum(0))
    limit = max(0.1, *(float(drop.abs().max()) for drop in maps))
    for column, ((grade, i), drop) in enumerate(zip(picks, maps, strict=True)):
        above, below = (figure.add_subplot(grid[r, column], xticks=[], yticks=[]) for r in (0, 1))
        above.imshow(seen := as_seen(run.test[i].path, run.config))
        above.set_title(f"{run.classes[grade]}, p = {run.probs[i, grade]:.2f}", fontsize=8)
        below.imshow(seen.mean(axis=2), cmap="gray")
        heat = below.imshow(drop.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=0.7)
    figure.colorbar(heat, ax=figure.axes, label="fall in log-odds", shrink=0.7)
    return figure, text(
        f"The surest frame of each predicted grade{of_fold(run)}. Red marks where covering the "
        "frame lowers that grade's probability. Red on text, a border or an instrument suggests "
        "a shortcut."
    )


SECTIONS: dict[str, Callable[[Run], tuple[Figure, str]]] = {
    "Timelines": timelines,
    "Confusion matrix": confusion,
    "ROC curves": roc,
    "Reliability": reliability,
    "Learning curves": curves,
    "Clean and noisy frames by label": quality,
    "Cleanest, borderline and noisiest frames": frames,
    "Doubtful labels": suspects,
    "Most confident mistakes": mistakes,
    "Where the model looks": occlusion,
    "t-SNE of test features": tsne,
}


def multiply_adds(model: torch.nn.Module, size: int) -> int:
    """For one frame. Fused attention kernels would escape the count, so they are turned off."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


# The page. All text passes through `text` or `table`, which escape it.


def printable(words: Any) -> str:
    return str(words).encode(errors="backslashreplace").decode()  # a path need not be UTF-8


def text(words: Any, tag: str = "p", kind: str = "") -> str:
    return f"<{tag}{kind and f' class={kind}'}>{escape(printable(words))}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(text(cell, "th") for cell in header)]
    lines += ["".join(text(cell, "td") for cell in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f"<div class=table><table>{body}</table></div>"


def plain_words(run: Run) -> list[str]:
    """The opening sentences: what the figures support, and what they do not."""
    if "test" not in run.results:
        grades = Counter(row["prediction"] for row in run.rows if "review" not in row)
        marked = Counter(row["review"] for row in run.rows if "review" in row)
        reasons = ", ".join(f"{count:,} as {why}" for why, count in marked.items())
        others = ", ".join(f"{grades[g]:,} of grade {g}" for g in run.classes if grades[g])
        return [
            f"The model graded {len(run.rows):,} frames.",
            f"Marked for review: {reasons or 'none'}. The others: {others or 'none'}.",
            "No labels were scored, so nothing on this page says how often it is right.",
        ]
    test = run.figures()
    ends, counts = test["intervals"] or {}, np.array(test["confusion"])

    def share(key: str) -> str:
        around = " (95% interval {:.0%} to {:.0%})".format(*ends[key]) if key in ends else ""
        return f"{runs.flatten(test)[key]:.0%}{around}"

    commonest = counts.sum(axis=1).max() / test["n"]
    better = ends.get("accuracy", [0])[0] > commonest
    said = [
        f"The model gives the labelled grade to {share('accuracy')} of {test['n']:,} test frames.",
        f"Always answering the commonest grade would give {commonest:.0%}, so "
        + ("it does better than that." if better else "it is not shown to do better than that."),
    ]
    if "folds" in run.results:
        folds = len(run.results["folds"])
        said.append(f"This is a {folds}-fold cross-validation: each frame was held out once.")
    if None not in test.get("remission", {"none": None}).values():
        said.append(
            f"It recognises {share('remission_sensitivity')} of the remission frames (Mayo 0-1), "
            f"and {share('remission_specificity')} of those with active disease."
        )
    if "coverage" in test:
        said.append(
            f"Its grade intervals hold the label for {share('coverage')} of the frames, and span "
            f"{test['width']:.1f} of the {len(counts)} grades on average."
        )
    if test["resampled"] == "frames":
        said.append("No patients are known, so any that recur make these figures look too good.")
    else:
        count = len({frame.patient or frame.path.partition("#t=")[0] for frame in run.test})
        few = ", too few for the 95% intervals to be trusted" if count < 30 else ""
        said.append(f"The frames come from {count:,} patient(s){few}.")
    return [*said, "This holds for frames like these, and not for another hospital or endoscope."]


def headline(run: Run) -> str:
    splits = {name: run.results[name] for name in ("test", "val") if name in run.results}
    header = ["", *(f"{name}, {figures['n']} frames" for name, figures in splits.items())]
    rows = [
        [name, *(runs.show_with_interval(got, key) for got in splits.values())]
        for key, name in NAMES.items()
        if key in runs.flatten(splits["test"])
    ]
    for part in ("clean", "noisy", "procedures"):
        if all(part in got for got in splits.values()):
            found = [got[part] for got in splits.values()]
            rows.append([f"{part.capitalize()}: number", *(got["n"] for got in found)])
            for key in ("accuracy", "qwk"):
                cells = [runs.show_with_interval(got, key) for got in found]
                rows.append([f"{part.capitalize()}: {NAMES[key]}", *cells])
    flatters = " Validation chose the epoch and the calibration, so its figures flatter."
    return table(header, rows) + text(
        f"Brackets are 95% bootstrap intervals, resampling {splits['test']['resampled']}. They "
        f"leave out the variation between seeds.{flatters if 'val' in splits else ''}"
    )


def fold_table(run: Run) -> str:
    spread = run.results["spread"]
    rows = [
        [fold["fold"], fold["n"], *(runs.show(fold[key]) for key in spread)]
        for fold in run.results["folds"]
    ]
    means = [f"{runs.show(got['mean'])} ± {runs.show(got['sd'])}" for got in spread.values()]
    header = ["fold", "frames", *(NAMES[key] for key in spread)]
    return table(header, [*rows, ["mean ± SD", "", *means]])


def procedure_table(run: Run) -> str:
    columns = ["procedure", "patient", "label", "prediction", "usable", "frames", "review"]
    rows = data.read_rows(run.folder / "procedures.csv", run.classes, key="procedure")
    columns = [name for name in columns if any(name in row for row in rows)]
    cells = [[row.get(name, "") for name in columns] for row in rows]
    return table(columns, cells) + text(
        f"A procedure's grade is the highest that {run.config['share']:.0%} of its usable frames "
        "reach. This rule has not been validated on real procedures."
    )


def section(run: Run, title: str, draw: Callable[[Run], tuple[Figure, str]]) -> str:
    try:
        figure, below = draw(run)
    except Inapplicable:
        return ""
    except (OSError, ValueError, ImportError) as error:
        print(f"Left out {title}: {error}")
        return text(title, "h2") + text(f"Left out: {error}", kind="note")
    (run.folder / "figures").mkdir(exist_ok=True)
    most = 20_000 / figure.get_figheight()  # dots per inch, for the timelines of many videos
    for kind in ("png", "pdf"):
        with runs.atomic(run.folder / "figures" / f"{draw.__name__}.{kind}") as file:
            figure.savefig(file, format=kind, dpi=min(300, most))
    figure.savefig(png := io.BytesIO(), format="png", dpi=min(160, most))
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = f'<img alt="{title}" width="{figure.get_figwidth() * 110:.0f}" src="{source}">'
    return text(title, "h2") + image + below


def model_size(run: Run) -> str:
    try:
        model, about = run.model()
    except (OSError, ValueError) as error:
        return text(f"Left out: {error}", kind="note")
    parameters = sum(param.numel() for param in model.parameters())
    cost = multiply_adds(model, about["image_size"])
    row = [about["backbone"], f"{about['image_size']} px", f"{parameters / 1e6:.2f} M"]
    return table(
        ["backbone", "input", "parameters", "multiply-adds"], [[*row, f"{cost / 1e9:.3f} G"]]
    )


def write_report(folder: Path) -> Path:
    run = read_run(folder)
    title = f"CLoE report: {folder.resolve().name}"
    selected, warnings = run.results.get("selected"), run.results["warnings"]
    weights = (
        ", with the weights of epoch {epoch} ({phase} phase)".format(**selected) if selected else ""
    )
    opening = plain_words(run)
    if warnings:
        opening.append(f"Read the {len(warnings)} warning(s) below before you rely on this.")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{text(title, 'title')}<style>{PAGE_STYLE}</style>{text(title, 'h1')}",
        text(DEMO_NOTE.strip(), kind="note") if run.results["demo"] else "",
        text(" ".join(opening)),
        text(
            f"Stage {run.config['stage']} on {run.config['data']}{weights}. Thumbnails show frames "
            "as the model saw them. Research software, not a medical device."
        ),
        text("Results", "h2") + headline(run) if "test" in run.results else "",
        text("Folds", "h2") + fold_table(run) if "folds" in run.results else "",
        text("Leakage and other warnings", "h2"),
        *(text(warning, kind="note") for warning in warnings),
        "" if warnings else text("The run gave no warnings."),
    ]
    if (folder / "procedures.csv").exists():
        parts.append(text("Procedures", "h2") + procedure_table(run))
    with matplotlib.rc_context(PLOT_STYLE):
        parts += [section(run, name, draw) for name, draw in SECTIONS.items()]
    parts += [text("Model size", "h2"), model_size(run), text("Settings", "h2")]
    settings = table(["setting", "value"], [kv for kv in run.config.items() if kv[1] is not None])
    parts.append(f"<details><summary>config.json</summary>{settings}</details></html>")
    runs.write_text(folder / "report.html", "\n".join(parts))
    return folder / "report.html"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="the folder of a finished run of any stage but export"
    )
    folder = parser.parse_args().run
    with runs.plain_errors():
        print(
            f"Wrote {write_report(folder)}, and its figures as PNG and PDF in {folder / 'figures'}"
        )


if __name__ == "__main__":
    main()
