"""Time CLoE beside the loops that people write themselves.

train    epochs of the conventional loop, timm's, ours, and the ceiling: our step with no loading
predict  the conventional loop, Grader with and without allocator tuning, and onnxruntime
scale    start-up and memory of train.py on --frames frames: first run, second run, predict
"""

import argparse
import importlib.util
import io
import multiprocessing
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

if TYPE_CHECKING or not __package__:
    import demo
    from harness import cli, data, devices, models, terminal, train
    from harness.flags import parse_args
    from harness.grading import export, grader
    from harness.networks import backbones, cuda_graph
    from harness.reading import decoding, folders, tables
    from harness.runs import records
    from harness.settings import Settings
    from harness.stages import inputs, stores
else:
    from . import demo
    from .harness import cli, data, devices, models, terminal, train
    from .harness.flags import parse_args
    from .harness.grading import export, grader
    from .harness.networks import backbones, cuda_graph
    from .harness.reading import decoding, folders, tables
    from .harness.runs import records
    from .harness.settings import Settings
    from .harness.stages import inputs, stores

Epoch = Callable[[], Any]
GRADES = 4
MEAN, STD = models.IMAGENET_MEAN, models.IMAGENET_STD
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


# The contenders. Each sets itself up, and returns a function that does one epoch.


def _autocast(args: Settings) -> torch.autocast:
    """The peers get the same precision as ours."""
    half = args.precision != "fp32"
    return torch.autocast(args.device.type, models.DTYPES[args.precision], enabled=half)


def plain_epoch(model: nn.Module, args: Settings, tuned: bool) -> Callable[[Iterable[Any]], None]:
    """The textbook loop. `tuned` adds timm's channels-last."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    if tuned:
        models.place(model, args.device)
        torch.backends.cudnn.benchmark = True
    scaler = torch.amp.GradScaler(args.device.type, enabled=args.precision == "fp16")
    if args.optimizer == "sgd":
        optimizer: Any = torch.optim.SGD(model.parameters(), args.lr, 0.9, weight_decay=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.05)

    def epoch(batches: Iterable[Any]) -> None:
        for images, labels in batches:
            images = images.to(args.device, memory_format=layout)
            with _autocast(args):
                loss = F.cross_entropy(model(images), labels.to(args.device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            loss.item()

    return epoch


def pil_loader(view: list[Any], args: Settings) -> Iterable[Any]:
    steps = transforms.Compose([*view, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return DataLoader(
        ImageFolder(args.data, steps),
        args.batch_size,
        shuffle=True,
        num_workers=min(CORES, 8),
        persistent_workers=True,
        pin_memory=args.device.type == "cuda",
    )


def conventional(model: nn.Module, args: Settings) -> Epoch:
    view = [transforms.RandomResizedCrop(args.image_size), transforms.RandomHorizontalFlip()]
    return partial(plain_epoch(model, args, tuned=False), pil_loader(view, args))


def timm_loader(model: nn.Module, args: Settings, workers: int) -> Epoch:
    from timm.data import create_dataset, create_loader

    batches = create_loader(
        create_dataset("", str(args.data)),
        input_size=args.image_size,
        batch_size=args.batch_size,
        is_training=True,
        color_jitter=0,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=args.device.type == "cuda",
        device=args.device,
    )
    return partial(plain_epoch(model, args, tuned=True), batches)


def our_parts(model: nn.Module, args: Settings) -> tuple[Any, Any, Any]:
    devices.tune_process(not args.no_malloc_tuning)
    models.place(model, args.device)
    optimizer = models.make_optimizer(model, args.optimizer, args.lr)
    scaler = torch.amp.GradScaler(args.device.type, enabled=args.precision == "fp16")
    return cuda_graph.accelerate(model, args), optimizer, scaler


def ours(model: nn.Module, args: Settings) -> Epoch:
    parts = our_parts(model, args)
    with redirect_stdout(io.StringIO()):  # it would announce the dummy patients
        frames = folders.find_frames(tables.Reading(args))
    listing = inputs.Listing(frames, list(range(GRADES)), {}, tables.Reading(args))
    store = stores.open_store(listing, model, None, replace(args, mean=MEAN, std=STD))
    store.select(frames)
    targets = F.one_hot(data.class_indices(frames, list(range(GRADES))), GRADES).float()
    shuffle = partial(torch.randperm, len(frames))
    return lambda: train.train_epoch(*parts, store, shuffle(), targets, args)


def ceiling(model: nn.Module, args: Settings) -> Epoch:
    parts = our_parts(model, args)
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size)
    images = images.to(args.device, memory_format=torch.channels_last)
    targets = torch.rand(args.batch_size, GRADES).softmax(dim=1).to(args.device)
    steps = range(args.frames // args.batch_size)
    criterion, dtype = train.choose_loss(args), models.DTYPES[args.precision]
    return lambda: [train.step(*parts, criterion, images, targets, dtype) for _ in steps][-1].item()


def conventional_predict(model: nn.Module, args: Settings) -> Epoch:
    size = args.image_size
    view = [transforms.Resize(data.stored_side(size)), transforms.CenterCrop(size)]
    batches = pil_loader(view, args)
    model.eval().requires_grad_(False)

    def epoch() -> list[torch.Tensor]:
        with _autocast(args):
            return [model(images.to(args.device)).softmax(dim=1).cpu() for images, _ in batches]

    return epoch


def as_checkpoint(model: nn.Module, args: Settings, classes: list[Any]) -> Path:
    """Random weights cost as much to run as trained ones."""
    about = vars(args) | {"classes": classes, "mean": MEAN, "std": STD}
    entries = {key: about[key] for key in records.ABOUT}
    path = args.data.with_name("model.pt")
    models.save_checkpoint(path, {**entries, "state_dict": model.state_dict()})
    return path


def grader_for(model: nn.Module, args: Settings) -> grader.Grader:
    devices.tune_process(not args.no_malloc_tuning)
    checkpoint = as_checkpoint(model, args, list(range(GRADES)))
    return grader.Grader(checkpoint, None, args.device, precision=args.precision)


def our_predict(model: nn.Module, args: Settings) -> Epoch:
    return partial(grader_for(model, args), sorted(args.data.glob("*/*")))


def _untuned(set_up: Callable[..., Epoch], model: nn.Module, args: Settings) -> Epoch:
    """As in a user's own program, which never gets the allocator setting of our commands."""
    return set_up(model, replace(args, no_malloc_tuning=True))


