"""The five files of the reference, against values worked out by hand and against torchvision."""

import argparse
import doctest
import math
import random
import shutil
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

if __package__:  # the files were copied into a package
    from . import cloe, data, metrics, models, train
else:
    import cloe, data, metrics, models, train  # noqa: E401  # isort: skip


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.mark.parametrize("module", [cloe, data, metrics, models])
def test_the_docstrings_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


# cloe.py


def test_curriculum_goes_from_clean_through_all_to_noisy():
    curriculum = cloe.Curriculum([0.9, 0.5, 0.49, 0.1], patience=2, max_epochs=4)
    seen = []
    for accuracy in [0.5, 0.5, 0.4] + [0.1, 0.2, 0.3, 0.4] + [0.3, 0.2, 0.3]:  # a tie is no gain
        seen.append((curriculum.phase, curriculum.indices, curriculum.step(accuracy)))
    assert curriculum.done
    assert [phase for phase, *_ in seen] == ["clean"] * 3 + ["all"] * 4 + ["noisy"] * 3
    assert [(frames, i) for i, (_, frames, ended) in enumerate(seen) if ended] == [
        ([0, 1], 2),
        ([0, 1, 2, 3], 6),
        ([2, 3], 9),
    ]
    with pytest.raises(RuntimeError, match="done"):
        curriculum.step(0.5)


@pytest.mark.parametrize("seed", range(40))
def test_curriculum_follows_its_rule_on_random_input(seed):
    rng = random.Random(seed)
    scores = [rng.choice([0, 0.3, 0.5, 0.8, 1]) for _ in range(rng.randint(2, 8))]
    tau, patience, limit = rng.choice([0, 0.5, 1]), rng.randint(1, 4), rng.randint(1, 9)
    subsets = {
        "clean": [i for i, score in enumerate(scores) if score >= tau],
        "all": list(range(len(scores))),
        "noisy": [i for i, score in enumerate(scores) if score < tau],
    }
    expected = [phase for phase, frames in subsets.items() if len(frames) >= 2]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        curriculum = cloe.Curriculum(scores, tau, patience, limit)
    assert len(caught) == 3 - len(expected)
    for phase in expected:
        history, ended = [], False
        while not ended:
            assert (curriculum.phase, curriculum.indices) == (phase, subsets[phase])
            history.append(rng.randint(0, 4) / 4)
            since_best = len(history) - 1 - history.index(max(history))
            ended = since_best == patience or len(history) == limit
            assert curriculum.step(history[-1]) == ended
    assert curriculum.done


