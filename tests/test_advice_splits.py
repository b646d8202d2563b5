"""The advice for patients and folds."""

import json
import os
import shutil
from pathlib import Path

import inputs
from advice import (
    PASTE,
    case,
    distinct,
    edit,
    equal,
    for_each,
    frames,
    listed,
    run,
    scored,
    two_folds,
)
from support import QUICK, TINY, picture, rows, write_lines

TABLE = f"{TINY} --data t.csv"


# Patients


def no_patients():
    inputs.cohort(range(1, 21), 2, "d/Mayo {grade}/case{patient}_{i}.png")


def visits():
    inputs.sheet("path,label,visit", inputs.pairs())


def ids_in_both_splits():
    splits = ["train"] * 3 + ["test"]
    lines = [[*row, splits[i % 4 if i < 16 else 0]] for i, row in enumerate(inputs.pairs())]
    inputs.sheet("path,label,study_id,split", lines)


def sides(run="out"):
    """The most splits that one patient is in."""
    pairs = {(row["patient"], row["split"]) for row in rows(f"{run}/frames.csv")}
    return max(sum(other == patient for other, _ in pairs) for patient, _ in pairs)


def hospital_numbers():
    ids_in_both_splits()
    edit("t.csv", "study_id", "Hospital No")()


def a_lost_file_with_no_patient():
    inputs.sheet("path,label,patient", inputs.pairs())
    inputs.sheet("path,label", [["p01_0.png", 0], ["gone.png", 1]], "b.csv")


test_patients = for_each(
    case(
        TABLE,
        "--columns 'patient=Hospital No'",
        PASTE,
        "+ --columns split=",
        given=hospital_numbers,
        then=equal(sides, 1),
    ),
    case(
        f"{TABLE} --grades b.csv",
        "--skip-unreadable",
        PASTE,
        given=a_lost_file_with_no_patient,
        then=equal(sides, 1),
    ),
    case(
        f"{TINY} --data d",
        r"--patient-pattern 'case(\d+)'",
        PASTE,
        given=no_patients,
        then=distinct("patient", 20),
    ),
    case(f"{TINY} --data d", "--split-by image", PASTE, given=no_patients, then=frames(40)),
    case(
        TABLE,
        "--columns patient=study_id",
        PASTE,
        given=inputs.unused_patient_column,
        then=distinct("patient", 40),
    ),
    case(
        f"{TABLE} --columns procedure=visit",
        "--split-by procedure",
        PASTE,
        given=visits,
        then=distinct("procedure", 20),
    ),
    case(
        f"{TABLE} --split-by procedure",
        "--columns procedure=HEADER",
        "+ --columns procedure=visit",
        given=visits,
        then=distinct("procedure", 20),
    ),
    case(
        f"{TINY} --data set --patient-pattern 'case(.)'",
        "Pass a pattern",
        r"+ --patient-pattern '(\d\d)\.'",
        then=distinct("patient", 20),
    ),
    case(
        TABLE,
        "add --columns patient= with nothing",
        "+ --columns patient=",
        given=ids_in_both_splits,
        then=scored(4),
    ),
    # The ids then overlap, which is a second refusal, and rightly so.
    case(
        TABLE,
        "--columns patient=study_id",
        PASTE,
        "+ --columns split=",
        given=ids_in_both_splits,
        then=equal(sides, 1),
    ),
    case(TABLE, "--columns split=", PASTE, given=inputs.named_splits_overlap, then=equal(sides, 1)),
    case(TABLE, "--allow-overlap", PASTE, given=inputs.named_splits_overlap, then=scored(40)),
)


# Folds


def partial_folds():
    two_folds()
    write_lines("part.csv", *Path("folds.csv").read_text().splitlines()[:-1])


def spare_fold():
    two_folds()
    write_lines("folds.csv", Path("folds.csv").read_text(), "other.png,2")


