"""The training stages, from the command line."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support import (
    CURRICULUM,
    ORDINARY,
    SMALL,
    cli,
    graded,
    picture,
    read_json,
    read_log,
    refusal,
    rows,
    same_weights,
)

import train
from grader import Grader
from harness.runs.run_tables import probabilities


def test_quality_then_curriculum_then_eval_and_predict(tiny, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    graded("uc", names=["Mayo 1", "Mayo 2", "Mayo 3"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1")
    cli(f"--stage mes --data uc {SMALL} --epochs 4 --lr 0.03")
    assert "Quality scores: runs/quality/model.pt" in capsys.readouterr().out
    run = "runs/mes-convnext_tiny"
    assert [line["phase"] for line in read_log(run)] == ["clean"] * 4 + ["all"] * 4 + ["noisy"] * 4
    # The quality model learnt that dark frames are noisy, and grade 1 is the dark one.
    frames = rows(f"{run}/frames.csv")
    assert all((float(row["quality"]) < 0.5) == (row["label"] == "1") for row in frames)
    results = read_json(f"{run}/metrics.json")
    assert results["classes"] == [1, 2, 3] and not results["demo"]
    assert "the noisy phase has no frames of class 2, 3" in results["warnings"]
    assert not Path(run, "last.pt").exists()

    cli(f"--stage eval --checkpoint {run}/model.pt --data {run}/frames.csv --out e --device cpu")
    assert read_json("e/metrics.json")["test"] == results["test"]
    assert rows("e/predictions.csv") == rows(f"{run}/predictions.csv")

    one = rows(f"{run}/predictions.csv")[-1]
    cli(f"--stage predict --checkpoint {run}/model.pt --data {shutil.copy(one['path'], 'x.png')}")
    (got,) = rows("runs/predict/predictions.csv")
    assert list(got) == [
        "path",
        "prediction",
        "p_1",
        "p_2",
        "p_3",
        "expected_grade",
        "low",
        "high",
        "review",
    ]
    p = {grade: float(got[f"p_{grade}"]) for grade in (1, 2, 3)}
    assert p[3] == pytest.approx(float(one["p_3"]), abs=1e-5)
    assert int(got["prediction"]) == max(p, key=p.get)
    assert float(got["expected_grade"]) == pytest.approx(sum(k * v for k, v in p.items()))


@pytest.mark.parametrize("select, epoch", [("best", 3), ("last-phase", 6)])
def test_the_last_phases_best_is_kept_beside_a_better_one(select, epoch, tiny, monkeypatch):
    results = ((0, right / 4, right / 4) for right in (3, 2, 4, 1, 1, 2))
    monkeypatch.setattr(train, "validate", lambda *_: next(results))
    cli(f"{CURRICULUM} --select {select} --out run")
    kept = {path.name: torch.load(path)["epoch"] for path in Path("run").glob("*.pt")}
    assert kept == {"model.pt": epoch} | ({"model-last-phase.pt": 6} if select == "best" else {})
    assert read_json("run/metrics.json")["selected"]["epoch"] == epoch


def test_frames_csv_repeats_a_run_and_another_seed_shares_its_split(finished):
    os.rename("curriculum", "a")
    cli(f"{CURRICULUM} --out b --data a/frames.csv")
    cli(f"{CURRICULUM} --out c --data set --quality a/frames.csv --seed 1")
    assert rows("a/frames.csv") == rows("b/frames.csv") == rows("c/frames.csv")
    assert read_log("a") == read_log("b") != read_log("c")
    assert same_weights("a/model.pt", "b/model.pt")


def test_eval_scores_fewer_grades_on_the_models_and_refuses_more(finished, capsys):
    shutil.rmtree("set/0")
    cli("--stage eval --checkpoint run/model.pt --data set --allow-overlap --out e")
    results = read_json("e/metrics.json")
    assert [sum(row) for row in results["test"]["confusion"]] == [0, 20, 20]
    picture("set/3/new.png")
    assert "has grade 3" in refusal("--stage eval --checkpoint run/model.pt --data set", capsys)


def test_the_demo_trains_its_quality_model_and_never_lends_it_to_real_data(tiny, capsys):
    cli("--stage mes --epochs 1 --tau 0")
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[0] and "synthetic" in lines[-1]
    for run in ("quality", "mes-convnext_tiny"):
        assert read_json(f"runs/demo/{run}/metrics.json")["demo"] is True
    assert "needs quality scores" in refusal(f"{CURRICULUM} --data set", capsys)


@pytest.mark.parametrize(
    "sizes, flags, phases, warning",
    [
        ((12, 11), "--batch-size 2", 3, ""),  # 17 frames to train on: a last batch of one
        ((12, 11), "--batch-size 5 --mix cutmix", 3, ""),
        ((12, 11), "--batch-size 500", 3, ""),
        ((12, 11), "--precision bf16 --loss cdw-ce --optimizer lars", 3, ""),
        ((12, 11), "--precision fp16", 3, ""),
        ((12, 11), "--tau 0", 2, "the noisy phase is skipped"),
        ((12, 11), "--tau 1", 2, "the clean phase is skipped"),
        ((20, 2), "", 3, "the val split has no frames of class 1"),
    ],
)
def test_small_and_lopsided_data_trains(sizes, flags, phases, warning, tiny):
    graded("set", sizes)
    cli(f"{CURRICULUM} --out run {flags}")
    assert len(read_log("run")) == 2 * phases
    if warning:
        assert warning in " ".join(read_json("run/metrics.json")["warnings"])


def test_an_undefined_figure_is_null(tiny):
    graded("set", (30, 2))
    cli(f"{ORDINARY} --out run --epochs 4")
    test = read_json("run/metrics.json")["test"]
    assert test["accuracy"] == 1 and test["qwk"] is None


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_checkpoint(tiny, monkeypatch, capsys):
    cli(f"{ORDINARY} --out good --epochs 1")
    real = train.models.learning_rate
    monkeypatch.setattr(train.models, "learning_rate", lambda *a: 1e30 if a[2] else real(*a))
    assert "lower --lr" in refusal(f"{ORDINARY} --out run", capsys)
    assert same_weights("run/model.pt", "good/model.pt")
    assert len(torch.load("run/last.pt")["log"]) == 1


def test_a_run_is_calibrated_on_its_validation_split(tiny):
    graded("large", (100, 100, 100))
    cli(f"{ORDINARY} --data large --batch-size 32 --out run")
    saved = torch.load("run/model.pt")
    torch.save(saved | {"temperature": 1.0}, "raw.pt")
    val = [row for row in rows("run/frames.csv") if row["split"] == "val"]
    paths, truth = [row["path"] for row in val], [int(row["label"]) for row in val]
    raw, got = (Grader(path, device="cpu")(paths) for path in ("raw.pt", "run/model.pt"))
    want = torch.tensor(probabilities(raw, range(3))).log().div(saved["temperature"]).softmax(1)
    assert saved["temperature"] != 1 and probabilities(got, range(3)) == pytest.approx(
        want, abs=1e-5
    )
    held = [row["low"] <= label <= row["high"] for row, label in zip(got, truth, strict=True)]
    assert (
        sum(held) >= 23 and len(held) == 24
    )  # the threshold is the 23rd score, as 25 x 0.9 = 22.5
    assert read_json("run/metrics.json")["val"]["coverage"] == pytest.approx(sum(held) / 24)
    cli("--stage predict --checkpoint run/model.pt --data set --coverage 0.99 --out wide")
    ends = {(row["low"], row["high"], row["review"]) for row in rows("wide/predictions.csv")}
    assert ends == {("0", "2", "uncertain")}


def test_fine_tuning_continues_from_the_whole_model(tiny, capsys):
    cli(f"{ORDINARY} --backbone resnet50 --image-size 40 --out first")
    tune = "--stage mes --data set --protocol std-a --device cpu --checkpoint first/model.pt"
    cli(f"{tune} --epochs 1 --lr 1e-9 --out second")
    first, second = (torch.load(f"{run}/model.pt") for run in ("first", "second"))
    torch.testing.assert_close(second["state_dict"]["6.weight"], first["state_dict"]["6.weight"])
    assert (second["backbone"], second["image_size"]) == ("resnet50", 40)
    assert read_json("second/config.json")["optimizer"] == "sgd"  # that backbone's recipe

    assert "fixes --image-size at 40" in refusal(f"{tune} --image-size 32", capsys)
    picture("set/3/new.png")
    assert "--checkpoint has only 0, 1, 2" in refusal(tune, capsys)
    cli(f"{ORDINARY} --weights first/model.pt --out third")
    assert "starts a new head" in read_json("third/metrics.json")["warnings"][0]
