"""--resume gives the unbroken result, or names what differs. test_formats.py has older runs."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import CURRICULUM as MES
from support import (
    FOLDS,
    FROM_REPORTS,
    FROZEN,
    ORDINARY,
    QUICK,
    SMALL,
    assert_refused,
    broken_run,
    checkpoint,
    cli,
    contents,
    graded,
    interrupted,
    notes,
    picture,
    read_json,
    read_log,
    record_procedure,
    refusal,
    rows,
    same_weights,
)
from test_review import on_page

import ablate
import models
import train
from grader import Grader
from harness import files
from harness.grading import scoring
from harness.networks import frozen
from harness.pages import results
from harness.stages import resuming, saved_grades

PREDICT = "--stage predict --checkpoint model.pt --data t.csv --out p"


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    """So that `interrupted` counts only a frozen head's real epochs."""
    monkeypatch.setattr(frozen, "_WARM_UP_FRAMES", 0)


def assert_same_run(resumed, whole):
    assert sorted(os.listdir(resumed)) == sorted(os.listdir(whole))
    for table in Path(whole).rglob("*.csv"):
        assert rows(resumed / table.relative_to(whole)) == rows(table)
    for model in Path(whole).rglob("*.pt"):
        twin = resumed / model.relative_to(whole)
        assert same_weights(twin, model) and read_log(twin.parent) == read_log(model.parent)
    assert read_json(f"{resumed}/metrics.json") == read_json(f"{whole}/metrics.json")


# Training. An epoch has 3 steps in the clean phase, 5 in all, and 2 in the noisy one.


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "mishap, epochs_kept",
    [
        ("SIGKILL:step:2", 0),
        ("SIGINT:step:5", 1),
        ("SIGKILL:log.jsonl:2", 2),  # at a phase change, between two of the epoch's files
        ("SIGTERM:step:14", 3),
        ("SIGKILL:writing:4", 3),
        ("FULL:last.pt:4", 3),
        ("SIGKILL:step:20", 5),
        ("SIGKILL:metrics.json:1", 6),
    ],
)
def test_resume_gives_exactly_the_unbroken_run(mishap, epochs_kept, finished):
    code, said = broken_run(f"{MES} --out broken --resume", mishap)
    assert code and "Traceback" not in said, said
    last = Path("broken/last.pt")
    kept = len(torch.load(last)["log"]) if last.exists() else 0
    sudden = mishap.startswith(("SIGKILL:step", "SIGTERM"))  # it may cut a pending write short
    assert epochs_kept - sudden <= kept <= epochs_kept

    cli(f"{MES} --out broken --resume")
    assert_same_run("broken", "curriculum")


@pytest.mark.parametrize(
    "flags, change, words",
    [
        (f"{FROZEN} --data set.csv --epochs 4", "--weights other.pth", "contents of --weights"),
        (FROM_REPORTS, "--quality judge.pt", "--quality was"),
        (f"{ORDINARY} --folds 3", "--folds 2", "made with --folds 3"),
    ],
)
def test_each_kind_of_run_resumes_exactly_or_names_the_change(
    flags,
    change,
    words,
    reports,
    monkeypatch,
    capsys,
):
    torch.save(models.build("any", 3).state_dict(), "other.pth")
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    cli(f"{flags} --out whole")
    interrupted(f"{flags} --out run", monkeypatch, capsys, epoch=6)
    assert_refused(f"{flags} --out run", capsys, "--resume")
    assert_refused(f"{flags} --out run --resume {change}", capsys, words)
    if "--folds" in flags:
        assert_refused(f"{ORDINARY} --out run --resume", capsys, "--folds 3")
    cli(f"{flags} --out run --resume")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("more, epoch", [("", 2), ("--folds 2", 4)])
