import gc
import os
import shutil
from pathlib import Path

import inputs
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from support import (
    CURRICULUM,
    FOLDS,
    ORDINARY,
    SHARED,
    cli,
    copy_here,
    graded,
    record_procedure,
    rows,
    tiny_model,
)

import metrics
import models


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLOE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def quick():
    torch.set_num_threads(1)  # the models are too small for more, and pytest may run two tests
    gc.freeze()  # or every collection would search all that the tests have imported
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "ROUNDS", 200)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Enter a new folder, which the function of that name in inputs.py fills."""

    def enter(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        inputs.restart()
        getattr(inputs, name)()
        monkeypatch.setattr(models, "build", tiny_model)
        torch.save(tiny_model("any", 4).state_dict(), "start.pth")

    return enter


@pytest.fixture
def tiny(isolated, monkeypatch):
    """A tiny model for every backbone, and 60 frames in set/ and set.csv."""
    monkeypatch.setattr(models, "build", tiny_model)
    graded("set")


@pytest.fixture
def reports(tiny):
    """A video for each row of reports.csv, and weights to freeze."""
    torch.manual_seed(0)
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    paths = [record_procedure(f"videos/{i % 3}/{i}.mp4", i % 3, i) for i in range(36)]
    splits = ["test"] * 6 + ["train"] * 30
    lines = [f"{paths[i]},{i % 3},p{i // 2},{splits[i]}" for i in range(36)]
    Path("reports.csv").write_text("\n".join(["path,label,patient,split", *lines]))


@pytest.fixture(scope="session")
def shared_runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("runs"))
        patch.setenv("CLOE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(models, "build", tiny_model)
        graded("set")
        table = [
            f"{row['path']},{row['label']},{'train' if i % 5 else 'test'}"
            for i, row in enumerate(rows("set.csv"))
        ]
        Path("t.csv").write_text("\n".join(["path,label,split", *table]))
        for name, flags in {"run": ORDINARY, "curriculum": CURRICULUM, "cv": FOLDS}.items():
            cli(f"{flags} --out {name}")
    return folder


@pytest.fixture
def finished(shared_runs, monkeypatch):
    """`tiny`, with copies of three finished runs: run/, curriculum/, and cv/ on t.csv."""
    monkeypatch.setattr(models, "build", tiny_model)
    copy_here(shared_runs, str(shared_runs))


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Build a report's figures, but render them only in tests that are marked `renders`."""

    def blank(figure, file, **_):
        Image.new("RGB", (8, 8)).save(file, "PNG")

    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr(Figure, "savefig", blank)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    """An offline tab. Afterwards, no script may have failed, and nothing may have been fetched."""
    with browser.new_context(offline=True) as context:
        problems = []
        context.add_init_script("performance.now = () => window.waited ?? 0")
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("request", lambda ask: ask.url.startswith("http") and problems.append(ask.url))
        yield context.new_page()
        assert not problems


@pytest.fixture(scope="session")
def real():
    """HyperKvasir's frames, for tests that are marked `needs_shared`."""
    paths = sorted((SHARED / "data/hyperkvasir-grade-1").iterdir())
    return [Image.open(path).convert("RGB") for path in paths]
