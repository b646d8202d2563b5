"""Folds, published or drawn, and the units that a fold or a split keeps whole."""

import json
import os
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import data
from . import locating, tables, videos


def apply_fold(
    frames: Sequence[data.Frame],
    folds: Path,
    fold: int,
    columns: tables.Columns | None = None,
    images: Path | None = None,
    moved_to: Path | None = None,
) -> None:
    """Apply an official fold: LIMUC's is the validation split, and a table's the test split."""
    if folds.is_dir():
        frames = [frame for frame in frames if frame.split != "test"]
        splits = _limuc_splits(frames, folds / f"fold_{fold}")
    else:
        listed = {}
        for line, row in tables.read_table(folds, "fold", columns, images, moved_to=moved_to):
            index = tables.cell(
                f"{folds}, line {line}", row, "fold", data.parse_label, "a whole number"
            )
            listed[locating.locate(images or folds.parent, row["path"])] = (
                "test" if index == fold else "train"
            )
        if "test" not in listed.values():
            raise ValueError(f"--fold {fold} is not in {folds}. Folds count from 0.")
        splits = _match_paths([frame.path for frame in frames], listed)
    for frame, found in zip(frames, splits, strict=True):
        if not found:
            raise ValueError(
                f"--folds {folds} does not list {frame.path}. Pass the folds that were made for "
                "this --data."
            )
        if len(found) > 1:
            raise ValueError(
                f"--folds {folds} lists frames by their file names, and another frame has the same "
                f"name as {frame.path}. Pass the folds as a table that has each frame's full path."
            )
        frame.split = found.pop()


def _limuc_splits(frames: Sequence[data.Frame], folder: Path) -> list[set[str | None]]:
    listed: dict[Any, set[str | None]] = defaultdict(set)
    for split in ("train", "val"):
        file = folder / f"{split}.json"
        try:
            for grade, names in json.loads(file.read_bytes()).items():  # names repeat by grade
                for name in names:
                    listed[data.parse_label(grade), Path(name).stem].add(split)
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise ValueError(f"cannot read {file}: {error}. Check --folds and --fold.") from None
    return [set(listed[frame.label, Path(frame.path).stem]) for frame in frames]


def _match_paths(paths: list[str], listed: dict[str, str]) -> list[set[str | None]]:
    """For each path, the values of the listed paths that share its longest ending.

    Suffixes are ignored. If that ending fits more frames than rows, None is added to the values.
    """

    def stem(path: str) -> str:
        return os.path.splitext(path)[0] if data.suffix(path) in data.IMAGE_SUFFIXES else path

    values = defaultdict(set)
    for path, value in listed.items():
        values[stem(path)].add(value)
    rows, frames = locating.by_ending(map(stem, listed)), locating.by_ending(map(stem, paths))

    def match(path: str) -> set[str | None]:
        for ending in locating.endings(stem(path)):
            if fitting := rows.get(ending):
                unsure = {None} if len(frames[ending]) > len(fitting) else set()
                return unsure.union(*(values[row] for row in fitting))
        return set()

    return [{listed[path]} if path in listed else match(path) for path in paths]


def linked(frames: Sequence[data.Frame]) -> list[data.Frame]:
    """Copies of the frames, in which `data.patients` sees each video as part of one unit.

    Patients or procedures that share a video all take the names of the first of them.
    """
    units = data.patients(frames)
    leader = dict(zip(units, units, strict=True))
    first_frame = dict(zip(reversed(units), reversed(frames), strict=True))

    def root(unit: str) -> str:
        while leader[unit] != unit:
            unit = leader[unit]
        return unit

    in_video: dict[str, str] = {}
    for frame, unit in zip(frames, units, strict=True):
        if video := videos.video_of(frame.path):
            leader[root(unit)] = root(in_video.setdefault(os.path.realpath(video), unit))
    firsts = (first_frame[root(unit)] for unit in units)
    return [
        replace(frame, patient=first.patient, procedure=first.procedure)
        for frame, first in zip(frames, firsts, strict=True)
    ]


def draw_folds(frames: Sequence[data.Frame], count: int, by_patient: bool = True) -> list[int]:
    """Each frame's fold. Patients stay whole, and a greedy search evens out the grades."""
    units: list[Any] = data.patients(frames) if by_patient else list(range(len(frames)))
    _, group = np.unique(units, return_inverse=True)
    _, grade = np.unique([str(frame.label) for frame in frames], return_inverse=True)
    sizes = np.zeros((group.max() + 1, grade.max() + 1))  # (groups, K)
    np.add.at(sizes, (group, grade), 1)
    if len(sizes) < count:
        raise ValueError(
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