def test_a_run_resumes_and_is_reviewed_after_its_files_have_moved(
    more, epoch, tiny, monkeypatch, capsys
):
    cli(f"{ORDINARY} --data set {more} --out whole")
    interrupted(f"{ORDINARY} --data set {more} --out run", monkeypatch, capsys, epoch)
    shutil.move("set", "moved")
    cli(f"{ORDINARY} --data moved {more} --out run --resume --images moved")
    want = rows("whole/predictions.csv")
    want = [row | {"path": row["path"].replace("/set/", "/moved/")} for row in want]
    assert rows("run/predictions.csv") == want
    cli("--stage review --data whole --images moved --no-hide-names")
    assert {frame["path"] for frame in on_page()} <= {row["path"] for row in want}


def test_resume_names_what_differs(tiny, monkeypatch, capsys):
    interrupted(f"{MES} --out run", monkeypatch, capsys)
    before, resume, table = (
        contents("run"),
        f"{MES} --out run --resume",
        Path("set.csv").read_text(),
    )
    assert "lr was 0.03, and is now 0.1" in refusal(f"{resume} --lr 0.1", capsys)
    picture("set/1/patient_105.png", level=0)
    assert "patient_105.png" in refusal(resume, capsys)
    for row, words in (("set/0/patient_000.png,1,0.2", "another label"), ("", "are missing")):
        Path("set.csv").write_text(table.replace("set/0/patient_000.png,0,0.2", row))
        assert re.search(f"{words}.*patient_000.png", refusal(resume, capsys))
    assert contents("run") == before
    os.remove("run/last.pt")
    assert "last.pt" in refusal(resume, capsys) and Path("run/model.pt").exists()


def test_resume_keeps_its_own_scores_and_split(tiny, monkeypatch, capsys):
    graded("views", (20, 20), ["noisy", "clean"])
    quality = f"--stage quality --data views {SMALL} --epochs 6 --lr 0.1"
    cli(quality)
    cli(f"{MES} --data set --out whole")
    interrupted(f"{MES} --data set --out run", monkeypatch, capsys)
    cli(f"{quality} --seed 1")
    added = picture("set/0/added.png")
    assert "1 frame(s) were added" in refusal(f"{MES} --data set --out run --resume", capsys)
    added.unlink()
    cli(f"{MES} --data set --out run --resume")
    assert same_weights("run/model.pt", "whole/model.pt")
    assert rows("run/predictions.csv") == rows("whole/predictions.csv")


def test_timed_rows_of_a_procedure_have_real_digests(reports, monkeypatch, capsys):
    Path("reports.csv").write_text(Path("reports.csv").read_text().replace(".mp4", ".mp4#t=2"))
    line = f"{FROM_REPORTS} --procedure-labels --out run --resume"
    interrupted(line, monkeypatch, capsys)
    assert min(map(abs, read_json("run/digests.json"))) > 2**32
    record_procedure("videos/0/9.mp4", 0, 77)
    assert_refused(line, capsys, "pixels differ", "9.mp4")


def test_a_finished_cross_validation_keeps_its_named_test_split(finished, capsys):
    before, table = contents("cv"), Path("t.csv").read_text()
    Path("t.csv").write_text("\n".join(line for line in table.split() if "test" not in line))
    assert "named test split has other" in refusal(f"{FOLDS} --out cv --resume", capsys)
    Path("t.csv").write_text(table)
    os.remove("set/0/patient_000.png")
    assert "named test split has other" in refusal(f"{FOLDS} --out cv --resume", capsys)
    assert contents("cv") == before


def test_a_finished_cross_validation_keeps_its_held_out_result(reports, capsys):
    judge = checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    cli(line := f"{FROM_REPORTS} --quality {judge} --tau 0 --folds 2 --out cv --resume")
    before, table, video = contents("cv"), Path("reports.csv").read_text(), Path("videos/0/0.mp4")
    Path("reports.csv").write_text(table.replace("0.mp4,0,p0", "0.mp4,2,p0"))
    assert_refused(line, capsys, "named test split has other")
    Path("reports.csv").write_text(table)
    kept = video.read_bytes()
    record_procedure(video, 2, 77)
    assert_refused(line, capsys, "named test split")
    video.write_bytes(kept)
    cli(line)
    checkpoint(judge, classes=["noisy", "clean"], stage="quality", temperature=2.0)
    assert_refused(line, capsys, "--quality")
    assert contents("cv") == before


