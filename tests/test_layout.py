"""The harness's imports point down, as docs/architecture.md draws them."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

FLOORS = ["reading", "networks", "grading", "pages"]
BASE = {"baseline", "devices", "run_tables", "runs", "same_run", "settings", "terminal"}


def imports():
    """For each file of the harness, the others that it imports."""
    graph = {}
    for file in (ROOT / "harness").rglob("*.py"):
        graph[file] = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                start = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                named = [start, *(start / alias.name for alias in node.names)]
                graph[file] |= {path.with_suffix(".py") for path in named}
    return {file: others & graph.keys() for file, others in graph.items()}


def floor(file):
    if file.parent.name in FLOORS:
        return FLOORS.index(file.parent.name)
    return -1 if file.stem in BASE else len(FLOORS)


def test_imports_point_down_and_no_command_passes_through_the_released_names():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 40  # so no cycle
    for file, others in graph.items():
        for other in others:
            assert floor(other) <= max(floor(file), 0), (file, other)
            assert other.stem != "released"
