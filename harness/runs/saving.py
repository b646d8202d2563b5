"""What a run saves. docs/files.md describes the files."""

import json
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import InputError, cloe, data, files, models, train
from . import run_folder, run_tables, same_run, source
from .run import Run

_OPTIONAL = ("demo", "trim", "no_trim", "coverage", "freeze", "share")  # in model.pt


def lock_run(held: ExitStack, run: Run) -> Path:
    """Lock the run's folder until `held` closes, and see that this command may write there."""
    # Another command may have taken the default folder since this one chose it.
    out = run.folder if run.resuming or run.args.fold_count else run_folder.folder_for(run.args)
    held.enter_context(files.lock(out))
    run_folder.check(out, run.args)  # now nobody else can change the folder
    return out


def full_config(run: Run) -> dict[str, Any]:
    """With digests of the model files that the flags name, to notice if one is replaced."""
    config = run.config()
    names = ["checkpoint", "weights"]
    # A table's scores are compared in frames.csv instead, if the run has its scores there.
    in_frames = run.args.training and not run.procedure_labels
    if run.quality and (run.quality.suffix in (".pt", "") or not in_frames):
        names.append("quality")
    for name in names:
        if found := run_folder.model_files(Path(config[name] or "-")):
            config[f"{name}_digest"] = files.files_digest(found)
    return config


def start_training(frames: list[data.Frame], pixels: same_run.Digests, run: Run) -> None:
    """`start`, once the run is known to match the other folds and the other runs of its study."""
    if run.resuming:
        _remove_partial_files(run.folder)
        if changed := source.changed_since(run_folder.read_config(run.folder)):
            warnings.warn(f"the run was resumed after changes to {data.examples(changed, 9)}")
            amend_config(run, resumed_with=source.current())
        return
    config = full_config(run)
    ours = same_run.describe(config, frames, pixels)
    for peer in run.peers or ():
        other = peer / run.folder.name if run.args.fold_count else peer
        if run_folder.has_begun(other):
            same_run.check_paired(other, run.folder, ours, beginning=True)
    if run.args.fold_count:
        _join_folds(run.folder.parent, ours, run)
    start(config, run)
    run.save("frames.csv", run_tables.format_frames(frames))
    run.save("digests.json", files.to_json([digest for digest, _ in pixels]))


def start(config: dict[str, Any], run: Run) -> None:
    """In its locked folder, begin a run, or check that it is the run to be resumed."""
    out = run.folder
    _remove_partial_files(out)
    if run.args.resume and run_folder.has_begun(out):
        if run.args.training:
            raise InputError(f"another run has begun in {out}. Repeat the command to resume it.")
        before, now = map(same_run.Description, (run_folder.read_config(out), config))
        return run_folder.refuse_changes(out, same_run.differences(before, now))
    doomed = run_folder.files_in([out, *run_folder.fold_folders(out)])
    run_folder.spare_inputs(out, doomed, run_folder.inputs_of(config))
    run_folder.clear_folds(out)
    run_folder.clear(out)
    run.save("config.json", files.to_json(config, indent=2))


def amend_config(run: Run, **entries: Any) -> None:
    stored = json.loads((run.folder / "config.json").read_bytes())
    run.save("config.json", files.to_json(stored | entries, indent=2))


def _remove_partial_files(out: Path) -> None:
    for name in run_folder.FILES:
        for stale in out.glob(f".{name}.*.tmp"):  # left by a kill during a write
            stale.unlink()


def _join_folds(top: Path, ours: same_run.Description, run: Run) -> None:
    """Before a fold begins, check that it matches the others, and remove the pooled results."""
    pooled = run_folder.FILES[:-1]  # config.json is replaced, since other folds may be reading it
    run_folder.spare_inputs(
        top, [top / name for name in pooled], run_folder.inputs_of(ours.settings)
    )
    if run.args.overwrite and run.args.fold is None and run.fold == 0:
        run_folder.clear_folds(top, held=run.folder)
    same_run.check_folds(run.folder, ours, run.folds)
    run_folder.clear(top, pooled)
    config = ours.settings | {"fold": None, "out": top}
    files.write_text(top / "config.json", files.to_json(config, indent=2))


def _save_model(
    name: str, weights: dict[str, Tensor], line: train.Line, seen: Any, run: Run
) -> None:
    view = data.Preprocess(run.args.image_size, run.mean, run.std)
    contents = train.model_file(weights, line, run.classes, view, run.args)
    run.save(name, contents | {key: getattr(run.args, key) for key in _OPTIONAL} | {"seen": seen})


class EpochWriter:
    """Writes an epoch's files while the next epoch trains. At most one write is pending."""

    def __init__(self, pixels: same_run.Digests, seen: dict[str, Tensor], run: Run) -> None:
        self.run = run
        self.fixed = {"digests": torch.tensor([digest for digest, _ in pixels]), "seen": seen}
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

    def write(self, model: nn.Module, curriculum: cloe.Curriculum, state: train.State) -> None:
        """Take a copy to write. The time that this takes joins the epoch's `seconds`."""
        start, line = time.perf_counter(), state.log[-1]
        self._wait()
        optimizer = state.optimizer.state_dict()
        optimizer["state"] = {
            index: {name: value.to("cpu", copy=True) for name, value in entry.items()}
            for index, entry in optimizer["state"].items()
        }
        # The weights in `state` are snapshots, which training replaces but never changes.
        last = {
            "log": list(state.log),
            "model": models.snapshot(model) if curriculum.stale else state.phase_best,
            "phase_best": state.phase_best,
            "selected": state.selected,
            "optimizer": optimizer,
            "scaler": state.scaler.state_dict(),
        }
        line["seconds"] = round(line["seconds"] + time.perf_counter() - start, 3)
        self.pending = self.thread.submit(self._write, last | self.fixed)

    def _write(self, last: dict[str, Any]) -> None:
        log, run = last["log"], self.run
        run.save("last.pt", last)  # first, so that no model.pt is left that cannot be continued
        # A frozen run has only its head here, and writes its whole model at the end.
        if train.best_epoch(log, run.args.select) is log[-1] and not run.args.freeze:
            _save_model("model.pt", last["selected"], log[-1], last["seen"], run)
        run.save("log.jsonl", "".join(map(files.to_json, log)))


def save_selected(state: train.State, seen: dict[str, Tensor], run: Run) -> None:
    """Write the log and the models afresh, since a kill may have come between an epoch's files."""
    run.save("log.jsonl", "".join(map(files.to_json, state.log)))
    selected = train.best_epoch(state.log, run.args.select)
    _save_model("model.pt", state.selected, selected, seen, run)
    if (last := train.best_epoch(state.log, "last-phase")) is not selected:
        _save_model("model-last-phase.pt", state.phase_best, last, seen, run)
