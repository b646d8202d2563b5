"""bench.py."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, graded

import bench

SMALL_MEMORY = """
import torch

def take(layer, inputs):
    if isinstance(layer, torch.nn.Conv2d) and len(inputs[0]) > 8:
        raise MemoryError

torch.nn.modules.module.register_module_forward_pre_hook(take)
"""
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs POSIX")


def benchmark(flags):
    words = f"--data set --image-size 32 --rounds 1 --device cpu {flags}".split()
    return subprocess.run(
        [sys.executable, ROOT / "bench.py", *words], capture_output=True, text=True
    )


@pytest.mark.slow
@needs_posix
def test_the_benchmark_runs_every_contender_once_its_advice_is_followed(monkeypatch):
    graded("set", (4,))
    Path("sitecustomize.py").write_text(SMALL_MEMORY)  # Python imports it in every process
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    flags = "--data sets --frames 9 --batch-size 16 --optimizer lars"
    for advice, more in (
        ("--data sets: no such file", "--data set"),
        ("a multiple of the batch size, 16", "--frames 16"),
        ("--optimizer adamw or sgd", "--optimizer sgd"),
        ("lower --batch-size", "--batch-size 8"),
    ):
        assert advice in benchmark(flags).stderr
        flags += f" {more}"
    names = re.findall(r"^\| (\w+)[^|]*\| \d", benchmark(flags).stdout, re.MULTILINE)
    assert set(names) == {"conventional", "timm", "ours", "ceiling"}


@pytest.mark.slow
@needs_posix
def test_the_benchmark_of_scale_runs_on_the_frames_that_it_asks_for():
    graded("set", (40,))
    assert "needs --frames 200" in benchmark("--task scale --frames 8").stderr
    table = benchmark("--task scale --frames 200").stdout
    assert re.findall(r"^\| (\w+)[^|]*\| \d", table, re.MULTILINE) == ["first", "second", "predict"]


def test_the_benchmark_of_start_up_stops_before_the_first_epoch(monkeypatch):
    graded("set", (20, 20))
    flags = "--stage mes --data set --protocol std-a --weights none --backbone resnet18 --out run"
    clock = iter([100.0, 103.5])
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert bench.until_training([*flags.split(), "--no-malloc-tuning"]).startswith("3.5 | ")
    assert Path("run/frames.csv").exists() and not Path("run/model.pt").exists()
