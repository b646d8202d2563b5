"""Both training stages: train.py's loop, with checked inputs, a run's folder and resuming."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from .. import devices, terminal, train
from ..grading import lineage
from ..networks import cuda_graph
from ..reading import checks
from ..runs import cohorts, run_folder, same_run, saving, source
from ..runs.run import Run
from . import final_scoring, inputs, resuming, splitting, stores, summary
from .stores import Store


def train_once(run: Run, peers: Sequence[Path] | None = None) -> inputs.Listing:
    """One model: a whole run, or one fold. In a study, `peers` are the runs to pair it with."""
    if run.args.out:
        devices.on_rank_zero(lambda: run_folder.check(run.folder, run.args))
    # List the labelled frames. A resumed run takes its own list, with its split and its scores.
    with terminal.header("data"):
        listing = inputs.list_training_frames(run.args, in_study=peers is not None)
        run = run.with_flags(**listing.flags())
        begun = resuming.find_begun(listing, run, in_study=peers is not None)
    if begun and devices.on_rank_zero(lambda: run_folder.is_finished(run.folder)):
        print(f"{run.folder} is already finished.")
    elif begun:
        resuming.check_unfinished(begun.config, run)
        _train(listing, begun, run.with_flags(**begun.flags(run.args)), ())
    else:
        for other in saving.runs_beside(run, peers or ()):
            source.check_joining(other, run_folder.read_config(other), run.args.allow_new_code)
        quality = inputs.find_quality(listing.frames, run.args)
        _train(listing, None, run.with_flags(quality=quality), peers or ())
    return listing


def _train(
    listing: inputs.Listing, begun: resuming.Begun | None, run: Run, peers: Sequence[Path]
) -> None:
    with terminal.header("model"):
        inputs.refuse_missing(begun.frames if begun else listing.frames, run.args)
        past, named_folds = lineage.of_parent(run.args), {}
        if not begun:
            named_folds = splitting.check_listed(listing, past, run.args)
            inputs.look_at_sample(listing.frames, run.args)
        # Start from pretrained weights, which come with their own normalisation.
        start = inputs.first_model(run.args, begun.config if begun else {})
        run = run.with_flags(mean=start.mean, std=start.std)
        # Decode every frame once, and put it in the training, validation or test split.
        store = stores.open_store(listing, start.model, start.backbone_digest, run.args)
        if begun:
            split = splitting.as_begun(begun, store)
        else:
            split = splitting.split(listing, named_folds, store, past, run.args)
        checks.check_splits(split.frames, run.classes)
        checks.report_doubles(split.frames + listing.held_out, store.digests())
        # The quality model scores each frame, which divides them into clean and noisy.
        inputs.add_quality(split.frames, run.args, store.quality)
        counted = store.select(split.frames)
        print(checks.format_counts(counted, run.classes, run.args.tau, store.unit))
    if run.args.stage == "mes":
        checks.check_severity(split.frames, run.args.tau)
    plan = train.make_plan(counted, run.classes, store.loop_settings())
    recorded = lineage.record(split.frames, store.facts, past)
    pixels = [(store.facts[f.path].digest, store.facts[f.path].file_digest) for f in split.frames]

    with ExitStack() as held:
        # Only now that the inputs have passed their checks is the run's folder touched.
        run = replace(run, folder=devices.on_rank_zero(lambda: saving.lock_run(held, run)))
        if not begun:
            devices.on_rank_zero(lambda: _begin(start, split, pixels, past, peers, run))
        learner = store.learner(plan)
        state = train.State(learner, store.loop_settings())
        if begun:
            backbone = {"backbone_digest": start.backbone_digest}
            now = same_run.describe(backbone, split.frames, pixels)
            last = devices.on_rank_zero(lambda: resuming.read_last(now, learner, run.folder))
            devices.on_rank_zero(lambda: saving.continue_training(run))
            resuming.restore(last, learner, plan.curriculum, state)
            for name, digests in last.get("seen", {}).items():
                recorded["seen"][name] = torch.cat([recorded["seen"][name], digests]).unique()
        with saving.EpochWriter(pixels, recorded, run) as writer:
            _run_epochs(learner, store, plan, state, writer)
        state.phase_best = store.whole_weights(state.phase_best)
        state.selected = store.whole_weights(state.selected)
        saving.save_selected(state, recorded, run)
        # Calibrate the selected weights, and score them on the test frames.
        frames, skipped = split.frames, split.skipped
        devices.on_rank_zero(lambda: final_scoring.conclude(frames, skipped, store, run))


def _begin(
    start: inputs.Start,
    split: splitting.Split,
    pixels: same_run.Digests,
    past: lineage.Past,
    peers: Sequence[Path],
    run: Run,
) -> None:
    """Write what the run begins with."""
    config = saving.full_config(run, weights_source=start.source)
    config |= {"backbone_digest": start.backbone_digest, "drawn": split.drawn}
    config |= {"copies": split.copies, "skipped": split.skipped}
    saving.start_training(config, split.frames, pixels, split.folds, peers, run)
    if past.cohorts:
        run.save("ancestors.json", cohorts.to_json(past.cohorts))


def _run_epochs(
    learner: nn.Module,
    store: Store,
    plan: train.Plan,
    state: train.State,
    writer: saving.EpochWriter,
) -> None:
    args = store.loop_settings()
    try:
        for _ in train.epochs(cuda_graph.accelerate(learner, args), store, plan, state, args):
            writer.write(learner, plan.curriculum, state)
            if not args.freeze:
                train.print_epoch(state.log, plan.curriculum, args.monitor)
            elif plan.curriculum.epoch == 0:  # a head's epochs are too quick to follow
                summary.print_phase(state.log, store.unit)
    except FloatingPointError as error:
        kept = f"The checkpoints of any earlier epochs remain in {writer.run.folder}."
        raise FloatingPointError(f"{error} {kept}") from None
