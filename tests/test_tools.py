"""report.py, ablate.py, demo.py and bench.py."""

import csv
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import (
    ROOT,
    SMALL,
    checkpoint,
    cli,
    contents,
    graded,
    read_json,
    read_log,
    refusal,
    rows,
)

import ablate
import bench
import demo
import metrics
import models
import train
from harness.networks import backbones
from harness.pages import figures, report, results
from harness.runs import run_folder
from harness.stages import comparing

MES = f"--data set.csv {SMALL} --lr 0.001"


def page(run):
    return report.write_report(Path(run)).read_text(encoding="utf-8")


@pytest.mark.renders
def test_the_report_is_whole_offline_and_keeps_text_as_text(tiny):
    names = ["<b>mild", "$x^$", "a&b"]
    graded("set", names=names)
    cli(f"--stage mes {MES} --classes {','.join(names)} --out run")
    html = page("run")
    assert html.count('src="data:image/png') == 7 and "Left out" not in html
    assert not re.search(r'href="(?!#)|<script|url\(|src="(?!data:)', html)
    assert "<b>" not in html and "&lt;b&gt;mild" in html
    test = read_json("run/metrics.json")["test"]
    low, high = test["intervals"]["accuracy"]
    assert f"{test['accuracy']:.3f} [{low:.3f}, {high:.3f}]" in html
    written = {path.relative_to("run").as_posix() for path in contents("run")}
    assert written - set(run_folder.FILES) == {".lock"} and len(os.listdir("run/figures")) == 18


def test_a_report_says_what_has_moved_or_is_gone(finished):
    shutil.move("set", "moved")
    html = page("curriculum")
    assert html.count("<img") == 5
    assert html.count("Left out") == 2 + html.count("no test frame was misclassified")
    assert len(re.findall("Left out[^<]* moved", html)) == 2  # t-SNE and occlusion
    assert re.search(r"<ol><li>score 0.90. It has moved or cannot be read. \S+png", html)
    os.remove("curriculum/model.pt")
    assert page("curriculum").count("model.pt: no such file") == 3


def test_the_report_handles_tiny_runs_quality_runs_and_evaluations(tiny):
    graded("few", (3, 3))
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage mes {SMALL} --data few --protocol std-a --epochs 1 --out few-run")
    cli(f"--stage quality {SMALL} --data views --out quality")
    cli("--stage eval --checkpoint few-run/model.pt --data few --allow-overlap --out scored")
    assert "at least five test frames" in page("few-run")
    assert 'alt="No. 1: score' in page("quality")
    assert 'alt="t-SNE' in page("scored")
    with pytest.raises(ValueError, match="there is no few/metrics.json"):
        page("few")


def test_the_report_samples_for_tsne_and_says_what_the_figures_support(tiny, monkeypatch):
    monkeypatch.setattr(figures, "TSNE_FRAMES", 20)
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data set --out e")
    html = page("e")
    assert (
        "sample of 20 of the 60" in html and "33%, so the model is not shown to do better" in html
    )


def test_occlusion_finds_the_part_that_a_model_uses(tiny, monkeypatch):
    class Corner(torch.nn.Linear):
        def forward(self, images):
            return images[:, 0, :8, -8:].mean(dim=(1, 2))[:, None] * torch.tensor([0, 0, 1.0])

    monkeypatch.setattr(models, "build", lambda *_: Corner(1, 3))
    checkpoint("model.pt", classes=[0, 1, 2])
    cli("--stage predict --checkpoint model.pt --data set/2/2-00.png")
    figure, _ = figures.occlusion(results.read_run(Path("runs/predict")))
    heat = figure.axes[1].images[1].get_array()
    assert heat[:8, -8:].min() > 0 and abs(heat[16:]).max() == abs(heat[:, :16]).max() == 0


@pytest.mark.parametrize("backbone", ["mobilenet_v2", "convnext_tiny", "vit_b_16"])
def test_multiply_adds_equal_torchvisions(backbone):
    published = torchvision.models.get_model_weights(backbone).DEFAULT.meta["_ops"]
    count = report.multiply_adds(backbones.build(backbone, 1000).eval(), 224)
    assert count / 1e9 == pytest.approx(published, abs=0.001)


