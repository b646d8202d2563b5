"""What a report says in sentences, for a reader who knows no machine learning."""

from collections import Counter
from typing import Any

from .. import InputError, files, terminal
from ..grading import baseline, procedures, unfamiliar
from ..runs import records, run_folder
from ..runs.records import Scores
from . import entries
from .results import Finished, read_run

QWK = (
    "QWK (quadratic weighted kappa) measures agreement with the labels: 1 is perfect, 0 is no "
    "better than chance, and a mistake counts more the further off it is."
)
MAYO = "On the Mayo scale, grade 0 is normal or inactive, 1 is mild, 2 moderate and 3 severe."
FRAME_REASONS = {
    "blank": "blank, with no picture to grade",
    "quality": "noisy, which means too soiled or blurred to grade",
    "uncertain": "uncertain, since the model cannot rule out a clearly different grade",
    "unfamiliar": "unfamiliar, which means unlike the frames that the model learned from",
}


def plain_words(run: Finished) -> list[str]:
    """The opening sentences: what the run's results support, and what they do not."""
    said = _of_prediction(run) if "test" not in run.results else _of_test(run.final())
    if share := unfamiliar.summary(run.final().rows):
        said.append(f"{share}: they are unlike the frames that the model learned from.")
    if "held_out" in run.results:
        folds = records.headline(run.figures())
        said.append(
            "All of that is about the named test split. In the cross-validation's own folds, which "
            f"most plots show, the model agrees for {_share(folds, 'accuracy')} of {folds['n']:,} "
            f"{folds['unit']}."
        )
    if run.classes == [0, 1, 2, 3]:
        said.append(MAYO)
    if run.is_quality:
        about = (
            "This model does not grade disease. It sorts frames into clean and noisy (too poor a "
            "view to grade), and its probabilities are not calibrated."
        )
        said.insert(0, about)
    return said


def _of_prediction(run: Finished) -> list[str]:
    said = []
    if listed := entries.read(run):
        flagged = [entry.name for entry in listed if entry.reasons]
        count = len(flagged)
        names = f": {', '.join(flagged)}" if 0 < count <= 5 else ""
        need = "needs" if count == 1 else "need"
        said.append(f"{count} of {len(listed)} procedures {need} a person{names}.")
        if unsure := sum(entry.mostly_uncertain and not entry.reasons for entry in listed):
            said.append(f"In {unsure} more, the model is uncertain of most frames.")
    counted = run.rows if run.is_quality else filter(procedures.is_usable, run.rows)
    grades, word = Counter(row["prediction"] for row in counted), "" if run.is_quality else "grade "
    counts = ", ".join(f"{grades[g]:,} as {word}{g}" for g in run.classes if grades[g])
    frames = run.rows + [row for row in run.ungraded if "error" not in row]
    usable = f"{grades.total():,} usable ones" if grades.total() < len(frames) else "them"
    said.append(f"The model looked at {len(frames):,} frames, and judged {usable}: {counts}.")
    marked = Counter(row["review"] for row in frames if "review" in row)
    for reason in filter(marked.get, ("blank", "quality", "uncertain")):
        said.append(f"{marked[reason]:,} frame(s) are {FRAME_REASONS[reason]}.")
    if not any("distance" in row for row in frames):
        said.append(unfamiliar.UNCHECKED)
    return [*said, "Every frame's result is in predictions.csv, in the folder of this report."]


def of_model(run: Finished) -> tuple[list[str], list[str], list[str]]:
    """For a prediction: sentences on the model, those on its own test, and its run's warnings."""
    model = run.checkpoint
    said = [f"The model is {model.parent.name}/{model.name}."]
    if run.config.get("quality"):
        said.append(f"Noisy frames were found with {run.config['quality']}.")
    elif not (run.is_quality or run.scored):
        said.append("No quality model was used, so frames with a poor view count like any other.")
    folder = model.parent if model.name == "model.pt" else model
    same = run.config.get("checkpoint_digest") == files.files_digest(run_folder.model_files(model))
    if not (same and run_folder.read_config(folder) and run_folder.is_finished(folder)):
        said.append("The model's test result is not at hand, so we cannot say how good it is.")
        return said, [], []
    try:
        tested = read_run(folder)
    except InputError:  # its tables name patients, so they may have been deleted
        tested = Finished(
            folder, run_folder.read_config(folder), run_folder.read_metrics(folder), []
        )
    said.append("The figures below are from the model's own test, and not from this data:")
    return said, _of_test(tested.final()), tested.results["warnings"]


def _share(test: Scores, key: str) -> str:
    ends = (test["intervals"] or {}).get(key)
    around = " (95% confidence interval {:.0%} to {:.0%})".format(*ends) if ends else ""
    return f"{records.flatten(test)[key]:.0%}{around}"