@pytest.mark.parametrize("stop", range(10))
def test_a_curriculum_resumes_from_its_state(stop):
    scores, results = [0.9, 0.5, 0.49, 0.1], torch.tensor([5, 5, 4, 1, 2, 3, 4, 3, 2, 3]) / 10
    whole, resumed = (cloe.Curriculum(scores, patience=2, max_epochs=4) for _ in range(2))
    for result in results[:stop]:
        whole.step(result)
    torch.save(whole.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt"))
    for result in results[stop:]:
        assert vars(resumed) == vars(whole) and resumed.step(result) == whole.step(result)
    assert resumed.done
    with pytest.raises(ValueError, match="the state's phases have"):
        cloe.Curriculum([*scores, 1]).load_state_dict(whole.state_dict())


@pytest.mark.parametrize("scores", [[], [0.9], [1.5, 0.2], [math.nan, 0.2, 0.9]])
def test_curriculum_refuses_unusable_scores(scores):
    with pytest.raises(ValueError):
        cloe.Curriculum(scores)


@pytest.mark.parametrize("name", cloe.MIXES)
def test_a_mix_gives_targets_equal_to_each_images_share(name):
    # Image i is 1 in channel i alone, so a channel's mean is that image's share of the pixels.
    targets = torch.eye(5)
    images = targets[:, :, None, None].repeat(1, 1, 17, 23)
    before = images.clone()
    for _ in range(200):
        mixed, soft = cloe.MIXES[name](images, targets)
        torch.testing.assert_close(mixed.mean(dim=(2, 3)), soft)
    assert images.equal(before) and targets.equal(torch.eye(5))


def test_resizemix_pastes_the_whole_partner_into_about_a_third():
    images = torch.zeros(2, 1, 64, 64)
    images[1] = 1 + torch.rand(64, 64)
    shares = []
    for _ in range(1000):
        mixed, soft = cloe.resizemix(images, torch.eye(2))
        if soft[0, 1] > 0:
            rows, columns = mixed[0, 0].nonzero().T
            box = mixed[:1, :, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            torch.testing.assert_close(
                box, F.interpolate(images[1:], box.shape[2:], mode="bilinear")
            )
            shares.append(soft[0, 1].item())
    assert np.mean(shares) == pytest.approx(0.35, abs=0.02)


@pytest.mark.parametrize("name", cloe.MIXES)
@pytest.mark.parametrize("labels", [[0, 1], [[0], [1]], [[0.0], [1.0]], 1])
def test_a_mix_refuses_hard_labels(name, labels):
    with pytest.raises(ValueError, match="one_hot"):
        cloe.MIXES[name](torch.zeros(2, 3, 8, 8), torch.tensor(labels))


@pytest.mark.parametrize("loss", [cloe.cross_entropy, cloe.cdw_cross_entropy])
@pytest.mark.parametrize("labels", [torch.arange(4), torch.arange(4.0), torch.arange(4)[:, None]])
def test_a_loss_refuses_hard_labels(loss, labels):
    for logits in (torch.zeros(4, 4), torch.zeros(4, 1), torch.zeros(4)):
        with pytest.raises(ValueError, match="one_hot"):
            loss(logits, labels)


def test_cdw_cross_entropy_survives_fp16_autocast():
    logits, targets = torch.randn(11, 11).half(), torch.eye(11)
    with torch.autocast("cpu", torch.float16):
        loss = cloe.cdw_cross_entropy(logits, targets, power=5)  # 10 ** 5 overflows fp16
    assert loss.isfinite() and loss == cloe.cdw_cross_entropy(logits, targets, power=5)


def test_cross_entropy_equals_torchs():
    logits, targets = torch.randn(6, 4), torch.rand(6, 4).softmax(dim=1)
    torch.testing.assert_close(
        cloe.cross_entropy(logits, targets), F.cross_entropy(logits, targets)
    )


def test_cdw_cross_entropy_by_hand():
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    of_0, of_2 = -math.log(0.7) - 4 * math.log(0.8), -4 * math.log(0.5) - math.log(0.7)
    loss = cloe.cdw_cross_entropy(logits, torch.tensor([[0.75, 0, 0.25]]))
    assert loss.item() == pytest.approx(0.75 * of_0 + 0.25 * of_2)
    sure_and_wrong = torch.tensor([[0.0, 200.0]], requires_grad=True)
    loss = cloe.cdw_cross_entropy(sure_and_wrong, torch.tensor([[1.0, 0]]))
    loss.backward()
    assert loss.item() == 200 and sure_and_wrong.grad.tolist() == [[-1, 1]]


def test_balanced_draws_make_grades_equally_likely():
    labels = torch.tensor([0] * 5400 + [1] * 500 + [3] * 100)
    counts = labels[cloe.draw_balanced(labels)].bincount().tolist()
    assert counts == pytest.approx([2000, 2000, 0, 2000], abs=120)


# metrics.py


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_qwk_uses_the_full_table(kind):
    true, pred = kind([0, 1, 3, 3]), kind([0, 3, 1, 3])
    assert metrics.confusion_matrix(true, pred, 4)[3].tolist() == [0, 1, 0, 1]
    assert metrics.quadratic_weighted_kappa(true, pred, 4) == pytest.approx(11 / 27)
    assert math.isnan(metrics.quadratic_weighted_kappa(kind([2, 2]), kind([2, 2]), 4))


@pytest.mark.parametrize("pred", [[0, 4], [0, -1], [0, 1.5], [0]])
def test_metrics_refuse_labels_that_are_no_class(pred):
    with pytest.raises(ValueError):
        metrics.confusion_matrix([0, 1], pred, 4)


def test_the_median_minimises_the_expected_distance():
    probs = [[0.4, 0.05, 0.3, 0.25], [0.25, 0.25, 0.5, 0], [0, 0, 0.1, 0.9]]
    assert metrics.decide(probs, "median").tolist() == [2, 1, 3]
    assert metrics.decide(probs, "argmax").tolist() == [0, 2, 3]
    probs = np.random.default_rng(0).dirichlet([0.5] * 5, 200)
    expected_distance = probs @ abs(np.arange(5)[:, None] - np.arange(5))
    assert (metrics.decide(probs, "median") == expected_distance.argmin(axis=1)).all()


@pytest.mark.parametrize(
    "spoil",
    [torch.log, torch.logit, torch.sigmoid, lambda p: p * math.nan, lambda p: p[:, 0], torch.t],
)
def test_what_is_no_probability_is_refused(spoil):
    probs = spoil(torch.randn(8, 4).softmax(dim=1))
    with pytest.raises(ValueError, match="softmax"):
        metrics.summarize([0, 1, 2, 3] * 2, probs, range(4))
    with pytest.raises(ValueError, match="softmax"):
        metrics.decide(probs, "median")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_probabilities_pass(dtype):
    true = torch.randint(11, (500,))
    probs = (torch.rand(500, 11) + 2 * F.one_hot(true)).to(dtype).softmax(dim=1)
    assert metrics.summarize(true, probs, range(11), groups=[0] * 500)["accuracy"] == 1


def test_auroc_keeps_the_order_of_a_saturated_softmax():
    logits = torch.tensor([[0.0, 40], [0, 45], [0, 50], [0, 200]])
    for true, sign in (([0, 0, 1, 1], 1), ([1, 1, 0, 0], -1)):
        assert metrics.summarize(true, (sign * logits).softmax(dim=1), [0, 1])["auroc"] == {"1": 1}


def test_clinical_figures_by_hand():
    true, pred = [0, 1, 1, 2, 3], [0, 0, 3, 2, 2]
    got = metrics.summarize(true, np.eye(4)[pred], [0, 1, 2, 3], clean=[1, 1, 0, 1, 0])
    assert got["mae"] == pytest.approx(4 / 5)
    assert got["remission"] == pytest.approx(
        {"sensitivity": 2 / 3, "specificity": 1, "f1": 0.8, "kappa": (0.8 - 0.48) / 0.52}
    )
    assert (got["clean"]["n"], got["clean"]["accuracy"], got["noisy"]["accuracy"]) == (3, 2 / 3, 0)
    # On grades 1 to 3, only the first class is remission.
    got = metrics.summarize([0, 1, 2], np.eye(3)[[0, 0, 2]], [1, 2, 3])
    assert (got["remission"]["sensitivity"], got["remission"]["specificity"]) == (1, 0.5)
    assert "remission" not in metrics.summarize([0, 4], np.eye(5)[[0, 4]], range(5))


# models.py

MILLIONS = {
    "convnext_tiny": 28.59,
    "resnet50": 25.56,
    "seresnet50": 28.09,
    "densenet121": 7.98,
    "efficientnet_b4": 19.34,
    "mobilenet_v2": 3.50,
    "vit_b_16": 86.57,
    "resnet18": 11.69,
}


@pytest.mark.parametrize("backbone", MILLIONS)
def test_parameter_counts_are_the_papers(backbone, monkeypatch):
    monkeypatch.setattr(models, "calm_head", lambda model: model)
    with torch.device("meta"):  # shapes with no values, which is quick
        count = sum(param.numel() for param in models.build(backbone, 1000).parameters())
    assert round(count / 1e6, 2) == MILLIONS[backbone]


@pytest.mark.parametrize(
    "backbone, optimizer, expected",
    [
        ("convnext_tiny", None, ("adamw", 2.5e-4, "cosine", 32)),
        ("resnet50", "sgd", ("sgd", 2e-4, "cosine", 64)),
        ("resnet50", "lars", ("lars", 1.6, "cosine", 64)),
        ("timm:tf_efficientnet_b4.ns_jft_in1k", None, ("sgd", 2e-3, "step", 32)),
        ("timm:mobilenetv2_100", None, ("sgd", 2e-3, "step", 64)),
        ("timm:resnet101", None, ("sgd", 2e-4, "cosine", 64)),
        ("timm:resnet18.a1_in1k", None, ("adamw", 2.5e-4, "cosine", 32)),
        ("efficientnet_b0", None, ("sgd", 2e-3, "step", 32)),
        ("my_resnet", None, ("adamw", 2.5e-4, "cosine", 32)),
        ("timm:regnety_016", None, ("adamw", 2.5e-4, "cosine", 32)),
    ],
)
def test_recipes(backbone, optimizer, expected, monkeypatch):
    monkeypatch.setitem(models.OWN_BACKBONES, "my_resnet", None)
    assert models.recipe(backbone, optimizer) == models.Recipe(*expected)


@pytest.mark.parametrize(
    "backbone, reason",
    [
        ("squeezenet1_1", "linear layer"),
        ("googlenet", "auxiliary"),
        ("vit_b_32", "multiple of 32"),
        ("alexnet", "fails at --image-size 48"),
        ("raft_small", "unknown"),
    ],
)
def test_an_unusable_backbone_is_refused_with_the_reason(backbone, reason):
    with pytest.raises(ValueError, match=reason):
        models.build(backbone, 4, image_size=48)


def test_a_vits_weights_for_another_size_are_named_so():
    small, large = (torchvision.models.VisionTransformer(n, 4, 1, 1, 8, 8) for n in (8, 16))
    with pytest.raises(ValueError, match="another --image-size"):
        models.fill_body(small, large.state_dict(), "w.pth")


def test_schedules():
    steps = [models.learning_rate(1, "step", epoch, 100) for epoch in (39, 40, 80)]
    assert steps == pytest.approx([1, 0.1, 0.01])
    assert [models.learning_rate(2, "cosine", epoch, 6) for epoch in (0, 2)] == [2, 1.5]


def test_lars_by_hand():
    weight, zeros, bias = map(
        nn.Parameter, (torch.tensor([[3.0, 4]]), torch.zeros(1, 1), torch.ones(1))
    )
    weight.grad, zeros.grad, bias.grad = torch.tensor([[0.0, 2]]), torch.ones(1, 1), torch.ones(1)
    optimizer = models.LARS([weight, zeros, bias], lr=2)
    optimizer.step()  # trust 0.001 * 5 / 2, so the velocity is 0.005
    assert weight[0].tolist() == pytest.approx([3, 3.99])
    assert (zeros.item(), bias.item()) == pytest.approx((-2, 0.998))  # a zero norm has trust 1
    optimizer.step()
    velocity = 0.9 * 0.005 + 0.001 * math.hypot(3, 3.99)
    assert weight[0].tolist() == pytest.approx([3, 3.99 - 2 * velocity])
    assert bias.item() == pytest.approx(0.998 - 2 * (0.9 * 0.001 + 0.001 * 0.998))


def test_sgd_is_sound_after_the_loss_scaler_skips_its_first_step():
    model = nn.Linear(1000, 1, bias=False)
    optimizer = models.make_optimizer(model, "sgd", 0.1)
    scaler, before = torch.amp.GradScaler("cpu"), model.weight.detach().clone()
    for value in (math.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.full((1000,), value))).backward()
        torch.full((1, 1000), math.nan)  # leaves freed memory that shows if it is read
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.weight, before - 0.1 * (1 + 1e-4 * before))


