"""The report's list of procedures: each one's grade, reason, worst frame and timeline."""

import io
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import numpy as np

from ..grading import procedures, unfamiliar
from ..reading import decoding, playback, videos
from ..runs.records import ProcedureRow, Row
from . import review
from .markup import image, printable, table, text
from .results import Finished

MOST_PICTURES = 200  # procedures that get pictures, so that the page stays small
REASONS = {
    "damaged": "Part of it could not be read, so the grade may miss something.",
    "few frames": "Fewer than ten frames are usable, which is too few for a reliable grade.",
    "mostly noisy": "Under a tenth of the frames are usable, so the grade may miss something.",
    "borderline": "The grade is borderline: a few frames more or less would change it.",
    "focal": "A short stretch looks much worse than the grade. It may be a small lesion.",
    "unfamiliar": "Most frames are unlike those that the model learned from.",
}
TOO_BRIEF = "No procedure has ten usable frames here, so their grades are not reliable."


@dataclass
class Entry:
    name: str
    row: ProcedureRow
    frames: list[Row]  # the readable ones, in order
    errors: list[Row]

    @property
    def reasons(self) -> list[str]:
        return self.row["reasons"].split("; ") if self.row.get("reasons") else []

    @property
    def is_wrong(self) -> bool:
        return len({self.row.get("label"), self.row.get("prediction")} - {None}) == 2

    @property
    def uncertain(self) -> int:
        return sum(frame.get("review") == "uncertain" for frame in self.frames)

    @property
    def mostly_uncertain(self) -> bool:
        return 2 * self.uncertain > int(self.row["usable"])


def read(run: Finished) -> list[Entry]:
    """The run's procedures: first the wrongly graded, and then those that need a person."""
    frames, errors = defaultdict[Any, list[Row]](list), defaultdict[Any, list[Row]](list)
    for row in sorted(run.rows + run.ungraded, key=lambda r: (r["path"], r.get("seconds", 0))):
        (errors if "error" in row else frames)[row.get("procedure"), row.get("patient")].append(row)
    rows = run.table(run.procedures_file, key="procedure")
    names = short_names([row["procedure"] for row in rows])
    keys = [(row["procedure"], row.get("patient")) for row in rows]
    found = [
        Entry(names[k[0]], row, frames[k], errors[k]) for k, row in zip(keys, rows, strict=True)
    ]
    return sorted(found, key=lambda e: (not e.is_wrong, not e.reasons, not e.mostly_uncertain))


def are_brief(listed: list[Entry]) -> bool:
    return all("few frames" in entry.reasons for entry in listed)


def short_names(names: Sequence[str]) -> dict[str, str]:
    """For a video's path, its shortest ending that no other has. Other names stay whole."""
    parts = {name: re.split(r"[/\\]", name) for name in names}
    endings = {name: ["/".join(p[-n:]) for n in range(1, len(p) + 1)] for name, p in parts.items()}
    counts = Counter(itertools.chain(*endings.values()))
    return {
        name: next((end for end in own if counts[end] == 1), name)
        if videos.is_video(name)
        else name
        for name, own in endings.items()
    }


def clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(int(seconds), 60))


def procedure_table(run: Finished) -> str:
    listed = read(run)
    if "test" in run.results and not run.by_procedure and are_brief(listed):
        return _in_brief(listed)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        pictures = list(pool.map(partial(_pictures, run), listed[:MOST_PICTURES]))
    rule = (
        f"A procedure's grade is the highest that {run.config['share']:.0%} of its usable frames "
        "reach. This rule has not been validated on real procedures, and a procedure with no flag "
        "can still be graded wrongly. A frame is usable unless it is blank"
    )
    if run.scored:
        rule += " or noisy (too soiled or blurred to grade)."
    else:
        rule += ". No quality model was used, so soiled and blurred frames count as usable."
    if any(entry.uncertain for entry in listed):
        rule += " A frame is uncertain when the model cannot rule out a clearly different grade."
    rule = f"{rule} {procedures.too_sparse(run.rows)}".strip()
    if len(listed) > len(pictures):
        rule += f" Only the first {len(pictures)} procedures have pictures."
    pairs = itertools.zip_longest(listed, pictures, fillvalue="")
    return text(rule) + "".join(_entry(*pair) for pair in pairs)


