"""--stage review: choose the frames that a clinician should grade."""

import bisect
import random
import re
import warnings
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

from .. import data, terminal
from ..grading import procedures
from ..pages import results, review
from ..reading import decoding, hidden_names, locating, tables, videos
from ..runs import run_folder, run_tables, saving
from ..runs.records import Row
from ..runs.run import Run
from ..settings import Settings
from . import inputs


def make_page(run: Run) -> None:
    args = run.args
    if run.folder.resolve() == args.data.resolve():
        raise ValueError("--out must not be --data. Choose another folder for the page.")
    if args.data.suffix == ".pt":
        raise ValueError(f"--data {args.data} is a model. Pass its run's folder.")
    with ExitStack() as held:
        run.folder = saving.lock_run(held, run)
        rows = _from_run(run) if run_folder.read_config(args.data) else _from_frames(args)
        run.classes = run.classes or review.MAYO
        frames = list(review.with_pictures(rows, args.trim))
        if not frames:
            raise ValueError(f"no frame of --data {args.data} can be read. See the warnings.")
        random.Random(args.seed).shuffle(frames)  # their order would hint at their grades
        saving.start(run.config(), run)
        if args.hide_names:
            frames, key = hidden_names.hide(frames)
            run.save(hidden_names.KEY, key)
        run.save("review.html", review.page(frames, run))
    _print_instructions(len(frames), run)


def _print_instructions(count: int, run: Run) -> None:
    args, page, key = run.args, run.folder / "review.html", run.folder / hidden_names.KEY
    print(f"Wrote {page}, with {count} frames. Open it in a browser.")
    if args.hide_names:
        print(f"Send review.html alone. Keep {key}: it turns the page's ids back into frames.")
        print("Text that is burned into the pictures, such as a patient's name, is not removed.")
    else:
        print("The page holds patients' images and paths. Share it only where you may share those.")
        print("--hide-names leaves the paths out.")
    flags = [*["--key", key] * args.hide_names, *["--trim"] * args.trim]
    scale = [] if run.classes == review.MAYO else ["--classes", ",".join(map(str, run.classes))]
    print("\nTo train on the file that the reader downloads, here called GRADES.csv:")
    print(" ", terminal.command("train", "--stage", "quality", "--data", "GRADES.csv", *flags))
    print(" ", terminal.command("train", "--stage", "mes", "--data", "GRADES.csv", *flags, *scale))
    print("To add it to earlier grades, pass --data EARLIER.csv --grades GRADES.csv instead.")


# Choosing


def _from_run(page: Run) -> list[Row]:
    """Each procedure's worst frame, then the marked frames, and then the most doubted labels."""
    args, run = page.args, results.read_run(page.args.data)
    named = (row | {"path": procedures.frame_name(row)} for row in run.rows)
    rows = {row["path"]: row for row in _ungraded(list(named), args)}

    def listed(table: str, key: str, column: str) -> list[Row]:
        return [rows[row[column]] for row in run.table(table, key) if row.get(column) in rows]

    chosen = _even(listed("procedures.csv", "procedure", "worst_frame"), args.frames)
    for reason in ("uncertain", "unfamiliar", "quality"):  # a blank frame has nothing to grade
        taken = {row["path"] for row in chosen}
        marked = [r for r in rows.values() if r.get("review") == reason and r["path"] not in taken]
        chosen += _even(marked, args.frames - len(chosen))
    chosen += listed("suspects.csv", "path", "path")
    if not chosen:
        print(
            f"{run.folder} marks no frame for review, so the page's frames are spread evenly over "
            "the data."
        )
        chosen = _even(list(rows.values()), args.frames)

    # A run knows only the grades that its data had, and a reader needs the whole scale.
    mayo = run.classes == data.QUALITY_CLASSES or set(run.classes) <= set(review.MAYO)
    page.classes = page.classes or (review.MAYO if mayo else run.classes)
    return list({row["path"]: row for row in chosen}.values())[: args.frames]


def _from_frames(args: Settings) -> list[Row]:
    """An even sample of images, and of the frames that `predict` would take from videos."""
    rows: list[Any] = []
    frames = inputs.find_frames(args, with_videos=True)
    for frame in data.progress(frames, len(frames), "listing"):
        row = {"path": frame.path, **run_tables.known(frame)}
        if not videos.is_video(frame.path):
            rows.append(row)
            continue
        seconds, damage = videos.readable_length(frame.path)
        if damage:
            warnings.warn(f"{frame.path} is left out from {max(seconds, 0):.1f} s on: {damage}")
        row |= {"procedure": frame.procedure or frame.path, "sampled": True}
        times = (slot / args.fps for slot in range(int(seconds * args.fps // 1) + 1))
        rows += [row | {"path": f"{frame.path}#t={time:.3f}"} for time in times]
    return _even(_ungraded(rows, args), args.frames)


def _ungraded(rows: list[Row], args: Settings) -> list[Row]:
    """The rows whose frames no table in --skip-graded has a grade for."""
    if not args.skip_graded:
        return rows
    key, graded = tables.read_keys(args.key or (), args.images), set()
    for table in args.skip_graded:
        flags = inputs.table_flags(table, args)
        for _, row in tables.read_table(table, "label", key=key, **flags):
            cells = [cell for column, cell in row.items() if column.startswith("label")]
            if any(
                cell in (args.classes or ()) or not re.fullmatch(tables.MISSING, cell)
                for cell in cells
            ):
                path = locating.locate(flags.get("images") or table.parent, row["path"])
                graded.add(videos.real_frame(path))
    listed = [videos.real_frame(row["path"]) for row in rows]
    # Two times can name one frame, so those of a video with other graded times are made exact.
    unsure = {file for file, time in graded - set(listed) if time >= 0} & {f for f, _ in listed}
    times = {file: [round(time, 3) for time in videos.frame_times(file)[0]] for file in unsure}

    def exact(file: str, time: float) -> tuple[str, float]:
        return file, bisect.bisect_left(times[file], time) if file in times else time

    done = {exact(*frame) for frame in graded}
    left = [row for row, frame in zip(rows, listed, strict=True) if exact(*frame) not in done]
    print(f"--skip-graded leaves out {len(rows) - len(left)} of the {len(rows)} frames.")
    if not left:
        raise ValueError("every frame is graded already. Pass other --data, or no --skip-graded.")
    if len(left) == len(rows):
        warnings.warn(
            "the tables in --skip-graded list none of these frames. If they moved, pass --images."
        )
    return left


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
        chosen += decoding.evenly(group, share)
    return chosen