# data.py


@pytest.mark.parametrize(
    "label, names",
    [
        (2, ["2", "2.0", "2,0", "02", "Mayo 2", "MES_2", "mayo2", "ulcerative-colitis-grade-2"]),
        (10, ["grade 10", "Mayo score - 10"]),
        (None, ["not Mayo 1", "BBPS score 2", "Mayo -1", "label_-1"]),
        (
            None,
            ["grade-1-2", "1.5", "1-2", "-1", "2+", "bbps-2-3", "patient 2", "2019", "mild", ""],
        ),
    ],
)
def test_names_of_grades(label, names):
    assert [data.parse_label(name) for name in names] == [label] * len(names)


def save(path, level=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), level).save(path)


@pytest.mark.filterwarnings("error")
def test_limucs_second_copy_of_each_frame_is_left_out():
    for grade in (0, 1):
        for folder in (
            "train_and_validation_sets",
            "test_set",
            "patient_based_classified_images/7",
        ):
            save(f"limuc/{folder}/Mayo {grade}/UC_patient_7_1.bmp")
    frames = data.list_frames("limuc")
    got = [(frame.split, frame.label, frame.patient) for frame in frames]
    assert got == [("test", 0, "7"), ("test", 1, "7"), ("train", 0, "7"), ("train", 1, "7")]


