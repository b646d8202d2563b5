"""Each case is refused, and then run again as the refusal advises. Tables are in test_ordinary.py.

A case gives the command, words of the advice, the command that follows it, and a result.
"""

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    FOLDS,
    QUICK,
    SMALL,
    TINY,
    assert_refused,
    checkpoint,
    cli,
    graded,
    picture,
    read_json,
    rows,
    tiny_model,
    write_lines,
)

EVAL = "--stage eval --checkpoint run --data t.csv --allow-overlap"
PREDICT = "--stage predict --checkpoint run --data set"
FROZEN = "--stage mes --data set.csv --image-size 32 --freeze --epochs 2"
TUNE = "--stage mes --data nameless --split-by image --protocol std-a --epochs 1 --allow-overlap"
PLAIN = f"--plain {TINY}"


def table_of_folds(name, paths):
    write_lines(name, "path,fold", *(f"{path},{i % 2}" for i, path in enumerate(paths)))


@pytest.fixture
def pitfalls(finished):
    listed = rows("set.csv")
    paths = [row["path"] for row in listed]
    table_of_folds("folds.csv", paths)
    table_of_folds("part.csv", paths[1:])
    shutil.copytree("set", "twins")
    shutil.copy("twins/0/patient_000.png", "twins/0/patient_001.png")
    table_of_folds("twins.csv", [path.replace("set", "twins") for path in paths])
    write_lines("away/t.csv", *Path("set.csv").read_text().splitlines())
    sides = ["train,test" if i % 5 else "test,train" for i in range(60)]
    lines = [f"{row['path']},{row['label']},{sides[i]}" for i, row in enumerate(listed)]
    write_lines("two.csv", "path,label,a,b", *lines)
    write_lines("unscored.csv", "path,quality", f"{paths[0]},0.9")
    graded("nameless", prefix="")
    graded("words", names=["none", "mild", "severe"])
    graded("numbers", names=["201", "202", "203"])
    for split in ("train", "test"):
        for i in range(12):
            picture(f"leaky/{split}/{i % 3}/patient_{i}.png")
    Path("weights").mkdir()
    torch.save(tiny_model("any", 3).state_dict(), "weights/w.pth")
    checkpoint("trimmed.pt", trim=True)
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")


def frames(count):
    return lambda: len(rows("out/frames.csv")) == count


def scored(count):
    return lambda: len(rows("out/predictions.csv")) == count


def setting(name, value):
    return lambda: read_json("out/config.json")[name] == value


def wrote(name):
    return lambda: Path("out", name).stat().st_size > 1000


