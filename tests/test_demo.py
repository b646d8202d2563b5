"""demo.py."""

import os
import sys
from collections import Counter
from pathlib import Path

from PIL import Image
from support import contents, graded, rows

import demo


def test_soiling_touches_the_stated_shares_and_only_training_labels(monkeypatch):
    graded("set", (100, 100, 100))
    before = contents("set")
    for out in ("a", "b"):
        flags = f"demo.py soil set {out} --soiled 0.5 --moved 0.2 --quality-frames 16"
        monkeypatch.setattr(sys, "argv", flags.split())
        demo.main()
    assert (
        list(contents("a").values()) == list(contents("b").values()) and contents("set") == before
    )
    table = rows("a/frames.csv")
    soiled = Counter(row["split"] for row in table if row["soiled"] == "1")
    assert len(table) == 284 and soiled == {"train": 100, "val": 12, "test": 30}
    moved = [row for row in table if row["label"] != row["original"]]
    assert len(moved) == 20 and {(r["split"], r["soiled"]) for r in moved} == {("train", "1")}
    assert {abs(int(row["label"]) - int(row["original"])) for row in moved} == {1}
    for row in table:
        source = f"set/{row['original']}/{Path(row['path']).name[:11]}.png"
        same = Image.open(source).tobytes() == Image.open(f"a/{row['path']}").tobytes()
        assert same == (row["soiled"] == "0")
    spare = {path.name for path in Path("a/quality").rglob("*.png")}
    assert len(spare) == 16 and not spare & {Path(row["path"]).name for row in table}
    assert len(os.listdir("a/quality/noisy")) == 8
