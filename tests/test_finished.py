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
    contents,
    find_frames,
    interrupted,
    picture,
    read_json,
    rows,
)
from test_procedure_labels import MES, record, reports  # noqa: F401
from test_review import on_page
from test_videos import drawn

from grader import Grader
from harness import terminal
from harness.networks import frozen
from harness.reading import decoding, videos
from harness.runs import run_tables

PLAIN = f"--stage mes {SMALL} --protocol std-a --lr 0.03"


def test_a_finished_cross_validation_keeps_its_held_out_result(reports, capsys):  # noqa: F811
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    cli(line := f"{MES} --quality {judge} --tau 0 --folds 2 --out cv --resume")
    before, table, video = contents("cv"), Path("reports.csv").read_text(), Path("videos/0/0.mp4")
    Path("reports.csv").write_text(table.replace("0.mp4,0,p0", "0.mp4,2,p0"))
    assert_refused(line, capsys, "another label")
    Path("reports.csv").write_text(table)
    kept = video.read_bytes()
    record(video, 2, 77)
    assert_refused(line, capsys, "named test split", "0.mp4")
    video.write_bytes(kept)
    cli(line)
    checkpoint(judge, classes=["noisy", "clean"], stage="quality", temperature=2.0)
    assert_refused(line, capsys, "--quality")
    assert contents("cv") == before


def test_timed_rows_of_a_procedure_have_real_digests(reports, monkeypatch, capsys):  # noqa: F811
    Path("reports.csv").write_text(Path("reports.csv").read_text().replace(".mp4", ".mp4#t=2"))
    monkeypatch.setattr(frozen, "_WARM_UP_FRAMES", 0)
    line = f"{MES} --procedure-labels --out run --resume"
    interrupted(line, monkeypatch, capsys)
    assert min(map(abs, read_json("run/digests.json"))) > 2**32
    record("videos/0/9.mp4", 0, 77)
    assert_refused(line, capsys, "pixels differ", "9.mp4")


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


@pytest.mark.parametrize("more", ["", "--folds 2"])
def test_a_run_resumes_and_is_reviewed_after_its_files_have_moved(more, tiny, monkeypatch, capsys):
    cli(f"{PLAIN} --data set {more} --out whole")
    interrupted(
        f"{PLAIN} --data set {more} --out run", monkeypatch, capsys, epoch=2 + 2 * bool(more)
    )
    shutil.move("set", "moved")
    cli(f"{PLAIN} --data moved {more} --out run --resume --images moved")
    want = [
        row | {"path": row["path"].replace("/set/", "/moved/")}
        for row in rows("whole/predictions.csv")
    ]
    assert rows("run/predictions.csv") == want
    cli("--stage review --data whole --images moved --no-hide-names")
    assert {frame["path"] for frame in on_page()} <= {row["path"] for row in want}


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
