"""Where a command arrives from train.py: read the flags, and call a stage."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from . import cloe, devices, flags, terminal
from .runs import run_folder, source
from .runs.run import Run
from .settings import Settings
from .stages import applying, folds, predictions, reviewing, training


def main(argv: Sequence[str]) -> None:
    args = flags.parse_args(argv)
    if int(os.environ.get("RANK", 0)) > 0:  # under torchrun, only rank 0 prints
        if not args.training:
            return
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    devices.tune_process(not args.no_malloc_tuning)
    banner = terminal.DEMO_NOTE if args.demo and args.training else ""
    with terminal.plain_errors(terminal.memory_advice(args)):
        print(banner, end="")
        run_stage(args)
        print(banner, end="")
    if devices.ranks()[1] > 1:
        dist.destroy_process_group()


def run_stage(args: Settings, peers: Sequence[Path] | None = None) -> None:
    """In a study, `peers` are the runs that this one must pair with."""
    source.current()  # now, before anyone can edit the files
    devices.set_up(args)
    if args.training and args.demo:
        _prepare_demo(args)
    if args.fold_count:
        return folds.cross_validate(args, peers)
    run = Run(args, devices.on_rank_zero(lambda: run_folder.folder_for(args)))
    with terminal.noted_warnings(run.warnings):
        if args.training:
            training.train_once(run, peers)
        elif args.stage == "review":
            reviewing.make_page(run)
        elif args.predictions:
            predictions.score(run)
        else:
            applying.apply(run)


def _prepare_demo(args: Settings) -> None:
    """Draw the frames, and train the quality model that the grader needs."""
    if TYPE_CHECKING or __package__ == "harness":
        import demo
    else:
        from .. import demo
    if not devices.on_rank_zero(args.data.exists):
        devices.on_rank_zero(lambda: demo.write_frames(args.data.parent))
    if args.quality or not cloe.PROTOCOLS[args.protocol].needs_scores:
        return
    if not devices.on_rank_zero(lambda: run_folder.newest_quality_model(args.root, demo=True)):
        print("The demo has no quality model yet, so one is trained first, with default flags.\n")
        run_stage(flags.parse_args(["--stage", "quality", "--device", str(args.device)], demo=True))
