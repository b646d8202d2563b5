"""Where the released names went, and those that only older programs need.

A file that lost names asks `forward` for them. docs/api.md lists the names to prefer.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import (
    applying,
    cloe,
    data,
    devices,
    inputs,
    models,
    resuming,
    run_tables,
    same_run,
    saving,
    training,
)
from . import train as reference
from .devices import on_rank_zero, ranks, seed, sum_over_ranks, tune_process
from .flags import (
    DATASETS,
    DEFAULTS,
    DEMO,
    EXAMPLES,
    STAGE_DEFAULTS,
    Args,
    Parser,
    class_list,
    make_parser,
    number,
    parse_args,
)
from .grading import grader
from .inputs import write_demo
from .networks import checkpoints
from .saving import best_epoch
from .settings import Settings, accepts_namespace
from .terminal import DEMO_NOTE

# For each file at the root, the modules of the harness that now hold its names.
_MOVED = {
    "data": {
        "reading.tables": """Columns Rows COLUMNS MISSING PAPERWORK_SUFFIXES SEPARATORS read_table
            read_scores""",
        "run_tables": """format_table read_rows frames_of read_frames format_frames format_rows
            format_predictions""",
        "reading.folders": "find_frames",
        "reading.folds": "apply_fold draw_folds",
        "reading.checks": """FEW_PATIENTS drop_unreadable check_labels check_splits check_spread
            format_counts report_leaks""",
    },
    "loader": {
        "data": """MAX_PIXELS UPRIGHT progress stored_side send batches random_boxes centre_boxes
            crop Preprocess""",
        "reading.decoding": """Source Facts Decoded as_source read_image decode digest
            warn_of_pictures decode_all""",
        "reading.trimming": "find_picture",
        "reading.videos": "VIDEO_SUFFIXES is_video read_video",
        "reading.cache": "CACHE_GB cache_path Images",
    },
    "models": {
        "networks.weights": "OTHER_WEIGHTS MOMENTUM_COPY pretrained load_backbone",
        "networks.checkpoints": """ADDED read_tensors read_checkpoint read_model check_entries
            load_model fold_batch_norm""",
    },
    "runs": {
        "runs": """FIGURES FILES TRAINING_STAGES INCIDENTAL atomic write_text to_json read_config
            read_log is_finished newest_quality_model default_folder check lock has_begun
            refuse_changes clear""",
        "saving": "start",
        "released": "changed_settings",
        "terminal": """show flatten show_with_interval format_selection format_figures
            noted_warnings plain_errors""",
    },
    "grader": {
        "run_tables": "Row probabilities",
        "grading.grader": "File BATCH Grader warn_of_pictures errors",
        "grading.procedures": "FEW_FRAMES frame_name is_usable procedures",
    },
    "report": {
        "pages.results": "Inapplicable Run read_run",
        "pages.markup": "printable text table",
        "pages.figures": """FEW_CLASSES TSNE_FRAMES MOST_VIDEOS COLOURS PLOT_STYLE of_fold
            grade_colours label_ticks curves confusion roc reliability quality tsne timelines
            occlusion""",
        "pages.galleries": """decode as_seen quality_scores gallery by_sixes frames mistakes
            suspects""",
        "pages.entries": "procedure_table",
        "pages.words": "plain_words",
        "pages.report": """PAGE_STYLE NAMES SECTIONS multiply_adds headline fold_table section
            model_size write_report""",
    },
    "train": {
        "training": "run run_once fit find_quality",
        "released": """Args DEMO DEMO_NOTE EXAMPLES PROTOCOLS Settings accepts_namespace add_quality
            apply best_device check_out class_list find_frames finish make_parser model_scores
            on_rank_zero open_run parse_args predict read_last save save_model set_up_device
            summarize train train_step tune_process write_demo""",
    },
}


def forward(module: dict[str, Any], name: str) -> Any:
    """The name that a module's `__getattr__` was asked for. `module` is its globals."""
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    moved = _MOVED[Path(module["__file__"]).stem]
    homes = {name: home for home, names in moved.items() for name in names.split()}
    if name == "__all__":
        return [*(own for own in module if not own.startswith("_")), *homes]
    if name not in homes:
        raise AttributeError(f"module {module['__name__']!r} has no attribute {name!r}")
    home = (
        data if homes[name] == "data" else importlib.import_module(f".{homes[name]}", __package__)
    )
    return getattr(home, name)


# What train.py once had

PROTOCOLS = {name: protocol.phases for name, protocol in cloe.PROTOCOLS.items()}
EVAL_BATCH = grader.BATCH
best_device = models.best_device

train = training.train_stage
add_quality = accepts_namespace(inputs.add_quality)
apply = accepts_namespace(applying.apply)
check_out = accepts_namespace(saving.check_out)
find_frames = accepts_namespace(inputs.find_frames)
finish = accepts_namespace(saving.finish)
model_scores = accepts_namespace(inputs.model_scores)
open_run = accepts_namespace(saving.open_run)
read_last = accepts_namespace(resuming.read_last)
save = accepts_namespace(saving.save)
save_model = accepts_namespace(saving.save_model)
set_up_device = accepts_namespace(devices.set_up_device)
summarize = accepts_namespace(applying.summarize)


def predict(
    model: nn.Module, about: checkpoints.About, paths: Sequence[str], device: torch.device
) -> tuple[Tensor, dict[str, str]]:
    """Stream files through a model. Gives (readable files, K), and the others with reasons."""
    rows = list(grader.Grader((model, about), device=device).stream(paths))
    probs = run_tables.probabilities(rows, about["classes"])
    return torch.from_numpy(probs).float(), grader.errors(rows)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    images: Tensor,
    targets: Tensor,
    args: Settings,
    weight: float = 1.0,
) -> Tensor:
    """`train.step`, with the loss and the precision read from `args`."""
    criterion, dtype = reference.choose_loss(args), reference.dtype(args)
    return reference.step(model, optimizer, scaler, criterion, images, weight * targets, dtype)


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What runs.py once had, and same_run.py now does."""
    return same_run.differences(same_run.Description(before), same_run.Description(now))
