"""Roughly how many operations a run of the bare command takes, from an empty cache."""

import re
from statistics import mean
from typing import NamedTuple

from datasets import DatasetDict

from captioner.runs.caption_traits import first_captions
from captioner.runs.settings import BUNDLED, VLM, Layer
from captioner.runs.validation_inputs import MOST_CROSS_VALIDATED, USUAL_FOLDS, folds_to_train
from dataset_scripts.model_captions import all_captions
from trainers.arguments import LEAVE_ONE_OUT_SAMPLES


class Prices(NamedTuple):
    """In operations of a large matrix product, fitted to timed runs."""

    frame: float
    trained_token: float
    sampled_token: float  # In RL, which draws it and then trains on it.
    caption: float  # For each token of a validation caption, with all that decoding tries on the way.
    confidence: float  # The same, with the search or the samples that calibrate its confidence.
    overhead: float


class Cost(NamedTuple):
    reading: float
    training: float


_PRICES = {
    VLM: Prices(frame=330e9, trained_token=1.4e9, sampled_token=1.8e9, caption=1.5e9, confidence=12e9, overhead=5e12),
    BUNDLED: Prices(
        frame=50e9, trained_token=0.03e9, sampled_token=0.025e9, caption=0.1e9, confidence=0.2e9, overhead=12e12
    ),
}
# SmolVLM's likely words take a second picture's time. The bundled model's ninth frame is a close-up of what moves.
_FRAMES_OF_A_CLIP = {VLM: 2, BUNDLED: 9}
_TOKENS_BESIDE_WORDS = {VLM: 6, BUNDLED: 1}  # The end, and what reading a request costs.
_MOST_CALIBRATED = 300
_ROUGH_TOKEN = re.compile(r"[A-Z]?[a-z]{1,7}|[A-Z]{1,2}|\S")


def cost_of(start: str, data: DatasetDict, settings: Layer, has_clips: bool) -> Cost:
    prices, xe, train = _PRICES[start], settings["xe"], data["train"]
    counts = [min(len(texts), settings.get("captions_per_image") or len(texts)) for texts in all_captions(train)]
    counts = [count for count in counts if count][: settings.get("train_inputs")]
    lengths = [len(_ROUGH_TOKEN.findall(caption)) for caption in first_captions(train)]
    tokens = _TOKENS_BESIDE_WORDS[start] + mean(lengths or [0])
    inputs, validated, trainings = len(counts), len(counts) // 10, 1
    if "validation" in data:
        validated = len(data["validation"]["id"][: settings.get("validation_inputs")])
        inputs += validated
    elif (folds := settings.get("folds") or (USUAL_FOLDS if inputs <= MOST_CROSS_VALIDATED else 1)) > 1:
        trained = folds_to_train(inputs, settings.get("folds"), settings.get("trained_folds"))
        validated, trainings = inputs * trained // folds, trained + 1

    examples = _examples_of(xe, sum(counts))
    validations = 1 + round(1 / min(1, xe.get("eval_steps") or 1))
    training = trainings * examples * prices.trained_token + validations * validated * prices.caption
    if "uncaptioned" in data and (start == BUNDLED or settings.get("uncaptioned") or settings.get("teacher")):
        inputs += (bare := len(data["uncaptioned"]))
        training += training * (1 + bare / max(1, sum(counts))) + trainings * bare * prices.caption
    if has_rl := settings["objective"] != "xe":
        samples = _examples_of(settings["rl"], len(counts)) * (
            settings["rl"].get("num_samples") or LEAVE_ONE_OUT_SAMPLES
        )
        training += max(1, trainings - 1) * samples * prices.sampled_token
        training += (1 if trainings > 1 else validations) * validated * prices.caption
    if trainings == 1:
        training += (1 + has_rl) * min(validated, _MOST_CALIBRATED) * prices.confidence
    else:
        training += (1 + has_rl) * validated * prices.confidence
    frames = _FRAMES_OF_A_CLIP[start] if has_clips else 1
    return Cost(inputs * frames * prices.frame, tokens * training + prices.overhead)


def _examples_of(stage: Layer, count: int) -> float:
    """That a stage visits, over all its passes."""
    batch = stage.get("batch_size") or stage["per_device_train_batch_size"]
    if stage.get("max_steps", 0) > 0:
        return stage["max_steps"] * batch
    enough = min(stage.get("most_epochs", 0) * count, stage.get("fewest_steps", 0) * batch)
    return max(stage["num_train_epochs"] * count, enough)
