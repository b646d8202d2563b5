"""The report, as a clinician or a trial coordinator reads it."""

import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import inputs
import matplotlib
import pytest
import torch
import torchvision
from PIL import Image
from support import (
    CURRICULUM,
    FROM_REPORTS,
    ORDINARY,
    SMALL,
    checkpoint,
    cli,
    contents,
    drawn,
    film,
    graded,
    page,
    read_json,
    rows,
)

from harness.grading import procedures
from harness.networks import backbones
from harness.pages import entries, figures, report, results
from harness.pages.words import _verdict
from harness.runs import run_folder

LONG = "a_folder_with_a_very_long_name_" * 4


@pytest.fixture
def predicted(finished):
    """Eight videos. The last is too short, and the model is uncertain of every frame."""
    for number in range(8):
        pictures = drawn(3 if number == 7 else 12, number % 4)
        film(f"{LONG}/visit_{number}.mp4", pictures, times=[i * 10 for i in range(12)])
    cli(f"--stage predict --checkpoint run/model.pt --data {LONG} --share 0 --out p")


def test_a_prediction_opens_with_the_procedures_that_need_a_person(predicted):
    html, table = page("p"), rows("p/procedures.csv")
    assert "1 of 8 procedures needs a person: visit_7.mp4." in html
    assert "In 7 more, the model is uncertain" in html and "Mayo" not in html  # three grades
    assert re.findall("<h3>(.*?)</h3>", html)[:2] == ["visit_7.mp4", "visit_0.mp4"]
    assert (
        "Fewer than ten frames are usable" in html and "12 of the usable ones are uncertain" in html
    )
    seconds = int(float(table[0]["worst_frame"].partition("#t=")[2]))
    assert f"Worst frame at {seconds // 60}:{seconds % 60:02}" in html
    assert html.count('alt="The worst frame"') == html.count('alt="Timeline of') == 8
    own = read_json("run/metrics.json")
    assert f"label for {own['test']['accuracy']:.0%}" in html and "validation has only" in html
    assert html.count("quadratic weighted kappa") == 1
    assert set(re.findall('href="#(.*?)"', html)) == set(re.findall('<h2 id="(.*?)"', html))
    cli(f"{ORDINARY} --seed 1 --out run --overwrite")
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
        (sheet,) = (sheet for sheet in pages if f"visit_{number}.mp4" in sheet.splitlines())
        assert sheet.count("Grade ") == sheet.count("Worst frame") == sheet.count("Bars mark")
    (first,) = (sheet for sheet in pages if "A procedure's grade is" in sheet)
    assert "Worst frame" in first
    assert "Needs a person" in "".join(pages) and "skip_unreadable" in "".join(pages)  # was folded


def test_the_result_is_put_in_words_beside_the_baseline_and_the_readers(tiny):
    lines = [
        f"{r['path']},{0 if who == 'Ann' and i % 11 == 0 else r['label']},{who},v{i // 5},{i // 5}"
        for i, r in enumerate(rows("set.csv"))
        for who in ("Ann", "<b>")
    ]
    Path("t.csv").write_text("\n".join(["path,label,rater,procedure,patient", *lines]))
    cli(f"{ORDINARY} --data t.csv --lr 1e-9 --folds 2 --out cv")
    html = page("cv")
    assert "clearly less than they agree with each other" in html and "middle grade" in html
    assert "No procedure has ten usable frames" in html and "Needs a person" not in html
    doubted = html.partition('id="doubtful-labels"')[2].partition("</ol>")[0]
    assert len(re.findall(r"Ann gave (\d)\. &lt;b&gt; gave \d\.", doubted)) == 12
    by_path = {row["path"]: row["procedure"] for row in rows("cv/predictions.csv")}
    assert len({by_path[path] for path in re.findall(r" (\S+\.png)", doubted)}) == 12

    graded("uneven", (50, 5, 5))
    model = torch.load(checkpoint("model.pt", classes=[0, 1, 2, 3]))
    model["state_dict"]["6.bias"][2] = 99
    torch.save(model, "model.pt")
    cli("--stage eval --checkpoint model.pt --data uneven --out e")
    html = page("e")
    assert "83%. The model is clearly worse" in html and "1 is mild" in html


def test_a_quality_report_is_about_clean_and_noisy(tiny):
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1 --out run")
    html = page("run")
    assert "does not grade disease" in html and "not calibrated" in html and "QWK" not in html
    figure, _ = figures.occlusion(results.read_run(Path("run")))
    assert [axes.get_title()[7:12] for axes in figure.axes[::2]] == ["noisy", "clean"]


