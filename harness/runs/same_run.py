"""The one answer to "is this the same run?"

Resuming, joining a fold, loading a cross-validation and pairing the runs of a study each compare
two `Description`s. The caller names what may differ, and everything else must match.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import PIL

from .. import InputError, __version__, data, files, settings
from . import cohorts, moves, run_folder, run_tables, source
from .records import Row

_COLUMNS = ("label", "split", "patient", "procedure", "quality")
# Settings that may differ. The data and the weights are compared by their contents instead.
INCIDENTAL = {
    *("out", "default_out", "root", "resume", "overwrite", "data", "quality", "folds"),
    *("device", "precision", "compile", "no_cuda_graph", "no_malloc_tuning", "libraries", "code"),
    *("version", "skip_unreadable", "skipped", "warnings", "weights_source"),
    *("columns", "images", "grades", "frames", "key", "recode", "combine", "encoding"),
    *("drawn", "copies", "no_trim", "allow_overlap", "hide_names", "mask", "skip_graded"),
    *("allow_new_code", "resumed_with", "checkpoint", "earlier_columns"),
}
Digests = Sequence[tuple[int, int]]  # for each frame: that of its stored pixels, and of its file


@dataclass
class Description:
    """What decides a run's result. A part that is empty was not recorded, and is not compared."""

    settings: dict[str, Any] = field(default_factory=dict)  # with digests of the models it reads
    frames: Sequence[data.Frame] | None = None
    pixels: dict[str, set[int]] = field(default_factory=dict)  # by path: digests that fit the frame


def describe(config: dict[str, Any], frames: Sequence[data.Frame], pixels: Digests) -> Description:
    """A run that is about to begin."""
    pairs = zip(frames, pixels, strict=True)
    return Description(config, frames, {frame.path: set(digests) for frame, digests in pairs})


def of_rows(rows: Iterable[Row]) -> Description:
    """The frames in one of a run's tables."""
    return Description(frames=run_tables.frames_of(rows))


def read(folder: Path, with_pixels: bool = False) -> Description:
    """A training run that has begun."""
    config = run_folder.read_config(folder)
    frames = run_tables.read_frames(folder / "frames.csv", config["classes"])
    return Description(
        config, frames, run_folder.read_pixels(folder, frames) if with_pixels else {}
    )


def differences(before: Description, now: Description, *may_differ: str) -> list[str]:
    """How two runs differ, in words.

    `may_differ` names settings and columns of frames.csv. It may also hold "added", for frames that
    only `now` has, "unscored", for quality scores that only one of the two has, and "folder", for
    data that has moved.
    """
    if "folder" in may_differ and before.frames and now.frames:
        move = moves.find([f.path for f in before.frames], [f.path for f in now.frames])
        pixels = {move.path(path): digests for path, digests in before.pixels.items()}
        before = Description(before.settings, list(map(move.frame, before.frames)), pixels)
    no_patients = before.frames and not any(frame.patient for frame in before.frames)
    if no_patients and "patient" in (before.settings.get("split_by"), now.settings.get("split_by")):
        may_differ += ("split_by",)  # it had no effect
    changes = _of_settings(before.settings, now.settings, may_differ)
    if not changes and before.frames is not None and now.frames is not None:
        changes = _of_frames(before.frames, now.frames, may_differ)
    return changes or _of_pixels(before, now)


def _of_settings(before: dict[str, Any], now: dict[str, Any], free: Sequence[str]) -> list[str]:
    before, now = (json.loads(files.to_json(config)) for config in (before, now))
    if before and now and before["stage"] not in settings.TRAINING_STAGES:
        free = [*free, *settings.unused(before), "backbone", "mean", "std"]  # see its checkpoint
    changes = []
    for key in sorted((before.keys() & now.keys()) - INCIDENTAL - set(free)):
        if before[key] == now[key]:
            continue
        if key == "backbone_digest":
            changes.append("the frozen backbone gets other --weights, and so gives other features")
        elif key.endswith("_digest"):
            changes.append(f"the contents of --{key.removesuffix('_digest')} differ")
        else:
            old, new = ("not given" if c[key] is None else c[key] for c in (before, now))
            changes.append(f"{key.replace('_', '-')} was {old}, and is now {new}")
    # A run with frame labels has its scores in frames.csv. For other runs, the flag itself counts.
    if all(c.get("stage") == "predict" or c.get("procedure_labels") for c in (before, now)):
        old, new = (config.get("quality") for config in (before, now))
        if bool(old) != bool(new):
            changes.append(f"--quality was {old or 'not given'}, and is now {new or 'not given'}")
    return changes


