"""From image files to batches: decode once into a shared cache, then crop and flip by the batch."""

import hashlib
import io
import math
import os
import re
import shutil
import sys
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

T = TypeVar("T")
Source = str | Image.Image  # a path, or a picture in memory

MAX_PIXELS = 80_000_000  # an 8K video frame has 33 million
CACHE_GB = 20  # unless the variable CLOE_CACHE_GB gives another limit
UPRIGHT = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Facts(NamedTuple):
    """What decoding found out about a frame."""

    aspect: float = 0  # the true width / height, or 0 if the frame is unreadable
    digest: int = 0  # of the stored pixels
    file_digest: int = 0  # of the file's bytes, which no setting changes
    dark: bool = False


class Decoded(tuple[NDArray[np.uint8], float]):
    """The pair of pixels (S, S, 3) and aspect, which also carries the other `facts`."""

    facts: Facts


def progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield `items`. On a terminal, keep one line with a bar, the rate and the time left."""
    if not sys.stdout.isatty():
        yield from items
        return
    start = shown = time.monotonic()
    try:
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() - shown > 0.1:
                shown = time.monotonic()
                rate = done / (shown - start)
                bar = ("#" * (20 * done // total)).ljust(20, ".")
                left = (total - done) / rate
                line = f"{label} [{bar}] {done}/{total}  {rate:.1f}/s  {left:.0f} s left"
                width = shutil.get_terminal_size().columns - 1  # a wrapped line cannot be rewritten
                print(f"\r{line[:width]}\033[K", end="", flush=True)
    finally:
        print("\r\033[K", end="", flush=True)


# Pixels


def stored_side(size: int) -> int:
    return round(size / 0.875)


def as_source(image: Any) -> Source:
    """What `decode` takes, from a path, a PIL image or a uint8 RGB array (H, W, 3)."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        try:
            return _upright_rgb(image)  # a copy, so the caller may close or reuse the original
        except (OSError, AssertionError) as error:
            raise ValueError(f"cannot read {image}: its file is damaged or closed") from error
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        got = f"{array.dtype} {array.shape}" if array.ndim else type(image).__name__
        raise ValueError(
            f"an image must be a path, a PIL image or a uint8 RGB array (H, W, 3), not {got}. "
            "An array needs values from 0 to 255, not normalised, with the channels last."
        )
    return Image.fromarray(array)


def read_image(path: str, side: int | None = None) -> Image.Image:
    """The one way from a file to pixels: upright, RGB, 8 bits. It may shrink as far as `side`."""
    try:
        return _read(path, side)
    except Exception:  # Pillow refuses a whole PNG for one bad note or colour profile
        raw = Path(path).read_bytes()
        if not raw.startswith(b"\x89PNG"):
            raise
        return _read(io.BytesIO(_without_metadata(raw)), side)


def _without_metadata(png: bytes) -> bytes:
    """A PNG's essential chunks, its animation, and its orientation if that is intact."""
    kept, at = [png[:8]], 8
    while at < len(png):
        length = int.from_bytes(png[at : at + 4], "big")
        chunk = png[at : at + 12 + length]  # the length, a name, the data and a checksum
        name, intact = chunk[4:8], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big")
        essential = name[:1].isupper() or name in (b"acTL", b"fcTL", b"fdAT")
        if essential or (name == b"eXIf" and intact):
            kept.append(chunk)
        at += len(chunk)
    return b"".join(kept)


def _read(path: str | BinaryIO, side: int | None) -> Image.Image:
    with Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"]) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is over {MAX_PIXELS:,} pixels")
        if _pages(file) > 1 and file.format != "MPO":  # MPO: JPEG with a preview
            raise ValueError("several pictures in one file are unsupported")
        if side:
            file.draft("RGB", (side, side))  # a JPEG can be decoded at a fraction of its size
        image = _upright_rgb(file)
    if file.format == "PNG":  # decoding skips the checksums, which show a half-copied file
        with Image.open(path) as again:
            again.verify()
    return image


def _pages(file: Image.Image) -> int:
    try:
        return getattr(file, "n_frames", 1)
    except Exception:  # a TIFF's pointer to a next page leads nowhere
        file.seek(0)
        return 1


