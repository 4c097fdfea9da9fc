"""Picks the split on which a trained model is scored."""

import logging
from pathlib import Path
from typing import Any

from caption_common.atomic import holds_model
from caption_metrics import DocumentFrequencies
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.data import held_out_rows, source_name
from captioner.runs.defaults import defaults_of
from dataset_scripts.checking import require_usable
from dataset_scripts.selection import keep_captions, keep_inputs, split_off
from dataset_scripts.tables.names import split_named
from trainers.validation import FEW_INPUTS

logger = logging.getLogger(__name__)


def model_to_score(model: str, data: Any, asked: str | None, run: dict[str, Any]) -> str:
    """After cross-validation the model has learnt from every input, and only its `xe/` has some held out."""
    has_own_split = any(name in data for name in ("test", "validation"))
    if not run.get("cross_validated") or has_own_split or split_named(asked or "validation") != "validation":
        return model
    twin = Path(model, "xe")
    if not holds_model(twin):
        raise ValueError(
            f"{model} was trained on all of its data, and the xe/ folder that held some out is not beside it. Give "
            "data with a test split, or add --split train."
        )
    logger.info("%s learnt from all of its data, so %s, trained alike on three quarters, is scored.", model, twin)
    return str(twin)


def choose_split(
    data: Any, source: Any, model: object, asked: str | None, run: dict[str, Any], even_without_captions: bool = False
) -> tuple[str, Any, Any]:
    """The split's name and rows, and any training rows. Training inputs are scored only when asked for."""
    splits, source = dict(data), source_name(source)
    if "validation" not in splits and "train" in splits and (unseen := held_out_rows(data["train"], run)):
        splits["train"], splits["validation"] = split_off(data["train"], unseen)

    asked = asked and (split_named(asked) or asked)
    wanted = [name for name in ("test", "validation") if name in splits]
    if not even_without_captions:
        wanted.sort(key=lambda name: not any(splits[name]["captions"][:]))
    if not asked and not wanted:
        raise ValueError(
            f"{source} has no test or validation split, and none of it was held out when {model} was trained. "
            "To score all of it, add --split train."
        )
    split = asked or wanted[0]
    if not splits.get(split):
        raise ValueError(f"{source} has no {split} split. Give --split one of {', '.join(splits)}.")
    if split not in data:
        logger.info("Scoring the %d inputs that training held out.", len(splits[split]))
    return split, splits[split], splits.get("train") or None


def validation_scoring(
    rows: Any, train: Any, run: dict[str, Any], asked: str = "auto"
) -> tuple[str, DocumentFrequencies | None]:
    """The tokenizer and document frequencies with which training scored these validation inputs."""
    settings = run.get("settings", {})
    if any(run.get("skipped", {}).values()):
        train = require_usable({"train": train}, skip_unusable=True)[0]["train"]
    train = train.select([row for row, captions in enumerate(train["captions"][:]) if captions])
    seed = settings.get("xe", {}).get("seed", defaults_of(run)["xe"]["seed"])
    train = keep_inputs(train, settings.get("train_inputs"), seed)
    if per_input := settings.get("captions_per_image"):
        train = keep_captions(train, per_input, seed)
    captions = train["captions"][:]
    if asked == "auto":
        asked = settings.get("xe", {}).get("scoring_tokenizer", "auto")
    tokenizer = choose_tokenizer(asked, [caption for own in captions for caption in own])
    is_few = len(rows) < FEW_INPUTS and captions
    return tokenizer, DocumentFrequencies.from_references(captions, tokenizer) if is_few else None
