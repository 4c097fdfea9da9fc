"""The metrics as modules of Hugging Face `evaluate`, which loads each from its script."""

from pathlib import Path

from caption_metrics.metrics import METRICS


def evaluate_module_path(metric: str) -> str:
    """What to pass to `evaluate.load` for "bleu", "rouge_l", "cider_d" or "meteor". It needs no network."""
    if metric not in METRICS:
        raise ValueError(f"there is no evaluate module {metric!r}: choose from {', '.join(METRICS)}")
    return str(Path(__file__).with_name(f"{metric}.py"))
