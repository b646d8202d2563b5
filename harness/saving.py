"""What a run saves. docs/files.md describes the files."""

import platform
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from torch import Tensor

from . import data, models, run_tables, runs, same_run, settings, terminal, train
from .reading import decoding
from .settings import Settings

Line = train.Line
best_epoch = train.best_epoch  # released from here


class State(train.State, total=False):
    """The contents of last.pt."""

    digests: Tensor  # of the frames' stored pixels
    seen: dict[str, Tensor]  # see lineage.py


def check_out(out: Path, args: Settings) -> None:
    runs.check(out, args.stage, args.resume, args.overwrite, runs.inputs_of(vars(args)))
    config = runs.read_config(out)
    folds = config.get("fold_count")
    is_fold = folds and config["fold"] is not None  # only its cross-validation may replace it
    replaced = args.overwrite and (args.fold_count or not is_fold)
    if config and folds != args.fold_count and not replaced:
        how = f"with --folds {folds}" if folds else "without --folds"
        raise ValueError(
            f"{out} holds a run made {how}. Pass the same flags, or choose another --out."
        )


def lock_run(held: ExitStack, args: Settings) -> Path:
    """Lock the run's folder until `held` closes, and see that this command may write there."""
    out = args.folder
    held.enter_context(runs.lock(out))
    check_out(out, args)  # again, now that nobody else can change the folder
    return out


def open_run(held: ExitStack, frames: list[data.Frame], args: Settings, **noted: Any) -> Path:
    """`lock_run`, and then `start_run`."""
    out = lock_run(held, args)
    start_run(frames, replace(args, out=out), **noted)
    return out


def start_run(
    frames: list[data.Frame], args: Settings, facts: Sequence[decoding.Facts] = (), **noted: Any
) -> None:
    """Start or continue the run in its locked folder. config.json also gets what is `noted`."""
    for flag in ("data", "quality", "checkpoint", "weights"):
        if args.given.count(f"--{flag}") > 1:
            warnings.warn(f"--{flag} is repeated, and only the last is used: {getattr(args, flag)}")
    config = make_config(args) | noted
    begins = args.training and not args.resuming
    if begins or (args.training and args.procedure_labels):
        config |= weight_digests(args)
    if begins:
        ours = same_run.describe(config, frames, facts)
        for peer in args.peers or ():
            other = peer / args.folder.name if args.fold_count else peer
            if runs.has_begun(other):
                same_run.check_paired(other, args.folder, ours, beginning=True)
        if args.fold_count:
            _join_folds(args.folder.parent, ours, args)
    table = run_tables.format_frames(frames) if begins else None
    start(args.folder, config, table, resume=args.resume and args.stage in runs.RESUMABLE)
    if begins and facts:
        save("digests.json", runs.to_json([frame.digest for frame in facts]), args)


def start(out: Path, config: dict[str, Any], table: str | None, resume: bool) -> None:
    """In a locked folder, begin a run, or check that it is the run to be resumed."""
    for name in runs.FILES:
        for stale in out.glob(f".{name}.*.tmp"):  # left by a kill during a write
            stale.unlink()
    if resume and runs.has_begun(out):
        before = same_run.Description(settings.recorded(out))
        changes = same_run.differences(before, same_run.Description(config))
        if table and table.encode(errors="surrogateescape") != (out / "frames.csv").read_bytes():
            changes.append("the frames differ from those in frames.csv")
        runs.refuse_changes(out, changes)
        return
    runs.spare_inputs(out, runs.files_in([out, *runs.fold_folders(out)]), runs.inputs_of(config))
    runs.clear_folds(out)
    runs.clear(out)
    runs.write_text(out / "config.json", runs.to_json(config, indent=2))
    if table:
        runs.write_text(out / "frames.csv", table)


def make_config(args: Settings) -> dict[str, Any]:
    values = {name: value for name, value in vars(args).items() if name not in ("given", "peers")}
    if args.stage == "export":  # this file is handed on, so what did not apply is null
        values = dict.fromkeys(values) | settings.applied(values)
    versions = {lib.__name__: lib.__version__ for lib in (torch, torchvision, np, PIL)}
    config = {"format": "cloe", "version": models.FORMAT_VERSION, **values, "out": args.out}
    return config | {"libraries": {"python": platform.python_version(), **versions}}


def weight_digests(args: Settings) -> dict[str, int]:
    """Digests of the model files that the flags name, to notice if one is replaced."""
    flags = ["checkpoint", "weights"] if args.training else ["checkpoint"]
    if args.procedure_labels or not args.training:  # otherwise frames.csv holds the scores
        flags.append("quality")
    files = {flag: runs.model_files(Path(getattr(args, flag) or "-")) for flag in flags}
    return {f"{flag}_digest": runs.files_digest(found) for flag, found in files.items() if found}


def _join_folds(top: Path, ours: same_run.Description, args: Settings) -> None:
    """Before a fold begins, check that it matches the others, and remove the pooled results."""
    pooled = runs.FILES[:-1]  # config.json is replaced, since other folds may be reading it
    runs.spare_inputs(top, [top / name for name in pooled], runs.inputs_of(ours.settings))
    if args.replaces_folds:
        runs.clear_folds(top, held=args.folder)
    same_run.check_folds(args.folder, ours, beginning=True)
    runs.clear(top, pooled)
    config = ours.settings | {"fold": None, "out": top}
    runs.write_text(top / "config.json", runs.to_json(config, indent=2))


