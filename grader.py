"""From a checkpoint to grades, in Python or as ONNX. Every stage and tool grades through here."""

import importlib.util
import io
import json
import logging
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Sized
from copy import deepcopy
from itertools import repeat
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import loader
    import metrics
    import models
else:
    from . import loader, metrics, models

Row = dict[str, Any]  # its keys are the columns of predictions.csv
File = str | os.PathLike[str]
BATCH = 32  # fixed, so that `eval` repeats a run's arithmetic exactly
FEW_FRAMES = 10  # with fewer usable frames than this, a procedure needs review


class Grader:
    """A trained model with its preprocessing.

        grader = Grader("runs/mes-convnext_tiny/model.pt")
        grader("frame.png")["prediction"]

    `checkpoint` is a run's model.pt, or what `models.load_model` returned for one. `quality` is a
    quality run's model.pt, which adds each frame's score. The keyword arguments are train.py's
    flags of those names, and None keeps the checkpoint's own value.
    """

    def __init__(
        self,
        checkpoint: File | tuple[nn.Module, dict[str, Any]],
        quality: File | None = None,
        device: str | torch.device | None = None,
        *,
        trim: bool | None = None,
        decide: str | None = None,
        coverage: float | None = None,
        tau: float | None = None,
        fps: float = 2,
    ) -> None:
        if isinstance(checkpoint, tuple):
            self.name, (self.model, about) = "the model", checkpoint
        else:
            self.name = os.fspath(checkpoint)
            self.model, about = models.load_model(self.name)
            # Folding changes the last digits, and version 1 checkpoints must keep theirs.
            if about["version"] > 1 and about["backbone"] in models.RECIPES:
                models.fold_batch_norm(self.model)
        given = {"trim": trim, "decide": decide, "coverage": coverage, "tau": tau}
        given = {name: value for name, value in given.items() if value is not None}
        models.check_entries("Grader", given, remedy="")
        if not fps > 0:
            raise ValueError(f"fps must be above 0, not {fps}")
        self.about: dict[str, Any] = models.ADDED | about | given
        self.fps = fps
        if coverage and self.about["conformal"] is None:
            warnings.warn(f"{self.name} was never calibrated, so it gives no grade intervals")
        elif coverage and self._threshold() == math.inf:
            warnings.warn(
                f"{self.name} had too few validation frames for a coverage of {coverage}, so every "
                "interval spans all grades. Ask for less."
            )
        self.classes = list(self.about["classes"])
        self.device = torch.device(device or models.best_device())
        self.preprocess = loader.Preprocess(*(self.about[k] for k in ("image_size", "mean", "std")))
        models.place(self.model, self.device)
        self.judge = None
        if quality:
            self.judge = Grader(quality, device=self.device, trim=self.about["trim"] or None)
            self.judge.must_score_quality()

    def must_score_quality(self) -> None:
        if self.about["stage"] != "quality":
            raise ValueError(
                f"{self.name} gives grades, not quality scores. "
                "Pass the model.pt of a --stage quality run."
            )

    def __call__(self, images: Any) -> Any:
        """A dict for a path, a PIL image or a uint8 RGB array (H, W, 3).

        Several of them give a list of dicts, and so does a video.
        """
        if self.about.get("demo"):
            warnings.warn(f"{self.name} is a demo model, trained on synthetic frames")
        rows = []
        for row in self.stream(images):
            if "error" in row:
                raise ValueError(f"cannot grade {row.get('path', 'an image')}: {row['error']}")
            rows.append(row)
        warn_of_pictures(rows)
        for row in rows:
            del row["facts"]
        return rows[0] if _is_single(images) and not loader.is_video(images) else rows

    def stream(self, images: Any, known: Iterable[Row] | None = None) -> Iterator[Row]:
        """Yield each frame's row, which for an unreadable file holds its `error`.

        `known` holds other columns for each image, such as its label. Besides its columns, a
        graded row has the `facts` that decoding found.
        """
        images = [images] if _is_single(images) else images
        if isinstance(images, Sized) and len(images) > BATCH:
            images = loader.progress(cast(Any, images), len(images), "scoring")
        batch: list[tuple[loader.Source, Row]] = []
        for image, columns in zip(images, known or repeat({}), strict=False):
            for source, row in self._frames(loader.as_source(image), columns):
                if source is not None:
                    batch.append((source, row))
                if source is None or len(batch) == BATCH:
                    yield from self._grade(batch)
                    batch = []
                if source is None:
                    yield row
        yield from self._grade(batch)

    def _frames(
        self, source: loader.Source, known: Row
    ) -> Iterator[tuple[loader.Source | None, Row]]:
        """An image, or a video's frames, with their columns. Damage ends a video with None."""
        row = {"path": source, **known} if isinstance(source, str) else known
        if not loader.is_video(source):
            yield source, row
            return
        row["procedure"] = row.get("procedure") or source
        try:
            for seconds, picture in loader.read_video(str(source), self.fps):
                yield picture, {**row, "seconds": seconds}
        except ValueError as error:
            yield None, {**row, "error": str(error)}

    def _grade(self, batch: Sequence[tuple[loader.Source, Row]]) -> Iterator[Row]:
        sources, known = [source for source, _ in batch], [row for _, row in batch]
        decoded = list(loader.decode_all(sources, self.preprocess.size, self.about["trim"]))
        readable = [got for got in decoded if not isinstance(got, str)]
        probs = iter(self.forward(self.view(readable)) if readable else [])
        if self.judge:
            pairs = zip(known, self.judge._grade(batch), strict=True)
            known = [{**row, "quality": other.get("quality")} for row, other in pairs]
        for got, row in zip(decoded, known, strict=True):
            if isinstance(got, str):
                yield {**row, "error": got}
            else:
                yield {**self._row(next(probs), row, got.facts.blank), "facts": got.facts}

    def view(self, frames: Sequence[loader.Decoded]) -> Tensor:
        """What the model sees of decoded frames: normalised images (B, 3, size, size)."""
        pixels, aspects = zip(*frames, strict=True)
        on_device = loader.send(torch.from_numpy(np.stack(pixels)), self.device)  # (B, S, S, 3)
        return self.preprocess(on_device, torch.tensor(aspects))

    @torch.no_grad()
    def forward(self, images: Tensor) -> list[list[float]]:
        """Calibrated probabilities (B, K) for images from `view`."""
        logits = self.model(images)
        if not logits.isfinite().all():
            raise FloatingPointError(
                f"{self.name} gives outputs that are not finite. Restore it, or train it again."
            )
        return (logits / self.about["temperature"]).softmax(dim=1).tolist()

    def _threshold(self) -> float:
        return metrics.conformal_threshold(self.about["conformal"], self.about["coverage"])

    def _row(self, probs: list[float], known: Row, blank: bool) -> Row:
        """A frame's columns, in the order of predictions.csv."""
        grades = [label if isinstance(label, int) else i for i, label in enumerate(self.classes)]
        predicted = metrics.decide([probs], self.about["decide"])
        row: Row = {name: known[name] for name in ("path", "label") if name in known}
        row["prediction"] = self.classes[predicted.item()]
        row |= {f"p_{label}": p for label, p in zip(self.classes, probs, strict=True)}
        row["expected_grade"] = float(np.dot(probs, grades))
        row |= {name: value for name, value in known.items() if value is not None}
        if self.classes == ["noisy", "clean"]:
            row["quality"] = probs[1]
        for name in ("quality", "patient", "procedure", "seconds"):
            if name in row:
                row[name] = row.pop(name)  # moves it to the end

        uncertain = False
        if self.about["conformal"] is not None:
            (low,), (high,) = metrics.grade_interval([probs], self._threshold(), predicted)
            row |= {"low": self.classes[low], "high": self.classes[high]}
            uncertain = metrics.is_uncertain(low, high, self.classes)
        noisy = "quality" in row and row["quality"] < self.about["tau"]
        reasons = {"blank": blank, "quality": noisy, "uncertain": uncertain}
        return row | {"review": next(filter(reasons.get, reasons), "")}

    def to_onnx(self) -> bytes:
        """The model with its preprocessing: uint8 RGB `frames` (N, H, W, 3) to `probabilities`."""
        if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
            raise ImportError(
                "this needs onnxscript, from the export extra: pip install '.[export]'"
            )
        next(self.stream(Image.new("RGB", (64, 64))))  # refuses outputs that are not finite
        if self.about["trim"]:
            warnings.warn(
                "the export does not include --trim. Cut each frame to the endoscope's picture "
                "before you pass it, for instance with loader.find_picture."
            )
        whole = _WithPreprocessing(self).eval()
        example = torch.zeros(2, 50, 70, 3, dtype=torch.uint8)
        # The exporter's notes are about its own internals.
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program: Any = torch.onnx.export(
                whole,
                (example,),
                input_names=["frames"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "N", 1: "H", 2: "W"},),
                verbose=False,
            )
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # these hold stack traces, with this computer's paths
        for key in ("classes", "demo", "decide", "trim"):
            program.model.metadata_props[key] = json.dumps(self.about[key])
        return program.model_proto.SerializeToString()


