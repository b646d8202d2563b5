"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import cloe, data, devices, settings, train
from ..networks import checkpoints
from ..reading import raters, tables
from ..runs import formats, moves, run_folder, run_tables, same_run, saving, source
from ..runs.run import Run
from ..settings import Settings
from . import inputs


class Begun(NamedTuple):
    """A run that --resume continues. Its paths are where the files are today."""

    config: dict[str, Any]
    frames: list[data.Frame]
    skipped: list[str]

    def flags(self, args: Settings) -> dict[str, Any]:
        """What the run found for flags that the command may leave open."""
        return {
            "mean": args.mean or self.config["mean"],
            "std": args.std or self.config["std"],
            "quality": args.quality if args.procedure_labels else None,  # frames.csv has the scores
        }


def find_begun(listing: inputs.Listing, run: Run, in_study: bool) -> Begun | None:
    """The run that --resume continues, if any. It must be the one that this command gives."""
    config, stored = devices.on_rank_zero(lambda: _read(run))
    if not config:
        return None
    move = moves.find([frame.path for frame in stored], [frame.path for frame in listing.frames])
    frames, skipped = list(map(move.frame, stored)), list(map(move.path, config["skipped"]))
    left_out = {*skipped, *map(move.path, config["copies"])} - {frame.path for frame in frames}
    listed = [frame for frame in listing.to_split if frame.path not in left_out]
    if in_study and not (config["quality"] or cloe.PROTOCOLS[run.args.protocol].needs_scores):
        run = run.with_flags(quality=None)  # it is for the study's other protocols
    run = run.with_flags(mean=run.args.mean or config["mean"], std=run.args.std or config["std"])

    before = same_run.Description(config, frames)
    now = same_run.Description(saving.full_config(run), _as_then(listed, before, run.args))
    free = ["backbone_digest"]  # `read_last` compares it, once the weights are loaded
    if not any(frame.procedure for frame in frames):
        free.append("procedure")
    if not run.args.freeze:  # last.pt has taken their place
        free += ["checkpoint_digest", "weights_digest"]
    run_folder.refuse_changes(run.folder, same_run.differences(before, now, *free))

    if move.old:
        print(f"The files have moved from {move.old} to {move.new}.")
    grades = {frame.path: raters.grades_of(frame) for frame in listed}
    return Begun(config, [raters.rated(frame, grades[frame.path]) for frame in frames], skipped)


def _read(run: Run) -> tuple[dict[str, Any], list[data.Frame]]:
    """The config.json and the frames.csv to resume from, or nothing."""
    config = run_folder.read_config(run.folder)
    if not (run.args.resume and config and run_folder.has_begun(run.folder)):
        return {}, []
    if config["stage"] not in settings.TRAINING_STAGES:
        run_folder.refuse_changes(run.folder, [f"it holds a run of --stage {config['stage']}"])
    return config, run_tables.read_frames(run.folder / "frames.csv", config["classes"])


def _as_then(
    listed: list[data.Frame], before: same_run.Description, args: Settings
) -> list[data.Frame]:
    """The listed frames, with the splits that the run drew and the scores that a model gave."""
    listed, earlier = list(map(replace, listed)), {f.path: f for f in before.frames or ()}
    drawn = ["train", *before.settings["drawn"]]
    from_table = tables.is_table(args.quality)
    if args.quality and from_table:
        for frame, score in zip(
            listed, tables.read_scores(args.quality, listed, args), strict=True
        ):
            frame.quality = score
    for frame in (frame for frame in listed if frame.path in earlier):
        then = earlier[frame.path]
        if args.fold_count or (frame.split in (None, "train") and then.split in drawn):
            frame.split = then.split
        if before.settings["quality"] and not from_table:
            frame.quality = then.quality
    return listed


def check_unfinished(config: dict[str, Any], run: Run) -> None:
    """What matters only if there are epochs left to train."""
    source.check_resuming(run.folder, config, run.args.allow_new_code)
    if run.args.precision != config["precision"]:
        then, now = config["precision"], run.args.precision
        warnings.warn(f"the run began in {then}, and continues in {now}")


def read_last(now: same_run.Description, learner: nn.Module, folder: Path) -> dict[str, Any]:
    """The contents of last.pt, whose pixels and frozen backbone must be those of `now`."""
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    saved = checkpoints.read_checkpoint(folder / "last.pt", keys)
    config = run_folder.read_config(folder)
    pixels = formats.pixels(now.frames or (), saved["digests"].tolist())
    changes = same_run.differences(same_run.Description(config, pixels=pixels), now)
    run_folder.refuse_changes(folder, changes)
    print(f"Resuming {folder} after epoch {len(saved['log'])}.")
    trainable = sum(param.requires_grad for param in learner.parameters())
    return formats.state(saved, config, trainable)


def restore(
    last: dict[str, Any], learner: nn.Module, curriculum: cloe.Curriculum, state: train.State
) -> None:
    """Bring the learner, the curriculum and the loop's state to where last.pt left them."""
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
