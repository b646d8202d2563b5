"""What a stage starts from: its frames, their quality scores, and the first weights."""

import os
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from . import data, devices, models, runs, train
from .grading import grader
from .networks import checkpoints, frozen, pooling, weights
from .reading import cache, checks, decoding, folders, folds, procedure_labels, tables, videos
from .reading.videos import VIDEO_SUFFIXES
from .settings import Settings

MAX_CLASSES = 500


def write_demo(folder: Path) -> None:
    if TYPE_CHECKING or __package__ == "harness":
        import demo
    else:
        from .. import demo
    if not folder.exists():
        demo.write_frames(folder.parent)


def table_flags(table: Path, args: Settings) -> dict[str, Any]:
    """--columns and --images describe the --data table. If there is none, they describe others.

    For absolute paths that lead nowhere, --images serves every table.
    """
    other = is_table(args.data) and not table.samefile(args.data)
    if other:
        return {"moved_to": args.images} if args.images else {}
    return {"columns": args.columns, "images": args.images}


def find_frames(args: Settings, videos: bool = False) -> list[data.Frame]:
    labelled = args.stage not in ("predict", "review")
    frames = folders.find_frames(
        args.data,
        args.classes,
        args.patient_pattern,
        labelled=labelled,
        skip_unlabelled=args.skip_unreadable,
        suffixes=VIDEO_SUFFIXES if videos else (),
        grades=[(table, table_flags(table, args)) for table in args.grades or ()],
        procedure_labels=args.procedure_labels,
        key=tables.read_keys(args.key or (), args.images),
        loose_raters=args.rules >= 3,
        **table_flags(args.data, args),
    )
    if labelled:
        checks.check_patients(frames)
    if args.folds and args.fold is not None:
        folds.apply_fold(frames, args.folds, args.fold, **table_flags(args.folds, args))
    return frames


def missing_files(frames: list[data.Frame], args: Settings) -> dict[str, str]:
    """Refuse missing files before any time goes into decoding, unless they are to be skipped."""
    missing = {f.path: videos.why_missing(f.path) for f in frames if not videos.exists(f.path)}
    if not args.skip_unreadable or len(missing) == len(frames):
        checks.drop_unreadable(frames, missing, skip=False)
    return missing


def _labelled_frames(args: Settings) -> tuple[list[data.Frame], Settings]:
    with_videos = args.procedure_labels or procedure_labels.only_videos(args.data)
    return procedure_labels.settle(find_frames(args, with_videos and args.stage == "mes"), args)


def list_again(args: Settings) -> list[data.Frame]:
    """The labelled frames again, without printing what the command has already said about them."""
    with warnings.catch_warnings(), redirect_stdout(None):
        warnings.simplefilter("ignore")
        return _labelled_frames(args)[0]


def training_frames(args: Settings) -> tuple[list[data.Frame], Settings]:
    """The labelled frames, and the settings with their classes."""
    if args.demo:
        devices.on_rank_zero(lambda: write_demo(args.data))
    frames, args = _labelled_frames(args)
    if args.rules == 1:
        _warn_of_older_rules(frames, args)
    if args.fold_count:
        frames = hold_out_fold(frames, args)
    classes = args.classes or sorted({frame.label for frame in frames if frame.label is not None})
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"--data has {len(classes)} classes ({data.examples(classes)}), and the limit is "
            f"{MAX_CLASSES}. If those are patients, pass a table with each frame's grade."
        )
    checks.check_labels(frames, classes, "--checkpoint" if args.checkpoint else "--classes")
    return frames, replace(args, classes=classes)


def _warn_of_older_rules(frames: list[data.Frame], args: Settings) -> None:
    if args.split_by == "patient" and any(f.procedure and not f.patient for f in frames):
        warnings.warn(
            "this study keeps the split that it began with, which can cut a procedure in two and "
            "make the metrics optimistic. To keep procedures whole, start again in another --out."
        )
    if args.trim:
        warnings.warn("--trim has changed since this study began, and now keeps glare in frames")


def _as_drawn(frames: list[data.Frame], args: Settings) -> list[data.Frame]:
    """Copies of the frames, whose patients and procedures say what a split must keep whole."""
    if args.rules >= 3:
        return folds.linked(frames)
    return [replace(f, procedure=None if args.rules == 1 else f.procedure) for f in frames]


