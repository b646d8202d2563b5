"""Decoding a video with PyAV: its frames in order, their times, and where a seek is exact."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .. import InputError, data

# FFmpeg tells these apart by their contents. Others, such as playlists, could make it open further
# files or the network.
_CONTAINERS = "mov,avi,matroska,asf,mpeg,mpegts"
_STREAMS = ("mpeg", "mpegts")  # these state no length, and their clock may start again anywhere
_Stamped = tuple[Fraction, Any]  # a time in seconds by the recorder's clock, and PyAV's frame


def library() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("videos need av, from the video extra: pip install '.[video]'") from error
    if tuple(map(int, av.__version__.split(".")[:2])) < (17, 1):
        raise ImportError(f"av {av.__version__} gets HD colours wrong: pip install 'av>=17.1'")
    return av


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    """A container and its video stream. Whatever FFmpeg cannot read becomes an InputError."""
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
                    raise InputError("it holds no video")
                if stream.codec_context is None:
                    raise InputError("its video is in a format that FFmpeg cannot decode")
                _check_size(*(size := (stream.width, stream.height)))
                stream.codec_context.options = {"max_pixels": limits["max_pixels"]}
                stream.thread_type = "AUTO"
                yield container, stream
    except (av.FFmpegError, OSError) as error:
        if size == (0, 0):  # FFmpeg forgets a size that is over the limit
            raise InputError(
                f"its frames are damaged, or over {data.MAX_PIXELS:,} pixels"
            ) from error
        if size is None and start[4:] == b"ftyp":  # an MP4 or MOV that does not even open
            raise InputError(
                "the recording was not finished, or not copied whole: its index is missing. Copy "
                "or export it again"
            ) from error
        raise InputError(
            f"cannot be read as MP4, AVI, MOV, MKV, MPEG or WMV: {error.strerror}"
        ) from error


def _check_size(width: int, height: int) -> None:
    if width * height > data.MAX_PIXELS:
        raise InputError(f"{width} x {height} is over {data.MAX_PIXELS:,} pixels")


def picture(frame: Any, pixel_aspect: Fraction | None) -> Image.Image:
    width = round(frame.width * (pixel_aspect or 1))
    _check_size(width, frame.height)
    # Where the colours have no tag (2), players take HD as BT.709, and FFmpeg would take BT.601.
    untagged_hd = frame.colorspace == 2 and (frame.width >= 1280 or frame.height > 576)
    # One thread, since PyAV's pool of them would hang in a forked process.
    options = {"src_colorspace": "itu709" if untagged_hd else None, "threads": 1}
    try:
        pixels = frame.to_ndarray(width=width, format="rgb24", **options)
    except library().FFmpegError as error:
        raise InputError(f"its colours cannot be converted to RGB: {error.strerror}") from error
    return Image.fromarray(pixels).rotate(frame.rotation, expand=True)


# Time


def stated_length(path: str) -> float:
    with _opened(path) as (container, stream):
        return _stated_length(container, stream)


def _stated_length(container: Any, stream: Any) -> float:
    """In seconds, or 0 if the file does not say."""
    if container.format.name != "avi":
        return (container.duration or 0) / 1e6
    # FFmpeg shortens the duration of a cut AVI. One that was never closed has a placeholder.
    return float(stream.frames * stream.time_base) if stream.frames < 2**30 else 0


def _stamp(item: Any, container: Any) -> int | None:
    """A packet's or frame's time stamp. AVI stores only decoding times, so those are used."""
    return item.dts if container.format.name == "avi" else item.pts


def _stamped(container: Any, stream: Any) -> Iterator[_Stamped]:
    """Every frame from where the file stands, and then an error if the file is cut short."""
    stamp, step, reached, decoded = None, 1, 0.0, 0
    for packet in container.demux():  # sound too, since it counts towards the file's length
        # A timecode track's one packet spans the whole file, even if that is cut short.
        if packet.pts is not None and packet.stream.type in ("video", "audio"):
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        for frame in packet.decode() if packet.stream is stream else ():
            if frame.is_corrupt or packet.is_corrupt:
                raise InputError(f"damaged after {decoded} frames")
            given = _stamp(frame, container)
            if given is None:  # the last frames may have no time
                given = (stamp or 0) + step
            elif stamp is not None and given > stamp:
                step = given - stamp
            stamp, decoded = given, decoded + 1
            yield given * stream.time_base, frame
    length = 0 if container.format.name in _STREAMS else _stated_length(container, stream)
    if stamp is None:
        raise InputError("no frame can be decoded")
    if reached < length - 0.5:
        raise InputError(f"cut short: only {reached:.1f} of its {length:.1f} seconds are there")


def _without_strays(frames: Iterator[_Stamped]) -> Iterator[_Stamped]:
    """Give a single frame with a stray time stamp the time midway between its neighbours."""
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


# Seeking


class _Keyframe(NamedTuple):
    seconds: float
    stamp: int  # what to seek to
    pts: int | None  # its time of presentation


class _Index(NamedTuple):
    """What a video's packets say without being decoded. Empty unless its clock is steady."""

    times: list[float]  # of all frames
    keyframes: list[_Keyframe]


