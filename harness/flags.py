"""From the command line to settings in which every default is resolved."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from . import InputError, __version__, data, models, settings, terminal, train
from .networks import checkpoints
from .reading import splits, tables, videos
from .runs import run_folder
from .settings import Settings

EXAMPLES = """examples:
  python train.py --stage quality --data datasets/hyperkvasir
  python train.py --stage mes --backbone convnext_tiny --data datasets/limuc
  python train.py --stage mes --data frames.csv --folds 5
  python train.py --stage eval --checkpoint runs/mes-convnext_tiny/model.pt --data datasets/limuc
  python train.py --stage eval --predictions other-model.csv
  python train.py --stage predict --checkpoint runs/mes-convnext_tiny/model.pt --data videos --trim
  python train.py --stage export --checkpoint runs/mes-convnext_tiny/model.pt
  python train.py --stage review --data videos --trim

--plain runs the five files alone, without the tools.
"""
SECTIONS = {  # of --help, by the field of Settings that each starts with
    "stage": "what to run",
    "backbone": "the method",
    "checkpoint": "runs and models",
    "classes": "data",
    "coverage": "intervals, videos, procedures and review",
    "compile": "speed",
}
# Small batches, since MobileNetV2's batch norms need some 70 steps to settle from random weights.
DEMO = {"weights": "none", "image_size": 32, "crop_scale": 0.6, "epochs": 8, "batch_size": 16}
FROZEN = {"optimizer": "adamw", "lr": 3e-3, "schedule": "cosine", "batch_size": 32, "mix": "none"}
FROZEN_EPOCHS = 30


def make_parser() -> train.Parser:
    parser = train.Parser(
        description="CLoE: curriculum learning from clean to noisy endoscopy frames.\n"
        "With no --data and no default dataset, quality and mes run a synthetic demo, with\n"
        + " ".join(f"{terminal.flag(name)} {value}" for name, value in DEMO.items()),
        usage="%(prog)s --stage {quality,mes,eval,predict,export,review} [flags]",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"CLoE {__version__}")
    for entry in fields(Settings):
        if entry.name in SECTIONS:
            section = parser.add_argument_group(SECTIONS[entry.name])
        if entry.name not in settings.DERIVED:
            train.add_flag(section, entry)
    return parser


def parse_words(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """For any parser that has --recode and --columns."""
    # argparse would take the -1= of --recode for a flag, unless it holds a space.
    parsed = parser.parse_args([re.sub(r"^(?=-[^-].*=)", " ", word) for word in argv])
    if "columns" in parsed:  # a repeated --columns adds to the earlier ones
        parsed.earlier_columns = tuple(parsed.columns[:-1])
        parsed.columns = {k: v for part in parsed.columns for k, v in part.items()}
    return parsed


def parse_args(argv: Sequence[str], demo: bool = False) -> Settings:
    parser = make_parser()
    parsed = parse_words(parser, argv)
    try:
        given = train.given_flags(parsed, argv)
        if given["device"].type == "cuda" and "LOCAL_RANK" in os.environ:
            given["device"] = torch.device("cuda")  # under torchrun, each rank takes its own GPU
        for name in given.keys() & {"checkpoint", "quality", "weights"}:
            if (model := run_folder.model_in(Path(given[name]))) != Path(given[name]):
                given[name] = str(model) if name == "weights" else model
        # A number counts folds, unless it is the name of a folder or table of folds.
        folds = given.get("folds", Path())
        if str(folds).isdecimal() and not ("fold" in given and folds.exists()):
            given |= {"folds": None, "fold_count": int(folds.name)}
        if "predictions" in given:
            given["data"] = _table_of_predictions(given)
        typed = Settings(**given, given=tuple(given))
        _check_paths(typed)
        if typed.folds and typed.folds.is_file() and typed.fold is None:
            names = splits.fold_names(typed.folds, typed)
            typed = replace(typed, fold_names=names, fold_count=len(names))
        _check(typed)
        return replace(typed, **_defaults(typed, given, demo) | given)
    except train.INPUT_ERRORS as error:
        parser.error(str(error))


def _table_of_predictions(given: dict[str, Any]) -> Path:
    """It takes the place of both the model and the data."""
    if clash := given.keys() & {"checkpoint", "data", "procedure_labels", "coverage"}:
        raise InputError(f"--predictions takes no {terminal.flag(min(clash))}. Leave one out.")
    if "quality" in given and not tables.is_table(given["quality"]):
        raise InputError("--predictions reads no images, so pass a table of scores as --quality.")
    if not (tables.is_table(table := given["predictions"]) and table.exists()):
        raise InputError(f"--predictions {table}: no such table. Pass the path of a CSV file.")
    return table


def _check(args: Settings) -> None:
    """Refuse flags that contradict each other."""
    for name, stages in _STAGES_OF.items():
        if name in args.given and args.stage not in stages:
            raise InputError(
                f"{terminal.flag(name)} is for --stage {' or '.join(stages)}. Leave it out."
            )
    for first, second in (("resume", "overwrite"), ("checkpoint", "weights"), ("trim", "no_trim")):
        if first in args.given and second in args.given:
            raise InputError(f"pass either {terminal.flag(first)} or {terminal.flag(second)}")
    if args.overwrite and not args.out:
        raise InputError("--overwrite needs --out, to name the run to replace")
    if args.out and args.out.suffix.lower() in (".csv", ".onnx"):
        raise InputError(f"--out is a folder for several files, not a {args.out.suffix}")
    if args.fold is not None and not (args.folds or args.fold_count is not None):
        raise InputError("--fold K needs --folds: a number, a table, or LIMUC's folder of folds")
    if args.folds and args.folds.is_dir() and args.fold is None:
        raise InputError("--folds FOLDER holds validation folds, so choose one with --fold K")
    if args.fold_count is not None and not args.training:
        raise InputError("--folds N is for training. To score a fold again, pass its frames.csv.")
    if args.fold_count is not None and not max(1, args.fold or 0) < args.fold_count <= 1000:
        raise InputError("--folds must give 2 to 1000 folds, and --fold count them from 0")
    if args.stage == "review" and (args.checkpoint or args.quality):
        raise InputError(
            "--stage review applies no model. Run predict, and pass its folder as --data."
        )
    if args.stage in ("eval", "predict", "export") and not (args.checkpoint or args.predictions):
        raise InputError(f"--stage {args.stage} needs --checkpoint, a run's model.pt")
    if args.stage in ("eval", "predict", "review") and not args.data:
        raise InputError(f"--stage {args.stage} needs --data")
    if args.training and args.checkpoint and run_folder.is_cross_validation(args.checkpoint):
        raise InputError(
            f"--checkpoint {args.checkpoint} is the mean of several models, which cannot be "
            f"fine-tuned. Pass one of them, such as {args.checkpoint / 'fold-0' / 'model.pt'}."
        )
    clashes = {"crop_scale", "train_blocks"} | ({"mix"} if args.mix != "none" else set())
    if args.freeze and (found := clashes.intersection(args.given)):
        raise InputError(
            "--freeze trains the head alone, on features that are computed once from the central "
            f"view, so it takes no {terminal.flag(min(found))}. Leave out one of the two."
        )


_STAGES_OF = {  # the flags that only some stages take
    **dict.fromkeys(["freeze", "backbone", "image_size", "mean", "std"], settings.TRAINING_STAGES),
    **dict.fromkeys(["hide_names", "skip_graded", "mask"], ("review",)),
    "resume": settings.RESUMABLE,
    "classes": ("mes", "eval", "predict", "export", "review"),
    "predictions": ("eval",),
    "procedure_labels": ("mes", "eval"),
    "new_patients": ("quality", "mes", "eval"),
    "frames_per_procedure": ("mes",),
}


def _check_paths(args: Settings) -> None:
    further = {name: getattr(args, name) or [] for name in ("grades", "key", "skip_graded")}
    has_table = any(map(tables.is_table, args.tables))
    if (args.columns or args.key) and not has_table:
        raise InputError("--columns and --key are for a table: pass one as --data")
    reviews_folder = args.stage == "review" and args.data and args.data.is_dir()
    of_a_run = args.resume or args.fold_count or reviews_folder
    if args.images and not (of_a_run or has_table):
        raise InputError("--images is for a table, or for a run whose files have moved")
    for name in ("data", "images", "quality", "checkpoint", "folds"):
        if (path := getattr(args, name)) and not videos.exists(path):
            raise InputError(f"--{name} {path}: no such file or folder. Check the path.")
    if args.weights not in ("imagenet", "none") and Path(args.weights).is_dir():
        example = [*run_folder.model_files(Path(args.weights)), "model.safetensors"][0]
        raise InputError(
            f"--weights {args.weights} is a folder. Pass a file in it, such as {example}."
        )
    for name, path in ((name, path) for name, paths in further.items() for path in paths):
        if not (tables.is_table(path) and path.exists()):
            raise InputError(
                f"{terminal.flag(name)} {path}: no such table. Pass the path of a CSV file."
            )


def _defaults(args: Settings, given: dict[str, Any], demo: bool) -> dict[str, Any]:
    """In rising order of priority: the stage's, the recipe's, the demo's and the checkpoint's."""
    inherited = _inherited(args, given)
    if args.stage == "review":  # a page from a run shows the frames as that run saw them
        inherited = _trimming(run_folder.read_config(args.data), args)
    if not args.training:
        return inherited | {"default_out": args.root / args.stage}
    values = train.defaults(given | inherited)
    root = args.root
    if demo or not (args.data or train.DATASETS[args.stage].exists()):
        root = root / "demo"
        values |= {**DEMO, "demo": True, "root": root, "data": root / "data" / args.stage}
    if args.freeze:
        values |= _frozen_defaults(args, "demo" in values)
    values |= inherited
    name = f"mes-{given.get('backbone', values['backbone'])}"
    if args.stage == "quality":
        name, values["classes"] = "quality", data.QUALITY_CLASSES
    name = re.sub(r"[^\w.-]", "-", f"cv-{name}" if args.fold_count else name)
    return values | {"default_out": root / name}


def _frozen_defaults(args: Settings, demo: bool) -> dict[str, Any]:
    if args.weights == "none" and not demo:
        raise InputError("--freeze needs pretrained --weights: random features stay random")
    epochs = args.epochs if "epochs" in args.given else FROZEN_EPOCHS
    # Each phase runs to its end, and the features are fp32 on every device.
    values = FROZEN | {"epochs": epochs, "patience": epochs, "precision": "fp32"}
    if args.optimizer != "adamw":
        values["lr"] = models.OPTIMIZER_RATES[args.optimizer]
    if args.stage == "mes":
        values["monitor"] = "qwk"  # a head's accuracy barely changes, so it cannot rank epochs
    return values


def _inherited(args: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that come from --checkpoint. One that cannot be loaded is refused later."""
    found = [path for path in run_folder.model_files(args.checkpoint or Path()) if path.is_file()]
    if not found:
        return {}
    about: Mapping[str, Any] = checkpoints.read_model(found[0])
    size = given.get("image_size", about["image_size"])
    start = ["--weights", args.checkpoint, "--backbone", about["backbone"], "--image-size", size]
    as_weights = (
        f"\nFor its backbone under a new head, replace --checkpoint by: {terminal.quoted(*start)}"
    )
    if args.training and about["stage"] != args.stage:
        raise InputError(
            f"--checkpoint {args.checkpoint} is from --stage {about['stage']}.{as_weights}"
        )
    fixed = {name: about[name] for name in ("backbone", "image_size", "classes", "mean", "std")}
    for name in fixed.keys() & given.keys():
        if given[name] != fixed[name]:
            other = as_weights if args.training and name != "backbone" else ""
            raise InputError(
                f"--checkpoint fixes {terminal.flag(name)} at {fixed[name]}. Leave that flag "
                f"out.{other}"
            )
    fixed |= _trimming(about, args)
    if args.training:
        return fixed | {"weights": None}
    return fixed | {name: about[name] for name in ("demo", "decide", "coverage", "tau", "share")}


def _trimming(earlier: Mapping[str, Any], args: Settings) -> dict[str, bool]:
    """An earlier run's choice about a recorder's screen holds, unless this command makes one."""
    names = ("trim", "no_trim") if args.refuses_screens else ()
    return {name: earlier.get(name, False) for name in names}
