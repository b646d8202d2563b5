"""Cross-validation: its report, its mean as a model, and comparisons between runs."""

import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import StratifiedGroupKFold
from support import (
    FOLDS,
    ORDINARY,
    SMALL,
    assert_refused,
    cli,
    contents,
    interrupted,
    read_json,
    read_log,
    refusal,
    rows,
    unpack,
)

import ablate
import data
import models
from grader import Grader
from harness.pages import report
from harness.reading import checks, splits
from harness.runs import run_tables, source

CV = f"--stage mes --data t.csv {SMALL} --protocol std-a --mix none --lr 0.03 --folds 3"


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
    ours = np.array(splits.draw_folds(frames, 5))
    assert len(set(zip(patients, ours, strict=True))) == 60

    def unevenness(tests):
        shares = [np.bincount(labels[test], minlength=4) / np.bincount(labels) for test in tests]
        return np.var(shares, axis=0).sum()

    theirs = [test for _, test in StratifiedGroupKFold(5).split(labels, labels, patients)]
    assert unevenness([ours == fold for fold in range(5)]) <= 1.05 * unevenness(theirs)
    few = [data.Frame("", i % 2, patient=str(i % 5)) for i in range(7 + seed)]
    assert set(splits.draw_folds(few, 5)) == set(range(5))


@pytest.fixture
def study(tiny):
    """20 patients, two of them in a named test split. The first frame's label is wrong."""
    table = rows("set.csv")
    table[0]["label"] = "2"
    splits = ["train"] * 15 + ["val"] * 3 + ["test"] * 2
    lines = [f"{r['path']},{r['label']},p{i % 20},{splits[i % 20]}" for i, r in enumerate(table)]
    Path("t.csv").write_text("\n".join(["path,label,patient,split", *lines]))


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
    assert any("too few to choose an epoch" in warning for warning in results["warnings"])
    cli(f"--stage eval --checkpoint {top} --data t.csv --out scored")
    assert results["held_out"]["n"] == 6
    assert results["held_out"] == read_json("scored/metrics.json")["test"]

    suspects = rows(top / "suspects.csv")
    first, doubts = suspects[0], [float(row["doubt"]) for row in suspects]
    assert first["path"].endswith("patient_000.png") and doubts == sorted(doubts, reverse=True)
    assert doubts[0] == pytest.approx(2 * float(first["p_0"]) + float(first["p_1"]))
    html = report.write_report(top).read_text(encoding="utf-8")
    assert "suspects.csv ranks all" in html and "mean ± SD" in html and "Left out" not in html


def test_folds_side_by_side_pool_to_the_same(study):
    cli(f"{CV} --out whole")
    for fold in (2, 0, 1):
        assert not Path("apart/metrics.json").exists()
        cli(f"{CV} --out apart --fold {fold}")
    assert rows("whole/suspects.csv") == rows("apart/suspects.csv")
    cli(f"{CV} --out seeded --seed 1 --fold 1")
    assert rows("seeded/fold-1/frames.csv") == rows("whole/fold-1/frames.csv")


def test_unlike_folds_are_never_pooled_and_a_refusal_loses_nothing(study, capsys):
    cli(f"{CV} --out cv")
    before = contents("cv")
    assert "lr was 0.03" in refusal(f"{CV} --out cv --fold 1 --overwrite --lr 0.1", capsys)
    assert "gone.pth" in refusal(f"{CV} --out cv --overwrite --weights gone.pth", capsys)
    Path("t.csv").write_text("\n".join(Path("t.csv").read_text().splitlines()[:-5]))
    assert "patient_215.png" in refusal(f"{CV} --out cv --fold 1 --overwrite", capsys)
    alone = CV.removesuffix("--folds 3")
    assert "made with --folds 3" in refusal(f"{alone} --out cv/fold-0 --overwrite", capsys)
    assert contents("cv") == before
    cli(f"{CV} --out cv --overwrite --folds 2 --columns patient= --split-by image")
    assert len(json.loads(Path("cv/metrics.json").read_text())["folds"]) == 2
    assert not Path("cv/fold-2/model.pt").exists()
    for flags, message in (
        ("--fold 3", "count them from 0"),
        ("--folds 1", "2 to 1000"),
        ("--folds 19", "has 18"),
    ):
        assert message in refusal(f"{CV} {flags}", capsys)


def probabilities(checkpoint, images):
    graded = Grader(checkpoint)(images)
    return np.array([[row[key] for key in row if key.startswith("p_")] for row in graded])