def timed_rows(grades, reviews=None, path="v.mp4"):
    return [
        {"path": path, "procedure": path, "seconds": i / 2, "prediction": grade}
        | {"expected_grade": grade, "review": (reviews or {}).get(i, "")}
        for i, grade in enumerate(grades)
    ]


def test_a_procedure_has_every_reason_that_applies():
    frames = timed_rows([3] + [0] * 1799, dict.fromkeys(range(12, 1800), "quality"))
    (got,) = procedures.procedures(frames, [0, 1, 2, 3])
    assert (got["review"], got["reasons"]) == ("mostly noisy", "mostly noisy; borderline")
    shown = entries._entry(entries.Entry("v", got, frames, []), "")
    assert "Under a tenth" in shown and "is borderline" in shown


def test_a_focal_flag_shows_its_worst_stretch_and_sparse_frames_are_named(tab):
    frames = timed_rows([0] * 24 + [2] * 6 + [0] * 33 + [3] * 3 + [0] * 64 + [3] + [0] * 90)
    (got,) = procedures.procedures(frames, [0, 1, 2, 3])
    run = results.Finished(Path(), {}, {"classes": [0, 1, 2, 3]}, [])
    tab.set_content(entries._pictures(run, entries.Entry("v", got, frames, [])))
    assert tab.inner_text(".worst figcaption") == "Worst frame, of grade 3, at 0:31"
    assert "grade 2 from 0:12 to 0:15; grade 3 from 0:31 to 0:33." in tab.inner_text("body")
    assert not procedures.too_sparse(frames) and "under 6 s" in procedures.too_sparse(frames[::4])


def test_a_cross_validation_opens_with_its_named_split_and_the_wrong_procedures(reports):
    Path("reports.csv").write_text(Path("reports.csv").read_text().replace("/5.mp4,2", "/5.mp4,0"))
    cli(f"{FROM_REPORTS} --epochs 30 --lr 0.02 --folds 2 --out cv")
    html, table = page("cv"), rows("cv/held-out-procedures.csv")
    wrong = [Path(row["procedure"]).name for row in table if row["label"] != row["prediction"]]
    lead = html.partition("</p>")[0]
    assert "On the named test split" in lead and "5.mp4" in wrong
    assert f"Of 6 test procedures, 6 were graded, {len(wrong)} of them wrongly." in lead
    assert re.search("own folds, which most plots show, .* of 30 procedures", html)
    assert "is from the named test split" in html.partition('id="confusion-matrix"')[2][:200]
    assert "not from the named test split" in html.partition('id="learning-curves"')[2][:200]
    listed = html.partition('id="procedures"')[2].partition("<h2")[0]
    assert re.findall(r"<h3>(\S+)", listed)[: len(wrong)] == wrong
    assert listed.count("Graded wrongly") == len(wrong) and listed.count("<h3>") == 6


def test_a_prediction_gives_its_models_caveats_from_anywhere_and_what_is_missing(
    finished, monkeypatch
):
    cut = Path(film("videos/cut.mkv", drawn(80), times=[i / 2 for i in range(80)]))
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    line = "--stage predict --checkpoint run/model.pt --data videos --skip-unreadable"
    cli(f"{line} --quality {judge} --tau 1 --out p")
    monkeypatch.chdir("videos")
    html = page("../p")
    assert "The test data comes from 12 patient(s)" in html and "judged 0 usable ones" in html
    assert re.search(r"cut.mkv could be read only up to 0:\d\d, so \d\d% of its 0:[34]\d is", html)


def opened(run, tab):
    tab.goto(report.write_report(Path(run)).resolve().as_uri())
    return tab


