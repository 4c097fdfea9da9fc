"""`captioner evaluate`: captions a split of a data set, and scores the captions."""

import argparse
import logging
from pathlib import Path

from caption_cli.data_arguments import add_data_arguments, data_options
from caption_cli.model_arguments import add_model_arguments, generation_options, load_pipeline
from caption_cli.predictions import check_predictions_path, write_predictions
from caption_cli.score_report import add_scoring_arguments, check_output_file, check_scoring_arguments, report_scores
from caption_cli.train_flags import positive_count

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--split", metavar="NAME", help="test, validation or train (default: test, or else validation)")
    parser.add_argument("--max-inputs", type=positive_count, metavar="N", help="score N inputs, always the same ones")
    parser.add_argument("--skip-unusable", action="store_true", help="leave out files that cannot be read")
    parser.add_argument(
        "--write-predictions", type=Path, metavar="FILE", help="write .json for the COCO server, or .jsonl"
    )
    parser.add_argument("--tag-file", metavar="FILE", help="a parser's supertags, for MLAIC's tag accuracy")
    add_model_arguments(parser)
    add_scoring_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_scoring_arguments(args)
    if args.write_predictions:
        check_output_file(args.write_predictions, args.overwrite)
        check_predictions_path(args.write_predictions)

    from accelerate import PartialState

    from caption_cli.run_data import SUBSET_SEED
    from caption_cli.scored_split import choose_split
    from dataset_scripts import load_captions
    from dataset_scripts.checking import require_usable
    from dataset_scripts.selection import keep_inputs
    from dataset_scripts.supertags import add_supertags
    from trainers.adapting import adapter_for
    from trainers.examples import with_captions
    from trainers.validation import validate, validation_loader

    pipe = load_pipeline(args)
    adapter = adapter_for(pipe.model)
    decoding = adapter.set_decoding(generation_options(args))
    unneeded = {} if getattr(pipe.model.config, "object_names", None) else {"instances": ["none"]}
    data = load_captions(args.data, **unneeded | data_options(args))
    training_run = adapter.record().get("run", {})
    split, rows, training = choose_split(
        data, args.data, args.model or "the model", args.split, training_run, bool(args.write_predictions)
    )
    rows = keep_inputs(rows, args.max_inputs, SUBSET_SEED)
    usable, skipped = require_usable(type(data)({split: rows}), args.skip_unusable)
    rows, scorable = usable[split], any(usable[split]["captions"][:])
    if scorable:
        rows = with_captions(rows, split)
    elif not args.write_predictions:
        raise ValueError(f"The {split} split has no captions to score against. Add --write-predictions FILE.")
    # A parser spells its tags differently from the bundled tagger, so a model is measured against its own source.
    from_parser = training_run.get("settings", {}).get("tag_file")
    if scorable and getattr(pipe.model.config, "tag_names", None) and (args.tag_file or not from_parser):
        rows, _ = add_supertags(rows, args.tag_file)

    found = validate(adapter, validation_loader(adapter.encode(rows), args.batch_size, 0, adapter.has_extra_tasks))
    if not PartialState().is_main_process:
        return 0
    ids = rows["id"][:]
    if args.write_predictions:
        write_predictions(args.write_predictions, ids, found.captions)
        logger.info("Wrote %d predictions to %s.", len(ids), args.write_predictions)
    if scorable:
        tasks = {name: round(value, 2) for name, value in found.metrics.items() if name != "loss"}
        extra = {"split": split, "skipped": skipped[split], "decoding": decoding, **tasks}
        report_scores(args, ids, found.captions, rows["captions"][:], training_captions=training, extra=extra)
    return 0
