"""The docs' commands and examples, and the installed package."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import ORDINARY, ROOT, SMALL, blocks, checkpoint, cli, drawn, graded, read_log, rows

import ablate
import train
from harness import flags
from harness.runs import run_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page, script):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for name, value in re.findall(r'([A-Z]+)="([^"]*)"', text):
        text = text.replace(f"${name}", " ".join(value.split()))
    text = re.sub(r" > .*", "", text.replace("$lr", "1e-3").replace("lr-*", "lr-1 lr-2"))
    return [shlex.split(found) for found in re.findall(rf"{script} (--[^`\n#&]*)", text)]


@pytest.fixture
def any_path_exists(monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path, **_: path.name != "compare.csv")


def anchors(page):
    """As GitHub makes them from a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page, any_path_exists):
    for line in commands(page, "train.py"):
        assert {"--help", "--plain"} & set(line) or flags.parse_args(line).stage in line
    for line in (line for line in commands(page, "ablate.py") if "--sigma" not in line):
        own, planned = ablate.plan(line)
        assert planned or own.compare
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert os.path.exists(target), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


def test_each_recommended_name_is_defined_where_the_docs_say():
    names = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    table = names.partition("## The names to use")[2]
    listed = re.findall(r"`(cloe|data|metrics|models|train|grader)\.(\w+)", table)
    assert len(listed) > 15
    for module, name in listed:
        assert name in vars(importlib.import_module(module)), name


def test_reproduce_has_every_row_of_the_paper_to_the_letter(any_path_exists):
    page = ROOT / "docs/reproduce.md"
    _, common = commands(page, "train.py")
    cells = re.findall(r"\| `(--.*)` \|", page.read_text(encoding="utf-8"))
    rows = [flags.parse_args(common + cell.split()) for cell in cells]
    assert len(rows) == 15 + 8 + 6  # Tables 3 and 4 together, 8 and 9
    (own_8, table_8), (own_9, table_9) = map(ablate.plan, commands(page, "ablate.py"))
    for args in rows + table_8 + table_9:
        assert (args.split_by, args.epochs, args.image_size) == ("image", 100, 224)
    assert {args.select for args in rows} == {"last-phase"}
    for own, grid, listed in ((own_8, table_8, rows[-14:-6]), (own_9, table_9, rows[-6:])):
        assert (own.split, own.select) == ("val", ["last-phase"])
        key = lambda args: (args.backbone, args.protocol, args.mix)  # noqa: E731
        assert set(map(key, listed)) <= set(map(key, grid))
    assert {args.mix for args in rows[-6:] + table_9} == {"none"}


def example(page, words):
    (found,) = (block for block in blocks(page, "python") if words in block)
    return found


@pytest.mark.parametrize("size", [64, 224])  # the margin of the central crop is odd at 64 px
def test_the_documented_view_gives_a_models_exact_input(size):
    os.makedirs("runs/mine")
    model = checkpoint("runs/mine/model.pt", size=size, temperature=2.0)
    drawn(1)[0].resize((700, 560)).save("frame.jpg")
    exec(example("api.md", "data.squeeze"), names := {})
    assert names["probabilities"].equal(train.grade(model, ["frame.jpg"], "cpu"))


def test_the_documented_lines_give_tensorboard_curves(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.copytree("curriculum", "runs/mine")
    exec(example("files.md", "SummaryWriter"), {})
    curves = EventAccumulator("runs/mine/tensorboard").Reload()
    for name in ("loss", "lr", "val_accuracy"):
        want = [line[name] for line in read_log("runs/mine")]
        assert [point.value for point in curves.Scalars(name)] == pytest.approx(want)


def install_wheel(site):
    """Build the wheel, and install it into the folder `site`."""
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", site / "dist", ROOT], check=True)
    (wheel,) = site.glob("dist/*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return wheel


@pytest.mark.slow
def test_the_wheel_is_one_package_whose_command_trains():
    wheel = install_wheel(Path("site"))
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"cloe"}
    sources = [
        *ROOT.glob("*.py"),
        *ROOT.glob("harness/**/*.py"),
        *ROOT.glob("harness/*/review.[hj]*"),
        ROOT / "harness/cloe-tools.txt",
    ]
    assert len([name for name in names if "dist-info" not in name]) == len(sources) - 1

    graded("set")
    line = f"--stage mes --data set.csv --backbone mobilenet_v2 {SMALL} --epochs 1 --out run"
    line += " --split-by image"
    installed = {**os.environ, "PYTHONPATH": os.path.abspath("site")}
    subprocess.run(["site/bin/cloe", *line.split()], env=installed, check=True)
    subprocess.run([sys.executable, "-m", "cloe.report", "run"], env=installed, check=True)
    assert len(read_log("run")) == 3 and Path("run/report.html").exists()
    use = "import cloe; from cloe.grader import *; assert cloe.Curriculum is cloe.cloe.Curriculum;"
    use += "print(Grader('run/model.pt', device='cpu')('set/0/patient_000.png'))"
    said = subprocess.check_output([sys.executable, "-c", use], env=installed, text=True)
    assert "'prediction'" in said


def test_the_documented_lines_give_metrics_by_sex(tiny, capsys):
    table = [row | {"patient": i, "sex": "FM"[i % 2]} for i, row in enumerate(rows("set.csv"))]
    Path("frames.csv").write_text(run_tables.format_table(table))
    cli(f"{ORDINARY} --data frames.csv --folds 2 --out runs/cv")
    capsys.readouterr()
    exec(blocks("cross-validation.md", "python")[0], {})
    women = [row["label"] == row["prediction"] for row in rows("runs/cv/predictions.csv")[::2]]
    assert capsys.readouterr().out.startswith(f"F 30 {np.mean(women)} ")
