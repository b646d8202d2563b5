"""The tables that a run writes."""

import csv
import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import SMALL, column, find_frames, read_json

import ablate
import data
from harness.pages import report
from harness.runs import run_tables


@pytest.mark.parametrize("name", ["=1+1.png", "+a.png", "-a.png", "@a.png", "'=a.png", "'a.png"])
def test_a_formula_stays_text_and_reads_back(name):
    text = run_tables.format_table([{"path": name, "label": 1, "patient": name}])
    assert all(cell[0] not in "=+-@" for cell in np.ravel(list(csv.reader(io.StringIO(text)))))
    Path("table.csv").write_text(text)
    assert find_frames("table.csv") == [data.Frame(os.path.abspath(name), 1, None, name)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_our_own_tables_read_back_whatever_the_names(tiny):
    for i, name in enumerate(["a\nb", "c\rd", os.fsdecode(b"\xe9"), "é"] * 3):
        shutil.move(f"set/{i % 3}/patient_{i % 3}{i:02}.png", f"set/{i % 3}/{name}.png")
    ablate.main(
        f"--data set --split-by image {SMALL} --protocols std-a --seeds 0 --out grid".split()
    )
    run = Path("grid/convnext_tiny-std-a-resizemix-seed0")
    assert "line break" in read_json(run / "metrics.json")["warnings"][0]
    written = run_tables.frames_of(run_tables.read_rows(run / "frames.csv", [0, 1, 2]))
    assert column(written, "path") == column(find_frames("set"), "path")
    assert 'alt="t-SNE' in report.write_report(run).read_text(encoding="utf-8")


def test_any_separator_in_a_cell_is_quoted():
    text = run_tables.format_table([{"a": "a;=1+1", "b": "x\ty", "c": "x|y", "d": 'x"'}])
    assert text == 'a,b,c,d\n"a;=1+1","x\ty","x|y","x"""\n'
