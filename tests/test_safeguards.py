"""Work that must not get lost, and figures that must not mislead."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import (
    RELEASED_CV,
    SMALL,
    checkpoint,
    cli,
    contents,
    graded,
    picture,
    read_json,
    read_log,
    refusal,
    rows,
    unpack,
)

import ablate
import data
import models
import train
from grader import Grader, procedures
from harness import files
from harness.grading import calibration
from harness.pages import report, results
from harness.reading import decoding, splits

MES = f"--stage mes --data set.csv {SMALL} --protocol std-a --lr 0.03 --epochs 1"


def notes(run):
    return " ".join(read_json(f"{run}/metrics.json")["warnings"])


def test_overwriting_removes_no_input_and_no_running_jobs_files(tiny, capsys):
    cli(f"{MES} --folds 2 --out cv")
    cli(f"{MES} --out live")
    before = contents(".")
    tune = MES.replace("--weights none", "--checkpoint cv/fold-1/model.pt")
    for flags in (
        f"{tune} --folds 2 --overwrite",
        f"{tune} --overwrite",
        f"{MES} --quality cv/fold-1/frames.csv --overwrite",
        f"{MES} --data cv/predictions.csv --folds 2 --fold 0 --overwrite",
    ):
        assert "inputs" in refusal(f"{flags} --out cv", capsys)
    for held, shared, flags in (
        ("live", False, "--folds 2 --out live"),
        ("cv/fold-1", False, "--out cv"),
        ("cv/fold-1", False, "--folds 2 --out cv"),
        ("cv", True, "--out cv"),  # as a --fold job holds it, also before and after its fold
    ):
        with files.lock(Path(held), shared):
            assert "another run" in refusal(f"{MES} {flags} --overwrite", capsys)
    assert before.items() <= contents(".").items()
    with files.lock(Path("cv"), shared=True):
        cli(f"{MES} --folds 2 --fold 1 --out cv --overwrite")
    cli(f"{MES} --out cv --overwrite")
    assert sorted(os.listdir("cv")) == sorted(os.listdir("live"))


def test_folds_with_other_scores_pixels_or_first_weights_are_refused(tiny, capsys):
    checkpoint("start.pt", classes=[0, 1, 2])
    flags = MES.replace("--weights none", "--checkpoint start.pt") + " --folds 2 --out cv --fold"
    cli(f"{flags} 0")
    table, tested = Path("set.csv").read_text(), rows("cv/fold-0/predictions.csv")[0]["path"]
    Path("set.csv").write_text(table.replace("0-03.png,0,0.2", "0-03.png,0,0.3"))
    assert "have another quality" in refusal(f"{flags} 1", capsys)
    Path("set.csv").write_text(table)
    kept = Path(tested).read_bytes()
    picture(tested, level=0)
    assert f"pixels differ in {tested}" in refusal(f"{flags} 1", capsys)
    Path(tested).write_bytes(kept)
    checkpoint("start.pt", classes=[0, 1, 2], temperature=2.0)
    assert "contents of --checkpoint" in refusal(f"{flags} 1", capsys)


def test_an_ablation_never_pairs_other_frames(tiny, capsys):
    flags = f"--protocols std-a --data set {SMALL} --epochs 1 --out grid --seeds 0"
    ablate.main(flags.split())
    picture("set/0/added.png")
    assert "1 frame(s) were added" in refusal(f"{flags} 1", capsys, ablate.main)
    stray = "grid/convnext_tiny-std-a-resizemix-seed1"
    assert not Path(stray).exists()
    cli(f"--stage mes --protocol std-a --data set {SMALL} --epochs 1 --seed 1 --out {stray}")
    assert "added.png" in refusal(f"{flags} 1", capsys, ablate.main)


def test_procedures_stay_whole_and_folds_that_cut_them_are_not_continued(tiny, capsys):
    unpack(2)
    cli(f"{RELEASED_CV} --out new")
    for fold in (0, 1):
        assert (
            len({(r["procedure"], r["split"]) for r in rows(f"new/fold-{fold}/frames.csv")}) == 18
        )
    assert read_json("new/metrics.json")["test"]["resampled"] == "procedures"

    shutil.rmtree("cv/fold-1")
    trained = next(r["path"] for r in rows("cv/fold-0/frames.csv") if r["split"] == "train")
    kept = Path(trained).read_bytes()
    picture(trained, level=0)
    assert "pixels differ" in refusal(f"{RELEASED_CV} --out cv --resume", capsys)
    Path(trained).write_bytes(kept)
    assert "drawn in another way" in refusal(f"{RELEASED_CV} --out cv --resume", capsys)


def test_a_released_trimmed_run_goes_on_with_the_new_pixels(tiny, capsys):
    unpack(2)
    for path in Path("set").glob("*/*.png"):
        shown = Image.new("RGB", (32, 12))
        shown.paste(Image.open(path), (16, 0))
        shown.paste("white", (28, 0, 32, 12))
        Path("screens", path.parent.name).mkdir(parents=True, exist_ok=True)
        shown.save(Path("screens", *path.parts[1:]))
    flags = f"{MES} --epochs 2 --data screens --trim --out trimmed --resume"
    trained = next(r["path"] for r in rows("trimmed/frames.csv") if r["split"] == "train")
    kept = Path(trained).read_bytes()
    picture(trained)
    assert "pixels differ" in refusal(flags, capsys)
    Path(trained).write_bytes(kept)
    cli(flags)
    assert len(read_log("trimmed")) == 2 and "--trim has changed" in notes("trimmed")


@pytest.mark.parametrize(
    "a, b, alike",
    [("p7", "P7", 1), ("a 7", "a\xa07", 1), ("007", "7", 1), ("7", "7.0", 1), ("70", "7", 0)],
)
def test_ids_that_differ_only_in_spelling_are_one_unit(a, b, alike):
    first, second = splits.units([data.Frame("a.png", patient=a), data.Frame("b.png", patient=b)])
    assert (first == second) == alike


def test_chance_and_quality_that_follows_severity_are_put_in_words(tiny, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1 --out good")
    said = capsys.readouterr().out.partition("Selected")[2] + report.headline(
        results.read_run(Path("good"))
    )
    assert not any(word in said.lower() for word in ("qwk", "top2", "top-2"))
    assert {"qwk", "top2"} <= read_json("good/metrics.json")["test"].keys()
    for path in Path("views").glob("*/*"):
        picture(path)
    cli(f"--stage quality --data views {SMALL} --lr 1e-9 --out poor")
    assert "better than chance" in notes("poor") and "than chance" not in notes("good")

    graded("set", (30, 30, 30))
    cli(f"{MES} --quality good/model.pt --out a")
    cli(f"{MES} --quality {shutil.copy('poor/model.pt', '.')} --out b")
    assert ": 0% of the frames of grade 0 are clean, but 100%" in notes("a")
    assert "near chance" not in notes("a")
    assert "itself near chance" in notes("b") and "severity" not in notes("b")


@pytest.mark.parametrize(
    "classes, base, high, count, fps, review",
    [
        ([0, 1, 2, 3], 0, 3, 3, 2, "focal"),
        ([0, 1, 2, 3], 1, 2, 3, 2, "focal"),
        ([0, 1, 2, 3], 0, 3, 2, 1, ""),  # two seconds, but two frames
        ([0, 1, 2, 3], 0, 3, 5, 4, ""),  # five frames, but 1.25 s
        ([0, 1, 2, 3], 0, 1, 3, 2, ""),
        ([0, 1, 2, 3], 2, 3, 3, 2, ""),
        ([0, 1, 2, 3], 2, 0, 3, 2, ""),
        (["mild", "severe"], "mild", "severe", 3, 2, "focal"),
        ([0, 1, 2, 3, 4], 1, 2, 3, 2, ""),
        ([0, 1, 2, 3, 4], 2, 4, 3, 2, "focal"),
    ],
)
def test_a_short_severe_stretch_is_marked(classes, base, high, count, fps, review):
    grades = [base] * 50 + [high] * count + [base] * 55
    frames = [
        {
            "path": "v.mp4",
            "procedure": "v",
            "seconds": i / fps,
            "prediction": grade,
            "expected_grade": 0,
        }
        for i, grade in enumerate(grades)
    ]
    (got,) = procedures(frames, classes)
    assert (got["prediction"], got["review"]) == (base, review)
    frames[51]["review"] = "quality"
    assert procedures(frames, classes)[0]["review"] == ""


def test_two_classes_are_uncertain_when_the_interval_holds_both():
    assert calibration.is_uncertain(0, 1, ["mild", "severe"]) and not calibration.is_uncertain(
        1, 1, [0, 3]
    )


def test_hub_weights_never_take_a_guessed_normalisation(tiny, monkeypatch, capsys):
    safetensors.torch.save_file(models.build("any", 3).state_dict(), "model.safetensors")

    def offline(repo, name):
        if name == "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert "--mean and --std" in refusal(f"{MES} --weights hf:some/model", capsys)
    cli(f"{MES} --weights hf:some/model --mean 0.5 0.5 0.5 --std 1 1 1 --train-blocks 1 --out run")
    assert "--train-blocks has no effect" in notes("run")
    assert "more than once" in refusal("--stage eval --checkpoint a.pt --checkpoint=b.pt", capsys)


def test_grader_takes_an_array_of_paths_and_drops_no_image(tiny):
    grader, paths = (
        Grader(checkpoint("model.pt"), device="cpu"),
        ["set/0/0-00.png", "set/1/1-00.png"],
    )
    assert grader(np.array(paths)) == grader(np.array(paths, object)) == grader(paths)
    with pytest.raises(ValueError, match="shorter"):
        list(grader.stream(paths, [{"label": 0}]))


def test_running_out_of_memory_names_only_flags_that_help(tiny, monkeypatch, capsys):
    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(train, "step", exhaust)
    monkeypatch.setattr(Grader, "view", exhaust)
    assert "Lower --batch-size" in refusal(MES, capsys)
    said = refusal(f"--stage predict --checkpoint {checkpoint('model.pt')} --data set", capsys)
    assert "out of memory" in said and "--batch-size" not in said


@pytest.mark.parametrize("framed, refused", [(2, False), (3, True)])
def test_screens_are_refused_above_a_tenth_of_the_frames(framed, refused):
    facts = [decoding.Facts(dead=0.5 * (i < framed)) for i in range(20)]
    with pytest.raises(ValueError, match="--no-trim") if refused else nullcontext():
        decoding.refuse_screens(["a"] * 20, facts)
