"""The official layouts and folds, and every option on real frames. These need ../shared."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torchvision
from support import (
    SHARED,
    SMALL,
    cli,
    find_frames,
    needs_shared,
    read_json,
    read_log,
    rows,
    tiny_model,
)

import data
import models
import train
from harness.networks import weights
from harness.reading import checks, splits
from harness.settings import Settings

pytestmark = [
    needs_shared,
    pytest.mark.filterwarnings("ignore:images outside", "ignore:left out"),
]
LISTS = SHARED / "data/lists"


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    subprocess.run([sys.executable, SHARED / "layouts.py", folder], check=True)
    return folder


def counts(frames, split):
    found = Counter(frame.label for frame in frames if frame.split == split)
    return [found[label] for label in sorted(found)]


def test_hyperkvasir(trees):
    views = find_frames(trees / "hyperkvasir", data.QUALITY_CLASSES)
    assert Counter(frame.label for frame in views) == {"clean": 1148, "noisy": 777}
    frames = find_frames(trees / "hyperkvasir")
    assert Counter(frame.label for frame in frames) == {1: 201, 2: 443, 3: 133}
    data.draw_splits(frames)
    assert counts(frames, "test") == [40, 88, 26]

    splits.apply_fold(frames, LISTS / "hyperkvasir-5_fold_split.csv", 3, Settings())
    with open(LISTS / "hyperkvasir-5_fold_split.csv") as file:
        fold = {name for name, _, index in csv.reader(file, delimiter=";") if index == "3"}
    assert all((frame.split == "test") == (Path(frame.path).name in fold) for frame in frames)


def test_the_reference_lists_both_trees_as_the_harness_does(trees):
    for tree, classes in (
        ("limuc", None),
        ("hyperkvasir", None),
        ("hyperkvasir", data.QUALITY_CLASSES),
    ):
        assert data.list_frames(trees / tree, classes) == find_frames(trees / tree, classes)


def test_limuc(trees):
    frames = find_frames(trees / "limuc")
    data.draw_splits(frames)
    assert len(frames) == 11_276 and counts(frames, "test") == [925, 464, 177, 120]
    assert counts(frames, "val") == pytest.approx([518, 258, 107, 74], abs=3)
    train, val = ({f.patient for f in frames if f.split == split} for split in ("train", "val"))
    assert len(train | val) == 478 and not train & val
    with pytest.warns(match=r"8 file name\(s\) occur under two grades.*UC_patient_420_12.bmp"):
        checks.report_doubles(frames, {})


def test_limuc_by_fold_and_by_image(trees):
    frames = find_frames(trees / "limuc")
    splits.apply_fold(frames, LISTS / "limuc-folds", 1, Settings())
    fold = json.loads((LISTS / "limuc-folds/fold_1/val.json").read_text())
    val = {(f"Mayo {f.label}", Path(f.path).name) for f in frames if f.split == "val"}
    assert val == {(grade, name) for grade, names in fold.items() for name in names}
    assert counts(frames, "test") == [925, 464, 177, 120]

    frames = find_frames(trees / "limuc")
    data.draw_splits(frames, [frame.path for frame in frames])
    with pytest.warns() as caught:
        checks.report_doubles(frames, {})
    assert caught[0].message.args[0].count(" of 957 validation frames") == 1


@pytest.mark.parametrize(
    "line",
    [
        "--stage quality",
        f"--stage mes --protocol std-a --folds {LISTS}/limuc-folds --fold 0",
        f"--stage mes --protocol std-a --data datasets/hyperkvasir --fold 3 --folds "
        f"{LISTS}/hyperkvasir-5_fold_split.csv",
    ],
)
def test_the_official_trees_and_folds_pass_every_check(line, trees, monkeypatch):
    Path("datasets").symlink_to(trees)
    monkeypatch.setattr(models, "build", tiny_model)
    monkeypatch.setattr(train, "train_epoch", lambda *_: 1.0)
    cli(f"{line} {SMALL} --epochs 1 --out run")
    config = read_json("run/config.json")
    assert not (config["trim"] or config["copies"])
    assert len(rows("run/frames.csv")) in (1925, 11_276, 777)


OPTIONS = [
    ("convnext_tiny", "--protocol cl --mix resizemix"),
    ("vit", "--protocol std-c --mix cutmix"),
    ("resnet50", "--protocol std-a --mix none --optimizer lars --lr 0.1"),
    ("seresnet50", "--protocol weighted --mix mixup"),
    ("densenet121", "--protocol ordered --loss cdw-ce"),
    ("efficientnet_b4", "--protocol std-a --balance --image-size 45"),
    ("mobilenet_v2", "--protocol shuffled --select last-phase"),
    (
        "resnet18",
        "--protocol std-a --split-by image --allow-overlap --weights hf:timm/resnet18.a1_in1k",
    ),
    ("timm:resnet18.a1_in1k", "--protocol std-a --weights imagenet"),
]


@pytest.mark.parametrize("backbone, flags", OPTIONS)
def test_every_option_trains_on_real_frames(backbone, flags, monkeypatch):
    vits = torchvision.models.vision_transformer  # two of the twelve blocks are enough here
    whole = vits._vision_transformer
    monkeypatch.setattr(vits, "_vision_transformer", lambda **k: whole(**k | {"num_layers": 2}))
    frames = SHARED / "data/limuc-frames"
    scores = [f"{path},{i % 3 / 2}" for i, path in enumerate(sorted(frames.rglob("*.png")))]
    Path("scores.csv").write_text("\n".join(["path,quality", *scores]))
    common = f"--stage mes --data {frames} --quality scores.csv {SMALL} --batch-size 32 --epochs 1"
    cli(f"{common} --backbone {backbone} {flags} --out run")
    assert all(0 < line["loss"] < 100 for line in read_log("run"))
    cli("--stage eval --checkpoint run/model.pt --data run/frames.csv --out again --allow-overlap")
    assert read_json("again/metrics.json")["test"] == read_json("run/metrics.json")["test"]
    if "resnet18" in backbone:  # one step leaves the real weights nearly as they were
        trained = torch.load("run/model.pt")["state_dict"]["layer1.0.conv1.weight"]
        real, _ = weights._hub_weights("timm/resnet18.a1_in1k")
        torch.testing.assert_close(trained, real["layer1.0.conv1.weight"], atol=1e-3, rtol=0)
    for checkpoint in Path("run").glob("*.pt"):
        checkpoint.unlink()  # pytest keeps its folders, and these are large


@needs_shared
def test_real_frames_of_both_datasets_need_no_flag(tiny):
    real = sorted((SHARED / "data/hyperkvasir-grade-1").iterdir())[:30]
    for i, file in enumerate(real):
        for name in (f"ulcerative-colitis-grade-{1 + i % 3}", ["bbps-0-1", "bbps-2-3"][i % 2]):
            Path("datasets/hyperkvasir", name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, f"datasets/hyperkvasir/{name}")
    shutil.copytree(SHARED / "data/limuc-frames", "datasets/limuc")
    for line in (
        "quality",
        "mes --protocol std-a",
        "mes --protocol std-a --data datasets/hyperkvasir",
    ):
        cli(f"--stage {line} {SMALL} --epochs 1")
    assert not any(read_json(file)["trim"] for file in Path("runs").glob("*/config.json"))
    assert len(rows("runs/mes-convnext_tiny/frames.csv")) == 28
