"""Draw a finished run's plots, and write RUN/report.html: one page that needs no network."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if not all(map(importlib.util.find_spec, ("matplotlib", "sklearn"))):
    sys.exit("error: this needs the report extra: pip install '.[report]'")

if TYPE_CHECKING or not __package__:
    from harness import terminal
    from harness.pages import report
else:
    from .harness import terminal
    from .harness.pages import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="the folder of a finished run of any stage except export"
    )
    folder = parser.parse_args().run
    with terminal.plain_errors():
        page = report.write_report(folder)
        print(f"Wrote {page}, and its plots as PNG and PDF in {folder / 'figures'}")


if __name__ == "__main__":
    main()