@pytest.mark.parametrize("kind", ["released", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_cross_validation_is_the_mean_of_its_folds(kind, study):
    if kind == "released":
        unpack(2)
    else:
        torch.save(models.build("any", 3).state_dict(), "start.pth")
        cli(f"{CV} --freeze --weights start.pth --out cv")
    paths = [row["path"] for row in rows("cv/predictions.csv")]
    images = np.stack([Image.open(path) for path in paths])
    mean = np.mean([probabilities(fold, images) for fold in Path("cv").glob("*/model.pt")], axis=0)
    assert probabilities("cv", images) == pytest.approx(mean, abs=1e-5)
    assert {"low", "high"} <= Grader("cv")(paths[0]).keys()

    cli("--stage eval --checkpoint cv --data cv/predictions.csv --allow-overlap --out seen")
    assert "trained or validated on" in str(read_json("seen/metrics.json")["warnings"])
    if kind == "frozen":  # one export is enough, and this one also joins the folds' heads
        cli("--stage export --checkpoint cv --out exported")
        session = onnxruntime.InferenceSession("exported/model.onnx")
        assert session.run(None, {"frames": images})[0] == pytest.approx(mean, abs=0.03)


def test_a_cross_validated_quality_model_scores_frames(study):
    table = [f"{r['path']},{'clean' if r['label'] == '2' else 'noisy'}" for r in rows("set.csv")]
    Path("views.csv").write_text("\n".join(["path,label", *table]))
    cli(f"--stage quality --data views.csv {SMALL} --folds 2 --out judges")
    cli(f"--stage mes --data t.csv {SMALL} --protocol weighted --quality judges --out run")
    frames = rows("run/frames.csv")
    paths = [row["path"] for row in frames]
    each = [probabilities(f"judges/fold-{fold}/model.pt", paths)[:, 1] for fold in range(2)]
    assert [float(row["quality"]) for row in frames] == pytest.approx(np.mean(each, 0), abs=1e-5)


def test_an_unfinished_or_mixed_cross_validation_is_no_model(study, capsys):
    for seed in (0, 1):
        cli(f"{CV} --epochs 1 --seed {seed} --out seed{seed}")
    unpack(2)
    predict = "--stage predict --data set --checkpoint cv"
    assert "cannot be fine-tuned" in refusal("--stage mes --data set.csv --checkpoint cv", capsys)
    shutil.copy("seed1/fold-2/model.pt", "seed0/fold-2")
    assert "fold-2/model.pt is missing, or is not" in refusal(
        f"{predict} --checkpoint seed0", capsys
    )
    os.remove("cv/fold-1/metrics.json")
    assert "fold-1 is not finished" in refusal(predict, capsys)


def test_any_runs_on_the_same_frames_can_be_compared(study, capsys):
    def qwk(file):
        columns = ([row[key] for row in rows(file)] for key in ("label", "prediction"))
        return sk.cohen_kappa_score(*columns, weights="quadratic")

    grid = "--protocols std-a --mixes none --seeds 0 --folds 3 --lr 0.03 --out study"
    ablate.main(f"{grid} --data t.csv {SMALL}".split())
    (cv,) = Path("study").glob("*seed0")
    pooled = qwk(cv / "predictions.csv")
    assert float(rows("study/table-test.csv")[0]["qwk"]) == pytest.approx(pooled)

    cli(f"{CV.removesuffix('--folds 3')} --epochs 6 --crop-scale 0.9 --lr 0.1 --out one")
    cli("--stage eval --checkpoint one/model.pt --data t.csv --out same")
    ablate.main(f"--compare one {cv} same --out compared".split())
    first, mean, same = rows("compared/compare.csv")
    assert (first["n"], first["qwk_diff"], mean["frames"]) == ("6", "", "held_out")
    gain = qwk(cv / "held-out.csv") - qwk("one/predictions.csv")
    assert float(mean["qwk_diff"]) == pytest.approx(gain)
    diff, low, high = (float(same[f"accuracy_{end}"]) for end in ("diff", "low", "high"))
    assert diff == 0 and low == pytest.approx(-high) and high > 0.5  # two patients show little
    cli("--stage eval --checkpoint one/model.pt --data set.csv --allow-overlap --out other")
    said = refusal("--compare one other", capsys, lambda words: ablate.main(words[2:]))
    assert "other tested 60 frames (test) and one tested 6" in said and "patient_000.png" in said


def test_hospitals_as_folds(tiny, capsys):
    names = ["Oslo", "İzmir", "St. Mary's"]
    table = [
        row | {"patient": i // 2, "hospital": names[i // 2 % 3]}
        for i, row in enumerate(rows("set.csv"))
    ]
    Path("t.csv").write_text(run_tables.format_table(table), encoding="utf-8")
    line = (
        f"{ORDINARY} --data t.csv --folds t.csv --columns fold=hospital --classes 0,1,2,3 --out cv"
    )
    cli(line)
    assert "remission: sensitivity" in capsys.readouterr().out
    pooled = rows("cv/predictions.csv")
    assert [row["fold"] for row in pooled] == [row["hospital"] for row in table]
    for fold in read_json("cv/metrics.json")["folds"]:
        pair = (
            [r[key] for r in pooled if r["fold"] == fold["fold"]] for key in ("label", "prediction")
        )
        assert fold["qwk"] == pytest.approx(cohen_kappa_score(*pair, weights="quadratic"))
    assert "<td>İzmir</td>" in report.write_report(Path("cv")).read_text(encoding="utf-8")
    table[0]["hospital"] = names[1]
    Path("t.csv").write_text(run_tables.format_table(table), encoding="utf-8")
    assert_refused(f"{line} --overwrite", capsys, "1 patient(s)", "--allow-overlap")


def test_a_warning_of_one_fold_is_given_once_with_its_fold(study, monkeypatch):
    numbers = itertools.count()

    def warn(*_):
        checks.warn(f"only in {next(numbers)}", stacklevel=2)  # so that it counts as the tools' own

    monkeypatch.setattr(checks, "check_severity", warn)
    cli(f"{CV} --epochs 1 --out cv")
    said = [note for note in read_json("cv/metrics.json")["warnings"] if "only in" in note]
    assert said == [f"fold {fold}: only in {fold}" for fold in range(3)]


def test_new_code_is_refused_before_an_interrupted_fold_trains(finished, monkeypatch, capsys):
    line = f"{FOLDS} --epochs 2 --out half"
    interrupted(line, monkeypatch, capsys)
    monkeypatch.setattr(source, "__version__", "9")
    monkeypatch.setattr(source, "current", source.current.__wrapped__)
    assert_refused(f"{line} --resume", capsys, "--allow-new-code")
    assert len(read_log("half/fold-0")) == 1


def test_a_finished_cross_validation_whose_files_have_moved_asks_for_them(finished, capsys):
    os.rename("set", "moved")
    assert "--overwrite" not in assert_refused(f"{FOLDS} --out cv --resume", capsys, "--images")
