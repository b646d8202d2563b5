"""The advice for tables."""

from pathlib import Path

import inputs
from advice import (
    ALL_GRADES,
    ALL_QUALITIES,
    ALL_SCORED,
    PASTE,
    case,
    count,
    edit,
    for_each,
    frames,
    judge,
    listed,
    model,
    scored,
    tally,
    untrained,
)
from support import QUICK, SMALL, TINY, graded, picture, rows, write_lines

TABLE = f"{TINY} --data t.csv"
EVAL = "--stage eval --checkpoint model.pt --data"
TEN_EACH = dict.fromkeys("0123", 10)


# Tables


def moved_table():
    write_lines("away/t.csv", *Path("set.csv").read_text().splitlines())


def two_splits():
    sides = ["test", "train", "train", "train", "train"]
    listed("path,label,a,b", lambda i, r: [r["path"], r["label"], sides[i % 5], sides[i % 2]])


def two_labels():
    listed("path,mayo,grade", lambda i, row: [row["path"], row["label"], 0])


def two_readers():
    lines = [[row["path"], row["label"], "Ann"] for row in rows("set.csv")]
    inputs.sheet("path,label,annotator", [*lines, [lines[0][0], 2, "Bo"], [lines[0][0], 2, "Cy"]])


def means():
    def cells(i, row):
        return [row["path"], f"{row['label']}.3", *[row["label"]] * 3]

    listed("path,label,r1,r2,r3", cells)


def label_words():
    untrained()
    names = ["calm", "red", "bleeding"]
    listed("path,label", lambda i, row: [row["path"], names[int(row["label"])]])


def one_hot():
    def cells(i, row):
        return [row["path"], *(int(row["label"] == grade) for grade in "012"), row["label"]]

    listed("path,a,b,c,own", cells)


def empty_readers():
    listed("path,r1,r2,r3", lambda i, row: [row["path"], "", "", row["label"]])


def segments():
    listed("path,rectum,sigmoid,caecum", lambda i, row: [row["path"], row["label"], 1, 0])


def patients_as_labels():
    lines = [[picture(f"many/{i}.png"), i, i % 3] for i in range(501)]
    inputs.sheet("path,label,severity", lines)


def odd_split():
    listed("path,label,split", lambda i, row: [row["path"], row["label"], "AB"[i % 2]])


def split_in_numbers():
    listed("path,label,split", lambda i, row: [row["path"], row["label"], int(i % 4 == 0)])


def odd_quality():
    listed("path,label,quality", lambda i, row: [row["path"], row["label"], i])
    judge()


def damaged():
    Path("set/0/patient_000.png").write_text("no picture")


def two_homes():
    for home in ("new", "new/set"):
        graded(home)
    listed("path,label", lambda i, row: [f"/gone/{row['path']}", row["label"]])


READERS = f"{TABLE} --columns label=rectum,label=sigmoid,label=caecum"


def grades_and_views():
    listed("path,mayo,prep", lambda i, row: [row["path"], row["label"], "good" if i % 3 else "bad"])


def spaces_in_headers():
    listed("path,Final score", lambda i, row: [row["path"], row["label"]])


def other_endings():
    listed("path,label", lambda i, row: [row["path"].replace(".png", ".jpg"), row["label"]])


OF_VIEWS = f"--stage quality {SMALL} --data t.csv"
VIEWS = tally("label", {"clean": 40, "noisy": 20})

