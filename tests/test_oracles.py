"""Agreement with scikit-learn and timm."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from support import checkpoint

import metrics
import models
from harness.grading import baseline, calibration
from harness.networks import backbones, checkpoints, onednn, weights
from harness.runs import records


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    k, n = rng.integers(3, 7), rng.integers(1, 80)
    labels = list(range(k))
    true = rng.choice(rng.permutation(k)[: rng.integers(1, k + 1)], n)  # some classes are absent
    probs = rng.dirichlet(rng.uniform(0.1, 3, k), n)
    pred = probs.argmax(axis=1)
    got = metrics.summarize(true, probs, labels)

    macro = {"average": "macro", "zero_division": 0}
    tables = sk.multilabel_confusion_matrix(true, pred)
    want = {
        "accuracy": sk.accuracy_score(true, pred),
        "top2": sk.top_k_accuracy_score(true, probs, k=2, labels=labels),
        "macro_f1": sk.f1_score(true, pred, **macro),
        "micro_f1": sk.f1_score(true, pred, labels=labels, average="micro"),
        "precision": sk.precision_score(true, pred, **macro),
        "recall": sk.recall_score(true, pred, **macro),
        "specificity": np.mean([tn / max(tn + fp, 1) for tn, fp in tables[:, 0]]),
        "qwk": sk.cohen_kappa_score(true, pred, labels=labels, weights="quadratic"),
        "mae": sk.mean_absolute_error(true, pred),
    }
    assert {name: got[name] for name in want} == pytest.approx(want, nan_ok=True)
    assert got["confusion"] == sk.confusion_matrix(true, pred, labels=labels).tolist()
    by_class = sk.precision_recall_fscore_support(true, pred, labels=labels, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), by_class, strict=True):
        assert [row[name] for row in got["per_class"].values()] == pytest.approx(list(values))


@pytest.mark.parametrize("backbone", ["seresnet50", "resnet50"])
def test_a_resnet_with_timms_weights_gives_timms_outputs(backbone):
    torch.manual_seed(0)
    # timm starts each block's last norm at zero, which would hide the block from this test.
    theirs = timm.create_model(backbone, num_classes=4, zero_init_last=False).eval()
    safetensors.torch.save_file(theirs.state_dict(), "weights.safetensors")
    ours, _ = weights.pretrained(backbone, 4, weights="weights.safetensors")
    ours.fc = theirs.fc
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(ours.eval()(images), theirs(images), rtol=1e-4, atol=1e-4)


def test_a_timm_model_that_needs_a_larger_input_says_so():
    with pytest.raises(ValueError, match="--image-size"):
        backbones.build("timm:inception_v3", 4, image_size=32)


def test_a_timm_vit_has_its_own_normalisation_any_size_and_frozen_early_blocks():
    model, about = weights.pretrained("timm:vit_tiny_patch16_224", 4, 48, weights="none")
    assert about["mean"] == about["std"] == [0.5] * 3
    assert model(torch.zeros(1, 3, 48, 48)).shape == (1, 4)
    models.freeze_early_blocks(model, 1)
    final = ("blocks.11.", "norm.", "head.")
    assert all(p.requires_grad == name.startswith(final) for name, p in model.named_parameters())


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "deit_tiny_distilled_patch16_224"])
def test_other_vits_load_from_a_file_with_imagenets_normalisation_and_freeze(name):
    theirs = timm.create_model(name, img_size=32)
    torch.save(theirs.state_dict(), "weights.pth")
    model, about = weights.pretrained(f"timm:{name}", 4, 32, weights="weights.pth")
    assert model.blocks[3].mlp.fc1.weight.equal(theirs.blocks[3].mlp.fc1.weight)
    assert (about["mean"], about["std"]) == (models.IMAGENET_MEAN, models.IMAGENET_STD)
    models.freeze_early_blocks(model, 1)
    final = ("blocks.11.", "norm.", "fc_norm.", "head")
    assert all(p.requires_grad == name.startswith(final) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    "backbone", ["efficientnet_b4", "timm:efficientnet_b0", "timm:mobilenetv3_small_100"]
)
def test_a_new_head_starts_near_chance(backbone):
    torch.manual_seed(0)
    logits = backbones.build(backbone, 4, 64)(torch.randn(8, 3, 64, 64))
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(8) % 4)
    assert loss.item() == pytest.approx(np.log(4), abs=0.15)


def test_the_hubs_own_reason_is_kept(monkeypatch):
    def gated(*_):
        raise OSError("401 Client Error.\n\nAccess to this model is restricted. Please log in.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    with pytest.raises(OSError, match="Please log in"):
        weights.pretrained("resnet18", 4, weights="hf:some/model")


def test_a_hub_backbone_loads_from_its_local_configuration(monkeypatch):
    Path("config.json").write_text('{"architecture": "resnet10t", "pretrained_cfg": {}}')
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "./config.json")
    checkpoint("model.pt", "timm:resnet10t")
    torch.save(torch.load("model.pt") | {"backbone": "timm:hf-hub:some/model"}, "model.pt")
    assert checkpoints.load_model("model.pt")[0](torch.zeros(1, 3, 32, 32)).shape == (1, 4)


def mayo_scores(seed, n=300):
    """Grades, and probabilities that are too sure of them by a temperature of 2."""
    rng = np.random.default_rng(seed)
    logits = -((np.arange(4) - rng.uniform(-0.5, 3, (n, 1))) ** 2).round(1)
    truth = (torch.tensor(logits).softmax(1).numpy().cumsum(1) < rng.random((n, 1))).sum(1)
    return truth, torch.tensor(2 * logits).softmax(1).numpy()


def test_clinical_figures_and_their_intervals_agree_with_scikit_learn():
    true, probs = mayo_scores(0)
    patients = np.arange(300) // 6
    got = metrics.summarize(true, probs, [0, 1, 2, 3], patients)

    def figures(at):
        t, p = true[at], probs[at]
        active, called = t >= 2, p.argmax(axis=1) >= 2
        return {
            "auroc_2": sk.roc_auc_score(active, p[:, 2:].sum(axis=1)),
            "brier": 4 * sk.mean_squared_error(np.eye(4)[t], p),
            "remission_sensitivity": sk.recall_score(~active, ~called),
            "remission_specificity": sk.recall_score(active, called),
            "active_f1": sk.f1_score(active, called),
        }

    want = figures(np.arange(300))
    assert {name: records.flatten(got)[name] for name in want} == pytest.approx(want)
    for grade in (1, 3):
        area = sk.roc_auc_score(true >= grade, probs[:, grade:].sum(axis=1))
        assert got["auroc"][str(grade)] == pytest.approx(area)
    rng = np.random.default_rng(9)
    draws = [
        figures((6 * rng.integers(50, size=(50, 1)) + np.arange(6)).ravel()) for _ in range(300)
    ]
    for name in want:
        ends = np.percentile([draw[name] for draw in draws], [2.5, 97.5])
        assert got["intervals"][name] == pytest.approx(ends, abs=0.2 * (ends[1] - ends[0]))
    assert np.isnan(metrics.auroc([0, 1], probs[:2], 3))

    _, stated, found = metrics.reliability(true, probs)
    theirs = calibration_curve(probs.argmax(axis=1) == true, probs.max(axis=1), n_bins=10)
    np.testing.assert_allclose([found[stated > 0], stated[stated > 0]], theirs)
    assert metrics.calibration_error([0, 1, 1], [[0.9, 0.1], [0.9, 0.1], [0.35, 0.65]]) == (
        pytest.approx((2 * 0.4 + 0.35) / 3)
    )


def test_intervals_cover_the_truth_when_frames_cluster_by_patient(monkeypatch):
    monkeypatch.setattr(metrics, "ROUNDS", 400)
    rng = np.random.default_rng(0)

    def sample(patients):
        groups = np.arange(patients).repeat(8)
        true = rng.choice(4, patients, p=[0.4, 0.3, 0.2, 0.1])[groups]
        error = rng.normal(0, 0.6, patients)[groups] + rng.normal(0, 0.4, len(groups))
        return true, (true + error).round().clip(0, 3).astype(int), groups

    truth = metrics.overall(metrics.confusion_matrix(*sample(200_000)[:2], 4))
    covered = Counter()
    for _ in range(300):
        true, pred, groups = sample(120)
        draws = baseline.bootstrap(true, pred, range(4), groups)
        for name in ("accuracy", "macro_f1", "qwk"):
            low, high = metrics.interval(draws[name])
            covered[name] += (low <= truth[name] <= high) / 300
        draws = baseline.bootstrap(true, pred, range(4), np.arange(len(true)))
        low, high = metrics.interval(draws["accuracy"])
        covered["by frame"] += (low <= truth["accuracy"] <= high) / 300
    assert covered.pop("by frame") < 0.8
    assert all(0.91 <= share <= 0.98 for share in covered.values()), covered


def test_the_temperature_minimises_the_log_loss_and_is_bounded():
    true, probs = mayo_scores(0, 5000)
    best = calibration.fit_temperature(true, probs)
    lower, at, higher = (
        sk.log_loss(true, calibration.temper(probs, best * k)) for k in (0.99, 1, 1.01)
    )
    assert at < min(lower, higher) and best == pytest.approx(2, abs=0.1)
    assert calibration.fit_temperature([0, 1], [[0.6, 0.4], [0.4, 0.6]]) == pytest.approx(0.2)
    assert calibration.fit_temperature([1, 0], [[1, 0], [0, 1]]) == pytest.approx(5)


def test_grade_intervals_by_hand_and_their_coverage():
    probs = [[0.1, 0.6, 0.3]]  # cumulative: 0.1, 0.7 and 1
    assert calibration.ranked_probability_scores(probs)[0] == pytest.approx([0.9, 0.1, 0.5])
    for threshold, ends in ((0, (1, 1)), (0.5, (1, 2)), (np.inf, (0, 2))):
        assert calibration.grade_interval(probs, threshold, [1]) == ends
    assert calibration.conformal_threshold(np.arange(19), 0.9) == 17
    assert calibration.conformal_threshold(np.arange(8), 0.9) == np.inf
    assert [calibration.is_uncertain(low, low + 1, [1, 2, 3]) for low in (0, 1)] == [True, False]
    assert [calibration.is_uncertain(1, high, range(5)) for high in (2, 3)] == [False, True]

    threshold = calibration.conformal_threshold(
        calibration.conformal_scores(*mayo_scores(0, 5000)), 0.9
    )
    true, probs = mayo_scores(1, 5000)
    low, high = calibration.grade_interval(probs, threshold, probs.argmax(axis=1))
    assert ((low <= true) & (true <= high)).mean() == pytest.approx(0.9, abs=0.02)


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
