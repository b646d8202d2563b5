"""The five files without the rest, and beside it."""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from fresh import python
from support import (
    ORDINARY,
    ROOT,
    SMALL,
    blocks,
    broken_run,
    cli,
    graded,
    picture,
    read_json,
    read_log,
    rows,
    same_weights,
)
from test_docs import commands

import models
import train
from grader import Grader

FIVE = ["cloe.py", "data.py", "metrics.py", "models.py", "train.py"]
COMPARING = ROOT / "docs/comparing.md"


def copy(names, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(ROOT / name, folder)


def test_the_copied_files_run_alone_and_their_model_opens_in_the_tools():
    graded("datasets/hyperkvasir", (10, 10), ["bbps-0-1", "bbps-2-3"])
    copy(FIVE, "alone")
    Path("alone/harness").mkdir()  # the host project's own
    for name in ("__init__", "cli"):
        Path(f"alone/harness/{name}.py").write_text("raise SystemExit('not ours')")
    flags = f"{SMALL} --epochs 1 --backbone mobilenet_v2 --split-by image".split()
    command = [sys.executable, "alone/train.py", "--stage", "quality", *flags]
    assert "Test metrics on 4 frames" in subprocess.check_output(command, text=True)
    paths = sorted(Path("datasets").rglob("*.png"))
    want = [row["quality"] for row in Grader("runs/plain/quality/model.pt", device="cpu")(paths)]
    got = train.grade("runs/plain/quality/model.pt", paths, "cpu")
    assert got[:, 1].tolist() == pytest.approx(want, abs=1e-5)


def edit(file, old, new):
    text = Path(file).read_text(encoding="utf-8")
    assert text.count(old) == 1
    Path(file).write_text(text.replace(old, new), encoding="utf-8")


USE = f"""
import pytest
from mylab.uc import train

flags = "{SMALL.removeprefix("--weights none")} --epochs 1 --split-by image".split()
train.main(["--stage", "quality", "--backbone", "my_resnet", *flags])
train.main(["--stage", "mes", "--backbone", "efficientnet_b0", "--weights", "none", *flags])
model, image = "runs/plain/mes-efficientnet_b0/model.pt", "datasets/limuc/Mayo 0/patient_000.png"
print("graded", train.grade(model, [image]).shape)
raise SystemExit(pytest.main(["mylab/uc/test_cloe.py", "-k", "docstrings or grade_applies"]))
"""


OWN = """{"my_resnet": lambda k, pretrained: mine(k, pretrained)}


def mine(k, pretrained):
    model = nn.Sequential(nn.Conv2d(3, 4, 32), nn.Flatten(), nn.Linear(4, k))
    if pretrained:
        nn.init.constant_(model[0].bias, 7)
    return model
"""


def test_a_copy_in_a_package_takes_each_documented_edit():
    graded("datasets/hyperkvasir", (10, 10), ["bbps-0-1", "bbps-2-3"])
    graded("datasets/limuc", (10, 10), ["Mayo 0", "Mayo 1"])
    copy([*FIVE, "test_cloe.py"], "mylab/uc")
    for package in ("mylab", "mylab/uc"):
        Path(package, "__init__.py").touch()
    edit("mylab/uc/models.py", "nn.Module]] = {}", f"nn.Module]] = {OWN}")
    spy = "print('augmented', bool(0 <= images.min() <= images.max() <= 1), file=sys.stderr)"
    edit("mylab/uc/data.py", '"""\n    return images\n', f'"""\n    {spy}\n    return images\n')
    said = python(USE)
    for name, recipe in (("my_resnet", "convnext_tiny"), ("efficientnet_b0", "efficientnet_b4")):
        assert f"{name} is not in models.RECIPES, so it gets the recipe of {recipe}" in said
    assert "augmented True" in said and "augmented False" not in said
    assert "phase all ends" in said and "5 passed" in said
    assert "graded torch.Size([1, 2])" in said
    bias = torch.load("runs/plain/quality/model.pt")["state_dict"]["0.bias"]
    assert bias.tolist() == pytest.approx([7] * 4, abs=0.01)


def test_the_tools_train_and_apply_any_torchvision_backbone(capsys):
    graded("set", (6, 6))
    cli(f"--stage mes --data set --protocol std-a {SMALL} --backbone shufflenet_v2_x0_5 --out run")
    assert "gets the recipe of convnext_tiny" in capsys.readouterr().out
    (want, *_), model = rows("run/predictions.csv"), "run/model.pt"
    assert train.grade(model, want["path"])[0, 1] == pytest.approx(float(want["p_1"]), abs=1e-5)


def test_each_other_file_works_alone():
    for name in FIVE[:4]:
        copy([name], name[:-3] + "_only")
    said = python(
        """
from cloe_only.cloe import *
from data_only.data import *
from metrics_only.metrics import *
from models_only.models import *
assert Curriculum([1, 1, 0, 0]).indices == [0, 1] and parse_label("Mayo 2") == 2
assert quadratic_weighted_kappa([0, 1], [0, 1], 2) == 1 and recipe("resnet18").batch_size == 32
print("works")
""",
    )
    assert said.strip() == "works"


@pytest.mark.parametrize("more", ["", "--protocol shuffled --balance --loss cdw-ce --seed 3"])
def test_plain_and_full_give_the_same_weights(more, tiny):
    graded("views", (20, 20), ["noisy", "clean"])
    for i, path in enumerate(sorted(Path("set").glob("*/*"))):
        path.rename(path.with_name(f"patient_{i % 17}_{i}.png"))
    torch.save(models.build("any", 7).state_dict(), "start.pth")
    for way in ("--plain", ""):
        cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1 {way}")
        cli(f"--stage mes --data set {SMALL} --weights start.pth --lr 0.03 {more} {way}")
    assert len(read_log("runs/mes-convnext_tiny")) == 6
    for run in ("quality", "mes-convnext_tiny"):
        assert same_weights(f"runs/plain/{run}/model.pt", f"runs/{run}/model.pt")


def test_the_plain_stages_refuse_a_patient_in_training_and_test(tiny):
    for split in ("train", "test"):
        graded(f"leaky/{split}", (10, 10), prefix=f"patient_{len(split)}")
        picture(f"leaky/{split}/0/patient_1.png")
    picture("leaky/train/0/patient_1_again.png")
    with pytest.raises(ValueError, match="1 test patient.*--allow-overlap"):
        train.split_frames(train.Config(data=Path("leaky")))


def test_a_field_added_to_config_is_a_flag_of_the_tools_too():
    shutil.copytree(ROOT / "harness", "harness")
    copy([*FIVE, "report.py"], ".")
    edit("train.py", "    seed: int = flag(", "    sigma: float = 1.5\n    seed: int = flag(")
    graded("set", (8, 8))
    line = f"--stage mes --data set.csv {SMALL} --epochs 1 --backbone resnet18 --sigma 2 --out run"
    line += " --split-by image"
    use = "import json, train; from harness.pages import report;"
    use += f"train.main({line.split()}); assert train.read_flags(['--stage=mes']).sigma == 1.5;"
    use += "print('sigma', report._applied(json.load(open('run/config.json')))['sigma'])"
    assert "sigma 2.0" in python(use)


def test_a_killed_copy_keeps_its_best_weights(tiny):
    code, _ = broken_run(f"{ORDINARY} --data set --plain --out killed", "SIGKILL:step:8")
    assert code and torch.load("killed/model.pt")["epoch"] == 1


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
    first, second, both = (line + small.split() for line in commands(COMPARING, "ablate.py")[3:6])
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