def test_16_bits_are_scaled_and_not_clipped():
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save("deep.png")
    assert data.open_image("deep.png").getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("seed", range(25))
def test_splits_of_loose_frames_have_the_stated_sizes(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 3, 4, 12, 57, 201]) for _ in range(4)]
    frames = [data.Frame(f"{k}/{i}", k) for k, n in enumerate(sizes) for i in range(n)]
    data.draw_splits(frames)
    got = Counter((frame.label, frame.split) for frame in frames)
    for grade, n in enumerate(sizes):
        test = max(n // 5, n >= 3)
        assert (got[grade, "test"], got[grade, "val"]) == (test, max((n - test) // 10, n >= 3))


@pytest.mark.parametrize("seed", range(15))
def test_splits_keep_patients_whole_and_named_splits_as_they_are(seed):
    def cohort():
        rng = random.Random(seed)
        return [
            data.Frame(f"{p}/{i}", min(3, p % 4 + rng.randint(0, 1)), None, str(p))
            for p in range(rng.randint(60, 120))
            for i in range(rng.randint(1, 15))
        ]

    frames, again = cohort(), cohort()
    data.draw_splits(frames)
    random.seed(seed)
    data.draw_splits(again)
    assert frames == again
    assert len({(f.patient, f.split) for f in frames}) == len({f.patient for f in frames})
    for grade in range(4):
        splits = [frame.split for frame in frames if frame.label == grade]
        assert splits.count("test") / len(splits) == pytest.approx(0.2, abs=0.03)
        assert splits.count("val") / len(splits) == pytest.approx(0.08, abs=0.03)
    for frame in again:
        frame.split = "test" if frame.patient in ("0", "1") else None
    data.draw_splits(again)
    assert {frame.patient for frame in again if frame.split == "test"} == {"0", "1"}


def test_a_lone_last_frame_joins_the_batch_before():
    sizes = [[len(batch) for batch in data.batches(torch.arange(n), 4)] for n in (2, 8, 9, 10)]
    assert sizes == [[2], [4, 4], [4, 5], [4, 4, 2]]
    assert [len(batch) for batch in data.batches(torch.arange(11), 4, least=4)] == [4, 7]


def test_batched_crops_equal_torchvisions():
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    boxes = torch.tensor([[8 + 24, 4 + 20, 48, 40], [8 + 24, 4 + 20, -48, 40]]) / 64
    got = data.crop(pixels, boxes, 32)
    images = pixels.permute(0, 3, 1, 2).float()
    want = transforms.functional.resized_crop(images, 4, 8, 40, 48, [32, 32], antialias=False)
    torch.testing.assert_close(got, torch.stack([want[0], want[1].flip(-1)]), atol=0.01, rtol=0)


@pytest.mark.parametrize("width", [300, 400, 1200, 150])
def test_random_boxes_are_distributed_as_torchvisions(width):
    image = torch.empty(3, 300, width)
    draw = transforms.RandomResizedCrop.get_params
    top, left, h, w = torch.tensor([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]).T
    want = torch.stack([(left + w / 2) / width, (top + h / 2) / 300, w / width, h / 300], dim=1)
    got = data.random_boxes(torch.full((20_000,), width / 300), 0.08)
    assert (got[:, 2] < 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    deciles = torch.tensor([0.1, 0.5, 0.9])
    assert (got.abs().quantile(deciles, dim=0) - want.quantile(deciles, dim=0)).abs().max() < 0.025


@pytest.mark.parametrize("shape", [(352, 288), (200, 400)])
def test_the_evaluation_view_equals_torchvisions(shape):
    image = Image.fromarray(torch.randint(256, (5, 5, 3), dtype=torch.uint8).numpy()).resize(shape)
    image.save("frame.png")
    stats = models.IMAGENET_MEAN, models.IMAGENET_STD
    store = data.Pixels(["frame.png"], data.Preprocess(112, *stats))
    got = store.inputs(torch.tensor([0]), torch.device("cpu"))
    view = [transforms.Resize(128), transforms.CenterCrop(112), transforms.ToTensor()]
    want = transforms.Compose([*view, transforms.Normalize(*stats)])(image)
    assert (got[0] - want).abs().mean() < 0.02


def test_augment_gets_training_crops_from_0_to_1_and_as_shipped_changes_no_bit(monkeypatch):
    pixels, aspects = torch.randint(256, (4, 37, 37, 3), dtype=torch.uint8), torch.ones(4)
    preprocess = data.Preprocess(32, [0.5] * 3, [0.25] * 3)
    monkeypatch.setattr(data, "random_boxes", lambda aspects, _: data.centre_boxes(aspects, 32))
    view = preprocess(pixels, aspects)
    monkeypatch.setattr(data, "augment", lambda images: images)
    assert preprocess(pixels, aspects, min_area=0.5).equal(view)
    monkeypatch.setattr(data, "augment", lambda images: images.neg_().add_(1))
    torch.testing.assert_close(preprocess(pixels, aspects, min_area=0.5), -view)
    assert preprocess(pixels, aspects).equal(view)


# train.py


@pytest.fixture
def watch(monkeypatch):
    """Run train.py on 24 flat frames, and record what reaches the model.

    Frame i has grey level 10 * i, grade i % 2 and score i / 25. Frames 0 to 15 are for training.
    """
    for i in range(24):
        save(f"set/{['train', 'val', 'test'][max(0, i // 4 - 3)]}/{i % 2}/{i:02}.png", 10 * i)

    def score(frames, *_):
        for frame in frames:
            frame.quality = int(Path(frame.path).stem) / 25

    monkeypatch.setattr(train, "score_quality", score)
    monkeypatch.setattr(data, "augment", lambda images: images)  # a copy may have its own
    layers = lambda k: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, k)]  # noqa: E731
    monkeypatch.setattr(models, "build", lambda name, k, size: nn.Sequential(*layers(k)))
    steps, real_step = [], train.step

    def spy(model, optimizer, scaler, criterion, images, targets, *rest):
        grey = 255 * (images[:, 0] * models.IMAGENET_STD[0] + models.IMAGENET_MEAN[0])
        steps.append(
            {
                "frames": grey.mean(dim=(1, 2)) / 10,
                "targets": targets,
                "weights": models.snapshot(model),
                "fresh": not optimizer.state,
                "lr": optimizer.param_groups[0]["lr"],
            }
        )
        return real_step(model, optimizer, scaler, criterion, images, targets, *rest)

    def run(flags):
        steps.clear()
        common = "--stage mes --data set --weights none --image-size 32 --tau 0.4 --mix none"
        common += " --device cpu --epochs 1 --out run --plain"
        shutil.rmtree("run", ignore_errors=True)
        train.main(f"{common} {flags}".split())
        return steps, [step["frames"].round().int().tolist() for step in steps]

    monkeypatch.setattr(train, "step", spy)
    return run


SCORE_QUALITY = train.score_quality
CLEAN, ALL, NOISY = list(range(10, 16)), list(range(16)), list(range(10))


@pytest.mark.parametrize(
    "protocol, phases",
    [("cl", [CLEAN, ALL, NOISY]), ("std-a", [ALL]), ("std-c", [CLEAN]), ("weighted", [ALL])],
)
def test_each_protocol_trains_on_its_frames(protocol, phases, watch):
    steps, frames = watch(f"--protocol {protocol}")
    assert [sorted(batch) for batch in frames] == phases != frames
    for step, batch in zip(steps, frames, strict=True):
        weights = torch.tensor([i / 25 if protocol == "weighted" else 1 for i in batch])
        expected = F.one_hot(torch.tensor(batch) % 2, 2).float() * weights[:, None]
        torch.testing.assert_close(step["targets"], expected)


def test_ordered_runs_from_the_cleanest_frame_in_every_epoch(watch):
    _, frames = watch("--protocol ordered --epochs 2 --batch-size 5")
    assert sum(frames, []) == ALL[::-1] * 2


@pytest.mark.parametrize("size, batches", [(32, [16]), (64, [14, 2])])
def test_batch_norm_is_never_left_with_two_values(size, batches, watch):
    _, frames = watch(f"--protocol std-a --batch-size 14 --image-size {size}")
    assert list(map(len, frames)) == batches


def test_shuffled_keeps_the_phases_sizes_and_grades_but_not_their_frames(watch):
    _, (clean, everything, noisy) = watch("--protocol shuffled")
    assert sorted(clean + noisy) == sorted(everything) == ALL
    assert sorted(i % 2 for i in clean) == [0, 0, 0, 1, 1, 1] and sorted(clean) != CLEAN


@pytest.mark.parametrize("mix", cloe.MIXES)
def test_under_a_mix_the_weight_and_the_phase_follow_the_pixels(mix, watch):
    # Both a frame's grey level and its score are proportional to its number.
    steps, _ = watch(f"--protocol weighted --mix {mix} --epochs 4")
    assert any(step["targets"].min(dim=1).values.max() > 0 for step in steps)
    for step in steps:
        torch.testing.assert_close(step["targets"].sum(dim=1), step["frames"] / 25)
    (clean, _, noisy), _ = watch(f"--protocol cl --mix {mix}")
    assert clean["frames"].min() > 9.99 and noisy["frames"].max() < 9.01


def test_balance_draws_with_replacement_from_the_phase(watch):
    _, frames = watch("--protocol std-c --balance --epochs 3")
    assert set(sum(frames, [])) <= set(CLEAN) and any(sorted(batch) != CLEAN for batch in frames)


@pytest.mark.parametrize("mix", cloe.MIXES)
def test_an_epoch_reads_nothing_back_from_the_device_before_its_end(mix, monkeypatch):
    # Meta tensors hold no values, so any read of one, which would stall a GPU, is an error.
    args = train.read_flags(
        f"--stage mes --mix {mix} --loss cdw-ce --batch-size 4 --device cpu".split()
    )
    args = replace(args, device=torch.device("meta"))
    monkeypatch.setattr(data, "augment", lambda images: images)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses meta
    reads, real = [], torch.Tensor.item
    item = lambda value: reads.append(value) or 8.0 if value.is_meta else real(value)  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "item", item)
    pixels = torch.zeros(4, 37, 37, 3, dtype=torch.uint8, device="meta")
    preprocess = data.Preprocess(32, [0.5] * 3, [0.5] * 3)
    store = argparse.Namespace(inputs=lambda _, __, area: preprocess(pixels, torch.ones(4), area))
    model = nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten()).to("meta")
    parts = model, models.LARS(model.parameters(), 1), torch.amp.GradScaler(enabled=False), store
    assert train.train_epoch(*parts, torch.arange(8), torch.rand(8, 2), args) == 1
    assert len(reads) == 1


