"""Videos as real recorders write them."""

import io
import multiprocessing
import os
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import checkpoint, cli, drawn, rows

import data
from grader import Grader
from harness.reading import decoding, playback, videos

EVEN = [i / 2 for i in range(12)]


def numbered(i):
    """Two octal digits as grey blocks, over noise that gives a packet its usual size."""
    pixels = np.random.default_rng([i, 1]).integers(0, 255, (96, 128, 3), np.uint8)
    pixels[:16, :16], pixels[:16, 16:32] = 32 * (i // 8), 32 * (i % 8)
    return Image.fromarray(pixels)


def number(picture):
    return sum(unit * round(picture.getpixel((x, 8))[1] / 32) for unit, x in ((8, 8), (1, 24)))


def record(file, form, codec="mpeg4", stamp=None, planes=None, count=60):
    """Ten frames a second. Frame i shows its number, and `stamp` gives its time, in frames."""
    with av.open(file, "w", format=form, options={"avoid_negative_ts": "disabled"}) as container:
        stream = container.add_stream(codec, rate=10)
        stream.gop_size = 1 if stamp else 12
        packets = []
        for i in range(count):
            frame = av.VideoFrame.from_image(numbered(i))
            frame = frame if planes is None else av.VideoFrame.from_ndarray(planes, "yuv420p")
            if not i:
                stream.width, stream.height = frame.width, frame.height
            frame.pts, frame.time_base = i, Fraction(1, 10)
            packets += stream.encode(frame)
        for i, packet in enumerate(packets + stream.encode()):
            if stamp:
                packet.pts, packet.dts = stamp(i), i - 50_000 * (form == "matroska")
            container.mux(packet)
    return file


def seek(path, frames):
    """What one reader gives for the times of these frames, starting with a seek to the first."""
    reader = videos.Reader()
    found = (reader.frame_at(path, time) for time, _ in frames)
    return [(time, number(picture)) for time, picture in found]


def read(path, fps=2):
    """Each frame's time and number."""
    frames = videos.read_video(path, fps)
    return [(t, number(picture)) for t, picture in frames]


@pytest.mark.parametrize(
    "name, form, codec",
    [
        ("v.mpg", "mpeg", "mpeg2video"),
        ("v.ts", "mpegts", "libx264"),
        ("v.wmv", "asf", "wmv2"),
        ("v.mp4", "avi", "libx264"),
        ("v.avi", "mpegts", "mpeg2video"),
    ],
)
def test_containers_are_known_by_their_contents(name, form, codec):
    want = [(t, 10 * t) for t in EVEN]
    assert read(record(name, form, codec)) == want and seek(name, want[8:]) == want[8:]


@pytest.mark.parametrize(
    "form, stamp, times",
    [
        ("matroska", lambda i: i + 36_000 * (i == 20), EVEN),  # one stray stamp, either way
        ("matroska", lambda i: 36_000 * (i != 20) + i, EVEN),
        ("matroska", lambda i: i % 25, EVEN),  # the clock starts again
        ("matroska", lambda i: min(i, 12), EVEN),  # or it sticks
        ("mpegts", lambda i: 100 + i - 30 * (i > 32), EVEN),
        ("mpegts", lambda i: i + 9000 * (i > 32), EVEN),
        (
            "matroska",
            lambda i: i + 600 * (i >= 30),
            EVEN[:6] + [60 + t for t in EVEN[6:]],
        ),  # a pause
    ],
)
def test_no_jump_of_the_clock_costs_a_frame(form, stamp, times):
    got = read(record("v.mkv", form, stamp=stamp))
    assert got == list(zip(times, range(0, 60, 5), strict=True))
    assert seek("v.mkv", got[9:]) == got[9:]
    assert [shown for _, shown in read("v.mkv", 1000)] == list(range(60))


def test_an_unclosed_avi_is_whole_and_an_mp4_with_no_index_is_called_unfinished():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    Path("v.avi").write_bytes(record(Pipe(), "avi").getvalue())
    assert [time for time, _ in read("v.avi")] == EVEN
    whole = Path(record("v.mp4", "mp4")).read_bytes()
    Path("v.mp4").write_bytes(whole[: whole.rindex(b"moov") - 4])
    with pytest.raises(ValueError, match="recording was not finished"):
        read("v.mp4")


@pytest.mark.parametrize(
    "width, height, yuv", [(1280, 720, (108, 109, 178)), (720, 576, (116, 104, 178))]
)
def test_untagged_colours_are_bt709_in_hd_and_else_bt601(width, height, yuv):
    # Both are RGB (196, 85, 68), by the two standards' formulas.
    luma = np.full(width * height, yuv[0])
    planes = np.concatenate([luma, np.repeat(yuv[1:], len(luma) // 4)]).astype(np.uint8)
    record("v.mp4", "mp4", planes=planes.reshape(-1, width), count=1)
    ((_, shown),) = videos.read_video("v.mp4", 2)
    assert shown.getpixel((9, 9)) == pytest.approx((196, 85, 68), abs=4)


def test_cover_art_huge_frames_and_an_old_av_are_refused(monkeypatch):
    with av.open("sound.mp4", "w") as file:
        audio, cover = file.add_stream("aac", rate=8000, layout="mono"), file.add_stream("mjpeg")
        cover.width, cover.height, cover.pix_fmt = 32, 32, "yuvj420p"
        cover.disposition = av.stream.Disposition.attached_pic.value
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        art = av.VideoFrame.from_image(Image.new("RGB", (32, 32)))
        file.mux([*cover.encode(art), *cover.encode(), *audio.encode(silence), *audio.encode()])
    with pytest.raises(ValueError, match="no video"):
        read("sound.mp4")
    monkeypatch.setattr(data, "MAX_PIXELS", 3000)
    for form, codec in (("mp4", "libx264"), ("avi", "mpeg4"), ("mpegts", "mpeg2video")):
        with pytest.raises(ValueError, match="3,000 pixels"):
            read(record("v.mp4", form, codec, count=5))
    monkeypatch.setattr(av, "__version__", "17.0.1")
    with pytest.raises(ImportError, match="av>=17.1"):
        read("v.mp4")


def test_an_id_finds_its_video(tiny):
    record("0a1b.avi", "avi")
    Path("t.csv").write_text("path\n0a1b\n")
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data t.csv --out p")
    assert len(rows("p/predictions.csv")) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_a_video_after_its_parent(tiny):
    grader = Grader(checkpoint("model.pt"), device="cpu")
    want = len(grader(record("v.mp4", "mp4")))
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(read("v.mp4")))
    )
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == want == 12


@pytest.mark.parametrize("name, form", [("v.mp4", "mp4"), ("v.ts", "mpegts")])
def test_a_time_in_a_path_names_the_first_frame_from_then_on(name, form):
    record(name, form, "libx264")
    for time, want in (("0", 0), ("2.5", 25), ("2.501", 26), (".05", 1), ("5.9", 59)):
        assert number(decoding.read_image(f"{name}#t={time}")) == want
    grader = Grader(checkpoint("model.pt"))
    sampled = grader(name)[::-1]
    named = grader([f"{name}#t={row['seconds']}" for row in sampled])
    assert [row["p_0"] for row in named] == [row["p_0"] for row in sampled]
    assert grader(f"{name}#t=1")["procedure"] == name
    with pytest.raises(ValueError, match="past the end: the last frame is at 5.9 s"):
        grader(f"{name}#t=5.901")
    with pytest.raises(ValueError, match="in plain seconds"):
        grader(f"{name}#t=0:01")
    numbered(7).save(f"{name}#t=1", "PNG")
    assert number(decoding.read_image(f"{name}#t=1")) == 7


def test_a_table_of_frames_in_any_order_decodes_their_video_once(tiny, monkeypatch):
    record("v.mp4", "mp4", "libx264")
    times = np.random.default_rng(0).permutation(60) / 10
    Path("t.csv").write_text("\n".join(["path", *(f"v.mp4#t={time}" for time in times)]))
    passes, real = [], playback.frames_from
    monkeypatch.setattr(playback, "frames_from", lambda *args: passes.append(1) or real(*args))
    cli(f"--stage predict --checkpoint {checkpoint('model.pt')} --data t.csv --no-trim --out run")
    assert len(rows("run/predictions.csv")) == 60 and len(passes) == 1


def encode(name, codec, options, all_keyframes):
    """Five seconds of a moving scene, so that a frame decoded from the wrong start looks wrong."""
    coarse = np.random.default_rng(0).integers(0, 255, (8, 80, 3), np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((800, 64), Image.Resampling.BICUBIC))
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=25, options=options)
        stream.width, stream.height, stream.codec_context.thread_count = 480, 64, 1
        packets = []
        for i in range(125):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * i : 2 * i + 480].copy(), "rgb24")
            frame.pts = i
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            packet.is_keyframe |= all_keyframes
            container.mux(packet)


