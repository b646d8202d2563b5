"""The device, and several processes under torchrun."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import InputError
from .settings import Settings

T = TypeVar("T")
_alone = ContextVar("alone", default=False)


def set_up(args: Settings) -> None:
    """Take the GPU and, under torchrun, join the other ranks."""
    if args.device.type == "cuda":
        _take_gpu(args.device, args.training)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not args.training or ranks()[1] > 1:
        return
    if not dist.is_available() or args.device.type not in ("cpu", "cuda"):
        raise InputError(
            f"this torch cannot train on {args.device.type} in several processes. Run the command "
            "with python, in place of torchrun."
        )
    backend = "nccl" if args.device.type == "cuda" and dist.is_nccl_available() else "gloo"
    # The others wait while rank 0 decodes and scores the frames, which can take a while.
    dist.init_process_group(backend, timeout=timedelta(hours=2))


def _take_gpu(device: torch.device, shared: bool) -> None:
    index = torch.cuda.current_device() if device.index is None else device.index
    index = int(os.environ.get("LOCAL_RANK", index))
    wanted = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1)
    if wanted > (count := torch.cuda.device_count()):
        raise InputError(
            f"{wanted} processes need a GPU each, and this machine has {count}. Pass torchrun "
            f"--nproc-per-node {count}, or use --device cpu."
        )
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device="cuda").add(1).item()  # allocating alone runs no kernel
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}. "
            "Install a build that has (cu126, for a GTX 1080 Ti or a V100), or use --device cpu."
        ) from None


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


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are. Within `on_rank_zero`, it works alone."""
    if _alone.get() or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do some work once, and give every rank its result or its error."""
    rank, world = ranks()
    if world == 1:
        return work()
    token = _alone.set(True)
    try:
        result: list[Any] = [work() if rank == 0 else None]
    except (ValueError, OSError, FloatingPointError) as error:
        result = [error]
    finally:
        _alone.reset(token)
    dist.broadcast_object_list(result)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]
