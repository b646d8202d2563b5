"""Train CLoE, and grade images with the result.

    python train.py --stage quality                        # section 3.1: clean or noisy?
    python train.py --stage mes --backbone convnext_tiny   # section 3.2: the grader

Read from the top: the flags (`Config`), the two stages, the curriculum loop (`epochs`), an epoch
and a step. With cloe.py, data.py, metrics.py and models.py, this file is the whole method.

A copy needs nothing else. A clone hands the command to the tools in harness/, unless it has
`--plain`. They add tables, videos and resuming, and train through this same loop.
"""

import argparse
import importlib
import math
import os
import random
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, get_args

import torch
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
    split_by: str = flag("patient", "what stays within one split", choices=["patient", "image"])
    allow_overlap: bool = flag(False, "accept test frames that are not new to the model")

    # The model
    backbone: str = flag("convnext_tiny", "the network; mobilenet_v2 for --stage quality")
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
    mix: str = flag(
        "resizemix", "the batch mix; none for --stage quality", choices=[*cloe.MIXES, "none"]
    )
    crop_scale: float = flag(0.08, "the smallest area of a random crop", low=0.001, high=1)
    loss: str = flag("ce", "cdw-ce penalises distant mistakes more", choices=["ce", "cdw-ce"])
    cdw_power: float = flag(2.0, "the exponent of the distance in cdw-ce", low=0.1, high=10)
    balance: bool = flag(False, "sample frames so that all grades are equally likely")

    # ConvNeXt's recipe. Each backbone has its own, in models.RECIPES.
    optimizer: str = flag("adamw", "(default: the recipe's)", choices=models.OPTIMIZER_RATES)
    lr: float = flag(2.5e-4, "the learning rate (default: the recipe's)", low=1e-12)
    schedule: str = flag("cosine", "(default: the recipe's)", choices=["cosine", "step"])
    batch_size: int = flag(32, "(default: the recipe's)", low=2)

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
# These end a command with one line. Any other is a fault in the code, and keeps its traceback.
INPUT_ERRORS = (data.InputError, models.InputError, OSError, FloatingPointError)

Criterion = Callable[[Tensor, Tensor], Tensor]  # from logits (B, K) and targets (B, K) to a loss
Line = dict[str, Any]  # one epoch in the log


# The two stages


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
        for frame in data.copies_of_test(frames, store.digests):
            frame.split = None
    plan, state = make_plan(frames, classes, args), State(model, args)

    for line in epochs(model, store, plan, state, args):
        print_epoch(state.log, plan.curriculum, args.monitor)
        if line["epoch"] == 1:
            path = free_path(args)  # `main` has checked it, but another run may have been quicker
        if line is best_epoch(state.log, args.select):  # save at once, in case of a crash
            contents = model_file(state.selected, line, classes, preprocess, args)
            models.save_checkpoint(path, contents)
    print(f"\nSaved {describe(best_epoch(state.log, args.select), classes)}, as {path}")

    model.load_state_dict(state.selected)
    test = data.positions(frames, "test")
    probs = evaluate(model, store, test, args.device)
    print_test(plan.labels[test], probs, classes, args.decide)
    if args.stage == "quality":
        print(f"Next, train the grader with: --stage mes --quality {shlex.quote(str(path))}")


# The curriculum loop


class Plan(NamedTuple):
    """What the loop knows about the N frames. `make_plan` builds it."""

    classes: list[data.Label]  # K of them
    labels: Tensor  # (N,) class indices
    scores: Tensor  # (N,) quality scores
    targets: Tensor  # (N, K)
    train: Tensor  # the positions of the training frames
    val: Tensor
    curriculum: cloe.Curriculum  # its indices count within `train`


class State:
    """What the loop carries from one epoch to the next, besides the model and the curriculum."""

    def __init__(self, model: nn.Module, args: Config) -> None:
        self.optimizer = models.make_optimizer(model, args.optimizer, args.lr)
        self.scaler = GradScaler(args.device.type, enabled=args.precision == "fp16")
        self.log: list[Line] = []
        self.phase_best: dict[str, Tensor] = {}  # the best weights of the latest phase
        self.selected: dict[str, Tensor] = {}  # the weights to keep