CASES = [
    # Flags that do not go together
    (f"{QUICK} --fold 1", "needs --folds", "+ --folds folds.csv", scored(30)),
    (f"{QUICK} --fold 2 --folds folds.csv", "leave out --fold", "- --fold 2", scored(60)),
    (f"{QUICK} --folds 1", "2 to 1000", "+ --folds 2", scored(60)),
    (f"{QUICK} --folds 61", "at least 61 patients", "+ --folds 2", scored(60)),
    (f"{QUICK} --folds part.csv", "made for this --data", "+ --folds folds.csv", scored(60)),
    (
        f"{EVAL} --folds 2",
        "its frames.csv",
        "--stage eval --checkpoint cv/fold-0 --data cv/fold-0/frames.csv",
        scored(24),
    ),
    ("--stage predict --data set", "needs --checkpoint", "+ --checkpoint run", scored(60)),
    ("--stage predict --checkpoint run", "needs --data", "+ --data set", scored(60)),
    (f"{PREDICT} --freeze", "Leave it out", "- --freeze", scored(60)),
    (f"{PREDICT} --quality run", "--stage quality run", "+ --quality judge.pt", scored(60)),
    (
        f"{QUICK} --data set --columns path=path",
        "pass one as --data",
        "+ --data set.csv",
        frames(60),
    ),
    (f"{QUICK} --data set --images set", "--images is for a table", "- --images set", frames(60)),
    (f"{FROZEN} --weights none", "pretrained --weights", "+ --weights weights/w.pth", frames(60)),
    (f"{FROZEN} --weights weights", "the file of weights", "+ --weights weights/w.pth", frames(60)),
    (f"{FROZEN} --weights weights/w.pth --mix mixup", "Leave out one", "- --mix mixup", frames(60)),
    (f"{PLAIN} --data set --resume", "no --plain", "- --plain", frames(60)),
    (f"{PLAIN} --data set --weights run/model.pt", "no --plain", "- --plain", frames(60)),
    (
        f"{PLAIN} --data set --quality trimmed.pt --protocol cl",
        "--stage quality run",
        "+ --quality judge.pt --tau 0",
        wrote("model.pt"),
    ),
    # Models
    (
        f"{TUNE} --checkpoint cv",
        "cv/fold-0/model.pt",
        "+ --checkpoint cv/fold-0/model.pt",
        frames(60),
    ),
    pytest.param(
        "--stage export --checkpoint trimmed.pt",
        "--no-trim",
        "+ --no-trim",
        wrote("model.onnx"),
        marks=pytest.mark.slow,
    ),
    (
        "--stage review --data set --checkpoint run",
        "Run predict",
        "--stage review --data run",
        wrote("review.html"),
    ),
    (
        "--stage review --data run/model.pt",
        "its run's folder",
        "+ --data run",
        wrote("review.html"),
    ),
    # Data
    (f"{TINY} --data away/t.csv", "as --images", "+ --images .", frames(60)),
    (f"{TINY} --data two.csv", "--columns split=HEADER", "+ --columns split=a", scored(12)),
    (
        f"{TINY} --data words",
        "--classes LOWEST",
        "+ --classes none,mild,severe",
        setting("classes", ["none", "mild", "severe"]),
    ),
    (
        f"{TINY} --data numbers",
        "list them in --classes",
        "+ --classes 201,202,203",
        setting("classes", [201, 202, 203]),
    ),
    (
        f"{TINY} --data set --patient-pattern case(.)",
        "Pass a pattern",
        r"+ --patient-pattern _(\d+)",
        frames(60),
    ),
    (
        f"{TINY} --data set --stage quality",
        "say with --recode",
        "+ --recode 0=clean 1=noisy 2=noisy",
        frames(60),
    ),
    (f"{TINY} --data twins --folds twins.csv", "--allow-overlap", "+ --allow-overlap", scored(60)),
    (f"{PLAIN} --data nameless", "--split-by image", "+ --split-by image", wrote("model.pt")),
    (f"{PLAIN} --data leaky", "--allow-overlap", "+ --allow-overlap", wrote("model.pt")),
    # Quality scores
    (f"--stage mes --data set {SMALL}", "--protocol std-a", "+ --protocol std-a", frames(60)),
    (f"--stage mes --data set {SMALL}", "--quality FILE", "+ --quality set.csv", frames(60)),
    (
        f"--plain --stage mes --data set {SMALL}",
        "--protocol std-a",
        "+ --protocol std-a",
        wrote("model.pt"),
    ),
    (
        f"--stage mes --data set {SMALL} --quality unscored.csv",
        "a quality model",
        "+ --quality judge.pt --tau 0",
        frames(60),
    ),
    (
        f"--stage mes --data set.csv {SMALL} --protocol std-c --tau 1",
        "Lower it",
        "+ --tau 0.5",
        frames(60),
    ),
]


@pytest.mark.parametrize("line, advice, change, is_right", CASES)
def test_following_the_advice_works(line, advice, change, is_right, pitfalls, capsys):
    """A change that starts with + is added to the command, and one with - is removed from it."""
    assert_refused(f"{line} --out out", capsys, advice)
    sign, _, flags = change.partition(" ")
    followed = {"+": f"{line} {flags}", "-": f"{line} ".replace(f"{flags} ", "")}.get(sign, change)
    cli(f"{followed} --out out")
    assert is_right()


def test_a_broken_cross_validation_is_mended_as_advised(finished, capsys):
    line = "--stage predict --checkpoint cv --data set --out out"
    shutil.rmtree("cv/fold-1")
    assert_refused(line, capsys, "Use --resume")
    cli(f"{FOLDS} --out cv --resume")
    Path("cv/fold-1/model.pt").unlink()
    assert_refused(line, capsys, "--fold and --overwrite")
    cli(f"{FOLDS} --out cv --fold 1 --overwrite")
    cli(line)
    assert len(rows("out/predictions.csv")) == 60


def test_a_run_that_cannot_resume_is_told_what_can(finished, capsys):
    assert_refused(f"{QUICK} --data t.csv --out cv --resume", capsys, "made with --folds 2")
    cli(f"{QUICK} --data t.csv --out cv --resume --folds 2")
    Path("run/frames.csv").unlink()
    assert_refused(f"{QUICK} --out run --resume", capsys, "Use --overwrite")
    cli(f"{QUICK} --out run --overwrite")
    assert len(rows("run/frames.csv")) == 60