def twins():
    two_folds()
    shutil.copy("set/0/patient_000.png", "set/0/patient_001.png")


def namesakes():
    picture("set/1/patient_000.png")
    write_lines("set.csv", Path("set.csv").read_text(), "set/1/patient_000.png,1,0.5")
    two_folds()
    names = [[Path(row["path"]).name, row["fold"]] for row in rows("folds.csv")[:-1]]
    inputs.sheet("path,fold", names, "names.csv")


def limucs_folds():
    """Its fold 0 validates on the frames whose names end in 0."""
    for split in ("train", "val"):
        files = [
            file
            for file in Path("set").rglob("*.png")
            if (file.stem[-1] == "0") == (split == "val")
        ]
        names = {grade: [f.name for f in files if f.parent.name == grade] for grade in "012"}
        Path("lists/fold_0").mkdir(parents=True, exist_ok=True)
        Path(f"lists/fold_0/{split}.json").write_text(json.dumps(names))


def all_test():
    listed("path,label,split", lambda i, row: [row["path"], row["label"], "test"])


VALIDATED = equal(
    lambda: {r["path"][-5] for r in rows("out/frames.csv") if r["split"] == "val"}, {"0"}
)

test_folds = for_each(
    case(
        f"{QUICK} --fold 1",
        "needs --folds",
        "+ --folds folds.csv",
        given=two_folds,
        then=scored(30),
    ),
    case(
        f"{QUICK} --fold 2 --folds folds.csv",
        "leave out --fold",
        "- --fold 2",
        given=two_folds,
        then=scored(60),
    ),
    case(f"{QUICK} --folds 1", "2 to 1000", "+ --folds 2", then=scored(60)),
    case(f"{QUICK} --folds 61", "at least 61 patients", "+ --folds 2", then=scored(60)),
    case(
        f"{QUICK} --folds part.csv",
        "made for this --data",
        "+ --folds folds.csv",
        given=partial_folds,
        then=scored(60),
    ),
    case(
        f"{QUICK} --folds folds.csv",
        "remove that fold's rows",
        edit("folds.csv", "other.png,2", ""),
        given=spare_fold,
        then=scored(60),
    ),
    case(f"{QUICK} --folds folds.csv", "--allow-overlap", PASTE, given=twins, then=scored(60)),
    case(
        f"{TINY} --data set --folds folds.csv",
        "Remove one",
        lambda: os.remove("set/0/patient_001.png"),
        given=twins,
        then=scored(59),
    ),
    case(
        f"{QUICK} --folds names.csv",
        "each frame's full path",
        "+ --folds folds.csv",
        given=namesakes,
        then=scored(61),
    ),
    case(
        f"{QUICK} --folds lists",
        "choose one with --fold",
        "+ --fold 0",
        given=limucs_folds,
        then=VALIDATED,
    ),
    case(
        f"{QUICK} --folds lists --fold 1",
        "Check --folds and --fold",
        "+ --fold 0",
        given=limucs_folds,
        then=VALIDATED,
    ),
    case(f"{TABLE} --folds 2", "--columns split=", PASTE, given=all_test, then=scored(60)),
    case(
        "--stage eval --checkpoint cv/fold-0 --data t.csv --folds 2",
        "its frames.csv",
        "- --folds 2",
        "+ --data cv/fold-0/frames.csv",
        then=scored(24),
    ),
)


def test_fold_k_of_named_folds_is_the_one_that_a_cross_validation_numbers_k(finished):
    listed("path,fold", lambda i, row: [row["path"], "CAB"[i % 3]], "folds.csv")
    run(f"{QUICK} --folds folds.csv --out all")
    run(f"{QUICK} --folds folds.csv --fold 2")
    alone, among = (rows(f"{folder}/predictions.csv") for folder in ("out", "all/fold-2"))
    assert [row["path"] for row in alone] == [row["path"] for row in among] and len(alone) == 20
