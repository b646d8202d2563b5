"""bench.py."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, graded

import bench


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
