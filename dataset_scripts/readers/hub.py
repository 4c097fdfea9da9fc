"""Data sets on the Hugging Face Hub, and `datasets` objects that come from Python or were saved to a folder."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.cache import given_cache_dir
from dataset_scripts.readers.columns import EVERY_LANGUAGE
from dataset_scripts.readers.folders import read_folder
from dataset_scripts.readers.items import Annotations, Credit, ReadOptions
from dataset_scripts.readers.nested_tables import is_chat, read_chats
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.tables.arrow import read_dataset
from dataset_scripts.tables.names import has_media_suffix, some, split_named, split_within
from dataset_scripts.tables.table import as_list

logger = logging.getLogger(__name__)

_PACKED = (".parquet", ".arrow", ".tar")
_TABLE = re.compile(r"(?<!dataset_info)(?<!dataset_infos)\.(csv|tsv|jsonl?|xlsx)$")


def is_hub_id(source: str) -> bool:
    """A mistyped local path should not be sent to the Hub."""
    is_file_name = has_media_suffix(source) or re.search(r"\.(csv|tsv|txt|jsonl?|parquet|xlsx?|token)$", source.lower())
    is_in_local_folder = Path(source.partition("/")[0]).is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)) and not (is_file_name or is_in_local_folder)


def read_hub(name: str, options: ReadOptions) -> tuple[list[Annotations], Path | None]:
    """The parts, and the local copy of the repository if one was made.

    Loose files are read as a local folder would be: `datasets` knows fewer layouts, and reads the id 007 as 7.
    """
    from datasets import load_dataset
    from huggingface_hub import snapshot_download

    with _explained(name):
        files, card = _describe(name)
        subsets = [config["config_name"] for config in card.get("configs") or ()] or ["default"]
        # With one subset, another name can only be of a language.
        subset = options.data_config if len(subsets) > 1 or options.data_config in subsets else None
        has_zip = any(file.endswith(".zip") for file in files)
        is_packed = subset or card.get("configs") or any(file.endswith(_PACKED) for file in files)
        is_packed = is_packed or (has_zip and not any(map(_TABLE.search, files)))  # Beside a table, a zip holds media.
        data = load_dataset(name, subset, cache_dir=given_cache_dir()) if is_packed else None
    if subset:
        options = replace(options, data_config=EVERY_LANGUAGE)
    parts = read_datasets(data, name, options, Path.cwd()) if is_packed else []
    names_files = any(not Path(item.file).is_absolute() for part in parts for item in part.items[:1])
    folder = None
    if not is_packed or (names_files and not options.media and (has_zip or any(map(has_media_suffix, files)))):
        with _explained(name):
            folder = Path(snapshot_download(name, repo_type="dataset", cache_dir=given_cache_dir())).absolute()
        parts = [replace(part, folder=folder) for part in parts] or read_folder(folder, options)
    terms = ", ".join(map(str, as_list(card.get("license") or "")))
    for part in parts:
        part.subset = subset
        part.credit = replace(part.credit, name=name, license=terms or part.credit.license)
    return parts, folder


def _describe(name: str) -> tuple[list[str], dict]:
    """The repository's files and the metadata of its card; without a connection, those of the cached copy."""
    from huggingface_hub import DatasetCard, HfApi, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        info = HfApi().dataset_info(name, timeout=30)
    except HfHubHTTPError:
        raise
    except Exception as unreachable:
        try:
            stored: dict = {"local_files_only": True, "cache_dir": given_cache_dir()}
            folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns="README.md", **stored))
        except OSError:
            raise unreachable from None
        card = DatasetCard.load(folder / "README.md").data if (folder / "README.md").is_file() else None
        return [path.name for path in folder.rglob("*")], card.to_dict() if card else {}
    return [file.rfilename for file in info.siblings or ()], info.card_data.to_dict() if info.card_data else {}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client and the loaders behind `datasets` raise every kind
        cause = " ".join(str(error).split())
        raise ValueError(
            f"{name} is not a file or folder here, and could not be loaded from the Hub ({cause:.600}). "
            "Check the name and the connection, log in for a private data set, or choose a subset with --data-config."
        ) from error


def read_saved(folder: Path, options: ReadOptions) -> list[Annotations] | None:
    """None unless `save_to_disk` made the folder."""
    is_one_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    if not (is_one_split or (folder / "dataset_dict.json").is_file()):
        return None
    import datasets

    return read_datasets(datasets.load_from_disk(str(folder)), str(folder), options, folder)


def read_datasets(data: Any, source: str, options: ReadOptions, folder: Path) -> list[Annotations]:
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
