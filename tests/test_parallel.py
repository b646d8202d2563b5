"""Several processes."""

import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from support import (
    CURRICULUM,
    ORDINARY,
    QUICK,
    ROOT,
    assert_refused,
    checkpoint,
    cli,
    find_frames,
    graded,
    read_json,
    read_log,
    tiny_model,
)

import data
import models
from harness import devices
from harness.runs import run_tables
from harness.settings import Settings

SCRIPT = str(ROOT / "tests/support.py")
SHARED_HEAD = f"{ORDINARY} --freeze --weights start.pth --lr 0.003 --batch-size 15"


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
@pytest.mark.parametrize("noisy", [3, 9])  # too few to share, and an uneven share
def test_two_processes_train_one_run(noisy, tiny):
    graded("set", (70, 70, 70))
    frames = find_frames("set")
    data.draw_splits(frames)
    for i, frame in enumerate(sorted(frames, key=lambda frame: frame.split != "train")):
        frame.quality = float(i >= noisy)
    Path("set.csv").write_text(run_tables.format_table([asdict(frame) for frame in frames]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, *launch.split(), SCRIPT, *CURRICULUM.split()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Selected") == 1 and os.listdir("runs") == ["mes-convnext_tiny"]
    run = "runs/mes-convnext_tiny"
    sizes = [line["frames"] for line in read_log(run)]
    assert sizes == [153 - noisy] * 2 + [153] * 2 + [noisy] * 2
    cli(f"--stage eval --checkpoint {run}/model.pt --data set.csv --out alone")
    test = read_json(f"{run}/metrics.json")["test"]
    alone = read_json("alone/metrics.json")["test"]
    for key in ("confusion", "brier", "coverage"):  # not the intervals: tests draw fewer rounds
        assert test[key] == alone[key]
    kept = read_log(run)[read_json(f"{run}/metrics.json")["selected"]["epoch"] - 1]
    assert kept["val_accuracy"] == read_json(f"{run}/metrics.json")["val"]["accuracy"]
    assert test["n"] == 42 and test["accuracy"] > 0.6


def _rank(rank, folder, cache, port, flags):
    os.chdir(folder)
    os.environ |= {"CLOE_CACHE": cache, "GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    models.build = tiny_model
    cli(flags)


def in_two_processes(flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = os.getcwd(), os.environ["CLOE_CACHE"], port, flags
    torch.multiprocessing.start_processes(_rank, where, 2, start_method="forkserver")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_give_a_frozen_head_the_weights_of_one(tiny):
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    in_two_processes(f"{SHARED_HEAD} --out two")
    cli(f"{SHARED_HEAD} --out one")
    one, two = (torch.load(f"{run}/model.pt")["state_dict"]["6.weight"] for run in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_score_a_cross_validations_named_test_split(finished):
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    in_two_processes(f"{SHARED_HEAD} --data t.csv --folds 2 --quality {judge} --out two")
    assert read_json("two/metrics.json")["held_out"]["n"] == 12


def test_a_torch_without_distributed_trains_alone_and_refuses_torchrun(tiny, monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    cli(f"{QUICK} --out run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_refused(QUICK, capsys, "in place of torchrun")


def test_torchrun_is_refused_on_mps(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="cannot train on mps"):
        devices.set_up(Settings(device=torch.device("mps")))
