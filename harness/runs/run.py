"""A command at work: its flags, its folder and its warnings."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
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

_NOTHING_FOUND: dict[str, Any] = {  # the entries of config.json that are no flags
    "weights_source": None,
    "backbone_digest": None,  # of a frozen backbone's weights
    "drawn": None,  # the splits that the data does not name
    "copies": [],  # left out, to keep the test frames new
    "skipped": [],  # the unreadable files
}


@dataclass(frozen=True)
class Run:
    args: Settings
    folder: Path
    warnings: list[str] = field(default_factory=list)

    def with_flags(self, **found: Any) -> "Run":
        """The same run, with what a step has found for flags that the command left open."""
        return replace(self, args=replace(self.args, **found))

    @property
    def classes(self) -> list[Any]:
        return self.args.classes

    @property
    def is_quality(self) -> bool:
        return self.classes == data.QUALITY_CLASSES

    def config(self, **found: Any) -> dict[str, Any]:
        """The contents of config.json. It stays flat, since runs are compared key by key."""
        values = {name: value for name, value in vars(self.args).items() if name != "given"}
        values |= _NOTHING_FOUND | found | {"warnings": self.warnings, "out": self.folder}
        if self.args.checkpoint and self.args.stage in ("eval", "predict"):  # for its report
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
        try:
            if isinstance(contents, str):
                files.write_text(self.folder / name, contents)
            else:
                models.save_checkpoint(self.folder / name, dict(contents))
        except OSError as error:
            if self.args.stage not in settings.RESUMABLE:
                raise
            raise OSError(f"{error} Add --resume to continue from what was saved.") from error
