"""What one trainer adds to a model's training record."""

from typing import Any

from datasets import Dataset
from transformers import TrainerState, TrainingArguments

from model_cards.record import portable_id
from model_cards.versions import installed_version
from trainers.validation import Validation

_EXAMPLES = 5
_LIBRARIES = ("captioner", "torch", "transformers", "datasets", "accelerate")
# Only these are recorded: other arguments hold paths and tokens, or do not shape the model.
_SETTINGS = (
    *("learning_rate", "backbone_learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay"),
    *("max_grad_norm", "label_smoothing_factor", "captions_per_example", "bf16", "fp16", "seed"),
    *("reward", "num_samples", "baseline", "kl_weight", "m_l", "m_m", "m_h"),
)


def stage_record(
    objective: str, args: TrainingArguments, state: TrainerState, train: Dataset, validation: dict[str, Any]
) -> dict[str, Any]:
    values, counts = args.to_dict(), [len(captions) for captions in train["captions"][:]]
    return {
        "objective": objective,
        "steps": state.global_step,
        "epochs": state.epoch,
        "processes": args.world_size,
        "device": args.device.type,
        "settings": {
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: values[name] for name in _SETTINGS if values.get(name) is not None},
        },
        "data": {
            "name": train.info.dataset_name,
            "citation": train.info.citation,
            "license": train.info.license,
            "inputs": len(counts),
            "captions": sum(counts),
            "most_captions_per_input": max(counts),
        },
        "validation": validation,
        "history": state.log_history,
        "versions": {name: installed_version(name) for name in _LIBRARIES},
    }


def validation_summary(step: int, validation: Validation, ids: list[str]) -> dict[str, Any]:
    """The examples are spread evenly over the split, not picked for their quality."""
    rows = range(0, len(ids), max(1, len(ids) // _EXAMPLES))[:_EXAMPLES]
    return {
        "step": step,
        "inputs": len(ids),
        "metrics": validation.metrics,
        "signature": validation.signature,
        "examples": [{"id": portable_id(ids[row]), "caption": validation.captions[row]} for row in rows],
    }
