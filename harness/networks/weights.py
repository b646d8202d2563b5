"""Other people's weights: timm's, the hub's, and files of any layout."""

import json
import math
import re
import warnings
from collections import OrderedDict, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchvision
from torch import Tensor, nn

from .. import InputError, models
from . import backbones, checkpoints, dinov2

MOMENTUM_COPY = r"(?i)(?<![a-z])(momentum|ema|target|key|k|m)(?![a-z])"  # as in encoder_k.
_ON_THE_HUB = {  # timm's ImageNet weights for the same architectures
    "convnext_tiny": "convnext_tiny.fb_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit_b_16": "vit_base_patch16_224",
}


def pretrained(
    backbone: str,
    num_classes: int,
    image_size: int = 224,
    weights: str = "imagenet",
    *,
    normalised: bool = False,
) -> tuple[nn.Module, dict[str, Any]]:
    """A backbone holding `weights` under a new head, and their `source`, `mean` and `std`.

    `normalised` says that the caller has a mean and a deviation of its own.
    """
    if weights == "imagenet" and backbone.startswith("timm:"):
        model: Any = backbones.build(backbone, num_classes, image_size, pretrained=True)
        source = model.pretrained_cfg.get("hf_hub_id") or backbone
        return model, _describe(source, model.pretrained_cfg)
    if weights == "imagenet" and backbone == "seresnet50":
        weights = "hf:timm/seresnet50.a1_in1k"

    model = backbones.build(backbone, num_classes, image_size)
    if weights == "none":
        return model, _describe("none (random)", getattr(model, "pretrained_cfg", {}))
    config: dict[str, Any] = {}  # what the weights say about themselves
    if weights == "imagenet":
        weights, state = _imagenet_weights(backbone)
        config = getattr(model, "pretrained_cfg", {})  # one of OWN_BACKBONES may be timm's
    elif weights.startswith("hf:"):
        state, config = _hub_weights(weights.removeprefix("hf:"), normalised)
    else:
        state = checkpoints.read_tensors(Path(weights))
        if state.get("format") == "cloe":
            config = state
            warnings.warn(
                f"--weights takes only the backbone of {weights}, and starts a new head. To "
                "continue from the whole model, pass it as --checkpoint."
            )
    try:
        count = load_backbone(model, state, weights)
    except ValueError as error:
        if (own := config.get("backbone", backbone)) != backbone:  # one of our checkpoints
            raise InputError(
                f"--weights {weights} does not fit {backbone}. Pass --backbone {own}"
            ) from error
        if weights.startswith("hf:timm/") and not backbone.startswith("timm:"):
            raise InputError(
                f"--weights {weights} does not fit {backbone}. Those are timm's weights: pass "
                f"--backbone timm:{weights[8:]} and no --weights."
            ) from error
        raise
    if not (normalised or "mean" in config):
        _refuse_unknown_normalisation(model, backbone, weights)
    return model, _describe(f"{weights} ({count} tensors loaded)", config)


def _refuse_unknown_normalisation(model: nn.Module, backbone: str, source: str) -> None:
    mean, std = models.normalisation(model)
    if (mean, std) != (models.IMAGENET_MEAN, models.IMAGENET_STD):
        flags = f"--mean {' '.join(map(str, mean))} --std {' '.join(map(str, std))}"
        raise InputError(
            f"--weights {source} does not say how inputs must be normalised, and timm's own "
            f"weights for {backbone} do not use ImageNet's values. For timm's, pass {flags}. For "
            "ImageNet's, pass --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225."
        )


def _describe(source: str, config: dict[str, Any]) -> dict[str, Any]:
    mean, std = config.get("mean", models.IMAGENET_MEAN), config.get("std", models.IMAGENET_STD)
    checkpoints.check_entries(f"--weights {source}", {"mean": mean, "std": std})
    return {"source": source, "mean": list(mean), "std": list(std)}


def _imagenet_weights(backbone: str) -> tuple[str, dict[str, Any]]:
    try:
        tensors = models.imagenet_weights(backbone)
    except OSError as error:
        on_hub = _ON_THE_HUB.get(backbone, "NAME")  # timm has its own name for many networks
        raise OSError(
            f"{error}\nIf the Hugging Face hub can be reached, use timm's version of this network: "
            f"--backbone timm:{on_hub}\n{backbones.OTHER_WEIGHTS}"
        ) from error
    if backbone in models.OWN_BACKBONES:
        return backbone, tensors
    return str(torchvision.models.get_model_weights(backbone).DEFAULT), tensors


