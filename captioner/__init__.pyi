from caption_metrics import (
    DocumentFrequencies as DocumentFrequencies,
    Facts as Facts,
    evaluate_module_path as evaluate_module_path,
    make_compute_metrics as make_compute_metrics,
    score as score,
    tokenize as tokenize,
)
from caption_metrics.diagnostics import diagnose as diagnose
from caption_metrics.rewards import prepare_reward as prepare_reward
from captioner.captioning import caption as caption
from captioner.checking import check as check
from captioner.evaluation import evaluate as evaluate
from captioner.exporting import export as export
from captioner.predictions.scores import image_match as image_match
from captioner.predictions.pipelines import pipeline as pipeline
from captioner.reporting import report as report
from captioner.studying import study as study
from captioner.training import train as train
from dataset_scripts.loading import (
    CocoKarpathyBuilder as CocoKarpathyBuilder,
    TgifBuilder as TgifBuilder,
    load_coco_karpathy as load_coco_karpathy,
    load_tgif as load_tgif,
)
from dataset_scripts.loading import load_captions as load_captions
from dataset_scripts.objects import add_objects as add_objects
from dataset_scripts.objects import object_synonyms as object_synonyms
from dataset_scripts.readers.format import Format as Format
from dataset_scripts.readers.items import Item as Item
from dataset_scripts.readers.registry import register_format as register_format
from dataset_scripts.selection import keep_captions as keep_captions
from dataset_scripts.supertags import add_supertags as add_supertags
from modeling_captioning import (
    Captioner as Captioner,
    CaptionerConfig as CaptionerConfig,
    CaptioningProcessor as CaptioningProcessor,
    LstmCaptionerConfig as LstmCaptionerConfig,
    LstmCaptionerForConditionalGeneration as LstmCaptionerForConditionalGeneration,
    MlaicConfig as MlaicConfig,
    MlaicForConditionalGeneration as MlaicForConditionalGeneration,
    TransformerCaptionerConfig as TransformerCaptionerConfig,
    TransformerCaptionerForConditionalGeneration as TransformerCaptionerForConditionalGeneration,
    VlmCaptionerConfig as VlmCaptionerConfig,
    VlmCaptionerForConditionalGeneration as VlmCaptionerForConditionalGeneration,
    register_architecture as register_architecture,
)
from modeling_captioning.words import split_words as split_words
from trainers import (
    Baseline as Baseline,
    CaptionTrainer as CaptionTrainer,
    CaptionTrainingArguments as CaptionTrainingArguments,
    GPCTrainer as GPCTrainer,
    GPCTrainingArguments as GPCTrainingArguments,
    LeaveOneOut as LeaveOneOut,
    NoBaseline as NoBaseline,
    RLOOTrainer as RLOOTrainer,
    RLOOTrainingArguments as RLOOTrainingArguments,
    SCSTTrainer as SCSTTrainer,
    SCSTTrainingArguments as SCSTTrainingArguments,
    StockCaptioner as StockCaptioner,
)

def register_auto_classes() -> None: ...
