"""Reads any source into items, with no need for the media or for torch."""

import gc
import logging
import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from caption_common.messages import printable_errors
from caption_metrics.facts import fact_columns
from dataset_scripts.cache.embedded import folder_of_views
from dataset_scripts.readers.caption_log import CaptionLog, read_beside
from dataset_scripts.readers.cells import is_spreadsheet_error
from dataset_scripts.readers.dataset_objects import read_datasets
from dataset_scripts.readers.folders import NoAnnotationsError, read_folder
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.format_options import options_used, refuse_unused_options
from dataset_scripts.readers.hub import is_hub_id, read_hub
from dataset_scripts.readers.instances import add_instances
from dataset_scripts.readers.items import Annotations, Credit, Item, Part, ReadOptions
from dataset_scripts.readers.joining import join
from dataset_scripts.readers.media_search import (
    AmbiguousMediaError,
    MediaSearch,
    readable_name,
    real_paths,
    storable_path,
)
from dataset_scripts.readers.registry import read_file
from dataset_scripts.readers.sidecars import pictures_in
from dataset_scripts.readers.zipped_media import unpack_missing
from dataset_scripts.stored_features.locators import is_locator
from dataset_scripts.tables.names import SPLITS, is_link, some, split_named, without_media_suffix
from dataset_scripts.tables.table import checked_text

logger = logging.getLogger(__name__)

BARE_FOLDER = "folder of media"


def read_annotations(source: Any, **options: Any) -> Annotations:
    """Takes what `load_captions` takes. Instances files are read only if named."""
    return read_source(source, ReadOptions(**options), for_training=False)


def read_for_model(source: Any, options: dict, with_objects: bool = False, may_be_bare: bool = False) -> Annotations:
    """COCO's object labels are slow to read, and only MLAIC has a use for them."""
    options = options if with_objects else {"instances": ["none"], **options}
    return read_source(source, ReadOptions(**options), for_training=True, may_be_bare=may_be_bare)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. The collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def sources_in(source: Any) -> list[Any]:
    """A list of paths or data sets is several sources."""
    if isinstance(source, list | tuple) and source and all(map(_is_source, source)):
        return list(source)
    return [source]


def _is_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "column_names")


@printable_errors()
@_without_cycle_collection()
def read_source(source: Any, options: ReadOptions, *, for_training: bool, may_be_bare: bool = False) -> Annotations:
    """With `for_training`, two files for one id are an error, and instances files beside the data are read.

    A folder of pictures with no captions is a source if it `may_be_bare`, or if it is one of several.
    """
    sources = sources_in(source)
    if len(sources) == 1:
        annotations = _read_one(sources[0], options, for_training, may_be_bare)
    else:
        annotations = join(_read_several(sources, options, for_training))
    refuse_unused_options(annotations, options)
    if options.class_folders:
        _label_by_folder(annotations, source, options)
    _make_ids_unique(annotations.splits)
    _keep_named_attributes(annotations)
    if "group" in annotations.columns:
        for item in (item for items in annotations.splits.values() for item in items):
            item.group = item.group or item.id  # an item in no group is a group of its own
    return annotations


def _keep_named_attributes(annotations: Annotations) -> None:
    """Over all sources at once, since one may hold the columns and another the captions."""
    items = [item for own in annotations.splits.values() for item in own if item.attributes]
    cells = [item.attributes or {} for item in items]
    names = fact_columns(cells, [item.captions for item in items], [item.model_captions for item in items])
    for item in items:
        item.attributes = {name: checked_text(cell) for name in names if (cell := (item.attributes or {}).get(name))}
    if names:
        annotations.columns["attributes"] = names


