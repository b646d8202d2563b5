"""The imports point down, as docs/architecture.md draws them."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

FLOORS = ["base", "runs", "reading", "networks", "grading", "pages", "stages", "command"]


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
    if file.parent.name != "harness":
        return FLOORS.index(file.parent.name)
    return FLOORS.index("command" if file.stem in ("cli", "flags") else "base")


def test_imports_point_down():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 40  # so no cycle
    for file, others in graph.items():
        for other in others:
            assert floor(other) <= floor(file), (file, other)


def test_only_the_hand_over_in_train_looks_up_to_the_tools():
    for name in ("cloe", "data", "metrics", "models", "train"):
        text = (ROOT / f"{name}.py").read_text(encoding="utf-8")
        assert text.count("import_module") == (name == "train") and "from harness" not in text
