"""The end of training: calibrating a run's models, and scoring them as `eval` would."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import data, models, terminal
from ..grading import calibration, grader, lineage, procedures, scoring, unfamiliar
from ..networks import checkpoints, frozen
from ..reading import checks, decoding, videos
from ..runs import records, run_folder, run_tables
from ..runs.records import Results, Row
from ..runs.run import Run
from . import inputs, stores, summary
from .stores import Store


def conclude(frames: list[data.Frame], skipped: list[str], store: Store, run: Run) -> None:
    by_split = {split: [f for f in frames if f.split == split] for split in data.SPLITS}
    graded: dict[str, list[Row]] = {}
    results = Results(skipped=skipped)
    paths = [run.folder / "model.pt", run.folder / "model-last-phase.pt"]
    for path in filter(Path.exists, paths):
        model = grader.Grader(path, device=run.args.device)
        results.setdefault("selected", scoring.origin(model))
        for split in ("val", "test"):
            outputs = store.outputs(model, by_split[split])
            if split == "val" and run.args.stage == "mes":
                _calibrate(model, outputs, by_split["train"], store, run)
            graded[f"{path.stem}-{split}"] = _rows(model, outputs, by_split[split], store)
    probs: Any = {k: run_tables.probabilities(rows, run.classes) for k, rows in graded.items()}
    with models.atomic(run.folder / "probabilities.npz") as file:
        np.savez(file, **probs)

    if run.is_quality:
        checks.check_spread([row["quality"] for row in graded["model-test"]])
    unfamiliar.warn_if_many(graded["model-test"])
    scoring.save_tables(graded["model-test"], run)
    scoring.save_raters(frames, run)
    if by_procedure := scoring.per_procedure(graded["model-val"], run):
        run.save("val-procedures.csv", run_tables.format_table(by_procedure))
    results["val"] = scoring.scores(graded["model-val"], frames, run)
    results["test"] = scoring.scores(graded["model-test"], frames, run)
    if run.args.stage == "quality" and records.near_chance(results["test"]):  # to warn its users
        run.save("model.pt", models.read_file(paths[0]) | {"near_chance": True})
    if run.args.fold_count:
        results |= run_folder.fold_digests(run.folder)
    summary.print_selection(results, run)
    if run.is_quality and not run.args.fold_count:
        summary.print_thresholds(graded["model-val"])
    summary.finish(results, run)
    (run.folder / "last.pt").unlink()


def _rows(
    model: grader.Grader, outputs: grader.Outputs, frames: list[data.Frame], store: Store
) -> list[Row]:
    """The rows that `eval` would give, with those of any damaged files."""
    damaged = [
        store.known(frame) | Row(error=store.damaged[frame.path])
        for frame in frames
        if frame.path in store.damaged
    ]
    return sorted(model.rows(outputs) + damaged, key=lambda row: videos.file_and_time(row["path"]))


def _calibrate(
    model: grader.Grader, val: grader.Outputs, training: list[data.Frame], store: Store, run: Run
) -> None:
    """Fit the temperature, the grade intervals and the distance, for the model and for its file."""
    fitted, tau = checkpoints.About(), run.args.tau
    if not run.args.procedure_labels:  # the first two need frame labels
        labels = data.class_indices(run_tables.frames_of(val.known), run.classes)
        probs = np.array(model.probabilities(val.logits))
        fitted["temperature"] = calibration.fit_temperature(labels, probs)
        tempered = calibration.temper(probs, fitted["temperature"])
        fitted["conformal"] = torch.from_numpy(calibration.conformal_scores(labels, tempered))
        # These frames were all trained on, the noisy ones too.
        training, tau = decoding.evenly(training, unfamiliar.MOST_FRAMES), 0

    def usable(outputs: grader.Outputs) -> Tensor:
        """A blank frame must never become familiar."""
        return outputs.features[0][
            torch.tensor(procedures.usable(outputs.facts, outputs.known, tau))
        ]

    known = usable(store.outputs(model, training))
    known = known[decoding.evenly(range(len(known)), unfamiliar.MOST_FRAMES)]
    name = Path(model.name).name
    if obstacle := unfamiliar.obstacle(known, usable(val)):
        if name == "model.pt" and terminal.is_new(obstacle):
            print(f"This model cannot flag unfamiliar frames, because {obstacle}.")
    else:
        fitted["familiar"] = [unfamiliar.fit(known, usable(val))]
    model.about |= fitted
    run.save(name, {**models.read_file(model.name), **model.about})


def held_out(listing: inputs.Listing, run: Run) -> list[Row]:
    """The rows that a cross-validation's mean gives its named test split."""
    args, model = run.args, grader.Grader(run.folder, device=run.args.device)
    checks.check_labels(listing.frames, model.classes, "the model", listing.reading)
    network, frames = model.networks[0], list(map(replace, listing.held_out))
    digest = run_folder.read_config(run.folder).get("backbone_digest")
    if args.procedure_labels:  # each is cached by itself, so take only these, as `eval` sees them
        listing, digest = listing._replace(frames=frames), frozen.backbone_digest(network)
    store = stores.open_store(listing, network, digest, args)
    frames = checks.drop_unreadable(frames, store.unreadable_among(frames), args.skip_unreadable)
    frames = lineage.of_parent(args).new_among(frames, store.facts)
    inputs.add_quality(frames, args, store.quality)
    rows = _rows(model, store.outputs(model, frames), frames, store)
    unfamiliar.warn_if_many(rows)
    return rows
