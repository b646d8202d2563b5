"""Frames decoded once, into a folder that all runs share."""

import hashlib
import math
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from .. import InputError, data, files, models
from . import decoding, videos

CACHE_GB = 20  # unless the variable CLOE_CACHE_GB gives another limit


# Unfinished predictions store these names, so a change here would make them start again.
_VERSION = 2
_RULES = 2  # of `decoding.decode`. Raise it when the same file would get other facts.
FACTS = np.dtype(  # NumPy 1 on Windows would take int to have 32 bits
    [(k, np.int64 if kind is int else kind) for k, kind in decoding.Facts.__annotations__.items()]
)


def cache_path(paths: Iterable[str], purpose: str) -> Path:
    """A name in the cache folder that changes whenever one of the files does."""
    name = hashlib.sha256()
    for path in paths:
        file, _ = videos.file_and_time(path)
        stat = os.stat(file) if os.path.exists(file) else None
        name.update(ascii((path, stat and (stat.st_size, stat.st_mtime_ns))).encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CLOE_CACHE") or home / "cloe")
    return folder / f"{name.hexdigest()[:24]}-v{_VERSION}-{purpose}"


def file_for(paths: Sequence[str], purpose: str) -> Path:
    """`cache_path` for what is computed from frames. The name also follows any video's contents."""
    purpose = f"r{_RULES}-{purpose}"
    clips = [file for file in _files(paths) if videos.is_video(file)]
    if clips:
        mark = files.digest(repr(list(map(videos.fingerprint, clips))).encode()) % 2**48
        purpose = f"{mark:x}-{purpose}"
    return cache_path(paths, purpose)


def _files(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(videos.file_and_time(path)[0] for path in paths))


# Files can change places and keep their sizes and times, as when two folders swap names. So at each
# start, a sample of them is compared with what the cache was made from.


def _sample(paths: Sequence[str]) -> list[int]:
    """The positions of some files in every stretch of the list, and of one in each folder."""
    by_folder = list({os.path.dirname(path): i for i, path in enumerate(paths)}.values())
    spread = range(0, len(paths), len(paths) // 32 + 1)
    return sorted({*spread, *by_folder[:: len(by_folder) // 1000 + 1]})


def file_digest(file: str) -> int:
    """Of an image's bytes, or a video's fingerprint. It is 0 if the file cannot be read."""
    if timed := videos.timed(file):
        return files.digest(repr((videos.fingerprint(timed[0]), timed[1])).encode())
    if videos.is_video(file):
        return videos.fingerprint(file)
    try:
        return files.digest(Path(file).read_bytes())
    except OSError:
        return 0


def sample_digest(paths: Sequence[str]) -> int:
    names = _files(paths)
    return files.digest(repr([file_digest(names[i]) for i in _sample(names)]).encode())


def is_stale(paths: Sequence[str], file_digests: Any) -> bool:
    """Whether a sampled image differs from the file that was decoded under its name."""
    return any(
        data.is_image(paths[i]) and file_digests[i] not in (0, file_digest(paths[i]))
        for i in _sample(paths)
    )


def read_arrays(file: Path) -> dict[str, Any]:
    """The contents of a cached .npz, or nothing if it is absent or damaged."""
    try:
        with open(file, "rb") as opened, np.load(opened) as saved:
            arrays = dict(saved)
    except FileNotFoundError:
        return {}
    except Exception:  # the archive has checksums, and a damaged one can fail in any way
        print(f"{file} is damaged, so it is computed again.")
        return {}
    with suppress(OSError):
        file.touch()  # the time of its last use decides how long it stays
    return arrays


@contextmanager
def writing(file: Path) -> Iterator[BinaryIO]:
    with suppress(OSError):  # writing then says what is wrong
        file.parent.mkdir(0o700, parents=True)
    try:
        with models.atomic(file, mode=0o600) as out:  # it holds patients' images
            yield out
    except OSError as error:
        raise OSError(f"{error} To keep the cache in another folder, set CLOE_CACHE.") from None


def make_room(keep: Path, needed: int) -> None:
    """Remove abandoned writes, and the least recently used files until `keep` fits."""
    try:
        room = 1e9 * float(os.environ.get("CLOE_CACHE_GB") or CACHE_GB) - needed
    except ValueError:
        raise InputError("CLOE_CACHE_GB must be a number of gigabytes, such as 20.") from None
    found = []
    for file in keep.parent.glob("*"):
        with suppress(OSError):  # another run may be tidying too
            if re.match(r"\.?[0-9a-f]{24}-(v\d+-|(\d+px|scores)-)", file.name):
                file.chmod(0o600)
                if file != keep:
                    found.append((file.stat().st_mtime, file.stat().st_size, file))
    for used, size, file in sorted(found, reverse=True):
        if file.suffix == ".tmp":
            unwanted = time.time() - used > 3600
        else:
            room -= size
            unwanted = room < 0
        if unwanted:
            with suppress(OSError):
                file.unlink()


def still_unreadable(paths: Sequence[str], facts: Any, size: int, trim: bool) -> Any:
    """The frames that a cache file lacks, with the reasons.

    It is None if that file is stale, or one of those frames has become readable.
    """
    bad = [paths[i] for i in np.flatnonzero(facts["aspect"] == 0).tolist()]
    tried = zip(bad, decoding.decode_all(bad, size, trim), strict=True)
    errors = {path: reason for path, reason in tried if isinstance(reason, str)}
    return None if len(errors) < len(set(bad)) or is_stale(paths, facts["file_digest"]) else errors


class Images:
    """Frames decoded once into one memory-mapped file, which runs and processes share.

    The file holds all pixels (N, S, S, 3), a FACTS record for each frame, and a checksum.
    """

    def __init__(self, paths: Sequence[str], size: int, trim: bool = False) -> None:
        self.paths, self.size, self.trim = paths, size, trim
        self.shape = (len(paths), data.stored_side(size), data.stored_side(size), 3)
        self.total = math.prod(self.shape) + len(paths) * FACTS.itemsize + 4
        self.resident: Tensor | None = None
        file = file_for(paths, f"{size}px-{'trimmed' if trim else 'whole'}.u8")
        make_room(file, self.total)
        if not (self._is_intact(file) and self._read_facts(file)):
            self._fill(file)
            self._read_facts(file)
        # Mapped only now, since Windows cannot replace a file that is mapped.
        self.pixels = np.memmap(file, np.uint8, "r", shape=self.shape)
        with suppress(OSError):
            file.touch()  # the time of its last use decides how long it stays

    def _is_intact(self, file: Path) -> bool:
        if not file.exists():
            return False
        if file.stat().st_size == self.total:
            whole = np.memmap(file, np.uint8, "r")
            if zlib.crc32(whole[:-4].data) == int.from_bytes(whole[-4:].tobytes(), "little"):
                return True
        print(f"{file} is damaged, so the frames are decoded again.")
        return False

    def _read_facts(self, file: Path) -> bool:
        """Returns False if the file is stale, or a frame that it lacks has become readable."""
        self.facts = np.fromfile(file, FACTS, len(self.paths), offset=math.prod(self.shape))
        self.aspects = torch.from_numpy(self.facts["aspect"].astype(np.float32))
        self.unreadable = still_unreadable(self.paths, self.facts, self.size, self.trim)
        return self.unreadable is not None

    def _fill(self, file: Path) -> None:
        decoded = decoding.decode_all(self.paths, self.size, self.trim)
        facts, checksum = np.zeros(len(self.paths), FACTS), 0
        with writing(file) as out:
            if (free := shutil.disk_usage(file.parent).free) < self.total:
                sizes = f"{self.total / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB"
                raise OSError(f"the decoded frames need {sizes} are free")
            for i, frame in enumerate(data.progress(decoded, len(self.paths), "decoding")):
                if isinstance(frame, str):
                    pixels = bytes(math.prod(self.shape[1:]))
                else:
                    pixels, facts[i] = frame.pixels.tobytes(), frame.facts
                out.write(pixels)
                checksum = zlib.crc32(pixels, checksum)
            out.write(facts.tobytes())
            out.write(zlib.crc32(facts.tobytes(), checksum).to_bytes(4, "little"))

    def keep_on(self, device: torch.device) -> None:
        """Hold all frames on a GPU, if they leave most of its memory to the model."""
        if device.type == "cuda" and self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self.resident = torch.empty(self.pixels.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self.pixels), 256):
                self.resident[start : start + 256] = torch.tensor(self.pixels[start : start + 256])

    def take(self, rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Frames by position: uint8 (B, S, S, 3) on the device, and aspects (B,)."""
        if self.resident is not None:
            return self.resident[data.send(rows, device)], self.aspects[rows]
        return data.send(torch.from_numpy(self.pixels[rows.numpy()]), device), self.aspects[rows]
