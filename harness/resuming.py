"""How a run continues: with the frames, split, scores and normalisation that it began with."""

import warnings
from dataclasses import replace

import torch
from torch import nn

import cloe

from . import data, lineage, loader, models, runs
from .saving import State, monitored
from .settings import Settings


def take_up(listed: list[data.Frame], args: Settings) -> tuple[list[data.Frame], Settings]:
    """The frames and settings of the run that --resume continues, or else those passed in."""
    out = args.folder
    config = runs.read_config(out)
    if not (args.resume and config and runs.has_begun(out)):
        return listed, args
    args = replace(
        args, out=out, resumes=config["version"], quality=None, skipped=config["skipped"]
    )
    args = replace(args, mean=args.mean or config["mean"], std=args.std or config["std"])
    args = replace(args, weights_source=config["weights_source"])
    changes = runs.changed_settings(vars(Settings()) | config, vars(args))

    own = data.read_frames(out / "frames.csv", config["classes"])
    now = {frame.path: frame for frame in listed}
    if gone := [frame.path for frame in own if frame.path not in now]:
        changes.append(f"--data lacks {data.examples(gone)} (link moved data to its old path)")
    elif relabelled := [frame.path for frame in own if frame.label != now[frame.path].label]:
        changes.append(f"the label differs for {data.examples(relabelled)}")
    runs.refuse_changes(out, changes)

    print(f"{out} keeps the split and the quality scores in its frames.csv.")
    if args.precision != config["precision"]:
        warnings.warn(f"the run began in {config['precision']}, and continues in {args.precision}")
    if added := now.keys() - {frame.path for frame in own} - set(args.skipped):
        warnings.warn(
            f"frames added since the run began are left out: {data.examples(sorted(added))}"
        )
    if edited := [frame.path for frame in own if _was_edited(frame, now[frame.path])]:
        warnings.warn(
            f"later changes of split, patient or score are not used: {data.examples(edited)}"
        )
    return own, args


def _was_edited(then: data.Frame, now: data.Frame) -> bool:
    # Missing splits are drawn from the frames that the data calls training frames.
    moved = now.split not in (None, then.split) and now.split != "train"
    rescored = now.quality is not None and abs(now.quality - (then.quality or 0)) > 1e-4
    return moved or rescored or now.patient != then.patient


def first_state(
    model: nn.Module,
    frames: list[data.Frame],
    store: loader.Images,
    seen: lineage.Seen,
    args: Settings,
) -> State:
    """The contents of last.pt, or else the state before the first epoch."""
    digests = [facts.digest for facts in store.facts]
    fresh = {"log": [], "model": model.state_dict(), "digests": torch.tensor(digests), "seen": seen}
    return fresh | read_last(frames, digests, args)


def read_last(frames: list[data.Frame], digests: list[int], args: Settings) -> State:
    """The state to resume from, or nothing if no epoch has been saved yet."""
    if not (args.folder / "last.pt").exists():
        return {}
    keys = ("log", "model", "optimizer", "scaler", "phase_best", "selected", "digests")
    state = models.read_checkpoint(args.folder / "last.pt", keys)
    pairs = zip(frames, digests, state["digests"].tolist(), strict=True)
    if changed := [frame.path for frame, now, before in pairs if now != before]:
        raise ValueError(
            f"cannot resume {args.folder}: the pixels differ in {data.examples(changed)}. "
            "Restore the images, or start again with --overwrite."
        )
    print(f"Resuming {args.folder} after epoch {len(state['log'])}.")
    return state


def restore(
    model: nn.Module, curriculum: cloe.Curriculum, state: State, args: Settings
) -> tuple[torch.optim.Optimizer, torch.amp.GradScaler]:
    """Bring the model and the curriculum to `state`, and give its optimizer and loss scaler."""
    for line in state["log"]:
        curriculum.step(monitored(line, args.monitor))
    model.load_state_dict(state["model"])
    optimizer = models.make_optimizer(model, args.optimizer, args.lr, state.get("optimizer"))
    scaler = torch.amp.GradScaler(args.device.type, enabled=args.precision == "fp16")
    if state.get("scaler"):
        scaler.load_state_dict(state["scaler"])
    return optimizer, scaler
