"""Finds the item that a prediction is for, whether it is named by its id or by a path to its file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from dataset_scripts.readers.items import Item
from dataset_scripts.tables.names import has_media_suffix, some, without_media_suffix

_COCO_FILE = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")
_NAMED = 3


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
            ambiguous.append(f"{name} ({some([item.id for item in found])})")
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
        self._namesakes: dict[str, _Namesakes] = {}

    def find(self, name: str) -> list[Item]:
        """Of a name that fits many items, only the first few."""
        if name in self._by_id:
            return [self._by_id[name]]
        stem = without_media_suffix(_parts(name)[-1])
        if stem not in self._namesakes:
            self._namesakes[stem] = _Namesakes(stem, self._by_stem.get(stem, []))
        if fitting := self._namesakes[stem].find(name):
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


class _Namesakes:
    """Items whose files share a name, as thousands may share `front.png`.

    Whatever both spell out must agree: `dogs/1.jpg` is neither `cats/1.jpg` nor `dogs/1.png`.
    """

    def __init__(self, stem: str, items: list[Item]) -> None:
        self._by_real_path: dict[str, list[Item]] = defaultdict(list)
        self._by_folders: dict[tuple[str, ...], list[Item]] = defaultdict(list)
        self._by_last_folders: dict[tuple[str, ...], list[Item]] = defaultdict(list)
        self._suffixes: set[str] = set()
        for item in items:
            if len(items) > 1:
                self._by_real_path[os.path.realpath(item.file)].append(item)
            self._suffixes.add(suffix := _suffix(item.id))
            for *folders, last in map(_parts, (item.id, item.file)):
                if without_media_suffix(last) == stem:
                    self._by_folders[suffix, *folders].append(item)
                    for start in range(len(folders) + 1):
                        self._by_last_folders[suffix, *folders[start:]].append(item)

    def find(self, name: str) -> list[Item]:
        if self._by_real_path and (same := self._by_real_path.get(os.path.realpath(name))):
            return same[:_NAMED]
        folders, groups = _parts(name)[:-1], []
        for suffix in sorted({_suffix(name), ""} if _suffix(name) else self._suffixes):
            groups.append(self._by_last_folders.get((suffix, *folders), []))
            groups += [self._by_folders.get((suffix, *folders[start:]), []) for start in range(len(folders) + 1)]
        # An item stands in a group twice at most: by its id, and by its file.
        return list({item.id: item for group in groups for item in group[: 2 * _NAMED]}.values())[:_NAMED]


def _parts(name: str) -> list[str]:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")] or [name]


def _suffix(name: str) -> str:
    return name.removeprefix(without_media_suffix(name)).lower()
