"""What a split or a fold keeps together."""

import itertools
import re
import shutil
from pathlib import Path

import inputs
import pytest
from support import (
    SHEET,
    TINY,
    assert_refused,
    cli,
    column,
    drawn,
    film,
    find_frames,
    graded,
    picture,
    read_json,
    refusal,
    rows,
    splits_of,
    table,
    write_lines,
)

import data
import train
from harness.reading import splits
from harness.settings import Settings


@pytest.mark.parametrize(
    "a, b, alike",
    [("p7", "P7", 1), ("a 7", "a\xa07", 1), ("007", "7", 1), ("7", "7.0", 1), ("70", "7", 0)],
)
def test_ids_that_differ_only_in_spelling_are_one_unit(a, b, alike):
    first, second = splits.units([data.Frame("a.png", patient=a), data.Frame("b.png", patient=b)])
    assert (first == second) == alike


def test_folds_match_by_path_and_by_name_only_where_that_is_unique():
    files = [f"p{i // 2}/frame_{i % 2}.png" for i in range(6)] + ["p3/only.png"]
    frames = find_frames(table("path,label", [f"{file},1" for file in files], files))
    want = ["train", "train", "test", "test", "train", "train", "test"]
    for name, prefix in (("f.csv", ""), ("lists/f.csv", "old/root/")):
        lines = [f"{prefix}{file},{i // 2 % 2}" for i, file in enumerate(files[:6])] + [
            "only.jpg,1"
        ]
        splits.apply_fold(frames, table("path,fold", lines, name=name), 1, Settings())
        assert column(frames, "split") == want
    with pytest.raises(ValueError, match="another frame has the same name"):
        splits.apply_fold(
            frames[:6], table("path,fold", ["frame_0.png,0", "frame_1.png,1"]), 1, Settings()
        )


def test_a_video_lies_in_one_split_and_other_times_of_it_are_no_test(tiny, capsys):
    lines = []
    for v in range(12):
        film(f"{v}.mp4", drawn(8 + v, v % 2)[::-1])
        lines += [f"{v}.mp4#t=0.{i},{v % 2},{v}-{'ab'[i // 2]}" for i in range(4)]
    write_lines("t.csv", "path,label,procedure", *lines)
    cli(f"{TINY} --data t.csv --split-by procedure --out run")
    cli(f"{TINY} --data t.csv --split-by procedure --folds 2 --out cv")
    for run in ("run", "cv/fold-0", "cv/fold-1"):
        assert len({(r["path"].split("#")[0], r["split"]) for r in rows(f"{run}/frames.csv")}) == 12

    write_lines("later.csv", "path,label", *(f"{v}.mp4#t=0.7,{v % 2}" for v in range(12)))
    cli(f"--stage eval --checkpoint {shutil.copy('run/model.pt', '.')} --data later.csv --out e")
    assert len(rows("e/predictions.csv")) == len(rows("run/predictions.csv")) / 4
    named = [f"{line},train" for line in lines] + [f"{v}.mp4#t=0.7,{v},late,test" for v in (0, 1)]
    write_lines("t.csv", "path,label,procedure,split", *named)
    for more in ("", "--folds 2"):
        assert "2 video(s) are in both" in refusal(
            f"{TINY} --data t.csv --split-by procedure {more}", capsys
        )


def is_whole(run, key):
    return all(len(own) == 1 for own in splits_of(run, key).values())


def test_each_patient_gets_one_spelling(case, capsys):
    case("id_spellings")
    listed = [[*row.values(), f"V{int(row['patient'])}"] for row in rows("t.csv")]
    for row in listed[::3]:
        row[3] = row[3].lower()
    inputs.sheet("path,label,patient,procedure", listed)
    cli(f"{TINY} --data t.csv --out run")
    assert {row["patient"] for row in rows("run/frames.csv")} == set(map(str, range(1, 41)))
    assert is_whole("run", lambda row: row["patient"])
    assert [row["frames"] for row in rows("run/procedures.csv")] == ["4"] * 8
    inputs.sheet("path,label,patient,procedure", listed[::-1])  # so another spelling comes first
    cli(f"{TINY} --data t.csv --out run --resume")
    assert "already finished" in capsys.readouterr().out


