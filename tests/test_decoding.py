"""Awkward images: an ordinary one reads as a clean one, and the others are named."""

import itertools
import os
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    TINY,
    assert_refused,
    checkpoint,
    cli,
    drawn,
    find_frames,
    graded,
    picture,
    read_json,
    rows,
)

import data
from grader import Grader
from harness.pages import report
from harness.reading import cache, decoding

RED = (200, 40, 40)


@pytest.mark.parametrize(
    "name, mode, colour, expected",
    [
        *((name, "RGB", RED, RED) for name in ("a.JPG", "a.jpeg", "a.Bmp", "a.TIFF", "a.webp")),
        ("grey.png", "L", 90, (90, 90, 90)),
        ("grey-alpha.png", "LA", (90, 255), (90, 90, 90)),
        ("palette.png", "P", RED, RED),
        ("alpha.png", "RGBA", (*RED, 255), RED),
        ("cmyk.jpg", "CMYK", (55, 215, 215, 0), RED),
        ("16.png", "I;16", 257 * 90, (90, 90, 90)),
        ("16.tif", "I;16", 257 * 90, (90, 90, 90)),
        ("16-big-endian.tif", "I;16B", 257 * 90, (90, 90, 90)),
    ],
)
def test_every_kind_of_image_gives_its_colour(name, mode, colour, expected):
    Image.new(mode, (60, 30), colour).save(name)
    (frame,) = find_frames(".", labelled=False)
    pixels, facts = decoding.decode(frame.path, 32)
    assert pixels.shape == (37, 37, 3) and facts.aspect == 2
    assert abs(pixels.astype(int) - expected).max() <= 4  # JPEG and WebP are lossy


def test_a_16_bit_tiff_in_which_zero_is_white():
    Image.new("I;16", (9, 9), 257 * 90).save("a.tif", tiffinfo={262: 0})
    assert np.unique(decoding.decode("a.tif", 32)[0]).tolist() == [255 - 90]


@pytest.mark.filterwarnings("ignore")
def test_a_tiff_whose_next_page_is_nowhere():
    Image.new("RGB", (9, 9), RED).save("a.tif")
    raw = bytearray(Path("a.tif").read_bytes())
    struct.pack_into("<I", raw, 10 + 12 * raw[8], 10**6)
    Path("a.tif").write_bytes(raw)
    assert (decoding.decode("a.tif", 32)[0] == RED).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied(suffix):
    upright = Image.linear_gradient("L").resize((40, 80)).convert("RGB")
    upright.save("upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(f"turned.{suffix}", exif=exif)
    (got, facts), (want, _) = (
        decoding.decode(f"turned.{suffix}", 32),
        decoding.decode("upright.png", 32),
    )
    assert facts.aspect == 0.5 and abs(got.astype(int) - want).max() <= 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = picture("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    Path("huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    assert "over 80,000,000 pixels" in cache.Images(["huge.png"], 32).unreadable["huge.png"]


def test_all_unreadable_files_are_listed_in_one_go():
    for name in ("cut.png", "cut.jpg", "cut.bmp", "cut.webp", "cut.tif"):
        Path(name).write_bytes(picture(name).read_bytes()[:-100])
    Path("zeros.png").write_bytes(picture("zeros.png").read_bytes()[:-100] + bytes(100))
    Path("empty.png").touch()
    Path("text.jpg").write_text("not a picture")
    Path("dangling.png").symlink_to("nowhere.png")
    Image.new("F", (9, 9)).save("float.tif")
    Image.new("L", (9, 9)).save("pages.tif", save_all=True, append_images=[Image.new("L", (9, 9))])
    bad = sorted(os.listdir())
    store = cache.Images([*bad, str(picture("good.png"))], 32)
    assert list(store.unreadable) == bad and store.aspects.nonzero()[0].tolist() == [len(bad)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_never_costs_a_picture(suffix):
    rng, exif = random.Random(0), Image.Exif()
    exif.update({274: 6, 282: 72.0, 271: "maker", 296: 2})
    for _ in range(100):
        damaged = bytearray(exif.tobytes())
        for _ in range(3):
            damaged[rng.randrange(6, len(damaged))] = rng.randrange(14)
        Image.new("RGB", (16, 8), RED).save(f"a.{suffix}", exif=bytes(damaged))
        assert abs(decoding.decode(f"a.{suffix}", 32)[0].astype(int) - RED).max() <= 4


def test_a_large_colour_profile_costs_no_png():
    image = Image.open(picture("a.png"))
    image.save("b.png", icc_profile=bytes(3_000_000))
    assert decoding.read_image("b.png").tobytes() == image.tobytes()


def test_a_dark_bmp_with_16_bits_for_each_pixel_is_read():
    pixels = struct.pack("<H", 1 << 10) * 16  # five bits for each colour, and a red of 1
    header = struct.pack("<IiiHHIIiiII", 40, 4, 4, 1, 16, 0, len(pixels), 0, 0, 0, 0)
    Path("a.bmp").write_bytes(b"BM" + struct.pack("<III", 86, 0, 54) + header + pixels)
    assert data.open_image("a.bmp").getpixel((0, 0)) == (8, 0, 0)


def test_large_pictures_are_reduced_as_they_arrive(tiny, monkeypatch):
    events, real = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: events.append(-1) or real(*args))
    large = drawn(1)[0].resize((3840, 2160))
    Grader(checkpoint("model.pt"))(events.append(1) or large for _ in range(6))
    assert max(itertools.accumulate(events)) == 2


def test_twelve_bits_are_refused_and_a_blank_frame_gets_no_grade(case, capsys):
    case("twelve_bits")
    for stage in ("eval", "predict"):
        assert_refused(
            f"--stage {stage} --checkpoint {checkpoint('m.pt')} --data d", capsys, "12 b"
        )
    graded("set")
    Image.new("RGB", (16, 12)).save("set/0/patient_000.png")
    cli("--stage eval --checkpoint m.pt --data set --out e")
    blank, test = rows("e/predictions.csv")[0], read_json("e/metrics.json")["test"]
    assert (blank["prediction"], blank["p_0"], blank["review"]) == ("", "", "blank")
    assert (test["n"], test["ungraded"]) == (59, 1)
    cli(f"{TINY} --data set --split-by image --folds 2 --out cv")
    assert (
        len(rows("cv/suspects.csv")) == 59 and Grader("cv")("set/0/patient_000.png")["low"] is None
    )
    page = report.write_report(Path("cv")).read_text(encoding="utf-8")
    assert "Of 60 test frames, 59 were graded" in page
