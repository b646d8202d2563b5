"""Cross-validation, and its report."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.model_selection import StratifiedGroupKFold
from support import SMALL, cli, contents, interrupted, read_json, refusal, rows

import data
import report

CV = f"--stage mes --data t.csv {SMALL} --protocol std-a --mix none --lr 0.03 --folds 3"


@pytest.fixture
def study(tiny):
    """20 patients, two of them in a named test split. The first frame's label is wrong."""
    table = rows("set.csv")
    table[0]["label"] = "2"
    splits = ["train"] * 15 + ["val"] * 3 + ["test"] * 2
    lines = [f"{r['path']},{r['label']},p{i % 20},{splits[i % 20]}" for i, r in enumerate(table)]
    Path("t.csv").write_text("\n".join(["path,label,patient,split", *lines]))


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_patients_whole_and_are_as_even_as_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(60), rng.geometric(0.1, 60))
    labels = (
        rng.choice(4, 60, p=[0.5, 0.3, 0.1, 0.1])[patients] + (rng.random(len(patients)) < 0.2)
    ) % 4
    frames = [
        data.Frame("", int(g), patient=f"p{p}") for g, p in zip(labels, patients, strict=True)
    ]
    ours = np.array(data.draw_folds(frames, 5))
    assert len(set(zip(patients, ours, strict=True))) == 60

    def unevenness(tests):
        shares = [np.bincount(labels[test], minlength=4) / np.bincount(labels) for test in tests]
        return np.var(shares, axis=0).sum()

    theirs = [test for _, test in StratifiedGroupKFold(5).split(labels, labels, patients)]
    assert unevenness([ours == fold for fold in range(5)]) <= 1.05 * unevenness(theirs)
    few = [data.Frame("", i % 2, patient=str(i % 5)) for i in range(7 + seed)]
    assert set(data.draw_folds(few, 5)) == set(range(5))


def test_two_commands_give_a_pooled_report(study):
    cli(f"{CV} --epochs 6 --crop-scale 0.9 --lr 0.1")
    top = Path("runs/cv-mes-convnext_tiny")
    pooled, results = rows(top / "predictions.csv"), read_json(top / "metrics.json")
    named = {os.path.abspath(row["path"]) for row in rows("t.csv") if row["split"] != "test"}
    assert Counter(row["path"] for row in pooled) == dict.fromkeys(named, 1)
    for fold in range(3):
        frames = rows(top / f"fold-{fold}/frames.csv")
        assert len({(row["patient"], row["split"]) for row in frames}) == 18
        tested = [row["path"] for row in frames if row["split"] == "test"]
        assert tested == [row["path"] for row in pooled if row["fold"] == str(fold)]
    truth, predicted = ([int(row[key]) for row in pooled] for key in ("label", "prediction"))
    assert results["test"]["qwk"] == pytest.approx(
        sk.cohen_kappa_score(truth, predicted, weights="quadratic")
    )
    each = [read_json(top / f"fold-{fold}/metrics.json")["test"]["brier"] for fold in range(3)]
    assert results["spread"]["brier"]["sd"] == pytest.approx(np.std(each, ddof=1))
    for words in ("too few to choose an epoch", "6 frames of the named test split are in no fold"):
        assert any(words in warning for warning in results["warnings"])

    suspects = rows(top / "suspects.csv")
    first, doubts = suspects[0], [float(row["doubt"]) for row in suspects]
    assert first["path"].endswith("0-00.png") and doubts == sorted(doubts, reverse=True)
    assert doubts[0] == pytest.approx(2 * float(first["p_0"]) + float(first["p_1"]))
    html = report.write_report(top).read_text(encoding="utf-8")
    assert 'alt="Doubtful labels"' in html and "mean ± SD" in html and "Left out" not in html


def test_folds_side_by_side_or_resumed_pool_to_the_same(study, monkeypatch, capsys):
    cli(f"{CV} --out whole")
    for fold in (2, 0, 1):
        assert not Path("apart/metrics.json").exists()
        cli(f"{CV} --out apart --fold {fold}")
    interrupted(f"{CV} --out broken", monkeypatch, capsys, epoch=4)
    assert "--resume" in refusal(f"{CV} --out broken", capsys)
    assert "--folds 3" in refusal(f"{CV.removesuffix('--folds 3')} --out broken --resume", capsys)
    cli(f"{CV} --out broken --resume")
    assert rows("whole/suspects.csv") == rows("apart/suspects.csv") == rows("broken/suspects.csv")
    cli(f"{CV} --out seeded --seed 1 --fold 1")
    assert rows("seeded/fold-1/frames.csv") == rows("whole/fold-1/frames.csv")


def test_unlike_folds_are_never_pooled_and_a_refusal_loses_nothing(study, capsys):
    cli(f"{CV} --out cv")
    before = contents("cv")
    assert "lr was 0.03" in refusal(f"{CV} --out cv --fold 1 --overwrite --lr 0.1", capsys)
    assert "gone.pth" in refusal(f"{CV} --out cv --overwrite --weights gone.pth", capsys)
    Path("t.csv").write_text("\n".join(Path("t.csv").read_text().splitlines()[:-5]))
    assert "2-15.png" in refusal(f"{CV} --out cv --fold 1 --overwrite", capsys)
    alone = CV.removesuffix("--folds 3")
    assert "made with --folds 3" in refusal(f"{alone} --out cv/fold-0 --overwrite", capsys)
    assert contents("cv") == before
    cli(f"{CV} --out cv --overwrite --folds 2 --columns patient=")
    assert "no patients are known" in str(read_json("cv/metrics.json")["warnings"])
    assert len(json.loads(Path("cv/metrics.json").read_text())["folds"]) == 2
    assert not Path("cv/fold-2/model.pt").exists()
    for flags, message in (
        ("--fold 3", "one less"),
        ("--folds 1", "at least 2"),
        ("--folds 19", "has 18"),
    ):
        assert message in refusal(f"{CV} {flags}", capsys)
