"""`captioner score`, and the options and the result that it shares with `evaluate`.

Except for image_match, scoring needs no media, torch or transformers.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caption_common.messages import notices_on_stderr, printable, printable_errors, quiet_transformers
from caption_common.options import option, take_all
from caption_metrics import DocumentFrequencies, Facts, score
from caption_metrics.diagnostics import describe_mistakes, diagnose, exact_share, mistakes_in
from caption_metrics.meteor import require_meteor
from caption_metrics.metrics import METRICS, Mean, parse_metrics, split_names
from caption_metrics.scoring import SCORER_VERSION, add_scores, check_resampling, choose_tokenizer, in_order
from caption_metrics.tokenizers import TOKENIZERS
from captioner.calls import Result
from captioner.predictions.reading import match_predictions, read_predictions
from captioner.predictions.user_files import check_output_file, write_lines
from dataset_scripts.readers.annotations import read_source, sources_in
from dataset_scripts.readers.items import Annotations, Item, ReadOptions
from dataset_scripts.schema import by_column
from dataset_scripts.tables.names import some, split_named
from dataset_scripts.tables.text_files import json_line

logger = logging.getLogger(__name__)

_SUSPECT_SHARE = 0.8
_LABELS = {f"bleu_{n}": f"BLEU-{n}" for n in (1, 2, 3, 4)} | {
    "rouge_l": "ROUGE-L",
    "cider_d": "CIDEr-D",
    "meteor": "METEOR",
    "image_match": "image_match",
}
_DIAGNOSTICS = {
    "mean_length": "{:.1f} tokens long",
    "distinct": "{:.1f}% distinct",
    "dangling": "{:.1f}% with a dangling ending",
    "copied": "{:.1f}% copied from training",
    "exact_match": "{:.1f}% equal to a reference",
}
_option = partial(option, group="scoring")


@dataclass(kw_only=True)
class ScoringOptions:
    metrics: tuple[str, ...] | None = _option(
        None, f"of {', '.join(METRICS)} (default: those that can run here), and image_match", "NAME"
    )
    match_model: str | None = _option(None, "image_match's SigLIP (default: google/siglip2-base-patch16-224)", "ID")
    json: bool = _option(False, "print one JSON object")
    scoring_tokenizer: str = _option("auto", f"of {', '.join(TOKENIZERS)}; auto goes by the script", "NAME")
    language: str | None = _option(None, "tr or az, where the lower case of I is ı (default: detected)", "CODE")
    document_frequencies: Path | None = _option(None, "a stored table for CIDEr-D", "FILE")
    intervals: bool = _option(False, "add bootstrap confidence intervals")
    confidence: float = _option(0.95, "of the intervals", "SHARE")
    resamples: int = _option(1000, "for intervals and tests", "N")
    resample_seed: int = _option(0, "for intervals and tests", "N")
    per_item: Path | None = _option(None, "write each item's caption and scores as JSON Lines", "FILE")
    overwrite: bool = _option(False, "replace output files that exist")

    def __post_init__(self) -> None:
        """Refuses now what would otherwise fail after all the captioning."""
        if self.language and re.fullmatch(r"(tr|az)([-_].*)?|tur|aze|turkish|azerbaijani", self.language.lower()):
            if self.scoring_tokenizer not in ("auto", "words", "words-tr"):
                raise ValueError(f"--language {self.language} needs --scoring-tokenizer words. Leave one of them out.")
            self.scoring_tokenizer = "words-tr"
        elif self.language:
            raise ValueError(
                f"--language {self.language} would have no effect: only tr and az have case rules of their own. Leave "
                "it out."
            )
        asked = split_names(self.metrics or ())
        self.matches = "image_match" in asked
        self.text_metrics = [name for name in asked if name != "image_match"] if self.matches else self.metrics
        self.needs_references = bool(self.text_metrics) or not self.matches
        if self.text_metrics and "meteor" in parse_metrics(self.text_metrics):
            require_meteor()
        if self.match_model and not self.matches:
            raise ValueError("--match-model would have no effect: it needs image_match in --metrics.")
        check_resampling(self.confidence, self.resamples, self.resample_seed)
        self.frequencies = DocumentFrequencies.load(self.document_frequencies) if self.document_frequencies else None
        if self.frequencies or self.scoring_tokenizer != "auto":
            choose_tokenizer(self.scoring_tokenizer, [], self.frequencies)
        if self.per_item:
            check_output_file(self.per_item, self.overwrite)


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
    args, options = ScoreOptions(**own), ReadOptions(**read_options)
    if bool(args.predictions) == bool(args.save_document_frequencies):
        raise ValueError("Give either --predictions or --save-document-frequencies.")
    if args.save_document_frequencies:
        check_output_file(args.save_document_frequencies, args.overwrite)
    annotations = read_source(references, options, for_training=args.matches, may_be_bare=not args.needs_references)
    source, columns = " and ".join(map(str, sources_in(references))), annotations.columns
    _protect_inputs(args, annotations)
    if "captions" in columns:
        names = some(list(map(repr, columns["captions"])))
        logger.info("%s: references from column %s, ids from column %r.", source, names, columns["file"][0])
    split = split_named(args.split) if args.split else None
    if args.split and split not in annotations.splits:
        raise ValueError(f"{source} has no split {args.split!r}: choose from {', '.join(annotations.splits)}")
    if args.save_document_frequencies:
        return _save_document_frequencies(args, source, annotations, split or next(iter(annotations.splits)))
    everything = [item for items in annotations.splits.values() for item in items]

    def read(path: Any) -> dict[str, str]:
        found = read_predictions(path, args.prediction_id_column, args.prediction_column, options.encoding)
        return match_predictions(found, everything, path, split)

    predictions = read(args.predictions)
    items = _scorable(everything, predictions, split, args.needs_references)
    if not items:
        where = f"the split {split} of {source}" if split else source
        raise ValueError(f"{args.predictions} names no item with captions in {where}: check the references and --split")
    splits = list(dict.fromkeys(item.split for item in items))
    if len(splits) > 1:
        logger.warning("The predictions span the splits %s; --split scores one.", " and ".join(map(str, splits)))
    missing = [item for item in everything if item.split in splits and item.captions and item.id not in predictions]
    _warn(f"Scoring {len(items):,} of {len(items) + len(missing):,} items. These have no prediction", missing)
    _warn("These predictions are empty, and score 0", [item for item in items if not predictions[item.id]])
    ids, true = [item.id for item in items], [item.captions for item in items]
    predicted = [predictions[name] for name in ids]
    _question_copies(predicted, true)

    baseline = None
    if args.baseline:
        theirs = read(args.baseline)
        if lacking := [name for name in ids if name not in theirs]:
            raise ValueError(f"{args.baseline} lacks {some(lacking)}: a paired test needs both systems on every item")
        baseline = [theirs[name] for name in ids]
    train = [] if "train" in splits else annotations.splits.get("train", [])
    training = [caption for item in train for caption in item.captions]
    checked = columns.get("attributes", [])
    own_cells, all_cells = (by_column([item.attributes for item in rows], checked) for rows in (items, everything))
    files, facts = [item.file for item in items], Facts(own_cells, true, all_cells)
    notes = {"missing_predictions": len(missing)} if missing else {}
    return scored(args, ids, files, predicted, true, facts, training, notes, baseline)


def _protect_inputs(args: ScoreOptions, annotations: Annotations) -> None:
    inputs = [args.predictions, args.baseline, args.document_frequencies, *map(Path, annotations.sources)]
    for output in filter(None, [args.per_item, args.save_document_frequencies]):
        if output.exists() and any(path and path.exists() and path.samefile(output) for path in inputs):
            raise ValueError(f"{output} is also an input: write to another file")


def _save_document_frequencies(args: Any, source: str, annotations: Annotations, split: str) -> Result:
    references = [item.captions for item in annotations.splits[split] if item.captions]
    if len(references) < 2:
        raise ValueError(f"{source}: document frequencies need two items with captions in {split}; choose more data")
    tokenizer = choose_tokenizer(args.scoring_tokenizer, [caption for group in references for caption in group])
    path = args.save_document_frequencies
    DocumentFrequencies.from_references(references, tokenizer).save(path)
    facts = {"file": str(path), "split": split, "count": len(references), "tokenizer": tokenizer}
    return Result(facts, f"Counted {len(references):,} items of {split} into {path}", args.json)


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


def _warn(message: str, items: Sequence[Item]) -> None:
    if items:
        logger.warning("%s: %s.", message, some([item.id for item in items]))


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


def scored(
    args: ScoringOptions,
    ids: Sequence[str],
    files: Sequence[str],
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    facts: Facts,
    training_captions: Sequence[str],
    notes: dict[str, Any],
    baseline: Sequence[str] | None = None,
) -> Result:
    """Scores, and writes the per-item file if asked. The `notes` stand beside the scores."""
    tokenizer, frequencies = args.scoring_tokenizer, args.frequencies
    if tokenizer == "auto":
        tokenizer = choose_tokenizer(tokenizer, [text for group in references for text in group], frequencies)
    result: dict[str, Any] = {"count": len(ids), "signature": f"version:{SCORER_VERSION}"}
    if args.needs_references:
        result = score(
            predictions,
            references,
            args.text_metrics,
            tokenizer=tokenizer,
            document_frequencies=frequencies,
            per_item=args.per_item is not None,
            intervals=args.intervals,
            baseline=baseline,
            confidence=args.confidence,
            resamples=args.resamples,
            seed=args.resample_seed,
        )
    if args.matches:
        result = _with_image_match(result, args, files, [predictions, baseline] if baseline else [predictions])
    if args.per_item:
        columns = {"id": ids, "caption": predictions, **result.pop("per_item")}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        write_lines(args.per_item, map(json_line, rows), args.overwrite)
    result["diagnostics"] = diagnose(predictions, training_captions or None, tokenizer)
    if args.needs_references:
        result["diagnostics"]["exact_match"] = exact_share(predictions, references)
        result |= mistakes_in(predictions, references, facts)
    return Result(result | notes, _as_text(result, notes, args.confidence), args.json)


def _with_image_match(
    result: dict[str, Any], args: ScoringOptions, files: Sequence[str], systems: list[Sequence[str]]
) -> dict[str, Any]:
    from modeling_captioning.backbones import portable_name
    from trainers.image_match import DEFAULT_MODEL

    model = args.match_model or DEFAULT_MODEL
    statistics = [np.array([[value / 100, 1] for value in image_match(files, own, model)]) for own in systems]
    resampling = (args.confidence, args.resamples, args.resample_seed)
    add_scores(result, Mean("image_match"), statistics, args.per_item is not None, args.intervals, resampling)
    return in_order(result | {"signature": f"{result['signature']}|image-match:{portable_name(model)}"})


@notices_on_stderr()
@printable_errors()
def image_match(files: Any, captions: Any, model: str | os.PathLike[str] | None = None) -> list[float]:
    """How well each caption fits its picture or clip, with no reference: their cosine in SigLIP's space, ×100.

    `files` are paths or PIL images, or a `Dataset`. `model` is a SigLIP, by default google/siglip2-base-patch16-224.

    Example:
        captioner.image_match(["dog.jpg", "dog.jpg"], ["a dog on the grass", "a red bus"])
    """
    from captioner.predictions.bulk import paths_in
    from dataset_scripts.checking import problems_of
    from trainers.image_match import matcher

    paths = paths_in(files)
    texts = list(captions) if isinstance(captions, Iterable) and not isinstance(captions, str) else [captions]
    if len(paths) != len(texts) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"There are {len(paths)} files and {len(texts)} captions. Give one text for each file.")
    if problems := problems_of(list(dict.fromkeys(paths))):
        raise ValueError(f"{problems[0].file}: {problems[0].reason}")
    if not paths:
        return []
    with quiet_transformers():
        return (100 * matcher(os.fspath(model or "")).cosines(paths, texts)).tolist()


def _as_text(result: Mapping[str, Any], extra: Mapping[str, Any], confidence: float) -> str:
    interval = f"{100 * confidence:g}% interval"
    header = ["", "score"]
    if "intervals" in result:
        header += [interval]
    if "comparison" in result:
        header += ["baseline", "difference", interval, "p"]
    table = [header] if len(header) > 2 else []
    table += [[label, *_cells(result, name)] for name, label in _LABELS.items() if name in result]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]

    captions = ", ".join(_DIAGNOSTICS[name].format(value) for name, value in result["diagnostics"].items())
    notes = {"items": result["count"], **extra, "captions": captions, "signature": result["signature"]}
    if mistakes := describe_mistakes(result):
        lines += ["", *map(printable, mistakes)]
    return "\n".join([*lines, "", *(f"{name.replace('_', ' ')}: {_in_words(note)}" for name, note in notes.items())])


def _cells(result: Mapping[str, Any], name: str) -> list[str]:
    cells = [f"{result[name]:.1f}"]
    if "intervals" in result:
        cells += ["{:.1f} to {:.1f}".format(*result["intervals"][name])]
    if "comparison" in result:
        test = result["comparison"][name]
        cells += [f"{test['baseline']:.1f}", f"{test['difference']:+.1f}"]
        cells += ["{:+.1f} to {:+.1f}".format(*test["interval"]), f"{test['p_value']:.2g}"]
    return cells


def _in_words(fact: object) -> str:
    if isinstance(fact, Mapping):
        return ", ".join(f"{name}={value}" for name, value in fact.items())
    return str(fact)
