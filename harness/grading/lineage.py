"""The frames that a model, and any it was fine-tuned from, have seen. They are no test for it."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import InputError, cloe, data
from ..networks import checkpoints
from ..reading import cache, decoding, splits, videos
from ..runs import formats, run_folder, run_tables
from ..runs.run import Run
from ..settings import Settings

# Digests of the frames in "train" and in "val": of their files, their videos and their pixels.
Seen = dict[str, Tensor]
Facts = Mapping[str, decoding.Facts]  # by path, for the frames that are decoded


def _run_frames(checkpoint: Path) -> list[data.Frame]:
    """The frames of the run that a checkpoint lies in, if any, or of a cross-validation's folds."""
    frames = []
    for model in run_folder.model_files(checkpoint):
        config, table = run_folder.read_config(model.parent), model.with_name("frames.csv")
        if config and table.exists():
            frames += run_tables.read_frames(table, config["classes"])
    if frames and (table := checkpoint / "held-out.csv").exists():
        rows = run_tables.read_rows(table, config["classes"])
        frames += [data.Frame(row["path"], split="test") for row in rows]
    return frames


def _videos(frames: Iterable[data.Frame]) -> dict[str, int]:
    """The fingerprints of the frames' videos, by path."""
    clips = videos.videos_of(frames)
    return {clip: digest for clip in clips if (digest := videos.fingerprint(clip))}


class Past:
    """What a checkpoint knows already. With no checkpoint, it knows nothing."""

    def __init__(self, checkpoint: Path | None = None, about: Mapping[str, Any] = {}) -> None:
        listed = _run_frames(checkpoint) if checkpoint else []
        used = [frame for frame in listed if frame.split != "test"]
        self.name, self.own_test = checkpoint, {f.path for f in listed if f.split == "test"}
        seen = formats.seen(about, used) if checkpoint else {}
        self.is_known, self.seen = seen is not None, seen or {}
        self.digests = set(_videos(used).values()).union(*self.seen.values())
        self.patients = {splits.loose_id(frame.patient) for frame in used if frame.patient}

    def require_record(self, allow: bool) -> None:
        """Stop, if nothing says which frames the checkpoint has seen."""
        if self.is_known:
            return
        problem = f"{self.name} does not record its training frames"
        if not allow:
            raise InputError(
                f"{problem}, so the test frames may not be new to it.\nIf you know that they are "
                "new, pass --allow-overlap."
            )
        warnings.warn(f"{problem}. If the test frames are not new, the metrics are optimistic.")

    def has_seen(self, frames: Sequence[data.Frame], facts: Facts) -> set[str]:
        """The paths of the frames whose file, video or, by their `facts`, pixels it knows."""
        if not self.digests:
            return set()
        clips = _videos(frames)

        def marks(path: str) -> set[int | None]:
            got = facts.get(path)
            own = (got.digest, got.file_digest) if got else (cache.file_digest(path),)
            return {clips.get(videos.video_of(path) or ""), *(() if got and got.blank else own)}

        return {frame.path for frame in frames if marks(frame.path) & self.digests}

    def knows_patient(self, frame: data.Frame) -> bool:
        return splits.loose_id(frame.patient or "") in self.patients

    def new_among(self, test: list[data.Frame], facts: Facts, allow: bool) -> list[data.Frame]:
        """The test frames to score: those that are new to it, or all if overlap is allowed."""
        seen = self.has_seen(test, facts)
        kept = test if allow else [frame for frame in test if frame.path not in seen]
        known = f"{self.name} was trained or selected on {len(seen)} of the {len(test)} test files"
        if not kept:
            raise InputError(f"{known}. Pass new data, or --allow-overlap to score them anyway.")
        if seen and allow:
            warnings.warn(f"{known}, so the metrics are optimistic: {data.examples(sorted(seen))}")
        elif seen:
            print(f"{known}. Those are left out, and {len(kept)} are scored.")
        self._check_patients(kept, [frame for frame in test if frame.path in seen], allow)
        return kept

    def _check_patients(self, kept: list[data.Frame], seen: list[data.Frame], allow: bool) -> None:
        """New frames are no test either, if they are of a patient whom it has seen."""
        unnamed = [f.path for f in kept if not (f.patient or f.path in self.own_test)]
        if seen and self.patients and unnamed and not allow:
            raise InputError(
                f"no patient is known for {data.examples(unnamed)}, which may be of the same "
                "patients as the files that are left out.\nName the patients with --columns "
                "patient=HEADER or --patient-pattern, or pass --allow-overlap."
            )
        # A model that was copied out of its run knows a patient only by that patient's files.
        by_file = {splits.loose_id(f.patient) for f in seen if f.patient and not self.own_test}
        known = self.patients | by_file
        shared = {f.patient for f in kept if f.patient and splits.loose_id(f.patient) in known}
        if not shared:
            return
        problem = (
            f"{len(shared)} test patient(s) have the id of a patient whom {self.name} was "
            f"trained or selected on: {data.examples(sorted(shared), 20)}"
        )
        if not allow:
            raise InputError(
                f"{problem}.\nRemove their frames from --data. If they are other people, or to "
                "score every frame anyway, pass --allow-overlap."
            )
        warnings.warn(f"{problem}. If they are the same people, the metrics are optimistic.")


def of_parent(args: Settings) -> Past:
    """The past of the model that a run continues from, or takes its backbone from."""
    parent = args.checkpoint or Path(args.weights)
    about = checkpoints.read_tensors(parent) if parent.is_file() else {}
    return Past(parent, about) if about.get("format") == "cloe" else Past()


def record(frames: list[data.Frame], facts: Facts, past: Past, run: Run) -> Seen:
    """What a run's model will have seen, its ancestors' frames included."""
    seen = {split: set(past.seen.get(split, ())) for split in ("train", "val")}
    only_clean = cloe.PROTOCOLS[run.args.protocol].phases == ("clean",)
    for split, digests in seen.items():
        used = [frame for frame in frames if frame.split == split]
        if split == "train" and only_clean:
            used = [frame for frame in used if (frame.quality or 0) >= run.args.tau]
        digests.update(_videos(used).values())
        for frame in used:
            digests |= {facts[frame.path].digest, facts[frame.path].file_digest}
    return {split: torch.tensor(sorted(digests)) for split, digests in seen.items()}
