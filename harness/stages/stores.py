"""What a run trains on: pixels, a frozen backbone's features, or each procedure's bag of them."""

import itertools
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import data, devices, files, train
from ..grading import grader, procedures
from ..networks import cuda_graph, features, frozen
from ..reading import cache, checks, decoding, procedure_labels, tables, videos
from ..runs import run_folder, run_tables
from ..runs.records import Row
from ..settings import Settings
from .inputs import Listing, quality_model


class Store(ABC):
    """All frames that --data lists, decoded once. `open_store` chooses the kind."""

    unit = "frames"  # what the training loop counts
    facts: dict[str, decoding.Facts]  # of the readable files, by path
    unreadable: dict[str, str]  # the files that must be left out, with the reasons
    damaged: Mapping[str, str] = {}  # those that keep their rows, and are used as far as they go

    def __init__(
        self, listing: Listing, model: nn.Module, backbone_digest: int | None, args: Settings
    ) -> None:
        self.model, self.backbone_digest, self.args = model, backbone_digest, args
        self.given_labels = listing.given_labels
        self._load(listing.frames)

    @abstractmethod
    def _load(self, listed: list[data.Frame]) -> None: ...

    def select(self, frames: list[data.Frame]) -> list[data.Frame]:
        """Choose the run's frames. Returns those that the positions in `inputs` stand for."""
        self.rows = self._rows(frames)
        return frames

    @abstractmethod
    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor: ...

    @abstractmethod
    def outputs(self, model: grader.Grader, frames: list[data.Frame]) -> grader.Outputs:
        """What a model that was trained from this store gives the frames."""

    def pictures(self) -> tuple[list[str], list[decoding.Facts]]:
        """Every picture that was decoded: its path, and its facts."""
        return list(self.facts), list(self.facts.values())

    def digests(self) -> dict[str, int]:
        """Of each file's pixels, by path. Blank frames are all alike, so they have none."""
        return {path: facts.digest for path, facts in self.facts.items() if not facts.blank}

    def unreadable_among(self, frames: list[data.Frame]) -> dict[str, str]:
        return {f.path: self.unreadable[f.path] for f in frames if f.path in self.unreadable}

    def known(self, frame: data.Frame) -> Row:
        """What the data says about a frame, with its own label in place of its procedure's."""
        label = self.given_labels.get(frame.path, frame.label)
        return Row(path=frame.path) | run_tables.known(frame) | Row(label=label)

    def loop_settings(self) -> Settings:
        return self.args

    def learner(self, plan: train.Plan) -> nn.Module:
        """The network that the loop trains."""
        return self.model

    def whole_weights(self, learned: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the learner's weights to the model's."""
        return learned

    def quality(self, frames: list[data.Frame]) -> Sequence[float | None]:
        """Each frame's score from the quality model. They are cached, since a study asks again."""
        judge, paths = quality_model(self.args), [frame.path for frame in frames]
        purpose = f"scores-{'trimmed' if self.args.trim else 'whole'}.npz"
        judges = map(os.path.abspath, run_folder.model_files(Path(judge.name)))
        file, sample = cache.file_for([*judges, *paths], purpose), cache.sample_digest(paths)
        if (saved := cache.read_arrays(file)).get("sample") == sample:
            return saved["scores"].tolist()
        scores = self._judge(judge, frames)
        with cache.writing(file) as out:
            np.savez(out, scores=scores, sample=sample)
        return scores

    def _judge(self, judge: grader.Grader, frames: list[data.Frame]) -> list[float]:
        rows = list(judge.stream([frame.path for frame in frames]))
        checks.drop_unreadable(frames, grader.errors(rows), skip=False)
        return [row["quality"] for row in rows]

    def _index(self, paths: list[str], facts: Any) -> None:
        self.row_of = {path: i for i, path in enumerate(paths) if facts["aspect"][i]}
        self.facts = {path: decoding.Facts(*facts[i].tolist()) for path, i in self.row_of.items()}

    def _rows(self, frames: list[data.Frame]) -> Tensor:
        return torch.tensor([self.row_of[frame.path] for frame in frames])

    def _about(self, frames: list[data.Frame]) -> tuple[list[decoding.Facts], list[Row]]:
        return [self.facts[frame.path] for frame in frames], list(map(self.known, frames))


class Pixels(Store):
    def _load(self, listed: list[data.Frame]) -> None:
        args, paths = self.args, [frame.path for frame in listed if videos.exists(frame.path)]
        self.images = cache.Images(paths, args.image_size, args.trim)
        self.preprocess = data.Preprocess(args.image_size, self.args.mean, self.args.std)
        self.unreadable = videos.missing(frame.path for frame in listed) | self.images.unreadable
        self._index(paths, self.images.facts)

    def select(self, frames: list[data.Frame]) -> list[data.Frame]:
        self.images.keep_on(self.args.device)
        return super().select(frames)

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        return self.preprocess(*self.images.take(self.rows[indices], device), min_area)

    def _views(self, model: grader.Grader, frames: list[data.Frame]) -> Iterator[Tensor]:
        batches = self._rows(frames).split(grader.BATCH)
        for batch in data.progress(batches, len(batches), "scoring"):
            yield model.preprocess(*self.images.take(batch, model.device))

    def outputs(self, model: grader.Grader, frames: list[data.Frame]) -> grader.Outputs:
        return grader.Outputs(*model.infer(self._views(model, frames)), *self._about(frames))

    def _judge(self, judge: grader.Grader, frames: list[data.Frame]) -> list[float]:
        if not judge.decodes_as(self.images.size, self.images.trim):
            return super()._judge(judge, frames)
        return [clean for views in self._views(judge, frames) for _, clean in judge.forward(views)]


class Features(Store):
    """--freeze: the same loop trains the head alone."""

    def extractor(self) -> features.Extractor:
        return features.Extractor(self.model, self.backbone_digest, self.args)

    def _load(self, listed: list[data.Frame]) -> None:
        paths = [frame.path for frame in listed]
        values, facts, self.unreadable = self.extractor().of_frames(paths)
        self.values = torch.from_numpy(values)  # (N, D)
        self._index(paths, facts)

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        return self.values[self.rows[indices]].to(device)

    def outputs(self, model: grader.Grader, frames: list[data.Frame]) -> grader.Outputs:
        values = self.values[self._rows(frames)]
        return grader.Outputs(model.head(values), [values], *self._about(frames))

    def loop_settings(self) -> Settings:
        """--precision was for the features, and a head is too small to gain from a graph."""
        return replace(self.args, precision="fp32", compile=False, no_cuda_graph=True)

    def learner(self, plan: train.Plan) -> nn.Module:
        args = self.loop_settings()
        head = self._head(plan, continued=bool(args.checkpoint)).to(args.device)
        # Under torchrun each rank has a share of every batch, so the gradients must be averaged.
        frozen.warm_up(cuda_graph.accelerate(head, args), self, plan, args)
        return head

    def _head(self, plan: train.Plan, continued: bool) -> frozen.Head:
        head = frozen.Head(self.model, self.values[self.rows[plan.train]], continued)
        if not (continued or self.args.balance):
            head.start_at_prior(plan.labels[plan.train])
        return head

    def whole_weights(self, learned: dict[str, Tensor]) -> dict[str, Tensor]:
        return frozen.whole_weights(self.model, learned)


class Bags(Features):
    """Procedure labels. In the loop, a procedure's first row stands for its frames' features."""

    unit = "procedures"

    def _load(self, listed: list[data.Frame]) -> None:
        digests = {
            f.path: cache.file_digest(f.path) or files.digest(ascii(f.path).encode())
            for f in listed
        }
        self.facts = {path: decoding.Facts(1, digest, digest) for path, digest in digests.items()}
        score, mark = None, None
        if self.args.quality and not tables.is_table(self.args.quality):
            judge = quality_model(self.args)
            mark = files.files_digest(run_folder.model_files(self.args.quality))

            def score(images: list[decoding.Source]) -> list[float]:
                return [row["quality"] for row in judge.stream(images)]

        groups = list(map(self._by_label, procedure_labels.grouped(listed)))
        self.samples = self.extractor().of_procedures(groups, score, mark)
        pairs = zip(groups, self.samples, strict=True)
        self.sample_of = {path: sample for group, sample in pairs for path in chain(*group)}
        self.unreadable = {}
        self.damaged = {path: why for sample in self.samples for path, why in sample.errors.items()}
        checks.report_unreadable(self.damaged, self.args.skip_unreadable)

    def _by_label(self, rows: list[data.Frame]) -> list[list[str]]:
        found = defaultdict(list)
        for frame in rows:
            found[self.given_labels[frame.path]].append(frame.path)
        return list(found.values())

    def pictures(self) -> tuple[list[str], list[decoding.Facts]]:
        names = [row["path"] for sample in self.samples for row in sample.rows]
        return names, [facts for sample in self.samples for facts in sample.facts]

    def _sampled(self, frames: list[data.Frame]) -> features.Sample:
        """The samples of these rows' procedures as one, with all that the data says about them."""
        known = {frame.path: self.known(frame) for frame in frames}
        parts = [self.sample_of[rows[0].path] for rows in procedure_labels.grouped(frames)]
        return features.Sample(
            torch.cat([sample.values for sample in parts]),
            [fact for sample in parts for fact in sample.facts],
            [known[row["path"]] | row for sample in parts for row in sample.rows],
        )

    def select(self, frames: list[data.Frame]) -> list[data.Frame]:
        chosen, self.bags, left_out = [], [], []
        for rows in procedure_labels.grouped(frames):
            sample = self._sampled(rows)
            usable = procedures.usable(sample.facts, sample.rows, self.args.tau)
            shown = {row["label"] for row in itertools.compress(sample.rows, usable)}
            if rows[0].label in shown:
                chosen.append(rows[0])
                self.bags.append(sample.values[torch.tensor(usable)])
            else:
                left_out.append(rows[0].procedure)
        if left_out:
            warnings.warn(
                f"{len(left_out)} procedure(s) are left out, since all frames with their label are "
                f"blank, noisy or unreadable: {data.examples(left_out, 30)}"
            )
        data.require_splits(chosen, " Procedures with no usable frame do not count.")
        return chosen

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        chosen = [self.bags[i] for i in indices.tolist()]
        padded = nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=math.nan)
        return padded.to(device)

    def outputs(self, model: grader.Grader, frames: list[data.Frame]) -> grader.Outputs:
        sample = self._sampled(frames)
        return grader.Outputs(model.head(sample.values), [sample.values], sample.facts, sample.rows)

    def quality(self, frames: list[data.Frame]) -> Sequence[float | None]:
        return [frame.quality for frame in frames]  # the sampled frames have scores of their own

    def _head(self, plan: train.Plan, continued: bool) -> frozen.Head:
        """The frames' prior is unknown, so the bias starts at zero."""
        training = torch.cat([self.bags[i] for i in plan.train.tolist()])
        return frozen.PooledHead(self.model, training, continued, self.args.share)


def open_store(
    listing: Listing, model: nn.Module, backbone_digest: int | None, args: Settings
) -> Store:
    kind = Bags if args.procedure_labels else Features if args.freeze else Pixels
    if devices.ranks()[1] > 1:  # decode once; other machines then fill caches of their own
        devices.on_rank_zero(lambda: kind(listing, model, backbone_digest, args).unreadable)
    return kind(listing, model, backbone_digest, args)
