"""Several grades for a frame."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score
from support import (
    FROZEN_SHEET,
    SHEET,
    SMALL,
    assert_refused,
    cli,
    find_frames,
    label_counts,
    picture,
    read_json,
    refusal,
    rows,
    write_lines,
)

import data
from harness.pages import report
from harness.reading import checks

MES = f"--stage mes {SMALL} --protocol std-a --mix none --lr 0.1"
RATERS = "--columns label=r1,label=r2,label=r3"


def rater_table(name, *lines):
    Path(name).write_text("\n".join(lines))
    return Path(name)


def test_rows_columns_and_files_give_the_same_labels_and_scikit_learns_agreement(tiny, capsys):
    rng, truth = np.random.default_rng(0), {r["path"]: int(r["label"]) for r in rows("set.csv")}
    given = {
        path: {who: np.clip(grade + rng.integers(-1, 2), 0, 2) for who in "ABC"[: 1 + i % 3]}
        for i, (path, grade) in enumerate(truth.items())
    }
    long = [f"{path},{grade},{who}" for path in given for who, grade in given[path].items()]
    rater_table("rows.csv", "path,label,rater", *long)
    wide = [",".join([path, *(str(given[path].get(who, "")) for who in "ABC")]) for path in given]
    rater_table("columns.csv", "path,r1,r2,r3", *wide)
    for who in "ABC":
        rater_table(f"{who}.csv", "path,label", *(line[:-2] for line in long if line[-1] == who))
    cli(f"{MES} --data rows.csv --out rows")
    said = capsys.readouterr().out
    assert all(f"20 frame(s) were graded by {count} reader(s)" in said for count in (1, 2, 3))
    assert f"{sum(len(g) == 2 and g['A'] != g['B'] for g in given.values())} tie(s)" in said
    cli(f"{MES} --data columns.csv --columns label=r1,label=r2,label=r3 --out columns")
    cli(f"{MES} --data A.csv --grades B.csv C.csv --out files")
    assert rows("rows/frames.csv") == rows("columns/frames.csv") == rows("files/frames.csv")

    def median(grades):
        return int(np.quantile(list(grades), 0.5, method="higher"))

    cases, tested = [], rows("rows/predictions.csv")
    for row in tested:
        grades = given[os.path.relpath(row["path"])]
        assert int(row["label"]) == median(grades.values())
        for who in grades if len(grades) > 1 else ():
            others = median(grades[other] for other in grades if other != who)
            cases.append((others, grades[who], int(row["prediction"])))
    reference, *graders = zip(*cases, strict=True)
    people, model = (
        cohen_kappa_score(reference, one, weights="quadratic", labels=[0, 1, 2]) for one in graders
    )
    for run in ("rows", "columns", "files"):
        got = read_json(f"{run}/metrics.json")["test"]["raters"]
        assert (got["rater_qwk"], got["model_qwk"]) == pytest.approx((people, model))
        assert got["interval"][0] <= got["difference"] == pytest.approx(model - people)
        assert got["n"] == sum(len(given[os.path.relpath(row["path"])]) > 1 for row in tested)
    assert f"a rater {people:.3f}" in said
    assert f"{people:.3f}" in report.write_report(Path("rows")).read_text(encoding="utf-8")


def labels(frames):
    return {Path(frame.path).stem: frame.label for frame in frames}


@pytest.fixture
def four():
    for name in "abcd":
        picture(f"{name}.png")


def test_a_tie_goes_to_the_worse_and_views_are_never_taken_for_scores(four):
    lines = ["a.png,0,clean,x", "a.png,3,noisy,y", "b.png,,noisy,x", "c.png,0,clean,x"]
    grades = rater_table("t.csv", "path,label,view,rater", *lines)
    with pytest.warns(match="1 frame.s. that nobody graded"):
        assert labels(find_frames(grades)) == {"a": 3, "c": 0}
    views = find_frames(grades, data.QUALITY_CLASSES)
    assert labels(views) == {"a": "noisy", "b": "noisy", "c": "clean"}


def test_one_rater_with_two_grades_is_an_error_in_one_file_and_a_change_in_two(four, capsys):
    rater_table("t.csv", "path,label,rater", "a.png,0,x", "a.png,1,y", "a.png,0,x", "a.png,2,x")
    assert "line 5: conflicts with line 2" in refusal(f"{MES} --data t.csv", capsys)
    header = "path,label,rater,patient,split"
    first = rater_table("1.csv", header, "a.png,3,x,p,train", "b.png,1,x,q,test")
    later = rater_table("2.csv", header, "a.png,0,x,other,test", "c.png,2,y,q,train")
    with pytest.warns(match="1 grade.s. replace"):
        frames = find_frames(first, grades=[later])
    got = [(frame.label, frame.patient, frame.split) for frame in frames]
    assert got == [(0, "p", "train"), (1, "q", "test"), (2, "q", "train")]
    assert "1 patient(s)" in checks.overlap(frames)


def test_a_rater_is_the_same_in_a_later_file_whatever_the_case(capsys):
    first = write_lines("1.csv", "path,label,rater", "a.png,3,Anna B")
    later = [write_lines("2.csv", "path,label,rater", "a.png,0,annab")]
    with pytest.warns(match="1 grade.s. replace"):
        assert find_frames(first, grades=later)[0].grades == {"Anna B": 0}
    assert "'annab' is taken to be 'Anna B'" in capsys.readouterr().out
    same = write_lines("t.csv", "path,label,rater", "a.png,3,Anna", "a.png,3,anna", "b.png,0,ANNA")
    assert [frame.grades for frame in find_frames(same)] == [{"Anna": 3}, {"Anna": 0}]


def test_segments_give_their_highest_score(case, capsys):
    case("segments")
    line = [
        *FROZEN_SHEET.split(),
        "--columns",
        "label=Rectum,label=Sigmoid colon,label=Right colon",
    ]
    assert_refused(line, capsys, "--combine highest")
    cli([*line, "--combine", "highest"])
    assert label_counts() == dict.fromkeys("0123", 4) and "raters" not in capsys.readouterr().out


def test_a_code_for_no_grade_is_no_readers_grade(case):
    case("missing_code")
    cli(f"{SHEET} {RATERS} --recode 99=")
    assert read_json("run/metrics.json")["test"]["raters"]["rater_qwk"] == 1
