"""What earlier releases stored still opens, and their unfinished runs resume.

version1/ (4da9970), version2/ (5b2b931), 90b451a/, 0bd0fde/ and 1182886/ hold run folders that
those commits wrote with the tiny model, with {root} for the folder that held set/.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import (
    QUICK,
    RELEASED_CV,
    SMALL,
    assert_refused,
    cli,
    contents,
    notes,
    read_json,
    read_log,
    rows,
    unpack,
)

import ablate
from harness.pages import report
from harness.runs import formats
from harness.stages import saved_grades, studies

MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"
FROZEN = "--stage mes --data uneven.csv --freeze --weights start.pth --image-size 32 --epochs 2"


@pytest.mark.parametrize("version", [1, 2, "0bd0fde", "1182886"])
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
    table = "people.csv" if version == "1182886" else "set.csv"
    cli(f"{MES} --data {table} --out finished --resume")
    assert "already finished" in capsys.readouterr().out


def test_a_released_cross_validation_pools_to_the_same_and_gives_a_whole_report(tiny):
    unpack(2)
    before = rows("cv/predictions.csv"), read_json("cv/metrics.json")["test"]["confusion"]
    assert "Left out" not in report.write_report(Path("cv")).read_text(encoding="utf-8")
    os.remove("cv/metrics.json")
    cli(f"{RELEASED_CV} --out cv --resume")
    assert before == (rows("cv/predictions.csv"), read_json("cv/metrics.json")["test"]["confusion"])


@pytest.mark.parametrize("version", [1, 2, "0bd0fde"])
def test_an_unfinished_run_resumes_from_its_weights(version, tiny):
    unpack(version)
    assert len(read_log("unfinished")) == 3
    cli(f"{MES} --out unfinished --resume")
    assert "two versions of the code trained this run" in notes("unfinished")
    got, want = read_log("unfinished"), read_log("finished")
    assert [line["phase"] for line in got] == [line["phase"] for line in want]
    # Today's rule ranks the new epochs, so the third phase may start from other weights.
    for ours, theirs in zip(got[:4], want, strict=False):
        for name in ("frames", "loss", "lr", "val_accuracy"):  # another CPU gives other last digits
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)
    assert [line["ranked_by"] for line in got[:4]] == ["accuracy"] * 3 + ["qwk"]


def test_an_unfinished_run_of_0_2_0_resumes_to_the_released_result(tiny):
    unpack("1182886")
    assert len(read_log("unfinished")) == 3
    cli(f"{MES} --data people.csv --out unfinished --resume")
    for got, want in zip(read_log("unfinished"), read_log("finished"), strict=True):
        assert all(got.pop(name) == want.pop(name) for name in ("phase", "ranked_by"))
        assert {name: got[name] for name in want} == pytest.approx(want, rel=1e-3)
    got, want = (torch.load(f"{run}/model.pt") for run in ("unfinished", "finished"))
    assert got["epoch"] == want["epoch"]
    torch.testing.assert_close(got["state_dict"], want["state_dict"], atol=2e-2, rtol=0)


@pytest.fixture
def version_1(tiny):
    unpack(1)


def test_a_version_1_model_is_checked_for_leaks_through_its_runs_frames(version_1, capsys):
    cli("--stage eval --checkpoint finished/model.pt --data set --out e")
    assert len(rows("e/predictions.csv")) == 12
    alone = f"--checkpoint {shutil.copy('finished/model.pt', '.')} --data set --out alone"
    for line in (f"--stage eval {alone}", f"--stage mes --protocol std-a --split-by image {alone}"):
        assert_refused(line, capsys, "--new-patients")
    cli(f"--stage eval {alone} --allow-overlap")
    assert "were not checked" in " ".join(read_json("alone/metrics.json")["warnings"])


def test_a_report_never_describes_a_model_that_replaced_the_one_scored(version_1):
    cli("--stage eval --checkpoint finished/model.pt --data set --out recent")
    cli(f"{MES} --out finished --overwrite --seed 1 --split-by image")
    for run in ("scored", "recent"):
        html = report.write_report(Path(run)).read_text(encoding="utf-8")
        assert "has been replaced" in html and "multiply-adds" not in html
        assert 'alt="t-SNE' not in html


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


@pytest.mark.parametrize(
    "release, flags",
    [
        ("90b451a", f"{FROZEN} --split-by image"),
        ("0bd0fde", f"{FROZEN} --split-by image --data set.csv"),
        ("1182886", f"{MES} --data people.csv"),
    ],
)
def test_a_released_cross_validation_takes_a_new_fold_only_with_the_flag(
    release, flags, tiny, capsys
):
    unpack(release)
    line, before = f"{flags} --protocol std-a --folds 2 --out cv --resume", contents("cv/fold-0")
    assert_refused(line, capsys, "the version (then", "--allow-new-code")
    cli(f"{line} --allow-new-code")
    assert "two versions of the code" in notes("cv")
    assert contents("cv/fold-0").items() >= before.items()


def test_a_released_head_on_other_features_is_refused(third_release, capsys):
    config = read_json("frozen/config.json")
    Path("frozen/config.json").write_text(json.dumps(config | {"backbone_digest": 7}))
    assert_refused(f"{FROZEN} --out frozen --resume", capsys, "other features", "--overwrite")


def test_an_optimizer_for_other_layers_is_started_afresh():
    stored = {"log": [], "optimizer": {"state": {0: {}}, "param_groups": [{"params": [0, 1]}]}}
    assert formats.state(stored, {}, trainable=2)["optimizer"]["state"]
    assert not formats.state(stored, {}, trainable=1)["optimizer"]["state"]


def test_config_json_keeps_its_released_keys(tiny):
    unpack("0bd0fde")
    cli(f"{MES} --out run --split-by image")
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


def test_a_version_1_run_is_tabulated_and_compared_without_saved_probabilities(version_1):
    assert not Path("finished/probabilities.npz").exists()
    got = studies.score(Path("finished"), "test", "best", "argmax")
    assert got["qwk"] == pytest.approx(read_json("finished/metrics.json")["test"]["qwk"])
    ablate.main(["--compare", "finished", "scored"])
    assert [row["accuracy_diff"] for row in rows("runs/compare/compare.csv")] == ["", "0.0"]


def test_older_rows_and_metrics_are_converted():
    assert formats.row({"usable": "3", "review": "focal"})["reasons"] == "focal"
    assert formats.row({"protocol": "cl"})["decide"] == "argmax"
    of_procedures = {"intervals": {"qwk": [1, 1], "mae": [0, 1]}}
    test = {"n": 9, "labels": "procedures", "accuracy": 0.5, "procedures": of_procedures}
    got = formats.results({"test": test, "val": {"raters": {"interval": [0, 0]}}})
    assert got["test"] == {"n": 9, "procedures": {"intervals": {"qwk": None, "mae": [0, 1]}}}
    assert got["val"]["raters"]["interval"] is None


def test_an_older_quality_model_is_judged_by_its_runs_metrics():
    test = {"confusion": [[3, 2], [2, 3]], "qwk": 0.2, "intervals": {"qwk": [-0.3, 0.7]}}
    assert formats.checkpoint({}, formats.config({"stage": "quality"}), {"test": test})[
        "near_chance"
    ]


def test_procedures_stay_whole_and_folds_that_cut_them_are_not_continued(tiny, capsys):
    unpack(2)
    cli(f"{RELEASED_CV} --out new")
    for fold in (0, 1):
        assert (
            len({(r["procedure"], r["split"]) for r in rows(f"new/fold-{fold}/frames.csv")}) == 18
        )
    assert read_json("new/metrics.json")["test"]["resampled"] == "procedures"

    shutil.rmtree("cv/fold-1")
    assert_refused(f"{RELEASED_CV} --out cv --resume --allow-new-code", capsys, "other folds")


def test_a_released_trimmed_run_is_refused_since_its_pixels_differ(tiny, capsys):
    unpack(2)
    for path in Path("set").glob("*/*.png"):
        shown = Image.new("RGB", (32, 12))
        shown.paste(Image.open(path), (16, 0))
        shown.paste("white", (28, 0, 32, 12))
        Path("screens", path.parent.name).mkdir(parents=True, exist_ok=True)
        shown.save(Path("screens", *path.parts[1:]))
    flags = f"{QUICK} --epochs 2 --data screens --trim --out trimmed --resume"
    assert_refused(flags, capsys, "pixels differ", "another release of CLoE began")