def _of_frames(
    before: Sequence[data.Frame], now: Sequence[data.Frame], free: Sequence[str]
) -> list[str]:
    def same(column: str, a: Any, b: Any) -> bool:
        if column == "quality" and None not in (a, b):
            return abs(a - b) <= 1e-4  # scores may differ by rounding
        if column in ("patient", "procedure") and a and b:
            return cohorts.loose_id(a) == cohorts.loose_id(b)
        return a == b or (column == "quality" and "unscored" in free)

    old, new = ({frame.path: frame for frame in frames} for frames in (before, now))
    found = {"are missing": old.keys() - new.keys()}
    if "added" not in free:
        found["were added"] = new.keys() - old.keys()
    for column in (column for column in _COLUMNS if column not in free):
        found[f"have another {column}"] = {
            path
            for path in old.keys() & new.keys()
            if not same(column, getattr(old[path], column), getattr(new[path], column))
        }
    return [
        f"{len(paths)} frame(s) {how}: {data.examples(sorted(paths))}"
        for how, paths in found.items()
        if paths
    ]


def _of_pixels(before: Description, now: Description) -> list[str]:
    changed = [
        path
        for path, digests in before.pixels.items()
        if path in now.pixels and digests.isdisjoint(now.pixels[path])
    ]
    if not changed:
        return []
    change = f"the pixels differ in {data.examples(changed)}"
    pillow = before.settings.get("libraries", {}).get("PIL")
    if pillow not in (None, PIL.__version__):
        change += (
            f" (Pillow was {pillow} and is now {PIL.__version__}, which may resize differently)"
        )
    if before.settings.get("code", source.current())["version"] != __version__:
        change += " (another release of CLoE began the run, and may have read them differently)"
    return [change]


# Who may differ in what


def check_folds(fold: Path, ours: Description, drawn: dict[str, int] | None = None) -> None:
    """Refuse a fold whose settings, frames, scores or pixels differ from those beside it.

    A fold that is about to begin passes the fold that it has `drawn` for each path.
    """
    for other in run_folder.fold_folders(fold.parent):
        if other == fold or not (other / "frames.csv").exists():
            continue
        theirs = read(other, with_pixels=bool(drawn))
        changes = differences(theirs, ours, "fold", "split", "folder")
        if drawn and not changes:
            frames = theirs.frames or ()
            move = moves.find([frame.path for frame in frames], drawn)
            tested = {move.path(frame.path) for frame in frames if frame.split == "test"}
            wanted = {f.path for f in ours.frames or () if drawn[f.path] == theirs.settings["fold"]}
            if tested != wanted:
                changes = ["the frames are now divided into other folds"]
        if changes:
            raise InputError(
                f"{fold} differs from {other}: {'; '.join(changes)}.\n"
                "Undo that, choose another --out, or replace all folds: --overwrite with no --fold."
            )


def check_paired(other: Path, folder: Path, ours: Description, beginning: bool = False) -> None:
    """Refuse to put two runs in one study, unless they differ only in what a study varies."""
    theirs = read(other, with_pixels=beginning)
    varied = ["protocol", "mix", "seed", "epochs", "patience", "unscored", "folder"]
    if theirs.settings["backbone"] != ours.settings["backbone"]:
        varied += ["backbone", "optimizer", "lr", "schedule", "batch_size", "mean", "std"]
    if "backbone" in varied or ours.settings["weights"] == "none":
        varied.append("backbone_digest")
    if changes := differences(theirs, ours, *varied):
        raise InputError(
            f"{folder} cannot be paired with {other}: {'; '.join(changes)}.\n"
            "Restore the data and the --quality that the study began with, or choose another --out."
        )
