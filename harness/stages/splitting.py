"""From the listed frames to a run's own: readable, and each in one split."""

import warnings
from dataclasses import replace

from .. import data
from ..reading import checks, decoding, splits
from ..runs.run import Run
from . import inputs
from .stores import Store


def split(own: list[data.Frame], store: Store, run: Run) -> list[data.Frame]:
    """`own` are the frames of a run that is resumed, and otherwise empty."""
    # Split first, so that dropping an unreadable file does not move other frames to another split.
    frames = own or _draw(run)
    unreadable = {f.path: store.unreadable[f.path] for f in frames if f.path in store.unreadable}
    if own and unreadable:
        raise ValueError(
            f"cannot resume: restore {data.examples(unreadable)}, which cannot be read."
        )
    frames = checks.drop_unreadable(frames, unreadable, run.args.skip_unreadable)
    run.skipped = sorted({*run.skipped, *unreadable, *store.damaged})
    facts = [store.facts[frame.path] for frame in frames]
    checks.check_splits(frames, run.classes)
    checks.report_leaks(frames, [got.digest for got in facts])
    decoding.warn_of_pictures([frame.path for frame in frames], facts)
    return frames


def _draw(run: Run) -> list[data.Frame]:
    frames, by_patient = list(map(replace, inputs.own_part(run))), run.args.split_by == "patient"
    if run.args.fold_count:
        if not any(frame.patient for frame in frames):
            warnings.warn(
                "no patients are known, so a patient may be in several folds, which makes the "
                "metrics optimistic. Name them with --columns patient=HEADER or --patient-pattern."
            )
        drawn = splits.draw_folds(splits.linked(frames), run.args.fold_count, by_patient)
        run.folds = {frame.path: fold for frame, fold in zip(frames, drawn, strict=True)}
        for frame in frames:
            frame.split = "test" if run.folds[frame.path] == run.fold else "train"
    data.draw_splits(linked := splits.linked(frames), by_patient)
    for frame, copy in zip(frames, linked, strict=True):
        frame.split = copy.split
    return frames