def _label_by_folder(annotations: Annotations, source: Any, options: ReadOptions) -> None:
    """The pictures that have no caption join the data, since they have a label."""
    items = [item for own in annotations.splits.values() for item in own]
    if unlisted := unlisted_pictures(source, options, (item.file for item in items)):
        annotations.splits = {"train": [], **annotations.splits}
        annotations.splits["train"] += unlisted
    if annotations.object_names or options.features:
        raise ValueError("--class-folders is for pictures that have no other labels. Leave it out.")
    for item in items + unlisted:
        item.objects = [readable_name(Path(item.file).parent.name)]
    annotations.object_names = sorted({name for item in items + unlisted for name in item.objects or ()})
    if len(annotations.object_names) < 2:
        raise ValueError("--class-folders needs a folder for each class, and these pictures are all in one.")


def _read_several(sources: list[Any], options: ReadOptions, for_training: bool) -> list[Annotations]:
    """A caption log has no columns, and is read last, so that it can follow pictures that have been renamed."""
    others = {
        place: _read_one(one, options, for_training, may_be_bare=True)
        for place, one in enumerate(sources)
        if not _is_log(one, options)
    }

    def files() -> list[str]:
        listed = [item.file for other in others.values() for items in other.splits.values() for item in items]
        return listed + [item.file for item in unlisted_pictures(sources, options, listed)]

    def read(log: Path) -> Annotations:
        return _assembled(log, [read_beside(log, files)], None, ReadOptions(features=options.features), for_training)

    return [others.get(place) or read(_absolute(one)) for place, one in enumerate(sources)]


def _is_log(source: Any, options: ReadOptions) -> bool:
    is_file = isinstance(source, str | os.PathLike) and _absolute(source).is_file()
    return is_file and CaptionLog().recognises(AnnotationFile(_absolute(source), options))


def unlisted_pictures(source: Any, options: ReadOptions, listed: Iterable[str]) -> list[Item]:
    """The pictures and clips in the data's folders that no annotation names, and that no split folder holds out."""
    files = set(real_paths(listed))
    if options.features or any(map(os.path.isdir, files)):  # The frames of a clip are no pictures of their own.
        return []
    places = [options.media] if options.media else sources_in(source)
    folders = [_absolute(one) for one in places if isinstance(one, str | os.PathLike) and _absolute(one).is_dir()]
    pictures = [item for folder in folders for item in pictures_in(folder)]
    found = dict(zip(real_paths(item.file for item in pictures), pictures, strict=True))
    if not files & found.keys():  # Then these are the sources of joined or unpacked inputs, or unrelated.
        return []
    unlisted = [item for file, item in found.items() if file not in files and item.split in (None, "train")]
    return [Item(item.id, storable_path(item.file), [], "train") for item in unlisted]


def _read_one(source: Any, options: ReadOptions, for_training: bool, may_be_bare: bool) -> Annotations:
    media = _absolute(options.media) if options.media else None
    if media and for_training and not media.is_dir():
        raise FileNotFoundError(f"--media {options.media} is not a folder. Name the folder that holds the media.")
    if media and options.features:
        raise ValueError("--features takes the place of the pictures or clips in --media. Give one of them.")
    try:
        parts, data_folder = _read_parts(source, options)
    except NoAnnotationsError:
        data_folder = _absolute(source)
        if not (may_be_bare and (pictures := pictures_in(data_folder))):
            raise
        logger.info("%s holds no captions, and %d pictures or clips.", source, len(pictures))
        parts, options = [Part(str(data_folder), BARE_FOLDER, data_folder, pictures)], ReadOptions()
    if options.named_columns and not any(part.columns for part in parts):
        raise ValueError(
            f"{parts[0].source} ({parts[0].format}) has no column {options.named_columns[0]!r}: "
            "this format has no columns. Leave the option out, or name a table."
        )
    if not any(part.items for part in parts) and not (may_be_bare and parts[0].format == CaptionLog.name):
        raise ValueError(f"{parts[0].source} lists no pictures or clips. It needs a file name and a caption for each.")
    return _assembled(source, parts, data_folder, options, for_training)


