"""The baseline that a model must beat: always answering a split's commonest grade."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import metrics

Scores = dict[str, Any]  # one split's part of metrics.json


def commonest(confusion: Any) -> tuple[int, dict[str, float]]:
    """The commonest class of a confusion matrix, and the metrics of always answering it."""
    counts = np.sum(confusion, axis=1)
    answer = int(counts.argmax())
    constant = np.outer(counts, np.arange(len(counts)) == answer)
    return answer, {name: float(value) for name, value in metrics.overall(constant).items()}


def add_to(scores: Scores, truth: Any, predicted: Any, groups: Sequence[str]) -> Scores:
    """`scores` with the baseline, and with paired intervals for the model minus the baseline."""
    answer, constant = commonest(scores["confusion"])
    if scores["intervals"]:
        classes = len(scores["confusion"])
        ours = metrics.bootstrap(truth, predicted, classes, groups)
        theirs = metrics.bootstrap(truth, [answer] * len(truth), classes, groups)
        scores["intervals"]["mae"] = metrics.interval(ours["mae"])
        for name in ("accuracy", "mae"):
            difference = metrics.interval(ours[name] - theirs[name])
            scores["intervals"][f"{name}_minus_commonest"] = difference
    return scores | {"commonest": {name: constant[name] for name in ("accuracy", "mae")}}


def verdict(scores: Scores, name: str) -> str:
    """Whether the model's `accuracy` or `mae` is clearly "better" or "worse". Otherwise ""."""
    intervals = scores["intervals"] or {}
    if f"{name}_minus_commonest" in intervals:
        low, high = intervals[f"{name}_minus_commonest"]
    else:  # an older run has only the model's own interval, and none for the MAE
        base = commonest(scores["confusion"])[1][name]
        low, high = (end - base for end in intervals.get(name, (base, base)))
    if name == "mae":  # a lower error is better
        low, high = -high, -low
    return "better" if low > 0 else "worse" if high < 0 else ""


def at_chance(scores: Scores) -> bool:
    """Whether the QWK's confidence interval reaches zero. A split with one class cannot tell."""
    low = (scores["intervals"] or {}).get("qwk", [scores["qwk"]])[0]
    return sum(map(any, scores["confusion"])) > 1 and not (low or 0) > 0
