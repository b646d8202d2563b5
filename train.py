"""Train CLoE, and grade images with the result.

    python train.py --stage quality                        # section 3.1: clean or noisy?
    python train.py --stage mes --backbone convnext_tiny   # section 3.2: the grader

Read from the top: the two stages, `grade`, the curriculum loop (`epochs`), an epoch, a step and the
flags. With cloe.py, data.py, metrics.py and models.py, this file is the whole method.

A copy needs nothing else. In the full repository, `main` hands a command without `--plain` to
harness/, which adds tables, videos and resuming. On a CPU, both give the same weights.
"""

import argparse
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
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypedDict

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

Flags = Any  # an argparse.Namespace with the `classes`, or the harness's Settings
Criterion = Callable[[Tensor, Tensor], Tensor]  # from logits (B, K) and targets (B, K) to a loss

EVAL_BATCH = 32  # fixed, so that scoring a model again repeats its arithmetic exactly
OUT_OF_MEMORY = "out of memory|CPUAllocator"  # how torch words it on a GPU, and on a CPU


# The two stages, and using the model that they save


def train_quality(args: Flags) -> None:
    """Section 3.1: learn to tell clean frames from noisy ones, in one phase and with no mix."""
    args.classes = data.QUALITY_CLASSES
    train_model(split_frames(args.data, args.classes), args)


def train_grader(args: Flags) -> None:
    """Section 3.2: learn the grades, in the phases that the quality model's scores define."""
    frames = split_frames(args.data, None)
    args.classes = sorted({frame.label for frame in frames if frame.label is not None})
    if args.quality or cloe.PROTOCOLS[args.protocol].needs_scores:
        score_quality(frames, args.quality or Path("runs/plain/quality/model.pt"), args.device)
    train_model(frames, args)


def train_model(frames: list[data.Frame], args: Flags) -> None:
    """What both stages do: decode, train, save the selected weights, and test them."""
    model = start_model(args)
    store = data.Pixels([frame.path for frame in frames], args.image_size)
    preprocess = data.Preprocess(args.image_size, *models.normalisation(model))
    scores, curriculum = plan(frames, args)
    args.out.mkdir(parents=True, exist_ok=True)

    print(EPOCH_HEADER)
    first = State(log=[], model=model.state_dict())
    for state in epochs(model, store, preprocess, frames, scores, curriculum, first, args):
        print_epoch(state["log"][-1], curriculum, args.monitor)
    write_model(state, preprocess, args)

    model.load_state_dict(state["selected"])
    test = data.positions(frames, "test")
    probs = evaluate(model, store, preprocess, test, args)
    print_test(data.class_indices(frames, args.classes)[test], probs, args)


def split_frames(folder: Path, classes: list[data.Label] | None) -> list[data.Frame]:
    if not folder.exists():
        raise ValueError(f"there is no {folder}. Unpack the dataset there, or pass --data FOLDER.")
    frames = data.list_frames(folder, classes)
    data.draw_splits(frames)
    data.require_splits(frames)
    trained = {frame.patient for frame in frames if frame.split == "train"} - {None}
    if seen := {frame.patient for frame in frames if frame.split == "test"} & trained:
        warnings.warn(f"{len(seen)} test patient(s) are in training too, so metrics are optimistic")
    sizes = ", ".join(f"{len(data.positions(frames, split))} {split}" for split in data.SPLITS)
    print(f"Frames: {sizes}. Known patients: {len({f.patient for f in frames} - {None})}.")
    return frames


def score_quality(frames: list[data.Frame], path: Path, device: torch.device) -> None:
    """Give each frame its probability of being clean."""
    if not path.exists():
        raise ValueError(f"there is no {path}. Run --stage quality, or use --protocol std-a.")
    if models.read_file(path).get("stage") != "quality":
        raise ValueError(f"{path} is not a quality model. Run --stage quality, or pass --quality.")
    print(f"Scoring the frames with the quality model {path}")
    probs = grade(path, [frame.path for frame in frames], device)
    for frame, score in zip(frames, probs[:, 1].tolist(), strict=True):
        frame.quality = score


def start_model(args: Flags) -> nn.Module:
    """The backbone with its first weights, under a new head."""
    seed(args.seed)
    model = models.build(args.backbone, len(args.classes), args.image_size)
    if args.weights != "none":
        if args.weights == "imagenet":
            _, weights = models.imagenet_weights(args.backbone)
        else:
            weights = models.read_file(args.weights)
        if "state_dict" in weights:
            raise needs_tools(f"--weights {args.weights} is not a plain state dict. A checkpoint")
        models.fill_body(model, weights, args.weights)
        models.freeze_early_blocks(model, args.train_blocks)
    models.place(model, args.device)
    if (name := models.recipe_name(args.backbone)) != args.backbone:
        print(f"{args.backbone} is not in models.RECIPES, so it gets the recipe of {name}.")
    return model


