"""The baseline that a model must beat: always answering a split's commonest grade."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import metrics
from ..runs.records import Scores


def commonest(confusion: Any, classes: Sequence[Any]) -> tuple[int, dict[str, float]]:
    """The commonest class of a confusion matrix, and the metrics of always answering it."""
    counts = np.sum(confusion, axis=1)
    answer = int(counts.argmax())
    constant = np.outer(counts, np.arange(len(counts)) == answer)
    return answer, {
        name: float(value) for name, value in metrics.overall(constant, classes).items()
    }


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
        pieces = metrics.resamples(groups, len(each), 3)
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
