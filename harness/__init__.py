"""The tools: all that a study needs, but a reader of the method does not.

They call the reference, which lies beside this folder. `cli.main` is where a command arrives.
"""

from typing import TYPE_CHECKING

# The reference's files are top-level modules in a clone, and members of a package once installed.
if TYPE_CHECKING or __package__ == "harness":
    import cloe, data, metrics, models, train  # noqa: E401  # isort: skip
else:
    from .. import cloe, data, metrics, models, train

__version__ = "0.3.0"
InputError = data.InputError
__all__ = ["InputError", "cloe", "data", "metrics", "models", "train"]
