"""--freeze: a model's features and last layers, and the heads that train on those features.

Shapes: N frames, B in a batch, F in a procedure, D features and K classes.
"""

import hashlib
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import InputError, data, files, models, train
from ..settings import Settings

_WARM_UP_FRAMES = 500
_BIAS_RATE = 30.0  # how much faster a pooled bias learns. At 1, the head stays at chance.
_OWN_RATE = 0.03  # the learning rate of a grade's own direction, relative to the shared one


def last_layers(model: nn.Module) -> list[Any]:
    """The linear layer, or 1 x 1 convolution, that ends each head. A distilled model has two."""
    linear = (nn.Linear, nn.Conv2d)
    return [
        layer
        for head in models.heads(model)
        for layer in [module for module in head.modules() if isinstance(module, linear)][-1:]
    ]


def backbone_digest(model: nn.Module) -> int:
    """A digest of all weights except those of the last layers."""
    last = {id(param) for layer in last_layers(model) for param in layer.parameters()}
    digest = hashlib.sha256()
    for value in model.state_dict(keep_vars=True).values():
        if id(value) not in last:
            digest.update(value.detach().cpu().numpy().tobytes())
    return files.digest(digest.digest())


def _last_weights(model: nn.Module) -> tuple[Tensor, Tensor]:
    """The last layers as one, (K, D) and (K,). A model with two heads averages them."""
    layers = last_layers(model)
    weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1)
    bias = torch.stack([layer.bias.detach() for layer in layers]).mean(dim=0)
    return weight.cpu() / len(layers), bias.cpu()


def logits(model: nn.Module, features: Tensor) -> Tensor:
    """What the whole model gives the frames that have these features (N, D)."""
    return F.linear(features, *_last_weights(model))


def feature_count(model: nn.Module) -> int:
    return _last_weights(model)[0].shape[1]


@torch.no_grad()
def infer(
    model: nn.Module, images: Tensor, dtype: torch.dtype, tapped: Sequence[nn.Module] = ()
) -> tuple[Tensor, list[Tensor]]:
    """A model's logits (B, K), and on the CPU the features (B, D) of each `tapped` part."""
    found: dict[nn.Module, Tensor] = {}
    thread = threading.get_ident()

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # a server may use one model in several threads
            found[layer] = inputs[0].flatten(1).float()

    layers = [last_layers(part) for part in tapped]
    with ExitStack() as hooks:
        for layer in itertools.chain(*layers):
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            outputs = model(images).float()
    nothing = outputs[:, :0]  # for a model that never calls such a layer
    features = [torch.cat([nothing, *(found[k] for k in own if k in found)], 1) for own in layers]
    return outputs, [values.cpu() for values in features]


