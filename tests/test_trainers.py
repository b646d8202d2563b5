"""The recipes of docs/trainers.md, from the page's own text, beside train.py."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, blocks, cli, read_log, rows

import metrics
import train

pytestmark = pytest.mark.slow
# The clean phase ends on a tie and a loss, the second at the limit, and the third by patience.
RESULTS = [-1.9, -1.5, -1.5, -1.6, -1.8, 0.5, 0.6, 0.8, 0.7, 0.7, 0.75, 0.6, 0.7]
SETTINGS = "LR, BATCH, EPOCHS, PATIENCE, WORKERS = 2.5e-4, 32, 100, 5, 2"

# Above a recipe: stand-ins for the user's data, and spies that write an event for each step and
# each validation. An image is filled with its frame's number.
BEFORE = """
import json, os, torch
import importlib
import cloe, metrics

scores, results, stop_after = json.load(open("task.json"))
torch.manual_seed(0)
torch.set_num_threads(1)
K, step, hooks = 3, {}, importlib.import_module("torch.optim.optimizer")
train_set = [(torch.full((3, 8, 8), float(i)), i % K) for i in range(len(scores))]
val_set = train_set[:6]
model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(192, K))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")

def weights():
    return model[2].weight.sum().item()

def note(**event):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    with open(f"events-{rank}.jsonl", "a+") as file:
        print(json.dumps({"weights": weights()} | event), file=file)
        file.seek(0)
        return file.read().count('"validated"')

def spy_mix(images, targets, real=cloe.resizemix):
    step.update(frames=images[:, 0, 0, 0].int().tolist(), training=model.training)
    return real(images, targets)

def before_step(optimizer, *_):
    step.update(lr=optimizer.param_groups[0]["lr"], fresh=not optimizer.state, weights=weights())

def after_step(*_):
    if note(**step) == stop_after:
        note(stopped=True)
        raise RuntimeError("stopped in the middle of a phase")

cloe.resizemix = spy_mix
metrics.validation_score = lambda *_: results[note(validated=True) - 1]
hooks.register_optimizer_step_pre_hook(before_step)
hooks.register_optimizer_step_post_hook(after_step)
"""
AFTER = """
note(finished=True)
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def expected(tiny, monkeypatch):
    """For each epoch of train.py, its frames and its learning rate; and the frames' scores."""
    orders, results, real = [], iter(RESULTS), train.epoch_order
    monkeypatch.setattr(metrics, "validation_score", lambda *_: next(results))

    def spy(plan, args):
        order = real(plan, args)
        orders.append(sorted(plan.train.tolist().index(i) for i in order.tolist()))
        return order

    monkeypatch.setattr(train, "epoch_order", spy)
    flags = "--weights none --image-size 32 --epochs 5 --patience 2 --split-by image"
    cli(f"--stage mes --data set.csv {flags} --out run")
    log = read_log("run")
    assert [line["phase"] for line in log] == ["clean"] * 4 + ["all"] * 5 + ["noisy"] * 4
    assert torch.load("run/model.pt")["epoch"] == 8
    scores = [float(row["quality"]) for row in rows("run/frames.csv") if row["split"] == "train"]
    return list(zip(orders, [line["lr"] for line in log], strict=True)), scores


def run_recipe(number, processes, workers, task):
    common, *recipes = blocks("trainers.md", "python")
    assert SETTINGS in common
    common = common.replace(SETTINGS, SETTINGS.replace("32, 100, 5, 2", f"8, 5, 2, {workers}"))
    recipe = recipes[number].replace("devices=1", f"devices={processes}")
    Path("recipe.py").write_text(BEFORE + common + recipe + AFTER)
    Path("task.json").write_text(json.dumps(task))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = []
    if processes > 1 and number == 0:  # Lightning starts its own
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
        launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, "recipe.py"]
    return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=400)


def read_epochs(rank):
    """Each whole epoch's steps with its validation, and the events after the last."""
    epochs, steps = [], []
    for event in map(json.loads, Path(f"events-{rank}.jsonl").read_text().splitlines()):
        steps.append(event)
        if "validated" in event:
            epochs.append(steps)
        if event.keys() & {"validated", "stopped"}:
            steps = []
    return epochs, steps


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(
    "number, processes, workers",
    [(0, 1, 2), (1, 1, 2), (2, 1, 2), (0, 2, 0), (1, 2, 0)],
    ids=["plain", "lightning", "transformers", "plain-twice", "lightning-twice"],
)
def test_a_recipe_trains_as_train_py_does(number, processes, workers, expected):
    wanted, scores = expected
    for name in ("cloe.py", "metrics.py"):
        shutil.copy(ROOT / name, ".")
    if processes == 1:  # stop in a phase's first epoch, in its last, and with half its patience
        for stop_after in (4, 8, 12):
            done = run_recipe(number, 1, workers, [scores, RESULTS, stop_after])
            assert "stopped in the middle of a phase" in done.stderr, done.stderr
    for _ in range(2 if processes == 1 else 1):  # a finished run trains no more
        done = run_recipe(number, processes, workers, [scores, RESULTS, None])
        assert done.returncode == 0, done.stderr

    by_rank = [read_epochs(rank) for rank in range(processes)]
    for i, (frames, lr) in enumerate(wanted):
        steps = [step for epochs, _ in by_rank for step in epochs[i][:-1]]
        seen = sorted(itertools.chain(*(step["frames"] for step in steps)))
        assert sorted(set(seen)) == frames and len(seen) - len(frames) < processes
        assert [step["lr"] for step in steps] == pytest.approx([lr] * len(steps))
        assert all(step["training"] for step in steps)
    for epochs, rest in by_rank:
        validated = [epoch[-1]["weights"] for epoch in epochs]
        assert len(set(validated)) == len(epochs) == len(wanted)
        assert [i for i, epoch in enumerate(epochs) if epoch[0]["fresh"]] == [0, 4, 9]
        # Each epoch starts from the one before, but a phase from the best of the phase before.
        starts = [validated[i - 1] for i in (1, 2, 3, 2, 5, 6, 7, 8, 8, 10, 11, 12)]
        assert [epoch[0]["weights"] for epoch in epochs[1:]] == starts
        assert {(event["finished"], event["weights"]) for event in rest} == {(True, validated[7])}
