"""Train CLoE, and grade images with the result.

    python train.py --stage quality                        # section 3.1: clean or noisy?
    python train.py --stage mes --backbone convnext_tiny   # section 3.2: the grader

Read from the top: the flags (`Config`), the two stages, `grade`, the curriculum loop (`epochs`), an
epoch and a step. With cloe.py, data.py, metrics.py and models.py, this file is the whole method.

A copy needs nothing else. In the full repository, `main` hands a command without `--plain` to
harness/, which adds tables, videos and resuming. On a CPU, both give the same weights.
"""

import argparse
import importlib
import itertools
import math
import os
import random
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import Field, asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypedDict, get_args

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

if TYPE_CHECKING or not __package__:
    import cloe, data, metrics, models  # noqa: E401  # isort: skip
else:
    from . import cloe, data, metrics, models


def flag(default: Any, help: str, **options: Any) -> Any:
    """A field of Config. The options are argparse's, and `low` and `high` for a number."""
    return field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True)
class Config:
    """Each field is a flag. `defaults` adapts these values to the stage and the backbone."""

    stage: str = flag("mes", "quality, and then mes", choices=["quality", "mes"], required=True)
    data: Path = flag(None, "class folders (default: datasets/hyperkvasir or datasets/limuc)")
    quality: Path | None = flag(None, "a model.pt or a CSV (default: runs/plain/quality/model.pt)")
    out: Path | None = flag(None, "the folder for model.pt (default: one in runs/plain)")
    split_by: str = flag("patient", "what a random split keeps whole", choices=["patient", "image"])
    allow_overlap: bool = flag(False, "accept test frames that are not new to the model")

    # The model
    backbone: str = flag("convnext_tiny", "the network; --stage quality takes mobilenet_v2")
    weights: str = flag("imagenet", "imagenet, none, or a FILE that holds a state dict")
    image_size: int = flag(224, "in pixels", low=models.MIN_SIZE, high=models.MAX_SIZE)
    train_blocks: int = flag(2, "how many last blocks of a pretrained ViT train", low=0)

    # The curriculum
    protocol: str = flag("cl", "which frames to train on", choices=cloe.PROTOCOLS)
    tau: float = flag(0.5, "a frame is clean if its quality score reaches this", low=0, high=1)
    epochs: int = flag(100, "the maximum number of epochs in each phase", low=1)
    patience: int = flag(5, "end a phase after this many epochs with no better validation", low=1)
    select: str = flag("best", "which phase's best epoch to keep", choices=["best", "last-phase"])
    monitor: str = flag("accuracy", "the metric that ranks the epochs", choices=["accuracy", "qwk"])
    decide: str = flag("argmax", "turns probabilities into a grade", choices=metrics.DECISIONS)

    # A step
    mix: str = flag("resizemix", "--stage quality takes none", choices=[*cloe.MIXES, "none"])
    crop_scale: float = flag(0.08, "the smallest area of a random crop", low=0.001, high=1)
    loss: str = flag("ce", "cdw-ce penalises distant mistakes more", choices=["ce", "cdw-ce"])
    cdw_power: float = flag(2.0, "the exponent of the distance in cdw-ce", low=0.1, high=10)
    balance: bool = flag(False, "sample frames so that all grades are equally likely")

    # ConvNeXt's recipe. Each backbone has its own, in models.RECIPES.
    optimizer: str = flag("adamw", "(default: the recipe's)", choices=models.OPTIMIZER_RATES)
    lr: float = flag(2.5e-4, "the learning rate (default: the recipe's)", low=1e-12)
    schedule: str = flag("cosine", "(default: the recipe's)", choices=["cosine", "step"])
    batch_size: int = flag(32, "the total over all GPUs (default: the recipe's)", low=2)

    seed: int = flag(0, "the random seed, which does not affect the splits", low=0)
    device: torch.device = flag(
        torch.device("cpu"), "cpu, cuda, cuda:N or mps (default: the best present)", type=str
    )
    precision: str = flag(
        "fp32", "(default: fp32; to train on CUDA, bf16 or else fp16)", choices=models.DTYPES
    )


