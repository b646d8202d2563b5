"""From grade folders to batches: list the frames, split them by patient, read, crop and flip.

The folders are LIMUC's and HyperKvasir's as unpacked (section 4.1 of the paper), or any like them.
Each frame is decoded once, into a square a little larger than the model's input.

Shapes: N frames in all, B in a batch, and S pixels along a stored square's side.

>>> parse_label("Mayo 2"), parse_label("ulcerative-colitis-grade-1-2"), parse_split("test_set")
(2, None, 'test')
>>> pixels, aspects = torch.zeros(4, 256, 256, 3, dtype=torch.uint8), torch.ones(4)
>>> Preprocess(224, mean=[0.5] * 3, std=[0.25] * 3)(pixels, aspects, min_area=0.08).shape
torch.Size([4, 3, 224, 224])
"""

import csv
import math
import os
import random
import re
import shutil
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar
from unicodedata import normalize

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

T = TypeVar("T")
Label = int | str  # a grade's number, or one of the names whose order the user gave

QUALITY_CLASSES: list[Label] = ["noisy", "clean"]
BBPS_FOLDERS = {"bbps 2 3": "clean", "bbps 0 1": "noisy", "impacted stool": "noisy"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
FORMATS = ["JPEG", "PNG", "BMP", "TIFF", "WEBP"]
CLUTTER = {"__MACOSX", "@eaDir"}  # and every name that starts with a dot
GRADE_WORDS = "ulcerative colitis|uc|mayo|mes|endoscopic|subscore|score|grade|class|label|kl"
SEVERITIES = "normal|healthy|inactive|remission|doubtful|minimal|mild|moderate|severe"
SPLITS = {
    "train": r"train(ing)?( ?(and )?val(id|idation)?)?",
    "val": r"val(id|idation|idate)?|dev",
    "test": r"test(ing)?",
}
PATIENT = r"(?i)patient[ _-]?(\d+)(?![a-z\d])"
LIMUC = r"UC_patient_\d+_\d+\.\w+$"  # the ends of the paths in the two published sets
HYPERKVASIR = (
    r"(ulcerative-colitis|bbps|impacted-stool|barretts|cecum|dyed|esophagitis|hemorrhoids|ileum"
    r"|polyps|pylorus|retroflex|z-line)[\w-]*[/\\][\da-f-]{36}\.jpg$"
)
MAX_PIXELS = 80_000_000  # an 8K video frame has 33 million


class InputError(ValueError):
    """A mistake in the flags or the data. A command prints it without a traceback."""


class TooFewBits(InputError):
    """A 16-bit image that would be nearly black."""


@dataclass(slots=True)
class Frame:
    path: str  # absolute
    label: Label | None = None
    split: str | None = None
    patient: str | None = None
    quality: float | None = None
    procedure: str | None = None


def examples(items: Iterable[Any], limit: int = 3) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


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
                bar = ("#" * min(20, 20 * done // total)).ljust(20, ".")
                left = max(total - done, 0) / rate
                line = f"{label} [{bar}] {done}/{total}  {rate:.1f}/s  {left:.0f} s left"
                width = shutil.get_terminal_size().columns - 1  # a wrapped line cannot be rewritten
                print(f"\r{line[:width]}\033[K", end="", flush=True)
    finally:
        print("\r\033[K", end="", flush=True)


# Listing


def plain_words(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", normalize("NFC", name).casefold())).strip()


def parse_label(name: str, classes: Sequence[Label] | None = None) -> Label | None:
    """The class that a folder name or a cell states, if it states exactly one."""
    words = plain_words(name)
    if classes and isinstance(classes[0], str):
        aliases = BBPS_FOLDERS if list(classes) == QUALITY_CLASSES else {}
        return {**aliases, **{plain_words(str(label)): label for label in classes}}.get(words)
    # One whole number and no other digit, so that grade-1-2 and 1.5 are never read as 1.
    number = rf"(?:(?:{GRADE_WORDS}) ?)*(\d{{1,3}})(?:[.,]0{{1,2}})?"
    found = re.fullmatch(rf"{number}(?:[ (]*(?:{SEVERITIES})\D*)?", words)
    negative = re.search(r"(^|[\s_])-\d", name)
    return int(found[1]) if found and not negative else None


@cache
def parse_split(name: str) -> str | None:
    words = re.sub(r" ?(sets?|data|images)$", "", plain_words(name)) or name
    return next((split for split, form in SPLITS.items() if re.fullmatch(form, words)), None)


def split_of(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(parse_split, reversed(folders))), None)


def walk(folder: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its file names. Follows symbolic links, except those that form a loop."""
    real = Path(folder).resolve()
    if any(parent.is_relative_to(real) for parent in above):
        return
    entries = [e for e in os.scandir(folder) if e.name[0] != "." and e.name not in CLUTTER]
    folders = {entry.path for entry in entries if os.path.isdir(entry)}
    yield folder, [entry.name for entry in entries if entry.path not in folders]
    for inner in sorted(folders):
        yield from walk(inner, (*above, real))


def list_frames(root: str | Path, classes: Sequence[Label] | None = None) -> list[Frame]:
    """The images in root/CLASS or root/SPLIT/CLASS, sorted by path. Named classes must be given."""
    if not os.path.isdir(root):
        raise InputError(f"{root} is not a folder. Pass a folder of class folders as --data.")
    frames, strays, left_out = [], set(), []
    for folder, names in walk(os.path.abspath(root)):
        parts = Path(folder).relative_to(os.path.abspath(root)).parts
        for path in (os.path.join(folder, n) for n in names if suffix(n) not in (".csv", ".txt")):
            name = class_folder(parts, path)
            if not (parts and is_image(path)):
                left_out.append(path)
            elif (label := parse_label(name, classes)) is not None:
                frames.append(Frame(path, label, split_of(parts), _patient(parts, path)))
            elif not is_spare(name, path):
                strays.add(name or parts[-1])
    if strays or not frames:
        wanted = examples(classes or ["Mayo 0", "Mayo 1 and so on"])
        found = f" Rename or move out {examples(map(repr, sorted(strays)), 30)}." if strays else ""
        raise InputError(f"{root} must hold only folders of images named {wanted}.{found}")
    if left_out:
        listing = f"{len(left_out)} file(s), such as {examples(left_out)}"
        warnings.warn(f"left out {listing}, since only images in class folders are frames")
    return sorted(frames, key=lambda frame: frame.path)


def class_folder(folders: Sequence[str], path: str) -> str:
    """Of the folders on the way to a file, the first that is no split. In HyperKvasir, the last."""
    names = [name for name in folders if not parse_split(name)] or [""]
    return names[-1] if re.search(HYPERKVASIR, path) else names[0]


def is_spare(folder: str, path: str) -> bool:
    """Whether a file in no class is one of HyperKvasir's other findings, or LIMUC's second copy."""
    return folder == "patient_based_classified_images" or bool(re.search(HYPERKVASIR, path))


def _patient(folders: Sequence[str], path: str) -> str | None:
    found = re.search(PATIENT, os.path.basename(path)) or re.search(PATIENT, "/".join(folders))
    return str(int(found[1])) if found else None  # 007 is 7


def read_scores(table: Path, frames: Sequence[Frame]) -> None:
    """Give the frames their scores from a CSV with `path` and `quality`."""
    with open(table, encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            rows = list(csv.DictReader(file, strict=True))
        except csv.Error as error:
            raise InputError(f"{table} cannot be read ({error}). Close every quote.") from error
    cells = {row.get("path") or "": row.get("quality") or "" for row in rows}
    scores = {os.path.realpath(table.parent / path): cell for path, cell in cells.items()}
    for frame in frames:
        with suppress(ValueError):
            frame.quality = float(scores.get(os.path.realpath(frame.path), ""))
        if frame.split == "train" and not (frame.quality is not None and 0 <= frame.quality <= 1):
            raise InputError(f"{table} needs a row with a quality from 0 to 1 for {frame.path}.")


def suffix(name: str | Path) -> str:
    return os.path.splitext(name)[1].lower()


def is_image(name: str) -> bool:
    return suffix(name) in IMAGE_SUFFIXES


# Splitting


def positions(frames: Sequence[Frame], split: str) -> Tensor:
    return torch.tensor([i for i, frame in enumerate(frames) if frame.split == split])


def grades(frames: Sequence[Frame]) -> list[Label]:
    return sorted({frame.label for frame in frames if frame.label is not None})


def class_indices(frames: Sequence[Frame], classes: list[Any]) -> Tensor:
    return torch.tensor([classes.index(frame.label) for frame in frames])


def is_published(path: str) -> bool:
    return re.search(f"{LIMUC}|{HYPERKVASIR}", path) is not None


def lack_patients(frames: Sequence[Frame]) -> list[Frame]:
    """The frames whose unknown patient could be in both training and test, unnoticed.

    HyperKvasir names no patients, so it is split image by image, as in the paper.
    """
    unknown = [frame for frame in frames if not (frame.patient or is_published(frame.path))]
    is_named = any(frame.split == "test" for frame in frames)
    return [] if is_named and not any(frame.patient for frame in frames) else unknown


def draw_splits(
    frames: Sequence[Frame], units: Sequence[str] | None = None, untested: Collection[str] = ()
) -> None:
    """Draw whichever of test (20%) and val (10% of the rest) the data does not name.

    Frames of one unit, by default a patient, stay together. The test takes no unit that is in val,
    or in `untested`.
    """
    units = units or [frame.patient or frame.procedure or frame.path for frame in frames]
    totals = Counter(frame.label for frame in frames)
    loose = [frame.path for frame in frames if not frame.split]
    if loose and any(frame.split == "train" for frame in frames):
        warnings.warn(
            f"{len(loose)} frame(s) are in no named split, so they are used for training: "
            f"{examples(loose)}"
        )
    for frame in frames:
        frame.split = frame.split or "train"
    validated = {unit for frame, unit in zip(frames, units, strict=True) if frame.split == "val"}
    untested = validated.union(untested)
    for split, one_in in (("test", 5), ("val", 10)):
        if any(frame.split == split for frame in frames):
            continue
        pool = [frame for frame in frames if frame.split == "train"]
        have = Counter(frame.label for frame in pool)
        want = {k: max(n // one_in, int(totals[k] >= 3 and n >= 2)) for k, n in have.items()}
        groups = defaultdict(list)
        for frame, unit in zip(frames, units, strict=True):
            if frame.split == "train" and not (split == "test" and unit in untested):
                groups[unit].append(frame)
        for group in _choose_groups(list(groups.values()), have, want):
            for frame in group:
                frame.split = split


def _choose_groups(
    groups: list[list[Frame]], have: dict[Any, int], want: dict[Any, int]
) -> list[list[Frame]]:
    """Choose whole groups, by greedy search, that hold about `want` frames of each grade."""

    def cost(grade: Any, got: int) -> float:
        untrained = got == have[grade]
        unseen = got == 0 and want[grade] > 0
        return (got - want[grade]) ** 2 / max(want[grade], 1) + 1e12 * untrained + 1e6 * unseen

    counts = [Counter(frame.label for frame in group) for group in groups]
    rng = random.Random(0)  # not --seed: runs with different seeds must share one split
    best, lowest = set(), math.inf
    for _ in range(20):
        order = rng.sample(range(len(groups)), len(groups))
        chosen: set[int] = set()
        got = dict.fromkeys(have, 0)
        for i in order * 3:  # move a group in or out whenever that helps
            sign = -1 if i in chosen else 1
            moved = {k: got[k] + sign * n for k, n in counts[i].items()}
            if sum(cost(k, n) - cost(k, got[k]) for k, n in moved.items()) < 0:
                chosen ^= {i}
                got |= moved
        if (total := sum(cost(k, n) for k, n in got.items())) < lowest:
            best, lowest = chosen, total
        if lowest == 0:
            break
    return [groups[i] for i in best]


def copies_of_test(frames: Sequence[Frame], digests: Mapping[str, int]) -> list[Frame]:
    """The frames to leave out, since their pixels have the digest of a test frame's."""
    known = [frame for frame in frames if frame.path in digests]
    tested = {digests[frame.path] for frame in known if frame.split == "test"}
    copies = [frame for frame in known if frame.split != "test" and digests[frame.path] in tested]
    if copies:
        paths = examples(frame.path for frame in copies)
        print(f"{len(copies)} exact copies of test pictures are left out of training: {paths}")
    return copies


def require_splits(frames: Sequence[Frame], remedy: str = "") -> None:
    trained = {frame.label for frame in frames if frame.split == "train"}
    if len(trained) < 2:
        has = f"only one grade ({trained.pop()})" if trained else "no frames"
        raise InputError(f"--data has {has} to train on. Pass data with two grades or more.")
    for split in SPLITS:
        if not any(frame.split == split for frame in frames):
            raise InputError(
                f"--data has too few frames or patients for a {split} split. Give each grade three "
                f"frames or more, or put the frames in train, val and test folders.{remedy}"
            )


# Reading


def open_image(path: str | Path, side: int | None = None) -> Image.Image:
    """Read an image as upright 8-bit RGB. A large JPEG may be reduced, but not below `side`."""
    # Given a path, Pillow 13 maps a TIFF into memory, and scrambles it if it is stored turned.
    with open(path, "rb") as raw, Image.open(raw, formats=FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise InputError(f"{file.width} x {file.height} is over {MAX_PIXELS:,} pixels")
        pages = 1
        with suppress(Exception):  # a TIFF's pointer to a next page may lead nowhere
            pages = getattr(file, "n_frames", 1)
        file.seek(0)
        if pages > 1 and file.format != "MPO":  # MPO: JPEG with a preview
            raise InputError("several pictures in one file are unsupported")
        if side:
            file.draft("RGB", (side, side))  # a JPEG can be decoded at a fraction of its size
        is_deep = ";16" in str(file.tile) and file.format != "BMP"  # a BMP's are per pixel
        image = upright_rgb(file)
    if is_deep and 0 < np.asarray(image).max() <= 16:
        raise TooFewBits("it holds 12 bits or fewer in a 16-bit file. Rescale it to the full range")
    if file.format == "PNG":  # decoding skips the checksums, which show a half-copied file
        with Image.open(path) as again:
            again.verify()
    return image


def upright_rgb(original: Image.Image) -> Image.Image:
    zero_is_white = getattr(original, "tag_v2", {}).get(262) == 0  # in a TIFF
    original.load()  # this alone turns a TIFF upright
    image = original.copy()
    with suppress(Exception):  # metadata that cannot be read
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise InputError("only 8-bit and 16-bit pixels are supported")
        values = 65535 - values if zero_is_white else values
        image = Image.fromarray((values / 257).round().astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")


def stored_side(size: int) -> int:
    return round(size / 0.875)


def squeeze(image: Image.Image, size: int) -> tuple[NDArray[np.uint8], float]:
    """A frame resized to a square (S, S, 3), and its true aspect ratio, which the crops use."""
    side, bilinear = stored_side(size), Image.Resampling.BILINEAR
    # The width comes first. Pillow's own order, and so its rounding, depends on its version.
    square = image.resize((side, image.height), bilinear).resize((side, side), bilinear)
    return np.asarray(square), image.width / image.height


class Store(Protocol):
    """Where the training loop gets its batches."""

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        """The model's input for the frames at these positions. `min_area` asks for random crops."""


class Pixels:
    """Frames in memory, from which batches are cut."""

    def __init__(self, paths: Sequence[str], preprocess: "Preprocess") -> None:
        self.preprocess, size = preprocess, preprocess.size
        side = stored_side(size)
        self.pixels = np.empty((len(paths), side, side, 3), np.uint8)
        self.aspects = torch.empty(len(paths))
        for i, path in enumerate(progress(paths, len(paths), "decoding")):
            try:
                self.pixels[i], self.aspects[i] = squeeze(open_image(path, side), size)
            except Exception as error:  # a damaged file can fail in any way
                raise InputError(f"cannot read {path} ({error}). Replace or remove it.") from error
        self.digests = {path: hash(self.pixels[i].tobytes()) for i, path in enumerate(paths)}

    def inputs(self, indices: Tensor, device: torch.device, min_area: float = 0) -> Tensor:
        pixels = send(torch.from_numpy(self.pixels[indices.numpy()]), device)
        return self.preprocess(pixels, self.aspects[indices], min_area)


# Batches


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. From pinned memory, the host need not wait for the GPU."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def smallest_batch(image_size: int) -> int:
    """Batch norm is unstable on very few values. At 32 px, the last feature map is one pixel."""
    return 8 if image_size <= 32 else 2


def batches(order: Tensor, batch_size: int, least: int = 2) -> list[Tensor]:
    """Cut `order` into batches. A last one of fewer than `least` frames joins the one before."""
    end = len(order) - min(least, batch_size) + 1
    return list(order.tensor_split(list(range(batch_size, end, batch_size))))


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


def augment(images: Tensor) -> Tensor:
    """Add your own augmentation here. It gets training crops (B, 3, H, W), from 0 to 1.

    For example, after `from torchvision.transforms import RandomRotation`:
        return torch.stack([RandomRotation(180)(image) for image in images])
    """
    return images


@dataclass(frozen=True)
class Preprocess:
    """From stored frames to a model's input. `min_area` asks for training crops."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, pixels: Tensor, aspects: Tensor, min_area: float = 0) -> Tensor:
        boxes = random_boxes(aspects, min_area) if min_area else centre_boxes(aspects, self.size)
        mean, std = send(255 * torch.tensor([self.mean, self.std]), pixels.device)[..., None, None]
        images = crop(pixels, boxes, self.size)  # from 0 to 255
        if min_area:
            # Only the change is added, since dividing by 255 and multiplying again would round.
            plain = images.div(255).clamp_(max=1)
            images.add_(augment(plain.clone()) - plain, alpha=255)
        images.sub_(mean).div_(std)
        if images.device.type == "mps":  # its batch norm goes wrong with channels last
            return images.contiguous()
        return images.contiguous(memory_format=torch.channels_last)
