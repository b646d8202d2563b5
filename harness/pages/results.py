"""A finished run, read back from its folder."""

from pathlib import Path
from typing import Any

from .. import InputError, data, files, settings
from ..grading import grader, procedures
from ..runs import formats, records, run_folder, run_tables
from ..runs.records import Results, Row, Scores


class Inapplicable(ValueError):
    """This kind of run has no such plot, so the page does not mention it."""


class Finished:
    """`results` is its metrics.json, with no metrics for `predict`. `every` has its predictions."""

    def __init__(
        self, folder: Path, config: dict[str, Any], results: Results, every: list[Row]
    ) -> None:
        self.folder, self.config, self.results = folder, config, results
        self.classes, self.procedures_file = results["classes"], "procedures.csv"
        self.is_quality = self.classes == data.QUALITY_CLASSES
        self.rows = [row for row in every if self._is_graded(row)]
        self.ungraded = [row for row in every if not self._is_graded(row)]  # blank or unreadable
        named = (row | {"path": procedures.frame_name(row)} for row in self.rows)
        self.test = run_tables.frames_of(named)
        self.probs = run_tables.probabilities(self.rows, self.classes)  # (test frames, K)
        self.scored = [frame for frame in self.test if frame.quality is not None]

    def _is_graded(self, row: Row) -> bool:
        return "prediction" in row and (self.is_quality or row.get("review") != "blank")

    @property
    def trainings(self) -> list[Path]:
        """The folders that hold a log and a model: the run's own, its folds', or none."""
        if "folds" in self.results:
            return run_folder.fold_folders(self.folder, len(self.results["folds"]))
        return [self.folder] if self.config["stage"] in settings.TRAINING_STAGES else []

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
        held_out = Finished(self.folder, self.config, results, self.table("held-out.csv"))
        held_out.procedures_file = "held-out-procedures.csv"
        return held_out

    def labels(self) -> Any:
        self.require_labels()
        return data.class_indices(self.test, self.classes).numpy()

    def model(self) -> Path:
        """The model that graded the frames. For a cross-validation, it is fold 0's."""
        if self.trainings:
            return self.trainings[0] / "model.pt"
        if not self.config["checkpoint"]:
            raise Inapplicable("a table of predictions comes with no model")
        path = self.checkpoint

        def repeats_answers() -> bool:
            again = grader.Grader(path, trim=self.config["trim"])([f.path for f in self.test[:32]])
            return abs(run_tables.probabilities(again, self.classes) - self.probs[:32]).max() < 1e-3

        digest = files.files_digest(run_folder.model_files(path))
        if path.exists() and not formats.is_scored_model(self.config, digest, repeats_answers):
            raise InputError(f"{path} has been replaced since it was scored")
        return path

    def graded_by_model(self) -> list[int]:
        """The positions of the frames that `model` graded."""
        first = str(self.results["folds"][0]["fold"]) if "folds" in self.results else None
        return [i for i, row in enumerate(self.rows) if row.get("fold") == first]


def read_run(folder: Path) -> Finished:
    config = run_folder.read_config(folder)
    predicted = config.get("stage") == "predict"
    if not config or not run_folder.is_finished(folder):
        last = "predictions.csv" if predicted else "metrics.json"
        raise run_folder.not_finished(
            folder / last, "training run, cross-validation, eval or predict"
        )
    try:
        results: Any = config if predicted else run_folder.read_metrics(folder)
        classes = results["classes"]
        rows = run_tables.read_rows(folder / "predictions.csv", classes)
        if predicted:
            unread = [f"Unreadable: {path}: {why}" for path, why in grader.errors(rows).items()]
            warnings = config["warnings"] + unread
            results = {"classes": classes, "demo": config["demo"], "warnings": warnings}
        run = Finished(folder, config, results, rows)
        if config["stage"] == "mes" and "folds" not in results:  # it scored its other frames too
            frames = run_tables.read_frames(folder / "frames.csv", classes)
            run.scored = [frame for frame in frames if frame.quality is not None]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{folder} has changed since its run wrote it ({error}). Restore it."
        ) from error
    return run
