"""Which frames and patients are new to a model."""

import os
import shutil
from pathlib import Path

import inputs
import pytest
from PIL import Image
from support import (
    ORDINARY,
    TINY,
    assert_refused,
    cli,
    graded,
    notes,
    page,
    picture,
    read_json,
    refusal,
    rows,
    unpack,
    write_lines,
)


def test_a_model_knows_its_own_and_its_ancestors_frames_under_any_name(finished, capsys):
    os.rename("run", "first")
    trained = [row for row in rows("first/frames.csv") if row["split"] == "train"]
    for i, row in enumerate(trained[::5]):  # nine frames, in other files
        Path("copies/test", row["label"]).mkdir(parents=True, exist_ok=True)
        Image.open(row["path"]).save(
            f"copies/test/{row['label']}/patient_8{i}.{'bmp' if i % 2 else 'png'}"
        )
    graded("copies/train", prefix="patient_7")
    graded("other", prefix="patient_9")
    shutil.copy("first/model.pt", "alone.pt")
    assert b"patient_0" not in Path("alone.pt").read_bytes()

    tune = (
        "--stage mes --protocol std-a --epochs 1 --device cpu --checkpoint alone.pt --new-patients"
    )
    cli(f"{tune} --data copies --allow-overlap --out leaky")
    cli(f"{tune} --data other --out child")
    cli(f"{ORDINARY} --data other --weights child --new-patients --image-size 48 --out grandchild")
    assert "9 of the 9 test files" in notes("leaky") and "test files" not in notes("child")
    assert "9 of the 9" in refusal("--stage eval --checkpoint child/model.pt --data copies", capsys)
    cli("--stage eval --checkpoint grandchild/model.pt --data set --new-patients --out b")
    cli("--stage eval --checkpoint first/model.pt --data other --out c")
    assert (len(rows("b/predictions.csv")), len(rows("c/predictions.csv"))) == (12, 60)


def test_eval_and_fine_tuning_test_only_on_what_is_new(case, capsys):
    case("seen_frames")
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


EVAL, TUNE = "--stage eval --checkpoint", "--stage mes --protocol std-a --epochs 1 --checkpoint"


@pytest.fixture
def hospital(case):
    case("hospital")
    cli(f"{TINY} --data first.csv --out a")
    shutil.copy("a/model.pt", "best.pt")


def assert_doubted(flags, capsys):
    assert "--allow-overlap" not in assert_refused(flags, capsys, "nothing shows", "--new-patients")


def assert_known(flags, capsys):
    assert_refused(flags, capsys, "have the id of a patient")


def test_a_model_away_from_its_run_needs_the_users_word(hospital, capsys):
    assert_known(f"{EVAL} a --data later.csv", capsys)
    cli(f"{TINY} --data others.csv --out b")
    shutil.copy("best.pt", "b")  # another run's folder says nothing about it
    for model in ("best.pt", "b/best.pt"):
        assert_doubted(f"{EVAL} {model} --data later.csv", capsys)
    for line in (f"{TUNE} best.pt", f"{TUNE} best.pt --folds 2", f"{TINY} --weights best.pt"):
        assert_doubted(f"{line} --data others.csv", capsys)
    cli(f"{EVAL} best.pt --data others.csv --new-patients --out e")
    assert read_json("e/metrics.json")["new_patients"] and "--new-patients" in page("e")


def test_the_patients_of_every_ancestor_are_known(hospital, capsys):
    cli(f"{TUNE} a --data others.csv --out b")
    cli(f"{TINY} --weights b --data third.csv --folds 2 --out c")
    assert "checked" not in notes("b") + notes("c")
    shutil.rmtree("a")
    for model in ("b", "c", "c/fold-0"):
        assert_known(f"{EVAL} {model} --data later.csv", capsys)
    assert b"patients" not in Path("b/model.pt").read_bytes().replace(b"needs_patients", b"")

    cli(f"{TUNE} best.pt --data others.csv --new-patients --out d")
    cli(f"{EVAL} d --data others.csv")  # its own test split
    assert_doubted(f"{EVAL} d --data later.csv", capsys)


