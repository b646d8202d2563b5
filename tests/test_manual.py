"""Every command of the README and docs/, as a process, from a clone and from the wheel.

The tutorial runs as it is written. The other pages run on small stand-ins for their data, with
flags added that shorten the training, and with random weights in place of torchvision's.
"""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from support import ROOT, blocks, drawn, film, from_hub, record_folds_again, rows
from test_docs import PAGES, install_wheel
from test_reference import FIVE, make_documented_edits

import demo
import models
from harness.runs import run_tables

pytestmark = pytest.mark.manual
OWN_TESTS = ("copying", "trainers")  # other tests run these pages' Python
SHORT = "--epochs 1 --image-size 42"
LEARNS = "--epochs 8 --image-size 42 --batch-size 16 --crop-scale 0.6"  # for a quality model
SETUP = """
python train.py --stage quality
python train.py --stage mes --data frames.csv
python train.py --stage mes --data frames.csv --out runs/mine
python train.py --stage mes --data frames.csv --protocol std-a --out runs/first
python train.py --stage mes --data frames.csv --protocol std-a --folds 2 --out runs/cv
python train.py --stage eval --checkpoint runs/mine/model.pt --data frames.csv
python train.py --stage predict --checkpoint runs/mine/model.pt --data videos --trim
"""


def shortening(words):
    script, stage = Path(words[1]).name, "--stage" in words and words[words.index("--stage") + 1]
    if script == "bench.py":
        return "--image-size 42 --rounds 1"
    if "soil" in words:
        return "--quality-frames 60 --train-frames 100"
    if script == "ablate.py" and "--compare" not in words:
        return f"{SHORT} --seeds 0"
    if stage == "mes":
        return "--epochs 1" if "--checkpoint" in words else SHORT
    return LEARNS if stage == "quality" else ""


def run(script, code, shorten=True):
    """Run a page's commands with the code in this folder: a clone, or an installed package."""
    installed, script = code.name == "cloe", script.replace("\\\n", " ")
    for name, value in re.findall(r'(?m)^([A-Z]+)="(.*)"$', script):
        script = script.replace(f"${name}", value)
    for values, body in re.findall(r"for lr in (.*); do\n +(.*) > .*", script):
        unrolled = "".join(body.replace("$lr", value) + "\n" for value in values.split())
        script = script.replace("done\n", unrolled)
        script = script.replace("runs/lr-*", " ".join(f"runs/lr-{v}" for v in values.split()))
    for line in re.findall(r"(?m)^(?:python|torchrun) .*", script):
        words = shlex.split(line.replace("/new/place", "moved"))
        if "moved" in words:
            os.rename("drawn", "moved")
        if "--out" in words and "--resume" not in words:  # a page's examples may share a name
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        line = shlex.join(words + shortening(words).split() * shorten)
        if installed:
            line = re.sub(
                r" (\w+)\.py", r" -m cloe.\1", line.replace("python train.py", "cloe"), count=1
            )
        else:
            line = re.sub(r" (\w+\.py)", rf" {code}/\1", line, count=1)
        call(shlex.split(line), code)


