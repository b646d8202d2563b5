"""Awkward images, folders and tables: an ordinary one reads as a clean one, others are named."""

import csv
import io
import os
import random
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import find_frames, picture

import data
from harness.reading import cache, checks, decoding, tables
from harness.runs import run_tables
from harness.settings import Settings

# Images

RED = (200, 40, 40)


@pytest.mark.parametrize(
    "name, mode, colour, expected",
    [
        *((name, "RGB", RED, RED) for name in ("a.JPG", "a.jpeg", "a.Bmp", "a.TIFF", "a.webp")),
        ("grey.png", "L", 90, (90, 90, 90)),
        ("grey-alpha.png", "LA", (90, 255), (90, 90, 90)),
        ("palette.png", "P", RED, RED),
        ("alpha.png", "RGBA", (*RED, 255), RED),
        ("cmyk.jpg", "CMYK", (55, 215, 215, 0), RED),
        ("16.png", "I;16", 257 * 90, (90, 90, 90)),
        ("16.tif", "I;16", 257 * 90, (90, 90, 90)),
        ("16-big-endian.tif", "I;16B", 257 * 90, (90, 90, 90)),
    ],
)
def test_every_kind_of_image_gives_its_colour(name, mode, colour, expected):
    Image.new(mode, (60, 30), colour).save(name)
    (frame,) = find_frames(".", labelled=False)
    pixels, facts = decoding.decode(frame.path, 32)
    assert pixels.shape == (37, 37, 3) and facts.aspect == 2
    assert abs(pixels.astype(int) - expected).max() <= 4  # JPEG and WebP are lossy


def test_a_16_bit_tiff_in_which_zero_is_white():
    Image.new("I;16", (9, 9), 257 * 90).save("a.tif", tiffinfo={262: 0})
    assert np.unique(decoding.decode("a.tif", 32)[0]).tolist() == [255 - 90]