DATASETS = {"quality": Path("datasets/hyperkvasir"), "mes": Path("datasets/limuc")}
QUALITY_STAGE = {"backbone": "mobilenet_v2", "protocol": "std-a", "mix": "none"}
EVAL_BATCH = 32  # fixed, so that scoring a model again repeats its arithmetic exactly
NEEDS_TOOLS = "needs the whole project (a clone, or installed), and no --plain."
OUT_OF_MEMORY = "out of memory|CPUAllocator"  # how torch words it on a GPU, and on a CPU
# These end a command with one line. Any other is a fault in the code, and keeps its traceback.
INPUT_ERRORS = (data.InputError, models.InputError, OSError, FloatingPointError)

Criterion = Callable[[Tensor, Tensor], Tensor]  # from logits (B, K) and targets (B, K) to a loss


# The two stages, and using the model that they save


def train_quality(args: Config) -> None:
    """Section 3.1: learn to tell clean frames from noisy ones, in one phase and with no mix."""
    train_model(split_frames(args, data.QUALITY_CLASSES), data.QUALITY_CLASSES, args)


def train_grader(args: Config) -> None:
    """Section 3.2: learn the grades, in the phases that the quality model's scores define."""
    frames = split_frames(args)
    if args.quality or cloe.PROTOCOLS[args.protocol].needs_scores:
        score_quality(frames, args.quality or Path("runs/plain/quality/model.pt"), args.device)
    train_model(frames, data.grades(frames), args)


def train_model(frames: list[data.Frame], classes: list[data.Label], args: Config) -> None:
    """What both stages do: decode, train, save the selected weights, and test them."""
    model = start_model(len(classes), args)
    preprocess = data.Preprocess(args.image_size, *models.normalisation(model))
    store = data.Pixels([frame.path for frame in frames], preprocess)
    if not args.allow_overlap:
        drop_test_copies(frames, store)
    plan = make_plan(frames, classes, args)

    print(EPOCH_HEADER)
    path = None
    for state in epochs(model, store, plan, State(log=[], model=model.state_dict()), args):
        best = best_epoch(state["log"], args.select)
        if best is state["log"][-1]:  # save at once, since the process may be killed
            path = path or claim_file(args.out or Path())
            write_model(path, state, classes, preprocess, args)
        print_epoch(state["log"][-1], plan.curriculum, args.monitor)
    print(f"\nSaved epoch {best['epoch']}, from phase {best['phase']!r}, as {path}")

    model.load_state_dict(state["selected"])
    test = data.positions(frames, "test")
    probs = evaluate(model, store, test, len(classes), args.device)
    print_test(plan.labels[test], probs, classes, args.decide)


def split_frames(args: Config, classes: list[data.Label] | None = None) -> list[data.Frame]:
    frames = data.list_frames(args.data, classes)
    if args.split_by == "patient" and (unknown := data.lack_patients(frames)):
        raise data.InputError(
            f"no patient is known for {len(unknown)} frame(s), such as {unknown[0].path}, so one "
            "patient could be in both training and test. Put the patient in each name, as in "
            "patient_12_3.png, or pass --split-by image."
        )
    tested = {frame.patient for frame in frames if frame.split == "test"} - {None}
    shared = tested & {frame.patient for frame in frames if frame.split != "test"}
    if shared and not args.allow_overlap:
        raise data.InputError(
            f"{len(shared)} test patient(s) are in training too: {data.examples(shared)}. Keep "
            "each patient in one split, or pass --allow-overlap."
        )
    data.draw_splits(frames, [f.path for f in frames] if args.split_by == "image" else None)
    data.require_splits(frames)
    sizes = ", ".join(f"{len(data.positions(frames, split))} {split}" for split in data.SPLITS)
    print(f"Frames: {sizes}. Known patients: {len({f.patient for f in frames} - {None})}.")
    return frames


def drop_test_copies(frames: list[data.Frame], store: data.Pixels) -> None:
    pictures = [hash(pixels.tobytes()) for pixels in store.pixels]
    tested = {pictures[i] for i in data.positions(frames, "test")}
    for frame, picture in zip(frames, pictures, strict=True):
        if frame.split != "test" and picture in tested:
            print(f"{frame.path} is left out, since it is a copy of a test picture.")
            frame.split = None


