"""What a frozen backbone makes of frames, computed once and kept in the cache.

Shapes: N frames, F of them from one procedure, and D features.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import InputError, data, files, models, train
from ..reading import cache, decoding, videos
from ..runs.records import Row
from ..settings import Settings
from . import frozen

Judge = Callable[[list[decoding.Source]], list[float]]  # from frames to their quality scores


@dataclass
class Sample:
    """The frames that were taken from one procedure."""

    values: Tensor  # their features (F, D)
    facts: list[decoding.Facts]
    rows: list[Row]  # each one's `path`, and any `seconds` and `quality`
    errors: dict[str, str] = field(default_factory=dict)  # the damaged files, with the reasons


class Extractor:
    def __init__(self, model: nn.Module, backbone_digest: int | None, args: Settings) -> None:
        self.model, self.args = model.eval(), args
        self.width = frozen.feature_count(model)
        self.preprocess = data.Preprocess(args.image_size, args.mean, args.std)
        self.key = [args.backbone, backbone_digest, args.mean, args.std]
        self.key += [args.trim, args.precision, args.device.type]

    def _file(self, paths: Sequence[str], *more: Any) -> Path:
        """A name in the cache, which follows all that decides the features."""
        mark = files.digest(repr([*self.key, *more]).encode()) % 2**48
        return cache.file_for(paths, f"{self.args.image_size}px-features-{mark:x}.npz")

    def _decode(self, sources: Sequence[decoding.Source]) -> Iterator[decoding.Decoded | str]:
        return decoding.decode_all(sources, self.args.image_size, self.args.trim)

    def _features(self, frames: Sequence[decoding.Decoded]) -> Tensor:
        images = decoding.view(frames, self.preprocess, self.args.device)
        values = frozen.extract(self.model, images, models.DTYPES[self.args.precision])
        if not values.isfinite().all():
            raise InputError("the features are not finite. Check --weights and --precision.")
        return values

    def of_frames(self, paths: Sequence[str]) -> tuple[Any, Any, dict[str, str]]:
        """The features (N, D), the facts (N,), and the unreadable files with the reasons."""
        file = self._file(paths)
        if saved := cache.read_arrays(file):
            size, trim = self.args.image_size, self.args.trim
            if (errors := cache.still_unreadable(paths, saved["facts"], size, trim)) is not None:
                print("The backbone's features are in the cache.")
                return saved["values"], saved["facts"], errors

        print(f"Computing the backbone's features of {len(paths)} frames, once.")
        values, errors = np.zeros((len(paths), self.width), np.float32), {}
        facts = np.zeros(len(paths), cache.FACTS)
        cache.make_room(file, values.nbytes)

        def readable() -> Iterator[tuple[int, decoding.Decoded]]:
            for i, frame in enumerate(data.progress(self._decode(paths), len(paths), "features")):
                if isinstance(frame, str):
                    errors[paths[i]] = frame
                else:
                    yield i, frame

        with cache.writing(file) as out:
            for batch in decoding.batched(readable(), train.EVAL_BATCH):
                rows, frames = map(list, zip(*batch, strict=True))
                values[rows] = self._features(frames).numpy()
                facts[rows] = [frame.facts for frame in frames]
            np.savez(out, values=values, facts=facts)
        return values, facts, errors

    def of_procedures(
        self, groups: list[list[list[str]]], judge: Judge | None, mark: Any
    ) -> list[Sample]:
        """A sample from each procedure, whose files come grouped by their labels.

        `mark` stands for the judge in the cache.
        Each procedure has a cache file of its own, so a killed run or a new video costs little.
        """
        most = self.args.frames_per_procedure
        names = [self._file(sum(own, []), self.args.fps, most, mark, len(own)) for own in groups]
        samples = {i: saved for i, file in enumerate(names) if (saved := _read(file))}
        new = [i for i in range(len(groups)) if i not in samples]
        print(f"Features: {len(samples)} procedure(s) are in the cache, and {len(new)} are new.")
        if new:
            cache.make_room(names[0], 0)
        for done, i in enumerate(data.progress(new, len(new), "procedures"), 1):
            samples[i] = self._sample(groups[i], judge)
            if not samples[i].errors:  # what could not be read gets another try
                _write(names[i], samples[i])
            if not sys.stdout.isatty() and done % max(math.ceil(len(new) / 5), 10) == 0:
                print(f"  {done} of {len(new)} are done.")  # a log file has no progress bar
        return [samples[i] for i in range(len(groups))]

    def _sample(self, by_label: list[list[str]], judge: Judge | None) -> Sample:
        errors: dict[str, str] = {}
        # Each label gets its share, or a short video could lend its label without being seen.
        spread = [_every_frame(paths, self.args.fps, errors) for paths in by_label]
        wanted = decoding.fairly(spread, self.args.frames_per_procedure)
        sample = Sample(torch.empty(0, self.width), [], [], errors)
        for batch in decoding.in_chunks(_pictures(wanted, errors)):
            decoded, readable = self._decode([source for _, source in batch]), []
            for (row, source), frame in zip(batch, decoded, strict=True):
                if isinstance(frame, str):
                    errors[row["path"]] = frame
                else:
                    readable.append((row, source, frame))
            if not readable:
                continue
            rows, sources, frames = map(list, zip(*readable, strict=True))
            for row, score in zip(rows, judge(sources) if judge else (), strict=False):
                row["quality"] = score
            sample.values = torch.cat([sample.values, self._features(frames)])
            sample.facts += [frame.facts for frame in frames]
            sample.rows += rows
        return sample


def _every_frame(paths: list[str], fps: float, errors: dict[str, str]) -> list[Row]:
    """The frames that `predict` would take. Damage at a video's end is added to `errors`."""
    rows = []
    for path in paths:
        if not videos.is_video(path):
            rows.append(Row(path=path))
            continue
        times, damage = videos.frame_times(path)
        rows += [Row(path=path, seconds=time) for time in videos.sampled(times, fps)]
        if damage:
            errors[path] = damage
    return rows


def _pictures(rows: list[Row], errors: dict[str, str]) -> Iterator[tuple[Row, decoding.Source]]:
    """As in `predict`, damage ends a video. It is added to `errors`."""
    reader, ended = videos.Reader(), set()
    for row in (row for row in rows if row["path"] not in ended):
        if "seconds" not in row:
            yield row, row["path"]
            continue
        try:
            row["seconds"], picture = reader.frame_at(row["path"], row["seconds"])
            yield row, picture
        except ValueError as error:
            errors[row["path"]] = str(error)
            ended.add(row["path"])


def _write(file: Path, sample: Sample) -> None:
    facts = np.array(sample.facts, cache.FACTS)
    with cache.writing(file) as out:
        np.savez(out, values=sample.values.numpy(), facts=facts, rows=json.dumps(sample.rows))


def _read(file: Path) -> Sample | None:
    if not (saved := cache.read_arrays(file)):
        return None
    rows = json.loads(saved["rows"].item())
    if cache.is_stale([row["path"] for row in rows], saved["facts"]["file_digest"]):
        return None
    facts = [decoding.Facts(*record) for record in saved["facts"].tolist()]
    return Sample(torch.from_numpy(saved["values"]), facts, rows)
