"""Which code a run was made with, so that a study never mixes two versions of it."""

import ast
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from .. import __version__

_FIVE = ("cloe.py", "data.py", "metrics.py", "models.py", "train.py")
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


def changed_since(config: dict[str, Any]) -> list[str]:
    """The files that differ from a run's. What a run did not record is not compared."""
    now = current()["digests"]
    then = config.get("code", {}).get("digests", now)
    return sorted(name for name in then | now if then.get(name) != now.get(name))
