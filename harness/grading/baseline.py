"""What a model is compared with: always answering the commonest grade, and the readers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import metrics
from ..reading import raters
from ..runs.records import Scores


def commonest(confusion: Any, classes: Sequence[Any]) -> tuple[int, dict[str, float]]:
    """The commonest class of a confusion matrix, and the metrics of always answering it."""
    counts = np.sum(confusion, axis=1)
    answer = int(counts.argmax())
    constant = np.outer(counts, np.arange(len(counts)) == answer)
    return answer, {k: float(value) for k, value in metrics.overall(constant, classes).items()}


def add_to(
    scores: Scores, truth: Any, predicted: Any, classes: Sequence[Any], groups: Sequence[str]
) -> Scores:
    """`scores` with the baseline, and with paired intervals for the model minus the baseline."""
    answer, constant = commonest(scores["confusion"], classes)
    if scores["intervals"]:
        # Each frame's result (N, 3), of which the metrics are means. So one resampling serves all.
        place = metrics.steps(classes)
        ours, theirs = abs(place[predicted] - place[truth]), abs(place[answer] - place[truth])
        each = np.stack([ours, 1.0 * (ours == 0) - (theirs == 0), ours - theirs], axis=1)
        pieces = metrics.resamples(groups, 3)
        draws = np.concatenate([part @ each / part.sum(axis=1, keepdims=True) for part in pieces])
        names = ("mae", "accuracy_minus_commonest", "mae_minus_commonest")
        scores["intervals"] |= dict(zip(names, map(metrics.interval, draws.T), strict=True))
    return scores | {"commonest": {name: constant[name] for name in ("accuracy", "mae")}}


def verdict(scores: Scores, name: str, classes: Sequence[Any]) -> str:
    """Whether the model's `accuracy` or `mae` is clearly "better" or "worse". Otherwise ""."""
    intervals = scores["intervals"] or {}
    if paired := intervals.get(f"{name}_minus_commonest"):
        low, high = paired
    else:  # then the model's own interval must do
        base = commonest(scores["confusion"], classes)[1][name]
        low, high = (end - base for end in intervals.get(name) or (base, base))
    if name == "mae":  # a lower error is better
        low, high = -high, -low
    return "better" if low > 0 else "worse" if high < 0 else ""


def bootstrap(true: Any, pred: Any, classes: Sequence[Any], groups: Any) -> dict[str, Any]:
    """The `overall` metrics (ROUNDS,) after resampling whole groups, such as patients.

    The draws depend on `groups` alone, so two graders' metrics are paired round by round.
    """
    k, true, pred = len(classes), np.asarray(true), np.asarray(pred)
    pieces = metrics.resamples(groups, k * k)
    parts = [metrics.overall(metrics.weighted_tables(true, pred, k, w), classes) for w in pieces]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def of_raters(grades: list[Any], predicted: list[Any], groups: Any, classes: list[Any]) -> Scores:
    """`raters` in metrics.json: each grade, and the model's, against the frame's other grades."""
    cases = [
        (raters.median([g for who, g in given.items() if who != rater], classes), grade, *rest)
        for given, *rest in zip(grades, predicted, groups, strict=True)
        for rater, grade in given.items()
        if len(given) > 1
    ]
    if not cases:
        return {}
    *columns, units = zip(*cases, strict=True)
    # One rater may give a grade that is no frame's median, and so is none of the model's classes.
    scale = classes if set(columns[1]) <= set(classes) else sorted({*classes, *columns[1]})
    reference, *graders = ([scale.index(grade) for grade in column] for column in columns)
    matrices = (metrics.confusion_matrix(reference, own, len(scale)) for own in graders)
    people, model = (float(metrics.overall(table, scale)["qwk"]) for table in matrices)
    draws = [bootstrap(reference, own, scale, units)["qwk"] for own in graders]
    agreement = {
        "n": sum(len(given) > 1 for given in grades),
        "rater_qwk": people,
        "model_qwk": model,
        "difference": model - people,
        "interval": metrics.interval(draws[1] - draws[0]),
    }
    return {"raters": agreement}
