"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import csv
import io
import os
import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import cloe, data, devices, settings, train
from ..networks import checkpoints
from ..reading import raters, tables
from ..runs import formats, run_folder, run_tables, same_run, saving
from ..runs.run import Run
from . import inputs


def take_up(run: Run) -> list[data.Frame]:
    """The frames of the run that --resume continues, or none. This fills in what that run found."""
    config, own = devices.on_rank_zero(lambda: _begun(run))
    if not config:
        return []
    run.resuming, run.skipped = True, config["skipped"]
    run.mean, run.std = run.mean or config["mean"], run.std or config["std"]
    run.weights_source = config["weights_source"]
    run.backbone_digest = config.get("backbone_digest")
    run.drawn, run.copies = config["drawn"], config["copies"]
    is_scored = config["quality"] or cloe.PROTOCOLS[run.protocol].needs_scores
    if run.peers is not None and not is_scored:
        run.quality = None  # it is for the study's other protocols
    old, new = _move(own, run)
    own = [_moved(frame, old, new) for frame in own]
    run.skipped = [path.replace(old, new, 1) for path in run.skipped]
    run.copies = [path.replace(old, new, 1) for path in run.copies]
    left_out = {*run.skipped, *run.copies} - {frame.path for frame in own}
    listed = [frame for frame in inputs.own_part(run) if frame.path not in left_out]

    before = same_run.Description(config, own)
    now = same_run.Description(saving.full_config(run), _as_then(listed, own, config, run))
    free = ["procedure"] * (not any(frame.procedure for frame in own))
    if not run.args.freeze:  # last.pt has taken their place
        free += ["checkpoint_digest", "weights_digest"]
    changes = same_run.differences(before, now, *free)
    if run.quality and not (changes or tables.is_table(run.quality)):
        changes = formats.other_judge(config, run.quality)
    run_folder.refuse_changes(run.folder, changes)

    if old != new and (run.args.fold_count or not run_folder.is_finished(run.folder)):
        print(f"The files have moved, so {old} is replaced by {new} in {run.folder}.")
        devices.on_rank_zero(lambda: _follow_move(old, new, run))
    if run.args.precision != config["precision"]:
        warnings.warn(
            f"the run began in {config['precision']}, and continues in {run.args.precision}"
        )
    if not run.procedure_labels:
        run.quality = None  # frames.csv has the scores
    grades = {frame.path: raters.grades_of(frame) for frame in listed}
    return [raters.rated(frame, grades[frame.path]) for frame in own]


def _as_then(
    listed: list[data.Frame], own: list[data.Frame], config: dict[str, Any], run: Run
) -> list[data.Frame]:
    """The listed frames, with the splits that the run drew and the scores that a model gave."""
    listed, earlier = list(map(replace, listed)), {frame.path: frame for frame in own}
    drawn = ["train", *formats.drawn(config, listed)]
    from_table = run.quality and tables.is_table(run.quality)
    if run.quality and from_table:
        scores = tables.read_scores(run.quality, listed, run.args)
        for frame, score in zip(listed, scores, strict=True):
            frame.quality = score
    for frame in (frame for frame in listed if frame.path in earlier):
        then = earlier[frame.path]
        if run.args.fold_count or (frame.split in (None, "train") and then.split in drawn):
            frame.split = then.split
        if config["quality"] and not from_table:
            frame.quality = then.quality
    return listed


def _move(own: list[data.Frame], run: Run) -> tuple[str, str]:
    """With --images: the folder that held all the run's files, and the one that holds them now."""
    if not run.args.images:
        return "", ""
    then = [frame.path for frame in own] + run.skipped + run.copies
    now = [frame.path for frame in inputs.own_part(run)]
    old, new = (os.path.join(os.path.dirname(os.path.commonprefix(p)), "") for p in (then, now))
    return ("", "") if set(then) & set(now) else (old, new)


def _moved(frame: data.Frame, old: str, new: str) -> data.Frame:
    procedure = frame.procedure and frame.procedure.replace(old, new, 1)  # often a video's path
    return replace(frame, path=frame.path.replace(old, new, 1), procedure=procedure)


def _follow_move(old: str, new: str, run: Run) -> None:
    for name in run_folder.FILES:
        if name.endswith(".csv") and (file := run.folder / name).exists():
            lines = csv.DictReader(io.StringIO(file.read_bytes().decode(errors="surrogateescape")))
            cell = partial(re.compile(f"^{re.escape(old)}").sub, lambda _: new)
            rows = [{k: cell(run_tables.unguard(v)) for k, v in row.items()} for row in lines]
            run.save(name, run_tables.format_table(rows))
    saving.amend_config(run, skipped=run.skipped, copies=run.copies)


def _begun(run: Run) -> tuple[dict[str, Any], list[data.Frame]]:
    """The config.json and the frames.csv to resume from, or nothing."""
    config = run_folder.read_config(run.folder)
    if not (run.args.resume and config and run_folder.has_begun(run.folder)):
        return {}, []
    if config["stage"] not in settings.TRAINING_STAGES:
        run_folder.refuse_changes(run.folder, [f"it holds a run of --stage {config['stage']}"])
    return config, run_tables.read_frames(run.folder / "frames.csv", config["classes"])


def read_last(frames: list[data.Frame], pixels: same_run.Digests, run: Run) -> dict[str, Any]:
    """The contents of last.pt, or nothing before the first epoch."""
    if not (run.folder / "last.pt").exists():
        return {}
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    saved = checkpoints.read_checkpoint(run.folder / "last.pt", keys)
    config = run_folder.read_config(run.folder)
    recorded = formats.pixels(config, frames, saved["digests"].tolist(), saved.get("seen"))
    before = same_run.Description(config, pixels=recorded)
    now = same_run.describe({}, frames, pixels)
    run_folder.refuse_changes(run.folder, same_run.differences(before, now))
    return formats.state(saved, config)


def restore(
    last: dict[str, Any], learner: nn.Module, curriculum: cloe.Curriculum, args: train.Config
) -> train.State:
    """Bring the learner and the curriculum to where last.pt left them. Gives the loop's state."""
    if not last:
        return train.State(learner, args)
    formats.thaw(learner, last)
    state = train.State(learner, args)
    learner.load_state_dict(last["model"])
    state.log, state.phase_best, state.selected = last["log"], last["phase_best"], last["selected"]
    for line in state.log:
        curriculum.step(line["score"])
    if last["scaler"]:
        state.scaler.load_state_dict(last["scaler"])
    if last["optimizer"]["state"]:  # otherwise a phase is about to begin
        state.optimizer.load_state_dict(last["optimizer"])
    # Fused optimizers need each state tensor in the same memory layout as its parameter.
    for param, moments in state.optimizer.state.items():
        for name, value in moments.items():
            if value.ndim > 1:
                moments[name] = torch.empty_like(param).copy_(value)
    return state
