"""The one answer to "is this the same run?"

Resuming, joining a fold, loading a cross-validation and pairing the runs of a study each compare
two `Description`s. The caller names what may differ, and everything else must match.
"""

import json
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import PIL

from .. import InputError, data, files, models, settings
from . import formats, run_folder, run_tables, source
from .records import Row

_COLUMNS = ("label", "split", "patient", "procedure", "quality")
# Settings that may differ. The data and the weights are compared by their contents instead.
INCIDENTAL = {
    *("out", "default_out", "root", "resume", "overwrite", "data", "quality", "folds"),
    *("device", "precision", "compile", "no_cuda_graph", "no_malloc_tuning", "libraries", "code"),
    *("version", "skip_unreadable", "skipped", "warnings", "weights_source"),
    *("columns", "images", "grades", "frames", "key", "recode", "combine", "encoding"),
    *("drawn", "copies", "no_trim", "allow_overlap", "hide_names", "mask", "skip_graded"),
    *("allow_new_code", "resumed_with", "checkpoint"),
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
    if not with_pixels:
        return Description(config, frames)
    listed, model = folder / "digests.json", folder / "model.pt"
    digests = json.loads(listed.read_bytes()) if listed.exists() else ()
    seen = models.read_file(model).get("seen") if model.exists() and not digests else None
    return Description(config, frames, formats.pixels(config, frames, digests, seen))


def differences(before: Description, now: Description, *may_differ: str) -> list[str]:
    """How two runs differ, in words.

    `may_differ` names settings and columns of frames.csv. It may also hold "added", for frames that
    only `now` has, and "unscored", for quality scores that only one of the two has.
    """
    no_patients = before.frames and not any(frame.patient for frame in before.frames)
    if no_patients and before.settings.get("split_by") == "patient":
        may_differ += ("split_by",)  # it had no effect
    changes = _of_settings(before.settings, now.settings, may_differ)
    if not changes and before.frames is not None and now.frames is not None:
        changes = _of_frames(before.frames, now.frames, may_differ)
    return changes or _of_pixels(before, now)


def _of_settings(before: dict[str, Any], now: dict[str, Any], free: Sequence[str]) -> list[str]:
    before, now = (json.loads(files.to_json(config)) for config in (before, now))
    if before and now and before["stage"] not in settings.TRAINING_STAGES:
        free = [*free, *settings.unused(before), "backbone", "mean", "std"]  # see its checkpoint
    changes = [
        f"the contents of --{key.removesuffix('_digest').replace('backbone', 'weights')} differ"
        if key.endswith("_digest")
        else f"{key.replace('_', '-')} was {before[key]}, and is now {now[key]}"
        for key in sorted((before.keys() & now.keys()) - INCIDENTAL - set(free))
        if before[key] != now[key]
    ]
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
    old, new = before.settings.get("libraries", {}).get("PIL"), PIL.__version__
    cause = f" (Pillow was {old} and is now {new}, which may resize differently)"
    return [f"the pixels differ in {data.examples(changed)}{cause * (old not in (None, new))}"]


# Who may differ in what


def _refuse_older(other: Path, reason: str) -> None:
    if reason:
        raise InputError(
            f"no run can be added beside {other}, because {reason}. An earlier version of CLoE "
            "began it. Its finished runs still open. To train them all, choose another --out."
        )


def _check_beginning(other: Path, theirs: Description, ours: Description) -> None:
    """A new run must start as the others did, and with the same code."""
    _refuse_older(other, formats.other_start(theirs.settings))
    if not (changed := data.examples(source.changed_since(theirs.settings), 9)):
        return
    if not ours.settings["allow_new_code"]:
        raise InputError(
            f"the code has changed since {other} was trained: {changed}.\nChoose another --out, so "
            "that no result mixes the two versions. If the change cannot affect training, pass "
            "--allow-new-code."
        )
    warnings.warn(f"the runs beside this one were trained with another version of {changed}")


def check_folds(fold: Path, ours: Description, drawn: dict[str, int] | None = None) -> None:
    """Refuse a fold whose settings, frames, scores or pixels differ from those beside it.

    A fold that is about to begin passes the fold that it has `drawn` for each path.
    """
    for other in run_folder.fold_folders(fold.parent):
        if other == fold or not (other / "frames.csv").exists():
            continue
        theirs = read(other, with_pixels=bool(drawn))
        if changes := differences(theirs, ours, "fold", "split"):
            raise InputError(
                f"{fold} differs from {other}: {'; '.join(changes)}.\n"
                "Undo that, choose another --out, or replace all folds: --overwrite with no --fold."
            )
        if drawn:
            number, frames = theirs.settings["fold"], theirs.frames or ()
            moved = any((f.split == "test") != (drawn[f.path] == number) for f in frames)
            if moved and theirs.settings["fold_names"]:
                raise InputError(f"--folds has changed since {other} began. Choose another --out.")
            _refuse_older(other, "its folds were drawn in another way" * moved)
            _check_beginning(other, theirs, ours)


def tested_rows(fold: Path) -> list[Row]:
    """A finished fold's predictions, which must be those of its test frames."""
    run, file = read(fold), fold / "predictions.csv"
    rows = run_tables.read_rows(file, run.settings["classes"])
    test = Description(frames=[frame for frame in run.frames or () if frame.split == "test"])
    changes = differences(test, of_rows(rows), "split", "patient", "procedure", "quality")
    if run.settings["procedure_labels"]:  # the rows are sampled frames, so only their number counts
        changes = []
    graded = len(run_tables.graded(rows))
    if graded != (count := run_folder.read_metrics(fold)["test"]["n"]):
        changes = [f"it has {graded} rows, and the fold tested {count} frames"]
    if changes:
        raise InputError(f"{file} is not as its fold wrote it: {'; '.join(changes)}. Restore it.")
    return rows


def check_paired(other: Path, folder: Path, ours: Description, beginning: bool = False) -> None:
    """Refuse to put two runs in one study, unless they differ only in what a study varies."""
    theirs = read(other, with_pixels=beginning)
    if beginning:
        _check_beginning(other, theirs, ours)
    varied = ["protocol", "mix", "seed", "epochs", "patience", "unscored"]
    if theirs.settings["backbone"] != ours.settings["backbone"]:
        varied += ["backbone", "optimizer", "lr", "schedule", "batch_size", "mean", "std"]
    if "backbone" in varied or ours.settings["weights"] == "none":
        varied.append("backbone_digest")
    if changes := differences(theirs, ours, *varied):
        raise InputError(
            f"{folder} cannot be paired with {other}: {'; '.join(changes)}.\n"
            "Restore the data and the --quality that the study began with, or choose another --out."
        )
