"""Chooses what a run starts from, says why, and says how long it will take.

The choice reads the data alone, and never the machine. Captions repeat each other if, in a sample of 60, most pairs of
neighbouring words are in another caption too. They are in another language if the bundled model knows under 45% of
their words. They follow a form if three tenths of their words and punctuation are common to nearly all of them.
`--texts`, `--teacher` and `--motion` choose the bundled model. Stored features, `--tokenizer subword` and over 2,000
captions in another language start a small LSTM from nothing. Each start's settings are in a YAML file in
`captioner/runs/starts/`.

SmolVLM trains for 90 steps of 8 captions, within 2 to 12 passes, and decodes with 4 beams; a form gets 60 steps at a
higher rate, and greedy decoding. On a GPU of under 6 GB it trains on the CPU. The bundled model trains for 160 steps of
16, or in another language for 400 with the layer that reads the picture frozen. It decodes by consensus.
"""

import logging
import re
from statistics import mean
from typing import NamedTuple

from accelerate import PartialState
from datasets import DatasetDict

from caption_common.messages import muted
from caption_common.progress import current_display, in_words
from captioner.runs.settings import BUNDLED, VLM, Layer, merged
from captioner.runs.starts import named_start, start_for
from captioner.runs.starts.base import Start, motion_defaults, start_file
from captioner.runs.traits import (
    first_captions,
    has_several_frames,
    is_foreign_data,
    is_foreign_text,
    must_be_spelt,
    repeat_each_other,
)
from captioner.runs.user_settings import UserSettings
from captioner.runs.validation_inputs import MOST_CROSS_VALIDATED, USUAL_FOLDS, folds_to_train
from dataset_scripts.schema import all_captions, context_columns, has_stored_features
from modeling_captioning.devices import measured_speed
from modeling_captioning.vision import has_bfloat16
from trainers.arguments import LEAVE_ONE_OUT_SAMPLES

logger = logging.getLogger(__name__)

_NAMES = {VLM: "SmolVLM-256M", BUNDLED: "the bundled model"}
_FLAGS = {VLM: "--model vlm", BUNDLED: "--init bundled"}
_BFLOAT16_GAIN = 2.7  # Over a whole run of SmolVLM, against the float32 that is measured.
_ENOUGH_FOR_A_LANGUAGE = 2000  # captions
_ENOUGH_FOR_A_SMALL_MODEL = 5000  # captioned inputs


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


def choose_start(given: UserSettings, data: DatasetDict, tells_time: bool = True) -> Layer:
    """The defaults of the start that the user named, or else of the one that suits the data."""
    values, starts = given.values, {VLM: start_for(VLM), BUNDLED: named_start({"init": BUNDLED})}
    named = named_start(values)
    if values.keys() & {"init", "model", "backbone"} or values["architecture"]:
        return named.defaults(values, data)
    if context_columns(data):
        logger.info("Starting from SmolVLM-256M, since it can read the facts of --context-column.")
        return starts[VLM].defaults(values, data)
    if has_stored_features(data):
        logger.info("Starting from nothing, since the bundled model reads pictures. --model names another decoder.")
        return merged(named.defaults(values, data), start_file("features"))
    if values.get("tokenizer") == "subword":
        logger.info("Starting from nothing, on SigLIP, since subwords need a vocabulary of their own.")
        return merged(_on_siglip(named, values, data), {"keep_style": False})
    if "text" in data:
        logger.info("Starting from the bundled model, which can learn from sentences without pictures.")
        return starts[BUNDLED].defaults(values, data)
    if values.get("teacher"):
        logger.info("Starting from the bundled model, since a student should be fast. --model vlm starts from SmolVLM.")
        return merged(starts[BUNDLED].defaults(values, data), _student(values, data))
    if "motion" in values:
        logger.info("Starting from the bundled model, since --motion and --no-motion are its settings.")
        return starts[BUNDLED].defaults(values, data)
    if "train" not in data:  # The plan says what is wrong with it.
        return starts[BUNDLED].defaults(values, data)
    if is_foreign_data(data) and sum(map(len, all_captions(data["train"]))) > _ENOUGH_FOR_A_LANGUAGE:
        logger.info(
            "Starting from nothing, on SigLIP, since these captions are not English, and are enough to teach their "
            "language. --init bundled starts from the bundled model."
        )
        return _on_siglip(named, values, data)
    has_clips, captioned = has_several_frames(data["train"]), sum(map(bool, all_captions(data["train"])))
    inputs = min(captioned, values.get("train_inputs") or captioned)
    chosen, reason = start_and_reason(first_captions(data["train"]), has_clips, inputs)
    logger.info("Starting from %s, %s.", _NAMES[chosen], reason)
    defaults, other = starts[chosen].defaults(values, data), BUNDLED if chosen == VLM else VLM
    if tells_time:
        with muted():  # Only the chosen start may say what it will do.
            layers = {chosen: defaults, other: starts[other].defaults(values, data)}
        _tell_time({name: cost_of(name, data, merged(layer, values), has_clips) for name, layer in layers.items()})
    return defaults


def _on_siglip(start: Start, values: Layer, data: DatasetDict) -> Layer:
    return merged(start.defaults(values, data), start_file("new"), motion_defaults(values, data))


def _student(values: Layer, data: DatasetDict) -> Layer:
    if "train" in data and any(data["train"]["captions"][:]):
        return {}
    return start_file("student") | ({"decoding": {}} if values["decoding"] else {})


def _tell_time(costs: dict[str, Cost]) -> None:
    """Takes the chosen start first."""
    (cost, other_cost), (_, other), processes = costs.values(), costs, PartialState()
    usual = measured_speed(processes.device) * processes.num_processes
    gain = _BFLOAT16_GAIN if processes.device.type == "cpu" and has_bfloat16() else 1
    speed, other_speed = (usual * (gain if name == VLM else 1) for name in costs)
    current_display().expect_seconds(cost.training / speed)
    logger.info(
        "The run should take %s here, or less if its inputs are in the cache. With %s, it would start from %s and "
        "take %s.",
        *(in_words(sum(cost) / speed), _FLAGS[other], _NAMES[other], in_words(sum(other_cost) / other_speed)),
    )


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
    """Roughly how many operations a run of the bare command takes, from an empty cache."""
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
