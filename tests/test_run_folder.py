"""When a run's folder may be written."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest
from support import (
    CURRICULUM,
    ORDINARY,
    QUICK,
    TINY,
    assert_refused,
    cli,
    contents,
    graded,
    read_json,
    read_log,
    refusal,
    rows,
)

import ablate
from grader import Grader
from harness import files
from harness.runs import saving


def test_overwriting_removes_no_input_and_no_running_jobs_files(tiny, capsys, monkeypatch):
    monkeypatch.setattr(saving, "JOINING_SECONDS", 0.1)
    cli(f"{QUICK} --folds 2 --out cv")
    cli(f"{QUICK} --out live")
    before = contents(".")
    tune = QUICK.replace("--weights none", "--checkpoint cv/fold-1/model.pt")
    for flags in (
        f"{tune} --folds 2 --overwrite",
        f"{tune} --overwrite",
        f"{QUICK} --quality cv/fold-1/frames.csv --overwrite",
        f"{QUICK} --data cv/predictions.csv --folds 2 --fold 0 --overwrite",
    ):
        assert "inputs" in refusal(f"{flags} --out cv", capsys)
    for held, flags in (
        ("live", "--folds 2 --out live"),
        ("cv/fold-1", "--out cv"),
        ("cv/fold-1", "--folds 2 --out cv"),
        ("cv", "--folds 2 --fold 1 --out cv"),
    ):
        with files.lock(Path(held)):
            assert "another run" in refusal(f"{QUICK} {flags} --overwrite", capsys)
    assert before.items() <= contents(".").items()
    with files.lock(Path("cv/fold-0")):  # as another --fold job holds it
        cli(f"{QUICK} --folds 2 --fold 1 --out cv --overwrite")
    cli(f"{QUICK} --out cv --overwrite")
    assert sorted(os.listdir("cv")) == sorted(os.listdir("live"))


MISTAKES = [
    ("--data nowhere", "--data nowhere: no such"),
    ("--data empty", "holds no images"),
    ("--data one --protocol std-a", "only one grade"),
    ("--data set", "folders named clean and noisy"),
    ("--quality partial.csv", "no quality score for 59 of 60"),
    ("--quality run/model.pt --out other", "--stage quality run"),
    ("--protocol std-c --tau 1", "under two clean"),
    ("--tau 1.5", "--tau: must be from 0 to 1"),
    ("--lr nan", "--lr: must be"),
    ("--batch-size 1", "--batch-size: must be at least 2"),
    ("--weights nothing.pth", "nothing.pth: no such file"),
    ("--device cuda:99", "--device cuda:99"),
    ("--fold 1", "--folds"),
    ("--patient-pattern (", "--patient-pattern"),
    ("--classes 0,1", "has grade 2"),
    ("--data run/frames.csv", "inputs"),
]


def test_a_mistake_is_named_and_harms_no_earlier_run(finished, capsys):
    before = contents("run")
    os.mkdir("empty")
    graded("one", (9,))
    Path("partial.csv").write_text("path,quality\nset/0/patient_000.png,1")
    for flags, words in MISTAKES:
        assert words in refusal(f"{CURRICULUM} --out run --overwrite {flags}", capsys)
        assert contents("run") == before, flags


def test_a_folder_is_never_reused_by_accident(tiny, capsys):
    cli(ORDINARY)
    cli(ORDINARY)
    assert sorted(os.listdir("runs")) == ["mes-convnext_tiny", "mes-convnext_tiny-2"]
    run = "runs/mes-convnext_tiny"
    assert "needs --out" in refusal(f"{ORDINARY} --overwrite", capsys)
    assert "--resume or --overwrite" in refusal(f"{ORDINARY} --out {run}", capsys)
    scoring = f"--stage eval --checkpoint {run}-2/model.pt --data set --out {run} --overwrite"
    assert "never replaces" in refusal(scoring, capsys)
    with files.lock(Path(run)):
        assert "another run" in refusal(f"{ORDINARY} --out {run} --overwrite", capsys)

    for name in ("notes.txt", "report.html"):
        Path(run, name).write_text("mine")
    cli(f"{ORDINARY} --out {run} --overwrite --epochs 1")
    assert Path(run, "notes.txt").read_text() == "mine" and not Path(run, "report.html").exists()
    assert len(read_log(run)) == 1
    os.mkdir("theirs")
    Path("theirs/model.pt").write_text("someone's")
    assert "no readable config.json" in refusal(f"{ORDINARY} --out theirs --overwrite", capsys)


def test_a_file_system_without_locks_gets_a_warning(tiny, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(files.filelock.FileLock, "acquire", unsupported)
    cli(f"{ORDINARY} --out run")
    assert "cannot lock run" in read_json("run/metrics.json")["warnings"][-1]


def test_finished_work_is_never_replaced_and_the_cache_is_private(case, capsys):
    case("ordinary")
    cli(f"{TINY} --data t.csv --out m")
    for _ in range(2):
        ablate.main(["--compare", "m", "m"])
    assert sorted(os.listdir("runs")) == ["compare", "compare-2"]
    cache = Path(os.environ["CLOE_CACHE"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())}
    assert sys.platform == "win32" or modes == {0o700, 0o600}
    weights = Path("m/model.pt").read_bytes()
    assert_refused("--stage mes --protocol std-a --out m --overwrite", capsys, "--data")
    for file in set(Path("m").iterdir()) - {Path("m/model.pt"), Path("m/config.json")}:
        file.unlink()
    assert_refused(f"{TINY} --data t.csv --out m --resume", capsys, "no frames.csv")
    assert Path("m/model.pt").read_bytes() == weights


@pytest.mark.parametrize(
    "line, big",
    [
        (f"{TINY} --data set --plain", "model.pt"),
        ("--stage eval --checkpoint run/model.pt --data set", "predictions.csv"),
    ],
)
def test_a_command_that_met_a_full_disk_can_be_repeated(line, big, finished, monkeypatch, capsys):
    def full(descriptor):
        if list(Path("out").glob(f".{big}.*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "--resume" not in assert_refused(f"{line} --out out", capsys, "repeat the command")
    cli(f"{line} --out out")
    assert Path("out", big).stat().st_size


def test_a_runs_folder_stands_for_its_model(finished):
    cli("--stage eval --checkpoint run --data set --out e")
    assert rows("e/predictions.csv")[0]["p_0"] == rows("run/predictions.csv")[0]["p_0"]
    assert Grader("run").name == os.path.join("run", "model.pt")
