"""DINOv2's weights, which come in three layouts: Meta's own, timm's and that of transformers."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NAMES = {  # from those of the transformers library to timm's
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer.": "blocks.",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def from_transformers(tensors: dict[str, Tensor], model: Any, source: str) -> dict[str, Tensor]:
    """DINOv2 as its authors publish it on the hub, under timm's names and at the model's size."""
    patches = getattr(model, "patch_embed", None)
    if getattr(patches, "patch_size", None) != (14, 14) or "embeddings.register_tokens" in tensors:
        raise ValueError(
            f"--weights {source} does not fit. DINOv2 without registers goes with --backbone "
            "timm:vit_small_patch14_dinov2, or likewise with base or large."
        )
    if (size := model.patch_embed.img_size[0]) % 14:
        raise ValueError(f"--image-size {size}: DINOv2 needs a multiple of 14, such as 112 or 224")
    found = {}
    for name, value in tensors.items():
        if ".query." in name:  # timm has one layer for all three
            parts = [name.replace("query", part) for part in ("query", "key", "value")]
            value = torch.cat([tensors[part] for part in parts if part in tensors])
        elif ".key." in name or ".value." in name:
            continue
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        found[name] = value
    return found | {"pos_embed": _resized(found["pos_embed"], size // 14)}


def is_dinov2(model: Any) -> bool:
    return "dinov2" in getattr(model, "pretrained_cfg", {}).get("architecture", "")


def fitted(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Meta's or timm's tensors, with position embeddings for the model's size."""
    if not {"pos_embed", "cls_token"} <= tensors.keys():
        return tensors  # loading then names what is missing
    if (size := model.patch_embed.img_size[0]) % 14:
        warnings.warn(
            f"--image-size {size} is no multiple of DINOv2's patch size, 14, so the model ignores "
            f"the last {size % 14} rows and columns of pixels. Use {size // 14 * 14} instead."
        )
    found, positions = dict(tensors), tensors["pos_embed"]
    if "register_tokens" in found:  # Meta's layout. In timm's, cls_token includes its position.
        found["reg_token"] = found.pop("register_tokens")
        found["cls_token"] = found["cls_token"] + positions[:, :1]
        positions = positions[:, 1:]
    return found | {"pos_embed": _resized(positions, size // 14)}


def _resized(positions: Tensor, side: int) -> Tensor:
    """Resize the grid of embeddings (1, n * n, D) as transformers does. A class token may lead."""
    old = math.isqrt(positions.shape[1])
    first, grid = positions[:, : -old * old], positions[:, -old * old :]
    grid = grid.float().mT.unflatten(2, (old, old))  # (1, D, n, n)
    grid = F.interpolate(grid, side, mode="bicubic", align_corners=False)
    return torch.cat([first, grid.flatten(2).mT], dim=1)
