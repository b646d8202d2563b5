"""Train CLoE. Read from the top: one step, one epoch, the curriculum, and then a whole stage.

cloe.py has the method's parts. Flags, devices, saving and printing are in harness/. `args` is a
frozen `Settings`, and `@accepts_namespace` lets other programs pass an argparse.Namespace instead.
"""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import cloe

if TYPE_CHECKING or not __package__:  # in a clone
    import data
    import grader
    import loader
    import metrics
    import models
    import runs
    from harness import (
        applying,
        devices,
        flags,
        folds,
        inputs,
        lineage,
        replay,
        resuming,
        saving,
        terminal,
    )
    from harness.released import *  # noqa: F403 (names that moved out of this file)
    from harness.settings import Settings, accepts_namespace
else:  # installed
    from . import data, grader, loader, metrics, models, runs
    from .harness import (
        applying,
        devices,
        flags,
        folds,
        inputs,
        lineage,
        replay,
        resuming,
        saving,
        terminal,
    )
    from .harness.released import *  # noqa: F403
    from .harness.settings import Settings, accepts_namespace

Criterion = Callable[[Tensor, Tensor], Tensor]  # from logits (B, K) and targets (B, K) to a loss


# The loop


def step(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    criterion: Criterion,
    images: Tensor,
    targets: Tensor,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """One update, on images (B, 3, H, W) and soft targets (B, K). Returns the loss."""
    half = dtype != torch.float32
    # A CUDA graph cannot be recorded with autocast's cache.
    with torch.autocast(images.device.type, dtype, enabled=half, cache_enabled=False):
        logits = model(images)
    loss = criterion(logits, targets)
    optimizer.zero_grad()
    scaler.scale(loss).backward()  # the scaler does nothing unless the precision is fp16
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def choose_loss(args: Settings) -> Criterion:
    if args.loss == "cdw-ce":
        return partial(cloe.cdw_cross_entropy, power=args.cdw_power)
    return cloe.cross_entropy


def train_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    store: loader.Images,
    preprocess: loader.Preprocess,
    order: Tensor,
    targets: Tensor,
    args: Settings,
) -> float:
    """Train on the frames in `order`, and return the mean loss. `targets` is (all frames, K)."""
    criterion, mix, dtype = choose_loss(args), cloe.MIXES.get(args.mix), devices.dtype(args)
    model.train()
    total = torch.zeros((), device=args.device)  # read once, at the end: reading waits for a GPU
    batches = loader.batches(order, args.batch_size, devices.smallest_batch(args))
    for batch in loader.progress(batches, len(batches), "training"):
        # Under torchrun each rank takes a part, weighted by its size. Alone, a process takes all.
        mine, weight = devices.my_share(batch, args)
        # Crop and flip at random.
        images = preprocess(*store.take(mine, args.device), args.crop_scale)  # (B, 3, H, W)
        soft = loader.send(weight * targets[mine], args.device)  # (B, K)
        # Mix each frame with another of the batch, and their targets likewise.
        if mix:
            images, soft = mix(images, soft)
        total += len(batch) * step(model, optimizer, scaler, criterion, images, soft, dtype)
    return devices.sum_over_ranks(total).item() / devices.ranks()[1] / len(order)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    store: loader.Images,
    preprocess: loader.Preprocess,
    indices: Tensor,
    args: Settings,
) -> Tensor:
    """Class probabilities (N, K), in fp32. Each batch is scored by exactly one rank."""
    rank, world = devices.ranks()
    model.eval()
    probs = torch.zeros(len(indices), len(args.classes), device=args.device)
    starts = range(0, len(indices), grader.BATCH)[rank::world]
    for start in loader.progress(starts, len(starts), "evaluating"):
        batch = slice(start, start + grader.BATCH)
        probs[batch] = model(preprocess(*store.take(indices[batch], args.device))).softmax(dim=1)
    return devices.sum_over_ranks(probs).cpu()


# The curriculum


