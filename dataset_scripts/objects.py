"""Object labels for MLAIC: the data's own, the nouns of its captions, or what a detector finds."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, DatasetDict, List
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, ResNetConfig

from caption_common.progress import progress_bar
from dataset_scripts.cache import cache_root, file_digests
from dataset_scripts.feature_cache import FeatureStore, weights_digest
from dataset_scripts.schema import with_column
from dataset_scripts.supertags.captions import add_supertags
from modeling_captioning.backbones import portable_name, quiet_loading
from modeling_captioning.devices import best_device
from modeling_captioning.media import read_frames
from modeling_captioning.model_folder import wants_hub_kernels
from modeling_captioning.words import split_words

_MOST_NOUNS, _FEWEST_INPUTS = 80, 2
_FEWEST_USES = 5
_LEAST_PRECISION = 0.8  # Of the inputs whose captions have a synonym, the share that have its category.
_LEAST_Z = 3.0  # How far beyond chance the two must go together, in standard errors.
# Supertags also mark these as nouns, but they name a place in the picture or an amount, not a thing.
_NO_THINGS = frozenset(
    {"front", "top", "side", "middle", "background", "foreground", "edge", "one", "other", "group", "couple"}
)

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# Raise the version when these change. Labels need no exact boxes, so pictures are smaller than in detection.
_CACHE_VERSION, _LEAST_CONFIDENCE, _SIZE = 2, 0.8, {"shortest_edge": 480, "longest_edge": 800}
_TIMM_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def add_objects(
    data: DatasetDict, source: str = "nouns", detector: str | None = None
) -> tuple[DatasetDict, dict[str, Any]]:
    """Gives each split the column `objects`, and returns what a training record says of it.

    `source` is `labels` (the data's own), `nouns` (the 80 most frequent in the training captions, so withhold
    captions first) or `detector` (a transformers object detector). The last two are model-labelled.

    Example:
        >>> data, record = add_objects(load_captions("flickr8k"), "nouns")
    """
    facts: dict[str, Any] = {"kind": source}
    if source == "labels":
        if "objects" not in data["train"].column_names or not any(data["train"]["objects"][:]):
            raise ValueError(
                "The training data has no object labels. Give --instances or --objects-column, or make labels with "
                "--objects nouns or --objects detector."
            )
        return data, {**facts, "source": "the data set's own labels"}
    if source == "nouns":
        found = {split: _nouns(rows) for split, rows in data.items()}
        counts = Counter(noun for nouns in found["train"] for noun in nouns)
        frequent = sorted(
            (noun for noun in counts if counts[noun] >= _FEWEST_INPUTS), key=lambda noun: (-counts[noun], noun)
        )
        names = frequent[:_MOST_NOUNS]
        facts["source"] = f"model-labelled, the {len(names)} most frequent nouns of the training captions"
    elif source == "detector":
        detector = detector or DEFAULT_DETECTOR
        found = {split: detect_objects(rows["file"][:], detector) for split, rows in data.items()}
        names = sorted({name for objects in found["train"] for name in objects})
        facts.update(source=f"model-labelled by {portable_name(detector)}", detector=portable_name(detector))
    else:
        raise ValueError(f"There is no source of object labels {source!r}. Choose labels, nouns or detector.")
    if not names:
        raise ValueError(
            f"--objects {source} found no objects in the training data. Switch the task off with --objects none."
        )

    index_of, feature = {name: index for index, name in enumerate(names)}, List(ClassLabel(names=names))
    labelled = {
        split: with_column(
            rows, "objects", [[index_of[n] for n in row if n in index_of] for row in found[split]], feature
        )
        for split, rows in data.items()
    }
    return DatasetDict(labelled), facts


def object_synonyms(rows: Dataset, most: int = 8) -> dict[str, list[str]]:
    """For each object category, up to `most` further words that the captions use for it, such as "man" for "person".

    A word goes to the one category with which it correlates most, if the inputs that have the word nearly always
    have that category. So "kitchen" may go to "oven": the gate learns how far to trust each pair.

    Example:
        >>> object_synonyms(load_coco_karpathy("coco", split="train"))["person"]
    """
    names = rows.features["objects"].feature.names
    inputs = [
        ({word for caption in captions for word in split_words(caption)}, set(objects))
        for captions, objects in zip(rows["captions"][:], rows["objects"][:], strict=True)
        if captions and objects is not None
    ]
    with_word = Counter(word for words, _ in inputs for word in words)
    with_object = Counter(number for _, objects in inputs for number in objects)
    with_both = Counter((word, number) for words, objects in inputs for word in words for number in objects)

    best: dict[str, tuple[float, int]] = {}
    for (word, number), both in with_both.items():
        word_share, object_share = with_word[word] / len(inputs), with_object[number] / len(inputs)
        variance = word_share * (1 - word_share) * object_share * (1 - object_share)
        if variance and both >= _LEAST_PRECISION * with_word[word]:
            z = (both - with_word[word] * object_share) / math.sqrt(len(inputs) * variance)
            best[word] = max(best.get(word, (0.0, 0)), (z, number))

    synonyms: dict[str, list[str]] = defaultdict(list)
    named = {word for name in names for word in split_words(name.replace("_", " "))}
    for word, (z, number) in sorted(best.items(), key=lambda entry: (-entry[1][0], entry[0])):
        if z >= _LEAST_Z and with_word[word] >= _FEWEST_USES and word not in named:
            synonyms[names[number]].append(word)
    return {name: words[:most] for name, words in synonyms.items()}


def _nouns(rows: Dataset) -> list[list[str]]:
    """Each input's distinct nouns."""
    tagged, _ = add_supertags(rows)
    return [
        sorted(
            {
                word
                for caption, tags in zip(captions, all_tags, strict=True)
                for word, tag in zip(split_words(caption), tags, strict=True)
                if tag in ("N", "N/PP") and word not in _NO_THINGS
            }
        )
        for captions, all_tags in zip(tagged["captions"][:], tagged["tags"][:], strict=True)
    ]


