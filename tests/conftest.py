import importlib
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from support import SHARED, graded, tiny_model

import data
import metrics
import models


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(metrics, "ROUNDS", 200)


@pytest.fixture(autouse=True)
def patients_are_optional(request, monkeypatch):
    """Most fixtures name no patients. Tests that are marked `strict` need them, as users do."""
    if not request.node.get_closest_marker("strict"):
        monkeypatch.setattr(data, "lack_patients", lambda frames: [])


@pytest.fixture
def case(request, tmp_path, monkeypatch):
    """Enter the folder that a function of a script in ../shared writes."""
    monkeypatch.syspath_prepend(SHARED)

    def enter(script, name):
        module = importlib.import_module(script)
        monkeypatch.setattr(module, "rng", np.random.default_rng(0), raising=False)
        (tmp_path / name).mkdir()
        getattr(module, name)(tmp_path / name)
        monkeypatch.chdir(tmp_path / name)

    return enter


@pytest.fixture
def tiny(isolated, monkeypatch):
    """A tiny model for every backbone, and 60 frames in set/ and set.csv."""
    monkeypatch.setattr(models, "build", tiny_model)
    graded("set")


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
