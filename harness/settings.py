"""A run's settings, with their types. `python train.py --help` explains each flag."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import runs, train

T = TypeVar("T")
_DEFAULT = train.stage_defaults({"stage": "mes"})


@dataclass(frozen=True)
class Settings:
    """Frozen: a stage returns what it finds out in a copy. config.json holds the final one.

    A stage that only applies a model leaves the training settings at None.
    """

    stage: str = "mes"
    data: Path = Path()
    quality: Path | None = None
    checkpoint: Path | None = None
    out: Path | None = None
    resume: bool = False
    overwrite: bool = False

    classes: list[Any] = field(default_factory=list)
    columns: dict[str, str] | None = None
    images: Path | None = None
    split_by: str = "patient"
    patient_pattern: str | None = None
    folds: Path | None = None
    fold: int | None = None
    skip_unreadable: bool = False
    trim: bool = False

    backbone: str = _DEFAULT["backbone"]
    weights: str = _DEFAULT["weights"]
    train_blocks: int = _DEFAULT["train_blocks"]
    image_size: int = _DEFAULT["image_size"]
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    protocol: str = _DEFAULT["protocol"]
    tau: float = _DEFAULT["tau"]
    epochs: int = _DEFAULT["epochs"]
    patience: int = _DEFAULT["patience"]
    select: str = _DEFAULT["select"]
    monitor: str = _DEFAULT["monitor"]
    decide: str = _DEFAULT["decide"]
    mix: str = _DEFAULT["mix"]
    crop_scale: float = _DEFAULT["crop_scale"]
    loss: str = _DEFAULT["loss"]
    cdw_power: float = _DEFAULT["cdw_power"]
    balance: bool = _DEFAULT["balance"]
    optimizer: str = _DEFAULT["optimizer"]
    lr: float = _DEFAULT["lr"]
    schedule: str = _DEFAULT["schedule"]
    batch_size: int = _DEFAULT["batch_size"]
    seed: int = _DEFAULT["seed"]

    coverage: float = 0.9
    fps: float = 2.0
    share: float = 0.1

    device: torch.device = torch.device("cpu")
    precision: str | None = None  # None leaves the choice to the device
    compile: bool = False
    no_cuda_graph: bool = False
    no_malloc_tuning: bool = False

    # These have no flag.
    demo: bool = False
    root: Path = Path("runs")
    default_out: Path = Path("runs/mes")
    fold_count: int | None = None  # --folds, where that is a number
    replaces_folds: bool = False  # --overwrite is to remove the other folds too
    resumes: int | None = None  # the format version of the run that this one continues
    weights_source: str | None = None
    skipped: list[str] = field(default_factory=list)
    given: tuple[str, ...] = ()  # the flags' names as typed, repeats included
    # A study keeps the rules under which it began, so that its folds and seeds stay alike.
    # 2: a split keeps procedures whole, and trimming keeps glare.
    # 3: a split keeps videos whole, a frozen head starts at the class prior, DINOv2's weights are
    #    all resized in one way, and raters' names match whatever their case.
    rules: int = 3

    # Later flags come last, so that positional arguments keep their meaning.
    freeze: bool = False
    grades: list[Path] | None = None
    frames: int = 200
    backbone_digest: int | None = None  # of a frozen backbone's weights; it has no flag
    peers: tuple[Path, ...] | None = None  # in ablate.py: the runs with which this one must pair
    procedure_labels: bool = False
    frames_per_procedure: int = 64
    key: list[Path] | None = None
    hide_names: bool = False
    skip_graded: list[Path] | None = None

    @classmethod
    def of(cls, args: Any) -> "Settings":
        """The settings in an argparse.Namespace. Those that it lacks take their defaults."""
        names = {entry.name for entry in fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})

    @property
    def training(self) -> bool:
        return self.stage in runs.TRAINING_STAGES

    @property
    def resuming(self) -> bool:
        return self.resumes is not None

    @property
    def folder(self) -> Path:
        """The run's folder: --out, or else the default one."""
        return self.out or runs.default_folder(self.default_out, self.resume)


def recorded(folder: Path) -> dict[str, Any]:
    """A run's config.json, with defaults for settings that were added later. Empty if none."""
    config = runs.read_config(folder)
    return config and vars(Settings()) | {"rules": 1} | config


def applied(config: dict[str, Any]) -> dict[str, Any]:
    """The settings in a run's config.json that affected its result."""
    stage, backbone = config["stage"], str(config.get("backbone"))
    keys = "stage checkpoint backbone classes image_size mean std decide trim demo libraries "
    if stage != "export":
        keys += "data grades columns images patient_pattern folds fold skip_unreadable "
        keys += "device precision "
    if stage in ("mes", "eval", "predict"):
        keys += "quality tau coverage share "
    if stage in ("eval", "predict"):
        keys += "fps "
    if config.get("procedure_labels"):
        keys += "procedure_labels " + "frames_per_procedure fps " * (stage == "mes")
    if stage in runs.TRAINING_STAGES:
        keys += "fold_count split_by weights_source protocol epochs patience select monitor "
        keys += "loss balance optimizer lr schedule batch_size seed "
        keys += "freeze " if config.get("freeze") else "mix crop_scale compile "
        keys += "cdw_power " * (config["loss"] == "cdw-ce")
        is_vit = re.search("vit|deit|dino|beit|eva", backbone)
        keys += "train_blocks " * bool(is_vit and not config.get("freeze"))
    return {key: config[key] for key in keys.split() if config.get(key) is not None}


def accepts_namespace(function: Callable[..., T]) -> Callable[..., T]:
    """Let other programs pass an argparse.Namespace as `args`.

    If the function returns settings, what it found out (such as `out`) is copied into theirs.
    """

    @functools.wraps(function)
    def wrapper(*values: Any, **keywords: Any) -> T:
        call = inspect.signature(function).bind(*values, **keywords)
        theirs = call.arguments["args"]
        ours = call.arguments["args"] = Settings.of(theirs)
        result = function(*call.args, **call.kwargs)
        if isinstance(result, Settings) and not isinstance(theirs, Settings):
            for name, value in vars(result).items():
                if value != getattr(ours, name) or not hasattr(theirs, name):
                    setattr(theirs, name, value)
        return result

    return wrapper
