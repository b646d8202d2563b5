"""What a stage starts from: its frames, their quality scores, and the first weights."""

import itertools
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .. import InputError, cloe, data, devices, models, train
from ..grading import grader
from ..networks import checkpoints, frozen, weights
from ..reading import checks, decoding, folders, procedure_labels, tables, videos
from ..runs import run_folder
from ..settings import Settings

MAX_CLASSES = 500


def look_at_sample(frames: list[data.Frame], args: Settings) -> None:
    """Stop before the long work, if a few of the frames show that it would be in vain."""
    stills = decoding.evenly([f.path for f in frames if not videos.video_of(f.path)], 64)
    decoded, shallow = [], {}
    for path in stills:
        try:
            decoded.append((path, decoding.decode(path, args.image_size)))
        except data.TooFewBits as error:  # then most files are like this
            shallow[path] = str(error)
        except Exception:  # other damage is reported when all frames are read
            continue
    checks.report_unreadable({} if args.skip_unreadable else shallow, skip=False)
    if not args.refuses_screens:
        return
    for clip in decoding.evenly(videos.videos_of(frames), 4):
        with suppress(ValueError):  # damage is reported when the video is read in full
            start = itertools.islice(videos.read_video(clip, fps=1), 4)
            decoded += [(clip, decoding.decode(picture, args.image_size)) for _, picture in start]
    decoding.refuse_screens([path for path, _ in decoded], [frame.facts for _, frame in decoded])


def refuse_missing(frames: list[data.Frame], args: Settings) -> None:
    """Refuse missing files before any time goes into decoding, unless they are to be skipped."""
    missing = videos.missing(frame.path for frame in frames)
    if not args.skip_unreadable or len(missing) == len(frames):
        checks.drop_unreadable(frames, missing, skip=False)


class Listing(NamedTuple):
    """All that --data holds for training."""

    frames: list[data.Frame]
    classes: list[data.Label]
    given_labels: dict[str, Any]  # by path, if the labels are procedures': each row's own
    reading: tables.Reading

    @property
    def held_out(self) -> list[data.Frame]:
        """A cross-validation's named test split, which is in no fold."""
        has_folds = self.reading.args.fold_count
        return [frame for frame in self.frames if has_folds and frame.split == "test"]

    @property
    def to_split(self) -> list[data.Frame]:
        has_folds = self.reading.args.fold_count
        return [frame for frame in self.frames if not (has_folds and frame.split == "test")]

    def flags(self) -> dict[str, Any]:
        """What the data says about flags that the command may leave open."""
        if self.given_labels:
            return {"classes": self.classes, "procedure_labels": True, "protocol": "std-a"}
        return {"classes": self.classes}


def list_training_frames(args: Settings, in_study: bool) -> Listing:
    reading, given_labels = tables.Reading(args), {}
    with_videos = args.procedure_labels or procedure_labels.only_videos(args.data)
    frames = folders.find_frames(reading, with_videos and args.stage == "mes")
    if procedure_labels.are_given(frames, args):
        procedure_labels.check_flags(args, in_study)
        given_labels = {frame.path: frame.label for frame in frames}
        frames = procedure_labels.with_highest(frames, args)
    listing = Listing(frames, args.classes, given_labels, reading)
    if not listing.to_split:
        raise InputError(
            "--folds has no frames to divide, since all are in the test split. Pass --data that "
            "has training frames too. To ignore a table's split, pass --columns split="
        )
    if listing.held_out:
        print(f"The {len(listing.held_out)} frames of the named test split are in no fold.")
    classes = args.classes or data.grades(listing.to_split)
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"--data has {len(classes)} classes ({data.examples(classes)}), and the limit "
            f"is {MAX_CLASSES}. If those are patients, pass a table with each frame's grade."
        )
    owner = "--checkpoint" if args.checkpoint else "--classes"
    checks.check_labels(listing.to_split, classes, owner, reading)
    return listing._replace(classes=classes)


class Start(NamedTuple):
    """The model to train, and what its first weights say."""

    model: nn.Module
    mean: list[float]
    std: list[float]
    source: str
    backbone_digest: int | None  # if it is frozen


