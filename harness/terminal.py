"""What a run prints."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

import cloe

from . import devices, runs
from .settings import Settings

DEMO_NOTE = (
    "DEMO on synthetic frames: the figures mean nothing clinically. For real ones, pass --data: "
    "folders named clean and noisy for the quality stage, and by grade for mes. Or unpack "
    "HyperKvasir (osf.io/mh9sj) into datasets/hyperkvasir, and LIMUC (zenodo.org/record/5827695) "
    "into datasets/limuc.\n"
)
EPOCH_HEADER = "\nepoch  phase  frames     loss        lr  val acc  val QWK  seconds"


@contextmanager
def program(args: Settings) -> Iterator[None]:
    """Around `main`: only rank 0 prints, mistakes end in a message, and a demo says what it is."""
    if int(os.environ.get("RANK", 0)) > 0:
        if not args.training:
            sys.exit()  # under torchrun, rank 0 applies a model alone
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    devices.tune_process(not args.no_malloc_tuning)
    banner = DEMO_NOTE if args.demo else ""
    with runs.plain_errors():
        print(banner, end="")
        yield
        print(banner, end="")
    if dist.is_initialized():
        dist.destroy_process_group()


def print_epoch(line: dict[str, Any], curriculum: cloe.Curriculum) -> None:
    print(
        f"{line['epoch']:5}  {line['phase']:5}  {line['frames']:6}  {line['loss']:7.4f}  "
        f"{line['lr']:8.2e}  {line['val_accuracy']:7.3f}  {runs.show(line['val_qwk']):>7}  "
        f"{line['seconds']:7.1f}"
    )
    if curriculum.epoch == 0:
        then = "" if curriculum.done else f"; next: {curriculum.phase}, from the best weights"
        print(f"       phase {line['phase']} ends: {curriculum.reason}{then}")


def print_next_step(args: Settings) -> None:
    if args.fold_count and args.fold is not None:
        return  # the pooled report is the one to read
    report = "python report.py" if __package__ == "harness" else "python -m cloe.report"
    print(f"For figures and one page about the run: {report} {args.folder}")


def divergence(epoch: int, args: Settings) -> FloatingPointError:
    return FloatingPointError(
        f"the loss or the output stopped being finite in epoch {epoch}. Start again with a lower "
        f"--lr than {args.lr:g}, a larger --batch-size or, on a GPU, --precision fp32. The "
        f"checkpoints of any earlier epochs remain in {args.folder}."
    )
