"""The frames that a model, and any it was fine-tuned from, have seen: to warn of test leaks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import cloe, data, run_tables, runs
from .networks import checkpoints
from .reading import checks, decoding, videos
from .settings import Settings

# Digests of the frames in "train" and in "val": of their files, their videos and their pixels.
Seen = dict[str, Tensor]


def _run_frames(checkpoint: Path) -> list[data.Frame]:
    """The frames of the run that a checkpoint lies in, if any, or of a cross-validation's folds."""
    frames = []
    for model in runs.model_files(checkpoint):
        config, table = runs.read_config(model.parent), model.with_name("frames.csv")
        if config and table.exists():
            frames += run_tables.read_frames(table, config["classes"])
    return frames


def _seen_by(
    checkpoint: Path, about: Mapping[str, Any], listed: list[data.Frame]
) -> dict[str, set[int]]:
    if about.get("seen"):
        return {split: set(digests.tolist()) for split, digests in about["seen"].items()}
    # Version 1 kept no digests, but its run may still list the files.
    seen: dict[str, set[int]] = {"train": set(), "val": set()}
    frames = [frame for frame in listed if frame.split in seen]
    found = 0
    for frame in frames:
        with suppress(OSError):
            seen[str(frame.split)].add(decoding.digest(Path(frame.path).read_bytes()))
            found += 1
    if not frames or found < len(frames):
        warnings.warn(
            f"{checkpoint} does not record its training frames, and its run's frames.csv and "
            "images cannot all be found. Check for yourself that the test frames are new to it."
        )
    return seen


def _videos(frames: Iterable[data.Frame]) -> dict[str, int]:
    """The fingerprints of the frames' videos, by path."""
    clips = dict.fromkeys(filter(None, (videos.video_of(frame.path) for frame in frames)))
    return {clip: digest for clip in clips if (digest := videos.fingerprint(clip))}


def check_test(
    checkpoint: Path,
    about: Mapping[str, Any],
    test: Sequence[data.Frame],
    facts: Sequence[decoding.Facts],
) -> dict[str, set[int]]:
    """Warn of test frames and patients that a model knows. Returns the digests that it has seen."""
    listed = _run_frames(checkpoint)
    seen = _seen_by(checkpoint, about, listed)
    uses = {"train": "was trained on", "val": "had its epoch chosen with"}
    for split, use in uses.items():
        pairs = zip(test, facts, strict=True)
        if known := [f.path for f, got in pairs if seen[split] & {got.digest, got.file_digest}]:
            warnings.warn(
                f"{checkpoint} {use} {len(known)} of the {len(test)} test frames, so the metrics "
                f"are optimistic: {data.examples(known)}"
            )
        # An older checkpoint has no digests of videos, but its run may still list them.
        used = seen[split] | set(_videos([f for f in listed if f.split == split]).values())
        if clips := [clip for clip, digest in _videos(test).items() if digest in used]:
            warnings.warn(
                f"{checkpoint} {use} frames of {len(clips)} of the test videos, so the metrics are "
                f"optimistic: {data.examples(clips)}"
            )
    patients = {checks.loose_id(f.patient) for f in listed if f.split == "train" and f.patient}
    if shared := [f.patient for f in test if f.patient and checks.loose_id(f.patient) in patients]:
        names = sorted(map(str, set(shared)))
        warnings.warn(
            f"{len(names)} test patient(s), with {len(shared)} of the {len(test)} test frames, "
            f"have the id of a training patient of {checkpoint}: {data.examples(names)}"
        )
    return seen


def record(
    frames: list[data.Frame], store: Any, curriculum: cloe.Curriculum, args: Settings
) -> Seen:
    """What a run's model will have seen. An ancestor's record is checked, and handed on."""
    train, val, test = (data.positions(frames, split).tolist() for split in data.SPLITS)
    seen: dict[str, set[int]] = {"train": set(), "val": set()}
    parent = args.checkpoint or Path(args.weights or "")
    # From version 2 on, last.pt has the record, so a resumed run does not need the ancestor.
    if parent.is_file() and args.resumes in (None, 1):
        about = checkpoints.read_tensors(parent)
        if about.get("format") == "cloe":
            seen = check_test(
                parent, about, [frames[i] for i in test], [store.facts[i] for i in test]
            )
    trained = [train[i] for phase in curriculum.phases for i in curriculum.subsets[phase]]
    for split, positions in (("train", trained), ("val", val)):
        seen[split].update(_videos(frames[i] for i in positions).values())
        for i in positions:
            seen[split] |= {store.facts[i].digest, store.facts[i].file_digest}
    return {"train": torch.tensor(sorted(seen["train"])), "val": torch.tensor(sorted(seen["val"]))}