def check_folds(fold: Path, config: dict[str, Any], frames: list[data.Frame]) -> None:
    """Released from here, and now in same_run.py."""
    same_run.check_folds(fold, same_run.Description(config, frames))


def save(name: str, contents: str | Mapping[str, Any], args: Settings) -> None:
    """Write text or a checkpoint into the run's folder, from rank 0 only."""
    if train.ranks()[0] > 0:
        return
    if isinstance(contents, str):
        runs.write_text(args.folder / name, contents)
    else:
        with runs.atomic(args.folder / name) as file:
            models.save_checkpoint(file, dict(contents))


def save_model(
    name: str, weights: dict[str, Tensor], line: train.Line, args: Settings, **entries: Any
) -> None:
    about = {key: getattr(args, key) for key in (*models.ABOUT, "decide", "trim", "coverage")}
    about |= {"phase": line["phase"], "epoch": line["epoch"], "freeze": args.freeze}
    save(name, {**about, **entries, "state_dict": weights}, args)


class EpochWriter:
    """Writes an epoch's files while the next epoch trains. At most one write is pending."""

    def __init__(self, args: Settings) -> None:
        self.args = args
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None

    def __enter__(self) -> "EpochWriter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self.pending:
            self.pending.result()  # raises the error of a write that failed

    def write(self, state: State) -> None:
        """Take a copy to write. The time that this takes joins the epoch's `seconds`."""
        start, line = time.perf_counter(), state["log"][-1]
        self._wait()
        # The weights in `state` are snapshots, which training replaces but never changes.
        copy = state.copy()
        copy["log"] = list(state["log"])
        moments = {
            index: {name: value.to("cpu", copy=True) for name, value in entry.items()}
            for index, entry in state["optimizer"]["state"].items()
        }
        copy["optimizer"] = state["optimizer"] | {"state": moments}
        line["seconds"] = round(line["seconds"] + time.perf_counter() - start, 3)
        self.pending = self.thread.submit(self._write, copy)

    def save(
        self,
        state: State,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        start: float,
    ) -> None:
        """`write`, for older programs, whose own loop began the epoch at `start`."""
        state["optimizer"], state["scaler"] = optimizer.state_dict(), scaler.state_dict()
        state["log"][-1]["seconds"] = time.perf_counter() - start
        self.write(state)

    def _write(self, state: State) -> None:
        log = state["log"]
        # A frozen run has only its head here, and writes its whole model at the end.
        is_best = best_epoch(log, self.args.select) is log[-1]
        if is_best and not self.args.freeze:
            save_model("model.pt", state["selected"], log[-1], self.args, seen=state.get("seen"))
        save("last.pt", state, self.args)
        save("log.jsonl", "".join(map(runs.to_json, log)), self.args)


def save_selected(state: State, args: Settings) -> None:
    """Write the log and the models afresh, since a kill may have come between an epoch's files."""
    log = state["log"]
    save("log.jsonl", "".join(map(runs.to_json, log)), args)
    selected, last = (best_epoch(log, rule) for rule in (args.select, "last-phase"))
    save_model("model.pt", state["selected"], selected, args, seen=state.get("seen"))
    if last["epoch"] != selected["epoch"]:
        save_model("model-last-phase.pt", state["phase_best"], last, args, seen=state.get("seen"))


def finish(results: dict[str, Any], notes: list[str], args: Settings) -> None:
    """Write metrics.json, which marks the run as finished, and print the test metrics."""
    # A resumed run does not repeat every check, so config.json keeps the first start's warnings.
    notes = list(dict.fromkeys([*runs.read_config(args.folder).get("warnings", []), *notes]))
    is_fold = args.fold_count and args.fold is not None  # the pooled metrics are the ones to read
    advice = [] if is_fold else terminal.warnings_about(results["test"], args)
    if "held_out" in results and not advice:
        found = terminal.warnings_about(results["held_out"], args)
        advice = [f"on the named test split, {text}" for text in found]
    about = {"classes": args.classes, "demo": args.demo, "warnings": notes + advice}
    save("metrics.json", runs.to_json(about | {"skipped": args.skipped} | results, indent=2), args)
    if is_fold:
        print(f"Test: {terminal.format_headline(results['test'])}")
        return
    for text in advice:
        print(f"warning: {text}", file=sys.stderr)
    if "held_out" in results:
        print("\nThe named test split, graded by the mean of the folds' models:")
        print(terminal.format_figures(results["held_out"], args.classes))
    print(
        "\nAll folds pooled, each tested on data that it had not seen:"
        if "folds" in results
        else ""
    )
    print(terminal.format_figures(results["test"], args.classes))
    count = f"{len(notes + advice)} warning(s)" if notes + advice else "No warnings"
    print(f"{count}. All metrics and warnings: {args.folder / 'metrics.json'}")
    terminal.print_next_step(args)
