"""Expands the paths given to `captioner caption` into the inputs to caption."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from dataset_scripts.readers.columns import files_in, id_column_for
from dataset_scripts.readers.feature_column import with_feature_column
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.media_search import by_products
from dataset_scripts.stored_features.locators import Locator, is_locator, parse_locator
from dataset_scripts.stored_features.matching import FeatureIndex
from dataset_scripts.tables.arrow import read_dataset, stored_picture
from dataset_scripts.tables.table import Table
from modeling_captioning.media import MEDIA_SUFFIXES
from modeling_captioning.media_clips import natural_order
from modeling_captioning.media_streams import is_url


def paths_in(given: Any) -> list[str]:
    """Pictures that are in memory, or embedded in a data set, get a file in the cache."""
    if isinstance(given, Mapping):
        return [path for split in given.values() for path in paths_in(split)]
    if hasattr(given, "column_names"):
        return _inputs_of(read_dataset(given, "the data set"))
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if strays := [one for one in listed if not isinstance(one, str | os.PathLike | Image.Image)]:
        raise ValueError(f"Cannot caption this {type(strays[0]).__name__}. Give paths, or use captioner.pipeline().")
    return [stored_picture(one) if isinstance(one, Image.Image) else os.fspath(one) for one in listed]


def with_facts(inputs: dict[str, str], columns: Sequence[str], for_all: dict[str, Any], given: Any) -> dict[str, Any]:
    """Each file with the facts that a model needs: those `for_all`, over its row's if a data set was `given`."""
    if unknown := for_all.keys() - set(columns):
        raise ValueError(f"This model was not trained with the fact {min(unknown)!r}. Leave it out of --context.")
    if not columns:
        return inputs
    facts = dict.fromkeys(inputs, for_all)
    if hasattr(given, "column_names") and not isinstance(given, Mapping):
        rows = given.select_columns([name for name in ("context", *columns) if name in given.column_names])
        pairs = [
            (file, {**(row.get("context") or row), **for_all}) for file, row in zip(paths_in(given), rows, strict=False)
        ]
        facts |= dict(pairs)
        if twice := [file for file, own in pairs if own != facts[file]]:
            raise ValueError(f"{twice[0]} comes with different facts in two rows. Use captioner.pipeline() for those.")
    if missing := [name for own in facts.values() for name in columns if name not in own]:
        raise ValueError(
            f"This model needs facts about each picture. Give a table that has the column {missing[0]!r} as --data, or "
            f"--context {missing[0]}=VALUE."
        )
    return {name: {"file": file, "context": facts[name]} for name, file in inputs.items()}


def _inputs_of(table: Table) -> list[str]:
    column = with_feature_column(table, ReadOptions(), Path.cwd()).file_column
    if column is None:
        return files_in(table)
    ids = id_column_for(table, column, table.columns)
    return [
        str(Locator(str(row[ids] if ids else number), Path(row[column].path if row[column] else ""), is_own_file=True))
        for number, row in enumerate(table.rows)
    ]


def stored_inputs(given: Sequence[str], features: Sequence[str]) -> dict[str, str]:
    """Where the features of each id are. Empty if the inputs are files."""
    located = [parse_locator(one) for one in dict.fromkeys(given) if is_locator(one)]
    if features:
        index = FeatureIndex(features)
        if given:
            return {name: str(index.find([name])) for name in given}
        located = index.locators
    inputs = {locator.id: str(locator) for locator in located}
    if len(inputs) < len(located):
        twice = Counter(locator.id for locator in located).most_common(1)[0][0]
        raise ValueError(f"Several stored features have the id {twice!r}. Caption one file or split at a time.")
    return inputs


def find_inputs(
    paths: Sequence[str], report: Callable[[str], None], frames: bool, recursive: bool, leave_out: Path | None
) -> list[str]:
    """Each input once, spelt as it was given. Anything but a folder is kept, for the reader to judge."""
    inputs: dict[str, str] = {}
    for path in paths:
        if frames or not path or is_url(path) or not os.path.isdir(path):  # noqa: PTH112 (raises for no name)
            found = [path]
        else:
            found = _without_by_products(path, _walk(Path(path), report, recursive, leave_out and leave_out.resolve()))
            if not found:
                report(f"{path}: the folder holds no pictures or clips; check the path and the files' suffixes")
        for file in found:
            inputs.setdefault(identity(file), file)
    return list(inputs.values())


def _without_by_products(folder: str, files: Iterable[str]) -> list[str]:
    names = {file: str(Path(file).relative_to(folder)) for file in files}
    passed_over = by_products(folder, list(names.values()))
    return [file for file, name in names.items() if name not in passed_over]


def identity(file: str) -> str:
    """The same for every spelling of a path. A link to a file is an input of its own."""
    if is_url(file):
        return file
    path = Path(file)
    return os.path.realpath(path) if path.name in ("", "..") else str(Path(os.path.realpath(path.parent), path.name))


def _walk(folder: Path, report: Callable[[str], None], recursive: bool, leave_out: Path | None) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        report(f"{error.filename}: the folder cannot be listed ({error.strerror}); check its permissions")

    def visible(names: list[str]) -> list[str]:
        return sorted((name for name in names if not name.startswith(".")), key=natural_order)

    for parent, folders, files in os.walk(folder, onerror=unreadable):
        folders[:] = [name for name in visible(folders) if recursive and Path(parent, name).resolve() != leave_out]
        yield from (str(Path(parent, name)) for name in visible(files) if Path(name).suffix.lower() in MEDIA_SUFFIXES)
