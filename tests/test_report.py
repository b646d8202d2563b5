"""The report, as a clinician or a trial coordinator reads it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import SMALL, checkpoint, cli, graded, read_json, rows
from test_videos import drawn, film

from harness.pages import entries, figures, report, results

MES = f"--stage mes --data set.csv {SMALL} --protocol std-a --lr 0.03"
LONG = "a_folder_with_a_very_long_name_" * 4


def page(run):
    return report.write_report(Path(run)).read_text(encoding="utf-8")


@pytest.fixture
def predicted(tiny):
    """Eight videos. The last is too short, and the model is uncertain of every frame."""
    cli(f"{MES} --out run")
    for number in range(8):
        pictures = drawn(3 if number == 7 else 12, number % 4)
        film(f"{LONG}/visit_{number}.mp4", pictures, times=[i * 10 for i in range(12)])
    cli(f"--stage predict --checkpoint run/model.pt --data {LONG} --share 0 --out p")


def test_a_prediction_opens_with_the_procedures_that_need_a_person(predicted):
    html, table = page("p"), rows("p/procedures.csv")
    assert "1 of 8 procedures needs a person: visit_7.mp4." in html
    assert "In 7 more, the model is uncertain" in html and "Mayo" not in html  # three grades
    assert re.findall("<h3>(.*?)</h3>", html)[:2] == ["visit_7.mp4", "visit_0.mp4"]
    assert "Fewer than ten frames are usable" in html and "12 of those are uncertain" in html
    seconds = int(float(table[0]["worst_frame"].partition("#t=")[2]))
    assert f"Worst frame at {seconds // 60}:{seconds % 60:02}" in html
    assert html.count('alt="The worst frame"') == html.count('alt="Timeline of') == 8
    own = read_json("run/metrics.json")
    assert f"label for {own['test']['accuracy']:.0%}" in html and "validation has only" in html
    assert html.count("quadratic weighted kappa") == 1
    assert set(re.findall('href="#(.*?)"', html)) == set(re.findall('<h2 id="(.*?)"', html))
    cli(f"{MES} --seed 1 --out run --overwrite")
    assert "test result is not at hand" in page("p")


def test_two_seconds_show_in_fifteen_minutes_and_names_stay_distinct(tab):
    timed = [(i / 2, {"prediction": 3 * (900 <= i < 904)}) for i in range(1800)]
    tab.set_content(entries._timeline(timed, [0, 1, 2, 3], worst=450))
    lesion, healthy = (bar.bounding_box() for bar in tab.locator("[fill='#0b5394']").all()[:2])
    assert lesion["width"] > healthy["width"] / 50 and lesion["y"] < healthy["y"]
    assert abs(lesion["x"] - healthy["x"] - healthy["width"]) < 2
    names = ["C:\\a\\v.mp4", "D:\\b\\v.mp4", "/x/w.mp4", "3/4/2021"]
    assert list(entries.short_names(names).values()) == ["a/v.mp4", "b/v.mp4", "w.mp4", "3/4/2021"]


@pytest.mark.renders
def test_the_report_fits_a_phone_and_prints_whole(predicted, tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto(report.write_report(Path("p")).resolve().as_uri())
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    assert tab.locator(".head").first.bounding_box()["height"] < 200
    if not shutil.which("pdftotext"):
        pytest.skip("there is no pdftotext on the PATH")
    tab.pdf(path="p.pdf", format="A4")
    pages = subprocess.check_output(["pdftotext", "p.pdf", "-"], text=True).split("\f")
    for number in range(8):  # its name, grade, reason and both pictures are on one page
        (sheet,) = (sheet for sheet in pages if f"visit_{number}.mp4" in sheet)
        assert sheet.count("Grade ") == sheet.count("Worst frame") == sheet.count("A bar marks")
    assert "Needs a person" in "".join(pages) and "skip_unreadable" in "".join(pages)  # was folded


def test_the_result_is_put_in_words_beside_the_baseline_and_the_readers(tiny):
    lines = [
        f"{r['path']},{r['label']},{who},v{i // 5}"
        for i, r in enumerate(rows("set.csv"))
        for who in ("Ann", "<b>")
    ]
    Path("t.csv").write_text("\n".join(["path,label,rater,procedure", *lines]))
    cli(f"{MES} --data t.csv --lr 1e-9 --folds 2 --out cv")
    html = page("cv")
    assert "clearly less than they agree with each other" in html and "middle grade" in html
    assert "No procedure has ten usable frames" in html and "Needs a person" not in html
    doubted = html.partition('id="doubtful-labels"')[2].partition("</ol>")[0]
    assert len(re.findall(r"Ann gave (\d)\. &lt;b&gt; gave \1\.", doubted)) == 12
    by_path = {row["path"]: row["procedure"] for row in rows("cv/predictions.csv")}
    assert len({by_path[path] for path in re.findall(r" (\S+\.png)", doubted)}) == 12

    graded("uneven", (50, 5, 5))
    model = torch.load(checkpoint("model.pt", classes=[0, 1, 2, 3]))
    model["state_dict"]["6.bias"][2] = 99
    torch.save(model, "model.pt")
    cli("--stage eval --checkpoint model.pt --data uneven --out e")
    html = page("e")
    assert "83%, so the model is clearly worse" in html and "1 is mild" in html


def test_a_quality_report_is_about_clean_and_noisy(tiny):
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1 --out run")
    html = page("run")
    assert "does not grade disease" in html and "not calibrated" in html and "QWK" not in html
    figure, _ = figures.occlusion(results.read_run(Path("run")))
    assert [axes.get_title()[:5] for axes in figure.axes if axes.get_title()] == ["noisy", "clean"]
