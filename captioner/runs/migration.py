"""Opens a run that an earlier release stored.

Versions 1 and 2 held only the settings that flags and recipes had set. Version 2 added a snapshot of all defaults, and
first_defaults.json stands for that of version 1.
"""

import dataclasses
import json
from pathlib import Path

from safetensors import safe_open

from captioner.runs.settings import BUNDLED, STOCK, Layer, Settings, merged
from captioner.runs.starts.base import chosen_sizes
from captioner.runs.stored import RUN_VERSION, StoredRun, portable
from modeling_captioning.configuration_captioning import merged_options
from trainers.arguments import STARTS

_FIRST_DEFAULTS = Path(__file__).with_name("first_defaults.json")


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