def _upright_rgb(original: Image.Image) -> Image.Image:
    zero_is_white = getattr(original, "tag_v2", {}).get(262) == 0  # in a TIFF
    original.load()  # this alone turns a TIFF upright
    image = original.copy()
    with suppress(Exception):  # no orientation, or metadata that cannot be read
        image = image.transpose(UPRIGHT[original.getexif()[0x0112]])
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("only 8-bit and 16-bit pixels are supported")
        values = 65535 - values if zero_is_white else values
        image = Image.fromarray((values / 257).round().astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")


def decode(path: Source, size: int) -> Decoded:
    """A frame squeezed into a square, with its true shape, from which crops are then drawn."""
    side = stored_side(size)
    image = path if isinstance(path, Image.Image) else read_image(path, side)
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    decoded = Decoded((pixels, image.width / image.height))
    pixel_digest = digest(pixels.tobytes())
    file_digest = pixel_digest if isinstance(path, Image.Image) else digest(Path(path).read_bytes())
    decoded.facts = Facts(decoded[1], pixel_digest, file_digest, dark=bool(pixels.max() <= 20))
    return decoded


def digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def warn_of_pictures(names: Sequence[str], facts: Sequence[Facts]) -> None:
    """Warn of frames that a model cannot see properly."""
    if dark := [name for name, frame in zip(names, facts, strict=True) if frame.dark]:
        warnings.warn(
            f"{len(dark)} of {len(names)} frames are almost black, such as {dark[0]}. If they hold "
            "10-bit or 12-bit values in 16-bit files, rescale them to the full range."
        )


def decode_all(paths: Sequence[Source], size: int) -> Iterator[Decoded | str]:
    """Decode in parallel and in order, a chunk at a time. A bad file yields the reason."""

    def attempt(path: Source) -> Decoded | str:
        try:
            return decode(path, size)
        except Image.UnidentifiedImageError:
            return "not a JPEG, PNG, BMP, TIFF or WebP image"
        except Image.DecompressionBombError:
            return f"over {MAX_PIXELS:,} pixels"
        except Exception as error:  # a damaged file can fail in any way
            return getattr(error, "strerror", None) or str(error) or type(error).__name__

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(paths), 128):
            yield from pool.map(attempt, paths[start : start + 128])


# The cache