def score_quality(frames: list[data.Frame], path: Path, device: torch.device) -> None:
    """Give each frame its probability of being clean."""
    if not path.exists():
        raise data.InputError(f"there is no {path}. Run --stage quality, or use --protocol std-a.")
    if path.suffix == ".csv":  # your own scores
        return data.read_scores(path, frames)
    if path.suffix != ".pt" or models.read_file(path).get("stage") != "quality":
        raise data.InputError(f"{path} is not a quality model. Train one with --stage quality.")
    print(f"Scoring the frames with the quality model {path}")
    probs = grade(path, [frame.path for frame in frames], device)
    for frame, score in zip(frames, probs[:, 1].tolist(), strict=True):
        frame.quality = score


def start_model(num_classes: int, args: Config) -> nn.Module:
    """The backbone with its first weights, under a new head."""
    seed(args.seed)
    model = models.build(args.backbone, num_classes, args.image_size)
    if args.weights != "none":
        if args.weights == "imagenet":
            _, weights = models.imagenet_weights(args.backbone)
        else:
            weights = models.read_file(args.weights)
        if "state_dict" in weights:
            raise data.InputError(f"{args.weights} is not a plain state dict, so it {NEEDS_TOOLS}")
        models.fill_body(model, weights, args.weights)
        models.freeze_early_blocks(model, args.train_blocks)
    models.place(model, args.device)
    if (name := models.recipe_name(args.backbone)) != args.backbone:
        print(f"{args.backbone} is not in models.RECIPES, so it gets the recipe of {name}.")
    return model


def claim_file(out: Path) -> Path:
    """model.pt, unless another run has taken that name since this one began."""
    out.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = out / ("model.pt" if number == 1 else f"model-{number}.pt")
        with suppress(FileExistsError), open(path, "xb"):
            break
    return path


def write_model(
    path: Path, state: "State", classes: list[Any], preprocess: data.Preprocess, args: Config
) -> None:
    line, partial_file = state["log"][-1], path.with_suffix(".tmp")
    about = {name: getattr(args, name) for name in ("stage", "backbone", "image_size", "tau")}
    about |= {"classes": classes, "mean": preprocess.mean, "std": preprocess.std, "demo": False}
    about |= {"decide": args.decide, "phase": line["phase"], "epoch": line["epoch"]}
    try:
        with open(partial_file, "wb") as file:
            models.save_checkpoint(file, {**about, "state_dict": state["selected"]})
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. Free some space.") from error
    partial_file.replace(path)


def print_test(labels: Tensor, probs: Tensor, classes: list[data.Label], rule: str) -> None:
    confusion = metrics.confusion_matrix(labels, metrics.decide(probs, rule), len(classes))
    results = {**metrics.overall(confusion, classes), "top2": metrics.top_k_accuracy(labels, probs)}
    print(f"Test metrics on {len(labels)} frames")
    for name, value in results.items():
        if len(classes) > 2 or name not in ("qwk", "top2"):
            print(f"  {name:12} {value:.3f}")
    print(f"The commonest class alone has accuracy {labels.bincount().max() / len(labels):.3f}")
    print(f"Confusion matrix of {classes} (rows: truth, columns: prediction)\n{confusion}")


@torch.no_grad()
def grade(checkpoint: str | Path, paths: Iterable[str | Path], device: Any = None) -> Tensor:
    """Class probabilities (N, K) for image files, in the order of the checkpoint's `classes`."""
    saved = models.read_file(checkpoint)
    if "classes" not in saved or not 1 <= saved.get("version", 0) <= models.FORMAT_VERSION:
        raise data.InputError(f"{checkpoint} is not a model.pt that this version of CLoE can read.")
    if saved.get("trim"):
        raise data.InputError(f"{checkpoint} was trained with --trim, so it {NEEDS_TOOLS}")
    size, device = saved["image_size"], models.find_device(device)
    model = models.build(saved["backbone"], len(saved["classes"]), size).eval()
    model.load_state_dict(saved["state_dict"])
    models.place(model, device)
    preprocess = data.Preprocess(size, saved["mean"], saved["std"])

    files = [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]
    probs = torch.empty(len(files), len(saved["classes"]))
    for start in data.progress(starts := range(0, len(files), EVAL_BATCH), len(starts), "grading"):
        store = data.Pixels(files[start : start + EVAL_BATCH], preprocess)  # one batch in memory
        logits = model(store.inputs(torch.arange(len(store.pixels)), device))
        probs[start : start + EVAL_BATCH] = (logits / saved.get("temperature", 1)).softmax(dim=1)
    return probs