def first_model(args: Settings, resumed: dict[str, Any]) -> Start:
    """`resumed` is the config.json of the run that is continued, and otherwise empty."""
    train.seed(args.seed)
    restored = resumed and not args.freeze  # from last.pt, which has no frozen backbone
    if args.checkpoint and not restored:
        model, saved = checkpoints.load_model(args.checkpoint)
        about: dict[str, Any] = {**saved, "source": f"{args.checkpoint} (head included)"}
        warn_of_demo(args.checkpoint, about["demo"] and not args.demo)
    else:
        start, normalised = "none" if restored else args.weights, bool(args.mean and args.std)
        model, about = weights.pretrained(
            args.backbone, len(args.classes), args.image_size, start, normalised=normalised
        )
    if args.weights != "none":
        models.freeze_early_blocks(model, args.train_blocks)
    if "train_blocks" in args.given and all(p.requires_grad for p in model.parameters()):
        warnings.warn(
            f"--train-blocks has no effect, and all of {args.backbone} trains. That flag freezes "
            "the early blocks of a pretrained ViT."
        )
    models.place(model, args.device)

    mean, std = args.mean or about["mean"], args.std or about["std"]
    source = resumed.get("weights_source") or about["source"]
    where = f"on {args.device} in {args.precision}"
    print(f"{args.backbone} at {args.image_size} px {where}, weights: {source}")
    if args.freeze:
        frozen.check_head(model, args)
        frozen.warn_of_precision(args.precision)
        print("The backbone is frozen. Only the head trains, with no crops and no mix.")
    else:
        if args.backbone not in models.RECIPES:
            print(f"{args.backbone} gets the recipe of {models.recipe_name(args.backbone)}.")
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        print(f"{trained / 1e6:.2f} M parameters train. ", end="")
    print(f"Inputs are normalised by mean {mean}, std {std}.")
    return Start(model, mean, std, source, frozen.backbone_digest(model) if args.freeze else None)


def warn_of_demo(checkpoint: Path | None, is_demo: bool) -> None:
    if is_demo:
        warnings.warn(f"{checkpoint} is a demo model, trained on synthetic frames")


def find_quality(frames: list[data.Frame], args: Settings) -> Path | None:
    """The link between the stages: --quality, or else the newest quality model if one is needed."""
    scored = any(frame.quality is not None for frame in frames)
    if args.quality or scored or not cloe.PROTOCOLS[args.protocol].needs_scores:
        return args.quality
    newest = devices.on_rank_zero(lambda: run_folder.newest_quality_model(args.root, args.demo))
    if not newest:
        raise InputError(
            f"--protocol {args.protocol} needs quality scores, and no finished quality run is in "
            f"{args.root}.\nPut some of your frames into folders named clean and noisy, and run "
            "--stage quality --data FOLDER. Or pass --quality FILE, or use --protocol std-a."
        )
    if not args.demo and checkpoints.read_model(newest).get("near_chance"):
        raise InputError(
            f"the newest quality model, {newest}, was near chance on its test frames. Train it "
            "again on more frames, or use --protocol std-a. To use it anyway, pass it as --quality."
        )
    return newest


def quality_model(args: Settings) -> grader.Grader:
    assert args.quality
    judge = grader.Grader(args.quality, device=args.device, trim=args.trim or None)
    judge.must_score_quality()
    warn_of_demo(args.quality, judge.about["demo"] and not args.demo)
    return judge


def add_quality(frames: list[data.Frame], args: Settings, from_model: Any = None) -> None:
    """Fill in the scores from the run's table or model. Most protocols need them for training."""
    from_table = tables.is_table(args.quality)
    if args.quality and frames:
        print(f"Quality scores: {args.quality}")
        scores = (
            tables.read_scores(args.quality, frames, args)
            if from_table
            else devices.on_rank_zero(lambda: from_model(frames))
        )
        for frame, score in zip(frames, scores, strict=True):
            frame.quality = score
    checks.check_spread([frame.quality for frame in frames if frame.quality is not None])
    unscored = [frame for frame in frames if frame.quality is None]
    problem = (
        f"{args.quality or args.data} has no quality score for {len(unscored)} of {len(frames)} "
        f"frames: {data.examples(frame.path for frame in unscored)}"
    )
    required = args.training and cloe.PROTOCOLS[args.protocol].needs_scores
    if required and any(frame.split == "train" for frame in unscored):
        raise InputError(
            f"{problem}.\nGive each of these frames a score in that table, or pass a quality model "
            "as --quality."
        )
    if unscored and (from_table or len(unscored) < len(frames)):
        warnings.warn(problem)
