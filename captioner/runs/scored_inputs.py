"""Picks the inputs on which a model is scored: those that it has not learnt from.

The test split is scored, or else the validation split, less what the model has learnt from; `seen_inputs_left_out`
counts those. Data with no splits is scored on the pictures that are new to the model. A run's own training data is
scored on its hold-out, or on its out-of-fold captions; `--split validation` asks for those where old and new pictures
are mixed. An official split of MS COCO, Flickr8k, Flickr30k, UCM captions, MSR-VTT, MSVD or TGIF stays whole, as any
does with `--whole-split`, and `seen_inputs_included` then stands beside the score.
"""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset, DatasetDict

from caption_metrics import DocumentFrequencies
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.data import SUBSET_SEED
from captioner.runs.validation_inputs import validated_before
from dataset_scripts.checking import problems_of, require_usable
from dataset_scripts.fingerprints import FINGERPRINT, SeenInputs, copies_in, fingerprints_of, has_copy_in, prints_of
from dataset_scripts.readers.format import is_official_split
from dataset_scripts.selection import keep_captions, keep_inputs, rows_where, with_copies_grouped
from dataset_scripts.tables.names import split_named
from modeling_captioning.confidence import Signals
from trainers.rows import with_captions
from trainers.validation import FEW_INPUTS

logger = logging.getLogger(__name__)

_FIRST_SEED = 42  # A run of release 0.1 stored its seed only if that was another.
OUT_OF_FOLD = "out-of-fold"
LEFT_OUT, INCLUDED = "seen_inputs_left_out", "seen_inputs_included"

# It describes every training picture, so it stays in the run's folder and is never pushed.
OUT_OF_FOLD_NAME = "out_of_fold.json"
OUT_OF_FOLD_VERSION = 1


@dataclass(frozen=True)
class OutOfFold:
    """A cross-validated run's caption of each input, by the fold's model that had not learnt from it."""

    prints: np.ndarray
    captions: list[str]
    captions_before: list[str]  # The starting model's.
    signals: Signals

    def matched(self, prints: np.ndarray) -> tuple[list[int], Self]:
        """The places in `prints` that have a caption here, and those captions. Each caption serves once."""
        rows: dict[int, int] = {}  # By entry.
        for row, entries in enumerate(copies_in(prints, self.prints)):
            free = [entry for entry in entries.tolist() if entry not in rows]
            if free:
                rows[max(free, key=lambda entry: self.prints[entry]["digest"] == prints[row]["digest"])] = row
        kept = list(rows)
        captions, before = ([texts[entry] for entry in kept] for texts in (self.captions, self.captions_before))
        signals = Signals(*(signal[kept] for signal in self.signals))
        return list(rows.values()), type(self)(self.prints[kept], captions, before, signals)

    def save(self, folder: Path) -> None:
        content = {
            "format_version": OUT_OF_FOLD_VERSION,
            "fingerprints": [one.tobytes().hex() for one in self.prints],
            "captions": self.captions,
            "captions_before": self.captions_before,
            "signals": {name: signal.tolist() for name, signal in self.signals._asdict().items()},
        }
        (folder / OUT_OF_FOLD_NAME).write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (path := folder / OUT_OF_FOLD_NAME).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= OUT_OF_FOLD_VERSION:
                prints = np.frombuffer(bytes.fromhex("".join(stored["fingerprints"])), FINGERPRINT)
                signals = Signals(**{name: torch.tensor(values) for name, values in stored["signals"].items()})
                return cls(prints, stored["captions"], stored["captions_before"], signals)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}). Copy it again.") from error
        raise ValueError(f"{path} was written by a newer version of captioner. Upgrade it.")


@dataclass(frozen=True)
class ScoredModel:
    name: str  # A folder, if it has out-of-fold captions.
    seen: SeenInputs
    record: dict[str, Any]

    @property
    def run(self) -> dict[str, Any]:
        return self.record.get("run", {})


