"""Helpers for the tests. As a script, it is train.py with a tiny model."""

import csv
import json
import os
import re
import shutil
import signal
import sys
from collections import Counter
from fractions import Fraction
from pathlib import Path

import av
import fresh
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import demo  # noqa: E402
import models  # noqa: E402
import train  # noqa: E402
from harness.networks import backbones  # noqa: E402
from harness.reading import folders, tables  # noqa: E402
from harness.runs import run_folder, source  # noqa: E402
from harness.runs.run import Run  # noqa: E402
from harness.settings import Settings  # noqa: E402

SHARED = ROOT.parent / "shared"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the real data in ../shared is absent"
)
SMALL = "--weights none --image-size 32 --batch-size 8 --epochs 2 --device cpu"
CURRICULUM = f"--stage mes --data set.csv {SMALL} --lr 0.03"
ORDINARY = f"{CURRICULUM} --protocol std-a"
QUICK = f"{ORDINARY} --epochs 1"
TINY = f"--stage mes --protocol std-a {SMALL} --epochs 1"
SHEET = f"{TINY} --data t.csv --out run"
FROZEN_SHEET = f"{SHEET} --freeze --weights start.pth"
FOLDS = f"{ORDINARY} --epochs 1 --data t.csv --folds 2"
FROZEN = "--stage mes --freeze --weights start.pth --image-size 32"
FROM_REPORTS = f"{FROZEN} --data reports.csv --epochs 8"
RELEASED_CV = f"--stage mes --data visits.csv {SMALL} --protocol std-a --lr 0.03 --folds 2"
RELEASED_CV += " --split-by procedure"


def from_hub(repo):
    """The path of a model's weights. The test is skipped if the hub cannot be reached."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repo, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{repo} cannot be downloaded: {type(error).__name__}")


def tiny_model(backbone, num_classes, image_size=32):
    """Quick, but with all that resuming must get right: 4-D weights, batch norm and dropout."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8, momentum=0.5), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, num_classes)),
    )


def picture(path, level=128, seed=None):
    """Save a small picture whose noise depends on its path, so that no two are the same."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(os.fsencode(seed or path))).integers(-30, 30, (12, 16, 3))
    Image.fromarray((level + noise).clip(0, 255).astype(np.uint8)).save(path)
    return path


def graded(root, sizes=(20, 20, 20), names=None, prefix="patient_"):
    """Grade folders that differ in brightness, and root.csv with their labels and scores.

    Each frame is of another patient, as in set/1/patient_105.png. With no `prefix`, it is 1-05.png.
    """
    rows = ["path,label,quality"]
    for grade, size in enumerate(sizes):
        name = names[grade] if names else str(grade)
        for i in range(size):
            bare = Path(root, name, f"{grade}-{i:02}.png")
            path = bare.with_stem(f"{prefix}{grade}{i:02}") if prefix else bare
            picture(path, 40 + 70 * grade, seed=bare)
            rows.append(f"{path},{name},{(0.2, 0.7, 0.9)[i % 3]}")
    Path(f"{root}.csv").write_text("\n".join(rows), encoding="utf-8")


def table(header, lines, files=(), name="t.csv"):
    for file in files:
        picture(file)
    return write_lines(name, header, *lines)


def write_lines(name, *lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Path(name)


def column(frames, name):
    return [getattr(frame, name) for frame in frames]


def find_frames(path, classes=None, labelled=True, **flags):
    """What a command with these flags lists."""
    stage, given = "mes" if labelled else "predict", ("classes",) if classes else ()
    args = Settings(stage=stage, data=Path(path), classes=classes, given=given, **flags)
    return folders.find_frames(tables.Reading(args))


def copy_here(folder, root):
    """Copy runs into the current folder, as if they had been made here and not in `root`."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    for file in [*Path().rglob("*.csv"), *Path().rglob("*.json*")]:
        file.write_text(file.read_text().replace(root, os.getcwd()))
    record_folds_again()


