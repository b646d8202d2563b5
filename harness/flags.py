"""From the command line to settings in which every default is resolved."""

import argparse
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from . import data, inputs, models, runs, train
from .networks import checkpoints, frozen
from .reading import tables, videos
from .settings import Settings

Args = argparse.Namespace
Parser, number = train.Parser, train.number
DATASETS, STAGE_DEFAULTS = train.DATASETS, train.STAGE_DEFAULTS

EXAMPLES = """examples:
  python train.py --stage quality --data datasets/hyperkvasir
  python train.py --stage mes --backbone convnext_tiny --data datasets/limuc
  python train.py --stage mes --data frames.csv --folds 5
  python train.py --stage eval --checkpoint runs/mes-convnext_tiny/model.pt --data datasets/limuc
  python train.py --stage predict --checkpoint runs/mes-convnext_tiny/model.pt --data videos --trim
  python train.py --stage export --checkpoint runs/mes-convnext_tiny/model.pt
  python train.py --stage review --data videos --trim
"""
# The demo or a checkpoint can replace these defaults, so the parser leaves them at None.
DEFAULTS = {
    name: getattr(Settings, name)
    for name in ("weights", "image_size", "crop_scale", "epochs", "tau", "decide", "coverage")
}


# These are the same for every stage.
_FIXED = {
    name: getattr(Settings, name)
    for name in (*train.DEFAULTS, "split_by", "fps", "share", "frames", "frames_per_procedure")
    if name not in DEFAULTS
}


# Small batches, since MobileNetV2's batch norms need some 70 steps to settle from random weights.
DEMO = {"weights": "none", "image_size": 32, "crop_scale": 0.6, "epochs": 8, "batch_size": 16}


def class_list(text: str) -> list[Any]:
    names = [name.strip() for name in text.split(",")]
    grades = [data.parse_label(name) for name in names]
    classes: list[Any] = names if None in grades else grades
    if "" in names or len({data.parse_label(n, classes) for n in names}) < max(len(names), 2):
        raise argparse.ArgumentTypeError("list two or more different names, lowest grade first")
    return classes


def column_names(text: str) -> dict[str, str]:
    # A header may hold commas, so a comma counts only before the next column's name.
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    named = [(name.strip().lower(), header.strip()) for name, sign, header in pairs if sign]
    labels = [header for name, header in named if name == "label"]  # one for each rater
    columns = {name: header for name, header in named if name != "label"}
    unknown = columns.keys() - tables.COLUMNS.keys()
    if unknown or len(columns) + len(set(labels)) < len(pairs):
        names = ", ".join(tables.COLUMNS)
        raise argparse.ArgumentTypeError(
            f"write path=HEADER,label=HEADER, with each of {names} once at most, "
            "but label once for each rater"
        )
    return columns | {f"label {n}" if n > 1 else "label": h for n, h in enumerate(labels, 1)}