def epochs(
    model: nn.Module, store: data.Store, plan: Plan, state: State, args: Config
) -> Iterator[Line]:
    """Train through the phases, and yield each epoch's line of the log."""
    curriculum = plan.curriculum
    while not curriculum.done:
        start, epoch = time.perf_counter(), len(state.log) + 1
        # The learning rate's schedule starts again in each phase.
        lr = models.learning_rate(args.lr, args.schedule, curriculum.epoch, args.epochs)
        state.optimizer.param_groups[0]["lr"] = lr

        # Train on this phase's frames. An epoch's order and its crops each have their own seed.
        seed(args.seed, epoch)
        order = epoch_order(plan, args)
        seed(args.seed, epoch, 0)  # any other seed would do
        loss = train_epoch(model, state.optimizer, state.scaler, store, order, plan.targets, args)

        # Validate on the whole split, clean and noisy alike.
        probs = evaluate(model, store, plan.val, args.device)
        if not (math.isfinite(loss) and probs.isfinite().all()):
            raise FloatingPointError(
                f"the loss or the output stopped being finite in epoch {epoch}. Check any loss of "
                f"your own, or try a lower --lr than {args.lr:g}, a larger --batch-size or "
                "--precision fp32."
            )
        accuracy, qwk, score = validate(plan.labels[plan.val], probs, plan.classes, args)
        line: Line = {"epoch": epoch, "phase": curriculum.phase, "frames": len(order), "loss": loss}
        line |= {"lr": lr, "val_accuracy": accuracy, "val_qwk": qwk}
        line["seconds"] = time.perf_counter() - start
        line |= {"ranked_by": "qwk" if score < 0 else "accuracy", "score": score}  # see validate
        state.log.append(line)

        # Keep the best epoch of any phase, or as in the paper of the last (--select).
        phase_ended = curriculum.step(score)
        if curriculum.improved:
            state.phase_best = models.snapshot(model)
        if line is best_epoch(state.log, args.select):
            state.selected = state.phase_best

        # When a phase stops improving, the next starts from its best weights and a new optimizer.
        if phase_ended:
            model.load_state_dict(state.phase_best)
            state.optimizer = models.make_optimizer(model, args.optimizer, args.lr)
        yield line


def epoch_order(plan: Plan, args: Config) -> Tensor:
    """The current phase's frames, in the order in which one epoch trains on them."""
    frames = plan.train[plan.curriculum.indices]
    draw = cloe.draw_balanced(plan.labels[frames]) if args.balance else torch.randperm(len(frames))
    order = frames[draw]
    if cloe.PROTOCOLS[args.protocol].ordered:
        order = order[plan.scores[order].argsort(descending=True, stable=True)]
    return order


# An epoch, and a step


def train_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    store: data.Store,
    order: Tensor,
    targets: Tensor,
    args: Config,
) -> float:
    """Train on the frames in `order`, and return the mean loss. `targets` is (all frames, K)."""
    criterion, mix = choose_loss(args), cloe.MIXES.get(args.mix)
    dtype = models.DTYPES[args.precision]
    model.train()
    total = torch.zeros((), device=args.device)  # read only at the end, to avoid GPU syncs
    batches = data.batches(order, args.batch_size, data.smallest_batch(args.image_size))
    for batch in data.progress(batches, len(batches), "training"):
        # Crop and flip at random.
        images = store.inputs(batch, args.device, args.crop_scale)  # (B, 3, H, W)
        soft = data.send(targets[batch], args.device)  # (B, K)
        # Section 3.3: mix each frame with another of the batch, and their targets likewise.
        if mix:
            images, soft = mix(images, soft)
        total += len(batch) * step(model, optimizer, scaler, criterion, images, soft, dtype)
    return total.item() / len(order)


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
def evaluate(model: nn.Module, store: data.Store, indices: Tensor, device: torch.device) -> Tensor:
    """Class probabilities (N, K), in fp32."""
    model.eval()
    batches = indices.split(EVAL_BATCH)
    shown = data.progress(batches, len(batches), "evaluating")
    return torch.cat([model(store.inputs(batch, device)).softmax(dim=1) for batch in shown]).cpu()


def validate(labels: Tensor, probs: Tensor, classes: list[Any], args: Config) -> tuple[float, ...]:
    """The accuracy, the QWK, and the score that ranks the epoch. A score from QWK is below 0."""
    steps = metrics.steps(classes)  # with the grades 0, 1 and 3, QWK must count 1 to 3 as two steps
    truth, predicted = steps[labels.numpy()], steps[metrics.decide(probs, args.decide)]
    results = metrics.overall(metrics.confusion_matrix(truth, predicted, steps[-1] + 1))
    accuracy, qwk = float(results["accuracy"]), float(results["qwk"])
    if args.monitor == "qwk":
        return accuracy, qwk, metrics.qwk_score(qwk)
    return accuracy, qwk, metrics.validation_score(truth, predicted, steps[-1] + 1)


