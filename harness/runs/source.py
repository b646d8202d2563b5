"""Which code a run was made with, so that no result mixes two versions of it unasked."""

import ast
import hashlib
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from .. import InputError, __version__, data

_FIVE = ("cloe.py", "data.py", "metrics.py", "models.py", "train.py")
_MIXED = "two versions of the code trained"
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def digest(text: str) -> str:
    """Of Python source without its comments, docstrings and layout."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


@cache  # a process goes on with the code that it began with, whatever is edited meanwhile
def current() -> dict[str, Any]:
    """`code` in config.json."""
    root = Path(__file__).parents[2]
    paths = [*(root / name for name in _FIVE), *sorted(root.glob("harness/**/*.py"))]
    digests = {
        path.relative_to(root).as_posix(): digest(path.read_text(encoding="utf-8"))
        for path in paths
        if path.name != "wheel_init.py"  # an installation has it elsewhere
    }
    return {"version": __version__, "digests": digests}


def _changes(code: dict[str, Any]) -> list[str]:
    """How a run's `code` differs from today's: by its version, or else in these files."""
    if code["version"] != current()["version"]:
        return [f"the version (then {code['version']}, now {current()['version']})"]
    then, now = code["digests"], current()["digests"]
    return sorted(name for name in then | now if then.get(name) != now.get(name))


def _refusal(other: Path, changes: list[str]) -> InputError:
    return InputError(
        f"the code has changed since {other} began: {data.examples(changes, 9)}.\nChoose "
        "another --out, so that no result mixes the two versions. To mix them, or if the change "
        "cannot affect training, pass --allow-new-code."
    )


def check_joining(other: Path, config: dict[str, Any], allow: bool) -> None:
    """Before a fold or a run is added beside `other`, whose config.json is `config`."""
    changes = _changes(config["code"]) or _changes(config.get("resumed_with", config["code"]))
    if changes and not allow:
        raise _refusal(other, changes)
    if changes:
        warnings.warn(f"{_MIXED} these runs. The versions differ in {data.examples(changes, 9)}")


def check_resuming(folder: Path, config: dict[str, Any], allow: bool) -> None:
    """Only an edit of the five files needs the flag. An upgrade does not."""
    changes = _changes(config.get("resumed_with", config["code"]))
    if set(changes) & set(_FIVE) and not allow:
        raise _refusal(folder, changes)
    if changes := _changes(config["code"]) or changes:
        warnings.warn(f"{_MIXED} this run. The versions differ in {data.examples(changes, 9)}")
