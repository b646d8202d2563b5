"""The full stages: train.py's loop, with checked inputs, a run's folder and resuming around it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from . import (
    applying,
    cloe,
    data,
    devices,
    final_scoring,
    flags,
    folds,
    inputs,
    lineage,
    replay,
    resuming,
    reviewing,
    runs,
    saving,
    terminal,
    train,
)
from .networks import frozen, pooling
from .reading import cache, checks, procedure_labels
from .settings import Settings, accepts_namespace


def main(argv: Sequence[str] | None = None) -> None:
    args = Settings.of(flags.parse_args(argv))
    with terminal.program(args):
        run(args)


@accepts_namespace
def run(args: Settings) -> Settings:
    """Run one stage: once, or with --folds N once for each fold."""
    args = devices.set_up_device(args)
    return folds.cross_validate(args, run_once) if args.fold_count else run_once(args)


def run_once(args: Settings) -> Settings:
    """A run's warnings are shown as they come, and kept for its metrics.json."""
    with terminal.noted_warnings(quiet=train.ranks()[0] > 0) as notes:
        if args.out:
            devices.on_rank_zero(lambda: saving.check_out(args.folder, args))
        if args.stage == "review":
            return reviewing.make_page(args, notes)
        return train_stage(args, notes) if args.training else applying.apply(args, notes)


@accepts_namespace
def train_stage(args: Settings, notes: list[str]) -> Settings:
    """Both training stages. Returns a copy of `args` with the classes and the folder filled in."""
    # List the labelled frames. A resumed run takes its own list, with its split and its scores.
    with terminal.header("data"):
        listed, classed = inputs.training_frames(args)
        frames, taken_up = devices.on_rank_zero(lambda: resuming.take_up(listed, classed))
    if devices.on_rank_zero(lambda: taken_up.resuming and runs.is_finished(taken_up.folder)):
        print(f"{taken_up.folder} is already finished.")
        return taken_up
    with terminal.header("model"):
        # Start from pretrained weights, which come with their own normalisation.
        scored = replace(taken_up, quality=find_quality(frames, taken_up))
        model, settled = inputs.first_model(scored)
        # Decode every frame once, and put it in the training, validation or test split.
        readable, store, ready = inputs.decode_and_split(frames, settled, model)
        # The quality model scores each frame, which divides them into clean and noisy.
        inputs.add_quality(readable, ready, cloe.PROTOCOLS[ready.protocol].needs_scores, store)
        counted, unit = readable, "frames"
        if ready.procedure_labels:
            counted, unit = [rows[0] for rows in procedure_labels.grouped(readable)], "procedures"
        print(checks.format_counts(counted, ready.classes, ready.tau, unit))
    return _train_in_folder(model, readable, store, notes, ready)


def _train_in_folder(
    model: nn.Module,
    frames: list[data.Frame],
    store: cache.Store,
    notes: list[str],
    args: Settings,
) -> Settings:
    if args.stage == "mes":
        checks.check_severity(frames, args.tau)
    scores, curriculum = train.plan(frames, args)
    seen = lineage.record(frames, store, curriculum, args)
    bags = pooling.Bags(store, frames, args.tau) if isinstance(store, pooling.Samples) else None

    with ExitStack() as held:
        # Only now that the inputs have passed their checks is the run's folder touched.
        out = devices.on_rank_zero(lambda: saving.lock_run(held, args))
        run = replace(args, out=out)
        devices.on_rank_zero(lambda: saving.start_run(frames, run, store.facts, warnings=notes))

        def first_state(network: nn.Module) -> saving.State:
            return devices.on_rank_zero(
                lambda: resuming.first_state(network, frames, store, seen, run)
            )

        # Train. Then calibrate the selected weights, and score them on the test frames.
        if bags:
            _fit_head(model, bags, bags.frames, *train.plan(bags.frames, run), first_state, run)
        elif isinstance(store, frozen.Features):
            _fit_head(model, store, frames, scores, curriculum, first_state, run)
        elif isinstance(store, cache.Images):
            state = first_state(model)
            store.keep_on(run.device)
            preprocess = data.Preprocess(run.image_size, run.mean, run.std)
            fit(model, store, preprocess, frames, scores, curriculum, state, run)
        devices.on_rank_zero(lambda: final_scoring.conclude(frames, notes, run, store))
    return run


