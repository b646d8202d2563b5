"""Tables from other computers and other programs."""

import os
import shutil
from pathlib import Path

import pytest
from support import SMALL, checkpoint, cli, drawn, film, find_frames, picture, refusal, rows

from grader import Grader

MES = f"--stage mes {SMALL} --protocol std-a --epochs 1"


def table(name, *lines):
    Path(name).write_text("\n".join(lines), encoding="utf-8")
    return Path(name)


def found(*args, **options):
    return [os.path.relpath(frame.path) for frame in find_frames(*args, **options)]


@pytest.mark.parametrize("old", ["/data/upload/", "C:\\Study\\", "\\\\server\\share\\", "/"])
def test_one_leading_part_is_replaced_for_all_rows(old, capsys):
    for name in ("p7/002.png", "p9/001.png", "001.png"):
        picture(f"here/{name}")
    names = ["p7/001.png", "p7/002.png", "p9/001.png"]
    t = table("t.csv", "path,label", *(f"{old}{name.replace('/', old[-1])},1" for name in names))
    assert found(t, images=Path("here")) == [os.path.normpath(f"here/{name}") for name in names]
    assert f"is replaced by {os.path.abspath('here')}" in capsys.readouterr().out


def test_a_lost_file_never_becomes_another_and_a_doubtful_move_is_refused():
    paths = [picture("here/p9/001.png").resolve(), Path("here/p7/001.png").resolve()]
    picture("here/001.png")
    t = table("t.csv", "path,label", *(f"{path},1" for path in paths))
    for folder in ("here", "here/p9"):
        assert found(t, images=Path(folder)) == sorted(map(os.path.relpath, paths))
    with pytest.raises(ValueError, match="could stand for /old/ or for /old/p9/"):
        found(table("t.csv", "path,label", "/old/p9/001.png,1"), images=Path("here"))


def test_a_folder_that_changes_no_path_is_not_ignored_in_silence(capsys):
    t = table("t.csv", "path,label", f"{picture('first/a.png').resolve()},1")
    picture("copy/a.png")
    with pytest.warns(match="--images is not used for t.csv"):
        assert found(t, images=Path("copy")) == [os.path.normpath("first/a.png")]
    found(table("t.csv", "path,label", "/old/b.png,1"), images=Path("copy"))
    assert "their files were not found in" in capsys.readouterr().out


def test_a_moved_study_joins_its_readers_and_its_scores_again(tiny):
    cli(f"{MES} --data set.csv --out run")
    os.mkdir("new")
    shutil.move("set", "new/set")
    table("b.csv", "path,label", "D:\\b\\set\\0\\0-00.png,2", "D:\\b\\set\\1\\1-00.png,1")
    shutil.copy("run/frames.csv", "scores.csv")
    cli(f"{MES} --data run/frames.csv --grades b.csv --quality scores.csv --images new --out again")
    before, after = rows("run/frames.csv"), rows("again/frames.csv")
    before[0]["label"] = "2"
    assert after == [row | {"path": row["path"].replace("/set/", "/new/set/")} for row in before]


def test_a_moved_video_stays_its_frames_procedure():
    film("here/v.mp4", drawn(3))
    t = table("t.csv", "path,label,procedure", "/old/v.mp4#t=0.1,1,/old/v.mp4")
    (frame,) = find_frames(t, images=Path("here"))
    assert frame.path == f"{frame.procedure}#t=0.1" == os.path.abspath("here/v.mp4#t=0.1")


def test_a_bare_name_is_found_in_a_subfolder_if_it_is_unique():
    for name in ("a/one.png", "a/two.png", "b/two.png"):
        picture(name)
    assert found(table("t.csv", "path,label", "one.png,1", "b/one.png,1")) == [
        "a/one.png",
        "b/one.png",
    ]
    with pytest.raises(ValueError, match="two.png could be"):
        found(table("t.csv", "path,label", "two.png,1"))


@pytest.mark.parametrize(
    "column", ["start", "End", "End (s)", "time", "timestamp", "seconds", "frame", "frame_number"]
)
def test_a_label_beside_a_time_does_not_cover_the_whole_video(column, tiny, capsys):
    table("t.csv", f"path,{column},mayo", f"{film('a.mp4', drawn(3))},2,3")
    flags = f"--stage eval --checkpoint {checkpoint('model.pt')} --data t.csv"
    for command in (flags, f"{MES} --data t.csv"):
        assert "a.mp4#t=12.5" in refusal(command, capsys)
    cli(f"{flags} --procedure-labels")
    assert rows("runs/eval/procedures.csv")[0]["label"] == "3"


@pytest.mark.parametrize("rounded", ["2,02403E+11", "2.02403e+11", "2E+11"])
def test_ids_that_a_spreadsheet_rounded_are_refused(rounded):
    with pytest.raises(ValueError, match="line 3.*as text"):
        found(table("t.csv", "path;label;patient", "a.png;0;2E11", f"b.png;1;{rounded}"))


def test_a_rater_is_the_same_in_a_later_file_whatever_the_case(capsys):
    first = table("1.csv", "path,label,rater", "a.png,3,Anna B")
    later = [table("2.csv", "path,label,rater", "a.png,0,annab")]
    with pytest.warns(match="1 grade.s. replace"):
        assert find_frames(first, grades=later)[0].grades == {"Anna B": 0}
    assert "'annab' is taken to be 'Anna B'" in capsys.readouterr().out
    same = table("t.csv", "path,label,rater", "a.png,3,Anna", "a.png,3,anna", "b.png,0,ANNA")
    assert [frame.grades for frame in find_frames(same)] == [{"Anna": 3}, {"Anna": 0}]


def test_each_mistake_is_named_by_its_cause(tiny, capsys):
    table("export.json", '[{"image": "a.png"}]')
    table("t.csv", "id,annotator,label,image", "1,x,0,a.png", "2,y,1,a.png")
    for flags, cause in (
        ("--data export.json", "is JSON"),
        ("--data t.csv", "add rater=annotator to --columns"),
        ("--data set --weights set", "--weights set is a folder"),
    ):
        assert cause in refusal(f"{MES} {flags}", capsys)
    with pytest.raises(ValueError, match="cuda:99 is not available"):
        Grader(checkpoint("model.pt"), device="cuda:99")


def test_a_video_lies_in_one_split_and_other_times_of_it_are_no_test(tiny, capsys):
    lines = []
    for v in range(12):
        film(f"{v}.mp4", drawn(8 + v, v % 2)[::-1])
        lines += [f"{v}.mp4#t=0.{i},{v % 2},{v}-{'ab'[i // 2]}" for i in range(4)]
    table("t.csv", "path,label,procedure", *lines)
    cli(f"{MES} --data t.csv --out run")
    cli(f"{MES} --data t.csv --folds 2 --out cv")
    for run in ("run", "cv/fold-0", "cv/fold-1"):
        assert len({(r["path"].split("#")[0], r["split"]) for r in rows(f"{run}/frames.csv")}) == 12

    table("later.csv", "path,label", *(f"{v}.mp4#t=0.7,{v % 2}" for v in range(12)))
    cli(f"--stage eval --checkpoint {shutil.copy('run/model.pt', '.')} --data later.csv --out e")
    assert len(rows("e/predictions.csv")) == len(rows("run/predictions.csv")) / 4
    named = [f"{line},train" for line in lines] + [f"{v}.mp4#t=0.7,{v},late,test" for v in (0, 1)]
    table("t.csv", "path,label,procedure,split", *named)
    for more in ("", "--folds 2"):
        assert "2 video(s) are in both" in refusal(f"{MES} --data t.csv {more}", capsys)
