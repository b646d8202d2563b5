"""The advice for folders of frames, and for quality scores."""

import os
import shutil

from advice import (
    ALL_GRADES,
    ALL_QUALITIES,
    ALL_SCORED,
    PASTE,
    case,
    for_each,
    judge,
    listed,
    model,
    run,
    running,
    scored,
    setting,
    tally,
    untrained,
)
from support import SMALL, TINY, graded, picture, write_lines

QUALITY = f"--stage quality {SMALL}"
CURRICULUM = f"--stage mes --data set {SMALL}"
EVAL = "--stage eval --checkpoint model.pt --data"


# Folders


def words():
    untrained()
    graded("words", names=["none", "mild", "severe"])


def table_among_the_folders():
    words()
    listed("path,label", lambda i, row: [f"../{row['path']}", row["label"]], "words/t.csv")


def numbers():
    untrained()
    graded("numbers", names=["201", "202", "203"])


def from_one():
    untrained()
    graded("shifted", names="123")


def folder_of_patients():
    untrained()
    graded("cases")


def folder_of_codes():
    graded("coded", (20, 20, 20, 5), ["Mayo 0", "Mayo 1", "Mayo 2", "Mayo 99"])


def loose():
    untrained()
    for i in range(5):
        picture(f"loose/{i}.png")


def archive():
    shutil.make_archive("frames", "zip", "set")


def views():
    graded("views", (12, 12), ["poor", "good"])


def only_clean():
    graded("views", (12,), ["clean"])


def mayo_from_one():
    untrained()
    graded("shifted", names=["Mayo 1", "Mayo 2", "Mayo 3"])


def a_stray_folder():
    for i in range(4):
        picture(f"set/to check/patient_90{i}.png")


def an_unknown_split():
    graded("parts/train")
    graded("parts/holdout", (4, 4, 4), prefix="patient_9")


test_folders = for_each(
    case(
        f"{EVAL} shifted",
        "--recode 'Mayo 1=0' 'Mayo 2=1' 'Mayo 3=2'",
        PASTE,
        given=mayo_from_one,
        then=ALL_SCORED,
    ),
    case(
        f"{EVAL} words --recode none=1 mild=2 severe=3",
        "--recode none=0 mild=1 severe=2",
        PASTE,
        given=words,
        then=ALL_SCORED,
    ),
    case(
        f"{TINY} --data set --recode 'to check=test'",
        "'to check=GRADE'",
        "+ --recode 'to check=2'",
        given=a_stray_folder,
        then=tally("label", {"0": 20, "1": 20, "2": 24}),
    ),
    case(
        f"{TINY} --data parts",
        "--recode holdout=SPLIT",
        "+ --recode holdout=test",
        given=an_unknown_split,
        then=tally("label", dict.fromkeys("012", 4), "out/predictions.csv"),
    ),
    case(
        f"{TINY} --data words",
        "Leave out any other with --recode NAME=",
        "+ --classes none,severe --recode mild=",
        given=words,
        then=tally("label", {"none": 20, "severe": 20}),
    ),
    case(
        f"{QUALITY} --data views --recode good=1 poor=0",
        "--recode poor=VIEW good=VIEW",
        "+ --recode poor=noisy good=clean",
        given=views,
        then=tally("label", {"clean": 12, "noisy": 12}),
    ),
    case(
        f"{TINY} --data words",
        "--classes LOWEST",
        "+ --classes none,mild,severe",
        given=words,
        then=model("classes", ["none", "mild", "severe"]),
    ),
    case(
        f"{TINY} --data words",
        "unlabelled ones for --stage predict",
        "--stage predict --checkpoint run --data words",
        given=words,
        then=scored(60),
    ),
    case(
        f"{EVAL} words",
        "--recode mild=GRADE none=GRADE severe=GRADE",
        "+ --recode mild=1 none=0 severe=2",
        given=words,
        then=ALL_SCORED,
    ),
    case(
        f"{TINY} --data words --classes a,b,c",
        "--recode mild=GRADE none=GRADE severe=GRADE",
        "+ --recode mild=b none=a severe=c",
        given=words,
        then=tally("label", dict.fromkeys("abc", 20)),
    ),
    case(
        f"{TINY} --data words",
        "If the labels are in words/t.csv, pass that as --data",
        "+ --data words/t.csv",
        given=table_among_the_folders,
        then=ALL_GRADES,
    ),
    case(
        f"{TINY} --data numbers",
        "list them in --classes",
        "+ --classes 201,202,203",
        given=numbers,
        then=model("classes", [201, 202, 203]),
    ),
    case(
        f"{TINY} --data numbers",
        "explain it with --recode",
        "+ --recode 201=0 202=1 203=2",
        given=numbers,
        then=ALL_GRADES,
    ),
    case(f"{EVAL} cases", "--classes 0,1,2", PASTE, given=folder_of_patients, then=ALL_SCORED),
    case(f"{EVAL} shifted", "--recode 1=0 2=1 3=2", PASTE, given=from_one, then=ALL_SCORED),
    case(
        f"{TINY} --data coded",
        "--recode 'Mayo 99=GRADE'",
        "+ --recode 'Mayo 99='",
        given=folder_of_codes,
        then=ALL_GRADES,
    ),
    case(f"{EVAL} loose", "--stage predict", PASTE, given=loose, then=scored(5)),
    case(
        f"{TINY} --data frames.zip",
        "Unpack archives",
        lambda: shutil.unpack_archive("frames.zip", "frames"),
        "+ --data frames",
        given=archive,
        then=ALL_GRADES,
    ),
    case(
        f"{EVAL} set/0/patient_000.png", "--stage predict", PASTE, given=untrained, then=scored(1)
    ),
    case(
        f"{TINY} --data new",
        "Pass JPEG, PNG",
        lambda: graded("new"),
        given=lambda: os.mkdir("new"),
        then=ALL_GRADES,
    ),
    case(
        f"{QUALITY} --data set",
        "--recode 0=VIEW 1=VIEW 2=VIEW",
        "+ --recode 0=clean 1=noisy 2=noisy",
        then=tally("label", {"clean": 20, "noisy": 40}),
    ),
    case(
        f"{QUALITY} --data views",
        "--recode good=GRADE poor=GRADE",
        "+ --recode good=clean poor=noisy",
        given=views,
        then=tally("label", {"clean": 12, "noisy": 12}),
    ),
    case(
        f"{QUALITY} --data views",
        "Mark some frames noisy",
        lambda: graded("views", (12, 6), ["clean", "noisy"]),
        given=only_clean,
        then=tally("label", {"clean": 12, "noisy": 6}),
    ),
    case(
        f"{QUALITY} --data views",
        "use --protocol std-a",
        f"{CURRICULUM} --protocol std-a",
        given=only_clean,
        then=ALL_GRADES,
    ),
)


