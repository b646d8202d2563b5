"""Draw a finished run's figures, and write RUN/report.html: one page that needs no network."""

import argparse
import base64
import io
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import ImageOps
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
    from grader import Grader, errors, probabilities
    from harness.terminal import DEMO_NOTE
else:
    from . import data, loader, metrics, models, runs
    from .grader import Grader, errors, probabilities
    from .harness.terminal import DEMO_NOTE

FEW_CLASSES = 14  # more than these cannot each be labelled in a figure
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
       color: #222; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
img { max-width: 100% }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em .9em .2em 0; text-align: left; border-bottom: 1px solid #eee }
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
}


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    results: dict[str, Any]  # metrics.json
    test: list[data.Frame]
    probs: Any  # (test frames, K)
    scored: list[data.Frame]  # the frames that have a quality score

    @property
    def classes(self) -> list[Any]:
        return self.results["classes"]

    def model(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        if self.config["stage"] in runs.TRAINING_STAGES:
            return models.load_model(self.folder / "model.pt")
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


def read_run(folder: Path) -> Run:
    config = runs.read_config(folder)
    if not config or not runs.is_finished(folder):
        raise ValueError(
            f"there is no {folder / 'metrics.json'}. Pass the folder of a finished training run or "
            "eval."
        )
    try:
        results = json.loads((folder / "metrics.json").read_bytes())
        classes = results["classes"]
        rows = data.read_rows(folder / "predictions.csv", classes)
        test = frames = data.frames_of(rows)
        probs = probabilities(rows, classes)
        if config["stage"] == "mes":  # a quality run has scored only its test frames
            frames = data.frames_of(data.read_rows(folder / "frames.csv", classes))
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"{folder} is not as its run wrote it ({error}). Restore it.") from error
    return Run(folder, config, results, test, probs, [f for f in frames if f.quality is not None])


