"""Folds, published or drawn, and the units that a fold or a split keeps whole."""

import json
import os
import random
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from .. import InputError, data
from ..runs.cohorts import loose_id
from ..settings import Settings
from . import locating, tables, videos


def apply_fold(frames: Sequence[data.Frame], folds: Path, fold: int, args: Settings) -> None:
    """Apply an official fold: LIMUC's is the validation split, and a table's the test split."""
    if folds.is_dir():
        frames = [frame for frame in frames if frame.split != "test"]
        splits = _limuc_splits(frames, folds / f"fold_{fold}")
    else:
        listed = read_folds(folds, args)
        tested, names = str(fold), sorted(set(listed.values()))
        if fold < len(names) and not any(map(str.isdigit, names)):  # as fold-0 is hospital A
            tested = names[fold]
            print(f"Fold {fold} is {tested}.")
        sides = {path: "test" if name == tested else "train" for path, name in listed.items()}
        if "test" not in sides.values():
            raise InputError(
                f"--fold {fold} is not in {folds}. To run all its folds, leave out --fold."
            )
        splits = _match_paths(frames, sides)
    for frame, split in zip(frames, _single(frames, splits, folds), strict=True):
        frame.split = split


def read_folds(table: Path, args: Settings) -> dict[str, str]:
    """The name of each listed path's fold."""
    reading = tables.Reading(args)
    listed, root = {}, reading.root(table)
    for line, row in tables.read_table(table, "fold", reading):
        if not row["fold"]:
            raise InputError(f"{table}, line {line}: the fold is missing. Fill it in.")
        listed[locating.locate(root, row["path"])] = re.sub(r"\.0$", "", row["fold"])
    return listed


def fold_names(table: Path, args: Settings) -> tuple[str, ...]:
    with warnings.catch_warnings(), redirect_stdout(None):  # it is read again with the frames
        warnings.simplefilter("ignore")
        names = set(read_folds(table, args).values())
    return tuple(sorted(names, key=lambda name: (name.zfill(9) if name.isdigit() else "", name)))


def named_folds(frames: Sequence[data.Frame], table: Path, args: Settings) -> list[str]:
    return _single(frames, _match_paths(frames, read_folds(table, args)), table)


def _single(frames: Sequence[data.Frame], matches: list[set[str | None]], folds: Path) -> list[Any]:
    pairs = list(zip(frames, matches, strict=True))
    if unlisted := [frame.path for frame, found in pairs if not found]:
        raise InputError(
            f"--folds {folds} does not list {data.examples(unlisted)}. Add those frames to it, or "
            "pass the folds that were made for this --data."
        )
    for frame, found in pairs:
        if len(found) > 1:
            raise InputError(
                f"--folds {folds} lists frames by their file names, and another frame has the same "
                f"name as {frame.path}. Pass the folds as a table that has each frame's full path."
            )
    return [found.pop() for found in matches]


def _limuc_splits(frames: Sequence[data.Frame], folder: Path) -> list[set[str | None]]:
    listed: dict[Any, set[str | None]] = defaultdict(set)
    for split in ("train", "val"):
        file = folder / f"{split}.json"
        try:
            for grade, names in json.loads(file.read_bytes()).items():  # names repeat by grade
                for name in names:
                    listed[data.parse_label(grade), Path(name).stem].add(split)
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"cannot read {file}: {error}. Check --folds and --fold.") from None
    return [set(listed[frame.label, Path(frame.path).stem]) for frame in frames]


def _match_paths(frames: Sequence[data.Frame], listed: dict[str, str]) -> list[set[str | None]]:
    """For each frame, the values of the listed paths that share its longest ending.

    Suffixes are ignored. If that ending fits more frames than rows, None is added to the values.
    """

    def stem(path: str) -> str:
        return os.path.splitext(path)[0] if data.suffix(path) in data.IMAGE_SUFFIXES else path

    paths, values = [frame.path for frame in frames], defaultdict(set)
    for path, value in listed.items():
        values[stem(path)].add(value)
    rows, ours = locating.by_ending(map(stem, listed)), locating.by_ending(map(stem, paths))

    def match(path: str) -> set[str | None]:
        for ending in locating.endings(stem(path)):
            if fitting := rows.get(ending):
                unsure = {None} if len(ours[ending]) > len(fitting) else set()
                return unsure.union(*(values[row] for row in fitting))
        return set()

    return [{listed[path]} if path in listed else match(path) for path in paths]