@dataclass(frozen=True)
class Request:
    split: str | None = None
    max_inputs: int | None = None
    skip_unusable: bool = False
    whole_split: bool = False
    needs_references: bool = True  # If there are any, inputs without one are left out.
    writes_predictions: bool = False  # Then a split with no captions is as good as any.


@dataclass
class ScoredInputs:
    """`counts` stand beside the score. `train` is what the data has to learn from, if anything."""

    split: str
    rows: Dataset
    train: Dataset | None = None
    skipped: int = 0
    counts: dict[str, int] = field(default_factory=lambda: {LEFT_OUT: 0})
    out_of_fold: OutOfFold | None = None


def choose_inputs(data: DatasetDict, source: str, model: ScoredModel, request: Request) -> ScoredInputs:
    asked = request.split and (split_named(request.split) or request.split)
    offered = [name for name in ("test", "validation") if name in data]
    if not request.writes_predictions:
        offered.sort(key=lambda name: not any(data[name]["captions"][:]))
    split = asked or next(iter(offered), None)
    if split and split in data and (split != "train" or "validation" in data):
        return _own_split(data, split, model, request)
    # Inputs that training held out are in `train`, and so is all of a folder that has no splits.
    if "train" in data and (split in (None, "train", "validation") or (split == "test" and len(data) == 1)):
        return _among_training_rows(data["train"], source, split, model, request)
    raise ValueError(f"{source} has no {split} split. Give --split one of {', '.join(data)}.")


def _own_split(data: DatasetDict, split: str, model: ScoredModel, request: Request) -> ScoredInputs:
    is_official = not request.max_inputs and is_official_split(data[split].info.dataset_name, len(data[split]))
    rows, skipped = _usable(keep_inputs(data[split], request.max_inputs, SUBSET_SEED), split, request)
    is_seen = model.seen.has_learnt(rows)
    if split != "train" and "train" in data and not (model.seen.is_complete and model.record["stages"]):
        # Nothing says what this model has learnt from, so it may well be these.
        files = data["train"]["file"][:]
        unusable = {problem.file for problem in problems_of(files)}
        is_seen |= has_copy_in(prints_of(rows), fingerprints_of([file for file in files if file not in unusable]))
    is_whole = request.whole_split or is_official or split == "train" or not _is_scored(rows, request)
    rows, counts = leave_out_seen(rows, is_seen, split, is_whole)
    return ScoredInputs(split, rows, data.get("train"), skipped, counts)


def leave_out_seen(rows: Dataset, is_seen: np.ndarray, split: str, is_whole: bool) -> tuple[Dataset, dict[str, int]]:
    """The rows to score, and the counts that stand beside their score."""
    seen = int(is_seen.sum())
    news = f"{seen:,} of the {len(rows):,} {split} inputs are training inputs, or copies of them"
    if is_whole:
        if seen:
            logger.warning("%s. They are scored too, which flatters the model.", news)
        return rows, {LEFT_OUT: 0, INCLUDED: seen}
    if seen == len(rows):
        raise ValueError(f"{news}, so none is left to score. Give other pictures, or add --whole-split.")
    if seen:
        logger.info("%s, and are left out.", news)
    return rows_where(rows, ~is_seen), {LEFT_OUT: seen}


