"""`captioner.study`"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.messages import counted, quiet_transformers
from caption_common.options import flag, option, read_value, take
from caption_common.progress import in_words
from captioner.calls import PartlyFailedError, Result, takes
from captioner.studies.folder import StudyFolder
from captioner.studies.grid import ABLATIONS, OBJECTIVES, Cell, lay_out
from dataset_scripts.readers.items import ReadOptions

logger = logging.getLogger(__name__)

# Settings of `train` that the grid sets, and the study's option for each.
SET_BY_GRID = {"objective": "objectives", "baseline": "objectives", "captions_per_image": "captions", "seed": "seeds"}
_option = partial(option, group="the grid")


def _caption_count(value: Any) -> int | None:
    return None if value in ("all", "full", None) else read_value(value, int, least=1)


@dataclass
class StudyOptions:
    captions: tuple[Any, ...] = _option((1, 2, "all"), "per input", "K", read=_caption_count)
    objectives: tuple[Literal[*OBJECTIVES, "rloo"], ...] = _option(("xe", "rloo", "scst", "gpc"), "to compare")  # type: ignore[valid-type]
    seeds: tuple[int, ...] = _option((1, 2, 3), "for each cell", "N", least=0)
    ablations: tuple[Literal[*ABLATIONS], ...] = _option((), "GPC's Tables 2 and 3; MLAIC's tasks; equal budgets")  # type: ignore[valid-type]
    trials: int = _option(3, "learning rates for each objective", "N", least=1)
    tune_every_setting: bool = _option(False, "and not only with the fewest captions")
    split: Literal["test", "validation"] = _option("test", "what the cells are scored on")
    max_inputs: int | None = _option(None, "score N inputs of that split", "N", least=1)
    whole_split: bool = _option(False, "also score the copies of training inputs, and count them")
    noise_batches: int = _option(8, "for measuring variance; 0 skips it", "N", least=0)
    estimate: bool = _option(False, "say how long it would take, and stop")


@takes(ReadOptions, StudyOptions)
def study(data: Any, output_dir: str | Path, **keywords: Any) -> Result:
    """Trains a grid of captions per input, objectives and seeds, and returns its `table`. Calling it again resumes.

    The keywords of `train` apply to every cell.

    Example:
        >>> print(captioner.study("my-photos", "my-study", objectives=["xe", "gpc"], seeds=[1, 2]))
    """
    from captioner.runs.user_settings import UserSettings
    from captioner.studies.experiment import Experiment, measure_speeds, seconds_left

    read_options, args = take(keywords, ReadOptions), StudyOptions(**take(keywords, StudyOptions))
    given, folder = UserSettings.of(keywords), StudyFolder(Path(output_dir), read_only=args.estimate)
    flags = given.flags
    if "folds" in given.values:
        raise ValueError("A study validates each cell on one set of inputs. Leave out --folds.")
    if taken := min(flags.keys() & SET_BY_GRID.keys(), default=None):
        raise ValueError(f"A study sets {flag(taken)} for each cell. Use --{SET_BY_GRID[taken]}.")
    if taken := min(flags.keys() & {"uncaptioned", "teacher"}, default=None):
        raise ValueError(f"A study measures what people's captions buy, and uses no others. Leave out {flag(taken)}.")
    if not (args.captions and args.objectives and args.seeds):
        raise ValueError("A study needs at least one value in each of --captions, --objectives and --seeds.")
    with quiet_transformers():
        experiment = Experiment(data, read_options, given, folder, args)
        cells = _cells(args, experiment)
        # Measured before the folder is made: what cannot train at all should not leave a study behind.
        speeds = (folder.exists and folder.plan().get("speeds")) or measure_speeds(experiment, cells[0])
        experiment.join({"trials": args.trials, "every_setting": args.tune_every_setting}, args.noise_batches)
        folder.add_cells(cells)
        with folder.editing_plan() as plan:
            plan["speeds"] = speeds

        runs, seconds = seconds_left(experiment, cells, speeds)
        left = f"{counted(runs, 'run')} left, tuning included"
        text = f"{counted(len(cells), 'cell')}, and {left}: {in_words(seconds)} in one process."
        if args.estimate:
            return Result({"cells": len(cells), "runs": runs, "seconds": seconds}, text)
        logger.info("%s", text)
        folder.work_through(cells, experiment.perform)
    result = _result_of(folder)
    if failures := [f"  {cell.name}: {outcome}" for cell in cells if isinstance(outcome := folder.outcome(cell), str)]:
        summary = f"{counted(len(failures), 'cell')} failed. Run the same command to try again."
        raise PartlyFailedError("\n".join([summary, *failures]), result)
    return result


def _result_of(folder: StudyFolder) -> Result:
    from captioner.reports.findings import study_findings
    from captioner.reports.tables import as_text, budget_table, main_table, mixture_table, task_table

    findings = study_findings(folder)
    table, decoding = main_table(findings), "; ".join(findings.decodings)
    facts = {"split": findings.split, **findings.counts, "decoding": decoding}
    ablations = [table_of(findings) for table_of in (mixture_table, task_table, budget_table)]
    tables = "\n\n".join([as_text(table), *(as_text(ablation) for ablation in ablations if ablation)])
    text = "\n".join([tables, *(f"{name.replace('_', ' ')}: {fact}" for name, fact in facts.items())])
    return Result({"table": table, **facts}, text)


def _cells(args: StudyOptions, experiment: Any) -> list[Cell]:
    settings = experiment.settings
    if settings.captions_per_image:
        raise ValueError("The recipe sets captions_per_image, which a study sets for each cell. Take it out.")
    if "mlaic" in args.ablations and (settings.model != "mlaic" or settings.init):
        raise ValueError("--ablations mlaic trains new MLAIC models. Add --model mlaic, and leave out --init.")
    counts = [len(captions) for captions in experiment.data["train"]["captions"][:]]
    # A number that withholds nothing would repeat the full setting under another name.
    captions = {count if count and count < max(counts) else None for count in map(_caption_count, args.captions)}
    if "budget" in args.ablations and len(captions) < 2:
        raise ValueError("--ablations budget compares numbers of captions. Give two in --captions that the data has.")
    gpc = experiment.arguments(Cell("gpc", None, 0)) if {"distributions", "mixtures"} & {*args.ablations} else None
    mixture = (gpc.m_l, gpc.m_m, gpc.m_h) if gpc else ()
    counts = counts[: settings.train_inputs]
    objectives = ["leave-one-out" if name == "rloo" else name for name in args.objectives]
    cells = lay_out(list(captions), objectives, list(dict.fromkeys(args.seeds)), args.ablations, counts, mixture)
    for cell in (cell for cell in cells if cell.seed == cells[0].seed):
        experiment.arguments(cell)
    return cells
