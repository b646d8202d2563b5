"""How a run prints: metrics' names, commands to copy, warnings and errors."""

import io
import math
import re
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from . import devices, train
from .settings import Settings

DEMO_NOTE = (
    "DEMO on synthetic frames: the results mean nothing clinically. For real ones, pass --data: "
    "folders named clean and noisy for the quality stage, and by grade for mes. Or unpack "
    "HyperKvasir (osf.io/mh9sj) into datasets/hyperkvasir, and LIMUC (zenodo.org/record/5827695) "
    "into datasets/limuc.\n"
)


NAMES = {  # of the metrics, in the order in which they are shown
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
_OUT_OF_MEMORY = "out of memory|CPUAllocator"  # how torch words it on a GPU, and on a CPU
_MORE_MEMORY = "Close other programs, or use a machine with more memory."


def memory_advice(args: Settings) -> str:
    if not args.training:  # the checkpoint fixes the size, and batches are fixed too
        return _MORE_MEMORY + (" Or pass --device cpu." if args.device.type != "cpu" else "")
    replayed = args.device.type == "cuda" and not args.no_cuda_graph
    more = ", or pass --no-cuda-graph" if replayed else ""
    size = "" if args.checkpoint else " or --image-size"  # a checkpoint fixes it
    return f"Lower --batch-size{size}{more}."


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def command(script: str, *words: Any) -> str:
    """A command to copy, as it is typed in a clone or with the installed package."""
    installed = "cloe" if script == "train" else f"python -m cloe.{script}"
    start = f"python {script}.py" if __package__ == "harness" else installed
    return f"{start} {quoted(*words)}"


def quoted(*words: Any) -> str:
    """Words as this system's shell needs them."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(list(map(str, words)))


def show(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.3f}"


def brackets(ends: Sequence[float] | None) -> str:
    return f" [{show(ends[0])}, {show(ends[1])}]" if ends else ""


def worth_showing(classes: Sized) -> list[str]:
    """The keys of NAMES. With two classes, QWK, top-2 accuracy and MAE add nothing."""
    return [key for key in NAMES if len(classes) > 2 or key not in ("qwk", "top2", "mae")]


# The folds of a cross-validation would each print the same header and the same warnings.

_said: list[set[str]] = []  # holds one set while `without_repeats` is in force


@contextmanager
def without_repeats() -> Iterator[None]:
    _said.append(set())
    try:
        yield
    finally:
        _said.pop()


def is_new(text: str) -> bool:
    """False if `without_repeats` has already met this text."""
    said = _said[-1] if _said else set()
    new = text not in said
    said.add(text)
    return new


@contextmanager
def header(part: str) -> Iterator[None]:
    """Hide what the block prints, if an earlier fold has printed that part of the header."""
    with nullcontext() if is_new(f"header: {part}") else redirect_stdout(io.StringIO()):
        yield


@contextmanager
def noted_warnings(notes: list[str]) -> Iterator[None]:
    """Show warnings as plain lines. Those that are ours, and not a library's, join the `notes`."""
    harness = Path(__file__).parent

    def note(message: Warning | str, category: Any, file: str, *_: Any) -> None:
        if Path(file).parent == harness.parent or Path(file).is_relative_to(harness):
            notes.append(str(message))
        if devices.ranks()[0] == 0 and is_new(str(message)):
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", module=r"(cloe|__main__|train|data|models|harness)\b")
        warnings.showwarning = note  # type: ignore[assignment]
        yield


@contextmanager
def plain_errors(out_of_memory: str = _MORE_MEMORY) -> Iterator[None]:
    """For a program's `main`: a user's mistake ends it with a message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # keeps logs current, and any name printable
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        with train.plain_errors():
            yield
    except ImportError as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(_OUT_OF_MEMORY, str(error)):
            raise
        sys.exit(f"error: out of memory. {error}\n{out_of_memory}")
    except KeyboardInterrupt:
        print("\nInterrupted. --resume continues training or a prediction.", file=sys.stderr)
        sys.exit(130)