@pytest.mark.parametrize("select, epoch", [("best", 3), ("last-phase", 6)])
def test_phases_start_from_the_best_weights_and_select_keeps_its_epoch(
    select, epoch, watch, monkeypatch
):
    right = iter([3, 2, 4, 1, 1, 2, 0])  # of four frames: two epochs a phase, and the test
    weights = []

    def scripted(model, *_):
        weights.append(models.snapshot(model)["2.weight"])
        correct = torch.arange(4) < next(right)
        return F.one_hot((torch.tensor([0, 0, 1, 1]) + ~correct) % 2, 2).float()

    monkeypatch.setattr(train, "evaluate", scripted)
    monkeypatch.setattr(metrics, "validation_score", lambda true, pred, _: (true == pred).mean())
    steps, _ = watch(f"--epochs 2 --select {select} --lr 0.1")
    assert [step["fresh"] for step in steps] == [True, False] * 3
    assert steps[2]["weights"]["2.weight"].equal(weights[0])
    assert steps[4]["weights"]["2.weight"].equal(weights[2])
    assert [step["lr"] for step in steps] == pytest.approx([0.1, 0.05] * 3)
    saved = torch.load("run/model.pt")
    assert saved["epoch"] == epoch and saved["state_dict"]["2.weight"].equal(weights[epoch - 1])


