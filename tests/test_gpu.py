"""The replayed step: its guards with a stand-in for the graph, and the real one on CUDA."""

import gc
import itertools
import threading
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from support import (
    SMALL,
    cli,
    graded,
    interrupted,
    needs_cuda,
    read_json,
    read_log,
    refusal,
    rows,
    same_weights,
    tiny_model,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models import VisionTransformer

import cloe
import models
import train
from harness import devices, terminal
from harness.networks import backbones, cuda_graph
from harness.runs.run import Run
from harness.settings import Settings

MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"


class Graph(TorchDispatchMode):
    """A CUDA graph's stand-in: it notes each kernel's tensors, and later runs it on the same."""

    alive = weakref.WeakSet()

    def __init__(self):
        super().__init__()
        self.kernels = []
        self.alive.add(self)

    def __torch_dispatch__(self, kernel, types, args=(), keywords=None):
        outputs = kernel(*args, **(keywords or {}))
        self.kernels.append((kernel, args, keywords or {}, outputs))
        return outputs

    def replay(self):
        for kernel, args, keywords, outputs in self.kernels:
            with torch.no_grad():
                pairs = zip(
                    tree_leaves(outputs), tree_leaves(kernel(*args, **keywords)), strict=True
                )
                for old, new in pairs:
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


@pytest.fixture
def stand_ins(monkeypatch):
    """Torch's own make_graphed_callables then runs on a CPU. The collector runs only if asked."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "synchronize", "graphs.graph_pool_handle"):
        monkeypatch.setattr(f"torch.cuda.{name}", lambda: None)
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def record_with(monkeypatch, record):
    monkeypatch.setattr(
        cuda_graph,
        "accelerate",
        lambda m, args: cuda_graph.Wrapped(m, cuda_graph.FastPath(m, m, 8, record)),
    )


def with_stand_in(monkeypatch, distort):
    """Record as a graph does, with warm-up passes, but replay through `distort`."""

    def record(model, sample):
        for _ in range(3):
            model(sample + torch.rand_like(sample))
        distort(model, sample, sample)
        return lambda images: distort(model, sample, images)

    record_with(monkeypatch, record)


def test_recording_leaves_no_trace_and_short_batches_run_eagerly(tiny, stand_ins, monkeypatch):
    cli(f"{MES} --out eager")
    record_with(monkeypatch, cuda_graph.record_graph)
    replays, real = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(real(graph)))
    cli(f"{MES} --out replayed")
    # Forward and backward, for the check and for each phase's whole batches.
    assert len(replays) == 2 * (1 + 2 * (2 + 4 + 2))
    assert read_log("replayed") == read_log("eager")
    assert same_weights("replayed/model.pt", "eager/model.pt")
    assert read_json("replayed/metrics.json") == read_json("eager/metrics.json")


def test_no_graph_is_alive_before_a_recording_or_after_a_failed_one(stand_ins, monkeypatch):
    model, images, events = tiny_model("any", 3), torch.randn(8, 3, 8, 8), []
    model[0].register_forward_hook(lambda *_: events.append(len(Graph.alive)))
    assert cuda_graph.record_and_check(cuda_graph.record_graph, model, images)
    assert events == [0, 2, 2, 2, 2, 2]  # eager, three to warm up, the recording, and eager again

    events.clear()
    monkeypatch.setattr(Graph, "replay", lambda graph: None)
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: events.append(f"{len(Graph.alive)} left")
    )
    with pytest.warns(match="differ"):
        assert cuda_graph.record_and_check(cuda_graph.record_graph, model, images) is None
    assert events[1:] == ["0 left", 2, 2, 2, 2, 2, "0 left"]


def test_an_invalidated_recording_stops_the_run(tiny, stand_ins, monkeypatch, capsys):
    def stuck(*_, **__):
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")

    @contextmanager
    def invalidated(graph, **_):
        yield
        monkeypatch.setattr(torch, "rand", stuck)
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "graph", invalidated)
    record_with(monkeypatch, cuda_graph.record_graph)
    assert "again with --no-cuda-graph" in refusal(MES, capsys)
    assert "--no-cuda-graph" in terminal.memory_advice(Settings(device=torch.device("cuda")))


def test_a_vits_zero_head_hides_no_fault_from_the_check(stand_ins):
    model, images = VisionTransformer(8, 4, 1, 1, 8, 8, num_classes=3), torch.randn(8, 3, 8, 8)
    before = models.snapshot(model)

    def losing_gradients(model, sample):
        with model.encoder.register_forward_hook(lambda *call: call[-1].detach()):
            return cuda_graph.record_graph(model, sample)

    with pytest.warns(match="differ"):
        assert cuda_graph.record_and_check(losing_gradients, model, images) is None
    assert cuda_graph.record_and_check(cuda_graph.record_graph, model, images)
    torch.testing.assert_close(models.snapshot(model), before, atol=0, rtol=0)


def halved_gradients(model, sample, images):
    logits = model(images)
    return (logits + logits.detach()) / 2


@pytest.mark.parametrize(
    "distort, words",
    [
        (lambda model, sample, images: model(sample), "differ"),
        (lambda model, sample, images: model(images) * torch.nan, "differ"),
        (halved_gradients, "differ"),
        (lambda model, sample, images: model(images[:, :2]), "recording failed"),
    ],
)
def test_a_faulty_graph_is_announced_and_never_used(distort, words, tiny, monkeypatch):
    cli(f"{MES} --out eager")
    with_stand_in(monkeypatch, distort)
    cli(f"{MES} --out guarded")
    assert words in read_json("guarded/metrics.json")["warnings"][-1]
    assert read_log("guarded") == read_log("eager")
    assert same_weights("guarded/model.pt", "eager/model.pt")


def test_only_one_gpu_replays_unless_told_not_to():
    model = torch.nn.Linear(1, 1)

    def records(device, **flags):
        args = Settings(device=torch.device(device), **flags)
        return cuda_graph.accelerate(model, args) is not model

    assert records("cuda") and not records("cuda", no_cuda_graph=True) and not records("cpu")


def test_compiling_happens_once_whatever_the_batches(tiny, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda model, **kw: real(model, backend=backend, **kw))
    cli(f"{MES} --compile --out run")
    assert len(graphs) == 1 and len(read_log("run")) == 6


def test_an_epoch_is_written_as_it_was_while_the_next_one_trains(tiny, monkeypatch, capsys):
    interrupted(f"{MES} --out prompt", monkeypatch, capsys)
    trained, real_save, real_epoch = threading.Event(), Run.save, train.train_epoch
    epochs = []

    def epoch(*args):
        epochs.append(real_epoch(*args))
        if len(epochs) == 2:
            trained.set()
            raise KeyboardInterrupt
        return epochs[-1]

    def held_back(run, name, contents):
        assert not name.endswith(".pt") or trained.wait(60)
        real_save(run, name, contents)

    monkeypatch.setattr(Run, "save", held_back)
    monkeypatch.setattr(train, "train_epoch", epoch)
    refusal(f"{MES} --out late", capsys)
    late, prompt = (torch.load(f"{run}/last.pt") for run in ("late", "prompt"))
    torch.testing.assert_close(late["model"], prompt["model"], atol=0, rtol=0)
    torch.testing.assert_close(late["optimizer"]["state"], prompt["optimizer"]["state"])


def test_too_few_gpus_and_a_gpu_without_kernels_are_plain_errors(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GTX 1080 Ti")
    monkeypatch.setattr(torch, "ones", no_kernel)
    args = Settings(device=torch.device("cuda:0"))
    with pytest.raises(ValueError, match="no kernels for the GTX 1080 Ti.*cu126"):
        devices.set_up(args)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="--nproc-per-node 1"):
        devices.set_up(args)


@needs_cuda
@pytest.mark.filterwarnings("error:training without a CUDA graph")
@pytest.mark.parametrize("optimizer", models.OPTIMIZER_RATES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("backbone", models.RECIPES)
def test_replay_gives_the_eager_steps_weights(backbone, precision, optimizer):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    devices.tune_process(keep_memory=False)

    def change(eager):
        args = Settings(
            device=torch.device("cuda"), batch_size=8, precision=precision, no_cuda_graph=eager
        )
        torch.manual_seed(0)
        model = backbones.build(backbone, 4, 64)
        models.place(model, args.device)
        before, fast = models.snapshot(model), cuda_graph.accelerate(model, args).train()
        scaler = torch.amp.GradScaler("cuda", init_scale=1, enabled=precision == "fp16")
        for sizes in ((8, 8, 5), (8, 8)):  # a short batch, and then a new phase
            stepper = models.make_optimizer(model, optimizer, 1e-4)
            for size in sizes:
                images = torch.randn(size, 3, 64, 64, device="cuda")
                targets = torch.rand(size, 4, device="cuda").softmax(dim=1)
                parts = fast, stepper, scaler, cloe.cross_entropy
                train.step(*parts, images, targets, models.DTYPES[precision])
        assert fast is model if eager else fast.called.replay is not None
        moved = {
            name: (value - before[name]).flatten() for name, value in models.snapshot(model).items()
        }
        weights = [moved.pop(name) for name, _ in model.named_parameters()]
        return torch.cat(weights), torch.cat([torch.zeros(1), *moved.values()])

    for want, got in zip(change(eager=True), change(eager=False), strict=True):
        assert (got - want).norm() <= 0.05 * want.norm()


@needs_cuda
def test_a_gpu_run_repeats_when_resumed_and_eval_repeats_its_figures(monkeypatch, capsys):
    graded("set")
    flags = f"{MES} --backbone resnet18 --lr 1e-3 --device cuda"
    cli(f"{flags} --out whole")
    interrupted(f"{flags} --out run", monkeypatch, capsys, epoch=4)
    cli(f"{flags} --out run --resume")
    assert read_log("run") == read_log("whole") and same_weights("run/model.pt", "whole/model.pt")
    assert "CUDA graph" not in Path("run/metrics.json").read_text()
    cli("--stage eval --checkpoint run/model.pt --data run/frames.csv --out again --device cuda")
    assert rows("again/predictions.csv") == rows("run/predictions.csv")


def test_a_graph_that_leaves_no_room_for_a_short_batch_is_dropped(stand_ins):
    model, calls = tiny_model("any", 3), itertools.count(1)

    def allocate(*_):
        if next(calls) == 6:  # the first eager step after the recording
            raise torch.OutOfMemoryError("CUDA out of memory")

    model[0].register_forward_hook(allocate)
    with pytest.warns(match="too little memory"):
        images = torch.randn(8, 3, 8, 8)
        assert cuda_graph.record_and_check(cuda_graph.record_graph, model, images) is None
    assert not Graph.alive
