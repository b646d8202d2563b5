"""The review page, in a real browser."""

import base64
import hashlib
import importlib
import io
import json
import os
import re
import shlex
import shutil
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import (
    SMALL,
    TINY,
    assert_refused,
    checkpoint,
    cli,
    drawn,
    film,
    find_frames,
    graded,
    picture,
    read_json,
    refusal,
    rows,
    screen,
    unpack,
)

import data
from harness.runs import run_tables


def enter(tab, name, folder="runs/review"):
    tab.goto(Path(folder, "review.html").resolve().as_uri())
    if not tab.is_visible("#name"):
        tab.click("#change")
    tab.fill("#name", name)
    press(tab, "Enter", "Shift")  # and a second passes


def press(tab, *keys):
    """At a reader's pace: the page's clock moves on by a second before each key."""
    for key in keys:
        tab.evaluate("window.waited = (window.waited ?? 0) + 1000")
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
        film(f"videos/{number}.mp4", drawn(20 + 20 * number, number % 2)[-20:])
    cli("--stage review --no-hide-names --data videos --frames 24")
    said = capsys.readouterr().out
    assert "patients' images" in said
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

    os.rename(file, "GRADES.csv")
    quality, mes = (shlex.split(line)[2:] for line in said.splitlines() if "python" in line)
    cli([*quality, *SMALL.split(), "--split-by", "procedure"])
    weighted = "--protocol weighted --quality runs/quality/model.pt"  # named, as it is near chance
    cli([*mes, *f"{SMALL} {weighted} --split-by procedure --out first".split()])
    assert {row["path"]: row["label"] for row in rows("runs/quality/frames.csv")} == {
        path: view for path, _, view in want
    }
    assert len({(row["procedure"], row["split"]) for row in rows("first/frames.csv")}) == 8

    cli("--stage predict --checkpoint first/model.pt --data videos")
    cli("--stage review --no-hide-names --data runs/predict --out again")
    worst = {row["worst_frame"] for row in rows("runs/predict/procedures.csv")}
    assert worst <= {frame["path"] for frame in on_page("again")}
    enter(tab, "B", "again")
    press(tab, *(str(int(Path(frame["path"]).name[0]) % 2) for frame in on_page("again")))
    second = download(tab)
    cli(f"{TINY} --data GRADES.csv --grades {second} --split-by procedure --out both")
    assert "raters" in read_json("both/metrics.json")["test"]
    assert len(rows("both/frames.csv")) <= 32  # one name for a frame, whichever page showed it


def test_the_page_is_blind_until_asked_and_keeps_readers_and_pages_apart(tiny, tab):
    cli("--stage review --no-hide-names --data set.csv --frames 3")
    enter(tab, "A")
    first = on_page()[0]
    press(tab, "r")
    assert "set" not in tab.inner_text("body") and not tab.is_visible("#details")
    tab.click("#grades button >> nth=3")
    press(tab, "ArrowLeft")
    assert not tab.is_visible("#details")
    press(tab, "r", "y", "0", "Backspace", "n")
    shown = tab.inner_text("#details")
    assert first["path"] in shown and f"Earlier label: {first['label']}" in shown
    assert [(row["label"], row["view"]) for row in rows(download(tab))] == [("3", "clean")]

    cli("--stage review --no-hide-names --data set.csv --frames 4 --out other")
    for name, folder, count in (("B", "runs/review", 0), ("A", "other", 0)):
        enter(tab, name, folder)
        assert tab.inner_text("#counts").startswith(f"{count} graded")
    tab = tab.context.new_page()
    enter(tab, "A")
    assert tab.inner_text("#counts").startswith("1 graded")


