"""--stage review: choose the frames that a clinician should grade."""

import bisect
import random
import re
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import InputError, data, terminal
from ..grading import procedures
from ..pages import results, review
from ..reading import decoding, folders, hidden_names, labels, locating, tables, videos
from ..runs import run_folder, run_tables, saving
from ..runs.records import Row
from ..runs.run import Run
from ..settings import Settings


def make_page(run: Run) -> None:
    args = run.args
    if run.folder.resolve() == args.data.resolve():
        raise InputError("--out must not be --data. Choose another folder for the page.")
    if args.data.suffix == ".pt":
        raise InputError(f"--data {args.data} is a model. Pass its run's folder.")
    with ExitStack() as held:
        run = replace(run, folder=saving.lock_run(held, run))
        choose = _from_run if run_folder.read_config(args.data) else _from_frames
        rows, classes = choose(args)
        run = run.with_flags(classes=classes)
        frames, are_screens = review.with_pictures(rows, args)
        if not frames:
            remedy = "" if args.no_trim else " If no frame shows a name, try --no-trim."
            raise InputError(
                f"no frame of --data {args.data} can be shown. The lines above say why.{remedy}"
            )
        if are_screens and args.refuses_screens:  # so training on these grades will need the flag
            run = run.with_flags(trim=True)
        random.Random(args.seed).shuffle(frames)  # their order would hint at their grades
        saving.start(run.config(), run)
        shown = frames
        if args.hide_names:
            shown, key = hidden_names.hide(frames)
            run.save(hidden_names.KEY, key)
        try:
            run.save("review.html", review.page(shown, run))
        except BaseException:  # a key with no page would block the folder
            if args.hide_names:
                (run.folder / hidden_names.KEY).unlink()
            raise
    _print_instructions(frames, run)


def _print_instructions(frames: list[dict[str, Any]], run: Run) -> None:
    args, page, key = run.args, run.folder / "review.html", run.folder / hidden_names.KEY
    print(f"Wrote {page}, with {len(frames)} frames. Open it in a browser.")
    if args.hide_names:
        print(f"Send review.html alone. Keep {key}: it turns the page's ids back into frames.")
    else:
        print("The page holds patients' images and paths. Share it only where you may share those.")
    advice = "widen or add to the" if args.mask else "black it out with"
    if "no_trim" not in args.given:
        print("Each frame is cut to the endoscope's picture. --no-trim would keep it whole.")
    print(
        f"Look through the page first. If a picture shows a name or a date, {advice} --mask, and "
        "choose a new --out."
    )
    is_found = Path("runs").resolve() in key.resolve().parents
    flags: list[Any] = ["--key", key] if args.hide_names and not is_found else []
    if not args.refuses_screens:
        flags.append("--trim" if args.trim else "--no-trim")
    scale = [] if run.classes == review.MAYO else ["--classes", ",".join(map(str, run.classes))]

    def show(stage: str, *more: Any) -> None:
        print(
            " ", terminal.command("train", "--stage", stage, "--data", "GRADES.csv", *flags, *more)
        )

    if tested := sum(frame.get("split") == "test" for frame in frames):
        print(f"\n{tested} of them are test frames, and stay so in the reader's download.")
    if tested == len(frames):
        print("To test a model on that file, here called GRADES.csv:")
        return show("eval", "--checkpoint", "MODEL")
    print("\nTo train on the file that the reader downloads, here called GRADES.csv:")
    if not any(frame["patient"] for frame in frames):
        print("  (No patients are known, so these also need --patient-pattern or --split-by.)")
    show("quality")
    show("mes", *scale)
    print("To add it to earlier grades, pass --data EARLIER.csv --grades GRADES.csv instead.")


# Choosing


def _from_run(args: Settings) -> tuple[list[Row], list[Any]]:
    """Each procedure's worst frame, then the marked frames, and then the most doubted labels."""
    run = results.read_run(args.data)
    names = list(map(procedures.frame_name, run.rows))  # as the run's other tables have them
    # Only a single run's and an evaluation's frames are all test frames.
    tested = Row(split="test") if "test" in run.results and "folds" not in run.results else Row()
    named = [row | tested | {"path": name} for row, name in zip(run.rows, names, strict=True)]
    if args.images:
        locating.follow_move(run.folder, named, args.images)
    left = {row["path"] for row in _ungraded(named, args)}
    rows = {name: row for name, row in zip(names, named, strict=True) if row["path"] in left}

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
    classes = args.classes or (review.MAYO if mayo else run.classes)
    unique = list({row["path"]: row for row in chosen}.values())[: args.frames]
    if run.is_quality or set(run.classes) <= set(classes):
        return unique, classes
    if len(run.classes) != len(classes):
        raise InputError(
            f"{run.folder} has the grades {run.classes}, which cannot be matched with --classes "
            f"{classes}. List one name for each of them, or leave out --classes."
        )
    same = dict(zip(run.classes, classes, strict=True))  # by their place on the scale
    renamed: list[Row] = [
        row | {"label": same.get(row.get("label")), "prediction": same.get(row.get("prediction"))}
        for row in unique
    ]
    return renamed, classes


def _from_frames(args: Settings) -> tuple[list[Row], list[Any]]:
    """An even sample of images, and of the frames that `predict` would take from videos."""
    rows: list[Any] = []
    frames = folders.find_frames(tables.Reading(args), with_videos=True)
    for frame in data.progress(frames, len(frames), "listing"):
        row = {"path": frame.path, "split": frame.split, **run_tables.known(frame)}
        if not videos.is_video(frame.path):
            rows.append(row)
            continue
        times, damage = videos.frame_times(frame.path)
        if damage:
            warnings.warn(
                f"{frame.path} is left out from {max(times, default=0):.1f} s on: {damage}"
            )
        row["procedure"] = frame.procedure or frame.path
        # Named as `predict` names them, so that later grades of these frames join the reader's.
        rows += [row | {"path": f"{frame.path}#t={t}"} for t in videos.sampled(times, args.fps)]
    given = {frame.label for frame in frames if isinstance(frame.label, int)}
    given -= set(labels.far_off(given))
    scale = review.MAYO if given <= set(review.MAYO) else sorted(given)
    return _even(_ungraded(rows, args), args.frames), args.classes or scale


def _ungraded(rows: list[Row], args: Settings) -> list[Row]:
    """The rows whose frames no table in --skip-graded has a grade for."""
    if not args.skip_graded:
        return rows
    graded, reading = set(), tables.Reading(args)
    for table in args.skip_graded:
        root = reading.root(table)
        for _, row in tables.read_table(table, "view", reading):
            cells = [cell for column, cell in row.items() if column.startswith("label")]
            given = any(c.lower() == "none" or not re.fullmatch(tables.MISSING, c) for c in cells)
            if given or row.get("view") == "noisy":  # the reader has found it too poor to grade
                graded.add(videos.real_frame(locating.locate(root, row["path"])))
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
        raise InputError("every frame is graded already. Pass other --data, or no --skip-graded.")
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
    return decoding.fairly(random.Random(0).sample(list(groups.values()), len(groups)), count)
