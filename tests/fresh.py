"""Other processes for the tests. They are forked from one that has imported torch, and no more.

This file imports nothing of the project, so that a copy of the project can run in them.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
multiprocessing.set_forkserver_preload(["pytest", "torchvision", "torch._dynamo"])


def _enter(folder, environment, function, args):
    os.chdir(folder)
    os.environ |= environment
    sys.stdout = sys.stderr = open("output.txt", "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    function(*args)


def process(function, *args):
    """Call a function in another process. Returns the exit code, and what it printed."""
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    other = context.Process(target=_enter, args=(os.getcwd(), dict(os.environ), function, args))
    other.start()
    other.join()
    return other.exitcode, Path("output.txt").read_text(encoding="utf-8")


def _run_script():
    sys.path = [
        os.getcwd(),
        *(path for path in sys.path if Path(path) not in (ROOT, ROOT / "tests")),
    ]
    runpy.run_path("script.py", run_name="__main__")


def python(script):
    """What a script prints. It can import the current folder's files, but not the project's."""
    Path("script.py").write_text(script, encoding="utf-8")
    code, said = process(_run_script)
    assert code == 0, said
    return said