# Predicting


@pytest.fixture
def models_and_table(tiny, monkeypatch):
    checkpoint("model.pt")
    checkpoint("judge.pt", classes=["noisy", "clean"], stage="quality")
    lines = [f"{row['path']},v{i // 7}" for i, row in enumerate(rows("set.csv"))]
    Path("t.csv").write_text("\n".join(["path,procedure", *lines]))
    monkeypatch.setattr(saved_grades, "_PIECE", 16)


def break_off(flags, monkeypatch, capsys):
    """Interrupt a prediction after its first piece."""
    calls, real = [], scoring.grade

    def grade(*args):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(scoring, "grade", grade)
        refusal(flags, capsys)


@pytest.mark.parametrize("first, then", [("--quality judge.pt", ""), ("", "--quality judge.pt")])
def test_a_prediction_neither_gains_nor_loses_its_quality_model(
    first, then, models_and_table, monkeypatch, capsys
):
    break_off(f"{PREDICT} {first}", monkeypatch, capsys)
    assert "--quality was" in refusal(f"{PREDICT} {then} --resume", capsys)
    cli(f"{PREDICT} {first} --resume")
    assert {bool(row.get("quality")) for row in rows("p/predictions.csv")} == {bool(first)}
    assert "--quality was" in refusal(f"{PREDICT} {then} --resume", capsys)


def test_pieces_that_an_earlier_release_mixed_are_graded_again(
    models_and_table, monkeypatch, capsys
):
    break_off(f"{PREDICT} --quality judge.pt", monkeypatch, capsys)
    Path("p/config.json").write_text(json.dumps(read_json("p/config.json") | {"quality": None}))
    cli(f"{PREDICT} --resume")
    assert "quality" not in rows("p/predictions.csv")[0]


def test_a_finished_prediction_is_finished_only_for_the_same_command(models_and_table, capsys):
    cli(PREDICT)
    cli(f"{PREDICT} --resume")
    assert "already finished" in capsys.readouterr().out
    assert "precision was" in refusal(f"{PREDICT} --resume --precision bf16", capsys)
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",v0", ",v1"))
    assert "7 frame(s) have another procedure" in refusal(f"{PREDICT} --resume", capsys)


def test_overwriting_a_prediction_needs_its_files(models_and_table, capsys):
    cli(PREDICT)
    before = contents("p")
    shutil.rmtree("set/0")
    assert "20 unreadable" in refusal(f"{PREDICT} --overwrite", capsys)
    for path in Path("set").glob("*/*"):
        path.write_text("no picture")
    assert "60 unreadable" in refusal(f"{PREDICT} --overwrite --skip-unreadable", capsys)
    assert contents("p") == before


def test_a_broken_prediction_resumes_to_the_same_tables(models_and_table, monkeypatch, capsys):
    flags = PREDICT.removesuffix(" --out p")
    calls, real = [], Grader.stream

    def stream(self, images, known):
        calls.append(len(images))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(self, images, known)

    monkeypatch.setattr(Grader, "stream", stream)
    with files.lock(Path("taken")):
        assert "another run" in refusal(f"{flags} --out taken", capsys)
    assert "cannot write" in refusal(f"{flags} --out t.csv/inside", capsys) and not calls
    assert "--resume" in refusal(f"{flags} --out p", capsys)
    with pytest.raises(ValueError, match="with --resume"):
        results.read_run(Path("p"))
    with open("p/unfinished.jsonl", "a") as file:
        file.write('\n["half a li')
    assert "fps was" in refusal(f"{flags} --out p --resume --fps 3", capsys)
    shutil.copy("model.pt", "kept.pt")
    checkpoint("model.pt", tau=0.5, temperature=2.0)
    assert "contents of --checkpoint" in refusal(f"{flags} --out p --resume", capsys)
    shutil.copy("kept.pt", "model.pt")

    cli(f"{flags} --out p --resume")
    assert calls == [16, 16, 16, 16, 12]
    cli(f"{flags} --out whole")
    assert sorted(os.listdir("p")) == sorted(os.listdir("whole"))
    for name in ("predictions.csv", "procedures.csv"):
        assert Path("p", name).read_bytes() == Path("whole", name).read_bytes()
    assert "are missing" in refusal(
        f"{flags} --out p --resume --data set/0/patient_000.png", capsys
    )


