"""Screens, blank frames and --trim."""

import io
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import (
    LAYOUTS,
    SMALL,
    TINY,
    assert_refused,
    checkpoint,
    cli,
    drawn,
    film,
    needs_shared,
    rows,
    screen,
)

import demo
import grader
from grader import Grader
from harness.reading import decoding, trimming


@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("panel, glare", [("black", True), (None, True), ("white", False)])
def test_trimming_keeps_glare_but_no_white_panel(panel, glare, turn):
    shown = Image.new("RGB", (640, 360), panel or "black")
    left = 240 if panel else 0
    shown.paste(demo.draw_frame(np.random.default_rng(0), 1).resize((640 - left, 360)), (left, 0))
    pixels, inside = np.array(shown), np.zeros((360, 640), np.uint8)
    y, x = np.mgrid[:360, :640]
    pixels[glare & (((x - 640) / 170) ** 2 + ((y - 180) / 200) ** 2 < 1)] = 255
    inside[:, left:] = 1
    got, want = (Image.fromarray(np.rot90(array, turn)) for array in (pixels, inside))
    assert trimming.find_picture(got) == pytest.approx(want.getbbox(), abs=8)


def overlap(a, b):
    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    both = area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
    return both / (area(*a) + area(*b) - both)


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


@needs_shared
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_picture_is_found_on_a_screen(real, layout):
    boxes = [trimming.find_picture(as_jpeg(screen(image, layout))) for image in real[::3]]
    assert np.mean([overlap(box, LAYOUTS[layout][1]) >= 0.85 for box in boxes]) >= 0.95


@needs_shared
def test_bare_frames_keep_their_area(real):
    assert min(overlap(trimming.find_picture(image), (0, 0, *image.size)) for image in real) >= 0.9


@pytest.mark.parametrize("colour", ["black", "white", "#802020"])
def test_a_flat_picture_is_blank_whatever_the_panel_shows(colour):
    flat, (still,) = Image.new("RGB", (99, 99), colour), drawn(1)
    for image in (flat, screen(flat, "right"), screen(flat, "left")):
        assert decoding.decode(as_jpeg(image), 32).facts.blank
    assert not decoding.decode(screen(still), 32).facts.blank
    beside = screen(flat)
    beside.paste(still.resize((420, 340)), (0, 380))  # a second picture, on 15% of the screen
    for image in (beside, *(as_jpeg(screen(flat, layout, still)) for layout in LAYOUTS)):
        assert decoding.decode(image, 32, trim=True).facts.blank
    assert decoding.decode(screen(flat), 32, trim=True).facts.aspect == 1280 / 720  # kept whole


@pytest.mark.parametrize("colour", ["black", "white"])
def test_a_large_second_picture_is_not_graded_in_the_place_of_a_blank_one(colour):
    def shown(main):
        whole = Image.new("RGB", (640, 360))
        whole.paste(main.resize((340, 340)), (290, 10))
        whole.paste(drawn(1, 3)[0].resize((240, 240)), (10, 100))
        return whole

    pictures = drawn(8)
    pictures[3:5] = [Image.new("RGB", (8, 8), colour)] * 2
    moved = Image.new("RGB", (640, 360))  # the only picture, where the second one was
    moved.paste(pictures[0].resize((240, 240)), (10, 100))
    alone = shown(pictures[0])
    alone.paste("black", (0, 0, 280, 360))
    film("videos/a.mp4", [pictures[0].resize((640, 360)), *map(shown, pictures[1:])], range(8))
    film("videos/b.mp4", [alone] * 4 + [moved] * 4, range(8))
    checkpoint("model.pt")
    cli("--stage predict --checkpoint model.pt --data videos --trim --fps 1 --out p")
    blank = [row["review"] == "blank" for row in rows("p/predictions.csv")]
    assert blank == [second in (3, 4) for second in range(16)]


