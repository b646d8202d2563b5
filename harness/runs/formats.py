"""What older releases stored, converted on reading. No other file asks which release wrote a file.

| release | format version | in its config.json        |
| 4da9970 | 1              |                           |
| 5b2b931 | 2              |                           |
| 90b451a | 2              | rules: 2                  |
| 0bd0fde | 2              | rules: 3                  |
| 0.2.0   | 2              | code, and no longer rules |

A study kept the `rules` that it began under, so they say how a run behaved, whoever wrote it.
"""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import nn

from .. import data, files, metrics
from ..settings import Settings
from . import records
from .records import Results, Row

Config = dict[str, Any]
# Entries that an older checkpoint lacks, with the values that leave its grades as they were.
_ADDED: Any = {
    "seen": None,
    "decide": "argmax",
    "trim": False,
    "temperature": 1.0,
    "coverage": 0.9,
    "conformal": None,
}


def _rules(config: Config) -> int:
    return 4 if config.get("code") else config.get("rules", 1)


def _had_other_positions(config: Config) -> bool:
    """Whether a ViT's position embeddings were resized in another way than today."""
    backbone = str(config["backbone"])
    unaffected = re.match(r"imagenet$|none$|None$|hf:facebook/", str(config["weights"]))
    if _rules(config) > 3 or unaffected:
        return False
    if "dinov2" in backbone:
        return _rules(config) < 3 or "_reg" in backbone
    return bool(re.match("timm:.*(vit|deit)", backbone)) and config["image_size"] != 224


def config(stored: Config) -> Config:
    """A config.json, with defaults for the settings that were added later."""
    dropped = ("resumes", "replaces_folds", "given")
    converted = {k: v for k, v in (vars(Settings()) | stored).items() if k not in dropped}
    if _had_other_positions(converted):
        converted.pop("backbone_digest", None)  # the same file gives another digest today
    return {"skipped": [], "warnings": [], "copies": [], "drawn": None, **converted}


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


def other_start(config: Config) -> str:
    """Why a new run would not start as this run did, if it would not."""
    if _had_other_positions(config):
        return "it resized its pretrained weights in another way"
    has_no_prior = config["checkpoint"] or config["balance"] or config["procedure_labels"]
    if _rules(config) < 3 and config["freeze"] and not has_no_prior:
        return "its frozen head did not start from the grades' shares"
    return ""


def checkpoint(stored: dict[str, Any], config: Config, results: Results) -> dict[str, Any]:
    """A model.pt. `config` and `results` are those of the run beside it, and empty if none is."""
    from_run = {"freeze": config.get("freeze", False), "share": config.get("share", 0.1)}
    if config.get("stage") == "quality" and results and not config.get("code"):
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


def other_judge(config: Config, judge: Path) -> list[str]:
    """If a run kept no digest of its quality model, that must at least be the same file."""
    same = "quality_digest" in config or Path(config["quality"] or "").resolve() == judge.resolve()
    return [] if same else [f"--quality was {config['quality']}, and is now {judge}"]


def drawn(config: Config, listed: Sequence[data.Frame]) -> list[str]:
    """The splits that a run drew. If it did not say, they are those that the data does not name."""
    unnamed = [name for name in ("val", "test") if not any(f.split == name for f in listed)]
    return unnamed if config["drawn"] is None else config["drawn"]


def thaw(learner: nn.Module, stored: Mapping[str, Any]) -> None:
    """Version 1 trained all layers of some ViTs. By its last.pt, such a run goes on doing so."""
    if len(stored["optimizer"]["param_groups"][0]["params"]) == len(list(learner.parameters())):
        learner.requires_grad_(True)


def state(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    """A last.pt. Nothing, if its epochs must be trained again."""
    if config["freeze"] and _had_other_positions(config):
        print("The features of these weights have been corrected, so the head trains again.")
        return {}
    return stored | {"log": [log_line(line, config) for line in stored["log"]]}


def log_line(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    """An epoch, with the score that ranked it. Before 0.2.0, --monitor ranked every epoch."""
    ranked_by = stored.get("ranked_by", config["monitor"])
    qwk = math.nan if stored["val_qwk"] is None else stored["val_qwk"]
    score = metrics.qwk_score(qwk) if ranked_by == "qwk" else stored["val_accuracy"]
    return stored | {"ranked_by": ranked_by, "score": score}


def pixels(
    config: Config, frames: Sequence[data.Frame], digests: Sequence[int], seen: Any
) -> dict[str, set[int]]:
    """By path, digests of which the frame must still have one.

    `digests` are those of the frames' pixels, if the run kept them, and `seen` is its model's.
    """
    if _rules(config) == 1 and config["trim"]:
        warnings.warn("--trim has changed since this run began, and now keeps glare in the frames")
        digests = ()  # only the files can still be compared
    pairs = zip(frames, digests, strict=False)
    # With procedure labels, a frame in a video once had only its row's number as a digest.
    found = {frame.path: {digest} for frame, digest in pairs if not 0 < digest <= len(frames)}
    if seen and not digests:  # `seen` does not say which digest is whose
        known = {digest for part in seen.values() for digest in part.tolist()}
        splits = ("val",) if config["protocol"] == "std-c" else ("train", "val")
        found = {frame.path: known for frame in frames if frame.split in splits}
    if _rules(config) < 3 and any("#t=" in path for path in found):
        warnings.warn(
            "an earlier version began this run, and took wrong frames from some videos. The run "
            "goes on with the right ones. To use only those, start again in another --out."
        )
        found = {path: own for path, own in found.items() if "#t=" not in path}
    return found
