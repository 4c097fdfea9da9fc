"""Finds the item that a prediction is for, whether it is named by its id or by a path to its file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from dataset_scripts.readers.items import Item
from dataset_scripts.tables.names import has_media_suffix, some, without_media_suffix

_COCO_FILE = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")


def match_predictions(
    predictions: Sequence[tuple[str, str]], items: Sequence[Item], source: Path, split: str | None = None
) -> dict[str, str]:
    """Each predicted item's caption, by the item's own id. A name that fits several items means the one in `split`."""
    groups = [[item for item in items if item.split == split], items] if split else [items]
    indexes = [_Index(group) for group in groups]
    captions: dict[str, str] = {}
    unknown, ambiguous, repeated = [], [], []
    for name, caption in predictions:
        found = next(filter(None, (index.find(name) for index in indexes)), [])
        if not found:
            unknown.append(name)
        elif len(found) > 1:
            ambiguous.append(f"{name} ({some([item.id for item in found], 3)})")
        elif found[0].id in captions:
            repeated.append(name)
        else:
            captions[found[0].id] = caption
    examples = some([item.id for item in items[:2]])
    faults = [
        (unknown, "ids that the references lack", f"Remove them, or write ids as the references do ({examples})"),
        (ambiguous, "ids that fit several items", "Write them in full, or choose a --split"),
        (list(dict.fromkeys(repeated)), "repeated ids", "Keep one prediction for each item"),
    ]
    if messages := [f"{fault}: {some(names)}. {remedy}." for names, fault, remedy in faults if names]:
        raise ValueError(f"{source} has {' It has '.join(messages)}")
    return captions


class _Index:
    def __init__(self, items: Sequence[Item]) -> None:
        self._by_id = {item.id: item for item in items}

    def find(self, name: str) -> list[Item]:
        if name in self._by_id:
            return [self._by_id[name]]
        parts = _parts(name)
        stem = without_media_suffix(parts[-1])
        named = self._by_stem.get(stem, [])
        if len(named) > 1 and (same := [item for item in named if Path(item.file).resolve() == Path(name).resolve()]):
            return same
        if fitting := [item for item in named if _fits(parts, item)]:
            return fitting
        coco = _COCO_FILE.fullmatch(stem) if has_media_suffix(name) else None
        return [self._by_id[number]] if coco and (number := str(int(coco[1]))) in self._by_id else []

    @cached_property
    def _by_stem(self) -> dict[str, list[Item]]:
        by_stem = defaultdict(list)
        for item in self._by_id.values():
            for stem in {without_media_suffix(_parts(name)[-1]) for name in (item.id, item.file)}:
                by_stem[stem].append(item)
        return by_stem


def _parts(name: str) -> list[str]:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")] or [name]


def _fits(parts: list[str], item: Item) -> bool:
    """Whatever both spell out must agree: `dogs/1.jpg` is neither `cats/1.jpg` nor `dogs/1.png`."""
    own = _parts(item.id)
    if has_media_suffix(parts[-1]) and has_media_suffix(own[-1]) and parts[-1].lower() != own[-1].lower():
        return False
    return any(
        all(ours == theirs for ours, theirs in zip(parts[-2::-1], other[-2::-1], strict=False))
        for other in (own, _parts(item.file))
    )
