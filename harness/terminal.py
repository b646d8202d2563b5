"""What a run prints."""

import io
import math
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch.distributed as dist

from . import baseline, devices, runs, train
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
RECOMMENDED = (
    "--backbone timm:convnext_tiny.fb_in1k --protocol std-a --mix none --crop-scale 0.6 "
    "--monitor qwk --epochs 15"
)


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


def command(script: str, *words: Any) -> str:
    """A command to copy, as it is typed in a clone or with the installed package."""
    installed = "cloe" if script == "train" else f"python -m cloe.{script}"
    start = f"python {script}.py" if __package__ == "harness" else installed
    return f"{start} {shlex.join(map(str, words))}"


def print_next_step(args: Settings) -> None:
    if args.fold_count and args.fold is not None:
        return  # the pooled report is the one to read
    trained = args.folder if args.fold_count else args.folder / "model.pt"
    model = trained if args.training else args.checkpoint
    predict = command("train", "--stage", "predict", "--checkpoint", model, "--data", "FOLDER")
    print(f"To apply the model:  {predict}")
    print(f"To write its report: {command('report', args.folder)}")


def divergence(epoch: int, args: Settings) -> FloatingPointError:
    kept = f"The checkpoints of any earlier epochs remain in {args.folder}."
    return FloatingPointError(f"{train.divergence(epoch, args)} {kept}")


def show(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.3f}"


def flatten(figures: dict[str, Any]) -> dict[str, Any]:
    """A split's metrics under the names that its `intervals` use, such as `auroc_2`."""
    parts = [part for part in ("auroc", "remission") if part in figures]
    return figures | {f"{p}_{key}": value for p in parts for key, value in figures[p].items()}


def show_with_interval(figures: dict[str, Any], key: str) -> str:
    ends = (figures.get("intervals") or {}).get(key)
    return show(flatten(figures)[key]) + (f" [{show(ends[0])}, {show(ends[1])}]" if ends else "")


def worth_showing(classes: Sized) -> list[str]:
    """The keys of NAMES. With two classes, QWK, top-2 accuracy and MAE add nothing."""
    return [key for key in NAMES if len(classes) > 2 or key not in ("qwk", "top2", "mae")]


def format_headline(split: dict[str, Any]) -> str:
    figures = runs.headline(split)
    keys = [key for key in worth_showing(figures["confusion"]) if key in HEADLINE]
    return ", ".join(f"{NAMES[key]} {show(figures[key])}" for key in keys)


def print_phase(log: list[train.Line], args: Settings) -> None:
    """One line for the phase that has just ended."""
    unit = "procedures" if args.procedure_labels else "frames"
    how = ", from pooled probabilities" if args.procedure_labels else ""
    phase = [line for line in log if line["phase"] == log[-1]["phase"]]
    best = train.best_epoch(phase, "best")
    monitor = best["ranked_by"]
    score = show(best["val_qwk"] if monitor == "qwk" else best["val_accuracy"])
    print(
        f"Phase {best['phase']}: {len(phase)} epoch(s) on {best['frames']} {unit}. "
        f"Best validation {NAMES[monitor]}{how}: {score}, in epoch {best['epoch']}."
    )


def format_selection(results: dict[str, Any]) -> str:
    epoch, phase = results["selected"]["epoch"], results["selected"]["phase"]
    val = format_headline(results["val"])
    return f"Selected: epoch {epoch}, in phase '{phase}'. Validation: {val}"


def warnings_about(test: dict[str, Any], args: Settings) -> list[str]:
    """Warnings for a model that is at chance, or clearly worse than the baseline."""
    test, found = runs.headline(test), []
    if baseline.at_chance(test):
        name = "QWK" if len(args.classes) > 2 else "kappa"
        found.append(
            f"the model is not shown to be better than chance: its test {name} of "
            f"{show_with_interval(test, 'qwk')} is not clearly above zero."
        )
    answer, constant = baseline.commonest(test["confusion"])
    worse = [
        f"{NAMES[key]} is {show(test[key])} against {show(constant[key])}"
        for key in ("accuracy", "mae")
        if key in worth_showing(args.classes) and baseline.verdict(test, key) == "worse"
    ]
    if worse:
        found.append(
            "the model is clearly worse than always answering the commonest grade, "
            f"{args.classes[answer]}: its test {', and its '.join(worse)}."
        )
    if found:
        found[-1] += f" Do not rely on it. {_remedy(args)}"
    return found


