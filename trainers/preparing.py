"""What a model takes from its training rows before the first step, and what it remembers of them."""

import logging
import math

import torch
from torch import Tensor

from dataset_scripts.fingerprints import SeenInputs
from model_cards.record import record_of
from modeling_captioning.confidence import NgramFrequencies
from modeling_captioning.devices import FEATURES_ADVICE
from modeling_captioning.model_folder import CALIBRATION_NAME, NGRAMS_NAME, SEEN_NAME
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.pipeline_captioning import BatchLimit
from trainers.rows import Rows, evenly

logger = logging.getLogger(__name__)

_NGRAM_INPUTS = 20000
# Vectors from which feature statistics are estimated; from pixels, inputs.
_STATISTICS_VECTORS = 16384
_STATISTICS_PIXEL_INPUTS = 128


def prepare_for_training(model: Captioner, rows: Rows) -> None:
    """Gives a new model the statistics of its training features and captions."""
    for column in model.task_names().keys() - set(rows.dataset.column_names):
        remedy = "add_supertags" if column == "tags" else "add_objects"
        logger.warning("The data has no %s, so that task is not trained. captioner.%s adds them.", column, remedy)
    model.decoding()  # Refuses what cannot decode, before any step.
    model.prepare_for_training(rows)
    model.attach(CALIBRATION_NAME, None)  # It is for the weights as they were.
    if NGRAMS_NAME not in model.files and any(rows.captions):
        chosen = range(0, len(rows), math.ceil(len(rows) / _NGRAM_INPUTS))
        model.attach(NGRAMS_NAME, NgramFrequencies.count(list(map(rows.token_ids, chosen))).to_bytes())
    if not model.has_feature_statistics:
        _fit_standardizer(model, rows)


@torch.no_grad()
def _fit_standardizer(model: Captioner, rows: Rows) -> None:
    config = model.config
    if rows.decodes_media:
        count = _STATISTICS_PIXEL_INPUTS
    else:
        count = _STATISTICS_VECTORS // (rows.inputs([0])["features"].shape[1] if config.attends else 1)

    def vectors_in(part: list[int]) -> Tensor:
        inputs = model.encoded(rows.inputs(part))
        features, mask = model.as_decoder_reads(inputs["features"], inputs.get("feature_mask"))
        features = features[..., : config.feature_size]
        return features.flatten(0, -2) if mask is None else features[mask]

    limit = BatchLimit("Computing features", FEATURES_ADVICE, size=32)
    model.standardizer.fit(torch.cat(limit.map(vectors_in, evenly(len(rows), max(count, 32)))))


def seen_by(model: Captioner) -> SeenInputs:
    """The inputs that the model has met, in this run and in all before it."""
    if content := model.files.get(SEEN_NAME):
        return SeenInputs.from_bytes(content)
    return SeenInputs(is_complete=not record_of(model)["stages"])


def attach_seen(model: Captioner, seen: SeenInputs) -> None:
    model.attach(SEEN_NAME, seen.to_bytes())
