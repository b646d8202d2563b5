"""Hospitals' tables and published weights. The inputs are those of the scripts in ../shared."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from support import (
    SMALL,
    assert_refused,
    checkpoint,
    cli,
    find_frames,
    needs_shared,
    read_json,
    rows,
    tiny_model,
)

import models
import train
from harness.networks import weights
from harness.runs import run_tables

pytestmark = [needs_shared, pytest.mark.strict]
TINY = f"--stage mes --protocol std-a {SMALL} --epochs 1 --data t.csv --out run"
FROZEN = f"{TINY} --freeze --weights start.pth"
RATERS = "--columns label=r1,label=r2,label=r3"


@pytest.fixture
def sheet(case, monkeypatch):
    def enter(name):
        monkeypatch.setattr(models, "build", tiny_model)
        case("spreadsheets", name)
        torch.save(tiny_model("any", 4).state_dict(), "start.pth")

    return enter


def labels():
    return Counter(row["label"] for row in rows("run/frames.csv"))


@pytest.mark.parametrize(
    "name, line, expected",
    [
        ("procedure_is_a_type", FROZEN, ["Date", "--columns procedure="]),
        ("missing_code", f"{TINY} {RATERS}", ["--recode 99="]),
        ("missing_code", f"{TINY} {RATERS} --classes 0,1,2,3", ["--recode 99="]),
        ("ungradable", TINY, ["--recode 'Not seen=GRADE' 1-2=GRADE II=GRADE UNK=GRADE"]),
        ("redcap", f"{TINY} --columns path=image_file", ["'3 - Severe=GRADE'"]),
        ("merged_cells", FROZEN, ["line 3: the patient is empty"]),
        ("clips_named_mayo", f"{TINY} --data .", ["0, 1, 2", "mayo_001"]),
        ("one_hot", f"{TINY} --columns label=M0,label=M1,label=M2,label=M3", ["for each grade"]),
        ("chinese_excel", f"{TINY} --columns path=图像,label=评分,patient=患者", ["--encoding"]),
        ("turkish_excel", TINY, ["--encoding", "CSV UTF-8"]),
        ("mean_of_readers", f"{TINY} --columns label=mean", ["round", "readers' own columns"]),
        ("dicom_stills", TINY, ["DICOM", "RGB PNG"]),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, line, expected, sheet, capsys):
    sheet(name)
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
def test_the_named_flag_settles_it(name, more, count, sheet):
    sheet(name)
    cli([*TINY.split(), *more])
    assert labels().total() == count and len(labels()) == 4


def test_segments_give_their_highest_score(sheet, capsys):
    sheet("segments")
    line = [*FROZEN.split(), "--columns", "label=Rectum,label=Sigmoid colon,label=Right colon"]
    assert_refused(line, capsys, "--combine highest")
    cli([*line, "--combine", "highest"])
    assert labels() == dict.fromkeys("0123", 4) and "raters" not in capsys.readouterr().out


def test_a_patients_visits_stay_apart(sheet, capsys):
    sheet("procedure_is_a_type")
    cli(f"{FROZEN} --columns procedure=")
    assert "32 procedure(s)" in capsys.readouterr().out and labels()["0"] == 20


def test_a_code_for_no_grade_is_no_readers_grade(sheet):
    sheet("missing_code")
    cli(f"{TINY} {RATERS} --recode 99=")
    assert read_json("run/metrics.json")["test"]["raters"]["rater_qwk"] == 1


def test_a_scale_from_one_gets_the_recode_that_shifts_it(sheet, capsys):
    sheet("codes_from_one")
    line = f"--stage eval --checkpoint {checkpoint('model.pt')} --data t.csv --out e"
    assert_refused(line, capsys, flag := "--recode 1=0 2=1 3=2 4=3")
    cli(f"{line} {flag}")
    assert Counter(row["label"] for row in rows("e/predictions.csv")) == dict.fromkeys("0123", 10)


def test_redcaps_other_rows_are_skipped(sheet, capsys):
    sheet("redcap")
    names = sorted({row["mayo"] for row in rows("t.csv")} - {""})
    line = [*TINY.split(), "--recode", *(f"{name}={name[0]}" for name in names), "--columns"]
    assert_refused([*line, "path=image_file"], capsys, "--columns patient=record_id")
    cli([*line, "path=image_file,patient=record_id"])
    assert "20 row(s) with no path" in capsys.readouterr().out and labels().total() == 40


def test_codes_for_the_view(sheet):
    sheet("quality_codes")
    cli(f"{TINY} --stage quality --columns view=rating --recode 0=clean 1=noisy 2=noisy")
    assert labels() == {"clean": 14, "noisy": 26}


def test_a_label_is_never_used_without_the_video_that_earned_it(sheet):
    sheet("label_without_its_video")
    cli(f"{FROZEN} --skip-unreadable")
    assert sum(row["path"].endswith("short.mp4") for row in rows("run/predictions.csv")) == 6
    assert re.search(r"are left out[^']*: M'", str(read_json("run/metrics.json")["warnings"]))
    Path("t.csv").write_text(Path("t.csv").read_text().replace("M,train", "M,test"))
    cli(f"{FROZEN} --skip-unreadable --overwrite")
    scores = read_json("run/metrics.json")["test"]["procedures"]
    assert (scores["n"], scores["ungraded"]) == (5, 1)


def test_an_odd_colour_tag_costs_at_most_its_own_video(sheet):
    sheet("odd_colour_tag")
    cli(f"--stage predict --checkpoint {checkpoint('m.pt')} --data . --skip-unreadable --out p")
    graded = {Path(row["path"]).stem for row in rows("p/predictions.csv") if row["prediction"]}
    assert graded >= {"a", "c"} and len(rows("p/procedures.csv")) == 3


def test_naming_readers_hides_neither_the_split_nor_the_patient(sheet, capsys):
    sheet("readers_hide_the_warnings")
    cli(f"{TINY} --columns label=A1,label=A2,label=B1")
    assert "'num patient' could be the patient" in capsys.readouterr().err
    assert Counter(row["split"] for row in rows("run/frames.csv")) == {
        "train": 24,
        "val": 8,
        "test": 8,
    }


def test_a_table_for_each_split(sheet):
    sheet("a_table_for_each_split")
    cli(f"{TINY} --data train.csv --grades validate.csv test.csv")
    assert Counter(row["split"] for row in rows("run/frames.csv")) == {
        "train": 24,
        "val": 8,
        "test": 8,
    }


def test_a_long_cell_and_other_bytes_do_no_harm_where_they_are_not_read():
    Path("t.csv").write_bytes(b"path,label,n\xf6te\na.png,1," + b"\xe9" * 200_000)
    assert [frame.label for frame in find_frames("t.csv")] == [1]


def test_any_separator_in_a_cell_is_quoted():
    text = run_tables.format_table([{"a": "a;=1+1", "b": "x\ty", "c": "x|y", "d": 'x"'}])
    assert text == 'a,b,c,d\n"a;=1+1","x\ty","x|y","x"""\n'


