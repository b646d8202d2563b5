"""The flags of the tools, beside those of the method."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from . import data, train

flag = train.flag
TRAINING_STAGES = ("quality", "mes")
RESUMABLE = (*TRAINING_STAGES, "predict")
COLUMNS = ("path", "label", "split", "patient", "quality", "fold", "procedure", "rater", "view")
_SEVERAL = {"nargs": "+", "action": "extend"}
_FILES = {**_SEVERAL, "type": Path, "metavar": "FILE"}
_RGB = {"nargs": 3, "metavar": ("R", "G", "B")}


def class_list(text: str) -> list[Any]:
    names = [name.strip() for name in text.split(",")]
    grades = [data.parse_label(name) for name in names]
    are_names = None in grades or re.search(data.SEVERITIES, text.lower())  # as in 0_normal
    classes: list[Any] = names if are_names else grades
    if "" in names or len({data.parse_label(n, classes) for n in names}) < max(len(names), 2):
        raise argparse.ArgumentTypeError("list two or more different names, lowest grade first")
    return classes


def column_names(text: str) -> dict[str, str]:
    # A header may hold commas, so a comma counts only before the next column's name.
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    named = [(name.strip().lower(), header.strip()) for name, sign, header in pairs if sign]
    labels = [header for name, header in named if name == "label"]  # one for each rater
    columns = {name: header for name, header in named if name != "label"}
    if columns.keys() - set(COLUMNS) or len(columns) + len(set(labels)) < len(pairs):
        raise argparse.ArgumentTypeError(
            f"write path=HEADER,label=HEADER, with each of {', '.join(COLUMNS)} once at most, "
            "but label once for each rater"
        )
    return columns | {f"label {n}" if n > 1 else "label": h for n, h in enumerate(labels, 1)}


def recoding(text: str) -> tuple[str, str]:
    old, sign, new = text.rpartition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"write OLD=NEW, or OLD= for no grade, and not {text!r}")
    return old, new.strip()


def text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is unknown. Try cp1252 or gbk.") from None
    return name


def area(text: str) -> list[float]:
    left, top, right, bottom = map(float, text.split(","))
    if not (0 <= left < right <= 100 and 0 <= top < bottom <= 100):
        raise argparse.ArgumentTypeError("write LEFT,TOP,RIGHT,BOTTOM in percent, as in 0,0,40,15")
    return [left, top, right, bottom]


@dataclass(frozen=True)
class Settings(train.Config):
    """A flag that is left open, such as --classes, is filled in by `Run.with_flags`."""

    stage: str = flag(
        "mes",
        "quality trains the clean/noisy model, and mes the grader. eval tests a model on labelled "
        "data, predict applies it, export writes it as ONNX, and review makes a page for readers",
        choices=[*TRAINING_STAGES, "eval", "predict", "export", "review"],
        required=True,
    )
    data: Path = flag(
        None,
        "a folder, a CSV table, a video, or for review a finished run's folder "
        "(default: datasets/hyperkvasir or datasets/limuc)",
    )
    quality: Path | None = flag(
        None, "a quality model or a table of scores (default: the newest runs/quality*)"
    )
    out: Path | None = flag(None, "the run's folder (default: a new one in runs/)")
    split_by: str = flag(
        "patient", "what a random split keeps whole", choices=["patient", "procedure", "image"]
    )
    backbone: str = flag(
        train.Config.backbone,
        "a torchvision name, seresnet50 or timm:NAME; --stage quality takes mobilenet_v2",
    )
    weights: str = flag(train.Config.weights, "imagenet, none, FILE or hf:OWNER/NAME")

    checkpoint: Path | None = flag(None, "a model.pt, or the folder of a run or a cross-validation")
    predictions: Path | None = flag(
        None, "for eval: any model's table, with path, label and a p_ column for each grade"
    )
    resume: bool = flag(False, "continue the run in --out (else the newest), or start it")
    overwrite: bool = flag(False, "replace the run in --out")
    allow_new_code: bool = flag(
        False, "add a run or a fold, or resume, although the code has changed"
    )
    new_patients: bool = flag(False, "the test patients are new to the model, whatever their ids")
    freeze: bool = flag(False, "train the head alone, on features computed once")
    mean: list[float] = flag(
        None, "the mean that inputs are normalised by", type=train.number(float, 0, 1), **_RGB
    )
    std: list[float] = flag(
        None,
        "their standard deviation (default for both: the weights' own, else ImageNet's)",
        type=train.number(float, 1e-6, 1),
        **_RGB,
    )

    classes: list[Any] = flag(
        None, "the grades in order, such as mild,moderate,severe", type=class_list
    )
    columns: dict[str, str] | None = flag(
        None,
        "which header is which column, as in path=id,label=score",
        type=column_names,
        action="append",
    )
    grades: list[Path] | None = flag(None, "more readers' tables, to join to --data", **_FILES)
    key: list[Path] | None = flag(None, "the key.csv of each review page", **_FILES)
    images: Path | None = flag(None, "the folder that a table's files are in, or have moved to")
    procedure_labels: bool = flag(False, "each label is for a whole video or procedure")
    recode: list[tuple[str, str]] | None = flag(
        None,
        "what the labels mean, as in 'Not seen=' II=2. OLD= means that no grade was given",
        type=recoding,
        metavar="OLD=NEW",
        **_SEVERAL,
    )
    combine: str | None = flag(
        None,
        "how several grades become one: median for readers (the default), highest for segments",
        choices=["median", "highest"],
    )
    encoding: str | None = flag(None, "the tables' encoding (default: UTF-8)", type=text_encoding)
    patient_pattern: str | None = flag(
        None, r"a regex that finds the patient in a path (default: patient_(\d+))"
    )
    folds: Path | None = flag(None, "the number of cross-validation folds, or a table of folds")
    fold: int | None = flag(None, "train only this fold, counting from 0", low=0)
    trim: bool = flag(False, "cut each frame to the endoscope's picture")
    no_trim: bool = flag(False, "keep frames whole, although they look like a recorder's screen")
    skip_unreadable: bool = flag(False, "leave out bad files, and rows with no label")

    coverage: float = flag(
        0.9,
        "how often a grade interval should contain the true grade",
        low=0.001,
        high=1,
    )
    fps: float = flag(2.0, "frames to take from a second of video", low=1e-3, high=1000)
    share: float = flag(
        0.1, "a procedure gets the highest grade that this share of its frames reach", low=0, high=1
    )
    frames_per_procedure: int = flag(
        64, "with procedure labels, the most frames of each", low=1, high=10_000
    )
    frames: int = flag(200, "the maximum number of frames on a review page", low=1)
    hide_names: bool = flag(True, "put ids on the review page, and the names in key.csv")
    mask: list[list[float]] | None = flag(
        None,
        "black out these areas of the page's pictures, in percent of the picture as shown",
        type=area,
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        **_SEVERAL,
    )
    skip_graded: list[Path] | None = flag(
        None, "leave the frames that these tables grade off the review page", **_FILES
    )

    compile: bool = flag(False, "train through torch.compile")
    no_cuda_graph: bool = flag(False, "on one GPU, do not replay the step as a graph")
    no_malloc_tuning: bool = flag(False, "use less memory on Linux, but run slower")

    # These are no flags, but follow from them.
    demo: bool = False
    root: Path = Path("runs")
    default_out: Path = Path("runs/mes")
    fold_count: int | None = None  # in a cross-validation
    fold_names: tuple[str, ...] = ()  # if its folds come from a table
    earlier_columns: tuple[dict[str, str], ...] = ()  # each --columns but the last
    given: tuple[str, ...] = ()  # the fields that the command line set

    @property
    def training(self) -> bool:
        return self.stage in TRAINING_STAGES

    @property
    def labelled(self) -> bool:
        """Whether every frame needs a label."""
        return self.stage not in ("predict", "review")

    @property
    def tables(self) -> list[Path]:
        """The inputs that can be tables, and that --columns then describes."""
        named = [
            self.data,
            self.quality,
            self.folds,
            *(self.grades or ()),
            *(self.skip_graded or ()),
        ]
        return list(filter(None, named))

    @property
    def refuses_screens(self) -> bool:
        """Whether nobody has said what to do with a recorder's screen."""
        return not (self.trim or self.no_trim)


