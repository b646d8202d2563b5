"""What a run needs, but a reader of the method does not. Nothing here imports train.py."""

from typing import TYPE_CHECKING

# The flat files are top-level modules in a clone, and members of the package `cloe` once installed.
if TYPE_CHECKING or __package__ == "harness":
    import data
    import grader
    import loader
    import metrics
    import models
    import runs
else:
    from .. import data, grader, loader, metrics, models, runs

__all__ = ["data", "grader", "loader", "metrics", "models", "runs"]