def test_text_stays_text_and_a_browser_without_storage_says_so(tab, capsys):
    path = picture('frames/<script>é, "a";{{contents}}.png').resolve()
    classes, reader = ["<b>mild</b>", "=SUM(1)"], '=né, "<i>"'
    cli(
        ["--stage", "review", "--no-hide-names", "--data", "frames", "--classes", ",".join(classes)]
    )
    tab.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    enter(tab, reader)
    assert "cannot store" in tab.inner_text("#problem")
    press(tab, "1", "ArrowLeft", "r", "y", "ArrowRight")
    assert not tab.query_selector("b, i")
    command = next(line for line in capsys.readouterr().out.splitlines() if "--classes" in line)
    assert shlex.split(command)[-1] == ",".join(classes) and not tab.is_visible("#mayo")
    tab.click("#change")
    assert "has not downloaded" in tab.inner_text("#greeting")
    for name, count in (("other", 0), (reader, 1)):  # the page itself still holds their grades
        tab.fill("#name", name)
        press(tab, "Enter")
        assert tab.inner_text("#counts").startswith(f"{count} graded")
        if not count:
            tab.click("#change")
    file = download(tab)
    assert (rows(file)[0]["label"], rows(file)[0]["rater"]) == ("'=SUM(1)", f"'{reader}")
    (frame,) = find_frames(file, classes)
    assert (frame.path, frame.grades) == (str(path), {reader: "=SUM(1)"})
    assert find_frames(file, data.QUALITY_CLASSES)[0].label == "clean"


def test_pictures_are_trimmed_and_small_and_unreadable_ones_are_named(capsys):
    os.mkdir("frames")
    screen(drawn(1)[0]).save("frames/screen.png")
    noise = np.random.default_rng(0).integers(0, 255, (1080, 1920, 3), np.uint8)
    Image.fromarray(noise).save("frames/noise.bmp")
    Path("frames/bad.png").write_text("no image")
    cli("--stage review --no-hide-names --data frames --trim")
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
        cli(f"--stage review --no-hide-names --data cv --frames {len(want)} --out page --overwrite")
        assert {frame["path"] for frame in on_page("page")} == want
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data set --out tested")
    cli("--stage review --data tested --frames 5")
    assert len(on_page()) == 5


def recorded(tab):
    return [(row["label"], row["view"]) for row in rows(download(tab))]


def test_a_slip_records_no_grade(tiny, tab):
    cli("--stage review --no-hide-names --data set.csv --frames 9")
    enter(tab, "A")
    assert "erosions" in tab.inner_text("#guide") and "Mayo" in tab.inner_text("#guide")
    tab.dblclick("#grades button >> nth=2")
    assert tab.inner_text("#message") == "Frame 1: grade 2, clean"
    tab.keyboard.press("3")
    assert "too quickly" in tab.inner_text("#message")
    tab.focus("#grades button >> nth=1")
    for _ in range(6):  # Enter is held down
        tab.evaluate("window.waited += 1000")
        tab.keyboard.down("Enter")
    tab.keyboard.up("Enter")
    assert recorded(tab) == [("2", "clean"), ("1", "clean")]

    press(tab, "0", "Backspace")
    assert (tab.inner_text("#position"), tab.inner_text("#message")) == (
        "Frame 3 of 9",
        "Frame 3: cleared",
    )
    press(tab, "x", "n", "n", "n")
    tab.keyboard.press("n")  # a double tap
    assert tab.inner_text("#message") == "Frame 3: grade 0, noisy"
    press(tab, "ArrowLeft", "3")
    assert tab.inner_text("#message") == "Frame 2: grade 3, clean (it was grade 1)"
    press(tab, "r")  # frame 3 has a grade too, and must not be the one locked
    tab.keyboard.press("r")  # nor may a double tap lock it
    assert tab.inner_text("#message") == "Frame 2: grade 3, clean" and tab.is_visible("#asking")
    press(tab, "1")  # this only says no
    assert tab.inner_text("#position") == "Frame 3 of 9" and not tab.is_visible("#asking")
    assert recorded(tab) == [("2", "clean"), ("3", "clean"), ("0", "noisy")]


def test_keys_work_on_russian_and_french_keyboards(tiny, tab):
    cli("--stage review --no-hide-names --data set.csv --frames 3")
    enter(tab, "A")
    for key, code in (("т", "KeyN"), ("é", "Digit2"), ("n", "KeyL"), ("à", "Digit0")):
        press(tab, "Shift")
        tab.dispatch_event("body", "keydown", {"key": key, "code": code})
    assert recorded(tab) == [("2", "noisy"), ("0", "noisy")]


