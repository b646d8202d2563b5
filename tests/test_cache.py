"""The cache of decoded frames and of their scores."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support import QUICK, checkpoint, cli, picture, read_json, rows, warned

import models
from harness.reading import cache, decoding


@pytest.mark.parametrize("more", ["", "--freeze"])
def test_folders_that_swap_names_are_not_read_from_the_cache(more, tiny):
    for grade in (0, 1):
        for i in range(20):
            os.utime(picture(f"bmps/{grade}/{i}.bmp", 40 + 140 * grade), (0, 0))
    torch.save(models.build("any", 2).state_dict(), "start.pth")
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    flags = f"{QUICK} --data bmps --split-by image --weights start.pth --quality judge.pt {more}"
    cli(f"{flags} --out first")
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        os.rename(f"bmps/{old}", f"bmps/{new}")
    cli(f"{flags} --out second")
    first, second = (read_json(f"{run}/digests.json") for run in ("first", "second"))
    assert second == first[20:] + first[:20]
    first, second = (
        [float(r["quality"]) for r in rows(f"{run}/frames.csv")] for run in ("first", "second")
    )
    assert second == pytest.approx(first[20:] + first[:20], abs=1e-5)


def test_a_cache_file_is_not_mapped_while_it_is_replaced(tiny, monkeypatch):
    paths = [row["path"] for row in rows("set.csv")]
    cache.Images(paths, 32)
    mapped, real = [], cache.Images._fill
    monkeypatch.setattr(cache, "is_stale", lambda *_: not mapped)
    monkeypatch.setattr(
        cache.Images, "_fill", lambda s, f: mapped.append(hasattr(s, "pixels")) or real(s, f)
    )
    cache.Images(paths, 32)
    assert mapped == [False]


def test_frames_are_decoded_once_until_a_file_changes(monkeypatch):
    paths = [str(picture(f"set/{i}.png")) for i in range(3)]
    decoded, real = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: decoded.append(args) or real(*args))
    first, second = cache.Images(paths, 32), cache.Images(paths, 32)
    assert len(decoded) == 3 and (first.pixels == second.pixels).all()
    picture(paths[1], level=250)
    assert cache.Images(paths, 32).pixels[1].mean() > 200 > first.pixels[1].mean()
    assert len(os.listdir("set")) == 3 and len(os.listdir("cache")) == 2


@pytest.mark.parametrize("at", [0, 5000, -30, -2])
def test_a_damaged_cache_is_rebuilt(at):
    paths = [str(picture(f"{i}.png")) for i in range(3)]
    cache.Images(paths, 32)
    (file,) = Path("cache").iterdir()
    whole = file.read_bytes()
    damaged = bytearray(whole)
    damaged[at] ^= 1
    file.write_bytes(damaged)
    cache.Images(paths, 32)
    assert file.read_bytes() == whole


def test_the_cache_drops_stale_writes_and_its_oldest_files_but_nobody_elses(monkeypatch):
    monkeypatch.setenv("CLOE_CACHE_GB", "0.00001")  # room for two frames
    paths = [str(picture(f"{i}.png")) for i in range(3)]
    files = [cache.file_for([path], "32px-whole.u8") for path in paths]
    stale, writing = (files[0].with_name(f".{files[0].name}.{name}.tmp") for name in ("aa", "bb"))
    cache.Images(paths[:1], 32)
    cache.Images(paths[1:2], 32)
    for file in (stale, writing, Path("cache/mine.tmp")):
        file.write_bytes(bytes(99_999))
    for file in (stale, files[1], "cache/mine.tmp"):
        os.utime(file, (0, 0))
    cache.Images(paths[2:], 32)
    assert set(os.listdir("cache")) == {files[0].name, files[2].name, writing.name, "mine.tmp"}


def test_too_little_disk_is_an_error_up_front(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="MB are free.*CLOE_CACHE"):
        cache.Images([str(picture("a.png"))], 32)
    assert not os.listdir("cache")


def test_a_damaged_file_of_scores_is_made_again(tiny):
    flags = (
        f"--data set --quality {checkpoint('q.pt', classes=['noisy', 'clean'], stage='quality')}"
    )
    warned(flags)
    before = rows("run/frames.csv")
    (scores,) = Path("cache").glob("*scores*")
    for damaged in (b"", scores.read_bytes()[:300] + bytes(8) + scores.read_bytes()[308:]):
        scores.write_bytes(damaged)
        warned(flags)
        assert rows("run/frames.csv") == before
