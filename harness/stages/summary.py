"""What a run says about its result, and metrics.json."""

import sys
from typing import Any

import numpy as np

from .. import files, terminal, train
from ..grading import baseline
from ..runs import records, run_folder
from ..runs.records import Results, Row, Scores
from ..runs.run import Run

NAMES, show = terminal.NAMES, terminal.show
RECOMMENDED = (
    "--backbone timm:convnext_tiny.fb_in1k --protocol std-a --mix none --crop-scale 0.6 "
    "--monitor qwk --epochs 15"
)


def finish(results: Results, run: Run) -> None:
    """Write metrics.json, which marks the run as finished, and print the test metrics."""
    # A resumed run does not repeat every check, so config.json keeps the first start's warnings.
    notes = list(dict.fromkeys(run_folder.read_config(run.folder)["warnings"] + run.warnings))
    is_fold = run.args.fold_count and run.args.fold is not None  # the pooled metrics are to be read
    advice = [] if is_fold else warnings_about(results["test"], run)
    if "held_out" in results and advice:
        advice = [f"in the pooled folds, {text}" for text in advice]
    elif "held_out" in results:
        found = warnings_about(results["held_out"], run)
        advice = [f"on the named test split, {text}" for text in found]
    notes += advice
    about = Results(classes=run.classes, demo=run.args.demo, warnings=notes, skipped=[])
    if run.args.new_patients:
        results = results | Results(new_patients=True)
    run.save("metrics.json", files.to_json(about | results, indent=2))
    if is_fold:
        print(f"Test: {format_headline(results['test'])}")
        return
    for text in advice:
        print(f"warning: {text}", file=sys.stderr)
    if "held_out" in results:
        print("\nThe named test split, graded by the mean of the folds' models:")
        print(format_scores(results["held_out"], run.classes))
    pooled = "\nAll folds pooled, each tested on data that it had not seen:"
    print(pooled if "folds" in results else "")
    print(format_scores(results["test"], run.classes))
    if run.args.new_patients:
        print("With --new-patients, the test patients' ids were not compared with the model's.")
    count = f"{len(notes)} warning(s)" if notes else "No warnings"
    print(f"{count}. All metrics and warnings: {run.folder / 'metrics.json'}")
    trained = run.folder if run.args.fold_count else run.folder / "model.pt"
    model = trained if run.args.training else run.args.checkpoint
    predict = ["--stage", "predict", "--checkpoint", model, "--data", "FOLDER"]
    if run.args.stage == "quality":
        grade = terminal.command("train", "--stage", "mes", "--quality", model)
        print(f"To train the grader: {grade}")
    if model:
        print(f"To apply the model:  {terminal.command('train', *predict)}")
    print(f"To write its report: {terminal.command('report', run.folder)}")


def format_headline(split: Scores) -> str:
    figures = records.flatten(records.headline(split))
    keys = [key for key in terminal.worth_showing(figures["confusion"]) if key in terminal.HEADLINE]
    return ", ".join(f"{NAMES[key]} {show(figures[key])}" for key in keys)


def print_phase(log: list[train.Line], unit: str) -> None:
    """One line for the phase that has just ended."""
    how = ", from pooled probabilities" if unit == "procedures" else ""
    phase = [line for line in log if line["phase"] == log[-1]["phase"]]
    best = train.best_epoch(phase, "best")
    monitor = best["ranked_by"]
    score = show(best["val_qwk"] if monitor == "qwk" else best["val_accuracy"])
    print(
        f"Phase {best['phase']}: {len(phase)} epoch(s) on {best['frames']} {unit}. "
        f"Best validation {NAMES[monitor]}{how}: {score}, in epoch {best['epoch']}."
    )


def print_selection(results: Results, run: Run) -> None:
    line = run_folder.read_log(run.folder)[results["selected"]["epoch"] - 1]
    chosen = train.describe(line, run.classes)
    print(f"Selected {chosen}. Validation: {format_headline(results['val'])}")


def print_thresholds(val: list[Row]) -> None:
    """For a quality model, so that --tau can be chosen without the test split."""
    clean, noisy = ([r["quality"] for r in val if r["label"] == c] for c in ("clean", "noisy"))
    if clean and noisy:
        print(f"\nOn the validation frames ({len(clean)} clean, {len(noisy)} noisy):")
        print("  --tau  clean frames kept  noisy frames caught")
        for tau in (0.3, 0.4, 0.5, 0.6, 0.7):
            kept, caught = np.mean(np.array(clean) >= tau), np.mean(np.array(noisy) < tau)
            print(f"{tau:7}{kept:19.0%}{caught:21.0%}")