def make_parser() -> train.Parser:
    parser = Parser(
        description="CLoE: curriculum learning from clean to noisy endoscopy frames.\n"
        "With no --data and no default dataset, quality and mes run a synthetic demo, with\n"
        + " ".join(f"--{key.replace('_', '-')} {value}" for key, value in DEMO.items()),
        usage="%(prog)s --stage {quality,mes,eval,predict,export,review} [flags]",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    index, share = number(int, 0), number(float, 0, 1)
    group = partial(train.flag_group, parser, defaults=DEFAULTS | _FIXED)

    add = group("what to run")
    add(
        "--stage",
        "quality trains the clean/noisy model, and mes the grader. eval tests a model on labelled "
        "data, predict applies it, export writes it as ONNX, and review makes a page for readers",
        choices=[*DATASETS, "eval", "predict", "export", "review"],
        required=True,
    )
    add(
        "--data",
        "a folder, a CSV table, a video, or for review a finished run's folder "
        "(default: datasets/hyperkvasir or datasets/limuc)",
        type=Path,
    )
    add(
        "--quality",
        "a quality model or a table of scores (default: the newest runs/quality*)",
        type=Path,
    )
    add("--checkpoint", "a run's model.pt, or a cross-validation's folder", type=Path)
    add("--out", "the run's folder (default: a new one in runs/)", type=Path)
    add("--resume", "continue the run in --out (else the newest), or start it", action="store_true")
    add("--overwrite", "replace the run in --out", action="store_true")

    add = group("data")
    add("--classes", "the grades in order, such as mild,moderate,severe", type=class_list)
    add("--columns", "which header is which column, as in path=id,label=score", type=column_names)
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "type": Path, "metavar": "FILE"}
    add("--grades", "tables with more readers' grades, to join to --data", **files)
    add("--key", "the key.csv of each page that was made with --hide-names", **files)
    add("--images", "the folder that a table's files are in, or have moved to", type=Path)
    add("--procedure-labels", "each label is for a whole video or procedure", action="store_true")
    add(
        "--split-by",
        "keep each patient in one split, or split image by image",
        choices=["patient", "image"],
    )
    add("--patient-pattern", r"a regex that finds the patient in a path (default: patient_(\d+))")
    add("--folds", "the number of cross-validation folds, or published folds' path", type=Path)
    add("--fold", "train only this fold, counting from 0", type=index)
    add("--trim", "cut each frame to the endoscope's picture", action="store_true")
    add("--skip-unreadable", "leave out bad files, and rows with no label", action="store_true")

    add = group("model")
    backbones = "a torchvision name such as resnet50, seresnet50, or timm:NAME"
    add("--backbone", f"{backbones} (default: convnext_tiny; mobilenet_v2 for quality)")
    add("--weights", "imagenet, none, FILE or hf:OWNER/NAME")
    add("--freeze", "train the head alone, on features computed once", action="store_true")
    add("--train-blocks", "how many last blocks of a pretrained ViT are trained", type=index)
    add(
        "--image-size",
        "the width and height of the model's input, in pixels",
        type=number(int, models.MIN_SIZE, models.MAX_SIZE),
    )
    rgb: dict[str, Any] = {"nargs": 3, "metavar": ("R", "G", "B")}
    add("--mean", "the mean that inputs are normalised by", type=share, **rgb)
    add(
        "--std",
        "their standard deviation (default for both: the weights' own, else ImageNet's)",
        type=number(float, 1e-6, 1),
        **rgb,
    )

    train.add_method_flags(parser)

    add = group("intervals, videos, procedures and review")
    part = number(float, 0.001, 1)
    add("--coverage", "how often a grade interval should contain the true grade", type=part)
    add("--fps", "frames to take from a second of video", type=number(float, 1e-3))
    add(
        "--share",
        "a procedure gets the highest grade that this share of its frames reach",
        type=share,
    )
    add(
        "--frames-per-procedure",
        "with procedure labels, the maximum number of frames to train on from each",
        type=number(int, 1),
    )
    add("--frames", "the maximum number of frames on a review page", type=number(int, 1))
    add("--hide-names", "put ids on the review page, and the names in key.csv", action="store_true")
    add("--skip-graded", "leave the frames that these tables grade off the review page", **files)

    add = group("machine")
    add("--device", "cpu, cuda, cuda:N or mps (default: the best present)")
    usual = "(default: fp32; to train on CUDA, bf16 or else fp16)"
    add("--precision", f"the floating-point format {usual}", choices=["fp32", "bf16", "fp16"])
    add("--compile", "train through torch.compile", action="store_true")
    add("--no-cuda-graph", "on one GPU, do not replay the step as a graph", action="store_true")
    add("--no-malloc-tuning", "use less memory on Linux, but run slower", action="store_true")
    add("--plain", "run the five files alone, without the tools", action="store_true")
    parser.set_defaults(**_FIXED)
    return parser