@pytest.fixture
def history(watch, monkeypatch):
    """Train with these validation results. Gives the epochs done, and the one kept.

    A result is how many of 80 frames of class 0, and of 20 frames of class 1, are right.
    """
    labels, real = torch.tensor([0] * 80 + [1] * 20), train.validate

    def run(results, flags="--protocol std-a"):
        remaining = iter(results)

        def scripted(_, __, *rest):
            zeros, ones = next(remaining)
            answers = [0] * zeros + [1] * (80 - zeros + ones) + [0] * (20 - ones)
            return real(labels, torch.eye(2)[answers], *rest)

        monkeypatch.setattr(train, "validate", scripted)
        steps, _ = watch(f"--epochs 9 --patience 2 {flags}")
        return len(steps), torch.load("run/model.pt")["epoch"]

    return run


def test_accuracy_is_the_score_from_two_standard_errors_above_the_commonest_grade():
    true = [0] * 80 + [1] * 20  # the standard error is sqrt(0.8 * 0.2 / 100), so the line is 0.88
    assert metrics.validation_score(true, [0] * 91 + [1] * 9, 2) == 0.89
    below = [0] * 93 + [1] * 7  # it agrees on 0.87, and by chance on 0.8 * 0.93 + 0.2 * 0.07
    assert metrics.validation_score(true, below, 2) == pytest.approx(0.112 / 0.242 - 2)
    undefined = metrics.validation_score([0, 0], [0, 0], 2)  # here the line is 1, and is reached
    assert undefined == 1 and metrics.qwk_score(math.nan) < metrics.qwk_score(-1) < 0


