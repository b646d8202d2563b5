"""From image files to batches: decode once into a shared cache, then crop and flip by the batch."""

import hashlib
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

T = TypeVar("T")
Source = str | Image.Image  # a path, or a picture in memory
Decoded = tuple[NDArray[np.uint8], float]  # pixels (S, S, 3), and the true width / height

MAX_PIXELS = 80_000_000  # an 8K video frame has 33 million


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
        return _upright_rgb(image)  # a copy, so the caller may close or reuse the original
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise ValueError(
            f"an image must be a path, a PIL image or a uint8 RGB array (H, W, 3), but this "
            f"{type(image).__name__} is {array.dtype} {array.shape}. Pass values from 0 to 255, "
            "not normalised, with the channels last."
        )
    return Image.fromarray(array)


def read_image(path: str, side: int | None = None) -> Image.Image:
    """The one way from a file to pixels: upright, RGB, 8 bits. It may shrink as far as `side`."""
    with Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"]) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is over {MAX_PIXELS:,} pixels")
        if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":  # MPO: JPEG with a preview
            raise ValueError("several pictures in one file are unsupported")
        if side:
            file.draft("RGB", (side, side))  # a JPEG can be decoded at a fraction of its size
        image = _upright_rgb(file)
    if file.format == "PNG":  # decoding skips the checksums, which show a half-copied file
        with Image.open(path) as again:
            again.verify()
    return image


def _upright_rgb(original: Image.Image) -> Image.Image:
    zero_is_white = getattr(original, "tag_v2", {}).get(262) == 0  # in a TIFF
    image = ImageOps.exif_transpose(original)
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
    square = image.resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(square), image.width / image.height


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


def cache_path(paths: Iterable[str], purpose: str) -> Path:
    """A name in the cache folder that changes whenever one of the files does."""
    digest = hashlib.sha256()
    for path in paths:
        stat = os.stat(path) if os.path.exists(path) else None
        digest.update(ascii((path, stat and (stat.st_size, stat.st_mtime_ns))).encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CLOE_CACHE") or home / "cloe")
    return folder / f"{digest.hexdigest()[:24]}-{purpose}"


class Images:
    """Frames decoded once into one memory-mapped file, which runs and processes share.

    The file holds all pixels (N, S, S, 3) and then one FACTS record for each frame.
    """

    FACTS = np.dtype([("aspect", "<f8"), ("digest", "<i8")])  # an unreadable frame has aspect 0

    def __init__(self, paths: Sequence[str], size: int) -> None:
        shape = (len(paths), stored_side(size), stored_side(size), 3)
        total = math.prod(shape) + len(paths) * self.FACTS.itemsize
        file = cache_path(paths, f"{size}px-v1.u8")
        # A file can become readable without changing, after a chmod for instance.
        if not (file.exists() and file.stat().st_size == total and self._open(file, paths, size)):
            self._fill(file, total, paths, size)
            self._open(file, paths, size)

    def _open(self, file: Path, paths: Sequence[str], size: int) -> bool:
        """Map the file. Returns whether the frames that it lacks are still unreadable."""
        shape = (len(paths), stored_side(size), stored_side(size), 3)
        facts = np.fromfile(file, self.FACTS, offset=math.prod(shape))
        bad = [paths[i] for i in np.flatnonzero(facts["aspect"] == 0).tolist()]
        again = zip(bad, decode_all(bad, size), strict=True)
        self.unreadable = {path: reason for path, reason in again if isinstance(reason, str)}
        self.pixels = np.memmap(file, np.uint8, "r", shape=shape)
        self.aspects = torch.from_numpy(facts["aspect"].astype(np.float32))
        self.digests = facts["digest"].tolist()
        self.rows = torch.from_numpy(np.flatnonzero(facts["aspect"]))  # of the readable frames
        self.resident: Tensor | None = None
        return len(self.unreadable) == len(set(bad))

    def _fill(self, file: Path, total: int, paths: Sequence[str], size: int) -> None:
        remedy = f"{file.parent} must be a writable folder with room. CLOE_CACHE names another."
        partial = file.with_suffix(f".{os.urandom(4).hex()}.tmp")
        facts = np.zeros(len(paths), self.FACTS)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(file.parent).free) < total:
                raise OSError(f"they need {total / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free")
            with open(partial, "wb") as out:
                for i, got in enumerate(progress(decode_all(paths, size), len(paths), "decoding")):
                    if isinstance(got, str):
                        out.write(bytes(3 * stored_side(size) ** 2))
                        continue
                    out.write(got[0].data)
                    digest = hashlib.sha256(got[0].data).digest()[:8]
                    facts[i] = got[1], int.from_bytes(digest, "little", signed=True)
                out.write(facts.tobytes())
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
