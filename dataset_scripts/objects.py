"""Object labels for MLAIC: the data's own, the nouns of its captions, or what a detector finds."""

from collections import Counter
from typing import Any

from datasets import ClassLabel, Dataset, DatasetDict, List

from dataset_scripts.objects_detector import DEFAULT_DETECTOR, detect_objects
from dataset_scripts.selection import with_column
from dataset_scripts.supertags import add_supertags
from modeling_captioning.backbones import portable_name
from modeling_captioning.words import split_words

_MOST_NOUNS, _FEWEST_INPUTS = 80, 2
# Supertags also mark these as nouns, but they name a place in the picture or an amount, not a thing.
_NO_THINGS = frozenset(
    {"front", "top", "side", "middle", "background", "foreground", "edge", "one", "other", "group", "couple"}
)


def add_objects(
    data: DatasetDict, source: str = "nouns", detector: str | None = None
) -> tuple[DatasetDict, dict[str, Any]]:
    """Gives each split the column `objects`, and returns what a training record says of it.

    `source` is `labels` (the data's own), `nouns` (the 80 most frequent in the training captions, so withhold
    captions first) or `detector` (a transformers object detector). The last two are model-labelled.
    """
    facts: dict[str, Any] = {"kind": source}
    if source == "labels":
        if "objects" not in data["train"].column_names or not any(data["train"]["objects"][:]):
            raise ValueError(
                "The training data has no object labels. Give --instances or --objects-column, or make labels with "
                "--objects nouns or --objects detector."
            )
        return data, {**facts, "source": "the data set's own labels"}
    if source == "nouns":
        found = {split: _nouns(rows) for split, rows in data.items()}
        counts = Counter(noun for nouns in found["train"] for noun in nouns)
        frequent = sorted(
            (noun for noun in counts if counts[noun] >= _FEWEST_INPUTS), key=lambda noun: (-counts[noun], noun)
        )
        names = frequent[:_MOST_NOUNS]
        facts["source"] = f"model-labelled, the {len(names)} most frequent nouns of the training captions"
    elif source == "detector":
        detector = detector or DEFAULT_DETECTOR
        found = {split: detect_objects(rows["file"][:], detector) for split, rows in data.items()}
        names = sorted({name for objects in found["train"] for name in objects})
        facts.update(source=f"model-labelled by {portable_name(detector)}", detector=portable_name(detector))
    else:
        raise ValueError(f"There is no source of object labels {source!r}. Choose labels, nouns or detector.")
    if not names:
        raise ValueError(
            f"--objects {source} found no objects in the training data. Switch the task off with --objects none."
        )

    index_of, feature = {name: index for index, name in enumerate(names)}, List(ClassLabel(names=names))
    labelled = {
        split: with_column(
            rows, "objects", [[index_of[n] for n in row if n in index_of] for row in found[split]], feature
        )
        for split, rows in data.items()
    }
    return DatasetDict(labelled), facts


def _nouns(rows: Dataset) -> list[list[str]]:
    """Each input's distinct nouns."""
    tagged, _ = add_supertags(rows)
    return [
        sorted(
            {
                word
                for caption, tags in zip(captions, all_tags, strict=True)
                for word, tag in zip(split_words(caption), tags, strict=True)
                if tag in ("N", "N/PP") and word not in _NO_THINGS
            }
        )
        for captions, all_tags in zip(tagged["captions"][:], tagged["tags"][:], strict=True)
    ]