def _in_brief(listed: list[Entry]) -> str:
    """For a few graded frames from each procedure, which are too few to flag or to draw."""
    keys = ("patient", "label", "prediction", "usable")
    rows = [[entry.name, *(entry.row.get(key, "") for key in keys)] for entry in listed]
    header = ["procedure", "patient", "highest label", "model's grade", "usable frames"]
    folded = f"<details><summary>The procedures</summary>{table(header, rows)}</details>"
    return text(TOO_BRIEF) + folded


def _entry(entry: Any, pictures: str) -> str:
    row = entry.row
    title = entry.name + (f" (patient {row['patient']})" if "patient" in row else "")
    grade = f"Grade {row['prediction']}" if "prediction" in row else "No grade"
    grade += f" from the model. Its label is {row['label']}" if "label" in row else ""
    read = " that could be read" if entry.errors else ""
    counts = f"{row['usable']} of {row['frames']} frames{read} are usable."
    if not any("quality" in frame for frame in entry.frames):
        counts += " They were not checked for soiling."
    if any("low" in frame for frame in entry.frames):
        counts += f" {entry.uncertain} of the usable ones are uncertain."
    if not entry.frames:
        counts = ""
    counts += "".join(f" {_missing(error, entry)}" for error in entry.errors[:3])
    why, kind = "" if entry.is_wrong else "This grade is not flagged.", "entry"
    if entry.reasons:
        why = " ".join(REASONS.get(one, one) for one in entry.reasons)
        grade, kind = f"Needs a person. {grade}", "entry flagged"
    elif entry.mostly_uncertain:
        why, kind = "The model is uncertain of most frames, so check this grade.", "entry unsure"
    if entry.is_wrong:
        grade, kind = f"Graded wrongly. {grade}", "entry wrong"
    head = text(title, "h3") + text(f"{grade}.", "strong") + " " + text(why, "span") + text(counts)
    return f'<div class="{kind}"><div class=head>{head}</div>{pictures}</div>\n'


def _missing(error: Row, entry: Entry) -> str:
    """How much of a damaged file the grade lacks."""
    path, name = error["path"], os.path.basename(error["path"])
    times = [f["seconds"] for f in entry.frames if f["path"] == path and "seconds" in f]
    if not times:
        return f"{name} could not be read at all."
    with suppress(ValueError, ImportError):
        if (length := playback.stated_length(path)) > times[-1]:
            lost = f"{1 - times[-1] / length:.0%} of its {clock(length)}"
            return f"{name} could be read only up to {clock(times[-1])}, so {lost} is missing."
    return f"{name} could be read only up to {clock(times[-1])} ({error['error']})."


def _pictures(run: Finished, entry: Entry) -> str:
    worst, parts, title, times = entry.row.get("worst_frame"), [], "Worst frame", ""
    if "focal" in entry.reasons:  # show what raised the flag, and not some single frame
        stretches = procedures.focal_stretches(entry.frames, entry.row["prediction"], run.classes)
        peak = procedures.worst(itertools.chain(*stretches), run.classes)
        worst, title = procedures.frame_name(peak), f"Worst frame, of grade {peak['prediction']},"
        spans = (_span(stretch, entry, run.classes) for stretch in stretches)
        times = text(f"Where to look: {'; '.join(spans)}.")
    file, seconds = videos.file_and_time(worst or "")
    by_video = defaultdict(list)
    for frame in entry.frames:
        video, time = videos.file_and_time(procedures.frame_name(frame))
        if time >= 0:
            by_video[video].append((time, frame))
    if worst:
        where = f" at {clock(seconds)}" if seconds >= 0 else ""
        where += f" in {os.path.basename(file)}" if len(by_video) != 1 else ""
        caption = text(title + where, "figcaption")
        parts.append(f"<figure class=worst>{_thumbnail(worst, run)}{caption}</figure>")
    for video, timed in by_video.items():
        drawn = _timeline(timed, run.classes, seconds if video == file else None)
        name = os.path.basename(video)
        caption = text(name, "figcaption") if len(by_video) > 1 else ""
        picture = image(drawn.encode(), "svg+xml", f"Timeline of {name}", 480)
        parts.append(f"<figure class=timeline>{picture}{caption}</figure>")
    return f"{times}<div class=pictures>{''.join(parts)}</div>"