def call(words, code):
    print("$", shlex.join(words), flush=True)
    path = [str(code.parent / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    imports = code.parent if code.name == "cloe" else code
    settings = {"PATH": os.pathsep.join(path), "PYTHONPATH": str(imports), "OMP_NUM_THREADS": "1"}
    subprocess.run(words, env=os.environ | settings, check=True)


def write_table(name, table):
    Path(name).write_text(run_tables.format_table(table))


def write_data():
    demo.write_frames(Path("drawn"))
    demo.write_frames(Path("other"), seed=1)
    demo._write_videos(Path("study"), seed=0)
    frames = sorted(Path("drawn/mes").glob("*/patient_[12][0-9]_*"))
    table = []
    for path in frames:
        _, patient, number = path.stem.split("_")
        grade, n = int(path.parent.name[-1]), int(patient)
        split = "test_set" if n > 25 else "train_and_validation_sets"
        columns = {"patient": n, "split": split, "hospital": n % 2, "sex": n % 3}
        table.append({"path": path, "label": grade, **columns})
        link(path, f"datasets/limuc/{split}/Mayo {grade}/UC_patient_{n}_{number}.png")
        link(path, f"YOUR_FRAMES/{grade}/{path.name}")
        if grade:
            name = f"ulcerative-colitis-grade-{grade}/{uuid.UUID(int=int(number))}.jpg"
            link(path, f"datasets/hyperkvasir/{name}")
    for path in Path("drawn/quality").glob("*/*"):
        folder = {"clean": "bbps-2-3", "noisy": "bbps-0-1"}[path.parent.name]
        link(path, f"datasets/hyperkvasir/{folder}/{uuid.UUID(int=int(path.stem))}.jpg")
    others = sorted(Path("other/mes").glob("*/patient_[56][0-9]_*"))
    for path in others:
        link(path, f"new_hospital/{path.parent.name}/{path.name}")
    write_table("other-hospital.csv", [{"path": p, "label": p.parent.name} for p in others])
    write_table("frames.csv", table)
    sure = [row | {f"p_{g}": int(g == row["label"]) for g in range(4)} for row in table]
    write_table("other-model.csv", sure)
    wide = [row | dict.fromkeys(("r1", "r2", "r3", "r4"), row["label"]) for row in table]
    write_table("wide.csv", wide)
    for reader, part in zip("ABC", (table, table[::2], table[::3]), strict=True):
        write_table(f"grades-{reader}.csv", [row | {"rater": reader} for row in part])

    reports, rng = [], np.random.default_rng(0)
    for i, split in enumerate(["train"] * 24 + ["test"] * 8):
        video = film(f"bare/{i}.mp4", [demo.draw_frame(rng, i % 4) for _ in range(12)])
        reports.append({"path": video, "label": i % 4, "patient": i, "split": split})
    write_table("reports.csv", reports)
    timed = [row | {"path": f"{row['path']}#t={t}"} for row in reports for t in (0, 1)]
    write_table("frame-grades.csv", timed)
    shutil.copytree("study/new", "videos")
    shutil.copytree("drawn/quality", "views")
    film("colonoscopy.mp4", drawn(20), times=range(20))
    link(frames[0], "frame.png")
    drawn(1)[0].save("frame.jpg")
    shutil.copytree("drawn/mes", "FOLDER")
    for path in Path("drawn/mes").glob("*/*"):  # a knee's name starts with its patient
        _, patient, number = path.name.split("_")
        link(path, f"datasets/knee-kl/{path.parent.name}/{int(patient):07}_{number}")
    Path("datasets/lidc").mkdir()
    write_table("datasets/lidc/raters.csv", [row | {"path": row["path"].resolve()} for row in wide])


def link(source, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).symlink_to(Path(source).resolve())


def write_weights():
    Path("torch/hub/checkpoints").mkdir(parents=True)
    for name in ("convnext_tiny", "densenet121", "mobilenet_v2", "resnet50"):
        file = os.path.basename(torchvision.models.get_model_weights(name).DEFAULT.url)
        torch.save(models.build(name, 1000).state_dict(), f"torch/hub/checkpoints/{file}")
    for name in ("simclr", "simsiam", "mocov2", "byol"):
        link(f"torch/hub/checkpoints/{file}", f"weights/{name}.pth")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the data and the runs that the pages take for granted, and the wheel."""
    from_hub("facebook/dinov2-small")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("prepared"))
        patch.setenv("TORCH_HOME", "torch")
        patch.setenv("CLOE_CACHE", "cache")
        write_data()
        write_weights()
        install_wheel(Path("site"))
        shutil.copytree(ROOT / "harness", "clone/harness")
        for file in ROOT.glob("*.py"):
            shutil.copy(file, "clone")
        run(SETUP, folder / "clone")
    return folder


@pytest.fixture(params=["clone", "site/cloe"])
def code(request, prepared, monkeypatch):
    """The code to run, in a copy of the prepared folder."""
    shutil.copytree(prepared, "work", symlinks=True)
    monkeypatch.chdir("work")
    monkeypatch.setenv("TORCH_HOME", "torch")
    for file in itertools.chain(Path("runs").rglob("*.csv"), Path("runs").rglob("*.json")):
        file.write_text(file.read_text().replace(str(prepared), os.getcwd()))
    record_folds_again()
    yield Path(request.param).resolve()
    shutil.rmtree(os.getcwd())  # pytest keeps its folders, and this one is large


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search("```(bash|python)", p.read_text(encoding="utf-8"))],
    ids=lambda page: page.stem,
)
def test_a_pages_commands_and_examples_run(page, code):
    script = "".join(blocks(page, "bash"))
    if page.stem == "tutorial":
        return check_tutorial(script, code)
    if page.stem == "comparing":
        make_documented_edits(code)
    if page.stem == "copying":
        for name in FIVE:
            link(code / name, f"mylab/uc/{name}")
    if page.stem == "performance":
        script += "python bench.py --task scale --frames 200\n"
    if page.stem == "reproduce":
        script += rows_of_the_paper(page)
    run(script, code)

    examples = "".join(blocks(page, "python")) if page.stem not in OWN_TESTS else ""
    if code.name == "cloe":
        examples = examples.replace("from grader", "from cloe.grader")
        examples = re.sub("import (data|metrics|models)", r"from cloe import \1", examples)
    call(["python", "-c", f"image = 'frame.png'; images = [image]\n{examples}"], code)


def check_tutorial(script, code):
    run(script, code, shorten=False)
    flagged = {row["review"] for row in rows("runs/new/procedures.csv")}
    assert flagged >= {"focal", "few frames", "unfamiliar"}
    assert all(float(row["qwk"]) > 0.7 for row in rows("runs/compare/compare.csv"))
    assert Path("runs/exported/model.onnx").exists()


def rows_of_the_paper(page):
    """A command for each row's flags. The rarer backbones start from random weights."""
    common, script = blocks(page, "bash")[1].strip(), ""
    for flags in dict.fromkeys(re.findall(r"\| `(--.*)` \|", page.read_text(encoding="utf-8"))):
        weights = "--weights none" * bool(re.search("timm:|seresnet", flags))
        script += f"{common} {flags} {weights} --out runs/row\n"
    return script
