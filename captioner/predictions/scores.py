"""The options and the result that `score` and `evaluate` share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caption_common.messages import printable
from caption_common.options import option
from caption_metrics import DocumentFrequencies, Facts, score
from caption_metrics.diagnostics import diagnose, exact_share
from caption_metrics.meteor_process import require_meteor
from caption_metrics.metrics import METRICS, Mean, parse_metrics, split_names
from caption_metrics.mistakes import describe_mistakes, mistakes_in
from caption_metrics.scoring import SCORER_VERSION, add_scores, choose_tokenizer, in_order
from caption_metrics.significance import check_resampling
from caption_metrics.tokenizers import TOKENIZERS
from captioner.calls import Result
from captioner.predictions.files import check_output_file, write_json_lines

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


def scored(
    args: ScoringOptions,
    ids: Sequence[str],
    files: Sequence[str],
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    facts: Facts,
    *,
    training_captions: Sequence[str] | None = None,
    baseline: Sequence[str] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> Result:
    """Scores, and writes the per-item file if asked. `extra` holds notes to stand beside the scores."""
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
        result = _with_image_match(result, args, files, [predictions, *([] if baseline is None else [baseline])])
    if args.per_item:
        columns = {"id": ids, "caption": predictions, **result.pop("per_item")}
        rows = zip(*columns.values(), strict=True)
        write_json_lines(args.per_item, (dict(zip(columns, row, strict=True)) for row in rows), args.overwrite)
    result["diagnostics"] = diagnose(predictions, training_captions, tokenizer)
    if args.needs_references:
        result["diagnostics"]["exact_match"] = exact_share(predictions, references)
        result |= mistakes_in(predictions, references, facts)
    extra = dict(extra or {})
    return Result(result | extra, _as_text(result, extra, args.confidence), args.json)


def _with_image_match(
    result: dict[str, Any], args: ScoringOptions, files: Sequence[str], systems: list[Sequence[str]]
) -> dict[str, Any]:
    from captioner.matching import image_match
    from modeling_captioning.backbones import portable_name
    from trainers.image_match import DEFAULT_MODEL

    model = args.match_model or DEFAULT_MODEL
    statistics = [np.array([[value / 100, 1] for value in image_match(files, own, model)]) for own in systems]
    resampling = (args.confidence, args.resamples, args.resample_seed)
    add_scores(result, Mean("image_match"), statistics, args.per_item is not None, args.intervals, resampling)
    return in_order(result | {"signature": f"{result['signature']}|image-match:{portable_name(model)}"})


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
        row = "{baseline:.1f}|{difference:+.1f}|{interval[0]:+.1f} to {interval[1]:+.1f}|{p_value:.2g}"
        cells += row.format(**result["comparison"][name]).split("|")
    return cells


def _in_words(fact: object) -> str:
    if isinstance(fact, Mapping):
        return ", ".join(f"{name}={value}" for name, value in fact.items())
    return str(fact)
