"""The page on which a clinician grades frames."""

import base64
import io
import json
import math
import re
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

from .. import InputError, data
from ..reading import decoding, trimming, videos
from ..runs import formats
from ..runs.records import Row
from ..runs.run import Run
from ..settings import Settings

MAYO = [0, 1, 2, 3]
NO_METADATA: Any = {"comment": "", "xmp": b""}  # Pillow may copy these, with any names in them
_MOST_BYTES = 140_000  # of one picture, so that a page of 200 stays under 40 MB


def with_pictures(rows: list[Row], args: Settings) -> tuple[list[dict[str, Any]], bool]:
    """What the page knows of each frame that it can show, and whether those are screens."""
    reader, frames, facts, problems, blank = videos.Reader(), [], [], [], 0
    rows = sorted(rows, key=lambda row: videos.file_and_time(row["path"]))
    for row in data.progress(rows, len(rows), "pictures"):
        path, timed = row["path"], videos.timed(row["path"])
        try:
            if re.search("[\r\n\ud800-\udfff]", path):
                raise InputError("a table cannot hold its name, so rename it")
            picture = reader.frame_at(*timed)[1] if timed else decoding.read_image(path)
            if not (box := _box_to_show(picture, args)):
                blank += 1
                continue
            shown = _jpeg(_masked(picture.crop(box), args))
            facts.append(decoding.decode(picture if timed else path, 32).facts)
        except Exception as error:  # a damaged file can fail in any way
            problems.append(f"\n  {path}: {decoding.reason(error, path)}")
            continue
        columns = {key: row.get(key) for key in ("label", "prediction", "patient", "procedure")}
        columns |= {"split": row["split"]} if row.get("split") else {}
        frames.append({"path": path, **columns, "picture": shown})
    if blank:
        print(
            f"{blank} frame(s) are left out, since their picture is blank or cannot be found. If "
            "no frame shows a name, --no-trim keeps them all."
        )
    if problems:
        warnings.warn(f"{len(problems)} frame(s) cannot be put on the page:{''.join(problems)}")
    return frames, bool(decoding.first_screen([str(frame["path"]) for frame in frames], facts))


def _box_to_show(whole: Image.Image, args: Settings) -> trimming.Box | None:
    """Any panel can hold a name, so only this command's own --no-trim shows a whole frame."""
    if "no_trim" in args.given:
        return 0, 0, *whole.size
    box = trimming.find_picture(whole)
    if box or args.trim:
        return box
    box = trimming.largest_block(whole)  # on a plain surround, a small picture is the only one
    if not box or trimming.is_drawn_on(whole, apart_from=box):
        return None
    return trimming.without_captions(whole, box)


def _masked(picture: Image.Image, args: Settings) -> Image.Image:
    x, y = picture.width / 100, picture.height / 100
    for left, top, right, bottom in args.mask or ():
        box = int(left * x), int(top * y), math.ceil(right * x), math.ceil(bottom * y)
        picture.paste("black", box)
    return picture


def _jpeg(picture: Image.Image) -> str:
    """At the best quality that fits. Only a picture that fits at none is made smaller."""
    while True:
        for quality in (92, 85, 75, 60, 45):
            file = io.BytesIO()
            picture.save(file, "JPEG", quality=quality, optimize=True, **NO_METADATA)
            if file.tell() <= _MOST_BYTES:
                return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        picture.thumbnail((0.8 * max(picture.size),) * 2)


def page(frames: list[dict[str, Any]], run: Run) -> str:
    contents: dict[str, Any] = {"frames": frames, "classes": run.classes}
    digest = formats.page_digest(contents, run.args.trim)
    contents |= {"digest": digest, "mayo": run.classes == MAYO, "hidden": run.args.hide_names}
    html, script = (
        Path(__file__).with_suffix(suffix).read_text(encoding="utf-8")
        for suffix in (".html", ".js")
    )
    # With no < in it, no text can end the script element that holds it.
    text = json.dumps(contents).replace("<", "\\u003c")
    return html.replace("{{script}}", script).replace("{{contents}}", text)