def _assembled(
    source: Any, parts: list[Part], data_folder: Path | None, options: ReadOptions, for_training: bool
) -> Annotations:
    """Finds each item's file, split and object labels."""
    media = _absolute(options.media) if options.media else None
    for part in parts:
        _drop_spreadsheet_errors(part)
    instance_files = add_instances(parts, options, look_beside=for_training)
    if not options.features:
        searches = {part.folder: MediaSearch(part.folder, media, data_folder) for part in parts}
        for part in (part for part in parts if part.format != BARE_FOLDER or not _has_plain_paths(part)):
            _locate(part, searches[part.folder], strict=for_training)
            if for_training:
                unpack_missing(part)
        files = (item.file for part in parts for item in part.items)
        if for_training and not any(is_locator(file) or os.path.exists(file) for file in files):  # noqa: PTH110
            _refuse_other_file_column(parts[0], searches[parts[0].folder])
    items = [item for part in parts for item in part.items]
    if options.split_column is None and not any(item.split for item in items):
        _split_by_folder(items, media or parts[0].folder)
    if options.features:
        _locate_features(items, options)
    elif for_training:
        refuse_links_with_one_file(items)
    listed = dict.fromkeys(name for part in parts for name in part.object_names)
    used = {name for item in items for name in item.objects or ()}
    return Annotations(
        splits=_merged(items),
        format=" and ".join(dict.fromkeys(part.format for part in parts)),
        sources=[*dict.fromkeys(part.source for part in parts), *map(str, instance_files)],
        columns={role: names for part in reversed(parts) for role, names in part.columns.items()},
        object_names=[*listed, *sorted(used.difference(listed))],
        credit=parts[0].credit if parts[0].credit.name else Credit(name=_own_name(source)),
        options_used=options_used(parts),
    )


def _absolute(path: Any) -> Path:
    # Links are not resolved: media lies beside a link to the annotations, as in the Hub's cache.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _own_name(source: Any) -> str:
    return readable_name(_absolute(source).name) if isinstance(source, str | os.PathLike) else ""


def _read_parts(source: Any, options: ReadOptions) -> tuple[list[Part], Path | None]:
    if not isinstance(source, str | os.PathLike):
        return read_datasets(source, "the data set", options, Path.cwd()), None
    if not os.fspath(source):
        raise ValueError("The data source is empty. Name a folder, an annotation file or a Hub data set.")
    path = _absolute(source)
    if path.is_dir():
        return read_folder(path, options), path
    if path.is_file():
        return [read_file(path, options)], None
    if path.exists():
        raise ValueError(f"{source} is a pipe or device. Save the annotations to a file, and name that.")
    if isinstance(source, str) and is_hub_id(source):
        return read_hub(source, options)
    raise FileNotFoundError(
        f"{source} does not exist. Name a folder, an annotation file or a Hub data set (owner/name)."
    )


def _has_plain_paths(part: Part) -> bool:
    """Then files that a walk has just found need no looking for."""
    return all(readable_name(item.file) == item.file for item in part.items)


def _locate(part: Part, search: MediaSearch, *, strict: bool) -> None:
    for item in part.items:
        if is_locator(item.file):
            continue
        try:
            item.file = search.find(item.file, item.split)
            if strict and item.views:
                item.file = folder_of_views([search.find(view, item.split) for view in item.views])
            if strict:
                item.file = storable_path(item.file)
        except AmbiguousMediaError as error:
            if strict:
                raise ValueError(f"{part.source}: {error}") from None
            item.file = str(part.folder / item.file)
        except ValueError as error:
            raise ValueError(f"{part.source}: {item.file!a:.200} cannot be used as a path: {error}.") from None


