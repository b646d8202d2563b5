"""From a file or a picture in memory to stored pixels, and what they show about the frame."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from torch import Tensor

from .. import InputError, data, files
from ..runs.records import Row
from . import trimming, videos

T = TypeVar("T")
Source = str | Image.Image  # a path, or a picture in memory
# Pillow would refuse a whole PNG for a colour profile or a note of over 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class Facts(NamedTuple):
    """What decoding found out about a frame."""

    aspect: float = 0  # the true width / height, or 0 if the frame is unreadable
    digest: int = 0  # of the stored pixels, which can depend on Pillow's version
    file_digest: int = 0  # of the file's bytes, which no setting changes
    dark: bool = False
    blank: bool = False  # it is black, white or flat
    dead: float = 0  # if it looks like a recorder's screen, the share that --trim would remove


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8]  # (S, S, 3)
    facts: Facts


def as_source(image: Any) -> Source:
    """What `decode` takes, from a path, a PIL image or a uint8 RGB array (H, W, 3)."""
    if isinstance(image, str | os.PathLike):
        return str(os.fspath(image))  # numpy has a kind of string of its own
    if isinstance(image, Image.Image):
        try:
            return data.upright_rgb(image)  # a copy, so the caller may close or reuse the original
        except (OSError, AssertionError) as error:
            raise InputError(f"cannot read {image}: its file is damaged or closed") from error
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        got = f"{array.dtype} {array.shape}" if array.ndim else type(image).__name__
        raise InputError(
            f"an image must be a path, a PIL image or a uint8 RGB array (H, W, 3), not {got}. "
            "An array needs values from 0 to 255, not normalised, with the channels last."
        )
    return Image.fromarray(array)


def read_image(path: str, side: int | None = None) -> Image.Image:
    """`data.open_image`, which here also takes clip.mp4#t=1.5"""
    if timed := videos.timed(path):
        return videos.Reader().frame_at(*timed)[1]
    return data.open_image(path, side)


def picture(source: Source, trim: bool) -> Image.Image:
    """A frame that is large enough to show to a person."""
    image = read_image(source, 512) if isinstance(source, str) else source
    return image.crop(trimming.find_picture(image) if trim else None)


def decode(path: Source, size: int, trim: bool = False) -> Decoded:
    """A frame squeezed into a square, with its true shape, from which crops are then drawn."""
    side = data.stored_side(size)
    # The picture may be half of the screen, so trimming needs twice the detail.
    image = path if isinstance(path, Image.Image) else read_image(path, side * (2 if trim else 1))
    if not (isinstance(path, Image.Image) or videos.timed(path)):
        file_digest = files.digest(Path(path).read_bytes())
    else:  # there is no file, so use a sample of the pixels, which no flag changes
        file_digest = files.digest(image.resize((64, 64), Image.Resampling.NEAREST).tobytes())
    is_published = isinstance(path, str) and data.is_published(path)  # those show no screens
    blank, dead = False, 0.0
    if trim:
        box = trimming.find_picture(image)
        image, blank = image.crop(box), box is None
    elif not (is_published or trimming.fills_frame(image)):
        blank, dead = _blank_or_screen(image, path)
    pixels, aspect = data.squeeze(image, size)
    dark = bool(pixels.max() <= 20)
    facts = Facts(aspect, files.digest(pixels.tobytes()), file_digest, dark, dark or blank, dead)
    return Decoded(pixels, facts)


def _blank_or_screen(image: Image.Image, source: Source) -> tuple[bool, float]:
    """For a frame that is kept whole, the `blank` and `dead` of its facts."""
    box = trimming.largest_block(image)
    if box and trimming.share(box, image) >= 0.75:
        return False, 0
    if isinstance(source, str) and min(image.size) < 400:  # text blurs in a reduced JPEG
        image = read_image(source, 400)
        box = trimming.largest_block(image)
    if trimming.is_blank(image):
        return True, 0
    if box and trimming.is_drawn_on(image, apart_from=box):
        return False, 1 - trimming.share(box, image)
    return False, 0


