"""The plan of a run: which inputs and captions it learns from, and which it validates on in each fold."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from datasets import Dataset, DatasetDict

from captioner.runs.data import SUBSET_SEED
from captioner.runs.settings import Layer, Settings
from captioner.runs.starts import start_of
from captioner.runs.validation_inputs import (
    FEWEST_TO_VALIDATE,
    for_cross_validation,
    lacks_references,
    own_validation,
    rows_for_validation,
    seen_by_start,
)
from dataset_scripts.checking import require_usable
from dataset_scripts.fingerprints import SeenInputs
from dataset_scripts.schema import all_captions, attribute_names, model_captions, with_more_rows, without_attributes
from dataset_scripts.selection import keep_captions, keep_inputs, split_off, with_copies_grouped
from dataset_scripts.tables.names import some
from model_cards.record import record_of
from modeling_captioning.modeling_base import Captioner
from trainers.likely_words import examples_in
from trainers.rewards import split_reward
from trainers.rows import require_fitting, with_captions

logger = logging.getLogger(__name__)


class Fold(NamedTuple):
    train: Dataset
    validation: Dataset | None


@dataclass
class Plan:
    """A validation split or a hold-out is one fold.

    Attributes:
        data: `train`, and any of `validation`, `uncaptioned` and `text`.
        fold_rows: For cross-validation, the rows of `train` that each fold validates on. They come first in it.
        labelled: The inputs that have no caption, but labels or columns that captions name.
        facts: What the training record says of all this.
    """

    data: DatasetDict
    fold_rows: list[list[int]] = field(default_factory=list)
    labelled: Dataset | None = None
    facts: Layer = field(default_factory=lambda: {"held_out": 0, "skipped": {}})

    @property
    def folds(self) -> list[Fold]:
        train = self.data["train"]
        return [Fold(*split_off(train, rows)) for rows in self.fold_rows] or [Fold(train, self.data.get("validation"))]

    @property
    def validation(self) -> Dataset | None:
        """Every input that some fold validates on."""
        count = sum(map(len, self.fold_rows))
        return self.data["train"].select(range(count)) if count else self.data.get("validation")


def make_plan(data: DatasetDict, settings: Settings, start: Captioner | None) -> Plan:
    if settings.sentences == "alone":
        seen_by_start(start, None, settings)
        return Plan(data)
    texts, uncaptioned = data.get("text"), data.get("uncaptioned") if _learns_uncaptioned(settings) else None
    left_alone = 0 if uncaptioned else len(data.get("uncaptioned", ()))
    labelled = _with_labels(data["uncaptioned"]) if "uncaptioned" in data else None
    data = DatasetDict({split: rows for split, rows in data.items() if split not in ("text", "uncaptioned")})
    if not settings.checks_facts:
        data = DatasetDict({split: without_attributes(rows) for split, rows in data.items()})
    elif names := attribute_names(data.get("train")):
        logger.info("Captions are checked against the columns whose values yours usually name: %s.", some(names))
    pictured = {name for rows in data.values() for name in rows["id"][:]} if texts else set()
    if start:
        require_fitting(start, data)
    if uncaptioned and settings.teacher and "train" in data and not any(all_captions(data["train"])):
        data["train"] = with_more_rows(data["train"].select([]), uncaptioned, model_captions(uncaptioned))
        uncaptioned = None
    earlier_run = record_of(start).get("run", {}) if start else {}
    data, skipped = require_usable(_without_bare_inputs(data, are_used=bool(uncaptioned)), settings.skip_unusable)
    if "train" not in data:
        raise ValueError(f"The data has no training split, only {', '.join(data)}. Give data that has one.")
    seen = seen_by_start(start, data, settings)
    if _learns_from_reward_alone(data["train"], settings):
        plan = Plan(_without_captions(data, seen, settings))
    elif lacks_references(data["train"], uncaptioned):
        plan, uncaptioned = Plan(_without_references(data, uncaptioned, seen, settings)), None
    else:
        plan = _with_references(data, settings, seen, earlier_run)
    if (settings.folds or 1) > 1 and not plan.fold_rows:
        raise ValueError("--folds needs people's captions, and data with no validation split. Leave it out.")
    plan.facts["skipped"], plan.labelled = skipped, labelled
    plan.data, task_facts = start_of(settings).add_labels(plan.data, settings, start)
    plan.facts |= task_facts
    # Without validation, nothing could say whether a model's own captions had helped it.
    if uncaptioned and (plan.validation or settings.teacher):
        logger.info(
            "After XE, %d inputs that have no caption are learnt from too, if validation says that it helps. "
            "--uncaptioned N changes that number, and 0 leaves them out.",
            len(uncaptioned),
        )
        plan.data["uncaptioned"] = uncaptioned
    elif left_alone and settings.uncaptioned is None and "xe" in settings.stages:
        logger.info("%d inputs have no caption. --uncaptioned N has the model label N and learn them.", left_alone)
    if texts:
        plan.data["text"] = _without_pictures(texts, pictured)
    return plan


def _with_labels(rows: Dataset) -> Dataset:
    return rows.select([row for row, example in enumerate(examples_in(rows, [[]] * len(rows))) if example.labels])


def _learns_uncaptioned(settings: Settings) -> bool:
    """A pretrained language model takes long to label them, so it must be asked to."""
    is_asked = settings.uncaptioned or settings.teacher
    return (
        "xe" in settings.stages and settings.uncaptioned != 0 and bool(is_asked or not start_of(settings).is_pretrained)
    )


def _without_pictures(texts: Dataset, pictured: set[str]) -> Dataset:
    """The captions of the data's own inputs must not get past the hold-out, or past re-K, as --texts."""
    rows = [row for row, name in enumerate(texts["id"][:]) if name not in pictured]
    if not rows:
        raise ValueError("--texts holds only captions of the inputs in --data. Leave it out.")
    if len(rows) < len(texts):
        logger.info("%d inputs of --texts are in --data too, and are left out of the texts.", len(texts) - len(rows))
    return texts.select(rows)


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


