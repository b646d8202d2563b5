"""The temperature and the grade intervals."""

import numpy as np
import pytest
from sklearn import metrics as sk
from test_metrics import mayo_scores

from harness.grading import calibration


def test_two_classes_are_uncertain_when_the_interval_holds_both():
    assert calibration.is_uncertain(0, 1, ["mild", "severe"]) and not calibration.is_uncertain(
        1, 1, [0, 3]
    )


def test_the_temperature_minimises_the_log_loss_and_is_bounded():
    true, probs = mayo_scores(0, 5000)
    best = calibration.fit_temperature(true, probs)
    lower, at, higher = (
        sk.log_loss(true, calibration.temper(probs, best * k)) for k in (0.99, 1, 1.01)
    )
    assert at < min(lower, higher) and best == pytest.approx(2, abs=0.1)
    assert calibration.fit_temperature([0, 1], [[0.6, 0.4], [0.4, 0.6]]) == pytest.approx(0.2)
    assert calibration.fit_temperature([1, 0], [[1, 0], [0, 1]]) == pytest.approx(5)


def test_grade_intervals_by_hand_and_their_coverage():
    probs = [[0.1, 0.6, 0.3]]  # cumulative: 0.1, 0.7 and 1
    assert calibration.ranked_probability_scores(probs)[0] == pytest.approx([0.9, 0.1, 0.5])
    for threshold, ends in ((0, (1, 1)), (0.5, (1, 2)), (np.inf, (0, 2))):
        assert calibration.grade_interval(probs, threshold, [1]) == ends
    assert calibration.conformal_threshold(np.arange(19), 0.9) == 17
    assert calibration.conformal_threshold(np.arange(8), 0.9) == np.inf
    assert [calibration.is_uncertain(low, low + 1, [1, 2, 3]) for low in (0, 1)] == [True, False]
    assert [calibration.is_uncertain(1, high, range(5)) for high in (2, 3)] == [False, True]

    threshold = calibration.conformal_threshold(
        calibration.conformal_scores(*mayo_scores(0, 5000)), 0.9
    )
    true, probs = mayo_scores(1, 5000)
    low, high = calibration.grade_interval(probs, threshold, probs.argmax(axis=1))
    assert ((low <= true) & (true <= high)).mean() == pytest.approx(0.9, abs=0.02)
