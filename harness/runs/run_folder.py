"""A run's folder: its files, its state, and when it may be written."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .. import InputError, data, files, settings, terminal
from ..settings import Settings
from . import formats
from .records import Results

FIGURES = (
    *("curves", "confusion", "quality", "frames", "tsne", "mistakes"),
    *("roc", "reliability", "suspects", "timelines", "occlusion", "unfamiliar"),
)
# The files that --overwrite removes. metrics.json, which marks a run as finished, goes first, and
# config.json, which marks the folder as ours, goes last.
FILES = (
    *("metrics.json", "last.pt", "model.pt", "model-last-phase.pt"),
    *("log.jsonl", "frames.csv", "predictions.csv", "procedures.csv", "suspects.csv"),
    *("held-out.csv", "held-out-procedures.csv", "grades-by-rater.csv", "review.html"),
    *("unfinished.jsonl", "digests.json", "probabilities.npz", "model.onnx", "report.html"),
    *(f"figures/{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")),
    *("val-procedures.csv", "ancestors.json", "config.json"),
)
_BEFORE_TRAINING = {"config.json", "frames.csv", "digests.json", "ancestors.json"}
_RESULTS = {"metrics.json", "model.onnx", "review.html"}  # of the stages that cannot be resumed
_START_AGAIN = (
    "To start again, choose another --out. Or, except with ablate.py, pass --overwrite in place of "
    "--resume."
)
# --overwrite would replace the other folds too.
_TRAIN_FOLD_AGAIN = "Delete {}, and repeat the command that trained the folds, with --resume."
_FOLD_FILES = {  # by the entry of a fold's metrics.json that holds the file's digest
    "model_digest": "model.pt",
    "frames_digest": "frames.csv",
    "predictions_digest": "predictions.csv",
}


def read_config(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, or nothing if no run of ours is there."""
    with suppress(OSError, ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        if isinstance(config, dict) and config.get("format") == "cloe":
            return formats.config(config)
    return {}


def read_metrics(folder: Path) -> Results:
    """A finished run's metrics.json."""
    file = folder / "metrics.json"
    try:
        results = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise not_finished(file, "training run, cross-validation or eval") from None
    except ValueError:
        results = None
    if not (isinstance(results, dict) and results.keys() >= {"classes", "warnings", "test"}):
        raise InputError(f"{file} is empty or damaged. Restore it, or repeat that run.")
    return formats.results(results)


def not_finished(file: Path, kinds: str) -> InputError:
    """For a folder that lacks the `file` that its run writes last."""
    remedy = f"Pass the folder of a finished {kinds}. A study holds one for each of its runs."
    if read_config(file.parent).get("stage") in settings.RESUMABLE:
        remedy = "That run is not finished. Repeat the command that began it, with --resume."
    return InputError(f"there is no {file}. {remedy}")


def read_log(folder: Path) -> list[dict[str, Any]]:
    config, lines = read_config(folder), (folder / "log.jsonl").read_text().splitlines()
    return [formats.log_line(json.loads(line), config) for line in lines]


def read_pixels(folder: Path, frames: Sequence[data.Frame]) -> dict[str, set[int]]:
    """The digest of each of a run's frames, by path, if the run recorded them."""
    file = folder / "digests.json"
    return formats.pixels(frames, json.loads(file.read_bytes()) if file.exists() else ())


def is_finished(folder: Path) -> bool:
    if read_config(folder).get("stage") == "predict":
        return (folder / "predictions.csv").exists() and not (folder / "unfinished.jsonl").exists()
    return (folder / "metrics.json").exists()


def fold_folders(top: Path, count: int | None = None) -> list[Path]:
    """The folders of a cross-validation's `count` folds. With no count, of those that have begun.

    A user's copy of a fold, such as fold-0-keep, is never among them.
    """
    if count is not None:
        return [top / f"fold-{number}" for number in range(count)]
    configs = {folder: read_config(folder) for folder in sorted(top.glob("fold-*"))}
    return [
        folder
        for folder, config in configs.items()
        if config.get("fold_count") and folder.name == f"fold-{config['fold']}"
    ]


def fold_digests(fold: Path) -> Any:
    return {key: files.files_digest([fold / name]) for key, name in _FOLD_FILES.items()}


def check_fold(fold: Path) -> None:
    """Refuse a finished fold whose files are not those that it wrote."""
    recorded = read_metrics(fold)
    for key, name in _FOLD_FILES.items():
        file = fold / name
        if not file.exists() or recorded.get(key) not in (None, files.files_digest([file])):
            raise InputError(
                f"{file} is missing, or is not the file that this fold wrote. Restore it if you "
                f"can. If not: {_TRAIN_FOLD_AGAIN.format(fold)}"
            )


def is_cross_validation(folder: Path) -> bool:
    config = read_config(folder)
    return bool(config.get("fold_count")) and config["fold"] is None


def model_in(path: Path) -> Path:
    """A single run's folder stands for its model.pt."""
    return path / "model.pt" if (path / "model.pt").is_file() else path


def model_files(path: Path) -> list[Path]:
    """The file that `path` is, or a cross-validation's models."""
    if is_cross_validation(path):
        return [fold / "model.pt" for fold in fold_folders(path)]
    return [path] if path.is_file() else []


def inputs_of(config: dict[str, Any]) -> list[Path]:
    """The files that a command reads, by its settings."""
    names = [config.get(key) for key in ("data", "quality", "checkpoint", "weights", "folds")]
    names += [name for key in ("grades", "key", "skip_graded") for name in config.get(key) or ()]
    return [file for name in names if name for file in model_files(Path(name))]


def spare_inputs(out: Path, doomed: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse to go on if some of the files, which are about to be removed, are inputs."""
    if both := {file.resolve() for file in doomed if file.exists()} & {p.resolve() for p in inputs}:
        raise InputError(
            f"--out {out} holds one of this command's inputs, {min(both)}, which would be "
            "removed. Copy it elsewhere, or choose another folder."
        )


def files_in(folders: Iterable[Path]) -> list[Path]:
    return [folder / name for folder in folders for name in FILES]


def newest_quality_model(root: Path, demo: bool) -> Path | None:
    """The model of the last quality run to finish under `root`, of the demo or of real data."""
    found = []
    for folder in root.glob("quality*"):
        config = read_config(folder)
        whole = is_finished(folder) and not config.get("fold_count")
        if whole and config.get("stage") == "quality" and config["demo"] == demo:
            found.append(((folder / "metrics.json").stat().st_mtime_ns, folder / "model.pt"))
    return max(found)[1] if found else None


def default_folder(base: Path, resume: bool) -> Path:
    """`base`, with a number added if it exists. To `resume`, the highest existing number."""
    if not base.exists():
        return base
    names = (re.fullmatch(re.escape(base.name) + r"-(\d+)", n) for n in os.listdir(base.parent))
    last = max((int(found[1]) for found in names if found), default=1)
    number = last if resume else last + 1
    return base if number == 1 else base.with_name(f"{base.name}-{number}")


def folder_for(args: Settings) -> Path:
    return args.out or default_folder(args.default_out, args.resume)


def check(out: Path, args: Settings) -> None:
    """Refuse a folder in which this command would harm a run, a user's file or its own input."""
    stage, config = args.stage, read_config(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Pass a folder.")
    if (out / "key.csv").exists() and (args.overwrite or stage == "review"):
        raise InputError(
            f"--out {out} holds a key.csv, without which the grades from its page cannot be read. "
            "Choose another folder."
        )
    if args.overwrite:
        spare_inputs(out, files_in([out, *fold_folders(out)]), inputs_of(vars(args)))
    present = [file for file in files_in([out]) if file.exists()]
    if not present:
        return
    earlier, folds = config.get("stage"), config.get("fold_count")
    was_training = earlier in settings.TRAINING_STAGES
    kept = {file.name for file in files_in([out, *fold_folders(out)]) if file.exists()}
    if was_training and kept <= _BEFORE_TRAINING:
        return  # it ended before its first epoch, so there is nothing to lose
    if earlier == stage and stage not in settings.RESUMABLE and not kept & _RESULTS:
        return  # nor is there here
    # Only its own cross-validation may replace a fold, and no single fold replaces them all.
    is_whole = config.get("fold") is None and args.fold is None
    replaced = args.overwrite and (args.fold_count or not folds or is_whole)
    if earlier is None:
        why = f"holds a {present[0].name}, but no readable config.json of a CLoE run. Choose"
    elif was_training and not args.training:
        why = f"holds a training run, which {stage} never replaces. Choose"
    elif args.training and args.demo and not config["demo"]:
        why = "holds a real run, which the demo never replaces. Pass your --data, or choose"
    elif not (args.resume or args.overwrite):
        spare_inputs(out, present, inputs_of(vars(args)))  # --overwrite would be refused for this
        can_resume = stage in settings.RESUMABLE and folds == args.fold_count
        why = (
            f"already holds a run. Add {'--resume or ' if can_resume else ''}--overwrite, or choose"
        )
    elif folds != args.fold_count and not replaced:
        how = f"with {_folds_flag(config)}" if folds else "without --folds"
        why = f"holds a run made {how}. To go on with it, pass the same flags. Otherwise choose"
    else:
        return
    raise InputError(f"--out {out} {why} another folder.")


def _folds_flag(config: dict[str, Any]) -> str:
    return terminal.quoted("--folds", config["folds"] or config["fold_count"])


def has_begun(out: Path) -> bool:
    """Whether `out` holds something to resume. A training run must have saved an epoch."""
    config, has = read_config(out), {name for name in FILES if (out / name).exists()}
    if config.get("stage") not in (None, *settings.TRAINING_STAGES):
        return True
    if has <= _BEFORE_TRAINING:
        return False
    if is_cross_validation(out):
        flags = f"{_folds_flag(config)} --out {terminal.quoted(out)}"
        raise InputError(f"{out} holds a cross-validation. To go on with it, add: {flags}")
    if "frames.csv" not in has or not has & {"last.pt", "metrics.json"}:
        lost = "last.pt" if "frames.csv" in has else "frames.csv"
        remedy = _TRAIN_FOLD_AGAIN.format(out) if config.get("fold_count") else _START_AGAIN
        raise InputError(f"cannot resume {out}: it has no {lost}.\n{remedy}")
    return True


def refuse_changes(out: Path, changes: list[str]) -> None:
    if changes:
        lines = [f"cannot resume {out}:", *changes]
        raise InputError("\n  ".join(lines) + f"\nUndo that, to resume. {_START_AGAIN}")


def clear(out: Path, names: Iterable[str] = FILES) -> None:
    for name in names:
        (out / name).unlink(missing_ok=True)


def clear_folds(top: Path, held: Path | None = None) -> None:
    """Remove the folds' runs, unless one is running. `held` is our own, and stays."""
    folds = [fold for fold in fold_folders(top) if fold != held]
    with ExitStack() as locks:
        for fold in folds:
            locks.enter_context(files.lock(fold))
        if folds:
            clear(top, ["metrics.json"])  # first, or a kill would leave it looking finished
        for fold in folds:
            clear(fold)
    for fold in folds:
        files.remove_if_empty(fold)
