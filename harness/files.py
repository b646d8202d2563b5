"""Text and JSON files, digests, and a lock for a folder."""

import hashlib
import json
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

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
def lock(out: Path, shared: bool = False) -> Iterator[None]:
    """Lock the folder against other writers. Several `shared` locks can be held at once.

    The system drops the lock if the process dies. A new folder that stays empty is removed.
    """
    new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None
    with ExitStack() as held:
        if new and not shared:
            held.callback(remove_if_empty, out)  # last, since Windows deletes no open file
        file = held.enter_context(open(out / ".lock", "a+b"))
        try:
            _lock_file(file, shared)
        except (BlockingIOError, PermissionError):
            held.pop_all()  # the folder is the other run's
            file.close()
            raise OSError(f"another run is writing {out}. Wait, or choose another --out.") from None
        except OSError as error:  # Lustre and some NFS mounts have no locks
            warnings.warn(f"cannot lock {out} ({error.strerror}). Let only one run write to it.")
        yield


def _lock_file(file: BinaryIO, shared: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        if shared:  # Windows has no such lock, so only see that nobody holds the other kind
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        (folder / "figures").rmdir()
    with suppress(OSError):
        if os.listdir(folder) == [".lock"]:
            (folder / ".lock").unlink()
            folder.rmdir()