def _new_head(
    model: nn.Module,
    store: frozen.Features | pooling.Bags,
    frames: list[data.Frame],
    args: Settings,
) -> frozen.Head:
    training, continued = data.positions(frames, "train"), bool(args.checkpoint)
    if isinstance(store, pooling.Bags):  # the frames' prior is unknown, so the bias starts at zero
        features = torch.cat([store.values[i] for i in training.tolist()])
        return pooling.PooledHead(model, features, continued, args.share)
    head = frozen.Head(model, store.values[training], continued)
    if args.rules >= 3 and not (continued or args.balance):
        head.start_at_prior(data.class_indices(frames, args.classes)[training])
    return head


def _fit_head(
    model: nn.Module,
    store: frozen.Features | pooling.Bags,
    frames: list[data.Frame],
    scores: Tensor,
    curriculum: cloe.Curriculum,
    first_state: Callable[[nn.Module], saving.State],
    args: Settings,
) -> None:
    """--freeze: the same loop, on the head alone. --precision was for the features."""
    plain = replace(args, precision="fp32", compile=False, no_cuda_graph=True)
    head = _new_head(model, store, frames, args).to(args.device)
    # Under torchrun each rank has a share of every batch, so the gradients must be averaged.
    shared = replay.accelerate(head, plain) if args.rules >= 3 else head
    frozen.warm_up(shared, store, frames, scores, curriculum, plain)
    del shared  # the loop wraps the head again
    state = first_state(head)
    _run_epochs(head, store, frozen.unchanged, frames, scores, curriculum, state, plain)
    state["phase_best"] = frozen.whole_weights(model, state["phase_best"])
    state["selected"] = frozen.whole_weights(model, state["selected"])
    saving.save_selected(state, args)


@accepts_namespace
def fit(
    model: nn.Module,
    store: cache.Images,
    preprocess: data.Preprocess,
    frames: list[data.Frame],
    scores: Tensor,
    curriculum: cloe.Curriculum,
    state: saving.State,
    args: Settings,
) -> None:
    """Train from `state` (see last.pt), and save each epoch. `model` ends with the best weights."""
    _run_epochs(model, store, preprocess, frames, scores, curriculum, state, args)
    saving.save_selected(state, args)
    model.load_state_dict(state["selected"])


def _run_epochs(
    model: nn.Module,
    store: train.Store,
    preprocess: Callable[..., Tensor],
    frames: list[data.Frame],
    scores: Tensor,
    curriculum: cloe.Curriculum,
    state: saving.State,
    args: Settings,
) -> None:
    fast = replay.accelerate(model, args)  # on a GPU, this replays the step as a CUDA graph
    if not args.freeze:
        print(train.EPOCH_HEADER)
    with saving.EpochWriter(args) as writer:
        try:
            for _ in train.epochs(
                model, store, preprocess, frames, scores, curriculum, state, args, fast
            ):
                writer.write(state)
                if not args.freeze:
                    train.print_epoch(state["log"][-1], curriculum, args.monitor)
                elif curriculum.epoch == 0:  # a head's epochs are too quick to follow
                    terminal.print_phase(state["log"], args)
        except FloatingPointError:
            raise terminal.divergence(len(state["log"]) + 1, args) from None


def find_quality(frames: list[data.Frame], args: Settings) -> Path | None:
    """The link between the stages: the file that scores the frames, if they need one."""
    scored = any(frame.quality is not None for frame in frames)
    if args.quality or scored or not cloe.PROTOCOLS[args.protocol].needs_scores:
        return args.quality
    found = devices.on_rank_zero(lambda: runs.newest_quality_model(args.root, args.demo))
    if not found and args.demo:
        print("The demo has no quality model yet, so one is trained first, with default flags.\n")
        first = flags.parse_args(["--stage", "quality", "--device", args.device.type], demo=True)
        found = run(Settings.of(first)).folder / "model.pt"
    if not found:
        raise ValueError(
            f"--protocol {args.protocol} needs quality scores, and no finished quality run is in "
            f"{args.root}.\nPut some of your frames into folders named clean and noisy, and run "
            "--stage quality --data FOLDER. Or pass --quality FILE, or use --protocol std-a."
        )
    return found
