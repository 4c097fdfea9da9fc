"""`captioner study`: a grid of captions per input, objectives and seeds, on any data set."""

import argparse
import logging
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from caption_cli.data_arguments import add_data_arguments, data_options
from caption_cli.model_arguments import quiet_transformers
from caption_cli.studies.folder import StudyFolder
from caption_cli.studies.grid import ABLATIONS, OBJECTIVES, Cell, lay_out
from caption_cli.train_flags import add_setting_flags, positive_count

logger = logging.getLogger(__name__)

# Flags of `captioner train` that the grid sets, and the study's flag for each.
_SET_BY_GRID = {"objective": "objectives", "baseline": "objectives", "captions_per_image": "captions", "seed": "seeds"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--output-dir", required=True, type=Path, metavar="FOLDER", help="holds every run")
    add = parser.add_argument_group("the grid").add_argument
    add("--captions", nargs="+", type=_captions, default=[1, 2, None], metavar="K", help="per input (default: 1 2 all)")
    add("--objectives", nargs="+", choices=OBJECTIVES, default=["xe", "scst", "gpc"], help="default: xe scst gpc")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    add(
        "--ablations",
        nargs="+",
        choices=ABLATIONS,
        default=[],
        help="GPC's Tables 2 and 3; MLAIC without each task; fewer inputs with more captions each",
    )
    add("--trials", type=positive_count, default=3, metavar="N", help="learning rates for each objective (default: 3)")
    add("--tune-every-setting", action="store_true", help="and not only with the fewest captions")
    add("--split", choices=["test", "validation"], default="test", help="what the cells are scored on (default: test)")
    add("--max-inputs", type=positive_count, metavar="N", help="score N inputs of that split")
    add("--noise-batches", type=int, default=8, metavar="N", help="for measuring variance; 0 skips it (default: 8)")
    add("--estimate", action="store_true", help="say how long it would take, and stop")
    add_setting_flags(parser, hidden=tuple(_SET_BY_GRID))
    parser.epilog = (
        "The other flags of `captioner train` work too, and apply to every cell. Run the same command again to "
        "resume, or at the same time to share the work. Name more seeds, objectives or ablations to add cells."
    )
    parser.set_defaults(trainer_flags=[])


def run(args: argparse.Namespace) -> int:
    from caption_cli.reports.findings import study_findings
    from caption_cli.reports.table_formats import as_text
    from caption_cli.reports.tables import main_table
    from caption_cli.settings_parser import given_flags
    from caption_cli.studies.estimate import in_words, measure_speeds, seconds_left
    from caption_cli.studies.experiment import Experiment
    from caption_cli.studies.schedule import work_through

    quiet_transformers()
    flags, folder = given_flags(args), StudyFolder(args.output_dir, read_only=args.estimate)
    for name in flags.keys() & _SET_BY_GRID.keys():
        raise ValueError(f"A study sets --{name.replace('_', '-')} for each cell. Use --{_SET_BY_GRID[name]}.")
    if min(args.noise_batches, *args.seeds) < 0:
        raise ValueError("--seeds and --noise-batches take whole numbers of 0 or more.")
    experiment = Experiment(args.data, data_options(args), flags, args.split, args.max_inputs)
    cells = _cells(args, experiment)
    # Measured before the folder is made: what cannot train at all should not leave a study behind.
    speeds = (folder.exists and folder.plan().get("speeds")) or measure_speeds(experiment, cells[0])
    experiment.join(folder, {"trials": args.trials, "every_setting": args.tune_every_setting}, args.noise_batches)
    folder.add_cells(cells)
    with folder.editing_plan() as plan:
        plan["speeds"] = speeds

    runs, seconds = seconds_left(experiment, folder, cells, speeds)
    estimate = f"{len(cells)} cells. {runs} runs are left, tuning included: about {in_words(seconds)} in one process."
    print(estimate, file=sys.stdout if args.estimate else sys.stderr, flush=True)
    if args.estimate:
        return 0
    work_through(folder, cells, partial(experiment.perform, folder))
    findings = study_findings(folder)
    print(as_text(main_table(findings)))
    print(f"split: {findings.split}\ndecoding: {'; '.join(findings.decodings)}")
    print(f"\nNext:\n  captioner report {shlex.quote(str(args.output_dir))}", file=sys.stderr)
    failures = [f"  {cell.name}: {outcome}" for cell in cells if isinstance(outcome := folder.outcome(cell), str)]
    if failures:
        raise ValueError("\n".join([f"{len(failures)} cells failed. The same command tries them again.", *failures]))
    return 0


def _cells(args: argparse.Namespace, experiment: Any) -> list[Cell]:
    settings = experiment.settings
    if settings.captions_per_image:
        raise ValueError("The recipe sets captions_per_image, which a study sets for each cell. Take it out.")
    if "mlaic" in args.ablations and (settings.model != "mlaic" or settings.init):
        raise ValueError("--ablations mlaic trains new MLAIC models. Add --model mlaic, and leave out --init.")
    counts = [len(captions) for captions in experiment.data["train"]["captions"][:]]
    # A number that withholds nothing would repeat the full setting under another name.
    captions = {count if count and count < max(counts) else None for count in args.captions}
    if "budget" in args.ablations and len(captions) < 2:
        raise ValueError("--ablations budget compares numbers of captions. Give two in --captions that the data has.")
    gpc = experiment.arguments(Cell("gpc", None, 0)) if {"distributions", "mixtures"} & {*args.ablations} else None
    mixture = (gpc.m_l, gpc.m_m, gpc.m_h) if gpc else ()
    counts = counts[: settings.train_inputs]
    cells = lay_out(list(captions), args.objectives, list(dict.fromkeys(args.seeds)), args.ablations, counts, mixture)
    for cell in (cell for cell in cells if cell.seed == cells[0].seed):
        experiment.arguments(cell)
    return cells


def _captions(text: str) -> int | None:
    return None if text in ("all", "full") else positive_count(text)
