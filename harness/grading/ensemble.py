"""A finished cross-validation as one model: the mean of its folds' calibrated probabilities."""

import itertools
import math
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import InputError, data
from ..networks import checkpoints, frozen
from ..runs import run_folder, run_tables, same_run
from . import calibration


class Mean(nn.Module):
    """Its logits are the logarithms of the mean probabilities."""

    temperatures: Tensor

    def __init__(self, members: list[nn.Module], temperatures: list[float]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("temperatures", torch.tensor(temperatures)[:, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.average(torch.cat([member(images) for member in self.members], dim=1))

    def average(self, logits: Tensor) -> Tensor:
        """From all folds' logits side by side (B, folds * K) to (B, K)."""
        folds = len(self.temperatures)
        tempered = logits.float().unflatten(1, (folds, -1)) / self.temperatures.to(logits.device)
        # The floor keeps the logarithm finite.
        return tempered.softmax(dim=2).mean(dim=1).clamp(min=math.exp(-80)).log()


def load(path: str | Path) -> tuple[nn.Module, checkpoints.About]:
    """`checkpoints.load_model`, which here also takes a cross-validation's folder."""
    if not run_folder.is_cross_validation(Path(path)):
        return checkpoints.load_model(path)
    folds = _finished_folds(Path(path))
    loaded = [checkpoints.load_model(fold / "model.pt") for fold in folds]
    members, abouts = map(list, zip(*loaded, strict=True))
    if run_folder.read_config(folds[0]).get("freeze"):
        members = _on_one_backbone(members)

    about = abouts[0] | {"phase": None, "epoch": None, "temperature": 1.0, "near_chance": False}
    trained, validated = (
        torch.cat([fold["seen"][split] for fold in abouts]).unique() for split in ("train", "val")
    )
    about["seen"] = {"train": trained, "val": validated[~torch.isin(validated, trained)]}
    fitted = [fold.get("familiar", []) for fold in abouts]
    about["familiar"] = [own[0] if own else {} for own in fitted] if any(fitted) else []
    if about["conformal"] is not None:
        classes = about["classes"]
        tables = (run_tables.read_rows(fold / "predictions.csv", classes) for fold in folds)
        rows = run_tables.graded(itertools.chain(*tables))
        labels = data.class_indices(run_tables.frames_of(rows), classes)
        probs = run_tables.probabilities(rows, classes)
        about["conformal"] = torch.from_numpy(calibration.conformal_scores(labels, probs))
    return Mean(members, [fold["temperature"] for fold in abouts]).eval(), about


def _finished_folds(top: Path) -> list[Path]:
    config = run_folder.read_config(top)
    folds = run_folder.fold_folders(top, config["fold_count"])
    for number, fold in enumerate(folds):
        if not run_folder.is_finished(fold):
            raise InputError(
                f"{fold} is not finished, so {top} cannot be used as a model yet. Repeat the "
                "command that trains it, with --resume."
            )
        run_folder.check_fold(fold)
        wanted = same_run.Description(config | {"fold": number})
        if changes := same_run.differences(wanted, same_run.read(fold)):
            raise InputError(
                f"{fold} does not match the cross-validation in {top}: {'; '.join(changes)}. "
                "Put the original fold back, or repeat the command that trained the folds, with "
                "--overwrite."
            )
    same_run.check_folds(folds[0], same_run.read(folds[0]))
    return folds


def _on_one_backbone(members: list[nn.Module]) -> list[nn.Module]:
    """Frozen folds share their backbone, so it runs once, under all heads side by side."""
    for layers in zip(*map(frozen.last_layers, members), strict=True):
        layers[0].weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
        layers[0].bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return members[:1]
