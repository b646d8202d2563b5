"""The report: one page about a finished run, with its figures embedded."""

import io
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .. import files, models, settings, terminal, train
from ..grading import baseline, ensemble
from ..runs import records, run_folder
from ..runs.records import Scores
from . import entries, figures, galleries, words
from .markup import anchor, heading, image, items, table, text
from .results import Finished, Inapplicable, read_run

PAGE_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
h2, h3, p:has(+ :is(h3, figure, .gallery)), h2 + p { break-after: avoid; break-inside: avoid }
img { max-width: 100%; max-height: 22cm; object-fit: contain }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em .9em .2em 0; text-align: left; border-bottom: 1px solid #eee }
figure { margin: 0 }
figcaption, details, nav { font-size: .9em }
nav ul { columns: 16em }
li, details td + td, .files td:last-child, figcaption, h1, h3 { overflow-wrap: anywhere }
figure, tr, nav, .head, .entry, .gallery { break-inside: avoid }
.lead { font-size: 1.25em; font-weight: 600 }
.table { overflow-x: auto }
.files td:last-child { min-width: 16em }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(8em, 1fr)); gap: .6em }
.gallery img { width: 100% }
@media screen and (max-width: 600px) {
  table { font-size: .8em }
  th, td { padding-right: .5em }
  .wide img { min-width: 640px }
}
/* An animation that follows the scrolling applies only where there is something to scroll. */
.table::before { content: ""; display: block; font-size: .8em; animation: hint;
                 animation-timeline: scroll(nearest inline) }
