"""Finds the inputs that have no caption, and has a teacher label them if there is one.

Unasked, a small model uses up to 1,000, if there is one for every four captioned inputs. A picture that any other
annotation file beside the data names is never taken. A model from the bundled start keeps the best three of 48 samples,
as judged by the text bridge and the nearest captioned pictures; others keep their best beam. The least sure tenth is
left out. A picture with labels borrows the captions of the three nearest pictures with the same labels.

A teacher's captions are cached as they come. One that was trained from SmolVLM draws 24 samples, and gives the twelve
that agree best with the rest. `--teacher-options` takes the flags of `captioner caption`, as YAML.
"""

import json
import logging
from itertools import count
from pathlib import Path
from typing import Any

import torch
import xxhash
from datasets import Dataset, DatasetDict
from transformers import TrainingArguments

from caption_common.atomic import write_file
from caption_common.messages import quiet_transformers
from caption_common.options import take_all
from captioner.predictions.bulk import captioned
from captioner.predictions.pipelines import ModelOptions, load_pipeline
from captioner.runs.folder import beside
from captioner.runs.settings import Layer, Settings
from captioner.runs.validation_inputs import FEWEST_TO_VALIDATE
from dataset_scripts.cache import Memory
from dataset_scripts.checking import input_digests, problems_of
from dataset_scripts.feature_cache import weights_digest
from dataset_scripts.fingerprints import fingerprints_of
from dataset_scripts.readers.annotations import sources_in, unlisted_pictures
from dataset_scripts.readers.caption_log import log_line
from dataset_scripts.readers.folders import named_elsewhere
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.schema import ATTRIBUTES, MODEL_CAPTIONS, all_captions, model_captions
from dataset_scripts.selection import keep_inputs, with_column, without_copies_of
from modeling_captioning.confidence import NgramFrequencies, mean_cider
from modeling_captioning.words import split_words
from trainers.rows import padded

logger = logging.getLogger(__name__)

_MOST_SELF_LABELLED = 1000
_LEAST_SHARE = 0.25  # Of the captioned inputs. Fewer would hardly change the model.

_TEACHER_BATCH = 8
# A student learns more from the samples that agree best with the rest than from SmolVLM's best caption, or from all.
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 0, "num_return_sequences": 24}
SAMPLES_KEPT = 12


def uncaptioned_inputs(
    data: DatasetDict, source: Any, files_read: list[str], read_options: dict[str, Any], asked: Layer
) -> Dataset | None:
    """Those that a run can use. `asked` is the user's settings."""
    teacher, most = asked.get("teacher"), asked.get("uncaptioned")
    if most == 0:
        return None
    train = data.get("train")
    fewest = _LEAST_SHARE * sum(map(bool, all_captions(train) if train else ()))
    is_asked = bool(teacher or most)
    if not is_asked and ("train_inputs" in asked or fewest > _MOST_SELF_LABELLED):
        return None
    if not teacher and sum(map(bool, train["captions"][:] if train else ())) < FEWEST_TO_VALIDATE:
        if is_asked:
            raise ValueError(f"Without a --teacher, --uncaptioned needs {FEWEST_TO_VALIDATE} captioned inputs.")
        return None
    inputs, spoken_for = bare_pictures(data, source, files_read, read_options)
    if not is_asked and len(inputs) < max(fewest, 1):
        return None
    most, seed = most or (None if teacher else _MOST_SELF_LABELLED), asked["xe"].get("seed", TrainingArguments.seed)
    if not (inputs := usable_and_unseen(keep_inputs(inputs, most, seed), data, spoken_for)):
        if is_asked:
            raise ValueError("The data has no usable picture without a caption. Leave out --teacher and --uncaptioned.")
        return None
    inputs = with_column(
        inputs, "captions", [[]] * len(inputs), (train or next(iter(data.values()))).features["captions"]
    )
    return inputs if teacher else _with_labels_from(train, inputs)


def bare_pictures(
    data: DatasetDict, source: Any, files_read: list[str], read_options: dict[str, Any]
) -> tuple[Dataset, set[str]]:
    """The inputs with no caption, listed or not, and the files that are left out since other annotations name them."""
    train, options = data.get("train"), ReadOptions(**read_options)
    rows = zip(train["id"][:], train["file"][:], all_captions(train), strict=True) if train else ()
    bare = [(name, file) for name, file, captions in rows if not captions]
    listed = [file for split in data.values() for file in split["file"][:]]
    bare += [(item.id, item.file) for item in unlisted_pictures(source, options, listed)]
    spoken_for = named_elsewhere([file for _, file in bare], sources_in(source), options.media, files_read)
    if spoken_for:
        logger.info("%d pictures are named by other annotations beside the data, and are not used.", len(spoken_for))
        bare = [(name, file) for name, file in bare if file not in spoken_for]
    return Dataset.from_dict({"id": [name for name, _ in bare], "file": [file for _, file in bare]}), spoken_for


def with_stand_in_captions(inputs: Dataset) -> Dataset:
    """For trying a run's settings before the teacher has written anything."""
    return with_column(inputs, MODEL_CAPTIONS, [["a picture"] * SAMPLES_KEPT] * len(inputs))