def _check(args: Args) -> None:
    """Refuse flags that contradict each other."""
    training = args.stage in runs.TRAINING_STAGES
    if args.resume and args.overwrite:
        raise ValueError("pass either --resume or --overwrite")
    if args.resume and args.stage not in runs.RESUMABLE:
        raise ValueError("--resume is for training and predict: use --overwrite")
    if args.overwrite and not args.out:
        raise ValueError("--overwrite needs --out, to name the run to replace")
    if args.out and args.out.suffix.lower() in (".csv", ".onnx"):
        raise ValueError(f"--out is a folder for several files, not a {args.out.suffix}")
    if args.fold_count is None and (args.folds is None) != (args.fold is None):
        raise ValueError("pass --folds N to cross-validate, or published --folds with one --fold K")
    if args.fold_count is not None and not training:
        raise ValueError("--folds N is for training. To score a fold again, pass its frames.csv.")
    if args.fold_count is not None and args.fold_count < max(2, (args.fold or 0) + 1):
        raise ValueError("--folds must be at least 2, and --fold from 0 to one less than that")
    if args.stage == "review" and (args.checkpoint or args.quality):
        raise ValueError(
            "--stage review applies no model. Run predict, and pass its folder as --data."
        )
    if not training and args.stage != "review" and not args.checkpoint:
        raise ValueError(f"--stage {args.stage} needs --checkpoint, a run's model.pt")
    if args.stage in ("eval", "predict", "review") and not args.data:
        raise ValueError(f"--stage {args.stage} needs --data")
    for_mes = args.protocol not in (None, "std-a") or args.quality or args.classes
    if args.stage == "quality" and for_mes:
        raise ValueError("--protocol, --quality and --classes are for --stage mes")
    if args.freeze:
        _check_frozen(args)
    if training and args.checkpoint and runs.is_cross_validation(args.checkpoint):
        raise ValueError(
            f"--checkpoint {args.checkpoint} is the mean of several models, which cannot be "
            f"fine-tuned. Pass one of them, such as {args.checkpoint / 'fold-0' / 'model.pt'}."
        )
    if args.checkpoint and args.weights:
        raise ValueError("pass either --checkpoint or --weights")
    if not training and (args.backbone or args.image_size or args.mean or args.std):
        raise ValueError(
            "the checkpoint sets --backbone, --image-size, --mean and --std: omit them"
        )
    if (args.hide_names or args.skip_graded) and args.stage != "review":
        raise ValueError("--hide-names and --skip-graded are for --stage review. Leave them out.")
    if args.procedure_labels and args.stage not in ("mes", "eval"):
        raise ValueError("--procedure-labels is for --stage mes and eval. Leave it out.")
    if "--frames-per-procedure" in args.given and args.stage != "mes":
        raise ValueError("--frames-per-procedure is for --stage mes. Other stages follow --fps.")
    _check_paths(args)


def _check_paths(args: Args) -> None:
    further = {flag: getattr(args, flag) or [] for flag in ("grades", "key", "skip_graded")}
    named = [args.data, args.quality, args.folds, *further["grades"], *further["skip_graded"]]
    if (args.columns or args.images or args.key) and not any(map(inputs.is_table, named)):
        raise ValueError("--columns, --images and --key are for a table: pass one as --data")
    for flag in ("data", "images", "quality", "checkpoint", "folds"):
        if (path := getattr(args, flag)) and not videos.exists(path):
            raise ValueError(f"--{flag} {path}: no such file or folder. Check the path.")
    if args.weights not in (None, "imagenet", "none") and Path(args.weights).is_dir():
        raise ValueError(
            f"--weights {args.weights} is a folder. Pass the file of weights in it, such as "
            "model.safetensors or model.pt."
        )
    for flag, path in ((flag, path) for flag, paths in further.items() for path in paths):
        if not (inputs.is_table(path) and path.exists()):
            raise ValueError(
                f"--{flag.replace('_', '-')} {path}: no such table. Pass the path of a CSV file."
            )