@keyframes hint { from, to { content: "Scroll sideways to see all \\2192" } }
.note { background: #fff6e0; padding: .5em 1em; white-space: pre-wrap }
.entry { margin: 1em 0; padding: .3em 0 .3em .8em; border-left: 5px solid #ddd }
.entry h3, .entry p { margin: 0 }
.flagged { border-color: #c00 }
.wrong { border-color: #c00; background: #fdecec }
.unsure { border-color: #e69f00 }
.pictures { display: flex; flex-wrap: wrap; gap: .3em 1em; margin-top: .4em }
.worst { width: 220px }
.timeline { flex: 1 1 300px; max-width: 480px }
@media print {
  body { font-size: 10.5pt; margin: 0 }
  .table { overflow: visible }
  .table::before { display: none }
  h2:has(+ p + .entry) { break-before: page }
  details::details-content { content-visibility: visible }
}
"""
MOST_STILLS = 200
NAMES = {key: name[0].upper() + name[1:] for key, name in terminal.NAMES.items()}
SECTIONS: dict[str, Callable[[Finished], tuple[Figure, str]]] = {
    "Timelines": figures.timelines,
    "Confusion matrix": figures.confusion,
    "ROC curves": figures.roc,
    "Reliability": figures.reliability,
    "Learning curves": figures.curves,
    "Clean and noisy frames by label": figures.quality,
    "Cleanest, borderline and noisiest frames": galleries.frames,
    "Doubtful labels": galleries.suspects,
    "Most confident mistakes": galleries.mistakes,
    "Unfamiliar frames": galleries.unfamiliar,
    "Where the model looks": figures.occlusion,
    "t-SNE of test features": figures.tsne,
}


def multiply_adds(model: torch.nn.Module, size: int) -> int:
    """For one frame. Fused attention kernels would escape the count, so they are turned off."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


def _splits(run: Finished) -> dict[str, Scores]:
    test = "pooled folds" if "folds" in run.results else "test"
    names = {"held_out": "named test split", "test": test, "val": "validation"}
    found: Mapping[str, Any] = run.results
    return {name: found[key] for key, name in names.items() if key in found}


def headline(run: Finished) -> str:
    splits = {
        name: records.flatten(records.headline(scores)) for name, scores in _splits(run).items()
    }
    test = next(iter(splits.values()))
    _, constant = baseline.commonest(test["confusion"], run.classes)
    header = ["", *(f"{name}, {scores['n']} {scores['unit']}" for name, scores in splits.items())]
    rows = [
        [NAMES[key], *(records.show_with_interval(scores, key) for scores in splits.values())]
        + [terminal.show(constant[key]) if key in (*terminal.HEADLINE, "mae") else ""]
        for key in terminal.worth_showing(run.classes)
        if all(key in scores for scores in splits.values())
    ]
    for part in ("clean", "noisy", "procedures"):
        if all(part in scores for scores in splits.values()):
            found = [scores[part] for scores in splits.values()]
            rows.append([f"{part.capitalize()}: number", *(scores["n"] for scores in found), ""])
            for key in ("accuracy", "qwk"):
                cells = [records.show_with_interval(scores, key) for scores in found]
                rows.append([f"{part.capitalize()}: {NAMES[key]}", *cells, ""])
    caption = (
        f"Brackets are 95% confidence intervals, from resampling the {test['resampled']}. Training "
        "again can give a result outside them. The baseline always gives the commonest test label."
    )
    if "validation" in splits:
        caption += (
            " The validation data was used to choose the model, so its results are optimistic."
        )
    if "held_out" in run.results:
        caption += " The named test split was graded by the mean of the folds' models."
    return table([*header, f"baseline, {next(iter(splits))}"], rows) + text(caption)


def rater_table(run: Finished) -> str:
    rows = []
    for name, split in _splits(run).items():
        if scores := split.get("raters"):
            shown = [terminal.show(scores[key]) for key in ("rater_qwk", "model_qwk", "difference")]
            rows.append(
                [
                    name,
                    scores["n"],
                    *shown,
                    " to ".join(map(terminal.show, scores["interval"] or ())),
                ]
            )
    unit = "procedures" if run.by_procedure else "frames"
    header = ["split", unit, "readers' QWK", "model's QWK", "difference", "95% interval"]
    caption = text(
        f"On {unit} with two grades or more, each reader and the model are compared with the "
        f"other readers' middle grade. This is fair only if those {unit} were chosen at random."
    )
    return table(header, rows) + caption if rows else ""


def fold_table(run: Finished) -> str:
    shown = terminal.worth_showing(run.classes)
    spread = {key: scores for key, scores in run.results["spread"].items() if key in shown}
    rows = []
    for fold, folder in zip(run.results["folds"], run.trainings, strict=True):
        chosen_by = terminal.NAMES[run_folder.read_log(folder)[fold["epoch"] - 1]["ranked_by"]]
        shown = [terminal.show(fold[key]) for key in spread]
        rows.append([fold["fold"], fold["n"], *shown, chosen_by])
    means = [
        f"{terminal.show(scores['mean'])} ± {terminal.show(scores['sd'])}"
        for scores in spread.values()
    ]
    header = ["fold", "tested", *(NAMES[key] for key in spread), "epoch chosen by"]
    return table(header, [*rows, ["mean ± SD", "", *means, ""]])


def stills_to_check(run: Finished) -> str:
    """The marked images of a prediction. A video's frames are in its timeline instead."""
    marked = [r for r in run.rows + run.ungraded if r.get("review") and "seconds" not in r]
    marked.sort(key=lambda row: row["review"] != "uncertain")
    rows = []
    for row in marked[:MOST_STILLS]:
        why = "noisy" if row["review"] == "quality" else row["review"]
        if why == "uncertain":
            why += f", from {row['low']} to {row['high']}"
        rows.append([row.get("prediction", "none"), why, row["path"]])
    caption = (
        f"These are {len(rows)} of the {len(marked)} images that are marked in predictions.csv."
    )
    return text(caption) + table(["answer", "why", "file"], rows, "files") if rows else ""


def section(run: Finished, title: str, draw: Callable[[Finished], tuple[Figure, str]]) -> str:
    """Save a figure as a PNG and a PDF, and give its part of the page."""
    try:
        figure, below = draw(run)
    except Inapplicable:
        return ""
    except (OSError, ValueError, ImportError) as error:
        print(f"Left out {title}: {error}")
        return heading(title) + text(f"Left out: {error}", kind="note")
    saved = {kind: run.folder / "figures" / f"{draw.__name__}.{kind}" for kind in ("png", "pdf")}
    for kind, path in saved.items():
        with models.atomic(path) as file:
            figure.savefig(file, format=kind, dpi=300, bbox_inches="tight")
    top = heading(title)
    if "held_out" in run.results and draw is figures.confusion:
        top += text("This is from the named test split.")
    elif "held_out" in run.results:
        top += text("This is from the cross-validation's folds, and not from the named test split.")
    if draw.__module__ == galleries.__name__:  # the page has its own, which fits a phone
        return top + below
    with Image.open(saved["png"]) as printed:  # the page needs less detail than print does
        printed.convert("RGB").reduce(2).save(smaller := io.BytesIO(), "PNG")
        inches = printed.width / 300
    picture = image(smaller.getvalue(), "png", title, inches * 110)
    wide = " class='table wide'" if inches > 6 else ""
    return f"{top}<figure{wide}>{picture}</figure>{below}"


def model_size(run: Finished) -> str:
    try:
        model, about = ensemble.load(run.model())
    except Inapplicable:
        return ""
    except (OSError, ValueError) as error:
        return text(f"Left out: {error}", kind="note")
    parameters = sum(param.numel() for param in model.parameters())
    cost = multiply_adds(model, about["image_size"])
    row = [about["backbone"], f"{about['image_size']} px", f"{parameters / 1e6:.2f} M"]
    return table(
        ["backbone", "input", "parameters", "multiply-adds"], [[*row, f"{cost / 1e9:.3f} G"]]
    )


def _origin(run: Finished) -> str:
    selected, weights = run.results.get("selected"), ""
    if selected and selected["epoch"] is None:
        weights = ", with the mean of a cross-validation's folds"
    elif selected and run.trainings:
        line = run_folder.read_log(run.folder)[selected["epoch"] - 1]
        weights = f", with the weights of {train.describe(line, run.classes)}"
    elif selected:
        weights = ", with the weights of epoch {epoch} ({phase} phase)".format(**selected)
    return text(
        f"Written on {date.today().isoformat()}, for stage {run.config['stage']} on "
        f"{run.config['data']}{weights}. This is research software, not a medical device."
    )


def _warnings(own: list[str]) -> str:
    return "".join(text(warning, kind="note") for warning in own)


def _applied(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that affected the result. A field that is added to train.Config is one."""
    internal = "format version out root default_out resume overwrite skipped warnings files sample"
    internal += " drawn copies code fold_names earlier_columns"
    left_out = settings.unused(config) | {*internal.split(), "no_cuda_graph", "no_malloc_tuning"}
    shown = {k: v for k, v in config.items() if k not in left_out and not k.endswith("_digest")}
    return {key: value for key, value in shown.items() if value is not None}


def _parts(run: Finished) -> dict[str, str]:
    """The page below its opening, by heading. A part that does not apply is empty."""
    tested = "test" in run.results
    parts = {
        "Results": headline(run) if tested else "",
        "Readers": rater_table(run),
        "Folds": fold_table(run) if "folds" in run.results else "",
        "Warnings": _warnings(run.results["warnings"]),
        "Images to check": "" if tested else stills_to_check(run),
    }
    listed = {}
    if (run.folder / run.final().procedures_file).exists():
        listed["Procedures"] = entries.procedure_table(run.final())
    if "held_out" in run.results and (run.folder / run.procedures_file).exists():
        listed["Procedures in the folds"] = entries.procedure_table(run)
    parts = {title: body and heading(title) + body for title, body in parts.items()}
    with matplotlib.rc_context(figures.PLOT_STYLE):
        plots = {title: section(run, title, draw) for title, draw in SECTIONS.items()}
    del plots["Timelines"]  # that one is only saved, since each procedure shows its own
    listed = {title: heading(title) + body for title, body in listed.items()}
    applied = table(["setting", "value"], _applied(run.config).items())
    technical = model_size(run) + f"<details><summary>From config.json</summary>{applied}</details>"
    last = {"Model and settings": heading("Model and settings") + technical}
    by_frame = tested and not run.by_procedure
    return parts | (plots | listed if by_frame else listed | plots) | last


def write_report(folder: Path) -> Path:
    run = read_run(folder)
    title = f"CLoE report: {folder.resolve().name}"
    lead, *more = words.plain_words(run)
    if count := len(run.results["warnings"]):
        more.append(f"Read the {count} warning(s) below before you rely on this.")
    opening = text(lead, kind="lead") + items(more)
    if "test" not in run.results:
        said, tested, warnings = words.of_model(run)
        opening += text(" ".join(said)) + items(tested)
        opening += _warnings([f"From the model's training: {warning}" for warning in warnings])
    parts = {name: part for name, part in _parts(run).items() if part}
    links = "".join(f'<li><a href="#{anchor(name)}">{name}</a></li>' for name in parts)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{text(title, 'title')}<style>{PAGE_STYLE}</style>{text(title, 'h1')}",
        text(terminal.DEMO_NOTE.strip(), kind="note") if run.results["demo"] else "",
        opening,
        _origin(run),
        f"<nav><strong>Contents</strong><ul>{links}</ul></nav>",
        *parts.values(),
        "</html>",
    ]
    files.write_text(folder / "report.html", "\n".join(page))
    return folder / "report.html"