def _verdict(test: Scores, name: str, classes: list[Any]) -> str:
    how = baseline.verdict(test, name, classes)
    if not how:
        return "The model is not shown to do better."
    least = min(map(abs, baseline.lead(test, name, classes) or ()))
    margin = f"{least:.2f} grades" if name == "mae" else f"{100 * least:.1f} percentage points"
    return f"The model is clearly {how} than that: by {margin} or more, with 95% confidence."


def _counts(test: Scores, unit: str) -> str:
    graded, ungraded = test["n"], test.get("ungraded", 0)
    wrong = graded - sum(row[i] for i, row in enumerate(test["confusion"]))
    said = (
        f"Of {graded + ungraded:,} test {unit}, {graded:,} were graded, {wrong:,} of them wrongly"
    )
    if not ungraded:
        return f"{said}."
    why = "are blank" if unit == "frames" else "lack usable frames"
    return f"{said}, and {ungraded:,} were not graded. Those {why}, and count in no result here."


def _scores(split: Scores, classes: list[Any]) -> list[str]:
    """How a model did on one split, beside the baseline and the readers."""
    test = records.headline(split)
    _, constant = baseline.commonest(test["confusion"], classes)
    said = [
        f"The model agrees with the label for {_share(test, 'accuracy')} of the graded test "
        f"{test['unit']}. {_counts(test, test['unit'])}",
        f"Always giving the commonest label would agree for {constant['accuracy']:.0%}. "
        + _verdict(test, "accuracy", classes),
    ]
    if len(test["confusion"]) > 2:
        said += [
            f"On average the model is off by {test['mae']:.2f} grades. The commonest label would "
            f"be off by {constant['mae']:.2f}. {_verdict(test, 'mae', classes)}",
            f"Its QWK is {terminal.show(test['qwk'])}. {QWK}",
        ]
    if raters := split.get("raters"):
        low, high = raters["interval"] or (0, 0)
        how = "clearly more than" if low > 0 else "clearly less than" if high < 0 else ""
        said.append(
            f"The model agrees with the readers {how} they agree with each other."
            if how
            else "The test cannot tell whether the model agrees with the readers more or less than "
            "they agree with each other."
        )
    return said


def _of_test(run: Finished) -> list[str]:
    test = records.headline(run.figures())
    said = _scores(run.figures(), run.classes)
    if "held_out" in run.results:
        said[0] = f"On the named test split: {said[0]}"
    listed = entries.read(run)
    caveat = f" {entries.TOO_BRIEF}" if listed and entries.are_brief(listed) else ""
    if run.by_procedure:
        said[0] += caveat
    elif "procedures" in test:
        said.append(_counts(test["procedures"], "procedures") + caveat)
    if skipped := run.results.get("skipped"):
        said.append(f"{len(skipped):,} file(s) could not be read, and were left out of the run.")
    if "raters" in run.figures() or (run.folder / "grades-by-rater.csv").exists():
        tie = "noisy" if run.is_quality else "the higher one"
        said.append(
            f"Where several readers graded, the label is their middle grade, and {tie} in a tie."
        )
    if "held_out" in run.results:
        said.append(
            "This test data was set aside before training. Several models graded it together."
        )
    elif "folds" in run.results:
        said.append(
            f"This is a {len(run.results['folds'])}-fold cross-validation: each part of the data "
            "was tested by a model that had not learned from it."
        )
    if None not in test.get("remission", {"none": None}).values():
        said.append(
            f"The model recognises {_share(test, 'remission_sensitivity')} of the {test['unit']} "
            f"in remission (Mayo 0-1), and {_share(test, 'remission_specificity')} of the others."
        )
    if "coverage" in test:
        said.append(
            f"It also gives each frame a range of plausible grades, its grade interval. That "
            f"contains the label for {_share(test, 'coverage')} of the frames, and spans "
            f"{test['width']:.1f} of the {len(run.classes)} grades on average."
        )
    if run.by_procedure:
        said.append("The labels describe whole procedures, so single frames were not tested.")
    if test["resampled"] != "patients":
        said.append("No patients are known. If some appear twice, these results look too good.")
    elif run.test:
        count = len({frame.patient or frame.path.partition("#t=")[0] for frame in run.test})
        few = ", and with so few the confidence intervals are wide" if count < 30 else ""
        said.append(f"The test data comes from {count:,} patient(s){few}.")
    if run.config.get("predictions"):
        said.append(
            "The predictions came as a table, so nothing has checked that these patients are new "
            "to the model."
        )
    elif run.results.get("new_patients"):
        said.append(
            "The person who ran this test stated that its patients are new to the model "
            "(--new-patients), so their ids were not compared."
        )
    return [*said, "This holds for data like this, and not for another hospital or endoscope."]
