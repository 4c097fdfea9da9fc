"""Text files that list the members of a split, one to a line, beside the annotations or in `splits/`."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from dataset_scripts.readers.items import Annotations
from dataset_scripts.tables.names import base_name, is_input_column, some, split_within, stem_of, without_media_suffix
from dataset_scripts.tables.text_files import read_start, read_text

logger = logging.getLogger(__name__)


def apply_split_lists(part: Annotations, annotation_file: Path, encoding: str | None) -> None:
    """Items in no list are left out; but where no list is for training, they are the training set."""
    exact = {_key(item.id) for item in part.items}
    by_base = defaultdict(list)
    for key in exact:
        by_base[base_name(key)].append(key)
    splits_of: dict[str, dict[str, None]] = defaultdict(dict)
    for path, split in _lists(annotation_file):
        if base_name(without_media_suffix(path.stem)) in by_base:
            continue  # the caption of train.jpg, not a list
        if not any(base_name(name) in by_base for name in _names(read_start(path, encoding))) and path.suffix != ".txt":
            continue
        names = _names(read_text(path, encoding))
        matches = [[name] if name in exact else _by_base_name(name, by_base) for name in names]
        if not names:
            logger.warning("%s is empty, so it puts no item in the %s split.", path, split)
        if not any(matches):
            continue
        for keys in matches:
            for key in keys:
                splits_of[key][split] = None
        if unknown := [name for name, keys in zip(names, matches, strict=True) if not keys]:
            logger.info(f"{path}: {len(unknown):,} of its {len(names):,} names are not in {annotation_file.name}.")
    if not splits_of:
        return
    rest = [] if any("train" in splits for splits in splits_of.values()) else ["train"]
    if unlisted := [item.id for item in part.items if _key(item.id) not in splits_of]:
        if rest:
            logger.info(f"{part.source}: no list is for training, so the {len(unlisted):,} unlisted items train.")
        else:
            logger.info(f"{part.source}: left out {len(unlisted):,} in no split list: {some(unlisted, 3)}.")
    part.items = [
        replace(item, split=split, captions=list(item.captions))
        for item in part.items
        for split in splits_of.get(_key(item.id), rest)
    ]


def _names(text: str) -> list[str]:
    names = [_key(name) for line in text.split("\n") if (name := line.strip().strip('"'))]
    has_header = names and is_input_column(names[0])
    return names[1:] if has_header else names


def _by_base_name(name: str, by_base: dict[str, list[str]]) -> list[str]:
    """A list may leave out the folders that the annotations give, or add some."""
    keys = by_base.get(base_name(name), [])
    return keys if len(keys) == 1 and not ("/" in keys[0] and "/" in name) else []


def _key(name: str) -> str:
    return stem_of(name).removeprefix("./")


def _lists(annotation_file: Path) -> list[tuple[Path, str]]:
    folder = annotation_file.parent
    paths = sorted(
        path for pattern in ("*.txt", "*.csv", "splits/*.txt", "splits/*.csv") for path in folder.glob(pattern)
    )
    visible = [path for path in paths if path != annotation_file and not path.name.startswith(".")]
    return [(path, split) for path in visible if (split := split_within(path.stem)) and path.is_file()]
