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
        "specificity": np.mean([tn / (tn + fp) if tn + fp else np.nan for tn, fp in tables[:, 0]]),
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
        (low, high), margin = got["intervals"][name], (ends[1] - ends[0]) / 10
        assert low - margin < ends[0] < ends[1] < high + margin  # ours hold the plain bootstrap's
    assert np.isnan(metrics.auroc([0, 1], probs[:2], 3))

    _, stated, found = metrics.reliability(true, probs)
    theirs = calibration_curve(probs.argmax(axis=1) == true, probs.max(axis=1), n_bins=10)
    np.testing.assert_allclose([found[stated > 0], stated[stated > 0]], theirs)
    assert metrics.calibration_error([0, 1, 1], [[0.9, 0.1], [0.9, 0.1], [0.35, 0.65]]) == (
        pytest.approx((2 * 0.4 + 0.35) / 3)
    )


def two_graders(rng, patients, frames, noise):
    """Labels, two equally good graders' answers, and patients, who share half of the error."""
    who = np.repeat(np.arange(patients), 1 + rng.poisson(frames - 1, patients))
    true = rng.choice(4, patients, p=[0.54, 0.27, 0.11, 0.08])[who]
    errors = rng.normal(size=(2, patients))[:, who] + rng.normal(size=(2, len(who)))
    return true, (true + noise * errors / 2**0.5).round().clip(0, 3).astype(int), who


@pytest.mark.parametrize("design", [(12, 1, 0.5), (30, 1, 0.4), (12, 10, 0.4), (30, 10, 0.4)])
def test_intervals_hold_the_truth_and_equal_graders_seldom_differ(design):
    rng, sets = np.random.default_rng(1), 300
    true, (pred, _), _ = two_graders(rng, 100_000, *design[1:])
    truth = metrics.overall(metrics.confusion_matrix(true, pred, 4))
    held, different = Counter(), Counter()
    for _ in range(sets):
        true, answers, who = two_graders(rng, *design)
        first, second = (baseline.bootstrap(true, pred, range(4), who) for pred in answers)
        for name in ("accuracy", "qwk", "mae"):
            low, high = metrics.interval(first[name])
            held[name] += low <= truth[name] <= high
            low, high = metrics.interval(baseline.difference(first[name], second[name]))
            different[name] += not low <= 0 <= high
    assert min(held.values()) >= 0.93 * sets and max(different.values()) <= 0.06 * sets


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


@pytest.mark.parametrize("right, count", [(12, 12), (11, 12), (0, 4), (20, 30)])
def test_a_share_of_patients_gets_clopper_and_pearsons_interval(right, count, monkeypatch):
    monkeypatch.setattr(metrics, "ROUNDS", 20_000)
    patients = np.arange(2 * count) // 2  # two frames of each, which add nothing
    pred = np.where(patients < right, 0, 2)
    found = metrics.summarize(0 * pred, np.eye(4)[pred], range(4), patients)
    exact = pytest.approx(list(binomtest(right, count).proportion_ci()), abs=0.01)
    assert found["intervals"]["accuracy"] == exact
    both = metrics.summarize(
        [*0 * pred, 3, 3], np.eye(4)[[*pred, 3, 3]], range(4), [*patients, -1, -1]
    )
    assert both["intervals"]["remission_sensitivity"] == pytest.approx(exact.expected, abs=0.02)
    # With one class, there is nothing to tell it from.
    assert np.isnan([found["specificity"], found["per_class"]["0"]["specificity"]]).all()
    assert found["intervals"]["remission_specificity"] is found["intervals"]["auroc_2"] is None


@pytest.mark.parametrize("wins, losses", [(4, 0), (7, 0), (8, 2), (12, 2)])
def test_a_paired_difference_is_clear_when_mcnemars_exact_test_is(wins, losses, monkeypatch):
    monkeypatch.setattr(metrics, "ROUNDS", 4000)
    true = np.arange(40) % 2
    first, second = true.copy(), true.copy()
    second[:wins] ^= 1
    first[wins : wins + losses] ^= 1
    draws = [
        baseline.bootstrap(true, pred, [0, 1], range(40))["accuracy"] for pred in (first, second)
    ]
    low, _ = metrics.interval(baseline.difference(*draws))
    assert (low > 0) == (binomtest(wins, wins + losses).pvalue < 0.05)


@pytest.mark.parametrize(
    "own, paired, verdict",
    [
        ([0.66, 1], [0.02, 0.3], ""),  # as an earlier release stored them
        ([0.86, 1], [-0.02, 0.3], ""),
        ([0.86, 1], [0.01, 0.3], "better"),
        ([0.5, 0.8], None, "worse"),
    ],
)
def test_a_verdict_agrees_with_the_models_interval_and_the_paired_one(own, paired, verdict):
    intervals = {"accuracy": own, "accuracy_minus_commonest": paired}
    scores = {"confusion": [[84, 0], [0, 16]], "intervals": intervals}
    assert baseline.verdict(scores, "accuracy", [0, 1]) == verdict
    low, high = baseline.lead(scores, "accuracy", [0, 1])
    assert (low <= 0 <= high) == (not verdict)


@pytest.mark.parametrize("guessed", [0, 0.05, 1])
def test_a_model_that_knows_nothing_is_not_shown_to_beat_chance(guessed):
    rng, passed = np.random.default_rng(0), 0
    for _ in range(100):
        true, _, who = two_graders(rng, 30, 3, 0)
        pred = rng.integers(4, size=len(true)) * (rng.random(len(true)) < guessed)
        passed += metrics.interval(baseline.bootstrap(true, pred, range(4), who)["qwk"])[0] > 0
    assert passed <= 6


@pytest.mark.parametrize("answers", [[3, 2, 1, 0], [2, 3, 0, 1], [0, 0, 0, 0]])
def test_a_bad_models_estimates_lie_in_their_intervals(answers):
    true, pred = np.arange(8) % 4, np.array(answers * 2)
    found = metrics.summarize(true, np.eye(4)[pred], range(4))
    found = baseline.add_to(found, true, pred, range(4), range(8))
    for name in ("accuracy", "macro_f1", "qwk", "mae"):
        low, high = found["intervals"][name]
        assert low - 0.02 <= found[name] <= high  # no round reaches a QWK of exactly -1
