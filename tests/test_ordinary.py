"""Ordinary data is neither dropped nor refused, and a refusal's advice works when it is pasted."""

import re
import shlex
from collections import Counter
from pathlib import Path

import inputs
import pytest
from PIL import Image
from support import SHEET, TINY, assert_refused, cli, label_counts, notes, read_json, rows

import data

FOLDER = f"{TINY} --data d --out run"


@pytest.mark.parametrize(
    "name, line, frames",
    [
        ("black_surround", SHEET, 40),
        ("one_letterboxed", SHEET, 41),
        ("small_subject", SHEET, 40),
        ("small_subject", f"{SHEET} --no-trim", 40),
        ("numbered_names", FOLDER, 30),
        ("none_is_a_grade", f"{SHEET} --classes none,mild,moderate,severe", 40),
        ("two_of_each", SHEET, 40),
        ("dev_split", SHEET, 40),
        ("quality_in_words", SHEET, 40),
        ("second_table", f"{SHEET} --data train.csv --grades test.csv --columns label=age", 40),
    ],
)
def test_every_frame_is_used_with_no_further_flag(name, line, frames, case):
    case(name)
    cli(line)
    splits = Counter(row["split"] for row in rows("run/frames.csv"))
    assert splits.total() == frames and "blank" not in notes("run")
    assert sum(map(sum, read_json("run/metrics.json")["test"]["confusion"])) == splits["test"]
    if name in ("dev_split", "second_table"):
        assert splits["test"] == 8
    if name == "two_of_each":
        assert len({row["patient"] for row in rows("run/frames.csv")}) == 20


@pytest.mark.parametrize("layer", ["", "--plain"])
@pytest.mark.parametrize(
    "name, more, labels",
    [
        ("limuc", "", dict.fromkeys("0123", 6)),
        ("hyperkvasir", "", dict.fromkeys("123", 10)),
        ("hyperkvasir", "--stage quality", {"clean": 10, "noisy": 10}),
    ],
)
def test_the_published_trees_need_no_flag(name, more, labels, layer, case, capsys):
    case(name)
    cli(f"{FOLDER} {more} {layer}")
    said = capsys.readouterr()
    assert "left out" not in said.err
    if layer:
        counts = re.search(r"(\d+) train, (\d+) val, (\d+) test", said.out)
        assert sum(map(int, counts.groups())) == sum(labels.values())
    else:
        assert label_counts() == labels


def test_a_folder_beside_the_grades_is_named_in_both_layers(case, capsys):
    case("normal_beside_mayo")
    assert_refused(f"{FOLDER} --plain", capsys, "Rename or move out 'Normal'")
    assert_refused(FOLDER, capsys, "Normal (10 images)")


def test_names_are_offered_in_no_order_that_could_be_pasted(case, capsys):
    case("named_folders")
    assert not re.search(r"--classes [a-z]", assert_refused(FOLDER, capsys, "--classes"))


def test_a_table_with_no_header_is_asked_for_one_and_keeps_its_first_frame(case, capsys):
    case("no_header")
    line = f"{SHEET} --split-by image"
    assert "--columns" not in assert_refused(line, capsys, "has no header row")
    Path("t.csv").write_text("path,label\n" + Path("t.csv").read_text())
    cli(line)
    assert label_counts() == dict.fromkeys("0123", 10)


def pasted(message, flag, *answers):
    """The advice that starts with `flag`, with the answers in place of its HEADERs or GRADEs."""
    advice = re.search(rf"{flag}[^\n]*", message)[0]
    for answer in answers:
        advice = re.sub("HEADER|GRADE|VIEW|SPLIT", answer, advice, count=1)
    return shlex.split(advice)


def grades(*counts, names="0123"):
    return dict(zip(names, counts, strict=False))


