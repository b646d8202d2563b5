"""train.py from its command line: the stages, the run's folder and mistakes."""

import errno
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image
from support import (
    ROOT,
    SMALL,
    checkpoint,
    cli,
    contents,
    find_frames,
    graded,
    picture,
    read_json,
    read_log,
    refusal,
    rows,
    same_weights,
    tiny_model,
)

import data
import models
import train
from grader import Grader
from harness import files
from harness.runs import run_tables
from harness.runs.run_tables import probabilities

MES = f"--stage mes --data set.csv {SMALL} --lr 0.03"
PLAIN = f"{MES} --protocol std-a"
SCRIPT = str(ROOT / "tests/support.py")


# The stages


def test_quality_then_curriculum_then_eval_and_predict(tiny, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    graded("uc", names=["Mayo 1", "Mayo 2", "Mayo 3"])
    cli(f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1")
    cli(f"--stage mes --data uc {SMALL} --epochs 4 --lr 0.03")
    assert "Quality scores: runs/quality/model.pt" in capsys.readouterr().out
    run = "runs/mes-convnext_tiny"
    assert [line["phase"] for line in read_log(run)] == ["clean"] * 4 + ["all"] * 4 + ["noisy"] * 4
    # The quality model learnt that dark frames are noisy, and grade 1 is the dark one.
    frames = rows(f"{run}/frames.csv")
    assert all((float(row["quality"]) < 0.5) == (row["label"] == "1") for row in frames)
    results = read_json(f"{run}/metrics.json")
    assert results["classes"] == [1, 2, 3] and not results["demo"]
    assert "the noisy phase has no frames of class 2, 3" in results["warnings"]
    assert not Path(run, "last.pt").exists()

    cli(f"--stage eval --checkpoint {run}/model.pt --data {run}/frames.csv --out e --device cpu")
    assert read_json("e/metrics.json")["test"] == results["test"]
    assert rows("e/predictions.csv") == rows(f"{run}/predictions.csv")

    one = rows(f"{run}/predictions.csv")[-1]
    cli(f"--stage predict --checkpoint {run}/model.pt --data {shutil.copy(one['path'], 'x.png')}")
    (got,) = rows("runs/predict/predictions.csv")
    assert list(got) == [
        "path",
        "prediction",
        "p_1",
        "p_2",
        "p_3",
        "expected_grade",
        "low",
        "high",
        "review",
    ]
    p = {grade: float(got[f"p_{grade}"]) for grade in (1, 2, 3)}
    assert p[3] == pytest.approx(float(one["p_3"]), abs=1e-5)
    assert int(got["prediction"]) == max(p, key=p.get)
    assert float(got["expected_grade"]) == pytest.approx(sum(k * v for k, v in p.items()))


@pytest.mark.parametrize("select, epoch", [("best", 3), ("last-phase", 6)])
def test_the_last_phases_best_is_kept_beside_a_better_one(select, epoch, tiny, monkeypatch):
    results = ((0, right / 4, right / 4) for right in (3, 2, 4, 1, 1, 2))
    monkeypatch.setattr(train, "validate", lambda *_: next(results))
    cli(f"{MES} --select {select} --out run")
    kept = {path.name: torch.load(path)["epoch"] for path in Path("run").glob("*.pt")}
    assert kept == {"model.pt": epoch} | ({"model-last-phase.pt": 6} if select == "best" else {})
    assert read_json("run/metrics.json")["selected"]["epoch"] == epoch


def test_frames_csv_repeats_a_run_and_another_seed_shares_its_split(finished):
    os.rename("curriculum", "a")
    cli(f"{MES} --out b --data a/frames.csv")
    cli(f"{MES} --out c --data set --quality a/frames.csv --seed 1")
    assert rows("a/frames.csv") == rows("b/frames.csv") == rows("c/frames.csv")
    assert read_log("a") == read_log("b") != read_log("c")
    assert same_weights("a/model.pt", "b/model.pt")


def test_eval_scores_fewer_grades_on_the_models_and_refuses_more(finished, capsys):
    shutil.rmtree("set/0")
    cli("--stage eval --checkpoint run/model.pt --data set --allow-overlap --out e")
    results = read_json("e/metrics.json")
    assert [sum(row) for row in results["test"]["confusion"]] == [0, 20, 20]
    picture("set/3/new.png")
    assert "has grade 3" in refusal("--stage eval --checkpoint run/model.pt --data set", capsys)


def test_grades_are_ordered_by_number_or_as_given(tiny):
    graded("ten", names=["9", "10", "11"])
    graded("words", names=["none", "mild", "severe"])
    cli(f"{PLAIN} --data ten --classes 9,10,11 --out a")
    cli(f"{PLAIN} --data words --classes none,mild,severe --out b")
    assert read_json("a/metrics.json")["classes"] == [9, 10, 11]
    assert read_json("b/metrics.json")["classes"] == ["none", "mild", "severe"]


def test_the_demo_trains_its_quality_model_and_never_lends_it_to_real_data(tiny, capsys):
    cli("--stage mes --epochs 1 --tau 0")
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[0] and "synthetic" in lines[-1]
    for run in ("quality", "mes-convnext_tiny"):
        assert read_json(f"runs/demo/{run}/metrics.json")["demo"] is True
    assert "needs quality scores" in refusal(f"{MES} --data set", capsys)


def test_unreadable_images_stop_training_unless_skipped_and_predict_marks_them(finished, capsys):
    bad = [os.path.abspath(path) for path in ("set/0/0-03.png", "set/2/2-11.png")]
    os.rename("run", "intact")
    for path in bad:
        Path(path).write_bytes(b"broken")
    message = refusal(f"{MES} --out run", capsys)
    assert all(words in message for words in [*bad, "--skip-unreadable"])
    cli(f"{MES} --out run --skip-unreadable")
    assert read_json("run/metrics.json")["skipped"] == bad
    assert rows("run/frames.csv") == [r for r in rows("intact/frames.csv") if r["path"] not in bad]

    assert bad[0] in refusal("--stage predict --checkpoint run/model.pt --data set --out p", capsys)
    got = {row["path"]: row for row in rows("p/predictions.csv")}
    assert [path for path, row in got.items() if row["error"] or not row["prediction"]] == bad
    for row in rows("run/predictions.csv"):  # the others' rows have not shifted
        assert float(got[row["path"]]["p_0"]) == pytest.approx(float(row["p_0"]), abs=1e-5)


@pytest.mark.parametrize(
    "sizes, flags, phases, warning",
    [
        ((12, 11), "--batch-size 2", 3, ""),  # 17 frames to train on: a last batch of one
        ((12, 11), "--batch-size 5 --mix cutmix", 3, ""),
        ((12, 11), "--batch-size 500", 3, ""),
        ((12, 11), "--precision bf16 --loss cdw-ce --optimizer lars", 3, ""),
        ((12, 11), "--precision fp16", 3, ""),
        ((12, 11), "--tau 0", 2, "the noisy phase is skipped"),
        ((12, 11), "--tau 1", 2, "the clean phase is skipped"),
        ((20, 2), "", 3, "the val split has no frames of class 1"),
    ],
)
def test_small_and_lopsided_data_trains(sizes, flags, phases, warning, tiny):
    graded("set", sizes)
    cli(f"{MES} --out run {flags}")
    assert len(read_log("run")) == 2 * phases
    if warning:
        assert warning in " ".join(read_json("run/metrics.json")["warnings"])


def test_an_undefined_figure_is_null(tiny):
    graded("set", (30, 2))
    cli(f"{PLAIN} --out run --epochs 4")
    test = read_json("run/metrics.json")["test"]
    assert test["accuracy"] == 1 and test["qwk"] is None


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_checkpoint(tiny, monkeypatch, capsys):
    cli(f"{PLAIN} --out good --epochs 1")
    real = train.models.learning_rate
    monkeypatch.setattr(train.models, "learning_rate", lambda *a: 1e30 if a[2] else real(*a))
    assert "lower --lr" in refusal(f"{PLAIN} --out run", capsys)
    assert same_weights("run/model.pt", "good/model.pt")
    assert len(torch.load("run/last.pt")["log"]) == 1


def test_the_checkpoint_keeps_its_rule_and_predict_can_override_it(tiny):
    cli(f"{PLAIN} --decide median --out run")
    saved = torch.load("run/model.pt")
    saved["state_dict"]["6.weight"].zero_()
    saved["state_dict"]["6.bias"] = torch.tensor([0.4, 0.25, 0.35]).log()
    torch.save({**saved, "temperature": 1.0}, "fixed.pt")
    cli("--stage predict --checkpoint fixed.pt --data set --out kept")
    cli("--stage eval --checkpoint fixed.pt --data set --decide argmax --out other")
    assert {row["prediction"] for row in rows("kept/predictions.csv")} == {"1"}
    assert {row["prediction"] for row in rows("other/predictions.csv")} == {"0"}
    assert read_json("other/metrics.json")["test"]["confusion"] == [[4, 0, 0]] * 3


def test_a_run_is_calibrated_on_its_validation_split(tiny):
    graded("large", (100, 100, 100))
    cli(f"{PLAIN} --data large --batch-size 32 --out run")
    saved = torch.load("run/model.pt")
    torch.save(saved | {"temperature": 1.0}, "raw.pt")
    val = [row for row in rows("run/frames.csv") if row["split"] == "val"]
    paths, truth = [row["path"] for row in val], [int(row["label"]) for row in val]
    raw, got = (Grader(path, device="cpu")(paths) for path in ("raw.pt", "run/model.pt"))
    want = torch.tensor(probabilities(raw, range(3))).log().div(saved["temperature"]).softmax(1)
    assert saved["temperature"] != 1 and probabilities(got, range(3)) == pytest.approx(
        want, abs=1e-5
    )
    held = [row["low"] <= label <= row["high"] for row, label in zip(got, truth, strict=True)]
    assert (
        sum(held) >= 23 and len(held) == 24
    )  # the threshold is the 23rd score, as 25 x 0.9 = 22.5
    assert read_json("run/metrics.json")["val"]["coverage"] == pytest.approx(sum(held) / 24)
    cli("--stage predict --checkpoint run/model.pt --data set --coverage 0.99 --out wide")
    ends = {(row["low"], row["high"], row["review"]) for row in rows("wide/predictions.csv")}
    assert ends == {("0", "2", "uncertain")}


def test_fine_tuning_continues_from_the_whole_model(tiny, capsys):
    cli(f"{PLAIN} --backbone resnet50 --image-size 40 --out first")
    tune = "--stage mes --data set --protocol std-a --device cpu --checkpoint first/model.pt"
    cli(f"{tune} --epochs 1 --lr 1e-9 --out second")
    first, second = (torch.load(f"{run}/model.pt") for run in ("first", "second"))
    torch.testing.assert_close(second["state_dict"]["6.weight"], first["state_dict"]["6.weight"])
    assert (second["backbone"], second["image_size"]) == ("resnet50", 40)
    assert read_json("second/config.json")["optimizer"] == "sgd"  # that backbone's recipe

    assert "fixes --image-size at 40" in refusal(f"{tune} --image-size 32", capsys)
    assert "pass it as --weights" in refusal(f"{tune} --stage quality", capsys)
    picture("set/3/new.png")
    assert "--checkpoint has only 0, 1, 2" in refusal(tune, capsys)
    cli(f"{PLAIN} --weights first/model.pt --out third")
    assert "starts a new head" in read_json("third/metrics.json")["warnings"][0]


# Mistakes


MISTAKES = [
    ("--data nowhere", "--data nowhere: no such"),
    ("--data empty", "holds no images"),
    ("--data one --protocol std-a", "only one grade"),
    ("--data set", "folders named clean and noisy"),
    ("--quality partial.csv", "no quality score for 59 of 60"),
    ("--quality run/model.pt --out other", "--stage quality run"),
    ("--protocol std-c --tau 1", "under two clean"),
    ("--tau 1.5", "--tau: must be from 0 to 1"),
    ("--lr nan", "--lr: must be"),
    ("--batch-size 1", "--batch-size: must be at least 2"),
    ("--weights nothing.pth", "nothing.pth: no such file"),
    ("--device cuda:99", "--device cuda:99"),
    ("--fold 1", "--folds"),
    ("--patient-pattern (", "--patient-pattern"),
    ("--classes 0,1", "has grade 2"),
    ("--data run/frames.csv", "inputs"),
]


def test_a_mistake_is_named_and_harms_no_earlier_run(finished, capsys):
    before = contents("run")
    os.mkdir("empty")
    graded("one", (9,))
    Path("partial.csv").write_text("path,quality\nset/0/0-00.png,1")
    for flags, words in MISTAKES:
        assert words in refusal(f"{MES} --out run --overwrite {flags}", capsys)
        assert contents("run") == before, flags


def test_a_folder_is_never_reused_by_accident(tiny, capsys):
    cli(PLAIN)
    cli(PLAIN)
    assert sorted(os.listdir("runs")) == ["mes-convnext_tiny", "mes-convnext_tiny-2"]
    run = "runs/mes-convnext_tiny"
    assert "needs --out" in refusal(f"{PLAIN} --overwrite", capsys)
    assert "--resume or --overwrite" in refusal(f"{PLAIN} --out {run}", capsys)
    scoring = f"--stage eval --checkpoint {run}-2/model.pt --data set --out {run} --overwrite"
    assert "never replaces" in refusal(scoring, capsys)
    with files.lock(Path(run)):
        assert "another run" in refusal(f"{PLAIN} --out {run} --overwrite", capsys)

    for name in ("notes.txt", "report.html"):
        Path(run, name).write_text("mine")
    cli(f"{PLAIN} --out {run} --overwrite --epochs 1")
    assert Path(run, "notes.txt").read_text() == "mine" and not Path(run, "report.html").exists()
    assert len(read_log(run)) == 1
    os.mkdir("theirs")
    Path("theirs/model.pt").write_text("someone's")
    assert "no readable config.json" in refusal(f"{PLAIN} --out theirs --overwrite", capsys)


# Checkpoints


def version_1():
    """A model.pt made from docs/files.md alone. Its head always gives 0.25 and 0.75."""
    state = torchvision.models.resnet18(num_classes=2).state_dict()
    state |= {"fc.weight": torch.zeros(2, 512), "fc.bias": torch.tensor([1.0, 3.0]).log()}
    return {
        **{"format": "cloe", "version": 1, "stage": "mes", "backbone": "resnet18"},
        **{"classes": [1, 3], "image_size": 32, "mean": [0.5] * 3, "std": [0.25] * 3},
        **{"tau": 0.5, "demo": False, "phase": "all", "epoch": 7, "state_dict": state},
    }


def test_a_version_1_checkpoint_opens():
    torch.save(version_1(), "model.pt")
    cli(f"--stage predict --checkpoint model.pt --data {picture('a.png')} --out p")
    (got,) = rows("p/predictions.csv")
    assert got["prediction"] == "3" and float(got["expected_grade"]) == pytest.approx(2.5)


def test_a_damaged_foreign_or_newer_checkpoint_is_explained(capsys):
    torch.save({**version_1(), "version": models.FORMAT_VERSION + 1}, "newer.pt")
    torch.save(version_1()["state_dict"], "foreign.pt")
    Path("cut.pt").write_bytes(Path("newer.pt").read_bytes()[:100_000])
    expected = {"newer.pt": "Upgrade", "foreign.pt": "not a CLoE checkpoint", "cut.pt": "cut short"}
    expected["holed.pt"] = "damaged"
    torch.save(version_1(), "holed.pt")
    with open("holed.pt", "r+b") as file:
        file.seek(os.path.getsize("holed.pt") - 2_000_000)
        file.write(bytes(1000))
    for name, words in expected.items():
        message = refusal(f"--stage predict --checkpoint {name} --data {picture('a.png')}", capsys)
        assert name in message and words in message


@pytest.mark.parametrize(
    "entry, words",
    [
        ({"std": [0, 0, 0]}, "its std must be"),
        ({"mean": [float("nan")] * 3}, "its mean must be"),
        ({"image_size": 10**6}, "its image_size must be"),
        ({"classes": [1, 1]}, "its classes must be"),
        ({"classes": list(range(10**5))}, "do not fit its classes"),
        ({"temperature": 0}, "its temperature must be"),
        ({"conformal": torch.tensor([2.0, 1.0])}, "its conformal must be"),
        ({"stage": "quality"}, "classes are noisy, clean"),
        ({"tau": "high"}, "its tau must be"),
        ({"backbone": None}, "its backbone must be"),
        ({"backbone": "timm:hf-hub:nobody/nothing"}, "hf download nobody/nothing config.json"),
        ({"backbone": "timm:HF_HUB:nobody/nothing"}, "downloads nothing"),
    ],
)
def test_a_checkpoints_entries_are_checked(entry, words, tiny, capsys, monkeypatch):
    checkpoint("model.pt")
    torch.save(torch.load("model.pt") | entry, "model.pt")
    monkeypatch.setattr(models, "build", lambda *_: pytest.fail("a model was built"))
    assert words in refusal("--stage predict --checkpoint model.pt --data set", capsys)


def test_outputs_that_are_not_finite_are_an_error_in_every_stage(tiny, capsys):
    checkpoint("model.pt", classes=[0, 1, 2])
    checkpoint("quality.pt", classes=["noisy", "clean"], stage="quality")
    for name in ("model.pt", "quality.pt"):
        saved = torch.load(name)
        saved["state_dict"]["1.running_var"].fill_(-1)
        torch.save(saved, name)
    for stage in ("eval", "predict", "export"):
        assert "not finite" in refusal(f"--stage {stage} --checkpoint model.pt --data set", capsys)
    assert "quality.pt gives outputs" in refusal(f"{MES} --quality quality.pt", capsys)


# What a model has seen


def said(run):
    return " ".join(read_json(f"{run}/metrics.json")["warnings"])


def test_a_model_knows_its_own_and_its_ancestors_frames_under_any_name(finished, capsys):
    os.rename("run", "first")
    trained = [row for row in rows("first/frames.csv") if row["split"] == "train"]
    for i, row in enumerate(trained[::5]):  # nine frames, in other files
        Path("copies/test", row["label"]).mkdir(parents=True, exist_ok=True)
        Image.open(row["path"]).save(f"copies/test/{row['label']}/{i}.{'bmp' if i % 2 else 'png'}")
    graded("copies/train")
    graded("other")
    shutil.copy("first/model.pt", "alone.pt")
    assert b"0-00" not in Path("alone.pt").read_bytes()

    tune = "--stage mes --protocol std-a --epochs 1 --device cpu --checkpoint alone.pt"
    cli(f"{tune} --data copies --allow-overlap --out leaky")
    cli(f"{tune} --data other --out child")
    cli(f"{PLAIN} --data other --weights child/model.pt --image-size 48 --out grandchild")
    assert "9 of the 9 test files" in said("leaky") and "test files" not in said("child")
    assert "9 of the 9" in refusal("--stage eval --checkpoint child/model.pt --data copies", capsys)
    cli("--stage eval --checkpoint grandchild/model.pt --data set --out b")
    cli("--stage eval --checkpoint first/model.pt --data other --out c")
    assert (len(rows("b/predictions.csv")), len(rows("c/predictions.csv"))) == (12, 60)


def test_a_file_system_without_locks_gets_a_warning(tiny, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    cli(f"{PLAIN} --out run")
    assert "cannot lock run" in read_json("run/metrics.json")["warnings"][-1]


# Several processes


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
@pytest.mark.parametrize("noisy", [3, 9])  # too few to share, and an uneven share
def test_two_processes_train_one_run(noisy, tiny):
    graded("set", (70, 70, 70))
    frames = find_frames("set")
    data.draw_splits(frames)
    for i, frame in enumerate(sorted(frames, key=lambda frame: frame.split != "train")):
        frame.quality = float(i >= noisy)
    Path("set.csv").write_text(run_tables.format_table([asdict(frame) for frame in frames]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, *launch.split(), SCRIPT, *MES.split()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Selected") == 1 and os.listdir("runs") == ["mes-convnext_tiny"]
    run = "runs/mes-convnext_tiny"
    sizes = [line["frames"] for line in read_log(run)]
    assert sizes == [153 - noisy] * 2 + [153] * 2 + [noisy] * 2
    cli(f"--stage eval --checkpoint {run}/model.pt --data set.csv --out alone")
    test = read_json(f"{run}/metrics.json")["test"]
    alone = read_json("alone/metrics.json")["test"]
    for key in ("confusion", "brier", "coverage"):  # not the intervals: tests draw fewer rounds
        assert test[key] == alone[key]
    assert test["n"] == 42 and test["accuracy"] > 0.6


FROZEN = f"{PLAIN} --freeze --weights start.pth --lr 0.003 --batch-size 15"


def _frozen_rank(rank, folder, cache, port):
    os.chdir(folder)
    os.environ |= {"CLOE_CACHE": cache, "GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    models.build = tiny_model
    cli(f"{FROZEN} --split-by image --out two")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_give_a_frozen_head_the_weights_of_one(tiny):
    torch.save(models.build("any", 3).state_dict(), "start.pth")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = os.getcwd(), os.environ["CLOE_CACHE"], port
    torch.multiprocessing.start_processes(_frozen_rank, where, 2, start_method="forkserver")
    cli(f"{FROZEN} --out one")
    one, two = (torch.load(f"{run}/model.pt")["state_dict"]["6.weight"] for run in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-3)
