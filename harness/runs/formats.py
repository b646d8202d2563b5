"""What older releases stored, converted on reading. No other file asks which release wrote a file.

| release         | format version | in its config.json |
| 4da9970         | 1              |                    |
| 5b2b931         | 2              |                    |
| 90b451a         | 2              | rules: 2           |
| 0bd0fde         | 2              | rules: 3           |
| 0.2.0 and later | 2              | code               |

Only files are converted. How an older release trained is never imitated.
"""

import hashlib
import json
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from .. import data, files, metrics
from ..settings import Settings
from . import records
from .records import Results, Row

Config = dict[str, Any]
_UNKNOWN_CODE = {"version": "before 0.2.0", "digests": {}}
# Entries that an older checkpoint lacks, with the values that leave its grades as they were.
_ADDED: Any = {
    "seen": None,
    "decide": "argmax",
    "trim": False,
    "temperature": 1.0,
    "coverage": 0.9,
    "conformal": None,
}


def config(stored: Config) -> Config:
    """A config.json, with defaults for the entries that were added later."""
    dropped = ("resumes", "replaces_folds", "given")
    converted = {k: v for k, v in (vars(Settings()) | stored).items() if k not in dropped}
    added = {"skipped": [], "warnings": [], "copies": [], "drawn": ["val", "test"]}
    return added | {"code": _UNKNOWN_CODE} | converted


def results(stored: dict[str, Any]) -> Results:
    """A metrics.json, without intervals of no width, and without frame metrics of video labels."""
    for name in stored.keys() & {"val", "test", "held_out"}:
        if stored[name].get("labels") == "procedures":
            stored[name] = {key: stored[name][key] for key in ("n", "procedures")}
        for scores in (stored[name], stored[name].get("procedures", {})):
            for key, ends in (scores.get("intervals") or {}).items():
                scores["intervals"][key] = ends if ends and ends[0] != ends[1] else None
        if (raters := stored[name].get("raters")) and len(set(raters["interval"] or ())) == 1:
            raters["interval"] = None
    return cast(Results, stored)


def checkpoint(stored: dict[str, Any], config: Config, results: Results) -> dict[str, Any]:
    """A model.pt. `config` and `results` are those of the run beside it, and empty if none is."""
    from_run = {"freeze": config.get("freeze", False), "share": config.get("share", 0.1)}
    if config.get("stage") == "quality" and results and config["code"] == _UNKNOWN_CODE:
        from_run["near_chance"] = records.near_chance(results["test"])
    return _ADDED | from_run | stored


def seen(stored: Mapping[str, Any], used: Sequence[data.Frame]) -> dict[str, set[int]] | None:
    """A checkpoint's `seen`, or else digests of the files that its run `used`. None if unknown."""
    if stored.get("seen"):
        return {split: set(digests.tolist()) for split, digests in stored["seen"].items()}
    if not used or not all(Path(frame.path).is_file() for frame in used):
        return None
    return {
        split: {files.files_digest([Path(frame.path)]) for frame in used if frame.split == split}
        for split in ("train", "val")
    }


def row(stored: dict[str, Any]) -> dict[str, Any]:
    """A row of a run's or a study's table."""
    if "usable" in stored and "review" in stored:  # procedures.csv had only the first reason
        return {"reasons": stored["review"]} | stored
    return {"decide": "argmax"} | stored if "protocol" in stored else stored


def with_patients(rows: list[Row], listed: Sequence[data.Frame]) -> list[Row]:
    """The rows of a predictions.csv. Version 1 gave the patients only in frames.csv."""
    patients = {frame.path: frame.patient for frame in listed}
    return [Row(patient=patients.get(own["path"])) | own for own in rows]


def probabilities(folder: Path, name: str, grade_again: Callable[[], Any]) -> Any:
    """An array of probabilities.npz, which version 1 did not write."""
    if not (folder / "probabilities.npz").exists():
        return grade_again()
    with np.load(folder / "probabilities.npz") as saved:
        return saved[name]


def is_scored_model(config: Config, digest: int, repeats_answers: Callable[[], bool]) -> bool:
    """Whether the checkpoint with this `digest` is the one that `eval` or `predict` applied."""
    recorded = config.get("checkpoint_digest")
    return repeats_answers() if recorded is None else recorded == digest


def state(stored: dict[str, Any], config: Config, trainable: int) -> dict[str, Any]:
    """A last.pt, for a model with this many `trainable` tensors."""
    if len(stored["optimizer"]["param_groups"][0]["params"]) != trainable:
        stored = stored | {"optimizer": {"state": {}}}  # version 1 trained all layers of some ViTs
    return stored | {"log": [log_line(line, config) for line in stored["log"]]}


def log_line(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    """An epoch, with the score that ranked it. Before 0.2.0, --monitor ranked every epoch."""
    ranked_by = stored.get("ranked_by", config["monitor"])
    qwk = math.nan if stored["val_qwk"] is None else stored["val_qwk"]
    score = metrics.qwk_score(qwk) if ranked_by == "qwk" else stored["val_accuracy"]
    return stored | {"ranked_by": ranked_by, "score": score}


def pixels(frames: Sequence[data.Frame], digests: Sequence[int]) -> dict[str, set[int]]:
    """The frames' stored digests, by path. A frame in a video once had its row's number instead."""
    pairs = zip(frames, digests, strict=False)
    return {frame.path: {digest} for frame, digest in pairs if not 0 < digest <= len(frames)}


def has_check_digits(frame_id: str) -> bool:
    """Whether an id in a key.csv ends in two digits that check its row. The first ones did not."""
    return len(frame_id) == 21


def page_digest(contents: dict[str, Any], trim: bool) -> str:
    """What a browser stores a review page's grades under. Every release must give the same."""
    names = shlex.quote(",".join(map(str, contents["classes"])))
    scale = "" if contents["classes"] == [0, 1, 2, 3] else f" --classes {names}"
    flags = {"scale": scale, "trim": " --trim" if trim else ""}
    return hashlib.sha256(json.dumps(contents | flags).encode()).hexdigest()[:20]
