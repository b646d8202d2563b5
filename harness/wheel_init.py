"""CLoE. The wheel ships this as cloe/__init__.py, so that `cloe.Curriculum` works there too."""

from .cloe import *  # noqa: F403