def onnx_predict(model: nn.Module, args: Settings) -> Epoch:
    """One frame at a time, since their sizes differ. JPEGs are decoded as Grader decodes them."""
    import onnxruntime

    session = onnxruntime.InferenceSession(export.to_onnx(grader_for(model, args)))

    def grade(path: Path) -> Any:
        image = decoding.read_image(str(path), data.stored_side(args.image_size))
        return session.run(None, {"frames": np.asarray(image)[None]})

    return lambda: [grade(path) for path in args.data.glob("*/*")]


# The race


def contend(set_up: Callable[..., Epoch], args: Settings, pipe: Any) -> None:
    """In a process of its own: report the start-up time, then time an epoch on each request."""
    start = time.perf_counter()
    devices.set_up(args)
    model = backbones.build(args.backbone, GRADES, args.image_size).to(args.device)
    epoch = set_up(model, args)
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        start = time.perf_counter()
        epoch()
        pipe.send(time.perf_counter() - start)
    pipe.send(_peak_memory())


def _peak_memory() -> str:
    """Of this process, in GB."""
    if sys.platform == "win32":
        return "n/a"
    import resource

    unit = 1e9 if sys.platform == "darwin" else 1e6
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit:.1f}"


def race(contenders: dict[str, Callable[..., Epoch]], args: Settings, rounds: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipes, start_up, processes = {}, {}, []
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    try:
        for name, set_up in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=contend, args=(set_up, args, theirs)))
            processes[-1].start()
            theirs.close()
            start_up[name] = pipes[name].recv()
        # Taking turns spreads a busy machine's slow minutes over all. The first round warms up.
        turns = list(contenders) * (rounds + 1)
        for name in data.progress(turns, len(turns), "epochs"):
            pipes[name].send(True)
            rates[name].append(args.frames / pipes[name].recv())

        print("| loop | frames/s, median | range | x conventional | start-up, s | peak GB |")
        print("|---|---|---|---|---|---|")
        for name, (_, *timed) in rates.items():
            pipes[name].send(False)
            median = statistics.median(timed)
            ratio = median / statistics.median(rates["conventional"][1:])
            print(
                f"| {name} | {median:.1f} | {min(timed):.1f} to {max(timed):.1f} | {ratio:.2f} "
                f"| {start_up[name]:.1f} | {pipes[name].recv()} |"
            )
        for process in processes:
            process.join()
    except (EOFError, ConnectionError):
        raise OSError(f"the {name} loop stopped. See above, or lower --batch-size.") from None
    finally:
        for process in processes:
            process.terminate()


