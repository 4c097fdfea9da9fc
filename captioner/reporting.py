"""`captioner.report`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from caption_common.options import option, take_all
from captioner.calls import takes
from captioner.studies.folder import StudyFolder
from dataset_scripts.readers.items import ReadOptions

_single = partial(option, group="for a single run, whose models caption a split of --data")


@dataclass
class ReportOptions:
    output_dir: Path | None = option(None, "default: `MODEL-report` beside a model, and `report` in a study", "FOLDER")
    meteor: bool = option(False, "add METEOR, which needs Java and the meteor extra")
    split: str | None = _single(None, "default: test, or else validation", "NAME")
    max_inputs: int | None = _single(None, "score N inputs of that split", "N", least=1)
    whole_split: bool = _single(False, "also score the inputs that the model has learnt from, and count them")
    noise_batches: int | None = _single(None, "for measuring the variance of RL (default: 8 after RL, else 0)", "N")


@takes(ReportOptions, ReadOptions)
def report(source: str | Path, data: Any = None, **keywords: Any) -> Path:
    """Turns the folder of a study or a run into one page, with PNG and CSV files beside it, and returns its path.

    Example:
        >>> page = captioner.report("my-captioner", data="my-photos")
    """
    from captioner.reports.findings import USUAL_METRICS, run_findings, study_findings
    from captioner.reports.page import require_replaceable, write_report
    from captioner.runs.folder import beside, model_around
    from modeling_captioning.model_folder import RECORD_NAME

    read_options, own = take_all(keywords, ReadOptions, ReportOptions)
    args, study = ReportOptions(**own), StudyFolder(Path(source))
    if not study.exists and not (study.path / RECORD_NAME).is_file():
        raise ValueError(f"{source} holds neither a study nor a finished run. Give the --output-dir of one.")
    if (study.exists and data is not None) or (data is None and (args.split or args.max_inputs or args.whole_split)):
        raise ValueError("--data is for a single run, and flags that choose inputs need it. A study has its captions.")
    output = args.output_dir or (study.path / "report" if study.exists else beside(study.path, "report"))
    if model := model_around(output):
        raise ValueError(f"A report shows your pictures, so it stays out of the model {model}. Change --output-dir.")
    require_replaceable(output)
    metrics = (*USUAL_METRICS, "meteor") if args.meteor else USUAL_METRICS
    if study.exists:
        return write_report(study_findings(study, metrics), output)
    with quiet_transformers():
        return write_report(run_findings(study.path, data, read_options, args, metrics), output)