def frames_from(path: str, seconds: float) -> Iterator[tuple[float, Any, Fraction | None]]:
    """Frames as decoding from the start gives them, from `seconds` or before to the end.

    Each comes as its time, PyAV's frame and the shape of its pixels.
    """
    if key := keyframe_before(path, seconds):
        with _opened(path) as (container, stream):
            frames, aspect = _timed(container, stream, key.stamp), stream.sample_aspect_ratio
            if first := _if_keyframe(frames, key, seconds):
                yield from ((time, frame, aspect) for time, frame in chain([first], frames))
                return
        index(path).keyframes.clear()  # this file's keyframe flags are wrong, so seek no more
    with _opened(path) as (container, stream):
        aspect = stream.sample_aspect_ratio
        yield from ((time, frame, aspect) for time, frame in _timed(container, stream))


def _if_keyframe(
    frames: Iterator[tuple[float, Any]], key: _Keyframe, latest: float
) -> tuple[float, Any] | None:
    """The first frame after a seek, if it is an intra frame and the keyframe itself.

    Recorders also flag packets that need earlier ones, as with periodic intra refresh. From those,
    a decoder gives a later frame, or garbage.
    """
    av = library()
    try:
        seconds, frame = next(frames)
    except (ValueError, av.FFmpegError):
        return None
    intra = frame.key_frame and frame.pict_type == av.video.frame.PictureType.I
    exact = intra and frame.pts == key.pts and seconds <= latest + 1e-6
    return (seconds, frame) if exact else None


def keyframe_before(path: str, seconds: float) -> _Keyframe | None:
    """The last keyframe from which to reach a time. None stands for the start."""
    if seconds <= 1 or not os.path.exists(path):
        return None
    return max((key for key in index(path).keyframes if key.seconds <= seconds), default=None)


def index(path: str) -> _Index:
    stat = os.stat(path)
    return _index(path, (stat.st_size, stat.st_mtime_ns, stat.st_ino))


@lru_cache(8)
def _index(path: str, version: tuple[int, ...]) -> _Index:
    with _opened(path) as (container, stream):
        if container.format.name in (*_STREAMS, "asf"):  # seeking in these is not exact
            return _Index([], [])
        packets = [
            (_stamp(packet, container), packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size
        ]
        unit = float(stream.time_base)
        # An AVI's stamps give the order of decoding, and a keyframe may be shown a little later.
        delay = 1 if container.format.name == "avi" else 0
    if len(packets) < 2 or any(stamp is None for stamp, *_ in packets):
        return _Index([], [])
    stamps = np.array([stamp for stamp, *_ in packets])
    gaps = np.diff(np.sort(stamps)) * unit
    # A codec stores a frame up to 16 places from where it is shown.
    moved = abs(stamps.argsort() - np.arange(len(stamps))).max()
    shown = np.sort(stamps[[not discarded for *_, discarded in packets]])  # an edit list hides some
    if moved > 16 or gaps.min() <= max(np.median(gaps) / 2, 0.001) or not len(shown):
        return _Index([], [])
    keyframes = [
        _Keyframe(float((stamp - shown[0]) * unit) + delay, stamp, pts)
        for stamp, (_, pts, is_key, _) in zip(stamps.tolist(), packets, strict=True)
        if is_key and stamp > shown[0]
    ]
    return _Index(((shown - shown[0]) * unit).tolist(), keyframes)