@pytest.mark.filterwarnings("ignore")
def test_a_tiff_whose_next_page_is_nowhere():
    Image.new("RGB", (9, 9), RED).save("a.tif")
    raw = bytearray(Path("a.tif").read_bytes())
    struct.pack_into("<I", raw, 10 + 12 * raw[8], 10**6)
    Path("a.tif").write_bytes(raw)
    assert (decoding.decode("a.tif", 32)[0] == RED).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied(suffix):
    upright = Image.linear_gradient("L").resize((40, 80)).convert("RGB")
    upright.save("upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(f"turned.{suffix}", exif=exif)
    (got, facts), (want, _) = (
        decoding.decode(f"turned.{suffix}", 32),
        decoding.decode("upright.png", 32),
    )
    assert facts.aspect == 0.5 and abs(got.astype(int) - want).max() <= 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = picture("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    Path("huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    assert "over 80,000,000 pixels" in cache.Images(["huge.png"], 32).unreadable["huge.png"]


def test_all_unreadable_files_are_listed_in_one_go():
    for name in ("cut.png", "cut.jpg", "cut.bmp", "cut.webp", "cut.tif"):
        Path(name).write_bytes(picture(name).read_bytes()[:-100])
    Path("zeros.png").write_bytes(picture("zeros.png").read_bytes()[:-100] + bytes(100))
    Path("empty.png").touch()
    Path("text.jpg").write_text("not a picture")
    Path("dangling.png").symlink_to("nowhere.png")
    Image.new("F", (9, 9)).save("float.tif")
    Image.new("L", (9, 9)).save("pages.tif", save_all=True, append_images=[Image.new("L", (9, 9))])
    bad = sorted(os.listdir())
    store = cache.Images([*bad, str(picture("good.png"))], 32)
    assert list(store.unreadable) == bad and store.aspects.nonzero()[0].tolist() == [len(bad)]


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
    files = [cache.cache_path([path], "32px-whole.u8") for path in paths]
    stale, writing = (files[0].with_name(f".{files[0].name}.{name}.tmp") for name in ("aa", "bb"))
    cache.Images(paths[:1], 32)
    cache.Images(paths[1:2], 32)
    for file in (stale, writing, Path("cache/mine.tmp")):
        file.write_bytes(bytes(99_999))
    for file in (stale, files[1], "cache/mine.tmp"):
        os.utime(file, (0, 0))
    cache.Images(paths[2:], 32)
    assert set(os.listdir("cache")) == {files[0].name, files[2].name, writing.name, "mine.tmp"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_never_costs_a_picture(suffix):
    rng, exif = random.Random(0), Image.Exif()
    exif.update({274: 6, 282: 72.0, 271: "maker", 296: 2})
    for _ in range(100):
        damaged = bytearray(exif.tobytes())
        for _ in range(3):
            damaged[rng.randrange(6, len(damaged))] = rng.randrange(14)
        Image.new("RGB", (16, 8), RED).save(f"a.{suffix}", exif=bytes(damaged))
        assert abs(decoding.decode(f"a.{suffix}", 32)[0].astype(int) - RED).max() <= 4


@pytest.mark.parametrize(
    "name, contents", [(b"tEXt", b"a\0b"), (b"iCCP", b"a\0\7"), (b"pHYs", b"1")]
)
def test_a_bad_chunk_of_metadata_never_costs_a_png(name, contents):
    png, want = picture("a.png").read_bytes(), decoding.read_image("a.png").tobytes()
    checksum = 0 if name == b"tEXt" else zlib.crc32(name + contents)
    chunk = struct.pack(">I", len(contents)) + name + contents + struct.pack(">I", checksum)
    for at in (33, -12):  # before and after the pixels
        Path("a.png").write_bytes(png[:at] + chunk + png[at:])
        assert decoding.read_image("a.png").tobytes() == want


def test_too_little_disk_is_an_error_up_front(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="MB are free.*CLOE_CACHE"):
        cache.Images([str(picture("a.png"))], 32)
    assert not os.listdir("cache")


# Folders


def found(root="set", **options):
    return {Path(f.path).stem: (f.label, f.split) for f in find_frames(root, **options)}


@pytest.mark.filterwarnings("error")
def test_clutter_wrappers_nesting_and_links_change_nothing():
    for name in ("Train/Mayo 0/a", "Train/Mayo 10/7/b", "valid/mes_9/c 内視鏡", "testing/10/d"):
        picture(f"set/export 2/{name}.png")
    for name in ("__MACOSX/0/x", "export 2/Train/.ipynb_checkpoints/x", "export 2/valid/mes_9/._x"):
        picture(f"set/{name}.png")
    inner = Path("set/export 2/Train")
    (inner / ".DS_Store").touch()
    (inner / "Mayo 0/Thumbs.db").touch()
    (inner / "Mayo 0/loop").symlink_to("..")
    (inner / "Mayo 9").symlink_to(picture("elsewhere/e.png").parent.resolve())
    assert found() == {
        "a": (0, "train"),
        "b": (10, "train"),
        "e": (9, "train"),
        "c 内視鏡": (9, "val"),
        "d": (10, "test"),
    }


def test_a_numbered_wrapper_or_patient_folder_is_no_grade():
    for name in ("set/1/0/a", "set/1/3/b", "by-patient/1/Mayo 2/c", "by-patient/2/Mayo 0/d"):
        picture(f"{name}.png")
    assert found() == {"a": (0, None), "b": (3, None)}
    with pytest.warns(match="the class folders in 1, 2 are treated as one set"):
        assert found("by-patient") == {"c": (2, None), "d": (0, None)}


def test_two_levels_of_small_numbers_are_ambiguous():
    for name in ("set/1/0/a", "set/2/1/b", "nested/0/101/c", "nested/1/102/d"):
        picture(f"{name}.png")
    with pytest.raises(ValueError, match="could be the folders 1, 2, or 0, 1"):
        found()
    assert found(labelled=False) == {"a": (None, None), "b": (None, None)}
    assert found("nested") == {"c": (0, None), "d": (1, None)}


def test_what_is_left_out_is_named_with_its_count():
    for name in ("grade-1/a", "grade-2/b", "grade-1-2/c", "grade-1-2/d", "unsure/e"):
        picture(f"set/{name}.png")
    Path("set/grade-1/clip.mp4").touch()
    Path("set/grade-2/scan.dcm").touch()
    with pytest.warns() as caught:
        assert found() == {"a": (1, None), "b": (2, None)}
    said = " ".join(str(warning.message) for warning in caught)
    for words in ("grade-1-2 (2)", "unsure (1)", "2 unsupported", "clip.mp4", "scan.dcm"):
        assert words in said


def test_names_without_an_order_need_one():
    picture("set/Severe/a.png")
    picture("set/mild/b.png")
    with pytest.raises(ValueError, match="--classes"):
        found()
    assert found(classes=["mild", "severe"]) == {"a": ("severe", None), "b": ("mild", None)}


def test_leaks_are_reported_with_counts_and_examples():
    rows = [
        ("a", 0, "train", "1"),
        ("b", 0, "test", "1"),
        ("c", 1, "val", "2"),
        ("d", 2, "val", "3"),
    ]
    with pytest.warns() as caught:
        checks.report_doubles([data.Frame(*row) for row in rows], {"a": 7, "b": 7, "c": 8, "d": 8})
    patients, splits, grades = (str(warning.message) for warning in caught)
    assert patients.startswith("1 patient(s) are in both the test split and training: 1.")
    assert splits.startswith("1 test picture(s) are in training too")
    assert grades == "1 picture(s) have the same pixels under two grades: c = d"


# Tables


@pytest.mark.parametrize("seed", range(150))
def test_a_table_reads_the_same_however_it_was_saved(seed):
    rng = random.Random(seed)
    names = ["a.png", "é b.png", "sub/c,d;e.png", "sub/it's.png"]
    want = [
        data.Frame(os.path.abspath(name), i, "train", f"00{i}", rng.randint(0, 100) / 100)
        for i, name in enumerate(names)
    ]
    spell = rng.choice([str, str.upper, str.title, " {} ".format])
    header = [rng.choice(["path", "file", "image", "file_name"])]
    header += [rng.choice(["label", "grade", "mayo"]), "split", "patient id", "quality", "notes"]
    slash, point = rng.choice("/\\"), rng.choice(".,")
    rows = [
        [
            name.replace("/", slash),
            rng.choice(["{}", "{}" + point + "0", "Mayo {}"]).format(frame.label),
            spell("train"),
            frame.patient,
            str(frame.quality).replace(".", point),
            rng.choice(["", 'said "fine",\nthen left']),
        ]
        for name, frame in zip(names, want, strict=True)
    ]
    rng.shuffle(rows)
    order = rng.sample(range(6), 6)
    rows = [[row[i] for i in order] for row in [list(map(spell, header)), *rows]]
    rows.insert(rng.randint(0, 5), rng.choice([[], [""] * 6]))
    text = io.StringIO()
    dialect = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(["\n", "\r\n"])}
    writer = csv.writer(text, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), **dialect)
    writer.writerows(rng.choice([[], [["Export, March"], []]]) + rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    Path("table.csv").write_bytes(text.getvalue().encode(encoding))

    named = "cp1252" if encoding == "cp1252" else None
    assert find_frames("table.csv", encoding=named) == sorted(want, key=lambda frame: frame.path)
    scores = tables.read_scores(Path("table.csv").resolve(), want, Settings(encoding=named))
    assert scores == [frame.quality for frame in want]


@pytest.mark.parametrize(
    "row, problem",
    [
        ("b.png,,0.5,train", "label is missing"),
        ("b.png,1,1.2,train", "quality is '1.2'"),
        ("b.png,1,-0.1,train", "quality is '-0.1'"),
        ("b.png,N/A,0.5,train", "label is missing"),
        ("b.png,1,0,5,train", "do not match the header"),
        ("b.png,1,0.5,holdout", "split is 'holdout'"),
        ("./a.png,1,0.5,train", "conflicts with line 2"),
        (",1,0.5,train", "path is empty"),
    ],
)
def test_a_bad_row_is_an_error_that_gives_its_line(row, problem):
    Path("table.csv").write_text(f"path,label,quality,split\na.png,0,0.5,train\n\n{row}\n")
    with pytest.raises(ValueError, match=f"table.csv, line 4: .*{problem}"):
        find_frames("table.csv")


@pytest.mark.parametrize("first, second", [('"deep ulcer', "fine"), ('"', '"')])
def test_a_stray_quote_in_a_note_swallows_no_row(first, second):
    Path("table.csv").write_text(f"path,label,notes\na.png,1,{first}\nb.png,2,{second}\nc.png,0,\n")
    with pytest.raises(ValueError, match="close every quote"):
        find_frames("table.csv")


def test_a_column_that_looks_meant_for_us_is_used_or_named():
    Path("table.csv").write_text("File,Mayo,Patient No.,Train/Test,Mayo (2nd)\na.png,1,07,Test,2\n")
    with pytest.warns(match=r"'Mayo \(2nd\)' is not used"):
        assert find_frames("table.csv") == [data.Frame(os.path.abspath("a.png"), 1, "test", "07")]


def test_two_columns_that_could_be_the_label_are_an_error():
    Path("table.csv").write_text("file,grade,mayo\na.png,0,1\n")
    with pytest.raises(ValueError, match="grade and mayo"):
        find_frames("table.csv")


def test_scores_match_by_path_and_by_name_only_where_that_is_certain():
    for name in ("0/a", "1/a", "1/b"):
        picture(f"set/{name}.png")
    frames, table = find_frames("set"), Path("scores.csv")
    table.write_text("path,quality\nset/0/a.png,0.1\n1/a.png,0.2\nb.png,0.3\n")
    assert tables.read_scores(table, frames, Settings()) == [0.1, 0.2, 0.3]
    table.write_text("path,quality\nother/b.png,0.3\n")
    assert tables.read_scores(table, frames, Settings()) == [None] * 3
    table.write_text("path,quality\na.png,0.1\n")
    with pytest.raises(ValueError, match="line 2: a.png could be"):
        tables.read_scores(table, frames, Settings())


@pytest.mark.parametrize("on_disk, written", [("e\u0301", "\u00e9"), ("\u00e9", "e\u0301")])
def test_accents_match_in_either_unicode_form(on_disk, written):
    picture(f"set/{on_disk}/{on_disk}.png")
    Path("table.csv").write_bytes(f"path,label\nset/{written}/{written}.png,1".encode())
    Path("scores.csv").write_bytes(f"path,quality\n{written}/{written}.png,0.5".encode())
    frames = find_frames("table.csv")
    assert os.path.exists(frames[0].path) and tables.read_scores(
        Path("scores.csv"), frames, Settings()
    ) == [0.5]
    assert found(classes=["other", written]) == {on_disk: (written, None)}


@pytest.mark.parametrize("name", ["=1+1.png", "+a.png", "-a.png", "@a.png", "'=a.png", "'a.png"])
def test_a_formula_stays_text_and_reads_back(name):
    text = run_tables.format_table([{"path": name, "label": 1, "patient": name}])
    assert all(cell[0] not in "=+-@" for cell in np.ravel(list(csv.reader(io.StringIO(text)))))
    Path("table.csv").write_text(text)
    assert find_frames("table.csv") == [data.Frame(os.path.abspath(name), 1, None, name)]
