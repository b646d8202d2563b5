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
)

import ablate
from harness import files


def test_overwriting_removes_no_input_and_no_running_jobs_files(tiny, capsys):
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
    for held, shared, flags in (
        ("live", False, "--folds 2 --out live"),
        ("cv/fold-1", False, "--out cv"),
        ("cv/fold-1", False, "--folds 2 --out cv"),
        ("cv", True, "--out cv"),  # as a --fold job holds it, also before and after its fold
    ):
        with files.lock(Path(held), shared):
            assert "another run" in refusal(f"{QUICK} {flags} --overwrite", capsys)
    assert before.items() <= contents(".").items()
    with files.lock(Path("cv"), shared=True):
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
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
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
    assert_refused(f"{TINY} --data t.csv --out m --resume", capsys, "no last.pt")
    assert Path("m/model.pt").read_bytes() == weights
