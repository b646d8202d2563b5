"""Text and JSON files, digests, and a lock for a folder."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from . import models


def write_text(path: Path, text: str) -> None:
    with models.atomic(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON in which an undefined metric is null, never NaN."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [plain(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, default=str) + "\n"


def digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def files_digest(files: list[Path]) -> int:
    return digest(b"".join(file.read_bytes() for file in files))


@contextmanager
def lock(out: Path, wait: float = 0) -> Iterator[None]:
    """Lock the folder against other writers, waiting up to `wait` seconds for one to finish.

    The system drops the lock if the process dies. A new folder that stays empty is removed.
    """
    is_new, held = not out.exists(), filelock.FileLock(out / ".lock")
    try:
        out.mkdir(parents=True, exist_ok=True)
        held.acquire(timeout=wait)
    except filelock.Timeout:
        raise OSError(f"another run is writing {out}. Wait, or choose another --out.") from None
    except (OSError, NotImplementedError) as error:
        if not (out.is_dir() and os.access(out, os.W_OK)):
            raise OSError(f"cannot write to {out}: {error}. Choose another --out.") from None
        warnings.warn(f"cannot lock {out} ({error}). Let only one run write to it.")  # as on Lustre
    try:
        yield
    finally:
        held.release()
        if is_new:
            remove_if_empty(out)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        (folder / "figures").rmdir()
    with suppress(OSError):
        if set(os.listdir(folder)) <= {".lock"}:
            (folder / ".lock").unlink(missing_ok=True)
            folder.rmdir()
