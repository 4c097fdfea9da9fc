"""What makes two runs the same run. It goes into the training record, so it holds no path and no token."""

import dataclasses
import json
from typing import Any

import xxhash
from datasets import DatasetDict

from captioner.runs.settings import Settings
from dataset_scripts.cache.features import weights_digest
from dataset_scripts.checking import input_digests
from modeling_captioning.backbones import portable_name
from trainers.adapters.base import Adapter

# Arguments that do not change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("hub_", "push_to_hub", "logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm"),
    *("save_", "dataloader_num_workers", "dataloader_p", "ddp_", "use_cpu", "local_rank", "accelerator_config"),
)


def settings_identity(settings: Settings) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    del values["defaults"]
    for stage in ("text", "xe", "rl"):
        values[stage] = {name: value for name, value in values[stage].items() if not name.startswith(_INCIDENTAL)}
    for name in ("backbone", "init", "detector", "tag_file", "teacher"):
        values[name] = values[name] and portable_name(values[name])
    return json.loads(json.dumps(values, default=str))


def data_identity(data: DatasetDict, start: Adapter) -> dict[str, str]:
    """Digests of what training reads. Withheld captions and the test split are no part of it."""
    digests = {"starting weights": weights_digest(start.starting_weights())}
    for split, rows in data.items():
        columns = {
            name: rows[name][:]
            for name in ("captions", "model_captions", "objects", "tags")
            if name in rows.column_names
        }
        media = {} if split == "text" else {"media files": input_digests(rows["file"][:])}
        for name, values in (media | columns).items():
            digests[f"{split} {name}"] = xxhash.xxh3_64_hexdigest(json.dumps(values).encode())
    return digests


def differences(saved: dict[str, Any], given: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """In words, how the given parts of an identity differ from the saved ones."""
    # A setting that did not exist then has its default.
    saved = saved | {"settings": defaults["settings"] | saved["settings"]}
    then, now = _flattened({part: saved[part] for part in given}), _flattened(given)
    return [
        _difference(name, then.get(name, "not set"), now.get(name, "not set"))
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]


def _difference(name: str, then: object, now: object) -> str:
    part, _, name = name.partition(".")
    return f"the {name} have changed" if part == "data" else f"{name} was {then} and is now {now}"


def _flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat
