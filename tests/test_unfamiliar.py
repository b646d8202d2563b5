"""A frame's distance from the training frames."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from support import cli, graded, rows

import models
from grader import Grader, procedures
from harness.grading import unfamiliar
from harness.pages import report

MES = "--stage mes --data large --protocol std-a --weights start.pth --image-size 32 --epochs 1"


def test_the_distance_is_that_of_scikit_learns_probabilistic_pca():
    rng = np.random.default_rng(0)
    training, val, test = (
        1 + rng.normal(size=(n, 30)) * np.linspace(0.1, 1, 30) for n in (80, 50, 9)
    )
    pca = PCA(80 // 4).fit(normalize(training))

    def squared(features):
        centred = normalize(features) - pca.mean_
        return (centred @ pca.get_precision() * centred).sum(axis=1)

    fitted = unfamiliar.fit(torch.tensor(training), torch.tensor(val))
    want = squared(test) / np.percentile(squared(val), 99)
    assert unfamiliar.distances([torch.tensor(test)], [fitted]) == pytest.approx(want, abs=1e-3)


@pytest.fixture
def large(tiny):
    graded("large", (200, 200, 200))
    torch.manual_seed(0)
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    os.mkdir("other")
    for i in range(12):
        noise = np.random.default_rng(i).integers(0, 60, (12, 16, 3))
        Image.fromarray((noise + [0, 190, 20]).astype(np.uint8)).save(f"other/{i}.png")


@pytest.mark.parametrize("more", ["", "--freeze"])
def test_other_images_are_unfamiliar_to_a_model_and_to_the_mean_of_its_folds(more, large, capsys):
    cli(f"{MES} {more} --folds 2 --out cv")
    tested = rows("cv/fold-0/predictions.csv")
    assert list(tested[0])[-1] == "distance"
    assert np.mean([float(row["distance"]) > 1 for row in tested]) < 0.15
    each = [Grader(f"cv/fold-{fold}/model.pt")(tested[0]["path"])["distance"] for fold in (0, 1)]
    assert each[0] == pytest.approx(float(tested[0]["distance"]), abs=1e-2)
    assert Grader("cv")(tested[0]["path"])["distance"] == pytest.approx(np.mean(each), abs=1e-2)

    cli("--stage predict --checkpoint cv --data other --coverage 0.01 --out p")
    said = capsys.readouterr()
    assert all("12 of 12 frames (100.0%) are unfamiliar" in text for text in said)
    assert "unfamiliar" in {row["review"] for row in rows("p/predictions.csv")}
    assert 'alt="No. 1: distance' in report.write_report(Path("p")).read_text(encoding="utf-8")


def test_few_validation_frames_give_no_distance_and_the_run_says_so(large, capsys):
    cli(f"{MES} --data set --out run")
    assert "needs 20 validation frames, and there are 3" in capsys.readouterr().out
    assert "distance" not in rows("run/predictions.csv")[0]
    cli("--stage predict --checkpoint run/model.pt --data other --out p")
    assert "cannot flag unfamiliar frames" in capsys.readouterr().out
    assert "cannot flag unfamiliar" in report.write_report(Path("p")).read_text(encoding="utf-8")


def test_one_fold_with_few_validation_frames_leaves_the_others_distance(large, monkeypatch):
    obstacles = iter(["it has too few", ""])
    monkeypatch.setattr(unfamiliar, "obstacle", lambda *_: next(obstacles))
    cli(f"{MES} --folds 2 --out cv")
    assert "distance" not in Grader("cv/fold-0/model.pt")("other/0.png")
    alone = Grader("cv/fold-1/model.pt")("other/0.png")["distance"]
    assert Grader("cv")("other/0.png")["distance"] == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("far, review", [(6, ""), (7, "unfamiliar")])
def test_a_procedure_is_unfamiliar_if_over_half_of_its_usable_frames_are(far, review):
    frame = {"path": "a", "procedure": "v", "prediction": 0, "expected_grade": 0}
    frames = [frame | {"distance": 1 + (i < far), "review": "uncertain"} for i in range(12)]
    frames += [frame | {"distance": 9, "review": "blank"}] * 5
    assert procedures(frames, [0, 1])[0]["review"] == review