def test_handing_over_opens_nobodys_grades_and_a_released_pages_grades_still_open(tiny, tab):
    cli("--stage review --no-hide-names --data set.csv --frames 4")
    # This is how 90b451a named a page, and what it stored.
    contents = {"frames": on_page(), "classes": [0, 1, 2, 3], "scale": "", "trim": ""}
    digest = hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:20]
    work = json.dumps({"at": 0, "marks": {"0": {"view": "noisy", "grade": 3, "locked": True}}})
    enter(tab, "डॉ. शर्मा")
    assert tab.inner_text("#message").startswith("New reader")
    tab.evaluate("([k, v]) => localStorage.setItem(k, v)", [f"cloe-review:{digest}:Dr Lee", work])
    press(tab, "1")
    assert "Not downloaded" in tab.inner_text("#downloaded")
    name = download(tab).name
    assert re.fullmatch(rf"grades-डॉ-शर्मा-page-{digest[:6]}-[\d-]{{17}}\.csv", name)
    assert name in tab.inner_text("#message") and "Download started" in tab.inner_text("header")

    tab.click("#change")
    press(tab, "Enter")
    assert tab.is_visible("#welcome") and tab.input_value("#name") == ""
    tab.reload()
    assert tab.is_visible("#welcome")
    enter(tab, " dr. lee")
    tab.click("text=I am Dr Lee")
    assert tab.inner_text("#message").startswith("Welcome back: 1 of 4")
    press(tab, "0")
    assert recorded(tab) == [("3", "noisy")]


def test_the_end_leads_to_ungraded_frames_and_compares_with_the_model_once_locked(tiny, tab):
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data set")
    cli("--stage review --data runs/predict --frames 3")
    same, other, _ = (frame["prediction"] for frame in on_page())
    enter(tab, "A")
    press(tab, str(same), str((other + 1) % 4), "n", "ArrowRight")
    assert "send the file back" in tab.inner_text("#end") and "python" not in tab.inner_text("#end")
    assert not tab.query_selector("#differences button")
    tab.dblclick("#compare")
    assert tab.inner_text("#position") == "End"
    assert tab.inner_text("#differences") == f"Frame 2: you {(other + 1) % 4}, the model {other}"
    tab.click("#differences button")
    assert tab.inner_text("#details") == f"Model's grade: {other}"
    tab.click("#toList")
    assert tab.is_visible("#differences button")
    tab.click("#ungraded")
    assert tab.inner_text("#position") == "Frame 3 of 3"
    press(tab, "ArrowLeft", str(other), "Backspace")
    assert recorded(tab)[1] == (str((other + 1) % 4), "clean")


def test_a_page_with_hidden_names_holds_none_and_its_key_brings_them_back(tiny, tab, capsys):
    for number in range(4):
        film(f"videos/patient_471{number}.mp4", drawn(20, number % 2))
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data videos")
    cli("--stage review --data videos --frames 6 --hide-names --out other")
    cli("--stage review --data runs/predict --frames 6 --hide-names")
    assert "Send review.html alone" in capsys.readouterr().out
    assert {key for frame in on_page() for key in frame} == {"path", "picture", "prediction"}
    page = Path("runs/review/review.html").read_text(encoding="utf-8")
    assert "patient_" not in page and os.getcwd() not in page
    count = len(on_page())
    enter(tab, "A")
    press(tab, *"012301"[:count])
    assert tab.is_visible("#comparison") and tab.is_disabled("#reveal")
    file, key = download(tab), rows("runs/review/key.csv")
    assert list(rows(file)[0]) == ["path", "label", "view", "rater"]
    assert [row["path"] for row in rows(file)] == [row["id"] for row in key]

    shutil.move("videos", "moved")
    score = f"--stage eval --checkpoint model.pt --data {file} --images moved --out e"
    cli(score.replace("--out e", "--out found"))  # its key lies under runs/
    assert "Pass --key" in refusal(f"{score} --key other/key.csv", capsys)
    assert "is not the key.csv" in refusal(f"{score} --key {file}", capsys)
    cli(f"{score} --key other/key.csv runs/review/key.csv")
    got = {(r["path"], r["patient"], r["label"]) for r in rows("e/predictions.csv")}
    want = zip(key, "012301", strict=False)
    assert got == {(r["path"].replace("videos/", "moved/"), r["patient"], g) for r, g in want}

    again = "--stage review --no-hide-names --data moved --images moved --key runs/review/key.csv"
    assert "holds a key.csv" in refusal(
        f"{again} --skip-graded {file} --out other --overwrite", capsys
    )
    cli(f"{again} --skip-graded {file} --out next")
    left = {frame["path"] for frame in on_page("next")}
    assert len(left) == 16 - count and left.isdisjoint(path for path, *_ in got)


