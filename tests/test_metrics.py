"""The metrics and their intervals, against scikit-learn and scipy."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from support import TINY, checkpoint, cli, read_json, rows

import metrics
from harness.grading import baseline
from harness.runs import records


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    k, n = rng.integers(3, 7), rng.integers(1, 80)
    labels = list(range(k))
    true = rng.choice(rng.permutation(k)[: rng.integers(1, k + 1)], n)  # some classes are absent
    probs = rng.dirichlet(rng.uniform(0.1, 3, k), n)
    pred = probs.argmax(axis=1)
    got = metrics.summarize(true, probs, labels)

    macro = {"average": "macro", "zero_division": 0}
    tables = sk.multilabel_confusion_matrix(true, pred)
    want = {
        "accuracy": sk.accuracy_score(true, pred),
        "top2": sk.top_k_accuracy_score(true, probs, k=2, labels=labels),
        "macro_f1": sk.f1_score(true, pred, **macro),
        "micro_f1": sk.f1_score(true, pred, labels=labels, average="micro"),
        "precision": sk.precision_score(true, pred, **macro),
        "recall": sk.recall_score(true, pred, **macro),
        "specificity": np.mean([tn / max(tn + fp, 1) for tn, fp in tables[:, 0]]),
        "qwk": sk.cohen_kappa_score(true, pred, labels=labels, weights="quadratic"),
        "mae": sk.mean_absolute_error(true, pred),
    }
    assert {name: got[name] for name in want} == pytest.approx(want, nan_ok=True)
    assert got["confusion"] == sk.confusion_matrix(true, pred, labels=labels).tolist()
    by_class = sk.precision_recall_fscore_support(true, pred, labels=labels, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), by_class, strict=True):
        assert [row[name] for row in got["per_class"].values()] == pytest.approx(list(values))


def mayo_scores(seed, n=300):
    """Grades, and probabilities that are too sure of them by a temperature of 2."""
    rng = np.random.default_rng(seed)
    logits = -((np.arange(4) - rng.uniform(-0.5, 3, (n, 1))) ** 2).round(1)
    truth = (torch.tensor(logits).softmax(1).numpy().cumsum(1) < rng.random((n, 1))).sum(1)
    return truth, torch.tensor(2 * logits).softmax(1).numpy()


def test_clinical_figures_and_their_intervals_agree_with_scikit_learn():
    true, probs = mayo_scores(0)
    patients = np.arange(300) // 6
    got = metrics.summarize(true, probs, [0, 1, 2, 3], patients)

    def figures(at):
        t, p = true[at], probs[at]
        active, called = t >= 2, p.argmax(axis=1) >= 2
        return {
            "auroc_2": sk.roc_auc_score(active, p[:, 2:].sum(axis=1)),
            "brier": 4 * sk.mean_squared_error(np.eye(4)[t], p),
            "remission_sensitivity": sk.recall_score(~active, ~called),
            "remission_specificity": sk.recall_score(active, called),
            "active_f1": sk.f1_score(active, called),
        }

    want = figures(np.arange(300))
    assert {name: records.flatten(got)[name] for name in want} == pytest.approx(want)
    for grade in (1, 3):
        area = sk.roc_auc_score(true >= grade, probs[:, grade:].sum(axis=1))
        assert got["auroc"][str(grade)] == pytest.approx(area)
    rng = np.random.default_rng(9)
    draws = [
        figures((6 * rng.integers(50, size=(50, 1)) + np.arange(6)).ravel()) for _ in range(300)
    ]
    for name in want:
        ends = np.percentile([draw[name] for draw in draws], [2.5, 97.5])
        assert got["intervals"][name] == pytest.approx(ends, abs=0.2 * (ends[1] - ends[0]))
    assert np.isnan(metrics.auroc([0, 1], probs[:2], 3))

    _, stated, found = metrics.reliability(true, probs)
    theirs = calibration_curve(probs.argmax(axis=1) == true, probs.max(axis=1), n_bins=10)
    np.testing.assert_allclose([found[stated > 0], stated[stated > 0]], theirs)
    assert metrics.calibration_error([0, 1, 1], [[0.9, 0.1], [0.9, 0.1], [0.35, 0.65]]) == (
        pytest.approx((2 * 0.4 + 0.35) / 3)
    )


def test_intervals_cover_the_truth_when_frames_cluster_by_patient(monkeypatch):
    monkeypatch.setattr(metrics, "ROUNDS", 400)
    rng = np.random.default_rng(0)

    def sample(patients):
        groups = np.arange(patients).repeat(8)
        true = rng.choice(4, patients, p=[0.4, 0.3, 0.2, 0.1])[groups]
        error = rng.normal(0, 0.6, patients)[groups] + rng.normal(0, 0.4, len(groups))
        return true, (true + error).round().clip(0, 3).astype(int), groups

    truth = metrics.overall(metrics.confusion_matrix(*sample(200_000)[:2], 4))
    covered = Counter()
    for _ in range(300):
        true, pred, groups = sample(120)
        draws = baseline.bootstrap(true, pred, range(4), groups)
        for name in ("accuracy", "macro_f1", "qwk"):
            low, high = metrics.interval(draws[name])
            covered[name] += (low <= truth[name] <= high) / 300
        draws = baseline.bootstrap(true, pred, range(4), np.arange(len(true)))
        low, high = metrics.interval(draws["accuracy"])
        covered["by frame"] += (low <= truth["accuracy"] <= high) / 300
    assert covered.pop("by frame") < 0.8
    assert all(0.91 <= share <= 0.98 for share in covered.values()), covered


def test_a_missing_grade_is_a_step_and_macro_means_cover_what_occurs(case):
    case("missing_grade")
    cli(f"{TINY} --data t.csv --out run")
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data d --out e")
    for run in ("run", "e"):
        table, test = rows(f"{run}/predictions.csv"), read_json(f"{run}/metrics.json")["test"]
        pair = [[int(row[key]) for row in table] for key in ("label", "prediction")]
        qwk = sk.cohen_kappa_score(*pair, weights="quadratic", labels=range(4))
        want = qwk, sk.mean_absolute_error(*pair), sk.f1_score(*pair, average="macro")
        assert (test["qwk"], test["mae"], test["macro_f1"]) == pytest.approx(want)


@pytest.mark.parametrize("count", [4, 12])
def test_an_interval_never_has_zero_width(count):
    truth = np.arange(2 * count) // 2 % 4  # two frames of each patient
    found = metrics.summarize(truth, np.eye(4)[truth], range(4), np.arange(2 * count) // 2)
    for name, n in (("accuracy", count), ("remission_sensitivity", count // 2)):
        assert found["intervals"][name] == pytest.approx(list(binomtest(n, n).proportion_ci()))
    assert found["intervals"]["qwk"] is None and found["intervals"]["brier"] is None
