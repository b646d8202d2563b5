"""What a stage starts from: its frames, their quality scores, and the first weights."""

import itertools
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from .. import InputError, cloe, data, devices, models, train
from ..grading import grader
from ..networks import checkpoints, frozen, weights
from ..reading import checks, decoding, folders, procedure_labels, tables, videos
from ..runs import run_folder
from ..runs.run import Run
from ..settings import Settings

MAX_CLASSES = 500


def look_at_sample(frames: list[data.Frame], args: Settings) -> None:
    """Stop before the long work, if a few of the frames show that it would be in vain."""
    stills = decoding.evenly([f.path for f in frames if not videos.video_of(f.path)], 32)
    decoded = list(zip(stills, decoding.decode_all(stills, args.image_size), strict=True))
    shallow = {path: got for path, got in decoded if isinstance(got, str) and "12 bits" in got}
    checks.report_unreadable({} if args.skip_unreadable else shallow, skip=False)
    if not args.refuses_screens:
        return
    for clip in decoding.evenly(videos.videos_of(frames), 4):
        with suppress(ValueError):  # damage is reported when the video is read in full
            start = itertools.islice(videos.read_video(clip, fps=1), 4)
            decoded += [(clip, decoding.decode(picture, args.image_size)) for _, picture in start]
    facts = [(path, got.facts) for path, got in decoded if not isinstance(got, str)]
    decoding.refuse_screens([path for path, _ in facts], [got for _, got in facts])


def refuse_missing(frames: list[data.Frame], args: Settings) -> None:
    """Refuse missing files before any time goes into decoding, unless they are to be skipped."""
    missing = videos.missing(frame.path for frame in frames)
    if not args.skip_unreadable or len(missing) == len(frames):
        checks.drop_unreadable(frames, missing, skip=False)


def list_training_frames(reading: tables.Reading, run: Run) -> None:
    """Fill in the run's `listed` frames and its classes."""
    args = run.args
    with_videos = args.procedure_labels or procedure_labels.only_videos(args.data)
    found = folders.find_frames(reading, with_videos and args.stage == "mes")
    run.listed = procedure_labels.settle(found, run)
    if not (frames := own_part(run)):
        raise InputError("--folds has no frames to divide, since all are in the test split.")
    if len(frames) < len(run.listed):
        print(f"The {len(run.listed) - len(frames)} frames of the named test split are in no fold.")
    run.classes = run.classes or data.grades(frames)
    if len(run.classes) > MAX_CLASSES:
        raise InputError(
            f"--data has {len(run.classes)} classes ({data.examples(run.classes)}), and the limit "
            f"is {MAX_CLASSES}. If those are patients, pass a table with each frame's grade."
        )
    checks.check_labels(frames, run.classes, "--checkpoint" if args.checkpoint else "--classes")


def own_part(run: Run) -> list[data.Frame]:
    """The listed frames, without a named test split that a cross-validation holds out."""
    return [frame for frame in run.listed if not (run.args.fold_count and frame.split == "test")]


def first_model(run: Run) -> nn.Module:
    """The model to train. This fills in the run's normalisation and its weights' source."""
    args = run.args
    train.seed(args.seed)
    restored = run.resuming and not args.freeze  # from last.pt, which has no frozen backbone
    if args.checkpoint and not restored:
        model, saved = checkpoints.load_model(args.checkpoint)
        about: dict[str, Any] = {**saved, "source": f"{args.checkpoint} (head included)"}
        warn_of_demo(args.checkpoint, about["demo"] and not args.demo)
    else:
        start, normalised = "none" if restored else args.weights, bool(run.mean and run.std)
        model, about = weights.pretrained(
            args.backbone, len(run.classes), args.image_size, start, normalised=normalised
        )
    if args.weights != "none":
        models.freeze_early_blocks(model, args.train_blocks)
    if "train_blocks" in args.given and all(p.requires_grad for p in model.parameters()):
        warnings.warn(
            f"--train-blocks has no effect, and all of {args.backbone} trains. That flag freezes "
            "the early blocks of a pretrained ViT."
        )
    models.place(model, args.device)

    run.mean, run.std = run.mean or about["mean"], run.std or about["std"]
    run.weights_source = run.weights_source or about["source"]
    where = f"on {args.device} in {args.precision}"
    print(f"{args.backbone} at {args.image_size} px {where}, weights: {run.weights_source}")
    if args.freeze:
        frozen.check_head(model, args)
        frozen.warn_of_precision(args.precision)
        run.backbone_digest = frozen.backbone_digest(model)
        print("The backbone is frozen. Only the head trains, with no crops and no mix.")
    else:
        if args.backbone not in models.RECIPES:
            print(f"{args.backbone} gets the recipe of {models.recipe_name(args.backbone)}.")
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        print(f"{trained / 1e6:.2f} M parameters train. ", end="")
    print(f"Inputs are normalised by mean {run.mean}, std {run.std}.")
    return model


def warn_of_demo(checkpoint: Path | None, is_demo: bool) -> None:
    if is_demo:
        warnings.warn(f"{checkpoint} is a demo model, trained on synthetic frames")


def find_quality(frames: list[data.Frame], run: Run) -> None:
    """The link between the stages: find the quality model, if the frames need one."""
    scored = any(frame.quality is not None for frame in frames)
    if run.quality or scored or not cloe.PROTOCOLS[run.protocol].needs_scores:
        return
    root, demo = run.args.root, run.args.demo
    run.quality = devices.on_rank_zero(lambda: run_folder.newest_quality_model(root, demo))
    if not run.quality:
        raise InputError(
            f"--protocol {run.protocol} needs quality scores, and no finished quality run is in "
            f"{root}.\nPut some of your frames into folders named clean and noisy, and run "
            "--stage quality --data FOLDER. Or pass --quality FILE, or use --protocol std-a."
        )
    if not demo and checkpoints.read_model(run.quality).get("near_chance"):
        raise InputError(
            f"the newest quality model, {run.quality}, was near chance on its test frames. Train "
            "it again on more frames, or use --protocol std-a. To use it anyway, pass it as "
            "--quality."
        )


def quality_model(run: Run) -> grader.Grader:
    assert run.quality
    judge = grader.Grader(run.quality, device=run.args.device, trim=run.args.trim or None)
    judge.must_score_quality()
    warn_of_demo(run.quality, judge.about["demo"] and not run.args.demo)
    return judge


def add_quality(frames: list[data.Frame], run: Run, from_model: Any = None) -> None:
    """Fill in the scores from the run's table or model. Most protocols need them for training."""
    from_table = tables.is_table(run.quality)
    if run.quality and frames:
        print(f"Quality scores: {run.quality}")
        scores = (
            tables.read_scores(run.quality, frames, run.args)
            if from_table
            else devices.on_rank_zero(lambda: from_model(frames))
        )
        for frame, score in zip(frames, scores, strict=True):
            frame.quality = score
    checks.check_spread([frame.quality for frame in frames if frame.quality is not None])
    unscored = [frame for frame in frames if frame.quality is None]
    problem = (
        f"{run.quality or run.args.data} has no quality score for {len(unscored)} of {len(frames)} "
        f"frames: {data.examples(frame.path for frame in unscored)}"
    )
    required = run.args.training and cloe.PROTOCOLS[run.protocol].needs_scores
    if required and any(frame.split == "train" for frame in unscored):
        raise InputError(
            f"{problem}.\nGive each of these frames a score in that table, or pass a quality model "
            "as --quality."
        )
    if unscored and (from_table or len(unscored) < len(frames)):
        warnings.warn(problem)