def record_folds_again():
    """A fold records its tables' digests, which change with the paths in them."""
    for file in Path().rglob("fold-*/metrics.json"):
        if "frames_digest" in (results := read_json(file)):
            file.write_text(json.dumps(results | run_folder.fold_digests(file.parent)))


def unpack(release):
    """Copy the run folders that a release wrote into the current folder, with their frames."""
    shutil.rmtree("set")
    graded("set", prefix="")
    name = {1: "version1", 2: "version2"}.get(release, release)
    copy_here(ROOT / "tests" / name, "{root}")


LAYOUTS = {  # the panel's colour, the picture's box, the text's left edge, a second picture
    "right": ((0, 0, 0), (440, 20, 1260, 700), 20, None),
    "left": ((28, 32, 44), (10, 40, 770, 680), 800, None),
    "grey": ((70, 70, 70), (480, 0, 1280, 720), 10, (20, 440, 320, 700)),
    "light": ((215, 215, 205), (30, 60, 730, 660), 760, (745, 400, 1065, 660)),
    "blue": ((10, 30, 90), (340, 110, 940, 610), 10, (960, 110, 1260, 340)),
}


def screen(image, layout="right", second=None):
    """A 1280 x 720 screen as an endoscopy system exports it."""
    colour, box, x, inset = LAYOUTS[layout]
    whole = Image.new("RGB", (1280, 720), colour)
    pen, font = ImageDraw.Draw(whole), ImageFont.load_default(26)
    for line in range(12):
        ink = "black" if layout == "light" else ("white", "yellow")[line % 2]
        pen.text((x, 20 + 31 * line), f"ID 00{line}4711 Scope CF-H190", ink, font)
    for shown, place in ((image, box), (second or image, inset)):
        if place:
            whole.paste(shown.resize((place[2] - place[0], place[3] - place[1])), place)
    return whole


CODECS = {".mp4": "libx264", ".mov": "libx264", ".avi": "libx264", ".mkv": "libx264"}


def film(path, pictures, times=None, rotation=0, pixel_shape=1, sound=0, **options):
    """Save pictures as a video, at ten a second unless their `times` are given."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        # With AVX-512, x264 would otherwise encode small frames differently from run to run.
        repeatable = {"x264-params": "cpu-independent=1"}
        stream = file.add_stream(CODECS[Path(path).suffix.lower()], 10, repeatable)
        stream.width, stream.height = pictures[0].size
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        stream.set_display_rotation(rotation)
        audio = sound and file.add_stream("aac", rate=8000, layout="mono")
        for i, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(10 * times[i]) if times else i, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return str(path)


def drawn(count, grade=1):
    rng = np.random.default_rng(grade)
    return [demo.draw_frame(rng, grade) for _ in range(count)]


def _shown(grade, seed):
    noise = np.random.default_rng(seed).integers(-25, 25, (4, 4, 3))
    return Image.fromarray((50 + 70 * grade + noise).astype(np.uint8)).resize((32, 32))


def record_procedure(path, grade, seed):
    """Ten frames at two a second. Three in a row have the video's grade, and the others 0."""
    pictures = [_shown(grade * (3 <= i < 6), [seed, i]) for i in range(10)]
    return film(path, pictures, times=[i / 2 for i in range(10)])


def checkpoint(path, backbone="resnet18", classes=(0, 1, 2, 3), size=32, **entries):
    """Save an untrained model.pt whose outputs still depend clearly on the frame."""
    torch.manual_seed(0)
    model = backbones.build(backbone, len(classes), size)
    nn.init.normal_(
        models.heads(model)[0].weight, std=models.heads(model)[0].weight.shape[1] ** -0.5
    )
    about = {"stage": "mes", "backbone": backbone, "classes": list(classes), "image_size": size}
    about |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3], "tau": 0.5, "demo": False}
    about["needs_patients"] = False
    about["seen"] = dict.fromkeys(("train", "val"), torch.tensor([], dtype=torch.int64))
    models.save_checkpoint(Path(path), {**about, "state_dict": model.state_dict(), **entries})
    return str(path)


