"""Data that has moved since a run listed it. A frame stays the same by its path below the move."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import data
from .records import Row


class Move(NamedTuple):
    """The folder that held the data, and the one that holds it now. Both are empty for no move."""

    old: str = ""
    new: str = ""

    def path(self, path: str) -> str:
        return self.new + path.removeprefix(self.old) if path.startswith(self.old) else path

    def frame(self, frame: data.Frame) -> data.Frame:
        procedure = frame.procedure and self.path(frame.procedure)  # often a video's path
        return replace(frame, path=self.path(frame.path), procedure=procedure)

    def row(self, row: Row) -> Row:
        moved = row | Row(path=self.path(row["path"]))
        return moved | Row(procedure=self.path(row["procedure"])) if "procedure" in row else moved


def find(then: Sequence[str], now: Collection[str]) -> Move:
    """From the paths that a run stored to today's. There is no move if any path is in both."""
    if not then or not now or not set(then).isdisjoint(now):
        return Move()
    first = then[0]
    endings = {path: os.path.commonprefix([first[::-1], path[::-1]])[::-1] for path in now}
    match = max(now, key=lambda path: (endings[path].count(os.sep), -len(path)))
    _, slash, below = endings[match].partition(os.sep)
    return Move(first.removesuffix(below), match.removesuffix(below)) if slash else Move()