def cache_path(paths: Iterable[str], purpose: str) -> Path:
    """A name in the cache folder that changes whenever one of the files does."""
    name = hashlib.sha256()
    for path in paths:
        stat = os.stat(path) if os.path.exists(path) else None
        name.update(ascii((path, stat and (stat.st_size, stat.st_mtime_ns))).encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CLOE_CACHE") or home / "cloe")
    return folder / f"{name.hexdigest()[:24]}-{purpose}"


def _make_room(keep: Path, needed: int) -> None:
    """Remove abandoned writes, and the longest unused files until `keep` fits within the limit."""
    try:
        room = 1e9 * float(os.environ.get("CLOE_CACHE_GB") or CACHE_GB) - needed
    except ValueError:
        raise ValueError("CLOE_CACHE_GB must be a number of gigabytes, such as 20.") from None
    files = []
    for file in keep.parent.glob("*"):
        with suppress(OSError):  # another run may be tidying too
            if file != keep and re.match(r"\.?[0-9a-f]{24}-(\d+px|scores)-", file.name):
                files.append((file.stat().st_mtime, file.stat().st_size, file))
    for used, size, file in sorted(files, reverse=True):
        if file.suffix == ".tmp":
            unwanted = time.time() - used > 3600
        else:
            room -= size
            unwanted = room < 0
        if unwanted:
            with suppress(OSError):
                file.unlink()


class Images:
    """Frames decoded once into one memory-mapped file, which runs and processes share.

    The file holds all pixels (N, S, S, 3), a FACTS record for each frame, and a checksum.
    """

    FACTS = np.dtype(list(Facts.__annotations__.items()))

    def __init__(self, paths: Sequence[str], size: int) -> None:
        self.paths, self.size = paths, size
        self.shape = (len(paths), stored_side(size), stored_side(size), 3)
        self.total = math.prod(self.shape) + len(paths) * self.FACTS.itemsize + 4
        self.resident: Tensor | None = None
        file = cache_path(paths, f"{size}px-v2.u8")
        _make_room(file, self.total)
        if not (self._is_intact(file) and self._open(file)):
            self._fill(file)
            self._open(file)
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

    def _open(self, file: Path) -> bool:
        """Map the file. Returns False if a frame that it lacks has since become readable."""
        facts = np.fromfile(file, self.FACTS, len(self.paths), offset=math.prod(self.shape))
        bad = [self.paths[i] for i in np.flatnonzero(facts["aspect"] == 0).tolist()]
        again = zip(bad, decode_all(bad, self.size), strict=True)
        self.unreadable = {path: reason for path, reason in again if isinstance(reason, str)}
        self.pixels = np.memmap(file, np.uint8, "r", shape=self.shape)
        self.aspects = torch.from_numpy(facts["aspect"].astype(np.float32))
        self.digests = facts["digest"].tolist()
        self.rows = torch.from_numpy(np.flatnonzero(facts["aspect"]))  # of the readable frames
        self.facts = [Facts(*record) for record in facts[self.rows.numpy()].tolist()]
        return len(self.unreadable) == len(set(bad))

    def _fill(self, file: Path) -> None:
        remedy = f"{file.parent} must be a writable folder with room. CLOE_CACHE names another."
        partial = file.with_suffix(f".{os.urandom(4).hex()}.tmp")
        decoded = progress(decode_all(self.paths, self.size), len(self.paths), "decoding")
        facts, checksum = np.zeros(len(self.paths), self.FACTS), 0
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(file.parent).free) < self.total:
                raise OSError(
                    f"they need {self.total / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free"
                )
            with open(partial, "wb") as out:
                for i, got in enumerate(decoded):
                    if isinstance(got, str):
                        pixels = bytes(math.prod(self.shape[1:]))
                    else:
                        pixels, facts[i] = got[0].tobytes(), got.facts
                    out.write(pixels)
                    checksum = zlib.crc32(pixels, checksum)
                out.write(facts.tobytes())
                out.write(zlib.crc32(facts.tobytes(), checksum).to_bytes(4, "little"))
                out.flush()
                os.fsync(out.fileno())
            partial.replace(file)
        except OSError as error:
            raise OSError(f"cannot store the decoded frames: {error}. {remedy}") from error
        finally:
            if partial.exists():
                partial.unlink()

    def keep_on(self, device: torch.device) -> None:
        """Hold all frames on a GPU, if they leave most of its memory to the model."""
        if device.type == "cuda" and self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self.resident = torch.empty(self.pixels.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self.pixels), 256):
                self.resident[start : start + 256] = torch.tensor(self.pixels[start : start + 256])

    def take(self, indices: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Readable frames by position: uint8 (B, S, S, 3) on the device, and aspects (B,)."""
        rows = self.rows[indices]
        if self.resident is not None:
            return self.resident[send(rows, device)], self.aspects[rows]
        return send(torch.from_numpy(self.pixels[rows.numpy()]), device), self.aspects[rows]


# Batches


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. From pinned memory, the host need not wait for the GPU."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def batches(order: Tensor, batch_size: int, least: int = 2) -> list[Tensor]:
    """Cut `order` into batches. A last one of fewer than `least` frames joins the one before."""
    return list(order.tensor_split(list(range(batch_size, len(order) - least + 1, batch_size))))


def random_boxes(aspects: Tensor, min_area: float) -> Tensor:
    """RandomResizedCrop and a flip, as (B, 4): centre x, y, width, height, in shares of a side."""
    count = len(aspects)
    area = torch.empty(count, 10).uniform_(min_area, 1)
    ratio = torch.empty(count, 10).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    # Ten tries for each frame. The eleventh always fits: the largest box of an allowed shape.
    stretch = torch.cat([ratio, aspects.clamp(3 / 4, 4 / 3)[:, None]], dim=1) / aspects[:, None]
    area = torch.cat([area, torch.minimum(stretch, 1 / stretch)[:, 10:]], dim=1)
    sides = torch.stack([area * stretch, area / stretch], dim=2).sqrt()  # (B, 11, 2)
    sides[:, 10].clamp_(max=1)
    first = (sides <= 1).all(dim=2).int().argmax(dim=1)
    sides = sides[torch.arange(count), first]
    centres = sides / 2 + torch.rand(count, 2) * (1 - sides)
    centres[first == 10] = 0.5
    sides[:, 0] *= torch.where(torch.rand(count) < 0.5, -1, 1)  # a negative width is a flip
    return torch.cat([centres, sides], dim=1)


def centre_boxes(aspects: Tensor, size: int) -> Tensor:
    """The evaluation view: a central square, 0.875 of the short side."""
    sides = torch.stack([1 / aspects, aspects], dim=1).clamp(max=1) * size / stored_side(size)
    return torch.cat([torch.full_like(sides, 0.5), sides], dim=1)


def crop(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Cut a box out of each frame (B, S, S, 3), all at once. Gives float (B, 3, size, size)."""
    steps = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1  # pixel centres, -1 to 1
    boxes = send(boxes, pixels.device)[:, :, None]
    x, y = (2 * boxes[:, :2] - 1 + boxes[:, 2:] * steps).unbind(dim=1)  # each (B, size)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    images = pixels.permute(0, 3, 1, 2).float()
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


@dataclass(frozen=True)
class Preprocess:
    """From stored frames to a model's input. `min_area` asks for training crops."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, pixels: Tensor, aspects: Tensor, min_area: float | None = None) -> Tensor:
        boxes = random_boxes(aspects, min_area) if min_area else centre_boxes(aspects, self.size)
        mean, std = send(255 * torch.tensor([self.mean, self.std]), pixels.device)[..., None, None]
        images = crop(pixels, boxes, self.size).sub_(mean).div_(std)
        if images.device.type == "mps":  # its batch norm goes wrong with channels last
            return images.contiguous()
        return images.contiguous(memory_format=torch.channels_last)
