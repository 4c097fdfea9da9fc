"""Makes the model that a run starts from."""

import logging
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub.errors import StrictDataclassError
from transformers import set_seed

from caption_cli.settings import Settings
from modeling_captioning import (
    CaptioningProcessor,
    LstmCaptionerForConditionalGeneration,
    MlaicForConditionalGeneration,
)
from modeling_captioning.generation import set_decoding
from modeling_captioning.modeling_base import Captioner

logger = logging.getLogger(__name__)

ARCHITECTURES: dict[str, type[Captioner]] = {
    "lstm": LstmCaptionerForConditionalGeneration,
    "mlaic": MlaicForConditionalGeneration,
}
_INPUTS_SAMPLED, _RARELY = 5000, 0.05
_PROCESSOR_SETTINGS = ("min_count", "max_caption_length", "image_size", "resize", "num_frames")


def new_model(settings: Settings, train: Dataset, on_cpu: bool) -> Captioner:
    backbone = str(settings.backbone)
    chosen = {name: value for name in _PROCESSOR_SETTINGS if (value := getattr(settings, name)) is not None}
    processor = CaptioningProcessor.from_backbone(
        backbone, train["captions"][:], tokenizer=settings.tokenizer, **chosen
    )
    config: dict[str, Any] = {"train_backbone": bool(settings.train_backbone)}
    if settings.model == "mlaic":
        if settings.train_backbone is None:
            config["train_backbone"] = not on_cpu
            if on_cpu:
                logger.info(
                    "On a CPU the backbone stays frozen and its grids are cached; --train-backbone fine-tunes it."
                )
        if "objects" in train.column_names:
            config["object_names"] = train.features["objects"].feature.names
        if "tags" in train.column_names:
            config["tag_names"] = sorted({tag for row in train["tags"][:] for tags in row for tag in tags} - {""})
    set_seed(settings.seed)
    try:
        model = ARCHITECTURES[settings.model].from_backbone(backbone, processor, **{**config, **settings.architecture})
    except StrictDataclassError as error:
        raise ValueError(f"The recipe's architecture is not valid: {error}") from error
    decoding = dict(settings.decoding)
    if settings.model == "mlaic" and "no_repeat_ngram_size" not in decoding:
        # Trained on little data, it attends to the same thing twice: "a cat on a bed with a cat".
        decoding["no_repeat_ngram_size"] = _shortest_unrepeated(processor, train)
    set_decoding(model, decoding)
    return model


def _shortest_unrepeated(processor: CaptioningProcessor, train: Dataset) -> int:
    """The fewest tokens in a row that training captions rarely say twice; 0 if even four often come again."""
    captions = processor.token_ids([caption for row in train[:_INPUTS_SAMPLED]["captions"] for caption in row])
    for size in (2, 3, 4):
        runs = ([tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)] for ids in captions)
        if sum(len(set(own)) < len(own) for own in runs) <= _RARELY * len(captions):
            return size
    return 0


def adjust_model(model: Captioner, settings: Settings) -> Captioner:
    """Applies to the model of `--init` the settings that a trained model can still take."""
    if settings.train_backbone is not None:
        model.config.train_backbone = settings.train_backbone
        model.freeze_as_configured()
    if settings.max_caption_length:
        processor = model.attached_processor()
        processor.max_caption_length = settings.max_caption_length
        model.attach_processor(processor)
        model.generation_config.max_new_tokens = settings.max_caption_length + 1
    if settings.architecture:
        logger.warning("The recipe's architecture is not used: %s brings its own.", settings.init)
    set_decoding(model, settings.decoding)
    return model.to(torch.float32)
