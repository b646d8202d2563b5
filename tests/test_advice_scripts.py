"""The advice of ablate.py and demo.py, and train.py's advice when they pass it on."""

import os
from pathlib import Path

import inputs
from advice import (
    PASTE,
    case,
    count,
    edit,
    equal,
    for_each,
    frames,
    run,
    running,
    setting,
    tally,
    tiny_weights,
)
from support import FOLDS, QUICK, SMALL, graded, picture, rows

STUDY = f"ablate --data set.csv {SMALL} --epochs 1 --out out --seeds 0"
ONE_ROW = f"{STUDY} --protocols std-a"
COMPARE = "ablate --out out --compare"
TWO_ROWS = count("out/compare.csv", 2)
REPORTS = "--stage mes --data videos.csv --freeze --weights start.pth --image-size 32 --epochs 2"


def protocols(*names):
    return tally("protocol", dict.fromkeys(names, 1), "out/table-test.csv")


def a_study():
    run(ONE_ROW)


def edited_scores():
    run(f"{STUDY} --protocols cl")
    edit("set.csv", ",0.2", ",0.3")()


def a_cross_validation_in_the_study():
    run(f"{ONE_ROW} --folds 2")


test_studies = for_each(
    case(STUDY.replace("set.csv", "set"), "--protocol std-a", PASTE, then=protocols("std-a")),
    case(
        f"{ONE_ROW} --overwrite --lr 0.1",
        "choose another --out",
        "- --overwrite",
        "+ --out new",
        given=a_study,
        then=count("new/table-test.csv", 1),
    ),
    case(
        f"{ONE_ROW} --lr 0.1",
        "choose another --out",
        "+ --out new",
        given=a_study,
        then=count("new/table-test.csv", 1),
    ),
    case(f"{ONE_ROW} --stage mes", "Leave it out", "- --stage mes", then=protocols("std-a")),
    case(
        f"{ONE_ROW} --epochs 1 cl=2",
        "not among the --protocols",
        "+ --protocols std-a cl",
        then=protocols("std-a", "cl"),
    ),
    case(
        f"{ONE_ROW} --epochs std-a:2",
        "PROTOCOL=N",
        "+ --epochs std-a=2",
        then=setting("epochs", 2, "out/convnext_tiny-std-a-resizemix-seed0"),
    ),
    case(
        f"{ONE_ROW} --folds 2 --split val",
        "takes no --fold or --split val",
        "- --split val",
        then=protocols("std-a"),
    ),
    case(
        f"{STUDY} --protocols weighted cl",
        "choose another --out",
        "+ --out new",
        given=edited_scores,
        then=count("new/table-test.csv", 2),
    ),
    case(
        f"{STUDY} --protocols weighted cl",
        "Restore the data",
        edit("set.csv", ",0.3", ",0.2"),
        given=edited_scores,
        then=protocols("cl", "weighted"),
    ),
    case(
        ONE_ROW,
        "--folds 2",
        PASTE,
        given=a_cross_validation_in_the_study,
        then=protocols("std-a"),
    ),
)


def a_comparison():
    run(f"{COMPARE} run curriculum")


def named_classes():
    run(f"{QUICK} --classes 0,1,2,3 --out four")


def other_frames():
    for number in (900, 901):
        picture(f"set/1/patient_{number}.png")
    run(f"{QUICK} --data set --out grown")


def evaluating(data, *names):
    def step():
        for name in names:
            run(f"--stage eval --checkpoint {name} --data {data} --out eval-{name}")

    return step


def other_frames_and_new_ones():
    other_frames()
    graded("new", prefix="patient_77")


def videos():
    """A run from labels of whole videos, beside one from frames that knows no procedures."""
    tiny_weights()
    for name, patients in (("videos", range(1000, 1012)), ("new", range(2000, 2006))):
        lines = [[inputs.clip(f"{i}.mp4"), i % 3, i] for i in patients]
        inputs.sheet("path,label,patient", lines, f"{name}.csv")
    run(f"{REPORTS} --out reports")


def no_validation_table():
    """As an earlier release left such a run."""
    videos()
    run(f"{REPORTS} --seed 1 --out again")
    os.remove("again/val-procedures.csv")


def unlike_studies(flags):
    def given():
        run(f"{ONE_ROW} --out a")
        run(f"{ONE_ROW} --out b {flags}")

    return given


