"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from . import data, lineage, run_tables, runs, settings, train
from .networks import checkpoints
from .reading import cache, decoding, raters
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
        quality=None,
        skipped=config["skipped"],
        mean=args.mean or config["mean"],
        std=args.std or config["std"],
        weights_source=config["weights_source"],
        backbone_digest=config["backbone_digest"],
        rules=config["rules"],
    )
    changes = runs.changed_settings(config, vars(begun))

    own = run_tables.read_frames(out / "frames.csv", config["classes"])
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
    return [raters.rated(f, raters.grades_of(now[f.path])) for f in own], begun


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
    digests = [facts.digest for facts in store.facts]
    state = State(log=[], model=model.state_dict(), digests=torch.tensor(digests), seen=seen)
    if args.resuming and args.rules == 1 and args.trim:
        state.update(_read_retrimmed(frames, store.facts, state, args))
    else:
        state.update(read_last(frames, digests, args))
    if state["log"]:
        print(f"Resuming {args.folder} after epoch {len(state['log'])}.")
    return state


def read_last(frames: list[data.Frame], digests: list[int], args: Settings) -> State:
    """The state to resume from, or nothing if no epoch has been saved yet."""
    if not (args.folder / "last.pt").exists():
        return {}
    state = _read(args)
    pairs = zip(frames, digests, state["digests"].tolist(), strict=True)
    _refuse_pixels([frame.path for frame, now, before in pairs if now != before], args)
    return state


def _read_retrimmed(
    frames: list[data.Frame], facts: list[decoding.Facts], fresh: State, args: Settings
) -> State:
    """`read_last`, for a run begun under an older rule of trimming. Its files must be as then."""
    state = _read(args)
    splits = ("val",) if args.protocol == "std-c" else ("train", "val")
    _refuse_pixels(lineage.changed(frames, facts, state["seen"], splits), args)
    if count := int((state["digests"] != fresh["digests"]).sum()):
        warnings.warn(
            f"--trim now keeps glare, and the run goes on with new pixels in {count} frame(s)"
        )
    state["digests"] = fresh["digests"]
    state["seen"] = {k: torch.cat([v, fresh["seen"][k]]).unique() for k, v in state["seen"].items()}
    return state


def _read(args: Settings) -> State:
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    return cast(State, checkpoints.read_checkpoint(args.folder / "last.pt", keys))


def _refuse_pixels(changed: list[str], args: Settings) -> None:
    if changed:
        raise ValueError(
            f"cannot resume {args.folder}: the pixels differ in {data.examples(changed)}. "
            "Restore the images, or start again with --overwrite."
        )


restore = train.restore  # released from here
