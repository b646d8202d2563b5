"""What a run prints."""

import io
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from . import devices, train
from .settings import Settings

DEMO_NOTE = (
    "DEMO on synthetic frames: the figures mean nothing clinically. For real ones, pass --data: "
    "folders named clean and noisy for the quality stage, and by grade for mes. Or unpack "
    "HyperKvasir (osf.io/mh9sj) into datasets/hyperkvasir, and LIMUC (zenodo.org/record/5827695) "
    "into datasets/limuc.\n"
)


NAMES = {  # of the figures, in the order in which they are shown
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "qwk": "QWK",
    "top2": "top-2 accuracy",
    "mae": "mean absolute error",
    "precision": "macro precision",
    "recall": "macro recall",
    "specificity": "macro specificity",
    "brier": "Brier score",
    "ece": "calibration error",
    "coverage": "grade intervals: coverage",
    "width": "grade intervals: mean number of grades",
    "remission_sensitivity": "remission: sensitivity",
    "remission_specificity": "remission: specificity",
    "remission_kappa": "remission: kappa",
    "remission_f1": "F1, with remission as positive",
    "active_f1": "F1, with active disease as positive (as LIMUC's authors)",
}
HEADLINE = ("accuracy", "macro_f1", "qwk")


_MORE_MEMORY = "Close other programs, or use a machine with more memory."


@contextmanager
def program(args: Settings) -> Iterator[None]:
    """Around `main`: only rank 0 prints, mistakes end in a message, and a demo says what it is."""
    if int(os.environ.get("RANK", 0)) > 0:
        if not args.training:
            sys.exit()  # under torchrun, rank 0 applies a model alone
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    devices.tune_process(not args.no_malloc_tuning)
    banner = DEMO_NOTE if args.demo else ""
    with plain_errors(memory_advice(args)):
        print(banner, end="")
        yield
        print(banner, end="")
    if dist.is_initialized():
        dist.destroy_process_group()


def memory_advice(args: Settings) -> str:
    if not args.training:  # the checkpoint fixes the size, and batches are fixed too
        return _MORE_MEMORY + (" Or pass --device cpu." if args.device.type != "cpu" else "")
    replayed = args.device.type == "cuda" and not args.no_cuda_graph
    return "Lower --batch-size or --image-size" + (
        ", or pass --no-cuda-graph." if replayed else "."
    )


def print_next_step(args: Settings) -> None:
    if args.fold_count and args.fold is not None:
        return  # the pooled report is the one to read
    report = "python report.py" if __package__ == "harness" else "python -m cloe.report"
    print(f"For figures and one page about the run: {report} {args.folder}")


def divergence(epoch: int, args: Settings) -> FloatingPointError:
    kept = f"The checkpoints of any earlier epochs remain in {args.folder}."
    return FloatingPointError(f"{train.divergence(epoch, args)} {kept}")


def show(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.3f}"


def flatten(figures: dict[str, Any]) -> dict[str, Any]:
    """A split's figures under the names that its `intervals` use, such as `auroc_2`."""
    parts = [part for part in ("auroc", "remission") if part in figures]
    return figures | {f"{p}_{key}": value for p in parts for key, value in figures[p].items()}


def show_with_interval(figures: dict[str, Any], key: str) -> str:
    ends = (figures.get("intervals") or {}).get(key)
    return show(flatten(figures)[key]) + (f" [{show(ends[0])}, {show(ends[1])}]" if ends else "")


def worth_showing(classes: Sized) -> list[str]:
    """The keys of NAMES, less those that say nothing new about two classes."""
    return [key for key in NAMES if len(classes) > 2 or key not in ("qwk", "top2", "mae")]


def format_headline(figures: dict[str, Any]) -> str:
    keys = [key for key in worth_showing(figures["confusion"]) if key in HEADLINE]
    return ", ".join(f"{key} {show(figures[key])}" for key in keys)


def format_selection(results: dict[str, Any]) -> str:
    epoch, phase = results["selected"]["epoch"], results["selected"]["phase"]
    val = format_headline(results["val"])
    return f"\nSelected: epoch {epoch}, of the {phase} phase. Validation: {val}"


