"""Which frames and patients are new to a model."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from support import (
    ORDINARY,
    TINY,
    assert_refused,
    cli,
    graded,
    notes,
    picture,
    read_json,
    refusal,
    rows,
)


def test_a_model_knows_its_own_and_its_ancestors_frames_under_any_name(finished, capsys):
    os.rename("run", "first")
    trained = [row for row in rows("first/frames.csv") if row["split"] == "train"]
    for i, row in enumerate(trained[::5]):  # nine frames, in other files
        Path("copies/test", row["label"]).mkdir(parents=True, exist_ok=True)
        Image.open(row["path"]).save(
            f"copies/test/{row['label']}/patient_8{i}.{'bmp' if i % 2 else 'png'}"
        )
    graded("copies/train", prefix="patient_7")
    graded("other", prefix="patient_9")
    shutil.copy("first/model.pt", "alone.pt")
    assert b"patient_0" not in Path("alone.pt").read_bytes()

    tune = "--stage mes --protocol std-a --epochs 1 --device cpu --checkpoint alone.pt"
    cli(f"{tune} --data copies --allow-overlap --out leaky")
    cli(f"{tune} --data other --out child")
    cli(f"{ORDINARY} --data other --weights child/model.pt --image-size 48 --out grandchild")
    assert "9 of the 9 test files" in notes("leaky") and "test files" not in notes("child")
    assert "9 of the 9" in refusal("--stage eval --checkpoint child/model.pt --data copies", capsys)
    cli("--stage eval --checkpoint grandchild/model.pt --data set --out b")
    cli("--stage eval --checkpoint first/model.pt --data other --out c")
    assert (len(rows("b/predictions.csv")), len(rows("c/predictions.csv"))) == (12, 60)


def test_eval_and_fine_tuning_test_only_on_what_is_new(case, capsys):
    case("seen_frames")
    cli(f"{TINY} --data t.csv --out a")
    cli("--stage eval --checkpoint a/model.pt --data t.csv --out e")
    assert "128 of the 160" in capsys.readouterr().out
    assert rows("e/predictions.csv") == rows("a/predictions.csv")
    tune = "--stage mes --protocol std-a --epochs 1 --checkpoint a/model.pt --data grown.csv"
    cli(f"{tune} --out b")
    seen = {row["patient"] for row in rows("a/frames.csv") if row["split"] != "test"}
    assert seen.isdisjoint(row["patient"] for row in rows("b/predictions.csv"))
    assert_refused(f"{tune} --folds 2", capsys, "--allow-overlap")

    trained = next(row for row in rows("a/frames.csv") if row["split"] == "train")
    for path in (trained["path"], picture("new.png")):  # nothing is left; the patient is shared
        Path("one.csv").write_text(f"path,label,patient\n{path},0,0{trained['patient']}")
        line = "--stage eval --checkpoint a/model.pt --data one.csv"
        assert_refused(line, capsys, "--allow-overlap")
        cli(f"{line} --allow-overlap --out one --overwrite")
        assert "optimistic" in str(read_json("one/metrics.json")["warnings"])


def test_eval_finds_new_frames_of_known_patients_with_no_column_or_no_run(tiny, capsys):
    cli([*f"{TINY} --data set.csv --out run".split(), "--patient-pattern", r"(\d+)\.png"])
    known = next(row for row in rows("run/frames.csv") if row["split"] == "train")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8)).save(
        "new.png"
    )
    lines = [f"{path},0,{known['patient']}" for path in (known["path"], "new.png")]
    Path("new.csv").write_text("\n".join(["path,label,study_id", *lines]))
    said = refusal("--stage eval --checkpoint run/model.pt --data new.csv", capsys)
    assert "no patient is known for" in said and "new.png" in said
    shutil.copy("run/model.pt", "copy.pt")
    line = "--stage eval --checkpoint copy.pt --data new.csv --columns patient=study_id"
    assert f"selected on: {known['patient']}" in refusal(line, capsys)