def _refuse_other_file_column(part: Part, search: MediaSearch) -> None:
    """None of the files exists. In WebVid, the column of links names none, and that of ids names them all."""
    found: Counter[str] = Counter()
    for column, cell in (pair for row in part.first_rows for pair in row.items()):
        with suppress(ValueError, OSError):  # Most cells are no paths.
            if isinstance(cell, str | int) and Path(search.find(str(cell), None)).is_file():
                found[column] += 1
    if found:
        column = max(found, key=found.__getitem__)
        raise ValueError(
            f"{part.source}: the files in the column {part.columns['file'][0]!r} are missing, but those in {column!r} "
            f"exist. Add --file-column {shlex.quote(column)}."
        )


def _drop_spreadsheet_errors(part: Part) -> None:
    faulty = [item for item in part.items if any(map(is_spreadsheet_error, item.captions))]
    if faulty:
        error = next(filter(is_spreadsheet_error, faulty[0].captions))
        names = some([item.id for item in faulty], 3)
        logger.warning("%s: left out captions that are spreadsheet errors, such as %s: %s.", part.source, error, names)
    for item in faulty:
        item.captions = [caption for caption in item.captions if not is_spreadsheet_error(caption)]


def _address(name: str) -> str | None:
    """Of a link, without the `http` or `https` in which two spellings of it may differ."""
    return name.partition("://")[2] if is_link(name) and not name.startswith("file") else None


def refuse_links_with_one_file(items: list[Item]) -> None:
    """A link is matched by its last parts, which many links share."""
    owners: dict[str, str] = {}
    for item in items:
        if address := _address(item.id):
            other = owners.setdefault(item.file, item.id)
            if _address(other) != address and Path(item.file).exists():
                raise ValueError(
                    f"The links {other} and {item.id} both match {item.file}. Save each picture in folders as its "
                    "link has them, or add a column of file names and name it with --file-column."
                )


def _locate_features(items: list[Item], options: ReadOptions) -> None:
    from dataset_scripts.stored_features.matching import FeatureIndex  # This imports torch.

    index = FeatureIndex(options.feature_paths)
    for item in items:
        item.file = str(index.find([item.id, item.file], item.split))
    index.require_a_match([item.id for item in items])


def _split_by_folder(items: list[Item], root: Path) -> None:
    """Files in `train/` and `test/` have those splits, as in a Hugging Face image folder."""
    folders = [item.file.removeprefix(str(root)).rpartition(os.sep)[0] for item in items]
    splits = {folder: next(filter(None, map(split_named, Path(folder).parts)), None) for folder in set(folders)}
    if "train" in splits.values() and len(set(splits.values()) - {None}) > 1:
        for item, folder in zip(items, folders, strict=True):
            item.split = splits[folder]


def _merged(items: list[Item]) -> dict[str, list[Item]]:
    """One item for each file of a split, though it be written in two ways or in two shards."""
    splits: dict[str, dict[tuple[str, ...], Item]] = {split: {} for split in SPLITS}
    for item in items:
        item.split = item.split or "train"
        name = item.id if item.views else without_media_suffix(re.split(r"[\\/]", item.id)[-1])
        name = _address(item.id) or name
        key = (item.file, unicodedata.normalize("NFC", name).casefold(), *(item.context or {}).values())
        first = splits[item.split].setdefault(key, item)
        if first is not item:
            first.captions += item.captions
            first.model_captions = [*first.model_captions, *item.model_captions]
            first.objects = item.objects if first.objects is None else first.objects
    return {split: list(found.values()) for split, found in splits.items() if found}


def _make_ids_unique(splits: dict[str, list[Item]]) -> None:
    """A repeated id gets its split as a prefix. Test items keep theirs, because predictions are matched by it."""
    written = {item.id for items in splits.values() for item in items}
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for split in reversed(splits):
        for item in splits[split]:
            if item.id in taken:
                name = item.id = f"{split}/{item.id}"
                while item.id in taken or item.id in written:
                    repeats[name] += 1
                    item.id = f"{name}#{repeats[name] + 1}"
            taken.add(item.id)