def at_chance(test: dict[str, Any]) -> bool:
    """Whether the QWK's interval reaches zero. Test frames of one class cannot tell."""
    low = (test["intervals"] or {}).get("qwk", [test["qwk"]])[0]
    return sum(map(any, test["confusion"])) > 1 and not (low or 0) > 0


def advice_at_chance(test: dict[str, Any], args: Settings) -> list[str]:
    if not at_chance(test):
        return []
    name = "QWK" if len(args.classes) > 2 else "kappa"
    remedy = (
        "With few frames, try --freeze, as in the README. With thousands, try --mix none "
        "--crop-scale 0.6 --lr 1e-3 --monitor qwk --patience 10."
    )
    if args.weights == "none":
        remedy = f"It began from random weights, so use pretrained ones. {remedy}"
    if args.freeze:
        remedy = "Try more frames, a larger --image-size, or other --weights under --freeze."
    return [
        f"the model is not shown to be better than chance: its test {name} of "
        f"{show_with_interval(test, 'qwk')} cannot be told from zero, or is below it. Do not rely "
        f"on it. {remedy if args.training else 'Try fine-tuning it on frames like these.'}"
    ]


def format_raters(raters: dict[str, Any]) -> str:
    low, high = map(show, raters["interval"])
    return (
        f"n {raters['n']}, QWK with the other raters: a rater {show(raters['rater_qwk'])}, "
        f"the model {show(raters['model_qwk'])}, "
        f"difference {show(raters['difference'])} [{low}, {high}]"
    )


def format_figures(test: dict[str, Any], classes: list[Any]) -> str:
    """The `test` part of metrics.json, in brief."""
    lines = [f"Test figures on {test['n']} frames [95% interval, resampling {test['resampled']}]"]
    figures = flatten(test)
    keys = [
        key for key in worth_showing(classes) if key not in ("precision", "recall", "specificity")
    ]
    keys += [key for key in figures if key.startswith("auroc_") and len(classes) <= 20]
    for key in filter(figures.__contains__, keys):
        lines.append(f"  {key:21} {show_with_interval(test, key)}")
    for part in filter(test.get, ("clean", "noisy", "procedures")):
        accuracy, qwk = show(test[part]["accuracy"]), show(test[part]["qwk"])
        more = f", and {test[part]['ungraded']} ungraded" if part == "procedures" else ""
        lines.append(f"  {part:21} n {test[part]['n']}, accuracy {accuracy}, qwk {qwk}{more}")
    if "raters" in test:
        lines.append(f"  {'raters':21} {format_raters(test['raters'])}")
        lines.append(f"  {'':21} That holds only if those frames were chosen at random.")
    if len(classes) > 20:  # too wide for a terminal, and metrics.json has it
        return "\n".join(lines)
    lines.append("Confusion matrix (rows: truth, columns: prediction)")
    width = max(7, *(len(str(label)) + 2 for label in classes))
    for name, row in [("", classes), *zip(classes, test["confusion"], strict=True)]:
        lines.append("".join(f"{cell:>{width}}" for cell in [name, *row]))
    return "\n".join(lines)


@contextmanager
def noted_warnings(quiet: bool) -> Iterator[list[str]]:
    """Show warnings as plain lines, and collect those that are ours, and not a library's."""
    notes = []
    harness = Path(__file__).parent

    def note(message: Warning | str, category: Any, file: str, *_: Any) -> None:
        if Path(file).parent == harness.parent or Path(file).is_relative_to(harness):
            notes.append(str(message))
        if not quiet:
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", module=r"(cloe|__main__|train|data|models|harness)\b")
        warnings.showwarning = note  # type: ignore[assignment]
        yield notes


@contextmanager
def plain_errors(out_of_memory: str = _MORE_MEMORY) -> Iterator[None]:
    """For a program's `main`: a user's mistake ends it with a message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # keeps logs current, and any name printable
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|CPUAllocator", str(error)
        ):
            raise
        sys.exit(f"error: out of memory. {error}\n{out_of_memory}")
    except KeyboardInterrupt:
        print("\nInterrupted. --resume continues training or a prediction.", file=sys.stderr)
        sys.exit(130)


# Released from here, and now in train.py.
EPOCH_HEADER, print_epoch = train.EPOCH_HEADER, train.print_epoch