def warnings_about(test: Scores, run: Run) -> list[str]:
    """Warnings for a model that is at chance, or clearly worse than the baseline."""
    test, classes, found = records.headline(test), run.classes, []
    if records.at_chance(test):
        name = "QWK" if len(run.classes) > 2 else "kappa"
        found.append(
            f"the model is not shown to be better than chance: its test {name} of "
            f"{records.show_with_interval(test, 'qwk')} is not clearly above zero."
        )
    answer, constant = baseline.commonest(test["confusion"], classes)
    worse = [
        f"{NAMES[key]} is {show(records.flatten(test)[key])} against {show(constant[key])}"
        for key in ("accuracy", "mae")
        if key in terminal.worth_showing(run.classes)
        and baseline.verdict(test, key, classes) == "worse"
    ]
    if worse:
        found.append(
            "the model is clearly worse than always answering the commonest grade, "
            f"{run.classes[answer]}: its test {', and its '.join(worse)}."
        )
    if found:
        found[-1] += f" Do not rely on it. {_remedy(run)}"
    return found


def _remedy(run: Run) -> str:
    """The README gives the same advice."""
    args = run.args
    if args.predictions:
        return "Check that each p_ column belongs to the grade in its name."
    if not args.training:
        return "Try fine-tuning it on frames like these."
    if args.weights == "none":
        return "It began from random weights, so pass pretrained --weights."
    if args.balance:
        return "--balance lowers the accuracy when some grades are rare, so try without it."
    if args.stage == "quality":
        return "Label more frames as clean or noisy, and train again."
    if args.procedure_labels:
        return "Add procedures, or grade frames with --stage review and train on those."
    if args.freeze:
        return f"Fine-tune instead: leave out --freeze and --weights, and pass {RECOMMENDED}"
    start = "" if args.weights == "imagenet" else ", in place of your --weights or --checkpoint,"
    return f"Add frames. The recommended flags for a small set{start} are {RECOMMENDED}"


def format_scores(test: Scores, classes: list[Any]) -> str:
    """The main metrics of the `test` part of metrics.json, beside the baseline's."""
    raters, test = test.get("raters"), records.headline(test)
    answer, constant = baseline.commonest(test["confusion"], classes)
    counted = f"{test['n']} {test['unit']}"
    counted += f", with {test['ungraded']} more ungraded" if test.get("ungraded") else ""
    lines = [
        f"Test metrics on {counted} [95% interval, resampling {test['resampled']}]",
        f"  {'':21}{'the model':25}always answering {classes[answer]}",
    ]
    for key in terminal.worth_showing(classes):
        if key in (*terminal.HEADLINE, "mae"):
            lines.append(
                f"  {NAMES[key]:21}{records.show_with_interval(test, key):25}{show(constant[key])}"
            )
    if "remission" in test:
        for key in ("remission_sensitivity", "remission_specificity"):
            lines.append(f"  {NAMES[key]} {records.show_with_interval(test, key)}")
    if len(classes) <= 20:  # more are too wide for a terminal, and metrics.json has them
        lines.append("Confusion matrix (rows: truth, columns: prediction)")
        width = max(7, *(len(str(label)) + 2 for label in classes))
        for name, row in [("", classes), *zip(classes, test["confusion"], strict=True)]:
            lines.append("".join(f"{cell:>{width}}" for cell in [name, *row]))
    if part := test.get("procedures"):
        usual = show(baseline.commonest(part["confusion"], classes)[1]["accuracy"])
        lines.append(
            f"procedures: {part['n']} graded and {part['ungraded']} ungraded, accuracy "
            f"{show(part['accuracy'])} (commonest grade: {usual}), QWK {show(part['qwk'])}"
        )
    if raters:
        lines.append(
            f"raters: {raters['n']} have several grades. QWK against the other raters: "
            f"a rater {show(raters['rater_qwk'])}, the model {show(raters['model_qwk'])}, "
            f"difference {show(raters['difference'])}{terminal.brackets(raters['interval'])}\n"
            f"  That is a fair comparison only if those {test['unit']} were chosen at random."
        )
    return "\n".join(lines)
