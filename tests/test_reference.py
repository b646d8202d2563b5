"""The five files without the rest, and beside it."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, SMALL, cli, graded, read_log, rows, same_weights

import data
import loader
import models
import train
from grader import Grader

FIVE = ["cloe.py", "data.py", "metrics.py", "models.py", "train.py"]


def copy(names, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(ROOT / name, folder)


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_copied_files_run_alone_and_their_model_opens_in_the_tools():
    graded("datasets/hyperkvasir", (10, 10), ["bbps-0-1", "bbps-2-3"])
    copy(FIVE, "alone")
    flags = f"{SMALL} --epochs 1 --backbone mobilenet_v2".split()
    assert "Test metrics on 4 frames" in python("alone/train.py", "--stage", "quality", *flags)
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

flags = "{SMALL.removeprefix("--weights none")} --epochs 1".split()
train.main(["--stage", "quality", "--backbone", "my_resnet", *flags])
train.main(["--stage", "mes", "--backbone", "efficientnet_b0", "--weights", "none", *flags])
model, image = "runs/plain/mes-efficientnet_b0/model.pt", "datasets/limuc/Mayo 0/0-00.png"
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
    graded("datasets/limuc", (10, 10, 10), ["Mayo 0", "Mayo 1", "other"])
    copy([*FIVE, "test_cloe.py"], "mylab/uc")
    for package in ("mylab", "mylab/uc"):
        Path(package, "__init__.py").touch()
    edit("mylab/uc/models.py", "nn.Module]] = {}", f"nn.Module]] = {OWN}")
    spy = "print('augmented', bool(0 <= images.min() <= images.max() <= 1), file=sys.stderr)"
    edit("mylab/uc/data.py", '"""\n    return images\n', f'"""\n    {spy}\n    return images\n')
    said = python("-c", USE)
    for name, recipe in (("my_resnet", "convnext_tiny"), ("efficientnet_b0", "efficientnet_b4")):
        assert f"{name} is not in models.RECIPES, so it gets the recipe of {recipe}" in said
    assert "augmented True" in said and "augmented False" not in said
    assert "other (10)" in said and "phase all ends" in said and "5 passed" in said
    assert "graded torch.Size([1, 2])" in said
    bias = torch.load("runs/plain/quality/model.pt")["state_dict"]["0.bias"]
    assert bias.tolist() == pytest.approx([7] * 4, abs=0.01)


def test_the_tools_train_and_apply_any_torchvision_backbone(capsys):
    graded("set", (6, 6))
    cli(f"--stage mes --data set --protocol std-a {SMALL} --backbone shufflenet_v2_x0_5 --out run")
    assert "gets the recipe of convnext_tiny" in capsys.readouterr().out
    (want, *_), model = rows("run/predictions.csv"), "run/model.pt"
    assert train.grade(model, want["path"])[0, 1] == pytest.approx(float(want["p_1"]), abs=1e-5)


def test_each_other_file_works_alone_and_says_where_a_moved_name_went():
    for name in FIVE[:4]:
        copy([name], name[:-3] + "_only")
    said = python(
        "-c",
        """
from cloe_only.cloe import *
from data_only.data import *
from metrics_only.metrics import *
from models_only.models import *
assert Curriculum([1, 1, 0, 0]).indices == [0, 1] and parse_label("Mayo 2") == 2
assert quadratic_weighted_kappa([0, 1], [0, 1], 2) == 1 and recipe("resnet18").batch_size == 32
for line in ("from data_only.data import find_frames", "from models_only.models import pretrained"):
    try:
        exec(line)
    except ImportError:
        pass
""",
    )
    assert "no find_frames here" in said and "no pretrained here" in said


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


def test_moved_names_survive_a_star_import_and_a_pickle():
    names = {}
    exec("from data import *; from models import *; from train import *", names)
    assert names.keys() >= {"Frame", "read_table", "pretrained", "fit", "step"}
    assert pickle.loads(b"cloader\nPreprocess\n.") is data.Preprocess
    assert pickle.loads(b"cloader\nFacts\n.") is loader.Facts
    assert not hasattr(data, "nothing") and not hasattr(models, "__wrapped__")


def test_the_plain_stages_warn_of_a_patient_in_training_and_test(tiny):
    for split in ("train", "test"):
        graded(f"leaky/{split}", (10, 10))
        Path(f"leaky/{split}/0/0-00.png").rename(f"leaky/{split}/0/patient_1.png")
    Path("leaky/train/0/0-01.png").rename("leaky/train/0/patient_1_again.png")
    with pytest.warns(match="1 test patient"):
        train.split_frames(Path("leaky"), None)
