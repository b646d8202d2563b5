"""The end of training: calibrating a run's models, and scoring them as `eval` would."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import data, inputs, lineage, metrics, run_tables, runs, saving, scoring, terminal
from .grading import ensemble, grader, unfamiliar
from .networks import checkpoints, frozen, pooling
from .reading import cache, checks, decoding, videos
from .run_tables import Row
from .settings import Settings


class _Outputs(NamedTuple):
    """What a model gives some frames, in the order of `Grader._rows`."""

    logits: Tensor  # (N, K)
    features: list[Tensor]  # (N, D) for each network in the model
    facts: list[decoding.Facts]
    known: list[Row]  # what the data says about each frame


def conclude(
    frames: list[data.Frame], notes: list[str], args: Settings, store: cache.Store | None = None
) -> None:
    """Finish a run. With the `store` that it trained from, less is computed again."""
    graded: dict[str, list[Row]] = {}
    selected = {}
    paths = [args.folder / "model.pt", args.folder / "model-last-phase.pt"]
    for path in filter(Path.exists, paths):
        model = grader.Grader(path, device=args.device)
        selected[path.stem] = scoring.origin(model)
        for split in ("val", "test"):
            positions = data.positions(frames, split).tolist()
            outputs = _outputs(model, frames, positions, store)
            if split == "val" and args.stage == "mes":
                _calibrate(model, outputs, _training_features(model, frames, store, args), args)
            damaged = _damaged([frames[i] for i in positions], store)
            graded[f"{path.stem}-{split}"] = _in_order(model._rows(*outputs) + damaged)
    probs: Any = {k: run_tables.probabilities(rows, args.classes) for k, rows in graded.items()}
    with runs.atomic(args.folder / "probabilities.npz") as file:
        np.savez(file, **probs)

    if args.stage == "quality":
        checks.check_spread([row["quality"] for row in graded["model-test"]])
    unfamiliar.warn_if_many(graded["model-test"])
    by_procedure = scoring.save_tables(graded["model-test"], args)
    scoring.save_raters(frames, args)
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


def _outputs(
    model: grader.Grader, frames: list[data.Frame], positions: list[int], store: cache.Store | None
) -> _Outputs:
    chosen = [frames[i] for i in positions]
    known = [Row(path=frame.path) | run_tables.known(frame) for frame in chosen]
    if isinstance(store, pooling.Samples):
        sample = store.of(chosen)
        return _Outputs(_head(model, sample.values), [sample.values], sample.facts, sample.rows)
    if isinstance(store, frozen.Features):
        values = store.values[positions]
        return _Outputs(_head(model, values), [values], [store.facts[i] for i in positions], known)

    parts, facts = [], []
    batches = list(decoding.batched(positions, grader.BATCH))
    paths = [frame.path for frame in chosen]
    decoded = decoding.decode_all(paths, model.preprocess.size, model.about["trim"])
    for batch in data.progress(batches, len(batches), "scoring"):
        if isinstance(store, cache.Images):
            images = model.preprocess(*store.take(torch.tensor(batch), model.device))
            facts += [store.facts[i] for i in batch]
        else:
            pictures = {frames[i].path: next(decoded) for i in batch}
            errors = {path: got for path, got in pictures.items() if isinstance(got, str)}
            checks.report_unreadable(errors, skip=False)
            readable = [got for got in pictures.values() if not isinstance(got, str)]
            images = model.view(readable)
            facts += [got.facts for got in readable]
        parts.append(model._infer(images, tapped=True))
    logits, features = zip(*parts, strict=True)
    by_network = [torch.cat(own) for own in zip(*features, strict=True)]
    return _Outputs(torch.cat(logits), by_network, facts, known)


def _head(model: grader.Grader, features: Tensor) -> Tensor:
    """A frozen model's logits, for which its backbone need not run again."""
    if isinstance(model.model, ensemble.Mean):
        return model.model.average(frozen.logits(model.model.members[0], features))
    return frozen.logits(model.model, features)


def _damaged(frames: list[data.Frame], store: cache.Store | None) -> list[Row]:
    """The rows that `eval` would give the procedures' damaged files."""
    if not isinstance(store, pooling.Samples):
        return []
    return [
        Row(path=frame.path, error=store.errors[frame.path]) | run_tables.known(frame)
        for frame in frames
        if frame.path in store.errors
    ]


def _in_order(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: videos.file_and_time(row["path"]))


def _usable_features(outputs: _Outputs, args: Settings) -> Tensor:
    """Of the frames that count in training. A blank frame must never become familiar."""
    counted = [
        pooling.is_usable(fact, row, args.tau) if args.procedure_labels else not fact.blank
        for fact, row in zip(outputs.facts, outputs.known, strict=True)
    ]
    return outputs.features[0][torch.tensor(counted)]


def _training_features(
    model: grader.Grader, frames: list[data.Frame], store: cache.Store | None, args: Settings
) -> Tensor:
    positions = data.positions(frames, "train").tolist()
    if not args.procedure_labels:  # a procedure's rows must stay together
        positions = decoding.evenly(positions, unfamiliar.MOST_FRAMES)
    features = _usable_features(_outputs(model, frames, positions, store), args)
    return features[decoding.evenly(range(len(features)), unfamiliar.MOST_FRAMES)]


def _calibrate(model: grader.Grader, val: _Outputs, training: Tensor, args: Settings) -> None:
    """Fit the temperature, the grade intervals and the distance, for the model and for its file."""
    fitted = checkpoints.About()
    if not args.procedure_labels:  # the first two need frame labels
        labels = data.class_indices(run_tables.frames_of(val.known), args.classes)
        probs = np.array(model._calibrated(val.logits))
        fitted["temperature"] = metrics.fit_temperature(labels, probs)
        scores = metrics.conformal_scores(labels, metrics.temper(probs, fitted["temperature"]))
        fitted["conformal"] = torch.from_numpy(scores)
    try:
        fitted["familiar"] = [unfamiliar.fit(training, _usable_features(val, args))]
    except ValueError as reason:
        if Path(model.name).name == "model.pt" and terminal.is_new(str(reason)):
            print(f"This model cannot flag unfamiliar frames, because {reason}.")
    model.about |= fitted
    saving.save(Path(model.name).name, checkpoints.read_model(model.name) | fitted, args)


def held_out(listed: list[data.Frame], args: Settings) -> list[Row]:
    """The rows that a cross-validation's mean gives the named test split, if there is one."""
    frames = [frame for frame in listed if frame.split == "test"]
    if not frames:
        return []
    model = grader.Grader(args.folder, device=args.device)
    checks.check_labels(listed, model.classes, "the model")
    assert isinstance(model.model, ensemble.Mean)
    store = inputs.make_store(frames, model.model.members[0], args)
    frames = checks.drop_unreadable(frames, store.unreadable, args.skip_unreadable)
    lineage.check_test(args.folder, model.about, frames, store.facts)
    inputs.add_quality(frames, args, False, store)
    rows = model._rows(*_outputs(model, frames, list(range(len(frames))), store))
    unfamiliar.warn_if_many(rows)
    return _in_order(rows + _damaged(frames, store))
