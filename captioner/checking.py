"""`captioner.check`"""

import logging
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from caption_common.messages import printable
from caption_common.options import option, take_all
from caption_metrics.tokenizers import split_captions, suggest_tokenizer
from captioner.calls import Result, takes
from dataset_scripts.checking import check_data, describe_copies, describe_problems
from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.items import Annotations, ReadOptions
from dataset_scripts.schema import is_locator
from dataset_scripts.tables.names import some

logger = logging.getLogger(__name__)


@dataclass
class CheckOptions:
    json: bool = option(False, "print one JSON object")


@takes(ReadOptions, CheckOptions)
def check(data: Any, **keywords: Any) -> Result:
    """Says what was detected in a data set, and lists as `problems` the files that would stop it from training.

    Example:
        captioner.check("my-photos")["problems"]
    """
    from dataset_scripts.loading import to_datasets

    read_options, check_options = take_all(keywords, ReadOptions, CheckOptions)
    annotations = read_source(data, ReadOptions(**read_options), for_training=True)
    checked = check_data(to_datasets(annotations))
    by_model = sum(len(item.model_captions) for items in annotations.splits.values() for item in items)
    result: dict[str, Any] = {
        "splits": {
            split: {"items": len(items), "captions": sum(len(item.captions) for item in items)}
            for split, items in annotations.splits.items()
        },
        **({"model_captions": by_model} if by_model else {}),
        **asdict(checked),
        "detected": _detected(annotations),
    }
    if problems := result["problems"]:
        count, remedy = describe_problems(checked.problems)
        logger.warning("%s, such as %s. %s, or train with --skip-unusable.", count, some([problems[0]["file"]]), remedy)
    return Result(result, "\n".join(map(printable, _report(result))), CheckOptions(**check_options).json)


def _detected(annotations: Annotations) -> dict[str, Any]:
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
        "scoring_tokenizer": tokenizer,
        "object_classes": len(annotations.object_names),
        "items_with_objects": sum(item.objects is not None for item in items),
        **({"features": _features([item.file for item in items])} if is_locator(items[0].file) else {}),
    }


def _features(files: list[str]) -> dict[str, Any]:
    from dataset_scripts.stored_features import Summary, summarise

    usable = [summary for summary in summarise(files).values() if isinstance(summary, Summary)]
    return {
        "widths": sorted({one.width for one in usable}),
        "vectors_per_item": _spread([one.regions for one in usable]),
    }


def _spread(values: list[int]) -> dict[str, float] | None:
    return {"min": min(values), "median": statistics.median(values), "max": max(values)} if values else None


def _report(result: dict[str, Any]) -> list[str]:
    found = result["detected"]
    features = found.get("features", {})
    facts = {
        "Format": found["format"],
        "Read from": some(found["sources"]),
        "Columns": "; ".join(f"{role}: {', '.join(names)}" for role, names in found["columns"].items()),
        "Captions per item": _range(found["captions_per_item"]),
        f"{found['length_unit'].capitalize()} per caption": _range(found["caption_length"]),
        "Model-labelled captions": result.get("model_captions"),
        "Feature width": some(list(map(str, features.get("widths", [])))),
        "Vectors per item": _range(features.get("vectors_per_item")),
        "Scoring tokenizer": found["scoring_tokenizer"],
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
