"""Synthetic endoscopy-like frames and videos, and controlled soiling of any graded dataset.

python demo.py frames OUT      draw frames in which the grade shows as redness and ulcers
python demo.py videos OUT      record videos of such frames, with their grades, for the tutorial
python demo.py soil DATA OUT   copy DATA with some frames soiled and some of their labels moved
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

if TYPE_CHECKING or not __package__:
    from harness import data, files, flags, terminal, train
    from harness.reading import checks, decoding, folders, playback, splits, tables, videos
    from harness.runs import run_tables
    from harness.settings import Settings
else:
    from .harness import data, files, flags, terminal, train
    from .harness.reading import checks, decoding, folders, playback, splits, tables, videos
    from .harness.runs import run_tables
    from .harness.settings import Settings


def smooth_noise(rng: Generator, cells: int, size: tuple[int, int]) -> Any:
    """A random field (H, W) from about 0 to 1, with `cells` bumps along a side."""
    coarse = Image.fromarray(rng.random((cells, cells), dtype=np.float32))
    return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))


def blend(pixels: Any, colour: Any, opacity: Any) -> Any:
    return pixels + np.clip(opacity, 0, 1)[..., None] * (np.asarray(colour) - pixels)


def draw_frame(rng: Generator, grade: int, side: int = 96) -> Image.Image:
    """Mucosa around a dark lumen. With the grade, it reddens, loses its vessels and ulcerates."""
    size = (side, side)
    y, x = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
    severity = np.clip((grade + rng.normal(0, 0.15)) / 3, 0, 1)
    pixels = blend(np.array([235.0, 175, 150]), [175, 35, 45], np.full(size, severity))
    vessels = np.exp(-(((smooth_noise(rng, 7, size) - 0.5) / 0.025) ** 2))
    pixels = blend(pixels, [170, 60, 70], 0.5 * (1 - severity) * vessels)
    for _ in range((0, 0, 3, 7)[grade]):
        distance = np.hypot(x - rng.uniform(0.15, 0.85), y - rng.uniform(0.15, 0.85))
        pixels = blend(pixels, [245, 235, 215], 3 - 3 * distance / rng.uniform(0.04, 0.08))
    lumen = np.hypot(x - rng.uniform(0.3, 0.7), y - rng.uniform(0.3, 0.7))
    light = (1 - 0.8 * np.exp(-((lumen / 0.14) ** 2))) * (0.9 + 0.1 * smooth_noise(rng, 5, size))
    pixels = pixels * light[..., None] + rng.normal(0, 3, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def soil(image: Image.Image, rng: Generator) -> Image.Image:
    """Blur a frame, and hide 25% to 50% of it under brown blotches."""
    blurred = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.01, 0.025) * min(image.size)))
    field = smooth_noise(rng, 6, image.size)
    opacity = 0.5 + 12 * (field - np.quantile(field, 1 - rng.uniform(0.25, 0.5)))
    colour = np.array([140, 115, 40]) * (0.7 + 0.5 * smooth_noise(rng, 12, image.size))[..., None]
    return Image.fromarray(blend(np.asarray(blurred), colour, opacity).astype(np.uint8))


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A scratch folder that becomes `out` once it is whole."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} already exists. Remove it, or choose another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        yield Path(scratch, "whole")
        Path(scratch, "whole").replace(out)


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, compress_level=1)


def write_frames(out: Path, seed: int = 0, soiled: float = 0.35) -> None:
    """out/mes has four grades, a share of them soiled. out/quality has clean and noisy."""
    rng = np.random.default_rng(seed)
    with new_folder(out) as folder:
        for i in range(420):
            frame = draw_frame(rng, i % 4)
            frame = soil(frame, rng) if rng.random() < soiled else frame
            save(frame, folder / "mes" / f"Mayo {i % 4}" / f"patient_{i // 3}_{i}.png")
        for i in range(480):
            frame, noisy = draw_frame(rng, i % 4), i >= 240
            name = f"quality/{'noisy' if noisy else 'clean'}/{i}.png"
            save(soil(frame, rng) if noisy else frame, folder / name)


def _record(path: Path, scenes: list[Image.Image]) -> None:
    """Pan over each scene for a second, on a screen that has a panel beside the picture."""
    av = playback.library()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", 4, {"g": "8", "crf": "18"}, width=208, height=144)
        for scene, step in itertools.product(scenes, range(4)):
            screen = Image.new("RGB", (208, 144))
            screen.paste(scene.crop((5 * step, 8, 5 * step + 144, 152)), (64, 0))
            ImageDraw.Draw(screen).text((6, 8), "SYNTHETIC", "white")
            video.mux(stream.encode(av.VideoFrame.from_image(screen)))
        video.mux(stream.encode())


def _procedure(rng: Generator, grade: int, seconds: int = 10) -> list[tuple[int, bool]]:
    """Each second's grade, and whether it is soiled. Three in a row have the procedure's grade."""
    grades = rng.integers(max(grade, 1), size=seconds).tolist()
    start = rng.integers(seconds - 2)
    grades[start : start + 3] = [grade] * 3
    return [(own, rng.random() < 0.2) for own in grades]


def _scenes(rng: Generator, truth: list[tuple[int, bool]]) -> list[Image.Image]:
    frames = [(draw_frame(rng, grade, side=160), soiled) for grade, soiled in truth]
    return [soil(frame, rng) if soiled else frame for frame, soiled in frames]


def _reading(rng: Generator, grade: int, soiled: bool) -> dict[str, Any]:
    """A simulated reader is sometimes one grade off, and more often on a soiled frame."""
    slip = rng.choice([-1, 1]) * (rng.random() < (0.4 if soiled else 0.1))
    return {"label": int(np.clip(grade + slip, 0, 3)), "view": "noisy" if soiled else "clean"}


def _write_videos(out: Path, seed: int) -> None:
    """out/videos has the recordings of reports.csv, and out/new has six with no report."""
    rng = np.random.default_rng(seed)
    reports, readers = [], dict[str, list[Any]](A=[], B=[])
    with new_folder(out) as folder:
        for i, split in enumerate(["train"] * 36 + ["val"] * 12 + ["test"] * 12):
            path, truth = f"videos/visit_{i + 1:02}.mp4", _procedure(rng, i % 4)
            _record(folder / path, _scenes(rng, truth))
            patient = f"P{i + 1:02}"
            reports.append({"path": path, "mayo": i % 4, "patient": patient, "split": split})
            # The readers never see the test videos, so those can judge every model.
            for name, second in itertools.product(readers, range(0, 10, 2) if i < 48 else ()):
                row = {"path": f"{path}#t={second}", **_reading(rng, *truth[second])}
                readers[name].append(row | {"patient": patient, "rater": name})
        tables = {"reports": reports} | {f"grades-{name}": rows for name, rows in readers.items()}
        for name, rows in tables.items():
            files.write_text(folder / f"{name}.csv", run_tables.format_table(rows))

        new = [_scenes(rng, _procedure(rng, grade)) for grade in (0, 2, 3)]
        lesion = _scenes(rng, [(3 * (30 <= s < 32), False) for s in range(50)])
        new.append(lesion + lesion[:30])  # so the lesion is well under 5%, and not `borderline`
        new.append(_scenes(rng, _procedure(rng, 1, seconds=3)))  # cut short
        blotches = rng.integers(256, size=(10, 12, 12, 3), dtype=np.uint8)  # no colon at all
        new.append([Image.fromarray(one).resize((160, 160)) for one in blotches])
        for i, scenes in enumerate(new, 61):
            _record(folder / f"new/visit_{i}.mp4", scenes)


DATA_FLAGS = (  # the fields of Settings that a refusal of the data may advise
    *("classes", "columns", "recode", "combine", "encoding", "images", "key"),
    *("patient_pattern", "split_by", "skip_unreadable"),
)


def write_soiled(args: argparse.Namespace) -> None:
    """OUT/mes is the soiled copy, listed in OUT/frames.csv. OUT/quality has other frames."""
    rng = np.random.default_rng(args.seed)
    given = {k: v for k, v in vars(args).items() if k in ("data", "earlier_columns", *DATA_FLAGS)}
    settings = Settings(**given, given=tuple(given))
    frames = folders.find_frames(reading := tables.Reading(settings))
    missing = videos.missing(frame.path for frame in frames)
    frames = checks.drop_unreadable(frames, missing, settings.skip_unreadable)
    grades: list[Any] = settings.classes or data.grades(frames)
    checks.require_patients(frames, reading)
    data.draw_splits(frames, splits.units(frames, settings.split_by))
    checks.check_splits(frames, grades)

    def pick(pool: list[int], count: float) -> list[int]:
        return sorted(rng.permutation(pool)[: round(count)].tolist())

    pools = {name: [i for i, f in enumerate(frames) if f.split == name] for name in data.SPLITS}
    if args.quality_frames > len(pools["train"]) / 2:
        raise data.InputError(
            f"--quality-frames may take half of the {len(pools['train'])} training frames. Pass "
            f"--quality-frames {len(pools['train']) // 2} or fewer."
        )
    spare = pick(pools["train"], args.quality_frames or len(pools["train"]) / 5)
    rest = sorted(set(pools["train"]) - set(spare))
    pools["train"] = pick(rest, args.train_frames or len(rest))
    soiled = {i for pool in pools.values() for i in pick(pool, args.soiled * len(pool))}
    candidates = [i for i in pools["train"] if i in soiled]
    moved = set(pick(candidates, args.moved * len(candidates)))
    soiled |= set(pick(spare, len(spare) / 2))

    def copy(i: int, folder: Path) -> Path:
        try:
            image = decoding.read_image(frames[i].path)
        except (OSError, ValueError) as error:
            raise data.InputError(f"{frames[i].path}: {error}. Replace or remove it.") from error
        path = folder / f"{Path(frames[i].path).stem}-{i}.png"
        save(soil(image, rng) if i in soiled else image, path)
        return path

    with new_folder(args.out) as folder:
        rows = []
        kept = [i for pool in pools.values() for i in pool]
        for i in data.progress(kept, len(kept), "copying"):
            frame, at = frames[i], grades.index(frames[i].label)
            if i in moved:
                at = rng.choice([to for to in (at - 1, at + 1) if 0 <= to < len(grades)])
            path = copy(i, folder / "mes" / str(frame.split) / str(grades[at]))
            row = {"path": path.relative_to(folder).as_posix(), "label": grades[at]}
            truth = {"soiled": int(i in soiled), "original": frame.label}
            rows.append({**row, "split": frame.split, "patient": frame.patient, **truth})
        for i in spare:
            copy(i, folder / "quality" / ("noisy" if i in soiled else "clean"))
        files.write_text(folder / "frames.csv", run_tables.format_table(rows))
    print(
        f"Wrote {args.out}: {len(rows)} frames, {len(soiled & set(kept))} of them soiled, "
        f"{len(moved)} training labels moved, and {len(spare)} other frames in quality/."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    frames, soiling = commands.add_parser("frames"), commands.add_parser("soil")
    soiling.add_argument("data", type=Path, help="a graded folder or table")
    for command in (frames, soiling, commands.add_parser("videos")):
        command.add_argument("out", type=Path, help="a new folder")
        command.add_argument("--seed", type=int, default=0)
    frames.add_argument("--soiled", type=float, default=0.35, help="share to soil (default: 0.35)")
    add = soiling.add_argument
    add("--soiled", type=float, default=0.4, help="share of each split to soil (default: 0.4)")
    add("--moved", type=float, default=0.4, help="share of soiled training labels to move (0.4)")
    add("--train-frames", type=int, default=0, help="training frames to keep (default: all)")
    add("--quality-frames", type=int, default=0, help="training frames for quality/ (a fifth)")
    for entry in fields(Settings):
        if entry.name in DATA_FLAGS:
            train.add_flag(soiling, entry)
    args = flags.parse_words(parser, sys.argv[1:])
    with terminal.plain_errors(), terminal.noted_warnings([]):
        if not all(0 <= getattr(args, share, 0) <= 1 for share in ("soiled", "moved")):
            raise data.InputError("--soiled and --moved are shares: pass numbers from 0 to 1")
        if args.command == "frames":
            write_frames(args.out, args.seed, args.soiled)
            print(f"Wrote synthetic frames to {args.out / 'mes'} and {args.out / 'quality'}")
        elif args.command == "videos":
            _write_videos(args.out, args.seed)
            print(f"Wrote 66 synthetic videos, reports.csv and two readers' tables to {args.out}")
        elif min(args.train_frames, args.quality_frames) < 0:
            raise data.InputError("--train-frames and --quality-frames are counts: pass 1 or more")
        else:
            write_soiled(args)


if __name__ == "__main__":
    main()
