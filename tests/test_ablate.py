"""ablate.py: studies and comparisons."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import (
    FROM_REPORTS,
    ORDINARY,
    SMALL,
    assert_refused,
    checkpoint,
    cli,
    notes,
    read_json,
    read_log,
    refusal,
    rows,
)

import ablate
import metrics
import train
from harness.runs import records
from harness.stages import comparing

GRID = f"--data set.csv {SMALL} --lr 0.001"
STUDY = f"--data set.csv {SMALL} --epochs 1 --lr 0.03"


def test_a_repeated_row_is_named_in_a_comparison(finished, capsys):
    table = Path(shutil.copytree("run", "b"), "predictions.csv")
    table.write_text(table.read_text() + table.read_text().splitlines()[1])
    said = refusal("--compare run b", capsys, lambda words: ablate.main(words[2:]))
    assert "repeats the row of" in said


def test_an_ablation_tabulates_its_runs_skips_finished_ones_and_resumes(tiny, monkeypatch, capsys):
    flags = f"--protocols std-a:none cl --seeds 0 1 --select best last-phase --out grid {GRID}"
    epochs, real = [], train.train_epoch

    def counted(*args):
        epochs.append(args[-1].out)
        if len(epochs) == 5:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(train, "train_epoch", counted)
    refusal(flags, capsys, ablate.main)
    ablate.main(flags.split())
    ablate.main([*flags.split(), "--split", "val"])
    assert len(epochs) == 2 * (2 + 6) + 1  # only the broken epoch was done twice

    for split in ("val", "test"):
        with open(f"grid/table-{split}.csv") as file:
            baseline, best, last = csv.DictReader(file)
        plain, cl = (
            [
                read_json(f"grid/convnext_tiny-{row}-seed{s}/metrics.json")[split]["qwk"]
                for s in (0, 1)
            ]
            for row in ("std-a-none", "cl-resizemix")
        )
        assert float(best["qwk"]) == pytest.approx(np.mean(cl))
        assert float(best["qwk_sd"]) == pytest.approx(np.std(cl, ddof=1))
        assert float(best["qwk_diff"]) == pytest.approx(np.mean(cl) - np.mean(plain))
        assert (baseline["qwk_diff"], last["select"]) == ("", "last-phase")
        assert f"{np.mean(cl):.3f} ± " in Path(f"grid/table-{split}.md").read_text(encoding="utf-8")
    log = read_log("grid/convnext_tiny-cl-resizemix-seed0")
    assert float(best["frames_seen"]) == sum(line["frames"] for line in log)

    for seed in (0, 1):  # the last-phase row is what training with that rule gives
        cli(f"--stage mes {GRID} --select last-phase --seed {seed} --out last{seed}")
    want = [read_json(f"last{seed}/metrics.json")["test"]["macro_f1"] for seed in (0, 1)]
    assert float(last["macro_f1"]) == pytest.approx(np.mean(want))
    ablate.main([*flags.split(), "--tau", "0", "--seeds", "0", "--out", "warned"])
    assert "the noisy phase is skipped" in Path("warned/table-test.md").read_text(encoding="utf-8")


def test_an_ablation_gives_equal_budgets_and_both_rules_without_predicting_again(tiny):
    flags = f"{GRID} --protocols std-a cl --seeds 0 --epochs 1 std-a=2 --lr 1e-6 --out grid".split()
    ablate.main(flags)
    shutil.rmtree("set")
    ablate.main([*flags, *["--decide", "argmax", "median", "--select", "best", "last-phase"]])
    table = rows("grid/table-test.csv")
    assert [row["decide"] for row in table] == ["argmax", "median"] * 3
    assert {row["frames_seen"] for row in table} == {"90.0"}
    predictions = rows("grid/convnext_tiny-std-a-resizemix-seed0/predictions.csv")
    median = [
        (float(r["p_0"]) < 0.5) + (float(r["p_2"]) > 0.5) == int(r["label"]) for r in predictions
    ]
    assert float(table[1]["accuracy"]) == pytest.approx(np.mean(median))
    assert table[1]["at_chance"] == "accuracy and QWK"
    assert "median is not clearly better than always" in Path("grid/table-test.md").read_text(
        encoding="utf-8"
    )


def test_a_paired_interval_reflects_both_seeds_and_patients(monkeypatch):
    monkeypatch.setattr(metrics, "ROUNDS", 100_000)

    def runs_with(values, draws):
        return [{"qwk": value, "draws": {"qwk": value + np.stack([draws] * 2)}} for value in values]

    still, noise = np.zeros(100_000), np.random.default_rng(0).normal(0, 0.1, 100_000)
    # Seeds alone: a mean of 2 with a deviation of 1, and t = 4.303 for two degrees of freedom.
    got = comparing.paired_difference(runs_with([1, 2, 3], still), runs_with([0] * 3, still), "qwk")
    assert got == pytest.approx((2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=0.08)
    # Patients alone, and patients that move both rows alike.
    got = comparing.paired_difference(runs_with([1] * 3, noise), runs_with([0] * 3, still), "qwk")
    assert got == pytest.approx((1, *metrics.interval(1 + noise)))
    got = comparing.paired_difference(runs_with([1] * 3, noise), runs_with([0] * 3, noise), "qwk")
    assert got == pytest.approx((1, 1, 1))


def test_a_study_takes_a_quality_model_after_its_first_row_needed_none(tiny):
    study = f"--data set --split-by image --seeds 0 {SMALL} --out study --protocols std-a"
    ablate.main(study.split())
    checkpoint("quality.pt", stage="quality", classes=["noisy", "clean"])
    ablate.main(f"{study} cl --quality quality.pt".split())
    assert [row["protocol"] for row in rows("study/table-test.csv")] == ["std-a", "cl"]


def test_studies_are_compared_as_one_study_would_be(tiny, capsys):
    for name, protocols in (("a", "std-a"), ("b", "cl weighted"), ("all", "std-a cl weighted")):
        ablate.main(f"{STUDY} --protocols {protocols} --seeds 0 1 --out {name}".split())
    ablate.main(["--compare", "a", "b"])
    got, want = rows("runs/compare/compare.csv"), rows("all/table-test.csv")
    assert [row.pop("run") for row in got] == ["a", "b", "b"]
    assert [row | {"minutes": 0} for row in got] == [row | {"minutes": 0} for row in want]
    ablate.main(f"{STUDY} --protocols std-a --seeds 0 --out one".split())
    assert_refused("--compare a one", capsys, "same --seeds", main=lambda w: ablate.main(w[2:]))


@pytest.mark.parametrize("labels", ["frames", "procedures"])
def test_a_sweep_is_compared_on_validation_and_shows_no_test_metric(labels, reports, capsys):
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    line = ORDINARY if labels == "frames" else f"{FROM_REPORTS} --quality {judge} --tau 0.3"
    for rate in ("1e-9", "0.03"):
        cli(f"{line} --lr {rate} --out lr-{rate}")
    capsys.readouterr()
    ablate.main(["--compare", "lr-1e-9", "lr-0.03", "--split", "val", "--out", "c"])
    for row in rows("c/compare.csv"):
        val = records.headline(read_json(f"{row['run']}/metrics.json")["val"])
        assert (row["frames"], int(row["n"])) == ("val", val["n"])
        assert float(row["macro_f1"]) == pytest.approx(val["macro_f1"])
    assert "test QWK" in notes("lr-1e-9") and "test QWK" not in capsys.readouterr().out
