"""Labels that describe a whole procedure, as the one score in an endoscopy report does."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import InputError, data, terminal
from ..runs.run import Run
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


def settle(frames: list[data.Frame], run: Run) -> list[data.Frame]:
    """If the labels are procedures', give each row its procedure's, and set `procedure_labels`."""
    args, whole = run.args, [frame for frame in frames if videos.is_video(frame.path)]
    mixed = 0 < len(whole) < len(frames)
    skipped = mixed and args.skip_unreadable and args.training
    implied = bool(whole) and args.stage != "quality" and not skipped
    if not (args.procedure_labels or implied):
        if "frames_per_procedure" in args.given:
            raise InputError(
                "--frames-per-procedure is for labels of whole procedures, and --data labels "
                "single frames. Leave it out, or pass --procedure-labels."
            )
        return frames
    if mixed:
        still = next(frame.path for frame in frames if not videos.is_video(frame.path))
        raise InputError(
            f"--data mixes whole videos ({len(whole)}, such as {whole[0].path}) with single frames "
            f"({len(frames) - len(whole)}, such as {still}). A video's label is not that of each "
            "of its frames, so put the two kinds of row in separate tables."
        )
    require_procedures(frames)
    frames = videos.as_procedures(frames)
    run.procedure_labels, run.given_labels = True, {frame.path: frame.label for frame in frames}
    if args.training:
        _check_flags(args, in_study=run.peers is not None)
        _take_highest(frames, "video(s)" if whole else "image(s)", args)
        run.protocol = "std-a"
    return frames


def require_procedures(frames: list[data.Frame]) -> None:
    if loose := [frame.path for frame in videos.as_procedures(frames) if not frame.procedure]:
        raise InputError(
            f"--procedure-labels needs a table with a `procedure` for every image. It is "
            f"missing for {data.examples(loose)}. Add that column, or name it with --columns."
        )


def grouped(frames: Sequence[data.Frame]) -> list[list[data.Frame]]:
    """The rows of each procedure. Two patients may each have one that is called "baseline"."""
    groups = defaultdict(list)
    for frame in frames:
        groups[frame.procedure, frame.patient].append(frame)
    return list(groups.values())


def _take_highest(frames: list[data.Frame], kind: str, args: Settings) -> None:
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


def _check_flags(args: Settings, in_study: bool) -> None:
    problem = "--data has one label for each procedure"
    if in_study:
        raise InputError(
            f"{problem}, and ablate.py's studies need frame labels. Train with train.py, and then "
            "use ablate.py --compare."
        )
    if not args.freeze:
        raise InputError(
            f"{problem}, and training from those needs a frozen backbone. Pass --freeze --backbone "
            "timm:vit_small_patch14_dinov2 --weights hf:facebook/dinov2-small"
        )
    for name, allowed in (("protocol", "std-a"), ("optimizer", "adamw")):
        if name in args.given and getattr(args, name) != allowed:
            flag = terminal.flag(name)
            raise InputError(f"{problem}, so pass {flag} {allowed}, or leave that flag out.")
    if args.split_by == "image":
        raise InputError(f"{problem}, so pass --split-by patient or --split-by procedure.")
    if "coverage" in args.given:
        raise InputError(f"{problem}, and grade intervals need frame labels. Leave out --coverage.")
