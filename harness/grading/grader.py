"""From a checkpoint to grades. Every stage and tool grades through here."""

import io
import math
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .. import InputError, data, metrics, models, train
from ..networks import checkpoints, frozen, onednn
from ..reading import decoding, videos
from ..runs import run_folder
from ..runs.records import Row
from . import calibration, ensemble, occlusion, unfamiliar

File = str | os.PathLike[str]
BATCH = train.EVAL_BATCH
# A CPU takes a batch in parts of this many pixels. Larger activations would overflow its caches,
# and glibc would map their memory anew for every batch.
_CPU_PIXELS = 2 * 224 * 224


class Outputs(NamedTuple):
    """What a model gives N frames, and what else their rows are made from."""

    logits: Tensor  # (N, K)
    features: list[Tensor]  # (N, D) for each network in the model
    facts: list[decoding.Facts]
    known: list[Row]  # what the data says about each frame


class Grader:
    """A trained model with its preprocessing.

        grader = Grader("runs/mes-convnext_tiny/model.pt")
        grader("frame.png")["prediction"]

    `checkpoint` is a model.pt, or a run's or cross-validation's folder. `quality` is a quality
    model, which adds each frame's score. The keyword arguments are train.py's flags of those names,
    and None keeps the checkpoint's own value.
    """

    def __init__(
        self,
        checkpoint: File,
        quality: File | None = None,
        device: str | torch.device | None = None,
        *,
        trim: bool | None = None,
        decide: str | None = None,
        coverage: float | None = None,
        tau: float | None = None,
        fps: float = 2,
        precision: str = "fp32",
    ) -> None:
        self.name = str(run_folder.model_in(Path(checkpoint)))
        self.model, about = ensemble.load(self.name)
        if about["backbone"] in models.RECIPES:
            checkpoints.fold_batch_norm(self.model)
        given = {"trim": trim, "decide": decide, "coverage": coverage, "tau": tau}
        given = {name: value for name, value in given.items() if value is not None}
        checkpoints.check_entries("Grader", given, remedy="")
        if not fps > 0:
            raise InputError(f"fps must be above 0, not {fps}")
        if precision not in models.DTYPES:
            known = ", ".join(models.DTYPES)
            raise InputError(f"precision must be one of {known}, not {precision!r}")
        self._dtype = models.DTYPES[precision]
        self.about = cast(checkpoints.About, {**about, **given})
        self.fps, self.share = fps, about["share"]
        self.refuses_screens = trim is None and not (self.about["trim"] or about.get("no_trim"))
        if self.about["freeze"]:
            frozen.warn_of_precision(precision)
        if coverage and self.about["conformal"] is None:
            warnings.warn(f"{self.name} was never calibrated, so it gives no grade intervals")
        elif coverage and self._threshold() == math.inf:
            warnings.warn(
                f"{self.name} had too few validation frames for a coverage of {coverage}, so every "
                "interval spans all grades. Use a lower coverage."
            )
        self.classes = list(self.about["classes"])
        self.device = models.find_device(device)
        self.preprocess = data.Preprocess(about["image_size"], about["mean"], about["std"])
        models.place(self.model, self.device)
        self.judge = None
        if quality:
            trim = self.about["trim"] or None
            self.judge = Grader(quality, device=self.device, trim=trim, precision=precision)
            self.judge.must_score_quality()

    def must_score_quality(self) -> None:
        self.refuses_screens = False  # that is for whoever asks for the scores to decide
        if self.about["stage"] != "quality":
            raise InputError(
                f"{self.name} gives grades, not quality scores. "
                "Pass the model.pt of a --stage quality run."
            )
        if self.about.get("near_chance"):
            warnings.warn(
                f"the quality model {self.name} was itself near chance on its test frames, so its "
                "scores are unreliable. Label more frames as clean or noisy, and train it again. "
                "A grader that is trained with --protocol std-a needs no quality model."
            )

    def __call__(self, images: Any) -> Any:
        """A dict for a path, a PIL image or a uint8 RGB array (H, W, 3).

        Several of them give a list of dicts, and so does a video.
        """
        if self.about["demo"]:
            warnings.warn(f"{self.name} is a demo model, trained on synthetic frames")
        if _is_single(images) and not videos.is_video(images):
            return self._checked(images)[0]
        paths = _video_frames(images)
        if not paths:
            return self._checked(images)
        ordered = sorted(set(paths), key=videos.file_and_time)  # so that each video is read once
        rows = dict(zip(ordered, self._checked(ordered), strict=True))
        return [dict(rows[path]) for path in paths]

    def explain(self, image: Any) -> Image.Image:
        """One frame under its occlusion map. Red supports its grade, and blue opposes it."""
        if not _is_single(image) or videos.is_video(image):
            raise InputError("explain takes one image, or one frame such as clip.mp4#t=12.5")
        source = decoding.as_source(image)
        if (grade := self(source)["prediction"]) is None:
            raise InputError("this frame is blank, so it has no grade to explain")
        view = self.view([decoding.decode(source, self.preprocess.size, self.about["trim"])])
        fall = occlusion.falls(self.forward, view, self.classes.index(grade))
        return occlusion.overlay(decoding.picture(source, self.about["trim"]), fall)

    def _checked(self, images: Any) -> list[Row]:
        rows = []
        for row in self.stream(images):
            if "error" in row:
                raise InputError(f"cannot grade {row.get('path', 'an image')}: {row['error']}")
            rows.append(row)
        facts = [row.pop("facts") for row in rows]
        if self.refuses_screens:
            decoding.refuse_screens(_names(rows), facts)
        return rows

    def stream(self, images: Any, known: Iterable[Row] | None = None) -> Iterator[Row]:
        """Yield each frame's row, which for an unreadable file holds its `error`.

        `known` holds other columns for each image, such as its label. Besides its columns, a
        graded row has the `facts` that decoding found.
        """
        images = [images] if _is_single(images) else images
        if isinstance(images, Sized) and len(images) > BATCH:
            images = data.progress(cast(Any, images), len(images), "scoring")
        for batch in decoding.batched(self._decoded(self._sources(images, known)), BATCH):
            yield from self._grade(*map(list, zip(*batch, strict=True)))

    def _sources(self, images: Any, known: Any) -> Iterator[tuple[Row, decoding.Source]]:
        """Each image or frame of a video, with its columns. Damage ends a video with an `error`."""
        others, reader = iter(known or repeat({})), videos.Reader()
        for source in map(decoding.as_source, images):
            if (columns := next(others, None)) is None:
                raise InputError("`known` is shorter than `images`: pass a dict for each image")
            row: Any = {"path": source, **columns} if isinstance(source, str) else columns
            timed = videos.timed(source)
            if not (timed or videos.is_video(source)):
                yield row, source
                continue
            row["procedure"] = row.get("procedure") or (timed[0] if timed else source)
            try:
                if timed:
                    yield row, reader.frame_at(*timed)[1]
                    continue
                for seconds, picture in videos.read_video(str(source), self.fps):
                    yield row | {"seconds": seconds}, picture
            except ValueError as error:
                yield row | {"error": str(error)}, ""

    def decodes_as(self, size: int, trim: bool) -> bool:
        return (self.preprocess.size, self.about["trim"]) == (size, trim)

    def _decoded(self, sources: Iterable[tuple[Row, decoding.Source]]) -> Iterator[Any]:
        """Each frame's row, and its reduced pixels for this model and for the judge.

        Pictures are reduced as they arrive, since a batch of whole 4K frames takes a gigabyte.
        """
        for chunk in decoding.in_chunks(sources):
            rows, pictures = zip(*chunk, strict=True)
            own = theirs = self._decode(pictures)
            if self.judge and not self.judge.decodes_as(self.preprocess.size, self.about["trim"]):
                theirs = self.judge._decode(pictures)
            yield from zip(rows, own, theirs, strict=True)

    def _decode(self, pictures: Sequence[decoding.Source]) -> list[decoding.Decoded | str]:
        return list(decoding.decode_all(pictures, self.preprocess.size, self.about["trim"]))

    def _grade(self, known: list[Row], decoded: list[Any], for_judge: list[Any]) -> Iterator[Row]:
        """A frame that could not be decoded comes as the reason."""
        if self.judge:
            judged = self.judge._grade(known, for_judge, [])
            known = [
                row | {"quality": frame.get("quality")}
                for row, frame in zip(known, judged, strict=True)
            ]
        readable = [frame for frame in decoded if not isinstance(frame, str)]
        rows = [
            row for row, frame in zip(known, decoded, strict=True) if not isinstance(frame, str)
        ]
        facts = [frame.facts for frame in readable]
        if self.refuses_screens:
            decoding.refuse_screens(_names(rows), facts, whole=False)
        if readable:
            rows = self.rows(Outputs(*self.infer([self.view(readable)]), facts, rows))
        graded = iter(rows)
        for frame, row in zip(decoded, known, strict=True):
            yield Row(error=frame) | row if isinstance(frame, str) else next(graded)

    def view(self, frames: Sequence[decoding.Decoded]) -> Tensor:
        """What the model sees of decoded frames: normalised images (B, 3, size, size)."""
        return decoding.view(frames, self.preprocess, self.device)

    def forward(self, images: Tensor) -> list[list[float]]:
        """Calibrated probabilities (B, K) for images from `view`."""
        return self.probabilities(self.infer([images])[0])

    @property
    def networks(self) -> list[nn.Module]:
        return list(self.model.members) if isinstance(self.model, ensemble.Mean) else [self.model]

    def infer(self, batches: Iterable[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Logits (N, K), and the features (N, D) of each of the `networks`."""
        # The quick way changes the last digits, which a frozen head magnifies to over 1e-5.
        quick = self.device.type == "cpu" and not self.about["freeze"]
        size = max(2, _CPU_PIXELS // self.preprocess.size**2)
        parts = []
        for images in batches:
            with (
                onednn.for_linear_layers(self._dtype) if quick else nullcontext(),
                frozen.without_tf32() if self.about["freeze"] else nullcontext(),
            ):
                for part in images.split(size if quick else len(images)):
                    parts.append(frozen.infer(self.model, part, self._dtype, self.networks))
        logits, by_part = zip(*parts, strict=True)
        return torch.cat(logits), [torch.cat(own) for own in zip(*by_part, strict=True)]

    def head(self, values: Tensor) -> Tensor:
        """A frozen model's logits (N, K), from its backbone's features (N, D)."""
        logits = frozen.logits(self.networks[0], values)
        return self.model.average(logits) if isinstance(self.model, ensemble.Mean) else logits

    def probabilities(self, logits: Tensor) -> list[list[float]]:
        if not logits.isfinite().all():
            raise FloatingPointError(
                f"{self.name} gives outputs that are not finite. Restore it, or train it again."
            )
        return (logits / self.about["temperature"]).softmax(dim=1).tolist()

    def rows(self, outputs: Outputs) -> list[Row]:
        """What `stream` yields, for frames whose outputs are at hand."""
        logits, features, facts, known = outputs
        rows = [
            self._row(probs, row, fact.blank)
            for probs, fact, row in zip(self.probabilities(logits), facts, known, strict=True)
        ]
        if fitted := self.about.get("familiar"):
            for row, distance in zip(rows, unfamiliar.distances(features, fitted), strict=True):
                row["review"] = row["review"] or ("unfamiliar" if distance > 1 else "")
                row["distance"] = distance
        return [{**row, "facts": fact} for row, fact in zip(rows, facts, strict=True)]

    def _threshold(self) -> float:
        return calibration.conformal_threshold(self.about["conformal"], self.about["coverage"])

    def _row(self, probs: list[float], known: Row, blank: bool) -> Row:
        """A frame's columns, in the order of predictions.csv."""
        grades = [label if isinstance(label, int) else i for i, label in enumerate(self.classes)]
        predicted = metrics.decide([probs], self.about["decide"])
        row: dict[str, Any] = {name: known.get(name) for name in ("path", "label") if name in known}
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
            (low,), (high,) = calibration.grade_interval([probs], self._threshold(), predicted)
            row |= {"low": self.classes[low], "high": self.classes[high]}
            uncertain = calibration.is_uncertain(low, high, self.classes)
        noisy = "quality" in row and row["quality"] < self.about["tau"]
        if blank and self.about["stage"] != "quality":  # there is nothing to grade
            answers = ["prediction", "expected_grade", "low", "high"]
            row |= {name: None for name in row if name in answers or name.startswith("p_")}
        reasons = {"blank": blank, "quality": noisy, "uncertain": uncertain}
        return cast(Row, row | {"review": next(filter(reasons.get, reasons), "")})


def _names(rows: list[Row]) -> list[str]:
    return [row.get("path", "an image") for row in rows]


def _is_single(images: Any) -> bool:
    if isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable):
        return True
    return getattr(images, "ndim", 4) in (0, 2, 3)  # one dimension is an array of paths


def _video_frames(images: Any) -> list[str]:
    """The paths, if all of several images are frames in videos."""
    if _is_single(images) or not isinstance(images, Collection):
        return []
    paths = [str(image) for image in images if isinstance(image, str | os.PathLike)]
    return paths if len(paths) == len(images) and all(map(videos.timed, paths)) else []


def errors(rows: Iterable[Row]) -> dict[str, str]:
    """The unreadable files among the rows, with their reasons."""
    return {row["path"]: row["error"] for row in rows if "error" in row}