def _span(stretch: list[Row], entry: Entry, classes: list[Any]) -> str:
    start, end = clock(stretch[0]["seconds"]), clock(math.ceil(stretch[-1]["seconds"]))
    span = f"grade {procedures.worst(stretch, classes)['prediction']} from {start} to {end}"
    if len({frame["path"] for frame in entry.frames}) > 1:
        span += f" in {os.path.basename(stretch[0]['path'])}"
    return span


def _thumbnail(name: str, run: Finished) -> str:
    try:
        picture = decoding.picture(name, run.config.get("trim", False))
    except (OSError, ValueError):
        return text("The frame has moved or cannot be read.", kind="note")
    picture.thumbnail((400, 400))
    picture.save(file := io.BytesIO(), "JPEG", quality=80, **review.NO_METADATA)
    return image(file.getvalue(), "jpeg", "The worst frame", 220)


# The timeline, as SVG: a row for each grade, and then one for each reason to doubt a frame

_LEFT, _WIDTH, _TOP, _ROW = 86, 340, 18, 15  # in pixels
_NARROWEST = 4  # so that two seconds still show in a long video


def _timeline(timed: list[tuple[float, Row]], classes: list[Any], worst: float | None) -> str:
    times, frames = zip(*timed, strict=True)
    step = float(np.median(np.diff(times))) if len(times) > 1 else 1
    usable, end = [procedures.is_usable(frame) for frame in frames], times[-1] + step
    grades = [f["prediction"] if ok else None for f, ok in zip(frames, usable, strict=True)]
    lanes = [(f"grade {g}", "#0b5394", [own == g for own in grades]) for g in reversed(classes)]
    doubts = {
        "uncertain": [frame.get("review") == "uncertain" for frame in frames],
        "unfamiliar": [bool(unfamiliar.among([frame])) for frame in frames],
        "blank or noisy": [not ok for ok in usable],
    }
    lanes += [(name, "#999", marked) for name, marked in doubts.items() if any(marked)]
    is_stacked = max(len(str(grade)) for grade in classes) > 4  # a name goes above its row
    pitch = 2 * _ROW if is_stacked else _ROW
    bottom = _TOP + pitch * len(lanes)

    def x(seconds: float) -> float:
        return round(_LEFT + _WIDTH * seconds / end, 1)

    def label(words: str, left: float, top: float, anchor: str, colour: str = "#222") -> str:
        place = f'x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}"'
        return f"<text {place}>{escape(printable(words))}</text>"

    def bar(left: float, top: float, width: float, height: float, colour: str) -> str:
        return f'<path d="M{left} {top}h{width:.1f}v{height}h{-width:.1f}z" fill="{colour}"/>'

    shapes = []
    for row, (name, colour, marked) in enumerate(lanes):
        top = _TOP + pitch * (row + 1) - _ROW
        place = (2, top - 3, "start") if is_stacked else (_LEFT - 5, top + 11, "end")
        shapes += [label(name, *place), bar(_LEFT, top, _WIDTH, 13, "#f1f1f1")]
        pairs = zip(marked, times, strict=True)
        for is_marked, stretch in itertools.groupby(pairs, lambda pair: pair[0]):
            if is_marked:
                shown = [time for _, time in stretch]
                width = max(x(shown[-1] + step) - x(shown[0]), _NARROWEST)
                shapes.append(bar(x(shown[0]), top, width, 13, colour))
    gap = next((s for s in (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800) if end / s <= 6), end // 5)
    for tick in np.arange(0, end, gap).tolist():
        shapes += [
            bar(x(tick), bottom, 1, 4, "#222"),
            label(clock(tick), x(tick), bottom + 16, "middle"),
        ]
    key = "Bars mark each grade's times (min:s)."
    if worst is not None:
        shapes.append(label("▼", x(worst) + _NARROWEST / 2, _TOP - 3, "middle", "#c00"))
        key += " ▼ marks the frame shown."
    shapes.append(label(key, 2, bottom + 33, "start", "#555"))
    size = f'viewBox="0 0 440 {bottom + 38}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(shapes)}</svg>'