def write_model(state: "State", preprocess: data.Preprocess, args: Flags) -> None:
    best = best_epoch(state["log"], args.select)
    about = {name: getattr(args, name, None) for name in (*models.ABOUT, "decide")}
    about |= {"mean": preprocess.mean, "std": preprocess.std, "demo": False}
    about |= {"phase": best["phase"], "epoch": best["epoch"]}
    for number in itertools.count(1):  # another run may have taken model.pt in the meantime
        path = args.out / ("model.pt" if number == 1 else f"model-{number}.pt")
        with suppress(FileExistsError), open(path, "xb") as file:
            models.save_checkpoint(file, {**about, "state_dict": state["selected"]})
            break
    print(f"\nSaved epoch {best['epoch']}, from phase {best['phase']!r}, as {path}")


def print_test(labels: Tensor, probs: Tensor, args: Flags) -> None:
    predicted = metrics.decide(probs, args.decide)
    confusion = metrics.confusion_matrix(labels, predicted, len(args.classes))
    results = {**metrics.overall(confusion), "top2": metrics.top_k_accuracy(labels, probs, 2)}
    print(f"Test metrics on {len(labels)} frames")
    for name, value in results.items():
        if len(args.classes) > 2 or name not in ("qwk", "top2"):
            print(f"  {name:12} {value:.3f}")
    print(f"The commonest class alone has accuracy {labels.bincount().max() / len(labels):.3f}")
    print(f"Confusion matrix of {args.classes} (rows: truth, columns: prediction)\n{confusion}")


@torch.no_grad()
def grade(checkpoint: str | Path, paths: Iterable[str | Path], device: Any = None) -> Tensor:
    """Class probabilities (N, K) for image files, in the order of the checkpoint's `classes`."""
    saved = models.read_file(checkpoint)
    if "classes" not in saved or not 1 <= saved.get("version", 0) <= models.FORMAT_VERSION:
        raise ValueError(f"{checkpoint} is not a model.pt that this version of CLoE can read.")
    if saved.get("trim") or saved["backbone"].startswith("timm:"):
        cause = "--trim" if saved.get("trim") else f"--backbone {saved['backbone']}"
        raise needs_tools(f"{checkpoint} was trained with {cause}, so it")
    size, device = saved["image_size"], models.find_device(device)
    model = models.build(saved["backbone"], len(saved["classes"]), size).eval()
    model.load_state_dict(saved["state_dict"])
    models.place(model, device)
    preprocess = data.Preprocess(size, saved["mean"], saved["std"])

    files = [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]
    probs = torch.empty(len(files), len(saved["classes"]))
    for start in data.progress(starts := range(0, len(files), EVAL_BATCH), len(starts), "grading"):
        store = data.Pixels(files[start : start + EVAL_BATCH], size)  # one batch in memory
        logits = model(preprocess(*store.take(torch.arange(len(store.pixels)), device)))
        probs[start : start + EVAL_BATCH] = (logits / saved.get("temperature", 1)).softmax(dim=1)
    return probs


# The curriculum loop


def epochs(
    model: nn.Module,
    store: "Store",
    preprocess: Callable[..., Tensor],
    frames: list[data.Frame],
    scores: Tensor,
    curriculum: cloe.Curriculum,
    state: "State",
    args: Flags,
    wrapped: nn.Module | None = None,
) -> Iterator["State"]:
    """Train through the phases from `state`, and yield it, brought up to date, after each epoch.

    `wrapped` is the model as a step should call it, if that is compiled or distributed.
    """
    labels = data.class_indices(frames, args.classes)
    train, val = data.positions(frames, "train"), data.positions(frames, "val")
    targets = F.one_hot(labels, len(args.classes)).float()
    if cloe.PROTOCOLS[args.protocol].weighted:
        targets *= scores[:, None]
    informative = state.setdefault("informative", informative_accuracy(labels[val]))
    optimizer, scaler = restore(model, curriculum, state, args)
    called = model if wrapped is None else wrapped

    while not curriculum.done:
        start, epoch = time.perf_counter(), len(state["log"]) + 1
        # The learning rate's schedule starts again in each phase.
        lr = models.learning_rate(args.lr, args.schedule, curriculum.epoch, args.epochs)
        optimizer.param_groups[0]["lr"] = lr

        # Train on this phase's frames. Each epoch has its own seed, so a resumed run repeats it.
        seed(args.seed, epoch)
        order = epoch_order(train[curriculum.indices], labels, scores, args)
        seed(args.seed, epoch, ranks()[0])  # each rank has its own crops
        loss = train_epoch(called, optimizer, scaler, store, preprocess, order, targets, args)
        share_statistics(model)

        # Validate on the whole split, clean and noisy alike.
        probs = evaluate(model, store, preprocess, val, args)
        if not (math.isfinite(loss) and probs.isfinite().all()):
            raise divergence(epoch, args)
        accuracy, qwk = validate(labels[val], probs, args)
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

    def take(self, indices: Tensor, device: torch.device) -> tuple[Tensor, ...]:
        """The arguments of `preprocess` for the frames at these positions."""


