"""The frames of a video, with their times."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from .. import data

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv")


def is_video(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in VIDEO_SUFFIXES


def read_video(path: str, fps: float, skip: float = 0) -> Iterator[tuple[float, Image.Image]]:
    """Stream the first frame of every 1 / `fps` seconds, with its time, as a player shows it.

    It starts `skip` seconds in. Damage is a ValueError, raised when it is reached.
    """
    try:
        import av
    except ImportError as error:
        raise ImportError("videos need av, from the video extra: pip install '.[video]'") from error
    # Other formats, such as playlists, could make FFmpeg open other files or the network.
    formats = {"format_whitelist": "mov,avi,matroska"}
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", container_options=formats, metadata_errors="ignore") as container,
        ):
            if not (stream := container.streams.best("video")):
                raise ValueError("it holds no pictures")
            length = (container.duration or 0) / av.time_base
            if container.format.name == "avi":  # FFmpeg shortens the duration of a cut file
                length = float(stream.frames * (stream.time_base or 0))
            frames = _sample(container, stream, fps, skip, length)
            yield from data.progress(frames, max(1, round(length * fps)), os.path.basename(path))
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"cannot be read as MP4, AVI, MOV or MKV: {error.strerror}") from error


def _sample(
    container: Any, stream: Any, fps: float, skip: float, length: float
) -> Iterator[tuple[float, Image.Image]]:
    stream.thread_type = "AUTO"
    start, stamp, step, reached, taken = None, 0, 1, 0.0, -1
    for packet in container.demux():  # sound too, since it counts towards the file's length
        if packet.pts is not None:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            reached = max(reached, float(end))
        for frame in packet.decode() if packet.stream is stream else ():
            # An AVI stores no times of presentation, and FFmpeg's guesses are out of order.
            given = frame.dts if container.format.name == "avi" else frame.pts
            step = step if given is None else given - stamp  # the last frames may have no time
            stamp += step
            if start is None and skip:
                container.seek(stamp + int(max(skip - 1, 0) / stream.time_base), stream=stream)
            start = stamp if start is None else start
            seconds = float((stamp - start) * stream.time_base)
            if frame.is_corrupt or packet.is_corrupt:
                raise ValueError(f"damaged at {seconds:.1f} s")
            if (slot := math.floor(seconds * fps + 1e-6)) > taken and round(seconds, 3) >= skip:
                taken = slot
                width = round(frame.width * (stream.sample_aspect_ratio or 1))
                image = Image.fromarray(frame.to_ndarray(width=width, format="rgb24"))
                yield round(seconds, 3), image.rotate(frame.rotation, expand=True)
    if start is None or reached < length - 0.5:
        raise ValueError(f"only {reached:.1f} of its {length:.1f} seconds are there")