def test_other_people_with_the_same_ids_are_all_tested_but_no_known_file_is(hospital):
    cli(f"{EVAL} a --data elsewhere.csv --new-patients --out e")
    assert len(rows("e/predictions.csv")) == 40
    cli(f"{TUNE} a --data elsewhere.csv --new-patients --out b")
    cli(f"{TINY} --data elsewhere.csv --out fresh")
    assert rows("b/frames.csv") == rows("fresh/frames.csv")
    cli(f"{EVAL} a --data mixed.csv --new-patients --out m")
    assert len(rows("m/predictions.csv")) == 60 + len(rows("a/predictions.csv"))


def test_data_with_no_patients_is_tried_with_the_runs_pattern(case, capsys):
    case("hospital")
    for name in ("first", "later", "others"):
        inputs.sheet(
            "path,label", [[r["path"], r["label"]] for r in rows(f"{name}.csv")], f"{name}-bare.csv"
        )
    cli([*f"{TINY} --data first-bare.csv --out a".split(), "--patient-pattern", r"^\w+/(\d+)"])
    assert_known(f"{EVAL} a --data later-bare.csv", capsys)
    cli(f"{EVAL} a --data others-bare.csv --out e")
    assert "checked" not in notes("e")
    cli(f"{TINY} --data first.csv --out b")
    assert_doubted(f"{EVAL} b --data later-bare.csv", capsys)


@pytest.mark.parametrize("trained_on", ["images", "published", "own"])
def test_a_test_that_cannot_be_checked_by_design_says_so(trained_on, case):
    case("hospital")
    inputs.pairs(name="limuc/Mayo {grade}/UC_patient_{patient}_{i}.bmp")
    training, test = {
        "images": ("first.csv --split-by image --columns patient=", "later.csv"),
        "published": ("limuc", "later.csv"),
        "own": ("first.csv", "limuc"),
    }[trained_on]
    cli(f"{TINY} --data {training} --out a")
    for model in ("a", shutil.copy("a/model.pt", "best.pt")):
        cli(f"{EVAL} {model} --data {test} --out e --overwrite")
        assert "patients were not checked" in notes("e")


def test_a_copys_model_is_fine_tuned_with_no_test_picture_in_training(case, capsys):
    case("hospital")
    inputs.pairs(name="d/{grade}/patient_{patient}_{i}.png")
    cli(f"{TINY} --plain --data d --out a")
    listed = [[*row.values(), "train"] for row in rows("others.csv")]
    for trained, tested in zip(listed[:12], listed[-12:], strict=True):
        tested[3] = "test"
        shutil.copy(tested[0], trained[0])
    inputs.sheet("path,label,patient,split", listed)
    assert_doubted(f"{TUNE} a --data t.csv", capsys)
    cli(f"{TUNE} a --data t.csv --new-patients --out b")
    assert len(read_json("b/config.json")["copies"]) == 12


def test_an_earlier_releases_model_is_checked_in_its_run(tiny, capsys):
    unpack("1182886")
    trained = next(row for row in rows("finished/frames.csv") if row["split"] == "train")
    write_lines("t.csv", "path,label,patient", f"{picture('new.png')},0,{trained['patient']}")
    assert_known(f"{EVAL} finished --data t.csv", capsys)
    write_lines("t.csv", "path,label,patient", "new.png,0,someone else")
    cli(f"{EVAL} finished --data t.csv --out e")
    assert "checked" not in notes("e")


def test_a_run_that_lacks_its_ancestors_ids_seeks_them_in_its_parent(hospital, capsys):
    cli(f"{TUNE} a --data others.csv --out b")
    os.remove("b/ancestors.json")  # as in a run of 0.2.0
    assert_known(f"{EVAL} b --data later.csv", capsys)
    os.rename("a", "gone")
    assert_doubted(f"{EVAL} b --data later.csv", capsys)


def test_a_link_to_a_model_and_the_word_patient_hide_no_one(hospital, capsys):
    os.symlink("a/model.pt", "link.pt")
    cli(f"{EVAL} link.pt --data others.csv --out e")
    named = [[r["path"], r["label"], f"Patient_{r['patient']}"] for r in rows("later.csv")]
    inputs.sheet("path,label,patient", named)
    assert_known(f"{EVAL} link.pt --data t.csv", capsys)


def test_the_models_pattern_gives_the_test_its_patients(tiny):
    graded("old", prefix="id1")
    graded("new", prefix="id2")
    cli(rf"{TINY} --data old --patient-pattern id(\d+) --out a")
    cli(f"{EVAL} a --data new --out e")
    assert len({row["patient"] for row in rows("e/predictions.csv")}) == 60
    assert read_json("e/metrics.json")["test"]["resampled"] == "patients"
