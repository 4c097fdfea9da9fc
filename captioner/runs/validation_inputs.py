"""Chooses the inputs that a run validates on. Neither its training nor that of its start has met them."""

import logging
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from captioner.runs.settings import Settings
from dataset_scripts.copies import prints_of, without_copies_of
from dataset_scripts.fingerprints import has_copy_in
from dataset_scripts.model_captions import model_captions
from dataset_scripts.seen_inputs import LEARNT, SeenInputs, Use
from dataset_scripts.selection import folds_of, groups_of, rows_to_hold_out
from model_cards.record import held_out_ids, portable_id
from trainers.adapters.rows import with_captions
from trainers.deciding_metric import FEW_INPUTS

logger = logging.getLogger(__name__)

FEWEST_TO_VALIDATE = 8
MOST_CROSS_VALIDATED = 500
USUAL_FOLDS = 4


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
