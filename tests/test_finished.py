"""Finished work stays right, and moved or very large inputs are coped with."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import (
    SMALL,
    assert_refused,
    checkpoint,
    cli,
    drawn,
    find_frames,
    picture,
    read_json,
    rows,
)

from grader import Grader
from harness import terminal
from harness.reading import decoding, videos
from harness.runs import run_tables

PLAIN = f"--stage mes {SMALL} --protocol std-a --lr 0.03"


def test_one_missing_file_is_not_given_another_sites_picture():
    paths = [picture("site1/a.png").resolve(), Path("site1/b.png").resolve()]
    picture("site2/b.png")
    Path("t.csv").write_text("\n".join(["path,label", *(f"{path},1" for path in paths)]))
    with pytest.warns(match="--images is not used"):
        found = find_frames("t.csv", images=Path("site2"))
    assert [Path(frame.path) for frame in found] == paths


def test_a_key_that_was_sorted_apart_is_refused_and_an_older_one_reads(tiny, capsys):
    cli("--stage review --data set --frames 9")
    key, line = rows("runs/review/key.csv"), f"--stage eval --checkpoint {checkpoint('m.pt')}"

    def grade(ids):
        table = [row | {"id": id_} for row, id_ in zip(key, ids, strict=True)]
        Path("key.csv").write_text(run_tables.format_table(table))
        Path("g.csv").write_text("\n".join(["path,label", *(f"{id_},1" for id_ in ids)]))
        return f"{line} --data g.csv --key key.csv --out e"

    assert_refused(grade([row["id"] for row in key[1:] + key[:1]]), capsys, "sorted apart")
    cli(grade([row["id"][:-2] for row in key]))
    assert {row["path"] for row in rows("e/predictions.csv")} == {row["path"] for row in key}


def test_a_model_keeps_its_share(tiny):
    cli(f"{PLAIN} --data set --share 0.4 --out run")
    cli(f"--stage predict --checkpoint {shutil.copy('run/model.pt', '.')} --data set --out p")
    assert read_json("p/config.json")["share"] == Grader("model.pt").share == 0.4


def test_a_timecode_track_hides_no_cut():
    import av

    with av.open("v.mov", "w", options={"movflags": "faststart"}) as file:
        file.metadata["timecode"] = "01:00:00:00"
        stream = file.add_stream("mjpeg", rate=10, width=96, height=96, pix_fmt="yuvj420p")
        for image in drawn(60):
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
    with av.open("v.mov") as file:
        assert file.streams.data
        ends = [p.pos + p.size for p in file.demux(video=0) if p.size]
    Path("v.mov").write_bytes(Path("v.mov").read_bytes()[: ends[29]])
    with pytest.raises(ValueError, match="cut short"):
        list(videos.read_video("v.mov", 2))


def test_large_pictures_are_reduced_as_they_arrive(tiny, monkeypatch):
    events, real = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: events.append(-1) or real(*args))
    large = drawn(1)[0].resize((3840, 2160))
    Grader(checkpoint("model.pt"))(events.append(1) or large for _ in range(6))
    assert max(itertools.accumulate(events)) == 2


@pytest.mark.parametrize("flag", ["--frames-per-procedure", "--folds", "--fps"])
def test_an_absurd_number_is_refused_at_once(flag, tiny, capsys):
    assert_refused(f"{PLAIN} --data set {flag} 1000000000", capsys, flag, "1000")


def test_a_full_disk_names_the_page_and_leaves_no_key(tiny, monkeypatch, capsys):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 30_000:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert_refused("--stage review --data set --out page", capsys, "review.html", "No space")
    cli("--stage review --data set --out page --overwrite")
    assert len(rows("page/key.csv")) == 60


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert terminal.quoted("--data", "C:\\my frames") == '--data "C:\\my frames"'


def test_a_failed_export_is_one_line(tiny, monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.onnx.OnnxExporterError("pages of advice")

    monkeypatch.setattr(torch.onnx, "export", fail)
    said = assert_refused(f"--stage export --checkpoint {checkpoint('m.pt')}", capsys, "resnet18")
    assert "pages" not in said