def test_trimming_is_remembered_and_the_same_everywhere(tiny):
    for grade in (0, 3):
        for i, image in enumerate(drawn(10, grade)):
            demo.save(screen(image).reduce(4), Path(f"screens/{grade}/patient_{grade}{i}.png"))
    flags = f"--stage mes --data screens {SMALL} --protocol std-a --epochs 1"
    for out, more in (
        ("whole", "--no-trim"),
        ("cut", "--trim"),
        ("tuned", "--checkpoint cut/model.pt"),
    ):
        cli(
            f"{flags} --out {out} {more}".replace(
                "--weights none", "" if "pt" in more else "--weights none"
            )
        )
        assert torch.load(f"{out}/model.pt")["trim"] == (out != "whole")

    # Training read its frames from the cache, and these digests are of the pixels that it saw.
    seen = set(torch.cat(list(torch.load("cut/model.pt")["seen"].values())).tolist())
    path = next(row["path"] for row in rows("cut/frames.csv") if row["split"] == "train")
    assert next(grader.Grader("cut/model.pt", device="cpu").stream(path))["facts"].digest in seen

    cli(f"--stage predict --checkpoint whole/model.pt --data {path} --trim --out asked")
    picture = Image.open(path).crop(trimming.find_picture(Image.open(path)))
    want = grader.Grader("whole/model.pt", device="cpu")(picture)["p_0"]
    assert float(rows("asked/predictions.csv")[0]["p_0"]) == pytest.approx(want, abs=1e-5)


def test_the_quick_look_changes_no_blank_verdict():
    rng, quick = np.random.default_rng(0), 0
    for image in drawn(60):
        side, gain = rng.integers(2, 80), 10 ** rng.uniform(-1.5, 0.7)
        values = np.asarray(image.resize((side, side)).resize((160, 120)), float)
        values = gain * (values - values.mean()) + rng.normal(rng.uniform(0, 255), 2, values.shape)
        changed = Image.fromarray(values.clip(0, 255).astype(np.uint8))
        facts = decoding.decode(changed, 32).facts
        assert facts.blank == (facts.dark or trimming.is_blank(changed))
        quick += trimming.fills_frame(changed)
    assert 5 < quick < 55


@pytest.mark.parametrize("framed, refused", [(2, False), (3, True)])
def test_screens_are_refused_above_a_tenth_of_the_frames(framed, refused):
    facts = [decoding.Facts(dead=0.5 * (i < framed)) for i in range(20)]
    with pytest.raises(ValueError, match="--no-trim") if refused else nullcontext():
        decoding.refuse_screens(["a"] * 20, facts)


def test_a_recorders_screen_is_never_used_whole_unasked(case, capsys):
    case("screens")
    model = checkpoint("model.pt")
    assert_refused(
        f"--stage predict --checkpoint {model} --data videos", capsys, "--trim", "--no-trim"
    )
    with pytest.raises(ValueError, match="trim=True or trim=False"):
        Grader(model)("s0.png")
    cli(f"{TINY} --data t.csv --no-trim --out whole")
    cli("--stage predict --checkpoint whole/model.pt --data videos")
    assert Grader("whole/model.pt")("s0.png") == Grader("whole/model.pt", trim=False)("s0.png")
    cli(f"{TINY} --data t.csv --trim --out cut")
    assert_refused("--stage export --checkpoint cut/model.pt", capsys, "--no-trim")


def captioned(picture, colour, box, ink="black"):
    whole = picture.resize((640, 480))
    whole.paste(colour, box)
    text = "SMITH John DOB 01.02.1961 ID 1234567" if box[2] == 640 else "SMITH\nJohn\n1961"
    ImageDraw.Draw(whole).text((box[0] + 6, box[1] + 5), text, ink, font_size=18)
    return as_jpeg(whole).convert("RGB")


def test_a_strip_with_text_is_cut_off_and_a_white_panel_is_never_the_picture():
    (lit,) = drawn(1)
    footer = captioned(lit, "#808080", (0, 450, 640, 480), "yellow")
    assert trimming.without_captions(footer, (0, 0, 640, 480)) == pytest.approx(
        (0, 0, 640, 450), abs=2
    )
    assert trimming.without_captions(lit, (0, 0, *lit.size)) == (0, 0, *lit.size)
    scan = Image.fromarray(np.random.default_rng(0).integers(26, 36, (71, 71), np.uint8))
    scan.paste(255, (25, 25, 45, 45))  # a sharp lesion in dark tissue is no text
    assert trimming.without_captions(scan.convert("RGB"), (0, 0, 71, 71)) == (0, 0, 71, 71)
    ulcers = Image.new("RGB", (144, 144), (160, 30, 40))
    for x in range(10, 130, 25):
        ImageDraw.Draw(ulcers).ellipse((x, 20, x + 12, 32), "ivory")
    assert trimming.without_captions(ulcers, (0, 0, 144, 144)) == (0, 0, 144, 144)
    for seed in range(4):
        dark = Image.fromarray(np.random.default_rng(seed).integers(0, 12, (48, 64, 3), np.uint8))
        assert trimming.find_picture(captioned(dark, "white", (0, 0, 180, 480))) is None
