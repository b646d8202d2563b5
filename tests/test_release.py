"""What commits 4da9970, 5b2b931 and 90b451a released keeps working.

released.txt lists their names, arguments (= marks a default), [the keys of constants] and flags.
version1/, version2/ and 90b451a/ hold run folders that they wrote with the tiny model, with {root}
for the folder that held set/.
"""

import argparse
import hashlib
import importlib
import inspect
import json
import os
import re
import shutil
import sys
from functools import cache, reduce
from pathlib import Path

import pytest
import torch
from support import RELEASED_CV, ROOT, SMALL, cli, read_json, read_log, rows, unpack

import models
import report
import train
from harness import saved_grades

RELEASED = (ROOT / "tests/released.txt").read_text().splitlines()
MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"


def test_released_names_and_arguments_remain():
    for line in (line for line in RELEASED if " --" not in line):
        line, _, keys = line.removesuffix("]").partition("[")
        name, _, listed = line.removesuffix(")").partition("(")
        module, *attributes = name.split(".")
        found = reduce(getattr, attributes, importlib.import_module(module))
        assert not keys or set(keys.split("|")) <= set(map(str, found)), line
        if "(" in line:
            arguments = listed.split(", ") if listed else []
            names = [argument.removesuffix("=") for argument in arguments]
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(names)] == names, line
            signature.bind(**{name: None for name in names if name in arguments})


def test_released_flags_and_choices_remain(monkeypatch, capsys):
    @cache
    def help_of(command):
        monkeypatch.setattr(sys, "argv", [*command.split(), "--help"])
        with pytest.raises(SystemExit):
            importlib.import_module(command.partition(".")[0]).main()
        return dict(re.findall(r"^  --([\w-]+) ?(\S*)", capsys.readouterr().out, re.MULTILINE))

    for command, rest in (line.split(" --") for line in RELEASED if " --" in line):
        flag, *choices = re.findall(r"[\w-]+", rest)
        assert set(choices) <= set(re.findall(r"[\w-]+", help_of(command)[flag]))


@pytest.fixture
def version_1(tiny):
    unpack(1)


@pytest.mark.parametrize("version", [1, 2])
def test_released_folders_open_and_give_whole_reports(version, tiny, capsys):
    unpack(version)
    cli("--stage eval --checkpoint finished/model.pt --data finished/frames.csv --device cpu")
    then, now = rows("finished/predictions.csv"), rows("runs/eval/predictions.csv")
    for old, new in zip(then, now, strict=True):
        assert list(new)[: len(old)] == list(old) and ("low" in new) == (version > 1)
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


@pytest.mark.parametrize("version", [1, 2])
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


def test_released_functions_take_a_plain_namespace_and_keep_their_effects(version_1):
    flags = read_json("finished/config.json")  # so it has no setting that came later
    flags |= {name: Path(flags[name]) for name in ("data", "root", "default_out")}
    flags |= {"out": None, "classes": None, "precision": None, "device": torch.device("cpu")}
    args = argparse.Namespace(**flags)
    train.set_up_device(args)
    assert args.precision == "fp32"
    train.run(args)
    assert (args.out, args.classes) == (Path("runs/mes-convnext_tiny"), [0, 1, 2])

    model, about = models.load_model(args.out / "model.pt")
    test = rows(args.out / "predictions.csv")
    probs, unreadable = train.predict(model, about, ["gone.png", test[0]["path"]], args.device)
    assert list(unreadable) == ["gone.png"]
    assert probs[0, 0].item() == pytest.approx(float(test[0]["p_0"]), abs=1e-5)
    parts = model, torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler(enabled=False)
    images, targets = torch.rand(3, 3, 32, 32), torch.eye(3)
    loss = train.train_step(*parts, images, targets, args, weight=2)
    torch.testing.assert_close(loss, 2 * torch.nn.functional.cross_entropy(model(images), targets))


def test_a_version_1_model_is_checked_for_leaks_through_its_runs_frames(version_1):
    cli("--stage eval --checkpoint finished/model.pt --data set --out e")
    assert "trained on 45 of the 60" in " ".join(read_json("e/metrics.json")["warnings"])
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


def test_a_released_cross_validation_trains_its_other_folds_as_it_began(third_release):
    cli(f"{FROZEN} --protocol std-a --folds 2 --out cv --resume")
    assert column("cv/predictions.csv") == pytest.approx(column("cv-predictions.csv"), abs=1e-3)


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
