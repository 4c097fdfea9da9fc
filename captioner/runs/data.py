"""Reads what a run learns from: captioned inputs, inputs with no caption, and sentences."""

import os
from collections.abc import Sequence
from typing import Any

from datasets import DatasetDict

from captioner.runs.settings import Layer
from captioner.runs.starts import named_start
from captioner.runs.starts.base import Start
from captioner.runs.uncaptioned import uncaptioned_inputs
from dataset_scripts.loading import load_texts, to_datasets
from dataset_scripts.readers.annotations import read_for_model, sources_in
from dataset_scripts.readers.columns import NoCaptionsError
from dataset_scripts.readers.items import Annotations
from dataset_scripts.schema import context_columns
from trainers.rewards import split_reward

# Runs with different seeds are scored on the same inputs.
SUBSET_SEED = 0


def read_data(source: Any, texts: Any, read_options: dict[str, Any], asked: Layer) -> DatasetDict:
    """The splits of `source`, and any rows of `uncaptioned` and `text`. `asked` holds the user's settings."""
    data = DatasetDict()
    if source is not None:
        start = named_start(asked)
        read_options = with_context_of(start.context_columns(), read_options)
        annotations = read_annotations(
            source, read_options, start, may_be_bare="teacher" in asked or _has_own_reward(asked)
        )
        data = to_datasets(annotations)
        if context_columns(data):
            if asked.get("teacher") or asked.get("uncaptioned"):
                raise ValueError(
                    "Pictures with no caption are labelled without facts. Leave out --teacher and --uncaptioned."
                )
        elif uncaptioned := uncaptioned_inputs(data, source, annotations.sources, read_options, asked):
            data["uncaptioned"] = uncaptioned
    if texts is not None:
        data["text"] = load_texts(texts, read_options.get("encoding"))
    return data


def _has_own_reward(asked: Layer) -> bool:
    """Whether the reward is made of functions alone, which may need no captions."""
    return not split_reward(asked["rl"].get("reward", "cider_d")).metrics


def with_context_of(columns: Sequence[str] | None, read_options: dict[str, Any]) -> dict[str, Any]:
    """A model remembers which facts it needs."""
    return {"context_column": tuple(columns), **read_options} if columns else read_options


def read_annotations(source: Any, read_options: dict[str, Any], start: Start, may_be_bare: bool = False) -> Annotations:
    try:
        return read_for_model(source, read_options, start.reads_objects, may_be_bare)
    except NoCaptionsError as error:
        if any(name.endswith("_column") for name in read_options):  # It is that column that is missing.
            raise
        raise ValueError(f"{error} To train on sentences that have no pictures, give them as --texts.") from None


def source_name(source: Any) -> str:
    names = (os.fspath(one) if isinstance(one, str | os.PathLike) else "the data set" for one in sources_in(source))
    return " and ".join(names)
