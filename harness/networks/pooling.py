"""Training a frozen head from one label for each procedure (multiple-instance learning).

A procedure stands in for a frame in `train.epochs`: its input is its frames' features, and its
logits are pooled from theirs. Shapes: B procedures, F frames in one, D features and K classes.
"""

import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import data, run_tables, runs
from ..reading import cache, decoding, procedure_labels, videos
from ..run_tables import Row
from ..settings import Settings
from . import frozen

_BIAS_RATE = (
    30.0  # how much faster the bias learns than the weights. At 1, the head stays at chance.
)
Judge = Callable[[list[decoding.Source]], list[float]]  # from frames to their quality scores


class PooledHead(frozen.Head):
    """A procedure's P(grade >= k) is the mean of that of its worst frames."""

    bias_rate: Tensor

    def __init__(self, model: nn.Module, training: Tensor, continued: bool, share: float) -> None:
        super().__init__(model, training, continued)
        self.share = min(2 * share, 1)
        # Adam moves all parameters at one pace, so a bias that is stored smaller learns faster.
        self.register_buffer("bias_rate", torch.tensor(_BIAS_RATE))
        self.bias.data /= _BIAS_RATE

    def forward(self, features: Tensor) -> Tensor:
        """Log-probabilities (B, K) from features (B, F, D), which are padded with NaN."""
        present = ~features[:, :, :1].isnan()  # (B, F, 1)
        standard = ((features - self.mean) / self.std).nan_to_num()
        logits = F.linear(standard, self.basis @ self.directions, self.bias_rate * self.bias)
        at_least = logits.softmax(dim=2).flip(2).cumsum(dim=2).flip(2)  # (B, F, K)

        worst_first = (at_least * present).sort(dim=1, descending=True).values
        count = (self.share * present.sum(dim=1) - 1e-4).ceil().clamp(min=1)  # (B, 1)
        counted = torch.arange(features.shape[1], device=count.device) < count  # (B, F)
        pooled = (worst_first * counted[:, :, None]).sum(dim=1) / count  # (B, K)
        return (pooled - F.pad(pooled[:, 1:], (0, 1))).clamp(min=1e-7).log()


@dataclass
class Sample:
    """The frames that were taken from one procedure."""

    values: Tensor  # their features (F, D)
    facts: list[decoding.Facts]
    rows: list[Row]  # each one's `path`, and any `seconds` and `quality`
    errors: dict[str, str] = field(default_factory=dict)  # the damaged files, with the reasons


class Samples:
    """A `Sample` of every procedure. It stands in for cache.Images, with a fact for each file."""

    def __init__(
        self, model: nn.Module, frames: list[data.Frame], judge: Judge | None, args: Settings
    ) -> None:
        digests = [cache.file_digest(f.path) or i + 1 for i, f in enumerate(frames)]  # never equal
        self.facts = [decoding.Facts(1, digest, digest) for digest in digests]
        self.unreadable: dict[str, str] = {}  # a damaged file keeps its row, as in `eval`
        groups = [[frame.path for frame in rows] for rows in procedure_labels.grouped(frames)]
        samples = _all_samples(model, groups, judge, args)
        self.by_first_path = {paths[0]: got for paths, got in zip(groups, samples, strict=True)}
        self.errors = {path: why for got in samples for path, why in got.errors.items()}
        names = [row["path"] for got in samples for row in got.rows]
        facts = [fact._replace(dark=False) for got in samples for fact in got.facts]
        decoding.warn_of_pictures(names, facts)

    def of(self, frames: list[data.Frame]) -> Sample:
        """The samples of these rows' procedures as one, with all that the data says about them."""
        by_path = {frame.path: frame for frame in frames}
        parts = [got for path, got in self.by_first_path.items() if path in by_path]
        return Sample(
            torch.cat([got.values for got in parts]),
            [fact for got in parts for fact in got.facts],
            [run_tables.known(by_path[row["path"]]) | row for got in parts for row in got.rows],
            {path: why for got in parts for path, why in got.errors.items()},
        )


def is_usable(facts: decoding.Facts, row: Row, tau: float) -> bool:
    """As in the procedure rule, a frame counts unless it is blank or noisy."""
    return not facts.blank and (row["quality"] is None or row["quality"] >= tau)


