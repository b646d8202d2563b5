"""--freeze: a head on features that are computed once."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import checkpoint, cli, interrupted, picture, read_json, read_log, refusal, rows

import ablate
import models
from grader import Grader
from harness import frozen, weights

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
    model, images = models.build(backbone, 3, 32), torch.randn(8, 3, 32, 32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # or an untrained network's features would vanish
    model(images)
    features = frozen._extract(model.eval(), images, torch.float32)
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
    picture("set/0/0-00.png", 60)
    assert computations() == 1


def test_a_frozen_run_resumes_exactly_but_not_on_other_weights(start, monkeypatch, capsys):
    monkeypatch.setattr(frozen, "_WARM_UP_FRAMES", 0)
    cli(f"{FROZEN} --out whole")
    interrupted(f"{FROZEN} --out run", monkeypatch, capsys, epoch=6)
    original = Path("start.pth").read_bytes()
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    assert "weights" in refusal(f"{FROZEN} --out run --resume", capsys)
    Path("start.pth").write_bytes(original)
    cli(f"{FROZEN} --out run --resume")
    assert read_log("run") == read_log("whole")
    assert rows("run/predictions.csv") == rows("whole/predictions.csv")


def test_what_a_frozen_run_cannot_do_is_refused(start, capsys):
    for flag in ("--mix cutmix", "--crop-scale 0.5", "--train-blocks 1", "--weights none"):
        assert flag.split()[0] in refusal(f"{FROZEN} {flag}", capsys)
    model = checkpoint("model.pt")
    assert "for training" in refusal(f"--stage export --checkpoint {model} --freeze", capsys)
    assert {run.mix for run in ablate.plan(COMMON.split())[1]} == {"none"}


def test_dinov2_under_the_names_of_transformers_gives_timms_own_model():
    """The names are those in facebook/dinov2-small's model.safetensors."""
    name = "vit_small_patch14_dinov2"
    source, theirs = timm.create_model(name, img_size=42), {}
    for key, value in source.state_dict().items():
        value.normal_(std=0.1)
        key = re.sub(r"ls(\d)\.gamma", r"layer_scale\1.lambda1", key)
        key = key.replace("blocks.", "encoder.layer.").replace(
            "attn.proj", "attention.output.dense"
        )
        key = key.replace("patch_embed.proj", "embeddings.patch_embeddings.projection")
        key = key.replace("pos_embed", "embeddings.position_embeddings")
        key = re.sub("^norm", "layernorm", key.replace("cls_token", "embeddings.cls_token"))
        if "qkv" in key:
            for part, third in zip(("query", "key", "value"), value.chunk(3), strict=True):
                theirs[key.replace("attn.qkv", f"attention.attention.{part}")] = third
        else:
            theirs[key] = value
    theirs["embeddings.mask_token"] = torch.zeros(1, 384)
    torch.save(theirs, "theirs.pth")
    model, _ = weights.pretrained(f"timm:{name}", 2, 42, "theirs.pth")
    assert all(model.state_dict()[key].equal(value) for key, value in source.state_dict().items())

    # From three rows to two, bicubic without aligned corners samples at 0.25 and at 1.75. The rows
    # 0, 0 and 1 then give the kernel's values at 1.75, and at 0.25 plus 1.25 (the repeated edge).
    theirs["embeddings.position_embeddings"][0] = torch.tensor([7, *[0] * 6, 1, 1, 1])[:, None]
    torch.save(theirs, "theirs.pth")
    model, _ = weights.pretrained(f"timm:{name}", 2, 28, "theirs.pth")
    low, high = -0.03515625, 0.87890625 - 0.10546875
    assert model.pos_embed[0, :, 0].tolist() == pytest.approx([7, low, low, high, high])
    with pytest.raises(ValueError, match="multiple of 14"):
        weights.pretrained(f"timm:{name}", 2, 32, "theirs.pth")
