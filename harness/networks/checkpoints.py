"""Reading our own checkpoints, with every entry checked. docs/files.md describes the format."""

import argparse
import re
import reprlib
import zipfile
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn

from .. import InputError, models
from ..runs import formats, records, run_folder
from . import backbones


class About(TypedDict, total=False):
    """The entries of a model.pt. docs/files.md says what each means."""

    format: str
    version: int
    stage: str
    backbone: str
    classes: list[Any]
    image_size: int
    mean: list[float]
    std: list[float]
    tau: float
    demo: bool
    phase: str | None  # None, like the epoch, for the mean of a cross-validation's folds
    epoch: int | None
    state_dict: dict[str, Tensor]  # `load_model` takes it out
    seen: Any  # digests by split, or None. See lineage.record.
    needs_patients: bool
    decide: str
    trim: bool
    no_trim: bool
    share: float
    temperature: float
    coverage: float
    conformal: Tensor | None
    near_chance: bool
    freeze: bool
    familiar: list[dict[str, Tensor]]  # unfamiliar.Statistics: the model's, or each fold's


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a .safetensors or torch file without running any code that it holds."""
    if path.suffix.lower() == ".safetensors" and path.is_file():
        library = backbones.hub_library("safetensors.torch")
        try:
            return library.load_file(path)
        except Exception as error:  # safetensors has kinds of its own
            raise InputError(f"{path} cannot be read ({error}). Restore it.") from error
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its flags
            return models.read_file(path)
    except ValueError as error:
        if not (found := re.search(r"GLOBAL ([\w.]+)", str(error.__cause__))):
            raise
        raise InputError(
            f"{path} holds a Python object ({found[1]}), and loading that could run code.\n"
            "If you trust the file, extract its state dict, and pass the result:\n"
            "  saved = torch.load(FILE, 'cpu', weights_only=False)\n"
            "  state = saved['state_dict'] if isinstance(saved, dict) else saved.state_dict()\n"
            "  torch.save(state, 'weights.pth')"
        ) from error


def read_checkpoint(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Read a file that `save_checkpoint` wrote, and check that it has `keys`."""
    saved = read_tensors(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            if archive.testzip():
                raise InputError(f"{path} is damaged inside. Restore it, or train it again.")
    if saved.get("format") != "cloe" or not isinstance(saved.get("version"), int):
        raise InputError(
            f"{path} is not a CLoE checkpoint. Pass a run's model.pt; weights from elsewhere "
            "go to --weights."
        )
    if saved["version"] > models.FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format version {saved['version']}, and this CLoE reads up to "
            f"{models.FORMAT_VERSION}. Upgrade CLoE."
        )
    if missing := [key for key in keys if key not in saved]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Use the file as its run wrote it.")
    return saved


def read_model(path: str | Path) -> About:
    """The entries of a run's model.pt."""
    if Path(path).is_dir() or Path(path).name == "last.pt":
        folder = Path(path) if Path(path).is_dir() else Path(path).parent
        found = [*run_folder.fold_folders(folder), folder][0] / "model.pt"
        example = found if found.exists() else "a training run's model.pt"
        raise InputError(f"{path} is not a trained model. Pass one, such as {example}.")
    about = read_checkpoint(Path(path), [*records.ABOUT, "state_dict"])
    folder = Path(path).parent
    config = run_folder.read_config(folder) if Path(path).name == "model.pt" else {}
    finished = config.get("stage") == "quality" and run_folder.is_finished(folder)
    about = formats.checkpoint(about, config, run_folder.read_metrics(folder) if finished else {})
    check_entries(str(path), about)
    if about["stage"] == "quality" and about["classes"] != ["noisy", "clean"]:
        raise InputError(f"{path}: a quality model's classes are noisy, clean. Restore the file.")
    # The head is among the tensors. Without this check, a long list would take gigabytes to build.
    if (len(about["classes"]),) not in (value.shape[:1] for value in about["state_dict"].values()):
        raise InputError(f"{path}: its tensors do not fit its classes. Restore the file.")
    return cast(About, about)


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

    def statistics(folds: Any) -> bool:
        names = {"mean", "directions", "variances", "rest", "scale"}
        return isinstance(folds, list) and all(tensors(f) and f.keys() == names for f in folds)

    known = [*models.RECIPES, *models.OWN_BACKBONES, *models.TORCHVISION]
    rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "stage": ("quality or mes", lambda v: v in ("quality", "mes")),
        "backbone": (
            "a torchvision name, timm:NAME or a name in models.OWN_BACKBONES",
            lambda v: isinstance(v, str) and (v in known or v[:5] == "timm:"),
        ),
        "classes": ("two or more different grades", labels),
        "image_size": (
            f"from {models.MIN_SIZE} to {models.MAX_SIZE}",
            lambda v: type(v) is int and number(v, models.MIN_SIZE, models.MAX_SIZE),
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
        "share": ("from 0 to 1", lambda v: number(v, 0, 1)),
        "conformal": ("a sorted tensor of scores", lambda v: v is None or rising(v)),
        "familiar": ("the statistics of the training frames' features", statistics),
        "state_dict": ("tensors of finite numbers", tensors),
    }
    for key, (expected, holds) in rules.items():
        if key in entries and not holds(entries[key]):
            found = "" if isinstance(entries[key], dict) else f", not {reprlib.repr(entries[key])}"
            raise InputError(f"{source}: its {key} must be {expected}{found}.{remedy}")


def _offline(backbone: str, path: str | Path) -> str:
    """The name under which a backbone builds with no network. A hub's needs its config.json."""
    on_hub = re.fullmatch(r"(?is)timm:hf[-_]hub:(.*)", backbone)
    if not on_hub:
        return backbone
    repo, _, revision = on_hub[1].partition("@")
    hub = backbones.hub_library("huggingface_hub")
    config = hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
    if not isinstance(config, str):
        pinned = f" --revision {revision}" if revision else ""
        raise InputError(
            f"{path} needs the configuration of {repo}, and loading a model downloads nothing. If "
            f"you trust that repository, download the file once: hf download {repo} "
            f"config.json{pinned}"
        )
    return f"timm:local-dir:{Path(config).parent}"


def load_model(path: str | Path) -> tuple[nn.Module, About]:
    """A run's model.pt as a model in evaluation mode, and the checkpoint's other entries."""
    about = read_model(path)
    name = _offline(about["backbone"], path)
    model = backbones.build(name, len(about["classes"]), about["image_size"])
    try:
        model.load_state_dict(about.pop("state_dict"))
    except RuntimeError as error:
        raise InputError(
            f"{path}: its tensors do not fit {about['backbone']}. Use the file as its run wrote "
            "it, with the library versions in that run's config.json."
        ) from error
    return model.eval(), about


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