def words(flags):
    """The flags as a list, on the CPU unless they name another device. A later input wins."""
    found = ["--device", "cpu", *(flags.split() if isinstance(flags, str) else flags)]
    for name in ("--data", "--quality", "--checkpoint", "--weights"):
        while found.count(name) > 1:
            at = found.index(name)
            del found[at : at + 2]
    return found


def cli(flags):
    train.main(words(flags))


def refusal(flags, capsys, main=train.main):
    """The message of a command that must stop with a plain error."""
    with pytest.raises(SystemExit) as stop:
        main(words(flags))
    assert stop.value.code
    return f"{capsys.readouterr().err}{stop.value.code}"


def assert_refused(flags, capsys, *expected, main=train.main):
    message = refusal(flags, capsys, main)
    assert all(words in message for words in expected), message
    return message


def splits_of(run, key):
    """For each value of `key(row)`, the splits in which the run has it."""
    found = {}
    for row in rows(f"{run}/frames.csv"):
        found.setdefault(key(row), set()).add(row["split"])
    return found


def interrupted(flags, monkeypatch, capsys, epoch=2, main=train.main):
    """Run until Ctrl-C comes at the start of an epoch."""
    epochs, real = iter(range(1, epoch)), train.train_epoch

    def until_interrupted(*args):
        if not next(epochs, None):
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(train, "train_epoch", until_interrupted)
        assert "--resume" in refusal(flags, capsys, main)


def edit_code(monkeypatch):
    now = source.current()
    monkeypatch.setattr(
        source, "current", lambda: now | {"digests": now["digests"] | {"cloe.py": "x"}}
    )


def read_json(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)  # NaN is no JSON


def notes(run):
    return " ".join(read_json(f"{run}/metrics.json")["warnings"])


def warned(flags):
    cli(f"{TINY} {flags} --out run --overwrite")
    return notes("run")


def label_counts():
    return Counter(row["label"] for row in rows("run/frames.csv"))


def page(run):
    from harness.pages import report  # matplotlib is slow to import in a child process

    return report.write_report(Path(run)).read_text(encoding="utf-8")


def read_log(run):
    lines = Path(run, "log.jsonl").read_text().splitlines()
    return [{**json.loads(line, parse_constant=pytest.fail), "seconds": 0} for line in lines]


def rows(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def same_weights(first, second):
    a, b = (torch.load(path)["state_dict"] for path in (first, second))
    return all(a[name].equal(b[name]) for name in a)


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def arrange(mishap):
    """EVENT:WHERE:N sends a signal, or fills the disk, at the Nth step or save of a file."""
    event, where, count = mishap.split(":")
    calls = []

    def strike(now):
        calls.append(now)
        if now == where and calls.count(where) == int(count):
            if event == "FULL":
                import resource

                return resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
            os.kill(os.getpid(), getattr(signal, event))

    def before(module, name, what):
        real = getattr(module, name)
        setattr(module, name, lambda *args: (strike(what(*args)), real(*args))[1])

    def half_a_write(contents, file, real=torch.save):
        if "optimizer" in contents:
            file.write(b"half")
            file.flush()
            strike("writing")
            file.seek(0)
        real(contents, file)

    before(train, "step", lambda *_: "step")
    before(Run, "save", lambda run, name, *_: name)
    torch.save = half_a_write
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


def _train_until(mishap, flags):
    torch.set_num_threads(1)  # as in conftest.py, since the last digits depend on it
    models.build = tiny_model
    arrange(mishap)
    cli(flags)


def broken_run(flags, mishap):
    """Train in another process until the mishap. Returns its exit code and its output."""
    return fresh.process(_train_until, mishap, flags)


if __name__ == "__main__":
    models.build = tiny_model
    train.main()
