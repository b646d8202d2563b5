"""From a table's paths to files, also after they have moved."""

import os
import shutil
from pathlib import Path

import pytest
from support import TINY, cli, drawn, film, find_frames, picture, rows, write_lines


def test_one_missing_file_is_not_given_another_sites_picture():
    paths = [picture("site1/a.png").resolve(), Path("site1/b.png").resolve()]
    picture("site2/b.png")
    Path("t.csv").write_text("\n".join(["path,label", *(f"{path},1" for path in paths)]))
    with pytest.warns(match="--images is not used"):
        found = find_frames("t.csv", images=Path("site2"))
    assert [Path(frame.path) for frame in found] == paths


def found_paths(*args, **options):
    return [os.path.relpath(frame.path) for frame in find_frames(*args, **options)]


@pytest.mark.parametrize("old", ["/data/upload/", "C:\\Study\\", "\\\\server\\share\\", "/"])
def test_one_leading_part_is_replaced_for_all_rows(old, capsys):
    for name in ("p7/002.png", "p9/001.png", "001.png"):
        picture(f"here/{name}")
    names = ["p7/001.png", "p7/002.png", "p9/001.png"]
    t = write_lines(
        "t.csv", "path,label", *(f"{old}{name.replace('/', old[-1])},1" for name in names)
    )
    assert found_paths(t, images=Path("here")) == [
        os.path.normpath(f"here/{name}") for name in names
    ]
    assert f"is replaced by {os.path.abspath('here')}" in capsys.readouterr().out


def test_a_lost_file_never_becomes_another_and_a_doubtful_move_is_refused():
    paths = [picture("here/p9/001.png").resolve(), Path("here/p7/001.png").resolve()]
    picture("here/001.png")
    t = write_lines("t.csv", "path,label", *(f"{path},1" for path in paths))
    for folder in ("here", "here/p9"):
        assert found_paths(t, images=Path(folder)) == sorted(map(os.path.relpath, paths))
    with pytest.raises(ValueError, match="could stand for /old/ or for /old/p9/"):
        found_paths(write_lines("t.csv", "path,label", "/old/p9/001.png,1"), images=Path("here"))


def test_a_folder_that_changes_no_path_is_not_ignored_in_silence(capsys):
    t = write_lines("t.csv", "path,label", f"{picture('first/a.png').resolve()},1")
    picture("copy/a.png")
    with pytest.warns(match="--images is not used for t.csv"):
        assert found_paths(t, images=Path("copy")) == [os.path.normpath("first/a.png")]
    found_paths(write_lines("t.csv", "path,label", "/old/b.png,1"), images=Path("copy"))
    assert "their files were not found in" in capsys.readouterr().out


def test_a_moved_study_joins_its_readers_and_its_scores_again(tiny):
    cli(f"{TINY} --data set.csv --out run")
    os.mkdir("new")
    shutil.move("set", "new/set")
    write_lines(
        "b.csv",
        "path,label",
        "D:\\b\\set\\0\\patient_000.png,2",
        "D:\\b\\set\\1\\patient_100.png,1",
    )
    shutil.copy("run/frames.csv", "scores.csv")
    cli(
        f"{TINY} --data run/frames.csv --grades b.csv --quality scores.csv --images new --out again"
    )
    before, after = rows("run/frames.csv"), rows("again/frames.csv")
    before[0]["label"] = "2"
    assert after == [row | {"path": row["path"].replace("/set/", "/new/set/")} for row in before]


def test_a_moved_video_stays_its_frames_procedure():
    film("here/v.mp4", drawn(3))
    t = write_lines("t.csv", "path,label,procedure", "/old/v.mp4#t=0.1,1,/old/v.mp4")
    (frame,) = find_frames(t, images=Path("here"))
    assert frame.path == f"{frame.procedure}#t=0.1" == os.path.abspath("here/v.mp4#t=0.1")


def test_a_bare_name_is_found_in_a_subfolder_if_it_is_unique():
    for name in ("a/one.png", "a/two.png", "b/two.png"):
        picture(name)
    assert found_paths(write_lines("t.csv", "path,label", "one.png,1", "b/one.png,1")) == [
        "a/one.png",
        "b/one.png",
    ]
    with pytest.raises(ValueError, match="two.png could be"):
        found_paths(write_lines("t.csv", "path,label", "two.png,1"))
