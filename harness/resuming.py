"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from . import data, lineage, models, run_tables, runs, same_run, settings, train
from .networks import checkpoints
from .reading import cache, raters
from .saving import State
from .settings import Settings


def take_up(listed: list[data.Frame], args: Settings) -> tuple[list[data.Frame], Settings]:
    """The frames and settings of the run that --resume continues, or else those passed in."""
    out = args.folder
    config = settings.recorded(out)
    if not (args.resume and config and runs.has_begun(out)):
        return listed, args
    if config["stage"] not in runs.TRAINING_STAGES:
        runs.refuse_changes(out, [f"it holds a run of --stage {config['stage']}"])
    begun = replace(
        args,
        out=out,
        resumes=config["version"],
        quality=args.quality if args.procedure_labels else None,  # else frames.csv has the scores
        skipped=config["skipped"],
        mean=args.mean or config["mean"],
        std=args.std or config["std"],
        weights_source=config["weights_source"],
        backbone_digest=config["backbone_digest"],
        rules=config["rules"],
    )
    own = run_tables.read_frames(out / "frames.csv", config["classes"])
    before, now = same_run.Description(config, own), same_run.Description(vars(begun), listed)
    kept = ("added", "split", "patient", "procedure", "quality")  # the run's own stay in force
    runs.refuse_changes(out, same_run.differences(before, now, *kept))
    return _own_frames(own, listed, config, begun), begun


def _own_frames(
    own: list[data.Frame], listed: list[data.Frame], config: dict[str, Any], args: Settings
) -> list[data.Frame]:
    """The run's own frames, with their raters' grades. Warns of later changes to the data."""
    now = {frame.path: frame for frame in listed}
    print(f"{args.folder} keeps the split and the quality scores in its frames.csv.")
    if args.precision != config["precision"]:
        warnings.warn(f"the run began in {config['precision']}, and continues in {args.precision}")
    if added := now.keys() - {frame.path for frame in own} - set(args.skipped):
        warnings.warn(
            f"frames added since the run began are left out: {data.examples(sorted(added))}"
        )
    if edited := [frame.path for frame in own if _was_edited(frame, now[frame.path])]:
        warnings.warn(
            "changes to splits, patients or quality scores since the run began are ignored: "
            f"{data.examples(edited)}"
        )
    return [raters.rated(f, raters.grades_of(now[f.path])) for f in own]


def _was_edited(then: data.Frame, now: data.Frame) -> bool:
    # Missing splits are drawn from the frames that the data calls training frames.
    moved = now.split not in (None, then.split) and now.split != "train"
    rescored = now.quality is not None and abs(now.quality - (then.quality or 0)) > 1e-4
    return moved or rescored or now.patient != then.patient


def first_state(
    model: nn.Module,
    frames: list[data.Frame],
    store: cache.Store,
    seen: lineage.Seen,
    args: Settings,
) -> State:
    """The contents of last.pt, or else the state before the first epoch."""
    digests = torch.tensor([facts.digest for facts in store.facts])
    # A copy on the CPU: under torchrun, a GPU's tensors would arrive on that GPU for every rank.
    state = State(log=[], model=models.snapshot(model), digests=digests, seen=seen)
    if saved := _read_last(same_run.describe({}, frames, store.facts), args):
        count = int((saved["digests"] != digests).sum())
        if count and args.rules == 1 and args.trim:
            warnings.warn(
                "--trim has changed since the run began, and now keeps glare. The run continues "
                f"with a different crop in {count} frame(s)"
            )
        state.update(saved)
        if count:  # the model will have seen both the old pixels and the new ones
            both = {k: torch.cat([v, seen[k]]).unique() for k, v in state["seen"].items()}
            state.update(State(digests=digests, seen=both))
        print(f"Resuming {args.folder} after epoch {len(state['log'])}.")
    return state


def read_last(frames: list[data.Frame], digests: list[int], args: Settings) -> State:
    """The state to resume from, or nothing if no epoch has been saved yet."""
    return _read_last(
        same_run.Description({}, frames, same_run.listed_pixels(frames, digests)), args
    )


def _read_last(now: same_run.Description, args: Settings) -> State:
    if not (args.folder / "last.pt").exists():
        return {}
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    state = cast(State, checkpoints.read_checkpoint(args.folder / "last.pt", keys))
    if "informative" not in state:  # the run began with one metric for all epochs, and keeps it
        state["informative"] = 0.0
        for line in state["log"]:
            line["ranked_by"] = args.monitor
    if args.resuming and args.rules == 1 and args.trim:  # only the files can still be compared
        pixels = same_run.seen_pixels(now.frames or (), state["seen"], args.protocol)
    else:
        pixels = same_run.listed_pixels(now.frames or (), state["digests"].tolist())
    before = same_run.Description(settings.recorded(args.folder), pixels=pixels)
    runs.refuse_changes(args.folder, same_run.differences(before, now))
    return state


restore = train.restore  # released from here
