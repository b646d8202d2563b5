"""Backbones, the paper's recipes, LARS, weights in, and checkpoints in and out."""

import argparse
import importlib
import json
import math
import pickle
import re
import reprlib
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torchvision
from torch import Tensor, nn

FORMAT_VERSION = 2  # docs/runs.md describes it
ABOUT = ("stage", "backbone", "classes", "image_size", "mean", "std", "tau", "demo")
# Entries that a version 1 checkpoint lacks, with the values that leave its grades as they were.
ADDED: dict[str, Any] = {
    "seen": None,
    "decide": "argmax",
    "trim": False,
    "temperature": 1.0,
    "coverage": 0.9,
    "conformal": None,
}
MIN_SIZE, MAX_SIZE = 32, 2048
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OTHER_WEIGHTS = "Pass --weights FILE, --weights hf:OWNER/NAME, or --weights none for random ones."
MOMENTUM_COPY = r"(?i)(?<![a-z])(momentum|ema|target|key|k|m)(?![a-z])"  # as in encoder_k.


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    schedule: str
    batch_size: int


RECIPES = {  # the paper's Table 2; resnet18 and seresnet50 are our choices
    "convnext_tiny": Recipe("adamw", 2.5e-4, "cosine", 32),
    "vit_b_16": Recipe("adamw", 2.5e-4, "cosine", 32),
    "resnet18": Recipe("adamw", 2.5e-4, "cosine", 32),
    "resnet50": Recipe("sgd", 2e-4, "cosine", 64),
    "seresnet50": Recipe("sgd", 2e-4, "cosine", 64),
    "densenet121": Recipe("sgd", 2e-4, "cosine", 64),
    "efficientnet_b4": Recipe("sgd", 2e-3, "step", 32),
    "mobilenet_v2": Recipe("sgd", 2e-3, "step", 64),
}
OPTIMIZER_RATES = {"adamw": 2.5e-4, "sgd": 2e-3, "lars": 1.6}


def recipe(backbone: str, optimizer: str | None = None) -> Recipe:
    """A backbone's recipe. A timm model takes its family's; another optimizer brings its rate."""
    family = [name for name in RECIPES if name in backbone]
    family += [n for n in reversed(RECIPES) if re.split(r"[_\d]", n)[0] in backbone]
    found = RECIPES[family[0] if family else "convnext_tiny"]
    if optimizer and optimizer != found.optimizer:
        return replace(found, optimizer=optimizer, lr=OPTIMIZER_RATES[optimizer])
    return found


