"""The quicker CPU kernels."""

import pytest
import torch
from support import checkpoint, drawn

import models
from grader import Grader
from harness.grading import ensemble
from harness.networks import checkpoints, onednn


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


@pytest.mark.parametrize("bias, size", [(True, (9, 12)), (False, (2, 2))])
def test_the_quick_depthwise_gradients_equal_torchs(bias, size):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(6, 6, 7, padding=3, groups=6, bias=bias)
    images, upstream = torch.randn(2, 4, 6, *size)
    inputs = [images.requires_grad_(), *layer.parameters()]
    want = torch.autograd.grad(layer(images), inputs, upstream)
    with torch.autocast("cpu", torch.bfloat16):
        output = onednn.QuickDepthwise(layer)(images)
    assert "Depthwise" in output.grad_fn.name()
    for got, exact in zip(torch.autograd.grad(output, inputs, upstream), want, strict=True):
        assert (got - exact).norm() < 0.01 * exact.norm()  # bf16 keeps about three digits


def test_a_grader_that_was_built_in_inference_mode_grades(monkeypatch):
    path, (image,) = checkpoint("model.pt", "convnext_tiny"), drawn(1)
    want = Grader(path, device="cpu")(image)["p_0"]
    monkeypatch.setattr(onednn, "_mkl_is_slow", lambda: True)
    with torch.inference_mode():
        assert Grader(path, device="cpu")(image)["p_0"] == pytest.approx(want, abs=1e-5)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(onednn, "_linear", None)
    assert Grader(path, device="cpu")(image)["p_0"] == pytest.approx(want, abs=1e-5)
