"""From a hospital's screens and videos to a grade for each procedure."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    CODECS,
    LAYOUTS,
    SHARED,
    SMALL,
    checkpoint,
    cli,
    drawn,
    film,
    needs_shared,
    read_json,
    refusal,
    rows,
    screen,
)

import demo
import grader
from harness.pages import report
from harness.reading import decoding, trimming, videos


@pytest.fixture(scope="module")
def real():
    paths = sorted((SHARED / "data/hyperkvasir-grade-1").iterdir())
    return [Image.open(path).convert("RGB") for path in paths]


def overlap(a, b):
    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    both = area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
    return both / (area(*a) + area(*b) - both)


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


# Trimming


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
    for image in (flat, *(as_jpeg(screen(flat, layout, still)) for layout in LAYOUTS)):
        assert decoding.decode(image, 32).facts.blank
    assert not decoding.decode(screen(still), 32).facts.blank
    beside = screen(flat)
    beside.paste(still.resize((420, 340)), (0, 380))  # a second picture, on 15% of the screen
    assert decoding.decode(beside, 32).facts.blank
    assert decoding.decode(screen(flat), 32, trim=True).facts.aspect == 1280 / 720  # kept whole


def test_trimming_is_remembered_and_the_same_everywhere(tiny):
    for grade in (0, 3):
        for i, image in enumerate(drawn(10, grade)):
            demo.save(screen(image).reduce(4), Path(f"screens/{grade}/{i}.png"))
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


# Videos


@pytest.mark.parametrize("suffix", [*CODECS, ".MP4"])
def test_frames_are_taken_by_time(suffix):
    path = film(f"a{suffix}", [Image.new("RGB", (32, 32), (8 * i, 0, 0)) for i in range(30)])
    times, pictures = zip(*videos.read_video(path, 2), strict=True)
    assert times == (0, 0.5, 1, 1.5, 2, 2.5)
    assert [p.getpixel((9, 9))[0] for p in pictures] == pytest.approx(range(0, 240, 40), abs=8)
    assert len(list(videos.read_video(path, 100))) == 30
    time, picture = videos.Reader().frame_at(str(path), 2.5)
    assert time == 2.5 and picture.tobytes() == pictures[-1].tobytes()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_rate_a_late_start_and_longer_sound(suffix):
    path = film(f"a{suffix}", drawn(7), times=[3, 3.1, 3.2, 4.3, 4.4, 8, 8.6], sound=11)
    assert [time for time, _ in videos.read_video(path, 2)] == [0, 1.3, 5, 5.6]


def test_rotation_and_the_shape_of_pixels_are_honoured():
    stored = Image.new("RGB", (64, 32))
    stored.paste("white", (48, 0, 64, 32))
    ((_, shown),) = videos.read_video(film("a.mp4", [stored], rotation=90, pixel_shape=2), 2)
    assert shown.size == (32, 128)  # a quarter turn to the left brings the right edge to the top
    assert shown.getpixel((16, 10))[0] > 240 and shown.getpixel((16, 100))[0] < 15


def test_damaged_videos_are_named_and_the_others_scored(tiny, capsys):
    film("clips/whole.mp4", drawn(60))
    for name in ("cut.avi", "cut.mkv", "cut.mov", "cut.mp4"):
        options = {"movflags": "faststart"} if name == "cut.mp4" else {}
        path = Path(film(f"clips/{name}", drawn(60), **options))
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    Path("clips/list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    flags = f"--stage predict --checkpoint {checkpoint('model.pt')} --data clips --out p"
    assert "5 unreadable" in refusal(flags, capsys)
    got = {Path(row["procedure"]).name: row for row in rows("p/procedures.csv")}
    whole = got.pop("whole.mp4")
    assert whole["frames"] == whole["usable"] == "12" and whole["review"] != "damaged"
    assert [row["review"] for row in got.values()] == ["damaged"] * 5
    assert (got["list.mp4"]["frames"], got["list.mp4"]["prediction"]) == ("0", "")
    assert "Unreadable" in report.write_report(Path("p")).read_text(encoding="utf-8")
    cli(f"{flags} --overwrite --skip-unreadable --data clips/cut.mkv")

    Path("t.csv").write_text("path,label,procedure\nclips/whole.mp4,1,A\nclips/cut.mkv,3,A\n")
    cli("--stage eval --checkpoint model.pt --data t.csv --skip-unreadable --out e")
    assert [(row["label"], row["review"]) for row in rows("e/procedures.csv")] == [("3", "damaged")]


def test_grader_takes_a_video_and_a_missing_extra_is_named(tiny, monkeypatch, capsys):
    model = grader.Grader(checkpoint("model.pt"), device="cpu", fps=10)
    got = model(film("set/clip.mp4", drawn(40)))
    want = model(picture for _, picture in videos.read_video("set/clip.mp4", 10))
    assert [row["p_1"] for row in got] == [row["p_1"] for row in want]
    assert (got[39]["seconds"], got[39]["procedure"]) == (3.9, "set/clip.mp4")

    monkeypatch.setitem(sys.modules, "av", None)
    flags = "--stage predict --checkpoint model.pt --out p --data"
    assert "'.[video]'" in refusal(f"{flags} set/clip.mp4", capsys)
    cli(f"{flags} set")
    assert "video extra" in capsys.readouterr().err and len(rows("p/predictions.csv")) == 60


# Procedures


def test_the_procedure_rule_by_hand():
    def procedure(grades, reviews=(), share=0.1):
        frames = [
            {"path": "v.mp4", "procedure": "v", "seconds": i, "label": i % 2, "prediction": grade}
            | {"expected_grade": grade + i / 1000, "review": dict(enumerate(reviews)).get(i, "")}
            for i, grade in enumerate(grades)
        ]
        return grader.procedures(frames, [0, 1, 2, 3], share)[0]

    got = procedure([3] * 11 + [2] * 12 + [0] * 27, ["blank"] * 5 + ["quality"] * 5 + ["uncertain"])
    assert got == {
        **{"procedure": "v", "patient": None, "label": 1, "prediction": 2},
        **{"frames": 50, "usable": 40, "worst_frame": "v.mp4#t=10", "review": "", "reasons": ""},
        **{"share_0": 27 / 40, "share_1": 0, "share_2": 12 / 40, "share_3": 1 / 40},
    }
    for threes, grade, review in (
        (1, 0, ""),
        (2, 0, "borderline"),
        (3, 3, "borderline"),
        (6, 3, ""),
    ):
        got = procedure([3] * threes + [0] * (30 - threes))
        assert (got["prediction"], got["review"]) == (grade, review)
    assert procedure([3] + [0] * 29, share=0)["prediction"] == 3
    got = procedure([2, 2], ["blank", "quality"])
    assert (got["prediction"], got["worst_frame"], got["review"]) == (None, None, "few frames")


def test_a_tables_procedures_are_scored_and_keep_their_patients_apart(tiny):
    lines = [
        f"{row['path']},{row['label']},p{i % 20},{'=baseline' if i < 40 else 'week 8'}"
        for i, row in enumerate(rows("set.csv"))
    ]
    Path("t.csv").write_text("\n".join(["path,label,patient,procedure", *lines]))
    cli(f"--stage mes --data t.csv {SMALL} --protocol std-a --lr 0.03 --out run")
    cli("--stage eval --checkpoint run/model.pt --data t.csv --allow-overlap --out e")
    table, got = rows("e/procedures.csv"), read_json("e/metrics.json")["test"]["procedures"]
    assert {(r["procedure"], r["label"], r["frames"]) for r in table} == {
        ("'=baseline", "1", "2"),
        ("week 8", "2", "1"),
    }
    right = np.mean([row["label"] == row["prediction"] for row in table])
    assert (got["n"], got["ungraded"], got["accuracy"]) == (40, 0, pytest.approx(right))
    assert read_json("run/metrics.json")["test"]["procedures"]["n"] == len(
        rows("run/procedures.csv")
    )
    assert rows("run/predictions.csv")[0].keys() >= {"patient", "procedure", "low", "review"}


@needs_shared
def test_one_command_from_a_folder_of_real_videos_to_procedures(real, tiny):
    """Grade 0 is a real frame, grade 3 the same one dimmed, and noisy frames are soiled."""
    rng = np.random.default_rng(0)
    mild = [image.resize((160, 132)) for image in real[:48]]
    severe = [image.point(lambda value: value * 0.45) for image in mild]

    def soiled(image):
        return Image.blend(demo.soil(image, rng), Image.new("RGB", image.size, "#80a020"), 0.5)

    for i in range(36):
        for folder, image in {"uc/0": mild[i], "uc/3": severe[i]}.items():
            demo.save(image, Path(f"{folder}/{i}.png"))
            demo.save(image, Path(f"views/clean/{folder[-1]}-{i}.png"))
            demo.save(soiled(image), Path(f"views/noisy/{folder[-1]}-{i}.png"))
    learn = f"{SMALL} --epochs 12 --patience 12 --crop-scale 0.7 --optimizer adamw --lr 0.03"
    cli(f"--stage quality --data views {learn} --out quality")
    cli(f"--stage mes --data uc {learn} --protocol std-a --mix none --out mes")

    black = [Image.new("RGB", (9, 9))] * 6
    stretches = {
        "calm.mp4": black + mild[36:] + [soiled(image) for image in severe[36:42]],
        "flare.mkv": mild[36:] + black + severe[42:],
        "nothing.avi": black,
    }
    for name, pictures in stretches.items():
        shown = [screen(picture, "grey", mild[0]).reduce(2) for picture in pictures]
        film(f"videos/{name}", shown, times=[i / 2 for i in range(len(shown))])
    cli("--stage predict --checkpoint mes/model.pt --quality quality/model.pt --data videos --trim")

    table = rows("runs/predict/procedures.csv")
    assert [row["procedure"] for row in table] == [
        os.path.abspath(f"videos/{n}") for n in stretches
    ]
    assert [(row["prediction"], row["frames"], row["usable"]) for row in table] == [
        ("0", "24", "12"),
        ("3", "24", "18"),
        ("", "6", "0"),
    ]
    assert float(table[1]["worst_frame"].partition("#t=")[2]) >= 9
    reviews = [row["review"] for row in rows("runs/predict/predictions.csv")]
    assert (reviews[:6], reviews[18:24]) == (["blank"] * 6, ["quality"] * 6)
    assert set(reviews[6:18]) <= {"", "uncertain"}
    html = report.write_report(Path("runs/predict")).read_text(encoding="utf-8")
    assert (
        html.count('alt="Timeline of') == 3
        and "not been validated" in html
        and "Left out" not in html
    )


def test_the_quick_look_changes_no_blank_verdict():
    rng, quick = np.random.default_rng(0), 0
    for image in drawn(60):
        side, gain = rng.integers(2, 80), 10 ** rng.uniform(-1.5, 0.7)
        values = np.asarray(image.resize((side, side)).resize((160, 120)), float)
        values = gain * (values - values.mean()) + rng.normal(rng.uniform(0, 255), 2, values.shape)
        changed = Image.fromarray(values.clip(0, 255).astype(np.uint8))
        facts = decoding.decode(changed, 32).facts
        assert facts.blank == (facts.dark or trimming.find_picture(changed) is None)
        quick += trimming.fills_frame(changed)
    assert 5 < quick < 55


def test_a_quality_model_of_the_same_size_shares_the_decoded_frames(tiny, monkeypatch):
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    paths = [row["path"] for row in rows("set.csv")]
    alone = [row["quality"] for row in grader.Grader(judge)(paths)]
    calls, real = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: calls.append(1) or real(*args))
    cli(f"--stage mes --data set {SMALL} --protocol std-a --quality {judge} --out run")
    frames = rows("run/frames.csv")
    assert [float(row["quality"]) for row in frames] == alone
    assert len(calls) == 60 + 32  # with the first look at a sample
    calls.clear()
    assert [row["quality"] for row in grader.Grader("run/model.pt", judge)(paths)] == alone
    assert len(calls) == 60
