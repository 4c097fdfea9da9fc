"""Prepares a run's data: checks it, withholds captions, holds out validation inputs and adds MLAIC's labels."""

import logging
import os
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import PreTrainedModel

from caption_metrics.tokenizers import usual_tokenizer
from captioner.runs.settings import BUNDLED, Settings
from dataset_scripts.checking import require_usable
from dataset_scripts.loading import to_datasets
from dataset_scripts.model_captions import all_captions, model_captions, with_more_rows
from dataset_scripts.objects import add_objects
from dataset_scripts.readers.annotations import read_source, sources_in
from dataset_scripts.readers.guessing import NoCaptionsError
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.selection import folds_of, hold_out, keep_captions, keep_inputs, split_off
from dataset_scripts.supertags import add_supertags
from dataset_scripts.tables.names import some
from model_cards.card import LABEL_SOURCES
from model_cards.record import portable_id
from trainers.adapters.base import Adapter
from trainers.adapters.rows import require_fitting_inputs, with_captions

logger = logging.getLogger(__name__)

Facts = dict[str, Any]
# Runs with different seeds are scored on the same inputs.
SUBSET_SEED = 0
_MOST_CROSS_VALIDATED, FEWEST_TO_VALIDATE = 500, 8


def held_out_rows(train: Dataset, run: Facts) -> list[int]:
    """The rows of a training split that a recorded run validated on."""
    unseen = set(run.get("held_out", []))
    return [row for row, name in enumerate(train["id"][:]) if portable_id(name) in unseen] if unseen else []


def read_data(source: Any, read_options: dict[str, Any], settings: Settings) -> DatasetDict:
    # COCO's object labels are slow to read, and only MLAIC has a use for them.
    unneeded: dict[str, Any] = {} if settings.model == "mlaic" else {"instances": ["none"]}
    try:
        options = ReadOptions(**unneeded | read_options)
        return to_datasets(read_source(source, options, for_training=True, may_be_bare=bool(settings.teacher)))
    except NoCaptionsError as error:
        raise ValueError(f"{error} To train on sentences that have no pictures, give them as --texts.") from None


def training_data(
    data: DatasetDict, settings: Settings, start: Adapter | None, may_cross_validate: bool = False
) -> tuple[DatasetDict, Facts]:
    """The training and validation splits, and what the record says of them."""
    if settings.sentences == "alone":
        return data, {"held_out": [], "skipped": {}}
    texts, uncaptioned = data.get("text"), data.get("uncaptioned")
    data = DatasetDict({split: rows for split, rows in data.items() if split not in ("text", "uncaptioned")})
    pictured = {name for rows in data.values() for name in rows["id"][:]} if texts else set()
    if start:
        require_fitting_inputs(start.model, data)
    earlier_run = start.record().get("run", {}) if start else {}
    data, skipped = require_usable(_without_bare_inputs(data, are_used=bool(uncaptioned)), settings.skip_unusable)
    if "train" not in data:
        raise ValueError(f"The data has no training split, only {', '.join(data)}. Give data that has one.")
    facts: Facts = {"held_out": []}
    if lacks_references(data["train"], uncaptioned):
        data = _without_references(data, uncaptioned, settings)
    else:
        data, facts = _select_data(data, settings, earlier_run, may_cross_validate)
        data.update({"uncaptioned": uncaptioned} if uncaptioned else {})
    facts["skipped"] = skipped
    if settings.model == "mlaic":
        splits = DatasetDict({split: rows for split, rows in data.items() if split != "uncaptioned"})
        splits, task_facts = _add_task_labels(splits, settings, start.model if start else None, earlier_run)
        data.update(splits)
        facts |= task_facts
    if texts:
        data["text"] = _without_pictures(texts, pictured)
    return data, facts


def _without_pictures(texts: Dataset, pictured: set[str]) -> Dataset:
    """The captions of the data's own inputs must not get past the hold-out, or past re-K, as --texts."""
    rows = [row for row, name in enumerate(texts["id"][:]) if name not in pictured]
    if not rows:
        raise ValueError("--texts holds only captions of the inputs in --data. Leave it out.")
    if len(rows) < len(texts):
        logger.info("%d inputs of --texts are in --data too, and are left out of the texts.", len(texts) - len(rows))
    return texts.select(rows)


def lacks_references(train: Dataset, uncaptioned: Dataset | None) -> bool:
    """Whether models wrote the captions, and people too few to validate on."""
    has_labels = any(any(model_captions(rows)) for rows in (train, uncaptioned) if rows)
    return has_labels and sum(map(bool, train["captions"][:])) < FEWEST_TO_VALIDATE


def _without_bare_inputs(data: DatasetDict, are_used: bool) -> DatasetDict:
    """They may be many, and a broken one must not stop the run. With nothing else to train on, the split stays."""
    if "train" not in data:
        return data
    bare = [row for row, captions in enumerate(all_captions(data["train"])) if not captions]
    if len(bare) in (0, len(data["train"])):
        return data
    train, left_out = split_off(data["train"], bare)
    if not are_used:
        logger.warning(
            "train: no captions for %s of its items, which are left out: %s.", f"{len(bare):,}", some(left_out["id"][:])
        )
    return DatasetDict({**data, "train": train})


