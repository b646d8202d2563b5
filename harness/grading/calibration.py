"""Calibrated probabilities and grade intervals. Labels are class indices, and `probs` (N, K)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import metrics

Array = NDArray[Any]
TEMPERATURES = (0.2, 5.0)  # the lowest and the highest


def temper(probs: Any, temperature: float) -> Array:
    """The probabilities after dividing their logits by a temperature."""
    powers = np.asarray(probs).astype(float).clip(min=1e-45) ** (1 / temperature)
    return powers / powers.sum(axis=1, keepdims=True)


def fit_temperature(y_true: Any, probs: Any) -> float:
    """The one with the least log loss. It is bounded, since a small split can be separated."""
    logits = np.log(np.asarray(probs).astype(float).clip(min=1e-45))
    of_truth = logits[np.arange(len(logits)), np.asarray(y_true)].sum()
    low, high = TEMPERATURES
    for _ in range(30):  # the loss has one minimum, so bisect on the sign of its slope
        middle = math.sqrt(low * high)
        too_sure = (temper(probs, middle) * logits).sum() > of_truth
        low, high = (middle, high) if too_sure else (low, middle)
    return middle


def ranked_probability_scores(probs: Any) -> Array:
    """For each frame and grade g (N, K), the sum over k of (F_k - [k >= g])^2. F is cumulative."""
    cumulative = np.asarray(probs).cumsum(axis=1)
    change = 2 * cumulative - 1  # from grade k's score to that of grade k + 1
    return ((cumulative - 1) ** 2).sum(axis=1, keepdims=True) + change.cumsum(axis=1) - change


def conformal_scores(y_true: Any, probs: Any) -> Array:
    """The true grades' scores (N,), from the lowest to the highest."""
    scores = ranked_probability_scores(probs)
    return np.sort(scores[np.arange(len(scores)), np.asarray(y_true)])


def conformal_threshold(scores: Any, coverage: float) -> float:
    """From a validation split's `conformal_scores`. With too few of them, every grade passes."""
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    return float(scores[max(rank, 1) - 1]) if rank <= len(scores) else math.inf


def grade_interval(probs: Any, threshold: float, predicted: Any) -> tuple[Array, Array]:
    """The lowest and highest grades (N,) that score within `threshold` or are the prediction."""
    inside = ranked_probability_scores(probs) <= threshold + 1e-6  # a tie survives rounding
    inside[np.arange(len(inside)), np.asarray(predicted)] = True
    return inside.argmax(axis=1), inside.shape[1] - 1 - inside[:, ::-1].argmax(axis=1)


def is_uncertain(low: int, high: int, classes: Sequence[Any]) -> bool:
    """Whether an interval straddles remission or, on other scales, spans three grades or all."""
    if metrics.is_mayo(classes):
        return classes[low] <= 1 < classes[high]
    return high - low >= min(2, len(classes) - 1)


def doubt(y_true: Any, probs: Any, classes: Sequence[Any]) -> Array:
    """Each label's expected distance from the grade (N,)."""
    place = metrics.steps(classes)
    return (np.asarray(probs) * abs(place - place[np.asarray(y_true)][:, None])).sum(axis=1)


def summarize_intervals(y_true: Any, low: Any, high: Any, classes: Sequence[Any]) -> dict[str, Any]:
    """How often the grade intervals hold the truth, and how many grades they hold on average."""
    true, low, high = np.asarray(y_true), np.asarray(low), np.asarray(high)
    covered, k = (low <= true) & (true <= high), len(classes)
    by_grade = [float(covered[true == i].mean()) if i in true else math.nan for i in range(k)]
    return {
        "coverage": float(covered.mean()),
        "coverage_by_grade": dict(zip(map(str, classes), by_grade, strict=True)),
        "width": float((high - low + 1).mean()),
    }
