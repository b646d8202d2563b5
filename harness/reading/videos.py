"""The frames of a video, with their times."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .. import data

VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mov", ".mkv", ".m4v", ".wmv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
# FFmpeg tells these apart by their contents. Others, such as playlists, could make it open further
# files or the network.
_CONTAINERS = "mov,avi,matroska,asf,mpeg,mpegts"
_STREAMS = ("mpeg", "mpegts")  # these state no length, and their clock may start again anywhere
_Stamped = tuple[Fraction, Any]  # a time in seconds by the recorder's clock, and PyAV's frame


def is_video(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in VIDEO_SUFFIXES


def timed(source: Any) -> tuple[str, float] | None:
    """The video and the time that clip.mp4#t=12.5 names, unless a file has that very name."""
    found = isinstance(source, str) and re.fullmatch(r"(?s)(.*)#t=(\d+\.?\d*|\.\d+)", source)
    if found and is_video(found[1]) and not os.path.exists(source):
        return found[1], float(found[2])
    return None


def file_and_time(path: str) -> tuple[str, float]:
    """What a frame's path names, which also sorts a video's frames. A whole file's time is -1."""
    return ("#t=" in path and timed(path)) or (path, -1)


def real_frame(path: str) -> tuple[str, float]:
    """`file_and_time`, through any links."""
    file, seconds = file_and_time(path)
    return os.path.realpath(file), seconds


def exists(path: str | Path) -> bool:
    return Path(file_and_time(str(path))[0]).exists()


def why_missing(path: Any) -> str:
    if re.search("(?i)#t=", str(path)) and not timed(path):
        return "no such file. Write a video's time in plain seconds, as in clip.mp4#t=12.5"
    return "No such file or directory"


def library() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("videos need av, from the video extra: pip install '.[video]'") from error
    if tuple(map(int, av.__version__.split(".")[:2])) < (17, 1):
        raise ImportError(f"av {av.__version__} gets HD colours wrong: pip install 'av>=17.1'")
    return av


def read_video(path: str, fps: float, skip: float = 0) -> Iterator[tuple[float, Image.Image]]:
    """Stream the first frame of every 1 / `fps` seconds, with its time, as a player shows it.

    It starts `skip` seconds in. Damage is a ValueError, raised when it is reached.
    """
    with _opened(path) as (container, stream):

        def sample() -> Iterator[tuple[float, Image.Image]]:
            taken = -1
            for seconds, frame in _timed(container, stream, _keyframe_before(path, skip)[1]):
                slot = math.floor(seconds * fps + 1e-6)
                if slot > taken and round(seconds, 3) >= skip:
                    taken = slot
                    yield round(seconds, 3), _picture(frame, stream.sample_aspect_ratio)

        count = max(1, round(_stated_length(container, stream) * fps))
        yield from data.progress(sample(), count, os.path.basename(path))


class Reader:
    """Frames by their time. Asked in rising order, it decodes a video at most once."""

    def __init__(self) -> None:
        self.path, self.asked, self.reached = "", 0.0, -1.0
        self.frames: Iterator[tuple[float, Callable[[], Image.Image]]] = iter(())
        self.error = ""

    def frame_at(self, path: str, seconds: float) -> tuple[float, Image.Image]:
        """The first frame whose time, in whole milliseconds, is at least `seconds`."""
        start, stamp = _keyframe_before(path, seconds)
        if path != self.path or seconds < self.asked or start > max(self.reached, 0):
            self.path, self.reached, self.error = path, -1.0, ""
            self.frames = _every_frame(path, stamp)
        self.asked = seconds
        while self.reached < seconds and not self.error:
            try:
                self.reached, self.picture = next(self.frames)
            except StopIteration:
                self.error = f"that time is past the end: the last frame is at {self.reached} s"
            except ValueError as error:
                self.error = str(error)
        if self.reached < seconds:
            raise ValueError(self.error)
        return self.reached, self.picture()


def _every_frame(path: str, seek: int | None) -> Iterator[tuple[float, Callable[[], Image.Image]]]:
    """Each frame's time, and a function that makes its picture, since most are not wanted."""
    with _opened(path) as (container, stream):
        aspect = stream.sample_aspect_ratio
        for seconds, frame in _timed(container, stream, seek):
            yield round(seconds, 3), partial(_picture, frame, aspect)


def readable_length(path: str) -> tuple[float, str]:
    """The time of the last frame that can be reached, or -1, and the damage that ends it there."""
    reached = -1.0
    try:
        for seconds, _ in _every_frame(path, _keyframe_before(path, math.inf)[1]):
            reached = seconds
    except ValueError as error:
        return reached, str(error)
    return reached, ""


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    """A container and its video stream. Whatever FFmpeg cannot read becomes a ValueError."""
    av = library()
    start, size = b"", None
    # With this limit, FFmpeg does not decode a huge frame while it opens the file.
    limits = {"format_whitelist": _CONTAINERS, "max_pixels": str(data.MAX_PIXELS)}
    try:
        with open(path, "rb") as file:
            start = file.peek(8)[:8]
            with av.open(file, "r", options=limits, metadata_errors="ignore") as container:
                cover = av.stream.Disposition.attached_pic
                ranked = [container.streams.best("video"), *container.streams.video]
                stream = next((s for s in ranked if s and not s.disposition & cover), None)
                if stream is None:
                    raise ValueError("it holds no video")
                if stream.codec_context is None:
                    raise ValueError("its video is in a format that FFmpeg cannot decode")
                _check_size(*(size := (stream.width, stream.height)))
                stream.codec_context.options = {"max_pixels": limits["max_pixels"]}
                stream.thread_type = "AUTO"
                yield container, stream
    except (av.FFmpegError, OSError) as error:
        if size == (0, 0):  # FFmpeg forgets a size that is over the limit
            raise ValueError(
                f"its frames are damaged, or over {data.MAX_PIXELS:,} pixels"
            ) from error
        if size is None and start[4:] == b"ftyp":  # an MP4 or MOV that does not even open
            raise ValueError(
                "the recording was not finished, or not copied whole: its index is missing. Copy "
                "or export it again"
            ) from error
        raise ValueError(
            f"cannot be read as MP4, AVI, MOV, MKV, MPEG or WMV: {error.strerror}"
        ) from error


