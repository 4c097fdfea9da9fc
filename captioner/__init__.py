"""Trains, uses and scores image and video captioners. Each call takes its command's flags as keywords."""

import importlib
from typing import Any

# Imported on first use, since torch takes seconds. `__init__.pyi` shows the same names to editors and type checkers.
_NAMES = {
    "captioner.training": "train",
    "captioner.evaluation": "evaluate",
    "captioner.captioning": "caption",
    "captioner.checking": "check",
    "captioner.studying": "study",
    "captioner.reporting": "report",
    "captioner.exporting": "export",
    "captioner.predictions.scores": "image_match",
    "captioner.predictions.pipelines": "pipeline",
    "trainers": """
        CaptionTrainer CaptionTrainingArguments RLOOTrainer RLOOTrainingArguments SCSTTrainer SCSTTrainingArguments
        GPCTrainer GPCTrainingArguments Baseline LeaveOneOut NoBaseline StockCaptioner
    """,
    "dataset_scripts": """
        load_captions load_coco_karpathy load_tgif CocoKarpathyBuilder TgifBuilder keep_captions add_supertags
        add_objects object_synonyms register_format Format Item
    """,
    "modeling_captioning": """
        LstmCaptionerConfig LstmCaptionerForConditionalGeneration MlaicConfig MlaicForConditionalGeneration
        TransformerCaptionerConfig TransformerCaptionerForConditionalGeneration CaptioningProcessor
        VlmCaptionerConfig VlmCaptionerForConditionalGeneration Captioner CaptionerConfig register_architecture
    """,
    "modeling_captioning.words": "split_words",
    "caption_metrics": "score tokenize DocumentFrequencies Facts evaluate_module_path make_compute_metrics",
    "caption_metrics.rewards": "prepare_reward",
    "caption_metrics.diagnostics": "diagnose",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = [*_MODULES, "register_auto_classes"]


def register_auto_classes() -> None:
    """Lets `AutoConfig`, `AutoModel`, `AutoModelForImageTextToText` and `AutoProcessor` load our model folders.

    The first use of a model class, a trainer or a pipeline does so too. `import captioner` alone does not.
    """
    importlib.import_module("modeling_captioning")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
