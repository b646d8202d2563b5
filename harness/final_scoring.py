"""The end of training: calibrating a run's models, and scoring them as `eval` would."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import data, inputs, lineage, metrics, run_tables, runs, saving, scoring, terminal
from .grading import ensemble, grader
from .networks import checkpoints, frozen
from .reading import checks, decoding
from .run_tables import Row
from .settings import Settings

# The logits (N, K) of some frames, and what decoding found.
_Outputs = tuple[Tensor, list[decoding.Facts]]


def conclude(
    frames: list[data.Frame],
    notes: list[str],
    args: Settings,
    features: frozen.Features | None = None,
) -> None:
    """Finish a run. With the frames' `features`, the backbone need not run again."""
    graded: dict[str, list[Row]] = {}
    selected = {}
    paths = [args.folder / "model.pt", args.folder / "model-last-phase.pt"]
    for path in filter(Path.exists, paths):
        model = grader.Grader(path, device=args.device)
        selected[path.stem] = scoring.origin(model)
        for split in ("val", "test"):
            positions = data.positions(frames, split).tolist()
            chosen = [frames[i] for i in positions]
            if features:
                outputs = _from_features(model, features, positions)
            else:
                outputs = _from_pixels(model, chosen)
            if split == "val" and args.stage == "mes":
                _calibrate(model, outputs[0], data.class_indices(chosen, args.classes), args)
            graded[f"{path.stem}-{split}"] = _rows(model, outputs, chosen)
    probs: Any = {
        name: run_tables.probabilities(rows, args.classes) for name, rows in graded.items()
    }
    with runs.atomic(args.folder / "probabilities.npz") as file:
        np.savez(file, **probs)

    if args.stage == "quality":
        checks.check_spread([row["quality"] for row in graded["model-test"]])
    by_procedure = scoring.save_tables(graded["model-test"], args)
    results: dict[str, Any] = {
        "selected": selected["model"],
        "val": scoring.figures(graded["model-val"], args, frames),
        "test": scoring.figures(graded["model-test"], args, frames, by_procedure),
    }
    if args.stage == "quality" and grader.near_chance(results["test"]):  # to warn its users
        saving.save("model.pt", checkpoints.read_model(paths[0]) | {"near_chance": True}, args)
    if args.fold_count:  # the mean of the folds checks that it has this very model
        results["model_digest"] = runs.files_digest(paths[:1])
    print(terminal.format_selection(results))
    saving.finish(results, notes, args)
    (args.folder / "last.pt").unlink()


def _from_pixels(model: grader.Grader, frames: list[data.Frame]) -> _Outputs:
    paths = [frame.path for frame in frames]
    decoded = decoding.decode_all(paths, model.preprocess.size, model.about["trim"])
    pairs = data.progress(zip(paths, decoded, strict=True), len(paths), "scoring")
    logits, facts = [], []
    for batch in decoding.batched(pairs, grader.BATCH):
        errors = {path: got for path, got in batch if isinstance(got, str)}
        checks.drop_unreadable(frames, errors, skip=False)
        readable = [got for _, got in batch if not isinstance(got, str)]
        logits.append(model._logits(model.view(readable)))
        facts += [got.facts for got in readable]
    return torch.cat(logits), facts


def _from_features(model: grader.Grader, store: frozen.Features, positions: list[int]) -> _Outputs:
    network, values = model.model, store.values[positions]
    if isinstance(network, ensemble.Mean):
        logits = network.average(frozen.logits(network.members[0], values))
    else:
        logits = frozen.logits(network, values)
    return logits, [store.facts[i] for i in positions]


def _rows(model: grader.Grader, outputs: _Outputs, frames: list[data.Frame]) -> list[Row]:
    return model._rows(*outputs, ({"path": f.path, **scoring.known(f)} for f in frames))


def _calibrate(model: grader.Grader, logits: Tensor, labels: Tensor, args: Settings) -> None:
    """Fit a temperature and the grade intervals, and put them in the model and in its file."""
    probs = np.array(model._calibrated(logits))
    temperature = metrics.fit_temperature(labels, probs)
    scores = metrics.conformal_scores(labels, metrics.temper(probs, temperature))
    fitted = checkpoints.About(temperature=temperature, conformal=torch.from_numpy(scores))
    model.about |= fitted
    saving.save(Path(model.name).name, checkpoints.read_model(model.name) | fitted, args)


def held_out(listed: list[data.Frame], args: Settings) -> list[Row]:
    """The rows that a cross-validation's mean gives the named test split, if there is one."""
    frames = [frame for frame in listed if frame.split == "test"]
    if not frames:
        return []
    model = grader.Grader(args.folder, device=args.device)
    checks.check_labels(listed, model.classes, "the model")
    if args.freeze:
        assert isinstance(model.model, ensemble.Mean)
        everything, paths = ([frame.path for frame in some] for some in (listed, frames))
        store = frozen.Features(model.model.members[0], everything, paths, args)
        frames = checks.drop_unreadable(frames, store.unreadable, args.skip_unreadable)
        outputs = _from_features(model, store, list(range(len(frames))))
    else:
        bad = decoding.unreadable([frame.path for frame in frames], args.image_size, args.trim)
        frames = checks.drop_unreadable(frames, bad, args.skip_unreadable)
        outputs = _from_pixels(model, frames)
    lineage.check_test(args.folder, model.about, frames, outputs[1])
    inputs.add_quality(frames, args, required=False)
    return _rows(model, outputs, frames)
