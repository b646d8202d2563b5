"""Train protocols x mixes x backbones x seeds on one split, and compare them with paired intervals.

Each backbone's first row is its baseline. Run the same command again to continue after a break,
or to tabulate finished runs in another way. --compare takes finished runs or whole studies.
"""

import argparse
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or not __package__:
    from harness import cli, cloe, devices, flags, metrics, terminal, train
    from harness.networks import backbones
    from harness.runs import run_folder, same_run, saving
    from harness.settings import Settings
    from harness.stages import comparing, studies
else:
    from .harness import cli, cloe, devices, flags, metrics, terminal, train
    from .harness.networks import backbones
    from .harness.runs import run_folder, same_run, saving
    from .harness.settings import Settings
    from .harness.stages import comparing, studies

EXAMPLES = """Other flags, such as --data and --allow-new-code, go to train.py. Examples:
  python ablate.py --protocols std-a cl shuffled --seeds 0 1 2 --data datasets/limuc
  python ablate.py --protocols std-a:none std-a:resizemix cl:resizemix --split val
  python ablate.py --protocols std-a cl --epochs 5 std-a=10 --decide argmax median
  python ablate.py --protocols std-a cl --folds 5
  python ablate.py --compare runs/first runs/second runs/cv
  python ablate.py --compare runs/lr-* --split val
"""


def plan(argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[Settings]]:
    """The table's settings and every run's, all checked before the first run starts."""
    parser = train.Parser(
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def add(names: str, text: str, default: list[Any], **options: Any) -> None:
        text += f" (default: {' '.join(map(str, default)) or 'as in train.py'})"
        # train.py's messages advise the singular, as in --protocol std-a.
        parser.add_argument(*names.split(), nargs="+", default=default, help=text, **options)

    add(
        "--protocols --protocol",
        "as in train.py; PROTOCOL:MIX fixes that row's mix",
        ["std-a", "cl"],
    )
    add(
        "--mixes --mix", "the mixes for protocols that name none", [], choices=[*cloe.MIXES, "none"]
    )
    add("--backbones --backbone", "as in train.py", ["convnext_tiny"])
    add("--seeds --seed", "train a run with each seed", [0, 1, 2], type=int)
    add("--select", "tabulate each of these rules", ["best"], choices=["best", "last-phase"])
    add("--decide", "tabulate each of these rules", ["argmax"], choices=metrics.DECISIONS)
    add("--epochs", "for each phase: N for all protocols, and PROTOCOL=N for one", [])
    parser.add_argument("--split", choices=["val", "test"], default="test", help="(default: test)")
    compare = "compare finished runs, or studies, with the first"
    parser.add_argument("--compare", nargs="+", type=Path, metavar="RUN", help=compare)
    parser.add_argument(
        "--out", type=Path, help="for runs and tables (default: runs[/demo]/ablate or runs/compare)"
    )
    study, others = parser.parse_known_args(argv)
    if study.compare:
        changed = {name for name, value in vars(study).items() if value != parser.get_default(name)}
        too_few = len(study.compare) < 2 and not studies.is_study(study.compare[0])
        if others or changed - {"compare", "out", "split"} or too_few:
            parser.error("--compare takes two or more runs, and only the flags --split and --out")
        if study.out and (study.out / "compare.csv").exists():
            parser.error(f"--out {study.out} already holds a comparison. Choose another folder.")
        return study, []
    study.mixes = study.mixes or ["none" if "--freeze" in others else "resizemix"]
    given = {word.partition("=")[0] for word in others}
    if clash := given & {"--stage", "--overwrite"}:
        parser.error(
            f"ablate.py takes no {min(clash)}. Leave it out. To start again, choose another --out."
        )

    epochs = dict(entry.rpartition("=")[::2] for entry in study.epochs)  # "" holds a bare N
    if stray := epochs.keys() - {"", *(entry.partition(":")[0] for entry in study.protocols)}:
        parser.error(f"--epochs names {min(stray)}, which is not among the --protocols")

    if not all(limit.isdecimal() for limit in epochs.values()):
        parser.error("--epochs takes whole numbers, as N or PROTOCOL=N")

    planned = {}
    grid = itertools.product(study.backbones, study.protocols, study.mixes, study.seeds)
    for backbone, entry, mix, seed in grid:
        protocol, _, fixed = entry.partition(":")
        words = ["--stage", "mes", "--backbone", backbone, "--protocol", protocol, "--resume"]
        if limit := epochs.get(protocol, epochs.get("")):
            words += ["--epochs", limit]
        run = flags.parse_args([*words, "--mix", fixed or mix, "--seed", str(seed), *others])
        if run.fold_count and (study.split == "val" or run.fold is not None):
            parser.error("--folds N pools all test folds, so it takes no --fold or --split val")
        study.out = study.out or run.root / "ablate"
        name = f"{run.backbone}-{protocol}-{run.mix}-seed{seed}"
        out = study.out / re.sub(r"[^\w.-]", "-", name)
        planned[out] = replace(run, out=out)
    return study, list(planned.values())


def _train_paired(run: Settings, planned: list[Settings]) -> None:
    """Train or finish a run that must have the frames and the scores of the study's others."""
    ours, *others = [run_folder.folder_for(args) for args in (run, *planned)]
    begun = [out for out in others if out != ours and run_folder.has_begun(studies.parts(out)[0])]
    cli.run_stage(run, peers=begun)  # a new run is compared before it trains
    trained = same_run.read(studies.parts(ours)[0])
    for other in begun:
        same_run.check_paired(studies.parts(other)[0], ours, trained)


def main(argv: Sequence[str] | None = None) -> None:
    study, planned = plan(argv)
    if study.compare:
        with terminal.plain_errors():
            kind = studies if any(map(studies.is_study, study.compare)) else comparing
            out = study.out or run_folder.default_folder(Path("runs/compare"), resume=False)
            return kind.compare(study.compare, study.split, out)
    devices.tune_process(not planned[0].no_malloc_tuning)
    with terminal.plain_errors(terminal.memory_advice(planned[0])):
        for backbone in {run.backbone for run in planned}:
            backbones.build(backbone, 2, planned[0].image_size)  # a wrong name stops us now
        folders = [part for run in planned for part in studies.parts(run_folder.folder_for(run))]
        saving.check_code(folders, planned[0])
        # Seed by seed, so that an early stop leaves whole comparisons.
        order = sorted(planned, key=lambda run: run.seed)
        for i, run in enumerate(order, 1):
            print(f"\nRun {i} of {len(planned)}: {run.out}")
            _train_paired(run, planned)
        trained = [run_folder.folder_for(run) for run in order]
        studies.write_table(trained, study.select, study.decide, study.split, study.out)


if __name__ == "__main__":
    main()