# The curriculum loop


def epochs(
    model: nn.Module,
    store: "Store",
    plan: "Plan",
    state: "State",
    args: Config,
    wrapped: nn.Module | None = None,
) -> Iterator["State"]:
    """Train through the phases from `state`, and yield it, brought up to date, after each epoch.

    `wrapped` is the model as a step should call it, if that is compiled or distributed.
    """
    curriculum, val_labels = plan.curriculum, plan.labels[plan.val]
    informative = state.setdefault("informative", informative_accuracy(val_labels))
    optimizer, scaler = restore(model, curriculum, state, args)
    called = model if wrapped is None else wrapped

    while not curriculum.done:
        start, epoch = time.perf_counter(), len(state["log"]) + 1
        # The learning rate's schedule starts again in each phase.
        lr = models.learning_rate(args.lr, args.schedule, curriculum.epoch, args.epochs)
        optimizer.param_groups[0]["lr"] = lr

        # Train on this phase's frames. Each epoch has its own seed, so a resumed run repeats it.
        seed(args.seed, epoch)
        order = epoch_order(plan, args)
        seed(args.seed, epoch, ranks()[0])  # each rank has its own crops
        loss = train_epoch(called, optimizer, scaler, store, order, plan.targets, args)
        share_statistics(model)

        # Validate on the whole split, clean and noisy alike.
        probs = evaluate(model, store, plan.val, len(plan.classes), args.device)
        if not (math.isfinite(loss) and probs.isfinite().all()):
            raise FloatingPointError(
                f"the loss or the output stopped being finite in epoch {epoch}. Check any loss of "
                f"your own, or try a lower --lr than {args.lr:g}, a larger --batch-size or "
                "--precision fp32."
            )
        accuracy, qwk = validate(val_labels, probs, plan.classes, args.decide)
        line = Line(
            epoch=epoch,
            phase=curriculum.phase,
            frames=len(order),
            loss=loss,
            lr=lr,
            val_accuracy=accuracy,
            val_qwk=qwk,
            seconds=time.perf_counter() - start,
            ranked_by=args.monitor if accuracy >= informative else "qwk",
        )
        state["log"].append(line)
        state["model"] = models.snapshot(model)

        # Keep the best epoch of any phase, or as in the paper of the last (--select).
        if best_epoch(state["log"], args.select) is line:
            state["selected"] = state["model"]

        # When a phase stops improving, the next starts from its best weights and a new optimizer.
        phase_ended = curriculum.step(merit(line))
        if curriculum.improved:
            state["phase_best"] = state["model"]
        if phase_ended:
            state["model"] = state["phase_best"]
            model.load_state_dict(state["model"])
            optimizer = models.make_optimizer(model, args.optimizer, args.lr)

        state["optimizer"], state["scaler"] = optimizer.state_dict(), scaler.state_dict()
        yield state


class Plan(NamedTuple):
    """What the loop knows about the N frames."""

    classes: list[data.Label]  # K of them
    labels: Tensor  # (N,) class indices
    scores: Tensor  # (N,) quality scores
    targets: Tensor  # (N, K)
    train: Tensor  # the positions of the training frames
    val: Tensor
    curriculum: cloe.Curriculum  # its indices count within `train`


class Line(TypedDict):
    """One epoch, as the log has it."""

    epoch: int  # from 1, through all phases
    phase: str
    frames: int
    loss: float
    lr: float
    val_accuracy: float
    val_qwk: float
    seconds: float
    ranked_by: str  # "accuracy" or "qwk"


