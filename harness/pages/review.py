"""The page on which a clinician grades frames."""

import base64
import hashlib
import io
import json
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from .. import data
from ..reading import decoding, trimming, videos
from ..runs.records import Row
from ..runs.run import Run

MAYO = [0, 1, 2, 3]
_MOST_BYTES = 140_000  # of one picture, so that a page of 200 stays under 40 MB


def with_pictures(rows: list[Row], trim: bool) -> Iterator[dict[str, Any]]:
    """What the page knows of each readable frame."""
    reader, done, problems = videos.Reader(), set(), []
    rows = sorted(rows, key=lambda row: videos.file_and_time(row["path"]))
    for row in data.progress(rows, len(rows), "pictures"):
        path = row["path"]
        try:
            if re.search("[\r\n\ud800-\udfff]", path):
                raise ValueError("a table cannot hold its name, so rename it")
            if timed := videos.timed(path):
                seconds, picture = reader.frame_at(*timed)
                # Named as `predict` names it, so that later grades of this frame join these.
                path = f"{timed[0]}#t={seconds}" if row.get("sampled") else path
            else:
                picture = decoding.read_image(path)
        except Exception as error:  # a damaged file can fail in any way
            problems.append(f"\n  {path}: {decoding.reason(error, path)}")
            continue
        if path not in done:  # in a pause of the recording, several times lead to one frame
            done.add(path)
            box = trimming.find_picture(picture) if trim else None
            columns = {key: row.get(key) for key in ("label", "prediction", "patient", "procedure")}
            yield {"path": path, **columns, "picture": _jpeg(picture.crop(box))}
    if problems:
        warnings.warn(f"{len(problems)} unreadable frame(s) are left out:{''.join(problems)}")


def _jpeg(picture: Image.Image) -> str:
    """At the best quality that fits. Only a picture that fits at none is made smaller."""
    while True:
        for quality in (92, 85, 75, 60, 45):
            picture.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True, comment="")
            if file.tell() <= _MOST_BYTES:
                return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        picture.thumbnail((0.8 * max(picture.size),) * 2)


def page(frames: list[dict[str, Any]], run: Run) -> str:
    contents: dict[str, Any] = {"frames": frames, "classes": run.classes}
    # The browser stores grades under this digest. Its recipe must stay as it is, so that a page
    # made again finds the grades that were given on an earlier release's page.
    scale = f" --classes {shlex.quote(','.join(map(str, run.classes)))}"
    flags = {"scale": "" if run.classes == MAYO else scale, "trim": " --trim" * run.args.trim}
    digest = hashlib.sha256(json.dumps(contents | flags).encode()).hexdigest()[:20]
    contents |= {"digest": digest, "mayo": run.classes == MAYO, "hidden": run.args.hide_names}
    html, script = (
        Path(__file__).with_suffix(suffix).read_text(encoding="utf-8")
        for suffix in (".html", ".js")
    )
    # With no < in it, no text can end the script element that holds it.
    text = json.dumps(contents).replace("<", "\\u003c")
    return html.replace("{{script}}", script).replace("{{contents}}", text)