CODINGS = {
    "h264": ("libx264", {"g": "30"}),
    "open": ("libx264", {"x264-params": "keyint=30:open-gop=1:b-adapt=0:bframes=3:scenecut=0"}),
    "refresh": ("libx264", {"x264-params": "keyint=30:intra-refresh=1:bframes=0:scenecut=0"}),
    "hevc": ("libx265", {"x265-params": "keyint=30:log-level=none:pools=none"}),
    "mpeg4": ("mpeg4", {"g": "30", "bf": "2"}),
    "mpeg2": ("mpeg2video", {"g": "30", "bf": "2"}),
}


@pytest.mark.parametrize("all_keyframes", [False, True])
@pytest.mark.parametrize(
    "name",
    [f"{c}.{s}" for c in CODINGS for s in ("mp4", "mkv", "avi") if (c, s) != ("hevc", "avi")],
)
def test_a_time_names_the_frame_that_decoding_from_the_start_gives(name, all_keyframes):
    encode(name, *CODINGS[name[:-4]], all_keyframes)
    whole, path = list(videos.read_video(name, 3)), os.path.abspath(name)
    times, damage = videos.frame_times(path)
    assert (len(whole), round(times[-1], 3), damage) == (15, 4.96, "")
    for time, want in whole:
        playback._index.cache_clear()  # so that every time tries its own seek
        assert decoding.read_image(f"{path}#t={time}").tobytes() == want.tobytes(), time
    if not (all_keyframes or "refresh" in name):  # an ordinary file keeps its fast seek
        assert next(playback.frames_from(path, 4.9))[0] > 3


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


def test_an_odd_colour_tag_costs_at_most_its_own_video(case):
    case("odd_colour_tag")
    cli(f"--stage predict --checkpoint {checkpoint('m.pt')} --data . --skip-unreadable --out p")
    graded = {Path(row["path"]).stem for row in rows("p/predictions.csv") if row["prediction"]}
    assert graded >= {"a", "c"} and len(rows("p/procedures.csv")) == 3
