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
    ROOT,
    cli,
    find_frames,
    graded,
    read_json,
    read_log,
    tiny_model,
)

import data
import models
from harness.runs import run_tables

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
    assert test["n"] == 42 and test["accuracy"] > 0.6


def _frozen_rank(rank, folder, cache, port):
    os.chdir(folder)
    os.environ |= {"CLOE_CACHE": cache, "GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    models.build = tiny_model
    cli(f"{SHARED_HEAD} --split-by image --out two")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_give_a_frozen_head_the_weights_of_one(tiny):
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = os.getcwd(), os.environ["CLOE_CACHE"], port
    torch.multiprocessing.start_processes(_frozen_rank, where, 2, start_method="forkserver")
    cli(f"{SHARED_HEAD} --out one")
    one, two = (torch.load(f"{run}/model.pt")["state_dict"]["6.weight"] for run in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-3)
