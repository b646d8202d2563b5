"""Tables as hospitals export them: read rightly, or refused with the cause."""

import csv
import io
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from support import (
    FROZEN_SHEET,
    SHEET,
    TINY,
    assert_refused,
    checkpoint,
    cli,
    column,
    drawn,
    film,
    find_frames,
    label_counts,
    picture,
    refusal,
    rows,
    table,
    warned,
    write_lines,
)

import data
from grader import Grader
from harness.reading import tables
from harness.settings import Settings

RATERS = "--columns label=r1,label=r2,label=r3"


@pytest.mark.parametrize("seed", range(150))
def test_a_table_reads_the_same_however_it_was_saved(seed):
    rng = random.Random(seed)
    names = ["a.png", "é b.png", "sub/c,d;e.png", "sub/it's.png"]
    want = [
        data.Frame(os.path.abspath(name), i, "train", f"00{i}", rng.randint(0, 100) / 100)
        for i, name in enumerate(names)
    ]
    spell = rng.choice([str, str.upper, str.title, " {} ".format])
    header = [rng.choice(["path", "file", "image", "file_name"])]
    header += [rng.choice(["label", "grade", "mayo"]), "split", "patient id", "quality", "notes"]
    slash, point = rng.choice("/\\"), rng.choice(".,")
    rows = [
        [
            name.replace("/", slash),
            rng.choice(["{}", "{}" + point + "0", "Mayo {}"]).format(frame.label),
            spell("train"),
            frame.patient,
            str(frame.quality).replace(".", point),
            rng.choice(["", 'said "fine",\nthen left']),
        ]
        for name, frame in zip(names, want, strict=True)
    ]
    rng.shuffle(rows)
    order = rng.sample(range(6), 6)
    rows = [[row[i] for i in order] for row in [list(map(spell, header)), *rows]]
    rows.insert(rng.randint(0, 5), rng.choice([[], [""] * 6]))
    text = io.StringIO()
    dialect = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(["\n", "\r\n"])}
    writer = csv.writer(text, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), **dialect)
    writer.writerows(rng.choice([[], [["Export, March"], []]]) + rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    Path("table.csv").write_bytes(text.getvalue().encode(encoding))

    named = "cp1252" if encoding == "cp1252" else None
    assert find_frames("table.csv", encoding=named) == sorted(want, key=lambda frame: frame.path)
    scores = tables.read_scores(Path("table.csv").resolve(), want, Settings(encoding=named))
    assert scores == [frame.quality for frame in want]


@pytest.mark.parametrize(
    "row, problem",
    [
        ("b.png,,0.5,train", "label is missing on line 4"),
        ("b.png,1,1.2,train", "quality must .* '1.2' .line 4"),
        ("b.png,1,-0.1,train", "quality must .* '-0.1' .line 4"),
        ("b.png,N/A,0.5,train", "label is missing on line 4"),
        ("b.png,1,0,5,train", "line 4: .*do not match the header"),
        ("b.png,1,0.5,holdout", "split must .* 'holdout' .line 4"),
        ("./a.png,1,0.5,train", "line 4: conflicts with line 2"),
    ],
)
def test_a_bad_row_is_an_error_that_gives_its_line(row, problem):
    Path("table.csv").write_text(f"path,label,quality,split\na.png,0,0.5,train\n\n{row}\n")
    with pytest.raises(ValueError, match=f"table.csv.*{problem}"):
        find_frames("table.csv")


@pytest.mark.parametrize("first, second", [('"deep ulcer', "fine"), ('"', '"')])
def test_a_stray_quote_in_a_note_swallows_no_row(first, second):
    Path("table.csv").write_text(f"path,label,notes\na.png,1,{first}\nb.png,2,{second}\nc.png,0,\n")
    with pytest.raises(ValueError, match="close every quote"):
        find_frames("table.csv")


def test_a_column_that_looks_meant_for_us_is_used_or_named():
    Path("table.csv").write_text("File,Mayo,Patient No.,Train/Test,Mayo (2nd)\na.png,1,07,Test,2\n")
    with pytest.warns(match=r"'Mayo \(2nd\)' is not used"):
        assert find_frames("table.csv") == [data.Frame(os.path.abspath("a.png"), 1, "test", "07")]


def test_two_columns_that_could_be_the_label_are_an_error():
    Path("table.csv").write_text("file,grade,mayo\na.png,0,1\n")
    with pytest.raises(ValueError, match="grade and mayo"):
        find_frames("table.csv")


def test_scores_match_by_path_and_by_name_only_where_that_is_certain():
    for name in ("0/a", "1/a", "1/b"):
        picture(f"set/{name}.png")
    frames, table = find_frames("set"), Path("scores.csv")
    table.write_text("path,quality\nset/0/a.png,0.1\n1/a.png,0.2\nb.png,0.3\n")
    assert tables.read_scores(table, frames, Settings()) == [0.1, 0.2, 0.3]
    table.write_text("path,quality\nother/b.png,0.3\n")
    assert tables.read_scores(table, frames, Settings()) == [None] * 3
    table.write_text("path,quality\na.png,0.1\n")
    with pytest.raises(ValueError, match="line 2: a.png could be"):
        tables.read_scores(table, frames, Settings())


@pytest.mark.parametrize("on_disk, written", [("e\u0301", "\u00e9"), ("\u00e9", "e\u0301")])
def test_accents_match_in_either_unicode_form(on_disk, written):
    picture(f"set/{on_disk}/{on_disk}.png")
    Path("table.csv").write_bytes(f"path,label\nset/{written}/{written}.png,1".encode())
    Path("scores.csv").write_bytes(f"path,quality\n{written}/{written}.png,0.5".encode())
    frames = find_frames("table.csv")
    assert os.path.exists(frames[0].path) and tables.read_scores(
        Path("scores.csv"), frames, Settings()
    ) == [0.5]
    assert column(find_frames("set", ["other", written]), "label") == [written]


def test_every_header_is_accounted_for_and_can_be_named(capsys):
    table("path,label,phase,quality", ["a.png,0,train,3", "b.png,1,test,5"])
    assert column(find_frames("t.csv", columns={"quality": "", "split": ""}), "split") == [
        None,
        None,
    ]
    shown = capsys.readouterr().out
    assert "path from 'path'" in shown and "Not used: 'phase', 'quality'" in shown
    frames = find_frames("t.csv", columns={"split": "Phase", "quality": ""})
    assert column(frames, "split") == ["train", "test"]
    with pytest.raises(ValueError, match="stage, but its headers are 'path', 'label', 'phase'"):
        find_frames("t.csv", columns={"split": "stage"})


def test_ids_find_their_images_and_rows_without_a_label_can_be_skipped(tiny, capsys):
    files = [f"pics/{i % 3}/id.{i}.{'JPG' if i % 2 else 'png'}" for i in range(21)]
    lines = [f"id.{i},{i % 2 if i else ''},," for i in range(21)]
    table(
        'Image name,"grade, first",,',
        [line.replace("id.1,", "1/id.1.jpg,") for line in lines],
        files,
    )
    message = refusal(f"{TINY} --data t.csv --columns path=id", capsys)
    assert "'grade, first'" in message and "--columns" in message and message.count("\n") < 9
    flags = [*f"{TINY} --data t.csv --images pics --split-by image --out run".split(), "--columns"]
    flags.append("path=Image name,label=grade, first")
    assert "the label is missing on line 2" in refusal(flags, capsys)
    cli([*flags, "--skip-unreadable"])
    assert {row["path"] for row in rows("run/frames.csv")} == set(map(os.path.abspath, files[1:]))
    picture("pics/id.4.jpg")
    assert "id.4 could be" in refusal([*flags, "--overwrite"], capsys)


def test_a_tables_paths_give_splits_and_patients_below_its_own_folder_only():
    names = ["train/patient_1/a.png", "test/patient_2/b.png", "c.png"]
    os.mkdir("test")
    path = table("path,label", [f"{name},1" for name in names], name="test/patient_9/t.csv")
    got = [(frame.split, frame.patient) for frame in find_frames(path)]
    assert got == [(None, None), ("test", "2"), ("train", "1")]
    frames = find_frames(path, columns={"split": "", "patient": ""})
    assert {(frame.split, frame.patient) for frame in frames} == {(None, None)}


@pytest.mark.parametrize("missing", ["NA", "n/a", "#N/A", "NaN", "NULL", "None", "-", "?", "\\N"])
def test_the_usual_spellings_of_a_missing_value(missing):
    table(
        "path,label,patient,quality",
        [f"a.png,1,{missing},{missing}", "b.png,0,Nan1,0.5"],
        ["a.png", "b.png"],
    )
    frames = find_frames("t.csv")
    assert (column(frames, "patient"), column(frames, "quality")) == ([None, "Nan1"], [None, 0.5])


def test_predict_ignores_quality_codes_and_training_doubts_them(tiny, capsys):
    lines = [f"{row['path']},{row['label']},{i % 3}" for i, row in enumerate(rows("set.csv"))]
    table("image,DR,quality", lines)
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data t.csv --out p")
    assert "not from 0 to 1" in capsys.readouterr().err and len(rows("p/predictions.csv")) == 60
    table("path,label,quality", [line.replace(",2", ",1") for line in lines])
    assert "only 0 and 1" in warned("--data t.csv")


def test_a_separator_that_is_not_read_is_named():
    with pytest.raises(ValueError, match="(?s)'path label'.*separator"):
        find_frames(table("path label", ["a.png 1"], name="list.txt"))


@pytest.mark.parametrize(
    "column", ["start", "End", "End (s)", "time", "timestamp", "seconds", "frame", "frame_number"]
)
def test_a_label_beside_a_time_does_not_cover_the_whole_video(column, tiny, capsys):
    write_lines("t.csv", f"path,{column},mayo", f"{film('a.mp4', drawn(3))},2,3")
    flags = f"--stage eval --checkpoint {checkpoint('model.pt')} --data t.csv"
    for command in (flags, f"{TINY} --data t.csv"):
        assert "a.mp4#t=12.5" in refusal(command, capsys)
    cli(f"{flags} --procedure-labels")
    assert rows("runs/eval/procedures.csv")[0]["label"] == "3"


@pytest.mark.parametrize("rounded", ["2,02403E+11", "2.02403e+11", "2E+11"])
def test_ids_that_a_spreadsheet_rounded_are_refused(rounded):
    with pytest.raises(ValueError, match="line 3.*as text"):
        find_frames(
            write_lines("t.csv", "path;label;patient", "a.png;0;2E11", f"b.png;1;{rounded}")
        )


def test_each_mistake_is_named_by_its_cause(tiny, capsys):
    write_lines("export.json", '[{"image": "a.png"}]')
    write_lines("t.csv", "id,annotator,label,image", "1,x,0,a.png", "2,y,1,a.png")
    for flags, cause in (
        ("--data export.json", "is JSON"),
        ("--data t.csv", "add --columns rater=annotator"),
        ("--data set --weights set", "--weights set is a folder"),
    ):
        assert cause in refusal(f"{TINY} {flags}", capsys)
    with pytest.raises(ValueError, match="cuda:99 is not available"):
        Grader(checkpoint("model.pt"), device="cuda:99")


def test_a_column_of_split_names_is_the_split(case):
    case("unused_split")
    cli(f"{TINY} --data t.csv --out run")
    assert {row["patient"] for row in rows("run/predictions.csv")} == set(map(str, range(29, 41)))


@pytest.mark.parametrize(
    "name, line, expected",
    [
        ("procedure_is_a_type", FROZEN_SHEET, ["Date", "--columns procedure="]),
        ("missing_code", f"{SHEET} {RATERS}", ["--recode 99="]),
        ("missing_code", f"{SHEET} {RATERS} --classes 0,1,2,3", ["--recode 99="]),
        ("ungradable", SHEET, ["--recode 'Not seen=GRADE' 1-2=GRADE II=GRADE UNK=GRADE"]),
        ("merged_cells", FROZEN_SHEET, ["line 3: the patient is empty"]),
        ("clips_named_mayo", f"{SHEET} --data .", ["0, 1, 2", "mayo_001"]),
        ("one_hot", f"{SHEET} --columns label=M0,label=M1,label=M2,label=M3", ["for each grade"]),
        ("chinese_excel", f"{SHEET} --columns path=图像,label=评分,patient=患者", ["--encoding"]),
        ("turkish_excel", SHEET, ["--encoding", "CSV UTF-8"]),
        ("mean_of_readers", f"{SHEET} --columns label=mean", ["round", "readers' own columns"]),
        ("dicom_stills", SHEET, ["DICOM", "RGB PNG"]),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, line, expected, case, capsys):
    case(name)
    assert "--classes" not in assert_refused(line, capsys, *expected)


@pytest.mark.parametrize(
    "name, more, count",
    [
        ("ungradable", ["--recode", "Not seen=", "UNK=", "II=2", "1-2=2"], 38),
        (
            "chinese_excel",
            ["--encoding", "gbk", "--columns", "path=图像,label=评分,patient=患者"],
            40,
        ),
        ("turkish_excel", ["--encoding", "cp1254"], 40),
    ],
)
def test_the_named_flag_settles_it(name, more, count, case):
    case(name)
    cli([*SHEET.split(), *more])
    assert label_counts().total() == count and len(label_counts()) == 4


@pytest.mark.parametrize("column", ["", "Date"])
def test_a_patients_visits_stay_apart(column, case, capsys):
    case("procedure_is_a_type")
    cli(f"{FROZEN_SHEET} --columns procedure={column}")
    assert "32 procedure(s)" in capsys.readouterr().out and label_counts()["0"] == 20


def test_a_scale_from_one_gets_the_recode_that_shifts_it(case, capsys):
    case("codes_from_one")
    line = f"--stage eval --checkpoint {checkpoint('model.pt')} --data t.csv --out e"
    assert_refused(line, capsys, flag := "--recode 1=0 2=1 3=2 4=3")
    cli(f"{line} {flag}")
    assert Counter(row["label"] for row in rows("e/predictions.csv")) == dict.fromkeys("0123", 10)


def test_redcaps_other_rows_are_skipped(case, capsys):
    case("redcap")
    line = [*SHEET.split(), "--columns"]
    assert_refused([*line, "path=image_file"], capsys, "--columns patient=record_id")
    cli([*line, "path=image_file,patient=record_id"])
    assert "20 row(s) with no path" in capsys.readouterr().out and label_counts().total() == 40


def test_codes_for_the_view(case):
    case("quality_codes")
    cli(f"{SHEET} --stage quality --columns view=rating --recode 0=clean 1=noisy 2=noisy")
    assert label_counts() == {"clean": 14, "noisy": 26}


def test_naming_readers_hides_neither_the_split_nor_the_patient(case, capsys):
    case("readers_hide_the_warnings")
    cli(f"{SHEET} --columns label=A1,label=A2,label=B1")
    assert "'num patient' could be the patient" in capsys.readouterr().err
    assert Counter(row["split"] for row in rows("run/frames.csv")) == {
        "train": 24,
        "val": 8,
        "test": 8,
    }


def test_a_table_for_each_split(case):
    case("a_table_for_each_split")
    cli(f"{SHEET} --data train.csv --grades validate.csv test.csv")
    assert Counter(row["split"] for row in rows("run/frames.csv")) == {
        "train": 24,
        "val": 8,
        "test": 8,
    }


def test_a_long_cell_and_other_bytes_do_no_harm_where_they_are_not_read():
    Path("t.csv").write_bytes(b"path,label,n\xf6te\na.png,1," + b"\xe9" * 200_000)
    assert [frame.label for frame in find_frames("t.csv")] == [1]