test_comparisons = for_each(
    case(
        f"{COMPARE} cv grown",
        "the same --data and --folds as cv",
        running(f"{FOLDS} --seed 1 --out grown --overwrite"),
        given=other_frames,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} b run",
        "one of the runs in a study's folder",
        f"{COMPARE} b/convnext_tiny-std-a-resizemix-seed1 run",
        given=unlike_studies("--seeds 0 1"),
        then=TWO_ROWS,
    ),
    case(
        "report a",
        "A study holds one for each of its runs",
        "report a/convnext_tiny-std-a-resizemix-seed0",
        given=running(f"{ONE_ROW} --out a"),
        then=equal(lambda: len(list(Path("a").rglob("report.html"))), 1),
    ),
    case(f"{COMPARE} run", "two or more runs", "+ curriculum", then=TWO_ROWS),
    case(
        f"{COMPARE} run curriculum --seeds 1",
        "only the flags --split and --out",
        "- --seeds 1",
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} run curriculum",
        "Choose another folder",
        "+ --out new",
        given=a_comparison,
        then=count("new/compare.csv", 2),
    ),
    case(
        f"{COMPARE} cv again --split val",
        "Leave out --split val",
        "- --split val",
        given=running(f"{FOLDS} --seed 1 --out again"),
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} run four",
        "the same --classes",
        running(f"{QUICK} --out four --overwrite"),
        given=named_classes,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} run grown",
        f"--data {Path('run/frames.csv')}",
        running(f"{QUICK} --data run/frames.csv --out grown --overwrite"),
        given=other_frames,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} run grown",
        "Run --stage eval for each model",
        evaluating("new.csv", "run", "grown"),
        f"{COMPARE} eval-run eval-grown",
        given=other_frames_and_new_ones,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} run reports",
        "Run --stage eval for each model",
        evaluating("new.csv", "run", "reports"),
        f"{COMPARE} eval-run eval-reports",
        given=videos,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} reports again --split val",
        "leave out --split",
        "- --split val",
        given=no_validation_table,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} reports again --split val",
        "Train that run again",
        running(f"{REPORTS} --seed 1 --out again --overwrite"),
        given=no_validation_table,
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} a b",
        "the same --seeds",
        running(f"{ONE_ROW} --out a --seeds 0 1"),
        given=unlike_studies("--seeds 0 1"),
        then=TWO_ROWS,
    ),
    case(
        f"{COMPARE} a b",
        "the same --data",
        running(f"{ONE_ROW} --out c"),
        f"{COMPARE} a c",
        given=unlike_studies("--recode 2="),
        then=TWO_ROWS,
    ),
)


SOIL = "demo soil set out"
OF_TABLE = "demo soil t.csv out --quality-frames 2"


def copied(expected):
    return equal(lambda: len(list(Path("out").rglob("*.png"))), expected)


def words():
    graded("words", names=["none", "mild", "severe"])


def moved_by_one_grade():
    order = ["none", "mild", "severe"]
    pairs = ((row["label"], row["original"]) for row in rows("out/frames.csv"))
    assert {abs(order.index(new) - order.index(old)) for new, old in pairs} == {0, 1}


test_soiling = for_each(
    case(f"{SOIL} --soiled 40", "numbers from 0 to 1", "+ --soiled 0.4", then=copied(60)),
    case(f"{SOIL} --train-frames -1", "pass 1 or more", "+ --train-frames 1", then=copied(25)),
    case(f"{SOIL} --quality-frames 40", "--quality-frames 22", PASTE, then=frames(38)),
    case(
        "demo soil --split-by image sets out",
        "--data sets: no such file",
        "demo soil --split-by image set out",
        then=copied(60),
    ),
    case(
        "demo soil words out --moved 1",
        "--classes",
        "+ --classes none,mild,severe",
        given=words,
        then=moved_by_one_grade,
    ),
    case(
        OF_TABLE,
        "--columns patient=study_id",
        PASTE,
        given=inputs.unused_patient_column,
        then=copied(160),
    ),
    case(OF_TABLE, "--recode -1=", PASTE, given=inputs.negative_code, then=copied(36)),
    case(
        OF_TABLE,
        "--skip-unreadable",
        PASTE,
        given=lambda: os.remove("set/0/patient_001.png"),
        then=copied(59),
    ),
)
