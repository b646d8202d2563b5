"""How errors and commands are printed."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support import ORDINARY, QUICK, ROOT, SMALL, assert_refused, checkpoint, cli, graded, refusal

import cloe
import train
from grader import Grader
from harness import terminal


def test_running_out_of_memory_names_only_flags_that_help(tiny, monkeypatch, capsys):
    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(train, "step", exhaust)
    monkeypatch.setattr(Grader, "view", exhaust)
    assert "Lower --batch-size" in refusal(QUICK, capsys)
    said = refusal(f"--stage predict --checkpoint {checkpoint('model.pt')} --data set", capsys)
    assert "out of memory" in said and "--batch-size" not in said


@pytest.mark.parametrize("flag", ["--frames-per-procedure", "--folds", "--fps"])
def test_an_absurd_number_is_refused_at_once(flag, tiny, capsys):
    assert_refused(f"{ORDINARY} --data set {flag} 1000000000", capsys, flag, "1000")


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert terminal.quoted("--data", "C:\\my frames") == '--data "C:\\my frames"'


@pytest.mark.parametrize("way", ["", "--plain", "--folds 2"])
def test_a_fault_in_a_loss_keeps_its_traceback_and_the_run_starts_again(way, tiny, monkeypatch):
    def faulty(logits, targets):
        (k,) = logits.shape

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too many values"):
        patch.setattr(cloe, "cross_entropy", faulty)
        cli(f"{ORDINARY} --data set --out run {way}")
    cli(f"{ORDINARY} --data set --out run {way}")
    assert list(Path("run").rglob("model.pt"))


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--version"])
    newest = re.search(r"## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))[1]
    assert capsys.readouterr().out == f"CLoE {newest}\n"


@pytest.mark.parametrize("way", ["--plain", ""])
def test_the_quality_stage_ends_with_the_next_command(way, tiny, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --out other {way}")
    (advice,) = re.findall("--stage mes --quality .*", capsys.readouterr().out)
    cli(f"{advice} --data set {SMALL} {way}")
    assert os.path.join("other", "model.pt") in capsys.readouterr().out
