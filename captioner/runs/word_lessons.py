"""Gathers what a run's classifier of likely words learns from, beside each training's own rows."""

import logging

from captioner.runs.caption_traits import first_captions, follows_form, must_be_spelt, repeat_each_other, spread
from captioner.runs.plan import Plan
from captioner.runs.settings import VLM, Settings
from dataset_scripts.model_captions import all_captions
from trainers.adapters.base import Adapter
from trainers.likely_words import MOST_INPUTS, Telling, WordLessons, examples_in

logger = logging.getLogger(__name__)

_GATE_WEIGHT = 0.5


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
    return WordLessons.of(examples, model.text_tower(settings.backbone), labelled, _telling(plan, settings))


def _telling(plan: Plan, settings: Settings) -> Telling:
    captions = first_captions(plan.data["train"])
    # Told the names that it knows, a model that copies a label into a form would write those for new ones.
    if settings.model != VLM or follows_form(captions):
        return Telling(in_prompt=False, gate_weight=_GATE_WEIGHT)
    # SmolVLM has better words for varied prose than the user's few, and a gate would push those out.
    is_varied_prose = not (must_be_spelt(captions) or repeat_each_other(captions))
    return Telling(in_prompt=True, gate_weight=0.0 if is_varied_prose else _GATE_WEIGHT)
