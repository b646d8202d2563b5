"""Data as hospitals and publishers export it: read rightly, or else doubted aloud."""

import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from PIL import Image
from support import SMALL, checkpoint, cli, find_frames, graded, picture, read_json, refusal, rows

import ablate
import data
from harness.pages import report
from harness.reading import splits
from harness.runs import run_tables
from harness.settings import Settings

PLAIN = f"--stage mes {SMALL} --protocol std-a --epochs 1"


def table(header, lines, files=(), name="t.csv"):
    for file in files:
        picture(file)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join([header, *lines]) + "\n")
    return Path(name)


def column(frames, name):
    return [getattr(frame, name) for frame in frames]


def warned(flags):
    cli(f"{PLAIN} {flags} --out run --overwrite")
    return " ".join(read_json("run/metrics.json")["warnings"])


# Tables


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
    message = refusal(f"{PLAIN} --data t.csv --columns path=id", capsys)
    assert "'grade, first'" in message and "--columns" in message and message.count("\n") < 9
    flags = [*f"{PLAIN} --data t.csv --images pics --out run".split(), "--columns"]
    flags.append("path=Image name,label=grade, first")
    assert "line 2: the label is missing" in refusal(flags, capsys)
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
    table("path,label,patient,quality", [f"a.png,1,{missing},{missing}", "b.png,0,Nan1,0.5"])
    frames = find_frames("t.csv")
    assert (column(frames, "patient"), column(frames, "quality")) == ([None, "Nan1"], [None, 0.5])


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
            frames, table("path,fold", ["frame_0.png,0", "frame_1.png,1"]), 1, Settings()
        )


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


def test_missing_files_are_found_before_decoding_and_listed_briefly(tiny, capsys):
    table(Path("set.csv").read_text(), [f"gone{i}.png,1,0.5" for i in range(2000)])
    message = refusal(f"{PLAIN} --data t.csv", capsys)
    assert "2000 unreadable" in message and len(message) < 1500 and not os.path.exists("cache")
    warned("--data t.csv --skip-unreadable")
    assert sum(file.stat().st_size for file in Path("cache").iterdir()) < 61 * 37 * 37 * 3


# Folders


@pytest.mark.parametrize(
    "form, merged",
    [
        ("patient_2021_00{}/a.png", True),
        ("patient_2021_00{}.png", True),
        ("patient_3_{}_frame.png", True),
        ("patient_3_{}_1.png", True),
        ("UC_patient_420_{}.png", False),  # LIMUC's, where the last number counts frames
    ],
)
def test_patients_are_not_merged_unannounced(form, merged, recwarn):
    for i in (1, 2):
        picture(f"set/0/{form.format(i)}")
    find_frames("set")
    assert any("read as one patient" in str(warning.message) for warning in recwarn) == merged


@pytest.mark.parametrize(
    "names, doubted",
    [
        ("201 202 210", True),
        ("1 2 3 4 5 6 7", True),
        ("001 002", True),
        ("a/1 a/2 b/1 b/2", True),
        ("patients/1 patients/2", True),
        ("1 2 3", False),
        ("0 4 8", False),
        ("a/0 a/1 b/0", False),
    ],
)
def test_numbers_that_are_unlikely_grades_are_doubted_until_confirmed(names, doubted):
    table("id,grade", [], [f"set/{folder}/a.png" for folder in names.split()], "set/grades.csv")
    classes = sorted({int(Path(folder).name) for folder in names.split()})
    assert find_frames("set", classes)[0].label == classes[0]
    assert (find_frames("set", labelled=False)[0].label is None) == doubted
    with pytest.raises(ValueError, match="like patients.*grades.csv") if doubted else nullcontext():
        find_frames("set")


def test_a_folder_beside_the_splits_is_left_out():
    for name in ("train/0/a", "train/1/b", "test/0/c", "auto_test/0/d", "auto_test/1/e"):
        picture(f"set/{name}.png")
    with pytest.warns(match=r"left out: auto_test \(2\)"):
        assert column(find_frames("set"), "split") == ["test", "train", "train"]