def test_a_frame_counts_as_graded_under_any_time_that_names_it(tiny):
    film("v.mp4", drawn(20))
    Path("done.csv").write_text("path,label\nv.mp4#t=0.45,1\nv.mp4#t=1,\nv.mp4#t=1.1,2")
    cli("--stage review --no-hide-names --data v.mp4 --skip-graded done.csv")
    assert sorted(frame["path"].partition("#t=")[2] for frame in on_page()) == ["0.0", "1.0", "1.5"]


def test_on_a_phone_the_picture_and_every_button_fit_the_screen(tiny, tab):
    cli("--stage review --no-hide-names --data set.csv --frames 3")
    tab.set_viewport_size({"width": 390, "height": 750})
    enter(tab, "A reader with a rather long name")
    press(tab, "1")
    assert tab.locator("#picture").bounding_box()["height"] > 350
    for button in tab.locator("button:visible").all():
        box = button.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 390 and box["y"] + box["height"] <= 750


def pixels(frame):
    return Image.open(io.BytesIO(base64.b64decode(frame["picture"].partition(",")[2])))


def test_a_mask_blacks_out_its_areas_and_no_metadata_is_copied():
    os.mkdir("frames")
    drawn(1)[0].save("frames/a.jpg", xmp=b"<name>Quillfeather</name>", comment="Quillfeather")
    cli("--stage review --data frames --mask 0,0,50,25 75,75,100,100")
    shown = pixels(on_page()[0])
    values = np.asarray(shown)
    assert values[:20, :44].max() < 30 > values[80:, 80:].max() and values[30:70].mean() > 80
    assert "Quill" not in str(shown.info)


def test_named_classes_are_matched_with_the_models_by_position(tiny, tab, capsys):
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data set")
    line, names = (
        "--stage review --data runs/predict --frames 4 --classes",
        "none,mild,moderate,severe",
    )
    assert "cannot be matched" in refusal(f"{line} mild,severe", capsys)
    cli(f"{line} {names}")
    enter(tab, "A")
    press(tab, *(str(names.split(",").index(frame["prediction"])) for frame in on_page()))
    tab.click("#compare")
    assert "differ on 0 of 4" in tab.inner_text("#agreement")


def test_none_and_noisy_count_as_graded(tiny, capsys):
    lines = [
        "set/0/patient_000.png,none,clean",
        "set/0/patient_001.png,,noisy",
        "set/0/patient_002.png,,clean",
    ]
    Path("done.csv").write_text("\n".join(["path,label,view", *lines]))
    cli("--stage review --data set --skip-graded done.csv")
    assert "leaves out 2 of the 60" in capsys.readouterr().out


def test_a_similar_name_can_be_someone_else(tiny, tab):
    cli("--stage review --data set --frames 3")
    enter(tab, "Li Na")
    press(tab, "1", "r")
    assert not tab.is_visible("#reveal") and not tab.is_visible("#asking")  # nothing to reveal
    enter(tab, "Lina")
    tab.click("text=I am someone else")
    press(tab, "3")
    assert [(row["label"], row["rater"]) for row in rows(download(tab))] == [("3", "Lina (2)")]


def test_double_presses_do_one_thing_and_a_wrong_key_says_so(tiny, tab):
    cli("--stage review --data set --frames 9")
    tab.set_viewport_size({"width": 390, "height": 750})
    enter(tab, "A")
    place = tab.locator("#noisy").bounding_box()
    press(tab, "ArrowRight", "n", "ArrowRight", "1", "2", "3", "0")
    assert tab.is_visible("#toMarked") and tab.locator("#noisy").bounding_box() == place
    for keys in (["g", "2"], ["Backspace"], ["x"]):  # the second of each pair is a slip
        press(tab, *keys)
        tab.keyboard.press(keys[-1])
    press(tab, "7")
    assert tab.inner_text("#message") == "7 is no grade on this scale."
    assert [label for label, _ in recorded(tab)] == ["", "1", "2", "3", "0"]
    for button, position in (("#toMarked", 2), ("#toSkipped", 1)):
        tab.click(button)
        assert tab.inner_text("#position") == f"Frame {position} of 9"