class State(TypedDict, total=False):
    """Everything that training needs to continue. At the start, it has `log` and `model` alone."""

    log: list[Line]
    informative: float  # an epoch with a lower validation accuracy is ranked by its QWK
    model: dict[str, Tensor]
    phase_best: dict[str, Tensor]  # the best weights of the latest phase
    selected: dict[str, Tensor]  # the weights to keep, under --select
    optimizer: dict[str, Any]
    scaler: dict[str, Any]


class Store(Protocol):
    """Where batches come from, such as data.Pixels."""

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        """The model's input for the frames at these positions. `min_area` asks for random crops."""


def make_plan(frames: list[data.Frame], classes: list[data.Label], args: Config) -> Plan:
    """Apply the protocol to the frames' quality scores."""
    protocol, labels = cloe.PROTOCOLS[args.protocol], data.class_indices(frames, classes)
    train, val = data.positions(frames, "train"), data.positions(frames, "val")
    # Only std-a, which ignores the scores, can have training frames without one.
    scores = torch.tensor([frame.quality or 0.0 for frame in frames], dtype=torch.float64)
    if protocol.shuffled:
        seed(args.seed, "shuffle")
        scores[train] = cloe.shuffle_within_grades(scores[train], labels[train])
    targets = F.one_hot(labels, len(classes)).float()
    if protocol.weighted:
        targets *= scores[:, None]
    if protocol.phases == ("clean",) and (scores[train] >= args.tau).sum() < 2:
        raise data.InputError(f"--tau {args.tau:g} leaves under two clean frames. Lower it.")
    curriculum = cloe.Curriculum(
        scores[train].tolist(), args.tau, args.patience, args.epochs, protocol.phases
    )
    for phase in curriculum.phases:
        present = labels[train[curriculum.subsets[phase]]]
        if grades := [classes[i] for i in labels[train].unique() if i not in present]:
            warnings.warn(f"the {phase} phase has no frames of class {data.examples(grades, 9)}")
    return Plan(classes, labels, scores, targets, train, val, curriculum)


def epoch_order(plan: Plan, args: Config) -> Tensor:
    """The current phase's frames, in the order in which one epoch trains on them."""
    frames = plan.train[plan.curriculum.indices]
    draw = cloe.draw_balanced(plan.labels[frames]) if args.balance else torch.randperm(len(frames))
    order = frames[draw]
    if cloe.PROTOCOLS[args.protocol].ordered:
        order = order[plan.scores[order].argsort(descending=True, stable=True)]
    return order


def validate(labels: Tensor, probs: Tensor, classes: list[Any], rule: str) -> tuple[float, float]:
    """The accuracy and the QWK."""
    confusion = metrics.confusion_matrix(labels, metrics.decide(probs, rule), len(classes))
    scores = metrics.overall(confusion, classes)
    return float(scores["accuracy"]), float(scores["qwk"])


def informative_accuracy(labels: Tensor) -> float:
    """Two standard errors above the accuracy of always answering the commonest grade.

    Below this, accuracy cannot tell a model that has begun to learn from one that has not.
    """
    share = int(labels.bincount().max()) / len(labels)
    return share + 2 * math.sqrt(share * (1 - share) / len(labels))


def merit(line: Line) -> float:
    """What ranks the epochs. Any accuracy outranks any QWK, and an undefined QWK comes last."""
    if line["ranked_by"] == "accuracy":
        return 2 + line["val_accuracy"]
    return -2.0 if math.isnan(line["val_qwk"]) else line["val_qwk"]


def best_epoch(log: list[Line], select: str) -> Line:
    """The log's line for the weights that a --select rule keeps. The earliest wins a tie."""
    lines = [line for line in log if select == "best" or line["phase"] == log[-1]["phase"]]
    return max(lines, key=merit)


def restore(
    model: nn.Module, curriculum: cloe.Curriculum, state: State, args: Config
) -> tuple[Optimizer, GradScaler]:
    """Bring the model and the curriculum to `state`, and give its optimizer and loss scaler."""
    for line in state["log"]:
        curriculum.step(merit(line))
    model.load_state_dict(state["model"])
    optimizer = models.make_optimizer(model, args.optimizer, args.lr, state.get("optimizer"))
    scaler = GradScaler(args.device.type, enabled=args.precision == "fp16")
    if state.get("scaler"):
        scaler.load_state_dict(state["scaler"])
    return optimizer, scaler