def test_frames_that_miss_their_split_are_named():
    files = ["img/train/patient_1/a.png", "img/test/patient_2/b.png"]
    path = table("path,label", [f"../{file},1" for file in files], files, "lists/t.csv")
    with pytest.warns(match="give no split or patient.*--images .*img,"):
        assert column(find_frames(path), "split") == [None, None]
    assert column(find_frames(path, images=Path("img")), "split") == ["test", "train"]
    with pytest.warns(match="1 frame.s. are in no named split, so they are used for training: b"):
        data.draw_splits([data.Frame("a", 0, "train"), data.Frame("b", 1)])


def test_a_refusal_shows_the_folders_and_the_table_that_are_there():
    table("file,label", [], [f"set/A/{name}/a.png" for name in ("0Calm", "1Mild")], "set/A/m.csv")
    with pytest.raises(ValueError, match="(?s)--classes 0Calm,1Mild.*set/A/m.csv"):
        find_frames("set")


def test_bowel_scores_become_clean_and_noisy():
    graded("bbps", (1, 1, 1, 1))
    Path("t.csv").write_text(Path("bbps.csv").read_text().replace("label", "Boston"))
    for source, columns in (("bbps", None), ("t.csv", {"label": "Boston"})):
        frames = find_frames(source, data.QUALITY_CLASSES, columns=columns)
        assert column(frames, "label") == ["noisy", "noisy", "clean", "clean"]
    picture("bbps/7/a.png")  # a total over three segments is another scale
    with pytest.raises(ValueError, match="no folders named noisy, clean"):
        find_frames("bbps", data.QUALITY_CLASSES)


def test_doubtful_data_is_named_and_ordinary_data_is_not(tiny):
    for i in range(40):
        picture(f"visits/{i % 2}/patient_{i // 2}/frame_1.png")
    assert "file name" not in warned("--data visits --classes 0,1")
    assert "out of numerical order" in warned("--data set --classes 0,2,1")


def test_many_classes_are_coped_with_and_too_many_refused(tiny, capsys):
    for i in range(300):
        picture(f"many/{i // 3}/{i}.png")
    warned(f"--data many --batch-size 50 --classes {','.join(map(str, range(100)))}")
    assert 'alt="Confusion' in report.write_report(Path("run")).read_text(encoding="utf-8")
    assert Image.open("run/figures/confusion.png").width < 3000
    table("path,label", [f"{i}.png,{i}" for i in range(501)])
    assert "501 classes" in refusal(f"{PLAIN} --data t.csv", capsys)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_our_own_tables_read_back_whatever_the_names(tiny):
    for i, name in enumerate(["a\nb", "c\rd", os.fsdecode(b"\xe9"), "é"] * 3):
        shutil.move(f"set/{i % 3}/{i % 3}-{i:02}.png", f"set/{i % 3}/{name}.png")
    ablate.main(f"--data set {SMALL} --protocols std-a --seeds 0 --out grid".split())
    run = Path("grid/convnext_tiny-std-a-resizemix-seed0")
    assert "line break" in read_json(run / "metrics.json")["warnings"][0]
    written = run_tables.frames_of(run_tables.read_rows(run / "frames.csv", [0, 1, 2]))
    assert column(written, "path") == column(find_frames("set"), "path")
    assert 'alt="t-SNE' in report.write_report(run).read_text(encoding="utf-8")


def test_a_damaged_file_of_scores_is_made_again(tiny):
    flags = (
        f"--data set --quality {checkpoint('q.pt', classes=['noisy', 'clean'], stage='quality')}"
    )
    warned(flags)
    before = rows("run/frames.csv")
    (scores,) = Path("cache").glob("*scores*")
    for damaged in (b"", scores.read_bytes()[:300] + bytes(8) + scores.read_bytes()[308:]):
        scores.write_bytes(damaged)
        warned(flags)
        assert rows("run/frames.csv") == before
