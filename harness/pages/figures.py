"""The report's figures. Each comes with the HTML to go below it, or raises why it is left out."""

import itertools
import os
import random
from collections.abc import Sequence
from typing import Any, cast

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from .. import data, metrics, models, run_tables, runs, terminal
from ..grading import ensemble, grader, procedures
from ..reading import decoding
from .markup import printable, table, text
from .results import Inapplicable, Run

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


def decode(name: str, config: dict[str, Any]) -> decoding.Decoded:
    """A frame as its run decoded it. `name` is a path, or a video's path and time."""
    try:
        return decoding.decode(name, config.get("image_size") or 224, config.get("trim", False))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} has moved or cannot be read") from error


def as_seen(name: str, config: dict[str, Any]) -> Any:
    """The pixels (size, size, 3) that the model saw of a frame, from 0 to 1."""
    pixels, aspect = decode(name, config)
    view = data.Preprocess(config.get("image_size") or 224, mean=[0, 0, 0], std=[1, 1, 1])
    (image,) = view(torch.tensor(pixels[None]), torch.tensor([aspect]))
    return image.permute(1, 2, 0).clamp(0, 1).numpy()


def of_fold(run: Run) -> str:
    return " of fold 0" if "folds" in run.results else ""


def grade_colours(classes: Sequence[Any]) -> Any:
    return matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(classes)))


def label_ticks(axis: Any, classes: Sequence[Any]) -> None:
    every = -(-len(classes) // FEW_CLASSES)
    axis.set_ticks(range(0, len(classes), every), map(str, classes[::every]))


def curves(run: Run) -> tuple[Figure, str]:
    if not run.trainings:
        raise Inapplicable("only training has a log")
    logs = [runs.read_log(folder) for folder in run.trainings]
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
        [label, got["support"], *map(terminal.show, [*map(got.get, columns), covered.get(label)])]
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
        axes.plot(false, true, color=colours[grade], label=f"{name}: {terminal.show(float(area))}")
        ends = (run.figures()["intervals"] or {}).get(f"auroc_{run.classes[grade]}")
        rows.append([name, terminal.show(float(area)), " to ".join(map(terminal.show, ends or []))])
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
    run.require_labels()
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
    model, batches = grader.Grader(run.model(), trim=run.config.get("trim")), []
    mean = isinstance(model.model, ensemble.Mean)
    head = models.head(model.model.members[0] if mean else model.model)  # type: ignore[index]
    head.register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten(1).cpu()))
    if unreadable := grader.errors(model.stream([run.test[i].path for i in chosen])):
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
        f"{', in the first fold' if mean else of_fold(run)}. Perplexity {perplexity}, learning "
        "rate 200, 1,000 iterations. Distances between clusters mean little."
    )


def mistakes(run: Run) -> tuple[Figure, str]:
    run.require_labels()
    wrong = [row for row in run.rows if row["prediction"] != row["label"]]
    if not wrong:
        raise ValueError("no test frame was misclassified")
    sure = [(cast(float, row.get(f"p_{row['prediction']}")), row) for row in wrong]
    pictures = [
        (procedures.frame_name(row), f"{row['label']} → {row['prediction']}\np = {p:.2f}")
        for p, row in sorted(sure, key=lambda pair: -pair[0])[:12]
    ]
    figure, files = by_sixes(pictures, run)
    return figure, text("Truth → prediction. A confident mistake may be a wrong label.") + files


def suspects(run: Run) -> tuple[Figure, str]:
    if "folds" not in run.results:
        raise Inapplicable("only a cross-validation predicts every frame")
    pictures = [
        (row["path"], f"{row['label']} → {row['prediction']}\ndoubt {float(row['doubt']):.2f}")
        for row in run_tables.read_rows(run.folder / "suspects.csv", run.classes)[:12]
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
    # Margins in inches, set by hand: a layout engine takes minutes over hundreds of axes.
    height, left = 0.7 + 1.4 * len(shown), 0.55 + 0.08 * max(len(str(c)) for c in run.classes)
    figure = Figure((8, height))
    figure.subplots_adjust(min(left / 8, 0.5), 0.8 / height, 0.98, 1 - 0.3 / height, hspace=0.6)
    root = os.path.commonpath([os.path.dirname(rows[0]["path"]) for rows in shown])
    for axes, rows in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
        seconds = np.array([row["seconds"] for row in rows])
        grade, low, high = (
            np.array([run.classes.index(row.get(column, row["prediction"])) for row in rows])
            for column in ("prediction", "low", "high")
        )
        usable = np.array([procedures.is_usable(row) for row in rows])
        band = {"color": COLOURS["clean"], "alpha": 0.2, "linewidth": 0, "step": "mid"}
        axes.fill_between(seconds, low, high, usable, label="grade interval", **band)
        axes.plot(seconds[usable], grade[usable], ".", color=COLOURS["clean"], label="grade")
        axes.plot(seconds[~usable], grade[~usable], "x", color="#bbbbbb", label="blank or noisy")
        axes.set(ylabel="grade", ylim=(-0.4, len(run.classes) - 0.6))
        axes.set_title(
            printable(os.path.relpath(rows[0]["path"], root)), loc="left", fontsize=9, y=1
        )
        label_ticks(axes.yaxis, run.classes)
        axes.locator_params("x", nbins=5)
        if "quality" in rows[0]:
            scaled = [row["quality"] * (len(run.classes) - 1) for row in rows]
            label = "quality: 0 at the lowest grade, 1 at the highest"
            axes.plot(seconds, scaled, color=COLOURS["noisy"], linewidth=1, label=label)
    axes.set_xlabel("seconds")
    figure.legend(*axes.get_legend_handles_labels(), loc="lower center", ncols=4, frameon=False)
    return figure, text(f"{len(shown)} of {len(videos)} video(s). Crosses count towards no grade.")


def occlusion(run: Run) -> tuple[Figure, str]:
    model = grader.Grader(run.model())
    pool = [
        i for i in run.graded_by_model() if procedures.is_usable(run.rows[i])
    ] or run.graded_by_model()
    # For each of up to six predicted grades, the frame that the model is surest of.
    surest_last = sorted(pool, key=lambda i: run.probs[i].max())
    picks = sorted({int(run.probs[i].argmax()): i for i in surest_last}.items())[:6]
    if not picks:
        raise ValueError("no frame was readable")
    size = model.preprocess.size
    covers = torch.zeros(49, 1, size, size)  # a 7 x 7 grid of squares that overlap by half
    for cover, (y, x) in zip(covers, itertools.product(range(7), repeat=2), strict=True):
        cover[:, y * size // 8 : (y + 2) * size // 8, x * size // 8 : (x + 2) * size // 8] = 1

    figure = Figure((8, 3.4), layout="constrained")
    grid, maps = figure.add_gridspec(2, max(len(picks), 4)), []
    for grade, i in picks:
        image = model.view([decode(run.test[i].path, run.config)])
        probs = torch.tensor(model.forward(torch.cat([image, image * (1 - covers.to(image))])))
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
