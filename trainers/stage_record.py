"""What one trainer adds to a model's training record, with the baseline that any captioner must beat: copying."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from transformers import TrainerState, TrainingArguments

from caption_common.messages import installed_version
from caption_metrics.scoring import interval_of_mean
from dataset_scripts.schema import all_captions, model_captions
from trainers.rows import Rows, evenly, vectors_of
from trainers.validation import Validation

_EXAMPLES = 5
_LIBRARIES = ("captioner", "torch", "transformers", "datasets", "accelerate")
# Only these are recorded: other arguments hold paths and tokens, or do not shape the model.
_SETTINGS = (
    *("learning_rate", "backbone_learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay"),
    *("max_grad_norm", "label_smoothing_factor", "captions_per_example", "bf16", "fp16", "seed"),
    "metric_for_best_model",
    *("reward", "share_reward", "num_samples", "temperature", "baseline", "kl_weight", "m_l", "m_m", "m_h"),
)

_MOST_COMPARED = 20000  # training inputs


def stage_record(
    objective: str, args: TrainingArguments, state: TrainerState, train: Dataset, validation: dict[str, Any]
) -> dict[str, Any]:
    values, counts = args.to_dict(), [len(captions) for captions in all_captions(train)]
    by_model = sum(map(len, model_captions(train)))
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
            **({"model_labelled": by_model} if by_model else {}),
        },
        "validation": _with_intervals(validation),
        "history": state.log_history,
        "versions": {name: installed_version(name) for name in _LIBRARIES},
    }


def validation_summary(step: int, validation: Validation, earlier: dict[str, Any]) -> dict[str, Any]:
    """The examples are spread evenly over the split, not picked for their quality. They name no input.

    The summary of step 0 is handed on, from an `earlier` summary, as the `start`.
    """
    start = earlier if earlier.get("step") == 0 else earlier.get("start")
    count = len(validation.captions)
    rows = range(0, count, max(1, count // _EXAMPLES))[:_EXAMPLES]
    return {
        "step": step,
        "inputs": count,
        "metrics": validation.metrics,
        "signature": validation.signature,
        "examples": [{"row": row, "caption": validation.captions[row]} for row in rows],
        "item_scores": validation.item_scores,
        "commonest_share": 100 * max(Counter(validation.captions).values()) / count,
        **validation.mistakes,
        **({"start": start} if start else {}),
    }


def against_copying(summary: dict[str, Any], copied: Validation) -> dict[str, Any]:
    """The summary, with the scores of the nearest training inputs' captions, and the model's lead over those."""
    copying = {
        "cider_d": copied.metrics["cider_d"],
        "lead_interval": interval_of_mean(np.subtract(summary["item_scores"], copied.item_scores)),
        "right": {name: counts["right"] for name, counts in copied.mistakes.get("columns", {}).items()},
    }
    return summary | {"copying": copying}


def _with_intervals(summary: dict[str, Any]) -> dict[str, Any]:
    """Each input's scores give way to bootstrap intervals, of CIDEr-D and of its gain since step 0."""
    kept = {name: value for name, value in summary.items() if name not in ("item_scores", "start")}
    if not (scores := summary.get("item_scores")):
        return kept
    kept["interval"] = interval_of_mean(scores)
    if (start := summary.get("start", {})).get("item_scores"):
        kept["before"] = {name: start["metrics"][name] for name in ("cider_d", "rouge_l")}
        kept["before"]["examples"] = start["examples"]
        kept["gain_interval"] = interval_of_mean(np.subtract(scores, start["item_scores"]))
    return kept


def copied_captions(train: Dataset, rows: Rows, validation: Rows, examples_read: int) -> list[str]:
    """For each validation input, the caption of the training input that is nearest in the model's own features.

    `rows` are those of `train`. Features that are in no cache are slow, so of those it computes no more than the
    `examples_read` by training.
    """
    by_people = train["captions"][:]
    captions = by_people if any(by_people) else all_captions(train)
    captioned = [row for row, texts in enumerate(captions) if texts]
    most = min(_MOST_COMPARED, max(1, examples_read)) if rows.decodes_media else _MOST_COMPARED
    chosen = [captioned[place] for place in evenly(len(captioned), most)]
    found = nearest(vectors_of(validation), vectors_of(rows, chosen))
    return [captions[chosen[place]][0] for place in found]


def nearest(queries: Tensor, candidates: Tensor) -> list[int]:
    """By the cosine around the candidates' mean, since what all pictures share tells none of them apart."""
    mean = candidates.mean(0)
    directions = functional.normalize(candidates - mean)
    return torch.cat([((part - mean) @ directions.T).argmax(1) for part in queries.split(256)]).tolist()
