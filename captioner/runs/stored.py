"""What a run stores of itself, in run.json and in its record: its resolved settings, and digests of its data.

It goes to the Hub, so it holds no path and no token. A run that is resumed goes on with these settings, whatever the
defaults have become.
"""

import dataclasses
import json
from typing import Any

import xxhash
from datasets import DatasetDict

from captioner.runs.settings import Layer, Settings
from captioner.runs.user_settings import UserSettings, in_sections
from dataset_scripts.checking import input_digests
from dataset_scripts.feature_cache import weights_digest
from modeling_captioning.backbones import portable_name
from modeling_captioning.modeling_base import Captioner

RUN_VERSION = 3
# Arguments that do not change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("hub_", "push_to_hub", "logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm"),
    *("save_", "dataloader_num_workers", "dataloader_p", "ddp_", "use_cpu", "local_rank", "accelerator_config"),
)

StoredRun = dict[str, Any]


def stored_run(settings: Settings, given: UserSettings) -> StoredRun:
    """`given` in it names what the user set, so that leaving one of those out later is noticed."""
    asked = in_sections(given.flags) if given.our_recipe else given.values
    names = [*_flattened(portable(asked)), *([f"recipe {given.our_recipe}"] if given.our_recipe else [])]
    return {"format_version": RUN_VERSION, "settings": portable(dataclasses.asdict(settings)), "given": sorted(names)}


def holds_recipe(run: StoredRun, given: UserSettings) -> bool:
    """Whether the run's settings came from the same one of our recipes, as it was then."""
    return bool(given.our_recipe) and ("given" not in run or f"recipe {given.our_recipe}" in run["given"])


def portable(values: Layer) -> Layer:
    kept = dict(values)
    for stage in kept.keys() & {"text", "xe", "rl"}:
        kept[stage] = {name: value for name, value in kept[stage].items() if not name.startswith(_INCIDENTAL)}
    for name in kept.keys() & {"backbone", "init", "detector", "tag_file", "teacher"}:
        kept[name] = kept[name] and portable_name(kept[name])
    return json.loads(json.dumps(kept, default=str))


def data_digests(data: DatasetDict, start: Captioner) -> dict[str, str]:
    """Of what training reads. Withheld captions and the test split are no part of it."""
    # A new decoder's random weights differ between machines, and follow from the settings anyway.
    digests = {"starting weights": weights_digest(start.network if start.has_feature_statistics else start.encoder)}
    for split, rows in data.items():
        columns = {
            name: rows[name][:]
            for name in ("captions", "model_captions", "objects", "tags", "context", "attributes")
            if name in rows.column_names
        }
        media = {} if split == "text" else {"media files": input_digests(rows["file"][:])}
        for name, values in (media | columns).items():
            digests[f"{split} {name}"] = xxhash.xxh3_64_hexdigest(json.dumps(values).encode())
    return digests


def differences(saved: StoredRun, run: StoredRun) -> list[str]:
    """In words, how the parts that `run` has so far differ from the saved ones."""
    parts = run.keys() - {"format_version", "given"}
    then, now = (_flattened({part: one[part] for part in parts}) for one in (saved, run))
    changes = [
        _difference(name, then.get(name, "not set"), now.get(name, "not set"))
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]
    return changes + [f"{name} was given and now is not" for name in saved.get("given", []) if name not in run["given"]]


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
