"""A trained model with its preprocessing, as ONNX."""

import importlib.util
import itertools
import json
import logging
import warnings
from copy import deepcopy
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from .. import InputError, data
from .grader import Grader

_HALF = 2**11  # of the 22 bits in which Pillow holds a weight


def to_onnx(grader: Grader) -> bytes:
    """From uint8 RGB `frames` (N, H, W, 3) to `probabilities` (N, K)."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("this needs onnxscript, from the export extra: pip install '.[export]'")
    if sum(param.nbytes for param in grader.model.parameters()) > 2e9:
        raise InputError(f"{grader.name} is over ONNX's 2 GB. Export a single fold's model.pt.")
    next(grader.stream(Image.new("RGB", (64, 64))))  # refuses outputs that are not finite
    whole = _WithPreprocessing(grader).eval()
    example = torch.zeros(2, 50, 70, 3, dtype=torch.uint8)
    # The exporter's notes are about its own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names: Any = {"input_names": ["frames"], "output_names": ["probabilities"]}
        sizes = ({0: "N", 1: "H", 2: "W"},)
        try:
            program: Any = torch.onnx.export(
                whole, (example,), dynamic_shapes=sizes, verbose=False, **names
            )
        except torch.onnx.OnnxExporterError as error:
            raise InputError(
                f"torch's ONNX exporter cannot export {grader.about['backbone']}. Use Grader, or "
                "train with another backbone."
            ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # these hold stack traces, with this computer's paths
    for key in ("classes", "demo", "decide", "trim"):
        program.model.metadata_props[key] = json.dumps(grader.about[key])
    return program.model_proto.SerializeToString()


class _WithPreprocessing(nn.Module):
    """`data.squeeze`, `data.Preprocess` and the model, in operations that ONNX has."""

    def __init__(self, grader: Grader) -> None:
        super().__init__()
        model: Any = deepcopy(grader.model)
        self.model = model.to("cpu", memory_format=torch.contiguous_format)
        self.size, self.temperature = grader.preprocess.size, grader.about["temperature"]
        self.mean = 255 * torch.tensor(grader.preprocess.mean)[:, None, None]
        self.std = 255 * torch.tensor(grader.preprocess.std)[:, None, None]

    def forward(self, frames: Tensor) -> Tensor:
        count, height, width, _ = frames.shape
        side = data.stored_side(self.size)
        # The width and then the height. TensorRT needs the cast to come before anything else.
        images = _resize_rows(frames.float().permute(0, 3, 1, 2), side, bands=16)
        images = _resize_rows(images.transpose(2, 3), side, bands=8)  # (N, 3, x, y)
        aspects = torch.full((count,), width).float() / torch.full((count,), height).float()
        boxes = data.centre_boxes(aspects, self.size)
        images = data.crop(images.permute(0, 3, 2, 1), boxes, self.size)
        return (self.model((images - self.mean) / self.std) / self.temperature).softmax(dim=1)


def _resize_rows(images: Tensor, side: int, bands: int) -> Tensor:
    """Pillow's bilinear resize of each row, from (..., W) to (..., side), in whole numbers.

    ONNX's Resize can antialias too, but OpenVINO ignores that in silence, and TensorRT refuses it.
    """
    width, parts = images.shape[-1], []
    length = torch.full((1,), width).float()
    # Each band of the result needs only a band of the source, which saves most of the work.
    for first, last in itertools.pairwise(side * i // bands for i in range(bands + 1)):
        start = torch.sym_max((first - 1) * width // side - 1, 0)
        stop = torch.sym_min((last + 1) * width // side + 2, width)
        # The pixels' centres, on a scale on which both kinds are whole numbers.
        sources = (2 * torch.arange(start, stop)[:, None].float() + 1) * side
        results = (2 * torch.arange(first, last) + 1) * length
        weights = (2 * length.clamp(min=side) - (sources - results).abs()).clamp(min=0)
        parts.append((images[..., start:stop] @ _fixed_point(weights)).chunk(2, dim=-1))
    high, low = (torch.cat(halves, dim=-1) for halves in zip(*parts, strict=True))
    return ((high + (low / _HALF).floor()) / _HALF + 0.5).floor()


def _fixed_point(weights: Tensor) -> Tensor:
    """Pillow's weights (source, 2 x result), as a high and a low half that fp32 sums exactly.

    Only these round a tie as Pillow does, and a frozen model's grade can depend on that.
    """
    total = weights.sum(dim=0)
    high = (weights * _HALF / total).floor()
    low = ((weights * _HALF - high * total) * _HALF / total + 0.5).floor()
    return torch.cat([high, low], dim=1)
