"""Chooses the inputs that a run validates on. Neither its training nor that of its start has met them."""

import logging
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from captioner.runs.settings import BUNDLED, Settings
from dataset_scripts.fingerprints import LEARNT, SeenInputs, Use, has_copy_in, prints_of
from dataset_scripts.schema import all_captions, model_captions
from dataset_scripts.selection import folds_of, groups_of, rows_to_hold_out, without_copies_of
from model_cards.record import held_out_ids, portable_id, record_of
from modeling_captioning.modeling_base import Captioner
from trainers.preparing import attach_seen, seen_by
from trainers.rows import with_captions
from trainers.validation import FEW_INPUTS

logger = logging.getLogger(__name__)

FEWEST_TO_VALIDATE = 8
MOST_CROSS_VALIDATED = 500
USUAL_FOLDS = 4

_MOST_MISSING_SHARE = 0.1  # People do delete a few pictures.


def own_validation(data: DatasetDict, seen: SeenInputs, settings: Settings) -> Dataset | None:
    """The data's validation split, less the pictures that are also trained on or tested on."""
    if "validation" not in data or not any(data["validation"]["captions"][:]):
        return None
    whole = with_captions(data["validation"], "validation")
    if not settings.tracks_inputs:
        return whole
    taken = np.concatenate([prints_of(data["train"], data.get("test")), seen.used_for(*LEARNT)])
    validation = without_copies_of(whole, taken)
    if len(validation) == len(whole):
        return whole
    logger.info(
        "%d of the %d validation inputs are also training or test inputs, and are left out of validation.",
        *(len(whole) - len(validation), len(whole)),
    )
    return validation if len(validation) > 1 else None


def validated_before(rows: Dataset, seen: SeenInputs, run: dict[str, Any]) -> np.ndarray:
    """For each row, whether a model has validated on it and never learnt from it."""
    ids = held_out_ids(run)
    is_named = np.array([portable_id(name) in ids for name in rows["id"][:]])
    prints = seen.used_for(Use.VALIDATION)
    is_listed = has_copy_in(prints_of(rows), prints) if len(prints) else False
    return (is_named | is_listed) & ~seen.has_learnt(rows)


def _unseen_rows(train: Dataset, seen: SeenInputs, earlier_run: dict[str, Any], settings: Settings) -> list[int]:
    """Those in whose group the starting model has learnt from nothing."""
    if seen.is_complete:
        is_unseen = ~seen.has_learnt(train)
    elif (is_unseen := validated_before(train, seen, earlier_run)).sum() < 2:
        # The start keeps no list, so only the user can say that this is other data.
        is_unseen = ~seen.has_learnt(train) & (settings.forget or not settings.tracks_inputs)
    return sorted(row for group in groups_of(train).values() if is_unseen[group].all() for row in group)


def rows_for_validation(train: Dataset, seen: SeenInputs, earlier_run: dict[str, Any], settings: Settings) -> list[int]:
    """About a tenth of the new inputs, and those that the start held out. It is empty if too few are unseen."""
    unseen = _unseen_rows(train, seen, earlier_run, settings)
    held = rows_to_hold_out(train, settings.seed)
    if len(unseen) == len(train):
        return held
    was_held = validated_before(train, seen, earlier_run)
    chosen = {row for group in groups_of(train).values() if was_held[group].any() for row in group} | set(held)
    if 2 <= len(rows := sorted(chosen.intersection(unseen))) < len(train):
        return rows
    if len(groups_of(train.select(unseen))) < FEWEST_TO_VALIDATE:
        return []
    return [unseen[place] for place in rows_to_hold_out(train.select(unseen), settings.seed)]


