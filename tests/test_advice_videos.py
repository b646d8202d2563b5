"""The advice for a recorder's screens, and for videos."""

from pathlib import Path

import inputs
from advice import (
    ALL_GRADES,
    PASTE,
    case,
    count,
    distinct,
    edit,
    for_each,
    model,
    running,
    setting,
    tiny_weights,
)
from support import QUICK, TINY, rows, write_lines

TABLE = f"{TINY} --data t.csv"


def screens():
    lines = [[inputs.still(f"s{i}.png", inputs.recorded()), i % 4, i] for i in range(40)]
    inputs.sheet("path,label,patient", lines)


def videos():
    tiny_weights()
    lines = [[inputs.clip(f"{i}.mp4"), i % 2, i] for i in range(12)]
    inputs.sheet("path,label,patient", lines)


def timed_videos():
    videos()
    inputs.sheet("path,label,patient,time", [[*row.values(), 0.5] for row in rows("t.csv")])


def videos_and_a_still():
    videos()
    write_lines("t.csv", Path("t.csv").read_text(), "set/0/patient_000.png,0,99")


def visits_of_one_kind():
    tiny_weights()
    inputs.procedure_is_a_type()


def images_of_visits():
    tiny_weights()
    inputs.sheet("path,label,exam", inputs.pairs())


REPORTS = "--stage mes --data t.csv --freeze --weights start.pth --image-size 32 --epochs 2"
STILLS = f"{REPORTS} --split-by procedure"
TWELVE_VIDEOS = distinct("procedure", 12)

test_screens_and_videos = for_each(
    case(
        REPORTS.replace("--freeze", ""),
        "Pass --freeze",
        "+ --freeze",
        given=videos,
        then=TWELVE_VIDEOS,
    ),
    case(
        "--stage mes --data t.csv --epochs 2 --checkpoint run --new-patients",
        "Pass --freeze",
        "+ --freeze",
        given=videos,
        then=TWELVE_VIDEOS,
    ),
    case(TABLE, "--trim", PASTE, given=screens, then=model("trim", True)),
    case(TABLE, "--no-trim", PASTE, given=screens, then=model("no_trim", True)),
    case(REPORTS, "--procedure-labels", PASTE, given=timed_videos, then=TWELVE_VIDEOS),
    case(
        f"{REPORTS} --protocol std-a",
        "0.mp4#t=12.5",
        edit("t.csv", ".mp4", ".mp4#t=0.5"),
        given=timed_videos,
        then=setting("procedure_labels", False),
    ),
    case(
        REPORTS,
        "in separate tables",
        edit("t.csv", "set/0/patient_000.png,0,99", ""),
        given=videos_and_a_still,
        then=TWELVE_VIDEOS,
    ),
    case(
        REPORTS,
        "--columns procedure=Date",
        PASTE,
        given=visits_of_one_kind,
        then=count("out/procedures.csv", 6),
    ),
    case(
        REPORTS,
        "--columns procedure=",
        PASTE,
        given=visits_of_one_kind,
        then=distinct("procedure", 32),
    ),
    case(
        f"{STILLS} --procedure-labels",
        "name it with --columns",
        "+ --columns procedure=exam",
        given=images_of_visits,
        then=distinct("procedure", 20),
    ),
    case(
        f"{STILLS} --columns procedure=exam --frames-per-procedure 2",
        "--procedure-labels",
        PASTE,
        given=images_of_visits,
        then=setting("procedure_labels", True),
    ),
    case(
        f"{QUICK} --frames-per-procedure 2",
        "Leave it out",
        "- --frames-per-procedure 2",
        then=ALL_GRADES,
    ),
    case(f"{REPORTS} --protocol cl", "--protocol std-a", PASTE, given=videos, then=TWELVE_VIDEOS),
    case(
        f"{REPORTS} --optimizer sgd",
        "leave that flag out",
        "- --optimizer sgd",
        given=videos,
        then=TWELVE_VIDEOS,
    ),
    case(
        f"{REPORTS} --split-by image", "--split-by patient", PASTE, given=videos, then=TWELVE_VIDEOS
    ),
    case(
        f"{REPORTS} --coverage 0.8",
        "Leave out --coverage",
        "- --coverage 0.8",
        given=videos,
        then=TWELVE_VIDEOS,
    ),
    case(
        "ablate --data t.csv --freeze --weights start.pth --image-size 32",
        "use ablate.py --compare",
        running(f"{REPORTS} --out a"),
        running(f"{REPORTS} --seed 1 --out b"),
        "ablate --compare a b --out out",
        given=videos,
        then=count("out/compare.csv", 2),
    ),
)
