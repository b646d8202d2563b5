"""The report's rows of thumbnails. Each is numbered, and comes with the list of its files."""

import io
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from .. import InputError, data
from ..grading import procedures
from ..grading.unfamiliar import among
from ..reading import decoding
from .markup import image, items, text
from .results import Finished, Inapplicable

_Pictures = Sequence[tuple[str, ...]]  # each one's path, its title, and any more words for the list


def decode(name: str, config: dict[str, Any]) -> decoding.Decoded:
    """A frame as its run decoded it. `name` is a path, or a video's path and time."""
    try:
        return decoding.decode(name, config.get("image_size") or 224, config.get("trim", False))
    except (OSError, ValueError) as error:
        raise InputError(f"{name} has moved or cannot be read") from error


def as_seen(name: str, config: dict[str, Any]) -> Any:
    """The pixels (size, size, 3) that the model saw of a frame, from 0 to 1."""
    pixels, facts = decode(name, config)
    if facts.blank and config.get("trim"):  # it is the whole screen, which may hold a name
        pixels = np.zeros_like(pixels)
    view = data.Preprocess(config.get("image_size") or 224, mean=[0, 0, 0], std=[1, 1, 1])
    (image,) = view(torch.tensor(pixels[None]), torch.tensor([facts.aspect]))
    return image.permute(1, 2, 0).clamp(0, 1).numpy()


def quality_scores(run: Finished) -> Any:
    if not run.scored:
        raise Inapplicable("this run has no quality scores")
    return np.array([frame.quality for frame in run.scored])


def gallery(
    rows: Sequence[tuple[str, _Pictures]], config: dict[str, Any] | None = None
) -> tuple[Figure, str]:
    """Named rows of up to six thumbnails: as a figure, and for the page with their list."""
    figure = Figure((8, 1.7 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 6)
    lines: list[str] = []
    page = ""
    for i, (name, pictures) in enumerate(rows):
        cells = ""
        for j, (path, title, *more) in enumerate(pictures):
            axes = figure.add_subplot(grid[i, j], xticks=[], yticks=[], frame_on=False)
            caption = f"No. {len(lines) + 1}: {title}"
            try:
                axes.imshow(seen := as_seen(path, config or {}))
                Image.fromarray((255 * seen).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
                shown = image(file.getvalue(), "jpeg", caption, 140)
            except ValueError:
                axes.text(0.5, 0.5, "no image", ha="center", color="#999999")
                shown = text("no image", kind="note")
                more.append("It has moved or cannot be read.")
            axes.set_title(textwrap.fill(caption.replace("\n", ", "), 18), fontsize=8)
            axes.set_ylabel("" if j else name)
            cells += f"<figure>{shown}{text(caption.replace(chr(10), ', '), 'figcaption')}</figure>"
            lines.append(" ".join([title.replace("\n", ", ") + ".", *more, path]))
        page += (name and text(name.capitalize(), "h3")) + f"<div class=gallery>{cells}</div>"
    listing = f"<details><summary>The files, by number</summary>{items(lines, 'ol')}</details>"
    return figure, page + listing


def by_sixes(pictures: _Pictures, run: Finished) -> tuple[Figure, str]:
    rows = [("", pictures[at : at + 6]) for at in range(0, len(pictures), 6)]
    return gallery(rows, run.config)


def varied(rows: Iterable[Any], count: int) -> list[Any]:
    """The first `count` rows, taking one from each procedure before a second from any."""
    taken: Counter[Any] = Counter()
    ranked = []
    for row in rows:
        key = (row.get("procedure") or row["path"], row.get("patient"))
        taken[key] += 1
        ranked.append((taken[key], row))
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])[:count]]


def frames(run: Finished) -> tuple[Figure, str]:
    scores, tau = quality_scores(run), run.config["tau"]
    rows = []
    kinds = {  # each row's order, and the frames that it may show
        "cleanest": (-scores, scores >= tau),
        "borderline": (abs(scores - tau), abs(scores - tau) <= 0.1),
        "noisiest": (scores, scores < tau),
    }
    for name, (key, fits) in kinds.items():
        if chosen := varied((asdict(run.scored[i]) for i in key.argsort() if fits[i]), 6):
            rows.append((name, [(row["path"], f"score {row['quality']:.2f}") for row in chosen]))
    figure, files = gallery(rows, run.config)
    caption = text(
        f"A frame counts as clean if its quality score reaches the threshold, {tau:g}. Any "
        "borderline frames lie within 0.1 of it. If those look clearly clean or clearly noisy, "
        "change --tau."
    )
    return figure, caption + files


def _disputed(
    rows: Iterable[Any], score: Callable[[Any], str], run: Finished
) -> tuple[Figure, str]:
    """Frames with their label and the model's answer, and in the list each reader's grade."""
    readers = defaultdict(list)
    for given in run.table("grades-by-rater.csv"):
        rater = given["rater"]
        name = os.path.basename(rater) if os.path.isabs(rater) else rater  # a file is one rater
        readers[given["path"]].append(f"{name} gave {given['grade']}.")
    pictures = []
    for row in varied(rows, 12):
        title = f"{row['label']} → {row['prediction']}\n{score(row)}"
        if row.get("review") == "quality":
            title += ", noisy"
        pictures.append((procedures.frame_name(row), title, *readers[row["path"]]))
    figure, files = by_sixes(pictures, run)
    return figure, files.replace("<details>", "<details open>") if any(readers.values()) else files


def sureness(row: Any) -> float:
    return row[f"p_{row['prediction']}"]


def mistakes(run: Finished) -> tuple[Figure, str]:
    run.require_labels()
    wrong = [row for row in run.rows if row["prediction"] != row["label"]]
    if not wrong:
        raise InputError("no test frame was misclassified")
    wrong.sort(key=sureness, reverse=True)
    figure, files = _disputed(wrong, lambda row: f"{sureness(row):.0%} sure", run)
    caption = "Each shows its label → the model's answer. A confident mistake may be a wrong label."
    return figure, text(caption) + files


def suspects(run: Finished) -> tuple[Figure, str]:
    if not (rows := run.table("suspects.csv")):
        raise Inapplicable("only a cross-validation predicts every labelled frame")
    figure, files = _disputed(rows, lambda row: f"doubt {float(row['doubt']):.2f}", run)
    caption = text(
        "Each shows its label → the model's answer. Doubt is how many grades the model expects the "
        "label to be off. Have a person look again: the model may be the one that is wrong. A weak "
        "model mostly doubts the lowest and the highest grades. These frames come from as many "
        "procedures as possible, and suspects.csv ranks all frames. Those marked noisy "
        "may be too poor a view to grade at all."
    )
    return figure, caption + files


def unfamiliar(run: Finished) -> tuple[Figure, str]:
    far = sorted(among(run.rows), key=lambda row: -row["distance"])
    if not far:
        raise Inapplicable("no frame is unfamiliar")
    pictures = [(procedures.frame_name(r), f"distance {r['distance']:.2f}") for r in varied(far, 6)]
    figure, files = by_sixes(pictures, run)
    caption = text(
        "These are examples of frames that are unlike those that the model learned from. The "
        "distance says how unlike. If it is over 1, the frame's grade may be wrong."
    )
    return figure, caption + files