def label_ticks(axis: Any, classes: Sequence[Any]) -> None:
    every = -(-len(classes) // FEW_CLASSES)
    axis.set_ticks(range(0, len(classes), every), map(str, classes[::every]))


# The figures. Each comes with the HTML to go below it, or raises the reason to leave it out.


def curves(run: Run) -> tuple[Figure, str]:
    if run.config["stage"] == "eval":
        raise ValueError("an evaluation has no training log")
    log = runs.read_log(run.folder)
    figure = Figure((8, 2.8), layout="constrained")
    titles = {"loss": "training loss", "val_accuracy": "validation accuracy"}
    titles["val_qwk"] = "validation QWK"
    selected = run.results["selected"]["epoch"]
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for phase, lines in itertools.groupby(log, lambda line: line["phase"]):
            epochs, values = np.array([(line["epoch"], line[key]) for line in lines], float).T
            shade = {"color": COLOURS[phase], "alpha": 0.2, "linewidth": 0}
            axes.axvspan(epochs[0] - 0.5, epochs[-1] + 0.5, label=f"{phase} frames", **shade)
            axes.plot(epochs, values, ".-", color="#222222", linewidth=1)
        axes.axvline(selected, color="#d55e00", linestyle="--", label="selected epoch")
        axes.set(xlabel="epoch", title=title, xlim=(0.5, len(log) + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    return figure, text("A new phase starts from the best weights of the one before.")


def confusion(run: Run) -> tuple[Figure, str]:
    counts = np.array(run.results["test"]["confusion"])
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
    rows = [
        [label, got["support"], *(runs.show(got[column]) for column in columns)]
        for label, got in run.results["test"]["per_class"].items()
    ]
    caption = text("Test frames, and their share of each row.")
    return figure, caption + table(["class", "frames", *columns], rows)


def quality_scores(run: Run) -> Any:
    if not run.scored:
        raise ValueError("this run has no quality scores")
    return np.array([frame.quality for frame in run.scored])


def quality(run: Run) -> tuple[Figure, str]:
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


def gallery(rows: Sequence[tuple[str, Sequence[tuple[str, str]]]]) -> tuple[Figure, str]:
    """Named rows of up to six (path, title) thumbnails, and the list of their files."""
    figure = Figure((8, 1.7 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 6)
    files = []
    for i, (name, pictures) in enumerate(rows):
        for j, (path, title) in enumerate(pictures):
            try:
                image = loader.read_image(path, 256)
            except (OSError, ValueError) as error:
                raise ValueError(f"{path} has moved or cannot be read") from error
            axes = figure.add_subplot(grid[i, j], xticks=[], yticks=[], frame_on=False)
            axes.imshow(ImageOps.pad(image, (256, 256), color="white"))
            axes.set_title(title, fontsize=8)
            axes.set_ylabel("" if j else name)
            files.append([f"{name} {title}", path])
    return figure, f"<details><summary>Files</summary>{table(['frame', 'file'], files)}</details>"


def frames(run: Run) -> tuple[Figure, str]:
    scores, tau = quality_scores(run), run.config["tau"]
    nearest = sorted(abs(scores - tau).argsort()[:6], key=lambda i: -scores[i])
    picks = {"cleanest": (-scores).argsort(), "borderline": nearest, "noisiest": scores.argsort()}
    figure, files = gallery(
        [
            (name, [(run.scored[i].path, f"score {scores[i]:.3f}") for i in order[:6]])
            for name, order in picks.items()
        ]
    )
    advice = f"If the frames nearest to tau = {tau:g} look clearly clean or noisy, move --tau."
    return figure, text(advice) + files


def tsne(run: Run) -> tuple[Figure, str]:
    model, about = run.model()
    batches = []
    models.head(model).register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten(1).cpu()))
    if unreadable := errors(Grader((model, about)).stream([frame.path for frame in run.test])):
        raise ValueError(f"{data.examples(unreadable, 1)} moved or cannot be read")
    features = torch.cat(batches).numpy()
    if len(np.unique(features, axis=0)) < 5:
        raise ValueError("t-SNE needs at least five test frames whose features differ")
    perplexity = min(30, (len(features) - 1) // 3)
    solver = TSNE(perplexity=perplexity, learning_rate=200, max_iter=1000, random_state=0)
    points = solver.fit_transform(features / features.std())
    labels = data.class_indices(run.test, run.classes).numpy()
    figure = Figure((5, 4), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(run.classes)))
    for i, label in enumerate(run.classes):
        x, y = points[labels == i].T
        axes.scatter(x, y, s=14, color=colours[i], label=str(label))
    if len(run.classes) <= FEW_CLASSES:
        figure.legend(loc="outside right center", title="truth", frameon=False)
    return figure, text(
        f"The input of the model's last layer for each test frame. Perplexity {perplexity}, "
        "learning rate 200, 1,000 iterations. Distances between clusters mean little."
    )


def mistakes(run: Run) -> tuple[Figure, str]:
    predicted = metrics.decide(run.probs, run.config.get("decide", "argmax"))
    confidence = run.probs[np.arange(len(predicted)), predicted]
    wrong = [
        (run.test[i].path, f"{run.test[i].label} → {label}\np = {confidence[i]:.2f}")
        for i in (-confidence).argsort()
        if (label := run.classes[predicted[i]]) != run.test[i].label
    ][:12]
    if not wrong:
        raise ValueError("no test frame was misclassified")
    figure, files = gallery([("", wrong[at : at + 6]) for at in range(0, len(wrong), 6)])
    return figure, text("Truth → prediction. A confident mistake may be a wrong label.") + files


SECTIONS: dict[str, Callable[[Run], tuple[Figure, str]]] = {
    "Learning curves": curves,
    "Confusion matrix": confusion,
    "Clean and noisy frames by label": quality,
    "Cleanest, borderline and noisiest frames": frames,
    "t-SNE of test features": tsne,
    "Most confident mistakes": mistakes,
}


def multiply_adds(model: torch.nn.Module, size: int) -> int:
    """For one frame. Fused attention kernels would escape the count, so they are turned off."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


# The page. All text passes through `text` or `table`, which escape it.


def text(words: Any, tag: str = "p", kind: str = "") -> str:
    printable = str(words).encode(errors="backslashreplace").decode()  # a path need not be UTF-8
    return f"<{tag}{kind and f' class={kind}'}>{escape(printable)}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(text(cell, "th") for cell in header)]
    lines += ["".join(text(cell, "td") for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def headline(run: Run) -> str:
    splits = {name: run.results[name] for name in ("test", "val") if name in run.results}

    def cell(figures: dict[str, Any], key: str) -> str:
        ends = (figures["intervals"] or {}).get(key)
        return runs.show(figures[key]) + (f" [{', '.join(map(runs.show, ends))}]" if ends else "")

    header = ["", *(f"{name}, {figures['n']} frames" for name, figures in splits.items())]
    rows = [[name, *(cell(got, key) for got in splits.values())] for key, name in NAMES.items()]
    for part in ("remission", "clean", "noisy"):
        if all(part in got for got in splits.values()):
            for key in splits["test"][part]:
                cells = [got[part][key] for got in splits.values()]
                name = (
                    f"{part.capitalize()}: {'frames' if key == 'n' else key.replace('qwk', 'QWK')}"
                )
                rows.append([name, *(cells if key == "n" else map(runs.show, cells))])
    return table(header, rows) + text(
        f"Brackets are 95% bootstrap intervals, resampling {splits['test']['resampled']}. They "
        "leave out the variation between seeds. Validation chose the epoch, so its figures flatter."
    )


def section(run: Run, title: str, draw: Callable[[Run], tuple[Figure, str]]) -> str:
    try:
        figure, below = draw(run)
    except (OSError, ValueError) as error:
        print(f"Left out {title}: {error}")
        return text(title, "h2") + text(f"Left out: {error}", kind="note")
    (run.folder / "figures").mkdir(exist_ok=True)
    for kind in ("png", "pdf"):
        with runs.atomic(run.folder / "figures" / f"{draw.__name__}.{kind}") as file:
            figure.savefig(file, format=kind, dpi=300)
    figure.savefig(png := io.BytesIO(), format="png", dpi=160)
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
    selected = run.results["selected"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{text(title, 'title')}<style>{PAGE_STYLE}</style>{text(title, 'h1')}",
        text(DEMO_NOTE.strip(), kind="note") if run.results["demo"] else "",
        text(
            f"Stage {run.config['stage']} on {run.config['data']}, with the weights of epoch "
            f"{selected['epoch']} ({selected['phase']} phase). Research software, not a medical "
            "device."
        ),
        text("Results", "h2") + headline(run),
        text("Leakage and other warnings", "h2"),
        *(text(warning, kind="note") for warning in run.results["warnings"]),
        "" if run.results["warnings"] else text("The run gave no warnings."),
    ]
    with matplotlib.rc_context(PLOT_STYLE):
        parts += [section(run, name, draw) for name, draw in SECTIONS.items()]
    parts += [text("Model size", "h2"), model_size(run), text("Settings", "h2")]
    settings = table(["setting", "value"], [kv for kv in run.config.items() if kv[1] is not None])
    parts.append(f"<details><summary>config.json</summary>{settings}</details></html>")
    runs.write_text(folder / "report.html", "\n".join(parts))
    return folder / "report.html"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished training run or eval")
    folder = parser.parse_args().run
    with runs.plain_errors():
        print(
            f"Wrote {write_report(folder)}, and its figures as PNG and PDF in {folder / 'figures'}"
        )


if __name__ == "__main__":
    main()
