"""The frames of a video: their paths, such as clip.mp4#t=12.5, and their pictures."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from .. import InputError, data, files
from . import playback

VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mov", ".mkv", ".m4v", ".wmv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)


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


def missing(paths: Iterable[str]) -> dict[str, str]:
    """The paths that lead nowhere, with the reasons."""
    return {path: why_missing(path) for path in paths if not exists(path)}


def listing(unreadable: dict[str, str]) -> str:
    lines = [f"\n  {path}: {reason}" for path, reason in unreadable.items()]
    more = f"\n  and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"{len(lines)} unreadable file(s):{''.join(lines[:5])}{more}"


def why_missing(path: Any) -> str:
    if re.search("(?i)#t=", str(path)) and not timed(path):
        return "no such file. Write a video's time in plain seconds, as in clip.mp4#t=12.5"
    return "No such file or directory"


def video_of(path: str) -> str | None:
    """The video that a path names, or names a frame of."""
    file, _ = file_and_time(path)
    return file if is_video(file) else None


def videos_of(frames: Iterable[data.Frame]) -> list[str]:
    """The videos that the frames name, each once, in order."""
    return list(dict.fromkeys(filter(None, (video_of(frame.path) for frame in frames))))


def as_procedures(frames: Sequence[data.Frame]) -> list[data.Frame]:
    """Copies of the frames, in which a video with no other procedure is its own."""
    return [replace(f, procedure=f.procedure or video_of(f.path)) for f in frames]


def fingerprint(path: str) -> int:
    """A digest of parts from all over a video, which is too long to read whole. 0 if it is gone."""
    parts = []
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            for eighth in range(8):
                file.seek(size * eighth // 8)
                parts.append(file.read(2**14))
    except OSError:
        return 0
    return files.digest(str(size).encode() + b"".join(parts))


def read_video(path: str, fps: float) -> Iterator[tuple[float, Image.Image]]:
    """Stream the first frame of every 1 / `fps` seconds, with its time, as a player shows it.

    Damage is an InputError, raised when it is reached.
    """

    def sample() -> Iterator[tuple[float, Image.Image]]:
        taken = -1
        for seconds, frame, aspect in playback.frames_from(path, 0):
            if _slot(seconds, fps) > taken:
                taken = _slot(seconds, fps)
                yield round(seconds, 3), _picture(path, frame, aspect)

    count = max(1, round(playback.stated_length(path) * fps))
    yield from data.progress(sample(), count, os.path.basename(path))


def _picture(path: str, frame: Any, pixel_aspect: Any) -> Image.Image:
    picture = playback.picture(frame, pixel_aspect)
    picture.info["video"] = path  # trimming asks the whole video where its main picture lies
    return picture


def _slot(seconds: float, fps: float) -> int:
    return math.floor(seconds * fps + 1e-6)


class Reader:
    """Frames by their time. Asked in rising order, it decodes a video at most once."""

    def __init__(self) -> None:
        self.path, self.asked, self.reached = "", 0.0, -1.0
        self.frames: Iterator[Any] = iter(())
        self.error = ""

    def frame_at(self, path: str, seconds: float) -> tuple[float, Image.Image]:
        """The first frame whose time, in whole milliseconds, is at least `seconds`."""
        key = playback.keyframe_before(path, seconds)
        far_ahead = key and key.seconds > max(self.reached, 0) + 1  # so a seek is worth its cost
        if path != self.path or seconds < self.asked or far_ahead:
            self.path, self.reached, self.error = path, -1.0, ""
            self.frames = playback.frames_from(path, seconds)
        self.asked = seconds
        while self.reached < seconds and not self.error:
            try:
                time, self.frame, self.aspect = next(self.frames)
                self.reached = round(time, 3)
            except StopIteration:
                self.error = f"that time is past the end: the last frame is at {self.reached} s"
            except ValueError as error:
                self.error = str(error)
        if self.reached < seconds:
            raise InputError(self.error)
        return self.reached, _picture(path, self.frame, self.aspect)


def frame_times(path: str) -> tuple[list[float], str]:
    """The times of the frames that can be reached, and the damage that ends them there.

    With a steady clock, only the video's end is decoded. Otherwise all of it is.
    """
    listed, decoded, damage = [], [], ""
    try:
        listed = playback.index(path).times if os.path.exists(path) else []
        for seconds, *_ in playback.frames_from(path, math.inf if listed else 0):
            decoded.append(seconds)
    except ValueError as error:
        damage = str(error)
    end = round(max(decoded, default=-1), 3)
    return [time for time in listed or decoded if round(time, 3) <= end], damage


def sampled(times: Sequence[float], fps: float) -> list[float]:
    """Of all of a video's times, those that `read_video` takes."""
    return [round(next(slot), 3) for _, slot in groupby(times, lambda time: _slot(time, fps))]
