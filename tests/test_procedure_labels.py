"""Training from one grade for each procedure."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score
from support import FROM_REPORTS as MES
from support import (
    FROZEN_SHEET,
    assert_refused,
    checkpoint,
    cli,
    film,
    read_json,
    record_procedure,
    refusal,
    rows,
    write_lines,
)

import ablate
from grader import Grader
from harness.networks import frozen
from harness.pages import report
from harness.reading import videos


def test_pooling_by_hand():
    head = frozen.PooledHead(torch.nn.Linear(3, 3), torch.eye(3), continued=False, share=0.25)
    head.mean.zero_(), head.std.fill_(1), head.directions.data[:3].copy_(torch.eye(3) / 0.03)
    probs = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.7, 0.2], [0.5, 0.1, 0.4], [0.9, 0.05, 0.05]])
    alone = torch.cat([probs[:1], torch.full((3, 3), torch.nan)])
    # Of four frames the worst two count: P(>= 1) is (0.9 + 0.5) / 2, and P(>= 2) (0.4 + 0.2) / 2.
    want = torch.tensor([[0.3, 0.4, 0.3], [0.8, 0.1, 0.1]])
    torch.testing.assert_close(head(torch.stack([probs, alone]).log()).exp(), want)

    model = torch.nn.Linear(3, 3)
    head.bias.data = torch.tensor([0.01, 0, -0.02])
    frozen.whole_weights(model, head.state_dict())
    torch.testing.assert_close(model(probs).log_softmax(1), head(probs[:, None]))


def test_a_table_of_videos_gives_a_frame_grader_that_every_tool_takes(reports, capsys):
    cli(f"{MES} --epochs 40 --lr 0.02 --batch-size 8 --out run")
    said = capsys.readouterr().out
    assert "Each label describes a whole procedure" in said and "on 6 procedures" in said
    test, table = read_json("run/metrics.json")["test"], rows("run/procedures.csv")
    assert test.keys() == {"n", "procedures"} and test["procedures"]["qwk"] > 0.7
    truth, predicted = ([row[key] for row in table] for key in ("label", "prediction"))
    assert test["procedures"]["qwk"] == pytest.approx(
        cohen_kappa_score(truth, predicted, weights="quadratic")
    )
    frames = rows("run/predictions.csv")
    assert {row["label"] for row in frames} == {""} and "low" not in frames[0]
    assert len({(row["patient"], row["split"]) for row in rows("run/frames.csv")}) == 18
    grades = [row["prediction"] for row in Grader("run/model.pt")("videos/2/2.mp4")]
    assert grades[3:6] == [2] * 3 and 2 not in grades[:3] + grades[6:]

    cli("--stage eval --checkpoint run/model.pt --data reports.csv --out e")
    assert rows("e/procedures.csv") == table and "on 6 procedures" in capsys.readouterr().out
    cli(f"{MES} --folds 2 --out cv")
    assert "0 are new" in capsys.readouterr().out and not Path("cv/suspects.csv").exists()
    assert read_json("cv/metrics.json")["test"]["procedures"]["n"] == 30
    ablate.main(["--compare", "run", "e", "cv"])
    first, same, mean = rows("runs/compare/compare.csv")
    assert (first["n"], float(same["qwk_diff"]), mean["frames"]) == ("6", 0, "held_out")
    cli("--stage eval --checkpoint cv --data videos --out seen")
    assert len(rows("seen/procedures.csv")) == 6  # the others were trained on
    cli("--stage review --data cv")
    for run in ("run", "cv"):
        html = report.write_report(Path(run)).read_text(encoding="utf-8")
        assert "Its label is 2" in html and "single frames were not tested" in html
        assert "Left out" not in html


def test_only_new_videos_are_decoded_and_only_where_they_are_sampled(reports, monkeypatch):
    taken, real = [], videos.Reader.frame_at
    monkeypatch.setattr(videos.Reader, "frame_at", lambda *a: taken.append(a[1:]) or real(*a))
    flags = f"{MES} --frames-per-procedure 3"
    cli(f"{flags} --out whole")
    assert len(taken) == 3 * 36 and [time for _, time in taken[:3]] == [0.5, 2.5, 4]
    with open("reports.csv", "a") as file:
        file.write(f"\n{record_procedure('more.mp4', 1, 99)},1,p99,train")
    cli(flags)
    assert len(taken) == 3 * 37


def test_damage_and_procedures_with_no_usable_frame(reports, capsys):
    Path("videos/0/0.mp4").write_text("no video")
    film("videos/1/7.mp4", [Image.new("RGB", (32, 32))] * 9)
    assert "0.mp4" in refusal(MES, capsys)
    cli(f"{MES} --skip-unreadable --out run")
    results = read_json("run/metrics.json")
    assert re.search(r"2 procedure\(s\) are left out.*0.mp4.*7.mp4", str(results["warnings"]))
    assert results["test"]["procedures"]["ungraded"] == 1 == len(results["skipped"])
    assert rows("run/procedures.csv")[0]["review"] == "damaged"
    cli(f"{MES} --skip-unreadable --folds 2 --columns split= --out cv")
    assert read_json("cv/metrics.json")["test"]["procedures"]["ungraded"] == 2


def test_stills_raters_and_grade_folders(reports, capsys):
    lines = [
        f"{row['path']},{label},v{i // 3},{who},{row['quality']},{i // 3}"
        for i, row in enumerate(rows("set.csv"))
        for who, label in (("A", row["label"]), ("B", 0))
    ]
    Path("t.csv").write_text("\n".join(["path,label,procedure,rater,quality,patient", *lines]))
    cli(f"{MES} --data t.csv --procedure-labels --out stills")
    assert "2 procedure(s) have rows with different labels" in capsys.readouterr().out
    assert {row["label"] for row in rows("stills/frames.csv") if row["procedure"] == "v6"} == {"1"}
    assert {(row["frames"], row["usable"]) for row in rows("stills/procedures.csv")} == {("3", "2")}
    test = read_json("stills/metrics.json")["test"]
    assert test["raters"]["n"] == test["procedures"]["n"]

    cli(f"{MES} --data videos --split-by procedure --out folder")
    assert read_json("folder/config.json")["procedure_labels"]
    record_procedure("set/0/stray.mp4", 0, 0)
    cli(f"{MES} --data set --protocol std-a --out stray")
    assert "accuracy" in read_json("stray/metrics.json")["test"]


def test_what_cannot_apply_is_refused_with_what_to_pass(reports, capsys):
    video = shutil.copy("videos/0/0.mp4", "patient_999.mp4")
    write_lines("mixed.csv", Path("set.csv").read_text(), f"{video},0,1")
    for flags, words in (
        ("--protocol cl", "pass --protocol std-a"),
        ("--coverage 0.8", "Leave out --coverage"),
        ("--data mixed.csv", "mixes whole videos"),
        ("--data set --procedure-labels", "needs a table with a `procedure`"),
        ("--data set.csv --frames-per-procedure 9", "pass --procedure-labels"),
    ):
        assert words in refusal(f"{MES} {flags}", capsys)
    assert "Pass --freeze" in refusal(MES.replace("--freeze", ""), capsys)
    study = MES.removeprefix("--stage mes") + " --protocols std-a"
    assert "ablate.py --compare" in refusal(study, capsys, ablate.main)
    cli(f"{MES} --data mixed.csv --skip-unreadable --out frames")
    assert len(rows("frames/frames.csv")) == 60


def test_labels_of_videos_give_no_frame_metrics(case, capsys):
    case("video_labels")
    line = f"--stage eval --checkpoint {checkpoint('model.pt')} --data"
    cli(f"{line} t.csv --out e")
    assert read_json("e/metrics.json")["test"].keys() == {"n", "procedures"}
    assert_refused(f"{line} mixed.csv --skip-unreadable", capsys, "mixes whole videos")


def test_a_label_is_never_used_without_the_video_that_earned_it(case):
    case("label_without_its_video")
    cli(f"{FROZEN_SHEET} --skip-unreadable")
    assert sum(row["path"].endswith("short.mp4") for row in rows("run/predictions.csv")) == 6
    assert re.search(r"are left out[^']*: M'", str(read_json("run/metrics.json")["warnings"]))
    Path("t.csv").write_text(Path("t.csv").read_text().replace("M,train", "M,test"))
    cli(f"{FROZEN_SHEET} --skip-unreadable --overwrite")
    scores = read_json("run/metrics.json")["test"]["procedures"]
    assert (scores["n"], scores["ungraded"]) == (5, 1)
