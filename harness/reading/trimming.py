"""Finding the endoscope's picture on a screen that also holds panels, text and other pictures."""

import math
import os
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import playback, videos

Box = tuple[int, int, int, int]  # left, top, right and bottom


def find_picture(image: Image.Image) -> Box | None:
    """For --trim: the box of the endoscope's picture, or None if that is blank.

    When it is blank, a second picture may be left. That one is small, or other frames of the video
    show it beside a larger one.
    """
    box = largest_block(image)
    if not box:
        return None
    left, top, right, bottom = box
    spans_half = 2 * (right - left) >= image.width or 2 * (bottom - top) >= image.height
    if share(box, image) < 0.12 or not spans_half:
        return None
    if share(box, image) < 0.5 and (video := image.info.get("video")):
        for main, live in _layouts(video, os.path.getmtime(video), image.size):
            both = (*map(max, box[:2], main[:2]), *map(min, box[2:], main[2:]))
            is_beside = _area(both) < _area(box) / 2 and _area(box) < 0.9 * _area(main)
            if is_beside and np.asarray(live.resize(image.size).crop(box)).mean() > 0.6:
                return None
    return without_captions(image, box)


def without_captions(image: Image.Image, box: Box) -> Box | None:
    """Cut flat strips with text off a box's edges. None if the text lies in much of the box.

    `largest_block` can miss a thin strip, and can take a white panel for glare.
    """
    picture, edges = image.crop(box), list(box)
    greys = _from_each_side(np.asarray(picture.convert("L")))
    reds = _from_each_side(_reddish(_small_copy(picture, 32)))
    for side, lines in enumerate(greys):
        colour = np.median(lines[0])
        if reds[side][0].mean() > 0.5 or (abs(lines[0] - colour) <= 6).mean() < 0.9:
            continue
        is_flat = ((abs(line - colour) <= 2).mean() > 0.4 for line in lines)
        depth = len(list(takewhile(bool, is_flat)))
        ink = abs(lines[:depth] - colour) > 60
        crossings = max(np.diff(part).sum(axis=1).max(initial=0) for part in (ink, ink.T))
        if crossings >= 8:  # a line through text crosses many strokes, and one through glare few
            if depth > len(lines) / 4:
                return None
            edges[side] += depth if side < 2 else -depth
    return edges[0], edges[1], edges[2], edges[3]


def _from_each_side(values: NDArray[Any]) -> list[NDArray[Any]]:
    """An array (H, W) as lines that start at its left, top, right and bottom."""
    return [values.T, values, values.T[::-1], values[::-1]]


@lru_cache(8)
def _layouts(video: str, version: float, size: tuple[int, int]) -> list[tuple[Box, Image.Image]]:
    """For frames from all over a video: the main picture, and a mask of all that is no panel.

    If seeking is slow, the frames come from the video's start.
    """
    reader, found, times = videos.Reader(), [], playback.index(video).times
    with suppress(ValueError):  # the video's end, or damage
        for seconds in times[:: math.ceil(len(times) / 16)] if times else range(60):
            _, image = reader.frame_at(video, round(seconds, 3))
            if image.size == size and (box := largest_block(image)):
                live = ~_panel_cells(_small_copy(image, 32))
                found.append((box, Image.fromarray(live)))
    return found


def _area(box: tuple[int, ...]) -> int:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def share(box: Box, image: Image.Image) -> float:
    return _area(box) / (image.width * image.height)


def is_blank(image: Image.Image) -> bool:
    """Whether a whole frame is of one flat colour, apart from a border and any text."""
    cells = _small_copy(image, 96)
    live = ~_panel_cells(cells)
    solid = live[:-2] & live[1:-1] & live[2:]
    solid = solid[:, :-2] & solid[:, 1:-1] & solid[:, 2:]  # the live cells within live ones
    if solid.sum() <= 0.06 * live.sum():  # thin strokes are text, if they are sharp
        return live.mean() < 0.002 or is_drawn_on(image)
    return live.mean() > 0.12 and _is_flat(cells[:, 1:-1, 1:-1][:, solid])


def is_drawn_on(image: Image.Image, apart_from: Box = (0, 0, 0, 0)) -> bool:
    """Whether there are edges as sharp as those of text. A plain surround has none."""
    grey = np.asarray(image.convert("L"), np.int16)
    sharp = abs(grey[:, 2:] - grey[:, :-2]) > 80
    left, top, right, bottom = apart_from
    x, y = (right - left) // 8, (bottom - top) // 8  # a round picture reaches beyond its box
    sharp[max(top - y, 0) : bottom + y, max(left - x, 0) : right + x] = False
    return bool(sharp.sum() >= 20)