def extract(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Tensor:
    with without_tf32():
        return infer(model, images, dtype, [model])[1][0]


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN's convolutions round fp32 to TF32 by default, and a frozen head magnifies that."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def check_head(model: nn.Module, args: Settings) -> None:
    """Refuse a model whose logits are not just its last layers' output."""
    images = torch.rand(1, 3, args.image_size, args.image_size).to(args.device)
    with suppress(RuntimeError, AttributeError), torch.no_grad(), without_tf32():
        whole = model.eval()(images).cpu()
        ours = logits(model, extract(model, images, torch.float32))
        if whole.allclose(ours, 0.01, 0.01, equal_nan=True):  # NaN is the weights' fault
            return
    raise InputError(
        f"--freeze needs a backbone that ends in a linear layer with a bias, and {args.backbone} "
        "does not. Choose another, or leave out --freeze."
    )


def warn_of_precision(precision: str | None) -> None:
    if precision in ("bf16", "fp16"):
        warnings.warn(
            f"a --freeze model magnifies the rounding errors of {precision}, which can change many "
            "of its grades. Leave out --precision, so that it runs in fp32."
        )


class Head(nn.Module):
    """A linear layer on features that are standardised over the training frames.

    Grades are ordered, so they share a direction of severity, which every frame helps to find.
    Each grade also has a direction of its own, which learns more slowly.
    """

    mean: Tensor
    std: Tensor
    basis: Tensor

    def __init__(self, model: nn.Module, training: Tensor, continued: bool) -> None:
        """It starts at zero, or if `continued` as the model's own head."""
        super().__init__()
        std = training.std(dim=0)
        self.register_buffer("mean", training.mean(dim=0))
        # A feature that hardly varies in training must not be blown up where it does.
        self.register_buffer("std", std.clamp(min=max(0.05 * std.mean().item(), 1e-20)))
        weight, bias = _last_weights(model)
        if not continued:
            weight, bias = torch.zeros_like(weight), torch.zeros_like(bias)

        # The basis (K, K + 1) turns the directions (K + 1, D) into the layer's weight (K, D).
        severity = torch.arange(len(bias))[:, None] - (len(bias) - 1) / 2
        self.register_buffer("basis", torch.cat([_OWN_RATE * torch.eye(len(bias)), severity], 1))
        own = weight * self.std / _OWN_RATE
        self.directions = nn.Parameter(torch.cat([own, torch.zeros_like(own[:1])]))
        self.bias = nn.Parameter(bias + weight @ self.mean)

    @torch.no_grad()
    def start_at_prior(self, labels: Tensor) -> None:
        """Set the bias to the log of each class's share of `labels` (N,), each count plus one.

        The bias barely moves in training, so from zero it would treat all grades as equally common.
        """
        counts = labels.bincount(minlength=len(self.bias)) + 1
        self.bias.copy_((counts / counts.sum()).log())

    def forward(self, features: Tensor) -> Tensor:
        return F.linear((features - self.mean) / self.std, self.basis @ self.directions, self.bias)


class PooledHead(Head):
    """For procedure labels: a procedure's P(grade >= k) is the mean of its worst frames'."""

    bias_rate: Tensor

    def __init__(self, model: nn.Module, training: Tensor, continued: bool, share: float) -> None:
        super().__init__(model, training, continued)
        self.share = min(2 * share, 1)
        # Adam moves all parameters at one pace, so a bias that is stored smaller learns faster.
        self.register_buffer("bias_rate", torch.tensor(_BIAS_RATE))
        self.bias.data /= _BIAS_RATE

    def forward(self, features: Tensor) -> Tensor:
        """Log-probabilities (B, K) from features (B, F, D), which are padded with NaN."""
        present = ~features[:, :, :1].isnan()  # (B, F, 1)
        standard = ((features - self.mean) / self.std).nan_to_num()
        logits = F.linear(standard, self.basis @ self.directions, self.bias_rate * self.bias)
        at_least = logits.softmax(dim=2).flip(2).cumsum(dim=2).flip(2)  # (B, F, K)

        worst_first = (at_least * present).sort(dim=1, descending=True).values
        count = (self.share * present.sum(dim=1) - 1e-4).ceil().clamp(min=1)  # (B, 1)
        counted = torch.arange(features.shape[1], device=count.device) < count  # (B, F)
        pooled = (worst_first * counted[:, :, None]).sum(dim=1) / count  # (B, K)
        return (pooled - F.pad(pooled[:, 1:], (0, 1))).clamp(min=1e-7).log()


def warm_up(head: nn.Module, store: data.Store, plan: train.Plan, args: train.Config) -> None:
    """If the first phase is small, train on it several times before its first epoch.

    Otherwise that epoch is only a step or two, and validation could select it by luck.
    """
    optimizer = models.make_optimizer(head, args.optimizer, args.lr)
    scaler = torch.amp.GradScaler(enabled=False)
    train.seed(args.seed, "warm-up")
    for _ in range(_WARM_UP_FRAMES // len(plan.curriculum.indices)):
        order = train.epoch_order(plan, args)
        train.train_epoch(head, optimizer, scaler, store, order, plan.targets, args)


@torch.no_grad()
def whole_weights(model: nn.Module, head: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put a `Head`'s weights into the model, with the standardisation folded in."""
    weight = (head["basis"] @ head["directions"]).double() / head["std"]
    bias = head["bias"] * head.get("bias_rate", 1) - weight @ head["mean"].double()
    layers = last_layers(model)
    parts = weight.split([layer.weight.shape[1] for layer in layers], dim=1)
    for layer, part in zip(layers, parts, strict=True):
        layer.weight.copy_(len(layers) * part.reshape(layer.weight.shape))
        layer.bias.copy_(bias)
    return models.snapshot(model)
