"""Reading a model.pt."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from support import CURRICULUM, ORDINARY, checkpoint, cli, picture, read_json, refusal, rows

import models
from grader import Grader


def test_the_checkpoint_keeps_its_rule_and_predict_can_override_it(tiny):
    cli(f"{ORDINARY} --decide median --out run")
    saved = torch.load("run/model.pt")
    saved["state_dict"]["6.weight"].zero_()
    saved["state_dict"]["6.bias"] = torch.tensor([0.4, 0.25, 0.35]).log()
    torch.save({**saved, "temperature": 1.0}, "fixed.pt")
    cli("--stage predict --checkpoint fixed.pt --data set --out kept")
    cli("--stage eval --checkpoint fixed.pt --data set --decide argmax --new-patients --out other")
    assert {row["prediction"] for row in rows("kept/predictions.csv")} == {"1"}
    assert {row["prediction"] for row in rows("other/predictions.csv")} == {"0"}
    assert read_json("other/metrics.json")["test"]["confusion"] == [[4, 0, 0]] * 3


def version_1():
    """A model.pt made from docs/files.md alone. Its head always gives 0.25 and 0.75."""
    state = torchvision.models.resnet18(num_classes=2).state_dict()
    state |= {"fc.weight": torch.zeros(2, 512), "fc.bias": torch.tensor([1.0, 3.0]).log()}
    return {
        **{"format": "cloe", "version": 1, "stage": "mes", "backbone": "resnet18"},
        **{"classes": [1, 3], "image_size": 32, "mean": [0.5] * 3, "std": [0.25] * 3},
        **{"tau": 0.5, "demo": False, "phase": "all", "epoch": 7, "state_dict": state},
    }


def test_a_version_1_checkpoint_opens():
    torch.save(version_1(), "model.pt")
    cli(f"--stage predict --checkpoint model.pt --data {picture('a.png')} --out p")
    (got,) = rows("p/predictions.csv")
    assert got["prediction"] == "3" and float(got["expected_grade"]) == pytest.approx(2.5)


def test_a_damaged_foreign_or_newer_checkpoint_is_explained(capsys):
    torch.save({**version_1(), "version": models.FORMAT_VERSION + 1}, "newer.pt")
    torch.save(version_1()["state_dict"], "foreign.pt")
    Path("cut.pt").write_bytes(Path("newer.pt").read_bytes()[:100_000])
    expected = {"newer.pt": "Upgrade", "foreign.pt": "not a CLoE checkpoint", "cut.pt": "cut short"}
    expected["holed.pt"] = "damaged"
    torch.save(version_1(), "holed.pt")
    with open("holed.pt", "r+b") as file:
        file.seek(os.path.getsize("holed.pt") - 2_000_000)
        file.write(bytes(1000))
    for name, words in expected.items():
        message = refusal(f"--stage predict --checkpoint {name} --data {picture('a.png')}", capsys)
        assert name in message and words in message


@pytest.mark.parametrize(
    "entry, words",
    [
        ({"std": [0, 0, 0]}, "its std must be"),
        ({"mean": [float("nan")] * 3}, "its mean must be"),
        ({"image_size": 10**6}, "its image_size must be"),
        ({"classes": [1, 1]}, "its classes must be"),
        ({"classes": list(range(10**5))}, "do not fit its classes"),
        ({"temperature": 0}, "its temperature must be"),
        ({"conformal": torch.tensor([2.0, 1.0])}, "its conformal must be"),
        ({"stage": "quality"}, "classes are noisy, clean"),
        ({"tau": "high"}, "its tau must be"),
        ({"backbone": None}, "its backbone must be"),
        ({"backbone": "timm:hf-hub:nobody/nothing"}, "hf download nobody/nothing config.json"),
        ({"backbone": "timm:HF_HUB:nobody/nothing"}, "downloads nothing"),
    ],
)
def test_a_checkpoints_entries_are_checked(entry, words, tiny, capsys, monkeypatch):
    checkpoint("model.pt")
    torch.save(torch.load("model.pt") | entry, "model.pt")
    monkeypatch.setattr(models, "build", lambda *_: pytest.fail("a model was built"))
    assert words in refusal("--stage predict --checkpoint model.pt --data set", capsys)


def test_outputs_that_are_not_finite_are_an_error_in_every_stage(tiny, capsys):
    checkpoint("model.pt", classes=[0, 1, 2])
    checkpoint("quality.pt", classes=["noisy", "clean"], stage="quality")
    for name in ("model.pt", "quality.pt"):
        saved = torch.load(name)
        saved["state_dict"]["1.running_var"].fill_(-1)
        torch.save(saved, name)
    for stage in ("eval", "predict", "export"):
        assert "not finite" in refusal(f"--stage {stage} --checkpoint model.pt --data set", capsys)
    assert "quality.pt gives outputs" in refusal(f"{CURRICULUM} --quality quality.pt", capsys)


def test_a_model_keeps_its_share(tiny):
    cli(f"{ORDINARY} --data set --share 0.4 --out run")
    cli(f"--stage predict --checkpoint {shutil.copy('run/model.pt', '.')} --data set --out p")
    assert read_json("p/config.json")["share"] == Grader("model.pt").share == 0.4
