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
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv")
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
    blank: bool = False  # there is almost no picture, whatever a panel beside it shows
    dead: float = 0  # the share of the frame that trimming would still remove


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


def find_picture(image: Image.Image) -> tuple[int, int, int, int] | None:
    """The box of the endoscope's picture on a screen, or None if the frame is blank.

    The picture is the largest block that has no panel's colour. Text is too sparse to form one.
    """
    for detail in (32, 96):
        cells = _small_copy(image, detail)  # (3, H, W)
        live = ~_panel_cells(cells)  # (H, W)
        if live.mean() > 0.99:  # there is no panel, so save the time of a closer look
            break
    columns = _fullest_run(live.mean(axis=0), 1 / 3)
    rows = _fullest_run(live[:, columns].mean(axis=1), 1 / 3)
    # Now that the picture's height is known, a lower one beside it can be told apart.
    columns = _fullest_run(live[rows].mean(axis=0), 1 / 2)
    colours = np.sort(cells[:, rows, columns][:, live[rows, columns]])  # (3, the picture's cells)
    count = colours.shape[1]
    # What is left may be a second, small picture, if the main one has gone black or white.
    spans_half = 2 * live[rows].size >= live.size or 2 * live[:, columns].size >= live.size
    if count < 0.12 * live.size or not spans_half:
        return None
    if (colours[:, count * 9 // 10] - colours[:, count // 10]).max() < 8:  # one flat colour
        return None
    x, y = image.width / live.shape[1], image.height / live.shape[0]
    return (
        round(columns.start * x),
        round(rows.start * y),
        round(columns.stop * x),
        round(rows.stop * y),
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
    reddish = cells[0] - cells[1:].max(axis=0) > 30  # mucosa, however smooth it is
    return panel & ~reddish


def _fullest_run(shares: NDArray[np.float64], least: float) -> slice:
    """The run that holds most, of lines that are each at `least` that share of the fullest."""
    full = np.concatenate([[False], shares >= least * shares.max(), [False]])
    edges = np.flatnonzero(full[1:] != full[:-1]).tolist()
    return max(map(slice, edges[::2], edges[1::2]), key=lambda run: shares[run].sum())


def decode(path: Source, size: int, trim: bool = False) -> Decoded:
    """A frame squeezed into a square, with its true shape, from which crops are then drawn."""
    side = stored_side(size)
    # The picture may be half of the screen, so trimming needs twice the detail.
    image = path if isinstance(path, Image.Image) else read_image(path, side * (2 if trim else 1))
    box = find_picture(image)
    left, top, right, bottom = box or (0, 0, *image.size)
    dead = 0 if trim else 1 - (right - left) * (bottom - top) / (image.width * image.height)
    if trim and box:
        image = image.crop(box)
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    decoded = Decoded((pixels, image.width / image.height))
    pixel_digest = digest(pixels.tobytes())
    file_digest = pixel_digest if isinstance(path, Image.Image) else digest(Path(path).read_bytes())
    dark = bool(pixels.max() <= 20)
    decoded.facts = Facts(decoded[1], pixel_digest, file_digest, dark, dark or not box, dead)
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
    if framed := [name for name, frame in zip(names, facts, strict=True) if frame.dead > 0.25]:
        warnings.warn(
            f"{len(framed)} of {len(names)} frames have a large dead area, such as {framed[0]}. If "
            "that is a screen's panel or border, pass --trim (in Python, trim=True)."
        )


def decode_all(paths: Sequence[Source], size: int, trim: bool = False) -> Iterator[Decoded | str]:
    """Decode in parallel and in order, a chunk at a time. A bad file yields the reason."""

    def attempt(path: Source) -> Decoded | str:
        try:
            return decode(path, size, trim)
        except Image.UnidentifiedImageError:
            if is_video(path):
                return "a video, and training needs frames"
            return "not a JPEG, PNG, BMP, TIFF or WebP image"
        except Image.DecompressionBombError:
            return f"over {MAX_PIXELS:,} pixels"
        except Exception as error:  # a damaged file can fail in any way
            return getattr(error, "strerror", None) or str(error) or type(error).__name__

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(paths), 128):
            yield from pool.map(attempt, paths[start : start + 128])


# Videos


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
            yield from progress(frames, max(1, round(length * fps)), os.path.basename(path))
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

    def __init__(self, paths: Sequence[str], size: int, trim: bool = False) -> None:
        self.paths, self.size, self.trim = paths, size, trim
        self.shape = (len(paths), stored_side(size), stored_side(size), 3)
        self.total = math.prod(self.shape) + len(paths) * self.FACTS.itemsize + 4
        self.resident: Tensor | None = None
        file = cache_path(paths, f"{size}px-{'trimmed' if trim else 'whole'}.u8")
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
        again = zip(bad, decode_all(bad, self.size, self.trim), strict=True)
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
        decoded = decode_all(self.paths, self.size, self.trim)
        facts, checksum = np.zeros(len(self.paths), self.FACTS), 0
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(file.parent).free) < self.total:
                raise OSError(
                    f"they need {self.total / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free"
                )
            with open(partial, "wb") as out:
                for i, got in enumerate(progress(decoded, len(self.paths), "decoding")):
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