class _WithPreprocessing(nn.Module):
    """`loader.decode`, `loader.Preprocess` and the model, in operations that ONNX has."""

    def __init__(self, grader: Grader) -> None:
        super().__init__()
        model: Any = deepcopy(grader.model)
        self.model = model.to("cpu", memory_format=torch.contiguous_format)
        self.size, self.temperature = grader.preprocess.size, grader.about["temperature"]
        self.mean = 255 * torch.tensor(grader.preprocess.mean)[:, None, None]
        self.std = 255 * torch.tensor(grader.preprocess.std)[:, None, None]

    def forward(self, frames: Tensor) -> Tensor:
        count, height, width, _ = frames.shape
        side = loader.stored_side(self.size)
        images = frames.permute(0, 3, 1, 2).float()
        # Pillow resizes the width and then the height, and rounds to 8 bits after each.
        for shape in ((height, side), (side, side)):
            images = F.interpolate(images, shape, mode="bilinear", antialias=True)
            images = (images + 0.5).floor()
        aspects = torch.full((count,), width).float() / torch.full((count,), height).float()
        boxes = loader.centre_boxes(aspects, self.size)
        images = loader.crop(images.permute(0, 2, 3, 1), boxes, self.size)
        return (self.model((images - self.mean) / self.std) / self.temperature).softmax(dim=1)