def _without_references(
    data: DatasetDict, uncaptioned: Dataset | None, seen: SeenInputs, settings: Settings
) -> DatasetDict:
    train = data["train"].select([row for row, captions in enumerate(all_captions(data["train"])) if captions])
    if uncaptioned and settings.teacher:
        train = with_more_rows(train, uncaptioned, model_captions(uncaptioned))
    train = keep_inputs(train, settings.train_inputs, settings.seed)
    logger.info("Training on %d inputs with %s.", len(train), _counted(train))
    return _with_own_validation(train, data, seen, settings)


def _learns_from_reward_alone(train: Dataset, settings: Settings) -> bool:
    if any(all_captions(train)) or split_reward(settings.rl.get("reward", "cider_d")).metrics:
        return False
    if settings.has_supervised_stage:
        raise ValueError(
            "The training data has no captions, which XE needs. To learn from the reward alone, give a model as "
            "--init, and --objective rloo."
        )
    return True


def _without_captions(data: DatasetDict, seen: SeenInputs, settings: Settings) -> DatasetDict:
    train = keep_inputs(data["train"], settings.train_inputs, settings.seed)
    logger.info("Training on %d inputs with no captions, from the reward alone.", len(train))
    return _with_own_validation(train, data, seen, settings)


def _with_own_validation(train: Dataset, data: DatasetDict, seen: SeenInputs, settings: Settings) -> DatasetDict:
    if validation := own_validation(data, seen, settings):
        return DatasetDict(train=train, validation=keep_inputs(validation, settings.validation_inputs, SUBSET_SEED))
    logger.warning(
        "Only people's captions are references, and under %d inputs have one, so nothing is validated.",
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


def _with_references(data: DatasetDict, settings: Settings, seen: SeenInputs, earlier_run: Layer) -> Plan:
    validation = own_validation(data, seen, settings)
    train, plan = data["train"], Plan(DatasetDict())
    if validation is None and settings.tracks_inputs:
        train = with_copies_grouped(train)
        if repeats := len(data["train"]) - len(train):
            logger.info("%d inputs are copies of others and add no caption, so they are left out.", repeats)
    train, by_model_alone = _apart_by_author(train)
    train = with_captions(train, "training")
    if validation is None:
        chosen = keep_inputs(train, settings.train_inputs, settings.seed)
        if arranged := for_cross_validation(chosen, seen, earlier_run, settings):
            train, plan.fold_rows = arranged
        elif held := rows_for_validation(train, seen, earlier_run, settings):
            (train, validation), plan.facts["held_out"] = split_off(train, held), len(held)
            logger.info("There is no validation split, so %d inputs are held out of training.", len(held))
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
    plan.data["train"], size = train, f"Training on {len(train)} inputs with {_counted(train)}"
    if validation is not None:
        plan.data["validation"] = keep_inputs(validation, settings.validation_inputs, SUBSET_SEED)
        logger.info("%s; validating on %d.", size, len(plan.data["validation"]))
    elif plan.validation:
        logger.info("%s, of which %d take turns in validation.", size, len(plan.validation))
    else:
        logger.warning("%s. Too few are known to be new to %s, so nothing is validated.", size, settings.init)
    return plan
