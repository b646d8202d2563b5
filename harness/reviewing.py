"""--stage review: choose the frames that a clinician should grade."""

import random
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from . import data, inputs, run_tables, runs, saving, scoring
from .grading import procedures
from .pages import results, review
from .reading import videos
from .run_tables import Row
from .settings import Settings

_MAYO = [0, 1, 2, 3]


def make_page(args: Settings, notes: list[str]) -> Settings:
    if args.folder.resolve() == args.data.resolve():
        raise ValueError("--out must not be --data. Choose another folder for the page.")
    if args.data.suffix == ".pt":
        raise ValueError(f"--data {args.data} is a model. Pass its run's folder.")
    with ExitStack() as held:
        out = saving.lock_run(held, args)
        rows, found = _from_run(args) if runs.read_config(args.data) else _from_frames(args)
        run = replace(found, out=out, classes=found.classes or _MAYO)
        frames = list(review.with_pictures(rows, run.trim))
        if not frames:
            raise ValueError(f"no frame of --data {args.data} can be read. See the warnings.")
        random.Random(run.seed).shuffle(frames)  # their order would hint at their grades
        saving.start_run([], run, warnings=notes)
        saving.save("review.html", review.page(frames, run), run)
    print(f"Wrote {out / 'review.html'}, with {len(frames)} frames. Open it in a browser.")
    print(
        "The page holds patients' images and their paths. Share it only where you may share those."
    )
    return run


# Choosing


def _from_run(args: Settings) -> tuple[list[Row], Settings]:
    """Each procedure's worst frame, then the marked frames, and then the most doubted labels."""
    run = results.read_run(args.data)
    named = (row | {"path": procedures.frame_name(row)} for row in run.rows)
    rows = {row["path"]: row for row in named}

    def listed(table: str, key: str, column: str) -> list[Row]:
        file = run.folder / table
        found = run_tables.read_rows(file, run.classes, key) if file.exists() else []
        return [rows[row[column]] for row in found if column in row]

    chosen = _even(listed("procedures.csv", "procedure", "worst_frame"), args.frames)
    for reason in ("uncertain", "quality"):  # a blank frame has nothing to grade
        taken = {row["path"] for row in chosen}
        marked = [r for r in rows.values() if r.get("review") == reason and r["path"] not in taken]
        chosen += _even(marked, args.frames - len(chosen))
    chosen += listed("suspects.csv", "path", "path")
    if not chosen:
        print(f"{run.folder} marks no frame for review, so the page has an even sample.")
        chosen = _even(list(rows.values()), args.frames)

    # A run knows only the grades that its data had, and a reader needs the whole scale.
    mayo = run.classes == data.QUALITY_CLASSES or set(run.classes) <= set(_MAYO)
    classes = args.classes or (_MAYO if mayo else run.classes)
    unique = list({row["path"]: row for row in chosen}.values())[: args.frames]
    return unique, replace(args, classes=classes, trim=args.trim or run.config.get("trim", False))


def _from_frames(args: Settings) -> tuple[list[Row], Settings]:
    """An even sample of images, and of the frames that `predict` would take from videos."""
    rows: list[Any] = []
    frames = inputs.find_frames(args, videos=True)
    for frame in data.progress(frames, len(frames), "listing"):
        row = {"path": frame.path, **scoring.known(frame)}
        if not videos.is_video(frame.path):
            rows.append(row)
            continue
        seconds, damage = videos.readable_length(frame.path)
        if damage:
            warnings.warn(f"{frame.path} is left out from {max(seconds, 0):.1f} s on: {damage}")
        row |= {"procedure": frame.procedure or frame.path, "sampled": True}
        times = (slot / args.fps for slot in range(int(seconds * args.fps // 1) + 1))
        rows += [row | {"path": f"{frame.path}#t={time:.3f}"} for time in times]
    return _even(rows, args.frames), args


def _even(rows: list[Row], count: int) -> list[Row]:
    """At most `count` rows: as many from each procedure as can be, evenly spaced within it."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.get("procedure"), row.get("patient")].append(row)
    waiting = random.Random(0).sample(list(groups.values()), len(groups))
    waiting.sort(key=len, reverse=True)  # what a small one cannot fill goes to the others
    chosen: list[Row] = []
    while waiting:
        share = (count - len(chosen)) // len(waiting)
        group = waiting.pop()
        share = min(share, len(group))
        chosen += [group[(2 * i + 1) * len(group) // (2 * share)] for i in range(share)]
    return chosen
