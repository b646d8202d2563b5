"""From frames' grades to a procedure's."""

from pathlib import Path

import numpy as np
import pytest
from support import SMALL, cli, read_json, rows

import grader
from grader import procedures


def test_the_procedure_rule_by_hand():
    def procedure(grades, reviews=(), share=0.1):
        frames = [
            {"path": "v.mp4", "procedure": "v", "seconds": i, "label": i % 2, "prediction": grade}
            | {"expected_grade": grade + i / 1000, "review": dict(enumerate(reviews)).get(i, "")}
            for i, grade in enumerate(grades)
        ]
        return grader.procedures(frames, [0, 1, 2, 3], share)[0]

    got = procedure([3] * 11 + [2] * 12 + [0] * 27, ["blank"] * 5 + ["quality"] * 5 + ["uncertain"])
    assert got == {
        **{"procedure": "v", "patient": None, "label": 1, "prediction": 2},
        **{"frames": 50, "usable": 40, "worst_frame": "v.mp4#t=10", "review": "", "reasons": ""},
        **{"share_0": 27 / 40, "share_1": 0, "share_2": 12 / 40, "share_3": 1 / 40},
    }
    for threes, grade, review in (
        (1, 0, ""),
        (2, 0, "borderline"),
        (3, 3, "borderline"),
        (6, 3, ""),
    ):
        got = procedure([3] * threes + [0] * (30 - threes))
        assert (got["prediction"], got["review"]) == (grade, review)
    assert procedure([3] + [0] * 29, share=0)["prediction"] == 3
    got = procedure([2, 2], ["blank", "quality"])
    assert (got["prediction"], got["worst_frame"], got["review"]) == (None, None, "few frames")


def test_a_tables_procedures_are_scored_and_keep_their_patients_apart(tiny):
    lines = [
        f"{row['path']},{row['label']},p{i % 20},{'=baseline' if i < 40 else 'week 8'}"
        for i, row in enumerate(rows("set.csv"))
    ]
    Path("t.csv").write_text("\n".join(["path,label,patient,procedure", *lines]))
    cli(f"--stage mes --data t.csv {SMALL} --protocol std-a --lr 0.03 --out run")
    cli("--stage eval --checkpoint run/model.pt --data t.csv --allow-overlap --out e")
    table, got = rows("e/procedures.csv"), read_json("e/metrics.json")["test"]["procedures"]
    assert {(r["procedure"], r["label"], r["frames"]) for r in table} == {
        ("'=baseline", "1", "2"),
        ("week 8", "2", "1"),
    }
    right = np.mean([row["label"] == row["prediction"] for row in table])
    assert (got["n"], got["ungraded"], got["accuracy"]) == (40, 0, pytest.approx(right))
    assert read_json("run/metrics.json")["test"]["procedures"]["n"] == len(
        rows("run/procedures.csv")
    )
    assert rows("run/predictions.csv")[0].keys() >= {"patient", "procedure", "low", "review"}


@pytest.mark.parametrize(
    "classes, base, high, count, fps, review",
    [
        ([0, 1, 2, 3], 0, 3, 3, 2, "focal"),
        ([0, 1, 2, 3], 1, 2, 3, 2, "focal"),
        ([0, 1, 2, 3], 0, 3, 2, 1, ""),  # two seconds, but two frames
        ([0, 1, 2, 3], 0, 3, 5, 4, ""),  # five frames, but 1.25 s
        ([0, 1, 2, 3], 0, 1, 3, 2, ""),
        ([0, 1, 2, 3], 2, 3, 3, 2, ""),
        ([0, 1, 2, 3], 2, 0, 3, 2, ""),
        (["mild", "severe"], "mild", "severe", 3, 2, "focal"),
        ([0, 1, 2, 3, 4], 1, 2, 3, 2, ""),
        ([0, 1, 2, 3, 4], 2, 4, 3, 2, "focal"),
    ],
)
def test_a_short_severe_stretch_is_marked(classes, base, high, count, fps, review):
    grades = [base] * 50 + [high] * count + [base] * 55
    frames = [
        {
            "path": "v.mp4",
            "procedure": "v",
            "seconds": i / fps,
            "prediction": grade,
            "expected_grade": 0,
        }
        for i, grade in enumerate(grades)
    ]
    (got,) = procedures(frames, classes)
    assert (got["prediction"], got["review"]) == (base, review)
    frames[51]["review"] = "quality"
    assert procedures(frames, classes)[0]["review"] == ""
