"""--freeze: a head on features that are computed once."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import checkpoint, cli, picture, read_json, read_log, refusal, rows, unpack

import ablate
import models
from grader import Grader
from harness.networks import backbones, frozen
from harness.stages import folds

COMMON = "--data set.csv --freeze --weights start.pth --image-size 32 --epochs 4"
FROZEN = f"--stage mes {COMMON}"


@pytest.fixture
def start(tiny):
    torch.manual_seed(0)
    torch.save(models.build("any", 3).state_dict(), "start.pth")


def probabilities(table):
    return np.array([[float(row[f"p_{grade}"]) for grade in range(3)] for row in table])


def test_only_the_head_trains_and_its_model_gives_what_training_saw(start):
    cli(f"{FROZEN} --out run")
    before, after = torch.load("start.pth"), torch.load("run/model.pt")["state_dict"]
    assert {name for name in before if not before[name].equal(after[name])} == {
        "6.weight",
        "6.bias",
    }
    results, saved = read_json("run/metrics.json"), rows("run/predictions.csv")
    assert results["test"]["qwk"] > 0.7
    log = read_log("run")
    assert [line["phase"] for line in log] == ["clean"] * 4 + ["all"] * 4 + ["noisy"] * 4
    again = Grader("run/model.pt")([row["path"] for row in saved])
    assert probabilities(again) == pytest.approx(probabilities(saved), abs=1e-4)

    cli("--stage mes --data set.csv --checkpoint run/model.pt --epochs 1 --lr 1e-9 --out tuned")
    tuned = torch.load("tuned/model.pt")["state_dict"]
    torch.testing.assert_close(tuned["6.weight"], after["6.weight"])


@pytest.mark.parametrize(
    "backbone", ["convnext_tiny", "mobilenet_v2", "timm:deit_tiny_distilled_patch16_224"]
)
def test_folding_the_standardisation_in_changes_no_logit(backbone):
    torch.manual_seed(0)
    model, images = backbones.build(backbone, 3, 32), torch.randn(8, 3, 32, 32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # or an untrained network's features would vanish
    model(images)
    features = frozen.extract(model.eval(), images, torch.float32)
    head = frozen.Head(model, features, continued=False)
    torch.nn.init.normal_(head.directions, std=0.05)
    frozen.whole_weights(model, head.state_dict())
    torch.testing.assert_close(model(images), head(features), atol=2e-3, rtol=0)


def test_features_serve_other_seeds_and_folds_unless_damaged_or_stale(start, capsys):
    def computations(flags=""):
        cli(f"{FROZEN} --protocol std-a {flags}")
        return capsys.readouterr().out.count("Computing the backbone's features")

    assert computations("--out first") == 1
    assert computations("--seed 1 --protocol cl --loss cdw-ce --folds 2") == 0
    (file,) = Path(os.environ["CLOE_CACHE"]).glob("*features*")
    raw = file.read_bytes()
    file.write_bytes(raw[:500] + bytes(50) + raw[550:])
    assert computations("--out mended") == 1
    assert rows("mended/predictions.csv") == rows("first/predictions.csv")
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    assert computations() == computations("--trim") == 1
    picture("set/0/patient_000.png", 60)
    assert computations() == 1


def test_what_a_frozen_run_cannot_do_is_refused(start, capsys):
    for flag in ("--mix cutmix", "--crop-scale 0.5", "--train-blocks 1", "--weights none"):
        assert flag.split()[0] in refusal(f"{FROZEN} {flag}", capsys)
    model = checkpoint("model.pt")
    assert "is for --stage quality or mes" in refusal(
        f"--stage export --checkpoint {model} --freeze", capsys
    )
    assert {run.mix for run in ablate.plan(COMMON.split())[1]} == {"none"}


def lopsided():
    """Frames that say nothing about their grades, which are 80%, 15% and 5% of the data."""
    grades = [0] * 160 + [1] * 30 + [2] * 10
    lines = [f"{picture(f'flat/patient_{i}.png')},{grade}" for i, grade in enumerate(grades)]
    Path("flat.csv").write_text("\n".join(["path,label", *lines]))
    return f"{FROZEN} --data flat.csv --protocol std-a"


def test_the_head_starts_at_the_class_prior_unless_balanced_or_continued(start):
    flags = f"{lopsided()} --lr 1e-12"
    cli(f"{flags} --out prior")
    cli(f"{flags} --balance --out even")
    cli(f"{flags.replace('--weights start.pth', '--checkpoint even/model.pt')} --out continued")
    counts = np.bincount(
        [int(r["label"]) for r in rows("prior/frames.csv") if r["split"] == "train"]
    )
    for run, want in (("prior", np.log((counts + 1) / (counts + 1).sum())), ("even", [0] * 3)):
        bias = torch.load(f"{run}/model.pt")["state_dict"]["6.bias"]
        assert bias.tolist() == pytest.approx(list(want), abs=1e-4)
    assert torch.load("continued/model.pt")["state_dict"]["6.bias"].abs().max() < 1e-4


def test_the_baseline_stands_beside_the_result_and_a_worse_model_is_warned_of(start, capsys):
    cli(f"{lopsided()} --epochs 30 --out prior")
    said = capsys.readouterr()
    assert len((said.out + said.err).splitlines()) <= 50 and len(read_log("prior")) == 30
    assert re.search(r"accuracy +0\.\d+ \[.*\] +0\.800\n", said.out)
    assert "--stage predict --checkpoint prior/model.pt" in said.out.splitlines()[-2]
    results = read_json("prior/metrics.json")
    assert results["test"]["commonest"] == pytest.approx({"accuracy": 32 / 40, "mae": 10 / 40})
    assert results["test"]["accuracy"] >= 0.75 and "clearly worse" not in said.err
    assert (
        f"{len(results['warnings']) or 'No'} warning" in said.out and "commonest" in results["val"]
    )

    cli(f"{lopsided()} --balance --out even")
    results = read_json("even/metrics.json")
    assert "clearly worse than always answering the commonest grade, 0" in results["warnings"][-1]
    assert results["test"]["intervals"]["accuracy_minus_commonest"][1] < 0


def test_a_cross_validation_prints_its_header_and_each_warning_once(start, capsys):
    table = [f"{row['path']},{row['label']},p{i % 23}" for i, row in enumerate(rows("set.csv"))]
    Path("t.csv").write_text("\n".join(["path,label,patient", *table]))
    cli(f"{FROZEN} --data t.csv --protocol std-a --folds 5 --out cv")
    said = capsys.readouterr()
    assert said.out.count("reading path") == said.out.count("is frozen") == 1
    assert said.out.count("Phase all") == 5 and "validation has only" in said.err
    noted = read_json("cv/metrics.json")["warnings"]
    assert len(set(noted)) == len(noted) == said.err.count("warning: ")
    assert folds._merged([["few", "no 1"], ["few"], ["few", "no 1"]]) == ["few", "fold 0, 2: no 1"]


def test_half_precision_is_warned_of_in_training_and_in_use(start):
    cli(f"{FROZEN} --precision bf16 --out run")
    assert "rounding errors of bf16" in str(read_json("run/metrics.json")["warnings"])
    unpack("90b451a")
    for model in (shutil.copy("run/model.pt", "alone.pt"), "frozen-finished/model.pt"):
        with pytest.warns(match="rounding errors of bf16"):
            Grader(model, precision="bf16")


def test_a_frozen_backbone_never_runs_in_tf32(start, monkeypatch):
    seen, real = set(), torch.nn.Conv2d.forward

    def forward(layer, images):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return real(layer, images)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", forward)
    cli(f"{FROZEN} --out run")
    Grader("run")("set/0/patient_000.png")
    assert seen == {"ieee"} and torch.backends.cudnn.allow_tf32
