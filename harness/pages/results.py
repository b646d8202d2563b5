"""A finished run, read back from its folder."""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .. import InputError, data, files, settings
from ..grading import ensemble, grader, procedures
from ..networks import checkpoints
from ..runs import records, run_folder, run_tables
from ..runs.records import Results, Row, Scores


class Inapplicable(ValueError):
    """This kind of run has no such plot, so the page does not mention it."""


@dataclass
class Finished:
    folder: Path
    config: dict[str, Any]
    results: Results  # metrics.json. For `predict`, it has no metrics.
    test: list[data.Frame]
    probs: Any  # (test frames, K)
    scored: list[data.Frame]  # the frames that have a quality score
    rows: list[Row] = field(default_factory=list)  # of predictions.csv, as in `test`
    ungraded: list[Row] = field(default_factory=list)  # its blank and unreadable frames
    procedures_file: str = "procedures.csv"

    @property
    def classes(self) -> list[Any]:
        return self.results["classes"]

    @property
    def trainings(self) -> list[Path]:
        """The folders that hold a log and a model: the run's own, its folds', or none."""
        if "folds" in self.results:
            return run_folder.fold_folders(self.folder, len(self.results["folds"]))
        return [self.folder] if self.config["stage"] in settings.TRAINING_STAGES else []

    @property
    def is_quality(self) -> bool:
        return self.classes == data.QUALITY_CLASSES

    @property
    def by_procedure(self) -> bool:
        """Whether the labels describe whole procedures, and no single frame."""
        return "test" in self.results and records.headline(self.figures())["unit"] == "procedures"

    def require_labels(self) -> None:
        if "test" not in self.results or self.by_procedure:
            raise Inapplicable("this run has no frame labels")

    def figures(self) -> Scores:
        if "test" not in self.results:
            raise Inapplicable("`predict` scores no labels")
        return self.results["test"]

    def table(self, name: str, key: str = "path") -> list[Any]:
        """The rows of one of the run's tables, or none if it has no such table."""
        file = self.folder / name
        return run_tables.read_rows(file, self.classes, key) if file.exists() else []

    @property
    def checkpoint(self) -> Path:
        """A relative path began where the command was typed, which is mostly above its folder."""
        path = Path(self.config["checkpoint"])
        places = (above / path for above in self.folder.resolve().parents)
        return next(filter(Path.exists, places), path)

    def final(self) -> "Finished":
        """The result to report. For a cross-validation with a named test split, that split's."""
        if "held_out" not in self.results:
            return self
        results = self.results | {"test": self.results["held_out"]}
        held_out = _with_rows(replace(self, results=results), self.table("held-out.csv"))
        return replace(held_out, procedures_file="held-out-procedures.csv")

    def labels(self) -> Any:
        self.require_labels()
        return data.class_indices(self.test, self.classes).numpy()

    def model(self) -> tuple[torch.nn.Module, checkpoints.About]:
        """The model that graded the frames. For a cross-validation, it is fold 0's."""
        if self.trainings:
            return checkpoints.load_model(self.trainings[0] / "model.pt")
        path = self.checkpoint
        loaded = ensemble.load(path)
        if "checkpoint_digest" in self.config:
            same = self.config["checkpoint_digest"] == files.files_digest(
                run_folder.model_files(path)
            )
        else:  # with no digest, see whether the model repeats its answers
            again = grader.Grader(path, trim=self.config["trim"])(
                [frame.path for frame in self.test[:32]]
            )
            same = abs(run_tables.probabilities(again, self.classes) - self.probs[:32]).max() < 1e-3
        if not same:
            raise InputError(f"{path} has been replaced since it was scored")
        return loaded

    def graded_by_model(self) -> list[int]:
        """The positions of the frames that `model` graded."""
        first = str(self.results["folds"][0]["fold"]) if "folds" in self.results else None
        return [i for i, row in enumerate(self.rows) if row.get("fold") == first]


def read_run(folder: Path) -> Finished:
    config = run_folder.read_config(folder)
    predicted = config.get("stage") == "predict"
    if not config or not run_folder.is_finished(folder):
        last = "predictions.csv" if predicted else "metrics.json"
        raise InputError(
            f"there is no {folder / last}. Pass the folder of a finished training run, "
            "cross-validation, eval or predict. --resume finishes a run that was broken off."
        )
    try:
        results: Any = config if predicted else run_folder.read_metrics(folder)
        classes = results["classes"]
        rows = run_tables.read_rows(folder / "predictions.csv", classes)
        if predicted:
            unread = [f"Unreadable: {path}: {why}" for path, why in grader.errors(rows).items()]
            warnings = config.get("warnings", []) + unread
            results = {"classes": classes, "demo": config["demo"], "warnings": warnings}
        run = _with_rows(Finished(folder, config, results, [], None, []), rows)
        if config["stage"] == "mes" and "folds" not in results:  # it scored its other frames too
            frames = run_tables.read_frames(folder / "frames.csv", classes)
            run.scored = [frame for frame in frames if frame.quality is not None]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{folder} has changed since its run wrote it ({error}). Restore it."
        ) from error
    return run


def _with_rows(run: Finished, every: list[Row]) -> Finished:
    def is_graded(row: Row) -> bool:
        return "prediction" in row and (run.is_quality or row.get("review") != "blank")

    rows, ungraded = list(filter(is_graded, every)), list(itertools.filterfalse(is_graded, every))
    test = run_tables.frames_of(row | {"path": procedures.frame_name(row)} for row in rows)
    probs = run_tables.probabilities(rows, run.classes)
    scored = [frame for frame in test if frame.quality is not None]
    return replace(run, test=test, probs=probs, scored=scored, rows=rows, ungraded=ungraded)
