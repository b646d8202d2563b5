"""From the listed frames to a run's own: readable, each in one split, and the test apart."""

from dataclasses import replace
from typing import NamedTuple

from .. import InputError, data
from ..grading import lineage
from ..reading import checks, decoding, splits, tables
from ..settings import Settings
from . import inputs, resuming
from .stores import Store

Folds = dict[str, int]  # in a cross-validation: each frame's fold, by path


class Split(NamedTuple):
    frames: list[data.Frame]
    folds: Folds
    drawn: list[str]  # the splits that the data does not name
    copies: list[str]  # left out, to keep the test frames new
    skipped: list[str]  # the unreadable files


def check_listed(listing: inputs.Listing, past: lineage.Past, args: Settings) -> Folds:
    """What the list alone shows, before anything is decoded. Gives the folds that a table names."""
    frames, folds = listing.to_split, {}
    if args.folds and args.fold_names:
        names = splits.named_folds(frames, args.folds, args)
        if empty := set(args.fold_names) - set(names):
            raise InputError(
                f"--data has no frames of the fold {min(empty)} in {args.folds}. Add them to "
                "--data, or remove that fold's rows from the table."
            )
        folds = {f.path: args.fold_names.index(n) for f, n in zip(frames, names, strict=True)}
    by_fold = [_as_fold(frames, folds, number) for number in range(len(args.fold_names))]
    # A cross-validation tests its folds, whether or not the data names a test split.
    checks.require_patients(by_fold[0] if by_fold else frames, listing.reading)
    for divided in [listing.frames, *by_fold]:
        if not args.allow_overlap and (shared := checks.overlap(divided)):
            can_redraw = tables.is_table(args.data) and not folds
            redraw = " or pass --columns split= to draw new splits," if can_redraw else ""
            raise InputError(
                f"{shared}.\nThe test metrics would be too optimistic. Keep each in one split,"
                f"{redraw} or accept that with --allow-overlap.\nIf two hospitals use the same "
                "ids, put the hospital's name before each id."
            )
    named = [frame for frame in frames if frame.split == "test"]
    past.require_comparable(named or listing.frames)
    return folds


def as_begun(begun: resuming.Begun, store: Store) -> Split:
    """A resumed run keeps its frames and their splits."""
    if unreadable := store.unreadable_among(begun.frames):
        raise InputError(
            f"cannot resume: restore {data.examples(unreadable)}, which cannot be read."
        )
    return Split(begun.frames, {}, [], [], sorted({*begun.skipped, *store.damaged}))


def split(
    listing: inputs.Listing, folds: Folds, store: Store, past: lineage.Past, args: Settings
) -> Split:
    # Split first, so that dropping an unreadable file does not move other frames to another split.
    frames = list(map(replace, listing.to_split))
    units = splits.units(frames, args.split_by, store.digests())
    drawn = [name for name in ("val", "test") if not any(f.split == name for f in frames)]
    untested = _known_units(frames, units, store, past, args) if "test" in drawn else set()
    if folds:
        _refuse_copies_in_two_folds(store.digests(), folds, args)
    elif args.fold_count:
        numbers = splits.draw_folds(frames, args.fold_count, units)
        folds = {frame.path: number for frame, number in zip(frames, numbers, strict=True)}
    frames = _as_fold(frames, folds, args.fold) if folds else frames
    data.draw_splits(frames, units, untested)

    unreadable = store.unreadable_among(frames)
    frames = checks.drop_unreadable(frames, unreadable, args.skip_unreadable)
    if args.refuses_screens:
        decoding.refuse_screens(*store.pictures())
    copies = _not_new(frames, listing.held_out, store, past, args)
    frames = [frame for frame in frames if frame.path not in copies]
    return Split(frames, folds, drawn, sorted(copies), sorted({*unreadable, *store.damaged}))


def _as_fold(frames: list[data.Frame], folds: Folds, tested: int | None) -> list[data.Frame]:
    return [replace(f, split="test" if folds[f.path] == tested else "train") for f in frames]


def _known_units(
    frames: list[data.Frame], units: list[str], store: Store, past: lineage.Past, args: Settings
) -> set[str]:
    """The units that the starting model knows, and that a drawn test split must avoid."""
    seen, pairs = past.has_seen(frames, store.facts), zip(frames, units, strict=True)
    known = {unit for frame, unit in pairs if frame.path in seen or past.known_patient(frame)}
    if args.allow_overlap or not known:
        return set()
    count = sum(unit in known for unit in units)
    problem = f"{count} of the {len(frames)} frames, or their patients, are not new to {past.name}"
    if args.fold_count or count == len(frames):
        raise InputError(
            f"{problem}, so testing on them would be too optimistic. Pass other data or other "
            "starting weights, or accept that with --allow-overlap.\nIf they are other people with "
            "the same ids, pass --new-patients."
        )
    print(f"{problem}. The test split is drawn from the others.")
    if not seen:
        print("  If they are other people with the same ids, pass --new-patients.")
    return known


def _refuse_copies_in_two_folds(digests: dict[str, int], folds: Folds, args: Settings) -> None:
    first: dict[int, str] = {}
    for path in sorted(folds.keys() & digests.keys()):
        other = first.setdefault(digests[path], path)
        if folds[other] != folds[path] and not (args.allow_overlap or data.is_published(path)):
            raise InputError(
                f"{other} and {path} are the same picture, in two folds. Remove one, or accept "
                "that with --allow-overlap."
            )


def _not_new(
    frames: list[data.Frame],
    held_out: list[data.Frame],
    store: Store,
    past: lineage.Past,
    args: Settings,
) -> set[str]:
    """The test frames that the starting model has seen, and the copies of the test pictures."""
    test = [frame for frame in frames if frame.split == "test"]
    new = past.new_among(test, store.facts) if test else []
    if args.allow_overlap:
        return set()
    # All folds must have the same frames, and copies among those lie in one fold.
    final = held_out if args.fold_count else new
    others = [replace(f, split=None) for f in frames if args.fold_count or f.split != "test"]
    copies = data.copies_of_test(final + others, store.digests())
    seen = {frame.path for frame in test} - {frame.path for frame in new}
    return seen | {frame.path for frame in copies}
