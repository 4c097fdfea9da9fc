"""Makes the model that a run starts from."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import DatasetDict
from huggingface_hub.errors import StrictDataclassError
from transformers import set_seed

from captioner.runs.resolving import STOCK_ONLY, VLM_SETTINGS
from captioner.runs.settings import BUNDLED, STOCK, VLM, Settings
from dataset_scripts.context import context_columns
from dataset_scripts.model_captions import all_captions
from dataset_scripts.objects import object_synonyms
from dataset_scripts.stored_features.locators import has_stored_features
from dataset_scripts.stored_features.reading import read_features
from model_cards.record import record_of
from modeling_captioning import CaptioningProcessor, bundled
from modeling_captioning.architectures import ARCHITECTURES
from modeling_captioning.backbones import clip_length
from modeling_captioning.decoding_options import set_decoding
from modeling_captioning.loading import load_model
from modeling_captioning.model_folder import RECORD_NAME
from modeling_captioning.modeling_base import DROPOUT_LAYERS, Captioner
from trainers import StockCaptioner
from trainers.adapters.base import Adapter
from trainers.adapters.captioner import CaptionerAdapter

logger = logging.getLogger(__name__)

_PIXEL_SETTINGS = ("image_size", "resize", "num_frames")
_PROCESSOR_SETTINGS = ("tokenizer", "min_count", "max_caption_length", *_PIXEL_SETTINGS)


def new_model(settings: Settings, data: DatasetDict, on_cpu: bool) -> Adapter:
    if (train := data.get("train")) is None:
        raise ValueError("A new model needs pictures. With --texts alone, leave out the flags that name a model.")
    learnt_from = [data[split] for split in ("train", "text", "uncaptioned") if split in data]
    captions = [captions for rows in learnt_from for captions in all_captions(rows)]
    architecture = ARCHITECTURES[settings.model]
    chosen = {name: value for name in _PROCESSOR_SETTINGS if (value := getattr(settings, name)) is not None}
    if settings.model == VLM:
        del chosen["tokenizer"]  # It brings its own.
    if is_stored := has_stored_features(train):
        width = read_features(train[0]["file"]).shape[1]
        logger.info("The inputs are stored features of %d channels, so no backbone or pixel setting is used.", width)
        processor = CaptioningProcessor.for_features(width, captions, **chosen)
        build = architecture.for_features
    else:
        processor = architecture.processor_for(str(settings.backbone), captions, **chosen)
        build = partial(architecture.from_backbone, str(settings.backbone))
    config: dict[str, Any] = {"train_backbone": bool(settings.train_backbone)}
    if settings.model == VLM:
        config |= {name: value for name in VLM_SETTINGS if (value := getattr(settings, name)) is not None}
    if settings.model == "mlaic":
        if settings.train_backbone is None and not is_stored:
            config["train_backbone"] = not on_cpu
            if on_cpu:
                logger.info(
                    "On a CPU the backbone stays frozen and its grids are cached; --train-backbone fine-tunes it."
                )
        if "objects" in train.column_names:
            config["object_names"] = train.features["objects"].feature.names
            if settings.object_synonyms:
                config["object_synonyms"] = object_synonyms(train, settings.object_synonyms)
        if "tags" in train.column_names:
            config["tag_names"] = sorted({tag for row in train["tags"][:] for tags in row for tag in tags} - {""})
    set_seed(settings.seed)
    try:
        model = build(processor, **config | settings.architecture)
    except StrictDataclassError as error:
        raise ValueError(f"The architecture's settings are not valid: {error}") from error
    if settings.motion:
        model.see_motion()
    _prepare_likely_words(model, settings)
    set_decoding(model, settings.decoding)
    return with_context(CaptionerAdapter(model), data)


def _prepare_likely_words(model: Captioner, settings: Settings) -> None:
    if settings.likely_words is False and model.likely_words is not None:
        raise ValueError("The starting model has likely words, and needs them. Leave out --no-likely-words.")
    if settings.likely_words and "xe" in settings.stages and not model.config.train_backbone:
        model.see_words_with(bundled.backbone_name(), settings.num_frames)


def with_context(adapter: Adapter, data: DatasetDict) -> Adapter:
    if columns := context_columns(data):
        adapter.use_context(columns)
    return adapter


def load_start(source: str | Path, settings: Settings) -> Adapter:
    """A trained model, with those of the settings that it can still take."""
    adapter: Adapter
    if settings.model == STOCK:
        set_seed(settings.seed)  # New LoRA weights are random.
        options = {name: getattr(settings, name) for name in (*STOCK_ONLY, "max_caption_length", "num_frames")}
        adapter = StockCaptioner(source, train_backbone=bool(settings.train_backbone), **options)
    else:
        model = _bundled_start() if source == BUNDLED else load_model(source, torch.float32)
        adapter = CaptionerAdapter(_adjusted(model, settings))
    adapter.set_decoding(settings.decoding)
    return adapter


def _bundled_start() -> Captioner:
    """Its own stages are no part of the user's record, which keeps only their data's credit."""
    model = bundled.load_bundled()
    record = record_of(model)
    start = {"name": "the bundled model", "data": [stage["data"] for stage in record["stages"]]}
    model.attach_description(
        {RECORD_NAME: json.dumps({"format_version": record["format_version"], "stages": [], "start": start}).encode()}
    )
    return model


def _adjusted(model: Captioner, settings: Settings) -> Captioner:
    if settings.train_backbone is not None and not model.config.stored_features:
        model.config.train_backbone = settings.train_backbone
        model.freeze_as_configured()
    if settings.init and settings.tracks_inputs:
        model.set_dropout({name: rate for name, rate in settings.architecture.items() if name in DROPOUT_LAYERS})
    if settings.motion:
        model.see_motion()
    elif settings.motion is False and getattr(model.config, "sees_motion", False):
        raise ValueError("The starting model has learnt to see motion, and needs it. Leave out --no-motion.")
    _prepare_likely_words(model, settings)
    processor = model.attached_processor()
    changes = {name: value for name in (*_PIXEL_SETTINGS, "max_caption_length") if (value := getattr(settings, name))}
    if settings.num_frames not in (None, processor.num_frames) and clip_length(model.config.vision_config):
        raise ValueError(f"The starting model's backbone reads {processor.num_frames} frames. Leave out --num-frames.")
    for name, value in changes.items():
        setattr(processor, name, value)
    if changes:
        model.attach_processor(processor)
    if settings.max_caption_length:
        model.generation_config.max_new_tokens = model.steps_for(settings.max_caption_length)
    return model.to(torch.float32)
