"""What earlier releases stored still opens, and their unfinished runs resume.

version1/ (4da9970), version2/ (5b2b931), 90b451a/, 0bd0fde/ and 1182886/ hold run folders that
those commits wrote with the tiny model, with {root} for the folder that held set/.
"""

import hashlib
import json
import os
import re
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
    graded,
    interrupted,
    notes,
    picture,
    read_json,
    read_log,
    refusal,
    rows,
    unpack,
)

import ablate
import data
from harness import files
from harness.networks import backbones
from harness.pages import report
from harness.runs import formats
from harness.stages import saved_grades, studies

MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"
FROZEN = "--stage mes --data uneven.csv --freeze --weights start.pth --image-size 32 --epochs 2"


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
def test_an_unfinished_run_resumes_from_its_weights(version, tiny):
    unpack(version)
    assert len(read_log("unfinished")) == 3
    cli(f"{MES} --out unfinished --resume")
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
    for line in (f"--stage eval {alone}", f"--stage mes --protocol std-a {alone}"):
        assert_refused(line, capsys, "does not record", "--allow-overlap")
    cli(f"--stage eval {alone} --allow-overlap")
    assert "does not record" in " ".join(read_json("alone/metrics.json")["warnings"])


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


def test_a_released_cross_validation_goes_on_only_from_the_same_start(third_release, capsys):
    line = f"{FROZEN} --protocol std-a --folds 2 --split-by image --out cv --resume"
    before = contents("cv/fold-0")
    assert re.search("did not start from the grades' shares.*another --out", refusal(line, capsys))
    assert contents("cv/fold-0").items() >= before.items()

    shutil.rmtree("cv")
    unpack("0bd0fde")
    cli(f"{line} --data set.csv")
    assert column("cv/predictions.csv") == pytest.approx(column("cv-predictions.csv"), abs=1e-3)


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


def test_a_version_1_run_keeps_its_normalisation_and_its_trainable_layers(monkeypatch, capsys):
    graded("set", (6, 6))
    backbone = "timm:deit_tiny_distilled_patch16_224"
    torch.save(backbones.build(backbone, 2, 32).state_dict(), "weights.pth")
    flags = f"{MES} --protocol std-a --backbone {backbone} --weights weights.pth --lr 1e-4"
    as_released = "--train-blocks 12 --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5"
    cli(f"{flags} {as_released} --out whole")
    interrupted(f"{flags} {as_released} --out run", monkeypatch, capsys)
    config = read_json("run/config.json") | {"version": 1, "train_blocks": 2}
    Path("run/config.json").write_text(files.to_json(config))
    cli(f"{flags} --out run --resume")
    assert read_log("run") == read_log("whole")
    assert torch.load("run/model.pt")["std"] == [0.5] * 3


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


@pytest.mark.parametrize("rules, corrected", [(2, True), (3, False)])
def test_a_head_on_features_that_were_since_corrected_trains_again(rules, corrected):
    stored = {"rules": rules, "backbone": "timm:vit_small_patch14_dinov2", "weights": "meta.pth"}
    config = formats.config(stored | {"freeze": True, "backbone_digest": 7})
    assert ("backbone_digest" not in config) == corrected
    assert ("resized" in formats.other_start(config)) == corrected
    assert (formats.state({"log": []}, config) == {}) == corrected


def test_an_older_quality_model_is_judged_by_its_runs_metrics():
    test = {"confusion": [[3, 2], [2, 3]], "qwk": 0.2, "intervals": {"qwk": [-0.3, 0.7]}}
    assert formats.checkpoint({}, {"stage": "quality"}, {"test": test})["near_chance"]


def test_a_run_under_older_rules_goes_on_with_the_right_video_frames():
    frames = [data.Frame("v.mp4#t=4"), data.Frame("a.png")]
    with pytest.warns(match="goes on with the right ones"):
        assert formats.pixels({"rules": 2}, frames, [11, 22], None) == {"a.png": {22}}
    assert len(formats.pixels({"rules": 3}, frames, [11, 22], None)) == 2


def test_procedures_stay_whole_and_folds_that_cut_them_are_not_continued(tiny, capsys):
    unpack(2)
    cli(f"{RELEASED_CV} --out new")
    for fold in (0, 1):
        assert (
            len({(r["procedure"], r["split"]) for r in rows(f"new/fold-{fold}/frames.csv")}) == 18
        )
    assert read_json("new/metrics.json")["test"]["resampled"] == "procedures"

    shutil.rmtree("cv/fold-1")
    trained = next(r["path"] for r in rows("cv/fold-0/frames.csv") if r["split"] == "train")
    kept = Path(trained).read_bytes()
    picture(trained, level=0)
    assert "pixels differ" in refusal(f"{RELEASED_CV} --out cv --resume", capsys)
    Path(trained).write_bytes(kept)
    assert "drawn in another way" in refusal(f"{RELEASED_CV} --out cv --resume", capsys)


def test_a_released_trimmed_run_goes_on_with_the_new_pixels(tiny, capsys):
    unpack(2)
    for path in Path("set").glob("*/*.png"):
        shown = Image.new("RGB", (32, 12))
        shown.paste(Image.open(path), (16, 0))
        shown.paste("white", (28, 0, 32, 12))
        Path("screens", path.parent.name).mkdir(parents=True, exist_ok=True)
        shown.save(Path("screens", *path.parts[1:]))
    flags = f"{QUICK} --epochs 2 --data screens --trim --out trimmed --resume"
    trained = next(r["path"] for r in rows("trimmed/frames.csv") if r["split"] == "train")
    kept = Path(trained).read_bytes()
    picture(trained)
    assert "pixels differ" in refusal(flags, capsys)
    Path(trained).write_bytes(kept)
    cli(flags)
    assert len(read_log("trimmed")) == 2 and "--trim has changed" in notes("trimmed")
