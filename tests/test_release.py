"""What earlier releases stored still opens, and their unfinished runs resume.

version1/ (4da9970), version2/ (5b2b931), 90b451a/ and 0bd0fde/ hold run folders that those commits
wrote with the tiny model, with {root} for the folder that held set/.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import RELEASED_CV, SMALL, cli, contents, read_json, read_log, refusal, rows, unpack

from harness.pages import report
from harness.stages import saved_grades

MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"


@pytest.fixture
def version_1(tiny):
    unpack(1)


@pytest.mark.parametrize("version", [1, 2, "0bd0fde"])
def test_released_folders_open_and_give_whole_reports(version, tiny, capsys):
    unpack(version)
    cli("--stage eval --checkpoint finished/model.pt --data finished/frames.csv --device cpu")
    then, now = rows("finished/predictions.csv"), rows("runs/eval/predictions.csv")
    for old, new in zip(then, now, strict=True):
        assert list(new)[: len(old)] == list(old) and ("low" in new) == (version != 1)
        assert new["prediction"] == old["prediction"]
        assert float(new["p_1"]) == pytest.approx(float(old["p_1"]), abs=1e-6)
    for run in ("finished", "scored"):
        html = report.write_report(Path(run)).read_text(encoding="utf-8")
        assert 'alt="t-SNE' in html and 'alt="Confusion' in html and "multiply-adds" in html
    cli(f"{MES} --out finished --resume")
    assert "already finished" in capsys.readouterr().out


def test_a_released_cross_validation_pools_to_the_same_and_gives_a_whole_report(tiny):
    unpack(2)
    before = rows("cv/predictions.csv"), read_json("cv/metrics.json")["test"]["confusion"]
    assert "Left out" not in report.write_report(Path("cv")).read_text(encoding="utf-8")
    cli(f"{RELEASED_CV} --out cv --resume")
    assert before == (rows("cv/predictions.csv"), read_json("cv/metrics.json")["test"]["confusion"])


@pytest.mark.parametrize("version", [1, 2, "0bd0fde"])
def test_an_unfinished_run_resumes_to_the_released_result(version, tiny):
    unpack(version)
    assert len(read_log("unfinished")) == 3
    cli(f"{MES} --out unfinished --resume")
    for got, want in zip(read_log("unfinished"), read_log("finished"), strict=True):
        assert got.pop("phase") == want.pop("phase") and got.pop("ranked_by") == "accuracy"
        assert got == pytest.approx(want, rel=1e-3)  # another CPU gives other last digits
    got, want = (read_json(f"{run}/metrics.json") for run in ("unfinished", "finished"))
    assert got["selected"] == want["selected"]
    assert got["test"]["confusion"] == want["test"]["confusion"]
    got, want = (torch.load(f"{run}/model.pt")["state_dict"] for run in ("unfinished", "finished"))
    torch.testing.assert_close(got["6.weight"], want["6.weight"], atol=1e-3, rtol=0)


def test_a_version_1_model_is_checked_for_leaks_through_its_runs_frames(version_1):
    cli("--stage eval --checkpoint finished/model.pt --data set --out e")
    assert len(rows("e/predictions.csv")) == 12
    cli(f"--stage eval --checkpoint {shutil.copy('finished/model.pt', '.')} --data set --out alone")
    assert "does not record" in " ".join(read_json("alone/metrics.json")["warnings"])


def test_a_report_never_describes_a_model_that_replaced_the_one_scored(version_1):
    cli("--stage eval --checkpoint finished/model.pt --data set --out recent")
    cli(f"{MES} --out finished --overwrite --seed 1")
    for run in ("scored", "recent"):
        html = report.write_report(Path(run)).read_text(encoding="utf-8")
        assert "has been replaced" in html and "multiply-adds" not in html
        assert 'alt="t-SNE' not in html


FROZEN = "--stage mes --data uneven.csv --freeze --weights start.pth --image-size 32 --epochs 2"


def column(file, name="p_0"):
    return [float(row[name]) for row in rows(file)]


@pytest.fixture
def third_release(tiny):
    unpack("90b451a")


def test_a_released_frozen_run_resumes_to_the_released_result(third_release):
    assert len(read_log("frozen")) == 3
    cli(f"{FROZEN} --out frozen --resume")
    want = column("frozen-finished/predictions.csv")
    assert column("frozen/predictions.csv") == pytest.approx(want, abs=1e-3)


def test_a_released_cross_validation_goes_on_only_from_the_same_start(third_release, capsys):
    line = f"{FROZEN} --protocol std-a --folds 2 --out cv --resume"
    before = contents("cv/fold-0")
    assert re.search("did not start from the grades' shares.*another --out", refusal(line, capsys))
    assert contents("cv/fold-0").items() >= before.items()

    shutil.rmtree("cv")
    unpack("0bd0fde")
    cli(f"{line} --data set.csv")
    assert column("cv/predictions.csv") == pytest.approx(column("cv-predictions.csv"), abs=1e-3)


def test_config_json_keeps_its_released_keys(tiny):
    unpack("0bd0fde")
    cli(f"{MES} --out run")
    gone = read_json("finished/config.json").keys() - read_json("run/config.json").keys()
    assert gone == {"rules", "resumes", "replaces_folds"}


def test_a_released_prediction_keeps_what_it_had_graded(third_release, monkeypatch, capsys):
    _, saved = json.loads(Path("predict/unfinished.jsonl").read_text())
    # A part's key holds its files' paths and times, so it is made again as 90b451a made it.
    files = [(row["path"], os.stat(row["path"])) for row in saved]
    stats = "".join(ascii((path, (stat.st_size, stat.st_mtime_ns))) for path, stat in files)
    frames = [(row["path"], row["label"], None, None, row["quality"], None) for row in saved]
    about = hashlib.sha256(ascii(["fp32", *frames]).encode()).digest()[:8]
    number = int.from_bytes(about, "little", signed=True)
    key = f"{hashlib.sha256(stats.encode()).hexdigest()[:24]}-v2-{number}"
    Path("predict/unfinished.jsonl").write_text(json.dumps([key, saved]))

    monkeypatch.setattr(saved_grades, "_PIECE", 16)
    flags = "--stage predict --checkpoint frozen-finished/model.pt --data uneven.csv"
    cli(f"{flags} --out predict --resume")
    said = capsys.readouterr().out
    assert "Grading 2/3" in said and "Grading 1/3" not in said
    cli(f"{flags} --out whole")
    want = column("whole/predictions.csv")
    assert column("predict/predictions.csv") == pytest.approx(want, abs=1e-5)