@pytest.mark.parametrize(
    "name, line, advice, labels",
    [
        ("normal_beside_mayo", FOLDER, ["--recode", "0"], grades(10, 10, 10, 10)),
        ("normal_beside_mayo", FOLDER, ["--recode", ""], grades(10, 10, 10, names="123")),
        (
            "misspelt_class",
            f"{FOLDER} --classes mild,moderate,severe",
            ["--recode sever=", "severe"],
            {"mild": 10, "moderate": 10, "severe": 10},
        ),
        ("none_is_a_grade", SHEET, ["--recode None", *"0123"], grades(10, 10, 10, 10)),
        ("negative_code", SHEET, ["--recode -1=", ""], grades(10, 10, 8, 8)),
        ("stray_code", SHEET, ["--recode 7=", "3"], grades(10, 10, 8, 12)),
        ("stray_code", SHEET, ["--classes 0"], grades(10, 10, 8, 8, 4, names="01237")),
        ("late_label", SHEET, ["--columns label=HEADER$", "final_grade"], grades(10, 10, 10, 10)),
        ("ungradable", SHEET, ["--recode 'Not", "", "", "2", ""], grades(8, 8, 11, 10)),
    ],
)
def test_pasted_advice_gives_the_right_labels(name, line, advice, labels, case, capsys):
    case(name)
    cli([*line.split(), *pasted(assert_refused(line, capsys), *advice)])
    assert label_counts() == labels


def test_words_for_the_quality_give_the_phases(case, capsys):
    case("quality_in_words")
    line = f"{SHEET} --protocol cl"
    cli([*line.split(), *pasted(assert_refused(line, capsys), "--recode poor=", "noisy", "clean")])
    assert Counter(float(row["quality"]) for row in rows("run/frames.csv")) == {0: 14, 1: 26}


def test_one_code_can_be_a_grade_and_a_quality(case, capsys):
    case("ordinary")
    listed = [[*row.values(), 1 + i % 5] for i, row in enumerate(rows("t.csv"))]
    inputs.sheet("path,label,patient,quality", listed)
    line = f"{SHEET} --protocol cl"
    assert_refused(f"{line} --recode 2=noisy 3=clean 4=clean 5=clean", capsys, "1=VIEW")
    advice = pasted(assert_refused(line, capsys), "--recode", *["noisy"] * 2, *["clean"] * 3)
    cli([*line.split(), *advice])
    found = [(int(row["label"]), float(row["quality"])) for row in rows("run/frames.csv")]
    assert found == [(int(label), code > 2) for _, label, _, code in listed]


def test_an_unknown_split_an_empty_path_and_percentages_take_one_refusal(case, capsys):
    case("ordinary")
    listed = [
        [*row.values(), "train" if i < 120 else "holdout", f"{i // 2}%"]
        for i, row in enumerate(rows("t.csv"))
    ]
    inputs.sheet("path,label,patient,split,quality", [*listed, ["", 1, 7, "train", "5%"]])
    message = assert_refused(SHEET, capsys, "no path on line 162", "--skip-unreadable")
    cli([*SHEET.split(), *pasted(message, "--recode", "test"), "--skip-unreadable"])
    assert [float(row["quality"]) for row in rows("run/predictions.csv")] == [
        i // 2 / 100 for i in range(120, 160)
    ]


def test_empty_labels_hide_no_missing_file(case, capsys):
    case("unlabelled_and_missing")
    message = assert_refused(SHEET, capsys, "line 2, 12, 22", "4 unreadable", "--skip-unreadable")
    line = [*SHEET.split(), *pasted(message, "--recode")]
    assert_refused(line, capsys, "4 unreadable")
    cli([*line, "--skip-unreadable"])
    assert label_counts().total() == 33


def test_two_refusals_name_all_that_is_wrong_with_a_table(case, capsys):
    case("several_faults")
    first = assert_refused(SHEET, capsys, "'Bild', 'Befund', 'Fall'")
    line = [*SHEET.split(), *pasted(first, "--columns", "Bild", "Befund", "Fall")]
    second = assert_refused(line, capsys, "'Not seen'", "'99'", "gone.png", "--skip-unreadable")
    cli([*line, *pasted(second, "--recode 'Not", "", ""), "--skip-unreadable"])
    assert label_counts().total() == 38


def test_a_tiff_that_is_stored_turned_is_read_upright():
    upright = Image.effect_noise((48, 32), 60)
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.tif", tiffinfo={274: 6})
    assert data.open_image("turned.tif").tobytes() == upright.convert("RGB").tobytes()