def _hub_weights(repo: str, normalised: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    hub = backbones.hub_library("huggingface_hub")
    try:
        path = hub.hf_hub_download(repo, "model.safetensors")
    except Exception as error:  # the hub's HTTP client has kinds of its own
        raise OSError(
            f"--weights hf:{repo}: could not get its model.safetensors: "
            f"{backbones.reason(error)}\nCheck the name and the network. {backbones.OTHER_WEIGHTS}"
        ) from error
    config = {}
    try:
        config = json.loads(Path(hub.hf_hub_download(repo, "config.json")).read_bytes())
    except Exception as error:
        # The cache records the hub's answer that there is no such file, as an object.
        cached = hub.try_to_load_from_cache(repo, "config.json")
        absent = isinstance(error, hub.errors.RemoteEntryNotFoundError)
        if isinstance(cached, str | None) and not (absent or normalised):
            raise OSError(
                f"--weights hf:{repo}: could not get its config.json, which gives its "
                f"normalisation: {backbones.reason(error)}\n"
                "Go online once, or pass --mean and --std."
            ) from error
    return checkpoints.read_tensors(Path(path)), config.get("pretrained_cfg", {})


def _unwrapped(name: str) -> str:
    """DistributedDataParallel and torch.compile each add a level to the names."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name)


def _flatten(saved: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """A file's tensors by dotted name, through any dictionaries that contain them."""
    tensors = {}
    for key, value in saved.items():
        name = _unwrapped(f"{prefix}{key}.")
        if isinstance(value, Tensor):
            tensors[name[:-1]] = value
        elif isinstance(value, dict):
            tensors |= _flatten(value, name)
    return tensors


def _find_prefix(tensors: dict[str, Tensor], wanted: set[str], source: str) -> str:
    """The prefix under which the most wanted names lie. A momentum copy is never chosen."""
    fits = defaultdict(list)
    for name, value in tensors.items():
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
            if name[start:] in wanted:
                fits[name[:start]].append(value)
    most = max(map(len, fits.values()), default=0)
    best = [prefix for prefix, values in fits.items() if len(values) == most]
    online = [prefix for prefix in best if not re.search(MOMENTUM_COPY, prefix)]
    if best and not online:
        raise InputError(
            f"--weights {source} holds this backbone only as a moving average of the weights "
            f"({best[0]}). To use it anyway, save its tensors without that prefix."
        )
    # The outermost wins, then one that is called a backbone, and then DINO's teacher.
    online.sort(
        key=lambda p: (p.count("."), not re.search("backbone|encoder", p), "teacher" not in p)
    )
    if others := [p for p in online[1:] if not all(map(torch.equal, fits[p], fits[online[0]]))]:
        warnings.warn(
            f"--weights {source} holds several backbones: {online[0]!r} is used, not {others}"
        )
    # If no name fits, they may be another library's, which timm's filter knows.
    wrappers = (p for p in ("model.", "state_dict.") if any(n.startswith(p) for n in tensors))
    return online[0] if online else next(wrappers, "")


def load_backbone(model: Any, saved: dict[str, Any], source: str) -> int:
    """Fill all but the head, by name, from a file's contents. Returns the number of tensors."""
    tensors, wanted = _flatten(saved), models.body(model, model.state_dict())
    if "encoder.layer.0.layer_scale1.lambda1" in tensors:
        tensors = dinov2.from_transformers(tensors, model, source)
    prefix = _find_prefix(tensors, set(map(_unwrapped, wanted)), source)
    found = {n.removeprefix(prefix): value for n, value in tensors.items() if n.startswith(prefix)}
    full_names = {_unwrapped(name): name for name in model.state_dict()}  # some have a `module`
    found = {full_names.get(name, name): value for name, value in found.items()}
    if found.keys() & {"register_tokens", "reg_token"} and "reg_token" not in wanted:
        raise InputError(
            f"--weights {source} has register tokens, and this backbone has none. Pass a backbone "
            "with registers, such as --backbone timm:vit_small_patch14_reg4_dinov2."
        )
    if dinov2.is_dinov2(model):
        found = dinov2.fitted(found, model)
    if timms_filter := _timms_filter(model):
        with suppress(KeyError, RuntimeError, AssertionError):  # the misfits are named below
            found = timms_filter(dict(found), model)
    elif (name := "encoder.pos_embedding") in found.keys() & wanted.keys():
        found[name] = _resize_positions(found[name], wanted[name].shape[1])
    models.fill_body(model, found, source)
    return len(wanted)


def _timms_filter(model: Any) -> Any:
    """The function by which timm renames and resizes this model's weights, if it has one.

    Its arguments depend on the variant, and timm shows them only to its own loader.
    """
    if not (name := getattr(model, "pretrained_cfg", {}).get("architecture")):
        return None
    with patch("timm.models._builder.load_pretrained") as loader, torch.random.fork_rng([]):
        backbones.hub_library("timm").create_model(name, pretrained=True)
    return loader.call_args and loader.call_args.kwargs.get("filter_fn")


def _resize_positions(embedding: Tensor, tokens: int) -> Tensor:
    """Interpolate a ViT's position embeddings (1, 1 + n * n, D) to another number of tokens."""
    old, new = math.isqrt(embedding.shape[1] - 1), math.isqrt(tokens - 1)
    if (old * old + 1, new * new + 1) != (embedding.shape[1], tokens):
        return embedding  # not a class token and a square grid: the shape check decides
    state = OrderedDict({"encoder.pos_embedding": embedding.float()})
    resized = torchvision.models.vision_transformer.interpolate_embeddings(new, 1, state)
    return resized["encoder.pos_embedding"]
