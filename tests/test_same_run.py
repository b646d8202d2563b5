"""Runs that differ are never mixed, and nothing finished is lost."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support import FOLDS, SMALL, checkpoint, cli, contents, picture, read_json, refusal, rows

import ablate
import data
import models
from harness.reading import cache
from harness.runs import formats, same_run

MES = f"--stage mes --data set.csv {SMALL} --protocol std-a --lr 0.03 --epochs 1"


def test_a_study_pairs_only_runs_with_the_same_scores_and_pixels(tiny, capsys):
    flags = f"--protocols std-a cl --data set.csv {SMALL} --epochs 1 --out grid --seeds 0"
    ablate.main(flags.split())
    table = Path("set.csv").read_text()
    Path("set.csv").write_text(table.replace(",0.2", ",0.3"))
    more = flags.replace(" cl ", " cl shuffled ")
    assert "21 frame(s) have another quality" in refusal(more, capsys, ablate.main)
    Path("set.csv").write_text(table)
    picture("set/0/0-00.png", level=0)
    assert "pixels differ" in refusal(more, capsys, ablate.main)
    assert not list(Path("grid").glob("*shuffled*"))


def test_a_fold_with_damaged_files_is_named_and_a_users_copy_is_left_alone(finished, capsys):
    shutil.copytree("cv/fold-0", "cv/fold-0-keep")
    kept = contents("cv/fold-0-keep")
    cli(f"{FOLDS} --out cv --overwrite --seed 1")
    assert contents("cv/fold-0-keep") == kept
    predict = "--stage predict --checkpoint cv --data set"
    cli(predict)

    table = Path("cv/fold-1/predictions.csv")
    table.write_text("\n".join(table.read_text().splitlines()[:-3]))
    assert "has 21 rows, and the fold tested 24" in refusal(predict, capsys)
    Path("cv/fold-1/metrics.json").write_text("")
    for flags in (predict, f"{FOLDS} --out cv --seed 1 --resume"):
        assert "metrics.json is empty or damaged" in refusal(flags, capsys)


def test_a_repeated_row_is_named_in_a_comparison(finished, capsys):
    table = Path(shutil.copytree("run", "b"), "predictions.csv")
    table.write_text(table.read_text() + table.read_text().splitlines()[1])
    said = refusal("--compare run b", capsys, lambda words: ablate.main(words[2:]))
    assert "repeats the row of" in said


def test_other_pixels_mention_a_changed_pillow():
    before = same_run.Description({"libraries": {"PIL": "1.0"}}, pixels={"a.png": {1}})
    (change,) = same_run.differences(before, same_run.Description(pixels={"a.png": {2}}))
    assert change.startswith("the pixels differ in a.png (Pillow was 1.0 and is now")


def test_a_run_under_older_rules_goes_on_with_the_right_video_frames():
    frames = [data.Frame("v.mp4#t=4"), data.Frame("a.png")]
    with pytest.warns(match="goes on with the right ones"):
        assert formats.pixels({"rules": 2}, frames, [11, 22], None) == {"a.png": {22}}
    assert len(formats.pixels({"rules": 3}, frames, [11, 22], None)) == 2


@pytest.mark.parametrize("more", ["", "--freeze"])
def test_folders_that_swap_names_are_not_read_from_the_cache(more, tiny):
    for grade in (0, 1):
        for i in range(20):
            os.utime(picture(f"bmps/{grade}/{i}.bmp", 40 + 140 * grade), (0, 0))
    torch.save(models.build("any", 2).state_dict(), "start.pth")
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    flags = f"{MES} --data bmps --weights start.pth --quality judge.pt {more}"
    cli(f"{flags} --out first")
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        os.rename(f"bmps/{old}", f"bmps/{new}")
    cli(f"{flags} --out second")
    first, second = (read_json(f"{run}/digests.json") for run in ("first", "second"))
    assert second == first[20:] + first[:20]
    first, second = (
        [float(r["quality"]) for r in rows(f"{run}/frames.csv")] for run in ("first", "second")
    )
    assert second == pytest.approx(first[20:] + first[:20], abs=1e-5)


def test_a_cache_file_is_not_mapped_while_it_is_replaced(tiny, monkeypatch):
    paths = [row["path"] for row in rows("set.csv")]
    cache.Images(paths, 32)
    mapped, real = [], cache.Images._fill
    monkeypatch.setattr(cache, "is_stale", lambda *_: not mapped)
    monkeypatch.setattr(
        cache.Images, "_fill", lambda s, f: mapped.append(hasattr(s, "pixels")) or real(s, f)
    )
    cache.Images(paths, 32)
    assert mapped == [False]