def hold_out_fold(frames: list[data.Frame], args: Settings) -> list[data.Frame]:
    """The frames to cross-validate on, with one fold as their test split."""
    assert args.fold_count
    pool = [frame for frame in frames if frame.split != "test"]
    if not pool:
        raise ValueError(
            "--folds has no frames to divide, because all of them are in the test split."
        )
    if len(pool) < len(frames):
        print(f"The {len(frames) - len(pool)} frames of the named test split are in no fold.")
    if not any(frame.patient for frame in pool):
        warnings.warn(
            "no patients are known, so a patient may be in several folds, which makes the metrics "
            "optimistic. Name them with --columns patient=HEADER or --patient-pattern."
        )
    drawn = folds.draw_folds(_as_drawn(pool, args), args.fold_count, args.split_by == "patient")
    for frame, fold in zip(pool, drawn, strict=True):
        frame.split = "test" if fold == args.fold else "train"
    return pool


def first_model(args: Settings) -> tuple[nn.Module, Settings]:
    """The model to train, and the settings with its normalisation and its weights' source."""
    train.seed(args.seed)
    restored = args.resuming and not args.freeze  # from last.pt, which has no frozen backbone
    if args.checkpoint and not restored:
        model, saved = checkpoints.load_model(args.checkpoint)
        about: dict[str, Any] = {**saved, "source": f"{args.checkpoint} (head included)"}
        warn_of_demo(args.checkpoint, about["demo"] and not args.demo)
    else:
        start = "none" if restored else args.weights
        model, about = weights.pretrained(
            args.backbone,
            len(args.classes),
            args.image_size,
            start,
            normalised=bool(args.mean and args.std) or restored,
            rules=args.rules,
        )
    # Format version 1 froze layers in this one class only, and its runs go on as they began.
    left_whole = args.resumes == 1 and type(model).__name__ != "VisionTransformer"
    if args.weights != "none" and not left_whole:
        models.freeze_early_blocks(model, args.train_blocks)
    if "--train-blocks" in args.given and all(p.requires_grad for p in model.parameters()):
        warnings.warn(
            f"--train-blocks has no effect, and all of {args.backbone} trains. That flag freezes "
            "the early blocks of a pretrained ViT."
        )
    models.place(model, args.device)

    mean, std = args.mean or about["mean"], args.std or about["std"]
    source = args.weights_source if args.resuming else about["source"]
    where = f"on {args.device} in {args.precision}"
    print(f"{args.backbone} at {args.image_size} px {where}, weights: {source}")
    digest = None
    if not args.freeze and args.backbone not in models.RECIPES:
        print(f"{args.backbone} gets the recipe of {models.recipe_name(args.backbone)}.")
    if args.freeze:
        frozen.check_head(model, args)
        frozen.warn_of_precision(args.precision)
        digest = frozen.backbone_digest(model)
        print("The backbone is frozen. Only the head trains, with no crops and no mix.")
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    print("" if args.freeze else f"{trained / 1e6:.2f} M parameters train. ", end="")
    print(f"Inputs are normalised by mean {mean}, std {std}.")
    return model, replace(args, mean=mean, std=std, weights_source=source, backbone_digest=digest)


def warn_of_demo(checkpoint: Path | None, is_demo: bool) -> None:
    if is_demo:
        warnings.warn(f"{checkpoint} is a demo model, trained on synthetic frames")


def make_store(frames: list[data.Frame], model: nn.Module | None, args: Settings) -> cache.Store:
    """The frames' pixels or, under --freeze, the features that the `model` gives them."""
    paths = [frame.path for frame in frames]
    if model is None or not args.freeze:
        return cache.Images(paths, args.image_size, args.trim)
    if not args.procedure_labels:
        return frozen.Features(model, [frame.path for frame in list_again(args)], paths, args)
    judge = _quality_model(args) if args.quality and not is_table(args.quality) else None
    score = judge and (lambda images: [row["quality"] for row in judge.stream(images)])
    samples = pooling.Samples(model, frames, score, args)
    checks.report_unreadable(samples.errors, args.skip_unreadable)
    return samples


def decode_and_split(
    frames: list[data.Frame], args: Settings, model: nn.Module | None = None
) -> tuple[list[data.Frame], cache.Store, Settings]:
    """The readable frames in their splits, their pixels, and the settings with `skipped`.

    Under --freeze, the `model`'s features take the pixels' place.
    """
    missing = missing_files(frames, args)
    if args.procedure_labels:
        missing = {}  # a procedure counts a missing file as damage
    present = [frame for frame in frames if frame.path not in missing]
    if dist.is_initialized():  # decode once; other machines then fill caches of their own
        devices.on_rank_zero(lambda: make_store(present, model, args).unreadable)
    store = make_store(present, model, args)
    # Split first, so that dropping an unreadable file does not move other frames to another split.
    data.draw_splits(drawn := _as_drawn(frames, args), by_patient=args.split_by == "patient")
    for frame, copy in zip(frames, drawn, strict=True):
        frame.split = copy.split
    unreadable = missing | store.unreadable
    if args.resuming and unreadable:
        raise ValueError(
            f"cannot resume: restore {data.examples(unreadable)}, which cannot be read."
        )
    frames = checks.drop_unreadable(frames, unreadable, args.skip_unreadable)
    checks.check_splits(frames, args.classes)
    checks.report_leaks(frames, [facts.digest for facts in store.facts])
    decoding.warn_of_pictures([frame.path for frame in frames], store.facts)
    damaged = store.errors if isinstance(store, pooling.Samples) else unreadable
    return frames, store, replace(args, skipped=sorted({*args.skipped, *damaged}))


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in tables.PAPERWORK_SUFFIXES


def add_quality(
    frames: list[data.Frame], args: Settings, required: bool, store: cache.Store | None = None
) -> None:
    """Fill in the scores from --quality. If `required`, every training frame must have one.

    A `store` that holds these frames' pixels may save decoding them again.
    """
    if args.quality and frames:
        print(f"Quality scores: {args.quality}")
        if isinstance(store, pooling.Samples) and not is_table(args.quality):
            return  # the model has scored the sampled frames already
        if is_table(args.quality):
            scores = tables.read_scores(args.quality, frames, **table_flags(args.quality, args))
        else:
            scores = devices.on_rank_zero(lambda: model_scores(frames, args, store))
        for frame, score in zip(frames, scores, strict=True):
            frame.quality = score
    checks.check_spread([frame.quality for frame in frames if frame.quality is not None])
    unscored = [frame for frame in frames if frame.quality is None]
    problem = (
        f"{args.quality or args.data} has no quality score for {len(unscored)} of {len(frames)} "
        f"frames: {data.examples(frame.path for frame in unscored)}"
    )
    if required and any(frame.split == "train" for frame in unscored):
        raise ValueError(
            f"{problem}.\nGive each of these frames a score in that table, or pass a quality model "
            "as --quality."
        )
    if unscored and (args.quality or len(unscored) < len(frames)):
        warnings.warn(problem)


def _quality_model(args: Settings) -> grader.Grader:
    assert args.quality
    judge = grader.Grader(args.quality, device=args.device, trim=args.trim or None)
    judge.must_score_quality()
    warn_of_demo(args.quality, judge.about["demo"] and not args.demo)
    return judge


def model_scores(
    frames: list[data.Frame], args: Settings, store: cache.Store | None = None
) -> list[float | None]:
    """P(clean) from a quality model. It is cached, since every run of a study asks again."""
    assert args.quality
    judge = _quality_model(args)
    paths = [frame.path for frame in frames]
    purpose = f"scores-{'trimmed' if args.trim else 'whole'}.npz"
    judges = map(os.path.abspath, runs.model_files(args.quality))
    saved_as, sample = cache.file_for([*judges, *paths], purpose), cache.sample_digest(paths)
    if (saved := cache.read_arrays(saved_as)).get("sample") == sample:
        return saved["scores"].tolist()
    scores: list[Any] = []
    if isinstance(store, cache.Images) and judge._decodes_as(store.size, store.trim):
        batches = torch.arange(len(paths)).split(grader.BATCH)
        for batch in data.progress(batches, len(batches), "scoring"):
            images = judge.preprocess(*store.take(batch, judge.device))
            scores += [clean for _, clean in judge.forward(images)]
    else:
        rows = list(judge.stream(paths))
        checks.drop_unreadable(frames, grader.errors(rows), skip=False)
        scores = [row["quality"] for row in rows]
    with runs.atomic(saved_as) as file:
        np.savez(file, scores=scores, sample=sample)
    return scores
