"""What a command finds out as it runs, beside its flags."""

import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision

from .. import data, devices, files, models, settings
from ..settings import Settings
from . import source


@dataclass
class Run:
    """A field that is named like a flag starts as that flag, and ends as what really applies."""

    args: Settings
    folder: Path
    fold: int | None
    classes: list[Any]
    mean: list[float]
    std: list[float]
    quality: Path | None
    protocol: str
    procedure_labels: bool
    peers: Sequence[Path] | None = None  # in a study, the runs that this one must pair with
    resuming: bool = False
    weights_source: str | None = None
    backbone_digest: int | None = None  # of a frozen backbone's weights
    listed: list[data.Frame] = field(default_factory=list)  # all that --data holds, as it has it
    folds: dict[str, int] = field(default_factory=dict)  # in a cross-validation, by path
    given_labels: dict[str, Any] = field(default_factory=dict)  # before a procedure's highest
    drawn: list[str] | None = None  # the splits that the data does not name
    copies: list[str] = field(default_factory=list)  # left out, to keep the test frames new
    skipped: list[str] = field(default_factory=list)  # the unreadable files
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, args: Settings, folder: Path, peers: Sequence[Path] | None = None) -> "Run":
        return cls(
            args,
            folder,
            fold=args.fold,
            classes=args.classes or [],
            mean=args.mean or [],
            std=args.std or [],
            quality=args.quality,
            protocol=args.protocol,
            procedure_labels=args.procedure_labels,
            peers=peers,
        )

    @property
    def is_quality(self) -> bool:
        return self.classes == data.QUALITY_CLASSES

    def config(self) -> dict[str, Any]:
        """The contents of config.json. It stays flat, since runs are compared key by key."""
        values = {name: value for name, value in vars(self.args).items() if name != "given"}
        values |= {name: getattr(self, name) for name in _RECORDED} | {"out": self.folder}
        if self.args.stage in ("eval", "predict"):  # its report may be written from elsewhere
            values["checkpoint"] = os.path.abspath(values["checkpoint"])
        if not self.args.training:
            values |= dict.fromkeys(settings.unused(values))
        versions = {lib.__name__: lib.__version__ for lib in (torch, torchvision, np, PIL)}
        for name in ("timm", "av"):
            with suppress(metadata.PackageNotFoundError):  # they are extras
                versions[name] = metadata.version(name)
        values["libraries"] = {"python": platform.python_version(), **versions}
        values["code"] = source.current()
        return {"format": "cloe", "version": models.FORMAT_VERSION, **values}

    def save(self, name: str, contents: str | Mapping[str, Any]) -> None:
        """Write text or a checkpoint into the run's folder, from rank 0 only."""
        if devices.ranks()[0] > 0:
            return
        if isinstance(contents, str):
            files.write_text(self.folder / name, contents)
        else:
            models.save_checkpoint(self.folder / name, dict(contents))


_RECORDED = (
    *("fold", "classes", "mean", "std", "quality", "protocol", "procedure_labels"),
    *("weights_source", "backbone_digest", "drawn", "copies", "skipped", "warnings"),
)
