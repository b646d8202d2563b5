"""From a hospital's screens and videos to a grade for each procedure."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CODECS, SMALL, checkpoint, cli, drawn, film, needs_shared, refusal, rows, screen

import demo
import grader
from harness.pages import report
from harness.reading import decoding, videos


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
    learn += " --split-by image"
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


def test_a_quality_model_of_the_same_size_shares_the_decoded_frames(tiny, monkeypatch):
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    paths = [row["path"] for row in rows("set.csv")]
    alone = [row["quality"] for row in grader.Grader(judge)(paths)]
    calls, real = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: calls.append(1) or real(*args))
    cli(f"--stage mes --data set {SMALL} --protocol std-a --quality {judge} --out run")
    frames = rows("run/frames.csv")
    assert [float(row["quality"]) for row in frames] == alone
    assert len(calls) == 60 + 60  # with the first look at a sample
    calls.clear()
    assert [row["quality"] for row in grader.Grader("run/model.pt", judge)(paths)] == alone
    assert len(calls) == 60
