"""The CLoE method: the curriculum, the batch mixes and the losses. Needs only torch.

From Ozdemir, Keles and Tanriover 2025, "CLoE: Curriculum Learning on Endoscopic Images for Robust
MES Classification" (arXiv:2508.13280). Sections and tables are that paper's.

The Mayo endoscopic subscore (MES) grades ulcerative colitis from 0 to 3, and dirty frames get
unreliable grades. So a small classifier, trained on ratings of bowel preparation (BBPS), gives
each frame a quality score: its probability of being clean (section 3.1). The grader then trains on
the clean frames, on all frames and on the noisy ones (section 3.2), with ResizeMix (section 3.3).

Shapes: N frames in all, B in a batch, and K grades.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PHASES = ("clean", "all", "noisy")


@dataclass(frozen=True)
class Protocol:
    """How training uses the quality scores."""

    phases: tuple[str, ...] = ("all",)
    weighted: bool = False  # each frame's loss is multiplied by its score
    ordered: bool = False  # each epoch runs from the highest score to the lowest
    shuffled: bool = False  # the scores are first permuted within each grade

    @property
    def needs_scores(self) -> bool:
        return self != Protocol()


PROTOCOLS = {
    "cl": Protocol(PHASES),  # CLoE (section 3.2)
    "std-a": Protocol(),  # ordinary training (Table 9)
    "std-c": Protocol(("clean",)),  # the clean frames alone (Table 9)
    "weighted": Protocol(weighted=True),  # the paper tried and rejected this (section 3.2)
    "ordered": Protocol(ordered=True),  # and this
    "shuffled": Protocol(PHASES, shuffled=True),  # our control: CLoE's phases, blind to quality
}


class Curriculum:
    """Says which frames to train on: the clean ones, then all, then the noisy ones (section 3.2).

    `scores` is (N,). A frame is clean if its score is at least `tau`. A phase ends after
    `patience` epochs in a row without a higher validation accuracy, or after `max_epochs`. To
    resume, build it again with the same arguments, and call `load_state_dict`.

    >>> curriculum = Curriculum([0.9, 0.2, 0.7, 0.4], patience=1)
    >>> curriculum.phase, curriculum.indices
    ('clean', [0, 2])
    >>> curriculum.step(0.6), curriculum.step(0.5)  # the second epoch is no better
    (False, True)
    >>> curriculum.phase, curriculum.indices
    ('all', [0, 1, 2, 3])
    """

    def __init__(
        self,
        scores: Iterable[float],
        tau: float = 0.5,
        patience: int = 5,
        max_epochs: int = 100,
        phases: Sequence[str] = PHASES,
    ) -> None:
        scores = [float(score) for score in scores]
        if not all(0 <= value <= 1 for value in [*scores, tau]):
            raise ValueError("scores and tau must lie between 0 and 1: pass P(clean), not logits")
        if patience < 1 or max_epochs < 1:
            raise ValueError("patience and max_epochs must be at least 1")
        if not phases or not set(phases) <= set(PHASES):
            raise ValueError(f"phases must be chosen from {PHASES}")

        self.subsets = {
            "clean": [i for i, score in enumerate(scores) if score >= tau],
            "all": list(range(len(scores))),
            "noisy": [i for i, score in enumerate(scores) if score < tau],
        }
        # Batch norm and the mixes both need a second frame.
        self.phases = [phase for phase in phases if len(self.subsets[phase]) >= 2]
        counts = f"{len(self.subsets['clean'])} clean and {len(self.subsets['noisy'])} noisy"
        why = f"a phase needs two frames, and tau {tau:g} leaves {counts}"
        if not self.phases:
            raise ValueError(f"nothing to train on: {why}. Change tau or add frames.")
        for phase in phases:
            if phase not in self.phases:
                warnings.warn(f"the {phase} phase is skipped: {why}", stacklevel=2)

        self.sizes = {phase: len(self.subsets[phase]) for phase in self.phases}
        self.patience = patience
        self.max_epochs = max_epochs
        self.finished = 0  # phases that have ended
        self.epoch = 0  # epochs done in this phase
        self.best = -math.inf  # this phase's best accuracy
        self.stale = 0  # epochs since that best
        self.improved = False  # whether the last step set its phase's best
        self.reason = ""  # why the last phase ended

    @property
    def done(self) -> bool:
        return self.finished == len(self.phases)

    @property
    def phase(self) -> str:
        """The current phase; once done, the last one."""
        return self.phases[-1 if self.done else self.finished]

    @property
    def indices(self) -> list[int]:
        """The current phase's frames, as positions in `scores`."""
        return list(self.subsets[self.phase])

    def step(self, accuracy: float) -> bool:
        """Record an epoch's accuracy, or metrics.validation_score. True if that ends the phase."""
        accuracy = float(accuracy)
        if self.done:
            raise RuntimeError("the curriculum is done: check `done` before each epoch")
        if not math.isfinite(accuracy):
            raise ValueError(f"the validation accuracy is {accuracy}, not a finite number")
        self.epoch += 1
        self.improved = accuracy > self.best
        self.best = max(self.best, accuracy)
        self.stale = 0 if self.improved else self.stale + 1

        if self.stale >= self.patience:
            self.reason = f"no better validation result for {self.patience} epoch(s)"
        elif self.epoch >= self.max_epochs:
            self.reason = f"reached the limit of {self.max_epochs} epoch(s)"
        else:
            return False
        self.finished += 1
        self.epoch, self.best, self.stale = 0, -math.inf, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        """The progress so far, as plain values."""
        names = ("sizes", "finished", "epoch", "best", "stale", "improved", "reason")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sizes"] != self.sizes:
            raise ValueError(f"the state's phases have {state['sizes']} frames, not {self.sizes}")
        vars(self).update(state)