def patients(frames: Sequence[data.Frame]) -> list[str]:
    """For each frame, the unit that a split keeps together: its patient, procedure or itself."""

    def unit(i: int, frame: data.Frame) -> str:
        if frame.patient:
            return f"patient {frame.patient}"
        return f"procedure {frame.procedure}" if frame.procedure else f"frame {i}"

    return [unit(i, frame) for i, frame in enumerate(frames)]


def ties(frames: Sequence[data.Frame], split_by: str = "patient") -> list[dict[str, Any]]:
    """For each frame, what ties it to others. Frames with an equal entry belong together."""
    clips = videos.videos_of(frames)
    marks = {clip: videos.fingerprint(clip) or clip for clip in clips}  # a copy has the same one
    found = []
    for frame in frames:
        original, sign, _ = os.path.basename(frame.path).partition(".rf.")  # as Roboflow names them
        own: dict[str, Any] = {"picture with augmented copies": sign and (original, frame.label)}
        patient = loose_id(frame.patient or "")
        if split_by != "image":
            own["video"] = marks.get(videos.video_of(frame.path) or "")
            # Two patients may each have a procedure called "baseline".
            own["procedure"] = frame.procedure and (patient, loose_id(frame.procedure))
        if split_by == "patient":
            own["patient"] = patient
        found.append({kind: value for kind, value in reversed(own.items()) if value})
    return found


def units(
    frames: Sequence[data.Frame], split_by: str = "patient", pictures: Mapping[str, int] = {}
) -> list[str]:
    """For each frame, the name of what a split keeps whole. `pictures` are digests by path."""
    leader = list(range(len(frames)))

    def root(i: int) -> int:
        while leader[i] != i:
            leader[i] = leader[leader[i]]
            i = leader[i]
        return i

    first: dict[Any, int] = {}
    for i, (frame, own) in enumerate(zip(frames, ties(frames, split_by), strict=True)):
        for tie in [*own.items(), pictures.get(frame.path, frame.path)]:
            earlier, later = sorted((root(first.setdefault(tie, i)), root(i)))
            leader[later] = earlier
    # The names decide the order in which folds are filled.
    names = patients(frames)
    if split_by == "image" or (split_by == "procedure" and any(f.patient for f in frames)):
        names = [f"frame {i}" for i in range(len(frames))]
    return [names[root(i)] for i in range(len(frames))]


def draw_folds(
    frames: Sequence[data.Frame], count: int, whole: Sequence[str] | None = None
) -> list[int]:
    """Each frame's fold. Patients, or the given units, stay whole, and grades are evened out."""
    _, group = np.unique(whole or patients(frames), return_inverse=True)
    _, grade = np.unique([str(frame.label) for frame in frames], return_inverse=True)
    sizes = np.zeros((group.max() + 1, grade.max() + 1))  # (groups, K)
    np.add.at(sizes, (group, grade), 1)
    if len(sizes) < count:
        raise InputError(
            f"--folds {count} needs at least {count} patients or procedures, and --data has "
            f"{len(sizes)}."
        )
    sizes /= sizes.sum(axis=0)  # so that a rare grade counts as much as a common one
    # The largest go first, in an order that --seed does not change. Later passes may move them.
    order = random.Random(0).sample(range(len(sizes)), len(sizes))
    order.sort(key=lambda i: -sizes[i].sum())
    fold, held = np.full(len(sizes), -1), np.zeros((count, sizes.shape[1]))  # held is (folds, K)
    for i in order * 5:
        if fold[i] >= 0:
            held[fold[i]] -= sizes[i]
        fold[i] = (held @ (sizes[i] + 1e-3 * sizes[i].sum())).argmin()  # ties go to the emptiest
        held[fold[i]] += sizes[i]
    return fold[group].tolist()
