"""Under default flags, no leak, loss or wrong result. The inputs are those of shared/unsafe.py."""

import os
import re
import shutil
import stat
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics as sk
from support import (
    SHARED,
    SMALL,
    assert_refused,
    checkpoint,
    cli,
    graded,
    needs_shared,
    picture,
    read_json,
    refusal,
    rows,
    splits_of,
    tiny_model,
)
from test_review import on_page

import ablate
import metrics
import models
from grader import Grader
from harness.pages import report

pytestmark = [needs_shared, pytest.mark.strict]
TINY = f"--stage mes --protocol std-a {SMALL} --epochs 1"
LEARN = f"{TINY} --epochs 8 --patience 8 --mix none --crop-scale 0.9 --lr 0.03"


@pytest.fixture
def unsafe(case, monkeypatch):
    monkeypatch.setattr(models, "build", tiny_model)
    return partial(case, "unsafe")


def is_whole(run, key):
    return all(len(own) == 1 for own in splits_of(run, key).values())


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
        ("model", "--data t.csv --data=t.csv", ["more than once"]),
    ],
)
def test_a_refusal_names_its_flag_before_any_long_work(name, line, expected, unsafe, capsys):
    unsafe(name)
    assert_refused(f"{TINY} {line}", capsys, *expected)
    assert not os.path.exists(os.environ["CLOE_CACHE"]) and not list(Path().glob("runs/*/*"))


def test_a_column_of_split_names_is_the_split(unsafe):
    unsafe("unused_split")
    cli(f"{TINY} --data t.csv --out run")
    assert {row["patient"] for row in rows("run/predictions.csv")} == set(map(str, range(29, 41)))


def test_spellings_stay_together_and_mended_data_is_never_resumed(unsafe, capsys):
    unsafe("id_spellings")
    study = f"--data t.csv --protocols std-a --seeds 0 {SMALL} --epochs 1 --out study"
    cli(f"{TINY} --data t.csv --out run")
    ablate.main(study.split())
    assert is_whole("run", lambda row: int(row["patient"]))
    Path("t.csv").write_text(re.sub(r",0+(\d+)$", r",\1", Path("t.csv").read_text(), flags=re.M))
    assert_refused(f"{TINY} --data t.csv --out run --resume", capsys, "another patient", "--out")
    assert_refused(study, capsys, "another patient", main=ablate.main)


def test_copies_stay_together(unsafe):
    unsafe("copies")
    cli(f"{TINY} --data t.csv --out same")
    cli(f"{TINY} --data t.csv --folds 2 --out cv")
    cli(f"{TINY} --data rf --split-by image --out augmented")
    assert is_whole("same", lambda row: row["patient"][1:])
    assert is_whole("cv/fold-1", lambda row: row["patient"][1:])
    assert is_whole("augmented", lambda row: row["path"].partition(".rf.")[0])


@pytest.mark.parametrize("way", ["", "--plain"])
def test_a_copy_of_a_test_picture_is_left_out_of_training(way, tiny, capsys):
    graded("d/train", (9, 9))
    graded("d/test", (3, 3))
    shutil.copy("d/test/0/0-00.png", "d/train/0/copy.png")
    cli(f"{TINY} --data d --out run {way}")
    assert re.search("copy.png is left out|left out of training.*copy.png", capsys.readouterr().out)
    if not way:
        assert len(rows("run/frames.csv")) == 24
        cli(f"{TINY} --data d --out run --resume")


def test_allowed_overlap_is_stated_in_the_metrics(unsafe):
    unsafe("named_splits_overlap")
    cli(f"{TINY} --data t.csv --allow-overlap --out run")
    assert "are optimistic" in str(read_json("run/metrics.json")["warnings"])


