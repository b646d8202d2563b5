"""The advice for run folders, resuming, models' pasts, review pages and tables of predictions."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import inputs
import pytest
from advice import (
    PASTE,
    case,
    count,
    distinct,
    edit,
    equal,
    follow,
    for_each,
    frames,
    run,
    running,
    scored,
    setting,
    two_folds,
    untrained,
)
from PIL import Image
from support import (
    FOLDS,
    ORDINARY,
    QUICK,
    TINY,
    checkpoint,
    contents,
    edit_code,
    graded,
    interrupted,
    notes,
    picture,
    rows,
    same_weights,
    write_lines,
)

from harness import files

PREDICT = "--stage predict --checkpoint run --data set"
BY_FOLDS = "--stage predict --checkpoint cv --data set"
USUAL = "runs/mes-convnext_tiny"  # the folder of a single run with no --out
DELETE_FOLD = f"Delete {Path('cv/fold-1')}, and repeat"
AGAIN = "pass --overwrite in place of --resume"


def a_users_file():
    write_lines("mine/frames.csv", "my own list")


def a_page():
    run("--stage review --data set --out page")


def no_list_of_frames():
    os.remove("run/frames.csv")


def delete_fold():
    shutil.rmtree("cv/fold-1")


def one_fold_missing():
    delete_fold()
    os.remove("cv/metrics.json")


def one_fold_damaged():
    os.remove("cv/fold-1/model.pt")


def folds_in_the_usual_folder():
    delete_fold()
    os.renames("cv", USUAL)


def a_foreign_fold():
    run(f"{FOLDS} --seed 1 --out other")
    delete_fold()
    shutil.copytree("other/fold-1", "cv/fold-1")


def a_file():
    Path("taken").touch()


test_run_folders = for_each(
    case(
        f"{QUICK} --out run --folds 2",
        "Add --overwrite",
        "+ --overwrite",
        then=count("run/predictions.csv", 60),
    ),
    case(
        "--stage mes --data set.csv --epochs 1 --checkpoint run --out run",
        "this command's inputs",
        "+ --out out",
        then=frames(60),
    ),
    case(f"{QUICK} --out run", "--overwrite", PASTE, then=setting("epochs", 1, "run")),
    case(f"{QUICK} --out run", "another folder", "+ --out out", then=frames(60)),
    case(f"{QUICK} --out taken", "Pass a folder", "+ --out out", given=a_file, then=frames(60)),
    case(f"{QUICK} --out set.csv/run", "Choose another --out", "+ --out out", then=frames(60)),
    case(
        f"{QUICK} --out mine",
        "another folder",
        "+ --out out",
        given=a_users_file,
        then=frames(60),
    ),
    case(f"{PREDICT} --out run", "another folder", "+ --out out", then=scored(60)),
    case(
        f"{TINY} --out run --overwrite",
        "Pass your --data",
        "+ --data set",
        then=setting("data", "set", "run"),
    ),
    case(
        f"{TINY} --data run/frames.csv --out run --overwrite",
        "Copy it elsewhere",
        lambda: shutil.copy("run/frames.csv", "kept.csv"),
        "+ --data kept.csv",
        then=setting("data", "kept.csv", "run"),
    ),
    case(
        "--stage review --data set --frames 9 --out page",
        "Choose another folder",
        "+ --out out",
        given=a_page,
        then=count("out/key.csv", 9),
    ),
)

test_resuming = for_each(
    case(
        f"train {TINY} --data t.csv --lr 0.03 --resume",
        f"--folds 2 --out {USUAL}",
        PASTE,
        given=folds_in_the_usual_folder,
        then=count(f"{USUAL}/fold-1/predictions.csv", 24),
    ),
    case(
        f"{ORDINARY} --out run --resume --seed 1",
        "Undo that",
        "- --seed 1",
        then=setting("seed", 0, "run"),
    ),
    case(
        f"{ORDINARY} --out run --resume --seed 1",
        "another --out",
        "+ --out out",
        then=setting("seed", 1),
    ),
    case(
        f"{ORDINARY} --out run --resume --seed 1",
        AGAIN,
        "- --resume",
        "+ --overwrite",
        then=setting("seed", 1, "run"),
    ),
    case(
        f"{QUICK} --out run --resume",
        AGAIN,
        "- --resume",
        "+ --overwrite",
        given=no_list_of_frames,
        then=count("run/frames.csv", 60),
    ),
    case(
        f"{FOLDS.removesuffix(' --folds 2')} --out cv --resume",
        "--folds 2",
        PASTE,
        given=delete_fold,
        then=count("cv/fold-1/predictions.csv", 24),
    ),
    case(
        f"{FOLDS} --out cv --fold 1 --seed 1",
        "Undo that",
        "- --seed 1",
        given=one_fold_missing,
        then=count("cv/predictions.csv", 48),
    ),
    case(
        f"{FOLDS} --out cv --fold 1 --seed 1",
        "--overwrite with no --fold",
        "- --fold 1",
        "+ --overwrite",
        given=one_fold_missing,
        then=setting("seed", 1, "cv/fold-0"),
    ),
    case(
        BY_FOLDS,
        "Repeat the command that trains it, with --resume",
        running(f"{FOLDS} --out cv --resume"),
        given=delete_fold,
        then=scored(60),
    ),
    case(
        BY_FOLDS,
        DELETE_FOLD,
        delete_fold,
        running(f"{FOLDS} --out cv --resume"),
        given=one_fold_damaged,
        then=scored(60),
    ),
    case(
        BY_FOLDS,
        "trained the folds, with --overwrite",
        running(f"{FOLDS} --out cv --overwrite"),
        given=a_foreign_fold,
        then=scored(60),
    ),
)


@pytest.mark.parametrize("folds", ["2", "folds.csv"])
def test_a_damaged_fold_is_trained_again_and_the_other_is_kept(folds, tiny, capsys):
    two_folds()
    run(line := f"{QUICK} --folds {folds} --out cv")
    pooled, kept = rows("cv/predictions.csv"), Path("cv/fold-0/model.pt").stat().st_mtime_ns
    os.remove("cv/fold-1/metrics.json")
    follow(capsys, f"{line} --resume", DELETE_FOLD, delete_fold)
    assert rows("cv/predictions.csv") == pooled
    assert Path("cv/fold-0/model.pt").stat().st_mtime_ns == kept


def test_one_fold_of_a_table_never_replaces_a_whole_cross_validation(tiny, capsys):
    two_folds()
    run(line := f"{QUICK} --folds folds.csv --out cv")
    before = contents("cv")
    follow(capsys, f"{line} --fold 1 --overwrite", "made with --folds folds.csv", "+ --out out")
    assert contents("cv") == before and len(rows("out/predictions.csv")) == 30


@pytest.mark.parametrize("advice", ["Wait", "choose another --out"])
def test_a_folder_in_use(advice, tiny, capsys):
    with ExitStack() as held:
        held.enter_context(files.lock(Path("busy")))
        step = held.close if advice == "Wait" else "+ --out out"
        follow(capsys, f"{QUICK} --out busy", advice, step)
    assert len(rows("busy/frames.csv" if advice == "Wait" else "out/frames.csv")) == 60


def test_a_run_resumes_once_the_disk_has_room(finished, monkeypatch, capsys):
    def full(descriptor):
        if Path("out/last.pt").exists():
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        follow(capsys, ORDINARY, "Add --resume", disk.undo, "+ --resume")
    assert same_weights("out/model.pt", "run/model.pt")


@pytest.mark.parametrize(
    "line, advice",
    [
        (ORDINARY, "Add --resume"),
        ("report out", "the command that began it, with --resume"),
        ("ablate --compare run out", "the command that began it, with --resume"),
    ],
)
def test_an_interrupted_run_is_finished_by_resuming(line, advice, finished, monkeypatch, capsys):
    interrupted(f"{ORDINARY} --out out", monkeypatch, capsys)
    resume = "+ --resume" if line == ORDINARY else running(f"{ORDINARY} --resume")
    follow(capsys, line, advice, resume)
    assert same_weights("out/model.pt", "run/model.pt")


@pytest.mark.parametrize("flags", ["--allow-new-code", "--out other"])
@pytest.mark.parametrize("folds", ["", "--folds 2"])
def test_changed_code(folds, flags, tiny, monkeypatch, capsys):
    if folds:
        run(f"{ORDINARY} {folds} --fold 0")
    else:
        interrupted(f"{ORDINARY} --out out", monkeypatch, capsys)
    edit_code(monkeypatch)
    follow(capsys, f"{ORDINARY} {folds} --resume", flags.split()[0], f"+ {flags}")
    is_mixed = flags == "--allow-new-code"
    assert ("two versions" in notes("out" if is_mixed else "other")) == is_mixed


# Who is new to a model


def same_ids():
    graded("elsewhere")


def other_ids():
    graded("new", prefix="patient_9")


def no_ids():
    graded("new", prefix="case")
    listed = [[row["path"], row["label"], f"x{i}"] for i, row in enumerate(rows("new.csv"))]
    inputs.sheet("path,label,who", listed, "new.csv")


def a_lone_model():
    other_ids()
    shutil.copy("run/model.pt", "lone.pt")


def only_its_training_frames():
    other_ids()
    listed = [[r["path"], r["label"]] for r in rows("run/frames.csv") if r["split"] == "train"]
    inputs.sheet("path,label", listed, "seen.csv")


def a_known_patient():
    other_ids()
    known = next(row["patient"] for row in rows("run/frames.csv") if row["split"] == "train")
    picture(f"new/0/again/patient_{known}.png")


EVAL = "--stage eval --checkpoint run --data"
TUNE = "--stage mes --protocol std-a --epochs 1 --checkpoint run"

test_patients_that_may_not_be_new = for_each(
    case(f"{EVAL} new", "--new-patients", PASTE, given=no_ids, then=scored(60)),
    case(
        f"{EVAL} new.csv",
        "--columns patient=HEADER",
        "+ --columns patient=who",
        given=no_ids,
        then=distinct("patient", 60, "out/predictions.csv"),
    ),
    case(
        f"{EVAL} new",
        "--patient-pattern",
        r"+ --patient-pattern 'case\d+'",
        given=no_ids,
        then=distinct("patient", 60, "out/predictions.csv"),
    ),
    case(
        "--stage eval --checkpoint lone.pt --data new",
        "use that run's folder",
        "+ --checkpoint run/model.pt",
        given=a_lone_model,
        then=scored(60),
    ),
    case(
        f"{EVAL} seen.csv",
        "--allow-overlap",
        PASTE,
        given=only_its_training_frames,
        then=scored(45),
    ),
    case(
        f"{EVAL} seen.csv",
        "Pass new data",
        "+ --data new",
        given=only_its_training_frames,
        then=scored(60),
    ),
    case(f"{EVAL} new", "--new-patients", PASTE, given=a_known_patient, then=scored(61)),
    case(f"{EVAL} new", "--allow-overlap", PASTE, given=a_known_patient, then=scored(61)),
    case(
        f"{EVAL} new",
        "remove their frames",
        lambda: shutil.rmtree("new/0/again"),
        given=a_known_patient,
        then=scored(60),
    ),
    case(
        f"{TUNE} --data elsewhere --folds 2",
        "--new-patients",
        PASTE,
        given=same_ids,
        then=scored(60),
    ),
    case(f"{TUNE} --data set --folds 2", "--allow-overlap", PASTE, then=scored(60)),
    case(
        f"{TUNE} --data set --folds 2",
        "Pass other data",
        "+ --data new",
        given=other_ids,
        then=scored(60),
    ),
)


# Grading, and review pages


def blank_frames():
    untrained()
    for i in range(3):
        inputs.still(f"new/{i}/black.png", Image.new("RGB", (48, 48)))


def a_readers_grades():
    a_page()
    write_lines("grades.csv", "path,label", *(f"{row['id']},1" for row in rows("page/key.csv")))
    untrained()


def moved_frames():
    """The frames have moved, and their user has edited the key to match."""
    a_readers_grades()
    shutil.copy("page/key.csv", "kept.csv")
    os.rename("set", "moved")
    edit("page/key.csv", f"{os.sep}set{os.sep}", f"{os.sep}moved{os.sep}")()


def a_trimming_model():
    checkpoint("model.pt", trim=True)


GRADES = "--stage eval --checkpoint model.pt --data grades.csv"

test_grading_and_review = for_each(
    case(
        "--stage eval --checkpoint model.pt --data new",
        "Check the files",
        "+ --data set",
        given=blank_frames,
        then=scored(60),
    ),
    case(
        "--stage export --checkpoint model.pt",
        "--no-trim",
        PASTE,
        given=a_trimming_model,
        then=equal(Path("out/model.onnx").exists, True),
        marks=pytest.mark.slow,
    ),
    case(
        "--stage review --data new",
        "--no-trim",
        PASTE,
        given=blank_frames,
        then=count("out/key.csv", 3),
    ),
    case(
        "--stage review --data run --classes a,b",
        "List one name for each",
        "+ --classes a,b,c",
        then=setting("classes", ["a", "b", "c"]),
    ),
    case(
        "--stage review --data run --classes a,b",
        "leave out --classes",
        "- --classes a,b",
        then=setting("classes", [0, 1, 2, 3]),
    ),
    case(
        "--stage review --data set --skip-graded set.csv",
        "no --skip-graded",
        "- --skip-graded set.csv",
        then=count("out/key.csv", 60),
    ),
    case(GRADES, "Pass --key", "+ --key page/key.csv", given=a_readers_grades, then=scored(60)),
    case(
        f"{GRADES} --key t.csv",
        "Pass that file",
        f"{GRADES} --key page/key.csv",
        given=a_readers_grades,
        then=scored(60),
    ),
    case(
        f"{GRADES} --key page/key.csv",
        "Restore the file. If the frames moved, pass --images",
        lambda: shutil.copy("kept.csv", "page/key.csv"),
        "+ --images moved",
        given=moved_frames,
        then=scored(60),
    ),
)


# Tables of predictions


def predictions(header="p_0,p_1", labels="01", splits=("test", "test"), patients="ab"):
    lines = [[f"{i}.png", labels[i], patients[i], splits[i], 1 - i, i] for i in range(2)]
    inputs.sheet(f"path,label,patient,split,{header}", lines)


def other_headers():
    predictions("prob0,prob1")


def named_columns():
    predictions("p_calm,p_red", ["calm", "red"])


def named_labels():
    predictions(labels=["calm", "red"])


def no_test_rows():
    predictions(splits=["val", "val"])


def a_patient_on_both_sides():
    predictions(splits=["train", "test"], patients="aa")


def right(expected):
    def correct():
        return sum(row["label"] == row["prediction"] for row in rows("out/predictions.csv"))

    return equal(correct, expected)


SCORE = "--stage eval --predictions t.csv"

test_predictions = for_each(
    case(SCORE, "Rename them", edit("t.csv", "prob", "p_"), given=other_headers, then=right(2)),
    case(SCORE, "--classes", "+ --classes calm,red", given=named_columns, then=right(2)),
    case(
        f"{SCORE} --classes calm,red",
        "give their numbers with --recode instead",
        f"{SCORE} --recode calm=0 red=1",
        given=named_labels,
        then=right(2),
    ),
    case(SCORE, "--columns split=", PASTE, given=no_test_rows, then=right(2)),
    case(SCORE, "--allow-overlap", PASTE, given=a_patient_on_both_sides, then=right(1)),
)