def plan(frames: list[data.Frame], args: Settings) -> tuple[Tensor, cloe.Curriculum]:
    """The quality scores that training follows (all frames,), and the protocol's phases."""
    protocol = cloe.PROTOCOLS[args.protocol]
    labels, train = data.class_indices(frames, args.classes), data.positions(frames, "train")
    # Only std-a, which ignores the scores, can have training frames without one.
    scores = torch.tensor([frame.quality or 0.0 for frame in frames], dtype=torch.float64)
    if protocol.shuffled:
        devices.seed(args.seed, "shuffle")
        scores[train] = cloe.shuffle_within_grades(scores[train], labels[train])
    curriculum = cloe.Curriculum(
        scores[train].tolist(), args.tau, args.patience, args.epochs, protocol.phases, args.monitor
    )
    for phase in curriculum.phases:
        present = labels[train[curriculum.subsets[phase]]]
        if grades := [args.classes[i] for i in labels[train].unique() if i not in present]:
            warnings.warn(f"the {phase} phase has no frames of class {data.examples(grades, 9)}")
    return scores, curriculum


def epoch_order(indices: Tensor, labels: Tensor, scores: Tensor, args: Settings) -> Tensor:
    """A phase's frames, in the order in which one epoch trains on them."""
    draw = cloe.draw_balanced(labels[indices]) if args.balance else torch.randperm(len(indices))
    order = indices[draw]
    if cloe.PROTOCOLS[args.protocol].ordered:
        order = order[scores[order].argsort(descending=True, stable=True)]
    return order


def validation_figures(labels: Tensor, probs: Tensor, args: Settings) -> dict[str, float]:
    predicted = metrics.decide(probs, args.decide)
    figures = metrics.overall(metrics.confusion_matrix(labels, predicted, len(args.classes)))
    return {"val_accuracy": float(figures["accuracy"]), "val_qwk": float(figures["qwk"])}


@accepts_namespace
def fit(
    model: nn.Module,
    store: loader.Images,
    preprocess: loader.Preprocess,
    frames: list[data.Frame],
    scores: Tensor,
    curriculum: cloe.Curriculum,
    state: dict[str, Any],
    args: Settings,
) -> None:
    """Train through the phases, from `state` (see last.pt). `model` ends with the best weights."""
    labels = data.class_indices(frames, args.classes)
    train, val = data.positions(frames, "train"), data.positions(frames, "val")
    targets = F.one_hot(labels, len(args.classes)).float()
    if cloe.PROTOCOLS[args.protocol].weighted:
        targets *= scores[:, None]
    optimizer, scaler = resuming.restore(model, curriculum, state, args)
    fast = replay.accelerate(model, args)  # on a GPU, this replays the step as a CUDA graph

    print(terminal.EPOCH_HEADER)
    with saving.EpochWriter(args) as writer:
        while not curriculum.done:
            start, epoch = time.perf_counter(), len(state["log"]) + 1
            # The learning rate's schedule starts again in each phase.
            lr = models.learning_rate(args.lr, args.schedule, curriculum.epoch, args.epochs)
            optimizer.param_groups[0]["lr"] = lr

            # Train on this phase's frames. Each epoch has its own seed, so --resume repeats it.
            devices.seed(args.seed, epoch)
            order = epoch_order(train[curriculum.indices], labels, scores, args)
            devices.seed(args.seed, epoch, devices.ranks()[0])  # each rank has its own crops
            loss = train_epoch(fast, optimizer, scaler, store, preprocess, order, targets, args)
            devices.share_statistics(model)

            # Validate on the whole split, clean and noisy alike.
            probs = evaluate(model, store, preprocess, val, args)
            if not (math.isfinite(loss) and probs.isfinite().all()):
                raise terminal.divergence(epoch, args)
            line: saving.Line = {"epoch": epoch, "phase": curriculum.phase, "frames": len(order)}
            line |= {"loss": loss, "lr": lr, **validation_figures(labels[val], probs, args)}
            state["log"].append(line)
            state["model"] = models.snapshot(model)

            # Keep the best epoch of any phase, or as in the paper of the last (--select).
            if saving.best_epoch(state["log"], args.select, args.monitor) is line:
                state["selected"] = state["model"]

            # When a phase stops gaining, the next starts from its best, with a new optimizer.
            phase_ended = curriculum.step(saving.monitored(line, args.monitor))
            if curriculum.improved:
                state["phase_best"] = state["model"]
            if phase_ended:
                state["model"] = state["phase_best"]
                model.load_state_dict(state["model"])
                optimizer = models.make_optimizer(model, args.optimizer, args.lr)

            writer.save(state, optimizer, scaler, start)
            terminal.print_epoch(line, curriculum)

    saving.save_selected(state, args)
    model.load_state_dict(state["selected"])


