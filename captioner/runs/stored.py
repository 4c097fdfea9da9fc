"""What a run stores of itself, in run.json and in its record: its resolved settings, and digests of its data.

It goes to the Hub, so it holds no path and no token. A run that is resumed goes on with these settings, whatever the
defaults have become. Versions 1 and 2 held only the settings that flags and recipes had set. Version 2 added a snapshot
of all defaults, and first_defaults.json stands for that of version 1.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import xxhash
from datasets import DatasetDict
from safetensors import safe_open

from captioner.runs.settings import BUNDLED, STOCK, Layer, Settings, merged
from captioner.runs.starts.base import chosen_sizes
from captioner.runs.user_settings import UserSettings, in_sections
from dataset_scripts.checking import input_digests
from dataset_scripts.feature_cache import weights_digest
from modeling_captioning.backbones import portable_name
from modeling_captioning.configuration_captioning import merged_options
from modeling_captioning.modeling_base import Captioner
from trainers.arguments import STARTS

RUN_VERSION = 3
# Arguments that do not change the weights, and so may change when a run is resumed.
_INCIDENTAL = (
    *("hub_", "push_to_hub", "logging_", "log_", "report_to", "run_name", "project", "trackio_", "disable_tqdm"),
    *("save_", "dataloader_num_workers", "dataloader_p", "ddp_", "use_cpu", "local_rank", "accelerator_config"),
)

StoredRun = dict[str, Any]

_FIRST_DEFAULTS = Path(__file__).with_name("first_defaults.json")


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


def opened(run: StoredRun, folder: Path | None = None, is_study: bool = False) -> StoredRun:
    """The run in today's format. `folder` holds its checkpoints."""
    if (version := run.get("format_version", 1)) not in range(1, RUN_VERSION + 1):
        raise ValueError(f"{folder or 'The repository'} holds a run of another version of captioner. Upgrade it.")
    values = run["settings"] if version == RUN_VERSION else _resolved(run, folder, is_study)
    known = {entry.name for entry in dataclasses.fields(Settings)}
    # A setting that did not exist then gets its default, unless that would change the run's weights.
    values = {"checks_facts": False, **values}
    settings = Settings(**{name: value for name, value in values.items() if name in known})
    return run | {"settings": portable(dataclasses.asdict(settings))}


def _resolved(run: StoredRun, folder: Path | None, is_study: bool) -> Layer:
    defaults, then = json.loads(_FIRST_DEFAULTS.read_bytes()) | (run.get("defaults") or {}), run["settings"]
    is_stock, init = then["model"] == STOCK, then["init"]
    is_lora = then["lora_rank"] or (is_stock and _trains_adapters(folder))
    column = STARTS.index("lora" if is_lora else "pretrained" if is_stock else "scratch")
    base: Layer = {"uncaptioned": 0, "tracks_inputs": False}
    for stage in ("xe", "rl"):
        values = {name: value[column] if isinstance(value, list) else value for name, value in defaults[stage].items()}
        base[stage] = {name: value for name, value in values.items() if value is not None}
        if not is_stock:
            rule = dict(defaults["epochs"]["adapting" if stage == "xe" and then.get("adapts") else stage])
            epochs = rule.pop("fewest_epochs", values["num_train_epochs"])
            base[stage] |= rule | {"num_train_epochs": epochs}
    if not init:
        model = defaults["models"].get(then["model"], {})
        base["architecture"] = chosen_sizes(model.get("architecture", {}), stored_features=not then["backbone"])
        layers = [model.get("decoding", {}), _ban_on_repeats(folder) if model.get("bans_repeats") else {}]
        options = merged_options([*layers, then["decoding"]])
        then = then | {"decoding": {name: options[name] for layer in (*layers, then["decoding"]) for name in layer}}
    was_rl_alone = init not in (None, BUNDLED) and then["objective"] != "xe" and "num_train_epochs" not in then["xe"]
    # A run that cross-validated had no validation data of its own.
    folds = None if init == BUNDLED and "validation captions" not in run["data"] and not is_study else 1
    return merged(base, then, {"folds": folds, "xe": {"num_train_epochs": 0} if was_rl_alone and not is_study else {}})


def _ban_on_repeats(folder: Path | None) -> Layer:
    """The first release worked MLAIC's out from the data. Any model that the run has saved holds it."""
    saved = next(folder.rglob("generation_config.json"), None) if folder else None
    return {"no_repeat_ngram_size": json.loads(saved.read_bytes()).get("no_repeat_ngram_size", 0)} if saved else {}


def _trains_adapters(folder: Path | None) -> bool:
    """A start that came with LoRA adapters needed no rank. The names of its trained weights tell."""
    weights = next(folder.rglob("trained_weights.safetensors"), None) if folder else None
    if weights is None:
        return bool(folder and any(folder.rglob("adapter_config.json")))
    with safe_open(weights, "np") as stored:
        return any("lora_" in name for name in stored.keys())  # noqa: SIM118 (it is no mapping)
