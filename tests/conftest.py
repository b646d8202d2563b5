import pytest
from matplotlib.figure import Figure
from PIL import Image
from support import graded, tiny_model

import models


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLOE_CACHE", str(tmp_path / "cache"))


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
