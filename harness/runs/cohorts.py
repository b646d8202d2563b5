"""The patients that a run's folder records: its own, and those of its model's ancestors."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from .. import data, files
from . import formats, run_folder, run_tables


class Cohort(NamedTuple):
    """The patients that one model was trained or validated on."""

    patients: frozenset[str] = frozenset()  # as `comparable_id` spells them, if they are known
    pattern: str | None = None  # its run's --patient-pattern
    published: bool = False  # so its ids say nothing about a hospital's own
    strict: bool = True  # it was split by patient, so a test's patients must be shown to be new


def loose_id(name: str) -> str:
    """An id without what typing or a spreadsheet changes: case, spaces, leading zeros and .0"""
    joined = "".join(normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[.,]0+$", "", joined))


def comparable_id(name: str) -> str:
    """From a file called patient_12, the id is 12, while a table's cell keeps the word."""
    return loose_id(re.sub(r"(?i)^patient[ _-]?(?=\d)", "", name))


def of_run(config: Mapping[str, Any], frames: Sequence[data.Frame]) -> Cohort:
    if config["demo"]:
        return Cohort(strict=False)
    used = [frame for frame in frames if frame.split != "test"]
    patients = frozenset(comparable_id(frame.patient) for frame in used if frame.patient)
    published = all(data.is_published(frame.path) for frame in used)
    strict = config["split_by"] == "patient" and not published
    return Cohort(patients, config["patient_pattern"], published, strict)


def to_json(ancestors: Sequence[Cohort]) -> str:
    """The text of ancestors.json."""
    return files.to_json([c._asdict() | {"patients": sorted(c.patients)} for c in ancestors])


def read(checkpoint: Path, about: Mapping[str, Any]) -> tuple[list[data.Frame], list[Cohort]]:
    """The frames of the run that a model lies in, or of all folds, and the cohorts it knows."""
    frames, found = [], []
    for folder in (model.resolve().parent for model in run_folder.model_files(checkpoint)):
        config = run_folder.read_config(folder)
        listed = _frames_if_trained(folder, config, about)
        if not listed:
            return [], [Cohort(strict=about.get("needs_patients", True))]
        frames += listed
        found += [of_run(config, listed), *_ancestors(folder, config, about)]
    if (table := checkpoint / "held-out.csv").exists():
        rows = run_tables.read_rows(table, about["classes"])
        frames += [data.Frame(row["path"], split="test") for row in rows]
    return frames, list(dict.fromkeys(found))


def _ancestors(folder: Path, config: Mapping[str, Any], about: Mapping[str, Any]) -> list[Cohort]:
    """From ancestors.json or, if a fine-tuned run lacks that, from the model that it began with."""
    if (file := folder / "ancestors.json").exists():
        entries = json.loads(file.read_bytes())
        return [Cohort(**entry | {"patients": frozenset(entry["patients"])}) for entry in entries]
    flag = "checkpoint" if config.get("checkpoint") else "weights"
    if flag == "weights" and Path(config[flag] or "").name != "model.pt":
        return []
    for parent in (above / config[flag] for above in folder.parents):
        is_same = parent.is_file() and files.files_digest([parent]) == config.get(f"{flag}_digest")
        if is_same and parent.parent != folder:
            return read(parent, about)[1]
    return [Cohort(strict=about.get("needs_patients", False))]


def _frames_if_trained(
    folder: Path, config: Mapping[str, Any], about: Mapping[str, Any]
) -> list[data.Frame]:
    """A run's frames, unless the model beside them was copied there from another run."""
    if not (config and (folder / "frames.csv").exists()):
        return []
    frames = run_tables.read_frames(folder / "frames.csv", config["classes"])
    seen = set().union(*(formats.seen(about, []) or {}).values())
    pixels = run_folder.read_pixels(folder, frames)
    validated = [pixels[f.path] for f in frames if f.split == "val" and f.path in pixels]
    return frames if all(digests <= seen for digests in validated) else []