def test_eval_and_fine_tuning_test_only_on_what_is_new(unsafe, capsys):
    unsafe("seen_frames")
    cli(f"{TINY} --data t.csv --out a")
    cli("--stage eval --checkpoint a/model.pt --data t.csv --out e")
    assert "128 of the 160" in capsys.readouterr().out
    assert rows("e/predictions.csv") == rows("a/predictions.csv")
    tune = "--stage mes --protocol std-a --epochs 1 --checkpoint a/model.pt --data grown.csv"
    cli(f"{tune} --out b")
    seen = {row["patient"] for row in rows("a/frames.csv") if row["split"] != "test"}
    assert seen.isdisjoint(row["patient"] for row in rows("b/predictions.csv"))
    assert_refused(f"{tune} --folds 2", capsys, "--allow-overlap")

    trained = next(row for row in rows("a/frames.csv") if row["split"] == "train")
    for path in (trained["path"], picture("new.png")):  # nothing is left; the patient is shared
        Path("one.csv").write_text(f"path,label,patient\n{path},0,0{trained['patient']}")
        line = "--stage eval --checkpoint a/model.pt --data one.csv"
        assert_refused(line, capsys, "--allow-overlap")
        cli(f"{line} --allow-overlap --out one --overwrite")
        assert "optimistic" in str(read_json("one/metrics.json")["warnings"])


def test_a_review_page_hides_names_and_its_frames_keep_their_split(unsafe, capsys):
    unsafe("review_of_test_frames")
    cli("--stage review --data t.csv --frames 40")
    page = Path("runs/review/review.html").read_text(encoding="utf-8")
    assert "Quillfeather" not in page and "MRN4417" not in page and "label" not in on_page()[0]
    grades = [f"{frame['path']},{i % 4}" for i, frame in enumerate(on_page())]
    Path("grades.csv").write_text("\n".join(["path,label", *grades]))
    cli(f"{TINY} --data grades.csv --out back")
    tested = {row["patient"] for row in rows("t.csv") if row["split"] == "test"}
    assert {row["patient"] for row in rows("back/predictions.csv")} == tested

    cli(f"{TINY} --data t.csv --out a")
    capsys.readouterr()
    cli("--stage review --data a --out second")
    said = capsys.readouterr().out
    assert "--stage eval" in said and "--stage mes" not in said
    assert {row["split"] for row in rows("second/key.csv")} == {"test"}
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",test", ",train"))
    assert_refused(f"{TINY} --data t.csv --out a --resume", capsys, "another split", "--overwrite")


def test_a_recorders_screen_is_never_used_whole_unasked(unsafe, capsys):
    unsafe("screens")
    model = checkpoint("model.pt")
    for line in (f"predict --checkpoint {model}", "review"):
        assert_refused(f"--stage {line} --data videos", capsys, "--trim", "--no-trim")
    with pytest.raises(ValueError, match="trim=True or trim=False"):
        Grader(model)("s0.png")
    cli(f"{TINY} --data t.csv --no-trim --out whole")
    cli("--stage predict --checkpoint whole/model.pt --data videos")
    assert Grader("whole/model.pt")("s0.png") == Grader("whole/model.pt", trim=False)("s0.png")
    cli(f"{TINY} --data t.csv --trim --out cut")
    assert_refused("--stage export --checkpoint cut/model.pt", capsys, "--no-trim")


def test_twelve_bits_are_refused_and_a_blank_frame_gets_no_grade(unsafe, capsys):
    unsafe("twelve_bits")
    for stage in ("eval", "predict"):
        assert_refused(
            f"--stage {stage} --checkpoint {checkpoint('m.pt')} --data d", capsys, "12 b"
        )
    graded("set")
    Image.new("RGB", (16, 12)).save("set/0/0-00.png")
    cli("--stage eval --checkpoint m.pt --data set --out e")
    blank, test = rows("e/predictions.csv")[0], read_json("e/metrics.json")["test"]
    assert (blank["prediction"], blank["p_0"], blank["review"]) == ("", "", "blank")
    assert (test["n"], test["ungraded"]) == (59, 1)
    cli(f"{TINY} --data set --split-by image --folds 2 --out cv")
    assert len(rows("cv/suspects.csv")) == 59 and Grader("cv")("set/0/0-00.png")["low"] is None
    assert "59 test frames" in report.write_report(Path("cv")).read_text(encoding="utf-8")


def test_labels_of_videos_give_no_frame_metrics(unsafe, capsys):
    unsafe("video_labels")
    line = f"--stage eval --checkpoint {checkpoint('model.pt')} --data"
    cli(f"{line} t.csv --out e")
    assert read_json("e/metrics.json")["test"].keys() == {"n", "procedures"}
    assert_refused(f"{line} mixed.csv --skip-unreadable", capsys, "mixes whole videos")


