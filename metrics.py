"""Metrics and confidence intervals for ordered grades, as functions of arrays. Needs only numpy.

Labels are class indices, 0 to K - 1, and `probs` are (N, K), as lists, arrays or tensors. An
undefined metric is NaN. The paper's metrics come first.

>>> round(quadratic_weighted_kappa([0, 1, 3, 3], [0, 3, 1, 3], num_classes=4), 3)
0.407
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DECISIONS = ("argmax", "median")
ROUNDS = 2000  # of resampling, for a confidence interval


# The paper's metrics (its section 4.3)


def confusion_matrix(y_true: Any, y_pred: Any, num_classes: int) -> Array:
    """Counts (K, K), with the truth in rows."""
    true, pred = _indices(y_true, num_classes), _indices(y_pred, num_classes)
    if len(true) != len(pred):
        raise ValueError(f"{len(true)} true labels but {len(pred)} predictions")
    cells = np.bincount(true * num_classes + pred, minlength=num_classes**2)
    return cells.reshape(num_classes, num_classes)


def per_class(confusion: Array) -> dict[str, Array]:
    """One-versus-rest metrics (..., K) of matrices (..., K, K).

    An empty denominator scores 0, as in scikit-learn. Only specificity is then undefined.
    """
    hits = confusion.diagonal(axis1=-2, axis2=-1)
    actual, predicted = confusion.sum(-1), confusion.sum(-2)
    negatives = actual.sum(-1, keepdims=True) - actual
    return {
        "support": actual,
        "precision": _divide(hits, predicted),
        "recall": _divide(hits, actual),
        "specificity": _divide(negatives - (predicted - hits), negatives, np.nan),
        "f1": _divide(2 * hits, actual + predicted),
    }


def steps(classes: Sequence[Any]) -> Array:
    """Each class's place on the scale (K,). A grade that is missing inside it counts as a step.

    >>> steps([0, 1, 3]).tolist(), steps([0, 10, 30]).tolist(), steps(["mild", "severe"]).tolist()
    ([0, 1, 3], [0, 1, 3], [0, 1])
    """
    grades = np.asarray(classes)
    if grades.dtype.kind != "i" or (np.diff(grades) <= 0).any():
        return np.arange(len(grades))
    return grades // (np.gcd.reduce(np.diff(grades)) if grades[-1] > 4 else 1)


def overall(confusion: Array, classes: Sequence[Any] | None = None) -> dict[str, Array]:
    """Metrics (...) of matrices (..., K, K). Macro means cover the classes that occur in them."""
    grades = steps(range(confusion.shape[-1]) if classes is None else classes)
    distance = abs(grades[:, None] - grades)

    def mean(table: Array, cost: Array) -> Array:
        return _divide((table * cost).sum((-2, -1)), table.sum((-2, -1)), np.nan)

    chance = confusion.sum(-1)[..., :, None] * confusion.sum(-2)[..., None, :]
    occurs = confusion.sum(-1) + confusion.sum(-2) > 0
    macro = {
        name: _divide((values * occurs).sum(-1), occurs.sum(-1), np.nan)
        for name, values in per_class(confusion).items()
    }
    accuracy = mean(confusion, distance == 0)
    return {
        "accuracy": accuracy,
        "macro_f1": macro["f1"],
        "micro_f1": accuracy,  # each mistake is one false positive and one false negative
        "precision": macro["precision"],
        "recall": macro["recall"],
        "specificity": macro["specificity"],
        "qwk": 1 - _divide(mean(confusion, distance**2), mean(chance, distance**2), np.nan),
        "mae": mean(confusion, distance),
    }


def quadratic_weighted_kappa(y_true: Any, y_pred: Any, num_classes: int) -> float:
    """QWK on the full K x K table. NaN when both sides are one and the same constant."""
    return float(overall(confusion_matrix(y_true, y_pred, num_classes))["qwk"])


def validation_score(y_true: Any, y_pred: Any, num_classes: int) -> float:
    """One number that ranks epochs, higher being better.

    It is the accuracy, once that is two standard errors above the commonest grade's. Until then,
    accuracy cannot tell whether a model has begun to learn, so the score follows QWK, below zero.

    >>> validation_score([0, 1] * 8, [0, 1] * 8, 2), validation_score([0, 1] * 8, [0] * 16, 2)
    (1.0, -2.0)
    """
    confusion = confusion_matrix(y_true, y_pred, num_classes)
    scores, share = overall(confusion), confusion.sum(axis=1).max() / confusion.sum()
    if scores["accuracy"] >= share + 2 * np.sqrt(share * (1 - share) / confusion.sum()):
        return float(scores["accuracy"])
    return qwk_score(float(scores["qwk"]))


def qwk_score(qwk: float) -> float:
    """A QWK as a score below any accuracy. An undefined one comes last."""
    return -4.0 if np.isnan(qwk) else qwk - 2


def top_k_accuracy(y_true: Any, scores: Any, k: int = 2) -> float:
    """The share of frames whose class is among the k highest `scores` (N, K)."""
    ranked = np.argsort(-_array(scores), axis=1, kind="stable")  # ties fall as argmax's do
    true = _indices(y_true, ranked.shape[1])
    return float((ranked[:, :k] == true[:, None]).any(axis=1).mean())


def decide(probs: Any, rule: str = "argmax") -> Array:
    """Class indices (N,) from probabilities (N, K).

    `argmax` maximises accuracy. `median`, the lowest grade at which the cumulative probability
    reaches one half, minimises the expected distance from the truth.
    """
    if rule not in DECISIONS:
        raise ValueError(f"the rule must be one of {DECISIONS}, not {rule!r}")
    if rule == "argmax":
        return _array(probs).argmax(axis=1)
    return (_probabilities(probs).cumsum(axis=1) >= 0.5).argmax(axis=1)


def _array(values: Any) -> Array:
    # tolist() also brings a tensor back from a GPU, without importing torch here.
    return np.asarray(values.tolist() if hasattr(values, "detach") else values)


def _indices(values: Any, num_classes: int) -> Array:
    labels = _array(values)
    if labels.ndim != 1 or not np.isin(labels, np.arange(num_classes)).all():
        raise ValueError(f"labels must be a flat list of class indices, 0 to {num_classes - 1}")
    return labels.astype(np.int64)


def _probabilities(values: Any) -> Array:
    probs = _array(values)
    # The margin allows for half precision, and for a table with two decimals.
    if probs.ndim != 2 or not ((probs >= 0).all() and (abs(probs.sum(axis=1) - 1) < 0.03).all()):
        raise ValueError("probs must be (N, K), in rows that sum to 1: pass logits.softmax(dim=1)")
    return probs


def _divide(top: Any, bottom: Any, empty: float = 0.0) -> Array:
    return np.where(bottom != 0, top / np.where(bottom != 0, bottom, 1), empty)


# ---- The rest is ours, and not the paper's. The tools report it. ----
# Remission


def is_mayo(classes: Sequence[Any]) -> bool:
    return list(classes) in ([0, 1, 2, 3], [1, 2, 3])


def remission(confusion: Array, grades: Sequence[int], positive: int = 0) -> dict[str, Array]:
    """Mayo 0-1 against 2-3, of matrices (..., K, K). `positive` is 0 for remission, and else 1."""
    sides = np.eye(2)[[int(grade >= 2) for grade in grades]]  # (K, 2)
    table = sides.T @ confusion @ sides
    hit, rejected = table[..., positive, positive], table[..., 1 - positive, 1 - positive]
    missed, false_alarm = table[..., positive, 1 - positive], table[..., 1 - positive, positive]
    return {
        "sensitivity": _divide(hit, hit + missed, np.nan),
        "specificity": _divide(rejected, rejected + false_alarm, np.nan),
        "f1": _divide(2 * hit, 2 * hit + missed + false_alarm, np.nan),
        "kappa": overall(table)["qwk"],  # with two classes, QWK is Cohen's kappa
    }


# Metrics of probabilities


def roc(y_true: Any, probs: Any, grade: int, weights: Any = 1) -> tuple[Array, Array]:
    """False and true positive rates for `grade` or worse, a curve for each row of `weights`."""
    probs = _probabilities(probs)
    milder, worse = probs[:, :grade].sum(axis=1), probs[:, grade:].sum(axis=1)
    # Near 1, a probability is rounded, and only the other side still tells frames apart.
    scores = np.where(worse < 0.999, worse, -np.log(np.maximum(milder, 1e-300)))
    order = np.argsort(-scores)
    last_of_ties = np.append(np.diff(scores[order]) != 0, True)

    def rate(chosen: Array) -> Array:
        passed = (weights * chosen)[..., order].cumsum(axis=-1)[..., last_of_ties]
        return np.insert(_divide(passed, passed[..., -1:], np.nan), 0, 0, axis=-1)

    return rate(_array(y_true) < grade), rate(_array(y_true) >= grade)


def auroc(y_true: Any, probs: Any, grade: int, weights: Any = 1) -> Array:
    """The area under `roc`."""
    false, true = roc(y_true, probs, grade, weights)
    return (np.diff(false) * (true[..., 1:] + true[..., :-1]) / 2).sum(axis=-1)


def brier(y_true: Any, probs: Any) -> Array:
    """Each frame's squared error, summed over the grades (N,)."""
    probs = _probabilities(probs)
    return ((probs - np.eye(probs.shape[1])[_array(y_true)]) ** 2).sum(axis=1)