def _check_size(width: int, height: int) -> None:
    if width * height > data.MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over {data.MAX_PIXELS:,} pixels")


def _picture(frame: Any, pixel_aspect: Fraction | None) -> Image.Image:
    width = round(frame.width * (pixel_aspect or 1))
    _check_size(width, frame.height)
    # Where the colours have no tag (2), players take HD as BT.709, and FFmpeg would take BT.601.
    untagged_hd = frame.colorspace == 2 and (frame.width >= 1280 or frame.height > 576)
    # One thread, since PyAV's pool of them would hang in a forked process.
    pixels = frame.to_ndarray(
        width=width, format="rgb24", src_colorspace="itu709" if untagged_hd else None, threads=1
    )
    return Image.fromarray(pixels).rotate(frame.rotation, expand=True)


# Time


def _stated_length(container: Any, stream: Any) -> float:
    """In seconds, or 0 if the file does not say."""
    if container.format.name != "avi":
        return (container.duration or 0) / 1e6
    # FFmpeg shortens the duration of a cut AVI. One that was never closed has a placeholder.
    return float(stream.frames * stream.time_base) if stream.frames < 2**30 else 0


def _stamp(item: Any, container: Any) -> int | None:
    """A packet's or frame's time. An AVI has none of presentation, and FFmpeg guesses badly."""
    return item.dts if container.format.name == "avi" else item.pts


def _stamped(container: Any, stream: Any) -> Iterator[_Stamped]:
    """Every frame from where the file stands, and then an error if the file is cut short."""
    stamp, step, reached, decoded = None, 1, 0.0, 0
    for packet in container.demux():  # sound too, since it counts towards the file's length
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        for frame in packet.decode() if packet.stream is stream else ():
            if frame.is_corrupt or packet.is_corrupt:
                raise ValueError(f"damaged after {decoded} frames")
            given = _stamp(frame, container)
            if given is None:  # the last frames may have no time
                given = (stamp or 0) + step
            elif stamp is not None and given > stamp:
                step = given - stamp
            stamp, decoded = given, decoded + 1
            yield given * stream.time_base, frame
    length = 0 if container.format.name in _STREAMS else _stated_length(container, stream)
    if stamp is None:
        raise ValueError("no frame can be decoded")
    if reached < length - 0.5:
        raise ValueError(f"cut short: only {reached:.1f} of its {length:.1f} seconds are there")


def _without_strays(frames: Iterator[_Stamped]) -> Iterator[_Stamped]:
    """One frame whose stamp does not lie between its neighbours' is put there."""
    before, held = None, next(frames)
    try:
        for following in frames:
            stamp, after = held[0], following[0]
            if before is not None and before < after and not before < stamp <= after:
                stamp = (before + after) / 2
            yield stamp, held[1]
            before, held = stamp, following
    except Exception:  # the frame before the damage still counts
        yield held
        raise
    yield held


def _timed(container: Any, stream: Any, seek: int | None = None) -> Iterator[tuple[float, Any]]:
    """Each frame, with its seconds since the first. Rounded to milliseconds, they rise strictly."""
    origin = None
    if seek is not None:
        origin, _ = next(_stamped(container, stream))
        container.seek(seek, stream=stream)
    usual = 1 / Fraction(stream.guessed_rate or 25)
    longest = 10 if container.format.name in _STREAMS else math.inf  # elsewhere, a gap is a pause
    before, seconds = None, -1.0
    for stamp, frame in _without_strays(_stamped(container, stream)):
        origin = stamp if origin is None else origin
        if before is not None and not 0 < stamp - before <= longest:  # the clock jumped
            origin += stamp - before - usual
        before, seconds = stamp, max(float(stamp - origin), round(seconds, 3) + 0.001)
        yield seconds, frame


def _keyframe_before(path: str, seconds: float) -> tuple[float, int | None]:
    """The time and stamp of a keyframe from which to reach a time. None stands for the start."""
    if seconds <= 1 or not os.path.exists(path):
        return 0, None
    stat = os.stat(path)
    # A second early, since the first frames after a keyframe may need those before it.
    keys = _keyframes(path, (stat.st_size, stat.st_mtime_ns))
    return max((key for key in keys if 0 < key[0] <= seconds - 1), default=(0, None))


@lru_cache(8)
def _keyframes(path: str, version: tuple[int, int]) -> list[tuple[float, int]]:
    """Their times and stamps. Unless the clock is steady, only decoding gives the right times."""
    with _opened(path) as (container, stream):
        if container.format.name in (*_STREAMS, "asf"):  # seeking in these is not exact
            return []
        packets = [(_stamp(p, container), p.is_keyframe) for p in container.demux(stream) if p.size]
        unit = float(stream.time_base)
    if len(packets) < 2 or any(stamp is None for stamp, _ in packets):
        return []
    stamps = np.array([stamp for stamp, _ in packets])
    gaps = np.diff(np.sort(stamps)) * unit
    # A codec stores a frame up to 16 places from where it is shown.
    moved = abs(stamps.argsort() - np.arange(len(stamps))).max()
    if moved > 16 or gaps.min() <= max(np.median(gaps) / 2, 0.001):
        return []
    return [((stamp - stamps.min()) * unit, int(stamp or 0)) for stamp, key in packets if key]