EPOCH_HEADER = "\nepoch  phase  frames     loss        lr  val acc  val QWK  seconds"


def print_epoch(line: Line, curriculum: cloe.Curriculum, monitor: str) -> None:
    qwk = "n/a" if math.isnan(line["val_qwk"]) else f"{line['val_qwk']:.3f}"
    why = "  ranked by QWK: accuracy is not clearly above the baseline"
    note = "" if line["ranked_by"] == monitor else why
    print(
        f"{line['epoch']:5}  {line['phase']:5}  {line['frames']:6}  {line['loss']:7.4f}  "
        f"{line['lr']:8.2e}  {line['val_accuracy']:7.3f}  {qwk:>7}  {line['seconds']:7.1f}{note}"
    )
    if curriculum.epoch == 0:
        then = "" if curriculum.done else f"; next: {curriculum.phase}, from the best weights"
        print(f"       phase {line['phase']} ends: {curriculum.reason}{then}")


# An epoch, and a step


def train_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    store: Store,
    order: Tensor,
    targets: Tensor,
    args: Config,
) -> float:
    """Train on the frames in `order`, and return the mean loss. `targets` is (all frames, K)."""
    criterion, mix = choose_loss(args), cloe.MIXES.get(args.mix)
    dtype = models.DTYPES[args.precision]
    model.train()
    total = torch.zeros((), device=args.device)  # read only at the end, to avoid GPU syncs
    batches = data.batches(order, args.batch_size, smallest_batch(args))
    for batch in data.progress(batches, len(batches), "training"):
        # Under torchrun each rank takes a part, weighted by its size. Alone, a process takes all.
        mine, weight = my_share(batch, args)
        # Crop and flip at random.
        images = store.inputs(mine, args.device, args.crop_scale)  # (B, 3, H, W)
        soft = data.send(weight * targets[mine], args.device)  # (B, K)
        # Mix each frame with another of the batch, and their targets likewise.
        if mix:
            images, soft = mix(images, soft)
        total += len(batch) * step(model, optimizer, scaler, criterion, images, soft, dtype)
    return sum_over_ranks(total).item() / ranks()[1] / len(order)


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


def choose_loss(args: Config) -> Criterion:
    if args.loss == "cdw-ce":
        return partial(cloe.cdw_cross_entropy, power=args.cdw_power)
    return cloe.cross_entropy


@torch.no_grad()
def evaluate(
    model: nn.Module, store: Store, indices: Tensor, num_classes: int, device: torch.device
) -> Tensor:
    """Class probabilities (N, K), in fp32. Each batch is scored by exactly one rank."""
    rank, world = ranks()
    model.eval()
    probs = torch.zeros(len(indices), num_classes, device=device)
    starts = range(0, len(indices), EVAL_BATCH)[rank::world]
    for start in data.progress(starts, len(starts), "evaluating"):
        batch = slice(start, start + EVAL_BATCH)
        probs[batch] = model(store.inputs(indices[batch], device)).softmax(dim=1)
    return sum_over_ranks(probs).cpu()


def seed(*parts: Any) -> None:
    """Seed torch from several values, such as the run's seed and an epoch."""
    torch.manual_seed(random.Random(repr(parts)).getrandbits(32))


# Several processes. Only the tools start them, under torchrun. Alone, a process is rank 0 of 1.


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def smallest_batch(args: Config) -> int:
    """The smallest batch allowed, since batch norm is unstable on very few values."""
    per_rank = 8 if args.image_size <= 32 else 2  # at 32 px, the last feature map is one pixel
    return min(per_rank * ranks()[1], args.batch_size)


def my_share(batch: Tensor, args: Config) -> tuple[Tensor, float]:
    """This rank's part of a batch, and a loss weight that corrects for unequal parts."""
    rank, world = ranks()
    if len(batch) < max(smallest_batch(args), 2 * world):
        return batch, 1.0  # too few to divide, so every rank takes them all
    mine = batch[rank::world]
    return mine, len(mine) * world / len(batch)