test_tables = for_each(
    case(
        TABLE,
        "--recode 1=SPLIT 0=SPLIT",
        "+ --recode 1=test 0=train",
        given=split_in_numbers,
        then=tally("label", dict.fromkeys("012", 5), "out/predictions.csv"),
    ),
    case(
        OF_VIEWS,
        "--columns view=HEADER",
        "+ --columns view=prep --recode good=clean bad=noisy",
        given=grades_and_views,
        then=VIEWS,
    ),
    case(
        f"{OF_VIEWS} --columns view=prep",
        "--recode bad=GRADE good=GRADE",
        "+ --recode good=clean bad=noisy",
        given=grades_and_views,
        then=VIEWS,
    ),
    case(
        TABLE,
        '--columns "label=HEADER,',
        '+ --columns "label=Final score"',
        given=spaces_in_headers,
        then=ALL_GRADES,
    ),
    case(
        TABLE,
        "the names' endings",
        edit("t.csv", ".jpg", ".png"),
        given=other_endings,
        then=ALL_GRADES,
    ),
    case(
        f"{TABLE} --recode 2=GRADE",
        "--recode 2=GRADE",
        "+ --recode 2=3",
        then=tally("label", dict.fromkeys("013", 20)),
    ),
    case(
        f"{TINY} --data away/t.csv",
        "as --images",
        "+ --images .",
        given=moved_table,
        then=ALL_GRADES,
    ),
    case(
        f"{TABLE} --images new",
        "Correct the paths",
        edit("t.csv", "/gone/", ""),
        given=two_homes,
        then=ALL_GRADES,
    ),
    case(f"{TINY} --data set", "--skip-unreadable", PASTE, given=damaged, then=frames(59)),
    case(
        f"{TINY} --data set",
        "Fix these files",
        lambda: graded("set"),
        given=damaged,
        then=ALL_GRADES,
    ),
    case(TABLE, "--columns split=HEADER", "+ --columns split=a", given=two_splits, then=scored(12)),
    case(TABLE, "--columns split=", PASTE, given=odd_split, then=scored(12)),
    case(
        TABLE, "--columns label=HEADER", "+ --columns label=mayo", given=two_labels, then=ALL_GRADES
    ),
    case(
        TABLE,
        "--columns rater=annotator",
        PASTE,
        given=two_readers,
        then=tally("label", {"0": 19, "1": 20, "2": 21}),
    ),
    case(TABLE, "--columns label=r1,label=r2,label=r3", PASTE, given=means, then=ALL_GRADES),
    case(
        TABLE,
        "list them from the lowest in --classes",
        "+ --classes calm,red,bleeding",
        given=label_words,
        then=model("classes", ["calm", "red", "bleeding"]),
    ),
    case(
        f"{EVAL} t.csv",
        "Replace GRADE by 0 or 1 or 2",
        "+ --recode calm=0 red=1 bleeding=2",
        given=label_words,
        then=ALL_SCORED,
    ),
    case(
        f"{TABLE} --columns label=a,label=b,label=c",
        "name it with --columns",
        f"{TABLE} --columns label=own",
        given=one_hot,
        then=ALL_GRADES,
    ),
    case(
        f"{TABLE} --columns label=r1,label=r2",
        "check --columns",
        f"{TABLE} --columns label=r3",
        given=empty_readers,
        then=ALL_GRADES,
    ),
    case(
        READERS, "--combine highest", PASTE, given=segments, then=tally("label", {"1": 40, "2": 20})
    ),
    case(
        READERS, "--combine median", PASTE, given=segments, then=tally("label", {"0": 20, "1": 40})
    ),
    case(
        f"{TABLE} --split-by image",
        "a table with each frame's grade",
        "+ --columns label=severity",
        given=patients_as_labels,
        then=tally("label", dict.fromkeys("012", 167)),
    ),
    case(
        f"{TABLE} --protocol cl",
        "--columns quality=",
        PASTE,
        "+ --quality set.csv",
        given=odd_quality,
        then=ALL_QUALITIES,
    ),
    case(
        TABLE,
        "--encoding cp1252",
        "+ --encoding cp1254",
        given=inputs.turkish_excel,
        then=tally("label", TEN_EACH),
    ),
    case(
        TABLE,
        "gbk (Chinese)",
        "+ --encoding gbk --columns path=图像,label=评分,patient=患者",
        given=inputs.chinese_excel,
        then=tally("label", TEN_EACH),
    ),
)


# A second table, with headers of its own


def scores(header="path,clarity"):
    listed(header, lambda i, row: [row["path"], row["quality"]], "scores.csv")


def scores_and_parts():
    scores()
    listed("path,part", lambda i, row: [row["path"], i % 2], "folds.csv")


def other_paths():
    listed("Bild,label", lambda i, row: [row["path"], row["label"]])
    scores("Datei,quality")


def labels_as_score():
    listed("path,score", lambda i, row: [row["path"], row["label"]])
    scores("path,score")
    judge()


def second_reader():
    listed("path,Befund", lambda i, row: [row["path"], 1], "b.csv")


def second_readers():
    lines = [["set/0/patient_000.png", grade, name] for grade, name in ("1A", "2B", "2C")]
    inputs.sheet("path,label,who", lines, "b.csv")


def graded_before():
    inputs.sheet("path,Befund", [["set/0/patient_000.png", 1]], "b.csv")


test_a_second_table = for_each(
    case(
        f"{QUICK} --quality scores.csv",
        "--columns quality=HEADER",
        "+ --columns quality=clarity",
        given=scores,
        then=ALL_QUALITIES,
    ),
    case(
        f"{TINY} --data set --quality scores.csv --folds folds.csv --columns quality=clarity",
        "--columns fold=HEADER",
        "+ --columns fold=part",
        given=scores_and_parts,
        then=scored(60),
    ),
    case(
        f"{QUICK} --folds folds.csv",
        "--columns fold=HEADER",
        "+ --columns fold=part",
        given=scores_and_parts,
        then=scored(60),
    ),
    case(
        f"{TABLE} --columns path=Bild --quality scores.csv",
        "--columns path=HEADER",
        "+ --columns path=Datei",
        given=other_paths,
        then=ALL_QUALITIES,
    ),
    case(
        f"{TABLE} --columns label=scores --quality scores.csv",
        "t.csv: it needs the column(s)",
        "+ --columns label=score",
        given=labels_as_score,
        then=ALL_QUALITIES,
    ),
    case(
        f"{QUICK} --grades b.csv",
        "--columns label=HEADER",
        "+ --columns label=Befund",
        given=second_reader,
        then=tally("label", {"1": 40, "2": 20}),
    ),
    case(
        f"{QUICK} --grades b.csv",
        "--columns rater=who",
        PASTE,
        given=second_readers,
        then=tally("label", {"0": 19, "1": 20, "2": 21}),
    ),
    case(
        "--stage review --data t.csv --skip-graded b.csv",
        "--columns label=HEADER",
        "+ --columns label=Befund",
        given=graded_before,
        then=count("out/key.csv", 59),
    ),
)