def _without_references(data: DatasetDict, uncaptioned: Dataset | None, settings: Settings) -> DatasetDict:
    train = data["train"].select([row for row, captions in enumerate(all_captions(data["train"])) if captions])
    if uncaptioned and settings.teacher:
        train = with_more_rows(train, uncaptioned, model_captions(uncaptioned))
    train = keep_inputs(train, settings.train_inputs, settings.seed)
    logger.info("Training on %d inputs with %s.", len(train), _counted(train))
    if "validation" in data and any(data["validation"]["captions"][:]):
        validation = with_captions(data["validation"], "validation")
        return DatasetDict(train=train, validation=keep_inputs(validation, settings.validation_inputs, SUBSET_SEED))
    logger.warning(
        "A model's captions are never references, and people have captioned under %d inputs, so nothing is validated.",
        FEWEST_TO_VALIDATE,
    )
    return DatasetDict(train=train)


def _apart_by_author(train: Dataset) -> tuple[Dataset, Dataset | None]:
    """The other inputs, and those that only a model has captioned."""
    pairs = enumerate(zip(train["captions"][:], model_captions(train), strict=True))
    rows = [row for row, (by_people, by_model) in pairs if by_model and not by_people]
    return split_off(train, rows) if rows else (train, None)


def _counted(train: Dataset) -> str:
    by_model = sum(map(len, model_captions(train)))
    return f"{sum(map(len, all_captions(train)))} captions" + (f" ({by_model} model-labelled)" if by_model else "")


def _select_data(
    data: DatasetDict, settings: Settings, earlier_run: Facts, may_cross_validate: bool
) -> tuple[DatasetDict, Facts]:
    train, by_model_alone = _apart_by_author(data["train"])
    train, held_out = with_captions(train, "training"), []
    validation = None
    if "validation" in data and any(data["validation"]["captions"][:]):
        validation = with_captions(data["validation"], "validation")
    elif not (may_cross_validate and _suits_cross_validation(train, settings)):
        unseen = held_out_rows(train, earlier_run)
        if 0 < len(unseen) == len(earlier_run["held_out"]) < len(train):  # The starting model trained on the others.
            train, validation = split_off(train, unseen)
        else:
            train, validation = hold_out(train, settings.seed)
        held_out = [portable_id(name) for name in validation["id"][:]]
        logger.info("There is no validation split, so %d inputs are held out of training.", len(held_out))
    train = keep_inputs(train, settings.train_inputs, settings.seed)
    if settings.captions_per_image:
        train = keep_captions(train, settings.captions_per_image, settings.seed)
    earlier = earlier_run.get("settings", {}).get("captions_per_image")
    if earlier_run and earlier != settings.captions_per_image:
        logger.warning(
            "%s was trained on %s caption(s) of each input, and this run uses %s. For a re-K result, give the same "
            "--captions-per-image and --seed to both.",
            *(settings.init or "The warm-up", earlier or "all", settings.captions_per_image or "all"),
        )
    if by_model_alone:  # After the others, where cross-validation expects them.
        train = with_more_rows(train, by_model_alone, model_captions(by_model_alone))
    captions = _counted(train)
    if validation is None:
        logger.info("Training on %d inputs with %s, which take turns in validation.", len(train), captions)
        return DatasetDict(train=train), {"held_out": [], "cross_validated": True}
    validation = keep_inputs(validation, settings.validation_inputs, SUBSET_SEED)
    logger.info("Training on %d inputs with %s; validating on %d.", len(train), captions, len(validation))
    return DatasetDict(train=train, validation=validation), {"held_out": held_out}


def _suits_cross_validation(train: Dataset, settings: Settings) -> bool:
    """It is quick for few inputs, where a tenth of them would be missed and would tell little."""
    train = keep_inputs(train, settings.train_inputs, settings.seed)
    # Any of these asks for validation or checkpoints of another kind.
    own_ways = ("metric_for_best_model", "keep_best_model", "save_steps", "save_strategy", "eval_on_start")
    is_plain = settings.xe.get("eval_strategy") == "steps" and not settings.xe.keys() & own_ways
    is_plain = is_plain and "checkpoint" not in settings.xe.get("hub_strategy", "")
    return (
        settings.init == BUNDLED
        and settings.stages[-1] == "xe"
        and is_plain
        and not (settings.validation_inputs or settings.train_backbone)
        and len(train) <= _MOST_CROSS_VALIDATED
        and min(map(len, folds_of(train, settings.seed))) >= 2
    )


def _add_task_labels(
    data: DatasetDict, settings: Settings, start: PreTrainedModel | None, earlier_run: Facts
) -> tuple[DatasetDict, Facts]:
    """Leaves the columns `objects` and `tags` in the data for just those tasks that MLAIC is to learn."""
    facts: Facts = {}
    source, detector, syntax = settings.objects, settings.detector, settings.syntax
    if start is not None:
        syntax = bool(start.config.tag_names) and syntax is not False
        if not start.config.object_names:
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
            logger.warning("The bundled supertagger reads only English, so the syntax task is off. See --tag-file.")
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


def source_name(source: Any) -> str:
    names = (os.fspath(one) if isinstance(one, str | os.PathLike) else "the data set" for one in sources_in(source))
    return " and ".join(names)