def contenders_for(task: str, args: Settings) -> dict[str, Callable[..., Epoch]]:
    found: dict[str, Callable[..., Epoch]] = {"conventional": conventional}
    if task == "predict":
        found["conventional"] = conventional_predict
        found["Grader, imported"] = partial(_untuned, our_predict)
        found["Grader, as in the commands"] = our_predict
        if importlib.util.find_spec("onnxruntime") and args.device.type == "cpu":
            found["onnxruntime, fp32"] = partial(_untuned, onnx_predict)
        return found
    if importlib.util.find_spec("timm"):
        for n in sorted({0 if CORES <= 4 else CORES // 2, CORES}):
            found[f"timm, {n} workers"] = partial(timm_loader, workers=n)
    else:
        print("timm's loader is left out. It needs the hub extra: pip install '.[hub]'\n")
    return found | {"ours": ours, "ceiling": ceiling}


class _TrainingBegan(Exception):
    """Ends a run whose start-up has been timed."""


def until_training(flags: list[str]) -> str:
    """Run train.py up to its first epoch. Gives the time, and the memory that no file backs."""
    memory = []

    def measure(*_: Any) -> None:
        status = Path("/proc/self/status")
        words = status.read_text().split() if status.exists() else []
        memory.append(f"{int(words[words.index('RssAnon:') + 1]) / 1e3:.0f}" if words else "n/a")

    def stop(*_: Any) -> None:
        measure()
        raise _TrainingBegan

    start, quiet = time.perf_counter(), io.StringIO()
    devices.tune_process("--no-malloc-tuning" not in flags)
    with patch.object(train, "train_epoch", stop), redirect_stdout(quiet), redirect_stderr(quiet):
        with suppress(_TrainingBegan):
            cli.run_stage(parse_args(flags))
        measure()
    return f"{time.perf_counter() - start:.1f} | {memory[0]}"


def scale(flags: list[str], args: Settings, scratch: Path) -> None:
    judge = replace(args, stage="quality", backbone="mobilenet_v2")
    checkpoint = as_checkpoint(models.build(judge.backbone, 2), judge, data.QUALITY_CLASSES)
    training = [*flags, "--split-by", "image", "--quality", str(checkpoint), "--weights", "none"]
    scoring = ["--stage", "predict", "--checkpoint", str(checkpoint), "--data", str(args.data)]
    if args.no_malloc_tuning:
        scoring.append("--no-malloc-tuning")
    if "precision" in args.given:
        scoring += ["--precision", args.precision]
    commands = {
        "first start-up": training,
        "second start-up": training,
        "predict with mobilenet_v2": scoring,
    }
    print("| command | seconds | MB outside the page cache |\n|---|---|---|")
    for name, command in commands.items():
        command = [*command, "--device", str(args.device), "--out", str(scratch / name)]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"| {name} | {pool.apply(until_training, (command,))} |")


def link_frames(source: Path | None, count: int, scratch: Path) -> Path:
    """`count` links to the frames, repeated as needed, with dummy grades and patients."""
    if source is None:
        source, rng = scratch / "synthetic", np.random.default_rng(0)
        for i in range(32):
            demo.save(demo.draw_frame(rng, i % GRADES, side=576), source / f"{i}.jpg")
    found = folders.find_frames(tables.Reading(Settings(stage="predict", data=source)))
    paths = [Path(frame.path) for frame in found]
    for i in range(count):
        path = paths[i % len(paths)]
        link = scratch / "frames" / str(i % GRADES) / f"patient_{i // 20}_{i}{path.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        # Windows lets only administrators make links.
        (shutil.copyfile if sys.platform == "win32" else os.symlink)(path, link)
    return scratch / "frames"


def main() -> None:
    parser = train.Parser(
        description=__doc__,
        epilog="Other flags, such as --backbone, --image-size and --device, are train.py's.\n"
        "The defaults here are mobilenet_v2 at 224 px, with batches of 32.",
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    add, count = parser.add_argument, train.number(int, 1)
    add("--task", choices=["train", "predict", "scale"], default="train", help="(default: train)")
    add("--data", type=Path, help="any folder of images (default: synthetic frames)")
    add("--frames", type=count, default=256, help="frames in an epoch (default: 256)")
    add("--rounds", type=count, default=3, help="timed epochs of each loop (default: 3)")
    bench, others = parser.parse_known_args()

    with (
        terminal.plain_errors("Lower --batch-size or --image-size."),
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ["CLOE_CACHE"] = scratch  # so that start-up includes decoding
        frames = link_frames(bench.data, bench.frames, Path(scratch))
        flags = ["--stage", "mes", "--backbone", "mobilenet_v2", "--batch-size", "32", *others]
        flags += ["--data", str(frames), "--allow-overlap"]  # the frames repeat
        args = replace(parse_args(flags), frames=bench.frames)
        backbones.build(args.backbone, GRADES, args.image_size)  # a wrong name stops us here
        if bench.task == "train" and bench.frames % args.batch_size:
            parser.error(f"--frames must be a multiple of the batch size, {args.batch_size}")
        if bench.task == "scale" and bench.frames < 200:
            parser.error("--task scale needs --frames 200 or more, to make three splits")
        if args.optimizer == "lars":
            parser.error("the conventional loop has no LARS: pass --optimizer adamw or sgd")
        print(
            f"{args.backbone}, {args.image_size} px, batch {args.batch_size}, {bench.frames} "
            f"frames of {bench.data or 'synthetic data'}; {args.device}, {CORES} "
            f"{platform.machine()} cores, torch {torch.__version__}"
        )
        if bench.task == "scale":
            return scale(flags, args, Path(scratch))
        contenders = contenders_for(bench.task, args)
        for precision in dict.fromkeys(["fp32", args.precision]):
            print(f"\nIn {precision}:\n")
            race(contenders, replace(args, precision=precision), bench.rounds)


if __name__ == "__main__":
    main()