def learning_rate(base: float, schedule: str, epoch: int, epochs: int) -> float:
    """The rate for an epoch, counted from 0 within its phase."""
    if schedule == "step":
        return base * 0.1 ** (epoch // 40)
    return base * (1 + math.cos(math.pi * epoch / epochs)) / 2


class LARS(torch.optim.Optimizer):
    """SGD with momentum, in which every tensor's step is scaled to its norm, as in MMPretrain."""

    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            decay = group["weight_decay"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                w, g = param.norm(), param.grad.norm()
                trust = torch.where((w > 0) & (g > 0), 0.001 * w / (g + decay * w), 1.0)
                update = trust * (param.grad + decay * param)
                if not self.state[param]:
                    self.state[param]["velocity"] = torch.zeros_like(param)
                velocity = self.state[param]["velocity"].mul_(group["momentum"]).add_(update)
                param.sub_(velocity, alpha=group["lr"])


def make_optimizer(
    model: nn.Module, name: str, lr: float, saved: dict[str, Any] | None = None
) -> torch.optim.Optimizer:
    """An optimizer for the trainable parameters: fresh, or continuing from `saved`."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer: torch.optim.Optimizer
    if name == "adamw":
        optimizer = torch.optim.AdamW(params, lr, weight_decay=0.05, fused=True)
    elif name == "sgd":
        optimizer = torch.optim.SGD(params, lr, momentum=0.9, weight_decay=1e-4, fused=True)
    elif name == "lars":
        optimizer = LARS(params, lr)
    else:
        raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(OPTIMIZER_RATES)}")
    if saved:
        optimizer.load_state_dict(saved)
        # Fused kernels walk raw memory: state in another layout would update the wrong weights.
        for param, state in optimizer.state.items():
            for key, value in state.items():
                if value.ndim > 1:
                    state[key] = torch.empty_like(param).copy_(value)
    if name == "sgd":
        # Fused SGD fills its momentum in the first step. If the loss scaler skips that step, the
        # momentum is left as uninitialised memory.
        for param in params:
            optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
    return optimizer


class SEBottleneck(torchvision.models.resnet.Bottleneck):
    """ResNet's block, with a squeeze-and-excitation before the residual sum."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.bn3.num_features
        self.se = torchvision.ops.SqueezeExcitation(width, width // 16)

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.se(self.bn3(self.conv3(out)))
        return torch.relu(out + (x if self.downsample is None else self.downsample(x)))


def build(backbone: str, num_classes: int, image_size: int = 224) -> nn.Module:
    """A backbone with random weights and a head for `num_classes`."""
    if backbone.startswith("timm:"):
        return _timm_model(backbone, num_classes, image_size, pretrained=False)
    if backbone not in RECIPES:
        raise ValueError(f"--backbone {backbone}: choose from {', '.join(RECIPES)} or timm:NAME")
    if backbone == "seresnet50":
        return torchvision.models.ResNet(SEBottleneck, [3, 4, 6, 3], num_classes)
    if backbone == "vit_b_16":
        if image_size % 16:
            raise ValueError(f"--image-size {image_size}: {backbone} needs a multiple of 16")
        return torchvision.models.vit_b_16(num_classes=num_classes, image_size=image_size)
    return _calm_head(torchvision.models.get_model(backbone, num_classes=num_classes))


def _timm_model(backbone: str, num_classes: int, image_size: int, pretrained: bool) -> nn.Module:
    timm, name = _hub_library("timm"), backbone.removeprefix("timm:")
    try:
        config = timm.models.get_pretrained_cfg(name)
        sized = {"img_size": image_size} if config and config.fixed_input_size else {}
        model = _calm_head(timm.create_model(name, pretrained, num_classes=num_classes, **sized))
        model.eval()(torch.zeros(1, 3, image_size, image_size))  # some need a larger input
        return model.train()
    except Exception as error:  # timm and the hub raise many kinds
        remedy = f"Check the name and --image-size. {OTHER_WEIGHTS if pretrained else ''}"
        raise ValueError(f"--backbone {backbone}: {_reason(error)}\n{remedy}") from error


def _heads(model: Any) -> list[Any]:
    if not hasattr(model, "get_classifier"):  # not timm's
        return [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # a distilled model has two


def head(model: Any) -> nn.Module:
    """The layer that turns features into logits."""
    return _heads(model)[0]


def _calm_head(model: nn.Module) -> nn.Module:
    """EfficientNets scale a new head by its number of outputs, which suits only many classes."""
    for layer in _heads(model):
        if isinstance(layer, nn.Linear) and layer.weight.std() > 2 / math.sqrt(layer.in_features):
            nn.init.normal_(layer.weight, std=0.01)
    return model


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def place(model: Any, device: torch.device) -> None:
    """Move to the device, channels last: that is fastest, but on MPS it breaks batch norm."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    model.to(device, memory_format=layout)


def fold_batch_norm(model: nn.Module) -> None:
    """For inference, merge each batch norm into the convolution before it.

    This needs a module's children to run in the order of their declaration. They do in the
    backbones of RECIPES, but not in all of timm's.
    """
    for parent in list(model.modules()):
        for (name, conv), (next_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, next_name, nn.Identity())


def freeze_early_blocks(model: Any, train_blocks: int) -> None:
    """In a ViT, train only the last blocks and what follows them. Other models are left alone."""
    if isinstance(model, torchvision.models.VisionTransformer):
        blocks = list(model.encoder.layers)
    elif hasattr(model, "blocks") and (hasattr(model, "patch_embed") or hasattr(model, "embeds")):
        blocks = list(model.blocks)  # timm's ViT, DeiT, DINO, BEiT, EVA and their kin
    else:
        return
    if train_blocks < len(blocks):
        last_frozen = list(blocks[-train_blocks - 1].parameters())[-1]
        for param in model.parameters():  # these come in forward order
            param.requires_grad_(False)
            if param is last_frozen:
                break


def pretrained(
    backbone: str, num_classes: int, image_size: int = 224, weights: str = "imagenet"
) -> tuple[nn.Module, dict[str, Any]]:
    """A backbone holding `weights` under a new head, and their `source`, `mean` and `std`."""
    if weights == "imagenet" and backbone.startswith("timm:"):
        model: Any = _timm_model(backbone, num_classes, image_size, pretrained=True)
        source = model.pretrained_cfg.get("hf_hub_id") or backbone
        return model, _describe(source, model.pretrained_cfg)
    if weights == "imagenet" and backbone == "seresnet50":
        weights = "hf:timm/seresnet50.a1_in1k"

    model = build(backbone, num_classes, image_size)
    if weights == "none":
        return model, _describe("none (random)", getattr(model, "pretrained_cfg", {}))
    config: dict[str, Any] = {}  # what the weights say about themselves
    if weights == "imagenet":
        weights, state = _torchvision_weights(backbone)
    elif weights.startswith("hf:"):
        state, config = _hub_weights(weights.removeprefix("hf:"))
    else:
        state = read_tensors(Path(weights))
        if state.get("format") == "cloe":
            config = state
            if state.get("backbone", backbone) != backbone:
                weights += f" (a {state['backbone']})"
            warnings.warn(
                f"--weights takes only the backbone of {weights}, and starts a new head. To "
                "continue from the whole model, pass it as --checkpoint."
            )
    count = load_backbone(model, state, weights)
    return model, _describe(f"{weights} ({count} tensors loaded)", config)


def _describe(source: str, config: dict[str, Any]) -> dict[str, Any]:
    mean, std = config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD)
    check_entries(f"--weights {source}", {"mean": mean, "std": std})
    return {"source": source, "mean": list(mean), "std": list(std)}


def _torchvision_weights(backbone: str) -> tuple[str, dict[str, Any]]:
    default = torchvision.models.get_model_weights(backbone).DEFAULT
    try:  # through the builder, which alone mends the old key names in DenseNet's file
        return str(default), torchvision.models.get_model(backbone, weights=default).state_dict()
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(
            f"--weights imagenet: could not get {default}: {_reason(error)}\n"
            f"Copy {default.url} into {Path(torch.hub.get_dir(), 'checkpoints')}, or choose other "
            f"weights. {OTHER_WEIGHTS} The hub has hf:timm/resnet18.a1_in1k for resnet18 and "
            "hf:timm/resnet50.a1_in1k for resnet50."
        ) from error


def _hub_weights(repo: str) -> tuple[dict[str, Any], dict[str, Any]]:
    hub = _hub_library("huggingface_hub")
    try:
        path = hub.hf_hub_download(repo, "model.safetensors")
        try:
            config = json.loads(Path(hub.hf_hub_download(repo, "config.json")).read_bytes())
        except hub.errors.EntryNotFoundError:  # the weights state no normalisation of their own
            config = {}
    except Exception as error:  # the hub's HTTP client has kinds of its own
        raise OSError(
            f"--weights hf:{repo}: could not get its model.safetensors: {_reason(error)}\n"
            f"Check the name and the network. {OTHER_WEIGHTS}"
        ) from error
    return read_tensors(Path(path)), config.get("pretrained_cfg", {})


def _hub_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this needs {name}, from the hub extra: pip install '.[hub]'") from error


def _reason(error: Exception) -> str:
    """A library's message on one line. The hub puts its advice, such as to log in, at the end."""
    return " ".join(str(error).split()) or type(error).__name__


def _flatten(saved: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """A file's tensors by dotted name, through any dictionaries that contain them."""
    tensors = {}
    for key, value in saved.items():
        # DistributedDataParallel and torch.compile each add a level to the names.
        name = re.sub(r"(?<![^.])(module|_orig_mod)\.", "", f"{prefix}{key}.")
        if isinstance(value, Tensor):
            tensors[name[:-1]] = value
        elif isinstance(value, dict):
            tensors |= _flatten(value, name)
    return tensors


def _find_prefix(tensors: dict[str, Tensor], wanted: dict[str, Tensor], source: str) -> str:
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
        raise ValueError(
            f"--weights {source} holds this backbone only as a momentum copy ({best[0]}). To use "
            "it all the same, save its tensors without that prefix."
        )
    # The outermost wins, then one that is called a backbone, and then DINO's teacher.
    online.sort(
        key=lambda p: (p.count("."), not re.search("backbone|encoder", p), "teacher" not in p)
    )
    if others := [p for p in online[1:] if not all(map(torch.equal, fits[p], fits[online[0]]))]:
        warnings.warn(
            f"--weights {source} holds several backbones: {online[0]!r} is used, not {others}"
        )
    return online[0] if online else ""


def load_backbone(model: Any, saved: dict[str, Any], source: str) -> int:
    """Fill all but the head, by name, from a file's contents. Returns the number of tensors."""
    classifiers = _heads(model)
    heads = tuple(f"{name}." for name, module in model.named_modules() if module in classifiers)

    def body(state: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        inside = {
            n.removeprefix(prefix): value for n, value in state.items() if n.startswith(prefix)
        }
        return {
            name: value
            for name, value in inside.items()
            if not name.startswith(heads)
            and not name.endswith("num_batches_tracked")  # a counter that old files lack
        }

    tensors, wanted = _flatten(saved), body(model.state_dict())
    found = body(tensors, _find_prefix(tensors, wanted, source))
    for name in {"encoder.pos_embedding", "pos_embed"} & found.keys() & wanted.keys():
        found[name] = _resize_positions(found[name], wanted[name].shape[1])

    unfilled = [n for n in wanted if n not in found or found[n].shape != wanted[n].shape]
    # A deeper or richer network (ResNet-34 for ResNet-18) fills every tensor and is still wrong.
    stages = {name.split(".")[0] for name in wanted}
    unused = [name for name in found if name not in wanted]
    if unfilled or any(name.split(".")[0] in stages for name in unused):
        raise ValueError(
            f"--weights {source} does not fit this backbone.\n"
            f"  missing or of another shape: {len(unfilled)} of {len(wanted)} {unfilled[:3]}\n"
            f"  only in the file: {len(unused)} {unused[:3]}\n"
            "Pass the --backbone that these weights were trained with. The tensors must have that "
            "model's names in torchvision, or in timm for timm:NAME."
        )
    if broken := [name for name in wanted if found[name].isnan().any()]:
        raise ValueError(f"--weights {source} holds NaN, as in {broken[0]}. Pass another file.")
    model.load_state_dict({name: found[name] for name in wanted}, strict=False)
    return len(wanted)


def _resize_positions(embedding: Tensor, tokens: int) -> Tensor:
    """Interpolate a ViT's position embeddings (1, 1 + n * n, D) to another number of tokens."""
    old, new = math.isqrt(embedding.shape[1] - 1), math.isqrt(tokens - 1)
    if (old * old + 1, new * new + 1) != (embedding.shape[1], tokens):
        return embedding  # not a class token and a square grid: the shape check decides
    state = OrderedDict({"encoder.pos_embedding": embedding.float()})
    resized = torchvision.models.vision_transformer.interpolate_embeddings(new, 1, state)
    return resized["encoder.pos_embedding"]


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a .safetensors or torch file without running any code that it holds."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file. Check the path.")
    safe = _hub_library("safetensors.torch") if path.suffix.lower() == ".safetensors" else None
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its flags
            saved = safe.load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"{path} holds a Python object ({found[1]}), and loading that could run code.\n"
                "If you trust the file, extract its state dict, and pass the result:\n"
                "  saved = torch.load(FILE, 'cpu', weights_only=False)\n"
                "  torch.save(saved['state_dict'], 'weights.pth')"
            ) from error
        why = error.strerror if isinstance(error, PermissionError) else "cut short, or not weights"
        raise ValueError(f"{path} cannot be read ({why}). Restore it, or make it again.") from error
    if not isinstance(saved, dict):
        raise ValueError(f"{path} holds no named tensors. Save a state dict instead.")
    return saved


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    layout = torch.contiguous_format
    return {k: v.to("cpu", copy=True, memory_format=layout) for k, v in model.state_dict().items()}


def save_checkpoint(file: BinaryIO, contents: dict[str, Any]) -> None:
    """Write tensors and primitives under our format's name and version."""
    try:
        torch.save({"format": "cloe", "version": FORMAT_VERSION, **contents}, file)
    except RuntimeError as error:  # torch hides a full disk behind an error of its own
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read_checkpoint(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Read a file that `save_checkpoint` wrote, and check that it has `keys`."""
    saved = read_tensors(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            if archive.testzip():
                raise ValueError(f"{path} is damaged inside. Restore it, or train it again.")
    if saved.get("format") != "cloe" or not isinstance(saved.get("version"), int):
        raise ValueError(
            f"{path} is not a CLoE checkpoint. Pass a run's model.pt; weights from elsewhere "
            "go to --weights."
        )
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format version {saved['version']}, and this CLoE reads up to "
            f"{FORMAT_VERSION}. Upgrade CLoE."
        )
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"{path} lacks {', '.join(missing)}. Use the file as its run wrote it.")
    return saved


def read_model(path: str | Path) -> dict[str, Any]:
    """The entries of a run's model.pt."""
    if Path(path).is_dir() or Path(path).name == "last.pt":
        folder = Path(path) if Path(path).is_dir() else Path(path).parent
        found = min(folder.glob("fold-*/model.pt"), default=folder / "model.pt")
        raise ValueError(f"{path} is not a trained model. Pass one, such as {found}.")
    about = read_checkpoint(Path(path), [*ABOUT, "state_dict"])
    about |= {key: value for key, value in ADDED.items() if key not in about}
    check_entries(str(path), about)
    if about["stage"] == "quality" and about["classes"] != ["noisy", "clean"]:
        raise ValueError(f"{path}: a quality model's classes are noisy, clean. Restore the file.")
    # The head is among the tensors. Without this check, a long list would take gigabytes to build.
    if not any(
        value.shape[:1] == (len(about["classes"]),) for value in about["state_dict"].values()
    ):
        raise ValueError(f"{path}: its tensors do not fit its classes. Restore the file.")
    return about


def check_entries(
    source: str, entries: dict[str, Any], remedy: str = " Restore the file as it was written."
) -> None:
    def number(value: Any, low: float, high: float) -> bool:
        return isinstance(value, int | float) and low <= value <= high

    def colour(values: Any, low: float) -> bool:
        three = isinstance(values, list | tuple) and len(values) == 3
        return three and all(number(value, low, 1) for value in values)

    def labels(values: Any) -> bool:
        alike = isinstance(values, list) and {type(value) for value in values} in ({int}, {str})
        return alike and len(set(values)) == len(values) > 1

    def tensors(values: Any) -> bool:
        return isinstance(values, dict) and all(
            isinstance(value, Tensor) and not value.isnan().any() for value in values.values()
        )

    def rising(values: Any) -> bool:
        flat = isinstance(values, Tensor) and values.ndim == 1
        return flat and bool((values.diff() >= 0).all() and values.isfinite().all())

    rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "stage": ("quality or mes", lambda v: v in ("quality", "mes")),
        "backbone": (
            "a --backbone",
            lambda v: isinstance(v, str) and (v in RECIPES or v[:5] == "timm:"),
        ),
        "classes": ("two or more different grades", labels),
        "image_size": (
            f"from {MIN_SIZE} to {MAX_SIZE}",
            lambda v: type(v) is int and number(v, MIN_SIZE, MAX_SIZE),
        ),
        "mean": ("three numbers from 0 to 1", lambda v: colour(v, 0)),
        "std": ("three numbers above 0, up to 1", lambda v: colour(v, 1e-6)),
        "tau": ("from 0 to 1", lambda v: number(v, 0, 1)),
        "demo": ("true or false", lambda v: isinstance(v, bool)),
        "seen": (
            "digests by split",
            lambda v: v is None or tensors(v) and set(v) == {"train", "val"},
        ),
        "decide": ("argmax or median", lambda v: v in ("argmax", "median")),
        "trim": ("true or false", lambda v: isinstance(v, bool)),
        "temperature": ("from 0.01 to 100", lambda v: number(v, 0.01, 100)),
        "coverage": ("from 0 to 1", lambda v: number(v, 0, 1)),
        "conformal": ("a sorted tensor of scores", lambda v: v is None or rising(v)),
        "state_dict": ("tensors of finite numbers", tensors),
    }
    for key, (expected, holds) in rules.items():
        if key in entries and not holds(entries[key]):
            found = "" if isinstance(entries[key], dict) else f", not {reprlib.repr(entries[key])}"
            raise ValueError(f"{source}: its {key} must be {expected}{found}.{remedy}")


def _offline(backbone: str, path: str | Path) -> str:
    """The name under which a backbone builds with no network. A hub's needs its config.json."""
    on_hub = re.fullmatch(r"(?is)timm:hf[-_]hub:(.*)", backbone)
    if not on_hub:
        return backbone
    repo, _, revision = on_hub[1].partition("@")
    hub = _hub_library("huggingface_hub")
    config = hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
    if not isinstance(config, str):
        pinned = f" --revision {revision}" if revision else ""
        raise ValueError(
            f"{path} needs the configuration of {repo}, and loading a model downloads nothing. "
            f"If you trust that repository, fetch it once: hf download {repo} config.json{pinned}"
        )
    return f"timm:local-dir:{Path(config).parent}"


def load_model(path: str | Path) -> tuple[nn.Module, dict[str, Any]]:
    """A run's model.pt as a model in evaluation mode, and the checkpoint's other entries."""
    about = read_model(path)
    model = build(_offline(about["backbone"], path), len(about["classes"]), about["image_size"])
    try:
        model.load_state_dict(about.pop("state_dict"))
    except RuntimeError as error:
        raise ValueError(
            f"{path}: its tensors do not fit {about['backbone']}. Use the file as its run wrote "
            "it, with the library versions in that run's config.json."
        ) from error
    return model.eval(), about
