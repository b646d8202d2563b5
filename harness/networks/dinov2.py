"""DINOv2's weights, which come in three layouts: Meta's own, timm's and that of transformers."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import InputError
from . import backbones

_NAMES = {  # from those of the transformers library to timm's
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.register_tokens": "register_tokens",
    "encoder.layer.": "blocks.",
    "attention.q_proj": "attn.qkv",
    "attention.o_proj": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def from_transformers(tensors: dict[str, Tensor], model: Any, source: str) -> dict[str, Tensor]:
    """DINOv2 as its authors publish it on the hub, under the names of Meta's own files."""
    patches = getattr(model, "patch_embed", None)
    if getattr(patches, "patch_size", None) != (14, 14):
        raise InputError(
            f"--weights {source} does not fit. DINOv2 goes with --backbone "
            "timm:vit_small_patch14_dinov2, or likewise with base or large."
        )
    if (size := model.patch_embed.img_size[0]) % 14:
        raise InputError(f"--image-size {size}: DINOv2 needs a multiple of 14, such as 112 or 224")
    found = {}
    for name, value in tensors.items():
        if re.search(r"\.(key|value|k_proj|v_proj)\.", name):
            continue
        for three in (("query", "key", "value"), ("q_proj", "k_proj", "v_proj")):
            if f".{three[0]}." in name:  # timm has one layer for all three
                parts = [name.replace(three[0], part) for part in three]
                value = torch.cat([tensors[part] for part in parts if part in tensors])
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        found[name] = value
    return found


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
    resample = backbones.hub_library("timm.layers").resample_abs_pos_embed
    found["pos_embed"] = resample(
        positions.float(),
        [size // 14] * 2,
        num_prefix_tokens=0 if "reg_token" in found else 1,
        antialias="reg_token" in found,  # as transformers does
    )
    return found
