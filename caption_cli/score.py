"""`captioner score`: scores a file of predictions. It needs no media, and imports neither torch nor transformers."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from caption_cli.data_arguments import add_data_arguments, data_options
from caption_cli.prediction_ids import match_predictions
from caption_cli.predictions import read_predictions
from caption_cli.score_report import add_scoring_arguments, check_output_file, check_scoring_arguments, report_scores
from caption_metrics import DocumentFrequencies
from caption_metrics.scoring import choose_tokenizer
from dataset_scripts.annotations import Annotations, Item, read_annotations
from dataset_scripts.names import some, split_named

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_mutually_exclusive_group(required=True).add_argument
    job("--predictions", type=Path, metavar="FILE", help="COCO results JSON, JSON Lines or a table")
    job(
        "--save-document-frequencies",
        type=Path,
        metavar="FILE",
        help="instead of scoring, store the document frequencies of --split (default: train)",
    )
    add_data_arguments(parser, "--references")
    add = parser.add_argument
    add("--split", metavar="NAME", help="score only this split (default: whichever items have predictions)")
    add("--baseline", type=Path, metavar="FILE", help="another system's predictions, for a paired test")
    add("--prediction-column", metavar="NAME", help="the column of predicted captions (default: detected)")
    add("--prediction-id-column", metavar="NAME", help="the column of their ids or files (default: detected)")
    add_scoring_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_scoring_arguments(args)
    if args.save_document_frequencies:
        check_output_file(args.save_document_frequencies, args.overwrite)
    annotations = read_annotations(args.data, **data_options(args))
    _protect_inputs(args, annotations)
    split = _choose_split(args.split, annotations, args.data)
    if args.save_document_frequencies:
        _save_document_frequencies(args, annotations, split or next(iter(annotations.splits)))
    else:
        _score(args, annotations, split)
    return 0


def _protect_inputs(args: argparse.Namespace, annotations: Annotations) -> None:
    inputs = [args.predictions, args.baseline, args.document_frequencies, *map(Path, annotations.sources)]
    for output in filter(None, [args.per_item, args.save_document_frequencies]):
        if output.exists() and any(path and path.exists() and path.samefile(output) for path in inputs):
            raise ValueError(f"{output} is also an input: write to another file")


def _choose_split(asked: str | None, annotations: Annotations, source: str) -> str | None:
    if asked is not None and split_named(asked) not in annotations.splits:
        raise ValueError(f"{source} has no split {asked!r}: choose from {', '.join(annotations.splits)}")
    return asked and split_named(asked)


def _score(args: argparse.Namespace, annotations: Annotations, split: str | None) -> None:
    everything = [item for items in annotations.splits.values() for item in items]
    predictions = _read(args.predictions, args, everything, split)
    predicted = [item for item in everything if item.id in predictions and split in (None, item.split)]
    if left_out := len(predictions) - len(predicted):
        logger.warning("Predictions outside the split %s are left out: %d.", split, left_out)
    _warn("These items have no reference, and are left out", [item for item in predicted if not item.captions])
    items = [item for item in predicted if item.captions]
    if not items:
        where = f"the split {split} of {args.data}" if split else args.data
        raise ValueError(f"{args.predictions} names no item with captions in {where}: check the references and --split")

    splits = list(dict.fromkeys(item.split for item in items))
    if len(splits) > 1:
        logger.warning("The predictions span the splits %s; --split scores one.", " and ".join(map(str, splits)))
    missing = [item for item in everything if item.split in splits and item.captions and item.id not in predictions]
    _warn(f"Scoring {len(items):,} of {len(items) + len(missing):,} items. These have no prediction", missing)
    _warn("These predictions are empty, and score 0", [item for item in items if not predictions[item.id]])

    training = [] if "train" in splits else annotations.splits.get("train", [])
    report_scores(
        args,
        [item.id for item in items],
        [predictions[item.id] for item in items],
        [item.captions for item in items],
        training_captions=[caption for item in training for caption in item.captions] or None,
        baseline=_baseline(args, everything, split, items) if args.baseline else None,
        extra={"missing_predictions": len(missing)} if missing else None,
    )


def _read(path: Path, args: argparse.Namespace, items: Sequence[Item], split: str | None) -> dict[str, str]:
    predictions = read_predictions(path, args.prediction_id_column, args.prediction_column, args.encoding)
    return match_predictions(predictions, items, path, split)


def _baseline(args: argparse.Namespace, everything: list[Item], split: str | None, scored: list[Item]) -> list[str]:
    captions = _read(args.baseline, args, everything, split)
    if lacking := [item.id for item in scored if item.id not in captions]:
        raise ValueError(f"{args.baseline} lacks {some(lacking)}: a paired test needs both systems on every item")
    return [captions[item.id] for item in scored]


def _warn(message: str, items: Sequence[Item]) -> None:
    if items:
        logger.warning("%s: %s.", message, some([item.id for item in items]))


def _save_document_frequencies(args: argparse.Namespace, annotations: Annotations, split: str) -> None:
    references = [item.captions for item in annotations.splits[split] if item.captions]
    if len(references) < 2:
        raise ValueError(f"{args.data}: document frequencies need two items with captions in {split}; choose more data")
    tokenizer = choose_tokenizer(args.scoring_tokenizer, [caption for group in references for caption in group])
    path = args.save_document_frequencies
    DocumentFrequencies.from_references(references, tokenizer).save(path)
    facts = {"file": str(path), "split": split, "count": len(references), "tokenizer": tokenizer}
    print(json.dumps(facts) if args.json else f"Counted {len(references):,} items of {split} into {path}")
