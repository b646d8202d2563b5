"""From the paths in a table to files on this disk."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import normalize
from warnings import warn

from .. import InputError, data
from . import videos

_Rows = list[tuple[int, dict[str, str]]]


def find_files(table: Path, rows: _Rows, root: Path, moved_to: Path | None, search: bool) -> None:
    """Rewrite each row's `path` as this disk has it. `search` seeks bare names in subfolders."""
    if moved_to:
        follow_move(table, [row for _, row in rows], moved_to)
    by_name, deeper = cache(_files_by_name), []
    for line, row in rows:
        written = row["path"]
        row["path"] = _find_file(root, written, by_name, search, f"{table}, line {line}")
        if _is_bare(written) and os.path.dirname(row["path"]) not in ("", os.path.abspath(root)):
            deeper.append(f"{written} as {row['path']}")
    if deeper:
        print(f"  {len(deeper)} name(s) were found in subfolders, such as {deeper[0]}")


def _is_bare(written: str) -> bool:
    return not re.search(r"[/\\]", written)


def _find_file(
    root: Path,
    written: str,
    by_name: Callable[[str], dict[str, list[str]]],
    search: bool,
    where: str,
) -> str:
    """A cell's path as this disk has it, with the suffix that the cell may have left out."""
    path = _spelling(root, written)
    if videos.timed(locate(root, path)):
        video, _, seconds = written.rpartition("#t=")
        return f"{_find_file(root, video, by_name, search, where)}#t={seconds}"
    folder, name = os.path.split(locate(root, path))
    has_suffix = data.is_image(name) or videos.is_video(name)
    is_complete = has_suffix and not (search and _is_bare(path))
    if is_complete or os.path.isfile(os.path.join(folder, name)):
        return path
    fitting = by_name(folder).get(name, [path])
    if len(fitting) > 1:
        raise InputError(f"{where}: {name} could be {data.examples(fitting)}. Write it in full.")
    return fitting[0]


def _files_by_name(folder: str) -> dict[str, list[str]]:
    """The images in and below a folder, or else the videos, by name with and without the suffix."""
    images: dict[str, list[str]] = {}
    clips: dict[str, list[str]] = {}
    for inner, names in data.walk(folder) if os.path.isdir(folder) else ():
        for name in (name for name in names if data.is_image(name) or videos.is_video(name)):
            found = images if data.is_image(name) else clips
            for key in (name, os.path.splitext(name)[0]):
                found.setdefault(normalize("NFC", key), []).append(os.path.join(inner, name))
    return clips | images


def follow_move(table: Path, rows: list[Any], folder: Path) -> None:
    """Replace one leading part of the absolute paths that lead nowhere by `folder`.

    It is the same part for all of them. Row by row, a lost p7/001.png could become p9/001.png.
    """
    absolute = [row for row in rows if re.match(r"[/\\]|[A-Za-z]:[/\\]", row["path"])]
    present = {row["path"] for row in absolute if _is_there(folder, row["path"])}
    lost = [row for row in absolute if row["path"] not in present]
    new = os.path.join(os.path.abspath(folder), "")
    if present:  # so the table has not moved, and any other file is missing
        if len(absolute) == len(rows) and not any(path.startswith(new) for path in present):
            warn(f"--images is not used for {table}, whose paths lead to files as they are written")
        return
    paths = [row["path"].replace("\\", "/") for row in lost]
    common = os.path.commonprefix(paths)
    found = {}  # for each leading part, the files that it would lead to
    for old in (common[: slash.end()] for slash in re.finditer("/", common)):
        moved = {new + path.removeprefix(old) for path in paths}
        found[old] = {os.path.normpath(path) for path in moved if _is_there(folder, path)}
    best = [old for old in found if 0 < len(found[old]) == max(map(len, found.values()))]
    if not best:
        if lost:
            print(f"  {len(lost)} path(s) do not exist, and their files were not found in {new}")
        return
    if any(found[old] != found[best[0]] for old in best):
        raise InputError(
            f"{table}: --images {folder} could stand for {best[0]} or for {best[-1]} in its paths. "
            "Correct the paths in the table."
        )
    print(f"  {len(lost)} path(s) do not exist, so {best[0]} is replaced by {new}")
    for row in lost:
        for column in ("path", "procedure"):  # a procedure is often its video's path
            if (cell := (row.get(column) or "").replace("\\", "/")).startswith(best[0]):
                row[column] = os.path.normpath(new + cell.removeprefix(best[0]))


def _is_there(root: Path, written: str) -> bool:
    file = re.sub(r"#t=[\d.]+$", "", written)
    return any(os.path.isfile(locate(root, _spelling(root, path))) for path in {written, file})


def _spelling(root: Path, written: str) -> str:
    """The path as this disk spells it, which may differ in slashes, accents and a suffix's case."""
    plain = written.replace("\\", "/")
    usual = normalize("NFC", plain)
    stem, suffix = os.path.splitext(usual)
    cases = (stem + suffix.upper(), stem + suffix.lower())
    forms = [written, plain, usual, normalize("NFD", plain), *cases]
    return next((form for form in forms if os.path.exists(locate(root, form))), usual)


def locate(root: Path, written: str) -> str:
    return os.path.abspath(os.path.join(root, written))


def below(root: Path, path: str) -> list[str]:
    """The folders between `root` and a file, or none if the file lies elsewhere."""
    start = os.path.join(os.path.abspath(root), "")
    return path[len(start) :].split(os.sep)[:-1] if path.startswith(start) else []


def by_ending(paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths under each of their `endings`."""
    found = defaultdict(list)
    for path in paths:
        for ending in endings(path):
            found[ending].append(path)
    return found


def endings(path: str) -> list[str]:
    """From the whole path to its last name alone."""
    names = normalize("NFC", path).split(os.sep)
    return [os.sep.join(names[start:]) for start in range(len(names))]
