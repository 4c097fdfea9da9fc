"""MLAIC as a start, with the object labels and supertags that it learns from."""

import logging
from typing import Any

from accelerate import PartialState
from datasets import Dataset, DatasetDict

from caption_metrics.tokenizers import usual_tokenizer
from captioner.runs.settings import Layer, Settings
from captioner.runs.starts.base import Start
from captioner.runs.traits import is_foreign_data
from dataset_scripts.objects import add_objects, object_synonyms
from dataset_scripts.schema import has_stored_features
from dataset_scripts.supertags.captions import add_supertags
from model_cards.card import LABEL_SOURCES
from model_cards.record import record_of
from modeling_captioning.modeling_base import Captioner

logger = logging.getLogger(__name__)

_SYNTAX_IS_OFF = "The bundled supertagger reads only English, so the syntax task is off. See --tag-file."


class MlaicStart(Start):
    reads_objects = True

    def defaults(self, values: Layer, data: DatasetDict) -> Layer:
        defaults = super().defaults(values, data)
        if not self.init and not values.keys() & {"syntax", "tag_file"} and is_foreign_data(data):
            logger.warning(_SYNTAX_IS_OFF)
            defaults["syntax"] = False
        return defaults

    def accepts(self, settings: Settings) -> set[str]:
        return super().accepts(settings) | {"objects", "object_synonyms", "detector", "syntax", "tag_file"}

    def config_for(self, settings: Settings, train: Dataset) -> dict[str, Any]:
        config = super().config_for(settings, train)
        if settings.train_backbone is None and not has_stored_features(train):
            config["train_backbone"] = PartialState().device.type != "cpu"
            if not config["train_backbone"]:
                logger.info(
                    "On a CPU the backbone stays frozen and its grids are cached; --train-backbone fine-tunes it."
                )
        if "objects" in train.column_names:
            config["object_names"] = train.features["objects"].feature.names
            if settings.object_synonyms:
                config["object_synonyms"] = object_synonyms(train, settings.object_synonyms)
        if "tags" in train.column_names:
            config["tag_names"] = sorted({tag for row in train["tags"][:] for tags in row for tag in tags} - {""})
        return config

    def add_labels(self, data: DatasetDict, settings: Settings, model: Captioner | None) -> tuple[DatasetDict, Layer]:
        """Leaves the columns `objects` and `tags` in the data for just those tasks that it is to learn."""
        earlier_run = record_of(model).get("run", {}) if model else {}
        facts: dict[str, Any] = {}
        source, detector, syntax = settings.objects, settings.detector, settings.syntax
        if model is not None:
            syntax = "tags" in model.task_names() and syntax is not False
            if "objects" not in model.task_names():
                source = "none"
            elif source == "auto" and "objects" not in data["train"].column_names and earlier_run.get("objects"):
                source = earlier_run["objects"]["kind"].replace("labels", "auto")
                detector = earlier_run["objects"].get("detector")

        if source == "auto":
            source = (
                "labels" if "objects" in data["train"].column_names and any(data["train"]["objects"][:]) else "none"
            )
            if source == "none":
                logger.warning(
                    "The data has no object labels, so that task is off. --objects nouns or detector makes some."
                )
        if source == "none":
            data = DatasetDict(
                {
                    split: rows.select_columns(sorted(set(rows.column_names) - {"objects"}))
                    for split, rows in data.items()
                }
            )
        else:
            data, facts["objects"] = add_objects(data, source, detector)

        if syntax is None:
            captions = [caption for row in data["train"]["captions"][:] for caption in row]
            syntax = bool(settings.tag_file) or usual_tokenizer(captions) == "ptb"
            if not syntax:
                logger.warning(_SYNTAX_IS_OFF)
        if syntax:
            data["train"], facts["tags"] = add_supertags(data["train"], settings.tag_file)
            try:
                if "validation" in data:
                    data["validation"], _ = add_supertags(data["validation"], settings.tag_file)
            except ValueError:
                logger.info(
                    "%s does not cover the validation captions, so tag accuracy is not shown.", settings.tag_file
                )
        for task, label in LABEL_SOURCES.items():
            if task in facts:
                logger.info("%s: %s.", label, facts[task]["source"])
        return data, facts
