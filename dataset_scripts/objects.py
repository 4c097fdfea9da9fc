"""Object labels for MLAIC: the data's own, the nouns of its captions, or what a detector finds."""

import math
from collections import Counter, defaultdict
from typing import Any

from datasets import ClassLabel, Dataset, DatasetDict, List

from dataset_scripts.objects_detector import DEFAULT_DETECTOR, detect_objects
from dataset_scripts.selection import with_column
from dataset_scripts.supertags import add_supertags
from modeling_captioning.backbones import portable_name
from modeling_captioning.words import split_words

_MOST_NOUNS, _FEWEST_INPUTS = 80, 2
_FEWEST_USES = 5
_LEAST_PRECISION = 0.8  # Of the inputs whose captions have a synonym, the share that have its category.
_LEAST_Z = 3.0  # How far beyond chance the two must go together, in standard errors.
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


def object_synonyms(rows: Dataset, most: int = 8) -> dict[str, list[str]]:
    """For each object category, up to `most` further words that the captions use for it, such as "man" for "person".

    A word goes to the one category with which it correlates most, if the inputs that have the word nearly always
    have that category. So "kitchen" may go to "oven": the gate learns how far to trust each pair.
    """
    names = rows.features["objects"].feature.names
    inputs = [
        ({word for caption in captions for word in split_words(caption)}, set(objects))
        for captions, objects in zip(rows["captions"][:], rows["objects"][:], strict=True)
        if captions and objects is not None
    ]
    with_word = Counter(word for words, _ in inputs for word in words)
    with_object = Counter(number for _, objects in inputs for number in objects)
    with_both = Counter((word, number) for words, objects in inputs for word in words for number in objects)

    best: dict[str, tuple[float, int]] = {}
    for (word, number), both in with_both.items():
        word_share, object_share = with_word[word] / len(inputs), with_object[number] / len(inputs)
        variance = word_share * (1 - word_share) * object_share * (1 - object_share)
        if variance and both >= _LEAST_PRECISION * with_word[word]:
            z = (both - with_word[word] * object_share) / math.sqrt(len(inputs) * variance)
            best[word] = max(best.get(word, (0.0, 0)), (z, number))

    synonyms: dict[str, list[str]] = defaultdict(list)
    named = {word for name in names for word in split_words(name.replace("_", " "))}
    for word, (z, number) in sorted(best.items(), key=lambda entry: (-entry[1][0], entry[0])):
        if z >= _LEAST_Z and with_word[word] >= _FEWEST_USES and word not in named:
            synonyms[names[number]].append(word)
    return {name: words[:most] for name, words in synonyms.items()}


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