def test_qwk_ranks_the_epochs_until_accuracy_is_informative(history, capsys):
    early = [(80, 0), (74, 4), (62, 14)]  # the accuracy falls, and the QWK rises
    assert history([*early, (80, 1), (80, 2)]) == (5, 3)
    said = capsys.readouterr().out
    assert (
        said.count("QWK ranks") == 1 and "epoch 3 (phase all), chosen by validation kappa" in said
    )
    assert history([*early, (80, 9), (67, 20), (69, 20)]) == (6, 4)
    assert "chosen by validation accuracy" in capsys.readouterr().out


def test_an_informative_history_gives_the_papers_phases_and_weights(history, capsys):
    clean, everything, noisy = [90, 92, 92, 90], [95, 89, 95], [89, 91, 90, 89]
    results = [(right - 18, 18) for right in clean + everything + noisy]
    assert history(results, "--select last-phase") == (11, 9)
    assert "QWK ranks" not in capsys.readouterr().out


@pytest.mark.parametrize("monitor, expected", [("accuracy", (3, 1)), ("qwk", (4, 2))])
def test_the_monitored_metric_ends_phases_and_selects(monitor, expected, history):
    results = [(80, 10), (69, 20), (80, 9), (80, 9)]
    assert history(results, f"--protocol std-a --monitor {monitor}") == expected


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--data nowhere", "nowhere is not a folder"),
        ("--data run", "named Mayo 0"),
        ("--data broken", "cannot read .*bad.png"),
        ("--protocol cl", "model.pt. Run --stage quality"),
        ("--out run", "run.model.pt exists"),
        ("--weights run/model.pt", "not a plain state dict"),
        ("--data table.csv", "table.csv is not a folder"),
        ("--quality table.csv", "needs a row with a quality"),
        ("--quality quote.csv", "quote.csv cannot be read .* Close every quote"),
        ("--resume", "--resume .* whole project"),
        ("--backbone seresnet50 --weights imagenet", "whole project"),
        ("--quality trimmed.pt", "--trim, so it needs the whole project"),
    ],
)
def test_a_mistake_gets_one_line(flags, words, watch, monkeypatch):
    watch("--protocol std-a")
    monkeypatch.setattr(train, "score_quality", SCORE_QUALITY)
    monkeypatch.setattr(models, "build", lambda *_: nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 2)))
    shutil.copytree("set", "broken")
    Path("broken/train/0/bad.png").write_text("no picture")
    Path("table.csv").touch()
    Path("quote.csv").write_text('path,quality\n"a.png,1\n' + "b.png,1\n" * 20_000)
    judge = torch.load("run/model.pt") | {"stage": "quality"}
    torch.save(judge | {"trim": True}, "trimmed.pt")
    common = "--plain --stage mes --data set --weights none --image-size 32 --protocol std-a"
    given = f"{common} {flags}".replace("--resume", "--resume 1").split()[1:]
    latest = dict(zip(given[::2], given[1::2], strict=True))
    with pytest.raises(SystemExit, match=f"^error: .*{words}.*$"):
        train.main(["--plain", *sum(latest.items(), ())])


