"""The advice for flags that are missing, malformed or in conflict, also in the five files."""

import os
from pathlib import Path

import pytest
from advice import (
    PASTE,
    case,
    count,
    distinct,
    follow,
    for_each,
    frames,
    judge,
    model,
    running,
    scored,
    setting,
    tiny_weights,
)
from support import QUICK, SMALL, TINY, checkpoint, graded, picture, rows

import train

PREDICT = "--stage predict --checkpoint run --data set"
SCORE = "--stage eval --predictions run/predictions.csv"
REVIEW = "--stage review --data set"
FROZEN = "--stage mes --data set.csv --image-size 32 --freeze --epochs 2"
PLAIN = f"--plain {TINY}"
CURRICULUM = f"--plain --stage mes --data set {SMALL}"
GRADER = model("classes", [0, 1, 2])
WHOLE_PAGE = count("out/key.csv", 60)


def weights_folder():
    tiny_weights("weights/w.pth")


def views():
    graded("views", (12, 12), ["noisy", "clean"])


test_flags_that_do_not_go_together = for_each(
    case("--stage predict --data set", "needs --checkpoint", "+ --checkpoint run", then=scored(60)),
    case("--stage predict --checkpoint run", "needs --data", "+ --data set", then=scored(60)),
    case(f"{PREDICT} --freeze", "Leave it out", "- --freeze", then=scored(60)),
    case(f"{PREDICT} --trim --no-trim", "pass either", "- --trim", then=setting("no_trim", True)),
    case(f"{QUICK} --resume --overwrite", "pass either", "- --resume", then=frames(60)),
    case(f"{QUICK} --checkpoint run", "pass either", "- --checkpoint run", then=frames(60)),
    case(f"train {QUICK} --data t.csv --out out", "Keep one", "- --data t.csv", then=frames(60)),
    case(
        f"train {QUICK} --overwrite",
        "needs --out",
        "+ --out curriculum",
        then=setting("protocol", "std-a", "curriculum"),
    ),
    case(f"{PREDICT} --out grades.csv", "--out is a folder", "+ --out out", then=scored(60)),
    case(
        f"{QUICK} --data set --columns path=path",
        "pass one as --data",
        "+ --data set.csv",
        then=frames(60),
    ),
    case(
        f"{QUICK} --data set --images set",
        "--images is for a table",
        "- --images set",
        then=frames(60),
    ),
    case(
        f"--stage quality --data views {SMALL} --protocol cl",
        "Leave them out",
        "- --protocol cl",
        given=views,
        then=model("classes", ["noisy", "clean"]),
    ),
    case(
        f"{FROZEN} --weights none",
        "pretrained --weights",
        "+ --weights start.pth",
        given=tiny_weights,
        then=model("freeze", True),
    ),
    case(
        f"{FROZEN} --weights start.pth --mix mixup",
        "Leave out one",
        "- --mix mixup",
        given=tiny_weights,
        then=model("freeze", True),
    ),
    case(
        f"{FROZEN} --weights start.pth --mix mixup",
        "Leave out one",
        "- --freeze",
        given=tiny_weights,
        then=setting("mix", "mixup"),
    ),
    case(f"{SCORE} --checkpoint run", "Leave one out", "- --checkpoint run", then=scored(12)),
    case(
        f"{SCORE} --quality judge.pt",
        "a table of scores as --quality",
        "+ --quality set.csv",
        given=judge,
        then=distinct("quality", 3, "out/predictions.csv"),
    ),
    case(
        f"{REVIEW} --checkpoint run",
        "Run predict, and pass its folder",
        running(f"{PREDICT} --out graded"),
        "--stage review --data graded",
        then=WHOLE_PAGE,
    ),
    case(
        "--stage review --data run/model.pt",
        "its run's folder",
        "+ --data run",
        then=count("out/key.csv", 12),
    ),
    case(f"{REVIEW} --out set", "Choose another folder", "+ --out out", then=WHOLE_PAGE),
)

test_values_that_cannot_be_read = for_each(
    case(
        f"{QUICK} --batch-size 1",
        "at least 2",
        "- --batch-size 1",
        "+ --batch-size 2",
        then=setting("batch_size", 2),
    ),
    case(f"{QUICK} --classes 0", "two or more", "- --classes 0", "+ --classes 0,1,2", then=GRADER),
    case(
        f"{QUICK} --columns label",
        "write path=HEADER,label=HEADER",
        f"{QUICK} --columns path=path,label=label",
        then=GRADER,
    ),
    case(f"{QUICK} --recode 2", "OLD= for no grade", f"{QUICK} --recode 2=", then=frames(40)),
    case(f"{QUICK} --encoding ansi-1", "Try cp1252", f"{QUICK} --encoding cp1252", then=frames(60)),
    case(
        f"{REVIEW} --mask 40,15,0,0",
        "0,0,40,15",
        f"{REVIEW} --mask 0,0,40,15",
        then=setting("mask", [[0, 0, 40, 15]]),
    ),
    case(
        f"{QUICK} --patient-pattern '('",
        "Pass a regular expression",
        r"+ --patient-pattern '_(\d)'",
        "+ --split-by image",
        then=distinct("patient", 3),
    ),
    case(f"{QUICK} --device gpu", "Pass cpu", "+ --device cpu", then=setting("device", "cpu")),
    case(f"{QUICK} --data sets", "Check the path", "+ --data set", then=frames(60)),
    case(
        f"{QUICK} --grades set",
        "the path of a CSV file",
        f"{QUICK} --grades t.csv",
        then=frames(60),
    ),
    case("--stage eval --predictions run", "the path of a CSV file", SCORE, then=scored(12)),
    case(
        f"{FROZEN} --weights weights",
        "a file in it",
        "+ --weights weights/w.pth",
        given=weights_folder,
        then=model("freeze", True),
    ),
)


