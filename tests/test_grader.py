"""Grader against `predict`, and the exported model against Grader."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import checkpoint, cli, picture, rows

import demo
import models
from grader import Grader
from harness.grading import ensemble
from harness.networks import backbones, checkpoints, onednn
from harness.runs.run_tables import probabilities

GRADES = [0, 1, 2, 3]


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
    assert list(grader(paths[0])) == [column for column in table[0] if column != "label"]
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


@pytest.mark.parametrize("freeze, linear_calls", [(False, 1), (True, 37)])
def test_onednn_gives_the_probabilities_of_torchs_linear_layers(freeze, linear_calls, monkeypatch):
    """ConvNeXt has 36 linear layers in its blocks, and one in its head."""
    monkeypatch.setattr(onednn, "_mkl_is_slow", lambda: True)
    torch.manual_seed(0)
    model, images = models.build("convnext_tiny", 4).eval(), torch.randn(2, 3, 32, 32)
    for name, parameter in model.named_parameters():
        if "layer_scale" in name:  # it starts near zero, which would hide the linear layers
            torch.nn.init.ones_(parameter)
    with torch.no_grad():
        want = model(images).softmax(dim=1)
    about = checkpoints.read_model(checkpoint("model.pt", freeze=freeze))
    monkeypatch.setattr(ensemble, "load", lambda _: (model, about))
    with torch.profiler.profile() as profile:
        got = torch.tensor(Grader("model.pt", device="cpu").forward(images))
    torch.testing.assert_close(got, want, atol=1e-5, rtol=0)
    assert [event.name for event in profile.events()].count("aten::linear") == linear_calls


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


@pytest.mark.parametrize(
    "backbone, size", [("resnet18", 64), ("convnext_tiny", 45), ("vit_b_16", 32)]
)
@pytest.mark.slow
def test_the_export_gives_graders_probabilities(backbone, size):
    checkpoint("model.pt", backbone, size=size, temperature=0.8)
    cli("--stage export --checkpoint model.pt --out exported --device cpu")
    session = onnxruntime.InferenceSession("exported/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == GRADES
    assert b"export.py" not in Path("exported/model.onnx").read_bytes()

    rng = np.random.default_rng(0)
    drawn = [demo.draw_frame(rng, i % 4, side=288) for i in range(8)]
    frames = np.stack([image.resize((352, 288)) for image in drawn])
    # Flat areas would put many pixels on a tie in rounding, which the two may break differently.
    frames = (frames + rng.integers(-20, 20, frames.shape)).clip(0, 255).astype(np.uint8)
    batches = [frames, frames[:1, :, :100], frames[1:2, ::10], frames[2:3, :201, :333]]
    grader = Grader("model.pt", device="cpu")
    got = np.concatenate([session.run(["probabilities"], {"frames": b})[0] for b in batches])
    want = np.concatenate([probabilities(grader(batch), GRADES) for batch in batches])
    assert abs(got - want).max() < 1e-3 < want.std(axis=0).max() / 10
    for file in ("model.pt", "exported/model.onnx"):
        Path(file).unlink()  # pytest keeps its folders, and these are large
