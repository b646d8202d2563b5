"""Quicker kernels on a CPU. Each hands an operation that is slow in torch to oneDNN."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_packed = WeakTensorKeyDictionary()  # by weight: its version, and its copy in oneDNN's layout


@cache
def _mkl_is_slow() -> bool:
    cpus = Path("/proc/cpuinfo")
    amd = cpus.exists() and "AuthenticAMD" in cpus.read_text()
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() < 3:  # a head, which is too small to gain
        return F.linear(input, weight, bias)
    # oneDNN wants weights in a layout of its own, and would rearrange them in every call.
    version = 0 if weight.is_inference() else weight._version
    if weight not in _packed or _packed[weight][0] != version:
        _packed[weight] = version, torch.ops.mkldnn._reorder_linear_weight(weight, 784)
    return torch.ops.mkldnn._linear_pointwise(input, _packed[weight][1], bias, "none", [], "")


class _Redirect(TorchFunctionMode):
    """Within this context, this thread's calls of one torch function go to another."""

    def __init__(self, slow: Any, quick: Any) -> None:
        super().__init__()
        self.slow, self.quick = slow, quick

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.quick if func is self.slow else func)(*args, **(kwargs or {}))


def for_linear_layers(dtype: torch.dtype) -> AbstractContextManager[Any]:
    """For inference on a CPU: run linear layers through oneDNN, where that is quicker.

    torch multiplies fp32 matrices with MKL, which runs at half speed on an AMD CPU with AVX-512.
    """
    quicker = dtype == torch.float32 and torch.backends.mkldnn.is_available() and _mkl_is_slow()
    return _Redirect(F.linear, _linear) if quicker else nullcontext()


class _Depthwise(torch.autograd.Function):
    """A depthwise convolution that keeps the size of its input (B, C, H, W)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return F.conv2d(input, weight, bias, padding=weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        input, weight = ctx.saved_tensors
        (b, c, h, w), padding = input.shape, weight.shape[2] // 2
        of_input = F.conv2d(gradient, weight.flip(2, 3), padding=padding, groups=c)
        # Each plane's weight gradient is that plane, convolved with its output's gradient.
        planes = input.permute(2, 3, 0, 1).reshape(1, h, w, b * c).permute(0, 3, 1, 2)
        each = F.conv2d(planes, gradient.reshape(b * c, 1, h, w), padding=padding, groups=b * c)
        of_weight = each.reshape(b, *weight.shape).float().sum(0)
        return of_input, of_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


def _conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *more: Any, **named: Any
) -> Any:
    as_convnext = ((1, 1), (3, 3), (1, 1), len(weight))  # stride, padding, dilation and groups
    if weight.shape[1:] != (1, 7, 7) or more != as_convnext:
        return F.conv2d(input, weight, bias, *more, **named)
    return _Depthwise.apply(input.bfloat16(), weight.bfloat16(), bias)


class QuickDepthwise(nn.Module):
    """For training in bf16, where torch's weight gradient of ConvNeXt's 7 x 7 layers is slow."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        with _Redirect(F.conv2d, _conv2d) if self.training else nullcontext():
            return self.model(images)
