"""What a run saves. docs/runs.md describes the files."""

import platform
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from torch import Tensor

from . import data, models, runs, terminal, train
from .reading import tables
from .settings import Settings

Line = train.Line
monitored, best_epoch = train.monitored, train.best_epoch  # released from here


class State(train.State, total=False):
    """The contents of last.pt."""

    digests: Tensor  # of the frames' stored pixels
    seen: dict[str, Tensor]  # see lineage.py


def check_out(out: Path, args: Settings) -> None:
    inputs = [args.data, args.quality, args.checkpoint, Path(args.weights or "")]
    runs.check(out, args.stage, args.resume, args.overwrite, [path for path in inputs if path])
    config = runs.read_config(out)
    folds = config.get("fold_count")
    is_fold = folds and config["fold"] is not None  # only its cross-validation may replace it
    replaced = args.overwrite and (args.fold_count or not is_fold)
    if config and folds != args.fold_count and not replaced:
        how = f"with --folds {folds}" if folds else "without --folds"
        raise ValueError(f"{out} holds a run made {how}. Do likewise, or choose another --out.")


def open_run(held: ExitStack, frames: list[data.Frame], args: Settings, **noted: Any) -> Path:
    """Lock the run's folder until `held` closes, and start or continue the run in it.

    config.json gets the settings, and whatever else is `noted`.
    """
    out = args.folder
    held.enter_context(runs.lock(out))
    check_out(out, args)  # again, now that nobody else can change the folder
    versions = {lib.__name__: lib.__version__ for lib in (torch, torchvision, np, PIL)}
    config = {"format": "cloe", "version": models.FORMAT_VERSION, **vars(args), "out": out}
    config["libraries"] = {"python": platform.python_version(), **versions}
    begins = args.training and not args.resumes
    if begins and args.fold_count:
        _join_folds(out.parent, config, frames, args)
    table = tables.format_frames(frames) if begins else None
    runs.start(out, config | noted, table, resume=args.resume and args.training)
    return out


def _join_folds(
    top: Path, config: dict[str, Any], frames: list[data.Frame], args: Settings
) -> None:
    """Before a fold begins, see that the others are like it, and drop what was pooled from them."""
    for other in top.glob("fold-*") if args.replaces_folds else ():
        if other != args.folder and runs.read_config(other):
            with runs.lock(other):
                runs.clear(other)
    check_folds(args.folder, config, frames)
    runs.clear(top, runs.FILES[:-1])  # config.json is replaced, since other folds may be reading it
    runs.write_text(
        top / "config.json", runs.to_json(config | {"fold": None, "out": top}, indent=2)
    )


def check_folds(fold: Path, config: dict[str, Any], frames: list[data.Frame]) -> None:
    """Refuse a fold whose settings or frames differ from those of the folds beside it."""
    for table in sorted(set(fold.parent.glob("fold-*/frames.csv")) - {fold / "frames.csv"}):
        theirs = runs.read_config(table.parent)
        changes = runs.changed_settings(theirs, config | {"fold": theirs.get("fold")})
        rows = [] if changes else tables.read_rows(table, config["classes"])
        before = {(row["path"], row["label"], row.get("patient")) for row in rows}
        differing = before ^ {(frame.path, frame.label, frame.patient) for frame in frames}
        if changes or differing:
            paths = data.examples(sorted({path for path, *_ in differing}))
            why = "; ".join(changes) or f"frames were added, removed or relabelled: {paths}"
            raise ValueError(
                f"{fold} differs from {table.parent}: {why}.\n"
                "Undo that, choose another --out, or replace all folds: --overwrite with no --fold."
            )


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
    about |= {"phase": line["phase"], "epoch": line["epoch"]}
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
        if train.latest_is_best(log, self.args):
            save_model("model.pt", state["selected"], log[-1], self.args, seen=state.get("seen"))
        save("last.pt", state, self.args)
        save("log.jsonl", "".join(map(runs.to_json, log)), self.args)


def save_selected(state: State, args: Settings) -> None:
    """Write the log and the models afresh, since a kill may have come between an epoch's files."""
    log = state["log"]
    save("log.jsonl", "".join(map(runs.to_json, log)), args)
    selected, last = (best_epoch(log, rule, args.monitor) for rule in (args.select, "last-phase"))
    save_model("model.pt", state["selected"], selected, args, seen=state.get("seen"))
    if last["epoch"] != selected["epoch"]:
        save_model("model-last-phase.pt", state["phase_best"], last, args, seen=state.get("seen"))


def finish(results: dict[str, Any], notes: list[str], args: Settings) -> None:
    """Write metrics.json, which marks the run as finished, and print its test figures."""
    # A resumed run does not repeat every check, so config.json keeps the first start's warnings.
    notes = list(dict.fromkeys([*runs.read_config(args.folder).get("warnings", []), *notes]))
    about = {"classes": args.classes, "demo": args.demo, "warnings": notes, "skipped": args.skipped}
    save("metrics.json", runs.to_json({**about, **results}, indent=2), args)
    print(terminal.format_figures(results["test"], args.classes))
    print(f"\nThe files are in {args.folder}")
