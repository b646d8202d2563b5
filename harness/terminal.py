"""What a run prints."""

import io
import math
import os
import sys
import warnings
from collections.abc import Iterator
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


@contextmanager
def program(args: Settings) -> Iterator[None]:
    """Around `main`: only rank 0 prints, mistakes end in a message, and a demo says what it is."""
    if int(os.environ.get("RANK", 0)) > 0:
        if not args.training:
            sys.exit()  # under torchrun, rank 0 applies a model alone
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    devices.tune_process(not args.no_malloc_tuning)
    banner = DEMO_NOTE if args.demo else ""
    with plain_errors():
        print(banner, end="")
        yield
        print(banner, end="")
    if dist.is_initialized():
        dist.destroy_process_group()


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


def format_selection(results: dict[str, Any]) -> str:
    val = ", ".join(f"{key} {show(results['val'][key])}" for key in HEADLINE)
    epoch, phase = results["selected"]["epoch"], results["selected"]["phase"]
    return f"\nSelected: epoch {epoch}, of the {phase} phase. Validation: {val}"


def format_figures(test: dict[str, Any], classes: list[Any]) -> str:
    """The `test` part of metrics.json, in brief."""
    lines = [f"Test figures on {test['n']} frames [95% interval, resampling {test['resampled']}]"]
    figures = flatten(test)
    keys = [key for key in NAMES if key not in ("precision", "recall", "specificity")]
    keys += [key for key in figures if key.startswith("auroc_") and len(classes) <= 20]
    for key in filter(figures.__contains__, keys):
        lines.append(f"  {key:21} {show_with_interval(test, key)}")
    for part in filter(test.get, ("clean", "noisy", "procedures")):
        accuracy, qwk = show(test[part]["accuracy"]), show(test[part]["qwk"])
        more = f", and {test[part]['ungraded']} ungraded" if part == "procedures" else ""
        lines.append(f"  {part:21} n {test[part]['n']}, accuracy {accuracy}, qwk {qwk}{more}")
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
def plain_errors() -> Iterator[None]:
    """For a program's `main`: a user's mistake ends it with a message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # keeps logs current, and any name printable
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        sys.exit(f"error: {error}\nLower --batch-size or --image-size.")
    except KeyboardInterrupt:
        print("\nInterrupted. --resume continues a training run.", file=sys.stderr)
        sys.exit(130)


# Released from here, and now in train.py.
EPOCH_HEADER, print_epoch = train.EPOCH_HEADER, train.print_epoch