def nameless():
    graded("nameless", prefix="")


def leaky():
    for split in ("train", "test"):
        for i in range(12):
            picture(f"leaky/{split}/{i % 3}/patient_{i}.png")


def separate():
    for file in Path("leaky/test").rglob("*.png"):
        file.rename(file.with_name(file.name.replace("_", "_10")))


def trimmed_judge():
    checkpoint("trimmed.pt", classes=["noisy", "clean"], stage="quality", trim=True)


def one_grade():
    graded("few", (9,))


def two_of_each_grade():
    graded("few", (2, 2, 2))


def into_splits():
    splits = ["train", "val", "train", "test", "train", "test"]
    for split, file in zip(splits, sorted(Path("few").rglob("*.png")), strict=True):
        os.renames(file, Path("few", split, *file.parts[1:]))


test_the_five_files = for_each(
    case(f"{PLAIN} --data set --resume", "no --plain", "- --plain", then=frames(60)),
    case(
        f"{PLAIN} --data set --weights run/model.pt --allow-overlap",
        "no --plain",
        "- --plain",
        then=frames(60),
    ),
    case(
        f"{CURRICULUM} --quality trimmed.pt --tau 0",
        "no --plain",
        "- --plain",
        given=trimmed_judge,
        then=frames(60),
    ),
    case(
        f"{CURRICULUM} --quality run/model.pt --tau 0",
        "a --stage quality run",
        "+ --quality judge.pt",
        given=judge,
        then=GRADER,
    ),
    case(CURRICULUM, "--protocol std-a", PASTE, then=GRADER),
    case(
        f"{CURRICULUM} --quality typo.pt",
        "--protocol std-a with no --quality",
        "- --quality typo.pt",
        "+ --protocol std-a",
        then=GRADER,
    ),
    case(
        f"{CURRICULUM} --tau 0",
        "Run --stage quality",
        running(f"train --plain --stage quality --data views {SMALL}"),
        given=views,
        then=GRADER,
    ),
    case(
        f"{PLAIN} --data set.csv",
        "a folder of class folders as --data",
        "+ --data set",
        then=GRADER,
    ),
    case(f"{PLAIN} --data nameless", "--split-by image", PASTE, given=nameless, then=GRADER),
    case(f"{PLAIN} --data leaky", "--allow-overlap", PASTE, given=leaky, then=GRADER),
    case(
        f"{PLAIN} --data leaky",
        "Keep each patient in one split",
        separate,
        given=leaky,
        then=GRADER,
    ),
    case(f"{PLAIN} --data few", "two grades or more", "+ --data set", given=one_grade, then=GRADER),
    case(
        f"{PLAIN} --data few",
        "three frames or more",
        lambda: graded("few", (3, 3, 3)),
        given=two_of_each_grade,
        then=GRADER,
    ),
    case(
        f"{PLAIN} --data few",
        "train, val and test folders",
        into_splits,
        given=two_of_each_grade,
        then=GRADER,
    ),
    case(f"{PLAIN} --data set --out run", "Choose another --out", "+ --out out", then=GRADER),
    case(
        f"{CURRICULUM} --quality set.csv --protocol std-c --tau 1",
        "Lower it",
        "+ --tau 0.5",
        then=model("tau", 0.5),
    ),
)


def test_torchrun_with_the_five_files_is_sent_to_the_tools(tiny, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    # test_parallel.py trains under the real torchrun.
    monkeypatch.setattr("harness.devices.set_up", lambda args: None)
    follow(capsys, f"{PLAIN} --data set", "no --plain", "- --plain")
    assert len(rows("out/frames.csv")) == 60


@pytest.mark.parametrize("layer", ["", "--plain"])
def test_a_loss_that_is_not_finite_is_cured_by_a_lower_rate(layer, tiny, capsys):
    line = f"{TINY} --data set --optimizer sgd --lr 1e30 {layer}"
    follow(capsys, line, "a lower --lr", "+ --lr 0.01")
    GRADER()


@pytest.mark.parametrize(
    "start, advice, flags",
    [
        (f"{QUICK} --batch-size 24", "Lower --batch-size or --image-size.", "--batch-size 8"),
        (f"{QUICK} --image-size 64", "Lower --batch-size or --image-size.", "--image-size 32"),
        (
            "--stage mes --data set.csv --epochs 1 --checkpoint run --batch-size 24",
            "Lower --batch-size.",
            "--batch-size 8",
        ),
    ],
)
def test_less_memory_is_needed_as_advised(start, advice, flags, finished, monkeypatch, capsys):
    room, real = 16 * 3 * 32 * 32, train.step

    def step(model, optimizer, scaler, criterion, images, *rest):
        if images.numel() > room:
            raise RuntimeError("CUDA out of memory")
        return real(model, optimizer, scaler, criterion, images, *rest)

    monkeypatch.setattr(train, "step", step)
    follow(capsys, start, advice, f"+ {flags}")
    GRADER()