def _check_frozen(args: Args) -> None:
    if args.stage not in runs.TRAINING_STAGES:
        raise ValueError("--freeze is for training, with --stage quality or mes")
    clashes = {"--crop-scale", "--train-blocks"} | ({"--mix"} if args.mix != "none" else set())
    if found := clashes.intersection(args.given):
        raise ValueError(
            "--freeze trains the head alone, on features that are computed once from the central "
            f"view, so it takes no {min(found)}. Leave out one of the two."
        )


def _inherited(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that fine-tuning takes from --checkpoint."""
    path = given["checkpoint"]
    about = checkpoints.read_model(path)
    if about["stage"] != given["stage"]:
        raise ValueError(
            f"--checkpoint {path} is from --stage {about['stage']}. To start --stage "
            f"{given['stage']} from its backbone under a new head, pass it as --weights."
        )
    fixed = {name: about[name] for name in ("backbone", "image_size", "classes", "mean", "std")}
    for name in fixed.keys() & given.keys():
        if given[name] != fixed[name]:
            raise ValueError(
                f"--checkpoint fixes --{name.replace('_', '-')} at {fixed[name]}. Leave that flag "
                "out, or pass the model as --weights to keep its backbone only."
            )
    return {**fixed, "weights": None, "trim": about["trim"] or given["trim"]}


def _training_values(args: Args, root: Path, demo: bool) -> dict[str, Any]:
    """In rising order of priority: defaults, the recipe, the demo's, the checkpoint's, flags."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    if args.freeze and "--patience" not in args.given:
        given["patience"] = args.epochs or frozen.DEFAULTS["epochs"]  # each phase runs to its end
    if args.freeze and args.stage == "mes" and "--monitor" not in args.given:
        given["monitor"] = "qwk"  # its accuracy barely changes, so it cannot rank epochs
    if args.backbone == "vit":
        given["backbone"] = "vit_b_16"
    if args.checkpoint and args.checkpoint.is_file():  # a folder is refused on loading
        given |= _inherited(given)
    values = DEFAULTS | train.stage_defaults(given)
    if demo:
        values |= {**DEMO, "data": root / "data" / args.stage}
    if args.freeze:
        values |= frozen.DEFAULTS
        if args.optimizer not in (None, "adamw"):
            values["lr"] = models.OPTIMIZER_RATES[args.optimizer]
        if args.weights == "none" and not demo:
            raise ValueError("--freeze needs pretrained --weights: random features stay random")
    backbone = given.get("backbone", values["backbone"])
    if args.stage == "quality":
        values["classes"] = data.QUALITY_CLASSES
    else:
        values["default_out"] = root / re.sub(r"[^\w.-]", "-", f"mes-{backbone}")
    if args.fold_count:
        values["default_out"] = root / f"cv-{values.get('default_out', Path('quality')).name}"
    return values | given


def parse_args(argv: Sequence[str] | None = None, demo: bool = False) -> Args:
    """The flags, with every default resolved. `Settings.of` freezes them."""
    parser = make_parser()
    words = sys.argv[1:] if argv is None else argv
    given = vars(parser.parse_args(words))
    given["given"] = tuple(word.partition("=")[0] for word in words if word.startswith("--"))
    if given.pop("plain"):
        parser.error("--plain is for train.py's own command line")
    # A number counts folds, unless it is the name of a folder or table of folds.
    folds, given["fold_count"] = given["folds"], None
    if str(folds).isdecimal() and not (given["fold"] is not None and folds.exists()):
        given |= {"folds": None, "fold_count": int(folds.name)}
    args = Args(**given)
    training = args.stage in runs.TRAINING_STAGES
    demo = demo or (training and not args.data and not DATASETS[args.stage].exists())
    root = Path("runs/demo" if demo else "runs")
    values = {**vars(args), "demo": demo, "root": root, "default_out": root / args.stage}
    try:
        _check(args)
        values |= _training_values(args, root, demo) if training else {}
        values["device"] = models.find_device(args.device)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return Args(**values)
