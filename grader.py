"""From a checkpoint to grades, in Python or as ONNX. Every stage and tool grades through here."""

import importlib.util
import io
import json
import logging
import os
import warnings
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


class Grader:
    """A trained model with its preprocessing.

        grader = Grader("runs/mes-convnext_tiny/model.pt")
        grader("frame.png")["prediction"]

    `checkpoint` is a run's model.pt, or what `models.load_model` returned for one. `quality` is a
    quality run's model.pt, which adds each frame's score. The keyword arguments override the
    checkpoint's own.
    """

    def __init__(
        self,
        checkpoint: File | tuple[nn.Module, dict[str, Any]],
        quality: File | None = None,
        device: str | torch.device | None = None,
        *,
        decide: str | None = None,
    ) -> None:
        if isinstance(checkpoint, tuple):
            self.name, (self.model, self.about) = "the model", checkpoint
        else:
            self.name = os.fspath(checkpoint)
            self.model, self.about = models.load_model(self.name)
            # Folding changes the last digits, and version 1 checkpoints must keep theirs.
            if self.about["version"] > 1 and self.about["backbone"] in models.RECIPES:
                models.fold_batch_norm(self.model)
        overrides = {"decide": decide}
        self.about = (
            models.ADDED | self.about | {k: v for k, v in overrides.items() if v is not None}
        )
        self.classes = list(self.about["classes"])
        self.device = torch.device(device or models.best_device())
        self.preprocess = loader.Preprocess(*(self.about[k] for k in ("image_size", "mean", "std")))
        models.place(self.model, self.device)
        self.judge = Grader(quality, device=self.device) if quality else None
        if self.judge:
            self.judge.must_score_quality()

    def must_score_quality(self) -> None:
        if self.about["stage"] != "quality":
            raise ValueError(
                f"{self.name} gives grades, not quality scores. "
                "Pass the model.pt of a --stage quality run."
            )

    def __call__(self, images: Any) -> Any:
        """A dict for a path, a PIL image or a uint8 RGB array (H, W, 3), or a list for several."""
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
        return rows[0] if _is_single(images) else rows

    def stream(self, images: Any, known: Iterable[Row] | None = None) -> Iterator[Row]:
        """Yield each image's row, which for an unreadable file holds its `error`.

        `known` holds other columns for each image, such as its label. Besides its columns, a
        graded row has the `facts` that decoding found.
        """
        images = [images] if _is_single(images) else images
        if isinstance(images, Sized) and len(images) > BATCH:
            images = loader.progress(cast(Any, images), len(images), "scoring")
        batch = []
        for image, columns in zip(images, known or repeat({}), strict=False):
            source = loader.as_source(image)
            path = {"path": source} if isinstance(source, str) else {}
            batch.append((source, {**path, **columns}))
            if len(batch) == BATCH:
                yield from self._grade(*zip(*batch, strict=True))
                batch = []
        if batch:
            yield from self._grade(*zip(*batch, strict=True))

    def _grade(self, sources: Sequence[loader.Source], known: Sequence[Row]) -> Iterator[Row]:
        decoded = list(loader.decode_all(sources, self.preprocess.size))
        readable = [got for got in decoded if not isinstance(got, str)]
        probs = iter(self._forward(readable) if readable else [])
        if self.judge:
            judged = self.judge._grade(sources, [{}] * len(sources))
            pairs = zip(known, judged, strict=True)
            known = [{**row, "quality": other.get("quality")} for row, other in pairs]
        for got, row in zip(decoded, known, strict=True):
            if isinstance(got, str):
                yield {**row, "error": got}
            else:
                yield {**self._row(next(probs), row), "facts": got.facts}

    @torch.no_grad()
    def _forward(self, frames: Sequence[loader.Decoded]) -> list[list[float]]:
        pixels, aspects = zip(*frames, strict=True)
        on_device = loader.send(torch.from_numpy(np.stack(pixels)), self.device)  # (B, S, S, 3)
        logits = self.model(self.preprocess(on_device, torch.tensor(aspects)))  # (B, K)
        if not logits.isfinite().all():
            raise FloatingPointError(
                f"{self.name} gives outputs that are not finite. Restore it, or train it again."
            )
        return logits.softmax(dim=1).tolist()

    def _row(self, probs: list[float], known: Row) -> Row:
        grades = [label if isinstance(label, int) else i for i, label in enumerate(self.classes)]
        row = {
            **known,
            "prediction": self.classes[metrics.decide([probs], self.about["decide"])[0]],
        }
        row |= {f"p_{label}": p for label, p in zip(self.classes, probs, strict=True)}
        row["expected_grade"] = float(np.dot(probs, grades))
        # The score comes after the grade, as in predictions.csv.
        quality = row.pop("quality", None)
        if self.classes == ["noisy", "clean"]:
            quality = probs[1]
        if quality is not None:
            row["quality"] = quality
        return row

    def to_onnx(self) -> bytes:
        """The model with its preprocessing: uint8 RGB `frames` (N, H, W, 3) to `probabilities`."""
        if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
            raise ImportError(
                "this needs onnxscript, from the export extra: pip install '.[export]'"
            )
        next(self.stream(Image.new("RGB", (64, 64))))  # refuses outputs that are not finite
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
        for key in ("classes", "demo", "decide"):
            program.model.metadata_props[key] = json.dumps(self.about[key])
        return program.model_proto.SerializeToString()


class _WithPreprocessing(nn.Module):
    """`loader.decode`, `loader.Preprocess` and the model, in operations that ONNX has."""

    def __init__(self, grader: Grader) -> None:
        super().__init__()
        model: Any = deepcopy(grader.model)
        self.model = model.to("cpu", memory_format=torch.contiguous_format)
        self.size = grader.preprocess.size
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
        return self.model((images - self.mean) / self.std).softmax(dim=1)


def _is_single(images: Any) -> bool:
    if isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable):
        return True
    return getattr(images, "ndim", 4) < 4


def warn_of_pictures(rows: Sequence[Row]) -> None:
    graded = [row for row in rows if "facts" in row]
    names = [row.get("path", "an image in memory") for row in graded]
    loader.warn_of_pictures(names, [row["facts"] for row in graded])


def errors(rows: Iterable[Row]) -> dict[str, str]:
    """The unreadable files among the rows, with their reasons."""
    return {row["path"]: row["error"] for row in rows if "error" in row}


def probabilities(rows: Iterable[Row], classes: Sequence[Any]) -> NDArray[np.float64]:
    """The graded rows' probabilities (N, K)."""
    table = [[row[f"p_{label}"] for label in classes] for row in rows if not row.get("error")]
    return np.array(table, dtype=float).reshape(-1, len(classes))
