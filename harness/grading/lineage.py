"""The frames that a model, and any it was fine-tuned from, have seen: to warn of test leaks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import cloe, data, files
from ..networks import checkpoints
from ..reading import checks, decoding, videos
from ..runs import run_folder, run_tables
from ..runs.run import Run

# Digests of the frames in "train" and in "val": of their files, their videos and their pixels.
Seen = dict[str, Tensor]


def _run_frames(checkpoint: Path) -> list[data.Frame]:
    """The frames of the run that a checkpoint lies in, if any, or of a cross-validation's folds."""
    frames = []
    for model in run_folder.model_files(checkpoint):
        config, table = run_folder.read_config(model.parent), model.with_name("frames.csv")
        if config and table.exists():
            frames += run_tables.read_frames(table, config["classes"])
    return frames


def _seen_by(
    checkpoint: Path, about: Mapping[str, Any], listed: list[data.Frame]
) -> dict[str, set[int]]:
    if about.get("seen"):
        return {split: set(digests.tolist()) for split, digests in about["seen"].items()}
    # A checkpoint may hold no digests, while its run still lists the files.
    seen: dict[str, set[int]] = {"train": set(), "val": set()}
    frames = [frame for frame in listed if frame.split in seen]
    found = 0
    for frame in frames:
        with suppress(OSError):
            seen[str(frame.split)].add(files.digest(Path(frame.path).read_bytes()))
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
        # Likewise for videos.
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


def record(frames: list[data.Frame], facts: dict[str, decoding.Facts], run: Run) -> Seen:
    """What a run's model will have seen. An ancestor's record is checked, and handed on."""
    seen: dict[str, set[int]] = {"train": set(), "val": set()}
    parent = run.args.checkpoint or Path(run.args.weights)
    about = checkpoints.read_tensors(parent) if parent.is_file() else {}
    if about.get("format") == "cloe":
        test = [frame for frame in frames if frame.split == "test"]
        seen = check_test(parent, about, test, [facts[frame.path] for frame in test])
    only_clean = cloe.PROTOCOLS[run.protocol].phases == ("clean",)
    for split, digests in seen.items():
        used = [frame for frame in frames if frame.split == split]
        if split == "train" and only_clean:
            used = [frame for frame in used if (frame.quality or 0) >= run.args.tau]
        digests.update(_videos(used).values())
        for frame in used:
            digests |= {facts[frame.path].digest, facts[frame.path].file_digest}
    return {split: torch.tensor(sorted(digests)) for split, digests in seen.items()}
