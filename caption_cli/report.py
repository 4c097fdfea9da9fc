"""`captioner report`: turns a study or a single run into one page, with PNG and CSV files beside it."""

import argparse
from pathlib import Path

from caption_cli.data_arguments import add_data_arguments
from caption_cli.model_arguments import quiet_transformers
from caption_cli.studies.folder import StudyFolder
from caption_cli.train_flags import positive_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FOLDER", help="what `captioner study` or `captioner train` wrote")
    parser.add_argument("--output-dir", type=Path, metavar="FOLDER", help="default: `report` in that folder")
    parser.add_argument("--meteor", action="store_true", help="add METEOR, which needs Java and the meteor extra")
    add = parser.add_argument_group("for a single run", "With --data, its models caption a split.").add_argument
    add("--split", metavar="NAME", help="default: test, or else validation")
    add("--max-inputs", type=positive_count, metavar="N", help="score N inputs of that split")
    add("--noise-batches", type=int, default=8, metavar="N", help="for measuring variance; 0 skips it (default: 8)")
    add_data_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from caption_cli.reports.findings import USUAL_METRICS, study_findings
    from caption_cli.reports.page import require_replaceable, write_report
    from caption_cli.reports.run_findings import run_findings
    from modeling_captioning.model_folder import RECORD_NAME

    quiet_transformers()
    study, output = StudyFolder(args.source), args.output_dir or args.source / "report"
    if not study.exists and not (args.source / RECORD_NAME).is_file():
        raise ValueError(f"{args.source} holds neither a study nor a finished run. Give the --output-dir of one.")
    if ((study.exists or args.data is None) and (args.split or args.max_inputs)) or (study.exists and args.data):
        raise ValueError(
            "--data is for a single run, and --split and --max-inputs need it. A study holds its captions."
        )
    require_replaceable(output)
    metrics = (*USUAL_METRICS, *["meteor"] * args.meteor)
    print(write_report(study_findings(study, metrics) if study.exists else run_findings(args, metrics), output))
    return 0
