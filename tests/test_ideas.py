"""From an edit of the method to a table that compares it."""

import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from fresh import python
from sklearn.metrics import cohen_kappa_score
from support import (
    ROOT,
    SMALL,
    assert_refused,
    blocks,
    broken_run,
    cli,
    graded,
    interrupted,
    picture,
    read_json,
    rows,
    same_weights,
)
from test_docs import commands
from test_reference import FIVE, copy, edit

import ablate
import cloe
from harness.pages import report
from harness.runs import run_tables, source

COMPARING = ROOT / "docs/comparing.md"
MES = f"--stage mes --data set.csv {SMALL} --protocol std-a --lr 0.03"
STUDY = f"--data set.csv {SMALL} --epochs 1 --lr 0.03"


def edit_code(monkeypatch):
    now = source.current()
    monkeypatch.setattr(
        source, "current", lambda: now | {"digests": now["digests"] | {"cloe.py": "x"}}
    )


def test_only_the_code_counts_in_a_digest():
    plain = source.digest("def f(x):\n    return x + 1")
    assert source.digest(""""Module."\ndef f(x):\n    "Adds."\n    return x+1  # one""") == plain
    assert source.digest("def f(x):\n    return x + 2") != plain


def test_a_study_never_mixes_versions_of_the_code(tiny, monkeypatch, capsys):
    study = f"{STUDY} --protocols std-a --out study --seeds 0"
    ablate.main(study.split())
    cli(f"{MES} --folds 2 --fold 0 --out cv")
    interrupted(f"{MES} --out run", monkeypatch, capsys)
    edit_code(monkeypatch)
    expected = "cloe.py", "another --out", "--allow-new-code"
    assert_refused(f"{study} 1", capsys, *expected, main=ablate.main)
    assert_refused(f"{MES} --folds 2 --out cv --resume", capsys, *expected)
    ablate.main(study.split())  # this adds no run
    ablate.main(f"{study} 1 --allow-new-code".split())
    assert "another version of cloe.py" in Path("study/table-test.md").read_text(encoding="utf-8")
    cli(f"{MES} --out run --resume")
    assert read_json("run/config.json")["resumed_with"]["digests"]["cloe.py"] == "x"


def test_studies_are_compared_as_one_study_would_be(tiny, capsys):
    for name, protocols in (("a", "std-a"), ("b", "cl weighted"), ("all", "std-a cl weighted")):
        ablate.main(f"{STUDY} --protocols {protocols} --seeds 0 1 --out {name}".split())
    ablate.main(["--compare", "a", "b"])
    got, want = rows("runs/compare/compare.csv"), rows("all/table-test.csv")
    assert [row.pop("run") for row in got] == ["a", "b", "b"]
    assert [row | {"minutes": 0} for row in got] == [row | {"minutes": 0} for row in want]
    ablate.main(f"{STUDY} --protocols std-a --seeds 0 --out one".split())
    assert_refused("--compare a one", capsys, "same --seeds", main=lambda w: ablate.main(w[2:]))


@pytest.mark.parametrize("way", ["", "--plain", "--folds 2"])
def test_a_fault_in_a_loss_keeps_its_traceback_and_the_run_starts_again(way, tiny, monkeypatch):
    def faulty(logits, targets):
        (k,) = logits.shape

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too many values"):
        patch.setattr(cloe, "cross_entropy", faulty)
        cli(f"{MES} --data set --out run {way}")
    cli(f"{MES} --data set --out run {way}")
    assert list(Path("run").rglob("model.pt"))


def test_a_killed_copy_keeps_its_best_weights(tiny):
    code, _ = broken_run(f"{MES} --data set --plain --out killed", "SIGKILL:step:8")
    assert code and torch.load("killed/model.pt")["epoch"] == 1