def first_screen(names: Sequence[str], facts: Sequence[Facts], whole: bool = True) -> str | None:
    """A frame that looks like a screen, unless those are as few as ordinary data has.

    That is a tenth of the `whole` data, or most of ten frames or more of one video or shape.
    """
    groups, screens = defaultdict(list), []
    for name, fact in zip(names, facts, strict=True):
        if not fact.blank:
            groups[videos.video_of(name), fact.aspect].append(fact.dead > 0.25)
            if fact.dead > 0.25:
                screens.append(name)
    count = sum(map(len, groups.values()))
    in_whole = whole and len(screens) > min(max(count / 10, 2), count / 2)
    in_group = any(len(group) >= 10 and np.mean(group) > 0.5 for group in groups.values())
    return screens[0] if in_whole or in_group else None


def refuse_screens(names: Sequence[str], facts: Sequence[Facts], whole: bool = True) -> None:
    if screen := first_screen(names, facts, whole):
        raise InputError(
            f"{screen} looks like a recorder's screen, with text or a panel beside the "
            "endoscope's picture. Pass --trim to cut each frame to that picture, or --no-trim to "
            "keep frames whole (in Python, trim=True or trim=False)."
        )


def reason(error: Exception, source: Source) -> str:
    """Why a frame cannot be read, in plain words."""
    if isinstance(error, Image.UnidentifiedImageError):
        if videos.is_video(source):
            return (
                "it is a whole video, but a single frame is needed. Name a frame as clip.mp4#t=12.5"
            )
        if isinstance(source, str) and Path(source).read_bytes()[128:132] == b"DICM":
            return "it is DICOM, which CLoE does not read. Export the frames as RGB PNG"
        return "it is damaged, or not a JPEG, PNG, BMP, TIFF or WebP image"
    if isinstance(error, FileNotFoundError):
        return videos.why_missing(source)
    if isinstance(error, Image.DecompressionBombError):
        return f"over {data.MAX_PIXELS:,} pixels"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def decode_all(paths: Sequence[Source], size: int, trim: bool = False) -> Iterator[Decoded | str]:
    """Decode in parallel and in order, a chunk at a time. A bad file yields the reason."""
    reader = videos.Reader()

    def fetch(path: Source) -> Source | Exception:
        """A video's frames cannot be read in parallel, so they are read here, in turn."""
        try:
            return reader.frame_at(*timed)[1] if (timed := videos.timed(path)) else path
        except ValueError as error:
            return error

    def attempt(source: Source | Exception) -> Decoded | str:
        if isinstance(source, Exception):
            return str(source)
        try:
            return decode(source, size, trim)
        except Exception as error:  # a damaged file can fail in any way
            return reason(error, source)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for chunk in batched(paths, 32):
            # For tiny files, Python's overhead dominates, and threads would not help.
            apply = map if all(map(_is_tiny, chunk)) else pool.map
            yield from apply(attempt, map(fetch, chunk))


def _is_tiny(source: Source) -> bool:
    return isinstance(source, str) and os.path.isfile(source) and os.path.getsize(source) < 10_000


def evenly(items: Sequence[T], most: int) -> list[T]:
    """Up to `most` items: the middle one of each of as many equal stretches."""
    count = min(most, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def fairly(groups: Iterable[Sequence[T]], most: int) -> list[T]:
    """Up to `most` items: as many from each group as can be, evenly spaced within it."""
    waiting = sorted(groups, key=len, reverse=True)  # what a small one cannot fill goes to others
    chosen: list[T] = []
    while waiting:
        share = (most - len(chosen)) // len(waiting)
        chosen += evenly(waiting.pop(), share)
    return chosen


def in_chunks(items: Iterable[tuple[Row, Source]]) -> Iterator[list[tuple[Row, Source]]]:
    """Up to 32 frames at a time, and fewer if they are large pictures in memory."""
    chunk, pixels = [], 0
    for row, source in items:
        chunk.append((row, source))
        pixels += 0 if isinstance(source, str) else source.width * source.height
        if len(chunk) == 32 or pixels > 16e6:
            yield chunk
            chunk, pixels = [], 0
    if chunk:
        yield chunk


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def view(frames: Sequence[Decoded], preprocess: data.Preprocess, device: torch.device) -> Tensor:
    """What a model sees of decoded frames: normalised images (B, 3, size, size)."""
    pixels, facts = zip(*frames, strict=True)
    on_device = data.send(torch.from_numpy(np.stack(pixels)), device)  # (B, S, S, 3)
    return preprocess(on_device, torch.tensor([got.aspect for got in facts]))