def test_grades_that_are_only_in_memory_keep_the_closing_warning(tiny, tab):
    cli("--stage review --data set --frames 3")
    tab.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    enter(tab, "A")
    press(tab, "1")
    download(tab)
    assert not tab.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_a_pause_costs_no_frames_and_a_picture_that_does_not_fit_is_named(capsys):
    film("d/v.mkv", drawn(24), times=[i / 2 + 31_536_000 * (i >= 12) for i in range(24)])
    drawn(1)[0].resize((70_000, 9)).save("d/wide.png")
    cli("--stage review --data d --frames 21")
    assert len(on_page()) == 20 and "wide.png" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("firefox-esr"), reason="there is no firefox-esr on the PATH")
def test_grading_storing_and_downloading_in_firefox(tiny):
    """Playwright needs a Firefox of its own, so this one is driven through Marionette."""
    driver = pytest.importorskip("marionette_driver.marionette")
    cli("--stage review --data set --frames 4")
    downloads = {"browser.download.folderList": 2, "browser.download.dir": os.getcwd()}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    firefox = driver.Marionette(
        bin=shutil.which("firefox-esr"), port=port, headless=True, prefs=downloads
    )
    try:
        firefox.start_session()
        firefox.navigate(Path("runs/review/review.html").resolve().as_uri())
        firefox.find_element("id", "name").send_keys("Ann\ue007")  # with Enter

        def type_slowly(keys):
            for key in keys:
                time.sleep(0.35)
                firefox.actions.sequence("key", "keyboard").send_keys(key).perform()

        type_slowly("1n23x")
        firefox.refresh()
        assert firefox.find_element("id", "position").text == "Frame 3 of 4"
        type_slowly("0d")
        wait = importlib.import_module("marionette_driver").Wait(firefox, timeout=20)
        (file,) = wait.until(lambda _: [f for f in Path().glob("grades-*.csv") if f.stat().st_size])
    finally:
        firefox.quit(in_app=False)
    got = [(row["label"], row["view"]) for row in rows(file)]
    assert got == [("1", "clean"), ("2", "noisy"), ("0", "clean")]


def test_a_key_that_was_sorted_apart_is_refused_and_an_older_one_reads(tiny, capsys):
    cli("--stage review --data set --frames 9")
    key, line = rows("runs/review/key.csv"), f"--stage eval --checkpoint {checkpoint('m.pt')}"

    def grade(ids):
        table = [row | {"id": id_} for row, id_ in zip(key, ids, strict=True)]
        Path("key.csv").write_text(run_tables.format_table(table))
        Path("g.csv").write_text("\n".join(["path,label", *(f"{id_},1" for id_ in ids)]))
        return f"{line} --data g.csv --key key.csv --out e"

    assert_refused(grade([row["id"] for row in key[1:] + key[:1]]), capsys, "sorted apart")
    cli(grade([row["id"][:-2] for row in key]))
    assert {row["path"] for row in rows("e/predictions.csv")} == {row["path"] for row in key}


def test_a_full_disk_names_the_page_and_leaves_no_key(tiny, monkeypatch, capsys):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 30_000:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert_refused("--stage review --data set --out page", capsys, "review.html", "No space")
    cli("--stage review --data set --out page --overwrite")
    assert len(rows("page/key.csv")) == 60


def test_a_review_page_hides_names_and_its_frames_keep_their_split(case, capsys):
    case("review_of_test_frames")
    cli("--stage review --data t.csv --frames 40")
    page = Path("runs/review/review.html").read_text(encoding="utf-8")
    assert "Quillfeather" not in page and "MRN4417" not in page and "label" not in on_page()[0]
    grades = [f"{frame['path']},{i % 4}" for i, frame in enumerate(on_page())]
    Path("grades.csv").write_text("\n".join(["path,label", *grades]))
    cli(f"{TINY} --data grades.csv --out back")
    tested = {row["patient"] for row in rows("t.csv") if row["split"] == "test"}
    assert {row["patient"] for row in rows("back/predictions.csv")} == tested

    cli(f"{TINY} --data t.csv --out a")
    capsys.readouterr()
    cli("--stage review --data a --out second")
    said = capsys.readouterr().out
    assert "--stage eval" in said and "--stage mes" not in said
    assert {row["split"] for row in rows("second/key.csv")} == {"test"}
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",test", ",train"))
    assert_refused(f"{TINY} --data t.csv --out a --resume", capsys, "another split", "--overwrite")


