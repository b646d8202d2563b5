"""What --data names, as a list of frames: folders as people keep them, and patients in paths."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import repeat
from pathlib import Path
from typing import Any
from warnings import warn

from .. import InputError, data
from ..settings import Settings
from . import label_advice, labels, layouts, locating, raters, rows, splits, tables, videos

examples = data.examples


def find_frames(reading: tables.Reading, with_videos: bool = False) -> list[data.Frame]:
    """The frames of --data, a folder, a table or one image, and of --grades, sorted by path."""
    args = reading.args
    # Grades that are names must be known to be found. Numbers count as confirmed only by --classes.
    named = args.classes and isinstance(args.classes[0], str)
    classes = args.classes if named or "classes" in args.given else None
    suffixes = data.IMAGE_SUFFIXES.union(videos.VIDEO_SUFFIXES if with_videos else ())
    sources = [args.data, *(args.grades or ())]
    frames, *further = (_list_source(source, classes, suffixes, reading) for source in sources)
    if further:
        common = os.path.commonpath([source.resolve().parent for source in sources])
        for source, listed in zip(sources, [frames, *further], strict=True):
            if "split" not in (args.columns or {}):
                _split_by_name(os.path.relpath(source.resolve(), common), listed)
        frames = raters.join(frames, args.data, further)
    frames = raters.with_labels(frames, classes, args.labelled, args.combine)
    if args.folds and not args.fold_count and args.fold is not None:
        splits.apply_fold(frames, args.folds, args.fold, args)
    return frames


def _split_by_name(name: str, frames: list[data.Frame]) -> None:
    """Of several tables, those like eyes_train.csv and test/labels.csv are those splits."""
    for rater in {rater for frame in frames for rater in raters.grades_of(frame)}:
        name = name.replace(f"grades-{rater}-", "")  # a review page's download, as from Val
    loose = [frame for frame in frames if not frame.split]
    if loose and (split := layouts.split_within(name)):
        print(f"By its name, {name} is the {split} split.")
        for frame in loose:
            frame.split = split


def _list_source(
    path: Path, classes: labels.Classes, suffixes: set[str], reading: tables.Reading
) -> list[data.Frame]:
    if not videos.exists(path):
        raise FileNotFoundError(f"--data {path}: no such file or folder. Check the path.")
    args, root = reading.args, reading.root(path)
    of_views = args.labelled and classes == data.QUALITY_CLASSES

    def read(classes: labels.Classes) -> list[data.Frame]:
        if path.is_dir():
            return _frames_in_folder(path, classes, suffixes, reading)
        if tables.is_table(path):
            need = "view" if of_views else "label" if args.labelled else "path"
            return rows.frames_in_table(path, need, classes, reading)
        if (data.suffix(path) in suffixes or videos.timed(str(path))) and not args.labelled:
            return [data.Frame(os.path.abspath(path))]
        raise InputError(
            f"--data {path} is unsupported: pass a folder of frames or a .csv table, or one image "
            "or video (MP4, AVI, MOV, MKV, MPEG or WMV) to --stage predict. Unpack archives, and "
            "convert other files."
        )

    frames = _clean_or_noisy(read, path, reading) if of_views else read(classes)
    if not frames:
        remedy = "Pass JPEG, PNG, BMP, TIFF or WebP files" if path.is_dir() else "Add its rows"
        raise InputError(f"--data {path} holds no images. {remedy}.")
    columns = reading.columns.get(path, {})
    if args.patient_pattern or columns.get("patient") != "":
        _find_patients(frames, root, reading)
    if args.labelled:
        _warn_of_unread_folders(frames, root, columns)
    for frame in frames:
        if timed := videos.timed(frame.path):
            frame.procedure = frame.procedure or timed[0]
    return sorted(frames, key=lambda frame: videos.file_and_time(frame.path))


def _clean_or_noisy(
    read: Callable[..., list[data.Frame]], path: Path, reading: tables.Reading
) -> list[data.Frame]:
    """Frames for the quality stage: named clean and noisy, or else scored on the BBPS."""
    try:
        return read(data.QUALITY_CLASSES)
    except ValueError as unnamed:
        try:
            frames = read([f"{word}{n}" for word in ("", "bbps ", "bbps") for n in range(10)])
        except ValueError:
            raise unnamed from None
        given = {g for frame in frames for g in (frame.label, *raters.grades_of(frame).values())}
        if not {str(score)[-1] for score in given - {None}} <= set("0123"):
            raise
    names = reading.label_headers or [path.resolve().name, *map(str, given)]
    if not re.search("(?i)bbps|boston", " ".join(names)):
        numbers = sorted({int(str(score)[-1]) for score in given - {None}})
        other = "If another column rates the view, name it with --columns view=HEADER.\n"
        raise InputError(
            f"--stage quality needs frames that are labelled clean or noisy, and {path} has "
            f"numbers under the name {names[0]!r}. Grades of disease are for --stage mes.\n"
            f"{'' if path.is_dir() else other}If the numbers rate the view, replace each VIEW by "
            f"clean or noisy in: {label_advice.recode_flag(numbers, reading, repeat('VIEW'))}"
        )
    print("The labels are bowel preparation (BBPS) scores: 0 and 1 are noisy, and 2 and 3 clean.")
    sides = {score: "clean" if str(score)[-1] in "23" else "noisy" for score in given}
    for frame in frames:
        frame.label, grades = sides[frame.label], raters.grades_of(frame)
        grades |= {rater: sides[score] for rater, score in grades.items()}
    return frames


# Folders


def _files_in_folder(
    root: Path, suffixes: set[str]
) -> tuple[dict[tuple[str, ...], list[str]], str]:
    """The images, by their folders below `root`, and a hint about any table that lies there."""
    images = defaultdict(list)
    sheets, others = [], []
    for folder, names in data.walk(os.path.abspath(root)):
        parts = Path(os.path.relpath(folder, root)).parts
        for name in names:
            if data.suffix(name) in suffixes:
                images[parts].append(os.path.join(folder, name))
            elif data.suffix(name) in (".csv", ".tsv", ".xlsx"):
                sheets.append(os.path.join(root, *parts, name))
            elif data.suffix(name) not in tables.PAPERWORK_SUFFIXES:
                others.append(os.path.join(folder, name))
    if others:
        warn(
            f"{len(others)} unsupported file(s) are left out: {examples(sorted(others))}. Export "
            "them as PNG or JPEG frames. To train on videos, put them in a folder that has no "
            "images."
        )
    hint = f"\nIf the labels are in {examples(sorted(sheets))}, pass that as --data."
    return images, hint if sheets else ""


def _frames_in_folder(
    root: Path, classes: labels.Classes, suffixes: set[str], reading: tables.Reading
) -> list[data.Frame]:
    args, labelled = reading.args, reading.args.labelled
    found, hint = _files_in_folder(root, suffixes)
    images: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for parts, paths in found.items():
        recoded = tuple(labels.recoded(name, args, is_folder=True) for name in parts)
        reading.recoded.update(zip(parts, recoded, strict=True))
        if all(recoded):
            images[recoded] += paths
        else:
            print(f"--recode leaves out {os.path.join(root, *parts)}, with {len(paths)} file(s).")
    unlabelled = [data.Frame(p, split=data.split_of(k)) for k, own in images.items() for p in own]
    levels = {parts: layouts.levels(parts) for parts in images}
    depths = layouts.grade_depths(images, classes)
    if len(depths) > 1 and not labelled:
        return unlabelled
    if len(depths) > 1:
        outer, inner, *_ = map(examples, depths.values())
        raise InputError(
            f"{root}: the grades could be the folders {outer}, or {inner} inside them. Name the "
            f"grade folders Mayo 0, Mayo 1 and so on, and move other folders out.{hint}"
        )
    depth = min(depths, default=0)

    frames, parents, with_classes = [], set(), set()
    strays, spare = Counter[str](), Counter[str]()
    for parts, paths in images.items():
        name = levels[parts][depth] if len(levels[parts]) > depth else ""
        label = data.parse_label(name, classes)
        if label is None and labelled:
            for path in paths:
                is_spare = any(data.is_spare(folder, path) for folder in parts)
                (spare if is_spare else strays)[name or "".join(parts[-1:])] += 1
            if set(levels[parts][depth + 1 :]) & set(depths.get(depth, ())):
                with_classes.add(name)
            continue
        above = levels[parts][:depth]
        split = data.split_of(parts) or layouts.split_within("/".join(above))
        frames += [data.Frame(path, label, split) for path in paths]
        if label is not None:
            parents.add("/".join(name for name in above if not layouts.split_within(name)))
    if (strays or spare) and not frames:
        raise InputError(_no_class_folders(root, found, levels, reading) + hint)
    if loose := strays.pop("", 0):
        warn(f"{loose} image(s) lie directly in {root}, so they have no grade and are left out")
    if strays:
        listing = examples((f"{name} ({count} images)" for name, count in strays.items()), 30)
        places = ["SPLIT" if name in with_classes else "GRADE" for name in strays]
        remedy = label_advice.how_to_recode(strays, reading, places)
        if "GRADE" not in places:
            remedy = f"Say what each is: {label_advice.recode_flag(strays, reading, places)}"
        if "SPLIT" in places:
            remedy += "\nReplace SPLIT by train, val or test, or by nothing to leave a folder out."
        raise InputError(
            f"{root} has folders of images beside its class folders: {listing}.\n{remedy}"
        )
    if spare:
        print(f"{spare.total()} images of the published set are not for this task.")
    if depths and not classes and _unlikely_grades(depths[depth], parents, root):
        if not labelled:
            return unlabelled
        names = sorted(depths[depth], key=int)
        remedy = "list them in --classes"
        if args.classes:  # a checkpoint's, which the flag may only repeat
            remedy = f"confirm that with --classes {','.join(map(str, args.classes))}"
        raise InputError(
            f"{root}: the folders {names[0]} to {names[-1]} look like patients or visits, and not "
            f"like grades. If they are grades, {remedy}. If one is a code, such as 99, explain it "
            f"with --recode.{hint}"
        )
    if labelled and depths:
        seen = dict.fromkeys(depths[depth], "a folder")
        if problem := label_advice.odd_values(root, seen, classes, reading):
            raise InputError(problem)
    if labelled and len(parents) > 1 and not all(re.search(data.PATIENT, p) for p in parents):
        warn(
            f"the class folders in {examples(sorted(parents))} are treated as one set. If those "
            "are splits, name them train, val and test; if they are patients, check "
            "--patient-pattern."
        )
    return frames


def _unlikely_grades(names: list[str], parents: set[str], root: Path) -> bool:
    """Whether folders with bare numbers more probably count patients or visits."""
    if not all(map(str.isdigit, names)):
        return False
    lowest, highest = min(map(int, names)), max(map(int, names))
    above = " ".join([root.resolve().name, *parents])
    return (
        highest > (5 if lowest else 10)  # a scale that starts at 0 may be longer
        or (lowest > 0 and (len(parents) > 1 or names[0].startswith("0")))
        or re.search(r"(?i)\b(patient|subject|visit|case)s\b", above) is not None
    )


def _no_class_folders(
    root: Path, written: Iterable[Any], levels: dict[Any, list[str]], reading: tables.Reading
) -> str:
    seen = examples((os.path.join(root, *parts) for parts in written), 5)
    names = sorted({folders[-1] for folders in levels.values() if folders})
    if not names:
        return (
            f"the images in {root} lie in no class folder, so they have no labels. Put them in a "
            "folder for each class, or grade them with --stage predict."
        )
    if classes := reading.args.classes:
        return (
            f"{root} has no folders named {examples(classes, 9)}. Its images are in {seen}.\n"
            "Check that the --stage or --checkpoint is for this data, and for these folders.\n"
            + label_advice.how_to_recode(names[:30], reading)
        )
    return (
        f"{root} has no folders named as grades (0, Mayo 1). Its images are in {seen}.\n"
        f"If the folders {' and '.join(map(repr, names[:10]))} are grades, list them in order "
        "as --classes LOWEST,...,HIGHEST. Leave out any other with --recode NAME=\n"
        "Clean and noisy frames are for --stage quality, and unlabelled ones for --stage predict."
    )


def _warn_of_unread_folders(frames: list[data.Frame], root: Path, columns: tables.Columns) -> None:
    """Folders outside a table's own give no splits or patients, though they may look as if."""
    start = os.path.join(os.path.abspath(root), "")
    outside = [frame for frame in frames if not frame.path.startswith(start)]
    common = Path(os.path.dirname(os.path.commonprefix([frame.path for frame in outside])))
    for frame in outside:
        folders = locating.below(common, frame.path)
        split = not frame.split and "split" not in columns and data.split_of(folders)
        unknown = not frame.patient and "patient" not in columns
        if split or (unknown and re.search(data.PATIENT, "/".join(folders))):
            warn(
                f"the folders of {frame.path} give no split or patient, since they lie outside "
                f"{start}. To read them, pass --images {common}, or move the table there."
            )
            return


