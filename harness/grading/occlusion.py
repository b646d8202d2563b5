"""Which parts of a frame a model relies on, found by covering each part in turn."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .. import data

SIDE = 512  # of the picture that a person sees, on its longer side
_RED, _BLUE = (215, 25, 25), (30, 100, 220)


def falls(forward: Callable[[Tensor], list[list[float]]], image: Tensor, grade: int) -> Tensor:
    """How far a grade's log-odds fall (S, S) when each part of an image (1, 3, S, S) is covered."""
    size = image.shape[-1]
    covers = torch.zeros(49, 1, size, size)  # a 7 x 7 grid of squares that overlap by half
    for cover, (y, x) in zip(covers, itertools.product(range(7), repeat=2), strict=True):
        cover[:, y * size // 8 : (y + 2) * size // 8, x * size // 8 : (x + 2) * size // 8] = 1
    probs = torch.tensor(forward(torch.cat([image, image * (1 - covers.to(image))])))
    # Log-odds still move where a probability is stuck at 1.
    others = probs[:, torch.arange(probs.shape[1]) != grade].sum(dim=1)
    odds = probs[:, grade].clamp(min=1e-30).log() - others.clamp(min=1e-30).log()
    drops = odds[0] - odds[1:]  # (49,)
    return (drops[:, None, None] * covers[:, 0]).sum(0) / covers[:, 0].sum(0)


def overlay(frame: Image.Image, fall: Tensor) -> Image.Image:
    """The frame under its map. It is grey, since red would not show on mucosa."""
    grey = ImageOps.contain(frame, (SIDE, SIDE)).convert("L").convert("RGB")
    box = data.centre_boxes(torch.tensor([frame.width / frame.height]), len(fall))[0]
    width, height = round(float(box[2]) * grey.width), round(float(box[3]) * grey.height)
    left, top = (grey.width - width) // 2, (grey.height - height) // 2
    scaled = Image.fromarray((fall / fall.abs().max().clamp(min=0.1)).numpy())
    heat = np.asarray(scaled.resize((width, height), Image.Resampling.BILINEAR))[..., None]
    seen, tint = np.asarray(grey)[top : top + height, left : left + width], 0.6 * abs(heat)
    coloured = seen * (1 - tint) + np.where(heat > 0, _RED, _BLUE) * tint
    shown = grey.point(lambda level: level // 3)  # the model does not see the margins
    shown.paste(Image.fromarray(coloured.astype(np.uint8)), (left, top))
    return shown