def plan(frames: list[data.Frame], args: Flags) -> tuple[Tensor, cloe.Curriculum]:
    """Every frame's quality score (N,), and the curriculum that the protocol makes of them."""
    protocol = cloe.PROTOCOLS[args.protocol]
    labels, train = data.class_indices(frames, args.classes), data.positions(frames, "train")
    # Only std-a, which ignores the scores, can have training frames without one.
    scores = torch.tensor([frame.quality or 0.0 for frame in frames], dtype=torch.float64)
    if protocol.shuffled:
        seed(args.seed, "shuffle")
        scores[train] = cloe.shuffle_within_grades(scores[train], labels[train])
    curriculum = cloe.Curriculum(
        scores[train].tolist(), args.tau, args.patience, args.epochs, protocol.phases
    )
    for phase in curriculum.phases:
        present = labels[train[curriculum.subsets[phase]]]
        if grades := [args.classes[i] for i in labels[train].unique() if i not in present]:
            warnings.warn(f"the {phase} phase has no frames of class {data.examples(grades, 9)}")
    return scores, curriculum


def epoch_order(indices: Tensor, labels: Tensor, scores: Tensor, args: Flags) -> Tensor:
    """A phase's frames, in the order in which one epoch trains on them."""
    draw = cloe.draw_balanced(labels[indices]) if args.balance else torch.randperm(len(indices))
    order = indices[draw]
    if cloe.PROTOCOLS[args.protocol].ordered:
        order = order[scores[order].argsort(descending=True, stable=True)]
    return order


def validate(labels: Tensor, probs: Tensor, args: Flags) -> tuple[float, float]:
    """The accuracy and the QWK."""
    predicted = metrics.decide(probs, args.decide)
    scores = metrics.overall(metrics.confusion_matrix(labels, predicted, len(args.classes)))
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
    model: nn.Module, curriculum: cloe.Curriculum, state: State, args: Flags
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


def divergence(epoch: int, args: Flags) -> FloatingPointError:
    return FloatingPointError(
        f"the loss or the output stopped being finite in epoch {epoch}. Start again with a lower "
        f"--lr than {args.lr:g}, a larger --batch-size or, on a GPU, --precision fp32."
    )


EPOCH_HEADER = "\nepoch  phase  frames     loss        lr  val acc  val QWK  seconds"


def print_epoch(line: Line, curriculum: cloe.Curriculum, monitor: str) -> None:
    qwk = "n/a" if math.isnan(line["val_qwk"]) else f"{line['val_qwk']:.3f}"
    note = "" if line["ranked_by"] == monitor else "  ranked by QWK: accuracy is near the baseline"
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
    preprocess: Callable[..., Tensor],
    order: Tensor,
    targets: Tensor,
    args: Flags,
) -> float:
    """Train on the frames in `order`, and return the mean loss. `targets` is (all frames, K)."""
    criterion, mix, precision = choose_loss(args), cloe.MIXES.get(args.mix), dtype(args)
    model.train()
    total = torch.zeros((), device=args.device)  # read only at the end, to avoid GPU syncs
    batches = data.batches(order, args.batch_size, smallest_batch(args))
    for batch in data.progress(batches, len(batches), "training"):
        # Under torchrun each rank takes a part, weighted by its size. Alone, a process takes all.
        mine, weight = my_share(batch, args)
        # Crop and flip at random.
        images = preprocess(*store.take(mine, args.device), args.crop_scale)  # (B, 3, H, W)
        soft = data.send(weight * targets[mine], args.device)  # (B, K)
        # Mix each frame with another of the batch, and their targets likewise.
        if mix:
            images, soft = mix(images, soft)
        total += len(batch) * step(model, optimizer, scaler, criterion, images, soft, precision)
    return sum_over_ranks(total).item() / ranks()[1] / len(order)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    store: Store,
    preprocess: Callable[..., Tensor],
    indices: Tensor,
    args: Flags,
) -> Tensor:
    """Class probabilities (N, K), in fp32. Each batch is scored by exactly one rank."""
    rank, world = ranks()
    model.eval()
    probs = torch.zeros(len(indices), len(args.classes), device=args.device)
    starts = range(0, len(indices), EVAL_BATCH)[rank::world]
    for start in data.progress(starts, len(starts), "evaluating"):
        batch = slice(start, start + EVAL_BATCH)
        probs[batch] = model(preprocess(*store.take(indices[batch], args.device))).softmax(dim=1)
    return sum_over_ranks(probs).cpu()