def _remedy(args: Settings) -> str:
    """The README gives the same advice."""
    if not args.training:
        return "Try fine-tuning it on frames like these."
    if args.weights == "none":
        return "It began from random weights, so pass pretrained --weights."
    if args.balance:
        return "--balance lowers the accuracy when some grades are rare, so try without it."
    if args.stage == "quality":
        return "Label more frames as clean or noisy, and train again."
    if args.procedure_labels:
        return "Add procedures, or grade frames with --stage review and train on those."
    if args.freeze:
        return f"Fine-tune instead: leave out --freeze and --weights, and pass {RECOMMENDED}"
    return f"Add frames. The recommended flags for a small set are {RECOMMENDED}"


def format_raters(raters: dict[str, Any]) -> str:
    low, high = map(show, raters["interval"])
    return (
        f"{raters['n']} have several grades. QWK against the other raters: "
        f"a rater {show(raters['rater_qwk'])}, the model {show(raters['model_qwk'])}, "
        f"difference {show(raters['difference'])} [{low}, {high}]"
    )


def format_figures(test: dict[str, Any], classes: list[Any]) -> str:
    """The main metrics of the `test` part of metrics.json, beside the baseline's."""
    raters, test = test.get("raters"), runs.headline(test)
    answer, constant = baseline.commonest(test["confusion"])
    counted = f"{test['n']} {test['unit']}"
    counted += f", with {test['ungraded']} more ungraded" if test.get("ungraded") else ""
    lines = [
        f"Test metrics on {counted} [95% interval, resampling {test['resampled']}]",
        f"  {'':21}{'the model':25}always answering {classes[answer]}",
    ]
    for key in worth_showing(classes):
        if key in (*HEADLINE, "mae"):
            lines.append(
                f"  {NAMES[key]:21}{show_with_interval(test, key):25}{show(constant[key])}"
            )
    if len(classes) <= 20:  # more are too wide for a terminal, and metrics.json has them
        lines.append("Confusion matrix (rows: truth, columns: prediction)")
        width = max(7, *(len(str(label)) + 2 for label in classes))
        for name, row in [("", classes), *zip(classes, test["confusion"], strict=True)]:
            lines.append("".join(f"{cell:>{width}}" for cell in [name, *row]))
    if part := test.get("procedures"):
        usual = show(baseline.commonest(part["confusion"])[1]["accuracy"])
        lines.append(
            f"procedures: {part['n']} graded and {part['ungraded']} ungraded, accuracy "
            f"{show(part['accuracy'])} (commonest grade: {usual}), QWK {show(part['qwk'])}"
        )
    if raters:
        lines.append(f"raters: {format_raters(raters)}")
        lines.append(
            f"  That is a fair comparison only if those {test['unit']} were chosen at random."
        )
    return "\n".join(lines)


# The folds of a cross-validation would each print the same header and the same warnings.

_said: list[set[str]] = []  # holds one set while `without_repeats` is in force
NUMBER = r"(?<!class )(?<!grade )(?<![\w.])\d+(?:\.\d+)?\b"  # a count or a score in a warning


@contextmanager
def without_repeats() -> Iterator[None]:
    _said.append(set())
    try:
        yield
    finally:
        _said.pop()


def is_new(text: str) -> bool:
    """False if `without_repeats` has already met this text, with these or other numbers."""
    said, pattern = _said[-1] if _said else set(), re.sub(NUMBER, "", text)
    new = pattern not in said
    said.add(pattern)
    return new


@contextmanager
def header(part: str) -> Iterator[None]:
    """Hide what the block prints, if an earlier fold has printed that part of the header."""
    with nullcontext() if is_new(f"header: {part}") else redirect_stdout(io.StringIO()):
        yield


@contextmanager
def noted_warnings(quiet: bool) -> Iterator[list[str]]:
    """Show warnings as plain lines, and collect those that are ours, and not a library's."""
    notes = []
    harness = Path(__file__).parent

    def note(message: Warning | str, category: Any, file: str, *_: Any) -> None:
        if Path(file).parent == harness.parent or Path(file).is_relative_to(harness):
            notes.append(str(message))
        if not quiet and is_new(str(message)):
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
        if isinstance(error, RuntimeError) and not re.search(train.OUT_OF_MEMORY, str(error)):
            raise
        sys.exit(f"error: out of memory. {error}\n{out_of_memory}")
    except KeyboardInterrupt:
        print("\nInterrupted. --resume continues training or a prediction.", file=sys.stderr)
        sys.exit(130)


# Released from here, and now in train.py.
EPOCH_HEADER, print_epoch = train.EPOCH_HEADER, train.print_epoch
