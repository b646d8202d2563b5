"""Runs that differ are never mixed, and nothing finished is lost."""

import os
import shutil
from pathlib import Path

from support import (
    FOLDS,
    ORDINARY,
    QUICK,
    SMALL,
    assert_refused,
    checkpoint,
    cli,
    contents,
    edit_code,
    interrupted,
    notes,
    picture,
    read_json,
    refusal,
    rows,
)

import ablate
from harness.runs import same_run, source

STUDY = f"--data set.csv {SMALL} --epochs 1 --lr 0.03"


def test_a_study_pairs_only_runs_with_the_same_scores_and_pixels(tiny, capsys):
    flags = f"--protocols std-a cl --data set.csv {SMALL} --epochs 1 --out grid --seeds 0"
    ablate.main(flags.split())
    table = Path("set.csv").read_text()
    Path("set.csv").write_text(table.replace(",0.2", ",0.3"))
    more = flags.replace(" cl ", " cl shuffled ")
    assert "21 frame(s) have another quality" in refusal(more, capsys, ablate.main)
    Path("set.csv").write_text(table)
    picture("set/0/patient_000.png", level=0)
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
    assert "fold-1/predictions.csv is missing, or is not" in refusal(predict, capsys)
    Path("cv/fold-1/metrics.json").write_text("")
    os.remove("cv/metrics.json")
    for flags in (predict, f"{FOLDS} --out cv --seed 1 --resume"):
        assert "metrics.json is empty or damaged" in refusal(flags, capsys)


def test_other_pixels_mention_a_changed_pillow():
    before = same_run.Description({"libraries": {"PIL": "1.0"}}, pixels={"a.png": {1}})
    (change,) = same_run.differences(before, same_run.Description(pixels={"a.png": {2}}))
    assert change.startswith("the pixels differ in a.png (Pillow was 1.0 and is now")


def test_folds_with_other_scores_pixels_or_first_weights_are_refused(tiny, capsys):
    checkpoint("start.pt", classes=[0, 1, 2])
    flags = QUICK.replace("--weights none", "--checkpoint start.pt") + " --folds 2 --out cv --fold"
    cli(f"{flags} 0")
    table, tested = Path("set.csv").read_text(), rows("cv/fold-0/predictions.csv")[0]["path"]
    Path("set.csv").write_text(table.replace("patient_003.png,0,0.2", "patient_003.png,0,0.3"))
    assert "have another quality" in refusal(f"{flags} 1", capsys)
    Path("set.csv").write_text(table)
    kept = Path(tested).read_bytes()
    picture(tested, level=0)
    assert f"pixels differ in {tested}" in refusal(f"{flags} 1", capsys)
    Path(tested).write_bytes(kept)
    checkpoint("start.pt", classes=[0, 1, 2], temperature=2.0)
    assert "contents of --checkpoint" in refusal(f"{flags} 1", capsys)


def test_an_ablation_never_pairs_other_frames(tiny, capsys):
    flags = f"--protocols std-a --data set {SMALL} --epochs 1 --out grid --seeds 0"
    ablate.main(flags.split())
    picture("set/0/patient_999.png")
    assert "1 frame(s) were added" in refusal(f"{flags} 1", capsys, ablate.main)
    stray = "grid/convnext_tiny-std-a-resizemix-seed1"
    assert not Path(stray).exists()
    cli(f"--stage mes --protocol std-a --data set {SMALL} --epochs 1 --seed 1 --out {stray}")
    assert "patient_999.png" in refusal(f"{flags} 1", capsys, ablate.main)


def test_only_the_code_counts_in_a_digest():
    plain = source.digest("def f(x):\n    return x + 1")
    assert source.digest(""""Module."\ndef f(x):\n    "Adds."\n    return x+1  # one""") == plain
    assert source.digest("def f(x):\n    return x + 2") != plain


def test_a_study_never_mixes_versions_of_the_code(tiny, monkeypatch, capsys):
    study = f"{STUDY} --protocols std-a --out study --seeds 0"
    ablate.main(study.split())
    cli(f"{ORDINARY} --folds 2 --fold 0 --out cv")
    interrupted(f"{ORDINARY} --out run", monkeypatch, capsys)
    edit_code(monkeypatch)
    expected = "cloe.py", "another --out", "--allow-new-code"
    assert_refused(f"{study} 1", capsys, *expected, main=ablate.main)
    assert_refused(f"{ORDINARY} --folds 2 --out cv --resume", capsys, *expected)
    ablate.main(study.split())  # this adds no run
    ablate.main(f"{study} 1 --allow-new-code".split())
    assert "The versions differ in cloe.py" in Path("study/table-test.md").read_text(
        encoding="utf-8"
    )
    assert_refused(f"{ORDINARY} --out run --resume", capsys, *expected)
    interrupted(f"{ORDINARY} --out run --resume --allow-new-code", monkeypatch, capsys, epoch=1)
    cli(f"{ORDINARY} --out run --resume")  # the edit has been accepted
    assert "two versions of the code trained this run" in notes("run")
    assert read_json("run/config.json")["resumed_with"]["digests"]["cloe.py"] == "x"
