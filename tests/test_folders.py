"""Folders of frames, as people keep them."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from support import ORDINARY, cli, column, find_frames, graded, picture, read_json, table

import data


def test_grades_are_ordered_by_number_or_as_given(tiny):
    graded("ten", names=["9", "10", "11"])
    graded("words", names=["none", "mild", "severe"])
    cli(f"{ORDINARY} --data ten --classes 9,10,11 --out a")
    cli(f"{ORDINARY} --data words --classes none,mild,severe --out b")
    assert read_json("a/metrics.json")["classes"] == [9, 10, 11]
    assert read_json("b/metrics.json")["classes"] == ["none", "mild", "severe"]


def found(root="set", **options):
    return {Path(f.path).stem: (f.label, f.split) for f in find_frames(root, **options)}


@pytest.mark.filterwarnings("error")
def test_clutter_wrappers_nesting_and_links_change_nothing():
    for name in ("Train/Mayo 0/a", "Train/Mayo 10/7/b", "valid/mes_9/c 内視鏡", "testing/10/d"):
        picture(f"set/export 2/{name}.png")
    for name in ("__MACOSX/0/x", "export 2/Train/.ipynb_checkpoints/x", "export 2/valid/mes_9/._x"):
        picture(f"set/{name}.png")
    inner = Path("set/export 2/Train")
    (inner / ".DS_Store").touch()
    (inner / "Mayo 0/Thumbs.db").touch()
    (inner / "Mayo 0/loop").symlink_to("..")
    (inner / "Mayo 9").symlink_to(picture("elsewhere/e.png").parent.resolve())
    assert found() == {
        "a": (0, "train"),
        "b": (10, "train"),
        "e": (9, "train"),
        "c 内視鏡": (9, "val"),
        "d": (10, "test"),
    }


def test_a_numbered_wrapper_or_patient_folder_is_no_grade():
    for name in ("set/1/0/a", "set/1/3/b", "by-patient/1/Mayo 2/c", "by-patient/2/Mayo 0/d"):
        picture(f"{name}.png")
    assert found() == {"a": (0, None), "b": (3, None)}
    with pytest.warns(match="the class folders in 1, 2 are treated as one set"):
        assert found("by-patient") == {"c": (2, None), "d": (0, None)}


def test_two_levels_of_small_numbers_are_ambiguous():
    for name in ("set/1/0/a", "set/2/1/b", "nested/0/101/c", "nested/1/102/d"):
        picture(f"{name}.png")
    with pytest.raises(ValueError, match="could be the folders 1, 2, or 0, 1"):
        found()
    assert found(labelled=False) == {"a": (None, None), "b": (None, None)}
    assert found("nested") == {"c": (0, None), "d": (1, None)}


def test_other_folders_stop_the_run_and_other_files_are_named():
    for name in ("grade-1/a", "grade-2/b", "grade-1-2/c", "grade-1-2/d", "unsure/e"):
        picture(f"set/{name}.png")
    with pytest.raises(ValueError, match=r"grade-1-2 \(2 images\), unsure \(1 images\)"):
        found()
    Path("set/grade-1/clip.mp4").touch()
    Path("set/grade-2/scan.dcm").touch()
    with pytest.warns(match="2 unsupported.*clip.mp4.*scan.dcm"):
        assert found(recode=[("grade-1-2", ""), ("unsure", "")]) == {"a": (1, None), "b": (2, None)}


def test_names_without_an_order_need_one():
    picture("set/Severe/a.png")
    picture("set/mild/b.png")
    with pytest.raises(ValueError, match="--classes"):
        found()
    assert found(classes=["mild", "severe"]) == {"a": ("severe", None), "b": ("mild", None)}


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
    with (
        pytest.raises(ValueError, match="(?s)like patients.*grades.csv")
        if doubted
        else nullcontext()
    ):
        find_frames("set")


def test_a_folder_beside_the_splits_is_named():
    for name in ("train/0/a", "train/1/b", "test/0/c", "auto_test/0/d", "auto_test/1/e"):
        picture(f"set/{name}.png")
    with pytest.raises(ValueError, match=r"auto_test \(2 images\)"):
        find_frames("set")
    assert column(find_frames("set", recode=[("auto_test", "")]), "split") == [
        "test",
        "train",
        "train",
    ]
    assert len(find_frames("set", recode=[("auto_test", "test")])) == 5


def test_frames_that_miss_their_split_are_named():
    files = ["img/train/patient_1/a.png", "img/test/patient_2/b.png"]
    path = table("path,label", [f"../{file},1" for file in files], files, "lists/t.csv")
    with pytest.warns(match="give no split or patient.*--images .*img,"):
        assert column(find_frames(path), "split") == [None, None]
    assert column(find_frames(path, images=Path("img")), "split") == ["test", "train"]
    with pytest.warns(match="1 frame.s. are in no named split, so they are used for training: b"):
        data.draw_splits([data.Frame("a", 0, "train"), data.Frame("b", 1)])


def test_a_refusal_shows_the_folders_and_the_table_that_are_there():
    table("file,label", [], [f"set/A/{name}/a.png" for name in ("0Calm", "1Rough")], "set/A/m.csv")
    with pytest.raises(ValueError, match="(?s)'0Calm' and '1Rough'.*set/A/m.csv"):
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
