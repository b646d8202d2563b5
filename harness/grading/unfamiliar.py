"""A frame's distance from the training frames: over 1, the model has seen nothing like it.

It is the squared Mahalanobis distance of features of unit length (as in arXiv:2505.18032), divided
by its 99th percentile on the validation frames. Shapes: N frames, D features, M directions.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runs.records import Row

MOST_FRAMES = 2000  # of training, to fit on
FEWEST_FRAMES = 20  # of validation, to set the scale
_MOST_FEATURES = 7000  # so that the statistics take under 2 MB
# `mean` (D,), `directions` (M, D), their `variances` (M,), the variance of the `rest`, and `scale`.
Statistics = dict[str, Tensor]
UNCHECKED = "This model cannot flag unfamiliar frames, so it grades whatever it is shown."


def obstacle(training: Tensor, validation: Tensor) -> str:
    """Why these features (N, D) cannot give a distance, if they cannot."""
    if len(validation) < FEWEST_FRAMES:
        return f"that needs {FEWEST_FRAMES} validation frames, and there are {len(validation)}"
    if len(training) < 2 or not 2 <= training.shape[1] <= _MOST_FEATURES:
        return "it has too few training frames, or its features are unsuitable"
    return ""


def fit(training: Tensor, validation: Tensor) -> Statistics:
    unit = F.normalize(training.double(), dim=1)
    frames, width = unit.shape
    count = min(64, frames // 4, width - 1)
    _, singular, directions = torch.linalg.svd(unit - unit.mean(dim=0), full_matrices=False)
    variances = singular**2 / (frames - 1)
    fitted = {
        "mean": unit.mean(dim=0),
        "directions": directions[:count],
        "variances": variances[:count].clamp(min=1e-12),
        "rest": (variances[count:].sum() / (width - count)).clamp(min=1e-12),
        "scale": torch.tensor(1.0),
    }
    fitted = {name: value.float().contiguous() for name, value in fitted.items()}
    return fitted | {"scale": _distance(validation, fitted).quantile(0.99).clamp(min=1e-12).float()}


def _distance(features: Tensor, fitted: Statistics) -> Tensor:
    centred = F.normalize(features.double(), dim=1) - fitted["mean"]
    along = centred @ fitted["directions"].double().T  # (N, M)
    rest = (centred - along @ fitted["directions"].double()).square().sum(dim=1)
    return ((along**2 / fitted["variances"]).sum(dim=1) + rest / fitted["rest"]) / fitted["scale"]


def distances(features: Sequence[Tensor], folds: Sequence[Statistics]) -> list[float]:
    """The mean over the folds that have statistics. Folds on one backbone share its features."""
    pairs = zip(itertools.cycle(features), folds)
    each = [_distance(own, fitted) for own, fitted in pairs if fitted]
    return torch.stack(each).mean(dim=0).round(decimals=4).tolist()


def among(rows: Iterable[Row]) -> list[Row]:
    """The unfamiliar frames. `review` cannot tell, since it holds only a frame's first reason."""
    return [row for row in _measured(rows) if row["distance"] > 1]


def _measured(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if "distance" in row and row.get("review") != "blank"]


def summary(rows: Sequence[Row]) -> str:
    """The share in words, or nothing for a model that gives no distance."""
    count, measured = len(among(rows)), len(_measured(rows))
    if not measured:
        return ""
    return f"{count:,} of {measured:,} frames ({count / measured:.1%}) are unfamiliar"


def warn_if_many(rows: Sequence[Row]) -> None:
    if 3 * len(among(rows)) > len(_measured(rows)):
        warnings.warn(
            f"{summary(rows)}: they are unlike the model's training frames, so their grades may be "
            "wrong. Check what they show and whether they need --trim, or train on such frames."
        )