def test_copies_stay_together(case):
    case("copies")
    cli(f"{TINY} --data t.csv --out same")
    cli(f"{TINY} --data t.csv --folds 2 --out cv")
    cli(f"{TINY} --data rf --split-by image --out augmented")
    assert is_whole("same", lambda row: row["patient"][1:])
    assert is_whole("cv/fold-1", lambda row: row["patient"][1:])
    assert is_whole("augmented", lambda row: row["path"].partition(".rf.")[0])


@pytest.mark.parametrize("way", ["", "--plain"])
def test_a_copy_of_a_test_picture_is_left_out_of_training(way, tiny, capsys):
    graded("d/train", (9, 9))
    graded("d/test", (3, 3), prefix="patient_9")
    shutil.copy("d/test/0/patient_9000.png", "d/train/0/patient_8_copy.png")
    cli(f"{TINY} --data d --out run {way}")
    assert re.search("left out of training.*copy.png", capsys.readouterr().out)
    if not way:
        assert len(rows("run/frames.csv")) == 24
        cli(f"{TINY} --data d --out run --resume")


def test_allowed_overlap_is_stated_in_the_metrics(case):
    case("named_splits_overlap")
    cli(f"{TINY} --data t.csv --allow-overlap --out run")
    assert "are optimistic" in str(read_json("run/metrics.json")["warnings"])


@pytest.mark.parametrize(
    "header, refused",
    [("pid", 1), ("PatID", 1), ("Case", 1), ("id", 1), ("frame_no", 0), ("age", 0), ("site_id", 0)],
)
def test_an_unused_column_of_ids_on_both_sides_stops_the_run(header, refused, tiny, capsys):
    listed = [[*row, "train"] for row in inputs.pairs()]
    listed += [[*row, "test"] for row in inputs.cohort(range(13, 25), 1, "late/{patient}.png")]
    inputs.sheet(f"path,label,{header},split", listed)
    if refused:
        assert_refused(
            SHEET, capsys, repr(header), f"patient={header}", "If not, add --columns patient="
        )
        assert_refused(f"{SHEET} --columns patient={header}", capsys, "8 patient(s) are in both")
    cli(f"{SHEET} --columns patient=" if refused else SHEET)
    assert len(rows("run/predictions.csv")) == 12


def test_a_drawn_test_split_takes_no_validation_patient(tiny):
    inputs.cohort(range(1, 41), 1, "d/train/{grade}/patient_{patient}.png")
    inputs.cohort(range(1, 29), 1, "d/val/{grade}/patient_{patient}.png")
    cli(f"{TINY} --data d --out run")
    plain = train.split_frames(train.Config(data=Path("d")))
    tested = {frame.patient for frame in plain if frame.split == "test"}
    assert tested == {row["patient"] for row in rows("run/predictions.csv")}
    assert len(tested) == 8 and min(map(int, tested)) > 28


@pytest.mark.parametrize("form", ["eyes_{}.csv", "{}-labels-v2.csv", "Eyes{}.csv", "{}/all.csv"])
def test_a_table_with_a_splits_name_is_that_split(form):
    for split in ("Train", "Test"):
        table("path,label", [f"{split}.png,0"], name=form.format(split))
    frames = find_frames(form.format("Train"), grades=[Path(form.format("Test"))])
    assert column(frames, "split") == ["test", "train"]


def test_other_names_of_tables_are_no_splits():
    first = table("path,label", ["a.png,0"], name="latest.csv")
    download = table("path,label,rater", ["b.png,0,Val"], name="grades-Val-4f2a.csv")
    assert column(find_frames(first, grades=[download]), "split") == [None, None]


def test_a_folder_with_a_splits_name_is_that_split():
    for name in ("eyes_train/0/a", "eyes_train/1/b", "eyes_test/0/c"):
        picture(f"d/{name}.png")
    assert column(find_frames("d"), "split") == ["test", "train", "train"]


def test_roboflows_copies_are_tied_by_their_grade_too(tiny, capsys):
    for grade, number in itertools.product(range(3), range(12)):
        split = "test" if number // 3 == grade else "train"
        picture(f"d/{split}/{grade}/{number}_jpg.rf.{grade}{number:031x}.jpg")
    cli(f"{TINY} --data d --out run")
    picture(f"d/train/0/1_jpg.rf.{'f' * 32}.jpg")
    assert_refused(f"{TINY} --data d", capsys, "1 picture with augmented copies")
