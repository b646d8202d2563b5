"""For test_advice_*.py: a command is refused, and then run again as the refusal advises.

Every refusal that names a flag has a case there, or in test_ordinary.py.
"""

import shlex
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import inputs
import pytest
import torch
from support import checkpoint, cli, read_json, rows, tiny_model

import ablate
import demo
import report
import train

PASTE = object()  # the step that adds the advice itself to the command


def run(line):
    """A line that starts with a flag is for train.py, and writes to out/ unless it says where."""
    script, *words = shlex.split(line)
    if script.startswith("--"):
        return cli(["--out", "out", script, *words])
    with patch.object(sys, "argv", [script, *words]):
        {"train": train, "ablate": ablate, "demo": demo, "report": report}[script].main()


def follow(capsys, line, advice, *steps):
    """See that the line is refused with this advice, take the steps, and run it again.

    A step is a function to call, "+ flags" to add, "- flags" to remove, or a whole new line.
    """
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(line)
    message = f"{capsys.readouterr().err}{stop.value.code}"
    assert stop.value.code and advice in message, message
    for step in steps:
        if callable(step):
            step()
        elif step is PASTE:
            line += f" {advice}"
        elif step.startswith("+ "):
            line += step[1:]
        elif step.startswith("- "):
            assert step[1:] in f" {line}"
            line = f" {line}".replace(step[1:], "")
        else:
            line = step
    run(line)


def case(line, advice, *steps, then, given=None, marks=()):
    """`given` makes the input, beside the `finished` runs, and `then` checks the result."""
    name = advice if given is None else f"{getattr(given, '__name__', 'given')}: {advice}"
    return pytest.param(given, line, advice, steps, then, id=name, marks=marks)


def for_each(*cases):
    """A test of these cases."""

    @pytest.mark.parametrize("given, line, advice, steps, then", cases)
    def test(given, line, advice, steps, then, finished, capsys):
        if given:
            given()
        follow(capsys, line, advice, *steps)
        then()

    return test


def running(line):
    return lambda: run(line)


# Inputs that several files need


def judge():
    """A quality model."""
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")


def listed(header, cells, name="t.csv"):
    """A table of the 60 frames in set/. `cells` takes a frame's number and its row of set.csv."""
    inputs.sheet(header, [cells(i, row) for i, row in enumerate(rows("set.csv"))], name)


def two_folds():
    listed("path,fold", lambda i, row: [row["path"], i % 2], "folds.csv")


def untrained():
    """A grader to which all frames are new."""
    checkpoint("model.pt", classes=[0, 1, 2])


def tiny_weights(path="start.pth"):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(tiny_model("any", 3).state_dict(), path)


def edit(file, old, new):
    def step():
        text = Path(file).read_text(encoding="utf-8")
        assert old in text
        Path(file).write_text(text.replace(old, new), encoding="utf-8")

    return step


# Results


def equal(find, expected):
    def check():
        assert (found := find()) == expected, f"found {found}, and not {expected}"

    return check


def count(table, expected):
    return equal(lambda: len(rows(table)), expected)


def frames(expected):
    return count("out/frames.csv", expected)


def scored(expected):
    return count("out/predictions.csv", expected)


def tally(column, expected, table="out/frames.csv"):
    """How often each value stands in a column."""
    return equal(lambda: Counter(row[column] for row in rows(table)), expected)


def distinct(column, expected, table="out/frames.csv"):
    return equal(lambda: len({row[column] for row in rows(table)}), expected)


def setting(name, expected, folder="out"):
    return equal(lambda: read_json(f"{folder}/config.json")[name], expected)


def model(name, expected, file="out/model.pt"):
    return equal(lambda: torch.load(file)[name], expected)


# These hold if the result has all that set.csv says about its 60 frames.
ALL_GRADES = tally("label", dict.fromkeys("012", 20))
ALL_SCORED = tally("label", dict.fromkeys("012", 20), "out/predictions.csv")
ALL_QUALITIES = tally("quality", {"0.2": 21, "0.7": 21, "0.9": 18})
