"""The ONNX export."""

import importlib
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import assert_refused, checkpoint, cli

import data
import demo
from grader import Grader
from harness.grading import export
from harness.runs.run_tables import probabilities

GRADES = [0, 1, 2, 3]


@pytest.mark.parametrize(
    "backbone, size", [("resnet18", 64), ("convnext_tiny", 45), ("vit_b_16", 32)]
)
@pytest.mark.slow
def test_the_export_gives_graders_probabilities(backbone, size, monkeypatch):
    checkpoint("model.pt", backbone, size=size, temperature=0.8)
    cli("--stage export --checkpoint model.pt --out exported --device cpu")
    session = onnxruntime.InferenceSession("exported/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == GRADES
    assert b"export.py" not in Path("exported/model.onnx").read_bytes()

    rng = np.random.default_rng(0)
    drawn = [demo.draw_frame(rng, i % 4, side=288) for i in range(8)]
    frames = np.stack([image.resize((352, 288)) for image in drawn])
    batches = [frames, frames[:1, :, :100], frames[1:2, ::10], frames[2:3, :201, :333]]
    grader = Grader("model.pt", device="cpu")
    want = np.concatenate([probabilities(grader(batch), GRADES) for batch in batches])
    monkeypatch.setenv("CI", "true")  # or OpenVINO would send usage statistics
    openvino = importlib.import_module("openvino").Core()
    compiled = openvino.compile_model(
        "exported/model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    for run in (lambda batch: session.run(["probabilities"], {"frames": batch}), compiled):
        got = np.concatenate([run(np.ascontiguousarray(batch))[0] for batch in batches])
        assert abs(got - want).max() < 1e-3 < want.std(axis=0).max() / 10
    for file in ("model.pt", "exported/model.onnx"):
        Path(file).unlink()  # pytest keeps its folders, and these are large


@pytest.mark.parametrize("width", [1, 2, 37, 51, 352, 1920, 3840])
@pytest.mark.parametrize("side", [37, 256])
def test_the_plain_resize_is_pillows(width, side):
    pixels = np.random.default_rng(width).integers(256, size=(50, width, 3), dtype=np.uint8)
    want = np.asarray(Image.fromarray(pixels).resize((side, 50), Image.Resampling.BILINEAR))
    got = export._resize_rows(torch.tensor(pixels).float().transpose(1, 2), side, 16).transpose(
        1, 2
    )
    assert (got.numpy() == want).all()


@pytest.mark.parametrize("height, width", [(288, 352), (288, 100), (1920, 1080), (29, 352)])
def test_a_frame_of_any_shape_gets_the_pixels_that_training_stores(height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    want, _ = data.squeeze(Image.fromarray(pixels), 224)
    narrowed = export._resize_rows(torch.tensor(pixels).float().permute(2, 0, 1), 256, 16)
    got = export._resize_rows(narrowed.transpose(1, 2), 256, 8).permute(2, 1, 0)
    assert (got.numpy() == want).all()


def test_a_failed_export_is_one_line(tiny, monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.onnx.OnnxExporterError("pages of advice")

    monkeypatch.setattr(torch.onnx, "export", fail)
    said = assert_refused(f"--stage export --checkpoint {checkpoint('m.pt')}", capsys, "resnet18")
    assert "pages" not in said