def for_cross_validation(
    train: Dataset, seen: SeenInputs, earlier_run: dict[str, Any], settings: Settings
) -> tuple[Dataset, list[list[int]]] | None:
    """The rows with those that validate first, and those rows' folds; or None for a single fold.

    Unasked, it is for few inputs, where it is quick, and where a tenth of them would be missed and would tell little.
    """
    if settings.folds == 1 or (not settings.folds and (len(train) > MOST_CROSS_VALIDATED or settings.train_backbone)):
        return None
    unseen = _unseen_rows(train, seen, earlier_run, settings)
    folds = folds_of(train.select(unseen), settings.seed, settings.folds or USUAL_FOLDS)
    if min(map(len, folds)) >= 2:
        folds = folds[: folds_to_train(len(unseen), settings.folds, settings.trained_folds)]
        validated = [unseen[place] for place in sorted(chain(*folds))]
        row_of = {place: row for row, place in enumerate(sorted(chain(*folds)))}
        arranged = train.select([*validated, *sorted(set(range(len(train))) - set(validated))])
        return arranged, [[row_of[place] for place in fold] for fold in folds]
    if settings.folds:
        raise ValueError(f"{len(unseen)} unseen inputs are too few to give {settings.folds} --folds two each.")
    return None


def folds_to_train(inputs: int, asked: int | None, enough: int | None) -> int:
    """A slow start trains only `enough` of the usual folds, unless those would validate too few inputs."""
    if asked or not enough or inputs * enough < FEW_INPUTS * USUAL_FOLDS:
        return asked or USUAL_FOLDS
    return enough


def lacks_references(train: Dataset, uncaptioned: Dataset | None) -> bool:
    """Whether models wrote the captions, and people too few to validate on."""
    has_labels = any(any(model_captions(rows)) for rows in (train, uncaptioned) if rows)
    return has_labels and sum(map(bool, train["captions"][:])) < FEWEST_TO_VALIDATE


def seen_by_start(start: Captioner | None, data: DatasetDict | None, settings: Settings) -> SeenInputs:
    """What the starting model has met. Refuses data that lacks what it has learnt, unless it may forget that."""
    if start is None:
        return SeenInputs()
    seen = seen_by(start)
    if not settings.tracks_inputs:
        return replace(SeenInputs(), is_complete=seen.is_complete)
    if settings.init == BUNDLED or not settings.init:
        return seen
    if settings.forget:
        seen = seen.as_inherited()
        attach_seen(start, seen)
        return seen
    missing, learnt = _missing_inputs(seen, record_of(start), data)
    if not missing:
        return seen
    news = f"{settings.init} has learnt from {learnt:,} inputs, and this data lacks {missing:,} of them"
    if missing <= _MOST_MISSING_SHARE * learnt:
        logger.info("%s.", news)
    elif settings.has_supervised_stage:
        raise ValueError(
            f"{news}. Trained on the new ones alone, it would forget the old. Give the old data too, as another "
            "--data; or add --forget, if the old skill is of no use to you."
        )
    else:
        logger.warning("%s. RL alone learns no new word, and nothing here checks that the old skill stays.", news)
    return seen


def _missing_inputs(seen: SeenInputs, record: dict[str, Any], data: DatasetDict | None) -> tuple[int, int]:
    """How many of the inputs that taught the model have no caption in the data, and how many there are."""
    captioned = [
        rows.select([row for row, captions in enumerate(all_captions(rows)) if captions])
        for rows in (data or {}).values()
    ]
    taught = seen.used_for(Use.CAPTIONED)
    if not len(taught):  # It may be a student, which only a teacher's captions taught.
        taught = seen.used_for(Use.MODEL_LABELLED)
    if len(taught):
        return int((~has_copy_in(taught, prints_of(*captioned))).sum()), len(taught)
    if seen.is_complete:
        return 0, 0
    # A model of release 0.1 has no list, but a smaller data set cannot hold its own.
    stages = [
        stage for stage in record["stages"] if stage["objective"] != "text" and "labelled_by" not in stage["data"]
    ]
    learnt = max((stage["data"]["inputs"] for stage in stages), default=0)
    return max(0, learnt - sum(map(len, captioned))), learnt