def seed(*parts: Any) -> None:
    """Seed torch from several values, such as the run's seed and an epoch."""
    torch.manual_seed(random.Random(repr(parts)).getrandbits(32))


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


def choose_loss(args: Flags) -> Criterion:
    if args.loss == "cdw-ce":
        return partial(cloe.cdw_cross_entropy, power=args.cdw_power)
    return cloe.cross_entropy


def dtype(args: Flags) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(str(args.precision), torch.float32)


# The flags

DATASETS = {"quality": Path("datasets/hyperkvasir"), "mes": Path("datasets/limuc")}

DEFAULTS: dict[str, Any] = {
    "weights": "imagenet",
    "image_size": 224,
    "train_blocks": 2,
    "tau": 0.5,
    "epochs": 100,
    "patience": 5,
    "select": "best",
    "monitor": "accuracy",
    "decide": "argmax",
    "crop_scale": 0.08,
    "loss": "ce",
    "cdw_power": 2.0,
    "balance": False,
    "seed": 0,
    "coverage": 0.9,  # only the tools use it
}
STAGE_DEFAULTS = {
    "quality": {"backbone": "mobilenet_v2", "protocol": "std-a", "mix": "none"},
    "mes": {"backbone": "convnext_tiny", "protocol": "cl", "mix": "resizemix"},
}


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


def flag_group(
    parser: argparse.ArgumentParser, title: str, defaults: dict[str, Any] = DEFAULTS
) -> Callable[..., None]:
    """A function that adds a flag under `title`, and shows its default in the help."""
    section = parser.add_argument_group(title)

    def add(flag: str, text: str, **options: Any) -> None:
        default = defaults.get(flag[2:].replace("-", "_"))
        shown = "" if default is None or default is False else f" (default: {default})"
        section.add_argument(flag, help=text + shown, **options)

    return add


def add_method_flags(parser: argparse.ArgumentParser) -> None:
    count = number(int, 1)
    add = flag_group(parser, "method")
    add("--protocol", "which frames to train on (default: cl)", choices=list(cloe.PROTOCOLS))
    add("--tau", "a frame is clean if its quality score reaches this", type=number(float, 0, 1))
    add("--epochs", "the maximum number of epochs in each phase", type=count)
    add("--patience", "end a phase after this many epochs with no better validation", type=count)
    add("--select", "which phase's best epoch to keep", choices=["best", "last-phase"])
    add("--monitor", "the validation metric that ranks the epochs", choices=["accuracy", "qwk"])
    add("--decide", "the rule that turns probabilities into a grade", choices=metrics.DECISIONS)
    add("--mix", "(default: resizemix; none for quality)", choices=[*cloe.MIXES, "none"])
    add("--crop-scale", "the smallest area of a random crop", type=number(float, 0.001, 1))
    add("--loss", "cdw-ce penalises distant mistakes more than ce does", choices=["ce", "cdw-ce"])
    add("--cdw-power", "the exponent of the distance in cdw-ce", type=number(float, 0.1, 10))
    add("--balance", "sample frames so that all grades are equally likely", action="store_true")
    add("--optimizer", "(default: the backbone's recipe)", choices=list(models.OPTIMIZER_RATES))
    add("--lr", "learning rate (default: the recipe's)", type=number(float, 1e-12))
    add("--batch-size", "total over all GPUs (default: the recipe's)", type=number(int, 2))
    add("--seed", "the random seed, which does not affect the splits", type=number(int, 0))