# Patients


def patient_by(pattern: str, path: str, args: Settings) -> str | None:
    """The patient that a --patient-pattern would find for one of the frames of --data."""
    found = _search(re.compile(pattern), path, tables.Reading(args).root(args.data))
    return found and next(filter(None, found.groups()), found[0])


def _search(pattern: re.Pattern[str], path: str, root: Path) -> re.Match[str] | None:
    inside = path.removeprefix(os.path.abspath(root) + os.sep).replace(os.sep, "/")
    return pattern.search(os.path.basename(videos.file_and_time(path)[0])) or pattern.search(inside)


def _find_patients(frames: list[data.Frame], root: Path, reading: tables.Reading) -> None:
    """Fill in patients from file names, or else from the folders below `root`."""
    given = reading.args.patient_pattern
    try:
        pattern = re.compile(given or data.PATIENT)
    except re.error as error:
        raise InputError(f"--patient-pattern: {error}. Pass a regular expression.") from None
    use_folders = not any(frame.patient for frame in frames)  # not if a table has the column
    example, longer_ids = "", defaultdict(set)
    for frame in (frame for frame in frames if given or not frame.patient):
        name = os.path.basename(videos.file_and_time(frame.path)[0])
        found = _search(pattern, frame.path, root) if given else pattern.search(name)
        if not found and not given and use_folders:
            found = pattern.search("/".join([*locating.below(root, frame.path), name]))
        if found:
            frame.patient = reading.spelt("patient", next(filter(None, found.groups()), found[0]))
            example = example or f"{frame.patient} in {found.string}"
            longer_ids[frame.patient].add(_longer_id(found))
        elif given:
            raise InputError(
                f"--patient-pattern finds no patient in {frame.path}. Pass a pattern that also "
                "matches this file's name, or its path below --data."
            )
    if example:
        print(f"Patients are read from the paths below {os.path.abspath(root)}, as {example}")
    if not given and (merged := [sorted(ids) for ids in longer_ids.values() if len(ids) > 1]):
        warn(
            f"{examples(merged[0])} are read as one patient. If they are several, pass a pattern "
            r"for the whole id, such as --patient-pattern 'patient_(\d+[_-]\d+)'"
        )


def _longer_id(found: re.Match[str]) -> str:
    """A patient's id with the numbers that follow it, which may be part of it."""
    numbers = re.match(r"([_-]\d+)*", found.string[found.end() :])
    assert numbers
    rest = found.string[found.end() + numbers.end() :]
    is_year = re.search(r"\D20[0-3]\d$", found[0])
    if re.fullmatch(r"\.\w+", rest) and not is_year:  # a name's last number counts the frames
        return found[0] + numbers[0].removesuffix(numbers[1] or "")
    return found[0] + numbers[0]