# The stages


@accepts_namespace
def train(args: Settings, notes: list[str]) -> Settings:
    """Both training stages. Returns a copy of `args` with the classes and the folder filled in.

    `quality` (section 3.1) learns clean against noisy, in one phase and with no mix.
    `mes` (section 3.2) learns the grades, in the phases that the quality model's scores define.
    """
    # List the labelled frames. A resumed run takes its own list, with its split and its scores.
    frames, args = inputs.training_frames(args)
    frames, args = devices.on_rank_zero(lambda: resuming.take_up(frames, args))
    if devices.on_rank_zero(lambda: args.resumes and runs.is_finished(args.folder)):
        print(f"{args.folder} is already finished.")
        return args
    args = replace(args, quality=find_quality(frames, args))

    # Start from pretrained weights, which come with their own normalisation.
    model, args = inputs.first_model(args)
    preprocess = loader.Preprocess(args.image_size, args.mean, args.std)

    # Decode every frame once, and put it in the training, validation or test split.
    frames, store, args = inputs.decode_and_split(frames, args)
    store.keep_on(args.device)

    # The quality model scores each frame, which divides them into clean and noisy.
    inputs.add_quality(frames, args, required=cloe.PROTOCOLS[args.protocol].needs_scores)
    print(data.format_counts(frames, args.classes, args.tau))
    scores, curriculum = plan(frames, args)
    seen = lineage.record(frames, store, curriculum, args)

    with ExitStack() as held:
        # Only now that the inputs have passed their checks is the run's folder touched.
        out = devices.on_rank_zero(lambda: saving.open_run(held, frames, args, warnings=notes))
        args = replace(args, out=out)
        state = devices.on_rank_zero(lambda: resuming.first_state(model, frames, store, seen, args))

        # Train. Then calibrate the selected weights, and score them on the test frames.
        fit(model, store, preprocess, frames, scores, curriculum, state, args)
        devices.on_rank_zero(lambda: applying.conclude(frames, notes, args))
    terminal.print_next_step(args)
    return args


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
            f"{args.root}.\nSort some of your frames into folders named clean and noisy, and run "
            "--stage quality --data FOLDER. Or pass --quality FILE, or use --protocol std-a."
        )
    return found


@accepts_namespace
def run(args: Settings) -> Settings:
    """Run one stage: once, or with --folds N once for each fold."""
    args = devices.set_up_device(args)
    return folds.cross_validate(args, run_once) if args.fold_count else run_once(args)


def run_once(args: Settings) -> Settings:
    """A run's warnings are shown as they come, and kept for its metrics.json."""
    with runs.noted_warnings(quiet=devices.ranks()[0] > 0) as notes:
        if args.out:
            devices.on_rank_zero(lambda: saving.check_out(args.folder, args))
        return train(args, notes) if args.training else applying.apply(args, notes)


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    images: Tensor,
    targets: Tensor,
    args: Settings,
    weight: float = 1.0,
) -> Tensor:
    """For older programs: `step`, with the loss and the precision read from `args`."""
    criterion, dtype = choose_loss(args), devices.dtype(args)
    return step(model, optimizer, scaler, criterion, images, weight * targets, dtype)


def main(argv: Sequence[str] | None = None) -> None:
    args = Settings.of(flags.parse_args(argv))
    with terminal.program(args):
        run(args)


if __name__ == "__main__":
    main()
