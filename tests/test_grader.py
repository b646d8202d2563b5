"""Grader against `predict`, and the exported model against Grader."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import checkpoint, cli, picture, rows

import models
from grader import Grader
from harness.networks import backbones, checkpoints


def test_paths_pictures_and_arrays_give_predicts_rows(tiny):
    checkpoint("model.pt")
    checkpoint("quality.pt", classes=["noisy", "clean"], stage="quality")
    cli("--stage predict --checkpoint model.pt --quality quality.pt --data set --device cpu")
    table = rows("runs/predict/predictions.csv")
    paths = [row["path"] for row in table]
    grader = Grader("model.pt", quality="quality.pt", device="cpu")
    arrays = np.stack([Image.open(path) for path in paths])
    for images in (paths, map(Path, paths), map(Image.open, paths), list(arrays), arrays):
        for got, want in zip(grader(images), table, strict=True):
            assert str(got["prediction"]) == want["prediction"]
            for key in ("p_0", "p_3", "expected_grade", "quality"):
                assert got[key] == pytest.approx(float(want[key]), abs=1e-5)
    assert list(grader(paths[0])) == [
        column for column in table[0] if column not in ("label", "patient")
    ]
    assert grader(arrays[7])["p_1"] == pytest.approx(float(table[7]["p_1"]), abs=1e-5)
    assert grader([]) == []


@pytest.mark.parametrize("stage", ["eval", "predict"])
def test_precision_reaches_the_grader_and_its_judge(stage, tiny, capsys):
    checkpoint("model.pt")
    checkpoint("quality.pt", classes=["noisy", "clean"], stage="quality")
    flags = f"--stage {stage} --checkpoint model.pt --quality quality.pt --data set --device cpu"
    cli(f"{flags} --out full")
    assert "Grading on cpu in fp32." in capsys.readouterr().out
    cli(f"{flags} --out half --precision bf16")
    assert "Grading on cpu in bf16." in capsys.readouterr().out

    full, half = rows("full/predictions.csv"), rows("half/predictions.csv")
    grader = Grader("model.pt", quality="quality.pt", device="cpu", precision="bf16")
    direct = grader([row["path"] for row in half])
    for key in ("p_0", "quality"):
        exact, rounded, same = ([float(row[key]) for row in one] for one in (full, half, direct))
        assert rounded == pytest.approx(same, abs=1e-5)
        assert 1e-5 < np.abs(np.subtract(exact, rounded)).max() < 0.02


def test_a_picture_in_memory_is_turned_upright_like_its_file(tiny):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((80, 40)).save("a.png", exif=exif)
    grader = Grader(checkpoint("model.pt"), device="cpu")
    assert {"path": "a.png", **grader(Image.open("a.png"))} == grader("a.png")


@pytest.mark.parametrize(
    "backbone", ["resnet18", "seresnet50", "densenet121", "efficientnet_b4", "mobilenet_v2"]
)
def test_folding_batch_norm_keeps_the_outputs(backbone):
    torch.manual_seed(0)
    model, images = backbones.build(backbone, 4), torch.randn(8, 3, 64, 64)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
        torch.nn.init.uniform_(norm.bias, -0.5, 0.5)
    with torch.no_grad():
        model(images)  # sets the statistics
        want = model.eval()(images)
        checkpoints.fold_batch_norm(model)
        torch.testing.assert_close(model(images), want, atol=1e-3, rtol=1e-3)
    assert len(set(norms) - set(model.modules())) > 0.45 * len(norms)  # half, in a DenseNet


def test_what_is_no_picture_is_refused(tiny):
    grader = Grader(checkpoint("model.pt"), device="cpu")
    pixels = np.zeros((20, 30, 3), np.uint8)
    first = pixels.transpose(2, 0, 1)
    for wrong in (pixels / 255, first, first[None], pixels[..., 0], torch.rand(3, 9, 9), [None]):
        with pytest.raises(ValueError, match=r"uint8 RGB array \(H, W, 3\)"):
            grader(wrong)
    with pytest.raises(ValueError, match="gone.png: No such file"):
        grader([picture("a.png"), "gone.png"])
    with pytest.raises(ValueError, match="--stage quality run"):
        Grader("model.pt", quality="model.pt")


def test_grader_takes_an_array_of_paths_and_drops_no_image(tiny):
    grader, paths = (
        Grader(checkpoint("model.pt"), device="cpu"),
        ["set/0/patient_000.png", "set/1/patient_100.png"],
    )
    assert grader(np.array(paths)) == grader(np.array(paths, object)) == grader(paths)
    with pytest.raises(ValueError, match="shorter"):
        list(grader.stream(paths, [{"label": 0}]))


class Corner(torch.nn.Module):
    """Answers 1 if the top left of its view is bright."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 2)
        self.head.load_state_dict({"weight": torch.tensor([[0.0], [2]]), "bias": torch.zeros(2)})

    def forward(self, images):
        return self.head(images[:, :, :8, :8].mean((1, 2, 3))[:, None])


def test_an_explanation_is_red_where_the_model_looks(monkeypatch):
    monkeypatch.setattr(models, "build", lambda *_: Corner())
    checkpoint("model.pt", classes=[0, 1], state_dict=Corner().state_dict())
    frame = Image.effect_noise((200, 100), 20).point(lambda level: level + 90).convert("RGB")
    frame.save("frame.png")
    grader = Grader("model.pt")
    shown = np.asarray(grader.explain("frame.png"), int)
    assert shown.shape == (256, 512, 3) and (shown == np.asarray(grader.explain(frame))).all()
    # The model sees the central 221 px, from x = 145 and y = 17, and uses a quarter of each side.
    y, x = np.nonzero(shown[..., 0] - shown[..., 2] > 40)
    assert (x.min(), y.min()) == (145, 17) and 175 < x.max() < 215 and 47 < y.max() < 87
    assert shown[:, :140].max() < 100 < shown[128, 300].min()
    for other, words in ((Image.new("RGB", (9, 9)), "blank"), ([frame], "one image")):
        with pytest.raises(ValueError, match=words):
            grader.explain(other)