def test_on_a_phone_galleries_wrap_and_only_tables_that_scroll_say_so(finished, tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    assert opened("cv", tab).locator(".gallery img").first.bounding_box()["width"] > 120
    tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    found = tab.locator(".table:visible").evaluate_all(
        """(all) => all.map((one) => [one.scrollWidth > one.clientWidth,
            getComputedStyle(one, '::before').content.includes('Scroll sideways')])"""
    )
    assert set(map(tuple, found)) == {(True, True), (False, False)}
    assert tab.locator("table").count() == tab.locator("table > thead").count()


def test_what_was_not_graded_is_counted_as_in_the_terminal(tiny, tab, capsys):
    listed = [[row["path"], row["label"], f"v{i // 5}"] for i, row in enumerate(rows("set.csv"))]
    for path, *_ in listed[:7]:
        Image.new("RGB", (16, 12)).save(path)
    inputs.sheet("path,label,procedure", listed)
    checkpoint("model.pt")
    cli("--stage eval --checkpoint model.pt --data t.csv --columns patient= --out e")
    said, shown = capsys.readouterr().out, opened("e", tab).inner_text("body")
    assert "53 frames, with 7 more ungraded" in said and "11 graded and 1 ungraded" in said
    for table, unit, graded_count, others in (
        ("predictions", "frames", 53, 7),
        ("procedures", "procedures", 11, 1),
    ):
        wrong = sum(row["prediction"] not in ("", row["label"]) for row in rows(f"e/{table}.csv"))
        counts = (
            f"{graded_count} were graded, {wrong} of them wrongly, and {others} were not graded"
        )
        assert f"Of {graded_count + others} test {unit}, {counts}" in shown
    assert "not reliable" in tab.inner_text("li:has-text('Of 12 test procedures')")


def test_each_row_of_frames_keeps_to_its_side_of_the_threshold(tiny, tab):
    listed = [
        [row["path"], row["label"], f"v{i // 10}", 0.1 if i < 10 else 0.9]
        for i, row in enumerate(rows("set.csv"))
    ]
    inputs.sheet("path,label,procedure,quality", listed)
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data t.csv --out e")
    for name, score in (("Cleanest", "0.90"), ("Noisiest", "0.10")):
        shown = opened("e", tab).inner_text(f"h3:text('{name}') + .gallery")
        assert re.findall(r"score (\S+)", shown) == [score] * 6
    assert not tab.locator("h3:text('Borderline')").count()


def test_a_prediction_on_stills_names_its_uncertain_files(finished, tab):
    cli("--stage predict --checkpoint run --data set --out p")
    uncertain = [row["path"] for row in rows("p/predictions.csv") if row["review"] == "uncertain"]
    tab.set_viewport_size({"width": 390, "height": 800})
    assert opened("p", tab).locator(".files td:last-child").all_inner_texts() == uncertain != []
    assert "predictions.csv" in tab.inner_text("ul")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


NAMES = [
    "normal or inactive disease",
    "MILD DISEASE WITH ERYTHEMA",
    "severe, with ulcers and bleeding",
]


def test_long_names_fit_the_timeline(tab):
    tab.set_content(entries._timeline([(i, {"prediction": NAMES[i]}) for i in range(3)], NAMES, 1))
    ends = "(all) => all.flatMap((t) => [t.getBBox().x, t.getBBox().x + t.getBBox().width])"
    assert all(0 <= x <= 440 for x in tab.locator("text").evaluate_all(ends))


@pytest.mark.renders
def test_long_names_neither_overlap_nor_leave_their_figures(tiny):
    graded("named", names=NAMES)
    model = checkpoint("model.pt", classes=NAMES)
    cli(f"--stage eval --checkpoint {model} --data named --out e")
    for draw in (figures.confusion, figures.roc):
        with matplotlib.rc_context(figures.PLOT_STYLE):
            figure, _ = draw(results.read_run(Path("e")))
            figure.draw_without_rendering()
        (axes,) = figure.axes
        inner = figure.bbox.padded(1)
        assert all(inner.contains(*corner) for corner in axes.get_tightbbox().corners())
        for ticks in (axes.get_xticklabels(), axes.get_yticklabels()):
            boxes = [tick.get_window_extent() for tick in ticks]
            assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="there is no pdftotext on the PATH")
def test_in_print_a_heading_stays_with_its_pictures(finished, tab):
    opened("curriculum", tab)
    for height in range(14, 22):  # so that the pages break in many places
        tab.pdf(path="p.pdf", width="21cm", height=f"{height}cm")
        pages = subprocess.check_output(["pdftotext", "p.pdf", "-"], text=True).split("\f")
        for heading in ("Cleanest, borderline and noisiest frames", "Cleanest", "Noisiest"):
            sheet = [sheet for sheet in pages if heading in sheet.splitlines()][-1]
            assert ": score" in sheet.rpartition(f"{heading}\n")[2]


def test_the_summary_and_the_report_name_the_metric_that_chose_the_epoch(tiny, capsys):
    flags = f"--stage mes --data set.csv {SMALL} --protocol std-a --lr 1e-9"  # it learns nothing
    cli(f"{flags} --out run")
    assert "chosen by validation QWK" in capsys.readouterr().out
    assert read_json("run/config.json")["monitor"] == "accuracy"
    assert "chosen by validation QWK" in report.write_report(Path("run")).read_text("utf-8")
    cli(f"{flags} --folds 2 --out cv")
    html = report.write_report(Path("cv")).read_text("utf-8")
    assert "epoch chosen by" in html and html.count("<td>QWK</td></tr>") == 2


