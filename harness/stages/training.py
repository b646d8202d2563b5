"""Both training stages: train.py's loop, with checked inputs, a run's folder and resuming."""

from contextlib import ExitStack

import torch
from torch import nn

from .. import devices, terminal, train
from ..grading import lineage
from ..networks import cuda_graph
from ..reading import checks, tables
from ..runs import run_folder, saving
from ..runs.run import Run
from . import final_scoring, inputs, resuming, splitting, stores, summary
from .stores import Store


def train_once(run: Run) -> None:
    """One model: a whole run, or one fold of a cross-validation."""
    if run.args.out:
        devices.on_rank_zero(lambda: run_folder.check(run.folder, run.args))
    # List the labelled frames. A resumed run takes its own list, with its split and its scores.
    with terminal.header("data"):
        inputs.list_training_frames(reading := tables.Reading(run.args), run)
        frames = resuming.take_up(run)
    if devices.on_rank_zero(lambda: run.resuming and run_folder.is_finished(run.folder)):
        print(f"{run.folder} is already finished.")
        return

    with terminal.header("model"):
        inputs.find_quality(frames or run.listed, run)
        inputs.refuse_missing(frames or run.listed, run.args)
        past = lineage.of_parent(run.args)
        if not run.resuming:
            past.require_record(run.args.allow_overlap)
            splitting.check_listed(reading, run)
            inputs.look_at_sample(run.listed, run.args)
        # Start from pretrained weights, which come with their own normalisation.
        model = inputs.first_model(run)
        # Decode every frame once, and put it in the training, validation or test split.
        store = stores.open_store(model, run)
        frames = splitting.split(frames, store, past, run)
        # The quality model scores each frame, which divides them into clean and noisy.
        inputs.add_quality(frames, run, store.quality)
        counted = store.select(frames)
        print(checks.format_counts(counted, run.classes, run.args.tau, store.unit))
    if run.args.stage == "mes":
        checks.check_severity(frames, run.args.tau)
    plan = train.make_plan(counted, run.classes, store.loop_settings())
    seen = lineage.record(frames, store.facts, past, run)

    with ExitStack() as held:
        # Only now that the inputs have passed their checks is the run's folder touched.
        run.folder = devices.on_rank_zero(lambda: saving.lock_run(held, run))
        facts = [store.facts[frame.path] for frame in frames]
        pixels = [(got.digest, got.file_digest) for got in facts]
        devices.on_rank_zero(lambda: saving.start_training(frames, pixels, run))
        learner = store.learner(plan)
        last = devices.on_rank_zero(lambda: resuming.read_last(frames, pixels, run))
        if last:
            print(f"Resuming {run.folder} after epoch {len(last['log'])}.")
        state = resuming.restore(last, learner, plan.curriculum, store.loop_settings())
        for split, digests in last.get("seen", {}).items():
            seen[split] = torch.cat([seen[split], digests]).unique()
        with saving.EpochWriter(pixels, seen, run) as writer:
            _run_epochs(learner, store, plan, state, writer)
        state.phase_best = store.whole_weights(state.phase_best)
        state.selected = store.whole_weights(state.selected)
        saving.save_selected(state, seen, run)
        # Calibrate the selected weights, and score them on the test frames.
        devices.on_rank_zero(lambda: final_scoring.conclude(frames, store, run))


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