DERIVED = ("demo", "root", "default_out", "fold_count", "fold_names", "earlier_columns", "given")


def unused(config: Mapping[str, Any]) -> set[str]:
    """The settings in a run's config.json that cannot have affected its result."""
    stage, method = config["stage"], {entry.name for entry in fields(train.Config)}
    names = {"frames", "hide_names", "skip_graded"} if stage != "review" else set()
    if stage not in TRAINING_STAGES:
        names |= method - {"stage", "data", "quality", "out", "device", "precision"}
        names |= {"new_patients"}
        if stage == "eval":
            names -= {"allow_overlap", "new_patients"}
        names -= {"backbone", "image_size", "tau", "decide"}  # those of the checkpoint
        names |= {"split_by", "freeze", "compile", "frames_per_procedure"}
        if config.get("predictions"):
            names |= {"backbone", "image_size", "device", "precision", "coverage", "fps"}
        if stage == "export":
            names |= {"data", "quality", "out", "device", "precision", "tau", "coverage"}
            names |= {"share", "fps"}
        return names
    if not config["procedure_labels"]:
        names |= {"procedure_labels", "frames_per_procedure", "fps"}
    if stage == "quality":
        names |= {"tau", "coverage", "share"}
    if config["loss"] != "cdw-ce":
        names.add("cdw_power")
    if not re.search("vit|deit|dino|beit|eva", config["backbone"]):
        names.add("train_blocks")
    frozen = {"mix", "crop_scale", "compile", "train_blocks"}
    return names | (frozen if config["freeze"] else {"freeze"})
