"""What a model and its ancestors have seen, so that nobody tests it on those frames unawares."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import cloe, data, run_tables, runs
from .networks import checkpoints
from .reading import checks, decoding
from .settings import Settings

# Digests of the frames in "train" and in "val": of their files, and of their decoded pixels.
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
            "images are not all at hand. Check yourself that the test frames are new to it."
        )
    return seen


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
                f"{checkpoint} {use} {len(known)} of the {len(test)} test frames, so the figures "
                f"flatter it: {data.examples(known)}"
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
        for i in positions:
            seen[split] |= {store.facts[i].digest, store.facts[i].file_digest}
    return {"train": torch.tensor(sorted(seen["train"])), "val": torch.tensor(sorted(seen["val"]))}


def changed(
    frames: Sequence[data.Frame],
    facts: Sequence[decoding.Facts],
    seen: Seen | None,
    splits: Sequence[str],
) -> list[str]:
    """The frames of some splits that a record should know, and does not."""
    known = set(torch.cat(list(seen.values())).tolist()) if seen else set()
    return [
        frame.path
        for frame, got in zip(frames, facts, strict=True)
        if known and frame.split in splits and not known & {got.digest, got.file_digest}
    ]