@pytest.mark.strict
def test_hospitals_as_folds(tiny, capsys):
    names = ["Oslo", "İzmir", "St. Mary's"]
    table = [
        row | {"patient": i // 2, "hospital": names[i // 2 % 3]}
        for i, row in enumerate(rows("set.csv"))
    ]
    Path("t.csv").write_text(run_tables.format_table(table), encoding="utf-8")
    line = f"{MES} --data t.csv --folds t.csv --columns fold=hospital --classes 0,1,2,3 --out cv"
    cli(line)
    assert "remission: sensitivity" in capsys.readouterr().out
    pooled = rows("cv/predictions.csv")
    assert [row["fold"] for row in pooled] == [row["hospital"] for row in table]
    for fold in read_json("cv/metrics.json")["folds"]:
        pair = (
            [r[key] for r in pooled if r["fold"] == fold["fold"]] for key in ("label", "prediction")
        )
        assert fold["qwk"] == pytest.approx(cohen_kappa_score(*pair, weights="quadratic"))
    assert "<td>İzmir</td>" in report.write_report(Path("cv")).read_text(encoding="utf-8")
    table[0]["hospital"] = names[1]
    Path("t.csv").write_text(run_tables.format_table(table), encoding="utf-8")
    assert_refused(f"{line} --overwrite", capsys, "1 patient(s)", "--allow-overlap")


def make_documented_edits(code):
    *_, loss, fields, choice, protocol, augment = blocks("copying.md", "python")
    for file, text in (("cloe.py", loss + protocol), ("data.py", augment)):
        with open(code / file, "a", encoding="utf-8") as edited:
            edited.write(text)
    old = re.search(r"    loss: str = .*\n", (code / "train.py").read_text(encoding="utf-8"))[0]
    edit(code / "train.py", old, textwrap.indent(fields, "    "))
    start = "def choose_loss(args: Config) -> Criterion:\n"
    edit(code / "train.py", start, start + textwrap.indent(choice, "    "))


def test_the_recipes_work_unchanged_in_a_copy_and_in_the_whole_project():
    shutil.copytree(ROOT / "harness", "harness")
    copy([*FIVE, "ablate.py"], ".")
    make_documented_edits(Path())
    Path("mylab/uc").mkdir(parents=True)
    for name in FIVE:
        shutil.copy(name, "mylab/uc")

    graded("set")
    picture("a.png"), picture("b.png")
    shutil.copy("set.csv", "frames.csv")
    small = f"{SMALL} --epochs 1 --split-by image"
    idea = f"--stage mes --data set --quality set.csv --protocol anti --loss soft {small}"
    first, second, both = (line + small.split() for line in commands(COMPARING, "ablate.py")[2:5])
    script = f"""
import sys, torch, ablate, models, train
from mylab.uc import models as copied_models, train as copied
layers = lambda k: [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, k)]
models.build = copied_models.build = lambda _, k, size: torch.nn.Sequential(*layers(k))
copied.main({idea.split()})
train.main({idea.split()})
for line in ({first}, {second}, {both[:3]}):
    ablate.main(line)
{blocks("copying.md", "python")[0]}
print("graded", len(grades))
"""
    assert "graded 2" in python(script)
    assert same_weights("runs/plain/mes-convnext_tiny/model.pt", "runs/mes-convnext_tiny/model.pt")
    table = rows("runs/compare/compare.csv")
    assert [(row["run"][5:], row["protocol"]) for row in table] == [
        ("paper", "std-a"),
        ("paper", "cl"),
        ("idea", "cl"),
    ]
    assert read_json("runs/idea/convnext_tiny-cl-resizemix-seed2/config.json")["sigma"] == 0.7


def test_the_documented_lines_give_metrics_by_sex(tiny, capsys):
    table = [row | {"patient": i, "sex": "FM"[i % 2]} for i, row in enumerate(rows("set.csv"))]
    Path("frames.csv").write_text(run_tables.format_table(table))
    cli(f"{MES} --data frames.csv --folds 2 --out runs/cv")
    capsys.readouterr()
    exec(blocks("cross-validation.md", "python")[0], {})
    women = [row["label"] == row["prediction"] for row in rows("runs/cv/predictions.csv")[::2]]
    assert capsys.readouterr().out.startswith(f"F 30 {np.mean(women)} ")