def _among_training_rows(
    train: Dataset, source: str, split: str | None, model: ScoredModel, request: Request
) -> ScoredInputs:
    rows, skipped = _usable(train, "train", request)
    if _is_scored(rows, request) and not request.whole_split and split != "train":
        rows = with_copies_grouped(rows)
    is_learnt, is_held_out = model.seen.has_learnt(rows), validated_before(rows, model.seen, model.run)
    is_new = ~is_learnt & ~is_held_out
    if split is None and (request.whole_split or (model.seen.is_complete and is_new.sum() >= min(2, len(rows)))):
        split = "test"

    if split == "train":
        kept = keep_inputs(
            rows if request.whole_split else rows_where(rows, ~is_held_out), request.max_inputs, SUBSET_SEED
        )
        if not len(kept):
            raise ValueError(f"Training held out all of {source}. Leave out --split train.")
        kept, counts = leave_out_seen(kept, model.seen.has_learnt(kept), "train", is_whole=True)
        return ScoredInputs("train", kept, kept, skipped, counts)
    if split == "test":
        is_whole = request.whole_split or not _is_scored(rows, request)
        kept, counts = leave_out_seen(rows, ~is_new, "test", is_whole)
        learnt = rows_where(rows, is_learnt) or None
        return ScoredInputs("test", keep_inputs(kept, request.max_inputs, SUBSET_SEED), learnt, skipped, counts)

    out_of_fold = OutOfFold.load(Path(model.name)) if model.name else None
    if out_of_fold and (places := out_of_fold.matched(prints_of(rows))[0]):
        kept = keep_inputs(rows.select(places), request.max_inputs, SUBSET_SEED)
        logger.info(
            "%s has learnt from these inputs, so their out-of-fold captions are scored: each was written during "
            "cross-validation, by a model that had not.",
            model.name,
        )
        counts = {LEFT_OUT: int(is_learnt.sum()) - len(places)}
        return ScoredInputs(OUT_OF_FOLD, kept, rows, skipped, counts, out_of_fold.matched(prints_of(kept))[1])
    if is_held_out.any():
        logger.info("Scoring the %d inputs that training held out.", is_held_out.sum())
        kept = keep_inputs(rows_where(rows, is_held_out), request.max_inputs, SUBSET_SEED)
        others = rows_where(rows, ~is_held_out) or None
        return ScoredInputs("validation", kept, others, skipped, {LEFT_OUT: int(is_learnt.sum())})
    raise ValueError(_nothing_to_score(source, model, has_new=bool(is_new.any())))


def _nothing_to_score(source: str, model: ScoredModel, has_new: bool) -> str:
    name = model.name or "the model"
    if not model.seen.is_complete:
        return (
            f"{source} has no test or validation split, and {name} keeps no full list of what it has learnt from. "
            "If these are new pictures, add --split test; if they are its training data, --split train."
        )
    if has_new:
        return f"{source} has no inputs that validated {name}. To score those that are new to it, add --split test."
    return (
        f"{name} has learnt from all of {source}, and has no out-of-fold captions of it. Give other pictures; or, to "
        "score training data, add --split train."
    )


def _usable(rows: Dataset, split: str, request: Request) -> tuple[Dataset, int]:
    usable, skipped = require_usable(DatasetDict({split: rows}), request.skip_unusable)
    rows = usable[split]
    return with_captions(rows, split) if request.needs_references and any(rows["captions"][:]) else rows, skipped[split]


def _is_scored(rows: Dataset, request: Request) -> bool:
    """Predictions that are only written must cover every input."""
    return not request.needs_references or any(rows["captions"][:])


def as_trained_on(train: Dataset, run: dict[str, Any]) -> Dataset:
    """The inputs and captions of a training split that a recorded run kept."""
    settings = run.get("settings", {})
    if any(run.get("skipped", {}).values()):
        train = require_usable({"train": train}, skip_unusable=True)[0]["train"]
    train = train.select([row for row, captions in enumerate(train["captions"][:]) if captions])
    seed = settings.get("xe", {}).get("seed", _FIRST_SEED)
    train = keep_inputs(train, settings.get("train_inputs"), seed)
    per_input = settings.get("captions_per_image")
    return keep_captions(train, per_input, seed) if per_input else train


def validation_scoring(
    rows: Dataset, train: Dataset, run: dict[str, Any], asked: str = "auto"
) -> tuple[str, DocumentFrequencies | None]:
    """The tokenizer and document frequencies with which training scored these validation inputs."""
    captions = as_trained_on(train, run)["captions"][:]
    if asked == "auto":
        asked = run.get("settings", {}).get("xe", {}).get("scoring_tokenizer", "auto")
    tokenizer = choose_tokenizer(asked, [caption for texts in captions for caption in texts])
    is_few = len(rows) < FEW_INPUTS and captions
    return tokenizer, DocumentFrequencies.from_references(captions, tokenizer) if is_few else None
