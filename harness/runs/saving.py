"""What a run saves. docs/files.md describes the files."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import InputError, cloe, data, files, models, train
from ..settings import Settings
from . import run_folder, run_tables, same_run, source
from .run import Run

JOINING_SECONDS = 120  # how long a fold waits for others that are beginning
_OPTIONAL = ("demo", "trim", "no_trim", "coverage", "freeze", "share")  # in model.pt


def lock_run(held: ExitStack, run: Run) -> Path:
    """Lock the run's folder until `held` closes, and see that this command may write there."""
    # Another command may have taken the default folder since this one chose it.
    out = run.folder if run.args.resume or run.args.fold_count else run_folder.folder_for(run.args)
    held.enter_context(files.lock(out))
    run_folder.check(out, run.args)  # now nobody else can change the folder
    return out


def full_config(run: Run, **found: Any) -> dict[str, Any]:
    """With digests of the model files that the flags name, to notice if one is replaced."""
    config, quality = run.config(**found), run.args.quality
    names = ["checkpoint", "weights"]
    # A table's scores are compared in frames.csv instead, if the run has its scores there.
    in_frames = run.args.training and not run.args.procedure_labels
    if quality and (quality.suffix in (".pt", "") or not in_frames):
        names.append("quality")
    for name in names:
        if named := run_folder.model_files(Path(config[name] or "-")):
            config[f"{name}_digest"] = files.files_digest(named)
    return config


def runs_beside(run: Run, peers: Sequence[Path]) -> list[Path]:
    """The folds and the runs of its study that a new run joins."""
    if not run.args.fold_count:
        return list(peers)
    replaces_folds = run.args.overwrite and "fold" not in run.args.given
    tops = peers if replaces_folds else [run.folder.parent, *peers]
    folds = [fold for top in tops for fold in run_folder.fold_folders(top)]
    return [fold for fold in folds if fold != run.folder and run_folder.has_begun(fold)]


def check_code(planned: Sequence[Path], args: Settings) -> None:
    """If some of a command's runs or folds would be refused as new code, say so before any work."""
    begun = list(filter(run_folder.has_begun, planned)) if args.resume else []
    for other in begun if len(begun) < len(planned) and not args.allow_new_code else ():
        source.check_joining(other, run_folder.read_config(other), allow=False)


def start_training(
    config: dict[str, Any],
    frames: list[data.Frame],
    pixels: same_run.Digests,
    folds: dict[str, int],
    peers: Sequence[Path],
    run: Run,
) -> None:
    """`start`, once the run is known to match the other folds and the other runs of its study."""
    ours = same_run.describe(config, frames, pixels)
    for peer in peers:
        other = peer / run.folder.name if run.args.fold_count else peer
        if run_folder.has_begun(other):
            same_run.check_paired(other, run.folder, ours, beginning=True)
    if run.args.fold_count:
        _join_folds(run.folder.parent, ours, folds, run)
    start(config, run)
    run.save("frames.csv", run_tables.format_frames(frames))
    run.save("digests.json", files.to_json([digest for digest, _ in pixels]))


def continue_training(run: Run) -> None:
    """Tidy up after the kill, and record the code if it is not the one that began the run."""
    _remove_partial_files(run.folder)
    stored = json.loads((run.folder / "config.json").read_bytes())
    if stored.get("resumed_with", stored.get("code")) != source.current():
        stored["resumed_with"] = source.current()
        run.save("config.json", files.to_json(stored, indent=2))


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


def _remove_partial_files(out: Path) -> None:
    for name in run_folder.FILES:
        for stale in out.glob(f".{name}.*.tmp"):  # left by a kill during a write
            stale.unlink()


def _join_folds(top: Path, ours: same_run.Description, folds: dict[str, int], run: Run) -> None:
    """Before a fold begins, check that it matches the others, and remove the pooled results."""
    # Other folds may be reading config.json, so that one is replaced and not removed.
    pooled = [name for name in run_folder.FILES if name != "config.json"]
    inputs = run_folder.inputs_of(ours.settings)
    run_folder.spare_inputs(top, [top / name for name in pooled], inputs)
    # A command for all folds holds this lock throughout. Those for one fold take turns.
    one_fold = "fold" in run.args.given
    with files.lock(top, JOINING_SECONDS) if one_fold else nullcontext():
        if run.args.overwrite and not one_fold and run.args.fold == 0:
            run_folder.clear_folds(top, held=run.folder)
        same_run.check_folds(run.folder, ours, folds)
        run_folder.clear(top, pooled)
        config: dict[str, Any] = ours.settings | {"fold": None, "out": top, "warnings": []}
        files.write_text(top / "config.json", files.to_json(config, indent=2))


def _save_model(
    name: str, weights: dict[str, Tensor], line: train.Line, past: dict[str, Any], run: Run
) -> None:
    view = data.Preprocess(run.args.image_size, run.args.mean, run.args.std)
    contents = train.model_file(weights, line, run.classes, view, run.args)
    run.save(name, contents | {key: getattr(run.args, key) for key in _OPTIONAL} | past)


class EpochWriter:
    """Writes an epoch's files while the next epoch trains. At most one write is pending."""

    def __init__(self, pixels: same_run.Digests, past: dict[str, Any], run: Run) -> None:
        self.run, self.past = run, past  # see lineage.record
        self.fixed = {
            "digests": torch.tensor([digest for digest, _ in pixels]),
            "seen": past["seen"],
        }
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
            _save_model("model.pt", last["selected"], log[-1], self.past, run)
        run.save("log.jsonl", "".join(map(files.to_json, log)))


def save_selected(state: train.State, past: dict[str, Any], run: Run) -> None:
    """Write the log and the models afresh, since a kill may have come between an epoch's files."""
    run.save("log.jsonl", "".join(map(files.to_json, state.log)))
    selected = train.best_epoch(state.log, run.args.select)
    _save_model("model.pt", state.selected, selected, past, run)
    if (last := train.best_epoch(state.log, "last-phase")) is not selected:
        _save_model("model-last-phase.pt", state.phase_best, last, past, run)
