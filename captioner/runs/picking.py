"""Picks SmolVLM or the bundled model for the bare command, from the data alone, and says why."""

import logging

from accelerate import PartialState
from datasets import DatasetDict

from caption_common.progress import current_display, in_words
from captioner.runs.caption_traits import first_captions, is_foreign_text, must_be_spelt, repeat_each_other
from captioner.runs.costs import Cost, cost_of
from captioner.runs.media_traits import has_several_frames
from captioner.runs.settings import BUNDLED, VLM, Layer
from dataset_scripts.model_captions import all_captions
from trainers.machine import measured_speed

logger = logging.getLogger(__name__)

_NAMES = {VLM: "SmolVLM-256M", BUNDLED: "the bundled model"}
_FLAGS = {VLM: "--model vlm", BUNDLED: "--init bundled"}
_ENOUGH_FOR_A_SMALL_MODEL = 5000  # captioned inputs


def pick_start(data: DatasetDict, settings: dict[str, Layer], tells_time: bool) -> str:
    """Takes the settings that the run would have with each start."""
    processes, train = PartialState(), data["train"]
    has_clips, captioned = has_several_frames(train), sum(map(bool, all_captions(train)))
    inputs = min(captioned, settings[VLM].get("train_inputs") or captioned)
    chosen, reason = start_and_reason(first_captions(train), has_clips, inputs)
    logger.info("Starting from %s, %s.", _NAMES[chosen], reason)
    if tells_time:
        costs = {name: cost_of(name, data, layer, has_clips) for name, layer in settings.items()}
        speed, other = measured_speed(processes.device) * processes.num_processes, BUNDLED if chosen == VLM else VLM
        current_display().expect_seconds(costs[chosen].training / speed)
        logger.info(
            "The run should take %s here, or less if its inputs are in the cache. With %s, it would start from %s and "
            "take %s.",
            *(_time(costs[chosen], speed), _FLAGS[other], _NAMES[other], _time(costs[other], speed)),
        )
    return chosen


def start_and_reason(captions: list[str], has_clips: bool, inputs: int) -> tuple[str, str]:
    """SmolVLM, but for three kinds of data."""
    if is_foreign_text(captions):
        return BUNDLED, "since these captions are not English, and its text tower knows many languages"
    is_spelt = must_be_spelt(captions)
    # Clips with a few set captions most often differ in what moves, which only the bundled model sees.
    if repeat_each_other(captions) and (has_clips or not is_spelt):
        return BUNDLED, "since these captions repeat each other, and it is the better at telling a few kinds apart"
    if is_spelt:
        return VLM, "since these captions follow a form or hold names and numbers, which it can read and spell"
    if inputs > _ENOUGH_FOR_A_SMALL_MODEL:
        return BUNDLED, "since this many inputs can teach a small model, in a fraction of the time"
    return VLM, "since these captions are varied, and it writes the best English from few of them"


def _time(cost: Cost, speed: float) -> str:
    return in_words(sum(cost) / speed)