@pytest.mark.renders
def test_the_report_is_whole_offline_and_keeps_text_as_text(tiny):
    names = ["<b>mild", "$x^$", "a&b"]
    graded("set", names=names)
    cli(f"{CURRICULUM} --lr 0.001 --classes {','.join(names)} --out run")
    html = page("run")
    assert html.count('src="data:image/png') == 7 and "Left out" not in html
    assert not re.search(r'href="(?!#)|<script|url\(|src="(?!data:)', html)
    assert "<b>" not in html and "&lt;b&gt;mild" in html
    test = read_json("run/metrics.json")["test"]
    low, high = test["intervals"]["accuracy"]
    assert f"{test['accuracy']:.3f} [{low:.3f}, {high:.3f}]" in html
    written = {path.relative_to("run").as_posix() for path in contents("run")}
    assert written - set(run_folder.FILES) == {".lock"} and len(os.listdir("run/figures")) == 18


def test_a_report_says_what_has_moved_or_is_gone(finished):
    shutil.move("set", "moved")
    html = page("curriculum")
    assert html.count("<img") == 5
    assert html.count("Left out") == 2 + html.count("no test frame was misclassified")
    assert len(re.findall("Left out[^<]* moved", html)) == 2  # t-SNE and occlusion
    assert re.search(r"<ol><li>score 0.90. It has moved or cannot be read. \S+png", html)
    os.remove("curriculum/model.pt")
    assert page("curriculum").count("model.pt: no such file") == 3


def test_the_report_handles_tiny_runs_quality_runs_and_evaluations(tiny):
    graded("few", (3, 3))
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage mes {SMALL} --data few --protocol std-a --epochs 1 --out few-run")
    cli(f"--stage quality {SMALL} --data views --out quality")
    cli("--stage eval --checkpoint few-run/model.pt --data few --allow-overlap --out scored")
    assert "at least five test frames" in page("few-run")
    assert 'alt="No. 1: score' in page("quality")
    assert 'alt="t-SNE' in page("scored")
    with pytest.raises(ValueError, match="there is no few/metrics.json"):
        page("few")


def test_the_report_samples_for_tsne_and_says_what_the_figures_support(tiny, monkeypatch):
    monkeypatch.setattr(figures, "TSNE_FRAMES", 20)
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data set --out e")
    html = page("e")
    assert "sample of 20 of the 60" in html and "33%. The model is not shown to do better" in html


@pytest.mark.parametrize("backbone", ["mobilenet_v2", "convnext_tiny", "vit_b_16"])
def test_multiply_adds_equal_torchvisions(backbone):
    published = torchvision.models.get_model_weights(backbone).DEFAULT.meta["_ops"]
    count = report.multiply_adds(backbones.build(backbone, 1000).eval(), 224)
    assert count / 1e9 == pytest.approx(published, abs=0.001)


@pytest.mark.parametrize("model", ["run", "cv"])
def test_a_predictions_report_needs_none_of_the_models_tables(model, finished):
    cli(f"--stage predict --checkpoint {model} --data set --out p")
    for file in Path(model).rglob("*.csv"):
        file.unlink()
    assert "The model agrees with the label for" in page("p")


def test_the_most_confident_mistakes_are_explained_and_named(tiny):
    cli(f"--stage eval --checkpoint {checkpoint('model.pt')} --data set --out e")
    wrong = [row for row in rows("e/predictions.csv") if row["label"] != row["prediction"]]
    wrong.sort(key=lambda row: -float(row[f"p_{row['prediction']}"]))
    explained = page("e").partition('id="where-the-model-looks"')[2].partition("<h2")[0]
    assert re.findall("<li>(.*?)</li>", explained) == [row["path"] for row in wrong[:4]]


def test_a_clear_verdict_gives_the_least_margin():
    intervals = {"accuracy": [0.7, 0.99], "accuracy_minus_commonest": [0.15, 0.7]}
    intervals |= {"mae": [0.8, 1.2], "mae_minus_commonest": [0.4, 0.9]}
    test = {"confusion": [[5, 0], [0, 5]], "intervals": intervals}  # the baseline has 0.5 in both
    assert "better than that: by 15.0 percentage" in _verdict(test, "accuracy", [0, 1])
    assert "worse than that: by 0.30 grades" in _verdict(test, "mae", [0, 1])
