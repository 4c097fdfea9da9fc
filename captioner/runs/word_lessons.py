"""Gathers what a run's classifier of likely words learns from, beside each training's own rows."""

import logging

from captioner.runs.caption_traits import first_captions, must_be_spelt, repeat_each_other, spread
from captioner.runs.plan import Plan
from captioner.runs.settings import VLM, Settings
from dataset_scripts.model_captions import all_captions
from trainers.adapters.base import Adapter
from trainers.likely_words import MOST_INPUTS, WordLessons, examples_in

logger = logging.getLogger(__name__)

_SMALL_DECODER_GATE, _VLM_GATE = 0.5, 0.75


def word_lessons(model: Adapter, plan: Plan, settings: Settings) -> WordLessons | None:
    """None if the run leaves the model's classifier as it is, or the model without one."""
    is_wanted = settings.likely_words or model.likely_words() is not None
    if not is_wanted or "xe" not in settings.stages or not model.can_fit_likely_words():
        return None
    examples = []
    for rows in filter(None, map(plan.data.get, ("train", "uncaptioned"))):  # A teacher may have captioned those.
        chosen = rows.select(spread(range(len(rows)), MOST_INPUTS))
        examples += examples_in(chosen, all_captions(chosen))
    labelled = {}
    if rows := plan.labelled:
        logger.info("The likely words are also learnt from %d inputs that have labels and no caption.", len(rows))
        files = rows["file"][:]
        known = zip(model.word_features(files), examples_in(rows, [[]] * len(rows)), strict=True)
        labelled = dict(zip(files, known, strict=True))
    return WordLessons.of(examples, model.text_tower(settings.backbone), labelled, _gate_weight(plan, settings))


def _gate_weight(plan: Plan, settings: Settings) -> float:
    """SmolVLM writes varied prose better than the user's few words do, so there they only go into its prompt."""
    if settings.model != VLM:
        return _SMALL_DECODER_GATE
    captions = first_captions(plan.data["train"])
    return _VLM_GATE if must_be_spelt(captions) or repeat_each_other(captions) else 0.0