def shuffle_within_grades(scores: Tensor, labels: Tensor) -> Tensor:
    """Permute scores (N,) among frames with the same label (N,).

    The phases then keep their sizes and their shares of each grade, but ignore quality.

    >>> shuffle_within_grades(torch.tensor([0.9, 0.1, 0.5]), torch.tensor([0, 0, 1]))[2]
    tensor(0.5000)
    """
    shuffled = scores.clone()
    for grade in labels.unique():
        members = scores[labels == grade]
        shuffled[labels == grade] = members[torch.randperm(len(members))]
    return shuffled


def draw_balanced(labels: Tensor) -> Tensor:
    """Draw positions (N,) in labels (N,), with replacement, each grade being equally likely.

    >>> draw_balanced(torch.tensor([0, 0, 0, 1])).shape
    torch.Size([4])
    """
    weights = 1 / labels.bincount()[labels]
    return torch.multinomial(weights, len(labels), replacement=True)


# The mixes (section 3.3, compared in Table 8) pair each image with a partner from its batch. The
# two targets are averaged, each weighted by its image's share of the pixels. Lambda, the first
# image's share, is drawn on the CPU like the box, so that the loop never waits for a GPU.


def resizemix(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Shrink a whole partner image into a random box. CutMix may cut a lesion off; this cannot.

    Takes float images (B, C, H, W) and soft targets (B, K), and returns new ones.

    >>> images, targets = resizemix(torch.rand(4, 3, 32, 32), torch.eye(4))
    >>> targets.sum(dim=1)
    tensor([1., 1., 1., 1.])
    """
    partner = _draw_partners(images, targets)
    lam = 0.1 + 0.7 * torch.rand(()).item()  # uniform from 0.1 to 0.8, as in MMPretrain
    rows, columns, kept = _draw_box(images, lam)
    mixed = images.clone()
    box = mixed[:, :, rows, columns]
    if box.numel():
        box.copy_(F.interpolate(images, box.shape[2:], mode="bilinear")[partner])
    return mixed, kept * targets + (1 - kept) * targets[partner]


def cutmix(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Replace a random box by the same box of a partner. Images (B, C, H, W), targets (B, K).

    >>> images, targets = cutmix(torch.rand(4, 3, 32, 32), torch.eye(4))
    """
    partner = _draw_partners(images, targets)
    rows, columns, kept = _draw_box(images, lam=torch.rand(()).item())
    mixed = images.clone()
    mixed[:, :, rows, columns] = images[partner, :, rows, columns]
    return mixed, kept * targets + (1 - kept) * targets[partner]


def mixup(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Blend each image with a partner. Images (B, C, H, W), targets (B, K).

    >>> images, targets = mixup(torch.rand(4, 3, 32, 32), torch.eye(4))
    """
    partner = _draw_partners(images, targets)
    lam = torch.distributions.Beta(0.8, 0.8).sample().item()
    return lam * images + (1 - lam) * images[partner], lam * targets + (1 - lam) * targets[partner]


MIXES = {"resizemix": resizemix, "cutmix": cutmix, "mixup": mixup}


def _draw_partners(images: Tensor, targets: Tensor) -> Tensor:
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(f"images must be float (B, C, H, W), not {images.dtype} {images.shape}")
    _check_targets(targets, (len(images), *targets.shape[-1:]))
    return torch.randperm(len(images), device=images.device)


def _draw_box(images: Tensor, lam: float) -> tuple[slice, slice, float]:
    """A box of about 1 - lam of the area, clipped to the image, and the share left outside."""
    spans = []
    inside = 1.0
    for side in images.shape[2:]:
        length = int(side * math.sqrt(1 - lam))
        start = int(torch.randint(side, ())) - length // 2
        span = slice(max(start, 0), min(start + length, side))
        inside *= (span.stop - span.start) / side
        spans.append(span)
    return spans[0], spans[1], 1 - inside


# Both losses are linear in the targets (B, K). Scaling a frame's target row therefore weights
# its loss, and the weight follows the frame's pixels through any mix.


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The paper's loss (section 4.3): the batch's mean, for logits (B, K) and soft targets (B, K).

    >>> cross_entropy(torch.zeros(4, 4), torch.eye(4))  # log 4
    tensor(1.3863)
    """
    _check_targets(targets, logits.shape)
    return -(targets * logits.float().log_softmax(dim=1)).sum(dim=1).mean()


def cdw_cross_entropy(logits: Tensor, targets: Tensor, power: float = 2.0) -> Tensor:
    """Class distance weighted cross-entropy (Polat et al. 2022), in which far mistakes cost more.

    Takes logits (B, K) and soft targets (B, K). The paper does not use it.

    >>> cdw_cross_entropy(torch.zeros(1, 3), torch.eye(3)[:1])  # -(1 + 4) log(2 / 3)
    tensor(2.0273)
    """
    _check_targets(targets, logits.shape)
    grades = torch.arange(logits.shape[1], device=logits.device)
    distance = (grades[:, None] - grades).abs().float()  # (K, K)
    # log(1 - p_i) is taken from the other classes, since 1 - p_i rounds to 0 when p_i is high.
    others = logits.float().log_softmax(dim=1)[:, None, :].masked_fill(distance == 0, -math.inf)
    # A sum, and not a matrix product: autocast would run that in fp16, where the costs overflow.
    costs = (targets[:, :, None] * distance**power).sum(dim=1)  # (B, K)
    return -(costs * others.logsumexp(dim=2)).sum(dim=1).mean()


def _check_targets(targets: Tensor, shape: tuple[int, ...]) -> None:
    # Labels (B,) or (B, 1) would broadcast, and give a wrong result with no error.
    if targets.shape != shape or targets.ndim != 2 or targets.shape[1] < 2:
        raise ValueError(
            f"targets must be (B, K) for K >= 2 classes, with one logit for each, and not "
            f"{tuple(targets.shape)}: pass F.one_hot(labels.flatten(), K).float()"
        )