def stage_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Defaults for the flags that were not given, from DEFAULTS, the stage and the recipe."""
    values = DEFAULTS | STAGE_DEFAULTS[given["stage"]] | {"data": DATASETS[given["stage"]]}
    recipe = models.recipe(given.get("backbone", values["backbone"]), given.get("optimizer"))
    return values | asdict(recipe)


def read_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(description="CLoE's two stages, with none of the tools.", allow_abbrev=False)
    add = flag_group(parser, "what to run")
    add("--stage", "quality, and then mes", required=True)
    add("--data", "class folders (default: datasets/hyperkvasir or datasets/limuc)", type=Path)
    add("--quality", "a quality model (default: runs/plain/quality/model.pt)", type=Path)
    add("--out", "the folder for model.pt (default: one in runs/plain)", type=Path)
    add("--backbone", "torchvision's or your own (default: convnext_tiny; quality: mobilenet_v2)")
    add("--weights", "imagenet, none, or a FILE that holds a state dict")
    add("--image-size", "in pixels", type=number(int, models.MIN_SIZE, models.MAX_SIZE))
    add("--train-blocks", "how many last blocks of a pretrained ViT train", type=number(int, 0))
    add("--device", "cpu, cuda, cuda:N or mps (default: the best present)")
    add("--precision", "(default: fp32; half on CUDA)", choices=["fp32", "bf16", "fp16"])
    add_method_flags(parser)
    parsed, others = parser.parse_known_args([word for word in argv if word != "--plain"])
    refuse_flags(parsed, others)

    given = {name: value for name, value in vars(parsed).items() if value is not None}
    if parsed.backbone == "vit":
        given["backbone"] = "vit_b_16"
    values = vars(parsed) | stage_defaults(given) | given
    name = "quality" if parsed.stage == "quality" else f"mes-{values['backbone']}"
    values["out"] = parsed.out or Path("runs/plain", name)
    values["device"] = models.find_device(parsed.device)
    values["precision"] = parsed.precision or best_precision(values["device"])
    return argparse.Namespace(**values)


def best_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


# ---- From here on: what only the tools need. The method ends above. ----
# Only the harness starts several processes, under torchrun. Alone, a process is rank 0 of 1.


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def smallest_batch(args: Flags) -> int:
    """The smallest batch allowed, since batch norm is unstable on very few values."""
    per_rank = 8 if args.image_size <= 32 else 2  # at 32 px, the last feature map is one pixel
    return min(per_rank * ranks()[1], args.batch_size)


def my_share(batch: Tensor, args: Flags) -> tuple[Tensor, float]:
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


def refuse_flags(given: argparse.Namespace, unknown: list[str]) -> None:
    """Stop at a flag that these five files cannot honour."""
    backbone, weights = given.backbone or "", given.weights or "imagenet"
    if unknown:
        raise needs_tools(f"{unknown[0]} is unknown here (see --help). Unless it is a typo, it")
    if given.stage not in DATASETS:
        raise needs_tools(f"--stage {given.stage} is neither quality nor mes. Any other stage")
    if given.stage == "quality" and (given.quality or given.protocol not in (None, "std-a")):
        raise ValueError("--protocol and --quality are for --stage mes. Leave them out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise needs_tools("torchrun")
    if given.data and given.data.is_file():
        raise needs_tools(f"--data {given.data} is not a folder. A table")
    if given.quality and (given.quality.is_dir() or data.suffix(given.quality) in (".csv", ".tsv")):
        raise needs_tools(f"--quality {given.quality} is not a model.pt. A table or a folder")
    if backbone.startswith("timm:"):
        raise needs_tools(f"unless you add it to models.OWN_BACKBONES, {backbone}")
    on_hub = weights.startswith("hf:") or weights.endswith(".safetensors")
    if on_hub or (backbone, weights) == ("seresnet50", "imagenet"):
        raise needs_tools(f"--weights {weights} is in the Hugging Face hub's format, and so")
    is_vit = re.fullmatch(r"vit(_[blh]_\d+)?", backbone)
    if is_vit and weights != "none" and given.image_size not in (None, 224):
        raise needs_tools("using a pretrained ViT at an --image-size other than 224")


def needs_tools(what: str) -> ValueError:
    return ValueError(f"{what} needs the whole project (a clone, or installed), and no --plain.")


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else list(argv)
    if "--plain" not in words and (training := models.tool("training")):
        return training.main(words)  # the hand-over, in the whole project
    try:
        args = read_flags(words)
        if (args.out / "model.pt").exists():
            raise ValueError(f"{args.out / 'model.pt'} exists. Move it, or choose another --out.")
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            (train_quality if args.stage == "quality" else train_grader)(args)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        sys.exit("error: out of memory. Lower --batch-size or --image-size.")


if not TYPE_CHECKING:

    def __getattr__(name):
        return models.forward_name(globals(), name)


if __name__ == "__main__":
    main()