def test_resuming_a_finished_prediction_hides_no_failure_and_no_changed_file(tiny, capsys):
    flags = f"--stage predict --checkpoint {checkpoint('model.pt')} --data set --out run --resume"
    Path("set/0/patient_000.png").write_text("cut")
    for _ in range(2):
        assert "patient_000.png" in refusal(flags, capsys)
    picture("set/0/patient_000.png")
    assert "have changed since they were graded" in refusal(flags, capsys)


@pytest.mark.parametrize("name", models.OPTIMIZER_RATES)
def test_optimizer_state_survives_a_change_of_memory_layout(name):
    def step(model, state):
        state.optimizer.zero_grad()
        model(images).square().sum().backward()
        state.optimizer.step()

    images, args = torch.randn(2, 3, 5, 5), train.Config(optimizer=name, lr=0.01)
    first, second = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(3, 4, 3)
    step(first, state := train.State(first, args))
    last = {"model": first.state_dict(), "optimizer": state.optimizer.state_dict(), "log": []}
    torch.save(last | {"scaler": {}, "phase_best": {}, "selected": {}}, "last.pt")
    second.to(memory_format=torch.channels_last)
    resuming.restore(torch.load("last.pt"), second, None, restored := train.State(second, args))
    step(second, restored)
    step(first, state)
    torch.testing.assert_close(second.weight, first.weight)


def test_a_cross_validation_and_a_study_go_on_after_a_move_and_rewrite_nothing(
    tiny, monkeypatch, capsys
):
    graded("d/train")
    graded("d/test", (4, 4, 4), prefix="patient_9")
    cv = f"{QUICK} --folds 2"
    study = f"{SMALL} --protocols std-a --seeds 0 1 --out study"
    cli(f"{cv} --data d --out whole")
    cli(f"{cv} --data d --out apart --fold 0")
    cli(f"{QUICK} --data d --out before")
    interrupted(f"{study} --data d", monkeypatch, capsys, epoch=4, main=ablate.main)
    before = contents("whole") | contents("apart/fold-0")
    shutil.move("d", "moved")

    moved = "--data moved --images moved"
    cli(f"{cv} {moved} --out whole --resume")
    cli(f"{cv} {moved} --out apart --fold 1")
    assert contents("whole") | contents("apart/fold-0") == before
    for name in ("predictions.csv", "held-out.csv"):
        want = Path("whole", name).read_text().replace("/d/", "/moved/")
        assert Path("apart", name).read_text() == want
    ablate.main(f"{study} {moved}".split())
    assert rows("study/table-test.csv")[0]["seeds"] == "2"
    cli(f"{QUICK} --data moved --out after")
    ablate.main(["--compare", "before", "after"])
    assert rows("runs/compare/compare.csv")[1]["accuracy_diff"] == "0.0"


def test_a_named_test_split_is_scored_after_it_was_mended_and_the_run_was_killed(finished):
    kept = Path("set/0/patient_000.png").read_bytes()
    Path("set/0/patient_000.png").write_text("no picture")
    cli(line := f"{FOLDS} --out late --resume")
    assert "is not scored" in notes("late")
    Path("set/0/patient_000.png").write_bytes(kept)
    shutil.copy("cv/held-out.csv", "late")  # as a kill before metrics.json would leave it
    cli(line)
    assert read_json("late/metrics.json")["held_out"] == read_json("cv/metrics.json")["held_out"]
    assert "is not scored" not in notes("late")
