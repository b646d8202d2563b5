"""Labels that describe a whole procedure, as the one score in an endoscopy report does."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import InputError, data, terminal
from ..settings import Settings
from . import raters, videos


def only_videos(folder: Path) -> bool:
    """Whether the grade folders hold videos and no images. A stray video changes nothing."""
    if not folder.is_dir():
        return False
    kinds = set()
    for inner, names in data.walk(str(folder)):
        if os.path.relpath(inner, folder) != ".":  # a file at the top is in no grade folder
            kinds |= {videos.is_video(n) for n in names if videos.is_video(n) or data.is_image(n)}
    return kinds == {True}


def are_given(frames: list[data.Frame], args: Settings) -> bool:
    """Whether the labels describe procedures, by the flag or because the rows are whole videos."""
    whole = [frame for frame in frames if videos.is_video(frame.path)]
    mixed = 0 < len(whole) < len(frames)
    skipped = mixed and args.skip_unreadable and args.training
    implied = bool(whole) and args.stage != "quality" and not skipped
    if not (args.procedure_labels or implied):
        if "frames_per_procedure" in args.given:
            raise InputError(
                "--frames-per-procedure is for labels of whole procedures, and --data labels "
                "single frames. Leave it out, or pass --procedure-labels."
            )
        return False
    if mixed:
        still = next(frame.path for frame in frames if not videos.is_video(frame.path))
        raise InputError(
            f"--data mixes whole videos ({len(whole)}, such as {whole[0].path}) with single frames "
            f"({len(frames) - len(whole)}, such as {still}). A video's label is not that of each "
            "of its frames, so put the two kinds of row in separate tables."
        )
    if loose := [frame.path for frame in videos.as_procedures(frames) if not frame.procedure]:
        raise InputError(
            f"--procedure-labels needs a table with a `procedure` for every image. It is "
            f"missing for {data.examples(loose)}. Add that column, or name it with --columns."
        )
    return True


def grouped(frames: Sequence[data.Frame]) -> list[list[data.Frame]]:
    """The rows of each procedure. Two patients may each have one that is called "baseline"."""
    groups = defaultdict(list)
    for frame in frames:
        groups[frame.procedure, frame.patient].append(frame)
    return list(groups.values())


def with_highest(frames: list[data.Frame], args: Settings) -> list[data.Frame]:
    """Copies of the rows, each with its procedure and that procedure's highest label."""
    frames = videos.as_procedures(frames)
    kind = "video(s)" if videos.is_video(frames[0].path) else "image(s)"
    groups, raised = grouped(frames), []
    for rows in groups:
        if len({frame.split or "train" for frame in rows}) > 1:
            raise InputError(
                f"the procedure {rows[0].procedure} has rows in two splits. It has only one label, "
                "so put all its rows in one split."
            )
        labels = raters.rising({frame.label for frame in rows}, args.classes)
        if len(labels) > 1:
            raised.append(str(rows[0].procedure))
        for frame in rows:
            frame.label = labels[-1]
    print(
        f"Each label describes a whole procedure: {len(groups)} procedure(s), from {len(frames)} "
        f"{kind}. Training takes up to {args.frames_per_procedure} frames of each."
    )
    if raised:
        print(
            f"  {len(raised)} procedure(s) have rows with different labels, and take the highest: "
            f"{data.examples(raised)}"
        )
    return frames


def check_flags(args: Settings, in_study: bool) -> None:
    problem = "--data has one label for each procedure"
    if in_study:
        raise InputError(
            f"{problem}, and ablate.py's studies need frame labels. Train with train.py, and then "
            "use ablate.py --compare."
        )
    if not args.freeze:
        remedy = "Pass --freeze"
        if args.weights in ("imagenet", "none"):  # so the user has no file or checkpoint to freeze
            remedy = (
                "In place of any --weights, pass --freeze --backbone timm:vit_small_patch14_dinov2 "
                "--weights hf:facebook/dinov2-small"
            )
        raise InputError(f"{problem}, and training from those needs a frozen backbone. {remedy}")
    for name, allowed in (("protocol", "std-a"), ("optimizer", "adamw")):
        if name in args.given and getattr(args, name) != allowed:
            flag = terminal.flag(name)
            raise InputError(f"{problem}, so pass {flag} {allowed}, or leave that flag out.")
    if args.split_by == "image":
        raise InputError(f"{problem}, so pass --split-by patient or --split-by procedure.")
    if "coverage" in args.given:
        raise InputError(f"{problem}, and grade intervals need frame labels. Leave out --coverage.")
