"""`eval --predictions`: any model's table gets the metrics, the report and the comparison."""

import shutil
from pathlib import Path

import inputs
import numpy as np
import pytest
from sklearn import metrics as sk
from support import assert_refused, cli, page, read_json, rows, write_lines

import ablate

SCORE = "--stage eval --predictions t.csv --out e"


def test_a_runs_own_table_gives_its_metrics_and_can_be_compared(finished):
    keep = ["path", "label", "p_0", "p_1", "p_2", "patient", "quality"]
    listed = [[row[key] for key in keep] for row in rows("run/predictions.csv")]
    inputs.sheet(",".join(keep), listed)
    shutil.rmtree("set")
    cli(SCORE)
    ours, theirs = (read_json(f"{run}/metrics.json")["test"] for run in ("e", "run"))
    assert ours == {key: theirs[key] for key in ours} and {"clean", "intervals"} <= ours.keys()
    ablate.main(["--compare", "run", "e", "--out", "c"])
    assert float(rows("c/compare.csv")[1]["qwk_diff"]) == 0
    html = page("e")
    assert "came as a table" in html and "Confusion matrix" in html and "Left out" not in html


def test_a_spreadsheet_with_named_grades_splits_and_procedures(capsys):
    rng, names = np.random.default_rng(0), ["calm", "mild", "severe"]
    true, probs = rng.integers(3, size=60), rng.dirichlet([1] * 3, 60).round(3)
    lines = [
        f"f{i}.png;{names[true[i]]};{';'.join(map(str, probs[i, ::-1])).replace('.', ',')};"
        f"P{i // 4};V{i // 2};{'train' if i < 20 else 'test'}"
        for i in range(60)
    ]
    header = "File;Truth;P_severe;p_Mild;p_calm;MRN;procedure;split"
    write_lines("t.csv", header, *lines, "lost.png;calm;;;;P99;V99;test")
    line = f"{SCORE} --columns label=Truth"
    assert_refused(line, capsys, "--classes")
    cli(f"{line} --classes calm,mild,severe")
    test = read_json("e/metrics.json")["test"]
    pair = true[20:], probs[20:].argmax(axis=1)
    assert test["qwk"] == pytest.approx(sk.cohen_kappa_score(*pair, weights="quadratic"))
    assert (test["n"], test["ungraded"], test["procedures"]["n"]) == (40, 1, 20)
    assert "To apply" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "header, row, more, expected",
    [
        ("p_0,p_1", "2.3,-1.1", "", "line 3: 2.3, -1.1 are not probabilities"),
        ("p_0,p_1", "0.9,0.8", "", "a sum of 1"),
        ("p_0,p_1", "1,", "", "line 3"),
        ("p_0,p_1", "inf,0", "", "line 3"),
        ("prob0,prob1", "1,0", "", "named p_0, p_1"),
        ("p_0,p_value", "1,0", "", "Rename any other column"),
        ("p_1,p_2", "1,0", "", "--recode 0=1 1=2"),
        ("p_0,p_1", "1,0", "--classes 0,1,2", "list them all"),
        ("p_0,p_1", "1,0", "--data t.csv", "takes no --data"),
        ("p_0,p_1", "1,0", "--stage predict", "is for --stage eval"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(header, row, more, expected, capsys):
    write_lines("t.csv", f"path,label,{header}", "a.png,0,0.5,0.5", f"b.png,1,{row}")
    assert_refused(f"{SCORE} {more}", capsys, expected)
    assert not Path("e/config.json").exists()


def test_a_patient_in_the_tables_training_and_test_rows_is_refused(capsys):
    lines = ["a.png,0,7,train,1,0", "b.png,1,7,test,0,1", "c.png,0,8,test,1,0"]
    write_lines("t.csv", "path,label,patient,split,p_0,p_1", *lines)
    assert_refused(SCORE, capsys, "--allow-overlap")
    cli(f"{SCORE} --allow-overlap")
    assert len(rows("e/predictions.csv")) == 2


def test_rows_of_other_splits_are_not_taken_for_a_test(capsys):
    write_lines("t.csv", "path,label,split,p_0,p_1", "a.png,0,train,1,0", "b.png,1,val,0,1")
    assert_refused(SCORE, capsys, "no test rows", "--columns split=")
    cli(f"{SCORE} --columns split=")
    assert len(rows("e/predictions.csv")) == 2


def test_a_comparison_does_not_depend_on_which_run_names_its_patients_better():
    for name, size in (("a", 1), ("b", 6)):
        lines = [
            f"{i}.png,{i % 2},{i // size},{i % size < 1:d},{i % size > 0:d}" for i in range(60)
        ]
        write_lines("t.csv", "path,label,patient,p_0,p_1", *lines)
        cli(f"{SCORE} --out {name}")
    ablate.main(["--compare", "a", "b", "--out", "ab"])
    ablate.main(["--compare", "b", "a", "--out", "ba"])
    low, high = (
        rows("ab/compare.csv")[1]["accuracy_low"],
        rows("ba/compare.csv")[1]["accuracy_high"],
    )
    assert float(low) == pytest.approx(-float(high))