def with_panel(image, panel=120):
    whole = Image.new("RGB", (760, 480))
    whole.paste(image.resize((760 - panel, 480)), (panel, 0))
    ImageDraw.Draw(whole).text(
        (6, 20), "QUILLFEATHER\nMRN 4417002\n2031-04-05", "white", font_size=14
    )
    return whole


@pytest.mark.parametrize("flag", ["", "--trim"])
def test_no_panel_and_no_blank_screen_reaches_the_page(flag, tab, capsys):
    noise = np.random.default_rng(0).integers(0, 6, (48, 64, 3), np.uint8)
    blank = [Image.fromarray(noise), Image.fromarray(255 - noise)]
    film("d/a.mp4", list(map(with_panel, drawn(4) + blank)), range(6))
    cli(f"--stage review --data d --fps 1 {flag}")
    said = capsys.readouterr().out
    assert "2 frame(s) are left out" in said and "--mask, and choose a new --out" in said
    enter(tab, "A")
    for _ in range(4):
        size = tab.evaluate(
            "picture.decode().then(() => [picture.naturalWidth, picture.naturalHeight])"
        )
        assert 580 < size[0] < 645 and size[1] > 440
        press(tab, "1")
    assert tab.inner_text("#position") == "End"


def test_only_this_commands_own_flag_shows_whole_screens(case, capsys):
    case("screens")
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data videos --no-trim --out p")
    for i, (source, width) in enumerate({"videos": 128, "p": 128, "p --no-trim": 320}.items()):
        capsys.readouterr()
        cli(f"--stage review --frames 4 --out page{i} --data {source}")
        assert pixels(on_page(f"page{i}")[0]).width == pytest.approx(width, abs=12)
        assert (
            f"GRADES.csv --key page{i}/key.csv --{'no-trim' if i else 'trim'}"
            in capsys.readouterr().out
        )


def test_a_small_subject_on_black_stays_on_the_page(case):
    case("small_subject")
    cli("--stage review --data t.csv")
    assert len(on_page()) == 40


def test_a_frame_must_be_seen_before_it_is_marked_however_it_was_reached(tiny, tab):
    cli("--stage review --data set --frames 6")
    enter(tab, "A")
    press(tab, "m")  # in place of N, with nowhere to jump
    tab.keyboard.press("3")
    assert re.match("No frame.*changed nothing.*was ignored", tab.inner_text("#message"))
    press(tab, "n", "ArrowRight")
    tab.keyboard.press("0")
    assert "too quickly" in tab.inner_text("#message")
    tab.keyboard.down("ArrowLeft")
    press(tab, "0")
    tab.keyboard.up("ArrowLeft")
    press(tab, "ArrowRight", "1", "m")  # in place of N
    assert "jumped from frame 3 to frame 1" in tab.inner_text("#message")
    tab.evaluate("window.waited += 500")
    tab.keyboard.press("2")
    assert re.match("You jumped from frame 3 to frame 1.*was ignored", tab.inner_text("#message"))
    assert recorded(tab) == [("", "noisy"), ("1", "clean")]

    tab.set_viewport_size({"width": 390, "height": 750})
    tab.wait_for_selector("#guide", state="hidden")
    for button in ("#clean", "#noisy", "#clear", "#undo", "#next", "#grades button >> nth=1"):
        press(tab, "g", "Shift")
        tab.click(button)
        assert "guide covered" in tab.inner_text("#message") and not tab.is_visible("#guide")
    assert recorded(tab) == [("", "noisy"), ("1", "clean")]


def test_the_scale_comes_from_the_labels(tab):
    graded("five", (1,) * 5)
    cli("--stage review --data five")
    enter(tab, "A")
    assert tab.locator("#grades button").all_inner_texts() == list("01234")
    assert not tab.is_visible("#mayo")


def test_a_reader_who_returns_under_a_shorter_name_finds_their_work(tiny, tab):
    cli("--stage review --data set --frames 3")
    enter(tab, "Dr Lee")
    press(tab, "1")
    tab = tab.context.new_page()
    enter(tab, "Lee")
    assert "earlier work on this page: Dr Lee (1 graded)" in tab.inner_text("#earlier")
    tab.click("text=I am Dr Lee")
    assert tab.inner_text("#message").startswith("Welcome back: 1 of 3")
    enter(tab, "Dr Kim")
    assert tab.inner_text("#message") == "New reader: Dr Kim."
