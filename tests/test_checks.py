"""The checks of the data, and their warnings."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sk
from support import (
    CURRICULUM,
    QUICK,
    SMALL,
    TINY,
    assert_refused,
    cli,
    graded,
    notes,
    picture,
    read_json,
    refusal,
    rows,
    table,
    warned,
)

import data
from harness.pages import report, results
from harness.reading import checks


def test_chance_and_quality_that_follows_severity_are_put_in_words(tiny, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1 --out good")
    said = capsys.readouterr().out.partition("Selected")[2] + report.headline(
        results.read_run(Path("good"))
    )
    assert not any(word in said.lower() for word in ("qwk", "top2", "top-2"))
    assert {"qwk", "top2"} <= read_json("good/metrics.json")["test"].keys()
    for path in Path("views").glob("*/*"):
        picture(path)
    cli(f"--stage quality --data views {SMALL} --lr 1e-9 --out poor")
    assert "better than chance" in notes("poor") and "than chance" not in notes("good")

    graded("set", (30, 30, 30))
    cli(f"{QUICK} --quality good/model.pt --out a")
    cli(f"{QUICK} --quality {shutil.copy('poor/model.pt', '.')} --out b")
    assert ": 0% of the frames of grade 0 are clean, but 100%" in notes("a")
    assert "near chance" not in notes("a")
    assert "itself near chance" in notes("b") and "severity" not in notes("b")


def test_unreadable_images_stop_training_unless_skipped_and_predict_marks_them(finished, capsys):
    bad = [os.path.abspath(path) for path in ("set/0/patient_003.png", "set/2/patient_211.png")]
    os.rename("run", "intact")
    for path in bad:
        Path(path).write_bytes(b"broken")
    message = refusal(f"{CURRICULUM} --out run", capsys)
    assert all(words in message for words in [*bad, "--skip-unreadable"])
    cli(f"{CURRICULUM} --out run --skip-unreadable")
    assert read_json("run/metrics.json")["skipped"] == bad
    assert rows("run/frames.csv") == [r for r in rows("intact/frames.csv") if r["path"] not in bad]

    assert bad[0] in refusal("--stage predict --checkpoint run/model.pt --data set --out p", capsys)
    got = {row["path"]: row for row in rows("p/predictions.csv")}
    assert [path for path, row in got.items() if row["error"] or not row["prediction"]] == bad
    for row in rows("run/predictions.csv"):  # the others' rows have not shifted
        assert float(got[row["path"]]["p_0"]) == pytest.approx(float(row["p_0"]), abs=1e-5)


def test_leaks_are_reported_with_counts_and_examples():
    rows = [
        ("a", 0, "train", "1"),
        ("b", 0, "test", "1"),
        ("c", 1, "val", "2"),
        ("d", 2, "val", "3"),
    ]
    with pytest.warns() as caught:
        checks.report_doubles([data.Frame(*row) for row in rows], {"a": 7, "b": 7, "c": 8, "d": 8})
    patients, splits, grades = (str(warning.message) for warning in caught)
    assert patients.startswith("1 patient(s) are in both the test split and training: 1.")
    assert splits.startswith("1 test picture(s) are in training too")
    assert grades == "1 picture(s) have the same pixels under two grades: c = d"


def test_missing_files_are_found_before_decoding_and_listed_briefly(tiny, capsys):
    table(Path("set.csv").read_text(), [f"patient_{1000 + i}.png,1,0.5" for i in range(2000)])
    message = refusal(f"{TINY} --data t.csv", capsys)
    assert "2000 unreadable" in message and len(message) < 1500 and not os.path.exists("cache")
    warned("--data t.csv --skip-unreadable")
    assert sum(file.stat().st_size for file in Path("cache").iterdir()) < 61 * 37 * 37 * 3


def test_doubtful_data_is_named_and_ordinary_data_is_not(tiny):
    for i in range(40):
        picture(f"visits/{i % 2}/patient_{i // 2}/frame_1.png")
    assert "file name" not in warned("--data visits --classes 0,1")
    assert "out of numerical order" in warned("--data set --classes 0,2,1")


def test_many_classes_are_coped_with_and_too_many_refused(tiny, capsys):
    for i in range(300):
        picture(f"many/{i // 3}/{i}.png")
    warned(
        f"--data many --split-by image --batch-size 50 --classes {','.join(map(str, range(100)))}"
    )
    assert 'alt="Confusion' in report.write_report(Path("run")).read_text(encoding="utf-8")
    assert Image.open("run/figures/confusion.png").width < 3000
    table("path,label", [f"{i}.png,{i}" for i in range(501)])
    assert "501 classes" in refusal(f"{TINY} --data t.csv", capsys)


@pytest.mark.parametrize(
    "name, line, expected",
    [
        ("no_patient", "--data d", ["--patient-pattern", "--split-by image"]),
        ("no_patient", "--data d --folds 3", ["--patient-pattern"]),
        ("no_patient", "--data d --plain", ["patient_12", "--split-by image"]),
        ("no_patient", "--data d --split-by procedure", ["needs a procedure"]),
        ("unused_patient_column", "--data t.csv", ["--columns patient=study_id"]),
        ("some_patients_missing", "--data t.csv", ["t.csv, line 3"]),
        ("copies", "--data rf", ["--split-by image"]),
        ("named_splits_overlap", "--data t.csv", ["40 patient", "split=", "--allow-overlap"]),
        ("screens", "--data t.csv", ["--trim", "--no-trim"]),
        ("twelve_bits", "--data d --split-by image", ["12 bits"]),
        ("mayo_as_bbps", "--data t.csv --stage quality", ["'mayo'", "--stage mes"]),
        ("patients_as_grades", "--data patients", ["--classes"]),
        ("ordinary", "--data t.csv --data=t.csv", ["more than once"]),
    ],
)
def test_a_refusal_names_its_flag_before_any_long_work(name, line, expected, case, capsys):
    case(name)
    assert_refused(f"{TINY} {line}", capsys, *expected)
    assert not os.path.exists(os.environ["CLOE_CACHE"]) and not list(Path().glob("runs/*/*"))


def test_a_quality_model_near_chance_is_never_picked_and_never_swapped(case, capsys):
    case("ordinary")
    views = f"--stage quality --data t.csv {SMALL} --recode 0=clean 1=noisy 2=clean 3=noisy"
    cli(f"{views} --lr 1e-9")
    line = f"{TINY} --data t.csv --protocol weighted --out run --resume"
    assert_refused(line, capsys, "near chance", "--quality")
    cli(f"{line} --quality runs/quality/model.pt")
    cli(f"{views} --seed 1 --out runs/quality --overwrite")
    assert_refused(f"{line} --quality runs/quality/model.pt", capsys, "contents of --quality")


@pytest.mark.parametrize(
    "rare, common, warns",
    [
        ((2, 15), (118, 200), True),
        ((2, 15), (12, 20), True),
        ((0, 3), (118, 200), False),
        ((6, 15), (118, 200), False),
    ],
)
def test_a_rare_grade_that_is_mostly_noisy_is_warned_of(rare, common, warns, recwarn):
    frames = [
        data.Frame(f"{i}.png", grade, "train", quality=float(i < clean))
        for grade, (clean, count) in {3: rare, 0: common}.items()
        for i in range(count)
    ]
    checks.check_severity(frames, 0.5)
    assert any("of grade 3 are clean" in str(found.message) for found in recwarn) == warns


def test_the_quality_stage_shows_what_each_tau_does_to_its_validation_frames(tiny, capsys):
    graded("views", (50, 50), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --lr 0.003 --out q")
    said = capsys.readouterr().out
    is_clean = np.array(
        [r["label"] == "clean" for r in rows("q/frames.csv") if r["split"] == "val"]
    )
    scores = np.load("q/probabilities.npz")["model-val"][:, 1]
    shown = re.findall(r"(?m)^ +(0\.\d) +(\d+)% +(\d+)%$", said)
    assert [tau for tau, *_ in shown] == ["0.3", "0.4", "0.5", "0.6", "0.7"]
    for tau, kept, caught in shown:
        assert int(kept) == round(100 * sk.recall_score(is_clean, scores >= float(tau)))
        assert int(caught) == round(100 * sk.recall_score(~is_clean, scores < float(tau)))