@pytest.mark.parametrize(
    "name, backbone, size, expected",
    [
        ("whole_model", "resnet18", 32, "saved.state_dict()"),
        ("mean_pooled_vit", "timm:vit_tiny_patch16_224", 224, "fc_norm"),
        ("inception", "inception_v3", 96, "timm:inception_v3"),
    ],
)
def test_weights_that_do_not_fit_are_refused_for_the_right_reason(
    name, backbone, size, expected, case
):
    case("weight_files", name)
    (file,) = Path().glob("w.pt*")
    with pytest.raises(train.INPUT_ERRORS, match=re.escape(expected)):
        weights.pretrained(backbone, 4, size, str(file))
    if name == "inception":
        weights.pretrained(expected, 4, size, str(file), normalised=True)
    file.unlink()


@pytest.mark.parametrize(
    "name, backbone",
    [
        ("dinov3_from_meta", "vit_small_patch16_dinov3"),
        ("swin_at_another_size", "swin_tiny_patch4_window7_224"),
    ],
)
def test_a_file_loads_as_timm_loads_it(name, backbone, case):
    case("weight_files", name)
    model, _ = weights.pretrained(f"timm:{backbone}", 4, 64, "w.pth")
    overlay = {"file": "w.pth", "num_classes": 0}
    want = timm.create_model(
        backbone, True, pretrained_cfg_overlay=overlay, img_size=64
    ).state_dict()
    assert len(want) > 160 and all(model.state_dict()[key].equal(want[key]) for key in want)
    os.remove("w.pth")