def best_epoch(log: list[Line], select: str) -> Line:
    """The log's line for the weights that a --select rule keeps. The earliest wins a tie."""
    lines = [line for line in log if select == "best" or line["phase"] == log[-1]["phase"]]
    return max(lines, key=lambda line: line["score"])


def seed(*parts: Any) -> None:
    """Seed torch from several values, such as the run's seed and an epoch."""
    torch.manual_seed(random.Random(repr(parts)).getrandbits(32))


# What the stages start from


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


def score_quality(frames: list[data.Frame], path: Path, device: torch.device) -> None:
    """Give each frame its probability of being clean."""
    if not path.exists():
        raise data.InputError(
            f"there is no {path}. Run --stage quality, or use --protocol std-a with no --quality."
        )
    if path.suffix == ".csv":  # your own scores
        return data.read_scores(path, frames)
    if path.suffix != ".pt" or models.read_file(path).get("stage") != "quality":
        raise data.InputError(f"{path} is not the model.pt of a --stage quality run. Pass that.")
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
            weights = models.imagenet_weights(args.backbone)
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


# Printing, saving, and using a saved model


def print_epoch(log: list[Line], curriculum: cloe.Curriculum, monitor: str) -> None:
    line = log[-1]
    if len(log) == 1:
        print("\nepoch  phase  frames     loss        lr  val acc  val QWK  seconds")
    print(
        "{epoch:5}  {phase:5}  {frames:6}  {loss:7.4f}  {lr:8.2e}  {val_accuracy:7.3f}  "
        "{val_qwk:7.3f}  {seconds:7.1f}".format(**line)
    )
    if line["ranked_by"] != monitor and all(past["ranked_by"] == monitor for past in log[:-1]):
        print("       QWK ranks each epoch whose accuracy is not clearly above the baseline's")
    if curriculum.epoch == 0:
        then = "" if curriculum.done else f"; next: {curriculum.phase}, from the best weights"
        print(f"       phase {line['phase']} ends: {curriculum.reason}{then}")


def describe(line: Line, classes: list[Any]) -> str:
    kappa = "QWK" if len(classes) > 2 else "kappa"
    metric = kappa if line["ranked_by"] == "qwk" else "accuracy"
    return f"epoch {line['epoch']} (phase {line['phase']}), chosen by validation {metric}"


def print_test(labels: Tensor, probs: Tensor, classes: list[data.Label], rule: str) -> None:
    confusion = metrics.confusion_matrix(labels, metrics.decide(probs, rule), len(classes))
    results = {**metrics.overall(confusion, classes), "top2": metrics.top_k_accuracy(labels, probs)}
    print(f"Test metrics on {len(labels)} frames")
    for name, value in results.items():
        if len(classes) > 2 or name not in ("qwk", "top2"):
            print(f"  {name:12} {value:.3f}")
    print(f"The commonest class alone has accuracy {labels.bincount().max() / len(labels):.3f}")
    print(f"Confusion matrix of {classes} (rows: truth, columns: prediction)\n{confusion}")


def free_path(args: Config) -> Path:
    """Where to save the model. An earlier one is never replaced."""
    name = "quality" if args.stage == "quality" else f"mes-{args.backbone}"
    path = (args.out or Path("runs/plain", name)) / "model.pt"
    if path.exists():
        raise data.InputError(f"{path} exists. Choose another --out.")
    return path


def model_file(
    weights: dict[str, Tensor], line: Line, classes: list[Any], view: data.Preprocess, args: Config
) -> dict[str, Any]:
    """The contents of model.pt: the weights, and all that `grade` needs to apply them."""
    about = {name: getattr(args, name) for name in ("stage", "backbone", "tau", "decide")}
    about |= {"classes": classes, "image_size": view.size, "mean": view.mean, "std": view.std}
    about |= {"phase": line["phase"], "epoch": line["epoch"], "demo": False}
    return about | {"state_dict": weights}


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


def given_flags(parsed: argparse.Namespace, argv: Sequence[str]) -> dict[str, Any]:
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
    given = given_flags(parsed, argv)
    return Config(**defaults(given) | given)


@contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake ends the command with one line, and no traceback."""
    try:
        yield
    except INPUT_ERRORS as error:
        sys.exit(f"error: {error}")


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else list(argv)
    # A clone hands the command to the tools. A copy has no harness/cloe-tools.txt, and goes on.
    if "--plain" not in words and (Path(__file__).parent / "harness/cloe-tools.txt").exists():
        return importlib.import_module(f"{__package__ or ''}.harness.cli".lstrip(".")).main(words)
    with plain_errors(), warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
        args = read_flags(words)
        free_path(args)
        (train_quality if args.stage == "quality" else train_grader)(args)


if __name__ == "__main__":
    main()
