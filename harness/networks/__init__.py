"""Pretrained weights, checkpoints, and the head that trains on a frozen backbone."""
