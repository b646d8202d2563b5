"""Under torchrun: every rank runs the same loop on the same batches, and the model divides them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Shared(nn.Module):
    """Each rank runs `model`, a DistributedDataParallel, on a part of the batch."""

    def __init__(self, model: nn.Module, least: int) -> None:
        super().__init__()
        self.model, self.least = model, least  # a smaller batch is not divided

    def forward(self, images: Tensor) -> Tensor:
        """The whole batch's logits (B, K). Only this rank's rows carry a gradient."""
        rank, world = dist.get_rank(), dist.get_world_size()
        if len(images) < self.least:
            logits = self.model(images)
            if not self.training:  # all ranks must rank the epochs alike
                dist.broadcast(logits, 0)
            return logits

        # Each rank has its own dropout, and all keep the same random crops and mixes.
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            torch.manual_seed(int(torch.randint(2**31, ())) + rank)
            part = self.model(images[rank::world]).float()
        logits = part.new_zeros(len(images), part.shape[1])
        logits[rank::world] = part.detach()
        dist.all_reduce(logits)
        if part.requires_grad:  # the ranks' gradients are averaged, and should be summed
            part.register_hook(lambda gradient: world * gradient)
            logits[rank::world] = part
        return logits
