"""Adds the object labels and supertags that MLAIC learns from."""

import logging
from typing import Any

from datasets import DatasetDict

from caption_metrics.tokenizers import usual_tokenizer
from captioner.runs.settings import Settings
from dataset_scripts.objects import add_objects
from dataset_scripts.supertags import add_supertags
from model_cards.card import LABEL_SOURCES
from trainers.adapters.base import Adapter

logger = logging.getLogger(__name__)

SYNTAX_IS_OFF = "The bundled supertagger reads only English, so the syntax task is off. See --tag-file."


def add_task_labels(
    data: DatasetDict, settings: Settings, start: Adapter | None, earlier_run: dict[str, Any]
) -> tuple[DatasetDict, dict[str, Any]]:
    """Leaves the columns `objects` and `tags` in the data for just those tasks that MLAIC is to learn."""
    facts: dict[str, Any] = {}
    source, detector, syntax = settings.objects, settings.detector, settings.syntax
    if start is not None:
        syntax = "tags" in start.task_names() and syntax is not False
        if "objects" not in start.task_names():
            source = "none"
        elif source == "auto" and "objects" not in data["train"].column_names and earlier_run.get("objects"):
            source = earlier_run["objects"]["kind"].replace("labels", "auto")
            detector = earlier_run["objects"].get("detector")

    if source == "auto":
        source = "labels" if "objects" in data["train"].column_names and any(data["train"]["objects"][:]) else "none"
        if source == "none":
            logger.warning(
                "The data has no object labels, so that task is off. --objects nouns or detector makes some."
            )
    if source == "none":
        data = DatasetDict(
            {split: rows.select_columns(sorted(set(rows.column_names) - {"objects"})) for split, rows in data.items()}
        )
    else:
        data, facts["objects"] = add_objects(data, source, detector)

    if syntax is None:
        captions = [caption for row in data["train"]["captions"][:] for caption in row]
        syntax = bool(settings.tag_file) or usual_tokenizer(captions) == "ptb"
        if not syntax:
            logger.warning(SYNTAX_IS_OFF)
    if syntax:
        data["train"], facts["tags"] = add_supertags(data["train"], settings.tag_file)
        try:
            if "validation" in data:
                data["validation"], _ = add_supertags(data["validation"], settings.tag_file)
        except ValueError:
            logger.info("%s does not cover the validation captions, so tag accuracy is not shown.", settings.tag_file)
    for task, label in LABEL_SOURCES.items():
        if task in facts:
            logger.info("%s: %s.", label, facts[task]["source"])
    return data, facts
