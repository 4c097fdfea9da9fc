"""The training record: a JSON file that travels with a model, and from which its card is rendered."""

import hashlib
import json
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from model_cards.card import render_card
from modeling_captioning.anonymous import without_names
from modeling_captioning.model_folder import CARD_NAME, RECORD_NAME, FolderModel

RECORD_VERSION = 2  # Version 1 also held the ids of inputs, and the names of the user's files.


def record_of(model: FolderModel) -> dict[str, Any]:
    """The record of a model's training so far."""
    if (content := model.description().get(RECORD_NAME)) is None:
        return {"format_version": RECORD_VERSION, "stages": []}
    return parse_record(content, f"{model.name_or_path}/{RECORD_NAME}")


def parse_record(content: bytes, name: str) -> dict[str, Any]:
    try:
        record = json.loads(content)
        is_newer = record["format_version"] > RECORD_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{name} is damaged ({error}). Copy it again, or delete it.") from error
    if is_newer:
        raise ValueError(f"{name} was written by a newer version of captioner. Upgrade it.")
    return record


def attach_record(model: FolderModel, record: dict[str, Any]) -> None:
    """Gives a model the record and the card that it will be saved with. A record with no stages has no card."""
    record = without_names(record) | {"format_version": RECORD_VERSION}
    content = json.dumps(record, indent=1, default=str)
    card = {CARD_NAME: render_card(record).encode(errors="replace")} if record["stages"] else {}
    model.attach_description({RECORD_NAME: content.encode(), **card})


def checked_columns(record: dict[str, Any]) -> list[str]:
    """Those whose values the model's training captions usually named."""
    return [name for stage in record["stages"][-1:] for name in stage["validation"].get("columns", ())]


def held_out_ids(run: dict[str, Any]) -> set[str]:
    """A record of version 1 names the inputs that its run held out, since its model has no list of seen inputs."""
    return set(run["held_out"]) if isinstance(run.get("held_out"), list) else set()


def portable_id(name: str) -> str:
    """An input's id as a report, or a record of version 1, holds it: a whole path would tell of the machine."""
    path = PurePosixPath(name) if PurePosixPath(name).is_absolute() else PureWindowsPath(name)
    if not path.is_absolute():
        return name
    return f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}/{path.name}"
