"""Whether a test is new to a model and to its ancestors. docs/training.md has the rule."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import InputError, cloe, data
from ..networks import checkpoints
from ..reading import cache, decoding, folders, videos
from ..runs import cohorts, formats, moves
from ..settings import Settings

Facts = Mapping[str, decoding.Facts]  # by path, for the frames that are decoded
_NO_TEST_IDS = "{} has no patient. Name one with --columns patient=HEADER or --patient-pattern."
_NO_MODEL_IDS = "Its patients' ids are unknown. If it was copied from a run, use that run's folder."


def _videos(frames: Sequence[data.Frame]) -> dict[str, int]:
    """The fingerprints of the frames' videos, by path."""
    clips = videos.videos_of(frames)
    return {clip: digest for clip in clips if (digest := videos.fingerprint(clip))}


class Past:
    """What a checkpoint knows already. With no checkpoint, it knows nothing."""

    def __init__(self, checkpoint: Path | None, about: Mapping[str, Any], args: Settings) -> None:
        self.name, self.args = checkpoint, args
        self.listed, self.cohorts = cohorts.read(checkpoint, about) if checkpoint else ([], [])
        used = [frame for frame in self.listed if frame.split != "test"]
        self.seen = formats.seen(about, used) if checkpoint else {}  # None if it is not recorded
        self.digests = set(_videos(used).values()).union(*(self.seen or {}).values())

    def _ids(self, frame: data.Frame, cohort: cohorts.Cohort) -> set[str]:
        """Those of a frame's ids that can be compared with a cohort's."""
        if not cohort.patients or cohort.published != data.is_published(frame.path):
            return set()
        found = cohort.pattern and folders.patient_by(cohort.pattern, frame.path, self.args)
        return {cohorts.comparable_id(name) for name in (frame.patient, found) if name}

    def known_patient(self, frame: data.Frame) -> str:
        """The frame's patient, if that id is one that it was trained or validated on."""
        shared = [name for c in self.cohorts for name in self._ids(frame, c) if name in c.patients]
        return min(shared) if shared and not self.args.new_patients else ""

    def require_comparable(self, test: list[data.Frame]) -> None:
        """Stop, or say so, if the test patients cannot be compared with those that it knows."""
        move = moves.find([frame.path for frame in self.listed], [frame.path for frame in test])
        accepted = {move.path(frame.path) for frame in self.listed if frame.split == "test"}
        pairs = [(f, c) for f in test if f.path not in accepted for c in self.cohorts]
        unchecked = [(frame, cohort) for frame, cohort in pairs if not self._ids(frame, cohort)]
        if self.args.new_patients or not unchecked:
            return
        for frame, cohort in [] if self.args.allow_overlap else unchecked:
            if self.seen is None or (cohort.strict and not data.is_published(frame.path)):
                why = _NO_TEST_IDS.format(frame.path) if cohort.patients else _NO_MODEL_IDS
                raise InputError(
                    f"nothing shows that the test patients are new to {self.name}. {why}\nIf you "
                    "know that they are other people, pass --new-patients."
                )
        warnings.warn(
            f"the test patients were not checked against those of {self.name}. If some are the "
            "same people, the metrics are optimistic."
        )

    def has_seen(self, frames: Sequence[data.Frame], facts: Facts) -> set[str]:
        """The paths of the frames whose file, video or, by their `facts`, pixels it knows."""
        clips = _videos(frames) if self.digests else {}

        def marks(path: str) -> set[int | None]:
            video, fact = clips.get(videos.video_of(path) or ""), facts.get(path)
            if not fact:
                return {video, cache.file_digest(path)}
            return {video} if fact.blank else {video, fact.digest, fact.file_digest}

        return {frame.path for frame in frames if self.digests and marks(frame.path) & self.digests}

    def new_among(self, test: list[data.Frame], facts: Facts) -> list[data.Frame]:
        """The test frames to score: those that are new to it, or all if overlap is allowed."""
        seen, allow = self.has_seen(test, facts), self.args.allow_overlap
        kept = test if allow else [frame for frame in test if frame.path not in seen]
        known = f"{self.name} was trained or validated on {len(seen)} of the {len(test)} test files"
        if not kept:
            raise InputError(f"{known}. Pass new data, or --allow-overlap to score them anyway.")
        if seen and allow:
            warnings.warn(f"{known}, so the metrics are optimistic: {data.examples(sorted(seen))}")
        elif seen:
            print(f"{known}. Those are left out, and {len(kept)} are scored.")
        if shared := sorted(set(map(self.known_patient, kept)) - {""}):
            problem = (
                f"{len(shared)} test patient(s) have the id of a patient whom {self.name} was "
                f"trained or validated on: {data.examples(shared, 20)}"
            )
            if not allow:
                raise InputError(
                    f"{problem}.\nIf they are other people, pass --new-patients. Otherwise remove "
                    "their frames from --data, or score them anyway with --allow-overlap."
                )
            warnings.warn(f"{problem}. If they are the same people, the metrics are optimistic.")
        return kept


def of_parent(args: Settings) -> Past:
    """The past of the model that a run continues from, or takes its backbone from."""
    parent = args.checkpoint or Path(args.weights)
    about = checkpoints.read_tensors(parent) if parent.is_file() else {}
    return Past(parent if about.get("format") == "cloe" else None, about, args)


def record(frames: list[data.Frame], facts: Facts, past: Past) -> dict[str, Any]:
    """The entries of model.pt that say what a run's model and its ancestors will have seen."""
    args, seen = past.args, {}
    only_clean = cloe.PROTOCOLS[args.protocol].phases == ("clean",)
    for split in ("train", "val"):
        used = [frame for frame in frames if frame.split == split]
        if split == "train" and only_clean:
            used = [frame for frame in used if (frame.quality or 0) >= args.tau]
        digests = {*(past.seen or {}).get(split, ()), *_videos(used).values()}
        for frame in used:
            digests |= {facts[frame.path].digest, facts[frame.path].file_digest}
        seen[split] = torch.tensor(sorted(digests))
    every = [*past.cohorts, cohorts.of_run(vars(args), frames)]
    return {"seen": seen, "needs_patients": any(cohort.strict for cohort in every)}
