"""Names that train.py has released, and which it imports back. docs/api.md has those to prefer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import cloe

from . import applying, devices, grader, inputs, models, resuming, saving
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
from .inputs import write_demo
from .saving import best_epoch
from .settings import accepts_namespace
from .terminal import DEMO_NOTE

PROTOCOLS = {name: protocol.phases for name, protocol in cloe.PROTOCOLS.items()}
EVAL_BATCH = grader.BATCH
best_device = models.best_device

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
    model: nn.Module, about: dict[str, Any], paths: Sequence[str], device: torch.device
) -> tuple[Tensor, dict[str, str]]:
    """Stream files through a model. Gives (readable files, K), and the others with reasons."""
    rows = list(grader.Grader((model, about), device=device).stream(paths))
    probs = grader.probabilities(rows, about["classes"])
    return torch.from_numpy(probs).float(), grader.errors(rows)
