"""`captioner check`: what was detected in a data set, and everything that would stop it from training."""

import argparse
import json
import logging
import re
import statistics
import sys
from dataclasses import asdict
from typing import Any

from caption_cli.data_arguments import add_data_arguments, data_options
from dataset_scripts.annotations import read_source
from dataset_scripts.checking import check_data, describe_copies
from dataset_scripts.items import Annotations, ReadOptions
from dataset_scripts.names import some

logger = logging.getLogger(__name__)

_LANGUAGE_SAMPLE = 300
_LANGUAGE_MIN_LETTERS = 12
_LANGUAGE_SURE_WORDS = 100
_WIDELY_USED = re.compile("ar|bn|de|el|en|es|fa|fr|he|hi|id|it|ja|ko|nl|pl|pt|ru|sv|ta|te|th|tr|uk|ur|vi|zh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from dataset_scripts.loading import to_datasets

    annotations = read_source(args.data, ReadOptions(**data_options(args)), for_training=True)
    result = {
        "splits": {
            split: {"items": len(items), "captions": sum(len(item.captions) for item in items)}
            for split, items in annotations.splits.items()
        },
        **asdict(check_data(to_datasets(annotations))),
        "detected": _detected(annotations),
    }
    print(json.dumps(result) if args.json else "\n".join(map(_printable, _report(result))))
    if not result["problems"]:
        return 0
    logger.warning(
        "%s of the media files cannot be used, such as %s. Repair them, name their folder with --media, "
        "or train with --skip-unusable.",
        *(f"{len(result['problems']):,}", some([problem["file"] for problem in result["problems"][:1]])),
    )
    return 2


def _detected(annotations: Annotations) -> dict[str, Any]:
    from caption_metrics.tokenizers import split_captions, suggest_tokenizer

    items = [item for its_items in annotations.splits.values() for item in its_items]
    captions = [caption for item in items for caption in item.captions]
    tokenizer = suggest_tokenizer(captions)
    words = split_captions(captions, "characters" if tokenizer == "characters" else "words")
    return {
        "format": annotations.format,
        "sources": annotations.sources,
        "columns": annotations.columns,
        "captions_per_item": _spread([len(item.captions) for item in items]),
        "caption_length": _spread(list(map(len, words))),
        "length_unit": "characters" if tokenizer == "characters" else "words",
        "language": _language(captions),
        "scoring_tokenizer": tokenizer,
        "object_classes": len(annotations.object_names),
        "items_with_objects": sum(item.objects is not None for item in items),
    }


def _spread(values: list[int]) -> dict[str, float] | None:
    return {"min": min(values), "median": statistics.median(values), "max": max(values)} if values else None


def _language(captions: list[str]) -> str | None:
    """An ISO 639 code, unless there is too little text to tell."""
    distinct = list(dict.fromkeys(captions))
    sample = " ".join(caption[:300] for caption in distinct[:: max(1, len(distinct) // _LANGUAGE_SAMPLE)])
    if sum(map(str.isalpha, sample)) < _LANGUAGE_MIN_LETTERS:
        return None
    import py3langid

    ranked = [code for code, _ in py3langid.rank(sample.lower())]
    # On a few words it takes English for Nigerian Pidgin, and Russian for Macedonian.
    return (
        ranked[0] if len(set(sample.split())) >= _LANGUAGE_SURE_WORDS else next(filter(_WIDELY_USED.fullmatch, ranked))
    )


def _report(result: dict[str, Any]) -> list[str]:
    found = result["detected"]
    facts = {
        "Format": found["format"],
        "Read from": some(found["sources"]),
        "Columns": "; ".join(f"{role}: {', '.join(names)}" for role, names in found["columns"].items()),
        "Captions per item": _range(found["captions_per_item"]),
        f"{found['length_unit'].capitalize()} per caption": _range(found["caption_length"]),
        "Language": f"{found['language'] or 'unknown'} (scoring tokenizer: {found['scoring_tokenizer']})",
        "Objects": found["object_classes"]
        and f"{found['object_classes']:,} classes; {found['items_with_objects']:,} items labelled",
    }
    lines = [f"{name:<23} {fact}" for name, fact in facts.items() if fact]
    lines += ["", f"{'Split':<12}{'Items':>10}{'Captions':>12}"]
    lines += [f"{name:<12}{count['items']:>10,}{count['captions']:>12,}" for name, count in result["splits"].items()]
    lists = {
        "Items without captions": [
            f"{split}: {len(names):,} ({some(names, 10)})" for split, names in result["without_captions"].items()
        ],
        "In two splits": [describe_copies(copies) for copies in result["in_two_splits"]],
        "Unusable files": [f"{problem['file']}: {problem['reason']}" for problem in result["problems"]],
    }
    for title, entries in lists.items():
        if entries:
            lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)]
    return lines if result["problems"] else [*lines, "", "Every file is usable."]


def _range(spread: dict[str, float] | None) -> str:
    if spread is None:
        return ""
    low, median, high = spread.values()
    return f"{low}" if low == high else f"{low} to {high}, median {median:g}"


def _printable(line: str) -> str:
    """A file name must not steer the terminal, nor crash one that cannot show it."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
