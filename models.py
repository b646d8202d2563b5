"""The paper's backbones and their recipes (its Table 2); weights in, and a trained model out.

Every backbone takes normalised images (B, 3, size, size) and gives logits (B, K).

>>> model = build("resnet18", num_classes=4)
>>> model(torch.zeros(2, 3, 64, 64)).shape
torch.Size([2, 4])
>>> recipe("mobilenet_v2")
Recipe(optimizer='sgd', lr=0.002, schedule='step', batch_size=64)
"""

import math
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torchvision
from torch import Tensor, nn

FORMAT_VERSION = 2  # of model.pt
TORCHVISION = torchvision.models.list_models(torchvision.models)  # its classifiers' names
MIN_SIZE, MAX_SIZE = 32, 2048
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class InputError(ValueError):
    """As in data.py. Each of the two files also works alone."""


# Recipes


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


def recipe_name(backbone: str) -> str:
    """The row of RECIPES for a backbone: its own, else its family's, else the first."""
    if backbone in RECIPES:
        return backbone
    family = [name for name in RECIPES if name in backbone]
    family += [name for name in reversed(RECIPES) if re.split(r"[_\d]", name)[0] in backbone]
    return family[0] if family and backbone not in OWN_BACKBONES else "convnext_tiny"


def recipe(backbone: str, optimizer: str | None = None) -> Recipe:
    """A backbone's recipe. Another optimizer than the recipe's brings its own learning rate."""
    found = RECIPES[recipe_name(backbone)]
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


def make_optimizer(model: nn.Module, name: str, lr: float) -> torch.optim.Optimizer:
    """A fresh optimizer for the trainable parameters."""
    params = [param for param in model.parameters() if param.requires_grad]
    if name == "adamw":
        return torch.optim.AdamW(params, lr, weight_decay=0.05, fused=True)
    if name == "lars":
        return LARS(params, lr)
    optimizer = torch.optim.SGD(params, lr, momentum=0.9, weight_decay=1e-4, fused=True)
    # Fused SGD fills its momentum in the first step. If the loss scaler skips that step, the
    # momentum is left as uninitialised memory.
    for param in params:
        optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    return optimizer


# Backbones

# Add your own backbone here, and pass its name as --backbone. Its function takes the number of
# classes, and whether to load pretrained weights. With `import timm` above, for example:
#     "my_net": lambda k, pretrained: timm.create_model("resnet34", pretrained, num_classes=k),
OWN_BACKBONES: dict[str, Callable[[int, bool], nn.Module]] = {}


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
    if backbone in OWN_BACKBONES:
        return checked(OWN_BACKBONES[backbone](num_classes, False), backbone, image_size)
    if backbone == "seresnet50":
        return torchvision.models.ResNet(SEBottleneck, [3, 4, 6, 3], num_classes)
    if backbone not in TORCHVISION:
        raise InputError(
            f"--backbone {backbone} is unknown. Pass a torchvision name such as resnet50, a name "
            "in models.OWN_BACKBONES or, with the whole project, timm:NAME."
        )
    if backbone in ("googlenet", "inception_v3"):
        other = "timm:inception_v3" if backbone == "inception_v3" else "another backbone"
        raise InputError(f"--backbone {backbone} returns auxiliary logits too. Use {other}.")
    sized = {"image_size": image_size} if backbone.startswith("vit_") else {}
    if sized and image_size % int(patch := backbone.rpartition("_")[2]):
        raise InputError(f"--image-size {image_size}: {backbone} needs a multiple of {patch}")
    model = torchvision.models.get_model(backbone, num_classes=num_classes, **sized)
    return calm_head(model) if backbone in RECIPES else checked(model, backbone, image_size)


def checked(model: nn.Module, backbone: str, image_size: int) -> nn.Module:
    """The model, if it takes images of this size and gives logits from a last linear layer."""
    try:
        logits = model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{backbone} fails at --image-size {image_size}. Try 224. ({error})"
        ) from error
    if not (heads(model) and isinstance(logits, Tensor)):
        raise InputError(
            f"--backbone {backbone} does not end in a linear layer that returns plain logits. "
            "Choose another."
        )
    return calm_head(model).train()