def _is_flat(colours: NDArray[np.int16]) -> bool:
    """Of cells (3, N)."""
    ordered, count = np.sort(colours), colours.shape[1]
    return not count or bool((ordered[:, count * 9 // 10] - ordered[:, count // 10]).max() < 8)


def largest_block(image: Image.Image) -> Box | None:
    """The largest block that has no panel's colour, unless it is flat. Text forms no block."""
    for detail in (32, 96):
        cells = _small_copy(image, detail)  # (3, H, W)
        live = ~_panel_cells(cells)  # (H, W)
        if live.mean() > 0.99:  # there is no panel, so save the time of a closer look
            break
    columns = _fullest_run(live.mean(axis=0), 1 / 3)
    rows = _fullest_run(live[:, columns].mean(axis=1), 1 / 3)
    # Now that the picture's height is known, a lower one beside it can be told apart.
    columns = _fullest_run(live[rows].mean(axis=0), 1 / 2)
    if _is_flat(cells[:, rows, columns][:, live[rows, columns]]):
        return None
    rows, columns = _with_glare(cells, live, rows, columns)
    x, y = image.width / live.shape[1], image.height / live.shape[0]
    return (
        round(columns.start * x),
        round(rows.start * y),
        round(columns.stop * x),
        round(rows.stop * y),
    )


def fills_frame(image: Image.Image) -> bool:
    """A quick test. True means that the picture fills nearly all the frame and is not blank."""
    cells = _small_copy(image, 16)
    # A smooth or faint picture could turn out flat at a closer look.
    steps = [(abs(np.diff(cells, axis=axis)).max(axis=0) > 3) for axis in (1, 2)]
    colours = np.sort(cells.reshape(3, -1))
    tenth = colours.shape[1] // 10
    varied = (colours[:, -1 - tenth] - colours[:, tenth]).max() >= 24
    return bool(
        varied and all(s.sum() > 0.3 * s.size for s in steps) and _panel_cells(cells).mean() < 0.1
    )


def _small_copy(image: Image.Image, detail: int) -> NDArray[np.int16]:
    """Each cell is a median of 3 x 3 samples, which removes noise and the thin strokes of text."""
    samples = image.resize([3 * min(detail, side) for side in image.size], Image.Resampling.NEAREST)
    cells = np.asarray(samples)
    for _ in ("rows", "columns"):
        a, b, c = cells[::3], cells[1::3], cells[2::3]
        middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
        cells = np.ascontiguousarray(middle.swapaxes(0, 1))
    return cells.transpose(2, 0, 1).astype(np.int16, order="C")


def _panel_cells(cells: NDArray[np.int16]) -> NDArray[np.bool_]:
    """The cells (H, W) that are perfectly flat, or whose colour fills some row or column."""
    panel = np.zeros(cells.shape[1:], bool)
    for lines, marks in ((cells, panel), (cells.swapaxes(1, 2), panel.T)):
        same = (lines[:, :, 1:] == lines[:, :, :-1]).all(axis=0)
        marks[:, 1:-2] |= same[:, :-2] & same[:, 1:-1] & same[:, 2:]  # four alike in a line
        medians = np.sort(lines)[:, :, lines.shape[2] // 2]  # (3, lines)
        plain = (abs(lines - medians[:, :, None]) <= 2).mean(axis=2).min(axis=0) >= 0.85
        for colour in set(map(tuple, (medians[:, plain].T // 2 * 2).tolist())):
            panel |= abs(cells - np.array(colour, np.int16)[:, None, None]).max(axis=0) <= 6
    return panel & ~_reddish(cells)


def _reddish(cells: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Such cells are mucosa and no panel, however smooth they are."""
    return np.greater(cells[0] - cells[1:].max(axis=0), 30)


def _fullest_run(shares: NDArray[np.float64], least: float) -> slice:
    """The largest stretch of adjacent rows or columns that are mostly picture.

    `shares` says how much of each is picture. One counts if it has `least` times the highest share.
    """
    full = np.concatenate([[False], shares >= least * shares.max(), [False]])
    edges = np.flatnonzero(full[1:] != full[:-1]).tolist()
    return max(map(slice, edges[::2], edges[1::2]), key=lambda run: shares[run].sum())


def _with_glare(
    cells: NDArray[np.int16], live: NDArray[np.bool_], rows: slice, columns: slice
) -> tuple[slice, slice]:
    """Widen a picture's box over its burnt-out parts, which are as flat as a white panel."""
    white = cells.min(axis=0) >= 245
    other = ~live & ~white
    other[rows, columns] = False
    has_panel = other.mean() > 0.1  # of another colour, so the white is not the panel

    def grow(white: NDArray[np.bool_], live: NDArray[np.bool_], span: slice) -> slice:
        """Along the first axis of two arrays (lines, cells), which are as wide as the box."""
        passable = (white | live).mean(axis=1) > 0.5
        ends = []
        for edge, step in ((span.start, -1), (span.stop - 1, 1)):
            # Glare reaches into the picture. A panel has a straight edge, or cuts only its corners.
            line = white[edge]
            bites = line.mean() > 0.1 and not (line[0] and line[-1] and not line[len(line) // 2])
            beyond = range(edge + step, -1 if step < 0 else len(white), step)
            if (has_panel or bites) and beyond and white[beyond[0]].mean() > 0.3:
                edge += step * len(list(takewhile(passable.__getitem__, beyond)))
            ends.append(edge)
        return slice(ends[0], ends[1] + 1)

    columns = grow(white[rows].T, live[rows].T, columns)
    return grow(white[:, columns], live[:, columns], rows), columns
