"""`captioner evaluate`: captions a split of a data set, and scores the captions."""

import argparse
import logging
from pathlib import Path
from typing import Any

from caption_cli.data_arguments import add_data_arguments, data_options
from caption_cli.model_arguments import add_model_arguments, generation_options, load_pipeline
from caption_cli.predictions import check_predictions_path, write_predictions
from caption_cli.score_report import add_scoring_arguments, check_output_file, check_scoring_arguments, report_scores
from caption_cli.train_flags import positive_count
from dataset_scripts.names import split_named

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


def choose_split(
    data: Any, source: str, model: object, asked: str | None, run: dict[str, Any], even_without_captions: bool = False
) -> tuple[str, Any, list[str] | None]:
    """The split's name and rows, and the training captions. Training inputs are scored only when asked for."""
    from caption_cli.run_data import held_out_rows
    from dataset_scripts.selection import split_off

    splits = dict(data)
    if "validation" not in splits and "train" in splits and (unseen := held_out_rows(data["train"], run)):
        splits["train"], splits["validation"] = split_off(data["train"], unseen)

    asked = asked and (split_named(asked) or asked)
    wanted = [name for name in ("test", "validation") if name in splits]
    if not even_without_captions:
        wanted.sort(key=lambda name: not any(splits[name]["captions"][:]))
    if not asked and not wanted:
        raise ValueError(
            f"{source} has no test or validation split, and none of it was held out when {model} was trained. "
            "To score all of it, add --split train."
        )
    split = asked or wanted[0]
    if not splits.get(split):
        raise ValueError(f"{source} has no {split} split. Give --split one of {', '.join(splits)}.")
    if split not in data:
        logger.info("Scoring the %d inputs that training held out.", len(splits[split]))
    training = (
        [caption for captions in splits["train"]["captions"][:] for caption in captions]
        if splits.get("train")
        else None
    )
    return split, splits[split], training
