"""A model's own captions of uncaptioned inputs, and which of them are fit to learn from."""

from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from trainers.adapters.base import Tensors
from trainers.calibration import in_batches
from trainers.text.bridge import TextBridge
from trainers.text.preparation import bridge_of

_CANDIDATES, _KEPT_SHARE = 12, 0.75


def label_surest(adapter: Any, inputs: Dataset) -> tuple[Dataset, list[str]]:
    """The inputs whose captions the model is surest of, and those captions."""
    model, bridge = adapter.model, bridge_of(adapter.model)

    def label(batch: Tensors) -> tuple[Tensor, list[str]]:
        if bridge is not None:
            return _best_matches(adapter, bridge, batch["features"])
        output = model.generate(**batch, num_return_sequences=1, return_dict_in_generate=True)
        return output.sequences_scores.cpu(), adapter.processor.texts(output.sequences)

    sureness, parts = zip(*in_batches(adapter, adapter.encode(inputs), range(len(inputs)), label), strict=True)
    captions = [text for part in parts for text in part]
    surest = torch.cat(sureness).argsort(descending=True, stable=True)[: round(_KEPT_SHARE * len(inputs))]
    kept = [row for row in sorted(surest.tolist()) if captions[row].strip()]
    return inputs.select(kept), [captions[row] for row in kept]


def _best_matches(adapter: Any, bridge: TextBridge, features: Tensor) -> tuple[Tensor, list[str]]:
    """Of each input's beams, the one whose words the backbone finds most like it.

    A model learns little from the captions that it would write anyway. This choice brings in what SigLIP knows.
    """
    model = adapter.model
    search = {"num_beams": _CANDIDATES, "num_return_sequences": _CANDIDATES, "consensus_samples": 0}
    output = model.generate(features=features, **search, return_dict_in_generate=True)
    centre = model.standardizer.mean.float().cpu()
    expected = bridge.expected([[tokens] for tokens in output.sequences.tolist()]).unflatten(0, (-1, _CANDIDATES))
    matches = torch.cosine_similarity(expected - centre, features.float().cpu()[:, None] - centre, dim=2)
    best = matches.masked_fill(output.sequences_scores.cpu().view_as(matches).isinf(), -1).max(1)
    chosen = output.sequences.cpu().unflatten(0, (-1, _CANDIDATES))[torch.arange(len(matches)), best.indices]
    return best.values, adapter.processor.texts(chosen)
