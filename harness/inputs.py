"""What a stage starts from: its frames, their quality scores, and the first weights."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch.distributed as dist
from torch import nn

from . import data, devices, grader, loader, models, runs
from .settings import Settings


def write_demo(folder: Path) -> None:
    if TYPE_CHECKING or __package__ == "harness":
        import demo
    else:
        from .. import demo
    if not folder.exists():
        demo.write_frames(folder.parent)


def find_frames(args: Settings) -> list[data.Frame]:
    labelled = args.stage != "predict"
    frames = data.find_frames(args.data, args.classes, args.patient_pattern, labelled)
    if args.folds and args.fold is not None:
        data.apply_fold(frames, args.folds, args.fold)
    return frames


def training_frames(args: Settings) -> tuple[list[data.Frame], Settings]:
    """The labelled frames, and the settings with their classes."""
    if args.demo:
        devices.on_rank_zero(lambda: write_demo(args.data))
    frames = find_frames(args)
    classes = args.classes or sorted({frame.label for frame in frames if frame.label is not None})
    data.check_labels(frames, classes, "--checkpoint" if args.checkpoint else "--classes")
    return frames, replace(args, classes=classes)


def first_model(args: Settings) -> tuple[nn.Module, Settings]:
    """The model to train, and the settings with its normalisation and its weights' source."""
    devices.seed(args.seed)
    if args.checkpoint:
        model, about = models.load_model(args.checkpoint)
        about["source"] = f"{args.checkpoint} (head included)"
        warn_of_demo(args.checkpoint, about["demo"] and not args.demo)
    else:
        classes = len(args.classes)
        model, about = models.pretrained(args.backbone, classes, args.image_size, args.weights)
    if args.weights != "none":
        models.freeze_early_blocks(model, args.train_blocks)
    models.place(model, args.device)
    print(f"{args.backbone} at {args.image_size} px on {args.device}, weights: {about['source']}")
    return model, replace(
        args, mean=about["mean"], std=about["std"], weights_source=about["source"]
    )


def warn_of_demo(checkpoint: Path | None, is_demo: bool) -> None:
    if is_demo:
        warnings.warn(f"{checkpoint} is a demo model, trained on synthetic frames")


def decode_and_split(
    frames: list[data.Frame], args: Settings
) -> tuple[list[data.Frame], loader.Images]:
    """The readable frames, each in a split, and their pixels in the same order."""
    paths = [frame.path for frame in frames]
    if dist.is_initialized():  # decode once; other machines then fill caches of their own
        devices.on_rank_zero(lambda: loader.Images(paths, args.image_size).unreadable)
    store = loader.Images(paths, args.image_size)
    # Split first, so that dropping an unreadable file does not move other frames to another split.
    data.draw_splits(frames, by_patient=args.split_by == "patient")
    frames = data.drop_unreadable(frames, store.unreadable, args.skip_unreadable)
    data.check_splits(frames, args.classes)
    data.report_leaks(frames, digests(store))
    return frames, store


def digests(store: loader.Images) -> list[int]:
    """A digest of each readable frame's pixels."""
    return [store.digests[row] for row in store.rows.tolist()]


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in data.PAPERWORK_SUFFIXES


def add_quality(frames: list[data.Frame], args: Settings, required: bool) -> None:
    """Fill in the scores from --quality. If `required`, every training frame must have one."""
    if args.quality and frames:
        print(f"Quality scores: {args.quality}")
        if is_table(args.quality):
            scores = data.read_scores(args.quality, frames)
        else:
            scores = devices.on_rank_zero(lambda: model_scores(frames, args))
        for frame, score in zip(frames, scores, strict=True):
            frame.quality = score
    data.check_spread([frame.quality for frame in frames if frame.quality is not None])
    unscored = [frame for frame in frames if frame.quality is None]
    problem = (
        f"{args.quality or args.data} has no quality score for {len(unscored)} of {len(frames)} "
        f"frames: {data.examples(frame.path for frame in unscored)}"
    )
    if required and any(frame.split == "train" for frame in unscored):
        raise ValueError(f"{problem}.\nAdd their rows, or pass a quality model as --quality.")
    if unscored and (args.quality or len(unscored) < len(frames)):
        warnings.warn(problem)


def model_scores(frames: list[data.Frame], args: Settings) -> list[float | None]:
    """P(clean) from a quality model. It is cached, since every run of a study asks again."""
    assert args.quality
    judge = grader.Grader(args.quality, device=args.device)
    judge.must_score_quality()
    warn_of_demo(args.quality, judge.about["demo"] and not args.demo)
    paths = [frame.path for frame in frames]
    cache = loader.cache_path([os.path.abspath(args.quality), *paths], "scores-v1.npy")
    if not cache.exists():
        with runs.atomic(cache) as file:
            np.save(file, [row["quality"] for row in judge(paths)])
    return np.load(cache).tolist()