def _is_single(images: Any) -> bool:
    if isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable):
        return True
    return getattr(images, "ndim", 4) < 4


def warn_of_pictures(rows: Sequence[Row]) -> None:
    graded = [row for row in rows if "facts" in row]
    names = [row.get("path", "an image in memory") for row in graded]
    # Black stretches are ordinary in a video, and `review` marks them.
    facts = [
        row["facts"]._replace(dark=False) if "seconds" in row else row["facts"] for row in graded
    ]
    loader.warn_of_pictures(names, facts)


def frame_name(row: Row) -> str:
    """A frame's path, and in a video its time, as in clip.mp4#t=12.5"""
    return row.get("path", "") + (f"#t={row['seconds']}" if "seconds" in row else "")


def errors(rows: Iterable[Row]) -> dict[str, str]:
    """The unreadable files among the rows, with their reasons."""
    return {row["path"]: row["error"] for row in rows if "error" in row}


def probabilities(rows: Iterable[Row], classes: Sequence[Any]) -> NDArray[np.float64]:
    """The graded rows' probabilities (N, K)."""
    table = [[row[f"p_{label}"] for label in classes] for row in rows if not row.get("error")]
    return np.array(table, dtype=float).reshape(-1, len(classes))


def is_usable(row: Row) -> bool:
    return not row.get("error") and row.get("review") not in ("blank", "quality")


def procedures(rows: Iterable[Row], classes: Sequence[Any], share: float = 0.1) -> list[Row]:
    """The rows of procedures.csv, from those of the frames."""
    if not 0 <= share <= 1:
        raise ValueError(f"share must be from 0 to 1, not {share}")
    groups = defaultdict(list)
    for row in rows:
        if row.get("procedure"):  # two patients may each have a procedure called "baseline"
            groups[row["procedure"], row.get("patient")].append(row)
    return [
        {"procedure": name, "patient": patient, **_procedure(frames, list(classes), share)}
        for (name, patient), frames in groups.items()
    ]


def _procedure(rows: list[Row], classes: list[Any], share: float) -> Row:
    graded = [row for row in rows if not row.get("error")]
    usable = [row for row in graded if is_usable(row)]
    labels = [row["label"] for row in rows if row.get("label") is not None]
    predicted = [classes.index(row["prediction"]) for row in usable]
    grade = worst_frame = None
    borderline = False
    if usable:
        grade = classes[metrics.procedure_grade(predicted, share)]
        lenient, strict = (metrics.procedure_grade(predicted, s) for s in (share / 2, 2 * share))
        borderline = lenient != strict
        worst = max(usable, key=lambda r: (classes.index(r["prediction"]), r["expected_grade"]))
        worst_frame = frame_name(worst)
    reasons = {
        "damaged": len(graded) < len(rows),
        "few frames": len(usable) < FEW_FRAMES,
        "borderline": borderline,
    }
    return {
        "label": max(labels, key=classes.index, default=None),
        "prediction": grade,
        "frames": sum(not (row.get("error") and loader.is_video(row.get("path"))) for row in rows),
        "usable": len(usable),
        **{
            f"share_{label}": predicted.count(i) / len(usable) if usable else None
            for i, label in enumerate(classes)
        },
        "worst_frame": worst_frame,
        "review": next(filter(reasons.get, reasons), ""),
    }
