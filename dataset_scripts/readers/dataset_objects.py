"""`datasets` objects, passed from Python or saved to a folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.readers.chat import is_chat, read_chats
from dataset_scripts.readers.items import Credit, Part, ReadOptions
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.tables.arrow import read_dataset
from dataset_scripts.tables.names import some, split_named, split_within

logger = logging.getLogger(__name__)


def read_saved(folder: Path, options: ReadOptions) -> list[Part]:
    import datasets

    return read_datasets(datasets.load_from_disk(str(folder)), str(folder), options, folder)


def read_datasets(data: Any, source: str, options: ReadOptions, folder: Path) -> list[Part]:
    import datasets

    named = data if isinstance(data, Mapping) else {"train": data}
    if not named or not all(isinstance(dataset, datasets.Dataset) for dataset in named.values()):
        raise ValueError(
            f"Cannot load captions from this {type(data).__name__}. Pass a path, a Hub id, or a datasets.Dataset or "
            "DatasetDict that is not streamed; Dataset.from_list and Dataset.from_pandas make one."
        )
    splits = {name: split_named(str(name)) or split_within(str(name)) for name in named}
    if len(named) > 1 and (unknown := [str(name) for name, split in splits.items() if not split]):
        if len(unknown) == len(named):
            raise ValueError(f"{source} has the splits {some(unknown)}. Rename them train, validation and test.")
        logger.warning("%s: left out the splits %s, which are not train, validation or test.", source, some(unknown))
    if len(named) > 1 and options.split_column is None:
        # Unless asked for, a split column decides only in a data set that was published as one split.
        options = replace(options, split_column="none")
    parts = []
    for name, dataset in named.items():
        if len(dataset) and (splits[name] or len(named) == 1):
            table = read_dataset(dataset, f"{source}, split {name}")
            part = (read_chats if is_chat(table, options) else read_rows)(table, options, folder)
            for item in part.items:
                item.split = item.split or splits[name]
            info = dataset.info
            own_name = "" if info.dataset_name == info.builder_name else info.dataset_name
            part.credit = Credit(own_name or "", info.citation, info.license, info.homepage)
            parts.append(part)
    if not parts:
        raise ValueError(f"{source} has no rows. It needs a picture or clip and a caption in each.")
    return parts