def detect_objects(files: Sequence[str], detector: str) -> list[list[str]]:
    """The category of each instance in each picture, or in the middle frame of each clip."""
    model, processor = _load_detector(detector)
    names = [model.config.id2label.get(index, "N/A") for index in range(max(model.config.id2label) + 1)]
    folder = cache_root() / "objects" / f"v{_CACHE_VERSION}-{weights_digest(model)}"
    store, digests = FeatureStore(folder, (len(names),), np.float32), file_digests(files)
    missing = {digest: file for digest, file in zip(digests, files, strict=True) if digest not in store}
    store.require_space(len(missing))
    for digest, file in progress_bar(
        missing.items(), desc="Detecting objects", unit="file", disable=not missing, mininterval=1
    ):
        labels = _detect(model, processor, read_frames(file, 1)[0])
        store.append([digest], np.bincount(labels, minlength=len(names))[None])
    store.refresh()
    counts = store.read(digests).astype(int)
    return [[name for name in np.repeat(names, row).tolist() if name != "N/A"] for row in counts]


@torch.no_grad()
def _detect(model: Any, processor: Any, picture: Image.Image) -> list[int]:
    size = {"size": _SIZE} if dict(processor.size).get("shortest_edge", 0) > _SIZE["shortest_edge"] else {}
    output = model(**processor(images=picture, return_tensors="pt", **size).to(model.device))
    return processor.post_process_object_detection(output, threshold=_LEAST_CONFIDENCE)[0]["labels"].tolist()


def _load_detector(detector: str) -> tuple[Any, Any]:
    try:
        with quiet_loading():
            config = AutoConfig.from_pretrained(detector, trust_remote_code=False)
            options = _without_timm(config)
            model, report = AutoModelForObjectDetection.from_pretrained(
                detector, config=config, use_kernels=wants_hub_kernels(), output_loading_info=True, **options
            )
            processor = AutoImageProcessor.from_pretrained(detector)
    except (ImportError, OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"Cannot load the detector {detector}: {reason} Choose another --detector, or --objects nouns."
        ) from error
    if report["missing_keys"]:
        raise ValueError(
            f"The detector {detector} lacks weights, such as {min(report['missing_keys'])}. Choose another."
        )
    return model.to(best_device()), processor


def _without_timm(config: Any) -> dict[str, Any]:
    """DETR names timm's ResNet. The one in transformers computes the same, from weights under other names."""
    backbone = getattr(config, "backbone_config", None)
    depths = _TIMM_RESNET_DEPTHS.get(getattr(backbone, "backbone", ""))
    if config.model_type != "detr" or depths is None or getattr(config, "dilation", False):
        return {}
    config.backbone_config = ResNetConfig(depths=depths, out_features=["stage4"])
    old, new = r"conv_encoder\.model\.", "model."
    parts = {"conv": "convolution", "bn": "normalization"}
    renames = {rf"{old}{part}1\.": f"{new}embedder.embedder.{name}." for part, name in parts.items()}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            there, here = rf"{old}layer{stage + 1}\.{block}\.", f"{new}encoder.stages.{stage}.layers.{block}."
            for index, (part, name) in enumerate(parts.items()):
                renames[rf"{there}downsample\.{index}\."] = f"{here}shortcut.{name}."
                renames.update({rf"{there}{part}{unit + 1}\.": f"{here}layer.{unit}.{name}." for unit in range(3)})
    return {"key_mapping": renames}
