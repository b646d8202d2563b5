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
    place = metrics.steps(classes)
    ours, theirs = abs(place[predicted] - place[truth]), abs(place[answer] - place[truth])
    means = {  # each frame's value, and those of an imagined patient who is wrong or right
        "mae": (ours, [ours.mean() + 1, 0]),
        "accuracy_minus_commonest": (1.0 * (ours == 0) - (theirs == 0), [-1, 1]),
        "mae_minus_commonest": (ours - theirs, [ours.mean() + 1, -theirs.mean() - 1]),
    }
    parts = [
        [metrics.drawn_means(*mean, *weights) for mean in means.values()]
        for weights in metrics.resamples(groups, 1)
    ]
    intervals = dict(zip(means, map(metrics.interval, np.concatenate(parts, axis=-1)), strict=True))
    scores["intervals"] = (scores["intervals"] or {}) | intervals
    return scores | {"commonest": {name: constant[name] for name in ("accuracy", "mae")}}


def lead(scores: Scores, name: str, classes: Sequence[Any]) -> tuple[float, float] | None:
    """The interval of the model's `accuracy` or `mae` minus the baseline's, if the run has one.

    The paired interval is widened to the model's own, so that a verdict agrees with both.
    """
    intervals, base = scores["intervals"] or {}, commonest(scores["confusion"], classes)[1][name]
    ends = [end - base for end in intervals.get(name) or ()]
    ends += intervals.get(f"{name}_minus_commonest") or ()
    return (min(ends), max(ends)) if ends else None


def verdict(scores: Scores, name: str, classes: Sequence[Any]) -> str:
    """Whether the model's `accuracy` or `mae` is clearly "better" or "worse". Otherwise ""."""
    low, high = lead(scores, name, classes) or (0, 0)
    if name == "mae":  # a lower error is better
        low, high = -high, -low
    return "better" if low > 0 else "worse" if high < 0 else ""


def bootstrap(true: Any, pred: Any, classes: Sequence[Any], groups: Any) -> dict[str, Any]:
    """Draws (2, ROUNDS) of the `overall` metrics, with weights for whole groups, such as patients.

    The weights depend on `groups` alone, so two graders' metrics are paired round by round.
    """
    k, true, pred = len(classes), np.asarray(true), np.asarray(pred)
    pieces = metrics.resamples(groups, k * k)
    parts = [metrics.overall(metrics.drawn_tables(true, pred, k, *w), classes) for w in pieces]
    return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}


def difference(first: metrics.Array, second: metrics.Array) -> metrics.Array:
    """Of two graders' draws. The imagined patient favours each grader in turn."""
    return first - second[::-1]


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
    of_people, of_model = (bootstrap(reference, own, scale, units)["qwk"] for own in graders)
    ends = metrics.interval(difference(of_model, of_people))
    agreement = {
        "n": sum(len(given) > 1 for given in grades),
        "rater_qwk": people,
        "model_qwk": model,
        "difference": model - people,
        "interval": None if np.isnan(model - people) else ends,
    }
    return {"raters": agreement}