def reliability(y_true: Any, probs: Any) -> tuple[Array, Array, Array]:
    """For ten equal bins of the top probability: their frames, its mean, and the accuracy."""
    confidence, right = _probabilities(probs).max(axis=1), decide(probs) == _array(y_true)
    bins = np.searchsorted(np.arange(1, 10) / 10, confidence)
    counts = np.bincount(bins, minlength=10)
    stated, found = (_divide(np.bincount(bins, part, 10), counts) for part in (confidence, right))
    return counts, stated, found


def calibration_error(y_true: Any, probs: Any) -> float:
    counts, stated, found = reliability(y_true, probs)
    return float(np.average(abs(stated - found), weights=counts))


# Confidence intervals, and everything together.
#
# Each round gives every patient a random weight (the Bayesian bootstrap, Rubin 1981). A small test
# set may have missed the patient on whom the model fails, so one more patient is imagined: first
# graded wrongly, and then rightly. So `draws` are (2, rounds), and an interval spans both rows.


def resamples(groups: Any, width: int) -> Iterator[tuple[Array, Array]]:
    """The frames' weights (rounds, N) and the imagined patient's (rounds,), in pieces."""
    names, member = np.unique(_array(groups), return_inverse=True)
    rng, mean_size = np.random.default_rng(0), len(member) / len(names)
    piece = max(1, 2**18 // max(len(member), width))  # which bounds the caller's memory
    for start in range(0, ROUNDS, piece):
        drawn = rng.exponential(size=(min(piece, ROUNDS - start), len(names) + 1))
        yield drawn[:, member], drawn[:, -1] * mean_size


def drawn_tables(true: Array, pred: Array, k: int, weights: Array, imagined: Array) -> Array:
    """Confusion matrices (2, rounds, K, K), with the imagined patient in them."""
    tables = np.array([np.bincount(true * k + pred, row, k * k) for row in weights])
    shares = np.stack([_one_grade_worse(true, pred, k), np.eye(k) / k])
    return tables.reshape(-1, k, k) + imagined[:, None, None] * shares[:, None]


def _one_grade_worse(true: Array, pred: Array, k: int) -> Array:
    """The shares (K, K) of the answers if each were one grade further off, with equal rows."""
    table = np.zeros((k, k))
    for way in (-1, 1):  # a right answer moves either way, unless the scale ends there
        moved = (pred + np.where(pred == true, way, np.sign(pred - true))).clip(0, k - 1)
        np.add.at(table, (true, np.where(moved == true, true - way, moved)), 1)
    rows = _divide(table, table.sum(axis=1, keepdims=True))
    return rows / rows.sum()


def drawn_means(values: Array, ends: Sequence[float], weights: Array, imagined: Array) -> Array:
    """The mean (2, rounds) of the frames' values. The imagined patient has each of the `ends`."""
    return (weights @ values + np.outer(ends, imagined)) / (weights.sum(axis=1) + imagined)


def interval(draws: Array) -> list[float] | None:
    """The 95% confidence interval, or None if the metric is undefined."""
    ends = np.percentile(draws, [2.5, 97.5], axis=-1)
    return None if np.isnan(ends).any() else [float(ends.min()), float(ends.max())]


def _draws(
    true: Array, pred: Array, probs: Array, classes: Sequence[Any], weights: Array, imagined: Array
) -> dict[str, Array]:
    k = len(classes)
    figures = overall(drawn_tables(true, pred, k, weights, imagined), classes)
    draws = {name: figures[name] for name in ("accuracy", "macro_f1", "qwk")}
    draws["brier"] = drawn_means(brier(true, probs), [2, 0], weights, imagined)
    for grade in range(1, k) if k <= 20 else ():  # more would take minutes
        area = auroc(true, probs, grade, weights)
        sides = np.stack([weights @ (true < grade), weights @ (true >= grade)])
        real_pairs = (sides / (sides + imagined / 2)).prod(axis=0)  # half a patient on each side
        draws[f"auroc_{classes[grade]}"] = area * real_pairs + np.outer([0, 1], 1 - real_pairs)
    if is_mayo(classes):  # sensitivity and specificity each need a whole imagined patient
        active, called = np.asarray(classes)[[true, pred]] // 2
        tables = drawn_tables(active, called, 2, weights, 2 * imagined)
        draws |= {f"remission_{name}": v for name, v in remission(tables, [0, 2]).items()}
        draws["active_f1"] = remission(tables, [0, 2], positive=1)["f1"]
    return draws


def summarize(
    y_true: Any,
    probs: Any,
    classes: Sequence[Any],
    groups: Any = None,
    clean: Any = None,
    rule: str = "argmax",
) -> dict[str, Any]:
    """Every metric for `probs` (N, K). Per frame, `groups` is a patient and `clean` a bool."""
    k, probs = len(classes), _probabilities(probs)
    if probs.shape[1] != k:
        raise ValueError(f"probs has {probs.shape[1]} columns, but there are {k} classes")
    true, pred = _indices(y_true, k), decide(probs, rule)
    confusion = confusion_matrix(true, pred, k)
    by_class = per_class(confusion)
    figures: dict[str, Any] = {
        "n": len(true),
        **{name: float(value) for name, value in overall(confusion, classes).items()},
        "top2": top_k_accuracy(true, probs, 2),
        "confusion": confusion.tolist(),
        "per_class": {
            str(label): {name: values[i].item() for name, values in by_class.items()}
            for i, label in enumerate(classes)
        },
        "intervals": {},
    }
    if is_mayo(classes):
        figures["remission"] = {name: float(v) for name, v in remission(confusion, classes).items()}
        figures["active_f1"] = float(remission(confusion, classes, positive=1)["f1"])
    if clean is not None:
        is_clean = _array(clean).astype(bool)
        for name, chosen in (("clean", is_clean), ("noisy", ~is_clean)):
            part = overall(confusion_matrix(true[chosen], pred[chosen], k), classes)
            figures[name] = {
                "n": int(chosen.sum()),
                "accuracy": float(part["accuracy"]),
                "qwk": float(part["qwk"]),
            }
    figures["auroc"] = {str(classes[g]): float(auroc(true, probs, g)) for g in range(1, k)}
    figures["ece"] = calibration_error(true, probs)
    figures["brier"] = float(brier(true, probs).mean())

    rounds = resamples(range(len(true)) if groups is None else groups, k * k)
    parts = [_draws(true, pred, probs, classes, *weights) for weights in rounds]
    values = figures | {f"remission_{n}": v for n, v in figures.get("remission", {}).items()}
    for name in parts[0]:
        ends = interval(np.hstack([part[name] for part in parts]))
        figures["intervals"][name] = None if np.isnan(values.get(name, 0)) else ends
    return figures