def with_teacher_captions(inputs: Dataset, settings: Settings) -> Dataset:
    logger.info("%s captions %d inputs that have no caption.", settings.teacher, len(inputs))
    captions = teacher_captions(inputs["file"][:], str(settings.teacher), settings.teacher_options, settings.seed)
    return with_column(inputs, MODEL_CAPTIONS, captions).select([row for row, texts in enumerate(captions) if texts])


def _with_labels_from(train: Dataset | None, inputs: Dataset) -> Dataset:
    for name in ("objects", ATTRIBUTES):
        if train and name in train.column_names:
            labels = dict(zip(train["file"][:], train[name][:], strict=True))
            inputs = with_column(inputs, name, list(map(labels.get, inputs["file"][:])), train.features[name])
    return inputs


def usable_and_unseen(inputs: Dataset, data: DatasetDict, spoken_for: set[str]) -> Dataset:
    """A copy of a picture that may be scored, here or by other annotations, must not be trained on."""
    scorable = set(spoken_for)
    for split, rows in data.items():
        pairs = zip(rows["file"][:], all_captions(rows), strict=True)
        scorable |= {file for file, captions in pairs if captions or split != "train"}
    files = inputs["file"][:]
    unusable = {problem.file for problem in problems_of([*files, *sorted(scorable)])}
    if broken := unusable.intersection(files):
        logger.warning("%d files without a caption cannot be read, and are left out: %s.", len(broken), min(broken))
    usable = inputs.select([row for row, file in enumerate(files) if file not in unusable])
    return without_copies_of(usable, fingerprints_of(sorted(scorable - unusable)))


def save_labels(model: Path, labelled: Dataset, labeller: str) -> None:
    """As a caption log, which marks them as a model's wherever it is read."""
    rows = zip(labelled["id"][:], labelled["file"][:], model_captions(labelled), strict=True)
    log = beside(model, "labels") / "model_labelled.jsonl"
    lines = [log_line(log, file, id=name, model_captions=row, labelled_by=labeller) for name, file, row in rows]
    content, numbers = "".join(lines).encode(), count(2)
    while log.exists() and log.read_bytes() != content:  # Somebody may have corrected that one.
        log = log.with_name(f"model_labelled-{next(numbers)}.jsonl")
    try:
        write_file(log, content)
        logger.info("The model-labelled captions are in %s.", log)
    except OSError as error:  # In a container, only the model folder may be writable. That must not cost the model.
        logger.warning("The model-labelled captions are not listed, since %s is not writable: %s", log.parent, error)


def teacher_captions(
    files: list[str], teacher: str, teacher_options: dict[str, Any] | None, seed: int
) -> list[list[str]]:
    """They are cached as they come, since a large teacher may take hours."""
    given = {"batch_size": _TEACHER_BATCH, "seed": seed, **(teacher_options or {}), "model": teacher}
    options = ModelOptions(
        **take_all({name.replace("-", "_"): value for name, value in given.items()}, ModelOptions)[0]
    )
    with quiet_transformers():
        pipe = load_pipeline(options)
    decoding = options.decoding() or (_SAMPLING if pipe.model.teaches_by_sampling else {})
    how = [teacher_options, decoding, pipe.model.generation_config.to_diff_dict()]
    if (pipe.model.decoding() | decoding).get("do_sample"):
        # Alone in its batch and seeded by its content, an input gets the same samples wherever a run was stopped.
        how, options.batch_size = [*how, options.seed], 1
    stamp = weights_digest(pipe.model) + xxhash.xxh3_64_hexdigest(json.dumps(how, sort_keys=True, default=str).encode())
    keys = {file: f"{stamp} {digest}" for file, digest in zip(files, input_digests(files), strict=True)}
    with Memory("teacher-captions-2") as memory:
        found = {file: memory.recall(key, stamp) for file, key in keys.items()}
    pending = {file: file for file, captions in found.items() if captions is None}
    seeds = (xxhash.xxh32_intdigest(keys[file].encode()) for file in pending)

    def pass_over(message: str) -> None:
        logger.warning(message)
        torch.manual_seed(next(seeds, 0))

    torch.manual_seed(next(seeds, 0))
    for file, _, candidates in captioned(pipe, pending, options.batch_size, pass_over, decoding):
        torch.manual_seed(next(seeds, 0))
        found[file] = captions = json.dumps([text for one in candidates if (text := one["generated_text"].strip())])
        with Memory("teacher-captions-2") as memory:
            memory.remember(keys[file], stamp, captions)
    written = [json.loads(found[file] or "[]") for file in files]
    return most_agreeing(written, SAMPLES_KEPT) if decoding is _SAMPLING else written


def most_agreeing(samples: list[list[str]], count: int) -> list[list[str]]:
    """The `count` of each input's samples that have the highest CIDEr-D against them all, best first."""
    words = [list(map(split_words, own)) for own in samples]
    # Sorted, so that rounding breaks ties alike in any order of the inputs.
    vocabulary = sorted({word for own in words for sample in own for word in sample})
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokens = [[[numbers[word] for word in sample] for sample in own] for own in words]
    if not numbers:
        return [own[:count] for own in samples]
    frequencies = NgramFrequencies.count(tokens)

    def ranking(own: list[list[int]]) -> list[int]:
        rows = padded([own])[0]
        return mean_cider(rows, rows, frequencies).argsort(descending=True, stable=True).tolist()

    pairs = zip(samples, tokens, strict=True)
    return [[texts[place] for place in ranking(own)[:count]] if any(own) else texts[:count] for texts, own in pairs]
