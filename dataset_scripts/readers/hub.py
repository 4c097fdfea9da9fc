"""`datasets` objects: passed from Python, saved to a folder, or on the Hub."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dataset_scripts.arrow_tables import read_dataset
from dataset_scripts.items import Credit, Part, ReadOptions
from dataset_scripts.names import has_media_suffix, some, split_named, split_within
from dataset_scripts.readers.rows import read_rows

logger = logging.getLogger(__name__)


def is_hub_id(source: str) -> bool:
    """A mistyped local path should not be sent to the Hub."""
    is_file_name = has_media_suffix(source) or re.search(r"\.(csv|tsv|txt|jsonl?|parquet|xlsx?|token)$", source.lower())
    is_in_local_folder = Path(source.partition("/")[0]).is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)) and not (is_file_name or is_in_local_folder)


def read_hub(name: str, options: ReadOptions) -> list[Part]:
    import datasets

    try:
        data = datasets.load_dataset(name, options.data_config)
    except Exception as error:  # the loaders behind it raise every kind
        raise ValueError(
            f"{name} is not a file or folder here, and could not be loaded from the Hub: {error.__cause__ or error} "
            "Check the name and the connection; log in for a private data set; choose a subset with --data-config."
        ) from error
    parts = read_datasets(data, name, options, Path.cwd())
    for part in parts:
        part.credit = Credit(name, part.credit.citation, part.credit.license, part.credit.homepage)
    return parts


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
    parts = []
    for name, dataset in named.items():
        if len(dataset) and (splits[name] or len(named) == 1):
            part = read_rows(read_dataset(dataset, f"{source}, split {name}"), options, folder)
            # A split column decides only in a data set that was published as one split.
            for item in part.items:
                item.split = (item.split if len(named) == 1 else None) or splits[name]
            info = dataset.info
            own_name = "" if info.dataset_name == info.builder_name else info.dataset_name
            part.credit = Credit(own_name or "", info.citation, info.license, info.homepage)
            parts.append(part)
    if not parts:
        raise ValueError(f"{source} has no rows. It needs a picture or clip and a caption in each.")
    return parts