def test_an_ablation_tabulates_its_runs_skips_finished_ones_and_resumes(tiny, monkeypatch, capsys):
    flags = f"--protocols std-a:none cl --seeds 0 1 --select best last-phase --out grid {MES}"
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
        cli(f"--stage mes {MES} --select last-phase --seed {seed} --out last{seed}")
    want = [read_json(f"last{seed}/metrics.json")["test"]["macro_f1"] for seed in (0, 1)]
    assert float(last["macro_f1"]) == pytest.approx(np.mean(want))
    ablate.main([*flags.split(), "--tau", "0", "--seeds", "0", "--out", "warned"])
    assert "the noisy phase is skipped" in Path("warned/table-test.md").read_text(encoding="utf-8")
    assert "--seeds" in refusal(f"{flags} --seed 3", capsys, ablate.main)


def test_an_ablation_gives_equal_budgets_and_both_rules_without_predicting_again(tiny):
    flags = f"{MES} --protocols std-a cl --seeds 0 --epochs 1 std-a=2 --lr 1e-6 --out grid".split()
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
    assert "median is no better than always" in Path("grid/table-test.md").read_text(
        encoding="utf-8"
    )


def test_a_paired_interval_reflects_both_seeds_and_patients():
    def runs_with(values, draws):
        return [{"qwk": value, "draws": {"qwk": value + draws}} for value in values]

    still, noise = np.zeros(100_000), np.random.default_rng(0).normal(0, 0.1, 100_000)
    # Seeds alone: a mean of 2 with a deviation of 1, and t = 4.303 for two degrees of freedom.
    got = comparing.paired_difference(runs_with([1, 2, 3], still), runs_with([0] * 3, still), "qwk")
    assert got == pytest.approx((2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=0.08)
    # Patients alone, and patients that move both rows alike.
    got = comparing.paired_difference(runs_with([1] * 3, noise), runs_with([0] * 3, still), "qwk")
    assert got == pytest.approx((1, *metrics.interval(1 + noise)))
    got = comparing.paired_difference(runs_with([1] * 3, noise), runs_with([0] * 3, noise), "qwk")
    assert got == (pytest.approx(1), None, None)


def test_soiling_touches_the_stated_shares_and_only_training_labels(monkeypatch):
    graded("set", (100, 100, 100))
    before = contents("set")
    for out in ("a", "b"):
        flags = f"demo.py soil set {out} --soiled 0.5 --moved 0.2 --quality-frames 16"
        monkeypatch.setattr(sys, "argv", flags.split())
        demo.main()
    assert (
        list(contents("a").values()) == list(contents("b").values()) and contents("set") == before
    )
    table = rows("a/frames.csv")
    soiled = Counter(row["split"] for row in table if row["soiled"] == "1")
    assert len(table) == 284 and soiled == {"train": 100, "val": 12, "test": 30}
    moved = [row for row in table if row["label"] != row["original"]]
    assert len(moved) == 20 and {(r["split"], r["soiled"]) for r in moved} == {("train", "1")}
    assert {abs(int(row["label"]) - int(row["original"])) for row in moved} == {1}
    for row in table:
        source = f"set/{row['original']}/{Path(row['path']).name[:4]}.png"
        same = Image.open(source).tobytes() == Image.open(f"a/{row['path']}").tobytes()
        assert same == (row["soiled"] == "0")
    spare = {path.name for path in Path("a/quality").rglob("*.png")}
    assert len(spare) == 16 and not spare & {Path(row["path"]).name for row in table}
    assert len(os.listdir("a/quality/noisy")) == 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs POSIX")
def test_the_benchmark_runs_every_contender():
    graded("set", (4,))
    flags = "--data set --frames 8 --batch-size 8 --image-size 32 --rounds 1 --device cpu"
    command = [sys.executable, ROOT / "bench.py", *flags.split()]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    names = re.findall(r"^\| (\w+)[^|]*\| \d", table, re.MULTILINE)
    assert set(names) == {"conventional", "timm", "ours", "ceiling"}


def test_the_benchmark_of_start_up_stops_before_the_first_epoch(monkeypatch):
    graded("set", (20, 20))
    flags = "--stage mes --data set --protocol std-a --weights none --backbone resnet18 --out run"
    clock = iter([100.0, 103.5])
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert bench.until_training([*flags.split(), "--no-malloc-tuning"]).startswith("3.5 | ")
    assert Path("run/frames.csv").exists() and not Path("run/model.pt").exists()
