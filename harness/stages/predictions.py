"""`eval --predictions`: scoring a table that any model wrote, with no model and no images."""

import math
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from .. import InputError, data, metrics
from ..grading import scoring
from ..reading import checks, folders, tables, videos
from ..runs import run_tables, saving
from ..runs.records import Results, Row
from ..runs.run import Run
from ..settings import Settings
from . import inputs, summary


def score(run: Run) -> None:
    args, reading = run.args, tables.Reading(run.args)
    with ExitStack() as held:
        run = replace(run, folder=saving.lock_run(held, run))
        frames = folders.find_frames(reading)
        if not args.allow_overlap and (shared := checks.overlap(frames)):
            raise InputError(f"{shared}.\nRemove their test rows, or pass --allow-overlap.")
        frames = _test_frames(frames, args)
        if whole := [frame.path for frame in frames if videos.is_video(frame.path)]:
            raise InputError(f"{whole[0]} is a whole video. Name each frame, as in a.mp4#t=12.5")
        columns = _columns(reading.predicted[frames[0].path][1], args)
        run = run.with_flags(classes=list(columns))
        checks.check_labels(frames, run.classes, "the table of probabilities", reading)
        inputs.add_quality(frames, args)
        rows = [_row(frame, columns, reading) for frame in frames]
        test = scoring.scores(rows, frames, run)
        saving.start(saving.full_config(run), run)
        scoring.save_raters(frames, run)
        scoring.save_tables(rows, run)
        print(f"Each grade is taken from the probabilities, by --decide {args.decide}.")
        print("Make sure yourself that the test patients are new to the model.")
        if empty := test.get("ungraded"):
            warnings.warn(f"{empty} row(s) have no probabilities, and count in no metric")
        summary.finish(Results(test=test), run)


def _test_frames(frames: list[data.Frame], args: Settings) -> list[data.Frame]:
    if test := [frame for frame in frames if frame.split == "test"]:
        print(f"The {len(test)} rows of the test split are scored, of {len(frames)}.")
    elif any(frame.split for frame in frames):
        raise InputError(
            f"{args.data} has a split, but no test rows. Add them, or pass --columns split= to "
            "score all rows as if they were a test."
        )
    return test or frames


def _columns(row: dict[str, str], args: Settings) -> dict[Any, str]:
    """Each grade's column, from the lowest grade."""
    names = [column for column in row if column.startswith("p_")]
    found: dict[Any, str] = {data.parse_label(name[2:], args.classes): name for name in names}
    if None in found or len(found) != len(names) or len(args.classes or names) != len(names):
        raise InputError(
            f"{args.data}: {data.examples(names, 30)} must name one grade each. Rename any other "
            "column that starts with p_. If these hold names, list them all in --classes. If only "
            "the labels do, give their numbers with --recode instead."
        )
    return {grade: found[grade] for grade in args.classes or sorted(found)}


def _row(frame: data.Frame, columns: dict[Any, str], reading: tables.Reading) -> Row:
    """What `Grader` would give. A frame whose probabilities are all empty is not graded."""
    args, (line, cells) = reading.args, reading.predicted[frame.path]
    written, classes = [cells[name] for name in columns.values()], list(columns)
    row: Any = {"path": frame.path, **run_tables.known(frame), "prediction": None}
    if not any(written):
        return row | {"review": "blank"}
    probs: Any = list(map(tables.parse_quality, written))
    if None in probs or not math.isclose(sum(probs), 1, abs_tol=0.025):
        raise InputError(
            f"{args.data}, line {line}: {', '.join(written)} are not probabilities from 0 to 1 "
            "with a sum of 1. Save the softmax of any logits, with at least two decimals."
        )
    grades = [label if isinstance(label, int) else i for i, label in enumerate(classes)]
    row["prediction"] = classes[metrics.decide([probs], args.decide).item()]
    row |= {f"p_{label}": p for label, p in zip(classes, probs, strict=True)}
    row["expected_grade"] = float(np.dot(probs, grades))
    is_noisy = frame.quality is not None and frame.quality < args.tau
    return row | {"review": "quality" if is_noisy else ""}
