"""Grading from Python. docs/api.md has more.

grader = Grader("runs/mes-convnext_tiny/model.pt")
rows = grader("colonoscopy.mp4")  # a dict for each frame
procedures(rows, grader.classes, grader.share)  # and one for the whole
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    from harness.grading import grader as _grader
    from harness.grading import procedures as _procedures
else:
    from .harness.grading import grader as _grader
    from .harness.grading import procedures as _procedures

Grader, procedures = _grader.Grader, _procedures.procedures