class Bags:
    """What the training loop takes: a frame that stands for each procedure, and its features."""

    def __init__(self, samples: Samples, frames: list[data.Frame], tau: float) -> None:
        self.frames, self.values, left_out = [], [], []
        for rows in procedure_labels.grouped(frames):
            got = samples.of(rows)
            usable = [is_usable(*pair, tau) for pair in zip(got.facts, got.rows, strict=True)]
            if any(usable):
                self.frames.append(rows[0])
                self.values.append(got.values[torch.tensor(usable)])
            else:
                left_out.append(rows[0].procedure)
        if left_out:
            warnings.warn(
                f"{len(left_out)} procedure(s) are left out, since all their frames are blank, "
                f"noisy or unreadable: {data.examples(left_out, 30)}"
            )
        data.require_splits(self.frames, " Procedures with no usable frame do not count.")

    def take(self, indices: Tensor, device: torch.device) -> tuple[Tensor]:
        chosen = [self.values[i] for i in indices.tolist()]
        padded = nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=math.nan)
        return (padded.to(device),)


# Sampling, and the cache


def _all_samples(
    model: nn.Module, groups: list[list[str]], judge: Judge | None, args: Settings
) -> list[Sample]:
    """Each procedure has a cache file of its own, so a killed run or a new video costs little."""
    scorer = judge and runs.files_digest(runs.model_files(Path(args.quality or "")))
    purpose = frozen.cache_purpose(args, args.fps, args.frames_per_procedure, scorer)
    files = [cache.file_for(paths, purpose) for paths in groups]
    samples = {i: got for i, file in enumerate(files) if (got := _read(file))}
    new = [i for i in range(len(groups)) if i not in samples]
    print(f"Features: {len(samples)} procedure(s) are in the cache, and {len(new)} are new.")
    if new:
        width = frozen.feature_count(model)
        cache.make_room(files[0], 4 * width * args.frames_per_procedure * len(new))
    for done, i in enumerate(data.progress(new, len(new), "procedures"), 1):
        samples[i] = _compute(model, groups[i], judge, args)
        if not samples[i].errors:  # what could not be read gets another try
            _write(files[i], samples[i])
        if not sys.stdout.isatty() and done % max(math.ceil(len(new) / 5), 10) == 0:
            print(f"  {done} of {len(new)} are done.")  # a log file has no progress bar
    return [samples[i] for i in range(len(groups))]


def _spread(paths: list[str], args: Settings) -> tuple[list[Row], dict[str, str]]:
    """Frames evenly spread over those that `predict` would take, and any damage at videos' ends."""
    rows, errors = [], {}
    for path in paths:
        if not videos.is_video(path):
            rows.append(Row(path=path))
            continue
        times, damage = videos.frame_times(path)
        rows += [Row(path=path, seconds=time) for time in videos.sampled(times, args.fps)]
        if damage:
            errors[path] = damage
    return decoding.evenly(rows, args.frames_per_procedure), errors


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


def _compute(model: nn.Module, paths: list[str], judge: Judge | None, args: Settings) -> Sample:
    wanted, errors = _spread(paths, args)
    sample = Sample(torch.empty(0, frozen.feature_count(model)), [], [], errors)
    for batch in decoding.batched(_pictures(wanted, errors), 16):  # whole pictures are large
        decoded = decoding.decode_all([source for _, source in batch], args.image_size, args.trim)
        readable = []
        for (row, source), got in zip(batch, decoded, strict=True):
            if isinstance(got, str):
                errors[row["path"]] = got
            else:
                readable.append((row, source, got))
        if not readable:
            continue
        rows, sources, frames = map(list, zip(*readable, strict=True))
        for row, score in zip(rows, judge(sources) if judge else (), strict=False):
            row["quality"] = score
        sample.values = torch.cat([sample.values, frozen.features_of(model, frames, args)])
        sample.facts += [frame.facts for frame in frames]
        sample.rows += rows
    return sample


def _write(file: Path, sample: Sample) -> None:
    facts = np.array(sample.facts, cache.Images.FACTS)
    with runs.atomic(file, cache.remedy(file)) as out:
        np.savez(out, values=sample.values.numpy(), facts=facts, rows=json.dumps(sample.rows))


def _read(file: Path) -> Sample | None:
    if not (saved := cache.read_arrays(file)):
        return None
    rows = json.loads(saved["rows"].item())
    if cache.is_stale([row["path"] for row in rows], saved["facts"]["file_digest"]):
        return None
    facts = [decoding.Facts(*record) for record in saved["facts"].tolist()]
    return Sample(torch.from_numpy(saved["values"]), facts, rows)
