"""The flags and the report that `captioner score` and `captioner evaluate` share."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caption_cli.predictions import write_json_lines
from caption_metrics import DocumentFrequencies, score
from caption_metrics.diagnostics import diagnose
from caption_metrics.meteor_process import require_meteor
from caption_metrics.metrics import METRICS, parse_metrics
from caption_metrics.scoring import choose_tokenizer
from caption_metrics.significance import check_resampling
from caption_metrics.tokenizers import TOKENIZERS

_LABELS = {f"bleu_{n}": f"BLEU-{n}" for n in (1, 2, 3, 4)} | {
    "rouge_l": "ROUGE-L",
    "cider_d": "CIDEr-D",
    "meteor": "METEOR",
}
_DIAGNOSTICS = {
    "mean_length": "{:.1f} tokens long",
    "distinct": "{:.1f}% distinct",
    "dangling": "{:.1f}% with a dangling ending",
    "copied": "{:.1f}% copied from training",
}


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add("--metrics", nargs="+", metavar="NAME", help=f"of {', '.join(METRICS)} (default: all that can run here)")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--scoring-tokenizer",
        choices=["auto", *TOKENIZERS],
        default="auto",
        help="how to cut captions into tokens (default: by the references' script, so ptb for English)",
    )
    add("--document-frequencies", type=Path, metavar="FILE", help="a stored table for CIDEr-D")
    add("--intervals", action="store_true", help="add bootstrap confidence intervals")
    add("--confidence", type=float, default=0.95, metavar="SHARE", help="of the intervals (default: %(default)s)")
    add("--resamples", type=int, default=1000, metavar="N", help="for intervals and tests (default: %(default)s)")
    add("--resample-seed", type=int, default=0, metavar="N", help="for intervals and tests (default: %(default)s)")
    add("--per-item", type=Path, metavar="FILE", help="write each item's caption and scores as JSON Lines")
    add("--overwrite", action="store_true", help="replace output files that exist")


def check_scoring_arguments(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after all the captioning."""
    if args.metrics and "meteor" in parse_metrics(args.metrics):
        require_meteor()
    check_resampling(args.confidence, args.resamples, args.resample_seed)
    if args.document_frequencies:
        choose_tokenizer(args.scoring_tokenizer, [], DocumentFrequencies.load(args.document_frequencies))
    if args.per_item:
        check_output_file(args.per_item, args.overwrite)


def check_output_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or add --overwrite")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise PermissionError(f"cannot write {path}, because {nearest} is read-only or no folder: choose another place")


def report_scores(
    args: argparse.Namespace,
    ids: Sequence[str],
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    training_captions: Sequence[str] | None = None,
    baseline: Sequence[str] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Scores, writes the per-item file if asked, and prints. `extra` holds facts to print beside the scores."""
    frequencies = DocumentFrequencies.load(args.document_frequencies) if args.document_frequencies else None
    tokenizer = args.scoring_tokenizer
    if tokenizer == "auto":
        tokenizer = choose_tokenizer(tokenizer, [text for group in references for text in group], frequencies)
    result = score(
        predictions,
        references,
        args.metrics,
        tokenizer=tokenizer,
        document_frequencies=frequencies,
        per_item=args.per_item is not None,
        intervals=args.intervals,
        baseline=baseline,
        confidence=args.confidence,
        resamples=args.resamples,
        seed=args.resample_seed,
    )
    if args.per_item:
        columns = {"id": ids, "caption": predictions, **result.pop("per_item")}
        rows = zip(*columns.values(), strict=True)
        write_json_lines(args.per_item, (dict(zip(columns, row, strict=True)) for row in rows))
    result["diagnostics"] = diagnose(predictions, training_captions, tokenizer)
    extra = dict(extra or {})
    print(json.dumps(result | extra) if args.json else _as_text(result, extra, args.confidence))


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
    facts = {"items": result["count"], **extra, "captions": captions, "signature": result["signature"]}
    return "\n".join([*lines, "", *(f"{name.replace('_', ' ')}: {_in_words(fact)}" for name, fact in facts.items())])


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