def share_statistics(model: nn.Module) -> None:
    """Give every rank the batch norm statistics of rank 0, which are the ones that get saved."""
    if dist.is_initialized():
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


# The command line


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee {self.prog} --help.\n")


def number(kind: Callable[[str], Any], low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not (low <= kind(text) <= high and math.isfinite(kind(text))):
            limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__  # argparse names it in "invalid int value"
    return parse


def add_flag(parser: Any, entry: Field[Any]) -> None:
    """Make a field a flag, which is in the parser's result only if the command gives it."""
    options: dict[str, Any] = {"help": "", **entry.metadata, "default": argparse.SUPPRESS}
    options.pop("title", None)  # the tools divide their --help into sections
    kind: Any = (*get_args(entry.type), entry.type)[0]  # Path, for Path | None
    if kind is bool:
        options["action"] = argparse.BooleanOptionalAction if entry.default else "store_true"
    elif "low" in options:
        options["type"] = number(kind, options.pop("low"), options.pop("high", math.inf))
    else:
        options.setdefault("type", kind)
    if entry.default and "(default" not in options["help"] and "required" not in options:
        options["help"] += f" (default: {entry.default})"
    options["help"] = options["help"].replace("%", "%%")  # argparse would take it for a format
    parser.add_argument(f"--{entry.name.replace('_', '-')}", **options)


def defaults(given: dict[str, Any]) -> dict[str, Any]:
    """What the stage, the backbone and the device change in Config's defaults."""
    values = {"data": DATASETS[given["stage"]], "backbone": Config.backbone}
    values |= QUALITY_STAGE if given["stage"] == "quality" else {}
    recipe = models.recipe(given.get("backbone", values["backbone"]), given.get("optimizer"))
    return values | asdict(recipe) | {"precision": models.best_precision(given["device"])}


def settle(parsed: argparse.Namespace, argv: Sequence[str]) -> dict[str, Any]:
    """The flags that the command gave, with the device found and the backbone's full name."""
    names = [word.partition("=")[0] for word in argv]
    for name in ("--data", "--quality", "--checkpoint", "--weights"):
        if names.count(name) > 1:  # argparse would use only the last
            raise data.InputError(f"{name} is given more than once, but takes one value. Keep one.")
    given = vars(parsed) | {"device": models.find_device(vars(parsed).get("device"))}
    for_grades = "quality" in given or given.get("protocol", "std-a") != "std-a"
    if given["stage"] == "quality" and for_grades:
        raise data.InputError("--protocol and --quality are for --stage mes. Leave them out.")
    return given | ({"backbone": "vit_b_16"} if given.get("backbone") == "vit" else {})


def read_flags(argv: Sequence[str]) -> Config:
    parser = Parser(description="CLoE's two stages, with none of the tools.", allow_abbrev=False)
    for entry in fields(Config):
        add_flag(parser, entry)
    parsed, unknown = parser.parse_known_args([word for word in argv if word != "--plain"])
    if unknown:
        raise data.InputError(
            f"{unknown[0]} is unknown here. Unless it is a typo, it {NEEDS_TOOLS}"
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise data.InputError(f"torchrun {NEEDS_TOOLS}")
    given = settle(parsed, argv)
    values = defaults(given) | given
    name = "quality" if parsed.stage == "quality" else f"mes-{values['backbone']}"
    values.setdefault("out", Path("runs/plain", name))
    return Config(**values)


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else list(argv)
    # The one place that looks up to the tools. Another project's harness/ has no such file.
    if "--plain" not in words and (Path(__file__).parent / "harness/cloe-tools.txt").exists():
        return importlib.import_module(f"{__package__ or ''}.harness.cli".lstrip(".")).main(words)
    try:
        args = read_flags(words)
        if args.out and (args.out / "model.pt").exists():
            raise data.InputError(f"{args.out / 'model.pt'} exists. Choose another --out.")
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            (train_quality if args.stage == "quality" else train_grader)(args)
    except INPUT_ERRORS as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        sys.exit("error: out of memory. Lower --batch-size or --image-size.")


if __name__ == "__main__":
    main()
