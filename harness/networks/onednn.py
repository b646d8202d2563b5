"""Quicker linear layers for inference on AMD processors.

torch multiplies fp32 matrices with MKL, which runs at half speed on an AMD CPU with AVX-512.
It runs convolutions with oneDNN, which does not. A linear layer is also a 1 x 1 convolution.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


@cache
def _mkl_is_slow() -> bool:
    cpus = Path("/proc/cpuinfo")
    amd = cpus.exists() and "AuthenticAMD" in cpus.read_text()
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() < 3:  # a head, which is too small to gain
        return F.linear(input, weight, bias)
    image = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)  # channels-last
    # Dilation does nothing to a 1 x 1 kernel, but makes torch choose oneDNN on one thread too.
    output = F.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if func is F.linear else func)(*args, **(kwargs or {}))


def for_linear_layers(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Within this context, this thread's linear layers use oneDNN where that is quicker."""
    quicker = device.type == "cpu" and dtype == torch.float32 and _mkl_is_slow()
    return _Redirect() if quicker else nullcontext()
