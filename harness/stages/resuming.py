"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from typing import Any, cast

import torch
from torch import nn

from .. import data, devices, models, settings
from ..grading import lineage
from ..networks import checkpoints
from ..reading import raters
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
    if not run.procedure_labels:
        run.quality = None  # frames.csv has the scores
    listed = inputs.own_part(run)
    before, now = same_run.Description(config, own), same_run.Description(run.config(), listed)
    kept = ("added", "split", "patient", "procedure", "quality")  # the run's own stay in force
    run_folder.refuse_changes(run.folder, same_run.differences(before, now, *kept))

    by_path = {frame.path: frame for frame in listed}
    print(f"{run.folder} keeps the split and the quality scores in its frames.csv.")
    if run.args.precision != config["precision"]:
        warnings.warn(
            f"the run began in {config['precision']}, and continues in {run.args.precision}"
        )
    if added := by_path.keys() - {frame.path for frame in own} - set(run.skipped):
        warnings.warn(
            f"frames added since the run began are left out: {data.examples(sorted(added))}"
        )
    if edited := [frame.path for frame in own if _was_edited(frame, by_path[frame.path])]:
        warnings.warn(
            "changes to splits, patients or quality scores since the run began are ignored: "
            f"{data.examples(edited)}"
        )
    return [raters.rated(frame, raters.grades_of(by_path[frame.path])) for frame in own]


def _was_edited(then: data.Frame, now: data.Frame) -> bool:
    # Missing splits are drawn from the frames that the data calls training frames.
    moved = now.split not in (None, then.split) and now.split != "train"
    rescored = now.quality is not None and abs(now.quality - (then.quality or 0)) > 1e-4
    return moved or rescored or now.patient != then.patient


def _begun(run: Run) -> tuple[dict[str, Any], list[data.Frame]]:
    """The config.json and the frames.csv to resume from, or nothing."""
    config = run_folder.read_config(run.folder)
    if not (run.args.resume and config and run_folder.has_begun(run.folder)):
        return {}, []
    if config["stage"] not in settings.TRAINING_STAGES:
        run_folder.refuse_changes(run.folder, [f"it holds a run of --stage {config['stage']}"])
    return config, run_tables.read_frames(run.folder / "frames.csv", config["classes"])


def first_state(
    learner: nn.Module,
    frames: list[data.Frame],
    pixels: same_run.Digests,
    seen: lineage.Seen,
    run: Run,
) -> saving.State:
    """The contents of last.pt, or else the state before the first epoch."""

    def read() -> saving.State:
        # A copy on the CPU: under torchrun, a GPU's tensors would arrive on that GPU for all ranks.
        state = saving.State(log=[], model=models.snapshot(learner), seen=seen)
        state.update(_read_last(frames, pixels, run))
        state["seen"] = {k: torch.cat([v, seen[k]]).unique() for k, v in state["seen"].items()}
        state["digests"] = torch.tensor([digest for digest, _ in pixels])
        return state

    state = devices.on_rank_zero(read)
    if state["log"]:
        print(f"Resuming {run.folder} after epoch {len(state['log'])}.")
        # A run that trained all its layers goes on doing so.
        if len(state["optimizer"]["param_groups"][0]["params"]) == len(list(learner.parameters())):
            learner.requires_grad_(True)
    return state


def _read_last(frames: list[data.Frame], pixels: same_run.Digests, run: Run) -> saving.State:
    if not (run.folder / "last.pt").exists():
        return {}
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    saved = checkpoints.read_checkpoint(run.folder / "last.pt", keys)
    config = run_folder.read_config(run.folder)
    recorded = formats.pixels(config, frames, saved["digests"].tolist(), saved.get("seen"))
    before, now = (
        same_run.Description(config, pixels=recorded),
        same_run.describe({}, frames, pixels),
    )
    run_folder.refuse_changes(run.folder, same_run.differences(before, now))
    return cast(saving.State, formats.state(saved, config))
