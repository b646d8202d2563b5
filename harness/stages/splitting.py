"""From the listed frames to a run's own: readable, each in one split, and the test apart."""

from dataclasses import replace

from .. import InputError, data
from ..grading import lineage
from ..reading import checks, decoding, splits, tables
from ..runs.run import Run
from . import inputs
from .stores import Store


def check_listed(reading: tables.Reading, run: Run) -> None:
    """What the list alone shows, before anything is decoded."""
    args, frames = run.args, inputs.own_part(run)
    tests = [run.listed]
    if args.folds and args.fold_names:
        names = splits.named_folds(frames, args.folds, args)
        if empty := set(args.fold_names) - set(names):
            raise InputError(f"--data has no frames of the fold {min(empty)} in {args.folds}.")
        run.folds = {f.path: args.fold_names.index(n) for f, n in zip(frames, names, strict=True)}
        tests += [_as_fold(frames, number, run) for number in range(len(args.fold_names))]
    # A cross-validation tests its folds, whether or not the data names a test split.
    checks.require_patients(tests[1] if run.folds else frames, reading)
    if not args.allow_overlap and (shared := next(filter(None, map(checks.overlap, tests)), "")):
        redraw = " or pass --columns split= to draw new splits," * tables.is_table(args.data)
        redraw = "" if run.folds else redraw
        raise InputError(
            f"{shared}.\nThe test metrics would be too optimistic. Keep each in one split,{redraw} "
            "or accept that with --allow-overlap.\nIf two hospitals use the same ids, put the "
            "hospital's name before each id."
        )


def split(own: list[data.Frame], store: Store, past: lineage.Past, run: Run) -> list[data.Frame]:
    """`own` are the frames of a run that is resumed, and otherwise empty."""
    pictures = {path: got.digest for path, got in store.facts.items() if not got.blank}
    # Split first, so that dropping an unreadable file does not move other frames to another split.
    frames = own or _draw(store, pictures, past, run)
    unreadable = {f.path: store.unreadable[f.path] for f in frames if f.path in store.unreadable}
    if own and unreadable:
        raise InputError(
            f"cannot resume: restore {data.examples(unreadable)}, which cannot be read."
        )
    frames = checks.drop_unreadable(frames, unreadable, run.args.skip_unreadable)
    run.skipped = sorted({*run.skipped, *unreadable, *store.damaged})
    if not own:
        if run.args.refuses_screens:
            decoding.refuse_screens(*store.pictures())
        frames = _keep_test_new(frames, store, pictures, past, run)
    checks.check_splits(frames, run.classes)
    checks.report_doubles(frames + _held_out(run), pictures)
    return frames


def _as_fold(frames: list[data.Frame], fold: int | None, run: Run) -> list[data.Frame]:
    return [replace(f, split="test" if run.folds[f.path] == fold else "train") for f in frames]


def _held_out(run: Run) -> list[data.Frame]:
    return [frame for frame in run.listed if run.args.fold_count and frame.split == "test"]


def _draw(store: Store, pictures: dict[str, int], past: lineage.Past, run: Run) -> list[data.Frame]:
    args, frames = run.args, list(map(replace, inputs.own_part(run)))
    units = splits.units(frames, args.split_by, pictures)
    run.drawn = [name for name in ("val", "test") if not any(f.split == name for f in frames)]
    seen = past.has_seen(frames, store.facts) if "test" in run.drawn else set()
    pairs = list(zip(frames, units, strict=True))
    untested = {unit for frame, unit in pairs if frame.path in seen or past.knows_patient(frame)}
    if args.allow_overlap:
        untested = set()
    elif untested and "test" in run.drawn:
        count = sum(unit in untested for unit in units)
        known = f"{past.name} knows {count} of the {len(frames)} frames, or their patients"
        if args.fold_count or count == len(frames):
            raise InputError(
                f"{known}, so testing on them would be too optimistic. Pass other data or other "
                "starting weights, or accept that with --allow-overlap."
            )
        print(f"{known}. The test split is drawn from the others.")
    if args.fold_names:
        _refuse_copies_in_two_folds(pictures, run)
    elif args.fold_count:
        drawn = splits.draw_folds(frames, args.fold_count, units)
        run.folds = {frame.path: fold for frame, fold in zip(frames, drawn, strict=True)}
    frames = _as_fold(frames, run.fold, run) if run.folds else frames
    data.draw_splits(frames, units, untested)
    return frames


def _refuse_copies_in_two_folds(pictures: dict[str, int], run: Run) -> None:
    first: dict[int, str] = {}
    for path in sorted(run.folds.keys() & pictures.keys()):
        other = first.setdefault(pictures[path], path)
        accepted = run.args.allow_overlap or data.is_published(path)
        if run.folds[other] != run.folds[path] and not accepted:
            raise InputError(
                f"{other} and {path} are the same picture, in two folds. Remove one, or accept "
                "that with --allow-overlap."
            )


def _keep_test_new(
    frames: list[data.Frame], store: Store, pictures: dict[str, int], past: lineage.Past, run: Run
) -> list[data.Frame]:
    """Leave out test frames that the starting model has seen, and copies of the test pictures."""
    allow, test = run.args.allow_overlap, [frame for frame in frames if frame.split == "test"]
    new = past.new_among(test, store.facts, allow) if test else []
    left_out = {frame.path for frame in test} - {frame.path for frame in new}
    # All folds must have the same frames, and copies among those lie in one fold.
    final = _held_out(run) if run.args.fold_count else new
    others = [replace(f, split=None) for f in frames if run.args.fold_count or f.split != "test"]
    if not allow:
        left_out.update(frame.path for frame in data.copies_of_test(final + others, pictures))
    run.copies = sorted(left_out)
    return [frame for frame in frames if frame.path not in left_out]
