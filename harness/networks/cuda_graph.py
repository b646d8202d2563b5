"""The fast path for whole batches: compiled if asked, and on one GPU replayed as a CUDA graph.

A GPU runs a step's kernels faster than Python can launch them. A graph launches them all at once.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import InputError, data, devices
from ..settings import Settings
from . import onednn, parallel

Forward = Callable[[Tensor], Tensor]
Recorder = Callable[[nn.Module, Tensor], Forward]


def accelerate(model: nn.Module, args: Settings) -> nn.Module:
    """The model as the training loop should call it. It has the model's own weights."""
    called, (rank, world) = model, devices.ranks()
    if args.device.type == "cpu" and args.precision == "bf16" and not args.compile:
        called = onednn.QuickDepthwise(called)
    if world > 1:
        called = nn.parallel.DistributedDataParallel(called)
    replayed = args.device.type == "cuda" and world == 1 and not args.no_cuda_graph
    if args.compile or replayed:
        whole: Any = torch.compile(called, dynamic=False) if args.compile else called
        size = len(range(rank, args.batch_size, world))
        called = FastPath(called, whole, size, record_graph if replayed else None)
    if world > 1:
        least = min(data.smallest_batch(args.image_size) * world, args.batch_size)
        called = parallel.Shared(called, max(least, 2 * world))
    return model if called is model else Wrapped(model, called)


class Wrapped(nn.Module):
    """Runs as `called`, but saves and loads its weights under the names that `model` has."""

    def __init__(self, model: nn.Module, called: nn.Module) -> None:
        super().__init__()
        self.model, self.called = model, called

    def forward(self, images: Tensor) -> Tensor:
        return self.called(images)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)


class FastPath(nn.Module):
    """Compiled code and graphs fit one shape, so a batch of any other size runs eagerly."""

    def __init__(
        self, eager: nn.Module, whole: nn.Module, batch_size: int, record: Recorder | None
    ) -> None:
        super().__init__()
        self.eager, self.whole = eager, whole
        self.batch_size, self.record = batch_size, record
        self.replay: Forward | None = None

    def forward(self, images: Tensor) -> Tensor:
        if len(images) != self.batch_size or not self.training:
            return self.eager(images)
        if self.record:
            self.replay = record_and_check(self.record, self.whole, images)
            self.record = None
        return self.whole(images) if self.replay is None else self.replay(images)


def record_graph(model: nn.Module, sample: Tensor) -> Forward:
    """Record the forward and the backward pass. The loss and the optimizer stay outside."""
    # Recording uses a stream of its own. Autograd synchronises with it, but would warn of that.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    holder = nn.Sequential(model)  # its `forward` gets replaced, and the model's must not be
    graphed: Any = torch.cuda.make_graphed_callables(holder, (sample,), allow_unused_input=True)
    return graphed


def record_and_check(record: Recorder, model: nn.Module, images: Tensor) -> Forward | None:
    """Record a graph, and check its loss and gradients. If they are wrong, warn and give None."""
    try:
        with _without_zeros(model):
            replay = _record_if_faithful(record, model, images)
        if replay is not None:
            return replay
        problem = "its loss or gradients differ from the eager step's"
    except Exception as error:  # a model can defeat recording in any way
        problem = "recording failed, or left too little memory: " + str(error).partition("\n")[0]
    if _is_stuck(images.device):
        raise InputError(
            f"the GPU is unusable after recording a CUDA graph, because {problem}\nRun the command "
            "again with --no-cuda-graph, and with --resume to keep its folder."
        )
    _free_memory()  # the eager step needs what the graph held
    warnings.warn(f"training without a CUDA graph, as with --no-cuda-graph, since {problem}")
    return None


def _is_stuck(device: torch.device) -> bool:
    """A failed recording can leave the stream or the random generator unusable.

    torch.cuda.is_current_stream_capturing() cannot tell: it is False once a capture is invalid.
    """
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.rand(1, device=device).item()
    except RuntimeError:
        return True
    return False


def _record_if_faithful(record: Recorder, model: nn.Module, images: Tensor) -> Forward | None:
    # A graph keeps a batch's activations for itself, so the eager step goes first.
    want = _trial(model, model, images)
    # An earlier run's graph must not be collected in the middle of this recording.
    _free_memory()
    with _undone(model, images.device):
        # Recorded on other values, so that a replay that ignores its input fails the check.
        replay = record(model, torch.zeros_like(images))
    got = _trial(replay, model, images)
    _trial(model, model, images)  # an epoch's short last batch needs room beside the graph
    # Some kernels add in a varying order, and some gradients are zero but for rounding.
    floor = 1e-4 * torch.stack([value.norm() for value in want[1:]]).norm()
    close = all((a - b).norm() <= 0.02 * a.norm() + floor for a, b in zip(want, got, strict=True))
    return replay if close else None


def _free_memory() -> None:
    gc.collect()  # a graphed module refers to itself, so only the collector frees it
    torch.cuda.empty_cache()


@contextmanager
def _without_zeros(model: nn.Module) -> Iterator[None]:
    """A layer that starts at zero, such as a ViT's head, would pass no gradient on to check."""
    zeros = [param.detach() for param in model.parameters() if not param.any()]
    generator = torch.Generator().manual_seed(0)
    for values in zeros:
        values.copy_(0.02 * torch.randn(values.shape, generator=generator))
    try:
        yield
    finally:
        for values in zeros:
            values.zero_()


def _trial(forward: Forward, model: nn.Module, images: Tensor) -> list[Tensor]:
    """One batch's loss against made-up labels, and its gradients."""
    params = [param for param in model.parameters() if param.requires_grad]
    with _undone(model, images.device):
        logits = forward(images)
        with torch.autocast(images.device.type, enabled=False):  # as in train.step
            labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
            loss = F.cross_entropy(logits.float(), labels)
            gradients = torch.autograd.grad(loss, params, materialize_grads=True)
        return [value.detach().clone() for value in (loss, *gradients)]


@contextmanager
def _undone(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave batch norm's statistics and the random numbers as they were."""
    before = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, value in zip(model.buffers(), before, strict=True):
            buffer.copy_(value)