def test_a_missing_grade_is_a_step_and_macro_means_cover_what_occurs(unsafe):
    unsafe("missing_grade")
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


def test_finished_work_is_never_replaced_and_the_cache_is_private(unsafe, capsys):
    unsafe("model")
    cli(f"{TINY} --data t.csv --out m")
    for _ in range(2):
        ablate.main(["--compare", "m", "m"])
    assert sorted(os.listdir("runs")) == ["compare", "compare-2"]
    cache = Path(os.environ["CLOE_CACHE"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())}
    assert sys.platform == "win32" or modes == {0o700, 0o600}
    weights = Path("m/model.pt").read_bytes()
    assert_refused("--stage mes --protocol std-a --out m --overwrite", capsys, "--data")
    for file in set(Path("m").iterdir()) - {Path("m/model.pt"), Path("m/config.json")}:
        file.unlink()
    assert_refused(f"{TINY} --data t.csv --out m --resume", capsys, "no last.pt")
    assert Path("m/model.pt").read_bytes() == weights


def test_a_quality_model_near_chance_is_never_picked_and_never_swapped(unsafe, capsys):
    unsafe("model")
    views = f"--stage quality --data t.csv {SMALL} --recode 0=clean 1=noisy 2=clean 3=noisy"
    cli(f"{views} --lr 1e-9")
    line = f"{TINY} --data t.csv --protocol weighted --out run --resume"
    assert_refused(line, capsys, "near chance", "--quality")
    cli(f"{line} --quality runs/quality/model.pt")
    cli(f"{views} --seed 1 --out runs/quality --overwrite")
    assert_refused(f"{line} --quality runs/quality/model.pt", capsys, "contents of --quality")


def test_real_frames_of_both_datasets_need_no_flag(tiny):
    real = sorted((SHARED / "data/hyperkvasir-grade-1").iterdir())[:30]
    for i, file in enumerate(real):
        for name in (f"ulcerative-colitis-grade-{1 + i % 3}", ["bbps-0-1", "bbps-2-3"][i % 2]):
            Path("datasets/hyperkvasir", name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, f"datasets/hyperkvasir/{name}")
    shutil.copytree(SHARED / "data/limuc-frames", "datasets/limuc")
    for line in (
        "quality",
        "mes --protocol std-a",
        "mes --protocol std-a --data datasets/hyperkvasir",
    ):
        cli(f"--stage {line} {SMALL} --epochs 1")
    assert not any(read_json(file)["trim"] for file in Path("runs").glob("*/config.json"))
    assert len(rows("runs/mes-convnext_tiny/frames.csv")) == 28


def test_eval_finds_new_frames_of_known_patients_with_no_column_or_no_run(tiny, capsys):
    cli([*f"{TINY} --data set.csv --out run".split(), "--patient-pattern", r"(\d+)\.png"])
    known = next(row for row in rows("run/frames.csv") if row["split"] == "train")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8)).save(
        "new.png"
    )
    lines = [f"{path},0,{known['patient']}" for path in (known["path"], "new.png")]
    Path("new.csv").write_text("\n".join(["path,label,study_id", *lines]))
    said = refusal("--stage eval --checkpoint run/model.pt --data new.csv", capsys)
    assert "no patient is known for" in said and "new.png" in said
    shutil.copy("run/model.pt", "copy.pt")
    line = "--stage eval --checkpoint copy.pt --data new.csv --columns patient=study_id"
    assert f"selected on: {known['patient']}" in refusal(line, capsys)


def test_a_study_takes_a_quality_model_after_its_first_row_needed_none(tiny):
    study = f"--data set --split-by image --seeds 0 {SMALL} --out study --protocols std-a"
    ablate.main(study.split())
    checkpoint("quality.pt", stage="quality", classes=["noisy", "clean"])
    ablate.main(f"{study} cl --quality quality.pt".split())
    assert [row["protocol"] for row in rows("study/table-test.csv")] == ["std-a", "cl"]
