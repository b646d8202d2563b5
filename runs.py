"""The names that runs.py released. They now live in harness/."""

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    from harness import released
else:
    from .harness import released

__getattr__ = partial(released.forward, globals())
