"""The model that comes with the package, as a start."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from captioner.runs.settings import BUNDLED, DEFAULT_RL, Layer, merged
from captioner.runs.starts.base import Start, motion_defaults, start_file
from captioner.runs.traits import first_captions, follows_form, is_foreign_data
from model_cards.record import record_of
from modeling_captioning import bundled
from modeling_captioning.loading import read_config
from modeling_captioning.model_folder import RECORD_NAME
from modeling_captioning.modeling_base import Captioner

_FEWEST_FOR_RL = 100  # inputs


class BundledStart(Start):
    architecture = "lstm"

    @cached_property
    def saved_config(self) -> dict[str, Any]:
        return read_config(bundled.FOLDER)[1]

    def defaults(self, values: Layer, data: DatasetDict) -> Layer:
        layers = [super().defaults(values, data), motion_defaults(values, data)]
        if _gains_from_rl(values, data):
            layers.append({"objective": DEFAULT_RL})
        if is_foreign_data(data):
            layers.append(start_file("bundled-language"))
        return merged(*layers)

    def read_model(self, source: str | Path) -> Captioner:
        """Its own stages are no part of the user's record, which keeps only their data's credit."""
        if source != BUNDLED:
            return super().read_model(source)
        model = bundled.load_bundled()
        record = record_of(model)
        start = {"name": "the bundled model", "data": [stage["data"] for stage in record["stages"]]}
        fresh = {"format_version": record["format_version"], "stages": [], "start": start}
        model.attach_description({RECORD_NAME: json.dumps(fresh).encode()})
        return model


def _gains_from_rl(values: Layer, data: DatasetDict) -> bool:
    """With fewer inputs, validation could not tell. A form is learnt to the letter by XE, and RL can only spoil it."""
    captioned = sum(map(bool, data["train"]["captions"][:])) if "train" in data else 0
    is_enough = min(captioned, values.get("train_inputs") or captioned) >= _FEWEST_FOR_RL
    return is_enough and not follows_form(first_captions(data["train"]))
