"""The review page, in a real browser."""

import base64
import io
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import SMALL, checkpoint, cli, picture, read_json, rows, screen, unpack
from test_videos import drawn, film

import data
from harness.reading import folders


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    """An offline tab. Afterwards, no script may have failed, and nothing may have been fetched."""
    with browser.new_context(offline=True) as context:
        problems = []
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("request", lambda ask: ask.url.startswith("http") and problems.append(ask.url))
        yield context.new_page()
        assert not problems


def enter(tab, name, folder="runs/review"):
    tab.goto(Path(folder, "review.html").resolve().as_uri())
    if not tab.is_visible("#name"):
        tab.click("#change")
    tab.fill("#name", name)
    press(tab, "Enter")


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def download(tab):
    with tab.expect_download() as event:
        press(tab, "d")
    event.value.save_as(file := Path("Downloads", event.value.suggested_filename))
    return file


def on_page(folder="runs/review"):
    page = Path(folder, "review.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["frames"]


def test_from_videos_to_two_readers_grades_and_back_into_training(tiny, tab, capsys):
    for number in range(8):
        film(f"videos/{number}.mp4", drawn(20, number % 2))
    cli("--stage review --data videos --frames 24")
    assert "patients' images" in capsys.readouterr().out
    paths = [frame["path"] for frame in on_page()]
    assert paths != sorted(paths)
    assert sorted(Path(path).name[0] for path in paths) == sorted("01234567" * 3)

    enter(tab, "A")
    press(tab, "ArrowRight", "n", "ArrowRight", "3", "ArrowLeft", "1")
    tab.reload()
    assert tab.inner_text("#position") == "Frame 4 of 24"
    want = [(paths[1], "", "noisy"), (paths[2], "1", "clean")]
    for position, path in enumerate(paths[3:]):
        press(tab, *["n"] * (position % 2), grade := str(int(Path(path).name[0]) % 2))
        want.append((path, grade, ("clean", "noisy")[position % 2]))
    file = download(tab)
    assert [(row["path"], row["label"], row["view"]) for row in rows(file)] == want
    assert list(rows(file)[0]) == ["path", "label", "view", "patient", "procedure", "rater"]
    assert "videos" not in tab.evaluate("JSON.stringify(localStorage)")

    os.rename(file, file.name)
    quality, mes = (shlex.split(line)[2:] for line in tab.inner_text("#commands").splitlines())
    cli([*quality, *SMALL.split()])
    cli([*mes, *SMALL.split(), "--protocol", "weighted", "--out", "first"])
    assert {row["path"]: row["label"] for row in rows("runs/quality/frames.csv")} == {
        path: view for path, _, view in want
    }
    assert len({(row["procedure"], row["split"]) for row in rows("first/frames.csv")}) == 8

    cli("--stage predict --checkpoint first/model.pt --data videos")
    cli("--stage review --data runs/predict --out again")
    worst = {row["worst_frame"] for row in rows("runs/predict/procedures.csv")}
    assert worst <= {frame["path"] for frame in on_page("again")}
    enter(tab, "B", "again")
    press(tab, *(str(int(Path(frame["path"]).name[0]) % 2) for frame in on_page("again")))
    second = download(tab)
    cli(f"--stage mes --data {file.name} --grades {second} {SMALL} --protocol std-a --out both")
    assert "raters" in read_json("both/metrics.json")["test"]
    assert len(rows("both/frames.csv")) <= 32  # one name for a frame, whichever page showed it


def test_the_page_is_blind_until_asked_and_keeps_readers_and_pages_apart(tiny, tab):
    cli("--stage review --data set.csv --frames 3")
    enter(tab, "A")
    first = on_page()[0]
    press(tab, "r")
    assert "set" not in tab.inner_text("body") and not tab.is_visible("#details")
    tab.click("#grades button >> nth=3")
    press(tab, "ArrowLeft")
    assert not tab.is_visible("#details")
    press(tab, "r", "0", "Backspace", "n")
    shown = tab.inner_text("#details")
    assert first["path"] in shown and f"Earlier label: {first['label']}" in shown
    assert [(row["label"], row["view"]) for row in rows(download(tab))] == [("3", "clean")]

    cli("--stage review --data set.csv --frames 4 --out other")
    for name, folder, graded in (("B", "runs/review", 0), ("A", "other", 0)):
        enter(tab, name, folder)
        assert tab.inner_text("#counts").startswith(f"{graded} graded")
    tab = tab.context.new_page()
    enter(tab, "A")
    assert tab.inner_text("#counts").startswith("1 graded")


def test_text_stays_text_and_a_browser_without_storage_says_so(tab):
    path = picture('frames/<script>é, "a";{{contents}}.png').resolve()
    classes, reader = ["<b>mild</b>", "=SUM(1)"], '=né, "<i>"'
    cli(["--stage", "review", "--data", "frames", "--classes", ",".join(classes)])
    tab.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    enter(tab, reader)
    assert "cannot store" in tab.inner_text("#problem")
    press(tab, "1", "ArrowLeft", "r", "ArrowRight")
    assert not tab.query_selector("b, i")
    assert shlex.split(tab.inner_text("#commands"))[-1] == ",".join(classes)
    file = download(tab)
    assert (rows(file)[0]["label"], rows(file)[0]["rater"]) == ("'=SUM(1)", f"'{reader}")
    (frame,) = folders.find_frames(file, classes)
    assert (frame.path, frame.grades) == (str(path), {reader: "=SUM(1)"})
    assert folders.find_frames(file, data.QUALITY_CLASSES)[0].label == "clean"


def test_pictures_are_trimmed_and_small_and_unreadable_ones_are_named(capsys):
    os.mkdir("frames")
    screen(drawn(1)[0]).save("frames/screen.png")
    noise = np.random.default_rng(0).integers(0, 255, (1080, 1920, 3), np.uint8)
    Image.fromarray(noise).save("frames/noise.bmp")
    Path("frames/bad.png").write_text("no image")
    cli("--stage review --data frames --trim")
    assert "bad.png" in capsys.readouterr().err
    pictures = {Path(frame["path"]).stem: frame["picture"] for frame in on_page()}
    assert pictures.keys() == {"screen", "noise"} and 200 * len(pictures["noise"]) < 39e6
    trimmed = Image.open(io.BytesIO(base64.b64decode(pictures["screen"].partition(",")[2])))
    assert trimmed.size == pytest.approx((820, 680), abs=30)


def test_a_runs_worst_frames_come_first_and_then_its_doubted_labels(tiny):
    unpack(2)
    worst = {row["worst_frame"] for row in rows("cv/procedures.csv")}
    marked = {row["path"] for row in rows("cv/predictions.csv") if row["review"]}
    doubted = [row["path"] for row in rows("cv/suspects.csv") if row["path"] not in worst | marked]
    for want in (worst, worst | marked | set(doubted[:1])):
        cli(f"--stage review --data cv --frames {len(want)} --out page --overwrite")
        assert {frame["path"] for frame in on_page("page")} == want
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data set --out tested")
    cli("--stage review --data tested --frames 5")
    assert len(on_page()) == 5
