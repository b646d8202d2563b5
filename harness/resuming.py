"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from . import checkpoints, data, lineage, runs, train
from .reading import cache, tables
from .saving import State
from .settings import Settings


def take_up(listed: list[data.Frame], args: Settings) -> tuple[list[data.Frame], Settings]:
    """The frames and settings of the run that --resume continues, or else those passed in."""
    out = args.folder
    config = runs.read_config(out)
    if not (args.resume and config and runs.has_begun(out)):
        return listed, args
    begun = replace(
        args,
        out=out,
        resumes=config["version"],
        quality=None,
        skipped=config["skipped"],
        mean=args.mean or config["mean"],
        std=args.std or config["std"],
        weights_source=config["weights_source"],
    )
    changes = runs.changed_settings(vars(Settings()) | config, vars(begun))

    own = tables.read_frames(out / "frames.csv", config["classes"])
    now = {frame.path: frame for frame in listed}
    if gone := [frame.path for frame in own if frame.path not in now]:
        changes.append(f"--data lacks {data.examples(gone)} (link moved data to its old path)")
    elif relabelled := [frame.path for frame in own if frame.label != now[frame.path].label]:
        changes.append(f"the label differs for {data.examples(relabelled)}")
    runs.refuse_changes(out, changes)

    print(f"{out} keeps the split and the quality scores in its frames.csv.")
    if args.precision != config["precision"]:
        warnings.warn(f"the run began in {config['precision']}, and continues in {args.precision}")
    if added := now.keys() - {frame.path for frame in own} - set(begun.skipped):
        warnings.warn(
            f"frames added since the run began are left out: {data.examples(sorted(added))}"
        )
    if edited := [frame.path for frame in own if _was_edited(frame, now[frame.path])]:
        warnings.warn(
            f"later changes of split, patient or score are not used: {data.examples(edited)}"
        )
    return own, begun


def _was_edited(then: data.Frame, now: data.Frame) -> bool:
    # Missing splits are drawn from the frames that the data calls training frames.
    moved = now.split not in (None, then.split) and now.split != "train"
    rescored = now.quality is not None and abs(now.quality - (then.quality or 0)) > 1e-4
    return moved or rescored or now.patient != then.patient


def first_state(
    model: nn.Module,
    frames: list[data.Frame],
    store: cache.Images,
    seen: lineage.Seen,
    args: Settings,
) -> State:
    """The contents of last.pt, or else the state before the first epoch."""
    digests = [facts.digest for facts in store.facts]
    state = State(log=[], model=model.state_dict(), digests=torch.tensor(digests), seen=seen)
    state.update(read_last(frames, digests, args))
    return state


def read_last(frames: list[data.Frame], digests: list[int], args: Settings) -> State:
    """The state to resume from, or nothing if no epoch has been saved yet."""
    if not (args.folder / "last.pt").exists():
        return {}
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    state = cast(State, checkpoints.read_checkpoint(args.folder / "last.pt", keys))
    pairs = zip(frames, digests, state["digests"].tolist(), strict=True)
    if changed := [frame.path for frame, now, before in pairs if now != before]:
        raise ValueError(
            f"cannot resume {args.folder}: the pixels differ in {data.examples(changed)}. "
            "Restore the images, or start again with --overwrite."
        )
    print(f"Resuming {args.folder} after epoch {len(state['log'])}.")
    return state


restore = train.restore  # released from here
