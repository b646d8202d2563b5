"""The report's plots. Each comes with the HTML to go below it, or raises why it is left out."""

import itertools
import random
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from .. import InputError, data, metrics, models, terminal
from ..grading import ensemble, grader, procedures
from ..reading import decoding
from ..runs import records, run_folder
from . import entries, galleries
from .markup import items, printable, table, text
from .results import Finished, Inapplicable

FEW_CLASSES = 14  # more than these cannot each be labelled in a figure
TSNE_FRAMES = 1000
MOST_VIDEOS = 200  # that one figure can hold
_PER_CLASS = ("precision", "recall", "specificity", "f1")
COLOURS = {"clean": "#0072b2", "all": "#999999", "noisy": "#e69f00"}  # safe for colour blindness
PLOT_STYLE: Any = {
    "text.parse_math": False,  # a $ in a class name is text
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def of_fold(run: Finished) -> str:
    return " of fold 0" if "folds" in run.results else ""


def grade_colours(classes: Sequence[Any]) -> Any:
    return matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(classes)))


def label_ticks(axis: Any, classes: Sequence[Any]) -> None:
    every = -(-len(classes) // FEW_CLASSES)
    names = [textwrap.fill(str(label), 20) for label in classes[::every]]
    is_crowded = axis.axis_name == "x" and sum(map(len, names)) > 24
    turned = {"rotation": 90, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    axis.set_ticks(range(0, len(classes), every), names, **turned if is_crowded else {})


def curves(run: Finished) -> tuple[Figure, str]:
    if not run.trainings:
        raise Inapplicable("only training has a log")
    logs = [run_folder.read_log(folder) for folder in run.trainings]
    selected = [got["epoch"] for got in run.results.get("folds") or [run.results["selected"]]]
    figure = Figure((8, 2.8), layout="constrained")
    titles = {"loss": "training loss", "val_accuracy": "validation accuracy"}
    if "qwk" in terminal.worth_showing(run.classes):
        titles["val_qwk"] = "validation QWK"
    for axes, (key, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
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
    return figure, text(
        "An epoch is one pass over the training data. The ring marks the epoch whose model was "
        f"kept. Each phase starts from the best model of the phase before.{folds}"
    )


def confusion(run: Finished) -> tuple[Figure, str]:
    test = records.headline(run.final().figures())
    counts = np.array(test["confusion"])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    longest = min(max(len(str(label)) for label in run.classes), 20)
    side = min(max(3.6, 0.5 * len(counts)), 7) + longest / 12
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (i, j), share in np.ndenumerate(shares) if len(counts) <= FEW_CLASSES else ():
        colour = "white" if share > 0.55 else "black"
        axes.text(j, i, f"{counts[i, j]}\n{share:.0%}", ha="center", va="center", color=colour)
    label_ticks(axes.xaxis, run.classes)
    label_ticks(axes.yaxis, run.classes)
    axes.set(xlabel="the model's answer", ylabel="label")
    rows = [
        [label, got["support"], *(terminal.show(got[key]) for key in _PER_CLASS)]
        for label, got in test["per_class"].items()
    ]
    header = ["label", test["unit"], *_PER_CLASS]
    if covered := test.get("coverage_by_grade"):
        header.append("coverage")
        rows = [[*row, terminal.show(covered[str(row[0])])] for row in rows]
    caption = text(
        f"Each row holds the test {test['unit']} with one label, and each column those with one "
        "answer of the model. The diagonal is where the two agree."
    )
    return figure, caption + table(header, rows)


def roc(run: Finished) -> tuple[Figure, str]:
    labels, colours = run.labels(), grade_colours(run.classes)
    figure = Figure((5.6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="1 - specificity", ylabel="sensitivity")
    axes.plot([0, 1], [0, 1], ":", color="#999999")
    rows = []
    for grade in range(1, len(run.classes), -(-len(run.classes) // FEW_CLASSES)):
        name, area = f"{run.classes[grade]} or above", metrics.auroc(labels, run.probs, grade)
        false, true = metrics.roc(labels, run.probs, grade)
        label = f"{textwrap.fill(name, 20)}: {terminal.show(float(area))}"
        axes.plot(false, true, color=colours[grade], label=label)
        ends = (run.figures()["intervals"] or {}).get(f"auroc_{run.classes[grade]}")
        rows.append([name, terminal.show(float(area)), " to ".join(map(terminal.show, ends or []))])
    figure.legend(loc="outside right center", title="AUROC", frameon=False)
    caption = text(
        "How well the model separates each class, and those above it, from the rest. The area "
        "under the curve (AUROC) is 1 if it does so perfectly, and 0.5 at chance."
    )
    return figure, caption + table(["class", "AUROC", "95% interval"], rows)


def reliability(run: Finished) -> tuple[Figure, str]:
    counts, stated, found = metrics.reliability(run.labels(), run.probs)
    figure = Figure((7, 3.2), layout="constrained")
    axes, bars = figure.subplots(1, 2)
    axes.plot([0, 1], [0, 1], ":", color="#999999")
    axes.plot(stated[counts > 0], found[counts > 0], "o-", color=COLOURS["clean"], clip_on=False)
    axes.set(xlabel="highest probability", ylabel="share that is right", xlim=(0, 1), ylim=(0, 1))
    bars.bar_label(bars.bar(np.arange(10) / 10 + 0.05, counts, 0.09, color=COLOURS["all"]))
    bars.set(xlabel="highest probability", ylabel="frames")
    return figure, text(
        "Where the line is below the diagonal, the model is right less often than it claims. A "
        "point with few frames says little."
    )


def quality(run: Finished) -> tuple[Figure, str]:
    run.require_labels()
    scores, tau = galleries.quality_scores(run), run.config["tau"]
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
    histogram.axvline(tau, color="#222222", linestyle="--", label="threshold")
    histogram.set(xlabel="quality score", ylabel="frames")
    for axes in (bars, histogram):
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure, text(
        f"All {len(scores)} frames that have a quality score. A frame is clean if its score "
        f"reaches the threshold, {tau:g}."
    )


def tsne(run: Finished) -> tuple[Figure, str]:
    labels, pool = run.labels(), run.graded_by_model()
    if any("seconds" in row for row in run.rows):
        raise Inapplicable("a video's frames are too alike for t-SNE")
    chosen = sorted(random.Random(0).sample(pool, min(len(pool), TSNE_FRAMES)))
    model, batches = grader.Grader(run.model(), trim=run.config["trim"]), []
    mean = isinstance(model.model, ensemble.Mean)
    head = models.heads(model.networks[0])[0]
    head.register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten(1).cpu()))
    if unreadable := grader.errors(model.stream([run.test[i].path for i in chosen])):
        raise InputError(f"{data.examples(unreadable, 1)} moved or cannot be read")
    features = torch.cat(batches).numpy()
    if len(np.unique(features, axis=0)) < 5:
        raise InputError("t-SNE needs at least five test frames whose features differ")
    perplexity = min(30, (len(features) - 1) // 3)
    solver = TSNE(perplexity=perplexity, learning_rate=200, max_iter=1000, random_state=0)
    points = solver.fit_transform(features / features.std())
    figure = Figure((5, 4), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    for i, colour in enumerate(grade_colours(run.classes)):
        x, y = points[labels[chosen] == i].T
        axes.scatter(x, y, s=14, color=colour, label=textwrap.fill(str(run.classes[i]), 16))
    if len(run.classes) <= FEW_CLASSES:
        figure.legend(loc="outside right center", title="truth", frameon=False)
    which = f"a random sample of {len(chosen):,} of the" if len(chosen) < len(pool) else "all"
    return figure, text(
        "Frames that look alike to the model lie close together. The points are the input of its "
        f"last layer, for {which} {len(pool):,} test frames"
        f"{', in the first fold' if mean else of_fold(run)}. Perplexity {perplexity}, learning "
        "rate 200, 1,000 iterations. Distances between clusters mean little."
    )


def timelines(run: Finished) -> tuple[Figure, str]:
    """All videos in one plot, for a paper. The page has each one's timeline beside its entry."""
    timed = (row for row in run.rows if "seconds" in row)
    clips = {path: list(rows) for path, rows in itertools.groupby(timed, lambda row: row["path"])}
    if not clips:
        raise Inapplicable("there are no videos")
    names = entries.short_names(list(clips)[:MOST_VIDEOS])
    figure = Figure((8, 1.2 + 0.14 * len(names)), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylim=(len(names), -1))
    usable = [
        (y, r) for y, path in enumerate(names) for r in clips[path] if procedures.is_usable(r)
    ]
    for grade, colour in zip(run.classes, grade_colours(run.classes), strict=True):
        points = [(row["seconds"], y) for y, row in usable if row["prediction"] == grade]
        axes.plot(*np.reshape(points, (-1, 2)).T, "s", color=colour, markersize=5, label=f"{grade}")
    axes.set_yticks(range(len(names)), [printable(name)[-40:] for name in names.values()])
    figure.legend(loc="outside right upper", title="grade", frameon=False)
    return figure, text(f"The usable frames of {len(names)} of {len(clips)} video(s).")


def occlusion(run: Finished) -> tuple[Figure, str]:
    model = grader.Grader(run.model(), trim=run.config["trim"], decide=run.config["decide"])
    rows = [run.rows[i] for i in run.graded_by_model()]
    rows.sort(key=galleries.sureness, reverse=True)
    has_labels = "test" in run.results and not run.by_procedure
    if has_labels and (wrong := [row for row in rows if row["prediction"] != row["label"]]):
        picks = galleries.varied(wrong, 4)
        which = f"These are the most confident mistakes{of_fold(run)}, as label → answer."
    else:
        usable = [row for row in rows if run.is_quality or procedures.is_usable(row)] or rows
        surest = {row["prediction"]: row for row in reversed(usable)}
        picks = [surest[grade] for grade in run.classes if grade in surest][:6]
        which = (
            f"These are the frames of which the model{of_fold(run)} is surest, one for each answer."
        )
    if not picks:
        raise InputError("no frame was readable")

    figure = Figure((8, 4), layout="constrained")
    grid = figure.add_gridspec(2, max(len(picks), 4))
    names = list(map(procedures.frame_name, picks))
    for column, (row, name) in enumerate(zip(picks, names, strict=True)):
        above, below = (figure.add_subplot(grid[r, column], xticks=[], yticks=[]) for r in (0, 1))
        galleries.decode(name, run.config)  # to say so, if it has moved
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the page itself says that a demo is one
            below.imshow(model.explain(name))
        above.imshow(decoding.picture(name, run.config["trim"]))
        answer = f"{row['label']} → {row['prediction']}" if has_labels else row["prediction"]
        title = textwrap.fill(f"No. {column + 1}: {answer}", 20)
        above.set_title(f"{title}\n{galleries.sureness(row):.0%} sure", fontsize=8)
    caption = text(
        f"{which} In the lower row, red marks the parts that the answer relies on: covering them "
        "makes the model less sure. Blue parts speak against the answer, and the model does not "
        "see the dark margins. Red on text, a border or an instrument suggests that it has learned "
        "the wrong thing."
    )
    return figure, caption + items(names, "ol")
