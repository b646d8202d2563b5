"""The types of a run's tables and of its metrics.json. docs/files.md says what each key means."""

from collections.abc import Mapping
from typing import Any, TypedDict

from .. import terminal

# The entries that every model.pt has, besides its weights.
ABOUT = ("stage", "backbone", "classes", "image_size", "mean", "std", "tau", "demo")


class Row(TypedDict, total=False):
    """A frame's row of predictions.csv. It also has p_<class>: see `probabilities`."""

    path: str
    label: Any  # a grade, here and below, and never a class index
    prediction: Any  # None for a blank frame
    expected_grade: float
    quality: Any  # P(clean), or None
    error: str  # why the frame cannot be read. Such a row has no prediction.
    patient: Any  # text, or None
    procedure: Any
    seconds: float  # if the frame was sampled from the video at `path`
    fold: Any  # its number, or its name in a table of folds
    low: Any
    high: Any
    review: str
    doubt: float
    distance: float
    split: str | None
    facts: Any  # decoding.Facts, which is never written


class ProcedureRow(TypedDict, total=False):
    """A row of procedures.csv. It also has share_<class>."""

    procedure: str
    patient: str | None
    label: Any
    prediction: Any  # None if no frame is usable
    frames: int
    usable: int
    worst_frame: str | None
    review: str
    reasons: str


class Scores(TypedDict, total=False):
    """One split's metrics. `flatten` reaches these and the others by a name held in a variable."""

    n: int
    accuracy: float
    qwk: float | None
    mae: float
    confusion: list[list[int]]
    per_class: dict[str, dict[str, float]]
    commonest: dict[str, float]
    intervals: dict[str, Any] | None  # by flat name: [low, high]
    resampled: str
    remission: dict[str, float | None]
    coverage: float
    coverage_by_grade: dict[str, float]
    width: float
    procedures: "Scores"
    ungraded: int
    raters: dict[str, Any]
    unit: str  # only `headline` adds it


class Results(TypedDict, total=False):
    """metrics.json"""

    classes: list[Any]
    demo: bool
    warnings: list[str]
    skipped: list[str]
    selected: dict[str, Any]  # the phase and the epoch
    val: Scores
    test: Scores
    held_out: Scores
    folds: list[dict[str, Any]]
    spread: dict[str, dict[str, float | None]]
    held_out_digest: int
    new_patients: bool


def headline(split: Scores) -> Scores:
    """The metrics by which to judge `val`, `test` or `held_out`, with the `unit` that they count.

    They are the procedures' if the labels describe procedures, and otherwise the frames'.
    """
    if "accuracy" not in split:
        return Scores(resampled="procedures") | split["procedures"] | Scores(unit="procedures")
    return split | Scores(unit="frames")


def flatten(scores: Mapping[str, Any]) -> dict[str, Any]:
    """A split's metrics under the names that its `intervals` use, such as `auroc_2`."""
    parts = [part for part in ("auroc", "remission") if part in scores]
    return {**scores, **{f"{p}_{key}": value for p in parts for key, value in scores[p].items()}}


def show_with_interval(scores: Mapping[str, Any], key: str) -> str:
    ends = (scores.get("intervals") or {}).get(key)
    return terminal.show(flatten(scores)[key]) + terminal.brackets(ends)


def at_chance(scores: Scores) -> bool:
    """Whether the QWK's confidence interval reaches zero. A split with one class cannot tell."""
    low = ((scores["intervals"] or {}).get("qwk") or [scores["qwk"]])[0]
    return sum(map(any, scores["confusion"])) > 1 and not (low or 0) > 0


def near_chance(test: Scores) -> bool:
    """Whether a quality model's test metrics are too poor for its scores to be of use."""
    weak = sum(map(any, test["confusion"])) > 1 and (test["qwk"] or 0) < 0.2
    return weak or at_chance(test)
