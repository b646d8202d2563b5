"""The report: one page about a finished run, with its figures embedded."""

import base64
import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .. import run_tables, runs, settings, terminal
from . import figures
from .markup import table, text
from .results import Inapplicable, Run, read_run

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
NAMES = {key: name[0].upper() + name[1:] for key, name in terminal.NAMES.items()}
SECTIONS: dict[str, Callable[[Run], tuple[Figure, str]]] = {
    "Timelines": figures.timelines,
    "Confusion matrix": figures.confusion,
    "ROC curves": figures.roc,
    "Reliability": figures.reliability,
    "Learning curves": figures.curves,
    "Clean and noisy frames by label": figures.quality,
    "Cleanest, borderline and noisiest frames": figures.frames,
    "Doubtful labels": figures.suspects,
    "Most confident mistakes": figures.mistakes,
    "Where the model looks": figures.occlusion,
    "t-SNE of test features": figures.tsne,
}


def multiply_adds(model: torch.nn.Module, size: int) -> int:
    """For one frame. Fused attention kernels would escape the count, so they are turned off."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


def plain_words(run: Run) -> list[str]:
    """The opening sentences: what the figures support, and what they do not."""
    if "test" not in run.results:
        grades = Counter(row["prediction"] for row in run.rows if "review" not in row)
        marked = Counter(row["review"] for row in run.rows if "review" in row)
        reasons = ", ".join(f"{count:,} as {why}" for why, count in marked.items())
        others = ", ".join(f"{grades[g]:,} of grade {g}" for g in run.classes if grades[g])
        return [
            f"The model graded {len(run.rows):,} frames.",
            f"Marked for review: {reasons or 'none'}. Not marked: {others or 'none'}.",
            "No labels were scored, so nothing on this page says how often it is right.",
        ]
    test = run.figures()
    ends, counts = test["intervals"] or {}, np.array(test["confusion"])

    def share(key: str) -> str:
        around = " (95% interval {:.0%} to {:.0%})".format(*ends[key]) if key in ends else ""
        return f"{terminal.flatten(test)[key]:.0%}{around}"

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
    if test["resampled"] != "patients":
        said.append("No patients are known, so any that recur make these figures look too good.")
    else:
        count = len({frame.patient or frame.path.partition("#t=")[0] for frame in run.test})
        few = ", too few for the 95% intervals to be trusted" if count < 30 else ""
        said.append(f"The frames come from {count:,} patient(s){few}.")
    return [*said, "This holds for frames like these, and not for another hospital or endoscope."]


def headline(run: Run) -> str:
    splits = {
        name: run.results[name] for name in ("test", "val", "held_out") if name in run.results
    }
    header = ["", *(f"{name}, {got['n']} frames" for name, got in splits.items())]
    rows = [
        [NAMES[key], *(terminal.show_with_interval(got, key) for got in splits.values())]
        for key in terminal.worth_showing(run.classes)
        if key in terminal.flatten(splits["test"])
    ]
    for part in ("clean", "noisy", "procedures"):
        if all(part in got for got in splits.values()):
            found = [got[part] for got in splits.values()]
            rows.append([f"{part.capitalize()}: number", *(got["n"] for got in found)])
            for key in ("accuracy", "qwk"):
                cells = [terminal.show_with_interval(got, key) for got in found]
                rows.append([f"{part.capitalize()}: {NAMES[key]}", *cells])
    flatters = " Validation chose the epoch and the calibration, so its figures flatter."
    held_out = " held_out is the mean of the folds, on the named test split." * (
        "held_out" in splits
    )
    return table(header, rows) + text(
        f"Brackets are 95% bootstrap intervals, resampling {splits['test']['resampled']}. They "
        f"leave out the variation between seeds.{flatters if 'val' in splits else ''}{held_out}"
    )


def rater_table(run: Run) -> str:
    splits = [name for name in ("test", "val", "held_out") if "raters" in run.results.get(name, {})]
    rows = []
    for name in splits:
        got = run.results[name]["raters"]
        shown = [terminal.show(got[key]) for key in ("rater_qwk", "model_qwk", "difference")]
        rows.append([name, got["n"], *shown, " to ".join(map(terminal.show, got["interval"]))])
    header = ["split", "frames", "raters' QWK", "model's QWK", "difference", "95% interval"]
    caption = text(
        "On frames with two grades or more, each rater and the model are compared with the median "
        "of the other raters. This is fair only if those frames were chosen at random."
    )
    return text("Raters", "h2") + table(header, rows) + caption if rows else ""


def fold_table(run: Run) -> str:
    shown = terminal.worth_showing(run.classes)
    spread = {key: got for key, got in run.results["spread"].items() if key in shown}
    rows = [
        [fold["fold"], fold["n"], *(terminal.show(fold[key]) for key in spread)]
        for fold in run.results["folds"]
    ]
    means = [
        f"{terminal.show(got['mean'])} ± {terminal.show(got['sd'])}" for got in spread.values()
    ]
    header = ["fold", "frames", *(NAMES[key] for key in spread)]
    return table(header, [*rows, ["mean ± SD", "", *means]])


def procedure_table(run: Run) -> str:
    columns = ["procedure", "patient", "label", "prediction", "usable", "frames", "review"]
    rows = run_tables.read_rows(run.folder / "procedures.csv", run.classes, key="procedure")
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
    png = (run.folder / "figures" / f"{draw.__name__}.png").read_bytes()
    if most > 160:  # the page needs less detail than print does
        figure.savefig(smaller := io.BytesIO(), format="png", dpi=160)
        png = smaller.getvalue()
    source = "data:image/png;base64," + base64.b64encode(png).decode()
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
    if selected and selected["epoch"] is None:
        weights = ", with the mean of a cross-validation's folds"
    opening = plain_words(run)
    if warnings:
        opening.append(f"Read the {len(warnings)} warning(s) below before you rely on this.")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{text(title, 'title')}<style>{PAGE_STYLE}</style>{text(title, 'h1')}",
        text(terminal.DEMO_NOTE.strip(), kind="note") if run.results["demo"] else "",
        text(" ".join(opening)),
        text(
            f"Stage {run.config['stage']} on {run.config['data']}{weights}. Thumbnails show frames "
            "as the model saw them. Research software, not a medical device."
        ),
        text("Results", "h2") + headline(run) if "test" in run.results else "",
        rater_table(run),
        text("Folds", "h2") + fold_table(run) if "folds" in run.results else "",
        text("Leakage and other warnings", "h2"),
        *(text(warning, kind="note") for warning in warnings),
        "" if warnings else text("The run gave no warnings."),
    ]
    if (folder / "procedures.csv").exists():
        parts.append(text("Procedures", "h2") + procedure_table(run))
    with matplotlib.rc_context(figures.PLOT_STYLE):
        parts += [section(run, name, draw) for name, draw in SECTIONS.items()]
    parts += [text("Model size", "h2"), model_size(run), text("Settings", "h2")]
    applied = table(["setting", "value"], settings.applied(run.config).items())
    parts.append(f"<details><summary>From config.json</summary>{applied}</details></html>")
    runs.write_text(folder / "report.html", "\n".join(parts))
    return folder / "report.html"
