"""Figures for ordered grades, nearly all derived from the confusion matrix. Needs only numpy.

Labels are class indices, 0 to K - 1, as lists, arrays or tensors. An undefined figure is NaN.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DECISIONS = ("argmax", "median")


def _array(values: Any) -> Array:
    # tolist() also brings a tensor back from a GPU, without importing torch here.
    return np.asarray(values.tolist() if hasattr(values, "detach") else values)


def _indices(values: Any, num_classes: int) -> Array:
    labels = _array(values)
    if labels.ndim != 1 or not np.isin(labels, np.arange(num_classes)).all():
        raise ValueError(f"labels must be a flat list of class indices, 0 to {num_classes - 1}")
    return labels.astype(np.int64)


def _divide(top: Any, bottom: Any, empty: float = 0.0) -> Array:
    return np.where(bottom != 0, top / np.where(bottom != 0, bottom, 1), empty)


def decide(probs: Any, rule: str = "argmax") -> Array:
    """Class indices (N,) from probabilities (N, K).

    `argmax` maximises accuracy. `median`, the lowest grade at which the cumulative probability
    reaches one half, minimises the expected distance from the truth.
    """
    if rule not in DECISIONS:
        raise ValueError(f"the rule must be one of {DECISIONS}, not {rule!r}")
    probs = _array(probs)
    return (probs if rule == "argmax" else probs.cumsum(axis=1) >= 0.5).argmax(axis=1)


def confusion_matrix(y_true: Any, y_pred: Any, num_classes: int) -> Array:
    """Counts (K, K), with the truth in rows."""
    true, pred = _indices(y_true, num_classes), _indices(y_pred, num_classes)
    if len(true) != len(pred):
        raise ValueError(f"{len(true)} true labels but {len(pred)} predictions")
    cells = np.bincount(true * num_classes + pred, minlength=num_classes**2)
    return cells.reshape(num_classes, num_classes)


def per_class(confusion: Array) -> dict[str, Array]:
    """One-versus-rest figures (..., K) of matrices (..., K, K). An empty denominator scores 0."""
    hits = confusion.diagonal(axis1=-2, axis2=-1)
    actual, predicted = confusion.sum(-1), confusion.sum(-2)
    negatives = actual.sum(-1, keepdims=True) - actual
    return {
        "support": actual,
        "precision": _divide(hits, predicted),
        "recall": _divide(hits, actual),
        "specificity": _divide(negatives - (predicted - hits), negatives),
        "f1": _divide(2 * hits, actual + predicted),
    }


def overall(confusion: Array) -> dict[str, Array]:
    """Figures (...) of matrices (..., K, K). Macro means count all K classes, absent or not."""
    grades = np.arange(confusion.shape[-1])
    distance = abs(grades[:, None] - grades)

    def mean(table: Array, cost: Array) -> Array:
        return _divide((table * cost).sum((-2, -1)), table.sum((-2, -1)), np.nan)

    chance = confusion.sum(-1)[..., :, None] * confusion.sum(-2)[..., None, :]
    classes = per_class(confusion)
    accuracy = mean(confusion, distance == 0)
    return {
        "accuracy": accuracy,
        "macro_f1": classes["f1"].mean(-1),
        "micro_f1": accuracy,  # each mistake is one false positive and one false negative
        "precision": classes["precision"].mean(-1),
        "recall": classes["recall"].mean(-1),
        "specificity": classes["specificity"].mean(-1),
        "qwk": 1 - _divide(mean(confusion, distance**2), mean(chance, distance**2), np.nan),
        "mae": mean(confusion, distance),
    }


def quadratic_weighted_kappa(y_true: Any, y_pred: Any, num_classes: int) -> float:
    """QWK on the full K x K table. NaN when both sides are one and the same constant."""
    return float(overall(confusion_matrix(y_true, y_pred, num_classes))["qwk"])


def top_k_accuracy(y_true: Any, scores: Any, k: int) -> float:
    """The share of frames whose class is among the k highest `scores` (N, K)."""
    ranked = np.argsort(-_array(scores), axis=1, kind="stable")  # ties fall as argmax's do
    true = _indices(y_true, ranked.shape[1])
    return float((ranked[:, :k] == true[:, None]).any(axis=1).mean())


def _resamples(groups: Any, frames: int, rounds: int, width: int = 1) -> Iterator[Array]:
    """How often each frame is drawn (some rounds, N), in pieces that bound the caller's memory."""
    names, member = np.unique(
        np.arange(frames) if groups is None else _array(groups), return_inverse=True
    )
    rng, count = np.random.default_rng(0), len(names)
    piece = max(1, 2**18 // max(frames, width))
    for start in range(0, rounds, piece):
        draws = [rng.integers(count, size=count) for _ in range(min(piece, rounds - start))]
        yield np.array([np.bincount(drawn, minlength=count)[member] for drawn in draws])


def bootstrap(
    y_true: Any, y_pred: Any, num_classes: int, groups: Any = None, rounds: int = 2000
) -> dict[str, Array]:
    """The `overall` figures (rounds,) after resampling whole groups, such as patients.

    The draws depend on `groups` alone, so two models' figures are paired round by round.
    """
    cells = _indices(y_true, num_classes) * num_classes + _indices(y_pred, num_classes)
    parts = []
    for weights in _resamples(groups, len(cells), rounds, num_classes**2):
        tables = np.array([np.bincount(cells, row, num_classes**2) for row in weights])
        parts.append(overall(tables.reshape(-1, num_classes, num_classes)))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def interval(draws: Array) -> list[float]:
    """The middle 95% of the draws in which the figure is defined."""
    defined = draws[~np.isnan(draws)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return [float(low), float(high)]


def remission(confusion: Array, grades: Sequence[int]) -> dict[str, float]:
    """Mayo 0-1 against 2-3, with remission as the positive class."""
    sides = np.eye(2)[[int(grade >= 2) for grade in grades]]  # (K, 2)
    table = sides.T @ confusion @ sides
    (hit, missed), (false_alarm, rejected) = table
    return {
        "sensitivity": float(_divide(hit, hit + missed, np.nan)),
        "specificity": float(_divide(rejected, rejected + false_alarm, np.nan)),
        "f1": float(_divide(2 * hit, 2 * hit + missed + false_alarm, np.nan)),
        "kappa": float(overall(table)["qwk"]),  # with two classes, QWK is Cohen's kappa
    }


def summarize(
    y_true: Any,
    probs: Any,
    classes: Sequence[Any],
    groups: Any = None,
    clean: Any = None,
    rule: str = "argmax",
) -> dict[str, Any]:
    """Every figure for `probs` (N, K). Per frame, `groups` is a patient and `clean` a bool."""
    k = len(classes)
    true, pred = _indices(y_true, k), decide(probs, rule)
    confusion = confusion_matrix(true, pred, k)
    by_class = per_class(confusion)
    figures: dict[str, Any] = {
        "n": len(true),
        **{name: float(value) for name, value in overall(confusion).items()},
        "top2": top_k_accuracy(true, probs, 2),
        "confusion": confusion.tolist(),
        "per_class": {
            str(label): {name: values[i].item() for name, values in by_class.items()}
            for i, label in enumerate(classes)
        },
        "intervals": None,
    }
    if len(true if groups is None else np.unique(_array(groups))) > 1:  # one group has no spread
        draws = bootstrap(true, pred, k, groups)
        figures["intervals"] = {n: interval(draws[n]) for n in ("accuracy", "macro_f1", "qwk")}
    if list(classes) in ([0, 1, 2, 3], [1, 2, 3]):
        figures["remission"] = remission(confusion, classes)
    if clean is not None:
        is_clean = _array(clean).astype(bool)
        for name, chosen in (("clean", is_clean), ("noisy", ~is_clean)):
            part = overall(confusion_matrix(true[chosen], pred[chosen], k))
            figures[name] = {
                "n": int(chosen.sum()),
                "accuracy": float(part["accuracy"]),
                "qwk": float(part["qwk"]),
            }
    return figures