def normalisation(model: nn.Module) -> tuple[list[float], list[float]]:
    """The mean and deviation that a model expects: ImageNet's, unless it is timm's and says so."""
    config = getattr(model, "pretrained_cfg", {})
    return list(config.get("mean", IMAGENET_MEAN)), list(config.get("std", IMAGENET_STD))


def heads(model: Any) -> list[Any]:
    if not hasattr(model, "get_classifier"):  # not timm's
        return [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # a distilled model has two


def calm_head(model: nn.Module) -> nn.Module:
    """Shrink a new head's initial weights. EfficientNet's are too large for a few classes."""
    for layer in heads(model):
        if isinstance(layer, nn.Linear) and layer.weight.std() > 2 / math.sqrt(layer.in_features):
            nn.init.normal_(layer.weight, std=0.01)
    return model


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


def find_device(name: str | torch.device | None) -> torch.device:
    try:
        best = torch.accelerator.current_accelerator(check_available=True)
        device = torch.device(name or best or "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"--device {name} is not available here (torch {torch.__version__}: {reason}). "
            "Pass cpu, or a GPU that this machine has: cuda, cuda:N or mps."
        ) from None
    return device


def best_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    with torch.cuda.device(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def place(model: Any, device: torch.device) -> None:
    """Move to the device, channels last: that is fastest, but on MPS it breaks batch norm."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    model.to(device, memory_format=layout)


# Weights


def imagenet_weights(backbone: str) -> dict[str, Tensor]:
    if backbone in OWN_BACKBONES:
        return OWN_BACKBONES[backbone](2, True).state_dict()
    if backbone not in TORCHVISION:
        raise InputError(f"{backbone} gets ImageNet weights only with the whole project.")
    default = torchvision.models.get_model_weights(backbone).DEFAULT
    try:  # through the builder, which alone updates the old key names in DenseNet's file
        return torchvision.models.get_model(backbone, weights=default).state_dict()
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(
            f"--weights imagenet: could not get {default} ({error}). Copy {default.url} into "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}, or pass other --weights."
        ) from error


def read_file(path: str | Path) -> dict[str, Any]:
    """Read a dictionary that torch saved, without running any code that it holds."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file. Check the path.")
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        why = error.strerror if isinstance(error, PermissionError) else "cut short, or not weights"
        raise InputError(f"{path} cannot be read ({why}). Restore it, or make it again.") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds no named tensors. Save a state dict instead.")
    return saved


def body(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of `state`, without the head and without batch norm's step counters."""
    layers = heads(model)
    names = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    return {
        name: value
        for name, value in state.items()
        if not name.startswith(names) and not name.endswith("num_batches_tracked")
    }


def fill_body(model: nn.Module, state: dict[str, Tensor], source: str) -> None:
    """Load all but the head, by name."""
    found, wanted = body(model, state), body(model, model.state_dict())
    unfilled = [n for n in wanted if n not in found or found[n].shape != wanted[n].shape]
    # A deeper or richer network (ResNet-34 for ResNet-18) fills every tensor and is still wrong.
    stages = {name.split(".")[0] for name in wanted}
    unused = [name for name in found if name not in wanted]
    if unfilled and all("pos_embed" in name and name in found for name in unfilled):
        raise InputError(f"--weights {source} is for another --image-size. Most ViTs need 224.")
    if unfilled or any(name.split(".")[0] in stages for name in unused):
        raise InputError(
            f"--weights {source} does not fit this backbone. The file lacks {len(unfilled)} of its "
            f"{len(wanted)} tensors, or has them in another shape: {unfilled[:3]}. It has "
            f"{len(unused)} that the backbone lacks: {unused[:3]}. So the weights are for another "
            "network, or for a variant of this one. Pass weights of this very backbone."
        )
    if broken := [name for name in wanted if found[name].isnan().any()]:
        raise InputError(f"--weights {source} holds NaN, as in {broken[0]}. Pass another file.")
    model.load_state_dict({name: found[name] for name in wanted}, strict=False)


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    layout = torch.contiguous_format
    return {k: v.to("cpu", copy=True, memory_format=layout) for k, v in model.state_dict().items()}


@contextmanager
def atomic(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a crash leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        remedy = "Free some space or check the permissions, and repeat the command."
        raise OSError(f"cannot write {path}: {error.strerror or error}. {remedy}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Write tensors and primitives under our format's name and version."""
    with atomic(path) as file:
        try:
            torch.save({"format": "cloe", "version": FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ or error from None
