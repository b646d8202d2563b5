"""A finished cross-validation as one model: the mean of its folds' calibrated probabilities."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import InputError, data, files
from ..networks import checkpoints, frozen
from ..runs import records, run_folder, run_tables, same_run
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
    members, abouts = map(list, zip(*(_load_fold(fold) for fold in folds), strict=True))
    _check_models(folds, abouts)
    if run_folder.read_config(folds[0]).get("freeze"):
        members = _on_one_backbone(members, folds)

    about = abouts[0] | {"phase": None, "epoch": None, "temperature": 1.0, "near_chance": False}
    trained, validated = (
        torch.cat([fold["seen"][split] for fold in abouts]).unique() for split in ("train", "val")
    )
    about["seen"] = {"train": trained, "val": validated[~torch.isin(validated, trained)]}
    rows = run_tables.graded(row for fold in folds for row in same_run.tested_rows(fold))
    fitted = [fold.get("familiar", []) for fold in abouts]
    about["familiar"] = [own for (own,) in fitted] if all(fitted) else []
    if about["conformal"] is not None:
        classes = about["classes"]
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
                f"{fold} is not finished, so {top} cannot be used as a model yet. Use --resume."
            )
        for name in ("model.pt", "frames.csv", "predictions.csv"):
            if not (fold / name).exists():
                raise InputError(
                    f"{fold / name} is missing, and the mean of the folds needs it. Restore it."
                )
        wanted = same_run.Description(config | {"fold": number})
        if changes := same_run.differences(wanted, same_run.read(fold)):
            raise InputError(
                f"{fold} does not match the cross-validation in {top}: {'; '.join(changes)}. "
                "Put the original fold back, or train the folds again with --overwrite."
            )
    same_run.check_folds(folds[0], same_run.read(folds[0]))
    return folds


def _load_fold(fold: Path) -> tuple[nn.Module, checkpoints.About]:
    model, about = checkpoints.load_model(fold / "model.pt")
    results = run_folder.read_metrics(fold)
    if results.get("model_digest") not in (None, files.files_digest([fold / "model.pt"])):
        raise _replaced(fold)
    written = run_folder.read_config(fold) | results["selected"]  # older folders have no digest
    keys = (*records.ABOUT, "trim", "phase", "epoch")
    if not about["seen"] or any(about.get(key) != written[key] for key in keys):
        raise _replaced(fold)
    return model, about


def _check_models(folds: list[Path], abouts: list[checkpoints.About]) -> None:
    """No two folds have seen the same frames, so a model that repeats another is a copy."""
    seen = [torch.cat(list(about["seen"].values())).tolist() for about in abouts]
    for number, fold in enumerate(folds):
        if seen[number] in seen[:number]:
            raise _replaced(fold)


def _replaced(fold: Path) -> InputError:
    return InputError(f"{fold / 'model.pt'} is not the model that this fold trained. Restore it.")


def _on_one_backbone(members: list[nn.Module], folds: list[Path]) -> list[nn.Module]:
    """Frozen folds share their backbone, so it runs once, under all heads side by side."""
    digests = list(map(frozen.backbone_digest, members))
    for fold, digest in zip(folds, digests, strict=True):
        if digest != digests[0]:
            raise _replaced(fold)
    for layers in zip(*map(frozen.last_layers, members), strict=True):
        layers[0].weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
        layers[0].bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return members[:1]
