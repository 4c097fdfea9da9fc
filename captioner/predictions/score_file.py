"""Scores a file of predictions. Except for image_match, that needs no media, torch or transformers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caption_common.options import option, take_all
from caption_metrics import DocumentFrequencies, Facts
from caption_metrics.scoring import choose_tokenizer
from captioner.calls import Result
from captioner.predictions.files import check_output_file
from captioner.predictions.ids import match_predictions
from captioner.predictions.reading import read_predictions
from captioner.predictions.scores import ScoringOptions, scored
from dataset_scripts.attributes import by_column
from dataset_scripts.readers.annotations import read_source, sources_in
from dataset_scripts.readers.items import Annotations, Item, ReadOptions
from dataset_scripts.tables.names import some, split_named

logger = logging.getLogger(__name__)

_SUSPECT_SHARE = 0.8


@dataclass(kw_only=True)
class ScoreOptions(ScoringOptions):
    predictions: Path | None = option(None, "COCO results JSON, JSON Lines or a table", "FILE")
    save_document_frequencies: Path | None = option(
        None, "in place of scoring, store those of --split or train", "FILE"
    )
    split: str | None = option(None, "score only this split (default: whichever items have predictions)", "NAME")
    baseline: Path | None = option(None, "another system's predictions, for a paired test", "FILE")
    prediction_column: str | None = option(None, "the column of predicted captions (default: detected)", "NAME")
    prediction_id_column: str | None = option(None, "the column of their ids or files (default: detected)", "NAME")


def score_file(references: Any, **keywords: Any) -> Result:
    read_options, own = take_all(keywords, ReadOptions, ScoreOptions)
    args = ScoreOptions(**own)
    if bool(args.predictions) == bool(args.save_document_frequencies):
        raise ValueError("Give either --predictions or --save-document-frequencies.")
    if args.save_document_frequencies:
        check_output_file(args.save_document_frequencies, args.overwrite)
    options = ReadOptions(**read_options)
    annotations = read_source(references, options, for_training=args.matches, may_be_bare=not args.needs_references)
    references = " and ".join(map(str, sources_in(references)))
    _protect_inputs(args, annotations)
    if "captions" in (columns := annotations.columns):
        names = some(list(map(repr, columns["captions"])))
        logger.info("%s: references from column %s, ids from column %r.", references, names, columns["file"][0])
    split = split_named(args.split) if args.split else None
    if args.split and split not in annotations.splits:
        raise ValueError(f"{references} has no split {args.split!r}: choose from {', '.join(annotations.splits)}")
    if args.save_document_frequencies:
        return _save_document_frequencies(args, references, annotations, split or next(iter(annotations.splits)))
    everything = [item for items in annotations.splits.values() for item in items]

    def read(path: Any) -> dict[str, str]:
        found = read_predictions(path, args.prediction_id_column, args.prediction_column, read_options.get("encoding"))
        return match_predictions(found, everything, path, split)

    predictions = read(args.predictions)
    items = _scorable(everything, predictions, split, args.needs_references)
    if not items:
        where = f"the split {split} of {references}" if split else references
        raise ValueError(f"{args.predictions} names no item with captions in {where}: check the references and --split")
    splits = list(dict.fromkeys(item.split for item in items))
    if len(splits) > 1:
        logger.warning("The predictions span the splits %s; --split scores one.", " and ".join(map(str, splits)))
    missing = [item for item in everything if item.split in splits and item.captions and item.id not in predictions]
    _warn(f"Scoring {len(items):,} of {len(items) + len(missing):,} items. These have no prediction", missing)
    _warn("These predictions are empty, and score 0", [item for item in items if not predictions[item.id]])
    _question_copies([predictions[item.id] for item in items], [item.captions for item in items])

    baseline = read(args.baseline) if args.baseline else None
    if baseline is not None and (lacking := [item.id for item in items if item.id not in baseline]):
        raise ValueError(f"{args.baseline} lacks {some(lacking)}: a paired test needs both systems on every item")
    training = [] if "train" in splits else annotations.splits.get("train", [])
    checked, true = annotations.columns.get("attributes", []), [item.captions for item in items]
    own_cells, all_cells = (by_column([item.attributes for item in rows], checked) for rows in (items, everything))
    return scored(
        args,
        [item.id for item in items],
        [item.file for item in items],
        [predictions[item.id] for item in items],
        true,
        Facts(own_cells, true, all_cells),
        training_captions=[caption for item in training for caption in item.captions] or None,
        baseline=[baseline[item.id] for item in items] if baseline else None,
        extra={"missing_predictions": len(missing)} if missing else None,
    )


def _scorable(
    everything: list[Item], predictions: dict[str, str], split: str | None, needs_references: bool
) -> list[Item]:
    predicted = [item for item in everything if item.id in predictions and split in (None, item.split)]
    if left_out := len(predictions) - len(predicted):
        logger.warning("Predictions outside the split %s are left out: %d.", split, left_out)
    if not needs_references:
        return predicted
    _warn("These items have no reference, and are left out", [item for item in predicted if not item.captions])
    return [item for item in predicted if item.captions]


def _question_copies(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    def bare(text: str) -> str:
        return text.lower().strip(" .")

    copies = sum(bare(text) in map(bare, own) for text, own in zip(predictions, references, strict=True))
    if copies >= _SUSPECT_SHARE * len(predictions):
        logger.warning(
            "%d of %d predictions are the same as one of their references. Are they a model's captions, or the true "
            "ones? --prediction-column names another column.",
            *(copies, len(predictions)),
        )


def _protect_inputs(args: ScoreOptions, annotations: Annotations) -> None:
    inputs = [args.predictions, args.baseline, args.document_frequencies, *map(Path, annotations.sources)]
    for output in filter(None, [args.per_item, args.save_document_frequencies]):
        if output.exists() and any(path and path.exists() and path.samefile(output) for path in inputs):
            raise ValueError(f"{output} is also an input: write to another file")


def _warn(message: str, items: Sequence[Item]) -> None:
    if items:
        logger.warning("%s: %s.", message, some([item.id for item in items]))


def _save_document_frequencies(args: Any, source: str, annotations: Annotations, split: str) -> Result:
    references = [item.captions for item in annotations.splits[split] if item.captions]
    if len(references) < 2:
        raise ValueError(f"{source}: document frequencies need two items with captions in {split}; choose more data")
    tokenizer = choose_tokenizer(args.scoring_tokenizer, [caption for group in references for caption in group])
    path = args.save_document_frequencies
    DocumentFrequencies.from_references(references, tokenizer).save(path)
    facts = {"file": str(path), "split": split, "count": len(references), "tokenizer": tokenizer}
    return Result(facts, f"Counted {len(references):,} items of {split} into {path}", args.json)