def test_grade_applies_a_saved_model_with_its_temperature(watch):
    watch("--protocol std-a")
    saved = torch.load("run/model.pt")
    saved["state_dict"] = {"2.weight": torch.eye(2, 3), "2.bias": torch.tensor([0, 1.0])}
    torch.save(saved | {"mean": [0] * 3, "std": [1, 0.5, 1], "temperature": 2}, "known.pt")
    grey = torch.tensor([0, 230]) / 255  # so the two logits are grey and 2 * grey + 1
    probs = train.grade("known.pt", ["set/train/0/00.png", Path("set/test/1/23.png")], "cpu")
    torch.testing.assert_close(probs[:, 1], ((grey + 1) / 2).sigmoid())
    assert train.grade("known.pt", [], "cpu").shape == (0, 2)


def test_a_model_that_another_run_saved_meanwhile_is_kept(watch, monkeypatch):
    def another_run(*_):
        Path("run").mkdir()
        Path("run/model.pt").write_text("theirs")

    monkeypatch.setattr(train, "print_epoch", another_run)
    with pytest.raises(SystemExit, match="model.pt exists. Choose another --out"):
        watch("--protocol std-a")
    assert Path("run/model.pt").read_text() == "theirs"


def test_top_2_accuracy_is_printed(capsys):
    probs = torch.tensor([[0.5, 0.3, 0.2]]).repeat(4, 1)
    train.print_test(torch.tensor([0, 1, 1, 2]), probs, [0, 1, 2], "argmax")
    assert "top2         0.750" in capsys.readouterr().out