# Quality scores


def scores_in_words():
    listed("path,quality", lambda i, row: [row["path"], "good" if i % 3 else "poor"], "scores.csv")


def one_score():
    judge()
    write_lines("scores.csv", "path,quality", "set/0/patient_000.png,0.9")


def view_folders():
    graded("views", (30, 0, 30), ["noisy", "", "clean"])


def poor_judge():
    """The newest quality model was near chance."""
    graded("views", (12, 12), ["noisy", "clean"])
    run(f"{QUALITY} --data views --lr 1e-12 --out runs/quality")


test_quality_scores = for_each(
    case(
        f"{CURRICULUM} --quality scores.csv",
        "--recode poor=VIEW good=VIEW",
        "+ --recode poor=noisy good=clean",
        given=scores_in_words,
        then=tally("quality", {"0.0": 20, "1.0": 40}),
    ),
    case(CURRICULUM, "--protocol std-a", PASTE, then=ALL_GRADES),
    case(CURRICULUM, "--quality FILE", "+ --quality set.csv", then=ALL_QUALITIES),
    case(
        CURRICULUM,
        "--stage quality --data FOLDER",
        running(f"train {QUALITY} --data views --lr 0.03 --epochs 5"),
        given=view_folders,
        then=setting("quality", os.path.join("runs", "quality", "model.pt")),
    ),
    case(CURRICULUM, "--protocol std-a", PASTE, given=poor_judge, then=setting("quality", None)),
    case(
        f"{CURRICULUM} --tau 0",
        "pass it as --quality",
        "+ --quality runs/quality/model.pt",
        given=poor_judge,
        then=setting("protocol", "cl"),
    ),
    case(
        f"{CURRICULUM} --quality scores.csv --tau 0",
        "pass a quality model",
        "+ --quality judge.pt",
        given=one_score,
        then=setting("quality", "judge.pt"),
    ),
    case(
        f"{CURRICULUM} --quality scores.csv",
        "Give each of these frames a score",
        lambda: shutil.copy("set.csv", "scores.csv"),
        given=one_score,
        then=ALL_QUALITIES,
    ),
    case(
        "--stage predict --checkpoint run --data set --quality run",
        "--stage quality run",
        "+ --quality judge.pt",
        given=judge,
        then=scored(60),
    ),
)
