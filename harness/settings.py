"""A run's settings, with their types. `python train.py --help` explains each flag."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import runs

T = TypeVar("T")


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

    backbone: str = "convnext_tiny"
    weights: str = "imagenet"
    train_blocks: int = 2
    image_size: int = 224
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    protocol: str = "cl"
    tau: float = 0.5
    epochs: int = 100
    patience: int = 5
    select: str = "best"
    monitor: str = "accuracy"
    decide: str = "argmax"
    mix: str = "resizemix"
    crop_scale: float = 0.08
    loss: str = "ce"
    cdw_power: float = 2.0
    balance: bool = False
    optimizer: str = "adamw"
    lr: float = 2.5e-4
    schedule: str = "cosine"
    batch_size: int = 32
    seed: int = 0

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

    @classmethod
    def of(cls, args: Any) -> "Settings":
        """The settings in an argparse.Namespace. Those that it lacks take their defaults."""
        names = {entry.name for entry in fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})

    @property
    def training(self) -> bool:
        return self.stage in runs.TRAINING_STAGES

    @property
    def folder(self) -> Path:
        """The run's folder: --out, or else the default one."""
        return self.out or runs.default_folder(self.default_out, self.resume)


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
