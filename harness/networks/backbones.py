"""Building a backbone: one of models.py's, or one of timm's."""

import importlib
from typing import Any

import torch
from torch import nn

from .. import InputError, models


def hub_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}, from the hub extra: pip install '.[hub]'") from error


def build(
    backbone: str, num_classes: int, image_size: int = 224, pretrained: bool = False
) -> nn.Module:
    """`models.build`, which here also takes timm:NAME. Only timm's can come `pretrained`."""
    if not backbone.startswith("timm:"):
        return models.build(backbone, num_classes, image_size)
    timm, name = hub_library("timm"), backbone.removeprefix("timm:")
    try:
        config = timm.models.get_pretrained_cfg(name)
        sized = {"img_size": image_size} if config and config.fixed_input_size else {}
        model = timm.create_model(name, pretrained, num_classes=num_classes, **sized)
        models.calm_head(model)
        model.eval()(torch.zeros(1, 3, image_size, image_size))  # some need a larger input
        return model.train()
    except Exception as error:  # timm and the hub raise many kinds
        remedy = f"Check the name and --image-size. {OTHER_WEIGHTS if pretrained else ''}"
        raise InputError(f"--backbone {backbone}: {reason(error)}\n{remedy}") from error


OTHER_WEIGHTS = "Pass --weights FILE, --weights hf:OWNER/NAME, or --weights none for random ones."


def reason(error: Exception) -> str:
    """A library's message on one line. The hub puts its advice, such as to log in, at the end."""
    return " ".join(str(error).split()) or type(error).__name__
