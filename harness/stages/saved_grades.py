"""A long prediction, saved piece by piece so that --resume can finish it."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from itertools import groupby
from pathlib import Path
from typing import Any

from .. import data, files
from ..grading import grader
from ..reading import cache, decoding, videos
from ..runs.records import Row
from ..runs.run import Run

NAME = "unfinished.jsonl"
_PIECE = 8 * grader.BATCH


def _pieces(frames: list[data.Frame]) -> Iterator[list[data.Frame]]:
    """Each video alone, and the images by the few hundred.

    The cuts depend on the list alone, so a resumed run has the batches of an unbroken one.
    """
    for video, group in groupby(frames, lambda frame: videos.video_of(frame.path)):
        members = list(group)
        size = len(members) if video else _PIECE
        yield from (members[at : at + size] for at in range(0, len(members), size))


def _still_hold(rows: list[Row], scored: bool) -> bool:
    paths, digests = [row["path"] for row in rows], [row["facts"].file_digest for row in rows]
    return not cache.is_stale(paths, digests) and ("quality" in rows[0]) == scored


@contextmanager
def _appending(path: Path) -> Iterator[Any]:
    try:
        with open(path, "a", encoding="ascii") as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. Free some space.") from error


def grade(
    frames: list[data.Frame],
    work: Callable[[list[data.Frame]], list[Row]],
    scored: bool,
    run: Run,
) -> list[Row]:
    """The rows of all frames. `work` grades the pieces that the run's folder does not yet hold.

    `scored` says that `work` gives every frame a quality score.
    """
    path = run.folder / NAME
    saved = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # a kill may have cut the line short
            key, rows = json.loads(line)
            saved[key] = rows
    if saved:
        print(f"Resuming {run.folder}, which holds {sum(map(len, saved.values()))} frames.")

    done: list[Row] = []
    with _appending(path) as file:
        for number, piece in enumerate(pieces := list(_pieces(frames)), 1):
            # A piece whose files or columns have changed since is graded again.
            about = ascii([run.args.precision, *map(astuple, piece)]).encode()
            key = cache.cache_path([frame.path for frame in piece], str(files.digest(about))).name
            rows = [row | {"facts": decoding.Facts(*row["facts"])} for row in saved.get(key, [])]
            if rows and _still_hold(rows, scored or piece[0].quality is not None):
                done += rows
                continue
            if len(pieces) > 1:
                more = f" and {len(piece) - 1} more" if len(piece) > 1 else ""
                print(f"Grading {number}/{len(pieces)}: {piece[0].path}{more}")
            done += (rows := work(piece))
            if not grader.errors(rows):  # what could not be read gets another try
                print("\n" + json.dumps([key, rows]), end="", file=file, flush=True)
                os.fsync(file.fileno())
    return done
