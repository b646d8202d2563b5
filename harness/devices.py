"""The device and its precision, and several processes under torchrun."""

import ctypes
import os
import platform
import random
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import models
from .settings import Settings

T = TypeVar("T")


def find_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or models.best_device())
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"--device {name} is not available here (torch {torch.__version__}: {reason}). "
            "Pass cpu, cuda, cuda:N or mps."
        ) from None
    return device


def set_up_device(args: Settings) -> Settings:
    """Under torchrun, take this rank's GPU and join the others. Then choose the precision."""
    device, precision = args.device, "fp32"
    if device.type == "cuda":
        _take_gpu(device, args.training)
        device = torch.device("cuda")
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and args.training and not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        # The others wait while rank 0 decodes and scores the frames, which can take a while.
        dist.init_process_group(backend, timeout=timedelta(hours=2))
    return replace(args, device=device, precision=args.precision or precision)


def _take_gpu(device: torch.device, shared: bool) -> None:
    index = torch.cuda.current_device() if device.index is None else device.index
    index = int(os.environ.get("LOCAL_RANK", index))
    wanted = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1)
    if wanted > (count := torch.cuda.device_count()):
        raise ValueError(
            f"{wanted} processes need a GPU each, and this machine has {count}. Pass torchrun "
            f"--nproc-per-node {count}, or use --device cpu."
        )
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device="cuda").add(1).item()  # allocating alone runs no kernel
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise ValueError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}. "
            "Install a build that has (cu126, for a GTX 1080 Ti or a V100), or use --device cpu."
        ) from None


def dtype(args: Settings) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(str(args.precision), torch.float32)


def tune_process(keep_memory: bool = True) -> None:
    """Process-wide settings. Only a program's `main` should call this."""
    # Timing cuDNN's kernels would delay the start, and choose differently from run to run.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    if keep_memory and platform.libc_ver()[0] == "glibc":
        # glibc hands each large freed block back to the kernel, so every step would fault all
        # its activations in again, page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX: take large blocks from the heap
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink it


def seed(*parts: Any) -> None:
    """Seed torch from several values, such as the run's seed and an epoch."""
    torch.manual_seed(random.Random(repr(parts)).getrandbits(32))


# Several processes


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do some work once, and give every rank its result or its error."""
    try:
        result: list[Any] = [work() if ranks()[0] == 0 else None]
    except (ValueError, OSError, FloatingPointError) as error:
        result = [error]
    if dist.is_initialized():
        dist.broadcast_object_list(result)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def smallest_batch(args: Settings) -> int:
    """The fewest frames that make a batch, since batch norm is unstable on very few values."""
    per_rank = 8 if args.image_size <= 32 else 2  # at 32 px, the last feature map is one pixel
    return min(per_rank * ranks()[1], args.batch_size)


def my_share(batch: Tensor, args: Settings) -> tuple[Tensor, float]:
    """This rank's frames of a batch, and the weight that makes up for an uneven division."""
    rank, world = ranks()
    if len(batch) < max(smallest_batch(args), 2 * world):
        return batch, 1.0  # too few to divide, so every rank takes them all
    mine = batch[rank::world]
    return mine, len(mine) * world / len(batch)


def share_statistics(model: nn.Module) -> None:
    """Give every rank the batch norm statistics of rank 0, which are the ones that get saved."""
    if dist.is_initialized():
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
